"""Edits: changes to a model's activations, written as values for `interp.sweep` and `interp.generate`.

An `At` says where, and an edit says what the activation there becomes. A variant is one edit, or a list of them.

>>> from interp.edits import At, Scale, Zero
>>> variant = [Zero("1.1"), Scale(At("relations", layer=0, units=1, positions="final"), 2.0)]
>>> variant[0] == Zero(At("z", 1, 1))
True
"""

import copy
import functools
import hashlib
import numbers
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self, TypeAlias

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from interp import limits
from interp.arguments import require_two_arguments
from interp.data.columns import Data, as_table
from interp.data.prompts import PositionsLike, parse_positions
from interp.errors import InterpError, first_line, require_choice, suggest
from interp.models.heads import Head, parse_head

__all__ = ["Add", "Apply", "At", "Edit", "Mean", "Noise", "Patch", "Project", "Restore", "Scale", "Set", "Zero", "each"]


@dataclass(frozen=True, repr=False)
class At:
    """Where in a model: one site, and some of its layers, units and positions.

    Args:
        site: A hook's last name, such as `z`, `q`, `pattern`, `relations`, `symbols`, `resid_pre`, `mlp_out` or `post`;
            or `embed`, the tokens' embeddings.
        layer: One or a list, counted from 0, or from the end if negative. By default all.
        units: One head, relation or neuron, or a list. By default all. Heads have their number in the layer at every
            site, so the first relational head of a DAT with four sensory heads is 4, at `z_relation` too.
        positions: An index, `final`, `all`, a name from the data or the task, or a list of those.

    Example:
        >>> from interp.edits import At
        >>> At("post", 2, [17, 40], positions="final")
        At('post', 2, [17, 40], positions='final')
    """

    site: str
    layer: int | Sequence[int] | None = None
    units: int | Sequence[int] | None = None
    positions: PositionsLike = "all"

    def __post_init__(self) -> None:
        if not isinstance(self.site, str):
            raise InterpError(f"At takes a site's name and a layer, as in At('z', 9), not {self.site!r}.")
        _require_few("layers", self.layer, limits.LAYERS)
        _require_few("units", self.units, limits.VOCABULARY)
        _require_few("positions", self.positions, limits.VARIANTS)
        layers = _indices("layer", self.layer)
        _keep(self, layer=layers[0] if layers and len(layers) == 1 else layers)
        _keep(self, units=_indices("units", self.units))
        _keep(self, positions=parse_positions(self.positions))

    @classmethod
    def of(cls, given: "AtLike", **beside: Any) -> "At":
        """From a head such as `9.6`, which means its output `z`, from text such as `post:2:17@final`, or from a table.

        `beside` are further arguments of `At`, which must not be given twice.
        """
        if isinstance(given, At):
            return given
        parts = dict(given) if isinstance(given, Mapping) else _parse_at(given)
        known = [field.name for field in fields(cls)]
        for key in parts.keys() - set(known):
            raise InterpError(f"at has no key {key!r}.{suggest(key, known)}")
        for key in parts.keys() & beside.keys():
            raise InterpError(f"{given!r} already says the {key}, so leave out the key {key}.")
        if isinstance(given, Mapping) and "site" not in parts | beside:
            raise InterpError("Say where, with the key 'site', or with a head as at.")
        named: dict[str, Any] = {"site": "z"} | parts | beside
        return cls(**named)

    def __repr__(self) -> str:
        def shortest(several: Any) -> object:
            return several if not isinstance(several, tuple) else list(several) if len(several) > 1 else several[0]

        numbers = [self.layer, self.units][: 2 if self.units else int(self.layer is not None)]
        positions = "" if self.positions == ("all",) else f", positions={shortest(self.positions)!r}"
        return f"At({', '.join(map(repr, [self.site, *map(shortest, numbers)]))}{positions})"


AtLike: TypeAlias = At | Head | str | Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """What all edits share. Two edits are equal if they do the same thing at the same place."""

    at: AtLike
    share = 1.0  # how far it goes; see `partly`

    def __post_init__(self) -> None:
        _keep(self, at=At.of(self.at))

    def partly(self, share: float) -> Self:
        """The same edit, with the change that it makes multiplied by a number.

        Args:
            share: 0.5 goes halfway, and 2 twice as far.

        Returns:
            The new edit.
        """
        edit = self.narrowed()
        _keep(edit, share=self.share * float(_array(share, "A share", "one number", (0,))))
        return edit

    @functools.cached_property
    def action(self) -> tuple[object, ...]:
        """What the edit does, wherever that is. Arrays and tables stand here as checksums of their contents."""
        return type(self).__name__, *(_summary(getattr(self, field.name)) for field in fields(self)[1:])

    def narrowed(self, **where: Any) -> Self:
        """The same edit at other layers, units or positions. It shares its values, which are not checked again."""
        edit, at = copy.copy(self), copy.copy(self.at)
        _keep(at, **where)
        _keep(edit, at=at, action=self.action)
        return edit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edit) and (self.at, self.action, self.share) == (other.at, other.action, other.share)

    def __hash__(self) -> int:
        return hash((self.at, self.action))

    def __repr__(self) -> str:
        name, *settings = self.action
        whole = f"{name}({', '.join([repr(self.at), *(str(one) for one in settings if one is not None)])})"
        return whole + f".partly({self.share})" * (self.share != 1)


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

    reference: Data | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference is not None:
            _keep(self, reference=copy.copy(as_table(self.reference)))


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
            fixed order, and a row comes several times if several variants use the function. Random numbers from
            torch, NumPy or `random` follow `seed`, and are the same for a prompt in every variant.

    Example:
        >>> from interp.edits import Apply, At
        >>> edit = Apply(At("mlp_out", 1), lambda x, rows: x.clamp(-1, 1))
    """

    function: Callable[[Tensor, Tensor], Tensor]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_two_arguments(self.function, "Apply takes a function of (x, rows)")


@dataclass(frozen=True, eq=False, repr=False)
class Noise(Edit):
    """Add Gaussian noise to an activation.

    The noise follows `seed`. A prompt gets the same noise in every variant, and a repeat of it in the data gets other.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        std: Its standard deviation.

    Example:
        >>> from interp.edits import At, Noise
        >>> Noise(At("embed", positions="subject"), std=0.3)
        Noise(At('embed', positions='subject'), 0.3)
    """

    std: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _keep(self, std=float(_array(self.std, "std", "one number", (0,))))
        if self.std < 0:
            raise InterpError(f"std must be at least 0, not {self.std}.")


@dataclass(frozen=True, eq=False, repr=False)
class Restore(Edit):
    """Give an activation the value that it has in the same prompt with no edit at all, to undo a sweep's `base` there.

    Args:
        at: An `At`, or a head such as `"9.6"`.

    Example:
        >>> from interp.edits import At, Restore
        >>> edit = Restore(At("resid_post", 1, positions="final"))
    """


@dataclass(frozen=True)
class Each:
    """What `each` gives. It becomes variants once the model and the prompts are known."""

    edit: Edit
    axes: tuple[str, ...]


def each(edit: Edit, *axes: str) -> Each:
    """A variant for each layer, unit or position of an edit. The axes become columns of the sweep's tables.

    Args:
        edit: Its `At` says which layers, units and positions there are.
        *axes: Any of `layer`, `unit` and `position`. A named position stays one cell, however many tokens it has.

    Returns:
        Variants, to give to `interp.sweep`.

    Example:
        >>> import interp
        >>> from interp.edits import At, Zero, each
        >>> table = interp.sweep("dat-tiny", each(Zero(At("z")), "layer", "unit"), prompts=4).table
        >>> len(table.query("rule == 'all' and layer == 1"))
        8
    """
    edits = as_edits(edit)
    for axis in axes:
        require_choice("An axis of each", axis, ("layer", "unit", "position"))
    if len(edits) != 1 or not axes or len(set(axes)) < len(axes):
        raise InterpError("each takes one edit, and then some of layer, unit and position, once each.")
    return Each(edits[0], axes)


Variant: TypeAlias = Edit | Sequence[Edit]
_BY_NAME = {kind.__name__.lower(): kind for kind in (Zero, Scale, Mean, Patch, Set, Add, Project, Noise, Restore)}


def parse_variant(given: object) -> list[Edit] | Each:
    """The one parser of edits. It takes an edit, a table such as TOML holds, that table as text, or a list of those."""
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        try:
            given = tomllib.loads(f"variant = {given}")["variant"]
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InterpError(f"{given[:80]!r} is not an edit in TOML ({first_line(error)}).") from None
    if isinstance(given, Mapping) and "each" in given:
        axes, rest = given["each"], {key: value for key, value in given.items() if key != "each"}
        return each(_parse_edit(rest), *(axes if isinstance(axes, list) else [axes]))
    if isinstance(given, Each):
        return given
    return [_parse_edit(one) for one in (given if isinstance(given, list | tuple) else [given])]


def as_edits(given: object) -> list[Edit]:
    """For where one variant belongs."""
    if isinstance(parsed := parse_variant(given), Each):
        raise InterpError("each makes many variants, and one is wanted here. Give an edit, or a list of edits.")
    return parsed


def _parse_edit(given: object) -> Edit:
    if isinstance(given, Edit) and type(given) is not Edit:
        return given
    if not isinstance(given, Mapping):
        raise InterpError(f"A variant is an edit or a list of edits, such as Zero('9.6'), not {given!r:.80}.")
    if "edit" not in given:
        raise InterpError('Write an edit as { edit = "zero", at = "9.6" }, and put a name that has a dot in quotes.')
    settings, of_at = dict(given), [field.name for field in fields(At)]
    require_choice("edit", name := str(settings.pop("edit")).lower(), _BY_NAME)
    beside = {key: settings.pop(key) for key in of_at if key in settings}
    own = {field.name: field.default is MISSING for field in fields(_BY_NAME[name])}
    for key in settings.keys() - own.keys():
        raise InterpError(f"{name} has no key {key!r}.{suggest(key, [*own, *of_at, 'each'])}")
    settings["at"] = At.of(settings.get("at", {}), **beside)
    for key in (key for key, required in own.items() if required and key not in settings):
        raise InterpError(f"{name} needs the key {key!r}.")
    return _BY_NAME[name](**settings)


def _parse_at(given: object) -> dict[str, Any]:
    """The arguments of `At` that a text gives: `layer.head` or `site:layer:unit`, and then `@positions`."""
    where, at, positions = given.partition("@") if isinstance(given, str) else (given, "", "")
    parts: dict[str, Any] = {"positions": positions} if at else {}
    numbers = r"(?::(all|-?\d{1,9}(?:,-?\d{1,9})*))?"
    if not (isinstance(where, str) and (match := re.fullmatch(rf"\s*([A-Za-z][\w.]*){numbers}{numbers}\s*", where))):
        return parts | dict(zip(("layer", "units"), parse_head(where), strict=True))
    for key, text in zip(("layer", "units"), match.groups()[1:], strict=True):
        parts |= {key: text if text == "all" else list(map(int, text.split(",")))} if text else {}
    return parts | {"site": match[1]}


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


def _require_few(name: str, indices: object, most: int) -> None:
    """Refuse a huge range before it is spelled out."""
    if isinstance(indices, range) and indices[most:]:
        raise InterpError(f"{indices} has more than the limit of {most:,} {name}. Give fewer, or leave it out for all.")


def _indices(name: str, argument: Any) -> tuple[int, ...] | None:
    if isinstance(argument, range) and argument:
        return tuple(argument)
    listed = argument.tolist() if hasattr(argument, "tolist") else argument
    if listed is None or (isinstance(listed, str) and listed == "all"):
        return None
    listed = tuple(listed) if isinstance(listed, Iterable) else (listed,)
    kinds = set(map(type, listed))
    if not listed or bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
        raise InterpError(f"{name} must be a whole number, a list of them, or None for all, not {argument!r:.200}.")
    return tuple(map(int, listed))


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
