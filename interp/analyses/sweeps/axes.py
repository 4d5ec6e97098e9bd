"""Naming a user's variants, and placing each on the axes of their sweep."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import pandas as pd

from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import At, Each, Edit, Variant, parse_variant
from interp.engine.experiment import Experiment
from interp.engine.features import active_features
from interp.engine.variants import axis_values, expand, is_of_features, targets_of
from interp.errors import InterpError
from interp.metrics import Metric
from interp.models.model import HookedModel
from interp.results.session import as_list
from interp.stats import NO_INTERVAL

BASELINE = "baseline"
Variants: TypeAlias = Each | Mapping[Any, Variant | Each] | Sequence[Variant | Each | str]
Entry: TypeAlias = tuple[str, dict[str, Any], list[Edit] | Each]  # a name, a value on each axis, and the edits
# The columns of a sweep's tables that are not axes.
_TAKEN = [
    *"model stack step run entry variant edits token unit_is rule metric method set donor_set trial".split(),
    *"n clusters baseline p p_fwer significant half_from".split(),
    *(f"{name}{end}" for name in ("value", "effect", "effect_normalised") for end in ("", "_low", "_high")),
    NO_INTERVAL,
]


def name_variants(variants: Variants, axes: str | Sequence[str] | None) -> list[Entry]:
    names = [] if axes is None else [name.strip() for each in as_list(axes) for name in each.split(",")]
    if not isinstance(variants, Mapping):
        if names:
            raise InterpError(
                "axes names the parts of keys, so variants must be a dictionary. each names its own axes."
            )
        parsed = map(parse_variant, as_list(variants))
        entries: list[Entry] = [("" if isinstance(each, Each) else _describe(each), {}, each) for each in parsed]
    else:
        entries = [_entry(key, variant, names) for key, variant in variants.items()]
    if not entries:
        raise InterpError("There are no variants. Give some, such as {'without 9.6': Zero('9.6')}.")
    for own in {(*names, *getattr(each, "axes", ())) for *_, each in entries}:
        for name in (name for name in own if name in _TAKEN or own.count(name) > 1 or not name):
            raise InterpError(f"The axis {name!r} has the name of another column. Choose another.")
    return entries


def _entry(key: Any, variant: object, axes: Sequence[str]) -> Entry:
    try:
        parsed, parts = parse_variant(variant), key if isinstance(key, tuple) else (key,)
    except InterpError as error:
        raise InterpError(f"In the variant {key!r}: {error}") from None
    if not axes:  # sweeps of each that are named make a further axis
        return ("", {"name": str(key)}, parsed) if isinstance(parsed, Each) else (str(key), {}, parsed)
    if len(parts) != len(axes):
        raise InterpError(f"The key {key!r} has {len(parts)} parts, and axes names {len(axes)}: {', '.join(axes)}.")
    values = (part.item() if getattr(part, "ndim", 1) == 0 else part for part in parts)
    return "", dict(zip(axes, values, strict=True)), parsed


def count_variants(model: HookedModel, entries: Sequence[Entry], prompts: Sequence[Prompt] = ()) -> int:
    """Without prompts, the axis of all positions counts as one."""
    sizes = (axis_values(model, each, prompts).values() if isinstance(each, Each) else () for *_, each in entries)
    return sum(math.prod(len(values) or 1 for values in own) for own in sizes)


def with_active_features(
    experiment: Experiment,
    entries: Sequence[Entry],
    dataset: Dataset,
    metrics: Sequence[Metric] = (),
    base: Sequence[Edit] = (),
) -> list[Entry]:
    """`each` over a dictionary's features covers only those that are active, which are few."""
    narrowed: list[Entry] = []
    for name, values, each in entries:
        at = cast(At, each.edit.at) if isinstance(each, Each) and "unit" in each.axes else None
        if not isinstance(each, Each) or at is None or at.units or not is_of_features(experiment.model, at):
            narrowed.append((name, values, each))
            continue
        targets = targets_of(experiment.model, at)
        active = active_features(experiment, each.edit, dataset, metrics, base)
        if not active.any():
            raise InterpError(f"No feature is active at {at} in these prompts. Choose other positions, or name some.")
        layers = [target.layer for target in targets]
        for layer, own in zip(layers, active, strict=True) if "layer" in each.axes else [(at.layer, active.any(0))]:
            edit = each.edit.narrowed(layer=layer, units=tuple(own.nonzero().flatten().tolist()))
            narrowed += [(name, values, Each(edit, each.axes))] * bool(own.any())
    return narrowed


def lay_out(model: HookedModel, entries: Sequence[Entry], dataset: Dataset) -> tuple[pd.DataFrame, list[list[Edit]]]:
    """A row that describes the baseline and then each variant, and the variants."""
    cells: list[tuple[str, dict[str, Any], list[Edit]]] = []
    for name, values, each in entries:
        cells += (
            [("", values | own, [edit]) for own, edit in expand(model, each, dataset)]
            if isinstance(each, Each)
            else [(name, values, each)]
        )
    names = [
        BASELINE,
        *(", ".join(f"{axis} {value}" for axis, value in values.items()) or name for name, values, _ in cells),
    ]
    for name in (name for name, count in Counter(names).items() if count > 1):
        taken = "is that of the baseline" if name == BASELINE else "is given twice"
        raise InterpError(f"The variant's name {name!r} {taken}. Choose another.")
    table = pd.DataFrame({"variant": names})
    for axis in dict.fromkeys(axis for _, values, _ in cells for axis in values):
        table[axis] = _column([None, *(values.get(axis) for _, values, _ in cells)])
    if "position" in table and table.position.dtype == "Int64" and any(isinstance(each, Each) for *_, each in entries):
        labels = model.position_labels(dataset[0].tokens)
        table["token"] = table.position.map(dict(enumerate(labels, -len(labels))) | dict(enumerate(labels)))
    if "unit" in table and len(kinds := {_kind_of_unit(model, each) for *_, each in entries}) == 1:
        table["unit_is"] = kinds.pop()
    return table.assign(edits=["", *(_describe(edits) for *_, edits in cells)]), [edits for *_, edits in cells]


def _kind_of_unit(model: HookedModel, variants: object) -> str:
    """What a figure calls the axis `unit`."""
    if not isinstance(variants, Each) or "unit" not in variants.axes:
        return "unit"
    axes = targets_of(model, cast(At, variants.edit.at))[0].site(model).axes
    return next((each for each in ("head", "relation", "neuron", "expert", "feature") if each in axes), "unit")


def axes_of(table: pd.DataFrame) -> list[str]:
    """Those on which these rows of a sweep's table lie."""
    return [name for name in table if name not in _TAKEN and table[name].notna().any()]


def _column(values: list[Any]) -> pd.Series:
    kinds = {type(value) for value in values if value is not None}
    if bool not in kinds and all(issubclass(kind, numbers.Real) for kind in kinds):
        return pd.Series(values, dtype="Int64" if all(issubclass(kind, numbers.Integral) for kind in kinds) else float)
    return pd.Series([value if value is None else str(value) for value in values])


def _describe(edits: Sequence[Edit]) -> str:
    return ", ".join(map(repr, edits))
