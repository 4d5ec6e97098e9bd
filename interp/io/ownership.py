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
WEIGHTS, FIGURES = "model.safetensors", "figures"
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
        """Whether there is a run of which nobody can tell if its files have been changed."""
        return self.run is not None and not any(entry["name"] == MANIFEST for entry in _ledger(self.path))

    @property
    def holds_trained_weights(self) -> bool:
        """Whether the folder's run still has a model, a checkpoint or a dictionary."""
        return bool(_weights_among(self._listed()))

    def require_room(self, names: Collection[str]) -> None:
        """Refuse, unless these files can take the place of the folder's run with nothing else being lost."""
        require_writable(self.path)
        self._require_weights_kept(names)
        listed = self._listed()
        for name in sorted({*listed, *names}):
            path = self.path / name
            if path.exists() and any(source.exists() and source.samefile(path) for source in self.inputs):
                raise InterpError(f"{path} is read by this run, which would also replace it. Choose another folder.")
        unchecked = listed if self.lacks_checksums else set()
        for name in sorted(set(names) - unchecked):
            path = self.path / name
            if os.path.lexists(path) and role_of(path) not in ("run", "model"):
                raise _not_ours(path, "folder")
        inner_folders = {self.path / parent for name in names for parent in PurePath(name).parents[:-1]}
        for inner in (*inner_folders, self.unfinished):
            if os.path.lexists(inner) and not inner.is_dir():
                raise _not_ours(inner, "folder")
        if unchecked and not self._overwrite:
            raise InterpError(
                f"{self.path} holds a run that was saved without checksums, so interp cannot tell whether you have "
                "changed its files. Choose another folder, or pass --overwrite to replace them."
            )

    def _require_weights_kept(self, names: Collection[str]) -> None:
        """Only a model ever takes a model's place, and only a dictionary a dictionary's."""
        written = _weights_among(names)
        at_risk = _weights_among(self._listed())
        unfinished = Scratch(self.path).names
        at_risk |= _weights_among(unfinished)
        if TRAINING_STATE in unfinished:
            at_risk.add(WEIGHTS)
        if written:  # an analysis is saved beside these
            at_risk |= _weights_among(path.name for path in _files_with_role(self.path, "model"))
        if at_risk - written:
            kind = "model" if WEIGHTS in at_risk - written else "dictionary"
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
        earlier = self._listed() - {MANIFEST}
        # While files are swapped, the manifest lists both sets and describes no tables, in case the process dies.
        swapping = {**manifest, "files": sorted({*earlier, *names}), "tables": None}
        contents = {_SWAPPING: _as_json(swapping), **files, MANIFEST: _as_json({**manifest, "files": names})}
        with held_for_writing(self.path), staged({self.path / name: content for name, content in contents.items()}):
            if self.lacks_checksums:
                for name in sorted(self._listed()):
                    _record(self.path / name, self.path / name, "run")
            stale = self._stale_files(earlier, files, keep_figures)
            moves = [(partial_path(self.path / name), self.path / name) for name in (*files, MANIFEST)]
            moves.insert(0, (partial_path(self.path / _SWAPPING), self.path / MANIFEST))
            for source, target in moves:
                _record(target, source, "run")
            for source, target in moves[:-1]:
                source.replace(target)
            _remove(stale)
            partial_path(self.path / MANIFEST).replace(self.path / MANIFEST)  # only now is the run finished

    def _stale_files(self, earlier: Collection[str], names: Collection[str], keep_figures: bool) -> list[Path]:
        """The files that go with the earlier run, and that none of these new ones takes the place of."""
        stale = [self.path / name for name in earlier if role_of(self.path / name) == "run"]
        if not keep_figures:
            stale += _files_with_role(self.path / FIGURES, "drawing of the run")
        if _weights_among(names):
            stale += _files_with_role(self.path, "model")
        new_paths = {self.path / name for name in names}
        return [path for path in stale if path not in new_paths]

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

    def _listed(self) -> set[str]:
        """The files that the folder's run names as its own, whatever has become of their contents."""
        names = (run := self.run or {}).get("files")
        return set(filter(self._is_file_inside, [*names, MANIFEST])) if run and isinstance(names, list) else set()

    def _is_file_inside(self, name: object) -> bool:
        if not isinstance(name, str) or not os.path.isfile(self.path / name):
            return False
        return (self.path / name).parent.resolve().is_relative_to(self.path.resolve())


def role_of(path: Path) -> Role | None:
    """What a file is part of, if it is unchanged since we wrote it."""
    entries = [entry for entry in _ledger(path.parent) if entry["name"] == path.name and path.is_file()]
    return next((entry["role"] for entry in reversed(entries) if entry["checksum"] == checksum(path)), None)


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
    """For a drawing. It may take the place of an earlier one and, with `overwrite`, of a run's report."""
    require_writable(path.parent)
    if not os.path.lexists(path) or (path.is_file() and not path.stat().st_size):
        return
    role, folder = role_of(path), OutputFolder(path.parent)
    if role == "run" or (folder.lacks_checksums and path.name in folder._listed()):
        if not overwrite:
            raise InterpError(f"{path} is part of a saved run. Choose another name, or pass --overwrite to replace it.")
    elif role not in ("drawing", "drawing of the run"):
        raise _not_ours(path, "name")


def save_drawing(path: Path, content: str | bytes, overwrite: bool = False, of_the_run: bool = False) -> Path:
    """Write a figure or a page, unless `require_replaceable` refuses."""
    require_replaceable(path, overwrite)
    save_files(path.parent, {path.name: content}, "drawing of the run" if of_the_run else "drawing")
    return path


def adopt_drawings(folder: Path, checksums: Mapping[str, str]) -> None:
    """Enter in the ledger those of a run's figures that still have the checksums that its manifest gives."""
    for path, digest in ((folder / FIGURES / PurePath(name).name, digest) for name, digest in checksums.items()):
        if path.is_file() and checksum(path) == digest and not role_of(path):
            _record(path, path, "drawing of the run")


def require_writable(folder: Path) -> None:
    nearest = nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InterpError(
            f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another output folder."
        )


def _ledger(folder: Path) -> list[dict[str, Any]]:
    entries = []
    with contextlib.suppress(OSError):
        for line in (folder / LEDGER).read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError):  # as when a full disk cut the line short
                entry = json.loads(line)
                entries.append(
                    {"name": PurePath(entry["name"]).name, "checksum": entry["checksum"], "role": entry["role"]}
                )
    return entries


def _record(path: Path, source: Path, role: Role) -> None:
    """Before `source` takes that path. Earlier entries stay, so that either file is ours if the process dies."""
    entry = {"name": path.name, "checksum": checksum(source), "role": role}
    path.parent.mkdir(parents=True, exist_ok=True)
    if [each for each in _ledger(path.parent) if each["name"] == path.name][-1:] != [entry]:
        with (path.parent / LEDGER).open("a") as ledger:
            ledger.write(f"\n{json.dumps(entry)}")


def _remove(paths: Collection[Path]) -> None:
    """Remove these files, their entries in the ledgers, and the folders that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
    for folder in {path.parent for path in paths}:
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
    """The names of the files of weights, without their folders."""
    return {PurePath(name).name for name in names if name.endswith(".safetensors")}


def _as_json(manifest: Mapping[str, Any]) -> str:
    return json.dumps(manifest, indent=2) + "\n"


def _files_with_role(folder: Path, role: Role) -> list[Path]:
    paths = dict.fromkeys(folder / entry["name"] for entry in _ledger(folder) if entry["role"] == role)
    return [path for path in paths if role_of(path) == role]


def _not_ours(path: Path, what: str) -> InterpError:
    known = any(entry["name"] == path.name for entry in _ledger(path.parent))
    why = (
        "it has changed since interp wrote it" if known and not role_of(path) else "interp has no record of writing it"
    )
    return InterpError(f"{path} is in the way, and {why}. Move it, or choose another {what}.")
