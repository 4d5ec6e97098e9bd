"""A comparison's report."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from interp.plots.wording import number, p_value, with_interval, words
from interp.results.result import Result
from interp.results.tables import Tables
from interp.stats import NO_INTERVAL
from interp.studies.identity_rules.verdicts import CLAIMS, Claim
from interp.studies.matched import figures as figures  # which declares them
from interp.studies.page import Summary, render_page


def render_comparison(result: Result) -> str:
    """Write a comparison's report as one page of HTML."""
    tables = result.tables
    design = result.manifest["arguments"]
    entry_columns = [*design["vary"], "architecture"]
    predictions = tables.get("comparison_predictions")
    return render_page(
        "matched/comparison.jinja",
        result,
        list(result.figures),
        findings=_findings(tables),
        placed=["similar-items" if "similar-items" in result.figures else "measures"],
        models=_models(result.table, entry_columns),
        predictions=None if predictions is None else _shown(predictions),
        differences=_shown(tables["comparison_differences"].drop(columns="baseline")),
        claims=_claims(tables["comparison_verdicts"]) if "comparison_verdicts" in tables else [],
        summaries=_summaries(tables, entry_columns, design["steps"]),
    )


def _summaries(tables: Tables, entry_columns: list[str], last_step: int) -> list[Summary]:
    """Make the small tables at the end of the report."""
    summaries = [Summary("Means over seeds", _shown(tables["comparison_summary"]), "comparison_summary")]
    if "comparison_strengths_summary" in tables:
        strengths = tables["comparison_strengths_summary"]
        final = strengths[(strengths.step == last_step) & (strengths.seeds > 0) & (strengths.measure != "accuracy")]
        shown = _shown(final.drop(columns="step"))
        summaries.append(Summary("The trained models' mechanisms", shown, "comparison_strengths_summary"))
    if "comparison_onsets" in tables:
        onsets = tables["comparison_onsets"].groupby([*entry_columns, "mechanism"], sort=False).onset
        over_seeds = onsets.agg(seeds="count", first="min", median="median", last="max").reset_index()
        heading = "First studied step with each mechanism, among the seeds that have it"
        summaries.append(Summary(heading, _shown(over_seeds), "comparison_onsets"))
    if "comparison_search" in tables:
        search = _shown(tables["comparison_search"])
        summaries.append(Summary("The search, on seeds of its own", search, "comparison_search"))
    return summaries


def _findings(tables: Tables) -> list[str]:
    """Say how each prediction fared or, without any, how the architectures differ in the main measure."""
    if "comparison_predictions" in tables:
        rows = tables["comparison_predictions"]
        describe = _describe_prediction
    else:
        differences = tables["comparison_differences"]
        rows = differences[differences.measure == differences.measure.iloc[0]]
        describe = _describe_difference
    varied = rows.columns[: rows.columns.get_loc("architecture")]
    sentences = []
    for row, difference in zip(rows.to_dict("records"), with_interval(rows, "difference"), strict=True):
        condition = "".join(f"{words(key)} {row[key]}: " for key in varied)
        sentences.append(condition + describe(row, difference))
    return sentences


def _describe_prediction(row: Mapping[str, Any], difference: str) -> str:
    relation = "the same as" if row["direction"] == "same" else f"{row['direction']} than"
    claim = f"{_side(row['architecture'])} is {relation} {_side(row['than'])} in “{words(row['measure'])}”"
    return f"The prediction that {claim}: {row['outcome']}. The difference is {difference}."


def _side(names: str) -> str:
    return f"the mean of {names}" if " and " in names else names  # no architecture's name has a space


def _describe_difference(row: Mapping[str, Any], difference: str) -> str:
    pair = f"{row['architecture']} less {row['baseline']}, in “{words(row['measure'])}”"
    return f"{pair}: {difference}, with a corrected p of {p_value(row['p_holm'])}."


def _models(models: pd.DataFrame, entry_columns: list[str]) -> pd.DataFrame:
    """Make a row for each architecture and condition, with what all of its seeds share."""
    shared = ("parameters", "d_mlp", "flops_per_token", "tokens", "learning_rate", "init_std")
    columns = {name: (name, "first") for name in shared}
    columns["seeds_that_reach_the_target"] = ("reached_target", "sum")
    return _shown(models.groupby(entry_columns, sort=False).agg(**columns).reset_index())


def _claims(verdicts: pd.DataFrame) -> list[tuple[int, Claim, str, pd.DataFrame]]:
    """Give each claim's number, its rule, what is estimated, and its counts of verdicts with the latest step first."""
    claims = []
    for claim_number, claim in CLAIMS.items():
        rows = verdicts[verdicts.claim == claim_number].sort_values("step", ascending=False, kind="stable")
        tested = rows[rows.estimate.notna()]
        estimated = ""
        if len(tested):
            rows = rows[rows.model.isin(tested.model)]
            estimated = f"{tested.statistic.iloc[0]}; the claim needs it {tested.threshold.iloc[0]}"
        hidden = ["claim", "statistic", "threshold"]
        if claim_number != 2:  # only claim 2 has parts, which are the stages
            hidden.append("part")
        shown = _shown(rows.drop(columns=hidden)).rename(columns={"estimate": "pooled_estimate", "part": "stage"})
        claims.append((claim_number, claim, estimated, shown))
    return claims


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    """Write the numbers as text, with each interval beside its estimate. Of the two p values, keep the corrected."""
    shown = table.drop(columns=[name for name in table if name.endswith(("_low", "_high")) or name == "p"])
    if NO_INTERVAL in shown and not shown[NO_INTERVAL].any():
        del shown[NO_INTERVAL]
    for name in shown:
        if f"{name}_low" in table:
            shown[name] = with_interval(table, name)
        elif name in ("p_holm", "p_met"):
            shown[name] = table[name].map(p_value)
        elif name in ("learning_rate", "init_std", "by"):
            shown[name] = table[name].map("{:g}".format)
        elif pd.api.types.is_float_dtype(table[name]):
            shown[name] = table[name].map(number)
    return shown.rename(columns={"p_holm": "p", "p_met": "p_against_the_bound"})
