"""A column of a user's table as the labels of a probe: classes, or numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from interp.analyses.readouts.ridge import FOLDS, Indices
from interp.data.columns import Renaming, columns_to_read
from interp.data.tables import AnyTable
from interp.errors import InterpError, suggest
from interp.io.records import Record, read_records, require_clear_groups
from interp.io.rows import Columns, column_name
from interp.stats import Array

Kind = Literal["classes", "numbers"]

_MOST_NUMBERED_CLASSES = 10  # more distinct numbers than this are taken for a quantity
_MOST_CLASSES = 1_000
_MOST_NAMED = 5  # in a message
_FOR_MISSING = ("nan", "na", "n/a", "#n/a", "null", "none", "?")  # among numbers or truth values


@dataclass(frozen=True)
class LabelColumn:
    """A column's cells as they were written, with the rows that they came from."""

    name: str
    texts: list[str]
    places: list[str]  # each row's table and line, for messages
    sets: list[str]  # each row's `set`, which may be empty

    @classmethod
    def read(cls, table: AnyTable, renaming: Renaming | None, label: str) -> "LabelColumn":
        """Read the column `label`, in the rows that `read_table` reads, and refuse an empty cell."""
        name = column_name(label)
        if isinstance(table, tuple):
            raise InterpError(f"A probe needs the column {name}, and a list of texts has none. Give a table.")
        records = read_records(table, _label_columns(renaming, name))
        headings = dict.fromkeys(heading for record in records for heading in record.cells)
        if name not in headings:
            raise InterpError(
                f"{records[0].place.rpartition(', ')[0]} has no column {name!r}.{suggest(name, headings)} It has "
                f"{', '.join(map(repr, list(headings)[:20]))}. Name the column of labels with label."
            )
        unlabelled = [record for record in records if not record.label(name)]
        if unlabelled:
            raise _missing(unlabelled[0].place, name, len(unlabelled))
        require_clear_groups(records, name)
        return cls(name, _column(records, name), [record.place for record in records], _column(records, "set"))

    @property
    def numbers(self) -> Array:
        """Each cell's number, or NaN where it holds none."""
        numbers = pd.to_numeric(pd.Series(self.texts), errors="coerce").to_numpy(dtype=float)
        return np.where(np.isfinite(numbers), numbers, np.nan)

    @property
    def class_names(self) -> list[str]:
        """Each cell's class. `1` and `1.0` are one class, since pandas writes either."""
        return [text.removesuffix(".0") if text[:-2].lstrip("-").isdigit() else text for text in self.texts]


def _label_columns(renaming: Renaming | None, name: str) -> Columns:
    usual = columns_to_read((), renaming)
    if usual.named(name) in ("prompt", "set") or name in (usual.mapping.get("prompt"), usual.mapping.get("set")):
        raise InterpError(f"The column {name} holds the prompts or their sets, so it cannot be the label too.")
    return Columns(
        required=("prompt",),
        labels=("set", name),
        headings={column: usual.headings[column] for column in ("prompt", "set")},
        mapping={ours: theirs for ours, theirs in usual.mapping.items() if usual.named(ours) in ("prompt", "set")},
    )


def _column(records: Sequence[Record], name: str) -> list[str]:
    return [record.label(name) for record in records]


def _missing(place: str, name: str, count: int) -> InterpError:
    return InterpError(f"{place}: the label is missing from the column {name}. Fill in or drop such rows: {count:,}.")


@dataclass(frozen=True)
class Labels:
    """What a probe predicts in each row."""

    name: str
    values: NDArray[Any]  # [row]: an index into `classes`, or the number itself
    classes: tuple[str, ...] = ()  # in order. There are none if the labels are numbers

    @classmethod
    def of(cls, column: LabelColumn, kind: Kind | None) -> "Labels":
        """Read a column as this kind of label, or else as the kind that its cells suggest."""
        if (kind or _kind_of(column)) == "numbers":
            return cls(column.name, _require_numbers(column))
        names = column.class_names
        sort_keys = column.numbers if np.isfinite(column.numbers).all() else [name.casefold() for name in names]
        key_of_class = dict(zip(names, sort_keys, strict=True))
        classes = tuple(sorted(key_of_class, key=key_of_class.__getitem__))
        return cls(column.name, pd.Index(classes).get_indexer(names), classes)

    def like(self, column: LabelColumn) -> "Labels":
        """Read another table's column as labels of the same kind, and of the same classes."""
        if not self.classes:
            return replace(self, values=_require_numbers(column))
        values = pd.Index(self.classes).get_indexer(column.class_names)
        if (values < 0).any():
            row = int(values.argmin())
            raise InterpError(
                f"{column.places[row]}: the test has the class {column.texts[row]!r}, which the probe was not trained "
                f"on. Its classes are {some(self.classes)}."
            )
        return replace(self, values=values)

    @property
    def targets(self) -> Array:
        """What the regression is fitted to, [row, target]: a 1 in the column of the row's class, or its number."""
        return np.eye(len(self.classes))[self.values] if self.classes else self.values[:, None].astype(float)

    def predictions(self, outputs: Array) -> "Labels":
        """Turn a regression's `outputs` [row, target] into labels."""
        return replace(self, values=outputs.argmax(1) if self.classes else outputs[:, 0])

    @property
    def shown(self) -> NDArray[np.generic]:
        """Each row's label as a table shows it."""
        return np.array(self.classes, dtype=object)[self.values] if self.classes else self.values

    def require_enough(self, clusters: Indices) -> None:
        """Refuse labels that do not vary, or that are in too few clusters for every fold to have them."""
        if len(np.unique(self.values)) < 2:
            raise InterpError(f"Every row has the {self.name} '{self.shown[0]}', so there is nothing to probe for.")
        if len(self.classes) > _MOST_CLASSES:
            raise InterpError(f"{self.name} has {len(self.classes):,} classes, above the limit of {_MOST_CLASSES:,}.")
        what_counts = (
            "Rows are one cluster if they have the same set, or the same tokens up to the position that is probed."
        )
        n_clusters = len(np.unique(clusters))
        if not self.classes and n_clusters < 2 * FOLDS:
            raise InterpError(f"A probe of {self.name} needs {2 * FOLDS} clusters, and has {n_clusters}. {what_counts}")
        counts = {name: len(np.unique(clusters[self.values == index])) for index, name in enumerate(self.classes)}
        rare = [f"{name!r} has {count}" for name, count in counts.items() if count < FOLDS]
        if rare:
            raise InterpError(
                f"Each class of {self.name} needs at least {FOLDS} clusters, and {some(rare)}. {what_counts} "
                "Add rows, or drop the class. If the labels are a quantity, pass kind='numbers'."
            )


def _kind_of(column: LabelColumn) -> Kind:
    """Take text, any two numbers, or a few whole numbers for classes."""
    numbers = column.numbers
    folded = np.array([text.casefold() for text in column.texts])
    looks_missing = np.isin(folded, _FOR_MISSING)
    is_value = np.isfinite(numbers) | np.isin(folded, ("true", "false"))
    if looks_missing.any() and is_value.any() and (looks_missing | is_value).all():
        raise _missing(column.places[looks_missing.argmax()], column.name, int(looks_missing.sum()))
    distinct = np.unique(numbers[np.isfinite(numbers)])
    if len(distinct) > _MOST_NUMBERED_CLASSES:
        return "numbers"  # a stray text among them is then refused by its row
    has_text = np.isnan(numbers).any()
    are_whole = (distinct == distinct.round()).all()
    return "classes" if has_text or are_whole or len(distinct) == 2 else "numbers"


def _require_numbers(column: LabelColumn) -> Array:
    numbers = column.numbers
    if np.isnan(numbers).any():
        row = int(np.isnan(numbers).argmax())
        raise InterpError(f"{column.places[row]}: the {column.name} {column.texts[row]!r} is not a finite number.")
    return numbers


def some(words: Sequence[str]) -> str:
    """List the first few words, and count the rest."""
    listed = ", ".join(words[:_MOST_NAMED])
    return listed if len(words) <= _MOST_NAMED else f"{listed}, and {len(words) - _MOST_NAMED:,} more"
