"""A study's report."""

from typing import Any

import pandas as pd

from interp.plots.wording import number, p_value, with_interval
from interp.results.result import Result
from interp.studies.identity_rules.findings import applicable, findings
from interp.studies.identity_rules.verdicts import CLAIMS
from interp.studies.page import render_page

# The figures that bear on each claim. The first that a study has is unfolded.
_FIGURES = {
    1: ("by-similarity", "accuracy"),
    2: ("stages",),
    3: ("outcomes",),
    4: ("routing",),
    6: ("ablation",),
    7: ("dose-response",),
}


def render_report(result: Result) -> str:
    tables, figures = result.tables, dict(result.figures)
    if any(name.startswith("mediation-") for name in figures):
        del figures["mediation"]  # a shared colour scale would wash out the larger models
    shots, claims = result.manifest["arguments"]["shots"], [_claim(result, number) for number in CLAIMS]
    unpaired = tables["verdicts"].query("claim == 1 and not applies")
    prompts = tables["behaviour_prompts"]
    dats = [name for name, model in result.manifest["models"].items() if model["relational_heads"]]
    return render_page(
        "identity_rules/report.jinja",
        result.manifest,
        figures,
        # The shortest that show the rules, from the first model.
        examples=prompts[prompts.shots == min(shots, 2)].groupby("rule", sort=False).head(1).to_dict("records"),
        behaviour=_behaviour(tables, shots),
        has_ruleless="behaviour_ruleless" in tables,
        stages=_stages(tables["stages"]) if "stages" in tables else None,
        samples=_samples(tables, shots),
        findings=findings(result),
        claims=claims,
        columns=list(result.manifest["models"]),
        placed=["stage-heads", *(name for claim in claims for name in claim["figures"])],
        left_out=[f"Claims 1 to 3 are not judged for {row.model}. {row.reason}" for row in unpaired.itertuples()],
        summaries=_summaries(tables, dats),
    )


def _claim(result: Result, number: int) -> dict[str, Any]:
    verdicts, own = result.tables["verdicts"], _findings(result.tables, number)
    return {
        "number": number,
        "statement": CLAIMS[number].statement,
        "rule": CLAIMS[number],
        "findings": own,
        "why_not": " ".join(verdicts.reason[verdicts.claim == number].unique()),
        "figures": [name for name in _FIGURES.get(number, ()) if name in result.figures],
    }


def _samples(tables: dict[str, pd.DataFrame], shots: int) -> pd.DataFrame:
    """Count each model's prompts and their clusters."""
    pooled = tables["behaviour"].query("shots == @shots and rule == 'all'")
    return pooled.filter(["model", "n", "clusters"]).rename(columns={"n": "prompts"})


def _behaviour(tables: dict[str, pd.DataFrame], shots: int) -> pd.DataFrame:
    rows = tables["behaviour"].query("shots == @shots and rule != 'all'")
    shown = rows[["model", "rule"]].assign(**{each: with_interval(rows, each) for each in ("accuracy", "wrong_copy")})
    if "behaviour_ruleless" not in tables:
        return shown
    control = tables["behaviour_ruleless"]
    control = control[["model", "rule"]].assign(this_answer_with_no_rule=with_interval(control, "top_token"))
    return shown.merge(control, how="left").fillna("–")


def _stages(stages: pd.DataFrame) -> pd.DataFrame:
    """For each model and stage, its three strongest significant heads."""

    def strongest(rows: pd.DataFrame) -> str:
        found = rows[rows.significant & (rows.effect > 0)].nlargest(3, "effect")
        heads = [
            f"{row['layer']}.{row['head']}{' relational' * (row['stream'] == 'relational')} "
            f"({number(row['effect_normalised'])})"
            for row in found.to_dict("records")
        ]
        return ", ".join(heads) or "none"

    return pd.DataFrame(
        {"model": model} | {stage: strongest(rows) for stage, rows in own.groupby("stage", sort=False)}
        for model, own in stages.groupby("model", sort=False)
    ).fillna("–")


def _findings(tables: dict[str, pd.DataFrame], claim: int) -> list[dict[str, Any]]:
    verdicts, evidence = (tables[name][tables[name].claim == claim] for name in ("verdicts", "verdicts_evidence"))
    found = []
    for index, row in applicable(verdicts).iterrows():
        own = evidence[(evidence.model == row.model) & (evidence.part == row.part)]
        statistics = list(zip(own.statistic, with_interval(own, "estimate"), own.threshold, strict=True))
        place = {"anchor": f"evidence-{index}", "column": row.model.partition(" against ")[0]}  # a pair's is its DAT's
        found.append({**row, **place, "p_holm": p_value(row.p_holm), "statistics": statistics})
    return found


def _summaries(tables: dict[str, pd.DataFrame], dats: list[str]) -> dict[str, pd.DataFrame]:
    """The small tables under the figures, by heading. Only the models in `dats` have streams to name."""

    def pooled(name: str, columns: list[str], estimates: list[str]) -> pd.DataFrame:
        rows = tables[name][tables[name].rule == "all"]
        return rows[columns].assign(**{column: with_interval(rows, column) for column in estimates})

    summaries = {}
    if "mediation_streams" in tables:
        columns = ["model", "stage", "stream", "n", "heads", "method"]
        sums = pooled("mediation_streams", columns, ["effect_normalised"])
        if dats:
            named = sums.assign(stream=sums.stream.astype(str).where(sums.model.isin(dats)))
            summaries["Mediation by stream: sums of single-head effects"] = named
        else:
            summaries["Mediation: sums of single-head effects"] = sums.drop(columns="stream")
        summaries["Draws of items whose pairs the model gets right"] = tables["mediation_search"].drop(columns="shots")
    parts = pooled("routing_streams", ["model", "component"], ["contribution"])
    plain = (parts.component == "sensory") & ~parts.model.isin(dats)
    parts = parts.assign(component=parts.component.astype(str).mask(plain, "heads"))
    within = parts.component.isin(["relation", "symbol"])
    summaries["Direct contributions, in logits: a model's rows add up to its mean margin"] = parts[~within]
    if within.any():
        summaries["The relational heads' contribution, divided into its relation and symbol terms"] = parts[within]
    controls = tables["interventions"][tables["interventions"].condition == "control"]
    if len(controls):
        compared = ["same_layer", "same_stream", "norm_ratio"] if dats else ["same_layer", "norm_ratio"]
        shares = {name: (name, "mean") for name in compared}
        matched = controls.groupby("model", sort=False).agg(sets=("control", "nunique"), **shares)
        summaries["How closely the controls match"] = matched.reset_index()
    if "robustness_verdicts" in tables:
        summaries |= _robustness(tables)
    return summaries


def _robustness(tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    cell = ["bos", "separator", "tokens"]
    behaviour, verdicts = tables["robustness_behaviour"], tables["robustness_verdicts"]
    behaviour = behaviour[(behaviour.shots == behaviour.shots.max()) & (behaviour.rule != "all")]
    accuracy = behaviour.assign(
        accuracy=with_interval(behaviour, "accuracy"), rule="rule " + behaviour.rule.astype(str)
    )
    tested = verdicts[verdicts.verdict != "not testable"]
    tested = tested.assign(claim=("claim " + tested.claim.astype(str) + " " + tested.part).str.strip())

    def spread(rows: pd.DataFrame, columns: str, values: str) -> pd.DataFrame:
        return rows.pivot(index=["model", *cell], columns=columns, values=values).fillna("–").reset_index()

    return {
        "Robustness: accuracy": spread(accuracy, "rule", "accuracy"),
        "Robustness: verdicts": spread(tested, "claim", "verdict"),
    }
