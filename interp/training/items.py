"""The tokens that serve as a rule's items: made-up syllables, or a tokenizer's words."""

import itertools

import numpy as np
import torch
from torch import Tensor

from interp.data.vocabulary import letter_tokens
from interp.errors import InterpError
from interp.models.loading.tokenizer import word_tokenizer
from interp.models.text import Tokenizer, decode, encode


def made_up_tokenizer(n_items: int, n_new: int) -> Tokenizer:
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aiou"]
    words = ("".join(parts) for size in itertools.count(1) for parts in itertools.product(syllables, repeat=size))
    # New items are letters outside ASCII, which no analysis draws unless it is given them.
    letters = filter(str.islower, map(chr, itertools.count(ord("\N{GREEK SMALL LETTER ALPHA}"))))
    return word_tokenizer([*itertools.islice(words, n_items), *itertools.islice(letters, n_new), "^", "\n"])


def words_of(tokenizer: Tokenizer, count: int) -> Tensor:
    """The ids of `count` words that stay whole in a rule. They do not depend on the seed."""
    words, found = letter_tokens(tokenizer), []
    for index in np.random.default_rng(0).permutation(len(words)):
        word = words[index]
        ids = encode(tokenizer, f"{word}\n{word}^{word}\n")[-5:]
        if [decode(tokenizer, [each]) for each in ids] == ["\n", word, "^", word, "\n"]:
            found.append(ids[1])
        if len(found) == count:
            return torch.tensor(found)
    raise InterpError(f"The tokenizer has {len(found)} words that can be items, not {count}. Lower data.items.")
