"""Changing what a module's own code computes, operation by operation, so that no family needs code of ours."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FrozenNorms(TorchFunctionMode):
    """No gradient passes through what a norm divides by, and the logits get no soft cap."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("layer_norm", "rms_norm"):
            names = ("input", "normalized_shape", "weight", *["bias"] * (name == "layer_norm"), "eps")
            given = dict(zip(names, args, strict=False)) | kwargs
            x = given["input"] - given["input"].mean(-1, keepdim=True) if name == "layer_norm" else given["input"]
            scaled = x / (x.square().mean(-1, keepdim=True) + (given.get("eps") or 1e-5)).sqrt().detach()
            gain, bias = given.get("weight"), given.get("bias")
            return scaled * (1 if gain is None else gain) + (0 if bias is None else bias)
        if name == "tanh":
            return args[0]
        result = function(*args, **kwargs)
        is_root = name in ("sqrt", "rsqrt") or (name == "pow" and isinstance(args[-1], float) and abs(args[-1]) == 0.5)
        return result.detach() if is_root else result


class RouterLogits(TorchFunctionMode):
    """Passes the first product that has a column for each expert through `edit`, before any expert is chosen from it.

    The bridge's own hook comes after that choice, so editing it changes nothing.
    """

    def __init__(self, n_experts: int, edit: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._n_experts, self._edit, self._done = n_experts, edit, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is F.linear and not self._done and result.shape[-1] == self._n_experts:
            self._done = True
            return self._edit(result)
        return result
