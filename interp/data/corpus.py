"""Reading a text file of any size as token ids. This serves training, and the analyses that take a text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from interp.data.prompts import Prompt
from interp.io.files import read_pieces
from interp.models.model import HookedModel
from interp.models.text import Tokenizer, bos_prefix, encode_all


@dataclass(frozen=True)
class Passage:
    """A text file, or the part of it from the character `start` up to the character `stop`. It is read in pieces."""

    path: Path
    start: int = 0
    stop: int | None = None

    def pieces(self) -> Iterator[str]:
        """Yield the text, a few lines at a time."""
        offset = 0  # of the piece in the file
        for piece in read_pieces(self.path):
            start = max(self.start - offset, 0)
            stop = None if self.stop is None else max(self.stop - offset, 0)
            offset += len(piece)
            kept = piece[start:stop]
            if kept:
                yield kept

    def ids(self, tokenizer: Tokenizer, pieces_at_once: int = 1) -> Iterator[list[int]]:
        """Yield the ids of each piece, with no special token added. Pieces taken at once are tokenized in parallel."""
        pieces = self.pieces()
        while batch := list(itertools.islice(pieces, pieces_at_once)):
            yield from encode_all(tokenizer, batch)


@dataclass(frozen=True)
class Window:
    """A stretch of a file that is run as one prompt."""

    file: str
    start: int  # in tokens, from the start of the file
    prompt: Prompt


def text_windows(
    model: HookedModel, files: Sequence[Path], length: int, bos: bool | None, skip_first: bool
) -> Iterator[list[Window]]:
    """Cut text files into windows of `length` tokens, and yield the whole windows that each piece of text completes.

    A file's last piece also gives what is left over. If the caller will `skip_first`, and a window starts with a token
    of the text, then that token also ends the window before.
    """
    prefix = bos_prefix(model.tokenizer, bos)
    text_length = max(1, min(length, model.cfg.max_length) - len(prefix))
    overlap = 1 if skip_first and not prefix and text_length > 1 else 0
    stride = text_length - overlap
    for file in files:
        waiting: list[int] = []
        n_done = 0
        for ids, is_last in _marking_last(Passage(file).ids(model.tokenizer)):
            waiting += ids
            n_new = max(0, len(waiting) - overlap)
            end = n_new if is_last else n_new - n_new % stride
            windows = []
            for start in range(0, end, stride):
                prompt = Prompt((*prefix, *waiting[start : start + text_length]))
                windows.append(Window(str(file), n_done + start - len(prefix), prompt))
            yield windows
            waiting = waiting[end:]
            n_done += end


def _marking_last(pieces: Iterator[list[int]]) -> Iterator[tuple[list[int], bool]]:
    """Yield each piece, and whether it is the last."""
    piece = next(pieces, None)
    while piece is not None:
        following = next(pieces, None)
        yield piece, following is None
        piece = following
