"""Tokenizing a whole corpus before it is harvested, which gives the harvest's size and tells it from any other."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import pandas as pd
import torch
import xxhash
from torch import Tensor

from interp.analyses.harvests.layout import TOKEN_COLUMNS
from interp.data.corpus import Corpus, Window, WindowCutter
from interp.data.prompts import Prompt

_TOKENS_AT_ONCE = 2**18  # that are copied, or tokenized between two checks of the disk


@dataclass(frozen=True)
class CutDocument:
    """A document, as the windows that the model is to run."""

    name: str
    cells: Mapping[str, Any]
    windows: Iterable[Window]


def cut_documents(corpus: Corpus, cutter: WindowCutter) -> Iterator[CutDocument]:
    for number, document in enumerate(corpus.documents()):
        yield CutDocument(document.name, document.cells, cutter.windows(number, document))


class Spool:
    """A corpus's tokens and documents, in two temporary files.

    Args:
        n_prefix: How many tokens at the start of each window are not of the text.
    """

    def __init__(self, token_file: IO[bytes], document_file: IO[bytes], n_prefix: int) -> None:
        self._token_file = token_file
        self._document_file = document_file
        self._n_prefix = n_prefix
        self._token_digest = xxhash.xxh3_64()
        self._document_digest = hashlib.sha256()
        self.n_tokens = 0
        self.n_documents = 0
        self.longest = 0  # of the windows

    @property
    def tokens_checksum(self) -> str:
        return self._token_digest.hexdigest()

    @property
    def documents_checksum(self) -> str:
        """The checksum of the documents' file, as `interp.io.files.checksum` gives it."""
        return self._document_digest.hexdigest()[:16]

    def fill(self, documents: Iterable[CutDocument], max_tokens: int | None, check: Callable[["Spool"], None]) -> None:
        """Take in the documents, up to `max_tokens`. `check` is called now and then, and may refuse to go on."""
        n_checked = 0
        for document in documents:
            self._add_document(document)
            for window in document.windows:
                room = None if max_tokens is None else max_tokens - self.n_tokens
                self._add_window(replace(window, prompt=Prompt(window.prompt.ids[:room])))
                if self.n_tokens == max_tokens:
                    return
                if self.n_tokens - n_checked >= _TOKENS_AT_ONCE:
                    check(self)
                    n_checked = self.n_tokens

    def _add_document(self, document: CutDocument) -> None:
        description = {"name": document.name, "columns": dict(document.cells)}
        line = f"{json.dumps(description, default=_plain)}\n".encode()
        self._document_file.write(line)
        self._document_digest.update(line)
        self.n_documents += 1

    def _add_window(self, window: Window) -> None:
        ids = window.prompt.ids
        offsets = np.arange(len(ids))
        positions = np.where(offsets < self._n_prefix, -1, window.start + offsets)
        documents = np.full(len(ids), window.document)
        rows = np.stack([ids, documents, positions, offsets], axis=1, dtype=np.int64).tobytes()
        self._token_file.write(rows)
        self._token_digest.update(rows)
        self.n_tokens += len(ids)
        self.longest = max(self.longest, len(ids))

    def token_blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each block's first row, and the block [token, column], whose columns are `TOKEN_COLUMNS`."""
        self._token_file.seek(0)
        row_bytes = len(TOKEN_COLUMNS) * torch.int64.itemsize
        for first_row in range(0, self.n_tokens, _TOKENS_AT_ONCE):
            raw_bytes = bytearray(self._token_file.read(_TOKENS_AT_ONCE * row_bytes))
            yield first_row, torch.frombuffer(raw_bytes, dtype=torch.int64).view(-1, len(TOKEN_COLUMNS))

    def document_lines(self) -> Iterator[str]:
        self._document_file.seek(0)
        return (line.decode() for line in self._document_file)


def _plain(cell: Any) -> object:
    """Return what stands for a cell that JSON cannot hold. An object such as an image stands as its type's name."""
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if hasattr(cell, "isoformat") and cell is not pd.NaT:
        return cell.isoformat()
    return None if pd.isna(cell) is True else f"<{type(cell).__name__}>"
