"""What a user can change about any figure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from interp.errors import InterpError, warn
from interp.plots.colours import checked_colours, with_colours, with_palette
from interp.plots.figure import Figure
from interp.plots.panels import Range
from interp.plots.renaming import Renamer, checked_labels
from interp.plots.scales import checked_limits, with_limits


@dataclass(frozen=True)
class FigureOptions:
    """These are the options of one call of `Result.figure` or `Result.save`, which explain them."""

    column: str | None = None
    where: str | None = None
    overlay: Sequence[str] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    title: str | None = None
    limits: Range | None = None
    colours: str | Mapping[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # the keys of `labels` and `colours` that some figure has shown

    @classmethod
    def of(cls, *, overlay: Any, labels: Any, limits: Any, colours: Any, **others: Any) -> "FigureOptions":
        """Check a user's arguments."""
        return cls(
            overlay=[overlay] if isinstance(overlay, str) else overlay,
            labels={} if labels is None else checked_labels(labels),
            limits=None if limits is None else checked_limits(limits),
            colours={} if colours is None else checked_colours(colours),
            **others,
        )

    def restyled(self, figure: Figure, renamer: Renamer, column: str | None) -> Figure:
        """Give a figure of this column its limits, its colours, its labels and its title."""
        if self.limits:
            figure = with_limits(figure, self.limits)
        if isinstance(self.colours, str):
            figure = with_palette(figure, self.colours)
        else:
            figure, used_colours = with_colours(figure, self.colours, renamer.text)
            self.used.update(used_colours)
        figure = renamer.figure(figure, column)
        self.used.update(renamer.used)
        return figure if self.title is None else replace(figure, title=self.title, keeps_title=True)

    def report_unused(self, tables: Iterable[pd.DataFrame]) -> None:
        """Once the figures are made, report the keys of `labels` and `colours` that can only be mistakes."""
        tables = list(tables)
        report_unknown("labels", self.labels, self.used, tables)
        if not isinstance(self.colours, str):
            report_unknown("colours", self.colours, self.used | set(self.labels.values()), tables)


def report_unknown(option: str, keys: Collection[str], used: Collection[str], tables: Sequence[pd.DataFrame]) -> None:
    """Warn of keys that were not used, and are no column or value of the tables. If all are such, refuse them.

    A key that the tables do have is let be, so that one dictionary can serve all of a paper's figures and tables.
    """
    unknown = [key for key in keys if key not in used and not any(_has(table, key) for table in tables)]
    if not unknown:
        return
    message = f"{option} names {', '.join(map(repr, unknown))}, which this result does not have as a column or a value."
    if len(unknown) == len(keys):
        raise InterpError(message)
    warn(message)


def _has(table: pd.DataFrame, key: str) -> bool:
    if key in table:
        return True
    for _, values in table.select_dtypes(exclude=["number", "bool"]).items():
        texts = [value for value in values.dropna().unique() if isinstance(value, str)]
        if any(text == key or text.startswith(f"{key} (") for text in texts):
            return True
    return False
