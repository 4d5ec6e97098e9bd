"""Drawing a figure for print, with Matplotlib: the page around its panels. Lengths are in inches."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure as Drawing
from matplotlib.legend import Legend

from interp.errors import InterpError
from interp.plots.grid import Cell, Grid, arrange
from interp.plots.panels import Coloured, ColourScale, Heatmap, Intervals, Layout, Network, Panel, Text
from interp.plots.printed_layout import Page
from interp.plots.printed_panels import AS_TEXT, LISTED, colour_map, draw_panel, height_of, text_width, wrap

WIDTHS = {"single": 3.3, "double": 6.9}

_TEXT, _SMALL, _TITLE = 7, 6, 8.5  # points
_PLAIN_TEXT: dict[Any, Any] = {f"text.{name}": value for name, value in AS_TEXT.items()}
_STYLE: dict[Any, Any] = {
    **_PLAIN_TEXT,
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize", "legend.fontsize"), _TEXT),
    **{f"{axis}tick.{name}": value for axis in "xy" for name, value in (("labelsize", _SMALL), ("major.size", 2))},
    **{f"{axis}tick.major.{name}": value for axis in "xy" for name, value in (("width", 0.5), ("pad", 1.5))},
    "axes.linewidth": 0.5,
    "axes.labelpad": 2,
    "axes.titlepad": 3,
    "text.hinting": "no_hinting",  # so that text is as wide in a PNG as in a PDF
    "pdf.fonttype": 42,
    "svg.fonttype": "path",
    "svg.hashsalt": "interp",
}
_LEGEND: dict[str, Any] = {"frameon": False, "borderpad": 0, "borderaxespad": 0, "handlelength": 1.3}
_LEGEND |= {"handletextpad": 0.4, "columnspacing": 1.2, "labelspacing": 0.3}


@mpl.rc_context(_STYLE)
def export(drawing: Drawing, kind: str, dpi: int) -> bytes:
    content = io.BytesIO()
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(kind)
    drawing.savefig(content, format=kind, dpi=dpi, metadata=undated)
    return content.getvalue()


@mpl.rc_context(_STYLE)
def draw(figure: Layout, width: str | float, captions: bool) -> Drawing:
    inches = _inches(width)
    grid = _fitting_grid(figure, inches)
    # How many labels fit depends on the panels' widths, and those on the labels. So a first drawing is measured.
    _, page = _draw(figure, grid, inches, captions, np.multiply(grid.shares, 0.8 * inches).tolist())
    drawing, page = _draw(figure, grid, inches, captions, [inches * axes.get_position().width for axes in page.rows[0]])
    page.execute(drawing)
    drawing.set_layout_engine(page)
    return drawing


def _draw(figure: Layout, grid: Grid, inches: float, captions: bool, widths: Sequence[float]) -> tuple[Drawing, Page]:
    names_width = min(1.7, 0.4 * inches / max(1, sum(any(cell.y_ticks for cell in each) for each in grid.columns)))
    heights = [
        max(height_of(cell.panel, width, names_width) for cell, width in zip(row, widths, strict=False))
        for row in grid.rows
    ]
    drawing = Drawing(figsize=(inches, sum(heights) + 1), layout="none")  # type: ignore[arg-type]
    rows: list[list[Axes]] = []
    FigureCanvasAgg(drawing)
    for row, height in zip(grid.rows, heights, strict=True):
        rows.append(
            [drawing.add_axes((0, 0, width / inches, height / (sum(heights) + 1))) for width in widths[: len(row)]]
        )
        for axes, cell, width in zip(rows[-1], row, widths, strict=False):
            draw_panel(axes, cell, width, height, names_width)

    def text(content: str, room: float, size: float, **style: Any) -> Any:
        room *= 0.85 if "weight" in style else 0.9  # bold letters, and hinted ones, are wider than `wrap` reckons
        return drawing.text(0, 0, wrap(content, room, size), size=size, **{"va": "top", **style}) if content else None

    widest = min(
        _widest(cell.panel) / share
        for share, column in zip(grid.shares, grid.columns, strict=True)
        for cell in column[:1]
    )
    page = Page(rows, np.multiply(grid.shares, min(50, widest)).tolist(), heights)
    page.headings = {
        index: text(row[0].heading, sum(widths), _TEXT, weight="bold")
        for index, row in enumerate(grid.rows)
        if row[0].heading
    }
    page.x_label = text(grid.x_label, sum(widths), _TEXT, ha="center")
    page.y_label = text(
        grid.y_label, sum(heights) + 0.2 * len(heights), _TEXT, rotation=90, ha="right", va="center", ma="center"
    )
    if captions:
        page.title = text(figure.title, inches - 0.06, _TITLE, weight="bold")
        page.caption = text(figure.caption, inches - 0.06, _SMALL, color="#444")
    placed = [axes for row in rows for axes in row]
    page.legend = _legend(drawing, _entries(placed), sum(widths[len(rows[-1]) :]), inches)
    page.bars_beside = len(figure.scales) == 1 and (inches > 4.5 or len(widths) == 1) and sum(heights) > 0.6
    for scale in figure.scales:
        room = sum(heights) + 0.2 if page.bars_beside else 0.8 * inches / len(figure.scales)
        size = (0.07, min(1.7, sum(heights))) if page.bars_beside else (min(1.7, 0.7 * room), 0.07)
        axes = drawing.add_axes((0, 0, size[0] / inches, size[1] / drawing.get_figheight()))
        direction = "vertical" if page.bars_beside else "horizontal"
        _finish(drawing.colorbar(colour_map(scale), cax=axes, orientation=direction), wrap(scale.label, room, _TEXT))
        page.bars = [*page.bars, (axes, _served(scale, placed, figure.panels))]
    drawing.set_figheight(page.place(drawing, heights))
    return drawing, page


def draw_into(figure: Layout, given: object) -> Drawing:
    """Each panel keeps all its labels, since the user's axes may be anywhere."""
    slots = list(np.array(list(given) if isinstance(given, Iterable) else [given], dtype=object).flat)
    placed = [axes for axes in slots if axes is not None]
    if not placed or not all(isinstance(axes, Axes) for axes in placed):
        raise InterpError("ax must be Matplotlib axes, or a list or array of them, as from plt.subplots().")
    if len(slots) != len(figure.panels):
        titles = "; ".join(panel.title.replace("\n", ", ") or "untitled" for panel in figure.panels[:12])
        raise InterpError(
            f"ax has {len(slots)} axes, and the figure needs {len(figure.panels)}, one for each panel ({titles}). "
            "Give None in place of the axes of a panel to leave it out."
        )
    before = {id(handle) for axes in placed for handle in axes.get_legend_handles_labels()[0]}
    with mpl.rc_context(_PLAIN_TEXT):
        for axes, panel in zip(slots, figure.panels, strict=True):
            if axes is not None:
                width, height = axes.bbox.size / axes.figure.dpi
                draw_panel(axes, Cell.alone(panel), width, height, max(1, width / 2))
        for scale in figure.scales:
            if served := _served(scale, slots, figure.panels):
                _finish(served[0].figure.colorbar(colour_map(scale), ax=served, pad=0.03), scale.label)
        if any(id(handle) not in before for handle in _entries(placed).values()):
            entries = _entries(placed)
            placed[-1].legend(list(entries.values()), list(entries), fontsize="small", handlelength=1.3)
    return placed[0].figure.figure  # of a subfigure, that is the whole


def _inches(width: str | float) -> float:
    try:
        inches = float(WIDTHS.get(str(width), width))
    except (TypeError, ValueError):
        inches = 0
    if not 2 <= inches <= 50:
        raise InterpError(f"width must be single, double, or 2 to 50 inches, not {width!r}.")
    return inches


def _fitting_grid(figure: Layout, inches: float) -> Grid:
    """The figure's own columns, or as many as can be read. Rows that have headings stay together."""
    own = arrange(figure.panels, figure.columns)
    headed, labelled = bool(own.rows[0][0].heading), any(cell.y_label for row in own.rows for cell in row[1:])
    fitting = max(1, int((inches - 0.3) / (max(map(_narrowest, figure.panels)) + 0.3 * (labelled and not headed))))
    counts = [
        count for count in range(1, min(fitting, figure.columns) + 1) if not headed or figure.columns % count == 0
    ]
    return arrange(figure.panels, max(counts))


def _narrowest(panel: Panel) -> float:
    """With its labels."""
    if isinstance(panel, Network | Intervals | Text):
        return 1.4
    return 0.65 if isinstance(panel, Heatmap) else 0.95


def _widest(panel: Panel) -> float:
    """A map of a few cells gains nothing from a whole page."""
    return max(2.4, 0.3 * panel.values.shape[1]) if isinstance(panel, Heatmap) else np.inf


def _served(scale: ColourScale, slots: Sequence[Any], panels: Sequence[Panel]) -> list[Any]:
    pairs = zip(slots, panels, strict=True)
    return [axes for axes, panel in pairs if axes is not None and isinstance(panel, Coloured) and panel.scale == scale]


def _finish(bar: Colorbar, label: str) -> None:
    bar.set_label(label, **AS_TEXT)
    if bar.solids:
        bar.solids.set(rasterized=False, edgecolor="face")


def _entries(placed: Sequence[Axes]) -> dict[str, Artist]:
    return {
        label.removeprefix(LISTED): handle
        for axes in placed
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }


def _legend(drawing: Drawing, entries: dict[str, Artist], spare: float, inches: float) -> Legend | None:
    """One for all panels: a column if it fits in the `spare` width of the last row, or else as few lines as will do."""
    if not entries:
        return None
    labels = [wrap(label, inches - 0.4, _TEXT) for label in entries]
    widths = np.array([text_width(label, _TEXT) + 0.29 for label in labels])
    fitting = [
        count
        for count in range(1, len(labels) + 1)
        if sum(column.max() for column in np.array_split(widths, count)) <= inches
    ]
    across = 1 if widths.max() < spare else min(fitting or [1], key=lambda count: -(-len(labels) // count))
    return drawing.legend(list(entries.values()), labels, loc="upper center", ncols=across, **_LEGEND)
