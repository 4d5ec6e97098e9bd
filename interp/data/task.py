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
        """Draw `count` problems, of any type. The first becomes the query."""

    @abstractmethod
    def question(self, problem: Any, rule: str) -> str | Sequence[str]:
        """Return the text before the answer. If it is a list, each piece must stay one token."""

    @abstractmethod
    def answer(self, problem: Any, rule: str) -> str:
        """Return the answer, which must be one token in context, with its leading space if it has one."""

    def mirror(self, problem: Any) -> Any:
        """Return a problem that the second rule answers as the first rule answers this one, or None.

        Donors are mirrors, so that a patch carries the rule and no new answer. If a task has no mirrors, its donors
        ask another question.
        """
        return None

    def wrong(self, problem: Any, rule: str, previous: Any) -> str:
        """Return the correct answer's rival: by default, the next rule's answer. `previous` is the last example."""
        if len(self.rules) < 2:
            raise InterpError(f"{self!r} has one rule, so it must say which answer is wrong. Give it a method `wrong`.")
        next_index = (list(self.rules).index(rule) + 1) % len(self.rules)
        return self.answer(problem, self.rules[next_index])

    def rest(self, problem: Any, rule: str) -> str | Sequence[str]:
        """Return the text after the answer."""
        return self.ending

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.rules)})"
