"""Running the analyses on a model, and the extra measurements that the claims need."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from interp.analyses.pairs import pairs_to_patch
from interp.analyses.patching.interventions import Condition, intervention_tables, parse_conditions
from interp.analyses.patching.mediation import mediation_tables
from interp.data.dataset import Dataset, Split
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
    """Run all of the study's analyses on one model. One that does not apply is left out, with a note."""
    prompts = experiment.dataset(plan.shots, plan.prompts)
    # Routing goes first, so that the clean runs that the engine keeps are those that every later step needs.
    routing, heads = routing_tables(experiment, prompts, plan.top)
    tables = [behaviour_by_shots(experiment, plan.curve, plan.prompts)]
    for stage in STAGES:
        try:
            tables.append(_mediate(experiment, stage, plan))
        except NotApplicableError as error:
            experiment.note(f"{stage} is left out. {error}")
    tables.append(routing)
    split = experiment.split(prompts)
    tables += _edit_routing_heads(experiment, plan, split, heads)
    tables.append(_ablate_relational_heads(experiment, split))
    tables.append(ruleless_control(experiment, plan.shots, plan.prompts))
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


def _edit_routing_heads(experiment: Experiment, plan: Plan, split: Split, heads: tuple[Head, ...]) -> list[Tables]:
    """Ablate and amplify the positive-routing heads, their controls and their peers, for claims 6 and 7."""
    if not heads:
        experiment.note("no copying head routes significantly above zero, so there are none to ablate or amplify.")
        return []
    scales = _choose_scale(experiment, plan, split.discovery, heads)
    tables = [{"amplification": scales}]
    if plan.controls:
        amplifications = [Condition("scale", scale) for scale in scales.scale[scales.chosen]]
        for condition in (Condition("mean"), *amplifications):
            tables.append({"peers": _peer_effects(experiment, split.discovery, split.test, heads, condition)})
    conditions = parse_conditions(["mean", "scale"], plan.scales)
    tables.append(
        intervention_tables(
            experiment, split.discovery, split.test, heads, "positive_routing", conditions, plan.controls
        )
    )
    return tables


def _ablate_relational_heads(experiment: Experiment, split: Split) -> Tables:
    """Ablate the whole relational stream at every token, for claim 5."""
    cfg = experiment.model.cfg
    heads = tuple(head for head in all_heads(cfg) if head.stream(cfg) == "relational")
    if not heads:
        return {}
    conditions = [Condition("mean")]
    return intervention_tables(
        experiment, split.discovery, split.test, heads, "relational", conditions, n_controls=0, positions=("all",)
    )


def _choose_scale(experiment: Experiment, plan: Plan, discovery: Dataset, heads: tuple[Head, ...]) -> pd.DataFrame:
    """Choose the scale above 1 that helps most on the discovery prompts and does no harm, or else the least harm."""
    scales = sorted({scale for scale in plan.scales if scale > 1})
    gains = dict.fromkeys(("gain", "worst_rule_gain", "accuracy_gain"), np.nan)
    table = pd.DataFrame({"scale": scales, **gains, "chosen": False})
    if not scales:
        return table
    variants = [Condition("scale", scale).variant(heads, ("final",)) for scale in scales]
    swept = sweep(experiment.for_choosing(), discovery, variants, [MARGIN, ACCURACY])
    is_right = (swept.of(MARGIN) > 0).astype(float)
    forced_choice_gains = is_right[:, 1:] - is_right[:, :1]  # [prompt, scale]
    gains_by_rule = [forced_choice_gains[mask].mean(0) for _, mask in by_rule(swept.trials.rule)]
    table["gain"] = forced_choice_gains.mean(0)
    table["worst_rule_gain"] = np.min(gains_by_rule, axis=0)
    table["accuracy_gain"] = swept.effects_on(ACCURACY).mean(0)

    lowest_gain = table[["worst_rule_gain", "accuracy_gain"]].min(axis=1)
    harm = -lowest_gain.clip(upper=0)
    best = min(table.index, key=lambda row: (harm[row], -table.gain[row]))
    table.loc[best, "chosen"] = True
    return table


def peers_of(cfg: ModelConfig, chosen: Sequence[Head], norms: Mapping[Head, float]) -> pd.DataFrame:
    """List the heads that share a layer and a stream with a chosen head, each with the `share` by which to edit it.

    All the heads of one layer and stream then change by the same norm, which is the mean norm of the chosen ones.
    """
    table = head_columns(cfg).assign(chosen=[head in chosen for head in norms], norm=list(norms.values()))
    chosen_norms = table.norm.where(table.chosen)
    wanted_norms = chosen_norms.groupby([table.layer, table.stream]).transform("mean")
    table["share"] = list(map(equalising_share, wanted_norms, table.norm))
    return table[wanted_norms.notna()].reset_index(drop=True)


def _peer_effects(
    experiment: Experiment, discovery: Dataset, test: Dataset, chosen: Sequence[Head], condition: Condition
) -> pd.DataFrame:
    """Measure what the condition does to each of the chosen heads and their peers, one head at a time."""
    norms = condition.norms(experiment, discovery, ("final",))
    peers = peers_of(experiment.model.cfg, chosen, norms)
    variants = [
        condition.variant([head], ("final",), [share]) for head, share in zip(heads_of(peers), peers.share, strict=True)
    ]
    margins = sweep(experiment, test, variants, reference=discovery.reference).of(MARGIN)  # [prompt, 1 + peer]
    margin = margins.mean(0)
    forced_choice = (margins > 0).mean(0)
    peers = peers.assign(
        **asdict(condition),
        margin_change=margin[1:] - margin[0],
        forced_choice_change=forced_choice[1:] - forced_choice[0],
    )
    return peers.astype({"scale": float})
