"""The ways to colour the explorer's grid of heads: by direct contribution, or by the results of a run."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from torch import Tensor

from interp.errors import InterpError
from interp.models.heads import all_heads
from interp.models.model import HookedModel
from interp.plots.evidence import is_estimated, is_significant
from interp.results.result import Result

Colouring = dict[str, Any]  # its `key` in the menu, its `label`, and the `values` of all heads, layer by layer


def contribution_colouring(totals: Tensor, answer_names: Sequence[str]) -> Colouring:
    """Colour by `totals`, which are each head's contribution to one answer over another, as [layer, head]."""
    answer, rival = answer_names
    label = f"direct contribution to “{answer}” over “{rival}” in the output (logits)"
    return {"key": "contribution", "label": label, "values": totals.flatten().tolist()}


def run_colourings(result: Result, model: HookedModel) -> list[Colouring]:
    """Colour by each stage's mediation effect, and by routing, as far as the run has them for this model."""
    name = _name_in_run(result, model)
    colourings = []
    mediation = result.tables.get("mediation")
    if mediation is not None:
        for stage, rows in mediation[mediation.model == name].groupby("stage", sort=False):
            estimated = "" if (rows.method == "exact").all() else "; crosses mark gradient estimates"
            label = f"{stage}: mediation effect (logits; {rows.n.iloc[0]} pairs{estimated})"
            marked = rows.assign(significant=is_significant(rows))
            cells = _cells(model, marked, value_column="effect", mark_column="significant")
            colourings.append({"key": stage, "label": label, **cells, "marked": "significant"})
    routing = result.tables.get("routing")
    if routing is not None:
        rows = routing[(routing.model == name) & (routing.rule == "all")]
        label = f"routing: attention to the correct source minus the wrong one ({rows.n.iloc[0]} prompts)"
        cells = _cells(model, rows, value_column="routing", mark_column="positive_routing")
        colourings.append({"key": "routing", "label": label, **cells, "marked": "positive-routing"})
    if not colourings:
        raise InterpError(
            f"The run has neither mediation nor routing for {name}. Give one from mediate, route or study."
        )
    return colourings


def _name_in_run(result: Result, model: HookedModel) -> str:
    """Find the name that a run's tables give to the model with these weights."""
    fingerprints = model.quick_fingerprint(), model.fingerprint()
    models = result.manifest.get("models")
    if not models:
        raise InterpError("The run has neither mediation nor routing. Give one from mediate, route or study.")
    for name, description in models.items():
        if description["fingerprint"] in fingerprints:
            return name
    raise InterpError(f"The run has no results for the weights of {model.origin.name}. It holds {', '.join(models)}.")


def _cells(model: HookedModel, rows: pd.DataFrame, value_column: str, mark_column: str) -> dict[str, list[Any]]:
    """Give each head's value, whether it has a dot and whether it is an estimate, in the order of the grid."""
    ordered = rows.set_index(["layer", "head"]).loc[all_heads(model.cfg)]
    return {
        "values": ordered[value_column].tolist(),
        "marks": ordered[mark_column].tolist(),
        "estimated": is_estimated(ordered).tolist(),
    }
