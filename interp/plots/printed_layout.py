"""Placing the parts of a printed figure. Lengths are in inches, from the page's top left corner.

Matplotlib's constrained layout fills a page of a given height, and puts shared labels and legends at its edges. Here
the panels decide the height, and what they share is set against them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Drawing
from matplotlib.layout_engine import LayoutEngine
from matplotlib.legend import Legend
from matplotlib.text import Text
from numpy.typing import NDArray

COLOUR_BAR_THICKNESS = 0.07
LONGEST_COLOUR_BAR = 1.7
_EDGE = 0.03  # around the page
_GAP = 0.05  # around a shared part
_BETWEEN = 0.09  # between panels
_LEFT, _TOP, _RIGHT, _BOTTOM = range(4)


@dataclass(eq=False)
class Page(LayoutEngine):
    """The page is laid out whenever it is drawn, so it stays tidy when a user changes a label or the size."""

    rows: Sequence[Sequence[Axes]]
    widths: Sequence[float]  # that the columns would have, if there were room
    heights: Sequence[float]
    headings: dict[int, Text] = field(default_factory=dict)  # by row
    title: Text | None = None
    note: Text | None = None
    caption: Text | None = None
    x_label: Text | None = None
    y_label: Text | None = None
    legend: Legend | None = None
    bars: Sequence[tuple[Axes, Sequence[Axes]]] = ()  # each colour bar, and the panels that it serves
    bars_beside: bool = False

    _adjust_compatible = False
    _colorbar_gridspec = False

    def __post_init__(self) -> None:
        super().__init__()

    def set(self, **_: Any) -> None:
        """There is nothing to set."""

    def execute(self, fig: Drawing) -> None:
        spare = fig.get_figheight() - self.place(fig, self.heights)
        if abs(spare) > 0.005:
            stretch = max(0.1, 1 + spare / sum(self.heights))
            self.place(fig, np.multiply(self.heights, stretch).tolist())

    def place(self, drawing: Drawing, heights: Sequence[float]) -> float:
        """Move everything to where it goes if the rows have these heights, and return the height that it all takes."""
        reach = np.zeros((len(self.rows), len(self.widths), 4))  # [row, column, side], of each panel's labels
        for row, panels in enumerate(self.rows):
            reach[row, : len(panels)] = [_reach(axes) for axes in panels]
        lefts, widths = self._columns(drawing, reach)

        y = _stack(self.title, _EDGE, _EDGE)
        tops = []
        for row, panels in enumerate(self.rows):
            y = _stack(self.headings.get(row), lefts[0], y, gap=0.035)
            y += reach[row, :, _TOP].max()
            tops.append(y)
            for axes, x, width in zip(panels, lefts, widths, strict=False):
                _put(axes, x, y, width, heights[row])
            y += heights[row] + reach[row, :, _BOTTOM].max() + _BETWEEN

        # The edges and the middle of all the panels together.
        left = lefts[0]
        right = lefts[-1] + widths[-1]
        top = tops[0]
        bottom = tops[-1] + heights[-1]
        middle = (top + tops[-1] + heights[-1]) / 2

        _stack(self.y_label, left - reach[:, 0, _LEFT].max() - 0.03, middle)
        y = _stack(self.x_label, (left + right) / 2, y - _BETWEEN + 0.03)
        y = self._place_legend(drawing, lefts, right, tops[-1], heights[-1], y)
        if self.bars_beside:
            bar, _ = self.bars[0]
            length = min(bottom - top, LONGEST_COLOUR_BAR)
            x = right + reach[:, -1, _RIGHT].max() + _BETWEEN
            _put(bar, x, middle - length / 2, COLOUR_BAR_THICKNESS, length)
        elif self.bars:
            y = self._place_bars_below(drawing, left, right, y + 0.02)
        if self.note:
            y = _stack(self.note, drawing.get_figwidth() / 2, y + 0.01)
        if self.caption:
            y = _stack(self.caption, _EDGE, y + 0.02)
        return y - _GAP + _EDGE

    def _columns(self, drawing: Drawing, reach: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Give each column's left edge and width. `reach` is [row, column, side]."""
        before = _EDGE + reach[:, 0, _LEFT].max()
        if self.y_label:
            label_width, _ = _size(self.y_label)
            before += label_width + 0.03
        after = _EDGE + reach[:, -1, _RIGHT].max()
        if self.bars_beside:
            bar, _ = self.bars[0]
            after += _BETWEEN + COLOUR_BAR_THICKNESS + _reach(bar)[_RIGHT]
        gaps = _BETWEEN + (reach[:, :-1, _RIGHT] + reach[:, 1:, _LEFT]).max(0)

        room = max(0.1, drawing.get_figwidth() - before - after - gaps.sum())
        widths = np.multiply(self.widths, min(1, room / sum(self.widths)))
        first_left = before + (room - widths.sum()) / 2
        offsets = np.concatenate([[0], np.cumsum(widths[:-1] + gaps)])
        return first_left + offsets, widths

    def _place_legend(
        self, drawing: Drawing, lefts: NDArray[np.float64], right: float, last_top: float, last_height: float, y: float
    ) -> float:
        """Put the legend in the empty end of the last row if it fits, or else at `y`. Return where the page goes on."""
        if self.legend is None:
            return y
        width, height = _size(self.legend)
        empty_lefts = lefts[len(self.rows[-1]) :]
        if len(empty_lefts) and width < right - empty_lefts[0] and height < last_height - 0.2:
            _stack(self.legend, (empty_lefts[0] + right) / 2, last_top + (last_height - height) / 2 + 0.1)
            return y
        centre = (lefts[0] + right) / 2
        furthest_centre = drawing.get_figwidth() - _EDGE - width / 2
        return _stack(self.legend, min(centre, furthest_centre), y + 0.02)

    def _place_bars_below(self, drawing: Drawing, left: float, right: float, y: float) -> float:
        """Put the colour bars side by side at `y`, and return where the page goes on."""
        edges = np.linspace(left, right, len(self.bars) + 1)
        for (bar, served), start, end in zip(self.bars, edges, edges[1:], strict=False):
            if len(self.rows) == 1:  # then each bar can be under its own panels
                start = served[0].get_position().x0 * drawing.get_figwidth()
                end = served[-1].get_position().x1 * drawing.get_figwidth()
            length = min(LONGEST_COLOUR_BAR, 0.8 * (end - start))
            _put(bar, (start + end - length) / 2, y, length, COLOUR_BAR_THICKNESS)
        labels_height = max(_reach(bar)[_BOTTOM] for bar, _ in self.bars)
        return y + COLOUR_BAR_THICKNESS + labels_height + _GAP


def _drawing(artist: Artist) -> Any:
    return artist.figure


def _reach(axes: Axes) -> list[float]:
    """Measure how far the labels of some axes stand out to the left, the top, the right and the bottom."""
    outer = axes.get_tightbbox(for_layout_only=True) or axes.bbox
    inner = axes.bbox
    sides = inner.x0 - outer.x0, outer.y1 - inner.y1, outer.x1 - inner.x1, inner.y0 - outer.y0
    return [max(0, pixels) / _drawing(axes).dpi for pixels in sides]


def _size(artist: Artist) -> NDArray[np.float64]:
    """Measure the width and the height of a text or a legend."""
    drawing = _drawing(artist)
    # Unless given a renderer, a text keeps its last one, which may have had another resolution.
    return artist.get_window_extent(drawing._get_renderer()).size / drawing.dpi


def _put(axes: Axes, x: float, y: float, width: float, height: float) -> None:
    page_width, page_height = _drawing(axes).get_size_inches()
    axes.set_position((x / page_width, 1 - (y + height) / page_height, width / page_width, height / page_height))
    axes.set_in_layout(True)  # which set_position turns off, and bbox_inches="tight" needs


def _stack(part: Text | Legend | None, x: float, y: float, gap: float = _GAP) -> float:
    """Anchor a part of the page here, if there is one, and return where the next thing below it can start."""
    if part is None:
        return y
    page_width, page_height = _drawing(part).get_size_inches()
    anchor = x / page_width, 1 - y / page_height
    if isinstance(part, Text):
        part.set_position(anchor)
    else:
        part.set_bbox_to_anchor(anchor)
    _, height = _size(part)
    return y + height + gap
