"""Bringing what earlier format versions saved up to today's. Nothing else in the package knows of the difference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from interp.io.outputs import read_manifest
from interp.io.ownership import FIGURES, adopt_drawings

_RENAMED = {"prompts_file": "data", "pairs_file": "data", "text_file": "text"}
# Options that went when the statistics were replaced, in version 3 of a study file and version 2 of a sweep's file.
_REMOVED = ("max_growth", "alternative")
_TASK_OPTIONS = ("shots", "prompts", "pairs", "unfiltered", "stage")
# For an argument: those that a study file could give beside it, to no effect. They are refused now.
_INERT = {"data": _TASK_OPTIONS, "text": _TASK_OPTIONS, "heads": ("top",), "stream": ("top",)}
# What the record of a recipe or a comparison left out while it had these values, by the table that it belongs in.
_OMITTED: dict[str, dict[str, Any]] = {
    "data": {"patterns": ["ABA", "ABB"], "redraw": False, "item_norm": 2.0, "start": None},
    "optimiser": {"kind": "adamw"},
    "search": {"seeds": 1},
    "architectures": {"symbol_heads": None},
}


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Give a manifest as today's version has it, except that its `format_version` still says how it was saved."""
    if manifest.get("format_version") != 1 or not isinstance(manifest.get("arguments"), dict):
        return manifest
    arguments = _renamed(manifest["arguments"])
    if manifest["command"] == "study":
        arguments = _study_of_version_1(arguments)
    if manifest["command"] in ("train", "compare"):
        arguments = _with_omitted(arguments)
    upgraded = manifest | {"arguments": arguments}
    if any(model.get("hooks_attached") for model in manifest.get("models", {}).values()):
        return {"unrecorded": ["attached hooks"]} | upgraded
    return upgraded


def _with_omitted(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the values that the record of a recipe or a comparison left out."""
    completed = dict(arguments)
    for table, omitted in _OMITTED.items():
        saved = arguments.get(table)
        if isinstance(saved, list):
            completed[table] = [omitted | entry for entry in saved]
        elif saved and (table != "data" or "batches" in saved):  # of data, only the identity rules have those keys
            completed[table] = omitted | saved
    return completed


def upgrade_table(table: pd.DataFrame, manifest: Mapping[str, Any]) -> pd.DataFrame:
    """Fill in what an old table of effects left unsaid: they are of the margin, and were tested on one side."""
    if manifest["format_version"] != 1 or "p_fwer_t" not in table:
        return table
    return table.assign(metric=table.get("metric", "margin"), alternative=table.get("alternative", "greater"))


def upgrade_study(study: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Give the keys of a study file as today's version has them, without `format_version`."""
    upgraded = _study_of_version_1(study) if version == 1 else dict(study)
    upgraded.pop("format_version", None)
    if version > 2:
        return upgraded
    entries = upgraded.get("analyses")
    if isinstance(entries, list):
        upgraded["analyses"] = [_without_removed(entry) if isinstance(entry, dict) else entry for entry in entries]
    return _without_removed(upgraded)


def upgrade_sweep(arguments: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Give the keys of a sweep's TOML file as today's version has them."""
    return _without_removed(arguments) if version == 1 else dict(arguments)


def _without_removed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in _REMOVED}


def _study_of_version_1(study: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = {key: value for key, value in study.items() if key != "format_version"}
    entries = study.get("analyses")
    if isinstance(entries, list):
        names_version = "format_version" in study
        upgraded["analyses"] = [_entry_of_version_1(entry, names_version) for entry in entries]
    return upgraded


def _entry_of_version_1(entry: Any, names_version: bool) -> Any:
    """Upgrade one of a study's analyses. `names_version` says whether its file has a `format_version`."""
    if not isinstance(entry, dict):
        return entry
    has_old_names = any(key in _RENAMED for key in entry)
    renamed = _renamed(entry)
    if not names_version and not has_old_names:  # the file may be a new one, from which nothing must be dropped
        return renamed
    inert = _inert_arguments(renamed)
    return {key: value for key, value in renamed.items() if key not in inert}


def _inert_arguments(entry: Mapping[str, Any]) -> set[str]:
    """Name the arguments that would have had no effect in one of a study's analyses."""
    inert: set[str] = set()
    for key, names in _INERT.items():
        if key in entry:
            inert.update(names)
    if entry.get("name") == "sweep":
        inert |= {"prompts"} if "stage" in entry else {"pairs", "unfiltered"}
    return inert


def upgrade_folder(folder: Path) -> None:
    """Take over the checksums of a run's figures, which used to be in its manifest."""
    manifest = read_manifest(folder) or {}
    checksums = manifest.get(FIGURES)
    if isinstance(checksums, dict):
        adopt_drawings(folder, checksums)


def unfinished_run(scratch: Path) -> dict[str, Any] | None:
    """Read the manifest of a stopped run, if there is one that can go on."""
    manifest = read_manifest(scratch)
    if manifest is None:
        return None
    # An analysis's shards are of use only to the code that made them, so one of version 1 simply starts again.
    if manifest.get("format_version") == 1 and (scratch / "shards").is_dir():
        return None
    return upgrade_manifest(manifest)


def upgrade_optimisers(state: Any) -> list[Any]:
    """List the optimisers' states. Stopped training may hold that of its one optimiser, where now there is a list."""
    return state if isinstance(state, list) else [state]


def _renamed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in arguments.items()}
