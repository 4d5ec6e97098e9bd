"""The words that a task can draw on."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from interp.errors import InterpError
from interp.models.text import Tokenizer, encode, encode_unfinished, spaces_lines


class Vocabulary:
    """The words that `Task.draw` can draw on.

    `words` are the tokenizer's tokens that are ASCII letters alone, with no leading space: all of them, the common or
    the rare, as the option `tokens` says. `is_token` tells whether any other text is one token.

    Some tokenizers put a space at the start of every line. With those, `words` are the tokens that have a leading
    space, and they keep it, so that a word is the same token wherever it stands in a line. The same holds with any
    tokenizer if `spaced` is true.
    """

    def __init__(
        self, tokenizer: Tokenizer, pool: str = "all", at_most: int | None = None, spaced: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._spaces_lines = spaces_lines(tokenizer)
        self.is_spaced = spaced or self._spaces_lines
        words = _spaced_words(tokenizer) if self.is_spaced else letter_tokens(tokenizer)
        third = len(words) // 3  # byte-pair vocabularies are in order of merging, which follows frequency
        pools = {"all": words, "common": words[:third], "rare": words[len(words) - third :]}
        self.words = pools[pool]
        if at_most and at_most < len(self.words):
            stride = len(self.words) // at_most  # evenly through the order of frequency
            self.words = self.words[::stride][:at_most]
        self._single: dict[tuple[str, str], bool] = {}

    @property
    def marks_start(self) -> bool:
        """Whether a word is spelled differently at the start of a text than at the start of a later line."""
        word = self.as_typed(self.words[0], after="") if self.words else "a"
        try:
            return encode(self._tokenizer, word) != encode(self._tokenizer, f"\n{word}")[-1:]
        except InterpError:  # a closed vocabulary without a newline
            return False

    def as_word(self, text: str) -> str:
        """Return the text, with a leading space if `words` have one."""
        return " " + text.removeprefix(" ") if self.is_spaced else text

    def joins_spaces_to(self, words: Sequence[str] | None) -> bool:
        """Return whether the tokenizer makes a space part of the word after it, for any of these, or any at all."""
        if not _spaced_words(self._tokenizer):
            return False
        return not words or not all(self.is_token(word, after=f"\n{word} ") for word in words)

    def as_typed(self, text: str, after: str) -> str:
        """Return the text as it is written after `after`: without a space that the tokenizer itself will put there."""
        starts_line = after[-1:] in ("", "\n")
        return text.removeprefix(" ") if self._spaces_lines and starts_line else text

    def as_typed_in_turn(self, texts: list[str]) -> list[str]:
        """Return each text as it is written after all those before it."""
        if not self._spaces_lines:
            return texts
        typed: list[str] = []
        for text in texts:
            typed.append(self.as_typed(text, after="".join(typed)))
        return typed

    def is_token(self, text: str, after: str = "\n") -> bool:
        """Return whether `text` is one token after `after`. Some tokenizers treat the start of a text differently."""
        if (text, after) not in self._single:
            try:
                before = encode_unfinished(self._tokenizer, after)
                together = encode_unfinished(self._tokenizer, after + self.as_typed(text, after))
                self._single[text, after] = together[:-1] == before
            except InterpError:
                self._single[text, after] = False
        return self._single[text, after]


def distinct(rng: np.random.Generator, choices: list, count: int, what: str) -> list:
    """Draw `count` of the choices, with none twice. `what` names them if there are too few."""
    if count > len(choices):
        raise InterpError(f"These prompts need {count} distinct {what}, and there are {len(choices)}. Use fewer shots.")
    return [choices[index] for index in rng.choice(len(choices), count, replace=False)]


@functools.lru_cache(maxsize=8)
def letter_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the tokens that are ASCII letters alone, in the vocabulary's order."""
    return _tokens_matching(tokenizer, "[A-Za-z]+")


@functools.lru_cache(maxsize=8)
def _spaced_words(tokenizer: Tokenizer) -> list[str]:
    """Return the text of each token that is a space and then ASCII letters, in the vocabulary's order."""
    return [" " + token[1:] for token in _tokens_matching(tokenizer, "[Ġ▁ ][A-Za-z]+")]


def _tokens_matching(tokenizer: Tokenizer, pattern: str) -> list[str]:
    ids = tokenizer.get_vocab()
    tokens = [token for token in ids if re.fullmatch(pattern, token)]
    return sorted(tokens, key=ids.get)
