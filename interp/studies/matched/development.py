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
_MEASURES, _ANSWERS = ("accuracy", *STRENGTHS, *WITH_SIMILAR_ITEMS), ("accuracy", *OUTCOMES[1:])


def summarise_studies(design: Design, studies: Tables) -> Tables:
    """What a comparison keeps of one seed's studies."""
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
    """From the tables of `summarise_studies`, joined over the seeds."""
    entry, mechanisms = [*design.vary, "architecture"], seeds["mechanisms"]
    onsets = mechanisms.assign(onset=mechanisms.step.where(mechanisms.present))
    curves = {}
    if "similarity" in seeds:
        curves["comparison_similarity"] = means(seeds["similarity"], [*entry, "step", "similarity"], _ANSWERS)
    return curves | {
        "comparison_strengths": seeds["strengths"],
        "comparison_strengths_summary": means(
            seeds["strengths"], [*entry, "step"], [*seeds["strengths"].filter(_MEASURES)]
        ),
        "comparison_mechanisms": mechanisms,
        "comparison_onsets": onsets.groupby([*entry, "seed", "mechanism"], sort=False).onset.min().reset_index(),
        "comparison_verdicts": _verdicts(seeds["verdicts"], [*design.vary, "claim", "part", "model", "step"]),
        "comparison_verdicts_seeds": seeds["verdicts"],
    }


def _mechanisms(design: Design, studies: Tables, keys: list[str]) -> pd.DataFrame:
    """Each stage's strongest head and, as a fourth `mechanism`, the accuracy of the worse rule."""
    stages, behaviour = (
        studies[name].rename(columns={"model": "architecture", "stage": "mechanism"})
        for name in ("stages", "behaviour")
    )
    strongest = stages.loc[stages.groupby([*keys, "mechanism"], sort=False).effect.idxmax()]
    strongest = strongest.assign(present=strongest.significant & (strongest.effect >= PRESENT))
    behaviour = behaviour[(behaviour.shots == design.study_shots) & (behaviour.rule != POOLED)]
    accuracy = behaviour.groupby(keys, sort=False).accuracy.min().reset_index()
    accuracy = accuracy.assign(mechanism="accuracy", present=accuracy.accuracy >= design.target)
    columns = [*keys, "mechanism", "present", "accuracy", "layer", "head", "stream", "effect", "effect_normalised"]
    table = pd.concat([strongest, accuracy], ignore_index=True)[[*columns, "place"]]
    return table.astype({"layer": "Int64", "head": "Int64"}).fillna({"stream": "", "place": ""})


def _verdicts(verdicts: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """How many seeds gave each verdict, and the claim's statistic over the seeds that could test it."""
    table = pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | {verdict.replace(" ", "_"): int((rows.verdict == verdict).sum()) for verdict in VERDICTS}
        | {"statistic": rows.statistic.fillna("").max()}
        | stats.over_seeds(rows.estimate).columns("estimate")
        | {"threshold": rows.threshold.fillna("").max()}
        for key, rows in verdicts.fillna({"part": ""}).groupby(keys, sort=False)
    )
    return table.sort_values(keys, ignore_index=True)
