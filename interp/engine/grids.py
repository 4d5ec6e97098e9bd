"""Spelling out the grid of variants that `each` describes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

from interp.data.prompts import Positions, Prompt
from interp.edits import At, Block, Each, Edit, Patch
from interp.engine.keys import blind_query, distinct_layouts, has_pair
from interp.engine.paths import comes_before, receivers_of
from interp.engine.sources import SourceFinder
from interp.engine.targets import Finder, is_of_features
from interp.errors import InterpError
from interp.models.model import HookedModel

_FIELD_OF_AXIS = {"unit": "units", "position": "positions", "key": "keys"}  # from the axes of `each` to an `At`

Cell = tuple[dict[str, Any], Edit]  # a variant's value on every axis, and its edit


def axis_values(model: HookedModel, variants: Each, prompts: Sequence[Prompt]) -> dict[str, Sequence[Any]]:
    """List, for each axis of the variants, the layers, units or positions that there are."""
    finder = Finder(model)
    return {axis: list(dict.fromkeys(_values_on(axis, finder, variants.edit, prompts))) for axis in variants.axes}


def _values_on(axis: str, finder: Finder, edit: Edit, prompts: Sequence[Prompt]) -> Sequence[Any]:
    at = cast(At, edit.at)
    targets = finder.targets(at)  # which refuses a place that the model lacks
    if axis == "layer":
        return [target.layer for target in targets]
    if axis == "source_layer":
        patch = cast(Patch, edit)
        source_finder = SourceFinder(finder).finder_for(patch)
        return [target.layer for target in source_finder.targets(cast(At, patch.source))]
    if axis == "position":
        return _spelled_out(cast(Positions, at.positions), prompts)
    if axis == "key":
        return _spelled_out(cast(Positions, at.keys or ("all",)), prompts)
    # Which features there are to sweep depends on the prompts: see `active_features`.
    if at.units or is_of_features(finder.model, at):
        return cast(Sequence[int], at.units or ())
    _, units = finder.find(at.site)
    return units


def _spelled_out(positions: Positions, prompts: Sequence[Prompt]) -> Positions:
    if "all" not in positions:
        return positions
    named = [place for place in positions if place != "all"]
    return (*_every_position(prompts), *named)


def _every_position(prompts: Sequence[Prompt]) -> range:
    lengths = sorted({len(prompt.tokens) for prompt in prompts})
    if len(lengths) > 1:
        raise InterpError(
            f"The prompts differ in length ({lengths[0]} to {lengths[-1]} tokens), so their positions do not "
            "correspond. Name some, with columns at_NAME or span_NAME, or count from the end, such as [-2, -1]."
        )
    return range(max(lengths, default=0))


def expand(model: HookedModel, variants: Each, prompts: Sequence[Prompt]) -> list[Cell]:
    """List the cells of a grid, without those that cannot exist."""
    cells = list(_cells(model, variants, prompts))
    edit = variants.edit
    finder = Finder(model)
    if "key" in variants.axes or cast(At, edit.at).keys is not None:
        layouts = distinct_layouts(model, prompts)
        cells = [cell for cell in cells if _has_keys_to_edit(finder, cell[1], layouts)] or cells
    if isinstance(edit, Patch) and edit.to is not None:
        cells = [cell for cell in cells if _has_path(finder, cast(Patch, cell[1]))] or cells
    return cells  # if none can exist, they are all kept, for `bind` to say why


def _cells(model: HookedModel, variants: Each, prompts: Sequence[Prompt]) -> Iterator[Cell]:
    values = axis_values(model, variants, prompts)
    edit = variants.edit
    by_source_layer = {}
    for layer in values.get("source_layer", ()):
        source = cast(At, cast(Patch, edit).source)
        by_source_layer[layer] = edit.with_settings(source=source.narrowed(layer=layer))
    for cell in itertools.product(*values.values()):
        labels = dict(zip(values, cell, strict=True))
        where = {_FIELD_OF_AXIS[axis]: (value,) for axis, value in labels.items() if axis in _FIELD_OF_AXIS}
        if "layer" in labels:
            where["layer"] = labels["layer"]
        yield labels, by_source_layer.get(labels.get("source_layer"), edit).narrowed(**where)


def _has_keys_to_edit(finder: Finder, edit: Edit, prompts: Sequence[Prompt]) -> bool:
    model = finder.model
    target, *_ = finder.targets(cast(At, edit.at))
    is_causal = model.cfg.causal
    for prompt in prompts:
        is_blind = type(edit) is Block and blind_query(model, [target], prompt) is not None
        if has_pair(is_causal, target, prompt) and not is_blind:
            return True
    return False


def _has_path(finder: Finder, patch: Patch) -> bool:
    senders = finder.targets(cast(At, patch.at))
    receivers = receivers_of(finder, patch)
    return any(comes_before(finder.model, sender, receiver) for sender in senders for receiver in receivers)
