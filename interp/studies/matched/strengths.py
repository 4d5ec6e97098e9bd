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
WITH_SIMILAR_ITEMS = ("accuracy_similar", "wrong_copy_similar", *(f"errors_{k}" for k in _ERRORS), "routing_surplus")
ROUTES = 0.1  # the least mean routing of a head that counts; the slopes of the others would only add noise


def strengths(experiment: Experiment, plan: Plan, tables: Tables) -> dict[str, Any]:
    """From a study's tables. What does not apply to this model is NaN."""
    experiment = experiment.with_one_draw()  # the seeds are the clusters here, and each has a direction of its own
    own = {
        name: tables[name][(tables[name].model == experiment.name) & (tables[name].shots == plan.shots)]
        for name in ("behaviour", "routing", "routing_streams")
    }
    (behaviour,) = own["behaviour"][own["behaviour"].rule == POOLED].to_dict("records")
    row = {"model": experiment.name, "accuracy": behaviour["accuracy"]} | dict.fromkeys(STRENGTHS, float("nan"))
    for stage in STAGES:
        try:
            measured = measure_stage(experiment, stage, plan, held_out_pairs(experiment, stage, plan))
        except NotApplicableError:
            continue
        row[stage], row[f"{stage}_layer"] = (measured.share(column).value for column in ("effect", "of_layer"))
        row[f"{stage}_logits"] = float(measured.patched.effect.mean())
        row |= {f"{stage}_d_prime": d_prime.value} if (d_prime := measured.d_prime) else {}
    streams = own["routing_streams"].query("rule == @POOLED and component in @STREAMS")
    row |= {f"contribution_{each.component}": each.contribution for each in streams.itertuples()}
    row |= copying(own["routing"]) | {"margin": behaviour["margin"]}
    return row | (_with_similar_items(experiment, plan, tables["similarity"]) if plan.similarity else {})


def _with_similar_items(experiment: Experiment, plan: Plan, curves: pd.DataFrame) -> dict[str, float]:
    """The errors of each kind are shares of all prompts.

    `routing_surplus` is what pointing the retrieval heads mends beyond the controls, less half of all errors. So it is
    higher in the less accurate of two models just if that repair closes over half of the gap between them.
    """
    (judged,) = curves[
        (curves.model == experiment.name) & (curves.rule == POOLED) & (curves.similarity == plan.similarity)
    ].itertuples()
    row = dict.fromkeys(WITH_SIMILAR_ITEMS, np.nan)
    row |= {"accuracy_similar": judged.accuracy, "wrong_copy_similar": judged.wrong_copy}
    prompts = experiment.dataset(plan.shots, plan.prompts)
    try:
        kinds = rescue_tables(experiment, prompts, None, plan.top, plan.controls, steers=False)["rescue_kinds"].iloc[-1]
    except (NotApplicableError, KeyError):  # it makes no errors, or has no heads that route
        return row
    row |= {f"errors_{kind}": kinds[kind] * kinds.n / len(prompts) for kind in _ERRORS}
    mended = row["errors_routing"] - row["errors_routing_by_controls"]
    return row | {"routing_surplus": mended - kinds.n / len(prompts) / 2}


def copying(routing: pd.DataFrame) -> dict[str, float]:
    """The logits that a stream would add if each of its heads that route gave all its attention to the side it favours.

    A head that finds the wrong answer and suppresses it does the same job as one that copies the right answer.
    """
    heads = routing[routing.rule == POOLED]
    side = np.sign(heads.routing) * (heads.routing.abs() >= ROUTES)
    by_stream = (heads.copying_strength * side).groupby(heads.stream, observed=True).sum()
    return {"copying": float(by_stream.sum()), **{f"copying_{name}": float(each) for name, each in by_stream.items()}}
