"""What earlier format versions saved, as today's has it. Nothing else in the package knows of the difference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from interp.io.outputs import read_manifest
from interp.io.ownership import FIGURES, adopt_drawings

_RENAMED = {"prompts_file": "data", "pairs_file": "data", "text_file": "text"}
# Options that went when the statistics were replaced, in version 3 of a study file and version 2 of a sweep's file.
_REMOVED = ("max_growth", "alternative")
# For an argument: those that a study file could give beside it, to no effect. They are refused now.
_INERT = {
    **dict.fromkeys(("data", "text"), ("shots", "prompts", "pairs", "unfiltered", "stage")),
    **dict.fromkeys(("heads", "stream"), ("top",)),
}
# What the record of a recipe or a comparison left out while it had these values, by the table that it belongs in.
_OMITTED: dict[str, dict[str, Any]] = {
    "data": {"patterns": ["ABA", "ABB"], "redraw": False, "item_norm": 2.0, "start": None},
    "optimiser": {"kind": "adamw"},
    "search": {"seeds": 1},
    "architectures": {"symbol_heads": None},
}


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Its `format_version` stays, and says how it was saved."""
    if manifest.get("format_version") != 1 or not isinstance(manifest.get("arguments"), dict):
        return manifest
    arguments = _renamed(manifest["arguments"])
    if manifest["command"] == "study":
        arguments = _study_of_version_1(arguments)
    for table, omitted in _OMITTED.items() if manifest["command"] in ("train", "compare") else ():
        if isinstance(given := arguments.get(table), list):
            arguments[table] = [omitted | each for each in given]
        elif given and (table != "data" or "batches" in given):  # of data, only the identity rules have those keys
            arguments[table] = omitted | given
    hooked = any(model.get("hooks_attached") for model in manifest.get("models", {}).values())
    return ({"unrecorded": ["attached hooks"]} if hooked else {}) | manifest | {"arguments": arguments}


def upgrade_table(table: pd.DataFrame, manifest: Mapping[str, Any]) -> pd.DataFrame:
    """Effects that were saved without saying so are of the margin, and were tested on one side."""
    if manifest["format_version"] != 1 or "p_fwer_t" not in table:
        return table
    return table.assign(metric=table.get("metric", "margin"), alternative=table.get("alternative", "greater"))


def upgrade_study(study: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Give the keys of a study file as today's version has them, without `format_version`."""
    upgraded = _study_of_version_1(study) if version == 1 else dict(study)
    upgraded.pop("format_version", None)
    if version > 2:
        return upgraded
    if isinstance(entries := upgraded.get("analyses"), list):
        upgraded["analyses"] = [_without_removed(entry) if isinstance(entry, dict) else entry for entry in entries]
    return _without_removed(upgraded)


def upgrade_sweep(arguments: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Give the keys of a sweep's TOML file as today's version has them."""
    return _without_removed(arguments) if version == 1 else dict(arguments)


def _without_removed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in _REMOVED}


def _study_of_version_1(study: Mapping[str, Any]) -> dict[str, Any]:
    def upgraded(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        old, entry = entry.keys() & _RENAMED.keys(), _renamed(entry)
        inert = {name for key, names in _INERT.items() if key in entry for name in names}
        inert |= set() if entry.get("name") != "sweep" else {"prompts"} if "stage" in entry else {"pairs", "unfiltered"}
        # A file that names no version may be a new one, from which nothing must be dropped.
        return {
            key: value for key, value in entry.items() if key not in inert or not (old or "format_version" in study)
        }

    entries = {"analyses": list(map(upgraded, study["analyses"]))} if isinstance(study.get("analyses"), list) else {}
    return {key: value for key, value in study.items() if key != "format_version"} | entries


def upgrade_folder(folder: Path) -> None:
    """The checksums of a run's figures were in its manifest."""
    if isinstance(drawn := (read_manifest(folder) or {}).get(FIGURES), dict):
        adopt_drawings(folder, drawn)


def unfinished_run(scratch: Path) -> dict[str, Any] | None:
    """An analysis's shards are of use only to the code that made them, so one of version 1 simply starts again."""
    manifest = read_manifest(scratch)
    if manifest is None or (manifest.get("format_version") == 1 and (scratch / "shards").is_dir()):
        return None
    return upgrade_manifest(manifest)


def upgrade_optimisers(state: Any) -> list[Any]:
    """Stopped training may hold the state of its one optimiser, where now there is a list."""
    return state if isinstance(state, list) else [state]


def _renamed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in arguments.items()}
