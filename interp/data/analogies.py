"""Letter-string and word analogies."""

import string
from collections.abc import Mapping

import numpy as np

from interp.data.task import Task
from interp.data.vocabulary import Vocabulary, distinct
from interp.errors import InterpError

REPEAT = "repeat"
_FIRST_LETTERS = 21  # of the 26, since a problem's mirror reaches five letters further


class Letters(Task):
    """Letter-string analogies, in which a problem is the place of its first letter in the alphabet.

    `[i j k] [i j l]` replaces the last letter with its successor, and `[i j k] [i j j]` with its predecessor.
    """

    rules = ("successor", "predecessor")
    ending = "]\n"

    def draw(self, rng: np.random.Generator, count: int, vocabulary: Vocabulary) -> list[int]:
        return distinct(rng, list(range(_FIRST_LETTERS)), count, "letter strings")

    def question(self, problem: int, rule: str) -> str:
        first, second, third = list(string.ascii_lowercase[problem : problem + 3])
        return f"[{first} {second} {third}] [{first} {second}"

    def answer(self, problem: int, rule: str) -> str:
        third = problem + 2
        answer = third + 1 if rule == "successor" else third - 1
        return f" {string.ascii_lowercase[answer]}"

    def mirror(self, problem: int) -> int:
        return problem + 2


class Words(Task):
    """Word analogies, such as ` hot: cold`.

    With two relations, only the words that have both are used. With one, the rival rule is to repeat the word.
    """

    def __init__(self, relations: Mapping[str, Mapping[str, str]]) -> None:
        if len(relations) > 2 or REPEAT in relations:
            raise InterpError(f"Word pairs need one or two relations, none named {REPEAT}, not {', '.join(relations)}.")
        self._relations = dict(relations)
        if len(relations) == 1:
            (partners,) = relations.values()
            self._relations[REPEAT] = {word: word for word in partners}
        self.rules = tuple(self._relations)

    def draw(self, rng: np.random.Generator, count: int, vocabulary: Vocabulary) -> list[str]:
        first_relation, second_relation = self._relations.values()
        usable = []
        for word, first_partner in first_relation.items():
            second_partner = second_relation.get(word, first_partner)
            if second_partner == first_partner:  # the word cannot tell the two rules apart
                continue
            if all(vocabulary.is_token(f" {text}", after=":") for text in (word, first_partner, second_partner)):
                usable.append(word)
        return distinct(rng, usable, count, "words that are single tokens, as are their partners under each relation")

    def question(self, problem: str, rule: str) -> str:
        return f" {problem}:"

    def answer(self, problem: str, rule: str) -> str:
        return f" {self._relations[rule][problem]}"
