"""The figures of `interp.intervene`: the response to scaling some heads, and to ablating them."""

import itertools

import pandas as pd

from interp.data.prompts import POOLED
from interp.plots.facets import by_model, joined_notes
from interp.plots.figure import Figure
from interp.plots.panels import SKY, VERMILION, Bars, Plot, Series
from interp.plots.series import counts, curve, points, spread, value_range
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.selection import phrase, what_was_pooled
from interp.stats import NO_INTERVAL

_NOT_ABLATIONS = ["scale", "none"]  # the mode `none` is the intact model's
_MEANINGS = {
    "accuracy": "Accuracy is the share of prompts whose top token is correct.",
    "forced_choice": "Forced choice is the share of prompts in which the correct token beats the wrong one.",
    "margin": "The margin is the mean of logit(correct) − logit(wrong).",
}
_ABLATED = {"zero": "set to zero", "mean": "replaced with their mean", "resample": "resampled"}
_PLACES = {"final": "the final token", "all": "every token"}
_MOST_NAMED = 8  # heads


def _has_scaling(table: pd.DataFrame) -> bool:
    return "margin" in table and "scale" in set(table["mode"])


def _has_ablation(table: pd.DataFrame) -> bool:
    return "margin" in table and not table["mode"].isin(_NOT_ABLATIONS).all()


@chart("dose-response", "interventions", when=_has_scaling, separates=("rule",))
def draw_dose_response(table: pd.DataFrame, column: str | None = None) -> Figure:
    """Draw the response to the scale, with a row of panels for each model and selection of heads.

    A chosen column has a panel for each rule. By default there is one for each measure, since those can disagree.
    """
    columns = [column] if column else [name for name in _MEANINGS if name in table]
    pooled = ""
    if column is None and POOLED in set(table.rule):
        pooled = what_was_pooled(table)
        table = table[table.rule == POOLED]
    rules = list(table.rule.unique())
    scaled = table[table["mode"] == "scale"]
    groups = dict(list(scaled.groupby(["model", "selection"], sort=False)))
    edits = {key: _name_of_edit(rows, "scaled") for key, rows in groups.items()}
    shared_edit = next(iter(edits.values())) if len(set(edits.values())) == 1 else ""
    panels = []
    for (model, selection), rows in groups.items():
        heading = str(model) if shared_edit else f"{model}: {edits[model, selection]}"
        with_intact = pd.concat([rows, _intact(table, model, selection)]).sort_values("scale", kind="stable")
        for rule, measure in itertools.product(rules, columns):
            details = [phrase("rule", rule)] if len(rules) > 1 else []
            if len(columns) > 1:
                details.append(words(measure))
            title = f"{heading}\n{', '.join(details)}" if details else heading
            of_rule = with_intact[with_intact.rule == rule]
            panels.append(_dose_panel(title, of_rule, measure, value_range(table, measure)))

    caption = f"{_describe(table, columns)} A scale of 1 leaves the model intact. n = {counts(scaled.n)} prompts."
    per_row = min(3, len(rules) * len(columns))
    note = joined_notes(shared_edit, _controls(scaled), pooled)
    return by_model("Dose and response", caption.strip(), panels, per_row if per_row > 1 else None, note)


def _dose_panel(title: str, rows: pd.DataFrame, column: str, span: tuple[float, float] | None) -> Plot:
    series = []
    if (rows.condition == "control").any():
        name = f"{_name_of_controls(rows)}: mean and range"
        series += spread(name, rows[rows.condition != "target"], "scale", column)
    if (rows.condition == "target").any():
        series.append(curve("target heads", rows[rows.condition != "control"], "scale", column, VERMILION))
    x_label = "scale of the target heads' output"
    return Plot(title=title, x_label=x_label, y_label=_label(column), series=series, y_range=span)


@chart("ablation", "interventions", when=_has_ablation, separates=("rule",))
def draw_ablation(table: pd.DataFrame, column: str = "margin") -> Figure:
    """Draw a column with and without the heads, with a panel for each model, selection of heads and mode."""
    ablated = table[~table["mode"].isin(_NOT_ABLATIONS)]
    span = (0, 1.03) if value_range(table, column) else None
    panels = []
    for (model, selection, mode), rows in ablated.groupby(["model", "selection", "mode"], sort=False):
        title = f"{model}\n{_name_of_edit(rows, _ABLATED[str(mode)])}"
        series = _ablation_bars(rows, _intact(table, model, selection), column)
        rules = list(rows.rule.unique())
        panels.append(Bars(title=title, y_label=_label(column), series=series, categories=rules, y_range=span))
    caption = _describe(table, [column])
    if (ablated.condition == "control").any():
        caption += " The controls have the mean and the range of their sets."
    caption += f" n = {counts(ablated.n)} prompts."
    return by_model("Ablation", caption.strip(), panels, note=_controls(ablated))


def _ablation_bars(rows: pd.DataFrame, intact: pd.DataFrame, column: str) -> list[Series]:
    rules = pd.Index(rows.rule.unique())
    kinds = {
        "intact": (intact[intact.rule.isin(rules)], SKY),
        "target heads ablated": (rows[rows.condition == "target"], VERMILION),
    }
    series = [
        points(name, of_kind, rules.get_indexer(of_kind.rule), column, colour, "none")
        for name, (of_kind, colour) in kinds.items()
        if len(of_kind)
    ]
    controls = rows[rows.condition == "control"]
    if len(controls):
        sets = controls.groupby("rule", sort=False)[column].agg(["mean", "min", "max"])
        places = rules.get_indexer(sets.index)
        series.append(
            Series(_name_of_controls(rows), places, sets["mean"], "#BBBBBB", sets["min"], sets["max"], "none")
        )
    return series


def _intact(table: pd.DataFrame, model: object, selection: object) -> pd.DataFrame:
    return table[(table.model == model) & (table.selection == selection) & (table.condition == "baseline")]


def _label(column: str) -> str:
    return "margin (logits)" if column == "margin" else words(column)


def _describe(table: pd.DataFrame, columns: list[str]) -> str:
    sentences = [_MEANINGS[column] for column in columns if column in _MEANINGS]
    if f"{columns[0]}_low" in table:
        sentences.append("Whiskers are 95% intervals.")
    return " ".join(sentences)


def _name_of_edit(rows: pd.DataFrame, done: str) -> str:
    """Say what was done to the target heads of one model and selection, and where."""
    positions = rows.positions.iloc[0]
    return f"{_name_of_heads(rows)} {done} at {_PLACES.get(positions, f'the positions {positions}')}"


def _name_of_heads(rows: pd.DataFrame) -> str:
    """Name the target heads of one selection: by their kind or, if the user named them, one by one."""
    selection = rows.selection.iloc[0]
    targets = rows.heads[rows.condition == "target"]
    if selection != "named" or targets.empty:
        return f"{selection.replace('_', '-')} heads"
    heads = targets.iloc[0].split(",")
    if len(heads) > _MOST_NAMED:
        return f"{len(heads)} named heads"
    return f"{'heads' if len(heads) > 1 else 'head'} {', '.join(heads)}"


def _are_rescaled(rows: pd.DataFrame) -> bool:
    """Say whether the controls' edits were rescaled. Releases that did not do so had no column `no_interval` either."""
    return NO_INTERVAL in rows


def _name_of_controls(rows: pd.DataFrame) -> str:
    return "controls, rescaled" if _are_rescaled(rows) else "controls"


def _controls(rows: pd.DataFrame) -> str:
    """Say what the controls are, if there are any. A reader would otherwise take them to be edited like the target."""
    sets = rows[rows.condition == "control"].groupby(["model", "selection"]).control.nunique()
    if sets.empty:
        return ""
    note = f"control sets: {counts(sets)}"
    if _are_rescaled(rows):
        note += ", with their edits rescaled to be as large as the target's"
    return note
