"""One row of numbers for a studied model: how well it does, how strong each stage is, and how strongly it copies."""

from typing import Any

import numpy as np
import pandas as pd

from interp.analyses.effects import share_of_full_effect
from interp.analyses.routing import default_top
from interp.data.prompts import POOLED
from interp.data.sampler import STAGES
from interp.engine.experiment import Experiment
from interp.errors import NotApplicableError
from interp.models.heads import STREAMS
from interp.results.tables import Tables
from interp.studies.joint import patched_together, strongest_heads
from interp.studies.plan import Plan

STRENGTHS = (
    *STAGES,
    *(f"{stage}_logits" for stage in STAGES),
    "copying",
    *(f"{measure}_{stream}" for measure in ("copying", "contribution") for stream in STREAMS),
    "margin",
)
ROUTES = 0.1  # the least mean routing of a head that counts; the slopes of the others would only add noise


def strengths(experiment: Experiment, plan: Plan, tables: Tables) -> dict[str, Any]:
    """From a study's tables. What does not apply to this model is NaN."""
    own = {
        name: tables[name][(tables[name].model == experiment.name) & (tables[name].shots == plan.shots)]
        for name in ("behaviour", "routing", "routing_streams")
    }
    (behaviour,) = own["behaviour"][own["behaviour"].rule == POOLED].to_dict("records")
    row = {"model": experiment.name, "accuracy": behaviour["accuracy"]} | dict.fromkeys(STRENGTHS, float("nan"))
    for stage in STAGES:
        try:
            ranked = strongest_heads(experiment, stage, tables.get("stages"), default_top(experiment.model.cfg))
        except NotApplicableError:
            continue
        joint = patched_together(experiment, stage, plan, ranked)
        row[stage] = share_of_full_effect(*(joint[column].to_numpy() for column in ("effect", "swing", "set"))).value
        row[f"{stage}_logits"] = float(joint.effect.mean())
    streams = own["routing_streams"].query("rule == @POOLED and component in @STREAMS")
    row |= {f"contribution_{each.component}": each.contribution for each in streams.itertuples()}
    return row | copying(own["routing"]) | {"margin": behaviour["margin"]}


def copying(routing: pd.DataFrame) -> dict[str, float]:
    """The logits that a stream would add if each of its heads that route gave all its attention to the side it favours.

    A head that finds the wrong answer and suppresses it does the same job as one that copies the right answer.
    """
    heads = routing[routing.rule == POOLED]
    side = np.sign(heads.routing) * (heads.routing.abs() >= ROUTES)
    by_stream = (heads.copying_strength * side).groupby(heads.stream, observed=True).sum()
    return {"copying": float(by_stream.sum()), **{f"copying_{name}": float(each) for name, each in by_stream.items()}}
