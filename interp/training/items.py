"""The tokens that serve as a rule's items: made-up syllables, or a tokenizer's words."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from interp.data.vocabulary import letter_tokens
from interp.errors import InterpError
from interp.models.loading.tokenizer import word_tokenizer
from interp.models.text import Tokenizer, decode, encode


def made_up_tokenizer(n_items: int, n_new: int) -> Tokenizer:
    """Make a tokenizer of `n_items` made-up words, then `n_new` further items, the separator and the newline."""
    items = itertools.islice(_made_up_words(), n_items)
    # New items are letters outside ASCII, which no analysis draws unless it is given them.
    characters = map(chr, itertools.count(ord("\N{GREEK SMALL LETTER ALPHA}")))
    new_items = itertools.islice(filter(str.islower, characters), n_new)
    return word_tokenizer([*items, *new_items, "^", "\n"])


def _made_up_words() -> Iterator[str]:
    """Yield every word of one syllable, then every word of two, and so on."""
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aiou"]
    for length in itertools.count(1):
        for parts in itertools.product(syllables, repeat=length):
            yield "".join(parts)


def words_of(tokenizer: Tokenizer, count: int) -> Tensor:
    """Return the ids of `count` words that stay whole in a rule. They do not depend on the seed."""
    words = letter_tokens(tokenizer)
    word_ids = []
    for index in np.random.default_rng(0).permutation(len(words)):
        word = words[index]
        pieces = ["\n", word, "^", word, "\n"]
        ids = encode(tokenizer, word + "".join(pieces))[-len(pieces) :]
        if [decode(tokenizer, [token]) for token in ids] == pieces:
            word_ids.append(ids[1])
        if len(word_ids) == count:
            return torch.tensor(word_ids)
    raise InterpError(f"The tokenizer has {len(word_ids)} words that can be items, not {count}. Lower data.items.")
