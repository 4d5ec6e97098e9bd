"""Users' text files as token ids, tokenized once and then mapped from disk, so that a corpus may exceed memory."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from interp.errors import InterpError
from interp.io.files import checksum, read_pieces
from interp.io.outputs import write_error
from interp.models.loading.tokenizer import named_tokenizer, trained_tokenizer
from interp.models.saving import tokenizer_files
from interp.models.text import Tokenizer, encode_all
from interp.training.recipe import Text

_FORMAT_VERSION = 1
_PARTS = ("training", "held_out")
_PIECES_AT_ONCE = 64


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    training: NDArray[np.uint32]
    held_out: NDArray[np.uint32]


def open_corpus(source: Text, tokenizer: Tokenizer | None = None) -> Corpus:
    """With `tokenizer`, else the one that the source names, else one trained on the training part."""
    tokenizer = tokenizer or (named_tokenizer(source.tokenizer) if source.tokenizer else None)
    identity = (_FORMAT_VERSION, list(map(checksum, source.text)), source.held_out)
    rules = source.vocabulary if tokenizer is None else tokenizer.backend_tokenizer.to_str()
    cache = Path(os.environ.get("INTERP_CACHE") or Path.home() / ".cache" / "interp") / "corpora"
    folder = cache / hashlib.sha256(repr((identity, rules)).encode()).hexdigest()[:32]
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _build(source, tokenizer, folder)
    except OSError as error:
        raise InterpError(f"{write_error(cache, error)} INTERP_CACHE can name another folder.") from None
    training, held_out = (_map(folder / part, source.length, part) for part in _PARTS)
    return Corpus(tokenizer or named_tokenizer(str(folder)), training, held_out)


def _build(source: Text, tokenizer: Tokenizer | None, folder: Path) -> None:
    aside = folder.with_suffix(".partial")
    aside.mkdir(exist_ok=True)
    try:
        cuts = {path: round(sum(map(len, read_pieces(path))) * (1 - source.held_out)) for path in source.text}
        if tokenizer is None:
            pieces = (piece for path, cut in cuts.items() for piece in _part(path, cut, "training"))
            tokenizer = trained_tokenizer(pieces, source.vocabulary)
            for name, content in tokenizer_files(tokenizer).items():
                (aside / name).write_bytes(content)
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        for part in _PARTS:
            with (aside / part).open("wb") as file:
                for path, cut in cuts.items():
                    for batch in _batched(_part(path, cut, part)):
                        file.writelines(np.array(ids, np.uint32).tobytes() for ids in encode_all(tokenizer, batch))
                    file.write(np.array(end, np.uint32).tobytes())
        aside.rename(folder)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _part(path: Path, cut: int, part: str) -> Iterator[str]:
    """The text before character `cut`, or after it."""
    for piece in read_pieces(path):
        kept = piece[: max(cut, 0)] if part == "training" else piece[max(cut, 0) :]
        cut -= len(piece)
        if kept:
            yield kept


def _batched(pieces: Iterator[str]) -> Iterator[Sequence[str]]:
    while batch := [piece for _, piece in zip(range(_PIECES_AT_ONCE), pieces, strict=False)]:
        yield batch


def _map(path: Path, length: int, part: str) -> NDArray[np.uint32]:
    count, needed = path.stat().st_size // 4, length + 1 if part == "training" else 16
    if count < needed:
        raise InterpError(
            f"The text's {part.replace('_', '-')} part has {count} tokens, and needs {needed}. "
            "Give more text, or change its length or held_out."
        )
    return np.memmap(path, np.uint32, "r")
