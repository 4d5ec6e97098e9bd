"""Prompts and pairs of the tasks that are not text: the relational games, and sorting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from interp.data import games
from interp.data.prompts import POOLED, Prompt, single
from interp.data.sampler import SPLITS
from interp.errors import require_count
from interp.models.inputs import AnyPrompt

COUNTERFACTUAL = "counterfactual"  # their one stage
Wrap = Callable[..., AnyPrompt]  # a model's `prompt`
Case = tuple[AnyPrompt, int, str]  # a prompt, its answer and its rule


@dataclass(frozen=True)
class Counterfactuals:
    """Like a `Sampler`. A set is two prompts that differ little, and each one's answer is wrong for the other."""

    draw: Callable[[np.random.Generator], Sequence[Case]]
    seed: int
    rules = (POOLED,)
    shots = None
    has_rivals = False

    @classmethod
    def of_game(cls, game: str, wrap: Wrap, seed: int) -> "Counterfactuals":
        def draw(rng: np.random.Generator) -> list[Case]:
            scenes = enumerate(games.draw_pair(game, rng, held_out=True))
            return [(wrap(games.render(each), text=games.describe(each)), at, games.CLASSES[at]) for at, each in scenes]

        return cls(draw, seed)

    @classmethod
    def of_sorting(cls, length: int, items: int, wrap: Wrap, seed: int) -> "Counterfactuals":
        """The target stops part of the way, and the item that comes next changes places with a later one."""

        def draw(rng: np.random.Generator) -> list[Case]:
            source, done = draw_unsorted(rng, 1, length, items)[0], int(rng.integers(length - 1))
            target, swapped = sorting_target(source), source.copy()
            later = int(rng.integers(done + 1, length))
            swapped[[done, later]] = source[[later, done]]
            cases = (source, target[1 + done]), (swapped, target[1 + later])
            return [(wrap(each, target[: done + 1]), int(answer), POOLED) for each, answer in cases]

        return cls(draw, seed)

    def prompts(self, sets: int, split: str = "test") -> list[Prompt]:
        """Both prompts of each set. There is one kind of pair, so each has the other as its donor."""
        require_count("prompts", sets)
        return [pair for number in range(sets) for pair in self.pairs(COUNTERFACTUAL, number, split)]

    def pairs(self, stage: str, number: int, split: str, rule: str | None = None) -> tuple[Prompt, Prompt]:
        first, second = self.draw(np.random.default_rng([self.seed, SPLITS.index(split), number]))

        def pair(recipient: Case, donor: Case) -> Prompt:
            (tokens, answer, rule), (other, target, _) = recipient, donor
            giver = Prompt(other, single(target))
            return Prompt(tokens, single(answer), single(target), rule, number, donor=giver, drawn=True)

        return pair(first, second), pair(second, first)


def draw_unsorted(rng: np.random.Generator, count: int, length: int, items: int) -> NDArray[np.int64]:
    """Sources for sorting: `count` rows of distinct items."""
    return rng.random((count, items)).argsort()[:, :length]


def sorting_target(sources: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each item's place in sorted order, after a start token whose id is the length."""
    length = sources.shape[-1]
    return np.concatenate([np.full((*sources.shape[:-1], 1), length), sources.argsort().argsort()], axis=-1)
