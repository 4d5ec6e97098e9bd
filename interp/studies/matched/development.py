"""From the studies of every seed and checkpoint: when mechanisms appear, and how the claims fare."""

import pandas as pd

from interp import stats
from interp.data.prompts import POOLED
from interp.results.tables import Tables
from interp.studies.identity_rules.behaviour import OUTCOMES
from interp.studies.identity_rules.findings import VERDICTS
from interp.studies.matched.design import Design
from interp.studies.matched.differences import means
from interp.studies.matched.strengths import STRENGTHS, WITH_SIMILAR_ITEMS

PRESENT = 1.0  # logits: a significant effect can still be too small to decide an answer
_MEASURES = ("accuracy", *STRENGTHS, *WITH_SIMILAR_ITEMS)
_ANSWERS = ("accuracy", *OUTCOMES[1:])


def summarise_studies(design: Design, studies: Tables) -> Tables:
    """Reduce one seed's studies to the small tables that a comparison keeps."""
    keys = [*design.vary, "architecture", "seed", "step"]
    strengths = studies["strengths"].rename(columns={"model": "architecture"})
    curves = {}
    if "similarity" in studies:
        pooled = studies["similarity"].query("rule == 'all'").rename(columns={"model": "architecture"})
        curves["similarity"] = pooled[[*keys, "similarity", *_ANSWERS]]
    return curves | {
        "strengths": strengths.filter([*keys, *_MEASURES]),
        "mechanisms": _mechanisms(design, studies, keys),
        "verdicts": studies["verdicts"].drop(columns=["statement", "supported_if", "applies"]),
    }


def judge_studies(design: Design, seeds: Tables) -> Tables:
    """Summarise over the seeds. `seeds` holds every seed's tables from `summarise_studies`, joined."""
    entry_columns = [*design.vary, "architecture"]
    curves = {}
    if "similarity" in seeds:
        curves["comparison_similarity"] = means(seeds["similarity"], [*entry_columns, "step", "similarity"], _ANSWERS)
    strengths = seeds["strengths"]
    measured = [measure for measure in _MEASURES if measure in strengths]
    return curves | {
        "comparison_strengths": strengths,
        "comparison_strengths_summary": means(strengths, [*entry_columns, "step"], measured),
        "comparison_mechanisms": seeds["mechanisms"],
        "comparison_onsets": _onsets(seeds["mechanisms"], [*entry_columns, "seed", "mechanism"]),
        "comparison_verdicts": _verdicts(seeds["verdicts"], [*design.vary, "claim", "part", "model", "step"]),
        "comparison_verdicts_seeds": seeds["verdicts"],
    }


def _onsets(mechanisms: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Find the first studied step at which each model has each mechanism."""
    steps_present = mechanisms.step.where(mechanisms.present)
    return mechanisms.assign(onset=steps_present).groupby(keys, sort=False).onset.min().reset_index()


def _mechanisms(design: Design, studies: Tables, keys: list[str]) -> pd.DataFrame:
    """Give each stage's strongest head and, as a fourth `mechanism`, the accuracy of the worse rule."""
    stages = studies["stages"].rename(columns={"model": "architecture", "stage": "mechanism"})
    strongest_rows = stages.groupby([*keys, "mechanism"], sort=False).effect.idxmax()
    strongest = stages.loc[strongest_rows]
    strongest = strongest.assign(present=strongest.significant & (strongest.effect >= PRESENT))

    behaviour = studies["behaviour"].rename(columns={"model": "architecture"})
    behaviour = behaviour[(behaviour.shots == design.study_shots) & (behaviour.rule != POOLED)]
    accuracy = behaviour.groupby(keys, sort=False).accuracy.min().reset_index()
    accuracy = accuracy.assign(mechanism="accuracy", present=accuracy.accuracy >= design.target)

    of_head = ["layer", "head", "stream", "effect", "effect_normalised", "place"]
    table = pd.concat([strongest, accuracy], ignore_index=True)[[*keys, "mechanism", "present", "accuracy", *of_head]]
    return table.astype({"layer": "Int64", "head": "Int64"}).fillna({"stream": "", "place": ""})


def _verdicts(verdicts: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Count the seeds that gave each verdict, and average the claim's statistic over those that could test it."""
    rows = []
    for key, of_seeds in verdicts.fillna({"part": ""}).groupby(keys, sort=False):
        row = dict(zip(keys, key, strict=True))
        for verdict in VERDICTS:
            row[verdict.replace(" ", "_")] = int((of_seeds.verdict == verdict).sum())
        # A seed that could not test the claim has empty text here, and the maximum passes over it.
        row["statistic"] = of_seeds.statistic.fillna("").max()
        row |= stats.over_seeds(of_seeds.estimate).columns("estimate")
        row["threshold"] = of_seeds.threshold.fillna("").max()
        rows.append(row)
    return pd.DataFrame(rows).sort_values(keys, ignore_index=True)
