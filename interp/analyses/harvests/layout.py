"""The files of a harvest, and the manifest that describes them."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from interp.data.corpus import Window
from interp.data.prompts import Prompt
from interp.errors import InterpError
from interp.io.files import read_json
from interp.io.schemas import Schema, require_format
from interp.io.tensor_files import TensorFile

FORMAT_VERSION = 1
MANIFEST = "harvest.json"
TOKENS = "tokens.safetensors"
DOCUMENTS = "documents.jsonl"
TOKEN_COLUMNS = ("tokens", "documents", "positions", "offsets")  # the tensors in `TOKENS`
ACTIVATIONS = "activations"  # the one tensor in a site's file

StoredType = Literal["float32", "float16", "bfloat16"]


class StoredSite(Schema):
    """One layer of one site, as a harvest holds it."""

    name: Annotated[str, Field(pattern=r"^\w[\w.]*$")]  # of its hook, such as blocks.3.attn.hook_z
    site: str  # as an `At` names it
    layer: NonNegativeInt
    units: tuple[int, ...] | None  # their numbers, as an `At` gives them, or None for all
    first_unit: NonNegativeInt  # the number of the site's own first unit
    n_units: PositiveInt
    unit_width: PositiveInt  # with keys, this is the length of the longest window
    has_keys: bool

    @property
    def file(self) -> str:
        return f"{self.name}.safetensors"

    @property
    def unit_numbers(self) -> tuple[int, ...]:
        return self.units or tuple(range(self.first_unit, self.first_unit + self.n_units))

    def for_windows_of(self, length: int) -> Self:
        """Return the site as it is stored where the longest window has this length."""
        return self.model_copy(update={"unit_width": length}) if self.has_keys else self


class Source(Schema):
    """The model that a harvest was read from."""

    name: str
    layers: PositiveInt
    fingerprint: str  # of its weights
    with_dictionaries: str | None  # the fingerprint that covers its dictionaries, if one's sites are stored
    settings: str  # a checksum of what the fingerprint leaves out
    alterations: tuple[str, ...]  # users' code, such as hooks
    is_known: bool  # false if it has code that no checksum covers


class Settings(Schema):
    """What decides a harvest's numbers, besides its model and its corpus."""

    length: PositiveInt  # the most tokens in a window
    bos: bool
    dtype: StoredType


class Manifest(Schema):
    format_version: int = FORMAT_VERSION
    interp_version: str
    model: Source
    settings: Settings
    sites: tuple[StoredSite, ...]
    tokens: PositiveInt
    documents: PositiveInt
    tokens_checksum: str
    documents_checksum: str
    written: NonNegativeInt = 0  # every window that starts before this token is safely on the disk
    finished: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the manifest of the harvest in a folder, or None if there is no such file."""
        path = folder / MANIFEST
        if not os.path.lexists(path):
            return None
        values = read_json(path)
        if "interp_version" not in values:
            raise InterpError(f"{path} is not a harvest's manifest. Move it, or choose another folder.")
        require_format(values.get("format_version"), FORMAT_VERSION, path)
        return cls.parse(values, path)

    def tensor_files(self) -> dict[str, TensorFile]:
        """Return the layout of each file of tensors, by the file's name. Each file says where it came from."""
        metadata = {
            "format_version": str(self.format_version),
            "model": self.model.name,
            "fingerprint": self.model.fingerprint,
            "tokens_checksum": self.tokens_checksum,
        }
        files = {TOKENS: TensorFile(TOKEN_COLUMNS, torch.int64, (self.tokens,), metadata)}
        dtype = getattr(torch, self.settings.dtype)
        for site in self.sites:
            shape = self.tokens, site.n_units * site.unit_width
            files[site.file] = TensorFile((ACTIVATIONS,), dtype, shape, metadata | {"site": site.name})
        return files


def bytes_a_token(sites: tuple[StoredSite, ...], dtype: StoredType) -> int:
    n_values = sum(site.n_units * site.unit_width for site in sites)
    return n_values * getattr(torch, dtype).itemsize + len(TOKEN_COLUMNS) * torch.int64.itemsize


def windows_between(manifest: Manifest, path: Path, start: int, stop: int) -> dict[int, Window]:
    """Read the windows that start between two rows of the file `TOKENS`. They come by first row, and have no names."""
    layout = manifest.tensor_files()[TOKENS]
    n_rows = stop - start + manifest.settings.length
    ids, documents, positions, offsets = (
        layout.read_rows(path, name, start, n_rows).tolist() for name in TOKEN_COLUMNS
    )
    firsts = [row for row, offset in enumerate(offsets) if offset == 0]
    ends = [*firsts[1:], len(ids)]
    windows = {}
    for first, end in zip(firsts, ends, strict=False):
        if start + first >= stop:
            break
        position = positions[end - 1] - offsets[end - 1]  # from the last token, since every BOS has the position -1
        windows[start + first] = Window(documents[first], "", position, Prompt(tuple(ids[first:end])))
    return windows
