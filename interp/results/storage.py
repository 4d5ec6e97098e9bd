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
    """Each table's file, by name, in pieces that are made as they are written."""
    return {f"{name}.csv": _to_csv(table) for name, table in tables.items()}


def describe_tables(tables: Mapping[str, pd.DataFrame]) -> dict[str, Any]:
    """What a manifest needs, for the files to be read back as they were."""
    return {
        name: {"rows": len(table), "columns": {column: _kind(values) for column, values in table.items()}}
        for name, table in tables.items()
    }


def read_run(folder: Path, only: Container[str] | None = None) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    manifest = read_manifest(folder)
    was_begun = manifest is not None and "tables" in manifest
    was_begun = was_begun or read_manifest(folder / UNFINISHED) is not None or os.path.exists(folder / RUN_LOCK)
    if was_begun and (manifest or {}).get("tables") is None:
        raise InterpError(f"The run in {folder} is unfinished. Wait for it or, if it stopped, run its command again.")
    if manifest is None:
        if os.path.isfile(folder / MANIFEST):
            # It may be damaged, or of a later format, which these two then say.
            require_format(read_json(folder / MANIFEST).get("format_version", 1), FORMAT_VERSION, folder)
        raise InterpError(
            f"{folder} is not a saved run: it has no {MANIFEST} that interp wrote. Give the folder that --out named."
        )
    require_format(manifest.get("format_version"), FORMAT_VERSION, folder)
    if not _describes_tables(manifest.get("tables")):
        raise InterpError(f"{folder / MANIFEST} is corrupt. Run its command again with --overwrite.")
    wanted = {name: shape for name, shape in manifest["tables"].items() if only is None or name in only}
    tables = {name: _from_csv(folder / f"{Path(name).name}.csv", **shape) for name, shape in wanted.items()}
    return upgrade_manifest(manifest), {name: upgrade_table(table, manifest) for name, table in tables.items()}


def to_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, indent=2, default=_plain)


def _describes_tables(tables: object) -> bool:
    return isinstance(tables, dict) and all(
        isinstance(each, dict) and each.keys() == {"rows", "columns"} and isinstance(each["columns"], dict)
        for each in tables.values()
    )


def _kind(values: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(values) or isinstance(values.dtype, pd.CategoricalDtype):
        return str(values.dtype)
    return "text" if values.notna().any() else "float64"


def _to_csv(table: pd.DataFrame) -> Iterator[str]:
    texts = [name for name, values in table.items() if _kind(values) in _TEXTS]
    for start in range(0, max(1, len(table)), ROWS_AT_ONCE):
        rows = table.iloc[start : start + ROWS_AT_ONCE]
        rows = rows.assign(**{name: _escaped(rows[name]) for name in texts})
        # With CRLF between rows, every Python quotes a value that holds either line end.
        yield rows.to_csv(index=False, header=not start, float_format="%.7g", lineterminator="\r\n")


def _escaped(values: pd.Series) -> pd.Series:
    """Text that a spreadsheet would run as a formula gains a leading apostrophe, as does text that starts with one."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.rename_categories(_escaped(values.cat.categories.to_series()).tolist())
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
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, pd.DataFrame):
        return f"DataFrame {hashlib.sha256(value.to_csv(index=False).encode()).hexdigest()[:16]}"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, range):
        return list(value)
    # A long tensor or Series prints without its middle, where two of them can differ.
    return value.tolist() if hasattr(value, "tolist") and ".." in str(value) else str(value)
