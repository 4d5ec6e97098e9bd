"""What each variant makes a model predict on one prompt. A metric is one number, and so cannot hold the top outputs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import Variant
from interp.engine import readouts
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.engine.steps import Steps
from interp.engine.sweep import prepare


class Outcome(NamedTuple):
    """The prediction of one run. Each output is given as its id and its probability."""

    margin: float
    effect: float  # the margin, less that of the unedited run
    answers: list[tuple[int, float]]  # the correct answer, and then the wrong one
    top: list[tuple[int, float]]  # the likeliest first


def sweep_outcomes(experiment: Experiment, prompt: Prompt, variants: Sequence[Variant], n_top: int) -> list[Outcome]:
    """Return the outcome of the unedited run, and then of each variant. The prompt's answers must be single tokens."""
    (prompt,), _, bound = prepare(experiment, Dataset([prompt]), variants)
    shards = split(bound) or [[]]
    work = partial(_measure, prompt=prompt, n_top=n_top)
    outcomes: list[Outcome] = []
    # Each shard has an unedited run of its own, whose rounding its variants share.
    for baseline, *rows in experiment.map(work, shards, f"{len(variants):,} edits"):
        if not outcomes:
            outcomes.append(_outcome(baseline, baseline))
        outcomes += [_outcome(row, baseline) for row in rows]
    return outcomes


def _measure(engine: Engine, variants: Sequence[Steps], prompt: Prompt, n_top: int) -> Tensor:
    """Return a row for the unedited run and each variant: the margin, some outputs' ids, and their probabilities."""
    model = engine.model
    answers = torch.tensor([prompt.correct_id, prompt.wrong_id], device=model.device)

    def ids_and_probabilities(logits: Tensor, *_: object) -> Tensor:
        top = logits.topk(min(n_top, logits.shape[-1])).indices
        ids = torch.cat([answers.expand(len(logits), 2), top], dim=-1)
        return torch.cat([ids, logits.softmax(-1).gather(-1, ids)], dim=-1)

    readout = readouts.together([readouts.margin(model, [prompt]), readouts.OfLogits(engine, ids_and_probabilities)])
    return engine.sweep([prompt], readout, variants=variants)[0].double()


def _outcome(row: Tensor, baseline: Tensor) -> Outcome:
    """Unpack one of the rows that `_measure` gives."""
    margin = float(row[0])
    ids, probabilities = row[1:].view(2, -1).tolist()
    outputs = list(zip(map(int, ids), probabilities, strict=True))
    return Outcome(margin, effect=margin - float(baseline[0]), answers=outputs[:2], top=outputs[2:])
