"""What a task is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from interp.data.vocabulary import Vocabulary
from interp.errors import InterpError


class Task(ABC):
    """A kind of problem, and the rules that could answer it.

    A prompt is some solved problems, one a line, and then a question. With two rules that answer the same questions,
    every analysis applies. Write `draw`, `question` and `answer`; the rest is optional.

    Attributes:
        rules: The rules' names, which you must give.
        ending: What follows each solved problem. By default a newline.
    """

    rules: Sequence[str]
    ending = "\n"  # what follows an answer

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int, vocabulary: Vocabulary) -> Sequence[Any]:
        """`count` problems, of any type. The first becomes the query."""

    @abstractmethod
    def question(self, problem: Any, rule: str) -> str | Sequence[str]:
        """The text before the answer. Given as a list, each piece must stay one token."""

    @abstractmethod
    def answer(self, problem: Any, rule: str) -> str:
        """One token in context, with its leading space if it has one."""

    def mirror(self, problem: Any) -> Any:
        """A problem that the second rule answers as the first rule answers this one, or None.

        Donors are mirrors, so that a patch carries the rule and no new answer. Without, they ask another question.
        """
        return None

    def wrong(self, problem: Any, rule: str, previous: Any) -> str:
        """The correct answer's rival: by default, the next rule's. `previous` is the last example."""
        if len(self.rules) < 2:
            raise InterpError(f"{self!r} has one rule, so it must say which answer is wrong. Give it a method `wrong`.")
        return self.answer(problem, self.rules[(list(self.rules).index(rule) + 1) % len(self.rules)])

    def rest(self, problem: Any, rule: str) -> str | Sequence[str]:
        """The text after the answer."""
        return self.ending

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.rules)})"
