"""A comparison's report."""

import pandas as pd

from interp.plots.wording import number, p_value, with_interval, words
from interp.results.result import Result
from interp.results.tables import Tables
from interp.stats import NO_INTERVAL
from interp.studies.identity_rules.verdicts import CLAIMS, Claim
from interp.studies.matched import figures as figures  # which declares them
from interp.studies.page import render_page


def render_comparison(result: Result) -> str:
    tables, plan = result.tables, result.manifest["arguments"]
    entry = [*plan["vary"], "architecture"]
    summaries = {"Means over seeds": _shown(tables["comparison_summary"])}
    if "comparison_strengths_summary" in tables:
        strengths = tables["comparison_strengths_summary"]
        final = strengths[(strengths.step == plan["steps"]) & (strengths.seeds > 0) & (strengths.measure != "accuracy")]
        summaries["The trained models' mechanisms"] = _shown(final.drop(columns="step"))
    if "comparison_onsets" in tables:
        onsets = tables["comparison_onsets"].groupby([*entry, "mechanism"], sort=False).onset
        summaries["First studied step with each mechanism, among the seeds that have it"] = _shown(
            onsets.agg(seeds="count", first="min", median="median", last="max").reset_index()
        )
    if "comparison_search" in tables:
        summaries["The search, on seeds of its own"] = _shown(tables["comparison_search"])
    predictions = tables.get("comparison_predictions")
    return render_page(
        "matched/comparison.jinja",
        result.manifest,
        result.figures,
        findings=_findings(tables),
        placed=[next(name for name in ("similar-items", "measures") if name in result.figures)],
        models=_models(result.table, entry),
        predictions=None if predictions is None else _shown(predictions),
        differences=_shown(tables["comparison_differences"].drop(columns="baseline")),
        claims=_claims(tables["comparison_verdicts"]) if "comparison_verdicts" in tables else [],
        summaries=summaries,
    )


def _findings(tables: Tables) -> list[str]:
    """How each prediction fared or, without any, the differences in the main measure."""
    predicted = "comparison_predictions" in tables
    rows = tables["comparison_predictions" if predicted else "comparison_differences"]
    rows, sentences = rows if predicted else rows[rows.measure == rows.measure.iloc[0]], []
    for row, difference in zip(rows.to_dict("records"), with_interval(rows, "difference"), strict=True):
        where = "".join(f"{words(key)} {row[key]}: " for key in rows.columns[: rows.columns.get_loc("architecture")])
        if predicted:
            claim = f"{row['architecture']} is {row['direction']} than {row['than']} in “{words(row['measure'])}”"
            sentences.append(f"{where}The prediction that {claim}: {row['outcome']}. The difference is {difference}.")
        else:
            pair = f"{row['architecture']} less {row['baseline']}, in “{words(row['measure'])}”"
            sentences.append(f"{where}{pair}: {difference}, with a corrected p of {p_value(row['p_holm'])}.")
    return sentences


def _models(models: pd.DataFrame, entry: list[str]) -> pd.DataFrame:
    same = ("parameters", "d_mlp", "flops_per_token", "tokens", "learning_rate", "init_std")
    described = models.groupby(entry, sort=False).agg(
        **{name: (name, "first") for name in same}, seeds_that_reach_the_target=("reached_target", "sum")
    )
    return _shown(described.reset_index())


def _claims(verdicts: pd.DataFrame) -> list[tuple[int, Claim, str, pd.DataFrame]]:
    """For each claim: what is estimated, and the counts of verdicts beside that estimate's mean, latest step first."""
    claims = []
    for index, claim in CLAIMS.items():
        rows = verdicts[verdicts.claim == index].sort_values("step", ascending=False, kind="stable")
        tested = rows[rows.estimate.notna()]
        rows = rows[rows.model.isin(tested.model)] if len(tested) else rows
        estimated = f"{tested.statistic.iloc[0]}; the claim needs it {tested.threshold.iloc[0]}" if len(tested) else ""
        shown = _shown(rows.drop(columns=["claim", "statistic", "threshold", *["part"] * (index != 2)]))
        claims.append((index, claim, estimated, shown.rename(columns={"estimate": "pooled_estimate", "part": "stage"})))
    return claims


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    """Numbers as text, each interval beside its estimate, and the corrected p alone."""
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
