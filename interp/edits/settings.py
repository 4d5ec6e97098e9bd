"""Checking the numbers and arrays that an edit is given, and summing them up so that edits can be compared."""

import hashlib
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from interp.errors import InterpError
from interp.models.model import HookedModel


@dataclass(frozen=True)
class Learn:
    """Stands for the part of an edit that `interp.fit` learns: the value of `Add` or `Set`, or a basis.

    Args:
        rank: For the basis of `Patch` or `Project`, how many directions it has.

    Example:
        >>> from interp.edits import Add, At, Learn
        >>> Add(At("resid_post", 1), Learn())
        Add(At('resid_post', 1), Learn(rank=1))
    """

    rank: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.rank, bool) or not isinstance(self.rank, numbers.Integral) or self.rank < 1:
            raise InterpError(f"rank must be a whole number of at least 1, not {self.rank!r}.")
        keep(self, rank=int(self.rank))


@dataclass(frozen=True)
class _ByAddress:
    """Stands for a function or a model, which equals only itself, and prints without its address."""

    address: int
    name: str

    def __str__(self) -> str:
        return self.name


def summary(setting: object) -> object:
    """Return a stand-in for one of an edit's settings, which can be compared, hashed and printed."""
    if isinstance(setting, HookedModel):
        return _ByAddress(id(setting), setting.origin.name)
    if callable(setting):
        name = getattr(setting, "__name__", type(setting).__name__)
        return _ByAddress(id(setting), name)
    if isinstance(setting, Tensor):
        if setting.ndim == 0:
            return float(setting)
        return f"<{list(setting.shape)} {_checksum(setting.numpy().tobytes())}>"
    if isinstance(setting, pd.DataFrame | tuple):
        text = setting.to_csv(index=False) if isinstance(setting, pd.DataFrame) else repr(setting)
        return f"<{len(setting)} prompts {_checksum(text.encode())}>"
    return setting if isinstance(setting, float | None) else str(setting)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def keep(frozen: object, /, **checked: object) -> None:
    """Store the checked form of some fields in a frozen dataclass."""
    vars(frozen).update(checked)


def as_number(value: object, what: str) -> float:
    return float(as_array(value, what, "one number", dimensions=(0,)))


def as_array(values: Any, what: str, shapes: str, dimensions: Sequence[int]) -> Tensor:
    """Return a checked copy on the CPU, so that the edit does not change when the caller's array does.

    `dimensions` are the numbers of axes that it may have. `what` and `shapes` describe it in messages.
    """
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        if isinstance(values, Tensor):
            array = values.detach().cpu().double().clone()
        else:
            array = torch.tensor(values, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"{what} must be {shapes}, not {type(values).__name__}.") from None
    if array.ndim not in dimensions or not array.numel():
        raise InterpError(f"{what} must be {shapes}, and this one has the shape {list(array.shape)}.")
    if not array.isfinite().all():
        raise InterpError(f"{what} must be finite, and this one holds NaN or infinity.")
    return array


def as_basis(directions: ArrayLike | Learn) -> Tensor | Learn:
    if isinstance(directions, Learn):
        return directions
    basis = as_array(directions, "A basis", "[rank, width] or [rank, position, unit, width]", dimensions=(1, 2, 4))
    if not basis.any():
        raise InterpError("A basis of zeros spans nothing. Give at least one direction.")
    return torch.atleast_2d(basis)
