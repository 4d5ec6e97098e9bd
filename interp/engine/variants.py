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


@dataclass(frozen=True)
class Target:
    """One layer of an `At`, as one model has it."""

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
        return (hook := self.host or self.hook) == Z or hook.startswith(_AFTER_ATTENTION)

    def site(self, model: HookedModel) -> Site:
        return cast(Site, model.hook_dict[model.hook_name(self.layer, self.hook)])

    def needs_one_length(self, model: HookedModel) -> bool:
        """Whether its activations in two prompts correspond only if the prompts are equally long."""
        return "all" in self.positions or "key" in self.site(model).axes


@dataclass(frozen=True)
class Step:
    """One edit of a variant, with its place in the model."""

    target: Target
    edit: Edit
    draw: int = 0  # of a `Noise`: how many earlier ones of its variant it overlaps, whose numbers it must not repeat
    means: Mapping[object, Tensor] | None = None  # what a `Mean` writes, once that is known: see `means.py`

    @property
    def entry(self) -> tuple[int, bool]:
        return self.target.layer, self.target.after_attention


Steps: TypeAlias = tuple[Step, ...]


def entry(steps: Steps) -> tuple[int, bool]:
    """Where a variant first departs from the unedited run: a layer, and whether that is after its attention."""
    return min(step.entry for step in steps)


def prefix(steps: Steps) -> tuple[object, ...]:
    """Identifies the edits that come before a variant's last point of entry. Variants that agree in it can share it."""
    last = max(step.entry for step in steps)
    return tuple((step.target, step.edit.action, step.edit.share) for step in steps if step.entry < last)


def in_running_order(variants: Sequence[Steps]) -> list[int]:
    """The variants' numbers by where they enter, which keeps products large, with those that begin alike together."""
    prefixes: dict[object, int] = {}
    keys = [(entry(steps), prefixes.setdefault(prefix(steps), len(prefixes))) for steps in variants]
    return sorted(range(len(variants)), key=keys.__getitem__)


@dataclass(frozen=True)
class Forks:
    """Variants in the order in which they join a batch, where a shared prefix is run once, as a variant of its own.

    A variant with a parent joins as a copy of it, and keeps only its later steps. So in a sweep of pairs of heads, a
    pair is computed only from its later head on.
    """

    variants: list[Steps]
    parents: list[int | None]
    asked: list[int]  # where each of the original variants now is

    @classmethod
    def of(cls, variants: Sequence[Steps], share: bool = False) -> "Forks":
        keys = [prefix(steps) if share else () for steps in variants]
        counts, own, parents = Counter(keys), list(variants), dict[int, int]()
        made: dict[object, int] = {}
        for number, (steps, key) in enumerate(zip(variants, keys, strict=True)):
            if key and counts[key] > 1:
                last = max(step.entry for step in steps)
                if key not in made:
                    made[key] = len(own)
                    own.append(tuple(step for step in steps if step.entry < last))
                own[number], parents[number] = tuple(step for step in steps if step.entry == last), made[key]
        order = sorted(range(len(own)), key=lambda number: entry(own[number]))
        place = {number: index for index, number in enumerate(order)}
        return cls(
            [own[number] for number in order],
            [place[parents[number]] if number in parents else None for number in order],
            [place[number] for number in range(len(variants))],
        )


def positions_in(model: HookedModel, positions: Positions) -> Positions:
    """`final` means wherever this form of model reads its output: the last token, a class token, or everywhere."""
    final = model.read_positions or ("all",)
    return tuple(each for place in positions for each in (final if place == "final" else (place,)))


def bind(model: HookedModel, variants: Sequence[Variant], prompts: Sequence[Prompt], base: Steps = ()) -> list[Steps]:
    """Each variant as steps, to follow those of `base`. Raises InterpError for what could not run on every prompt."""
    finder, bound = _Finder(model), []
    nothing = Add(At("resid_post", -1, positions="final"), 0)
    for variant in variants:
        steps: list[Step] = []
        for edit in [variant] if isinstance(variant, Edit) else variant or [nothing]:
            for target in finder.targets(cast(At, edit.at)):
                noisy = (
                    (each for each in (*base, *steps) if isinstance(each.edit, Noise)) if type(edit) is Noise else ()
                )
                steps.append(Step(target, edit, sum(_may_overlap(target, each.target) for each in noisy)))
        bound.append(tuple(steps))
    # Edits that differ only in their layer, or in which units they name, pass or fail together.
    kinds = {
        (step.target.hook, step.target.positions, len(step.target.units or ()), step.edit.action): step
        for steps in bound
        for step in steps
    }
    counts = functools.cache(lambda positions: {len(prompt.resolve(positions)) for prompt in prompts})
    for step in kinds.values():
        if not step.target.site(model).acts and not (isinstance(step.edit, Scale) and step.edit.factor == 1):
            raise step.target.site(model).refuse_edit(model.origin.name)
        _require_fit(model, step, prompts, counts(step.target.positions))
        if isinstance(step.edit, Patch):
            require_donors(model, step.target, prompts, str(step.edit))
    return bound


def _may_overlap(first: Target, second: Target) -> bool:
    units = not (first.units and second.units) or set(first.units) & set(second.units)
    positions = "all" in (*first.positions, *second.positions) or set(first.positions) & set(second.positions)
    return (first.hook, first.layer) == (second.hook, second.layer) and bool(units and positions)


def axis_values(model: HookedModel, variants: Each, prompts: Sequence[Prompt]) -> dict[str, Sequence[Any]]:
    """For each of its axes, the layers, units or positions that there are."""
    at, finder = cast(At, variants.edit.at), _Finder(model)
    values: dict[str, Sequence[Any]] = {
        "layer": [target.layer for target in finder.targets(at)],
        # Which features there are to sweep depends on the prompts: see `active_features`.
        "unit": at.units or (() if is_of_features(model, at) else finder.find(at.site)[1]),  # type: ignore[dict-item]
        "position": cast(Positions, at.positions),
    }
    if "position" in variants.axes and "all" in values["position"]:
        lengths = sorted({len(prompt.tokens) for prompt in prompts})
        if len(lengths) > 1:
            raise InterpError(
                f"The prompts differ in length ({lengths[0]} to {lengths[-1]} tokens), so their positions do not "
                "correspond. Name some, with columns at_NAME or span_NAME, or count from the end, such as [-2, -1]."
            )
        values["position"] = [*(range(lengths[0]) if lengths else ()), *(p for p in values["position"] if p != "all")]
    return {axis: list(dict.fromkeys(values[axis])) for axis in variants.axes}


def is_of_features(model: HookedModel, at: At) -> bool:
    return "feature" in model.sites(model.find_site(at.site)[0])[0].axes


def expand(model: HookedModel, variants: Each, prompts: Sequence[Prompt]) -> Iterator[tuple[dict[str, Any], Edit]]:
    """Each variant, with its value on each axis."""
    values, fields = axis_values(model, variants, prompts), {"layer": "layer", "unit": "units", "position": "positions"}
    for cell in itertools.product(*values.values()):
        named = dict(zip(values, cell, strict=True))
        where = {fields[axis]: value if axis == "layer" else (value,) for axis, value in named.items()}
        yield named, variants.edit.narrowed(**where)


def targets_of(model: HookedModel, at: At) -> list[Target]:
    return _Finder(model).targets(at)


class _Finder:
    """Finds positions in one model, and remembers each site, since a sweep may name it thousands of times."""

    def __init__(self, model: HookedModel) -> None:
        self._model, self._cfg = model, model.cfg
        self.find = functools.cache(self._find)
        self._layers = functools.cache(lambda hook: [0] if hook == EMBED else [s.layer() for s in model.sites(hook)])
        self._positions = functools.cache(functools.partial(positions_in, model))

    def targets(self, at: At) -> list[Target]:
        name, (hook, numbers) = self._model.origin.name, self.find(at.site)
        n_layers = 1 if hook == EMBED else self._cfg.n_layers
        having = self._layers(hook)
        layers = having if at.layer is None else [at.layer] if isinstance(at.layer, int) else at.layer
        if not all(-n_layers <= layer < n_layers for layer in layers):
            known = "embed comes before the layers" if hook == EMBED else f"{name} has layers 0 to {n_layers - 1}"
            raise InterpError(f"The layer of {at} is out of range: {known}.")
        if not all(layer % n_layers in having for layer in layers):
            raise InterpError(f"{name} has the site of {at} only in the layers {having}.")
        units = cast(Ids | None, at.units)
        if units and not all(unit in numbers for unit in units):
            known = f"units {numbers[0]} to {numbers[-1]}" if len(numbers) > 1 or numbers[0] else "no units"
            raise InterpError(f"A unit of {at} is out of range: in {name}, that site has {known}.")
        units = units and tuple(unit - numbers[0] for unit in units)
        positions = self._positions(cast(Positions, at.positions))
        layers = list(dict.fromkeys(each % n_layers for each in layers))
        return [Target(hook, layer, units, positions, self._host(hook, layer)) for layer in layers]

    def _host(self, hook: str, layer: int) -> str:
        spliced = self._model.dictionaries.get(Target(hook, layer, None, ()).site(self._model))
        return str(spliced.host.name).removeprefix(f"blocks.{layer}.") if spliced else ""

    def _find(self, site: str) -> tuple[str, range]:
        """The hook's name within a block, and the numbers of its units."""
        model, name = self._model, self._model.origin.name
        hook, numbers = model.find_site(site)
        if model.stack == "cross" and hook in ("attn.hook_k", "attn.hook_v"):
            raise NotApplicableError("Cross-attention's keys and values lie along the source. Edit the encoder.")
        if model.sites(hook)[0].axes[0] != "batch":
            raise NotApplicableError(
                f"The symbols of {name} are position-relative, so every prompt has the same. "
                "Edit what the heads make of them: z_symbol, or z."
            )
        return hook, numbers


def require_donors(model: HookedModel, target: Target, prompts: Sequence[Prompt], what: str) -> None:
    """Every prompt needs a donor whose activations at the target correspond to its own. `what` is who needs them."""
    one_length, by_name = target.needs_one_length(model), any(isinstance(place, str) for place in target.positions)
    unequal = []
    for prompt in prompts:
        if prompt.donor is None:
            raise InterpError(
                f"{what} has no source: row {prompt.row} has no donor. Give the data a column donor or, "
                "with a task, name a stage, such as stage='induction'."
            )
        if shape_of(prompt.donor.tokens) != shape_of(prompt.tokens) and (
            one_length or (by_name and not prompt.donor.named)
        ):
            unequal.append(f"row {prompt.row} ({len(prompt.tokens)} and {len(prompt.donor.tokens)} tokens)")
        elif len(prompt.donor.resolve(target.positions)) != len(prompt.resolve(target.positions)):
            raise InterpError(
                f"In row {prompt.row}, the prompt and its donor have unequal numbers of positions at "
                f"{format_positions(target.positions)}, so nothing can be patched there. Choose other positions."
            )
    if unequal:
        raise InterpError(
            f"{what} needs a donor as long as its prompt, and {len(unequal)} of {len(prompts)} rows have none: "
            f"{', '.join(unequal[:30])}{', …' * (len(unequal) > 30)}. Reword them, or leave them out."
        )


def _require_fit(model: HookedModel, step: Step, prompts: Sequence[Prompt], position_counts: set[int]) -> None:
    """A value or a basis must have the activation's shape."""
    edit, target = step.edit, step.target
    array = edit.value if isinstance(edit, Set | Add) else edit.basis if isinstance(edit, Patch | Project) else None
    if not isinstance(array, Tensor) or not array.ndim:
        return
    sizes = {"width": (array.shape[-1], widths(model, target, prompts))}
    if isinstance(edit, Set | Add) and array.ndim > 1 and len(array) > 1:
        sizes["prompt"] = len(array), {len(prompts)}
    if array.ndim == 4 and array.shape[1] > 1:
        sizes["position"] = array.shape[1], position_counts
    if array.ndim == 4 and array.shape[2] > 1:
        sizes["unit"] = array.shape[2], {len(target.units or ()) or model.n_units(target.hook)}
    for axis, (given, needed) in sizes.items():
        if needed != {given}:
            hint = " Each neuron is a unit of width 1, so give [1, 1, neuron, 1]." * target.hook.startswith("mlp.")
            raise InterpError(
                f"{type(edit).__name__} at {edit.at} has the wrong shape, {list(array.shape)}: its {axis} axis has "
                f"size {given}, where it needs {' or '.join(map(str, sorted(needed)))}.{hint}"
            )


def widths(model: HookedModel, target: Target, prompts: Sequence[Prompt]) -> set[int]:
    """The size of the activation's last axis. At a site with a value for each key, that is the prompts' length."""
    cfg = model.cfg
    axis = next((axis for axis in target.site(model).axes if axis not in _NOT_WIDTHS), None)
    if axis == "key":
        of_keys = model.within("encoder") if model.stack == "cross" else model
        return {
            len(of_keys.split(model.join([prompt.tokens]))[0] if model.stack else prompt.tokens) for prompt in prompts
        }
    if sizes := target.site(model).sizes:
        return {sizes[1]}
    if target.hook in ("attn.hook_q", "attn.hook_k", "attn.hook_rot_q", "attn.hook_rot_k"):
        return {max(stream.key_dim or cfg.d_head for stream in (cfg.sensory, cfg.relational) if stream.n_heads)}
    if axis == "d_relation":
        return {cfg.relational.n_heads * cfg.d_head // cfg.n_relations}
    roles = cfg.role_filler.roles if cfg.role_filler else 1
    return {
        {"d_model": cfg.d_model, "d_head": cfg.d_head, "role": roles, "filler": cfg.d_head // roles}.get(str(axis), 1)
    }
