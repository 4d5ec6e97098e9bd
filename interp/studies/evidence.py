"""Running the analyses on a model, and the extra measurements that the claims need."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial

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
from interp.engine.controls import equalising_share
from interp.engine.experiment import Experiment
from interp.engine.metrics import MARGIN
from interp.engine.sweep import sweep
from interp.errors import NotApplicableError
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.results.growth import with_enough_prompts
from interp.results.session import of_experiment
from interp.results.summaries import by_rule, head_columns, heads_of
from interp.results.tables import Tables, join_tables
from interp.studies.plan import Plan
from interp.studies.verdicts import FEWEST_ERRORS

_SMALL = 10**7  # parameters; in a larger model, exact stages or many more prompts would take longer than all the rest
_MOST_GROWTH = 10


def run_model(experiment: Experiment, plan: Plan) -> Tables:
    prompts = experiment.dataset(plan.shots, plan.prompts)
    # Routing goes first, so that the clean runs that the engine keeps are those that every later step needs.
    routing, heads = routing_tables(experiment, prompts, plan.top)
    tables = [behaviour_by_shots(experiment, plan.curve, plan.prompts)]
    for stage in STAGES:
        try:
            tables.append(with_enough_prompts(experiment, partial(_mediate, stage=stage, plan=plan)))
        except NotApplicableError as error:
            experiment.note(f"{stage} is left out. {error}")
    tables += [
        routing,
        _with_more_wrong_copies(experiment, plan, routing["routing_trials"]),
        *_interventions(experiment, plan, *experiment.split(prompts)[:2], heads),
        ruleless_control(experiment, plan.shots, plan.prompts),
    ]
    try:
        tables.append(with_enough_prompts(experiment, partial(_locate, plan=plan)))
    except NotApplicableError as error:
        experiment.note(f"locating the stages is left out. {error}")
    return of_experiment(experiment, join_tables(tables))


def _with_more_wrong_copies(experiment: Experiment, plan: Plan, trials: pd.DataFrame) -> Tables:
    """Claim 4 is about wrong copies. Where items were made alike to get errors, and few are such, more are drawn."""
    count = int((trials.outcome == "wrong_copy").sum())
    if count >= FEWEST_ERRORS or not experiment.model.origin.similar_items or not _is_small(experiment):
        return {}
    growth = min(_MOST_GROWTH, math.ceil(3 * FEWEST_ERRORS / max(count, 1)))
    more = routing_tables(experiment, experiment.dataset(plan.shots, growth * plan.prompts), plan.top)[0]
    return {"more_routing_trials": more["routing_trials"]}


def _is_small(experiment: Experiment) -> bool:
    return experiment.model.n_parameters <= _SMALL


def _mediate(experiment: Experiment, stage: str, plan: Plan) -> Tables:
    pairs, positions = pairs_to_patch(experiment, stage, plan.shots, plan.pairs, plan.unfiltered)
    return mediation_tables(experiment, pairs, positions, plan.method)


def _locate(experiment: Experiment, plan: Plan) -> Tables:
    is_small = _is_small(experiment)
    method = "screen" if plan.method == "exact" and not is_small else plan.method
    return stage_tables(experiment, plan.shots, plan.pairs, plan.unfiltered, method, roles=is_small)


def _interventions(
    experiment: Experiment, plan: Plan, discovery: Dataset, test: Dataset, heads: tuple[Head, ...]
) -> list[Tables]:
    tables, cfg = [], experiment.model.cfg
    if heads:
        scales = _choose_scale(experiment, plan, discovery, heads)
        judged = [Condition("mean"), *(Condition("scale", each) for each in scales.scale[scales.chosen])]
        tables.append({"amplification": scales})
        tables += [
            {"peers": _peer_effects(experiment, discovery, test, heads, each)} for each in judged if plan.controls
        ]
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


def peers_of(cfg: ModelConfig, chosen: Sequence[Head], norms: Mapping[Head, float]) -> pd.DataFrame:
    """The heads of the chosen ones' layers and streams, each with how far to edit it.

    All the heads of one such group then change by the same norm: the mean of that for its chosen ones.
    """
    table = head_columns(cfg).assign(chosen=[head in chosen for head in norms], norm=list(norms.values()))
    wanted = table.norm.where(table.chosen).groupby([table.layer, table.stream]).transform("mean")
    return table.assign(share=list(map(equalising_share, wanted, table.norm)))[wanted.notna()].reset_index(drop=True)


def _peer_effects(
    experiment: Experiment, discovery: Dataset, test: Dataset, chosen: Sequence[Head], condition: Condition
) -> pd.DataFrame:
    """What each of those does alone."""
    table = peers_of(experiment.model.cfg, chosen, condition.norms(experiment, discovery, ("final",)))
    variants = [condition.variant([h], ("final",), [s]) for h, s in zip(heads_of(table), table.share, strict=True)]
    margins = sweep(experiment, test, variants, reference=discovery.reference).of(MARGIN)
    means = {"margin": margins.mean(0), "forced_choice": (margins > 0).mean(0)}
    changes = {f"{name}_change": each[1:] - each[0] for name, each in means.items()}
    return table.assign(**asdict(condition), **changes).astype({"scale": float})
