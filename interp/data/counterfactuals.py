"""Prompts and pairs of the tasks that are not text: the relational games, and sorting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from interp.data import games
from interp.data.prompts import POOLED, Prompt, single
from interp.data.sampler import SPLITS
from interp.errors import require_count
from interp.models.inputs import AnyPrompt

COUNTERFACTUAL = "counterfactual"  # their one stage
Wrap = Callable[..., AnyPrompt]  # a model's `prompt`


class Case(NamedTuple):
    """One side of a pair."""

    tokens: AnyPrompt
    answer: int
    rule: str


@dataclass(frozen=True)
class Counterfactuals:
    """Draws prompts and pairs, as a `Sampler` does for text.

    A set is two prompts that differ little, and each one's answer is wrong for the other.
    """

    draw: Callable[[np.random.Generator], Sequence[Case]]
    seed: int
    rules = (POOLED,)
    shots = None
    has_rivals = False

    @classmethod
    def of_game(cls, game: str, wrap: Wrap, seed: int) -> "Counterfactuals":
        def draw(rng: np.random.Generator) -> list[Case]:
            cases = []
            for answer, scene in enumerate(games.draw_pair(game, rng, held_out=True)):
                image = wrap(games.render(scene), text=games.describe(scene))
                cases.append(Case(image, answer, games.CLASSES[answer]))
            return cases

        return cls(draw, seed)

    @classmethod
    def of_sorting(cls, length: int, items: int, wrap: Wrap, seed: int) -> "Counterfactuals":
        """Make pairs whose target stops part of the way, and whose next item changes places with a later one."""

        def draw(rng: np.random.Generator) -> list[Case]:
            source = draw_unsorted(rng, 1, length, items)[0]
            done = int(rng.integers(length - 1))
            later = int(rng.integers(done + 1, length))
            swapped = source.copy()
            swapped[[done, later]] = source[[later, done]]

            target = sorting_target(source)
            target_so_far = target[: done + 1]
            return [
                Case(wrap(source, target_so_far), int(target[1 + done]), POOLED),
                Case(wrap(swapped, target_so_far), int(target[1 + later]), POOLED),
            ]

        return cls(draw, seed)

    def prompts(self, sets: int, split: str = "test") -> list[Prompt]:
        """Return both prompts of each set. There is one kind of pair, so each has the other as its donor."""
        require_count("prompts", sets)
        return [pair for number in range(sets) for pair in self.pairs(COUNTERFACTUAL, number, split)]

    def pairs(self, stage: str, number: int, split: str, rule: str | None = None) -> tuple[Prompt, Prompt]:
        """Return one set's pair, in both directions."""
        rng = np.random.default_rng([self.seed, SPLITS.index(split), number])
        first, second = self.draw(rng)
        return _pair(first, second, number), _pair(second, first, number)


def _pair(recipient: Case, donor: Case, cluster: int) -> Prompt:
    return Prompt(
        recipient.tokens,
        correct=single(recipient.answer),
        wrong=single(donor.answer),
        rule=recipient.rule,
        cluster=cluster,
        donor=Prompt(donor.tokens, correct=single(donor.answer)),
        drawn=True,
    )


def draw_unsorted(rng: np.random.Generator, count: int, length: int, items: int) -> NDArray[np.int64]:
    """Draw `count` sequences to sort, [sequence, position], with no item twice in a sequence."""
    return rng.random((count, items)).argsort()[:, :length]


def sorting_target(sources: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each item's place in sorted order, after a start token whose id is the length.

    `sources` is [position] or [sequence, position].
    """
    length = sources.shape[-1]
    start = np.full((*sources.shape[:-1], 1), length)
    ranks = sources.argsort().argsort()
    return np.concatenate([start, ranks], axis=-1)
