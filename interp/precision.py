"""Keeping torch's global settings from changing the numbers of a call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


@contextmanager
def standard_arithmetic() -> Iterator[None]:
    """Torch as it starts: no autocast, float32 products in full, and new tensors in float32 on the CPU.

    A model's own type and device then decide its numbers alone, and those are what a manifest records.
    """
    torch = sys.modules.get("torch")  # without it there is nothing to undo, and importing it takes seconds
    with ExitStack() as restore:
        if torch is not None:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                restore.enter_context(torch.autocast(device, enabled=False))
            if torch.get_default_dtype() != torch.float32:
                restore.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
            if torch.get_default_device().type != "cpu":
                restore.enter_context(torch.device("cpu"))
            _multiply_in_full(torch, restore)
        yield


def _multiply_in_full(torch: Any, restore: ExitStack) -> None:
    """Torch has an older and a newer switch for rounded products, and raises if one is read after the other was set."""
    backends = torch.backends
    products = backends.cuda.matmul, backends.mkldnn.matmul
    if all(level.fp32_precision in ("none", "ieee") for level in products):
        return
    older = None
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    # A level that is not set reads as the one above it, so its own value shows only once those are cleared.
    _clear(backends, restore)
    _clear(backends.cudnn, restore)  # which is the level of all of CUDA
    # The attribute of this level writes to the top one, so only `flags` can clear it.
    restore.enter_context(backends.mkldnn.flags(None, None, None, fp32_precision="none"))
    for level in products:
        _clear(level, restore)
    if older:
        restore.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("highest")


def _clear(level: Any, restore: ExitStack) -> None:
    restore.callback(setattr, level, "fp32_precision", level.fp32_precision)
    level.fp32_precision = "none"
