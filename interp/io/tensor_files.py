"""Files of safetensors that are written a few rows at a time, which that library cannot do, and mapped to be read."""

import functools
import json
import math
import mmap
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

_DTYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64"}
_HEADER_SIZE = struct.Struct("<Q")
_ALIGNMENT = 64  # bytes
_MAP_NORESERVE = 0x4000  # without it, Linux refuses a private map that is larger than its memory


@dataclass(frozen=True)
class TensorFile:
    """The layout of a file whose tensors all have one dtype and one shape."""

    names: tuple[str, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    metadata: Mapping[str, str]

    @functools.cached_property
    def header(self) -> bytes:
        entries: dict[str, object] = {"__metadata__": dict(self.metadata)}
        for index, name in enumerate(self.names):
            offsets = [index * self._tensor_bytes, (index + 1) * self._tensor_bytes]
            entries[name] = {"dtype": _DTYPE_NAMES[self.dtype], "shape": self.shape, "data_offsets": offsets}
        text = json.dumps(entries).encode()
        text += b" " * (-(_HEADER_SIZE.size + len(text)) % _ALIGNMENT)
        return _HEADER_SIZE.pack(len(text)) + text

    @property
    def size(self) -> int:
        return len(self.header) + len(self.names) * self._tensor_bytes

    @property
    def _tensor_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def create(self, path: Path) -> None:
        """Make the file, with zeros in every tensor."""
        with path.open("wb") as file:
            file.write(self.header)
            file.truncate(self.size)

    def describes(self, path: Path) -> bool:
        """Say whether there is a file with just this header and size."""
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            return file.read(len(self.header)) == self.header

    def write_rows(self, file: BinaryIO, name: str, first_row: int, rows: Tensor) -> None:
        """Write rows [row, ...] into one tensor. They do not go through a map, whose pages would count as memory."""
        row_bytes = self._tensor_bytes // self.shape[0]
        file.seek(self._start_of(name) + first_row * row_bytes)
        file.write(rows.to(self.dtype).contiguous().view(torch.uint8).numpy().data)

    def read_rows(self, path: Path, name: str, first_row: int, n_rows: int) -> Tensor:
        """Read some rows of one tensor into memory, or as many of them as there are."""
        n_rows = min(n_rows, self.shape[0] - first_row)
        row_bytes = self._tensor_bytes // self.shape[0]
        offset = self._start_of(name) + first_row * row_bytes
        raw_bytes = np.fromfile(path, np.uint8, n_rows * row_bytes, offset=offset)
        return torch.from_numpy(raw_bytes).view(self.dtype).view(-1, *self.shape[1:])

    def mapped(self, path: Path, name: str) -> Tensor:
        """Map one tensor from the disk. A change to it stays in memory, and never reaches the file."""
        with path.open("rb") as file:
            if sys.platform == "linux":
                pages = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
            else:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        flat = torch.frombuffer(pages, dtype=self.dtype, count=math.prod(self.shape), offset=self._start_of(name))
        return flat.view(self.shape)

    def _start_of(self, name: str) -> int:
        return len(self.header) + self.names.index(name) * self._tensor_bytes
