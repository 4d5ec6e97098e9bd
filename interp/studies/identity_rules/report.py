"""A study's report."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from interp.plots.evidence import is_estimated
from interp.plots.series import counts
from interp.plots.wording import number, with_interval
from interp.results.result import Result
from interp.results.tables import Tables
from interp.studies.identity_rules import claim_figures as claim_figures  # which declares them
from interp.studies.identity_rules import verdict_table as verdict_table  # which declares it
from interp.studies.identity_rules.findings import (
    applicable,
    findings,
    main_finding,
    models_of_pair,
    reasons,
    written_evidence,
)
from interp.studies.identity_rules.head_sets import in_prose
from interp.studies.identity_rules.verdicts import CLAIMS
from interp.studies.page import Summary, render_page

# The further figures that bear on each claim. They are folded, under the claim's own.
_FIGURES = {
    1: ("by-similarity", "accuracy"),
    2: ("stages",),
    3: ("outcomes",),
    4: ("routing",),
    6: ("ablation",),
    7: ("dose-response",),
}
_MARKS = ("not met", "met", "")  # in the order in which the evidence is listed
_HEADS_NAMED = 3  # of each stage


def render_report(result: Result) -> str:
    """Write a study's report as one page of HTML."""
    tables = result.tables
    names = list(result.figures)
    if any(name.startswith("mediation-") for name in names):
        names.remove("mediation")  # a shared colour scale would wash out the larger models
    shots = result.manifest["arguments"]["shots"]
    claims = [_claim(tables, claim, names) for claim in CLAIMS]
    unpaired = tables["verdicts"].query("claim == 1 and not applies")
    dats = [name for name, model in result.manifest["models"].items() if model["relational_heads"]]
    beside_claims = [name for claim in claims for name in (f"claim-{claim['number']}", *claim["figures"])]
    return render_page(
        "identity_rules/report.jinja",
        result,
        names,
        main_finding=main_finding(tables),
        findings=findings(tables),
        examples=_examples(tables["behaviour_prompts"], shots),
        behaviour=_behaviour(tables, shots),
        stages=_stages(tables["stages"]) if "stages" in tables else None,
        samples=_samples(tables, shots),
        claims=claims,
        columns=list(result.manifest["models"]),
        placed=["stage-heads", *beside_claims],
        left_out=[f"are not judged for {row.model}. {row.reason}" for row in unpaired.itertuples()],
        summaries=_summaries(result, dats),
    )


def _examples(prompts: pd.DataFrame, shots: int) -> list[dict[str, Any]]:
    """Pick one of the first model's prompts for each rule, from the shortest that show the rules."""
    short = prompts[prompts.shots == min(shots, 2)]
    return short.groupby("rule", sort=False).head(1).to_dict("records")


def _claim(tables: Tables, claim: int, figures: list[str]) -> dict[str, Any]:
    """Gather what a claim's section of the report shows."""
    return {
        "number": claim,
        "statement": CLAIMS[claim].statement,
        "rule": CLAIMS[claim],
        "findings": _findings(tables, claim),
        "why_not": reasons(tables["verdicts"], claim),
        "figures": [name for name in _FIGURES.get(claim, ()) if name in figures],
    }


def _samples(tables: Tables, shots: int) -> pd.DataFrame:
    """Count each model's prompts and their clusters."""
    pooled = tables["behaviour"].query("shots == @shots and rule == 'all'")
    return pooled.filter(["model", "n", "clusters"]).rename(columns={"n": "prompts"})


def _behaviour(tables: Tables, shots: int) -> pd.DataFrame:
    """Show how each model answers under each rule, beside the ruleless control if there is one."""
    rows = tables["behaviour"].query("shots == @shots and rule != 'all'")
    shown = _with_intervals(rows, ["model", "rule", "n"], ["accuracy", "wrong_copy"])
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
        rows.append({"model": model, "prompts": counts(of_model.n)} | by_stage)
    return pd.DataFrame(rows).fillna("–")


def _strongest_heads(heads: pd.DataFrame) -> str:
    """Name the strongest significant heads, each with its share of the full effect, and say if there are more."""
    if is_estimated(heads).all():
        return "estimated, and not tested"
    significant = heads[heads.significant & (heads.effect > 0)]
    names = []
    for row in significant.nlargest(_HEADS_NAMED, "effect").to_dict("records"):
        stream = " relational" if row["stream"] == "relational" else ""
        name = in_prose(f"{row['layer']}.{row['head']}")
        names.append(f"{name}{stream} ({number(row['effect_normalised'])})")
    if len(significant) > _HEADS_NAMED:
        names.append("and weaker ones")
    return ", ".join(names) or "none"


def _findings(tables: Tables, claim: int) -> list[dict[str, Any]]:
    """Give each verdict on a claim its statistics, and its place in the report's grid."""
    verdicts = tables["verdicts"].query("claim == @claim")
    evidence = tables["verdicts_evidence"]
    shown = []
    for index, verdict in applicable(verdicts).iterrows():
        rows = evidence[(evidence.claim == claim) & (evidence.model == verdict.model) & (evidence.part == verdict.part)]
        described = [_describe_row(row) for row in rows.to_dict("records")]
        in_order = sorted(described, key=lambda row: _MARKS.index(row["mark"]))
        column, _ = models_of_pair(verdict.model)  # a pair stands in its DAT's column
        shown.append(
            {
                **verdict,
                "anchor": f"evidence-{index}",
                "column": column,
                "deciding": [row for row in in_order if row["decides"]],
                "others": [row for row in in_order if not row["decides"]],
            }
        )
    return shown


def _describe_row(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Write a row of `verdicts_evidence` for a reader. Its `mark` is empty unless it is a condition."""
    mark = ""
    if row["threshold"]:
        mark = "met" if row["met"] else "not met"
    return {**row, "value": written_evidence(row), "mark": mark}


def _summaries(result: Result, dats: list[str]) -> list[Summary]:
    """Make the small tables under the figures. Only the models in `dats` have streams to name."""
    tables = result.tables
    summaries = []
    if "mediation_streams" in tables:
        summaries += _mediation(tables, dats)
    summaries += _contributions(tables["routing_streams"], dats)
    summaries += _control_matching(tables["interventions"], dats)
    if "robustness_verdicts" in tables:
        summaries += _robustness(tables, result.manifest.get("robustness", ()))
    return summaries


def _mediation(tables: Tables, dats: list[str]) -> list[Summary]:
    pooled = tables["mediation_streams"].query("rule == 'all'")
    sums = _with_intervals(pooled, ["model", "stage", "stream", "n", "heads", "method"], ["effect_normalised"])
    if dats:
        heading = "Mediation by stream: sums of single-head effects"
        sums = sums.assign(stream=sums.stream.astype(str).where(sums.model.isin(dats)))
    else:
        heading = "Mediation: sums of single-head effects"
        sums = sums.drop(columns="stream")
    search = tables["mediation_search"].drop(columns=["shots", "step"], errors="ignore")
    return [
        Summary(heading, sums, "mediation_streams"),
        Summary("Draws of items whose pairs the model gets right", search, "mediation_search"),
    ]


def _contributions(streams: pd.DataFrame, dats: list[str]) -> list[Summary]:
    parts = _with_intervals(streams[streams.rule == "all"], ["model", "component", "n"], ["contribution"])
    is_only_stream = (parts.component == "sensory") & ~parts.model.isin(dats)
    parts = parts.assign(component=parts.component.astype(str).mask(is_only_stream, "heads"))
    is_term = parts.component.isin(["relation", "symbol"])
    by_heading = {
        "Direct contributions, in logits: a model's rows add up to its mean margin": parts[~is_term],
        "The relational heads' contribution, divided into its relation and symbol terms": parts[is_term],
    }
    return [Summary(heading, rows, "routing_streams") for heading, rows in by_heading.items() if len(rows)]


def _control_matching(interventions: pd.DataFrame, dats: list[str]) -> list[Summary]:
    controls = interventions[(interventions.condition == "control") & (interventions.rule == "all")]
    if controls.empty:
        return []
    worst = controls.loc[controls.groupby("model", sort=False).norm_ratio.idxmax()]
    compared = ["same_layer", "same_stream", "norm_ratio"] if dats else ["same_layer", "norm_ratio"]
    heading = "How closely the controls match: each model's least alike set"
    return [Summary(heading, worst[["model", "n", *compared]], "interventions")]


def _robustness(tables: Tables, varied: Iterable[str]) -> list[Summary]:
    cell = list(dict.fromkeys(["model", "bos", "separator", "tokens", *varied]))
    behaviour = tables["robustness_behaviour"]
    most_shots = behaviour.groupby(cell, dropna=False).shots.transform("max")
    behaviour = behaviour[(behaviour.shots == most_shots) & (behaviour.rule != "all")]
    rule_headings = "rule " + behaviour.rule.astype(str)
    accuracy = behaviour.assign(accuracy=with_interval(behaviour, "accuracy"), rule=rule_headings)

    tested = tables["robustness_verdicts"].query("verdict != 'not testable'")
    claim_headings = "claim " + tested.claim.astype(str) + " " + tested.part
    tested = tested.assign(claim=claim_headings.str.strip())
    return [
        Summary("Robustness: accuracy", _by_cell(accuracy, [*cell, "n"], "rule", "accuracy"), "robustness_behaviour"),
        Summary("Robustness: verdicts", _by_cell(tested, cell, "claim", "verdict"), "robustness_verdicts"),
    ]


def _by_cell(rows: pd.DataFrame, cell: list[str], headings: str, values: str) -> pd.DataFrame:
    """Make a row for each model and cell of the robustness grid, with a column for each heading."""
    wide = rows.pivot(index=cell, columns=headings, values=values)
    return wide.fillna("–").reset_index()
