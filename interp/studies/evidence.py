"""Running the analyses on a model, and the extra measurements that the claims need."""

import numpy as np
import pandas as pd

from interp.analyses.behaviour import behaviour_by_shots, ruleless_control
from interp.analyses.interventions import Condition, intervention_tables, parse_conditions
from interp.analyses.mediation import mediation_tables
from interp.analyses.pairs import pairs_to_patch
from interp.analyses.routing import routing_tables
from interp.analyses.stages import stage_tables
from interp.data.dataset import Dataset
from interp.data.sampler import STAGES
from interp.engine.experiment import Experiment
from interp.engine.metrics import MARGIN
from interp.engine.sweep import sweep
from interp.errors import NotApplicableError
from interp.models.heads import Head, all_heads
from interp.results.session import of_experiment
from interp.results.summaries import by_rule
from interp.results.tables import Tables, join_tables
from interp.studies.plan import Plan

_ALWAYS_LOCATED = 10**7  # parameters; in a larger model, locating the stages takes longer than the rest of its study


def run_model(experiment: Experiment, plan: Plan, needs_stages: bool) -> Tables:
    prompts = experiment.dataset(plan.shots, plan.prompts)
    # Routing goes first, so that the clean runs that the engine keeps are those that every later step needs.
    routing, heads = routing_tables(experiment, prompts, plan.top)
    tables = [behaviour_by_shots(experiment, plan.curve, plan.prompts)]
    for stage in STAGES:
        try:
            pairs, positions = pairs_to_patch(experiment, stage, plan.shots, plan.pairs, plan.unfiltered)
            tables.append(mediation_tables(experiment, pairs, positions, plan.method))
        except NotApplicableError as error:
            experiment.note(f"{stage} is left out. {error}")
    tables += [
        routing,
        *_interventions(experiment, plan, *experiment.split(prompts)[:2], heads),
        ruleless_control(experiment, plan.shots, plan.prompts),
    ]
    if needs_stages or experiment.model.n_parameters <= _ALWAYS_LOCATED:
        try:
            tables.append(stage_tables(experiment, plan.shots, plan.pairs, plan.unfiltered, plan.method))
        except NotApplicableError as error:
            experiment.note(f"locating the stages is left out. {error}")
    return of_experiment(experiment, join_tables(tables))


def _interventions(
    experiment: Experiment, plan: Plan, discovery: Dataset, test: Dataset, heads: tuple[Head, ...]
) -> list[Tables]:
    tables, cfg = [], experiment.model.cfg
    if heads:
        tables.append({"amplification": _choose_scale(experiment, plan, discovery, heads)})
        conditions = parse_conditions(["mean", "scale"], plan.scales)
        tables.append(
            intervention_tables(experiment, discovery, test, heads, "positive_routing", conditions, plan.controls)
        )
    else:
        experiment.note("no copying head routes significantly above zero, so there are none to ablate or amplify.")
    if relational := tuple(head for head in all_heads(cfg) if head.stream(cfg) == "relational"):
        tables.append(
            intervention_tables(experiment, discovery, test, relational, "relational", [Condition("mean")], 0, ("all",))
        )
    return tables


def _choose_scale(experiment: Experiment, plan: Plan, discovery: Dataset, heads: tuple[Head, ...]) -> pd.DataFrame:
    """On the discovery prompts: the scale above 1 that helps most while harming neither rule, or else harms least."""
    scales = sorted({scale for scale in plan.scales if scale > 1})
    table = pd.DataFrame({"scale": scales, "gain": np.nan, "worst_rule_gain": np.nan, "chosen": False})
    if scales:
        variants = [Condition("scale", scale).variant(heads, ("final",)) for scale in scales]
        right = (sweep(experiment, discovery, variants).of(MARGIN) > 0).astype(float)
        gains = right[:, 1:] - right[:, :1]
        table["gain"] = gains.mean(0)
        table["worst_rule_gain"] = np.min(
            [gains[mask].mean(0) for _, mask in by_rule([p.rule for p in discovery])], axis=0
        )
        best = max(table.index, key=lambda row: (min(table.worst_rule_gain[row], 0), table.gain[row]))
        table.loc[best, "chosen"] = True
    return table
