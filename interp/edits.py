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

_NUMBERS = r"(?::(all|-?\d{1,9}(?:,-?\d{1,9})*))?"  # such as :2 or :17,40, which may be left out
_SITE_LAYER_UNITS = re.compile(rf"\s*([A-Za-z][\w.]*){_NUMBERS}{_NUMBERS}\s*")


@dataclass(frozen=True, repr=False)
class At:
    """A place in a model: one site, and some of its layers, units and positions.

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
        """Make an `At` from a head such as `9.6`, from text such as `post:2:17@final`, or from a table of arguments.

        A head means its output, `z`. `beside` are further arguments of `At`, which must not be given twice.
        """
        if isinstance(given, At):
            return given
        parts = dict(given) if isinstance(given, Mapping) else _parse_at(given)
        known = [field.name for field in fields(cls)]
        for key in parts:
            if key not in known:
                raise InterpError(f"at has no key {key!r}.{suggest(key, known)}")
        for key in parts:
            if key in beside:
                raise InterpError(f"{given!r} already says the {key}, so leave out the key {key}.")
        arguments = parts | beside
        if isinstance(given, Mapping) and "site" not in arguments:
            raise InterpError("Say where, with the key 'site', or with a head as at.")
        arguments.setdefault("site", "z")
        return cls(**arguments)

    def __repr__(self) -> str:
        arguments = [repr(self.site)]
        if self.layer is not None or self.units:
            arguments.append(_shortest_repr(self.layer))
        if self.units:
            arguments.append(_shortest_repr(self.units))
        if self.positions != ("all",):
            arguments.append(f"positions={_shortest_repr(self.positions)}")
        return f"At({', '.join(arguments)})"


AtLike: TypeAlias = At | Head | str | Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """The base class of all edits. Two edits are equal if they do the same thing at the same place."""

    at: AtLike
    share = 1.0  # how far it goes; see `partly`

    def __post_init__(self) -> None:
        _keep(self, at=At.of(self.at))

    def partly(self, share: float) -> Self:
        """Return the same edit, with the change that it makes multiplied by a number.

        Args:
            share: 0.5 goes halfway, and 2 twice as far.

        Returns:
            The new edit.
        """
        edit = self.narrowed()
        _keep(edit, share=self.share * _number(share, "A share"))
        return edit

    @functools.cached_property
    def action(self) -> tuple[object, ...]:
        """What the edit does, wherever that is. Arrays and tables stand here as checksums of their contents."""
        settings = [getattr(self, field.name) for field in fields(self) if field.name != "at"]
        return type(self).__name__, *map(_summary, settings)

    def narrowed(self, **where: Any) -> Self:
        """Return the same edit at other layers, units or positions. It shares its values, which are not rechecked."""
        at = copy.copy(self.at)
        _keep(at, **where)
        edit = copy.copy(self)
        _keep(edit, at=at, action=self.action)
        return edit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edit) and (self.at, self.action, self.share) == (other.at, other.action, other.share)

    def __hash__(self) -> int:
        return hash((self.at, self.action))

    def __repr__(self) -> str:
        name, *settings = self.action
        arguments = [repr(self.at)]
        arguments += [str(setting) for setting in settings if setting is not None]
        call = f"{name}({', '.join(arguments)})"
        return call if self.share == 1 else f"{call}.partly({self.share})"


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
        _keep(self, factor=_number(self.factor, "A factor"))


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
        if self.basis is not None:
            _keep(self, basis=_basis(self.basis))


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

    The noise follows `seed`. A prompt gets the same noise in every variant. If the data repeats a prompt, the repeat
    gets other noise.

    Args:
        at: An `At`, or a head such as `"9.6"`.
        std: The noise's standard deviation.

    Example:
        >>> from interp.edits import At, Noise
        >>> Noise(At("embed", positions="subject"), std=0.3)
        Noise(At('embed', positions='subject'), 0.3)
    """

    std: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _keep(self, std=_number(self.std, "std"))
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
    """An edit with the axes along which `each` varies it. It becomes variants once model and prompts are known."""

    edit: Edit
    axes: tuple[str, ...]


def each(edit: Edit, *axes: str) -> Each:
    """Make a variant for each layer, unit or position of an edit. The axes become columns of the sweep's tables.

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
    """Read an edit, a table such as TOML holds, that table as text, or a list of those. All edits are parsed here."""
    variant = given
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        variant = _parse_toml(given)
    if isinstance(variant, Each):
        return variant
    if isinstance(variant, Mapping) and "each" in variant:
        table = dict(variant)
        axes = table.pop("each")
        if not isinstance(axes, list):
            axes = [axes]
        return each(_parse_edit(table), *axes)
    edits = variant if isinstance(variant, list | tuple) else [variant]
    return [_parse_edit(edit) for edit in edits]


def as_edits(given: object) -> list[Edit]:
    """Read the edits of a single variant, and refuse the many variants that `each` makes."""
    parsed = parse_variant(given)
    if isinstance(parsed, Each):
        raise InterpError("each makes many variants, and one is wanted here. Give an edit, or a list of edits.")
    return parsed


def _parse_toml(text: str) -> object:
    try:
        return tomllib.loads(f"variant = {text}")["variant"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InterpError(f"{text[:80]!r} is not an edit in TOML ({first_line(error)}).") from None


def _parse_edit(edit: object) -> Edit:
    if isinstance(edit, Edit) and type(edit) is not Edit:
        return edit
    if not isinstance(edit, Mapping):
        raise InterpError(f"A variant is an edit or a list of edits, such as Zero('9.6'), not {edit!r:.80}.")
    if "edit" not in edit:
        raise InterpError('Write an edit as { edit = "zero", at = "9.6" }, and put a name that has a dot in quotes.')
    return _edit_from_table(edit)


def _edit_from_table(table: Mapping[str, Any]) -> Edit:
    """Build the edit that the key `edit` names. The other keys are its arguments, or those of its `At`."""
    settings = dict(table)
    name = str(settings.pop("edit")).lower()
    require_choice("edit", name, _BY_NAME)
    kind = _BY_NAME[name]

    at_keys = [field.name for field in fields(At)]
    at_settings = {key: settings.pop(key) for key in at_keys if key in settings}
    edit_keys = [field.name for field in fields(kind)]
    for key in settings:
        if key not in edit_keys:
            raise InterpError(f"{name} has no key {key!r}.{suggest(key, [*edit_keys, *at_keys, 'each'])}")
    settings["at"] = At.of(settings.get("at", {}), **at_settings)
    for field in fields(kind):
        if field.default is MISSING and field.name not in settings:
            raise InterpError(f"{name} needs the key {field.name!r}.")
    return kind(**settings)


def _parse_at(place: object) -> dict[str, Any]:
    """Return the arguments of `At` that a head or a text gives: `layer.head` or `site:layer:unit`, and `@positions`."""
    parts: dict[str, Any] = {}
    if isinstance(place, str) and "@" in place:
        place, parts["positions"] = place.split("@", 1)
    match = _SITE_LAYER_UNITS.fullmatch(place) if isinstance(place, str) else None
    if not match:
        parts["layer"], parts["units"] = parse_head(place)
        return parts
    parts["site"], layers, units = match.groups()
    if layers:
        parts["layer"] = _parse_numbers(layers)
    if units:
        parts["units"] = _parse_numbers(units)
    return parts


def _parse_numbers(text: str) -> str | list[int]:
    return text if text == "all" else [int(number) for number in text.split(",")]


def _shortest_repr(value: object) -> str:
    """Write a field of `At` as a user would: a tuple as a list, or as its only member."""
    if not isinstance(value, tuple):
        return repr(value)
    return repr(list(value) if len(value) > 1 else value[0])


@dataclass(frozen=True)
class _Function:
    """Stands for a function, which equals only itself, and prints without its address."""

    address: int
    name: str

    def __str__(self) -> str:
        return self.name


def _summary(setting: object) -> object:
    """Return a stand-in for one of an edit's settings, which can be compared, hashed and printed."""
    if callable(setting):
        name = getattr(setting, "__name__", type(setting).__name__)
        return _Function(id(setting), name)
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


def _keep(frozen: object, /, **checked: object) -> None:
    """Store the checked form of some fields in a frozen dataclass."""
    vars(frozen).update(checked)


def _require_few(name: str, indices: object, most: int) -> None:
    """Refuse a huge range before it is spelled out."""
    if isinstance(indices, range) and indices[most:]:
        raise InterpError(f"{indices} has more than the limit of {most:,} {name}. Give fewer, or leave it out for all.")


def _indices(name: str, argument: Any) -> tuple[int, ...] | None:
    """Return the layers or units as a tuple, or None for all of them."""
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


def _number(value: object, what: str) -> float:
    return float(_array(value, what, "one number", dimensions=(0,)))


def _array(values: Any, what: str, shapes: str, dimensions: Sequence[int]) -> Tensor:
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


def _basis(directions: ArrayLike) -> Tensor:
    basis = _array(directions, "A basis", "[rank, width]", dimensions=(1, 2))
    if not basis.any():
        raise InterpError("A basis of zeros spans nothing. Give at least one direction.")
    return torch.atleast_2d(basis)
