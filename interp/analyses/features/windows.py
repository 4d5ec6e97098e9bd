"""A text of any size, cut into prompts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from interp.data.prompts import Prompt
from interp.engine.experiment import Experiment
from interp.io.files import read_pieces
from interp.models.text import Ids, bos_prefix, encode


@dataclass(frozen=True)
class Window:
    file: str
    start: int  # in tokens, from the start of the file
    prompt: Prompt


def text_windows(
    experiment: Experiment, files: Sequence[Path], length: int, skip_first: bool
) -> Iterator[list[Window]]:
    """The whole windows that each piece of text completes. A file's last piece also gives what is left over."""
    tokenizer = experiment.model.tokenizer
    start = bos_prefix(tokenizer, experiment.options.bos)
    room = max(1, min(length, experiment.model.cfg.max_length) - len(start))
    shared = int(skip_first and not start and room > 1)  # the token that ends one window, and begins the next
    stride = room - shared
    for file in files:
        waiting: Ids = ()
        done = 0
        for piece, following in itertools.pairwise(itertools.chain(read_pieces(file), [None])):
            waiting += encode(tokenizer, cast(str, piece))
            new = max(0, len(waiting) - shared)
            end = new - (new % stride if following else 0)
            yield [
                Window(str(file), done + at - len(start), Prompt((*start, *waiting[at : at + room])))
                for at in range(0, end, stride)
            ]
            waiting, done = waiting[end:], done + end
