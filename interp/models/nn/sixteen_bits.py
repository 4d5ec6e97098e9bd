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
    """Convert a tensor to float32, unless it is at least that precise already."""
    dtype = x.dtype
    if dtype not in SIXTEEN_BITS:
        return x if dtype.is_floating_point else x.float()
    raised = x.float()
    vars(raised)["stored"] = x  # for `sparing_memory`
    return raised


def sparing_memory() -> AbstractContextManager[None]:
    """Make a backward pass convert each weight again, where it would otherwise keep a float32 copy of every one."""

    def pack(x: Tensor) -> Any:
        base = x if x._base is None else x._base
        stored = getattr(base, "stored", None)
        if stored is None:
            return x.detach()
        return stored.detach(), x.shape, x.stride(), x.storage_offset()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        stored, shape, stride, offset = packed
        return stored.float().as_strided(shape, stride, offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def multiplies_bfloat16(device: torch.device) -> bool:
    """Say whether the device has instructions for products in bfloat16. Without them, float32 is the faster."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    capabilities = torch.cpu.get_capabilities()
    return any(is_present for name, is_present in capabilities.items() if "bf16" in name)


@contextmanager
def by_differences(side_by_side: int) -> Iterator[None]:
    """Declare that batches hold each prompt's unedited run and then its variants, `side_by_side` rows in all.

    Only the unedited row is then multiplied in float32. Each variant's difference from it is multiplied in bfloat16,
    whose rounding is thus a small share of that variant's own effect. With 0, nothing changes.
    """
    before = _SIDE_BY_SIDE.set(side_by_side)
    try:
        yield
    finally:
        _SIDE_BY_SIDE.reset(before)


def product_of_differences(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Compute `x @ weight.T + bias` for `x` [batch, pos, in], or return None where `by_differences` does not apply."""
    side_by_side = _SIDE_BY_SIDE.get()
    if not side_by_side or x.ndim != 3:
        return None
    rows = x.unflatten(0, (-1, side_by_side))
    unedited = rows[:, :1]
    differences = torch.empty_like(rows, dtype=weight.dtype)
    torch.sub(rows, unedited, out=differences)
    product = F.linear(differences, weight).float()
    product.add_(F.linear(unedited, weight.float(), bias))
    return product.flatten(0, 1)


class InFloat32(TorchFunctionMode):
    """This mode runs any module in float32. It converts one operation's tensors at a time, and needs no whole copy.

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
            target, *operands = args
            operands = [_in_type_of(target, operand) for operand in operands]
            return function(target, *operands, **kwargs)
        if self._stored is None and function is F.embedding:
            return self._convert(function(*args, **kwargs))
        args = [self._convert(value) for value in args]
        kwargs = {key: self._convert(value) for key, value in kwargs.items()}
        return function(*args, **kwargs)

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in SIXTEEN_BITS:
            return torch.float32
        if not _is_float_tensor(value):
            return value
        if self._stored is None:
            return at_least_float32(value)
        if isinstance(value, nn.Parameter) and value.ndim > 1:
            value = value.to(self._stored)
        return value.float()


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _in_type_of(target: Tensor, value: Any) -> Any:
    return value.to(target.dtype) if _is_float_tensor(value) else value
