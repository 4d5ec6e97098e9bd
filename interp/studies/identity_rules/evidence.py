"""Running the analyses on a model, and the extra measurements that the claims need."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from interp.analyses.pairs import pairs_to_patch
from interp.analyses.patching.interventions import Condition, intervention_tables, parse_conditions
from interp.analyses.patching.mediation import mediation_tables
from interp.data.dataset import Dataset
from interp.data.sampler import STAGES
from interp.engine.controls import equalising_share
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.errors import NotApplicableError
from interp.metrics import ACCURACY, MARGIN
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.results.session import of_experiment
from interp.results.summaries import by_rule, head_columns, heads_of
from interp.results.tables import Tables, join_tables
from interp.studies.identity_rules.behaviour import behaviour_by_shots, ruleless_control
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.routing import routing_tables
from interp.studies.identity_rules.stages import stage_tables

_SMALL = 10**7  # parameters; in a larger model, exact stages would take longer than all the rest


def run_model(experiment: Experiment, plan: Plan) -> Tables:
    prompts = experiment.dataset(plan.shots, plan.prompts)
    # Routing goes first, so that the clean runs that the engine keeps are those that every later step needs.
    routing, heads = routing_tables(experiment, prompts, plan.top)
    tables = [behaviour_by_shots(experiment, plan.curve, plan.prompts)]
    for stage in STAGES:
        try:
            tables.append(_mediate(experiment, stage, plan))
        except NotApplicableError as error:
            experiment.note(f"{stage} is left out. {error}")
    tables += [
        routing,
        *_interventions(experiment, plan, *experiment.split(prompts)[:2], heads),
        ruleless_control(experiment, plan.shots, plan.prompts),
    ]
    try:
        tables.append(_locate(experiment, plan))
    except NotApplicableError as error:
        experiment.note(f"locating the stages is left out. {error}")
    return of_experiment(experiment, join_tables(tables))


def _mediate(experiment: Experiment, stage: str, plan: Plan) -> Tables:
    pairs, positions = pairs_to_patch(experiment, stage, plan.shots, plan.pairs, plan.unfiltered)
    return mediation_tables(experiment, pairs, positions, plan.method)


def _locate(experiment: Experiment, plan: Plan) -> Tables:
    is_small = experiment.model.n_parameters <= _SMALL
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
    """Choose the scale above 1 that helps most on the discovery prompts and does no harm, or else the least harm."""
    scales = sorted({scale for scale in plan.scales if scale > 1})
    gains = dict.fromkeys(("gain", "worst_rule_gain", "accuracy_gain"), np.nan)
    table = pd.DataFrame({"scale": scales, **gains, "chosen": False})
    if not scales:
        return table
    variants = [Condition("scale", scale).variant(heads, ("final",)) for scale in scales]
    swept = sweep(experiment.for_choosing(), discovery, variants, [MARGIN, ACCURACY])
    right = (swept.of(MARGIN) > 0).astype(float)
    forced_choice = right[:, 1:] - right[:, :1]
    table["gain"] = forced_choice.mean(0)
    table["worst_rule_gain"] = np.min([forced_choice[mask].mean(0) for _, mask in by_rule(swept.trials.rule)], axis=0)
    table["accuracy_gain"] = swept.effects_on(ACCURACY).mean(0)
    harm = -table[["worst_rule_gain", "accuracy_gain"]].min(axis=1).clip(upper=0)
    best = min(table.index, key=lambda row: (harm[row], -table.gain[row]))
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
