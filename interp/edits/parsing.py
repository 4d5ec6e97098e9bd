"""Variants: grids of one edit, and edits as the tables that TOML holds."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from torch import Tensor

from interp.edits.kinds import Add, Block, Edit, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.edits.places import At
from interp.edits.settings import Learn
from interp.errors import InterpError, first_line, require_choice, suggest

_AXES = ("layer", "unit", "position", "key", "source_layer")
_KINDS = (Zero, Scale, Mean, Patch, Set, Add, Project, Noise, Restore, Block)
_BY_NAME = {kind.__name__.lower(): kind for kind in _KINDS}


@dataclass(frozen=True)
class Each:
    """An edit with the axes along which `each` varies it. It becomes variants once model and prompts are known."""

    edit: Edit
    axes: tuple[str, ...]


def each(edit: Edit, *axes: str) -> Each:
    """Make a variant for each layer, unit, position or key of an edit.

    The axes become columns of the sweep's tables. A cell of the grid that cannot exist is left out: a key that comes
    after its query, a query whose every key would be blocked, or the start of a path that comes after its receivers.

    Args:
        edit: Its `At` says which layers, units and positions there are.
        *axes: Any of `layer`, `unit`, `position`, `key`, and for a `Patch` that has a source, `source_layer`. A named
            position stays one cell, however many tokens it has.

    Returns:
        Variants, to give to `interp.sweep`.

    Example:
        >>> import interp
        >>> from interp.edits import At, Zero, each
        >>> table = interp.sweep("dat-tiny", each(Zero(At("z")), "layer", "unit"), prompts=4).table
        >>> len(table.query("rule == 'all' and layer == 1"))
        8
    """
    for axis in axes:
        require_choice("An axis of each", axis, _AXES)
    edits = as_edits(edit)
    if len(edits) != 1 or not axes or len(set(axes)) < len(axes):
        raise InterpError("each takes one edit, and then some of layer, unit, position and key, once each.")
    (repeated,) = edits
    if "source_layer" in axes and (not isinstance(repeated, Patch) or repeated.source is None):
        raise InterpError('The axis source_layer needs a patch with a source, such as source=At("resid_post").')
    return Each(repeated, axes)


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
    for key in ("value", "basis"):
        if isinstance(settings.get(key), Mapping):
            settings[key] = _parse_learn(settings[key])
    return kind(**settings)


def _parse_learn(table: Mapping[str, Any]) -> Learn:
    if list(table) != ["learn"]:
        raise InterpError(f"Write what is to be learned with its rank, as {{ learn = 1 }}, not {dict(table)!r:.80}.")
    return Learn(table["learn"])


def edit_as_table(edit: Edit) -> dict[str, Any]:
    """Write an edit as the table from which `parse_variant` would make it, apart from its share."""
    if type(edit) not in _KINDS:
        raise InterpError(f"{edit} cannot be saved, since it holds a function.")
    settings = {field.name: getattr(edit, field.name) for field in fields(edit)}
    table = {name: _as_plain(edit, setting) for name, setting in settings.items() if setting is not None}
    return {"edit": type(edit).__name__.lower(), **table}


def _as_plain(edit: Edit, setting: Any) -> Any:
    """Turn one of an edit's settings into texts, numbers, lists and tables."""
    if isinstance(setting, At):
        return {name: value for name, value in vars(setting).items() if value is not None}
    if isinstance(setting, Learn):
        return {"learn": setting.rank}
    if isinstance(setting, Tensor):
        return setting.tolist()
    if isinstance(setting, os.PathLike):
        return os.fspath(setting)
    if isinstance(setting, tuple):
        return [_as_plain(edit, member) for member in setting]
    if not isinstance(setting, str | float):
        raise InterpError(f"{edit} cannot be saved, since it holds a table or a model. Give that by its path or name.")
    return setting
