"""Reading the state of the layers that PEFT puts into a module."""

import sys
from typing import Any

from torch import nn

from interp.errors import InterpError


def is_adapter_layer(part: nn.Module) -> bool:
    """Say whether this is a layer that PEFT has adapted, or one that it trains a copy of."""
    if "peft" not in sys.modules:  # it is optional, and no module can have its layers without it
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(part, BaseTunerLayer | AuxiliaryTrainingWrapper)


def adapter_layers(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if is_adapter_layer(part)]


def merged_names(layer: Any) -> list[str]:
    """Return the layer's own list of the adapters that are merged into its weights."""
    return getattr(layer, "merged_adapters", [])


def unmerges_when_run(layer: Any) -> bool:
    """Say whether the layer's next forward pass will rewrite its weights, to take a disabled adapter out of them."""
    return bool(layer.disable_adapters and merged_names(layer))


def unmerge_disabled(module: nn.Module) -> None:
    """Take disabled adapters out of the weights now, as the next forward pass would."""
    for layer in adapter_layers(module):
        if unmerges_when_run(layer):
            layer.unmerge()


def describe_adapters(module: nn.Module) -> str:
    """Describe what decides the adapters' effect besides their weights. A module without adapters gives no text."""
    lines = []
    for layer in adapter_layers(module):
        scaling = getattr(layer, "scaling", None)
        lines.append(f"{layer.active_adapters} {merged_names(layer)} {layer.disable_adapters} {scaling}")
    return "\n".join(lines)


class MergeWatch:
    """A watch notices when a user merges or unmerges an adapter, which rewrites weights that a model shares."""

    def __init__(self, module: nn.Module) -> None:
        shared_layers = [layer for layer in adapter_layers(module) if not unmerges_when_run(layer)]
        self._current = [merged_names(layer) for layer in shared_layers]
        self._at_loading = [list(names) for names in self._current]

    def require_unchanged(self) -> None:
        if self._current != self._at_loading:
            raise InterpError(
                "This model shares its weights with a module of yours, whose adapter has been merged or unmerged "
                "since it was loaded. Load the module again."
            )
