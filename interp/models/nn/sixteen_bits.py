"""Weights of 16 bits. They are only stored so: arithmetic in 16 bits would round most heads' effects away."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
# These read a weight's shape or take a part of it, and would otherwise convert all of it.
_WITHOUT_ARITHMETIC = frozenset("__get__ __getitem__ __len__ dim size numel t transpose is_floating_point".split())
_OVERWRITING = frozenset("__setitem__ copy_ index_copy_ index_put_ scatter_".split())
_SIDE_BY_SIDE = ContextVar("side_by_side", default=0)


def at_least_float32(x: Tensor) -> Tensor:
    if x.dtype not in SIXTEEN_BITS:
        return x if x.is_floating_point() else x.float()
    raised = x.float()
    vars(raised)["stored"] = x
    return raised


def sparing_memory() -> AbstractContextManager[None]:
    """A backward pass converts each weight again, where it would otherwise keep a float32 copy of every one."""

    def pack(x: Tensor) -> Any:
        stored = getattr(x if x._base is None else x._base, "stored", None)
        return x.detach() if stored is None else (stored.detach(), x.shape, x.stride(), x.storage_offset())

    def unpack(kept: Any) -> Tensor:
        return kept if isinstance(kept, Tensor) else kept[0].float().as_strided(*kept[1:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Without them, float32 is the faster."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


@contextmanager
def by_differences(side_by_side: int) -> Iterator[None]:
    """Within this, a batch holds each prompt's unedited run and then its variants, so many rows in all.

    Only the unedited row is then multiplied in float32. Each variant's difference from it is multiplied in bfloat16,
    whose rounding is thus a small share of that variant's own effect. With 0, nothing changes.
    """
    before = _SIDE_BY_SIDE.set(side_by_side)
    try:
        yield
    finally:
        _SIDE_BY_SIDE.reset(before)


def product_of_differences(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`x @ weight.T + bias`, or None where `by_differences` does not apply."""
    if not (side_by_side := _SIDE_BY_SIDE.get()) or x.ndim != 3:
        return None
    rows = x.unflatten(0, (-1, side_by_side))
    unedited, differences = rows[:, :1], torch.empty_like(rows, dtype=weight.dtype)
    torch.sub(rows, unedited, out=differences)
    return F.linear(differences, weight).float().add_(F.linear(unedited, weight.float(), bias)).flatten(0, 1)


class InFloat32(TorchFunctionMode):
    """Runs any module in float32, converting one operation's tensors at a time so that no whole copy is needed.

    With `stored`, matrices are first rounded to that type, as a copy of the module in it would have them.
    """

    def __init__(self, stored: torch.dtype | None = None) -> None:
        super().__init__()
        self._stored = stored

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        # Offloaded weights are read as bytes, and then viewed as their type.
        reads_bytes = name == "frombuffer" or (name == "view" and not args[0].is_floating_point())
        if reads_bytes or (self._stored is None and name in _WITHOUT_ARITHMETIC):
            return function(*args, **kwargs)
        if name in _OVERWRITING and args[0].is_floating_point():  # a write to a converted copy would be lost
            return function(args[0], *(_in_type_of(args[0], value) for value in args[1:]), **kwargs)
        if self._stored is None and function is F.embedding:
            return self._convert(function(*args, **kwargs))
        return function(*map(self._convert, args), **{key: self._convert(value) for key, value in kwargs.items()})

    def _convert(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return torch.float32 if isinstance(value, torch.dtype) and value in SIXTEEN_BITS else value
        if self._stored is None:
            return at_least_float32(value)
        return (value.to(self._stored) if isinstance(value, nn.Parameter) and value.ndim > 1 else value).float()


def _in_type_of(target: Tensor, value: Any) -> Any:
    return value.to(target.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
