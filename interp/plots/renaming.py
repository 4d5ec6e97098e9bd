"""Renaming columns and values wherever a figure shows them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from interp.errors import InterpError
from interp.plots.facets import joined_notes
from interp.plots.figure import Figure
from interp.plots.panels import Bars, Coloured, Heatmap, Intervals, Network, Panel, Plot, Series
from interp.plots.wording import words

_UNIT = re.compile(r" \([a-z ]+\)$")


def checked_labels(labels: object) -> dict[str, str]:
    is_of_texts = isinstance(labels, Mapping) and all(isinstance(text, str) for pair in labels.items() for text in pair)
    if not isinstance(labels, Mapping) or not is_of_texts or not all(key.strip() for key in labels):
        raise InterpError(f"labels must be a dictionary of texts, such as {{'dat-abstract': 'DAT'}}, not {labels!r}.")
    return dict(labels)


def renamed_value(value: str, labels: Mapping[str, str]) -> str:
    """Rename a table's value. A model keeps what was added to its name in brackets, as in `dat-tiny (ρ = 0.7)`."""
    name, bracket, addition = value.partition(" (")
    return labels.get(value, f"{labels.get(name, name)}{bracket}{addition}")


def is_shown(value: object, figure: Figure) -> bool:
    """Say whether a figure names a value that is text, even without its title and its caption."""
    if not isinstance(value, str) or not value.strip():
        return False
    renamer = Renamer({value: ""}, (), ())
    renamer.figure(replace(figure, title="", caption=""), None)
    return bool(renamer.used)


class Renamer:
    """A renamer replaces whole names only, so `dat-tiny` is not renamed within `dat-tiny-early`.

    Args:
        labels: The new name of each column, value or shown text.
        columns: The table's columns. One is never renamed within another's words, as `effect` is in `share of the
            full effect`.
        proper_names: Values, such as models, that mean the same in a caption's sentences as they do in the panels.
    """

    def __init__(self, labels: Mapping[str, str], columns: Iterable[str], proper_names: Collection[str]) -> None:
        self._labels = labels
        self._proper_names = proper_names
        self.used: set[str] = set()  # the keys of the labels that have renamed something
        self._key_by_form: dict[str, str | None] = {_plain(words(column)): None for column in columns}
        for key in labels:
            shown = words(key)
            self._key_by_form |= dict.fromkeys([_plain(shown), _plain(shown[0].upper() + shown[1:])], key)
        self._key_by_form |= {_plain(key): key for key in labels}
        forms = sorted(filter(None, self._key_by_form), key=len, reverse=True)
        alternatives = "|".join(r"[\s_-]".join(map(re.escape, form.split(" "))) for form in forms)
        self._pattern = re.compile(rf"(?<![\w./-])(?:{alternatives})(?![\w/-]|\.\w)")

    def text(self, text: str, is_prose: bool = False) -> str:
        """Rename within a text. In prose, a word such as `all` or `target` may have its ordinary sense, and stays."""

        def new_name(match: re.Match[str]) -> str:
            key = self._key_by_form.get(_plain(match[0]))
            if key is None or (is_prose and key not in self._proper_names and re.fullmatch("[a-z]+", key)):
                return match[0]
            return self._use(key)

        return self._pattern.sub(new_name, text) if self._labels else text

    def _use(self, key: str) -> str:
        self.used.add(key)
        return self._labels[key]

    def _axis_label(self, label: str, columns: Collection[object]) -> str:
        """Rename an axis that shows these columns. A column's new name replaces the whole label, with its unit."""
        keys = [self._key_by_form.get(_plain(form)) for form in (label, _UNIT.sub("", label))]
        if len(columns) == 1:
            keys += [column for column in self._labels if column in columns]
        key = next(filter(None, keys), None)
        return self._use(key) if key and label else self.text(label)

    def figure(self, figure: Figure, column: str | None) -> Figure:
        """Rename throughout a figure. `column` is the one that its colours show, if that is known."""
        if not self._labels:
            return figure
        return replace(
            figure,
            title=self.text(figure.title),
            caption=self.text(figure.caption, is_prose=True),
            note=joined_notes(self.text(figure.note)),
            panels=[self._panel(panel, column) for panel in figure.panels],
        )

    def _panel(self, panel: Panel, column: str | None) -> Panel:
        all_series: Sequence[Series] = getattr(panel, "series", ())
        # A series that was made of a table's column still has that column's name.
        place_columns = {getattr(series.x, "name", None) for series in all_series} - {None}
        value_columns = {getattr(series.y, "name", None) for series in all_series} - {None}
        if isinstance(panel, Intervals):
            place_columns, value_columns = value_columns, place_columns
        changes: dict[str, Any] = {
            "title": self.text(panel.title),
            "x_label": self._axis_label(panel.x_label, place_columns),
            "y_label": self._axis_label(panel.y_label, value_columns),
        }
        for field in _lists_of_names(panel):
            changes[field] = list(map(self.text, getattr(panel, field)))
        if isinstance(panel, Plot | Bars | Intervals):
            changes["series"] = list(map(self._series, panel.series))
            changes["thresholds"] = [self._in_fields(line, "name") for line in panel.thresholds]
        if isinstance(panel, Coloured):
            changes["scale"] = replace(panel.scale, label=self._axis_label(panel.scale.label, [column]))
        if isinstance(panel, Heatmap):
            changes["marks"] = list(map(self._series, panel.marks))
            changes["descriptions"] = self._descriptions(panel)
        if isinstance(panel, Network):
            changes["nodes"] = [self._in_fields(node, "text", "kind") for node in panel.nodes]
            changes["links"] = [self._in_fields(link, "label", "kind") for link in panel.links]
        return replace(panel, **changes)

    def _in_fields(self, part: Any, *fields: str) -> Any:
        return replace(part, **{field: self.text(getattr(part, field)) for field in fields})

    def _series(self, series: Series) -> Series:
        return replace(series, name=self.text(series.name), labels=list(map(self.text, series.labels)))

    def _descriptions(self, panel: Heatmap) -> Any:
        if panel.descriptions is None:
            return None
        rename_all = np.vectorize(lambda text: self.text(text) if isinstance(text, str) else text, otypes=[object])
        return rename_all(panel.descriptions)


def _plain(name: str) -> str:
    """Write a name with a space for each of the ways in which figures join its words."""
    return re.sub(r"[\s_-]", " ", name)


def _lists_of_names(panel: Panel) -> list[str]:
    """Name a panel's fields that list names. A prompt's tokens are not names, and stay as they are."""
    if isinstance(panel, Heatmap):
        return ["sides", *(f"{axis}_ticks" for axis in "xy" if axis not in panel.tokens)]
    return [field for field in ("x_names", "categories", "names") if hasattr(panel, field)]
