"""Figures with a mark for every head."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from interp.plots.evidence import cell_marks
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
    """The stage, with the positions where they are known, and the number of pairs if the panels differ in it."""
    place = rows.place.iloc[0] if "place" in rows else None
    where = f" at {'all tokens' if place == 'all' else place.replace('_', ' ')}" if isinstance(place, str) else ""
    return f"{rows.stage.iloc[0]}{where}" + f", {rows.n.iloc[0]} pairs" * (table.n.nunique() > 1)


def by_stream(rows: pd.DataFrame, table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str, Marker]]:
    """Each stream's name for a head, its rows and its style. Where the whole table has one stream, it goes unnamed."""
    for stream, (colour, marker) in STREAM_STYLES.items():
        if len(part := rows[rows.stream == stream]):
            yield f"{stream} head" if has_streams(table) else "head", part, colour, marker


def has_streams(rows: pd.DataFrame) -> bool:
    return "stream" in rows and rows.stream[rows.stream.isin(STREAM_STYLES)].nunique() > 1


def head_names(rows: pd.DataFrame) -> list[str]:
    return [f"{layer:.0f}.{head:.0f}" for layer, head in zip(rows.layer, rows["head"], strict=True)]


def head_labels(rows: pd.DataFrame) -> list[str]:
    return [f"head {name}" for name in head_names(rows)]


def describe_cells(rows: pd.DataFrame, names: Sequence[str], column: str, scale: ColourScale) -> list[str]:
    """For hover text: each row's name, the column that is shown, and the effect and its test where it has them."""
    # On an ordinary scale, a panel of tiny values is rounding error, and its digits would mislead.
    lines, fine = [list(names)], are_tiny([scale.low, scale.high])
    for name in filter(rows.__contains__, dict.fromkeys([column, "effect", "effect_normalised", "p_fwer"])):
        tiny = fine and are_tiny(rows[name])
        values = map(p_value, rows[name]) if is_p_value(name) else with_interval(rows, name, tiny)
        lines.append(
            [f"{words(name)}: {value}" * known for value, known in zip(values, rows[name].notna(), strict=True)]
        )
    if "effect_low" in rows:
        lines.append(["no interval" * unknown for unknown in rows.effect_low.isna()])
    if "method" in rows:
        lines.append(["estimated from gradients" * (method != "exact") for method in rows.method])
    return ["\n".join(filter(None, each)) for each in zip(*lines, strict=True)]


def layer_map(
    rows: pd.DataFrame, column: str, title: str, scale: ColourScale, unit: str = "head", marks: Sequence[Series] = ()
) -> Heatmap:
    """One value for each head, relation or position of each layer, with a line between the streams."""
    grid = rows.pivot(index="layer", columns=unit, values=column)
    label, ticks, divider = unit, [str(int(each)) for each in grid.columns], None
    names = [f"layer {layer}, {unit} {each:.0f}" for layer, each in zip(rows.layer, rows[unit], strict=True)]
    if unit == "position":
        label = "position, with the first prompt's tokens"
        ticks = [
            f"{visible(token)} {tick}"
            for tick, token in zip(ticks, rows.groupby("position").token.first(), strict=True)
        ]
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
    """The column to show, which by default is the normalised effect if every row has one, and its scale."""
    column = column or ("effect_normalised" if table.effect_normalised.notna().all() else "effect")
    label = words(column) + " (logits)" * (column == "effect" and set(table.get("metric", ())) == {"margin"})
    values = table.filter([column, f"layer_{column}"]).to_numpy(dtype=float)
    return column, ColourScale.fitted(label, [values], signed=column.startswith("effect") or bool(np.any(values < 0)))


def what_is_shown(column: str) -> str:
    """For a caption that has said what the effect is."""
    if column == "effect_normalised":
        return "It is shown as a share of the change when the whole prompt is replaced. "
    return "" if column == "effect" else f"Colours show the {words(column)}. "


def significance_marks(rows: pd.DataFrame, unit: str = "head") -> list[Series]:
    """Mark the cells of a `layer_map` of these rows."""
    return cell_marks(rows, rows[unit].rank(method="dense") - 1, rows.layer.rank(method="dense") - 1)


def one_column(table: pd.DataFrame, column: str) -> Figure:
    """Any column of a table that has a row for each head or relation."""
    _, scale = effect_scale(table, column)
    panels = [
        layer_map(rows, column, "\n".join(names), scale, unit_of(rows))
        for names, rows in table.groupby(list(table.filter(["model", "site"])), sort=False)
    ]
    name = words(column)
    return by_model(name[0].upper() + name[1:], f"n = {counts(table.n)} prompts.", panels)


def unit_of(rows: pd.DataFrame) -> str:
    return next(name for name in ("position", "relation", "head") if name in rows and rows[name].notna().all())
