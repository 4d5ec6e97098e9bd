"""Reading what a user gives to `with_features` as one dictionary, or as one for each of several layers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from interp.errors import InterpError
from interp.io.files import as_path
from interp.models.features.dictionary import SETTINGS

_ANY_LAYER = "{layer}"  # in an address, which then stands for one in each layer


@dataclass(frozen=True)
class Member:
    """A member is one dictionary or its address, with the layer that the user gave it, if any."""

    source: Any
    layer: int | None = None

    def narrow(self, at: Any) -> Any:
        """Give an `At` this member's layer. Without one, the dictionary's metadata is left to name the layer."""
        if self.layer is None or not hasattr(at, "layer"):
            return at
        return replace(at, layer=self.layer)


def members_of(source: Any, n_layers: int, at: Any, reads: Any) -> list[Member]:
    """List the dictionaries that `source` stands for. `at` and `reads` may say which layers a list of them is for."""
    if isinstance(source, str | os.PathLike):
        source = _at_address(source, n_layers)
    is_several = isinstance(source, Mapping | list | tuple | nn.ModuleList) and not hasattr(source, "encode")
    if not is_several:
        return [Member(source)]
    if not len(source):
        raise InterpError("No dictionary was given: the collection is empty.")

    layers = _named_layers(n_layers, at, reads)
    if isinstance(source, Mapping):
        return [Member(dictionary, _checked_key(key, layers)) for key, dictionary in source.items()]
    if at is None and reads is None:
        return [Member(dictionary) for dictionary in source]
    if len(source) != len(layers):
        raise InterpError(
            f"There are {len(source)} dictionaries for the {len(layers)} layers {layers}. Name their layers, as in "
            "At('mlp_out', [0, 2]), or give them by layer, as in {0: first, 2: second}."
        )
    return [Member(dictionary, layer) for dictionary, layer in zip(source, layers, strict=True)]


def _at_address(address: str | os.PathLike[str], n_layers: int) -> Any:
    """Return the addresses that one address stands for, or that address itself if it is of one dictionary."""
    folder = as_path(address)
    if _ANY_LAYER in str(address) and not folder.exists():
        return {layer: str(address).replace(_ANY_LAYER, str(layer)) for layer in range(n_layers)}
    if not folder.is_dir() or (folder / SETTINGS).is_file():
        return address
    # Shorter names first, so that layer-2 comes before layer-10.
    subfolders = sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name))
    visible = [path for path in subfolders if not path.name.startswith(".")]
    return [path for path in visible if (path / SETTINGS).is_file()] or address


def _named_layers(n_layers: int, at: Any, reads: Any) -> list[int]:
    """Return the layers that `at` or `reads` names, counted from 0. If neither names any, those are all."""
    choices = []
    for place in (at, reads):
        named = getattr(place, "layer", None)
        if named is not None:
            listed = [named] if isinstance(named, int) else named
            choices.append([layer + n_layers if layer < 0 else layer for layer in listed])
    if len(choices) == 2 and choices[0] != choices[1]:
        raise InterpError(f"A transcoder reads and writes in one layer, and {reads} names other layers than {at}.")
    return choices[0] if choices else list(range(n_layers))


def _checked_key(key: Any, layers: list[int]) -> int:
    if isinstance(key, bool) or key not in layers:
        raise InterpError(f"The keys of several dictionaries are their layers, among {layers}, and one is {key!r}.")
    return int(key)
