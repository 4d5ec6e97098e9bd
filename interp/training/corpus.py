"""A recipe's corpus as token ids, tokenized once and then mapped from disk, so that a corpus may exceed memory."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from interp.data.corpus import Corpus
from interp.errors import InterpError
from interp.io.outputs import write_error
from interp.models.loading.tokenizer import named_tokenizer, trained_tokenizer
from interp.models.saving import tokenizer_files
from interp.models.text import Tokenizer
from interp.training.recipe import Text

_FORMAT_VERSION = 1
_PIECES_AT_ONCE = 64
_FEWEST_HELD_OUT = 16  # tokens


@dataclass(frozen=True)
class TokenizedCorpus:
    """The token ids of a recipe's corpus. The end of each text file is held out, and the last rows of each table."""

    tokenizer: Tokenizer
    training: NDArray[np.uint32]
    held_out: NDArray[np.uint32]


def open_corpus(source: Text, tokenizer: Tokenizer | None = None) -> TokenizedCorpus:
    """Open a text's token ids, and tokenize it first if they are not in the cache.

    Without a `tokenizer`, the one that the source names is used. If it names none, one is trained on the training part.
    """
    if not tokenizer and source.tokenizer:
        tokenizer = named_tokenizer(source.tokenizer)
    cache = Path(os.environ.get("INTERP_CACHE") or Path.home() / ".cache" / "interp") / "corpora"
    corpus = Corpus.of(source.text)
    folder = cache / _cache_key(source, corpus, tokenizer)
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _build(source, corpus, tokenizer, folder)
    except OSError as error:
        raise InterpError(f"{write_error(cache, error)} INTERP_CACHE can name another folder.") from None
    training = _map_ids(folder, "training", fewest=source.length + 1)
    held_out = _map_ids(folder, "held_out", fewest=_FEWEST_HELD_OUT)
    return TokenizedCorpus(tokenizer or named_tokenizer(str(folder)), training, held_out)


def _cache_key(source: Text, corpus: Corpus, tokenizer: Tokenizer | None) -> str:
    """Return a checksum of everything that decides the token ids."""
    identity = (_FORMAT_VERSION, [part.checksum() for part in corpus.sources], source.held_out)
    tokenizing = source.vocabulary if tokenizer is None else tokenizer.backend_tokenizer.to_str()
    return hashlib.sha256(repr((identity, tokenizing)).encode()).hexdigest()[:32]


def _build(source: Text, corpus: Corpus, tokenizer: Tokenizer | None, folder: Path) -> None:
    """Write the ids of both parts into the folder, which appears only once it is whole."""
    unfinished = folder.with_suffix(".partial")
    unfinished.mkdir(exist_ok=True)
    try:
        training, held_out = corpus.split(source.held_out)
        if tokenizer is None:
            pieces = (piece for document in training.documents() for piece in document.pieces())
            tokenizer = trained_tokenizer(pieces, source.vocabulary)
            for name, content in tokenizer_files(tokenizer).items():
                (unfinished / name).write_bytes(content)
        _write_ids(unfinished / "training", training, tokenizer)
        _write_ids(unfinished / "held_out", held_out, tokenizer)
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _write_ids(path: Path, corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Write the documents' ids one after another, each followed by the end-of-text token if the tokenizer has one."""
    end_of_text = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with path.open("wb") as file:
        for document in corpus.documents():
            for ids in document.ids(tokenizer, _PIECES_AT_ONCE):
                file.write(np.array(ids, np.uint32).tobytes())
            file.write(np.array(end_of_text, np.uint32).tobytes())


def _map_ids(folder: Path, part: str, fewest: int) -> NDArray[np.uint32]:
    path = folder / part
    n_tokens = path.stat().st_size // np.dtype(np.uint32).itemsize
    if n_tokens < fewest:
        raise InterpError(
            f"The text's {part.replace('_', '-')} part has {n_tokens} tokens, and needs {fewest}. "
            "Give more text, or change its length or held_out."
        )
    return np.memmap(path, np.uint32, "r")
