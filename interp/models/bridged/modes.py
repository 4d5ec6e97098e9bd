"""Changing what a module's own code computes, operation by operation, so that no family needs code of ours."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NORM_PARAMETERS = {
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
}


class FrozenNorms(TorchFunctionMode):
    """In this mode no gradient passes through what a norm divides by, and the logits get no soft cap."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in _NORM_PARAMETERS:
            arguments = dict(zip(_NORM_PARAMETERS[name], args, strict=False)) | kwargs
            return _frozen_norm(arguments, centres=name == "layer_norm")
        if name == "tanh":
            return args[0]
        result = function(*args, **kwargs)
        # A norm that is written out step by step takes a square root to get its scale.
        is_half_power = name == "pow" and isinstance(args[-1], float) and abs(args[-1]) == 0.5
        is_root = name in ("sqrt", "rsqrt") or is_half_power
        return result.detach() if is_root else result


def _frozen_norm(arguments: dict[str, Any], centres: bool) -> Tensor:
    """Compute torch's `layer_norm` or `rms_norm` of these arguments, with the scale cut out of the graph."""
    x = arguments["input"]
    if centres:
        x = x - x.mean(-1, keepdim=True)
    eps = arguments.get("eps") or 1e-5
    mean_square = x.square().mean(-1, keepdim=True)
    x = x / (mean_square + eps).sqrt().detach()
    if arguments.get("weight") is not None:
        x = x * arguments["weight"]
    if arguments.get("bias") is not None:
        x = x + arguments["bias"]
    return x


class RouterLogits(TorchFunctionMode):
    """This mode passes the first product with a column for each expert through `edit`, before experts are chosen.

    The bridge's own hook comes after that choice, so editing it changes nothing.
    """

    def __init__(self, n_experts: int, edit: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._n_experts = n_experts
        self._edit = edit
        self._done = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is F.linear and not self._done and result.shape[-1] == self._n_experts:
            self._done = True
            return self._edit(result)
        return result
