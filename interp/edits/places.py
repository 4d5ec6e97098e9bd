"""`At`, which says where in a model an edit is made or an activation is read."""

import copy
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from interp import limits
from interp.data.prompts import PositionsLike, parse_positions
from interp.edits.settings import keep
from interp.errors import InterpError, suggest
from interp.models.heads import Head, parse_head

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
        keys: The tokens that are attended to, at a site that has a value for each key: `pattern`, `attn_scores` or
            `relations`. They are written as `positions` are, which there are the tokens that attend. By default all.

    Example:
        >>> from interp.edits import At
        >>> At("post", 2, [17, 40], positions="final")
        At('post', 2, [17, 40], positions='final')
    """

    site: str
    layer: int | Sequence[int] | None = None
    units: int | Sequence[int] | None = None
    positions: PositionsLike = "all"
    keys: PositionsLike | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.site, str):
            raise InterpError(f"At takes a site's name and a layer, as in At('z', 9), not {self.site!r}.")
        _require_few("layers", self.layer, limits.LAYERS)
        _require_few("units", self.units, limits.VOCABULARY)
        _require_few("positions", self.positions, limits.VARIANTS)
        layers = _indices("layer", self.layer)
        keep(self, layer=layers[0] if layers and len(layers) == 1 else layers)
        keep(self, units=_indices("units", self.units))
        keep(self, positions=parse_positions(self.positions))
        if self.keys is not None:
            _require_few("keys", self.keys, limits.VARIANTS)
            keep(self, keys=parse_positions(self.keys))

    def narrowed(self, **where: Any) -> "At":
        """Return the same place with other layers, units, positions or keys, which are not checked again."""
        at = copy.copy(self)
        keep(at, **where)
        return at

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
        if self.keys is not None:
            arguments.append(f"keys={_shortest_repr(self.keys)}")
        return f"At({', '.join(arguments)})"


AtLike: TypeAlias = At | Head | str | Mapping[str, Any]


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
