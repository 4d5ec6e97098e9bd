"""Where a figure's panels go, and which labels each keeps. Both renderers follow it, so that nothing is said twice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from interp.plots.panels import Bars, Heatmap, Intervals, Panel, Plot


@dataclass(frozen=True)
class Cell:
    """A cell holds a panel, and the labels that are drawn around it."""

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
        return [self._column(index) for index in range(len(self.rows[0]))]

    def _column(self, index: int) -> list[Cell]:
        return [row[index] for row in self.rows if index < len(row)]

    @property
    def shares(self) -> list[float]:
        """Each column gets this share of the width. Among maps, one with more cells across is wider."""
        widths = np.array([_common_cells_across(column) for column in self.columns])
        if not widths.all():
            widths = np.ones(len(widths))
        widths = widths.clip(min=0.5 * widths.max())
        return list(widths / widths.sum())


def arrange(panels: Sequence[Panel], columns: int) -> Grid:
    """Put panels in rows. A label that neighbours share goes to the outer one, and one that all share to the grid."""
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    shared_x_label = _common([panel.x_label for panel in panels]) if len(rows[0]) > 1 else ""
    shared_y_label = _common([panel.y_label for panel in panels]) if len(rows) > 1 else ""
    headings_and_titles = _headings_and_titles(rows)

    cells = []
    for index, panel in enumerate(panels):
        heading, title = headings_and_titles[index]
        below = panels[index + columns] if index + columns < len(panels) else None
        left = panels[index - 1] if index % columns else None
        x_label_is_below = below is not None and below.x_label == panel.x_label
        y_label_is_left = left is not None and left.y_label == panel.y_label
        cell = Cell(
            panel,
            title,
            x_label="" if shared_x_label or x_label_is_below else panel.x_label,
            y_label="" if shared_y_label or y_label_is_left else panel.y_label,
            x_ticks=below is None or _x_axis(below) != _x_axis(panel),
            y_ticks=left is None or _y_axis(left) != _y_axis(panel),
            heading=heading,
        )
        cells.append(cell)
    rows_of_cells = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    return Grid(rows_of_cells, shared_x_label, shared_y_label)


def _common(texts: Sequence[str]) -> str:
    """Give the text if all are the same, and otherwise nothing."""
    return texts[0] if len(set(texts)) == 1 else ""


def _headings_and_titles(rows: Sequence[Sequence[Panel]]) -> list[tuple[str, str]]:
    """Give each panel's heading and title.

    Where the titles of every row begin with one line, such as a model's name, that line heads the row.
    """
    panels = [panel for row in rows for panel in row]
    headings = [_heading(row) for row in rows]
    if not all(headings) or len(panels) == 1:
        return [("", panel.title) for panel in panels]

    shown = []
    heading_above = ""
    titles_above: list[str] = []
    for heading, row in zip(headings, rows, strict=True):
        titles = [panel.title.partition("\n")[2] for panel in row]
        for column, title in enumerate(titles):
            shown_heading = heading if column == 0 and heading != heading_above else ""
            shown_title = title if titles != titles_above else ""
            shown.append((shown_heading, shown_title))
        heading_above = heading
        titles_above = titles
    return shown


def _heading(row: Sequence[Panel]) -> str:
    """Give the first line of a row's titles, if they all have the same one and go on after it."""
    if not all("\n" in panel.title for panel in row):
        return ""
    return _common([panel.title.partition("\n")[0] for panel in row])


def _common_cells_across(column: Sequence[Cell]) -> int:
    """Count the cells across a column's maps. Give 0 if they differ in that, or if any panel is not a map."""
    counts = {cell.panel.values.shape[1] if isinstance(cell.panel, Heatmap) else 0 for cell in column}
    return counts.pop() if len(counts) == 1 else 0


def _x_axis(panel: Panel) -> object:
    """Describe an x axis. Two descriptions are equal only if one panel's ticks can be read for the other."""
    if isinstance(panel, Heatmap):
        return panel.x_label, list(panel.x_ticks), panel.divider, panel.sides
    if isinstance(panel, Bars):
        return list(panel.categories)
    if isinstance(panel, Plot) and len(panel.x_ticks) and panel.series:
        x = np.concatenate([np.asarray(series.x, dtype=float) for series in panel.series])
        reach = x.min(initial=np.inf), x.max(initial=-np.inf)
        return panel.x_label, list(panel.x_ticks), list(panel.x_names), panel.log_x, panel.zero_lines, reach
    if isinstance(panel, Plot | Intervals) and panel.x_range:
        return panel.x_label, panel.x_range
    return object()


def _y_axis(panel: Panel) -> object:
    """Describe a y axis, as `_x_axis` does an x axis."""
    if isinstance(panel, Heatmap):
        return panel.y_label, list(panel.y_ticks)
    if isinstance(panel, Intervals):
        return list(panel.names)
    if isinstance(panel, Plot | Bars) and panel.y_range:
        return panel.y_label, panel.y_range
    return object()
