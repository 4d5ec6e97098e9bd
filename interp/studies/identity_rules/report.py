"""A study's report."""

from typing import Any

import pandas as pd

from interp.plots.evidence import is_estimated
from interp.plots.wording import number, p_value, with_interval
from interp.results.result import Result
from interp.results.tables import Tables
from interp.studies.identity_rules.findings import applicable, findings, reasons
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
    """Write a study's report as one page of HTML."""
    tables = result.tables
    figures = dict(result.figures)
    if any(name.startswith("mediation-") for name in figures):
        del figures["mediation"]  # a shared colour scale would wash out the larger models
    shots = result.manifest["arguments"]["shots"]
    claims = [_claim(result, claim) for claim in CLAIMS]
    unpaired = tables["verdicts"].query("claim == 1 and not applies")
    dats = [name for name, model in result.manifest["models"].items() if model["relational_heads"]]
    return render_page(
        "identity_rules/report.jinja",
        result.manifest,
        figures,
        examples=_examples(tables["behaviour_prompts"], shots),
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


def _examples(prompts: pd.DataFrame, shots: int) -> list[dict[str, Any]]:
    """Pick one of the first model's prompts for each rule, from the shortest that show the rules."""
    short = prompts[prompts.shots == min(shots, 2)]
    return short.groupby("rule", sort=False).head(1).to_dict("records")


def _claim(result: Result, claim: int) -> dict[str, Any]:
    """Gather what a claim's section of the report shows."""
    return {
        "number": claim,
        "statement": CLAIMS[claim].statement,
        "rule": CLAIMS[claim],
        "findings": _findings(result.tables, claim),
        "why_not": reasons(result.tables["verdicts"], claim),
        "figures": [name for name in _FIGURES.get(claim, ()) if name in result.figures],
    }


def _samples(tables: Tables, shots: int) -> pd.DataFrame:
    """Count each model's prompts and their clusters."""
    pooled = tables["behaviour"].query("shots == @shots and rule == 'all'")
    return pooled.filter(["model", "n", "clusters"]).rename(columns={"n": "prompts"})


def _behaviour(tables: Tables, shots: int) -> pd.DataFrame:
    """Show how each model answers under each rule, beside the ruleless control if there is one."""
    rows = tables["behaviour"].query("shots == @shots and rule != 'all'")
    shown = _with_intervals(rows, ["model", "rule"], ["accuracy", "wrong_copy"])
    if "behaviour_ruleless" not in tables:
        return shown
    control = tables["behaviour_ruleless"]
    control = control[["model", "rule"]].assign(this_answer_with_no_rule=with_interval(control, "top_token"))
    return shown.merge(control, how="left").fillna("–")


def _with_intervals(rows: pd.DataFrame, columns: list[str], estimates: list[str]) -> pd.DataFrame:
    """Keep these columns, and add each estimate as text with its interval."""
    return rows[columns].assign(**{estimate: with_interval(rows, estimate) for estimate in estimates})


def _stages(stages: pd.DataFrame) -> pd.DataFrame:
    """Make a row for each model, which names the strongest heads of each stage."""
    rows = []
    for model, of_model in stages.groupby("model", sort=False):
        by_stage = {stage: _strongest_heads(heads) for stage, heads in of_model.groupby("stage", sort=False)}
        rows.append({"model": model} | by_stage)
    return pd.DataFrame(rows).fillna("–")


def _strongest_heads(heads: pd.DataFrame) -> str:
    """Name the three strongest significant heads, each with its share of the full effect."""
    if is_estimated(heads).all():
        return "estimated, and not tested"
    strongest = heads[heads.significant & (heads.effect > 0)].nlargest(3, "effect")
    names = []
    for row in strongest.to_dict("records"):
        stream = " relational" if row["stream"] == "relational" else ""
        names.append(f"{row['layer']}.{row['head']}{stream} ({number(row['effect_normalised'])})")
    return ", ".join(names) or "none"


def _findings(tables: Tables, claim: int) -> list[dict[str, Any]]:
    """Give each verdict on a claim its statistics, and its place in the report's grid."""
    verdicts = tables["verdicts"].query("claim == @claim")
    evidence = tables["verdicts_evidence"]
    shown = []
    for index, verdict in applicable(verdicts).iterrows():
        rows = evidence[(evidence.claim == claim) & (evidence.model == verdict.model) & (evidence.part == verdict.part)]
        statistics = list(zip(rows.statistic, with_interval(rows, "estimate"), rows.threshold, strict=True))
        column, _, _ = verdict.model.partition(" against ")  # a pair stands in its DAT's column
        place = {"anchor": f"evidence-{index}", "column": column}
        shown.append({**verdict, **place, "p_holm": p_value(verdict.p_holm), "statistics": statistics})
    return shown


def _summaries(tables: Tables, dats: list[str]) -> Tables:
    """Make the small tables under the figures, by heading. Only the models in `dats` have streams to name."""
    summaries: Tables = {}
    if "mediation_streams" in tables:
        summaries |= _mediation(tables, dats)
    summaries |= _contributions(tables["routing_streams"], dats)
    summaries |= _control_matching(tables["interventions"], dats)
    if "robustness_verdicts" in tables:
        summaries |= _robustness(tables)
    return summaries


def _mediation(tables: Tables, dats: list[str]) -> Tables:
    pooled = tables["mediation_streams"].query("rule == 'all'")
    sums = _with_intervals(pooled, ["model", "stage", "stream", "n", "heads", "method"], ["effect_normalised"])
    summaries = {}
    if dats:
        streams = sums.stream.astype(str).where(sums.model.isin(dats))
        summaries["Mediation by stream: sums of single-head effects"] = sums.assign(stream=streams)
    else:
        summaries["Mediation: sums of single-head effects"] = sums.drop(columns="stream")
    summaries["Draws of items whose pairs the model gets right"] = tables["mediation_search"].drop(columns="shots")
    return summaries


def _contributions(streams: pd.DataFrame, dats: list[str]) -> Tables:
    parts = _with_intervals(streams[streams.rule == "all"], ["model", "component"], ["contribution"])
    is_only_stream = (parts.component == "sensory") & ~parts.model.isin(dats)
    parts = parts.assign(component=parts.component.astype(str).mask(is_only_stream, "heads"))
    is_term = parts.component.isin(["relation", "symbol"])
    summaries = {"Direct contributions, in logits: a model's rows add up to its mean margin": parts[~is_term]}
    if is_term.any():
        summaries["The relational heads' contribution, divided into its relation and symbol terms"] = parts[is_term]
    return summaries


def _control_matching(interventions: pd.DataFrame, dats: list[str]) -> Tables:
    controls = interventions[interventions.condition == "control"]
    if controls.empty:
        return {}
    compared = ["same_layer", "same_stream", "norm_ratio"] if dats else ["same_layer", "norm_ratio"]
    means = {name: (name, "mean") for name in compared}
    by_model = controls.groupby("model", sort=False).agg(sets=("control", "nunique"), **means)
    return {"How closely the controls match": by_model.reset_index()}


def _robustness(tables: Tables) -> Tables:
    behaviour = tables["robustness_behaviour"]
    behaviour = behaviour[(behaviour.shots == behaviour.shots.max()) & (behaviour.rule != "all")]
    rule_headings = "rule " + behaviour.rule.astype(str)
    accuracy = behaviour.assign(accuracy=with_interval(behaviour, "accuracy"), rule=rule_headings)

    tested = tables["robustness_verdicts"].query("verdict != 'not testable'")
    claim_headings = "claim " + tested.claim.astype(str) + " " + tested.part
    tested = tested.assign(claim=claim_headings.str.strip())
    return {
        "Robustness: accuracy": _by_cell(accuracy, "rule", "accuracy"),
        "Robustness: verdicts": _by_cell(tested, "claim", "verdict"),
    }


def _by_cell(rows: pd.DataFrame, headings: str, values: str) -> pd.DataFrame:
    """Make a row for each model and cell of the robustness grid, with a column for each heading."""
    wide = rows.pivot(index=["model", "bos", "separator", "tokens"], columns=headings, values=values)
    return wide.fillna("–").reset_index()
