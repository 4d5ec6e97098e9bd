"""Keeping torch's global settings from changing the numbers of a call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


@contextmanager
def standard_arithmetic() -> Iterator[None]:
    """Run a block with torch's own defaults: no autocast, full float32 products, new tensors in float32 on the CPU.

    A model's own type and device then decide its numbers alone, and those are what a manifest records.
    """
    torch = sys.modules.get("torch")  # without it there is nothing to undo, and importing it takes seconds
    with ExitStack() as restore:
        if torch is not None:
            _turn_autocast_off(torch, restore)
            _reset_tensor_defaults(torch, restore)
            _multiply_in_full(torch, restore)
        yield


def _turn_autocast_off(torch: Any, restore: ExitStack) -> None:
    for device in ("cpu", "cuda", "mps"):
        if torch.is_autocast_enabled(device):
            restore.enter_context(torch.autocast(device, enabled=False))


def _reset_tensor_defaults(torch: Any, restore: ExitStack) -> None:
    if torch.get_default_dtype() != torch.float32:
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
    if torch.get_default_device().type != "cpu":
        restore.enter_context(torch.device("cpu"))


def _multiply_in_full(torch: Any, restore: ExitStack) -> None:
    """Stop torch from rounding the inputs of float32 matrix products, until `restore` closes.

    Torch has an older switch for that, and a newer one with several levels. It raises if one switch is read after the
    other was set.
    """
    backends = torch.backends
    matmul_levels = (backends.cuda.matmul, backends.mkldnn.matmul)
    if all(level.fp32_precision in ("none", "ieee") for level in matmul_levels):
        return
    older_setting = None
    with suppress(RuntimeError):
        older_setting = torch.get_float32_matmul_precision()
    # A level that is not set reads as the one above it, so its own value shows only once those are cleared.
    _clear(backends, restore)
    _clear(backends.cudnn, restore)  # which is the level of all of CUDA
    # The attribute of this level writes to the top one, so only `flags` can clear it.
    restore.enter_context(backends.mkldnn.flags(None, None, None, fp32_precision="none"))
    for level in matmul_levels:
        _clear(level, restore)
    if older_setting:
        restore.callback(torch.set_float32_matmul_precision, older_setting)
        torch.set_float32_matmul_precision("highest")


def _clear(level: Any, restore: ExitStack) -> None:
    restore.callback(setattr, level, "fp32_precision", level.fp32_precision)
    level.fp32_precision = "none"
