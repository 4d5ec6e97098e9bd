"""One prompt of a model that reads more than one row of token ids: an image, or a source with its target."""

import hashlib
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from interp.models.text import Ids


@dataclass(frozen=True)
class Input:
    """An input is a value, as a tuple of ids is. Its length is the number of positions that can be edited."""

    arrays: tuple[NDArray, ...] = field(compare=False, repr=False)
    length: int
    text: str = field(compare=False)  # how tables show it
    checksum: str

    @classmethod
    def of(cls, arrays: tuple[NDArray, ...], length: int, text: str = "") -> "Input":
        layouts = [(array.shape, array.dtype) for array in arrays]
        digest = hashlib.sha256(repr(layouts).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return cls(arrays, length, text, digest.hexdigest()[:32])

    def __len__(self) -> int:
        return self.length


AnyPrompt: TypeAlias = Ids | Input


def shape_of(prompt: AnyPrompt) -> object:
    """Return a prompt's shape. Prompts of one shape can share a batch."""
    if isinstance(prompt, Input):
        return tuple(array.shape for array in prompt.arrays)
    return len(prompt)
