"""Reading a harvest."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pandas as pd
import torch
from torch import Tensor

from interp.analyses.harvests.layout import (
    ACTIVATIONS,
    DOCUMENTS,
    MANIFEST,
    TOKENS,
    Manifest,
    StoredSite,
    windows_between,
)
from interp.arguments import checked
from interp.data.corpus import Window
from interp.edits import At, AtLike
from interp.errors import InterpError
from interp.io.files import PathLike, as_path, checksum
from interp.models.model import HookedModel
from interp.models.nn.sites import short_name

_TOKENS_AT_ONCE = 2**16  # whose ids are held while the windows are listed


class Harvest:
    """The activations of a corpus, on disk. Get one from `interp.harvest` or `interp.open_harvest`.

    `store[At("resid_post", 3)]` is a tensor [token, width], with any units side by side. It is mapped from the disk, so
    only the rows that you use are read. For several layers it is `{layer: tensor}`. With `positions="final"`, or one
    index, it has a row for each document. `len(store)` counts the tokens.
    """

    def __init__(self, folder: Path) -> None:
        manifest = Manifest.read(folder)
        if manifest is None:
            raise InterpError(f"{folder} holds no harvest: it has no {MANIFEST}.")
        if not manifest.finished:
            raise InterpError(f"The harvest in {folder} is unfinished. The call that began it goes on with it.")
        self.folder = folder.absolute()
        self.manifest = manifest
        self._layouts = manifest.tensor_files()
        self._maps: dict[str, Tensor] = {}
        for name in self._layouts:
            self._require_whole(name)

    def __len__(self) -> int:
        return self.manifest.tokens

    def __repr__(self) -> str:
        manifest = self.manifest
        return (
            f"<Harvest of {manifest.model.name} in {self.folder.name}: {manifest.tokens:,} tokens of "
            f"{manifest.documents:,} documents, in {manifest.settings.dtype}; {self._contents()}>"
        )

    def __getitem__(self, at: AtLike) -> Any:
        place = At.of(at)
        if place.keys:
            raise InterpError(f"Indexing a harvest gives every key, so leave the keys out of {place}.")
        rows = self._rows_at(place)
        by_layer = {}
        for layer in self.layers(place):
            site = self.stored(replace(place, layer=layer))
            activations = self._mapped(site.file, ACTIVATIONS)[rows]
            by_layer[layer] = self._units_of(site, place, activations).flatten(1)
        is_one_layer = isinstance(place.layer, int) or place.site == "embed"
        return by_layer.popitem()[1] if is_one_layer else by_layer

    @property
    def tokens(self) -> Tensor:
        """Each token's id, [token]."""
        return self._mapped(TOKENS, "tokens")

    @property
    def documents(self) -> Tensor:
        """Each token's document, as a row of `table`, [token]."""
        return self._mapped(TOKENS, "documents")

    @property
    def positions(self) -> Tensor:
        """Each token's position in its document, [token]. A BOS that was put before a window has −1."""
        return self._mapped(TOKENS, "positions")

    @property
    def offsets(self) -> Tensor:
        """How many tokens came before each token in the window that the model ran, [token]."""
        return self._mapped(TOKENS, "offsets")

    @property
    def starts(self) -> Tensor:
        """Each document's first row, and then the number of tokens, [document + 1]."""
        return torch.searchsorted(self.documents, torch.arange(self.manifest.documents + 1))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each document: the columns of the table that it came from, or its `file`."""
        return pd.DataFrame([document["columns"] for document in self._described_documents()])

    @property
    def fingerprint(self) -> str:
        """The `fingerprint` of the model that the activations came from."""
        return self.manifest.model.fingerprint

    @property
    def bos(self) -> bool:
        """Whether each window starts with the beginning-of-sequence token."""
        return self.manifest.settings.bos

    # The rest of this class serves the analyses, and is not public.

    def checksum(self) -> str:
        return checksum(self.folder / MANIFEST)

    def require_model(self, model: HookedModel, bos: bool | None = None) -> None:
        """Refuse a model other than the one that was harvested, and another start of the windows."""
        source = self.manifest.model
        difference = ""
        if source.fingerprint != model.fingerprint(of_dictionaries=False):
            difference = "other weights"
        elif source.with_dictionaries not in (None, model.fingerprint()):
            difference = "other dictionaries"
        elif set(source.alterations) != set(model.alterations):
            difference = "other hooks or modules"
        if difference:
            raise InterpError(
                f"The harvest in {self.folder} came from {source.name}, and this model, {model.origin.name}, has "
                f"{difference}. Give the model that was harvested, in the same dtype, or harvest this one."
            )
        if bos not in (None, self.bos):
            raise InterpError(f"The harvest in {self.folder} was made with bos={self.bos}. Leave bos out.")

    def layers(self, at: At) -> list[int]:
        """List the layers that `at` names, counted from 0. By default they are those that are stored."""
        if at.layer is None:
            stored_layers = [site.layer for site in self._sites_named(at)]
            if not stored_layers:
                raise self._lacks(at)
            return stored_layers
        named = [at.layer] if isinstance(at.layer, int) else at.layer
        n_layers = self.manifest.model.layers
        if not all(-n_layers <= layer < n_layers for layer in named):
            raise self._lacks(at)
        return [layer % n_layers for layer in named]

    def holds(self, at: At) -> bool:
        """Say whether one layer of a site is stored, with the units that `at` names."""
        return self._find(at) is not None

    def stored(self, at: At) -> StoredSite:
        """Return what is stored of one layer of a site, and refuse if that lacks a unit which `at` names."""
        site = self._find(at)
        if site is None:
            raise self._lacks(at)
        return site

    def read(self, at: At, rows: Tensor | slice) -> Tensor:
        """Read some rows of one layer of a site, as float32 [row, unit, width]. The positions of `at` play no part."""
        site = self.stored(at)
        if site.file not in self._maps:
            self._maps[site.file] = self._mapped(site.file, ACTIVATIONS)
        return self._units_of(site, at, self._maps[site.file][rows]).to(torch.float32, copy=True)

    def windows(self) -> Iterator[tuple[int, Window]]:
        """Yield each window that the model ran, after its first row."""
        names = [document["name"] for document in self._described_documents()]
        for start in range(0, len(self), _TOKENS_AT_ONCE):
            by_row = windows_between(self.manifest, self.folder / TOKENS, start, start + _TOKENS_AT_ONCE)
            for row, window in by_row.items():
                yield row, replace(window, name=names[window.document])

    def _find(self, at: At) -> StoredSite | None:
        (layer,) = self.layers(at)
        for site in self._sites_named(at):
            if site.layer == layer:
                wanted = cast(Sequence[int], at.units or ())
                return site if not wanted or set(wanted) <= set(site.unit_numbers) else None
        return None

    def _sites_named(self, at: At) -> list[StoredSite]:
        name = short_name(at.site).removeprefix("attn.").removeprefix("mlp.")
        return [site for site in self.manifest.sites if site.site == name]

    @staticmethod
    def _units_of(site: StoredSite, at: At, activations: Tensor) -> Tensor:
        """Take the units of `at` from activations [row, unit × width], as [row, unit, width]."""
        by_unit = activations.unflatten(1, (site.n_units, site.unit_width))
        if not at.units:
            return by_unit
        index_of = {number: index for index, number in enumerate(site.unit_numbers)}
        indices = [index_of[number] for number in cast(Sequence[int], at.units)]
        neighbours = range(indices[0], indices[0] + len(indices))
        if indices == list(neighbours):  # a slice stays on the disk
            return by_unit[:, neighbours.start : neighbours.stop]
        return by_unit[:, indices]

    def _rows_at(self, at: At) -> Tensor | slice:
        """Return all rows, or one for each document. An index counts as in a prompt, so from any BOS."""
        positions = cast(tuple[int | str, ...], at.positions)
        if positions == ("all",):
            return slice(None)
        index = -1 if positions == ("final",) else positions[0]
        if len(positions) > 1 or not isinstance(index, int):
            raise InterpError(f"A harvest gives all positions, `final` or one index, and not those of {at}.")
        documents = self.documents
        is_first = documents.diff(prepend=torch.tensor([-1])) > 0
        counted = (is_first | (self.positions >= 0)).nonzero().flatten()  # a later window's BOS is no position
        starts = torch.searchsorted(documents[counted], torch.arange(self.manifest.documents + 1))
        lengths = starts.diff()
        too_short = ((lengths <= index) | (lengths < -index)).nonzero().flatten().tolist()
        if too_short:
            document = too_short[0]
            raise InterpError(f"Document {document} has {lengths[document]} tokens, so it lacks the position of {at}.")
        origins = starts[1:] if index < 0 else starts[:-1]
        return counted[origins + index]

    def _mapped(self, file: str, tensor: str) -> Tensor:
        self._require_whole(file)  # another harvest may have taken this one's place
        return self._layouts[file].mapped(self.folder / file, tensor)

    def _require_whole(self, file: str) -> None:
        if not self._layouts[file].describes(self.folder / file):
            raise self._damaged(file)

    def _described_documents(self) -> Iterator[dict[str, Any]]:
        path = self.folder / DOCUMENTS
        if not path.is_file() or checksum(path) != self.manifest.documents_checksum:
            raise self._damaged(DOCUMENTS)
        with path.open("rb") as file:
            yield from map(json.loads, file)

    def _damaged(self, file: str) -> InterpError:
        return InterpError(
            f"{self.folder / file} is missing, or has changed since it was harvested. Restore it, or harvest again."
        )

    def _lacks(self, at: At) -> InterpError:
        return InterpError(f"The harvest in {self.folder} does not hold {at}. It holds {self._contents()}.")

    def _contents(self) -> str:
        layers_of: dict[tuple[str, tuple[int, ...] | None], list[int]] = {}
        for site in self.manifest.sites:
            layers_of.setdefault((site.site, site.units), []).append(site.layer)
        return ", ".join(f"{At(site, layers, units)!r:.200}" for (site, units), layers in layers_of.items())


@checked
def open_harvest(folder: PathLike) -> Harvest:
    """Open a finished harvest. That needs neither its model nor its corpus.

    Args:
        folder: What `interp.harvest` was given as `out`.

    Returns:
        The harvest.

    Example:
        >>> import interp, pathlib
        >>> _ = pathlib.Path("rules.txt").write_text("la^li^la\\n" * 50)
        >>> _ = interp.harvest("dat-tiny", "z:0", text="rules.txt", out="heads")
        >>> interp.open_harvest("heads")["z:0"].shape
        torch.Size([300, 64])
    """
    return Harvest(as_path(folder))


def as_harvest(text: object) -> Harvest | None:
    """Return the harvest that an argument is, or whose folder it names. For any other argument, return None."""
    if isinstance(text, Harvest):
        return text
    if isinstance(text, list | tuple) and len(text) == 1:  # as the command line gives a folder
        return as_harvest(text[0])
    if isinstance(text, str | os.PathLike) and os.path.isfile(as_path(text) / MANIFEST):
        return Harvest(as_path(text))
    return None
