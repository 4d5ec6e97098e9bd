"""What zeroing or patching each head, and each relation, does to the answer on one prompt."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from interp.data.options import Options
from interp.data.prompts import Prompt
from interp.edits import At, Patch, Zero
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.progress import Progress
from interp.engine.shards import LocalExecutor, split
from interp.engine.variants import Steps, bind
from interp.models.heads import all_heads
from interp.models.model import HookedModel
from interp.plots.maps import visible

Effects = Literal["all", "heads", "none"]

BYTES_PER_OUTCOME = 250  # in the page, with room for long tokens
_TOP = 5


def editable(model: HookedModel, effects: Effects, layers: Sequence[int]) -> list[At]:
    """Every head, so that the grid is whole, and the relations of `layers`."""
    heads = [At.of(head) for head in all_heads(model.cfg)]
    relations = [At("relations", layer, index) for layer in layers for index in range(model.cfg.n_relations)]
    return {"all": heads + relations, "heads": heads, "none": []}[effects]


def measure_outcomes(
    model: HookedModel, prompt: Prompt, edit: type[Zero | Patch], places: Sequence[At], progress: bool
) -> dict[str, Any]:
    """The outcome of the `intact` model, and with each edit of the `heads` and `relations` among `places`.

    An outcome has the `margin`, its change from the intact model's (`effect`), and [label, probability] for the `top`
    outputs and for the two `answers`. Those of `heads` and `relations` are keyed by `layer.index`.
    """
    experiment = Experiment(model, Options(), model.origin.name, LocalExecutor(None, 0), Progress(progress))
    shards = split(bind(model, [edit(at) for at in places], [prompt])) or [[]]
    parts = list(experiment.map(partial(_sweep, prompt=prompt), shards, f"{len(places):,} edits"))
    label = cache(lambda index: visible(model.answer_label(int(index))))

    def outcome(row: Tensor, intact: Tensor) -> dict[str, Any]:
        ids, probabilities = row[1:].view(2, -1).tolist()
        outputs = [[label(index), float(f"{share:.4g}")] for index, share in zip(ids, probabilities, strict=True)]
        margin, effect = (float(f"{value:.6g}") for value in (row[0], row[0] - intact[0]))
        return {"margin": margin, "effect": effect, "answers": outputs[:2], "top": outputs[2:]}

    outcomes = [outcome(row, part[0]) for part in parts for row in part[1:]]
    found: dict[str, Any] = {"intact": outcome(parts[0][0], parts[0][0]), "heads": {}, "relations": {}}
    for at, each in zip(places, outcomes, strict=True):
        found["heads" if at.site == "z" else "relations"][f"{at.layer}.{at.units[0]}"] = each  # type: ignore[index]
    return found


def _sweep(engine: Engine, variants: Sequence[Steps], prompt: Prompt) -> Tensor:
    """A row for the unedited run and then for each variant: the margin, some outputs' ids, and their probabilities.

    This is the sweep behind `engine.sweep`, whose metrics are one number each and so cannot hold the top outputs.
    """
    model = engine.model
    answers = torch.tensor([prompt.correct_id, prompt.wrong_id], device=model.device)

    def read(residual: Tensor, *_: Tensor) -> Tensor:
        logits = model.read_logits(residual)
        top = logits.topk(min(_TOP, logits.shape[-1])).indices
        ids = torch.cat([answers.expand(*top.shape[:2], 2), top], dim=-1)
        margin = model.read_margin(residual, answers[:1], answers[1:])
        return torch.cat([margin[..., None], ids, logits.softmax(-1).gather(-1, ids)], dim=-1)

    return engine.sweep([prompt], read, variants=variants)[0].double()
