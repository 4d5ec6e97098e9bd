"""Where a run keeps its unfinished work. A journal lists those files, so that no other is ever replaced or removed."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath

from interp.errors import InterpError
from interp.io.files import checksum
from interp.io.outputs import MANIFEST, UNFINISHED, Content, partial_path, read_manifest, staged, write_error

TRAINING_STATE = "training.pt"
_JOURNAL = ".interp-journal"
# What a release that kept no journal saved beside its manifest.
_WITHOUT_JOURNAL = (
    MANIFEST,
    TRAINING_STATE,
    "lock",
    f"shards/{'[0-9a-f]' * 32}.pt",
    "step-*/config.json",
    "step-*/model.safetensors",
    "step-*/tokenizer.json",
    "step-*/tokenizer_config.json",
    "step-*/chat_template.jinja",
)


class Scratch:
    """The unfinished work in an output folder. It reads its journal once, so keep one only under the lock."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / UNFINISHED

    @property
    def names(self) -> set[str]:
        """The files that have been saved here, and are still there."""
        return {name for name in self._checksums if (self.path / name).is_file()}

    def is_whole(self, name: str) -> bool:
        """Say whether this file was saved here, and has not been damaged since."""
        path = self.path / name
        return name in self._checksums and path.is_file() and checksum(path) in self._checksums[name]

    def require_free(self, name: str) -> None:
        """Refuse a name that is taken by a file which the journal does not list."""
        path = self.path / name
        if os.path.lexists(path) and name not in self._checksums:
            raise InterpError(
                f"{path} is in the way, and interp has no record of writing it. Move it, or choose another folder."
            )

    def save(self, name: str, content: Content) -> None:
        self.require_free(name)
        path = self.path / name
        if name not in self._checksums:
            self._record({name: ""})  # first, so that even a half-written file is cleared away in the end
        with staged({path: content}):
            self._record({name: checksum(partial_path(path))})
            partial_path(path).replace(path)

    def remove(self, name: str) -> None:
        if name in self._checksums:
            (self.path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        """Remove all that was saved here, and the folders that this leaves empty."""
        # The manifest goes last, so that the rest is never left without it.
        names = sorted(self._checksums, key=lambda name: name == MANIFEST)
        try:
            for name in names:
                (self.path / name).unlink(missing_ok=True)
                partial_path(self.path / name).unlink(missing_ok=True)
            (self.path / _JOURNAL).unlink(missing_ok=True)
        except OSError as error:
            raise write_error(self.path, error) from None
        self._checksums.clear()
        folders = {(self.path / name).parent for name in names} | {self.path}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds something else
                folder.rmdir()

    @cached_property
    def _checksums(self) -> defaultdict[str, set[str]]:
        """The checksums of every version of each file, since the process may die just before a version takes over."""
        checksums = defaultdict[str, set[str]](set)
        if (self.path / _JOURNAL).is_file():
            for line in (self.path / _JOURNAL).read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # as when a full disk cut the line short
                    name, digest = json.loads(line)
                    if _stays_inside(name):
                        checksums[name].add(digest)
        elif read_manifest(self.path):
            for pattern in _WITHOUT_JOURNAL:
                for path in self.path.glob(pattern):
                    name = path.relative_to(self.path).as_posix()
                    checksums[name].add(checksum(path))
        return checksums

    def _record(self, checksums: Mapping[str, str]) -> None:
        """Add these files' checksums to the journal. A new journal also lists the files that were here before it."""
        entries = list(checksums.items())
        if not (self.path / _JOURNAL).exists():
            entries += [(name, digest) for name, digests in self._checksums.items() for digest in digests]
        try:
            self.path.mkdir(exist_ok=True)
            with (self.path / _JOURNAL).open("a") as journal:
                journal.writelines(f"\n{json.dumps(entry)}" for entry in entries)
                journal.flush()
                os.fsync(journal.fileno())
        except OSError as error:
            raise write_error(self.path / _JOURNAL, error) from None
        for name, digest in checksums.items():
            self._checksums[name].add(digest)


def _stays_inside(name: str) -> bool:
    """Say whether a name from the journal cannot lead out of the folder."""
    path = PurePath(name)
    return not path.is_absolute() and ".." not in path.parts
