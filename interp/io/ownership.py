"""Which files may be replaced or removed. Everything that is saved for a user goes through here.

The rule: a file is ours only if it is unchanged since we wrote it, and no other is ever replaced, `overwrite` or not.
Each folder that we write to has a ledger, with the checksum of every file that we put there.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, Literal

from interp.errors import InterpError
from interp.io.files import checksum
from interp.io.locks import held_for_work, held_for_writing
from interp.io.outputs import MANIFEST, UNFINISHED, Content, nearest_existing, partial_path, read_manifest, staged
from interp.io.scratch import TRAINING_STATE, Scratch

LEDGER = ".interp-checksums"
WEIGHTS = "model.safetensors"
FIGURES = "figures"
MODEL_FILES = ("config.json", WEIGHTS)
_SWAPPING = "run.swapping.json"  # only its partial file ever exists, which then takes the manifest's place
# What a file is part of. A drawing is a figure, a page or an export; those of a run go when it does.
Role = Literal["run", "model", "drawing", "drawing of the run"]


class OutputFolder:
    """A folder into which a run or a model is saved, and which may hold anything else besides.

    Args:
        inputs: The files that the work reads, which are never replaced.
        overwrite: Take the files of a run that was saved without checksums to be unchanged.
    """

    def __init__(self, path: Path, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        self.path = path
        self.inputs = list(inputs)
        self._overwrite = overwrite
        self.unfinished = path / UNFINISHED

    @property
    def run(self) -> dict[str, Any] | None:
        """The manifest of the run that was last saved here."""
        return read_manifest(self.path)

    @property
    def holds_saved_model(self) -> bool:
        """Whether there is a model from `model.save`, which belongs to no run."""
        return bool(_files_with_role(self.path, "model"))

    @property
    def lacks_checksums(self) -> bool:
        """Whether the folder holds a run without a ledger, so that nobody can tell if its files have been changed."""
        return self.run is not None and not _entries_for(self.path / MANIFEST)

    @property
    def holds_trained_weights(self) -> bool:
        """Whether the folder's run still has a model, a checkpoint or a dictionary."""
        return bool(_weights_among(self._run_files()))

    def require_room(self, names: Collection[str]) -> None:
        """Refuse, unless these files can take the place of the folder's run with nothing else being lost."""
        require_writable(self.path)
        self._require_weights_kept(names)
        run_files = self._run_files()
        self._require_inputs_kept({*run_files, *names})
        unchecked = run_files if self.lacks_checksums else set()
        self._require_free_or_ours(set(names) - unchecked)
        self._require_room_for_folders(names)
        if unchecked and not self._overwrite:
            raise InterpError(
                f"{self.path} holds a run that was saved without checksums, so interp cannot tell whether you have "
                "changed its files. Choose another folder, or pass --overwrite to replace them."
            )

    def _require_inputs_kept(self, names: Collection[str]) -> None:
        for name in sorted(names):
            path = self.path / name
            if path.exists() and any(source.exists() and source.samefile(path) for source in self.inputs):
                raise InterpError(f"{path} is read by this run, which would also replace it. Choose another folder.")

    def _require_free_or_ours(self, names: Collection[str]) -> None:
        for name in sorted(names):
            path = self.path / name
            if os.path.lexists(path) and role_of(path) not in ("run", "model"):
                raise _not_ours(path, "folder")

    def _require_room_for_folders(self, names: Collection[str]) -> None:
        """Refuse a file that lies where these files, or the unfinished work, need a folder."""
        inner_folders = {self.path / parent for name in names for parent in PurePath(name).parents[:-1]}
        for folder in (*inner_folders, self.unfinished):
            if os.path.lexists(folder) and not folder.is_dir():
                raise _not_ours(folder, "folder")

    def _require_weights_kept(self, names: Collection[str]) -> None:
        """Refuse to lose weights. Only a model ever takes a model's place, and only a dictionary a dictionary's."""
        written = _weights_among(names)
        at_risk = _weights_among(self._run_files())
        unfinished = Scratch(self.path).names
        at_risk |= _weights_among(unfinished)
        if TRAINING_STATE in unfinished:
            at_risk.add(WEIGHTS)
        if written:  # an analysis, which writes no weights, is saved beside a model from `model.save`
            at_risk |= _weights_among(path.name for path in _files_with_role(self.path, "model"))
        lost = at_risk - written
        if lost:
            kind = "model" if WEIGHTS in lost else "dictionary"
            raise InterpError(
                f"{self.path} holds a trained {kind}, which this command never replaces. "
                f"Choose another folder, such as {self.path / 'analysis'}."
            )

    def replace_run(
        self,
        manifest: Mapping[str, Any],
        files: Mapping[str, Content],
        keep_figures: bool,
        to_come: Collection[str] = (),
    ) -> None:
        """Save a run in place of the earlier one. All is written before anything is replaced.

        Args:
            files: Their contents, or a file to copy, by name.
            keep_figures: Whether the earlier run's figures also show this one.
            to_come: Further files of the run, which could not be made yet.
        """
        names = sorted({*files, *to_come})
        self.require_room([*names, MANIFEST])
        earlier = self._run_files() - {MANIFEST}
        # While files are swapped, the manifest lists both sets and describes no tables, in case the process dies.
        swapping = {**manifest, "files": sorted({*earlier, *names}), "tables": None}
        finished = {**manifest, "files": names}
        contents = {_SWAPPING: _as_json(swapping), **files, MANIFEST: _as_json(finished)}
        contents_by_path = {self.path / name: content for name, content in contents.items()}
        with held_for_writing(self.path), staged(contents_by_path):
            if self.lacks_checksums:
                for name in sorted(self._run_files()):
                    _record(self.path / name, self.path / name, "run")
            stale = self._stale_files(earlier, files, keep_figures)
            self._swap_in(files, stale)

    def _swap_in(self, names: Collection[str], stale: Collection[Path]) -> None:
        """Move a run's staged files into place, and remove the `stale` files of the earlier run."""
        manifest = self.path / MANIFEST
        swapping_manifest = partial_path(self.path / _SWAPPING)
        paths = [self.path / name for name in names]

        _record(manifest, swapping_manifest, "run")
        for path in (*paths, manifest):
            _record(path, partial_path(path), "run")

        swapping_manifest.replace(manifest)
        for path in paths:
            partial_path(path).replace(path)
        _remove(stale)
        partial_path(manifest).replace(manifest)  # only now is the run finished

    def _stale_files(self, earlier: Collection[str], names: Collection[str], keep_figures: bool) -> list[Path]:
        """Return the files that go with the earlier run, and that no new file of these `names` replaces."""
        stale = [self.path / name for name in earlier if role_of(self.path / name) == "run"]
        if not keep_figures:
            stale += _files_with_role(self.path / FIGURES, "drawing of the run")
        if _weights_among(names):
            stale += _files_with_role(self.path, "model")
        new_paths = {self.path / name for name in names}
        return [path for path in stale if path not in new_paths]

    def remove_run(self) -> None:
        """Remove the folder's run and its unfinished work, but no file that has changed, and no trained weights."""
        if not self.path.is_dir() or self.holds_trained_weights:
            return
        with held_for_work(self.path):
            Scratch(self.path).clear()
            _remove(self._stale_files(self._run_files(), names=(), keep_figures=False))
        with contextlib.suppress(OSError):  # it holds something else
            self.path.rmdir()

    def save_model(self, files: Mapping[str, bytes], overwrite: bool) -> None:
        """Save a model that belongs to no run."""
        require_writable(self.path)
        with held_for_work(self.path):
            if self.run or read_manifest(self.unfinished):
                raise InterpError(f"{self.path} already holds a model or a run. Choose another folder.")
            self.require_room(files)
            if self.holds_saved_model and not overwrite:
                raise InterpError(f"{self.path} already holds a model. Choose another folder, or pass overwrite=True.")
            stale = [path for path in _files_with_role(self.path, "model") if path.name not in files]
            save_files(self.path, files, "model", stale)

    def _run_files(self) -> set[str]:
        """Return the names of the files that the folder's run lists, whatever has become of their contents."""
        manifest = self.run or {}
        names = manifest.get("files")
        if not isinstance(names, list):
            return set()
        return {name for name in (*names, MANIFEST) if self._is_file_inside(name)}

    def _is_file_inside(self, name: object) -> bool:
        if not isinstance(name, str) or not os.path.isfile(self.path / name):
            return False
        return (self.path / name).parent.resolve().is_relative_to(self.path.resolve())


def role_of(path: Path) -> Role | None:
    """Say what a file is part of. Return None unless the file is unchanged since we wrote it."""
    entries = _entries_for(path)
    if not entries or not path.is_file():
        return None
    current_checksum = checksum(path)
    for entry in reversed(entries):
        if entry["checksum"] == current_checksum:
            return entry["role"]
    return None


def save_files(folder: Path, files: Mapping[str, str | bytes], role: Role, stale: Collection[Path] = ()) -> None:
    """Write files under names that have been found free, or ours. Then remove the `stale` ones."""
    paths = {folder / name: content for name, content in files.items()}
    with held_for_writing(folder), staged(paths):
        for path in paths:
            _record(path, partial_path(path), role)
        for path in paths:
            partial_path(path).replace(path)
        _remove(stale)


def require_replaceable(path: Path, overwrite: bool = False) -> None:
    """Refuse to draw over a file, unless it is empty, an earlier drawing or, with `overwrite`, part of a run."""
    require_writable(path.parent)
    if not os.path.lexists(path):
        return
    if path.is_file() and path.stat().st_size == 0:
        return
    role = role_of(path)
    folder = OutputFolder(path.parent)
    is_part_of_run = role == "run" or (folder.lacks_checksums and path.name in folder._run_files())
    if is_part_of_run:
        if not overwrite:
            raise InterpError(f"{path} is part of a saved run. Choose another name, or pass --overwrite to replace it.")
    elif role not in ("drawing", "drawing of the run"):
        raise _not_ours(path, "name")


def save_drawing(path: Path, content: str | bytes, overwrite: bool = False, of_the_run: bool = False) -> Path:
    """Write a figure or a page, unless `require_replaceable` refuses."""
    require_replaceable(path, overwrite)
    role: Role = "drawing of the run" if of_the_run else "drawing"
    save_files(path.parent, {path.name: content}, role)
    return path


def adopt_drawings(folder: Path, checksums: Mapping[str, str]) -> None:
    """Enter in the ledger those of a run's figures that still have the checksums that its manifest gives."""
    for name, digest in checksums.items():
        path = folder / FIGURES / PurePath(name).name
        if path.is_file() and checksum(path) == digest and not role_of(path):
            _record(path, path, "drawing of the run")


def require_writable(folder: Path) -> None:
    nearest = nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InterpError(
            f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another output folder."
        )


def _ledger(folder: Path) -> list[dict[str, Any]]:
    """Read the entries of a folder's ledger, oldest first. Each has a file's name, checksum and role."""
    try:
        lines = (folder / LEDGER).read_bytes().splitlines()
    except OSError:
        return []
    entries = []
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # as when a full disk cut the line short
            entry = json.loads(line)
            name = PurePath(entry["name"]).name
            entries.append({"name": name, "checksum": entry["checksum"], "role": entry["role"]})
    return entries


def _entries_for(path: Path) -> list[dict[str, Any]]:
    return [entry for entry in _ledger(path.parent) if entry["name"] == path.name]


def _record(path: Path, source: Path, role: Role) -> None:
    """Enter the file `source` in the ledger as `path`, before it is moved there.

    Earlier entries stay, so that either file is ours if the process dies.
    """
    entry = {"name": path.name, "checksum": checksum(source), "role": role}
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier_entries = _entries_for(path)
    if earlier_entries and earlier_entries[-1] == entry:
        return
    with (path.parent / LEDGER).open("a") as ledger:
        ledger.write(f"\n{json.dumps(entry)}")


def _remove(paths: Collection[Path]) -> None:
    """Remove these files, their entries in the ledgers, and the folders that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
    for folder in {path.parent for path in paths}:
        _prune_ledger(folder)


def _prune_ledger(folder: Path) -> None:
    """Drop the entries of files that are gone. If none is left, remove the ledger, and the folder if it is empty."""
    ledger = folder / LEDGER
    entries = [entry for entry in _ledger(folder) if (folder / entry["name"]).exists()]
    if entries:
        lines = "".join(f"{json.dumps(entry)}\n" for entry in entries)
        # On a full disk the ledger keeps entries for files that are gone, which does no harm.
        with contextlib.suppress(InterpError), staged({ledger: lines}):
            partial_path(ledger).replace(ledger)
    else:
        ledger.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it holds something else
            folder.rmdir()


def _weights_among(names: Iterable[str]) -> set[str]:
    """Return the names of the files of weights, without their folders."""
    return {PurePath(name).name for name in names if name.endswith(".safetensors")}


def _as_json(manifest: Mapping[str, Any]) -> str:
    return json.dumps(manifest, indent=2) + "\n"


def _files_with_role(folder: Path, role: Role) -> list[Path]:
    paths = dict.fromkeys(folder / entry["name"] for entry in _ledger(folder) if entry["role"] == role)
    return [path for path in paths if role_of(path) == role]


def _not_ours(path: Path, what_to_change: str) -> InterpError:
    if _entries_for(path) and not role_of(path):
        reason = "it has changed since interp wrote it"
    else:
        reason = "interp has no record of writing it"
    return InterpError(f"{path} is in the way, and {reason}. Move it, or choose another {what_to_change}.")
