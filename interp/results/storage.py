"""The format of a saved run: a folder of tables, with a manifest that says how they were made."""

import hashlib
import json
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp.errors import InterpError, first_line
from interp.io.files import read_json
from interp.io.locks import RUN_LOCK
from interp.io.outputs import MANIFEST, NEEDS_GUARD, UNFINISHED, read_manifest, unescape
from interp.io.schemas import require_format
from interp.results.compact import ROWS_AT_ONCE
from interp.results.migration import upgrade_manifest, upgrade_table

FORMAT_VERSION = 3
_TEXTS = ("text", "category")


def table_files(tables: Mapping[str, pd.DataFrame]) -> dict[str, Iterator[str]]:
    """Give each table's file, by name, in pieces that are made as they are written."""
    return {f"{name}.csv": _to_csv(table) for name, table in tables.items()}


def describe_tables(tables: Mapping[str, pd.DataFrame]) -> dict[str, Any]:
    """Give what a manifest needs, for the files to be read back as they were."""
    descriptions = {}
    for name, table in tables.items():
        kinds = {column: _kind(values) for column, values in table.items()}
        descriptions[name] = {"rows": len(table), "columns": kinds}
    return descriptions


def read_run(folder: Path, only: Container[str] | None = None) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Read a finished run's manifest, and its tables or `only` some of them, as today's version has them."""
    manifest = _finished_manifest(folder)
    tables = {}
    for name, description in manifest["tables"].items():
        if only is None or name in only:
            file = folder / f"{Path(name).name}.csv"
            tables[name] = _from_csv(file, description["rows"], description["columns"])
    return upgrade_manifest(manifest), {name: upgrade_table(table, manifest) for name, table in tables.items()}


def _finished_manifest(folder: Path) -> dict[str, Any]:
    """Read the manifest of a finished run, or say why the folder does not hold one."""
    manifest = read_manifest(folder)
    if _is_unfinished(folder, manifest or {}):
        raise InterpError(f"The run in {folder} is unfinished. Wait for it or, if it stopped, run its command again.")
    if manifest is None:
        if os.path.isfile(folder / MANIFEST):
            # It may be damaged, or of a later format, which these two then say.
            contents = read_json(folder / MANIFEST)
            require_format(contents.get("format_version", 1), FORMAT_VERSION, folder)
        raise InterpError(
            f"{folder} is not a saved run: it has no {MANIFEST} that interp wrote. Give the folder that --out named."
        )
    require_format(manifest.get("format_version"), FORMAT_VERSION, folder)
    descriptions = manifest.get("tables")
    if not isinstance(descriptions, dict) or not all(map(_describes_a_table, descriptions.values())):
        raise InterpError(f"{folder / MANIFEST} is corrupt. Run its command again with --overwrite.")
    return manifest


def _is_unfinished(folder: Path, manifest: Mapping[str, Any]) -> bool:
    """Say whether a run was begun in this folder, and has not yet listed its tables."""
    if "tables" in manifest:
        return manifest["tables"] is None
    return read_manifest(folder / UNFINISHED) is not None or os.path.exists(folder / RUN_LOCK)


def to_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, indent=2, default=_plain)


def _describes_a_table(description: object) -> bool:
    if not isinstance(description, dict):
        return False
    return description.keys() == {"rows", "columns"} and isinstance(description["columns"], dict)


def _kind(values: pd.Series) -> str:
    """Name the type that a column is read back as."""
    if pd.api.types.is_numeric_dtype(values) or isinstance(values.dtype, pd.CategoricalDtype):
        return str(values.dtype)
    return "text" if values.notna().any() else "float64"


def _to_csv(table: pd.DataFrame) -> Iterator[str]:
    texts = [name for name, values in table.items() if _kind(values) in _TEXTS]
    for start in range(0, max(1, len(table)), ROWS_AT_ONCE):
        rows = table.iloc[start : start + ROWS_AT_ONCE]
        rows = rows.assign(**{name: _escaped(rows[name]) for name in texts})
        # With CRLF between rows, every Python quotes a value that holds either line end.
        yield rows.to_csv(index=False, header=start == 0, float_format="%.7g", lineterminator="\r\n")


def _escaped(values: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula, and before text that starts with one."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        categories = _escaped(values.cat.categories.to_series())
        return values.cat.rename_categories(categories.tolist())
    values = values.astype("string")
    return values.mask(values.str.match(NEEDS_GUARD, na=False), "'" + values)


def _from_csv(path: Path, rows: int, columns: dict[str, str]) -> pd.DataFrame:
    texts = [name for name, kind in columns.items() if kind in _TEXTS]
    try:
        table = pd.read_csv(
            path,
            dtype={name: str if kind == "text" else kind for name, kind in columns.items()},
            keep_default_na=False,  # NA and null are tokens
            na_values={name: [""] for name in columns if name not in texts},
        )
        if len(table) != rows or list(table) != list(columns):
            raise ValueError(f"expected {rows} rows of {len(columns)} columns")
    except (OSError, ValueError, TypeError) as error:
        raise InterpError(
            f"{path} is missing or changed ({first_line(error)}). Run its command again with --overwrite."
        ) from None
    return table.assign(**{name: table[name].map(unescape) for name in texts})


def _plain(value: object) -> object:
    """Give what a manifest holds in place of a value that JSON cannot hold."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, pd.DataFrame):
        checksum = hashlib.sha256(value.to_csv(index=False).encode()).hexdigest()
        return f"DataFrame {checksum[:16]}"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, range):
        return list(value)
    # A long tensor or Series prints without its middle, where two of them can differ.
    return value.tolist() if hasattr(value, "tolist") and ".." in str(value) else str(value)
