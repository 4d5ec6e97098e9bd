"""Saved runs: a folder of tables, with a manifest that says how they were made."""

import json
import os
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp.errors import InterpError, first_line
from interp.schemas import require_format

FORMAT_VERSION = 1
MANIFEST = "run.json"
PathLike = str | os.PathLike[str]
_LIBRARIES = ("interp", "torch", "transformers", "transformer-lens", "numpy", "pandas", "scipy")


def new_manifest(command: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "arguments": json.loads(json.dumps(arguments, default=_plain)),
        "seed": int(arguments["seed"]),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
    }


def check_folder(folder: Path, manifest: Mapping[str, Any], overwrite: bool) -> None:
    """Before any work is done, make sure that its results can be saved without losing another run's."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InterpError(
            f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another output folder."
        )
    earlier = _earlier_manifest(folder)
    if (
        earlier is not None
        and not overwrite
        and any(earlier.get(key) != manifest[key] for key in ("command", "arguments"))
    ):
        raise InterpError(f"{folder} holds a different run. Choose another folder, or pass --overwrite to replace it.")


def write_run(
    folder: Path, manifest: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], others: Iterable[Path] = ()
) -> None:
    """Write the tables, drop what is left of an earlier run, and list the files in the manifest."""
    earlier = _earlier_manifest(folder) or {}
    written = [write_file(folder / f"{name}.csv", _to_csv(table)) for name, table in tables.items()]
    described = {
        name: {"rows": len(table), "columns": {column: _kind(values) for column, values in table.items()}}
        for name, table in tables.items()
    }
    files = sorted(path.relative_to(folder).as_posix() for path in (*written, *others))
    for stale in set(earlier.get("files", ())) - set(files):
        if (folder / stale).resolve().is_relative_to(folder.resolve()):
            (folder / stale).unlink(missing_ok=True)
    complete = {**manifest, "files": files, "tables": described}
    write_file(folder / MANIFEST, json.dumps(complete, indent=2, default=_plain) + "\n")


def read_run(folder: Path) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    manifest = _earlier_manifest(folder) if folder.is_dir() else None
    if manifest is None:
        raise InterpError(f"{folder} is not a saved run: it has no {MANIFEST}. Give the folder that --out named.")
    if "format_version" in manifest:
        require_format(manifest["format_version"], FORMAT_VERSION, folder)
    if not {"format_version", "tables"} <= manifest.keys():
        raise InterpError(f"{folder / MANIFEST} is corrupt. Run its command again with --overwrite.")
    tables = {name: _from_csv(folder / f"{Path(name).name}.csv", **shape) for name, shape in manifest["tables"].items()}
    return manifest, tables


def write_file(path: Path, content: str | bytes) -> Path:
    """Replace `path` in one step, so that it is never seen half written."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise InterpError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _kind(values: pd.Series) -> str:
    numeric = pd.api.types.is_numeric_dtype(values)
    return str(values.dtype) if numeric else "text" if values.notna().any() else "float64"


def _to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gains a leading apostrophe, as does text that starts with one."""
    texts = {name: values.astype("string") for name, values in table.items() if _kind(values) == "text"}
    safe = {
        name: values.mask(values.str.match(r"[=+\-@\t\r']", na=False), "'" + values) for name, values in texts.items()
    }
    # With CRLF between rows, every Python quotes a value that holds either line end.
    return str(table.assign(**safe).to_csv(index=False, float_format="%.7g", lineterminator="\r\n"))


def _from_csv(path: Path, rows: int, columns: dict[str, str]) -> pd.DataFrame:
    texts = [name for name, kind in columns.items() if kind == "text"]
    try:
        table = pd.read_csv(
            path,
            dtype=columns | dict.fromkeys(texts, str),
            keep_default_na=False,  # NA and null are tokens
            na_values={name: [""] for name in columns if name not in texts},
        )
        if len(table) != rows or list(table) != list(columns):
            raise ValueError(f"expected {rows} rows of {len(columns)} columns")
    except (OSError, ValueError) as error:
        raise InterpError(f"{path} is missing or changed ({first_line(error)}). Run its command again.") from None
    return table.assign(**{name: table[name].str.removeprefix("'") for name in texts})


def _earlier_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError):
        return {}  # something is there, and it is not this run


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, range) else str(value)
