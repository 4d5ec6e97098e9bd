"""Checking variants against a model and its prompts, so that a mistake is reported before any work is done."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from torch import Tensor

from interp.data.prompts import Positions, Prompt, format_positions
from interp.edits import Add, At, Each, Edit, Noise, Patch, Project, Scale, Set, Variant
from interp.errors import InterpError, NotApplicableError
from interp.models.inputs import shape_of
from interp.models.model import HookedModel
from interp.models.nn.sites import EMBED, Site
from interp.models.text import Ids

Z = "attn.hook_z"

# A variant whose first edit is at z, or at one of these later sites, can take the heads' outputs from the unedited run.
_AFTER_ATTENTION = ("attn.hook_result", "hook_attn_out", "hook_resid_mid", "hook_mlp", "ln2", "mlp.", "hook_resid_post")
_NOT_WIDTHS = ("batch", "pos", "query", "head", "relation", "neuron", "expert", "feature")
_FIELD_OF_AXIS = {"layer": "layer", "unit": "units", "position": "positions"}  # from the axes of `each` to an `At`
_MOST_ROWS_LISTED = 30  # in an error


@dataclass(frozen=True)
class Target:
    """A target is one layer of an `At`, as one model has it."""

    hook: str  # its name within a block, such as `attn.hook_z`
    layer: int
    units: Ids | None  # indices along the hook's own axis; None for all
    positions: Positions
    host: str = ""  # for a dictionary's site, the hook at which its edits act

    @classmethod
    def of(cls, at: At, model: HookedModel) -> "Target":
        target, *others = targets_of(model, at)
        if others:
            raise InterpError(f"{at} names several layers, and one is needed here, as in At({at.site!r}, 0).")
        return target

    @property
    def after_attention(self) -> bool:
        hook = self.host or self.hook
        return hook == Z or hook.startswith(_AFTER_ATTENTION)

    def site(self, model: HookedModel) -> Site:
        return cast(Site, model.hook_dict[model.hook_name(self.layer, self.hook)])

    def needs_one_length(self, model: HookedModel) -> bool:
        """Say whether the target's activations in two prompts correspond only if the prompts are equally long."""
        return "all" in self.positions or "key" in self.site(model).axes


@dataclass(frozen=True)
class Step:
    """A step is one edit of a variant, with its place in the model."""

    target: Target
    edit: Edit
    draw: int = 0  # of a `Noise`: how many earlier ones of its variant it overlaps, whose numbers it must not repeat
    means: Mapping[object, Tensor] | None = None  # what a `Mean` writes, once that is known: see `means.py`

    @property
    def entry(self) -> tuple[int, bool]:
        return self.target.layer, self.target.after_attention


Steps: TypeAlias = tuple[Step, ...]


def entry(steps: Steps) -> tuple[int, bool]:
    """Say where a variant first departs from the unedited run: a layer, and whether that is after its attention."""
    return min(step.entry for step in steps)


def prefix(steps: Steps) -> tuple[object, ...]:
    """Identify the edits that come before a variant's last point of entry. Variants that agree in it can share it."""
    last = max(step.entry for step in steps)
    return tuple((step.target, step.edit.action, step.edit.share) for step in steps if step.entry < last)


def in_running_order(variants: Sequence[Steps]) -> list[int]:
    """Sort the variants' numbers by entry, which keeps products large, and put those that begin alike together."""
    prefix_numbers: dict[object, int] = {}
    keys = []
    for steps in variants:
        prefix_number = prefix_numbers.setdefault(prefix(steps), len(prefix_numbers))
        keys.append((entry(steps), prefix_number))
    return sorted(range(len(variants)), key=keys.__getitem__)


@dataclass(frozen=True)
class Forks:
    """These variants are in the order in which they join a batch. A shared prefix is run once, as another variant.

    A variant with a parent joins as a copy of it, and keeps only its later steps. So in a sweep of pairs of heads, a
    pair is computed only from its later head on.
    """

    variants: list[Steps]
    parents: list[int | None]
    asked: list[int]  # where each of the original variants now is

    @classmethod
    def of(cls, variants: Sequence[Steps], share: bool = False) -> "Forks":
        prefixes = [prefix(steps) if share else () for steps in variants]
        counts = Counter(prefixes)
        to_run = list(variants)  # the shared prefixes are added after these
        parent_of_prefix: dict[object, int] = {}
        parents: dict[int, int] = {}
        for number, (steps, shared) in enumerate(zip(variants, prefixes, strict=True)):
            if not shared or counts[shared] == 1:
                continue
            last = max(step.entry for step in steps)
            if shared not in parent_of_prefix:
                parent_of_prefix[shared] = len(to_run)
                to_run.append(tuple(step for step in steps if step.entry < last))
            to_run[number] = tuple(step for step in steps if step.entry == last)
            parents[number] = parent_of_prefix[shared]

        order = sorted(range(len(to_run)), key=lambda number: entry(to_run[number]))
        place = {number: index for index, number in enumerate(order)}
        return cls(
            variants=[to_run[number] for number in order],
            parents=[place[parents[number]] if number in parents else None for number in order],
            asked=[place[number] for number in range(len(variants))],
        )


def positions_in(model: HookedModel, positions: Positions) -> Positions:
    """Replace `final` with wherever this form of model reads its output: the last token, a class token, or all."""
    final = model.read_positions or ("all",)
    resolved: list[int | str] = []
    for place in positions:
        resolved.extend(final if place == "final" else [place])
    return tuple(resolved)


def bind(model: HookedModel, variants: Sequence[Variant], prompts: Sequence[Prompt], base: Steps = ()) -> list[Steps]:
    """Turn each variant into steps that follow those of `base`, and refuse what could not run on every prompt."""
    finder = _Finder(model)
    no_change = Add(At("resid_post", -1, positions="final"), 0)
    bound = []
    for variant in variants:
        edits = [variant] if isinstance(variant, Edit) else variant
        bound.append(_steps_of(finder, edits or [no_change], base))
    _require_runnable(model, bound, prompts)
    return bound


def _steps_of(finder: "_Finder", edits: Sequence[Edit], base: Steps) -> Steps:
    steps: list[Step] = []
    for edit in edits:
        for target in finder.targets(cast(At, edit.at)):
            draw = _count_noises_at(target, [*base, *steps]) if type(edit) is Noise else 0
            steps.append(Step(target, edit, draw))
    return tuple(steps)


def _count_noises_at(target: Target, steps: Sequence[Step]) -> int:
    return sum(_may_overlap(target, step.target) for step in steps if isinstance(step.edit, Noise))


def _may_overlap(first: Target, second: Target) -> bool:
    if (first.hook, first.layer) != (second.hook, second.layer):
        return False
    if first.units and second.units and set(first.units).isdisjoint(second.units):
        return False
    if "all" in first.positions or "all" in second.positions:
        return True
    return not set(first.positions).isdisjoint(second.positions)


def _require_runnable(model: HookedModel, variants: Sequence[Steps], prompts: Sequence[Prompt]) -> None:
    # Edits that differ only in their layer, or in which units they name, pass or fail together.
    one_of_each_kind: dict[object, Step] = {}
    for step in itertools.chain.from_iterable(variants):
        target = step.target
        one_of_each_kind[target.hook, target.positions, len(target.units or ()), step.edit.action] = step

    @functools.cache
    def position_counts(positions: Positions) -> set[int]:
        return {len(prompt.resolve(positions)) for prompt in prompts}

    for step in one_of_each_kind.values():
        site = step.target.site(model)
        changes_nothing = isinstance(step.edit, Scale) and step.edit.factor == 1
        if not site.acts and not changes_nothing:
            raise site.refuse_edit(model.origin.name)
        _require_fit(model, step, prompts, position_counts(step.target.positions))
        if isinstance(step.edit, Patch):
            require_donors(model, step.target, prompts, str(step.edit))


def axis_values(model: HookedModel, variants: Each, prompts: Sequence[Prompt]) -> dict[str, Sequence[Any]]:
    """List, for each axis of the variants, the layers, units or positions that there are."""
    at = cast(At, variants.edit.at)
    finder = _Finder(model)
    layers = [target.layer for target in finder.targets(at)]
    units = cast(Sequence[int], at.units or ())
    # Which features there are to sweep depends on the prompts: see `active_features`.
    if not units and not is_of_features(model, at):
        _, units = finder.find(at.site)
    positions = cast(Positions, at.positions)
    if "position" in variants.axes and "all" in positions:
        named = [place for place in positions if place != "all"]
        positions = (*_every_position(prompts), *named)
    values: dict[str, Sequence[Any]] = {"layer": layers, "unit": units, "position": positions}
    return {axis: list(dict.fromkeys(values[axis])) for axis in variants.axes}


def _every_position(prompts: Sequence[Prompt]) -> range:
    lengths = sorted({len(prompt.tokens) for prompt in prompts})
    if len(lengths) > 1:
        raise InterpError(
            f"The prompts differ in length ({lengths[0]} to {lengths[-1]} tokens), so their positions do not "
            "correspond. Name some, with columns at_NAME or span_NAME, or count from the end, such as [-2, -1]."
        )
    return range(max(lengths, default=0))


def is_of_features(model: HookedModel, at: At) -> bool:
    hook, _ = model.find_site(at.site)
    return "feature" in model.sites(hook)[0].axes


def expand(model: HookedModel, variants: Each, prompts: Sequence[Prompt]) -> Iterator[tuple[dict[str, Any], Edit]]:
    """Yield each variant's value on every axis, and its edit."""
    values = axis_values(model, variants, prompts)
    for cell in itertools.product(*values.values()):
        labels = dict(zip(values, cell, strict=True))
        where = {_FIELD_OF_AXIS[axis]: value if axis == "layer" else (value,) for axis, value in labels.items()}
        yield labels, variants.edit.narrowed(**where)


def targets_of(model: HookedModel, at: At) -> list[Target]:
    return _Finder(model).targets(at)


class _Finder:
    """A finder gives the targets in one model. It remembers each site, since a sweep may name it thousands of times."""

    def __init__(self, model: HookedModel) -> None:
        self._model = model
        self._name = model.origin.name
        self._n_layers = model.cfg.n_layers
        self.find = functools.cache(self._find)
        self._layers_with = functools.cache(self._find_layers_with)
        self._positions = functools.cache(functools.partial(positions_in, model))

    def targets(self, at: At) -> list[Target]:
        hook, unit_numbers = self.find(at.site)
        layers = self._layers(at, hook)
        units = self._units(at, unit_numbers)
        positions = self._positions(cast(Positions, at.positions))
        return [Target(hook, layer, units, positions, self._host(hook, layer)) for layer in layers]

    def _layers(self, at: At, hook: str) -> list[int]:
        """List the layers that `at` names, counted from 0 and without repeats."""
        n_layers = 1 if hook == EMBED else self._n_layers
        available = self._layers_with(hook)
        if at.layer is None:
            named: Sequence[int] = available
        elif isinstance(at.layer, int):
            named = [at.layer]
        else:
            named = at.layer
        if not all(-n_layers <= layer < n_layers for layer in named):
            known = "embed comes before the layers" if hook == EMBED else f"{self._name} has layers 0 to {n_layers - 1}"
            raise InterpError(f"The layer of {at} is out of range: {known}.")
        layers = list(dict.fromkeys(layer % n_layers for layer in named))
        if not all(layer in available for layer in layers):
            raise InterpError(f"{self._name} has the site of {at} only in the layers {available}.")
        return layers

    def _units(self, at: At, numbers: range) -> Ids | None:
        """Turn the units that `at` names into indices along the site's axis, whose units have these `numbers`."""
        units = cast(Ids | None, at.units)
        if not units:
            return units
        if not all(unit in numbers for unit in units):
            has_units = len(numbers) > 1 or numbers[0] != 0
            known = f"units {numbers[0]} to {numbers[-1]}" if has_units else "no units"
            raise InterpError(f"A unit of {at} is out of range: in {self._name}, that site has {known}.")
        return tuple(unit - numbers[0] for unit in units)

    def _host(self, hook: str, layer: int) -> str:
        site = Target(hook, layer, None, ()).site(self._model)
        spliced = self._model.dictionaries.get(site)
        return str(spliced.host.name).removeprefix(f"blocks.{layer}.") if spliced else ""

    def _find_layers_with(self, hook: str) -> list[int]:
        return [0] if hook == EMBED else [site.layer() for site in self._model.sites(hook)]

    def _find(self, site: str) -> tuple[str, range]:
        """Give the hook's name within a block, and the numbers of its units."""
        model = self._model
        hook, numbers = model.find_site(site)
        if model.stack == "cross" and hook in ("attn.hook_k", "attn.hook_v"):
            raise NotApplicableError("Cross-attention's keys and values lie along the source. Edit the encoder.")
        if model.sites(hook)[0].axes[0] != "batch":
            raise NotApplicableError(
                f"The symbols of {self._name} are position-relative, so every prompt has the same. "
                "Edit what the heads make of them: z_symbol, or z."
            )
        return hook, numbers


def require_donors(model: HookedModel, target: Target, prompts: Sequence[Prompt], what: str) -> None:
    """Every prompt needs a donor whose activations at the target correspond to its own. `what` is who needs them."""
    needs_one_length = target.needs_one_length(model)
    is_by_name = any(isinstance(place, str) for place in target.positions)
    unequal = []
    for prompt in prompts:
        if prompt.donor is None:
            raise InterpError(
                f"{what} has no source: row {prompt.row} has no donor. Give the data a column donor or, "
                "with a task, name a stage, such as stage='induction'."
            )
        must_be_as_long = needs_one_length or (is_by_name and not prompt.donor.named)
        if must_be_as_long and shape_of(prompt.donor.tokens) != shape_of(prompt.tokens):
            unequal.append(f"row {prompt.row} ({len(prompt.tokens)} and {len(prompt.donor.tokens)} tokens)")
        elif len(prompt.donor.resolve(target.positions)) != len(prompt.resolve(target.positions)):
            raise InterpError(
                f"In row {prompt.row}, the prompt and its donor have unequal numbers of positions at "
                f"{format_positions(target.positions)}, so nothing can be patched there. Choose other positions."
            )
    if unequal:
        listed = ", ".join(unequal[:_MOST_ROWS_LISTED])
        if len(unequal) > _MOST_ROWS_LISTED:
            listed += ", …"
        raise InterpError(
            f"{what} needs a donor as long as its prompt, and {len(unequal)} of {len(prompts)} rows have none: "
            f"{listed}. Reword them, or leave them out."
        )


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
        sizes["prompt"] = (len(array), {len(prompts)})
    if array.ndim == 4 and array.shape[1] > 1:
        sizes["position"] = (array.shape[1], position_counts)
    if array.ndim == 4 and array.shape[2] > 1:
        n_units = len(target.units) if target.units else model.n_units(target.hook)
        sizes["unit"] = (array.shape[2], {n_units})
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


def widths(model: HookedModel, target: Target, prompts: Sequence[Prompt]) -> set[int]:
    """Give the sizes of the activation's last axis. At a site with a value for each key, those are prompts' lengths."""
    cfg = model.cfg
    site = target.site(model)
    axis = next((axis for axis in site.axes if axis not in _NOT_WIDTHS), "")
    if axis == "key":
        return _key_counts(model, prompts)
    if site.sizes:
        return {site.sizes[1]}
    if target.hook in ("attn.hook_q", "attn.hook_k", "attn.hook_rot_q", "attn.hook_rot_k"):
        return {max(stream.key_dim or cfg.d_head for stream in (cfg.sensory, cfg.relational) if stream.n_heads)}
    if axis == "d_relation":
        return {cfg.relational.n_heads * cfg.d_head // cfg.n_relations}
    roles = cfg.role_filler.roles if cfg.role_filler else 1
    width_of_axis = {"d_model": cfg.d_model, "d_head": cfg.d_head, "role": roles, "filler": cfg.d_head // roles}
    return {width_of_axis.get(axis, 1)}


def _key_counts(model: HookedModel, prompts: Sequence[Prompt]) -> set[int]:
    if not model.stack:
        return {len(prompt.tokens) for prompt in prompts}
    stack_of_keys = model.within("encoder") if model.stack == "cross" else model
    return {len(stack_of_keys.split(model.join([prompt.tokens]))[0]) for prompt in prompts}
