"""Finding in one model the places that an `At` names."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from interp.data.prompts import Positions, Prompt
from interp.edits import At
from interp.errors import InterpError, NotApplicableError
from interp.models.model import HookedModel
from interp.models.nn.sites import EMBED, Site
from interp.models.text import Ids

Z = "attn.hook_z"

# A variant whose first edit is at z, or at one of these later sites, can take the heads' outputs from the unedited run.
_AFTER_ATTENTION = ("attn.hook_result", "hook_attn_out", "hook_resid_mid", "hook_mlp", "ln2", "mlp.", "hook_resid_post")
_NOT_WIDTHS = ("batch", "pos", "query", "head", "relation", "neuron", "expert", "feature")


@dataclass(frozen=True)
class Target:
    """A target is one layer of an `At`, as one model has it."""

    hook: str  # its name within a block, such as `attn.hook_z`
    layer: int
    units: Ids | None  # indices along the hook's own axis; None for all
    positions: Positions
    host: str = ""  # for a dictionary's site, the hook at which its edits act
    keys: Positions = ()  # at a site that has a value for each key; none stands for whole rows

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

    def shares_units_with(self, other: "Target") -> bool:
        if (self.hook, self.layer) != (other.hook, other.layer):
            return False
        return not (self.units and other.units and set(self.units).isdisjoint(other.units))

    def needs_one_length(self, model: HookedModel) -> bool:
        """Say whether the target's activations in two prompts correspond only if the prompts are equally long."""
        return "all" in self.positions or self.has_every_key(model)

    def has_every_key(self, model: HookedModel) -> bool:
        """Say whether the target's width is the length of the prompt."""
        return "all" in self.keys if self.keys else "key" in self.site(model).axes


def layer_of(site: Site) -> int:
    """Give a site's layer. The embedding, and a dictionary of it, count as part of layer 0."""
    return site.layer() if "blocks" in str(site.name).split(".") else 0


def is_after_attention(site: Site) -> bool:
    """Say whether a site's activations follow from its block's input and its heads' outputs."""
    within_block = str(site.name).split(".", 2)[-1]
    return within_block.startswith(_AFTER_ATTENTION)


def positions_in(model: HookedModel, positions: Positions) -> Positions:
    """Replace `final` with wherever this form of model reads its output: the last token, a class token, or all."""
    final = model.read_positions or ("all",)
    resolved: list[int | str] = []
    for place in positions:
        resolved.extend(final if place == "final" else [place])
    return tuple(resolved)


def is_of_features(model: HookedModel, at: At) -> bool:
    hook, _ = model.find_site(at.site)
    return "feature" in model.sites(hook)[0].axes


def targets_of(model: HookedModel, at: At) -> list[Target]:
    return Finder(model).targets(at)


class Finder:
    """A finder gives the targets in one model. It remembers each site, since a sweep may name it thousands of times."""

    def __init__(self, model: HookedModel) -> None:
        self.model = model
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
        keys = self._keys(at, hook)
        return [Target(hook, layer, units, positions, self._host(hook, layer), keys) for layer in layers]

    def _keys(self, at: At, hook: str) -> Positions:
        if at.keys is None:
            return ()
        if "key" not in self.model.sites(hook)[0].axes:
            raise InterpError(
                f"{at} names keys, and {at.site} has no value for each key. The sites that have are pattern, "
                "attn_scores and a DAT's relations. To edit a token's key vector, give its position at the site k."
            )
        if self.model.stack == "cross":
            raise NotApplicableError("Cross-attention's keys lie along the source, where positions have no names.")
        return self._positions(cast(Positions, at.keys))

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
        site = Target(hook, layer, None, ()).site(self.model)
        spliced = self.model.dictionaries.get(site)
        return str(spliced.host.name).removeprefix(f"blocks.{layer}.") if spliced else ""

    def _find_layers_with(self, hook: str) -> list[int]:
        return [0] if hook == EMBED else [site.layer() for site in self.model.sites(hook)]

    def _find(self, site: str) -> tuple[str, range]:
        """Give the hook's name within a block, and the numbers of its units."""
        model = self.model
        hook, numbers = model.find_site(site)
        if model.stack == "cross" and hook in ("attn.hook_k", "attn.hook_v"):
            raise NotApplicableError("Cross-attention's keys and values lie along the source. Edit the encoder.")
        if model.sites(hook)[0].axes[0] != "batch":
            raise NotApplicableError(
                f"The symbols of {self._name} are position-relative, so every prompt has the same. "
                "Edit what the heads make of them: z_symbol, or z."
            )
        return hook, numbers


def count_units(model: HookedModel, target: Target) -> int:
    return len(target.units) if target.units else model.n_units(target.hook)


def widths(model: HookedModel, target: Target, prompts: Sequence[Prompt]) -> set[int]:
    """Give the sizes of the activation's last axis. At a site with a value for each key, those are numbers of keys."""
    if target.keys:
        return {len(prompt.resolve(target.keys)) for prompt in prompts}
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
