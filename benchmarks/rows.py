"""A row of the benchmark: some work, timed in interp and in a peer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import interp
from benchmarks import peers
from benchmarks.measure import Timed, timed
from interp import Head, HookedModel
from interp.data.patterns import Patterns
from interp.data.sampler import Sampler
from interp.models.heads import all_heads

SAMPLED_STEPS = 4
THIRD_ITEMS = list(range(4, 60, 6))  # their positions in the examples of a prompt of `draw_batch`


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    ours: float
    theirs: float
    flops: int | None  # left out where counting would take minutes
    difference: float | None  # left out where the peer gives no numbers to compare
    remark: str = ""
    tolerance: float = 1e-3


@dataclass(frozen=True)
class Loop:
    """A peer's loop has steps that all cost the same, so it is timed on a sample of them."""

    name: str
    seconds: float
    sample: list[int]
    effects: Tensor  # [pair, sampled step]

    @classmethod
    def time(
        cls, name: str, prepare: Callable[[], Callable[[Any], Tensor]], steps: Sequence[Any], count: int = SAMPLED_STEPS
    ) -> "Loop":
        prepared = timed(prepare, 2)
        evenly_spaced = np.linspace(0, len(steps) - 1, count + 2)[1:-1]
        sample = evenly_spaced.round().astype(int).tolist()
        runs = [timed(partial(prepared.result, steps[index]), 1) for index in sample]
        seconds = prepared.seconds + len(steps) * min(run.seconds for run in runs)
        effects = torch.stack([run.result for run in runs], dim=1).cpu()
        return cls(name, seconds, sample, effects)

    def row(self, work: str, ours: Timed, flops: int | None, remark: str = "") -> Row:
        difference = largest_difference(ours.result.flatten(1)[:, self.sample], self.effects)
        return Row(work, self.name, ours.seconds, self.seconds, flops, difference, remark)


def largest_difference(ours: Tensor, theirs: Tensor) -> float:
    return float((ours - theirs).abs().max())


def single_heads(model: HookedModel) -> list[list[Head]]:
    """List the steps of a loop that patches one head at a time."""
    return [[head] for head in all_heads(model.cfg)]


def draw_batch(model: HookedModel, pairs: int) -> peers.Batch:
    """Draw one direction of each cluster, so that no prompt is both a donor and a recipient."""
    task = Sampler(Patterns(["ABA", "ABB"]), model.tokenizer, shots=10, seed=0)
    drawn = [task.pairs("induction", number, "test")[number % 2] for number in range(pairs)]
    return peers.Batch(
        donor=torch.tensor([pair.donor.tokens for pair in drawn], device=model.device),
        recipient=torch.tensor([pair.tokens for pair in drawn], device=model.device),
        target=torch.tensor([pair.wrong_id for pair in drawn], device=model.device),
        answer=torch.tensor([pair.correct_id for pair in drawn], device=model.device),
    )


def patcher(
    model: HookedModel, batch: peers.Batch, positions: list[int], method: str = "exact"
) -> Callable[[], Tensor]:
    return partial(
        interp.patch_heads,
        model,
        batch.donor,
        batch.recipient,
        positions,
        target=batch.target,
        answer=batch.answer,
        method=method,
    )
