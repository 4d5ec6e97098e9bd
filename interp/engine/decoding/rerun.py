"""The general way to decode: each step runs the whole text so far, one variant at a time.

It serves where earlier keys and values cannot be kept: while a user's hooks are attached, where a later token reaches
earlier ones, in a bridged model that has other state than keys and values, and for a patch along direct paths.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from interp.engine.batches import grouped
from interp.engine.core import Engine
from interp.engine.decoding.runs import Job, Run
from interp.models.text import Ids


class Rerun:
    """A `Decoder` for any language model."""

    def __init__(self, engine: Engine, job: Job, runs: Sequence[Run]) -> None:
        self._engine = engine
        self._job = job
        self.runs = list(runs)

    def start(self) -> Tensor:
        return self.advance(dict.fromkeys(self.runs, ()))

    def advance(self, continuations: Mapping[Run, Ids]) -> Tensor:
        job = self._job
        self.runs = []
        outputs = []
        for runs in grouped(continuations, lambda run: run.variant):
            variant = runs[0].variant
            steps = job.steps(variant) if continuations[runs[0]] else job.steps_in_prompt(variant)
            texts = [job.prompts[run.prompt].continued(continuations[run]) for run in runs]
            outputs.append(self._engine.sweep(texts, last_residual, base=steps)[:, 0])
            self.runs += runs
        return torch.cat(outputs).to(self._engine.model.device)


def last_residual(residual: Tensor, *_: Tensor) -> Tensor:
    """This readout passes a run's output on as it is."""
    return residual
