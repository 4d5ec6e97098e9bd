"""A grid: the values that `vary` gives to some arguments, the cells that they span, and one table for all cells."""

import hashlib
import itertools
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.errors import InterpError, first_line, suggest
from interp.results.identity import recorded
from interp.results.storage import to_json
from interp.results.tables import Tables, join_tables, with_labels

Label = bool | int | float | str  # what stands for a value in a table
CELL_FOLDER = re.compile(r".*-[0-9a-f]{8}")

_MOST_CELLS = 10_000
_LONGEST_LABEL = 80  # characters of a value that is not text
_LONGEST_FOLDER = 60  # characters before the checksum
# These say where the work is done and saved, and change no number.
_FIXED = ("device", "memory", "scheduler", "workers", "out", "overwrite", "progress", "file", "vary")
_EXAMPLE = 'such as vary={"seed": [0, 1, 2]}, or --vary seed=0,1,2'


@dataclass(frozen=True)
class Cell:
    """One combination of a grid's values."""

    values: dict[str, Any]
    labels: dict[str, Label]
    folder: str  # its name is the same in every grid that has this cell

    def __str__(self) -> str:
        return ", ".join(f"{key}={label!r}" for key, label in self.labels.items())


@dataclass(frozen=True)
class Grid:
    """For each varied argument, its values in order, each with its label."""

    axes: dict[str, list[tuple[Label, Any]]]

    @classmethod
    def of(cls, vary: Mapping[str, Any], convert: Callable[[str, Any], Any]) -> "Grid":
        """Make the grid of what `parse_vary` gave. `convert` checks an argument's value, and gives it its type."""
        n_cells = math.prod(len(values) for values in vary.values())
        if n_cells > _MOST_CELLS:
            raise InterpError(f"vary spans {n_cells:,} cells, above the limit of {_MOST_CELLS:,}.")
        return cls({key: _axis(key, values, convert) for key, values in vary.items()})

    @property
    def labels(self) -> dict[str, list[Label]]:
        """For each key, what its column holds. If its labels are of several types, all become text."""
        return {key: _of_one_type([label for label, _ in axis]) for key, axis in self.axes.items()}

    def cells(self) -> list[Cell]:
        """List every combination of values. The last key changes fastest."""
        labels = self.labels
        cells = []
        for places in itertools.product(*(range(len(axis)) for axis in self.axes.values())):
            place_by_key = dict(zip(self.axes, places, strict=True))
            entries = {key: self.axes[key][place] for key, place in place_by_key.items()}
            values = {key: value for key, (_, value) in entries.items()}
            shown = {key: labels[key][place] for key, place in place_by_key.items()}
            cells.append(Cell(values, shown, _folder_name(entries)))
        return cells


def parse_vary(vary: Any) -> dict[str, Any]:
    """Give, for each key of `vary`, its values: a collection, or a dictionary of them by label."""
    if vary is None:
        return {}
    if isinstance(vary, str):
        vary = [vary]
    if isinstance(vary, list | tuple) and all(isinstance(text, str) for text in vary):
        vary = _from_texts(vary)
    if not isinstance(vary, Mapping):
        raise InterpError(f"vary must give some values for each argument, {_EXAMPLE}.")
    return {str(key): _values_of(key, values) for key, values in vary.items()}


def require_keys(keys: Iterable[str], arguments: Collection[str], command: str) -> None:
    """Refuse a key of `vary` that is none of a command's `arguments`, or that would change no number."""
    allowed = [name for name in arguments if name not in _FIXED]
    for key in keys:
        if key in _FIXED:
            raise InterpError(f"{key} cannot vary: it is the same for the whole grid. Give it as an argument.")
        if key not in allowed:
            raise InterpError(f"vary names {key!r}, and {command} has no such argument.{suggest(key, allowed)}")


def _from_texts(texts: Sequence[str]) -> dict[str, Any]:
    """Read texts such as `seed=0,1,2`. Values that hold commas are written as a list in TOML."""
    vary: dict[str, Any] = {}
    for text in texts:
        key, equals, values = text.partition("=")
        key = key.strip().replace("-", "_")
        if not equals:
            raise InterpError(f"vary needs an argument and its values, such as seed=0,1,2, not {text!r}.")
        if key in vary:
            raise InterpError(f"vary names {key} twice. Give all its values at once, such as seed=0,1,2.")
        is_toml = values.lstrip().startswith(("[", "{"))
        vary[key] = _from_toml(key, values) if is_toml else _split(key, values)
    return vary


def _from_toml(key: str, text: str) -> Any:
    try:
        return tomllib.loads(f"values = {text}")["values"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InterpError(
            f'The values of {key} in vary are not valid TOML ({first_line(error)}). Write them as ["a", "b"].'
        ) from None


def _split(key: str, text: str) -> list[str]:
    values = [value.strip() for value in text.split(",")]
    if not all(values):
        raise InterpError(f'vary has an empty value for {key}. To give a space or a comma, write {key}=[" ", ","].')
    return values


def _values_of(key: str, values: Any) -> Collection[Any]:
    if hasattr(values, "tolist"):  # from NumPy, pandas or torch
        values = values.tolist()
    if isinstance(values, str | bytes | pd.DataFrame) or not isinstance(values, Iterable):
        raise InterpError(f"vary needs a list of values for {key}, {_EXAMPLE}.")
    if isinstance(values, set | frozenset):
        values = sorted(values, key=repr)
    if not isinstance(values, Mapping):
        values = list(itertools.islice(values, _MOST_CELLS + 1))
    if not values:
        raise InterpError(f"vary has no values for {key}. Give at least one.")
    if len(values) > _MOST_CELLS:
        raise InterpError(f"vary has more values for {key} than the limit of {_MOST_CELLS:,} cells.")
    return values


def _axis(key: str, values: Collection[Any], convert: Callable[[str, Any], Any]) -> list[tuple[Label, Any]]:
    """Pair each of a key's values with its label, and refuse two that a table could not tell apart."""
    axis: list[tuple[Label, Any]] = []
    if isinstance(values, Mapping):
        axis = [(str(label), convert(key, value)) for label, value in values.items()]
    else:
        for number, value in enumerate(values, 1):
            converted = convert(key, value)
            label = _label(converted)
            axis.append((f"{key} {number}" if label is None else label, converted))

    seen = set()
    for label in _of_one_type([label for label, _ in axis]):
        if label in seen:
            raise InterpError(
                f"vary has {key}={label!r} twice. Give each value once or, if they differ, in a dictionary by label."
            )
        seen.add(label)
    return axis


def _label(value: Any) -> Label | None:
    """Give what stands for a value in a table, or None if it has no short name."""
    if hasattr(value, "shape"):  # an array or a table, unless it is one number
        return value.item() if value.shape == () else None
    if value is None:
        return "default"
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return None
    if type(value) in (list, tuple, range):
        parts = [_label(part) for part in value]
        text = None if None in parts else ",".join(map(str, parts))
    else:
        text = getattr(value, "__name__", None) or str(value)
    is_readable = text and len(text) <= _LONGEST_LABEL and " at 0x" not in text
    return text if is_readable else None


def _of_one_type(labels: list[Label]) -> list[Label]:
    types = set(map(type, labels))
    if len(types) == 1 or types == {int, float}:
        return labels
    return [str(label) for label in labels]


def _folder_name(entries: Mapping[str, tuple[Label, Any]]) -> str:
    """Name a cell's folder by its labels, and by a checksum, since a file's name cannot hold every character."""
    keys = sorted(entries)
    words = ",".join(f"{key}={entries[key][0]}" for key in keys)
    readable = re.sub(r"[^A-Za-z0-9=,.-]+", "_", words)[:_LONGEST_FOLDER]
    contents = to_json({key: recorded(entries[key]) for key in keys})
    return f"{readable}-{hashlib.sha256(contents.encode()).hexdigest()[:8]}"


def column_names(cells: Sequence[tuple[Cell, Tables]]) -> dict[str, str]:
    """Name the column that tells the cells apart, for each key.

    It is the key itself, unless a table has that column already, with other values than its cell's: `intervene` has
    baseline rows at every `scale`. That column then keeps its meaning, and the cells are told apart by `vary_scale`.
    """
    taken = set()
    for cell, tables in cells:
        for key, label in cell.labels.items():
            if any(key in table and not table[key].isin([label]).all() for table in tables.values()):
                taken.add(key)
    first_cell, _ = cells[0]
    return {key: f"vary_{key}" if key in taken else key for key in first_cell.labels}


def join_cells(cells: Sequence[tuple[Cell, Tables]], columns: Mapping[str, str]) -> Tables:
    """Stack the cells' tables. Each gains the `columns`, by key, after its column `model`."""
    parts = []
    for cell, tables in cells:
        labels = {columns[key]: label for key, label in cell.labels.items()}
        parts.append({name: _with_cell(table, labels) for name, table in tables.items()})
    return join_tables(parts)


def _with_cell(table: pd.DataFrame, labels: Mapping[str, Label]) -> pd.DataFrame:
    return with_labels(table, **labels)[after_model(list(labels), list(table))]


def after_model(added: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Order some columns so that `model` comes first, if it is among them, and then the `added` ones."""
    first = ["model"] if "model" in columns else []
    return list(dict.fromkeys([*first, *added, *columns]))
