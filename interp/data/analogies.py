"""Letter-string and word analogies."""

import string
from collections.abc import Mapping

import numpy as np

from interp.data.task import Task
from interp.data.vocabulary import Vocabulary, distinct
from interp.errors import InterpError

REPEAT = "repeat"


class Letters(Task):
    """`[i j k] [i j l]` replaces the last letter with its successor, and `[i j k] [i j j]` with its predecessor."""

    rules = ("successor", "predecessor")
    ending = "]\n"

    def draw(self, rng: np.random.Generator, count: int, vocabulary: Vocabulary) -> list[int]:
        return distinct(rng, list(range(21)), count, "letter strings")  # a mirror reaches five letters further

    def question(self, problem: int, rule: str) -> str:
        first, second, third = list(string.ascii_lowercase[problem : problem + 3])
        return f"[{first} {second} {third}] [{first} {second}"

    def answer(self, problem: int, rule: str) -> str:
        return f" {string.ascii_lowercase[problem + (3 if rule == 'successor' else 1)]}"

    def mirror(self, problem: int) -> int:
        return problem + 2


class Words(Task):
    """` hot: cold`. With two relations, words that have both are used. With one, its rival is to repeat the word."""

    def __init__(self, relations: Mapping[str, Mapping[str, str]]) -> None:
        if len(relations) > 2 or REPEAT in relations:
            raise InterpError(f"Word pairs need one or two relations, none named {REPEAT}, not {', '.join(relations)}.")
        self._relations = dict(relations)
        if len(relations) == 1:
            self._relations[REPEAT] = {word: word for word in next(iter(relations.values()))}
        self.rules = tuple(self._relations)

    def draw(self, rng: np.random.Generator, count: int, vocabulary: Vocabulary) -> list[str]:
        first, second = self._relations.values()
        usable = [
            word
            for word in first
            if second.get(word, first[word]) != first[word]
            and all(vocabulary.is_token(f" {each}", after=":") for each in (word, first[word], second[word]))
        ]
        return distinct(rng, usable, count, "words that are single tokens, as are their partners under each relation")

    def question(self, problem: str, rule: str) -> str:
        return f" {problem}:"

    def answer(self, problem: str, rule: str) -> str:
        return f" {self._relations[rule][problem]}"
