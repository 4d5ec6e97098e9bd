"""Which files may be replaced or removed. Everything that is saved for a user goes through here.

The rule: a file is ours only if it is unchanged since we wrote it, and no other is ever replaced, `overwrite` or not.
Each folder that we write to has a ledger, with the checksum of every file that we put there.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, Literal

from interp.errors import InterpError
from interp.io.files import checksum
from interp.io.outputs import MANIFEST, UNFINISHED, Content, read_manifest, write_error, write_file, write_in_place

LEDGER = ".interp-checksums"
WEIGHTS, TRAINING_STATE, FIGURES = "model.safetensors", "training.pt", "figures"
MODEL_FILES = ("config.json", WEIGHTS)
# What a file is part of. A drawing is a figure, a page or an export; those of a run go when it does.
Role = Literal["run", "model", "drawing", "drawing of the run"]


class OutputFolder:
    """A folder into which a run or a model is saved, and which may hold anything else besides.

    Args:
        inputs: The files that the work reads, which are never replaced.
        overwrite: Take the files of a run that was saved without checksums to be unchanged.
    """

    def __init__(self, path: Path, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        self.path, self.inputs, self._overwrite = path, list(inputs), overwrite
        self.scratch = path / UNFINISHED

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

    def require_room(self, names: Collection[str]) -> None:
        """Refuse, unless these files can take the place of the folder's run with nothing else being lost."""
        require_writable(self.path)
        listed = self._listed()
        in_training = [path for pattern in (TRAINING_STATE, f"*/{WEIGHTS}") for path in self.scratch.glob(pattern)]
        if WEIGHTS not in names and (in_training or any(name.endswith(WEIGHTS) for name in listed)):
            raise InterpError(
                f"{self.path} holds a trained model, which this command never replaces. "
                f"Choose another folder, such as {self.path / 'analysis'}."
            )
        for path in (self.path / name for name in sorted({*listed, *names})):
            if path.exists() and any(each.exists() and each.samefile(path) for each in self.inputs):
                raise InterpError(f"{path} is read by this run, which would also replace it. Choose another folder.")
        unchecked = listed if self.lacks_checksums else set()
        for path in (self.path / name for name in sorted(set(names) - unchecked)):
            if os.path.lexists(path) and role_of(path) not in ("run", "model"):
                raise _not_ours(path, "folder")
        for inner in {self.path / parent for name in names for parent in PurePath(name).parents[:-1]}:
            if os.path.lexists(inner) and not inner.is_dir():
                raise _not_ours(inner, "folder")
        if unchecked and not self._overwrite:
            raise InterpError(
                f"{self.path} holds a run that was saved without checksums, so interp cannot tell whether you have "
                "changed its files. Choose another folder, or pass --overwrite to replace them."
            )

    def replace_run(
        self,
        manifest: Mapping[str, Any],
        files: Mapping[str, Content | Path],
        keep_figures: bool,
        to_come: Collection[str] = (),
    ) -> None:
        """Save a run in place of the earlier one.

        Args:
            files: Their contents, or a file to copy, by name.
            keep_figures: Whether the earlier run's figures also show this one.
            to_come: Further files of the run, which the caller saves afterwards.
        """
        names, aside = sorted({*files, *to_come}), self.scratch / "writing"
        self.require_room([*names, MANIFEST])
        try:
            for name, content in files.items():  # aside first, so that a full disk leaves the earlier run whole
                write_in_place(aside / name, content.read_bytes() if isinstance(content, Path) else content)
            for name in sorted(self._listed()) if self.lacks_checksums else ():
                _record(self.path / name, self.path / name, "run")
            stale = [self.path / name for name in self._listed() - {MANIFEST} if role_of(self.path / name) == "run"]
            stale += [] if keep_figures else _files_with_role(self.path / FIGURES, "drawing of the run")
            stale += _files_with_role(self.path, "model") if WEIGHTS in names else []
            # While files are swapped, the manifest lists both sets and describes no tables, in case the process dies.
            self._write_manifest({**manifest, "files": sorted({*self._listed() - {MANIFEST}, *names}), "tables": None})
            self._remove(stale)
            for name in files:
                _record(self.path / name, aside / name, "run")
                (aside / name).replace(self.path / name)
        except OSError as error:
            raise write_error(self.path, error) from None
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        self._write_manifest({**manifest, "files": names})

    def require_room_for_model(self, files: Collection[str], overwrite: bool) -> None:
        """A dictionary counts as a model, but neither ever takes the other's place."""
        others = [path for path in _files_with_role(self.path, "model") if path.suffix == ".safetensors"]
        if self.run or read_manifest(self.scratch) or any(path.name not in files for path in others):
            raise InterpError(f"{self.path} already holds a model or a run. Choose another folder.")
        self.require_room(files)
        if self.holds_saved_model and not overwrite:
            raise InterpError(f"{self.path} already holds a model. Choose another folder, or pass overwrite=True.")

    def save_model(self, files: Mapping[str, bytes], overwrite: bool) -> None:
        self.require_room_for_model(files, overwrite)
        earlier = _files_with_role(self.path, "model")
        for name in sorted(files, key=lambda name: name != WEIGHTS):  # the likeliest to fill the disk goes first
            save_file(self.path / name, files[name], "model")
        self._remove([path for path in earlier if path.name not in files])

    def _listed(self) -> set[str]:
        """The files that the folder's run names as its own, whatever has become of their contents."""
        names = (run := self.run or {}).get("files")
        return set(filter(self._is_file_inside, [*names, MANIFEST])) if run and isinstance(names, list) else set()

    def _is_file_inside(self, name: object) -> bool:
        if not isinstance(name, str) or not os.path.isfile(self.path / name):
            return False
        return (self.path / name).parent.resolve().is_relative_to(self.path.resolve())

    def _remove(self, paths: Collection[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)
        for folder in {path.parent for path in paths}:
            kept = [json.dumps(entry) + "\n" for entry in _ledger(folder) if (folder / entry["name"]).exists()]
            write_file(folder / LEDGER, "".join(kept)) if kept else (folder / LEDGER).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it holds something else
                folder.rmdir()

    def _write_manifest(self, manifest: Mapping[str, Any]) -> None:
        save_file(self.path / MANIFEST, json.dumps(manifest, indent=2) + "\n", "run")


def role_of(path: Path) -> Role | None:
    """What a file is part of, if it is unchanged since we wrote it."""
    entries = [entry for entry in _ledger(path.parent) if entry["name"] == path.name and path.is_file()]
    return next((entry["role"] for entry in reversed(entries) if entry["checksum"] == checksum(path)), None)


def save_file(path: Path, content: str | bytes, role: Role) -> Path:
    """For a path that has been found free, or ours."""
    return write_file(path, content, before=lambda complete: _record(path, complete, role))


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
    return save_file(path, content, "drawing of the run" if of_the_run else "drawing")


def adopt_drawings(folder: Path, checksums: Mapping[str, str]) -> None:
    """Enter in the ledger those of a run's figures that still have the checksums that its manifest gives."""
    for path, digest in ((folder / FIGURES / PurePath(name).name, digest) for name, digest in checksums.items()):
        if path.is_file() and checksum(path) == digest and not role_of(path):
            _record(path, path, "drawing of the run")


def require_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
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


def _files_with_role(folder: Path, role: Role) -> list[Path]:
    paths = dict.fromkeys(folder / entry["name"] for entry in _ledger(folder) if entry["role"] == role)
    return [path for path in paths if role_of(path) == role]


def _not_ours(path: Path, what: str) -> InterpError:
    known = any(entry["name"] == path.name for entry in _ledger(path.parent))
    why = (
        "it has changed since interp wrote it" if known and not role_of(path) else "interp has no record of writing it"
    )
    return InterpError(f"{path} is in the way, and {why}. Move it, or choose another {what}.")
