"""Where a figure's panels go, and which labels each keeps. Both renderers follow it, so that nothing is said twice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from interp.plots.panels import Bars, Heatmap, Intervals, Panel, Plot


@dataclass(frozen=True)
class Cell:
    """A panel, and the labels that are drawn around it."""

    panel: Panel
    title: str
    x_label: str
    y_label: str
    x_ticks: bool = True  # whether the ticks are labelled
    y_ticks: bool = True
    heading: str = ""  # of the row that this panel begins

    @classmethod
    def alone(cls, panel: Panel) -> "Cell":
        return cls(panel, panel.title, panel.x_label, panel.y_label)


@dataclass(frozen=True)
class Grid:
    rows: Sequence[Sequence[Cell]]  # the last may be short
    x_label: str  # drawn once, for all panels
    y_label: str

    @property
    def columns(self) -> list[list[Cell]]:
        return [[row[index] for row in self.rows if index < len(row)] for index in range(len(self.rows[0]))]

    @property
    def shares(self) -> list[float]:
        """Of the width, for each column. Among maps, one with more cells across is wider."""
        across = np.ones(len(self.columns))
        counts = [{_cells_across(cell.panel) for cell in column} for column in self.columns]
        if all(len(each) == 1 and 0 not in each for each in counts):
            across = np.array([max(each) for each in counts])
            across = across.clip(min=0.5 * across.max())
        return list(across / across.sum())


def arrange(panels: Sequence[Panel], columns: int) -> Grid:
    """A label that a neighbour has too is left to the outer panel, and one that all have is drawn once."""
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    x_label = _common([panel.x_label for panel in panels]) if len(rows[0]) > 1 else ""
    y_label = _common([panel.y_label for panel in panels]) if len(rows) > 1 else ""
    cells = []
    for index, (panel, (heading, title)) in enumerate(zip(panels, _headings_and_titles(rows), strict=True)):
        below = panels[index + columns] if index + columns < len(panels) else None
        left = panels[index - 1] if index % columns else None
        cells.append(
            Cell(
                panel,
                title,
                x_label="" if x_label or (below and below.x_label == panel.x_label) else panel.x_label,
                y_label="" if y_label or (left and left.y_label == panel.y_label) else panel.y_label,
                x_ticks=below is None or _x_axis(below) != _x_axis(panel),
                y_ticks=left is None or _y_axis(left) != _y_axis(panel),
                heading=heading,
            )
        )
    return Grid([cells[start : start + columns] for start in range(0, len(cells), columns)], x_label, y_label)


def _common(texts: Sequence[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else ""


def _headings_and_titles(rows: Sequence[Sequence[Panel]]) -> list[tuple[str, str]]:
    """Where the titles of every row begin with one line, such as a model's name, that line heads the row."""
    titles = [[panel.title for panel in row] for row in rows]
    headings = [_common([title.partition("\n")[0] if "\n" in title else "" for title in row]) for row in titles]
    if not all(headings) or sum(map(len, rows)) == 1:
        return [("", title) for row in titles for title in row]
    titles = [[title.partition("\n")[2] for title in row] for row in titles]
    shown = []
    for index, (heading, row) in enumerate(zip(headings, titles, strict=True)):
        same_heading = index > 0 and heading == headings[index - 1]
        same_titles = index > 0 and row == titles[index - 1]
        shown += [
            ("" if place or same_heading else heading, "" if same_titles else row[place]) for place in range(len(row))
        ]
    return shown


def _cells_across(panel: Panel) -> int:
    return panel.values.shape[1] if isinstance(panel, Heatmap) else 0


def _x_axis(panel: Panel) -> object:
    """Equal for two panels only if one's ticks can be read for the other."""
    if isinstance(panel, Heatmap):
        return panel.x_label, list(panel.x_ticks), panel.divider, panel.sides
    if isinstance(panel, Bars):
        return list(panel.categories)
    if isinstance(panel, Plot) and len(panel.x_ticks) and panel.series:
        x = np.concatenate([np.asarray(series.x, dtype=float) for series in panel.series])
        reach = x.min(initial=np.inf), x.max(initial=-np.inf)
        return panel.x_label, list(panel.x_ticks), list(panel.x_names), panel.log_x, panel.zero_lines, reach
    return object()


def _y_axis(panel: Panel) -> object:
    if isinstance(panel, Heatmap):
        return panel.y_label, list(panel.y_ticks)
    if isinstance(panel, Intervals):
        return list(panel.names)
    if isinstance(panel, Plot | Bars) and panel.y_range:
        return panel.y_label, panel.y_range
    return object()
