"""A figure for each of the seven claims. Each draws the rows of `verdicts_evidence` from which its verdicts came."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from interp.data.prompts import POOLED
from interp.plots.facets import joined_notes
from interp.plots.figure import Figure
from interp.plots.panels import BLACK, Intervals, Marker, Threshold
from interp.plots.series import UNIT_RANGE, counts, points, styles_of
from interp.results.catalogue import Draw, Tables, chart
from interp.studies.identity_rules.findings import models_of_pair, outcome_of
from interp.studies.identity_rules.head_sets import CONTROL_SETS, LEAD, RANK
from interp.studies.identity_rules.thresholds import bounds_in
from interp.studies.identity_rules.verdicts import CORRECTED_P

Styles = Mapping[str, tuple[str, Marker]]

_TABLE = "verdicts_evidence"
_COMPONENTS = {
    "relational": "relational heads",
    "sensory": "sensory heads",
    "mlps": "MLPs",
    "embedding": "embedding",
    "biases": "biases",
}
_NAME_WIDTH = 21  # characters of a row's name, so that a phone has room for the panel beside it
_NOT_JUDGED = "not judged"
# A title asks, since the claim itself would read as the figure's conclusion.
_QUESTIONS = {
    1: "Is the baseline more accurate than the DAT?",
    2: "Are the DAT's heads more specialised?",
    3: "Does the DAT make more wrong copies?",
    4: "Can a model attend right and predict wrong?",
    5: "Do relational heads add little directly?",
    6: "Does ablating the positive-routing heads hurt?",
    7: "Does amplifying the positive-routing heads help?",
}


def _declare(claim: int) -> Callable[[Draw], Draw]:
    return chart(f"claim-{claim}", _TABLE, when=lambda evidence: (evidence.claim == claim).any())


@_declare(1)
def draw_accuracy_gap(tables: Tables) -> Figure:
    return _pair_figure(tables, 1, "accuracy", "Accuracy is the share of prompts whose top token is correct.")


@_declare(2)
def draw_specialisation(tables: Tables) -> Figure:
    meaning = "Specialisation is the share of a stage's full effect that the strongest tenth of the heads carry."
    return _pair_figure(tables, 2, "specialisation", meaning)


@_declare(3)
def draw_wrong_copies(tables: Tables) -> Figure:
    meaning = "The wrong-copy rate is the share of all prompts whose top token is the query's other item."
    return _pair_figure(tables, 3, "wrong-copy rate", meaning)


@_declare(4)
def draw_attends_right(tables: Tables) -> Figure:
    rows = _evidence(tables, 4)
    styles = _styles(tables, rows)
    judged = rows[rows.threshold != ""].assign(row="wrong copies")
    correct = rows[rows.statistic == "correct answers with it"].assign(row="correct answers")
    panel = _panel(pd.concat([judged, correct]), "share that attends right", styles)
    meaning = "A model attends right where its weighted routing is above zero, and so favours the correct item."
    return _figure(tables, 4, meaning, [replace(panel, x_range=UNIT_RANGE)], _size(judged, "wrong copies"))


@_declare(5)
def draw_direct_contribution(tables: Tables) -> Figure:
    rows = _evidence(tables, 5)
    judged = rows[rows.threshold != ""]
    rules = judged.statistic.str.extract(" under (.+)", expand=False).fillna("all rules")
    streams = tables["routing_streams"]
    streams = streams[(streams.rule == POOLED) & streams.component.isin(list(_COMPONENTS))]
    by_stream = streams.rename(columns=lambda name: name.replace("contribution", "estimate"))
    by_stream = by_stream.assign(row=streams.component.map(_COMPONENTS), threshold="")
    styles = _styles(tables, rows)
    panels = [
        _panel(judged.assign(row=rules), "relational share of the margin", styles),
        _panel(by_stream, "direct contribution (logits)", styles, list(_COMPONENTS.values())),
    ]
    meaning = "A direct contribution is what a part's own output adds to the margin. A model's parts sum to its margin."
    return _figure(tables, 5, meaning, panels, _size(streams))


@_declare(6)
def draw_ablation_hurts(tables: Tables) -> Figure:
    rows = _evidence(tables, 6)
    styles = _styles(tables, rows)
    changes = _starting_with(rows, "margin")
    panels = [_panel(changes, "change in margin (logits)", styles), _standing_out(rows, styles)]
    meaning = "The margin is logit(correct) − logit(wrong)."
    edit = "positive-routing heads replaced with their mean at the final token"
    return _figure(tables, 6, meaning, panels, edit, _controls(rows), _size(rows.groupby("model").head(1)))


@_declare(7)
def draw_amplification_helps(tables: Tables) -> Figure:
    rows = _evidence(tables, 7)
    styles = _styles(tables, rows)
    forced_choice = _starting_with(rows, "forced choice")
    shares = [
        _panel(_starting_with(rows, "accuracy"), "change in accuracy", styles),
        _panel(forced_choice, "change in forced choice", styles),
    ]
    ends = rows[rows.statistic.str.match("accuracy|forced choice")].filter(regex="^estimate(_low|_high)?$")
    reach = 1.08 * ends.abs().max(axis=None)
    panels = [replace(panel, x_range=(-reach, reach)) if reach else panel for panel in shares]
    panels += [_panel(_starting_with(rows, "margin"), "change in margin (logits)", styles), _standing_out(rows, styles)]
    meaning = (
        "Accuracy is the share of prompts whose top token is correct. The margin is logit(correct) − logit(wrong), and "
        "forced choice is the share of prompts in which it is above zero."
    )
    edit = f"positive-routing heads scaled {_scales(tables, rows)} at the final token"
    return _figure(tables, 7, meaning, panels, edit, _controls(rows), _size(rows.groupby("model").head(1)))


def _evidence(tables: Tables, claim: int) -> pd.DataFrame:
    rows = tables[_TABLE]
    return rows[(rows.claim == claim) & ~rows.statistic.str.startswith(CORRECTED_P)]


def _styles(tables: Tables, rows: pd.DataFrame) -> Styles:
    """Give each model the one colour and marker that it has in every claim's figure."""
    return styles_of(pd.concat([tables["behaviour"].model.astype(str), rows.model]))


def _pair_figure(tables: Tables, claim: int, measure: str, meaning: str) -> Figure:
    """Draw the two models' values, and beside them the difference that was judged. A row is a stage, or a pair."""
    rows = _evidence(tables, claim)
    is_one_pair = rows.model.nunique() == 1
    row_names = rows.part.replace("", "all rules") if is_one_pair else (rows.model + " " + rows.part).str.strip()
    rows = rows.assign(row=row_names)
    roles = ("DAT", "baseline")
    names = models_of_pair(rows.model.iloc[0])
    if not is_one_pair or not all(names):  # a pair has no name where it is overlaid
        names = roles
    name_by_statistic = {f"{measure}, {role}": name for role, name in zip(roles, names, strict=True)}
    of_models = rows.assign(model=rows.statistic.map(name_by_statistic)).dropna(subset="model")
    judged = rows[rows.threshold != ""]
    if judged.statistic.nunique() > 1:  # as under the rules of an earlier release
        judged = judged.assign(row=(judged.row + " " + judged.statistic).str.strip())
    difference = judged.statistic.iloc[0] if judged.statistic.nunique() == 1 else "difference"
    panels = [
        replace(_panel(of_models, measure, _styles(tables, of_models)), title="each model"),
        _panel(judged.assign(model=""), difference, {"": (BLACK, "diamond")}),
    ]
    return _figure(tables, claim, meaning, panels, _size(judged))


def _starting_with(rows: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Select one measure's statistics, and name each row by the rest, as in `ABA, against intact`."""
    chosen = rows[rows.statistic.str.startswith(measure)]
    names = chosen.statistic.str.replace(rf"^{measure}(,| under) ", "", regex=True)
    return chosen.assign(row=names.str.replace(r"\w+ − ", "against ", regex=True))


def _standing_out(rows: pd.DataFrame, styles: Styles) -> Intervals:
    chosen = rows[rows.statistic.isin([RANK, LEAD])]
    panel = _panel(chosen.assign(row=chosen.statistic), "standing among other heads", styles)
    return replace(panel, zero_line=False)


def _panel(rows: pd.DataFrame, label: str, styles: Styles, order: Sequence[str] = ()) -> Intervals:
    """Draw each `estimate` in its `row`, with the models side by side. A row that is judged has its threshold."""
    present = list(dict.fromkeys(rows.row))
    names = [name for name in order if name in present] or present
    series = []
    for model, of_model in rows.groupby("model", sort=False):
        places = [names.index(name) for name in of_model.row]
        series.append(points(str(model), of_model, places, "estimate", *styles[str(model)]))
    threshold_of_row = dict(zip(rows.row, rows.threshold, strict=True))
    needs = [threshold_of_row[name] for name in names]
    thresholds = [Threshold(bound, row=row) for row, need in enumerate(needs) for bound in bounds_in(need)]

    # The title gives the first threshold, and a row that has another says so.
    usual_need = next(filter(None, needs), "")
    title = f"the claim needs: {usual_need}" if usual_need else _NOT_JUDGED
    for row, need in enumerate(needs):
        names[row] = textwrap.fill(names[row], _NAME_WIDTH, break_on_hyphens=False, break_long_words=False)
        if need != usual_need:
            names[row] += f"\n({need or _NOT_JUDGED})"
    return Intervals(title=title, x_label=label, series=series, names=names, thresholds=thresholds)


def _controls(rows: pd.DataFrame) -> str:
    sets = rows.estimate[rows.statistic == CONTROL_SETS].astype(int)
    if sets.empty:
        return ""
    return f"control sets: {counts(sets)}, with their edits rescaled to be as large as the target's"


def _scales(tables: Tables, rows: pd.DataFrame) -> str:
    chosen = tables["amplification"].query("chosen")
    chosen = chosen[chosen.model.isin(rows.model)]
    if chosen.scale.nunique() == 1:
        return f"by {chosen.scale.iloc[0]:g}"
    return ", ".join(f"by {row.scale:g} in {row.model}" for row in chosen.itertuples())


def _size(rows: pd.DataFrame, counted: str = "prompts") -> str:
    """Give the rows' sample sizes, which an earlier release did not save."""
    return f"n = {counts(rows.n)} {counted}" if "n" in rows and rows.n.notna().all() else ""


def _figure(tables: Tables, claim: int, meaning: str, panels: Sequence[Intervals], *notes: str) -> Figure:
    """Put a claim's panels together, without any that is empty."""
    panels = [panel for panel in panels if panel.series]
    verdicts = tables["verdicts"]
    verdicts = verdicts[verdicts.model.isin(_evidence(tables, claim).model)]
    caption = (
        f"{meaning} Bars are 95% intervals. A verdict also needs p ≤ 0.05 after Holm's correction. "
        f"{outcome_of(verdicts, claim)}"
    )
    title = f"Claim {claim}: {_QUESTIONS[claim]}"
    judged_at = tables["behaviour"].groupby("model").shots.max().unique()
    shots = f"{judged_at[0]:g}-shot" if len(judged_at) == 1 else ""  # otherwise the models' names have their shots
    return Figure(title, caption, panels, min(2, len(panels)), joined_notes(shots, *notes))
