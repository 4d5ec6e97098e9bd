"""One row of numbers for a studied model: how well it does, how strong each stage is, and how strongly it copies."""

from typing import Any

import numpy as np
import pandas as pd

from interp.data.prompts import POOLED
from interp.data.sampler import STAGES
from interp.engine.experiment import Experiment
from interp.errors import NotApplicableError
from interp.models.heads import STREAMS
from interp.results.tables import Tables
from interp.studies.identity_rules.error_kinds import KINDS
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.rescue import rescue_tables
from interp.studies.identity_rules.specialisation import held_out_pairs, measure_stage

STRENGTHS = (
    *STAGES,
    *(f"{stage}_{measure}" for measure in ("logits", "layer") for stage in STAGES),
    "abstraction_d_prime",
    "induction_d_prime",
    "copying",
    *(f"{measure}_{stream}" for measure in ("copying", "contribution") for stream in STREAMS),
    "margin",
)
_ERRORS = (*KINDS, "routing_by_controls")
WITH_SIMILAR_ITEMS = (
    "accuracy_similar",
    "wrong_copy_similar",
    *(f"errors_{kind}" for kind in _ERRORS),
    "routing_surplus",
)
ROUTES = 0.1  # the least mean routing of a head that counts; the slopes of the others would only add noise


def strengths(experiment: Experiment, plan: Plan, tables: Tables) -> dict[str, Any]:
    """Make a model's row, from its study's tables and from new measurements. What does not apply to it is NaN."""
    experiment = experiment.with_one_draw()  # the seeds are the clusters here, and each has a direction of its own

    def pooled_rows(name: str) -> pd.DataFrame:
        table = tables[name]
        return table[(table.model == experiment.name) & (table.shots == plan.shots) & (table.rule == POOLED)]

    (behaviour,) = pooled_rows("behaviour").to_dict("records")
    row = {"model": experiment.name, "accuracy": behaviour["accuracy"]} | dict.fromkeys(STRENGTHS, float("nan"))
    for stage in STAGES:
        row |= _stage_strengths(experiment, stage, plan)
    for part in pooled_rows("routing_streams").itertuples():
        if part.component in STREAMS:
            row[f"contribution_{part.component}"] = part.contribution
    row |= copying(pooled_rows("routing"))
    row["margin"] = behaviour["margin"]
    if plan.similarity:
        row |= _with_similar_items(experiment, plan, tables["similarity"])
    return row


def _stage_strengths(experiment: Experiment, stage: str, plan: Plan) -> dict[str, float]:
    try:
        measures = measure_stage(experiment, stage, plan, held_out_pairs(experiment, stage, plan))
    except NotApplicableError:
        return {}
    row = {
        stage: measures.share("effect").value,
        f"{stage}_layer": measures.share("of_layer").value,
        f"{stage}_logits": float(measures.patched.effect.mean()),
    }
    if d_prime := measures.d_prime:
        row[f"{stage}_d_prime"] = d_prime.value
    return row


def _with_similar_items(experiment: Experiment, plan: Plan, curves: pd.DataFrame) -> dict[str, float]:
    """Give the accuracy at the judged similarity, and the errors of each kind as shares of all prompts.

    `routing_surplus` is the share of prompts that pointing the retrieval heads mends beyond the controls, minus half of
    the error rate. Suppose that this repair closes more than half of the gap in accuracy between two models. Then,
    and only then, the less accurate model has the higher surplus.
    """
    is_judged = (curves.model == experiment.name) & (curves.rule == POOLED) & (curves.similarity == plan.similarity)
    (behaviour,) = curves[is_judged].itertuples()
    row = dict.fromkeys(WITH_SIMILAR_ITEMS, np.nan)
    row["accuracy_similar"] = behaviour.accuracy
    row["wrong_copy_similar"] = behaviour.wrong_copy

    prompts = experiment.dataset(plan.shots, plan.prompts)
    try:
        rescued = rescue_tables(experiment, prompts, None, plan.top, plan.controls, steers=False)
    except NotApplicableError:  # it makes no errors, or has no heads that route
        return row
    if "rescue_kinds" not in rescued:  # there are too few prompts to decode the rule
        return row
    pooled = rescued["rescue_kinds"].iloc[-1]
    for kind in _ERRORS:
        row[f"errors_{kind}"] = pooled[kind] * pooled.n / len(prompts)
    error_rate = pooled.n / len(prompts)
    mended_beyond_controls = row["errors_routing"] - row["errors_routing_by_controls"]
    row["routing_surplus"] = mended_beyond_controls - error_rate / 2
    return row


def copying(routing: pd.DataFrame) -> dict[str, float]:
    """Sum the logits that each stream would add if its routing heads gave all their attention to the side they favour.

    A head that finds the wrong answer and suppresses it does the same job as one that copies the right answer.
    """
    heads = routing[routing.rule == POOLED]
    routes = heads.routing.abs() >= ROUTES
    favoured_side = np.sign(heads.routing).where(routes, 0)
    by_stream = (heads.copying_strength * favoured_side).groupby(heads.stream, observed=True).sum()
    row = {"copying": float(by_stream.sum())}
    for stream, logits in by_stream.items():
        row[f"copying_{stream}"] = float(logits)
    return row
