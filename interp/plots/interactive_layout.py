"""How much room the text and the panels of an interactive figure take. Lengths are in pixels."""

import html
import textwrap
from collections.abc import Sequence

import numpy as np

from interp.plots.grid import Cell, Grid
from interp.plots.panels import Bars, Heatmap, Intervals, Network, Overlay, Panel, Text

COLOUR_BAR_ROOM = 85
SIDE_NAMES_ROOM = 16  # under a map, for the names of what lies on each side of its divider
LINE_HEIGHT = 26  # of running text
CHARACTER_WIDTH = 8.0  # of running text
_HEADING_ROOM = 22
_SHARED_LABEL_ROOM = 22
_AXIS_LABEL_ROOM = 26
_TICKS_ROOM = 26  # for one line of tick labels
_NO_WRAPPING = 10**6  # characters


class Sizes:
    """The sizes of a figure's parts follow from its width. The inner ones span all panels and the gaps between them."""

    def __init__(self, grid: Grid, width: int, n_colour_bars: int) -> None:
        self.width = width
        self.beside_columns = [max(map(_room_beside, column)) for column in grid.columns]
        self.left_margin = 15 + self.beside_columns[0]
        if grid.y_label:
            self.left_margin += _SHARED_LABEL_ROOM
        self.right_margin = 20 + COLOUR_BAR_ROOM * n_colour_bars
        self.inner_width = width - self.left_margin - self.right_margin
        self.column_gap = 16 + max(self.beside_columns[1:], default=0)
        column_gaps = self.column_gap * (len(grid.columns) - 1)
        self.column_widths = np.multiply(grid.shares, self.inner_width - column_gaps)

        self.titles: list[list[str]] = []  # [row, column], wrapped to their panels
        self.title_heights: list[int] = []
        self.above_rows: list[int] = []
        self.row_heights: list[int] = []
        self.under_rows: list[int] = []
        for row in grid.rows:
            self._measure_row(row)
        between_rows = [under + above for under, above in zip(self.under_rows, self.above_rows[1:], strict=False)]
        self.row_gap = 18 + max(between_rows, default=0)
        self.inner_height = sum(self.row_heights) + self.row_gap * (len(grid.rows) - 1)

    def _measure_row(self, row: Sequence[Cell]) -> None:
        cells_and_widths = list(zip(row, self.column_widths, strict=False))
        titles = [as_markup(cell.title, int(width / 6.2)) for cell, width in cells_and_widths]
        title_height = max(map(_title_height, titles))
        heading_height = _HEADING_ROOM if row[0].heading else 0
        self.titles.append(titles)
        self.title_heights.append(title_height)
        self.above_rows.append(title_height + heading_height)
        self.row_heights.append(max(height_of(cell.panel, width) for cell, width in cells_and_widths))
        self.under_rows.append(max(_room_under(cell, width) for cell, width in cells_and_widths))


def as_markup(text: str, line_length: int = _NO_WRAPPING) -> str:
    """Escape and wrap a text. Plotly reads some HTML, and TeX between dollar signs, and users' text must stay text."""
    lines = []
    for line in text.split("\n"):
        wrapped = textwrap.wrap(line, line_length, drop_whitespace=line_length < _NO_WRAPPING)
        lines += wrapped or [""]
    return "<br>".join(html.escape(line, quote=False).replace("$", "&#36;") for line in lines)


def height_of(panel: Panel, width: float) -> int:
    if isinstance(panel, Text):
        return max(80, LINE_HEIGHT * panel.count_lines(int(width / CHARACTER_WIDTH)))
    if isinstance(panel, Network):
        return max(300, 40 * panel.rows)
    if isinstance(panel, Intervals):
        row_height = 34 if any("\n" in name for name in panel.names) else 24
        row_height = max(row_height, 14 * panel.most_in_a_row)
        return max(90, row_height * len(panel.names))
    if isinstance(panel, Heatmap):
        return _map_height(panel, width)
    return 220


def _map_height(panel: Heatmap, width: float) -> int:
    rows, columns = panel.values.shape
    with_square_cells = width * rows / columns
    if isinstance(panel, Overlay):
        return int(with_square_cells)
    if panel.texts is not None:
        return int(np.clip(24 * rows, 80, 1200))
    if panel.has_names("y"):
        least = max(80, 14 * min(rows, 40)) if panel.named else 80
        most = 640
    else:
        least = 110
        most = min(400, 130 + 15 * rows)
    return int(np.clip(with_square_cells, least, most))


def has_upright_ticks(panel: Heatmap, width: float) -> bool:
    """Say whether the names under a map must be turned on end to fit."""
    return panel.has_names("x") and (_widest_label(panel.x_ticks) + 4) * len(panel.x_ticks) > width


def _title_height(markup: str) -> int:
    return 17 * (markup.count("<br>") + 1) if markup else 0


def _widest_label(labels: Sequence[str]) -> int:
    line_lengths = [len(line) for label in labels for line in label.split("\n")]
    return 7 * min(30, max(line_lengths, default=0))


def _room_beside(cell: Cell) -> int:
    """Measure what a panel's tick labels and axis label take to its left."""
    room = _AXIS_LABEL_ROOM if cell.y_label else 0
    if cell.y_ticks and not isinstance(cell.panel, Text | Network):
        room += 10 + _widest_label(_y_tick_labels(cell.panel))
    return room


def _y_tick_labels(panel: Panel) -> Sequence[str]:
    if isinstance(panel, Intervals):
        return panel.names
    if isinstance(panel, Heatmap):
        return panel.y_ticks
    return ["−0.00"]  # a typical one, since plotly chooses the numbers


def _room_under(cell: Cell, width: float) -> int:
    """Measure what a panel's tick labels and axis label take below it."""
    room = _AXIS_LABEL_ROOM if cell.x_label else 0
    if cell.x_ticks and not isinstance(cell.panel, Text | Network):
        room += _x_ticks_height(cell.panel, width)
    return room


def _x_ticks_height(panel: Panel, width: float) -> int:
    if isinstance(panel, Heatmap) and has_upright_ticks(panel, width):
        return 12 + _widest_label(panel.x_ticks)
    if isinstance(panel, Heatmap) and panel.sides:
        return _TICKS_ROOM + SIDE_NAMES_ROOM
    if isinstance(panel, Bars):
        return _TICKS_ROOM + 15 * max(name.count("\n") for name in panel.categories)
    return _TICKS_ROOM
