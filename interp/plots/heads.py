"""Figures with a mark for every head."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from interp.plots.evidence import cell_marks, estimates_note
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.maps import visible
from interp.plots.panels import BLUE, VERMILION, ColourScale, Heatmap, Marker, Series
from interp.plots.series import counts
from interp.plots.wording import are_tiny, is_p_value, p_value, with_interval, words

STREAM_STYLES: dict[str, tuple[str, Marker]] = {"sensory": (BLUE, "circle"), "relational": (VERMILION, "diamond")}
_MEASURED = {
    "margin": "logit(target) − logit(answer)",
    "probability": "P(target) − P(answer)",
    "logprob": "log P(target)",
    "accuracy": "how often the target is the top answer",
    "kl": "the KL divergence from the unpatched prediction",
    "kl_text": "the KL divergence from the unpatched predictions, over the whole text",
}


def what_is_measured(table: pd.DataFrame) -> str:
    return " or ".join(_MEASURED.get(metric, f"the {metric}") for metric in table.metric.unique())


def stage_title(rows: pd.DataFrame, table: pd.DataFrame) -> str:
    """Name the stage, with the positions where they are known, and the number of pairs if the panels differ in it."""
    title = f"{rows.stage.iloc[0]}"
    place = rows.place.iloc[0] if "place" in rows else None
    if isinstance(place, str):
        positions = "all tokens" if place == "all" else place.replace("_", " ")
        title += f" at {positions}"
    if table.n.nunique() > 1:
        title += f", {rows.n.iloc[0]} pairs"
    return title


def by_stream(rows: pd.DataFrame, table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str, Marker]]:
    """Yield each stream's name for a head, its rows and its style. A table's only stream goes unnamed."""
    for stream, (colour, marker) in STREAM_STYLES.items():
        of_stream = rows[rows.stream == stream]
        if len(of_stream):
            name = f"{stream} head" if has_streams(table) else "head"
            yield name, of_stream, colour, marker


def has_streams(rows: pd.DataFrame) -> bool:
    """Say whether the rows include both sensory and relational heads."""
    return "stream" in rows and rows.stream[rows.stream.isin(STREAM_STYLES)].nunique() > 1


def head_names(rows: pd.DataFrame) -> list[str]:
    return [f"{layer:.0f}.{head:.0f}" for layer, head in zip(rows.layer, rows["head"], strict=True)]


def head_labels(rows: pd.DataFrame) -> list[str]:
    return [f"head {name}" for name in head_names(rows)]


def describe_cells(rows: pd.DataFrame, names: Sequence[str], column: str, scale: ColourScale) -> list[str]:
    """Write each row's hover text: its name, the column that is shown, and the effect and its test if it has them."""
    lines = [list(names)]  # [line of the text, row]
    for quantity in dict.fromkeys([column, "effect", "effect_normalised", "p_fwer"]):
        if quantity in rows:
            lines.append(_describe_quantity(rows, quantity, scale))
    if "effect_low" in rows:
        lines.append(["no interval" if is_missing else "" for is_missing in rows.effect_low.isna()])
    if "method" in rows:
        lines.append(["" if method == "exact" else "estimated from gradients" for method in rows.method])
    return ["\n".join(filter(None, lines_of_row)) for lines_of_row in zip(*lines, strict=True)]


def _describe_quantity(rows: pd.DataFrame, column: str, scale: ColourScale) -> list[str]:
    """Write a line on one column for each row. It is empty where the row has no value."""
    if is_p_value(column):
        texts = [p_value(p) for p in rows[column]]
    else:
        # On an ordinary scale, a panel of tiny values is rounding error, and its digits would mislead.
        tiny = are_tiny([scale.low, scale.high]) and are_tiny(rows[column])
        texts = with_interval(rows, column, tiny)
    are_known = rows[column].notna()
    return [f"{words(column)}: {text}" if is_known else "" for text, is_known in zip(texts, are_known, strict=True)]


def layer_map(
    rows: pd.DataFrame, column: str, title: str, scale: ColourScale, unit: str = "head", marks: Sequence[Series] = ()
) -> Heatmap:
    """Map one value for each head, relation or position of each layer, with a line between the streams."""
    grid = rows.pivot(index="layer", columns=unit, values=column)
    label = unit
    ticks = [str(int(index)) for index in grid.columns]
    names = [f"layer {layer}, {unit} {index:.0f}" for layer, index in zip(rows.layer, rows[unit], strict=True)]
    divider = None
    if unit == "position":
        label = "position, with the first prompt's tokens"
        tokens = rows.groupby("position").token.first()
        ticks = [f"{visible(token)} {tick}" for tick, token in zip(ticks, tokens, strict=True)]
    elif unit == "head":
        names = head_labels(rows)
        if has_streams(rows):
            divider = rows[rows.stream == "sensory"]["head"].nunique()
            names = [f"{stream} {name}" for stream, name in zip(rows.stream, names, strict=True)]
    texts = describe_cells(rows, names, column, scale)
    described = rows.assign(text=texts).pivot(index="layer", columns=unit, values="text")
    return Heatmap(
        title=title,
        x_label=label,
        y_label="layer",
        values=grid.to_numpy(dtype=float),
        x_ticks=ticks,
        y_ticks=list(map(str, grid.index)),
        scale=scale,
        marks=marks,
        divider=divider,
        sides=list(STREAM_STYLES) if divider else (),
        tokens="x" if unit == "position" else "",
        descriptions=described.to_numpy(dtype=object),
    )


def effect_scale(table: pd.DataFrame, column: str | None = None) -> tuple[str, ColourScale]:
    """Give the column to show, which by default is the normalised effect if every row has one, and its scale."""
    if not column:
        column = "effect_normalised" if table.effect_normalised.notna().all() else "effect"
    label = words(column)
    if column == "effect" and set(table.get("metric", ())) == {"margin"}:
        label += " (logits)"
    values = table.filter([column, f"layer_{column}"]).to_numpy(dtype=float)
    is_signed = column.startswith("effect") or bool(np.any(values < 0))
    return column, ColourScale.fitted(label, [values], is_signed)


def what_is_shown(column: str) -> str:
    """Say what the colours show, in a caption that has already said what the effect is."""
    if column == "effect_normalised":
        return "It is shown as a share of the change when the whole prompt is replaced. "
    return "" if column == "effect" else f"Colours show the {words(column)}. "


def significance_marks(rows: pd.DataFrame, unit: str = "head") -> list[Series]:
    """Mark the cells of a `layer_map` of these rows."""
    x = rows[unit].rank(method="dense") - 1
    y = rows.layer.rank(method="dense") - 1
    return cell_marks(rows, x, y)


def one_column(table: pd.DataFrame, column: str) -> Figure:
    """Draw any column of a table that has a row for each head or relation."""
    _, scale = effect_scale(table, column)
    if column == "induction_effect":  # the one column of these tables that gradients may have estimated
        table = table.rename(columns={"induction_method": "method"})
    panel_keys = [key for key in ("model", "site") if key in table]
    panels = []
    for title_lines, rows in table.groupby(panel_keys, sort=False):
        unit = unit_of(rows)
        panels.append(layer_map(rows, column, "\n".join(title_lines), scale, unit, significance_marks(rows, unit)))
    name = words(column)
    title = name[0].upper() + name[1:]
    return by_model(title, f"n = {counts(table.n)} prompts.{estimates_note(table)}", panels)


def unit_of(rows: pd.DataFrame) -> str:
    """Name the column that tells one layer's rows apart."""
    return next(name for name in ("position", "relation", "head") if name in rows and rows[name].notna().all())
