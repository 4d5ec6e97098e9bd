"""Giving each claim the rows that it needs from a study's tables."""

from collections.abc import Sequence

import pandas as pd

from interp.data.sampler import STAGES
from interp.engine.experiment import Experiment
from interp.errors import NotApplicableError
from interp.results.tables import Tables, labelled
from interp.studies.identity_rules import claims
from interp.studies.identity_rules.declared import Comparison, measure_both, why_unpaired
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.verdicts import PAIR_CLAIMS, Finding


def findings_of_model(name: str, tables: Tables) -> list[Finding]:
    """Gather the evidence on claims 4 to 7, which are about one model."""
    trials = _rows(tables, "routing_trials", model=name)
    relational_ablation = _rows(tables, "interventions_prompts", model=name, selection="relational")
    by_prompt = _rows(tables, "interventions_prompts", model=name, selection="positive_routing")
    summary = _rows(tables, "interventions", model=name, selection="positive_routing")
    peers = _rows(tables, "peers", model=name)
    chosen = _rows(tables, "amplification", model=name, chosen=True)
    scale = None if chosen.empty else float(chosen.scale.iloc[0])
    return [
        claims.attends_right_predicts_wrong(name, trials),
        claims.little_direct_contribution(name, trials, relational_ablation),
        claims.ablation_hurts(name, by_prompt, summary, peers),
        claims.amplification_helps(name, by_prompt, summary, peers, scale),
    ]


def findings_of_pair(pair: Comparison, plan: Plan, tables: Tables) -> tuple[list[Finding], list[Tables]]:
    """Gather the evidence on claims 1 to 3. Claim 2 runs both models again, and its new tables are returned too."""
    if pair.obstacle:
        return [Finding(claim, pair.name, pair.obstacle) for claim in PAIR_CLAIMS], []
    baseline = _rows(tables, "behaviour_prompts", model=pair.baseline.name, shots=plan.shots)
    dat = _rows(tables, "behaviour_prompts", model=pair.dat.name, shots=plan.shots)
    findings = [claims.accuracy_gap(pair.name, baseline, dat), claims.more_wrong_copies(pair.name, baseline, dat)]
    new_tables = []
    for stage in STAGES:
        try:
            of_both = measure_both(pair, stage, plan)
        except NotApplicableError as error:
            findings.append(Finding(2, pair.name, str(error), stage))
            continue
        for measures in of_both:
            of_model = {"joint_patching": measures.patched}
            if measures.separated is not None:
                of_model["separation"] = measures.separated
            new_tables.append(labelled(of_model, comparison=pair.name))
        findings.append(claims.more_specialised(pair.name, stage, *of_both))
    return findings, new_tables


def findings_of_unpaired(experiments: Sequence[Experiment], pairs: Sequence[Comparison]) -> list[Finding]:
    """Record why claims 1 to 3 do not apply to the models that are in no pair."""
    paired_names = {pair.baseline.name for pair in pairs} | {pair.dat.name for pair in pairs}
    unpaired = [experiment for experiment in experiments if experiment.name not in paired_names]
    if not unpaired:
        return []
    names = ", ".join(experiment.name for experiment in unpaired)
    distinct_reasons = dict.fromkeys(why_unpaired(experiment, experiments) for experiment in unpaired)
    return [Finding(claim, names, " ".join(distinct_reasons), applies=False) for claim in PAIR_CLAIMS]


def _rows(tables: Tables, table: str, **required: object) -> pd.DataFrame:
    """Select a table's rows that have these values. A missing table has no rows."""
    rows = tables.get(table, pd.DataFrame(columns=list(required)))
    for column, value in required.items():
        rows = rows[rows[column] == value]
    return rows
