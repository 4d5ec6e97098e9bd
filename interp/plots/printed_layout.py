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

_EDGE, _GAP, _BETWEEN = 0.03, 0.05, 0.09  # around the page, around a shared part, and between panels
_BAR, _LONGEST_BAR = 0.07, 1.7
_LEFT, _TOP, _RIGHT, _BOTTOM = range(4)


@dataclass(eq=False)
class Page(LayoutEngine):
    """It runs whenever the figure is drawn, so a user who changes a label or the size still gets a tidy page."""

    rows: Sequence[Sequence[Axes]]
    widths: Sequence[float]  # that the columns would have, if there were room
    heights: Sequence[float]
    headings: dict[int, Text] = field(default_factory=dict)  # by row
    title: Text | None = None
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
            self.place(fig, np.multiply(self.heights, max(0.1, 1 + spare / sum(self.heights))).tolist())

    def place(self, drawing: Drawing, heights: Sequence[float]) -> float:
        """Move everything to where it goes if the rows have these heights. Returns the height that it all takes."""
        reach = np.zeros((len(self.rows), len(self.widths), 4))
        for row, panels in enumerate(self.rows):
            reach[row, : len(panels)] = [_reach(axes) for axes in panels]
        lefts, widths = self._columns(drawing, reach)
        left, right = lefts[0], lefts[-1] + widths[-1]
        y, tops = _stack(self.title, _EDGE, _EDGE), []
        for row, panels in enumerate(self.rows):
            y = _stack(self.headings.get(row), left, y, gap=0.035) + reach[row, :, _TOP].max()
            tops.append(y)
            for axes, x, width in zip(panels, lefts, widths, strict=False):
                _put(axes, x, y, width, heights[row])
            y += heights[row] + reach[row, :, _BOTTOM].max() + _BETWEEN
        middle, span = (tops[0] + tops[-1] + heights[-1]) / 2, tops[-1] + heights[-1] - tops[0]
        if self.y_label:
            _stack(self.y_label, left - reach[:, 0, _LEFT].max() - 0.03, middle)
        y = _stack(self.x_label, (left + right) / 2, y - _BETWEEN + 0.03)
        if self.legend:
            free = len(self.rows[-1])  # the first empty column of the last row
            width, height = _size(self.legend)
            if free < len(widths) and width < right - lefts[free] and height < heights[-1] - 0.2:
                _stack(self.legend, (lefts[free] + right) / 2, tops[-1] + (heights[-1] - height) / 2 + 0.1)
            else:
                most = drawing.get_figwidth() - _EDGE - width / 2
                y = _stack(self.legend, min((left + right) / 2, most), y + 0.02)
        if self.bars_beside:
            length = min(span, _LONGEST_BAR)
            _put(self.bars[0][0], right + reach[:, -1, _RIGHT].max() + _BETWEEN, middle - length / 2, _BAR, length)
        elif self.bars:
            y = self._bars_below(drawing, left, right, y + 0.02)
        return _stack(self.caption, _EDGE, y + 0.02 * bool(self.caption)) - _GAP + _EDGE

    def _columns(self, drawing: Drawing, reach: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each column's left edge and width."""
        before = _EDGE + reach[:, 0, _LEFT].max() + (_size(self.y_label)[0] + 0.03 if self.y_label else 0)
        after = _EDGE + reach[:, -1, _RIGHT].max()
        if self.bars_beside:
            after += _BETWEEN + _BAR + _reach(self.bars[0][0])[_RIGHT]
        gaps = _BETWEEN + (reach[:, :-1, _RIGHT] + reach[:, 1:, _LEFT]).max(0)
        room = max(0.1, drawing.get_figwidth() - before - after - gaps.sum())
        widths = np.multiply(self.widths, min(1, room / sum(self.widths)))
        return before + (room - widths.sum()) / 2 + np.r_[0, np.cumsum(widths[:-1] + gaps)], widths

    def _bars_below(self, drawing: Drawing, left: float, right: float, y: float) -> float:
        """In a single row, each is under its own panels."""
        edges = np.linspace(left, right, len(self.bars) + 1)
        for (bar, served), start, end in zip(self.bars, edges, edges[1:], strict=False):
            if len(self.rows) == 1:
                start, end = np.multiply(
                    [served[0].get_position().x0, served[-1].get_position().x1], drawing.get_figwidth()
                )
            length = min(_LONGEST_BAR, 0.8 * (end - start))
            _put(bar, (start + end - length) / 2, y, length, _BAR)
        return y + _BAR + max(_reach(bar)[_BOTTOM] for bar, _ in self.bars) + _GAP


def _drawing(artist: Artist) -> Any:
    return artist.figure


def _reach(axes: Axes) -> list[float]:
    """How far its labels stand out to the left, the top, the right and the bottom."""
    outer, inner = axes.get_tightbbox(for_layout_only=True) or axes.bbox, axes.bbox
    pixels = inner.x0 - outer.x0, outer.y1 - inner.y1, outer.x1 - inner.x1, inner.y0 - outer.y0
    return [max(0, each) / _drawing(axes).dpi for each in pixels]


def _size(artist: Artist) -> NDArray[np.float64]:
    drawing = _drawing(artist)
    # Unless given a renderer, a text keeps its last one, which may have had another resolution.
    return artist.get_window_extent(drawing._get_renderer()).size / drawing.dpi


def _put(axes: Axes, x: float, y: float, width: float, height: float) -> None:
    across, down = _drawing(axes).get_size_inches()
    axes.set_position((x / across, 1 - (y + height) / down, width / across, height / down))
    axes.set_in_layout(True)  # which set_position turns off, and bbox_inches="tight" needs


def _stack(part: Text | Legend | None, x: float, y: float, gap: float = _GAP) -> float:
    """Anchor it here, if there is one. Returns where the next thing below it can start."""
    if part is None:
        return y
    across, down = _drawing(part).get_size_inches()
    move = part.set_position if isinstance(part, Text) else part.set_bbox_to_anchor
    move((x / across, 1 - y / down))
    return y + _size(part)[1] + gap
