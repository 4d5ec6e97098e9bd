"""Edits: changes to a model's activations, written as values for `interp.sweep` and `interp.generate`.

An `At` says where, and an edit says what the activation there becomes. A variant is one edit, or a list of them.

>>> from interp.edits import At, Scale, Zero
>>> variant = [Zero("1.1"), Scale(At("relations", layer=0, units=1, positions="final"), 2.0)]
>>> variant[0] == Zero(At("z", 1, 1))
True
"""

import functools
import hashlib
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from interp.data.prompts import PositionsLike, parse_positions
from interp.errors import InterpError
from interp.io.records import Table
from interp.models.heads import Head, parse_head

__all__ = ["Add", "Apply", "At", "Edit", "Mean", "Patch", "Project", "Scale", "Set", "Zero"]


@dataclass(frozen=True, repr=False)
class At:
    """A place in a model: one site of one layer, and some of its units and positions.

    Args:
        site: A hook's last name, such as `z`, `q`, `pattern`, `relations`, `symbols`, `resid_pre`, `mlp_out` or `post`.
        layer: Counted from 0, or from the end if negative.
        units: One head, relation or neuron, or a list. By default all. Heads have their number in the layer at every
            site, so the first relational head of a DAT with four sensory heads is 4, at `z_relation` too.
        positions: An index, `final`, `all`, a name from the data or the task, or a list of those.

    Example:
        >>> from interp.edits import At
        >>> At("post", 2, [17, 40], positions="final")
        At('post', 2, [17, 40], positions='final')
    """

    site: str
    layer: int
    units: int | Sequence[int] | None = None
    positions: PositionsLike = "all"

    def __post_init__(self) -> None:
        units: Any = self.units.tolist() if hasattr(self.units, "tolist") else self.units  # type: ignore[union-attr]
        if isinstance(units, str) and units == "all":
            units = None
        if units is not None:
            units = tuple(units) if isinstance(units, Iterable) else (units,)
        if not isinstance(self.site, str) or not _is_index(self.layer):
            raise InterpError(
                f"At takes a site's name and a layer, as in At('z', 9), not {self.site!r}, {self.layer!r}."
            )
        if units is not None and not (units and all(map(_is_index, units))):
            raise InterpError(f"units must be a whole number, a list of them, or None for all, not {self.units!r}.")
        _keep(self, layer=int(self.layer), units=units and tuple(map(int, units)))
        _keep(self, positions=parse_positions(self.positions))

    @classmethod
    def of(cls, place: "AtLike") -> "At":
        """From a head such as `9.6`, which means its output `z`, or from text such as `post:2:17@final`."""
        if isinstance(place, At):
            return place
        if isinstance(place, str) and (match := re.fullmatch(r"([\w.]+):(-?\d{1,9})(?::(\d{1,9}))?(?:@(.+))?", place)):
            return cls(match[1], int(match[2]), match[3] and int(match[3]), match[4] or "all")  # type: ignore[arg-type]
        return cls("z", *parse_head(place))

    def __repr__(self) -> str:
        def shortest(several: Any) -> object:
            return list(several) if len(several) > 1 else several[0]

        units = f", {shortest(self.units)}" if self.units else ""
        positions = "" if self.positions == ("all",) else f", positions={shortest(self.positions)!r}"
        return f"At({self.site!r}, {self.layer}{units}{positions})"


AtLike: TypeAlias = At | Head | str


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """What all edits share. Two edits are equal if they do the same thing at the same place."""

    at: AtLike

    def __post_init__(self) -> None:
        _keep(self, at=At.of(self.at))

    @functools.cached_property
    def action(self) -> tuple[object, ...]:
        """What the edit does, wherever that is. Arrays and tables stand here as checksums of their contents."""
        return type(self).__name__, *(_summary(getattr(self, each.name)) for each in fields(self)[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edit) and (self.at, self.action) == (other.at, other.action)

    def __hash__(self) -> int:
        return hash((self.at, self.action))

    def __repr__(self) -> str:
        name, *settings = self.action
        return f"{name}({', '.join([repr(self.at), *(str(each) for each in settings if each is not None)])})"


@dataclass(frozen=True, eq=False, repr=False)
class Zero(Edit):
    """Set an activation to zero.

    Args:
        at: An `At`, or a head such as `"9.6"`.

    Example:
        >>> from interp.edits import Zero
        >>> Zero("9.6")
        Zero(At('z', 9, 6))
    """


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Edit):
    """Multiply an activation by a number.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        factor: Above 1 amplifies, and below 1 weakens.

    Example:
        >>> from interp.edits import Scale
        >>> Scale("9.6", 2)
        Scale(At('z', 9, 6), 2.0)
    """

    factor: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _keep(self, factor=float(_array(self.factor, "A factor", "one number", (0,))))


@dataclass(frozen=True, eq=False, repr=False)
class Mean(Edit):
    """Replace an activation with its mean over other prompts, taken at each position apart.

    At `all` positions, and at sites that have a value for each key, only prompts of the same length are averaged.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        reference: The prompts to average over: a list of texts, a DataFrame or a file. By default the data's donors,
            or its prompts if it has no donors.

    Example:
        >>> from interp.edits import At, Mean
        >>> edit = Mean(At("z", 1, 1, positions="final"), reference=["la^li^", "bo^bu^"])
    """

    reference: Table | Sequence[Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.reference, pd.DataFrame):
            _keep(self, reference=self.reference.copy())
        elif isinstance(self.reference, list | pd.Series):
            _keep(self, reference=tuple(self.reference))


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Edit):
    """Replace an activation with the one that the prompt's donor has at the same place.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        basis: Directions [rank, width]. Only the part of the activation that lies in their span is replaced.

    Example:
        >>> from interp.edits import At, Patch
        >>> Patch(At("resid_pre", 1, positions="S2"))
        Patch(At('resid_pre', 1, positions='S2'))
    """

    basis: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _keep(self, basis=None if self.basis is None else _basis(self.basis))


@dataclass(frozen=True, eq=False, repr=False)
class Project(Edit):
    """Remove a subspace from an activation.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        basis: Directions [rank, width] that span the subspace. They need not be orthogonal, or of unit length.

    Example:
        >>> import torch
        >>> from interp.edits import At, Project
        >>> edit = Project(At("resid_post", 1), torch.eye(64)[:2])
    """

    basis: ArrayLike

    def __post_init__(self) -> None:
        super().__post_init__()
        _keep(self, basis=_basis(self.basis))


@dataclass(frozen=True, eq=False, repr=False)
class _WithValue(Edit):
    value: ArrayLike

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = "a number, [width], [prompt, width] or [prompt, position, unit, width]"
        _keep(self, value=_array(self.value, "A value", shapes, (0, 1, 2, 4)))


@dataclass(frozen=True, eq=False, repr=False)
class Set(_WithValue):
    """Replace an activation with a value.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        value: A number; a vector [width]; one for each prompt, [prompt, width]; or [prompt, position, unit, width], as
            `interp.activations` gives, where any axis but the last may have size 1. A neuron's width is 1.

    Example:
        >>> from interp.edits import At, Set
        >>> Set(At("post", 0, 17), 5.0)
        Set(At('post', 0, 17), 5.0)
    """


@dataclass(frozen=True, eq=False, repr=False)
class Add(_WithValue):
    """Add a value to an activation, which steers the model.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        value: As for `Set`.

    Example:
        >>> import torch
        >>> from interp.edits import Add, At
        >>> edit = Add(At("resid_post", 1, positions="final"), torch.ones(64))
    """


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Edit):
    """Pass an activation through your own function, such as a sparse autoencoder.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        function: Called as `function(x, rows)`, and returns a tensor shaped like `x`, which is
            [n, position, unit, width]. `rows` [n] gives each line's row in the data. Lines come in batches, in no
            fixed order, and a row comes several times if several variants use the function.

    Example:
        >>> from interp.edits import Apply, At
        >>> edit = Apply(At("mlp_out", 1), lambda x, rows: x.clamp(-1, 1))
    """

    function: Callable[[Tensor, Tensor], Tensor]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise InterpError(f"Apply takes a function of (x, rows), not {type(self.function).__name__}.")


@dataclass(frozen=True)
class _Function:
    """Stands for a function, which equals only itself, and prints without its address."""

    address: int
    name: str

    def __str__(self) -> str:
        return self.name


def _summary(setting: object) -> object:
    if callable(setting):
        return _Function(id(setting), getattr(setting, "__name__", type(setting).__name__))
    if isinstance(setting, Tensor):
        digest = hashlib.sha256(setting.numpy().tobytes()).hexdigest()[:16]
        return f"<{list(setting.shape)} {digest}>" if setting.ndim else float(setting)
    if isinstance(setting, pd.DataFrame | tuple):
        text = setting.to_csv(index=False) if isinstance(setting, pd.DataFrame) else repr(setting)
        return f"<{len(setting)} prompts {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    return setting if isinstance(setting, float | None) else str(setting)


def _keep(frozen: object, /, **checked: object) -> None:
    """Store the checked form of some fields in a frozen dataclass."""
    vars(frozen).update(checked)


def _is_index(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _array(given: Any, what: str, shapes: str, dimensions: Sequence[int]) -> Tensor:
    """A copy on the CPU, so that the edit does not change when the caller's array does."""
    try:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
            given = torch.stack(list(given))
        array = (
            given.detach().cpu().double().clone()
            if isinstance(given, Tensor)
            else torch.tensor(given, dtype=torch.float64)
        )
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"{what} must be {shapes}, not {type(given).__name__}.") from None
    if array.ndim not in dimensions or not array.numel():
        raise InterpError(f"{what} must be {shapes}, and this one has the shape {list(array.shape)}.")
    if not array.isfinite().all():
        raise InterpError(f"{what} must be finite, and this one holds NaN or infinity.")
    return array


def _basis(given: ArrayLike) -> Tensor:
    basis = _array(given, "A basis", "[rank, width]", (1, 2))
    if not basis.any():
        raise InterpError("A basis of zeros spans nothing. Give at least one direction.")
    return torch.atleast_2d(basis)
