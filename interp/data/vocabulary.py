"""The words that a task can draw on."""

import functools
import re

import numpy as np

from interp.errors import InterpError
from interp.models.text import Tokenizer, encode, encode_unfinished, spaces_lines


class Vocabulary:
    """What `Task.draw` is given to draw on.

    `words` are the tokenizer's tokens that are ASCII letters alone, with no leading space: all of them, the common or
    the rare, as the option `tokens` says. `is_token` tells whether any other text is one token.

    Some tokenizers put a space at the start of every line. With those, `words` are the tokens that have a leading
    space, and they keep it, so that a word is the same token wherever it stands in a line.
    """

    def __init__(self, tokenizer: Tokenizer, pool: str = "all", at_most: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._spaces_lines = spaces_lines(tokenizer)
        words = _spaced_words(tokenizer) if self._spaces_lines else letter_tokens(tokenizer)
        third = len(words) // 3  # byte-pair vocabularies are in order of merging, which follows frequency
        self.words = {"all": words, "common": words[:third], "rare": words[len(words) - third :]}[pool]
        if at_most and at_most < len(self.words):  # evenly through the order of frequency
            self.words = self.words[:: len(self.words) // at_most][:at_most]
        self._single: dict[tuple[str, str], bool] = {}

    @property
    def marks_start(self) -> bool:
        """Whether a word is spelled differently at the start of a text than at the start of a later line."""
        word = self.words[0].lstrip(" ") if self.words else "a"
        try:
            return encode(self._tokenizer, word) != encode(self._tokenizer, f"\n{word}")[-1:]
        except InterpError:  # a closed vocabulary without a newline
            return False

    def as_word(self, text: str) -> str:
        """Return the text, with a leading space if `words` have one."""
        return " " + text.removeprefix(" ") if self._spaces_lines else text

    def as_typed(self, text: str, after: str) -> str:
        """Return the text as it is written after `after`: without a space that the tokenizer itself will put there."""
        starts_line = after[-1:] in ("", "\n")
        return text.removeprefix(" ") if self._spaces_lines and starts_line else text

    def is_token(self, text: str, after: str = "\n") -> bool:
        """Whether `text` is one token after `after`. Some tokenizers treat the start of a text differently."""
        if (text, after) not in self._single:
            try:
                before = encode_unfinished(self._tokenizer, after)
                together = encode_unfinished(self._tokenizer, after + self.as_typed(text, after))
                self._single[text, after] = together[:-1] == before
            except InterpError:
                self._single[text, after] = False
        return self._single[text, after]


def distinct(rng: np.random.Generator, choices: list, count: int, what: str) -> list:
    if count > len(choices):
        raise InterpError(f"These prompts need {count} distinct {what}, and there are {len(choices)}. Use fewer shots.")
    return [choices[index] for index in rng.choice(len(choices), count, replace=False)]


@functools.lru_cache(maxsize=8)
def letter_tokens(tokenizer: Tokenizer) -> list[str]:
    vocabulary = tokenizer.get_vocab()
    return sorted((token for token in vocabulary if re.fullmatch("[A-Za-z]+", token)), key=vocabulary.get)


@functools.lru_cache(maxsize=8)
def _spaced_words(tokenizer: Tokenizer) -> list[str]:
    """Return the text of each token that is a space and then ASCII letters, in the vocabulary's order."""
    vocabulary = tokenizer.get_vocab()
    tokens = sorted((token for token in vocabulary if re.fullmatch("[Ġ▁ ][A-Za-z]+", token)), key=vocabulary.get)
    return [" " + token[1:] for token in tokens]
