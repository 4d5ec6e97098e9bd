"""Writing a harvest's files, so that a stop loses little and no file of the user's is replaced.

A file of tensors has a hidden name until the harvest is finished, so nobody opens one that is partly zeros. Such a
file is known to be ours by its header and its size, since a checksum would have to read all of it.
"""

import os
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from interp.analyses.harvests.layout import ACTIVATIONS, DOCUMENTS, MANIFEST, TOKEN_COLUMNS, TOKENS, Manifest
from interp.analyses.harvests.tokenizing import Spool
from interp.errors import InterpError
from interp.io.files import checksum
from interp.io.outputs import partial_path, staged, write_in_place


class HarvestFolder:
    """The files of one harvest, which may be unfinished. The caller holds the folder's lock."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self._layouts = manifest.tensor_files()
        self._names = [*self._layouts, DOCUMENTS]

    def place_of(self, name: str) -> Path:
        """Return where a file is now: under its hidden name, or under its own."""
        hidden = partial_path(self.path / name)
        return hidden if not self.manifest.finished and hidden.exists() else self.path / name

    def damaged_files(self) -> list[Path]:
        """List the files that are missing, or not as they were written."""
        return [self.place_of(name) for name in self._names if not self._is_whole(name, self.place_of(name))]

    def _is_whole(self, name: str, path: Path) -> bool:
        if name == DOCUMENTS:
            return path.is_file() and checksum(path) == self.manifest.documents_checksum
        return self._layouts[name].describes(path)

    @property
    def bytes_taken(self) -> int:
        """The room on the disk that the activations written so far take."""
        share = self.manifest.written / self.manifest.tokens
        whole = (name for name in self._layouts if self._is_whole(name, self.place_of(name)))
        return int(share * sum(self._layouts[name].size for name in whole))

    def take_place_of(self, earlier: "HarvestFolder | None") -> None:
        """Remove an earlier harvest's files, unless that or this harvest's own files would lose something else."""
        ours = earlier._our_files() if earlier else []
        for name in self._names:
            path = self.path / name
            if os.path.lexists(path) and path not in ours:
                raise InterpError(
                    f"{path} is in the way, and is not as interp wrote it. Move it, or choose another folder."
                )
        if earlier:
            earlier._save_manifest(written=0, finished=False)
        for path in ours:
            path.unlink()

    def _our_files(self) -> list[Path]:
        whole = [self.path / name for name in self._names if self._is_whole(name, self.path / name)]
        hidden = [partial_path(self.path / name) for name in self._names]
        return whole + [path for path in hidden if path.is_file()]

    def begin(self, spool: Spool) -> None:
        """Make all files, and fill in the tokens and the documents."""
        self._save_manifest()
        for name, layout in self._layouts.items():
            layout.create(partial_path(self.path / name))
        write_in_place(partial_path(self.path / DOCUMENTS), spool.document_lines())
        with self._opened(TOKENS) as file:
            for first_row, block in spool.token_blocks():
                for column, values in zip(TOKEN_COLUMNS, block.T, strict=True):
                    self._layouts[TOKENS].write_rows(file, column, first_row, values)

    def write(self, name: str, rows_by_first: dict[int, Tensor]) -> None:
        """Write some windows' activations [position, width] into a site's file, each from its first row on."""
        with self._opened(name) as file:
            for first_row, rows in rows_by_first.items():
                self._layouts[name].write_rows(file, ACTIVATIONS, first_row, rows)

    def mark_written(self, n_tokens: int) -> None:
        """Record how far the harvest has come, once those rows are on the disk."""
        for name in self._layouts:
            with self._opened(name) as file:
                os.fsync(file.fileno())
        self._save_manifest(written=n_tokens)

    def finish(self) -> None:
        for name in self._names:
            self.place_of(name).replace(self.path / name)
        self._save_manifest(finished=True)

    def _opened(self, name: str) -> BinaryIO:
        return self.place_of(name).open("r+b")

    def _save_manifest(self, **changes: int | bool) -> None:
        manifest = self.manifest.model_copy(update=changes)
        path = self.path / MANIFEST
        with staged({path: manifest.model_dump_json(indent=2) + "\n"}):
            partial_path(path).replace(path)
        self.manifest = manifest
