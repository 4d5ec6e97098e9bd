"""Rules given as patterns, such as the identity rules ABA and ABB of Yang et al. (arXiv 2502.20332)."""

import re
from collections.abc import Sequence

import numpy as np

from interp.data.task import Task
from interp.data.vocabulary import Vocabulary, distinct
from interp.errors import InterpError

Items = dict[str, str]  # by variable


def is_ruleless(pattern: str) -> bool:
    """Return whether no item repeats in the pattern, as in ABC."""
    return len(set(pattern)) == len(pattern)


def repeat_places(pattern: str) -> list[int]:
    """Return the places of the letters that have already occurred: 2 and 3 in ABBA."""
    return [place for place, letter in enumerate(pattern) if letter in pattern[:place]]


class Patterns(Task):
    """A task whose rules are patterns of repeats. A line for ABBA is `a^b^b^a`.

    The query stops before the last repeat, since only repeats can be predicted.

    Most tokenizers make a space part of the word after it. With those, the space that ends a separator belongs to the
    items: a line is ` cat, dog, cat`. Its first item has a space too, so that an item and its repeat are one token.
    """

    def __init__(self, rules: Sequence[str], separator: str = "^", items: Sequence[str] | None = None) -> None:
        self.rules = tuple(dict.fromkeys(rules))
        self._separator = separator
        self._items = items
        if items and separator.endswith(" "):  # the separator gives each item its one space
            self._items = [item.strip(" ") for item in items]
        for rule in self.rules:
            if not re.fullmatch("[A-Z]+", rule) or len(set(rule)) == 1 or is_ruleless(rule):
                raise InterpError(
                    f"{rule!r} is not a pattern. Use two or more capital letters with a repeat, such as ABBA."
                )
        self._variables = sorted(set("".join(self.rules)))
        self.asked = {rule: repeat_places(rule)[-1] for rule in self.rules}  # the place of each rule's answer

        # Two rules are rivals if they ask the same question, and answer it with different variables.
        questions = {rule[:place] for rule, place in self.asked.items()}
        answers = [rule[place] for rule, place in self.asked.items()]
        are_rivals = len(questions) == 1 and len(answers) == 2 and answers[0] != answers[1]
        self._rivals = answers if are_rivals else None

    def needs_spaced_words(self, vocabulary: Vocabulary) -> bool:
        """Say whether the separator ends in a space that this tokenizer makes part of the next item."""
        return self._separator.endswith(" ") and vocabulary.joins_spaces_to(self._items)

    def for_spaced_words(self) -> "Patterns":
        """Return the task for a vocabulary whose words bring that space. Its separator may then be empty."""
        return Patterns(self.rules, self._separator.removesuffix(" "), self._items)

    def role(self, index: int) -> str:
        """Name the piece at this place in a line. Items and separators take turns, unless only spaces part them."""
        if not self._separator:
            return f"item {index + 1}"
        kind = "separator" if index % 2 else "item"
        return f"{kind} {index // 2 + 1}"

    def _require_single_tokens(self, vocabulary: Vocabulary) -> None:
        only_spaces_part_items = vocabulary.is_spaced and not self._separator
        if not only_spaces_part_items and not vocabulary.is_token(self._separator, after=vocabulary.words[0]):
            raise InterpError(f"The separator {self._separator!r} is not one token of this model. Choose another.")
        for item in self._items or ():
            if not vocabulary.is_token(vocabulary.as_word(item)):
                place = " after a space" if vocabulary.is_spaced else ""
                raise InterpError(f"The item {item!r} is not one token of this model{place}. Remove or change it.")

    def draw(self, rng: np.random.Generator, count: int, vocabulary: Vocabulary) -> list[Items]:
        self._require_single_tokens(vocabulary)
        needed = count * len(self._variables)
        items = iter(distinct(rng, self.pool(vocabulary), needed, "items"))
        return [{variable: next(items) for variable in self._variables} for _ in range(count)]

    def pool(self, vocabulary: Vocabulary) -> list[str]:
        """Return the tokens that can be items."""
        pool = vocabulary.words
        if self._items:
            pool = list(dict.fromkeys(vocabulary.as_word(item) for item in self._items))
        if not self._separator.strip().isalpha():
            return pool
        separator = vocabulary.as_word(self._separator)
        return [item for item in pool if item != separator]

    def question(self, problem: Items, rule: str) -> list[str]:
        pieces = []
        for letter in rule[: self.asked[rule]]:
            pieces += [problem[letter], self._separator]
        return [piece for piece in pieces if piece]

    def answer(self, problem: Items, rule: str) -> str:
        return problem[rule[self.asked[rule]]]

    def rest(self, problem: Items, rule: str) -> list[str]:
        pieces = []
        for letter in rule[self.asked[rule] + 1 :]:
            pieces += [self._separator, problem[letter]]
        return [piece for piece in (*pieces, "\n") if piece]

    def mirror(self, problem: Items) -> Items | None:
        """Swap the two rules' answers. This turns a^b^a into b^a^a: the other rule, with the same third item."""
        if self._rivals is None:
            return None
        first, second = self._rivals
        return problem | {first: problem[second], second: problem[first]}

    def wrong(self, problem: Items, rule: str, previous: Items) -> str:
        """Return the rival rule's answer, or else the most recent other item."""
        if self._rivals:
            return super().wrong(problem, rule, previous)
        asked = self.asked[rule]
        others = [letter for letter in rule[:asked] if letter != rule[asked]]
        return problem[others[-1]] if others else previous[rule[-1]]
