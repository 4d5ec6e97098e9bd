"""Naming a user's variants, and placing each on the axes of their sweep."""

import math
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import pandas as pd

from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import At, Each, Edit, Variant, parse_variant
from interp.engine.experiment import Experiment
from interp.engine.features import active_features
from interp.engine.grids import axis_values, expand
from interp.engine.targets import is_of_features, targets_of
from interp.errors import InterpError
from interp.metrics import Metric
from interp.models.model import HookedModel
from interp.results.session import as_list
from interp.stats import NO_INTERVAL

BASELINE = "baseline"
Variants: TypeAlias = Edit | Each | Mapping[Any, Variant | Each] | Sequence[Variant | Each | str]
# The columns of a sweep's tables that are not axes.
_TAKEN = [
    *"model stack step run entry variant edits rule metric method set donor_set trial".split(),
    *"fit fitted token key_token unit_is".split(),
    *"n clusters baseline p p_fwer significant half_from".split(),
    *(f"{name}{end}" for name in ("value", "effect", "effect_normalised") for end in ("", "_low", "_high")),
    NO_INTERVAL,
]
TOKEN_OF_AXIS = {"position": "token", "key": "key_token"}
_KINDS_OF_UNIT = ("head", "relation", "neuron", "expert", "feature")


class Entry(NamedTuple):
    """One of the variants that a user gave, or a grid of them that `each` made."""

    name: str  # empty where its place on the axes names it
    place: dict[str, Any]  # its value on each axis
    edits: list[Edit] | Each


def name_variants(variants: Variants, axes: str | Sequence[str] | None) -> list[Entry]:
    """Parse the arguments `variants` and `axes` of a sweep."""
    axis_names = _axis_names(axes)
    if isinstance(variants, Mapping):
        entries = [_entry_of_key(key, variant, axis_names) for key, variant in variants.items()]
    elif axis_names:
        raise InterpError("axes names the parts of keys, so variants must be a dictionary. each names its own axes.")
    else:
        entries = [_entry_named_after_its_edits(variant) for variant in as_list(variants)]
    if not entries:
        raise InterpError("There are no variants. Give some, such as {'without 9.6': Zero('9.6')}.")
    for axes_of_grid in {getattr(entry.edits, "axes", ()) for entry in entries}:
        _require_free_names([*axis_names, *axes_of_grid])
    return entries


def _axis_names(axes: str | Sequence[str] | None) -> list[str]:
    if axes is None:
        return []
    return [name.strip() for text in as_list(axes) for name in text.split(",")]


def _require_free_names(axes: Sequence[str]) -> None:
    for name in axes:
        if not name or name in _TAKEN or axes.count(name) > 1:
            raise InterpError(f"The axis {name!r} has the name of another column. Choose another.")


def _entry_named_after_its_edits(variant: object) -> Entry:
    edits = parse_variant(variant)
    return Entry("" if isinstance(edits, Each) else _describe(edits), {}, edits)


def _entry_of_key(key: Any, variant: object, axes: Sequence[str]) -> Entry:
    try:
        edits = parse_variant(variant)
    except InterpError as error:
        raise InterpError(f"In the variant {key!r}: {error}") from None
    if not axes and isinstance(edits, Each):  # the names of grids make a further axis
        return Entry("", {"name": str(key)}, edits)
    if not axes:
        return Entry(str(key), {}, edits)
    parts = key if isinstance(key, tuple) else (key,)
    if len(parts) != len(axes):
        raise InterpError(f"The key {key!r} has {len(parts)} parts, and axes names {len(axes)}: {', '.join(axes)}.")
    return Entry("", dict(zip(axes, map(_plain_number, parts), strict=True)), edits)


def _plain_number(value: Any) -> Any:
    """Turn a scalar of NumPy or torch into Python's, and leave anything else as it is."""
    return value.item() if getattr(value, "ndim", 1) == 0 else value


def edits_of(entries: Sequence[Entry]) -> list[Edit | Each]:
    """List the edits of all the entries. A grid stays one item."""
    edits: list[Edit | Each] = []
    for entry in entries:
        edits += [entry.edits] if isinstance(entry.edits, Each) else entry.edits
    return edits


def first_variants(model: HookedModel, entries: Sequence[Entry], prompts: Sequence[Prompt]) -> list[list[Edit]]:
    """List enough variants to find most mistakes in the entries, without spelling out their grids of units."""
    variants: list[list[Edit]] = []
    for entry in entries:
        if not isinstance(entry.edits, Each):
            variants.append(entry.edits)
            continue
        axes = tuple(axis for axis in entry.edits.axes if axis != "unit")
        cells = expand(model, Each(entry.edits.edit, axes), prompts)
        variants += [[edit] for _, edit in cells[:1]]
    return variants


def count_variants(model: HookedModel, entries: Sequence[Entry], prompts: Sequence[Prompt] = ()) -> int:
    """Count the variants that the entries make. Without prompts, the axis of all positions counts as one."""
    count = 0
    for entry in entries:
        if isinstance(entry.edits, Each):
            axes = axis_values(model, entry.edits, prompts)
            count += math.prod(len(values) or 1 for values in axes.values())
        else:
            count += 1
    return count


def is_over_all_features(model: HookedModel, grid: Each) -> bool:
    """Say whether a grid has a variant for each of a dictionary's features, without naming which."""
    at = cast(At, grid.edit.at)
    return "unit" in grid.axes and not at.units and is_of_features(model, at)


def with_active_features(
    experiment: Experiment,
    entries: Sequence[Entry],
    dataset: Dataset,
    metrics: Sequence[Metric] = (),
    base: Sequence[Edit] = (),
) -> list[Entry]:
    """Narrow each grid over a dictionary's features to those that are active, which are few."""
    narrowed: list[Entry] = []
    for entry in entries:
        if isinstance(entry.edits, Each) and is_over_all_features(experiment.model, entry.edits):
            grids = _grids_of_active_features(experiment, entry.edits, dataset, metrics, base)
            narrowed += [entry._replace(edits=grid) for grid in grids]
        else:
            narrowed.append(entry)
    return narrowed


def _grids_of_active_features(
    experiment: Experiment, grid: Each, dataset: Dataset, metrics: Sequence[Metric], base: Sequence[Edit]
) -> Iterator[Each]:
    """Yield a grid for each layer that has active features or, if the layers are no axis, one grid for them all."""
    at = cast(At, grid.edit.at)
    layers = [target.layer for target in targets_of(experiment.model, at)]
    is_active = active_features(experiment, grid.edit, dataset, metrics, base)  # [layer, feature]
    if not is_active.any():
        raise InterpError(f"No feature is active at {at} in these prompts. Choose other positions, or name some.")
    by_layer = zip(layers, is_active, strict=True) if "layer" in grid.axes else [(at.layer, is_active.any(0))]
    for layer, is_active_here in by_layer:
        features = tuple(is_active_here.nonzero().flatten().tolist())
        if features:
            yield Each(grid.edit.narrowed(layer=layer, units=features), grid.axes)


def lay_out(
    model: HookedModel, entries: Sequence[Entry], dataset: Dataset, base: Sequence[Edit]
) -> tuple[pd.DataFrame, list[list[Edit]]]:
    """Spell the grids out. Return a table with a row for the baseline and each variant, and the variants' edits."""
    cells = list(_spelled_out(model, entries, dataset))
    variants = [cast(list[Edit], cell.edits) for cell in cells]
    names = [BASELINE, *map(_name_of, cells)]
    _require_distinct(names)

    table = pd.DataFrame({"variant": names})
    for axis in dict.fromkeys(axis for cell in cells for axis in cell.place):
        table[axis] = _column([None, *(cell.place.get(axis) for cell in cells)])
    has_grid = any(isinstance(entry.edits, Each) for entry in entries)
    if has_grid:
        table = table.assign(**token_columns(model, table, dataset[0]))
    if "unit" in table:
        kinds = {_kind_of_unit(model, entry.edits) for entry in entries}
        if len(kinds) == 1:
            table["unit_is"] = kinds.pop()
    return table.assign(edits=[_describe(base), *map(_describe, variants)]), variants


def token_columns(model: HookedModel, table: pd.DataFrame, prompt: Prompt) -> dict[str, pd.Series]:
    """Give one prompt's token at each row's position and key, where those are indices."""
    axes = [axis for axis in TOKEN_OF_AXIS if axis in table and table[axis].dtype == "Int64"]
    if not axes:
        return {}
    labels = model.position_labels(prompt.tokens)
    by_index = dict(enumerate(labels, -len(labels))) | dict(enumerate(labels))
    return {TOKEN_OF_AXIS[axis]: table[axis].map(by_index) for axis in axes}


def _spelled_out(model: HookedModel, entries: Sequence[Entry], dataset: Dataset) -> Iterator[Entry]:
    """Yield an entry for every single variant."""
    for entry in entries:
        if isinstance(entry.edits, Each):
            for place, edit in expand(model, entry.edits, dataset):
                yield Entry("", entry.place | place, [edit])
        else:
            yield entry


def _name_of(entry: Entry) -> str:
    return ", ".join(f"{axis} {value}" for axis, value in entry.place.items()) or entry.name


def _require_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            problem = "is that of the baseline" if name == BASELINE else "is given twice"
            raise InterpError(f"The variant's name {name!r} {problem}. Choose another.")


def _kind_of_unit(model: HookedModel, edits: list[Edit] | Each) -> str:
    """Give the word by which a figure calls the axis `unit`."""
    if not isinstance(edits, Each) or "unit" not in edits.axes:
        return "unit"
    target = targets_of(model, cast(At, edits.edit.at))[0]
    axes = target.site(model).axes
    return next((kind for kind in _KINDS_OF_UNIT if kind in axes), "unit")


def axes_of(table: pd.DataFrame) -> list[str]:
    """List the axes on which these rows of a sweep's table lie."""
    return [name for name in table if name not in _TAKEN and table[name].notna().any()]


def is_fitted(table: pd.DataFrame) -> bool:
    """Say whether `interp.fit` made these rows of a sweep's table."""
    return "fit" in table and bool(table.fit.notna().all())


def _column(values: list[Any]) -> pd.Series:
    """Make an axis's column: of whole numbers or of floats if all its values allow that, and otherwise of text."""
    kinds = {type(value) for value in values if value is not None}
    if bool in kinds or not all(issubclass(kind, numbers.Real) for kind in kinds):
        return pd.Series([value if value is None else str(value) for value in values])
    are_whole = all(issubclass(kind, numbers.Integral) for kind in kinds)
    return pd.Series(values, dtype="Int64" if are_whole else float)


def _describe(edits: Sequence[Edit]) -> str:
    return ", ".join(map(repr, edits))
