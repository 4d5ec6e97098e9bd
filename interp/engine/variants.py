"""Checking variants against a model and its prompts, so that a mistake is reported before any work is done."""

import functools
import itertools
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from interp.data.dataset import Dataset
from interp.data.prompts import Positions, Prompt
from interp.edits import Add, At, Block, Edit, Noise, Patch, Project, Scale, Set, Variant
from interp.engine.keys import distinct_layouts, require_keys_left, require_pairs, where_block_acts
from interp.engine.paths import at_receivers
from interp.engine.sources import (
    SourceFinder,
    require_source,
)
from interp.engine.steps import Step, Steps, with_senders
from interp.engine.targets import Finder, Target, count_units, widths
from interp.errors import InterpError
from interp.models.model import HookedModel


def bind(model: HookedModel, variants: Sequence[Variant], prompts: Sequence[Prompt], base: Steps = ()) -> list[Steps]:
    """Turn each variant into steps that follow those of `base`, and refuse what could not run on every prompt."""
    finder = Finder(model)
    sources = SourceFinder(finder)
    no_change = Add(At("resid_post", -1, positions="final"), 0)
    bound = []
    for variant in variants:
        edits = [variant] if isinstance(variant, Edit) else variant
        bound.append(_steps_of(finder, sources, edits or [no_change], base))
    _require_runnable(model, bound, prompts)
    with_blocks = [base + steps for steps in bound if any(type(step.edit) is Block for step in steps)]
    if with_blocks:
        require_keys_left(model, with_blocks, distinct_layouts(model, prompts))
    return bound


def _steps_of(finder: Finder, sources: SourceFinder, edits: Sequence[Edit], base: Steps) -> Steps:
    steps: list[Step] = []
    for edit in edits:
        for target in finder.targets(cast(At, edit.at)):
            if type(edit) is Noise:
                steps.append(Step(target, edit, draw=_count_noises_at(target, [*base, *steps])))
            elif type(edit) is Block:
                steps.append(Step(where_block_acts(finder.model, target, [*base, *steps]), edit))
            elif type(edit) is Patch and not edit.needs_donor:
                steps.append(Step(target, edit, elsewhere=sources.source(edit, target)))
            else:
                steps.append(Step(target, edit))
    return at_receivers(finder, steps)


def _count_noises_at(target: Target, steps: Sequence[Step]) -> int:
    return sum(_may_overlap(target, step.target) for step in steps if isinstance(step.edit, Noise))


def _may_overlap(first: Target, second: Target) -> bool:
    if not first.shares_units_with(second):
        return False
    if "all" in first.positions or "all" in second.positions:
        return True
    return not set(first.positions).isdisjoint(second.positions)


def _require_runnable(model: HookedModel, variants: Sequence[Steps], prompts: Sequence[Prompt]) -> None:
    # Edits that differ only in their layer, or in which units they name, pass or fail together.
    one_of_each_kind: dict[object, Step] = {}
    for step in with_senders(itertools.chain.from_iterable(variants)):
        target = step.target
        one_of_each_kind[target.hook, target.positions, target.keys, len(target.units or ()), step.edit.action] = step
    layouts = functools.cache(lambda: distinct_layouts(model, prompts))

    @functools.cache
    def position_counts(positions: Positions) -> set[int]:
        return {len(prompt.resolve(positions)) for prompt in prompts}

    for step in one_of_each_kind.values():
        _require_editable(model, step)
        if step.senders:
            if "continuation" not in step.target.positions:  # the prompts get the other names of receivers later
                position_counts(step.target.positions)
            continue
        _require_fit(model, step, prompts, position_counts(step.target.positions))
        if step.target.keys:
            require_pairs(model, step.target, layouts(), step.edit)
        if isinstance(step.edit, Patch):
            require_source(model, step, prompts)


def _require_editable(model: HookedModel, step: Step) -> None:
    if step.edit.learned_part:
        raise InterpError(
            f"{step.edit} has yet to be learned, and only a variant of interp.fit may hold a Learn. "
            "Call interp.fit, and then use the edits of its result."
        )
    site = step.target.site(model)
    changes_nothing = isinstance(step.edit, Scale) and step.edit.factor == 1
    if not site.acts and not changes_nothing:
        raise site.refuse_edit(model.origin.name)


def _require_fit(model: HookedModel, step: Step, prompts: Sequence[Prompt], position_counts: set[int]) -> None:
    """A value or a basis must have the activation's shape."""
    edit = step.edit
    target = step.target
    array = _array_of(edit)
    if not isinstance(array, Tensor) or not array.ndim:
        return
    # For each axis that is not broadcast: its size, and the sizes that the prompts need.
    sizes = {"width": (array.shape[-1], widths(model, target, prompts))}
    if isinstance(edit, Set | Add) and array.ndim > 1 and len(array) > 1:
        whole_size = prompts.whole_size if isinstance(prompts, Dataset) else None
        sizes["prompt"] = (len(array), {whole_size or len(prompts)})
    if array.ndim == 4 and array.shape[1] > 1:
        sizes["position"] = (array.shape[1], position_counts)
    spans_positions = isinstance(edit, Patch | Project) and array.ndim == 4 and array.shape[1] > 1
    if spans_positions and {"all", "continuation"} & set(target.positions):
        raise InterpError(f"The basis of {edit} has several positions, so name them. all covers later tokens too.")
    if spans_positions or (array.ndim == 4 and array.shape[2] > 1):
        sizes["unit"] = (array.shape[2], {count_units(model, target)})
    for axis, (size, needed) in sizes.items():
        if needed != {size}:
            message = (
                f"{type(edit).__name__} at {edit.at} has the wrong shape, {list(array.shape)}: its {axis} axis has "
                f"size {size}, where it needs {' or '.join(map(str, sorted(needed)))}."
            )
            if target.hook.startswith("mlp."):
                message += " Each neuron is a unit of width 1, so give [1, 1, neuron, 1]."
            raise InterpError(message)


def _array_of(edit: Edit) -> object:
    """Give the edit's value or its basis, or None if it has neither."""
    if isinstance(edit, Set | Add):
        return edit.value
    if isinstance(edit, Patch | Project):
        return edit.basis
    return None
