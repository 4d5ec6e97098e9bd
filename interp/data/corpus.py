"""Reading a corpus of any size as token ids. This serves training, harvests, and the analyses that take a text."""

import functools
import itertools
import json
import os
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import xxhash

from interp.data.prompts import Prompt
from interp.errors import InterpError, first_line
from interp.io.files import PathLike, as_path, checksum, read_pieces
from interp.io.records import read_records
from interp.io.rows import Columns, column_name
from interp.models.model import HookedModel
from interp.models.text import Tokenizer, bos_prefix, encode_all
from interp.packages import require_package

# A file, a folder, a DataFrame, a data set of `datasets`, or a list of those. A data set is an iterable of rows.
CorpusLike: TypeAlias = PathLike | pd.DataFrame | Iterable[Any]

_TEXT_COLUMNS = ("text", "prompt")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_FILES_OF_A_SAVED_DATA_SET = ("dataset_info.json", "dataset_dict.json")


class Document(ABC):
    """A document is a text file, or one row of a table or a data set."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The document's file, or its table and row."""

    @property
    @abstractmethod
    def cells(self) -> Mapping[str, Any]:
        """The document's row in a table of all documents."""

    @abstractmethod
    def pieces(self) -> Iterator[str]:
        """Yield the text, a few lines at a time."""

    def ids(self, tokenizer: Tokenizer, pieces_at_once: int = 1) -> Iterator[list[int]]:
        """Yield the ids of each piece, with no special token added. Pieces taken at once are tokenized in parallel."""
        pieces = self.pieces()
        while batch := list(itertools.islice(pieces, pieces_at_once)):
            yield from encode_all(tokenizer, batch)


@dataclass(frozen=True)
class Passage(Document):
    """A text file, or the part of it from the character `start` up to the character `stop`. It is read in pieces."""

    path: Path
    start: int = 0
    stop: int | None = None

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def cells(self) -> Mapping[str, Any]:
        return {"file": self.name}

    def pieces(self) -> Iterator[str]:
        offset = 0  # of the piece in the file
        for piece in read_pieces(self.path):
            start = max(self.start - offset, 0)
            stop = None if self.stop is None else max(self.stop - offset, 0)
            offset += len(piece)
            kept = piece[start:stop]
            if kept:
                yield kept

    def documents(self) -> Iterator[Document]:
        yield self

    def length(self) -> int:
        """Count the characters."""
        return sum(map(len, self.pieces()))

    def checksum(self) -> str:
        return checksum(self.path)


@dataclass(frozen=True)
class _Row(Document):
    place: str
    text: str
    values: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.place

    @property
    def cells(self) -> Mapping[str, Any]:
        return self.values

    def pieces(self) -> Iterator[str]:
        if self.text:
            yield self.text


@dataclass(frozen=True, eq=False)
class _Rows:
    """A table's file, a DataFrame or a data set, or its rows from `start` up to `stop`. Each row is a document."""

    table: Any
    start: int = 0
    stop: int | None = None

    def documents(self) -> Iterator[Document]:
        return itertools.islice(self._all_rows(), self.start, self.stop)

    def length(self) -> int:
        """Count the rows."""
        return sum(1 for _ in self.documents())

    def checksum(self) -> str:
        if isinstance(self.table, Path):
            return f"rows of {checksum(self.table)}"
        if not hasattr(self.table, "__len__"):  # a stream may never end, and so it must equal no other corpus
            return uuid.uuid4().hex
        digest = xxhash.xxh3_64()
        for document in self.documents():
            digest.update(json.dumps(list(document.pieces())).encode())
        return digest.hexdigest()

    def _all_rows(self) -> Iterator[Document]:
        if isinstance(self.table, Path):
            records = read_records(self.table, Columns(("text",), headings={"text": _TEXT_COLUMNS}))
            return (_Row(record.place, record.text("text"), record.cells) for record in records)
        if isinstance(self.table, pd.DataFrame):
            headings = list(map(str, self.table.columns))
            cells = self.table.itertuples(index=False, name=None)
            return _checked_rows("the DataFrame", (dict(zip(headings, row, strict=True)) for row in cells))
        return _checked_rows("the data set", self.table.with_format(None))


def _checked_rows(source: str, rows: Iterable[Mapping[str, Any]]) -> Iterator[Document]:
    for number, row in enumerate(rows):
        place = f"{source}, row {number}"
        column = _text_column(source, tuple(row))
        if not isinstance(row[column], str):
            raise InterpError(f"In {place}, the column {column!r} must be text, not {row[column]!r:.60}.")
        yield _Row(place, row[column], row)


@functools.lru_cache(maxsize=8)
def _text_column(source: str, headings: tuple[str, ...]) -> str:
    by_name = {column_name(heading): heading for heading in headings}
    for name in _TEXT_COLUMNS:
        if name in by_name:
            return by_name[name]
    raise InterpError(
        f"No column of {source} is named 'text'. It has {', '.join(map(repr, headings[:20]))}. "
        "Rename the one that holds the documents."
    )


@dataclass(frozen=True)
class Corpus:
    """A corpus is a sequence of documents. It can be read many times, and text files are never held whole."""

    sources: tuple[Passage | _Rows, ...]
    files: tuple[Path, ...] = ()  # all that it reads

    @classmethod
    def of(cls, text: CorpusLike) -> "Corpus":
        """Open a file, a folder, a table, a data set, or a list of those. A folder's files come in order of name."""
        if isinstance(text, str | os.PathLike):
            return _corpus_at(as_path(text))
        if isinstance(text, pd.DataFrame) or _is_of_datasets(text):
            return cls((_rows_of(text),))
        if not isinstance(text, Iterable) or isinstance(text, bytes | Mapping):
            raise InterpError(f"A corpus is a file, a folder, a DataFrame or a data set, not {type(text).__name__}.")
        parts = [cls.of(part) for part in text]
        sources = itertools.chain.from_iterable(part.sources for part in parts)
        files = itertools.chain.from_iterable(part.files for part in parts)
        return cls(tuple(sources), tuple(files))

    def documents(self) -> Iterator[Document]:
        for source in self.sources:
            yield from source.documents()

    def checksum(self) -> str:
        """Return a checksum of the texts and their order."""
        checksums = " ".join(source.checksum() for source in self.sources)
        return xxhash.xxh3_64_hexdigest(checksums.encode())

    def split(self, held_out: float) -> tuple["Corpus", "Corpus"]:
        """Cut off a share of each source: the last characters of a text file, or the last rows of a table."""
        cuts = {source: round(source.length() * (1 - held_out)) for source in self.sources}
        starts = tuple(replace(source, stop=cut) for source, cut in cuts.items())
        ends = tuple(replace(source, start=cut) for source, cut in cuts.items())
        return Corpus(starts, self.files), Corpus(ends, self.files)


def _is_of_datasets(text: object) -> bool:
    datasets: Any = sys.modules.get("datasets")  # a caller who has such an object has imported the package
    if datasets is None:
        return False
    kinds = datasets.Dataset, datasets.IterableDataset, datasets.DatasetDict, datasets.IterableDatasetDict
    return isinstance(text, kinds)


def _rows_of(table: Any) -> _Rows:
    if isinstance(table, Mapping):
        raise InterpError(f"This data set has the splits {', '.join(map(repr, table))}. Give one of them.")
    return _Rows(table)


def _corpus_at(path: Path) -> Corpus:
    if not os.path.isdir(path):
        if not os.path.exists(path):
            may_be_prose = len(str(path).split()) > 1
            advice = " Texts that are in memory go in a DataFrame, in the column 'text'." if may_be_prose else ""
            raise InterpError(f"Cannot read {path!s:.200}: No such file or directory.{advice}")
        source = _Rows(path) if path.suffix.lower() in _TABLE_SUFFIXES else Passage(path)
        return Corpus((source,), (path,))
    visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    if any(entry.name in _FILES_OF_A_SAVED_DATA_SET for entry in visible):
        return Corpus((_rows_of(_saved_data_set(path)),), tuple(filter(Path.is_file, visible)))
    return Corpus.of(visible)


def _saved_data_set(folder: Path) -> Any:
    require_package("datasets", f"The data set in {folder}")
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError) as error:
        raise InterpError(f"Cannot open the data set in {folder} ({first_line(error)}).") from None


@dataclass(frozen=True)
class Window:
    """A stretch of a document that is run as one prompt."""

    document: int  # its number in the corpus
    name: str  # of the document
    start: int  # the position in the document of the prompt's first token. A BOS counts as the token before the text
    prompt: Prompt


class WindowCutter:
    """Cuts documents into windows of `length` tokens, or of the model's context if that is shorter.

    A document's last window holds what is left over. If the caller will `skip_first`, and a window starts with a token
    of the text, then that token also ends the window before.
    """

    def __init__(self, model: HookedModel, length: int, bos: bool | None, skip_first: bool = False) -> None:
        self._tokenizer = model.tokenizer
        self.prefix = bos_prefix(model.tokenizer, bos)
        self._text_length = max(1, min(length, model.cfg.max_length) - len(self.prefix))
        self._overlap = 1 if skip_first and not self.prefix and self._text_length > 1 else 0

    def windows(self, number: int, document: Document) -> Iterator[Window]:
        stride = self._text_length - self._overlap
        waiting: list[int] = []
        n_done = 0
        for ids, is_last in _marking_last(document.ids(self._tokenizer)):
            waiting += ids
            n_new = max(0, len(waiting) - self._overlap)
            end = n_new if is_last else n_new - n_new % stride
            for start in range(0, end, stride):
                prompt = Prompt((*self.prefix, *waiting[start : start + self._text_length]))
                yield Window(number, document.name, n_done + start - len(self.prefix), prompt)
            waiting = waiting[end:]
            n_done += end


def text_windows(
    model: HookedModel, corpus: Corpus, length: int, bos: bool | None, skip_first: bool = False
) -> Iterator[Window]:
    """Yield the windows of every document in order, as `WindowCutter` cuts them."""
    cutter = WindowCutter(model, length, bos, skip_first)
    for number, document in enumerate(corpus.documents()):
        yield from cutter.windows(number, document)


def _marking_last(pieces: Iterator[list[int]]) -> Iterator[tuple[list[int], bool]]:
    """Yield each piece, and whether it is the last."""
    piece = next(pieces, None)
    while piece is not None:
        following = next(pieces, None)
        yield piece, following is None
        piece = following
