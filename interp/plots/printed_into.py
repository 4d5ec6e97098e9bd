"""Drawing a figure's panels into a user's own Matplotlib axes."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Drawing
from matplotlib.transforms import Bbox, ScaledTranslation

from interp.errors import InterpError
from interp.plots.grid import Cell
from interp.plots.panels import Layout, Panel
from interp.plots.printed import axes_on_scale, finish_colour_bar, legend_columns, legend_entries
from interp.plots.printed_panels import colour_map, draw_panel
from interp.plots.printed_style import PLAIN_TEXT, PaperFigure, save_with_fonts
from interp.plots.printed_text import POINTS_PER_INCH, font_size, text_width, wrap


def draw_into(figure: Layout, ax: object) -> Drawing:
    """Draw the panels into a user's axes. Each panel keeps all its labels, since those axes may be anywhere."""
    slots = _slots_for_panels(ax, figure.panels)
    all_axes = [axes for axes in slots if axes is not None]
    users_handles = {id(handle) for axes in all_axes for handle in axes.get_legend_handles_labels()[0]}
    with mpl.rc_context(PLAIN_TEXT):
        for axes, panel in zip(slots, figure.panels, strict=True):
            if axes is not None:
                width, height = axes.bbox.size / axes.figure.dpi
                draw_panel(axes, Cell.alone(panel), width, height, names_width=max(1, width / 2))
        for scale in figure.scales:
            served = axes_on_scale(scale, slots, figure.panels)
            if served:
                bar = served[0].figure.colorbar(colour_map(scale), ax=served, pad=0.03)
                finish_colour_bar(bar, scale.label)
        entries = legend_entries(figure, all_axes)
        has_new_entries = any(id(handle) not in users_handles for handle in entries.values())
        _add_footer(all_axes, entries if has_new_entries else {}, figure.note)

    page = all_axes[0].figure.figure  # of a subfigure, that is the whole
    if not isinstance(page, PaperFigure):
        page.savefig = partial(save_with_fonts, page)
    return page


def _add_footer(all_axes: Sequence[Axes], entries: dict[str, Artist], note: str) -> None:
    """Put the legend, and then the note, under the last panel's labels, where they cover nothing."""
    axes = all_axes[-1]
    page: Any = axes.figure
    size = 0.85 * font_size()
    width = axes.bbox.width / page.dpi

    def inches_below() -> float:
        outer = axes.get_tightbbox() or axes.bbox
        return (axes.bbox.y0 - outer.y0) / page.dpi

    labels_height = inches_below()
    if entries:
        under_labels = axes.transAxes + ScaledTranslation(0, -labels_height, page.dpi_scale_trans)
        names = [wrap(name, width - 0.25, size) for name in entries]
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": under_labels}
        look: dict[str, Any] = {
            "fontsize": size,
            "frameon": False,
            "handlelength": 1.3,
            "borderpad": 0,
            "labelspacing": 0.3,
        }
        entry_widths = np.array([text_width(name, size) + 4 * size / POINTS_PER_INCH for name in names])
        axes.legend(list(entries.values()), names, ncols=legend_columns(entry_widths, width), **place, **look)
    if note:
        offset = 0, -3 - POINTS_PER_INCH * inches_below()
        anchor: dict[str, Any] = {
            "xycoords": "axes fraction",
            "textcoords": "offset points",
            "ha": "center",
            "va": "top",
        }
        axes.annotate(wrap(note, width, size), (0.5, 0), offset, size=size, annotation_clip=False, **anchor)
    if page.get_layout_engine() is None and (entries or note):
        _keep_on_page(all_axes, inches_below() * page.dpi)


def _keep_on_page(all_axes: Sequence[Axes], footer_pixels: float) -> None:
    """Raise the foot of the last row of panels, if what is under it would fall off a page that has no layout engine."""
    last = all_axes[-1]
    foot = last.bbox.y0
    lacking = min(footer_pixels + 2 - foot, 0.7 * last.bbox.height)
    if lacking <= 0:
        return
    for axes in last.figure.axes:
        is_ours = axes in all_axes or axes.get_label() == "<colorbar>"
        if is_ours and abs(axes.bbox.y0 - foot) < 1:
            left, bottom, right, top = axes.get_position(original=True).extents
            axes.set_position(Bbox.from_extents(left, bottom + lacking / axes.figure.bbox.height, right, top))


def _slots_for_panels(ax: object, panels: Sequence[Panel]) -> list[Any]:
    """Flatten a user's axes into a list that has, for each panel, its axes or None."""
    nested = list(ax) if isinstance(ax, Iterable) else [ax]
    slots = list(np.array(nested, dtype=object).flat)
    filled = [axes for axes in slots if axes is not None]
    if not filled or not all(isinstance(axes, Axes) for axes in filled):
        raise InterpError("ax must be Matplotlib axes, or a list or array of them, as from plt.subplots().")
    if len(slots) != len(panels):
        titles = "; ".join(panel.title.replace("\n", ", ") or "untitled" for panel in panels[:12])
        raise InterpError(
            f"ax has {len(slots)} axes, and the figure needs {len(panels)}, one for each panel ({titles}). "
            "Give None in place of the axes of a panel to leave it out."
        )
    return slots
