"""Laying figures of one kind over each other, such as one for each model, so that they share their panels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from interp.errors import NotApplicableError
from interp.plots.colours import distinct_colours, painted
from interp.plots.facets import grid_columns, joined_notes
from interp.plots.figure import Figure
from interp.plots.panels import Bars, Intervals, Line, Panel, Plot, Series
from interp.plots.scales import WithSeries, union
from interp.plots.series import MARKERS

_LINES: list[Line] = ["solid", "dotted", "dashdot"]
_LIGHTEST_TINT = 0.7


@dataclass(frozen=True)
class Sheet:
    """A sheet is one of the figures that are overlaid."""

    group: str  # such as a model's name; it decides the colour and the legend's entry
    figure: Figure
    replicate: str = ""  # such as "seed 0", where several sheets are of one group


Stack = list[tuple[Sheet, Any]]  # the panels that become one, each with its sheet


def overlaid(whole: Figure, sheets: Sequence[Sheet]) -> Figure:
    """Put the sheets' panels together. `whole` is the figure of the same rows side by side, and gives the caption."""
    if not all(isinstance(panel, WithSeries) for sheet in sheets for panel in sheet.figure.panels):
        raise NotApplicableError("Maps and diagrams cannot share a panel. Leave overlay out to have them side by side.")
    looks = _Looks(sheets)
    notes = _common_and_particular([(sheet, sheet.figure.note.split("; ")) for sheet in sheets])
    note = joined_notes(*notes[0], *notes[1])
    panels = []
    for stack in _stacks(sheets):
        title_lines, particulars = _common_and_particular([(sheet, _title_lines(panel)) for sheet, panel in stack])
        panels.append(replace(_merged(stack, looks), title="\n".join(title_lines)))
        note = joined_notes(note, *(", ".join([*title_lines, particular]) for particular in particulars))
    first = sheets[0].figure
    columns = first.columns if len(panels) == len(first.panels) else grid_columns(len(panels))
    return replace(whole, panels=panels, columns=min(columns, len(panels)), note=note)


def _title_lines(panel: Panel) -> list[str]:
    """Split a title into lines, less the punctuation that followed a name that the legend now gives."""
    lines = [line.lstrip(",: ") for line in panel.title.split("\n")]
    return [line for line in lines if line]


def _common_and_particular(texts: Sequence[tuple[Sheet, Sequence[str]]]) -> tuple[list[str], list[str]]:
    """Give the texts that every sheet has, and then each sheet's others, after its name."""
    _, of_first = texts[0]
    common = [text for text in of_first if text and all(text in of_sheet for _, of_sheet in texts)]
    particulars = []
    for sheet, of_sheet in texts:
        others = [text for text in of_sheet if text and text not in (*common, sheet.group)]
        if others:
            name = ", ".join(filter(None, [sheet.group, sheet.replicate]))
            particulars.append(f"{name}: {', '.join(others)}")
    return common, particulars


def _stacks(sheets: Sequence[Sheet]) -> list[Stack]:
    """Match the sheets' panels: by their places if all are laid out alike, and otherwise by their titles."""
    forms = {tuple(map(_form, sheet.figure.panels)) for sheet in sheets}
    places_by_title: dict[str, set[int]] = {}
    for sheet in sheets:
        titles = [panel.title for panel in sheet.figure.panels]
        for title in titles:
            places_by_title.setdefault(title, set()).add(titles.index(title))
    are_alike = len(forms) == 1 and all(len(places) == 1 for places in places_by_title.values())

    stacks: dict[object, Stack] = {}
    for sheet in sheets:
        for place, panel in enumerate(sheet.figure.panels):
            key = place if are_alike else (panel.title, _form(panel))
            stacks.setdefault(key, []).append((sheet, panel))
    return list(stacks.values())


def _form(panel: Panel) -> tuple[type, str, str]:
    return type(panel), panel.x_label, panel.y_label


def _merged(stack: Stack, looks: "_Looks") -> Panel:
    panels = [panel for _, panel in stack]
    first = panels[0]
    changes: dict[str, Any] = {}
    for field in ("x_range", "y_range"):
        if hasattr(first, field):
            ranges = [getattr(panel, field) for panel in panels]
            changes[field] = union(ranges) if all(ranges) else None
    if isinstance(first, Plot):
        if not first.x_names:
            changes["x_ticks"] = sorted({tick for panel in panels for tick in panel.x_ticks})
    else:
        field = "categories" if isinstance(first, Bars) else "names"
        changes[field] = list(dict.fromkeys(name for panel in panels for name in getattr(panel, field)))
        panels = [_on_places(panel, getattr(panel, field), changes[field]) for panel in panels]

    sheets_and_panels = zip((sheet for sheet, _ in stack), panels, strict=True)
    series = [looks.styled(one, sheet, panel) for sheet, panel in sheets_and_panels for one in panel.series]
    thresholds = list(dict.fromkeys(threshold for panel in panels for threshold in panel.thresholds))
    merged: Panel = replace(first, series=series, thresholds=thresholds, **changes)
    return merged


def _on_places(panel: Bars | Intervals, names: Sequence[str], all_names: Sequence[str]) -> Bars | Intervals:
    """Move a panel's series and thresholds from their places among its own names to those among `all_names`."""
    places = np.array([all_names.index(name) for name in names], dtype=int)
    series = [replace(one, x=places[np.asarray(one.x, dtype=float).round().astype(int)]) for one in panel.series]
    thresholds = [line if line.row is None else replace(line, row=int(places[line.row])) for line in panel.thresholds]
    return replace(panel, series=series, thresholds=thresholds)


class _Looks:
    """Colour tells the groups apart. So a sheet's own series are told apart by marker and line, or bars by tint."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self._groups = list(dict.fromkeys(sheet.group for sheet in sheets))
        self._colours = distinct_colours(len(self._groups))
        self._bars: dict[str, None] = {}
        self._marks: dict[str, dict[str, Any]] = {}
        for sheet in sheets:
            for panel in sheet.figure.panels:
                for series in getattr(panel, "series", ()):
                    kind = _kind(series, sheet)
                    if _is_bar(series, panel):
                        self._bars[kind] = None
                    elif kind not in self._marks:
                        self._marks[kind] = self._free_marks(series)

    def _free_marks(self, series: Series) -> dict[str, Any]:
        """Give a series its own marker and line, unless an earlier kind of series has them."""
        taken_markers = [marks["marker"] for marks in self._marks.values()]
        taken_lines = [marks["line"] for marks in self._marks.values()]
        marker = series.marker
        if marker in MARKERS and marker in taken_markers:
            marker = next((free for free in MARKERS if free not in taken_markers), marker)
        line = series.line
        if line != "none" and line in taken_lines:
            line = next((free for free in _LINES if free not in taken_lines), line)
        return {"marker": marker, "line": line}

    def styled(self, series: Series, sheet: Sheet, panel: Panel) -> Series:
        kind = _kind(series, sheet)
        index = self._groups.index(sheet.group)
        look: dict[str, Any]
        if _is_bar(series, panel):
            look = {"tint": _LIGHTEST_TINT * list(self._bars).index(kind) / max(1.4, len(self._bars) - 1)}
        elif len(self._marks) == 1 and series.marker in MARKERS:  # then the markers are free, and help in grey print
            look = {"marker": MARKERS[index % len(MARKERS)]}
        else:
            look = dict(self._marks[kind])
        if sheet.replicate:
            labels = series.labels or [""] * np.size(series.y)
            look["labels"] = [", ".join(filter(None, [label, sheet.replicate])) for label in labels]
        is_only_the_pool = {*self._bars, *self._marks} == {"all"}  # which the figure's note then says
        name = f"{sheet.group}: {kind}" if kind and not is_only_the_pool else sheet.group
        return painted(replace(series, name=name, group=sheet.group, **look), self._colours[index])


def _kind(series: Series, sheet: Sheet) -> str:
    """Say what tells a series from the others of its sheet. One that is named after the sheet needs nothing."""
    return "" if series.name == sheet.group else series.name


def _is_bar(series: Series, panel: Panel) -> bool:
    return isinstance(panel, Bars) and series.marker != "cross"
