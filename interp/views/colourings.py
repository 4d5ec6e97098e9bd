"""The ways to colour the explorer's grid of heads: by direct contribution, or by the results of a run."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from interp.errors import InterpError
from interp.models.heads import all_heads
from interp.models.model import HookedModel
from interp.plots.evidence import is_estimated, is_significant, name_of_test
from interp.plots.heads import what_is_measured
from interp.results.result import Result

# A colouring has a `key` in the menu, a `label`, and the `values` of all heads, layer by layer. That of a run also has
# each head's `intervals`, `marks` and whether it is `estimated`, a `verdict`, and the `reach` of its colour scale.
Colouring = dict[str, Any]

# A scale reaches at least this far, in the metric's unit, so that a run with nothing but noise is pale.
_LEAST_REACH = {"margin": 1.0, "logprob": 1.0, "probability": 0.1, "accuracy": 0.1, "kl": 0.1, "kl_text": 0.1}


def contribution_colouring(totals: Tensor, answer_names: Sequence[str]) -> Colouring:
    """Colour by `totals`, which are each head's contribution to one answer over another, as [layer, head]."""
    answer, rival = answer_names
    label = f"what each head adds directly to the margin of “{answer}” over “{rival}” (logits)"
    return {"key": "contribution", "label": label, "values": totals.flatten().tolist()}


def run_colourings(result: Result, model: HookedModel) -> list[Colouring]:
    """Colour by each stage's mediation effect, and by routing, as far as the run has them for this model."""
    names = _names_in_run(result, model)
    keys = result.manifest.get("keys", {})
    colourings = []
    mediation = result.tables.get("mediation")
    if mediation is not None:
        of_model = mediation[mediation.model.isin(names)]
        for stage, of_stage in of_model.groupby("stage", sort=False):
            for key, rows in _sets_of_heads(str(stage), of_stage, keys.get("mediation", ["model"])):
                colourings.append({"key": key, **_mediation_colouring(model, rows, of_model)})
    routing = result.tables.get("routing")
    if routing is not None:
        of_model = routing[routing.model.isin(names) & (routing.rule == "all")]
        for key, rows in _sets_of_heads("routing", of_model, keys.get("routing", ["model"])):
            colourings.append({"key": key, **_routing_colouring(model, rows)})
    if not colourings:
        raise InterpError(
            f"The run has neither mediation nor routing for {names[0]}. Give one from mediate, route or study."
        )
    return colourings


def _sets_of_heads(name: str, rows: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield sets with one row for each head, and a name for each. A grid or a combined run has several sets."""
    naming_keys: list[str] = []
    n_sets = 1
    for key in keys:
        n_sets_with_key = len(rows.drop_duplicates([*naming_keys, key]))
        if key not in ("layer", "head") and n_sets_with_key > n_sets:
            naming_keys.append(key)
            n_sets = n_sets_with_key
    if naming_keys:
        for values, of_set in rows.groupby(naming_keys, sort=False, dropna=False):
            settings = [f"{key} {value}" for key, value in zip(naming_keys, values, strict=True)]
            yield ", ".join([name, *settings]), of_set
    elif len(rows):
        yield name, rows


def _mediation_colouring(model: HookedModel, rows: pd.DataFrame, of_model: pd.DataFrame) -> Colouring:
    """Colour by one stage's `rows`, on a scale that it shares with the other stages `of_model`."""
    metric = rows.metric.iloc[0]
    comparable_effects = of_model.effect[of_model.metric == metric]
    significant = is_significant(rows)
    if rows.p_fwer.isna().all() or is_estimated(rows).all():
        verdict = "The run did not test these effects."
    elif significant.any():
        verdict = f"Dots mark the significant heads: {significant.sum()} of {len(rows)} ({name_of_test(rows)})."
    else:
        verdict = f"No head is significant ({name_of_test(rows)})."
    measured = what_is_measured(rows)
    label = f"the mean change in {measured} when one head is patched, over {rows.n.iloc[0]} pairs"
    if "target" in measured:
        label += ". The target is the answer that a pair's donor implies"
    return {
        "label": label,
        "verdict": verdict,
        "reach": max(float(comparable_effects.abs().max()), _LEAST_REACH.get(metric, 0.0)),
        **_cells(model, rows.assign(significant=significant), value_column="effect", mark_column="significant"),
    }


def _routing_colouring(model: HookedModel, rows: pd.DataFrame) -> Colouring:
    if rows.positive_routing.any():
        verdict = f"Dots mark the positive-routing heads that the run chose: {rows.positive_routing.sum()}."
    else:
        verdict = "No head passed the run's test of positive routing."
    return {
        "label": f"the mean attention to the correct source minus the wrong one, over {rows.n.iloc[0]} prompts",
        "verdict": verdict,
        "reach": 1.0,  # all of a head's attention
        **_cells(model, rows, value_column="routing", mark_column="positive_routing"),
    }


def _names_in_run(result: Result, model: HookedModel) -> list[str]:
    """Find the names that a run's tables give to the model with these weights. A combined run can have several."""
    fingerprints = model.quick_fingerprint(), model.fingerprint()
    models = result.manifest.get("models")
    if not models:
        raise InterpError("The run has neither mediation nor routing. Give one from mediate, route or study.")
    names = [name for name, description in models.items() if description["fingerprint"] in fingerprints]
    if not names:
        raise InterpError(
            f"The run has no results for the weights of {model.origin.name}. It holds {', '.join(models)}."
        )
    return names


def _cells(model: HookedModel, rows: pd.DataFrame, value_column: str, mark_column: str) -> dict[str, list[Any]]:
    """Give each head's value, interval and dot, and whether it is an estimate, in the order of the grid."""
    ordered = rows.set_index(["layer", "head"]).loc[all_heads(model.cfg)]
    ends = ordered.reindex(columns=[f"{value_column}_low", f"{value_column}_high"]).to_numpy(float)
    return {
        "values": ordered[value_column].tolist(),
        "intervals": [interval.tolist() if np.isfinite(interval).all() else None for interval in ends],
        "marks": ordered[mark_column].tolist(),
        "estimated": is_estimated(ordered).tolist(),
    }
