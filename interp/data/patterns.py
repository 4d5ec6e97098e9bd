"""Rules given as patterns, such as the identity rules ABA and ABB of Yang et al. (arXiv 2502.20332)."""

import re
from collections.abc import Sequence

import numpy as np

from interp.data.task import Task
from interp.data.vocabulary import Vocabulary, distinct
from interp.errors import InterpError

Items = dict[str, str]  # by variable


def is_ruleless(pattern: str) -> bool:
    """Whether no item repeats, as in ABC."""
    return len(set(pattern)) == len(pattern)


class Patterns(Task):
    """A line for ABBA is `a^b^b^a`. The query stops before the last repeat, as only repeats can be predicted."""

    def __init__(self, rules: Sequence[str], separator: str = "^", items: Sequence[str] | None = None) -> None:
        self.rules, self._separator, self._items = tuple(dict.fromkeys(rules)), separator, items
        for rule in self.rules:
            if not re.fullmatch("[A-Z]+", rule) or len(set(rule)) == 1 or is_ruleless(rule):
                raise InterpError(
                    f"{rule!r} is not a pattern. Use two or more capital letters with a repeat, such as ABBA."
                )
        self._variables = sorted(set("".join(self.rules)))
        self.asked = {rule: max(at for at, letter in enumerate(rule) if letter in rule[:at]) for rule in self.rules}
        stems = {rule[:at] for rule, at in self.asked.items()}
        answers = [rule[at] for rule, at in self.asked.items()]
        self._rivals = answers if len(stems) == 1 and len(set(answers)) == len(answers) == 2 else None

    def draw(self, rng: np.random.Generator, count: int, vocabulary: Vocabulary) -> list[Items]:
        if not vocabulary.is_token(self._separator, after=vocabulary.words[0]):
            raise InterpError(f"The separator {self._separator!r} is not one token of this model. Choose another.")
        for item in self._items or ():
            if not vocabulary.is_token(item):
                raise InterpError(f"The item {item!r} is not one token of this model. Remove or change it.")
        items = iter(distinct(rng, self.pool(vocabulary), count * len(self._variables), "items"))
        return [{variable: next(items) for variable in self._variables} for _ in range(count)]

    def pool(self, vocabulary: Vocabulary) -> list[str]:
        """The tokens that can be items."""
        pool = list(dict.fromkeys(map(vocabulary.as_word, self._items))) if self._items else vocabulary.words
        if not self._separator.strip().isalpha():
            return pool
        separator = vocabulary.as_word(self._separator)
        return [item for item in pool if item != separator]

    def question(self, problem: Items, rule: str) -> list[str]:
        return [piece for letter in rule[: self.asked[rule]] for piece in (problem[letter], self._separator)]

    def answer(self, problem: Items, rule: str) -> str:
        return problem[rule[self.asked[rule]]]

    def rest(self, problem: Items, rule: str) -> list[str]:
        return [
            *(piece for letter in rule[self.asked[rule] + 1 :] for piece in (self._separator, problem[letter])),
            "\n",
        ]

    def mirror(self, problem: Items) -> Items | None:
        """Swapping the first two items turns a^b^a into b^a^a: the other rule, with the same third item."""
        if self._rivals is None:
            return None
        first, second = self._rivals
        return problem | {first: problem[second], second: problem[first]}

    def wrong(self, problem: Items, rule: str, previous: Items) -> str:
        """The rival rule's answer, or else the most recent other item."""
        if self._rivals:
            return super().wrong(problem, rule, previous)
        others = [letter for letter in rule[: self.asked[rule]] if letter != rule[self.asked[rule]]]
        return problem[others[-1]] if others else previous[rule[-1]]
