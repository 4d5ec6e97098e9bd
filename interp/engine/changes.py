"""Edits as operations on the tensors of one batch.

A batch holds several variants of each prompt side by side. Edits that do the same thing at one site, each to its own
variant and units, become one `Change`, so that a thousand single-head ablations cost a dozen tensor operations.
"""

import functools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.edits import Add, Apply, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.engine.edges import Edge, Graph, input_site
from interp.engine.randomness import apply_function, draw_noise
from interp.engine.variants import Forks, Step, Steps, Target, entry
from interp.models.inputs import shape_of
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap

# Takes activations [prompt, variant, position, unit, width], and which of its change's variants those are.
Act = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class Sources:
    """What a batch's edits read. Activations are [prompt, position, unit, width], with all units."""

    taken: Mapping[tuple[type, Site, Positions], Tensor]  # for `Patch` the donors', and for `Restore` the prompts' own
    graph: Graph | None = None  # this and the rest are for edges
    clean: Mapping[Site, Tensor] = field(default_factory=dict)  # at the senders, and at the sums that receivers read
    donated: Mapping[Site, Tensor] = field(default_factory=dict)
    differences: Mapping[Site, Tensor] = field(default_factory=dict)  # the donors' less the prompts', at the senders


@dataclass(frozen=True)
class Where:
    """Positions in the prompts of a batch. Each prompt has equally many, though not always the same ones.

    The prompts of a batch end together, so a shorter one's positions are counted from where the longest starts.
    """

    indices: Tensor  # [prompt, position]
    anywhere: frozenset[int]  # those that any prompt has

    @classmethod
    def of(cls, prompts: Sequence[Prompt], positions: Positions, device: torch.device) -> "Where":
        indices = in_batch(prompts, positions)
        return cls(torch.tensor(indices, dtype=torch.long, device=device), frozenset().union(*indices))

    def pick(self, values: Tensor, first: int = 0) -> Tensor:
        """Take each prompt's positions from `values` [prompt, position, ...], whose positions start at `first`."""
        prompts = torch.arange(len(values), device=values.device)
        return values[prompts[:, None], self.indices - first]


@dataclass(frozen=True)
class Change:
    """One operation at one site, on some variants of a batch."""

    target: Target  # for its site; the positions and units are below
    where: Where
    variants: list[int]  # in rising order
    cells: Tensor  # [variant, 1 + unit]: each variant's number, then its units. With none, all units are meant
    act: Act

    def among(self, variants: range) -> slice:
        """Return the slice of this change's variants that lie in the range."""
        return slice(bisect_left(self.variants, variants.start), bisect_left(self.variants, variants.stop))

    def edits_any(self, variants: range) -> bool:
        among = self.among(variants)
        return among.start < among.stop

    def apply(self, activations: Tensor, variants: range, positions: Tensor) -> None:
        """Edit activations [prompt, variant, position, unit, width] of these variants and positions, in place."""
        index = self.index(activations, variants, positions)
        activations[index] = self.act(activations[index], self.among(variants)).to(activations.dtype)

    def index(self, activations: Tensor, variants: range, positions: Tensor) -> tuple[Tensor, ...]:
        """Return the index of the cells that `apply` edits: by prompt, variant, position and, if it names any, unit."""
        cells = self.cells[self.among(variants)]
        by_prompt = torch.arange(len(activations), device=activations.device)[:, None, None]
        by_variant = (cells[:, 0] - variants.start)[None, :, None]
        by_position = torch.searchsorted(positions, self.where.indices)[:, None]
        if cells.shape[1] == 1:
            return by_prompt, by_variant, by_position
        by_unit = cells[None, :, None, 1:]
        return by_prompt[..., None], by_variant[..., None], by_position[..., None], by_unit


class Changes:
    """All changes of one batch, whose variants are in the order of their `entries`."""

    def __init__(
        self,
        model: HookedModel,
        entries: list[tuple[int, bool]],
        changes: Sequence[Change],
        parents: Sequence[int | None] = (),
    ) -> None:
        self._model = model
        self.entries = entries  # for each variant, the layer of its first edit, and whether that is after attention
        self._parents = parents
        parent_indices = [-1 if parent is None else parent for parent in parents]
        self._parent_indices = torch.tensor(parent_indices, device=model.device)
        self._changes = [change for change in changes if change.where.anywhere]
        self._by_layer: dict[int, list[Change]] = defaultdict(list)
        for change in self._changes:
            self._by_layer[change.target.layer].append(change)

    @classmethod
    def of(cls, model: HookedModel, forks: Forks, prompts: Sequence[Prompt], sources: Sources) -> "Changes":
        groups = _like_steps(forks.variants)
        where_of = functools.cache(lambda positions: Where.of(prompts, positions, model.device))
        changes = []
        for group, cells in zip(groups, _cells_of(groups, model.device), strict=True):
            numbers, steps = zip(*group, strict=True)
            act = _LikeEdits(model, steps, prompts, sources, units=cells[:, 1:]).act()
            shares = [step.edit.share for step in steps]
            if any(share != 1 for share in shares):
                act = partial(_partly, act, torch.tensor(shares, device=model.device))
            target = steps[0].target
            changes.append(Change(target, where_of(target.positions), list(numbers), cells, act))
        return cls(model, [entry(steps) for steps in forks.variants], changes, forks.parents)

    def __len__(self) -> int:
        return len(self.entries)

    def forks(self, variants: range) -> bool:
        """Say whether any of these variants joins as a copy of another."""
        return any(parent is not None for parent in self._parents[variants.start : variants.stop])

    def inherit(self, variants: range, clean: Tensor, running: Tensor) -> Tensor:
        """Return what these variants start from: their parent's column of `running` or, without a parent, `clean`.

        All three tensors are [prompt, variant, ...].
        """
        parents = self._parent_indices[variants.start : variants.stop]
        later_axes = [1] * (clean.ndim - 2)
        has_parent = (parents >= 0).view(-1, *later_axes)
        return torch.where(has_parent, running[:, parents], clean)

    def select(self, variants: range, layer: int | None = None) -> list[Change]:
        """Return the changes that these variants make: anywhere, or in one layer."""
        changes = self._changes if layer is None else self._by_layer[layer]
        return [change for change in changes if change.edits_any(variants)]

    def positions(self) -> frozenset[int]:
        """Return the positions that any variant edits."""
        return edited_positions(self._changes)

    def tap(self, changes: Sequence[Change], variants: range, positions: Tensor, unedited: int = 0) -> Tap:
        """Return a tap that makes these changes, in a pass whose batch holds each prompt's `variants` side by side.

        The pass runs these `positions`, in rising order. Before each prompt's variants come `unedited` more rows.
        """
        return _OfVariants(self._model, changes, variants, positions, unedited)


def _like_steps(variants: Sequence[Steps]) -> list[list[tuple[int, Step]]]:
    """Group the steps that one operation can make, each with its variant's number, in an order in which they apply."""
    groups: dict[tuple[int, object], list[tuple[int, Step]]] = defaultdict(list)
    for number, steps in enumerate(variants):
        n_earlier: Counter[tuple[str, int]] = Counter()  # a variant's edits of one site apply in turn
        for step in steps:
            target = step.target
            site = target.hook, target.layer
            # Edges into one receiver go together, whatever their senders.
            operation = target.units if isinstance(step.edit, Edge) else (step.edit.action, step.draw)
            kind = site, target.positions, len(target.units or ()), operation
            groups[n_earlier[site], kind].append((number, step))
            n_earlier[site] += 1
    in_turn = sorted(groups, key=lambda key: key[0])
    return [groups[key] for key in in_turn]


def _cells_of(groups: Sequence[Sequence[tuple[int, Step]]], device: torch.device) -> list[Tensor]:
    """Return `Change.cells` for each group of like steps. One transfer to the device serves them all."""
    flat: list[int] = []
    sizes = []
    for group in groups:
        start = len(flat)
        for number, step in group:
            flat.append(number)
            flat.extend(step.target.units or ())
        sizes.append(len(flat) - start)
    parts = torch.tensor(flat, device=device).split(sizes)
    return [part.view(len(group), -1) for group, part in zip(groups, parts, strict=True)]


class _OfVariants(Tap):
    """The tap that `Changes.tap` gives."""

    def __init__(
        self, model: HookedModel, changes: Sequence[Change], variants: range, positions: Tensor, n_unedited: int
    ) -> None:
        by_site: dict[Site, list[Change]] = defaultdict(list)
        for change in changes:
            by_site[change.target.site(model)].append(change)

        def edit(site: Site, activations: Tensor) -> Tensor:
            # The original may be a clean run's, or another site's.
            edited = activations.clone(memory_format=torch.contiguous_format)
            side_by_side = site.to_units(edited).unflatten(0, (-1, n_unedited + len(variants)))
            of_variants = side_by_side[:, n_unedited:]
            for change in by_site[site]:
                change.apply(of_variants, variants, positions)
            return edited

        super().__init__({site: partial(edit, site) for site in by_site}, positions)
        self._model = model
        self._by_site = by_site
        self._variants = variants
        self._n_unedited = n_unedited

    def pieces(self, sites: Sequence[Site], n_rows: int, most: int) -> Iterator[tuple[Tensor | None, Tap]]:
        """Yield a few variants at a time, so that memory is not their number times the dictionary's size."""
        variants = self._variants
        side_by_side = self._n_unedited + len(variants)
        if side_by_side == 1:
            yield None, self
            return
        assert self.positions is not None
        changes = [change for site in sites for change in self._by_site.get(site, ())]
        edited_variants: set[int] = set()
        for change in changes:
            edited_variants.update(change.variants[change.among(variants)])
        all_rows = torch.arange(n_rows, device=self.positions.device).view(-1, side_by_side)
        rows = all_rows[:, self._n_unedited :]  # [prompt, variant]
        variants_at_once = max(1, most // len(rows))

        waiting = sorted(edited_variants)
        while waiting:
            count = bisect_left(waiting, waiting[0] + variants_at_once)
            piece = range(waiting[0], waiting[count - 1] + 1)
            waiting = waiting[count:]
            piece_changes = [change for change in changes if change.edits_any(piece)]
            piece_rows = rows[:, piece.start - variants.start : piece.stop - variants.start].flatten()
            yield piece_rows, _OfVariants(self._model, piece_changes, piece, self.positions, n_unedited=0)


def chained(taps: Sequence[Tap]) -> Tap:
    """Return one tap that makes the edits of all these, in turn."""

    def in_turn(site: Site, activations: Tensor) -> Tensor:
        for tap in taps:
            if site in tap.edits:
                activations = tap.edits[site](activations)
        return activations

    return Tap({site: partial(in_turn, site) for tap in taps for site in tap.edits})


def in_batch(prompts: Sequence[Prompt], positions: Positions) -> list[list[int]]:
    """Return each prompt's positions, as `Where` counts them."""
    lengths = [len(prompt.sequence) for prompt in prompts]
    longest = max(lengths)
    indices = []
    for prompt, length in zip(prompts, lengths, strict=True):
        padding = longest - length
        indices.append([padding + position for position in prompt.resolve(positions)])
    return indices


def edited_positions(changes: Sequence[Change]) -> frozenset[int]:
    return frozenset().union(*(change.where.anywhere for change in changes))


def alignment(model: HookedModel, target: Target, prompt: Prompt) -> object:
    """Return a key that is equal for prompts whose activations at the target can be averaged or exchanged."""
    n_inside_prompt = sum(position < len(prompt.tokens) for position in prompt.resolve(target.positions))
    shape = shape_of(prompt.tokens) if target.needs_one_length(model) else None
    return n_inside_prompt, shape


class _LikeEdits:
    """The steps of one `Change`, one for each of its variants. They differ only in their units, shares or senders."""

    def __init__(
        self, model: HookedModel, steps: Sequence[Step], prompts: Sequence[Prompt], sources: Sources, units: Tensor
    ) -> None:
        self._model = model
        self._steps = steps
        self._target = steps[0].target
        self._prompts = prompts
        self._sources = sources
        self._units = units  # [variant, unit]

    def act(self) -> Act:
        """Return the function that does to activations what these edits say."""
        edit = self._steps[0].edit
        match edit:
            case Zero():
                return lambda activations, _: torch.zeros_like(activations)
            case Scale():
                return lambda activations, _: activations * edit.factor
            case Set() | Add():
                return self._set_or_add(edit)
            case Mean():
                return self._set_to_mean()
            case Noise():
                return self._add_noise(edit)
            case Patch() | Restore():
                return self._patch(edit)
            case Project():
                project = _projection(cast(Tensor, edit.basis), self._model)
                return lambda activations, _: activations - project(activations)
            case Edge():
                return self._patch_edges
        assert isinstance(edit, Apply)
        return lambda activations, _: apply_function(edit, activations, self._prompts, self._target)

    def _set_or_add(self, edit: Set | Add) -> Act:
        value = cast(Tensor, edit.value)
        is_number = value.ndim == 0
        if value.ndim != 4:
            value = torch.atleast_2d(value)[:, None, None]
        if len(value) > 1:  # a value for each row of the data
            value = value[[prompt.row for prompt in self._prompts]]
        value = self._as_operand(value)[:, None]

        def act(activations: Tensor, _: slice) -> Tensor:
            fitted = value if is_number else _as_wide_as(value, activations)
            return fitted + activations if isinstance(edit, Add) else fitted.expand_as(activations)

        return act

    def _set_to_mean(self) -> Act:
        means_by_alignment = self._steps[0].means
        assert means_by_alignment is not None
        prompt = self._prompts[0]
        means = means_by_alignment[alignment(self._model, self._target, prompt)]
        if not prompt.continuation:
            means = means[:, :-1]  # the last is the mean at the final position, for tokens that follow the prompt
        means = self._as_operand(means)

        def act(activations: Tensor, among: slice) -> Tensor:
            return _as_wide_as(self._of_units(means, among), activations).expand_as(activations)

        return act

    def _add_noise(self, edit: Noise) -> Act:
        n_units = self._model.n_units(self._target.hook)

        @functools.cache
        def noise_of(width: int) -> Tensor:
            noise = draw_noise(self._prompts, self._target, width, n_units, self._steps[0].draw)
            return noise.to(self._model.device)

        def act(activations: Tensor, among: slice) -> Tensor:
            return activations + edit.std * self._of_units(noise_of(activations.shape[-1]), among)

        return act

    def _patch(self, edit: Patch | Restore) -> Act:
        source = self._sources.taken[type(edit), self._target.site(self._model), self._target.positions]
        if isinstance(edit, Restore) or edit.basis is None:
            return lambda activations, among: self._of_units(source, among).expand_as(activations)
        project = _projection(cast(Tensor, edit.basis), self._model)
        return lambda activations, among: activations + project(self._of_units(source, among) - activations)

    def _patch_edges(self, _: Tensor, among: slice) -> Tensor:
        """Return the receiver's activations when, in each variant, one sender's output comes from the donor."""
        target = self._target
        graph = cast(Graph, self._sources.graph)
        senders = [cast(Edge, step.edit).sender for step in self._steps[among]]
        clean_input = self._sources.clean[input_site(self._model, target.hook, target.layer)]
        inputs = clean_input + graph.written(self._sources.differences, senders)  # [prompt, position, variant, d_model]
        by_run = inputs.transpose(1, 2).flatten(0, 1)[:, :, None]
        received = graph.receive(target.hook, target.layer, target.units or (), by_run)
        return received.unflatten(0, (len(inputs), -1))

    def _of_units(self, values: Tensor, among: slice) -> Tensor:
        """Take each variant's units from `values` [prompt, position, all units, width], with variants as axis 1."""
        if not self._units.shape[1]:
            return values[:, None]
        return values[:, :, self._units[among]].transpose(1, 2)

    def _as_operand(self, values: Tensor) -> Tensor:
        """Move `values` [prompt, position, unit, width] to the device, and stretch them over any continuation.

        The tokens that follow the prompt take the last position's value.
        """
        prompt = self._prompts[0]
        if values.shape[1] > 1 and prompt.continuation:
            is_in_prompt = torch.tensor(prompt.resolve(self._target.positions)) < len(prompt.tokens)
            values = values[:, torch.where(is_in_prompt, is_in_prompt.cumsum(0) - 1, -1)]
        return values.to(self._model.activation_dtype).to(self._model.device)


def _partly(act: Act, shares: Tensor, activations: Tensor, among: slice) -> Tensor:
    """Move the activations toward what `act` makes of them, by each variant's share of the way."""
    return activations + shares[among, None, None, None] * (act(activations, among) - activations)


def _as_wide_as(value: Tensor, activations: Tensor) -> Tensor:
    """Pad a value that was given for the prompt's keys with zeros, for the keys that later tokens add to a pattern."""
    n_missing = activations.shape[-1] - value.shape[-1]
    return F.pad(value, (0, n_missing)) if n_missing else value


def _projection(basis: Tensor, model: HookedModel) -> Callable[[Tensor], Tensor]:
    """Return the orthogonal projection onto the span of the rows of `basis` [direction, width]."""
    _, singular_values, directions = torch.linalg.svd(F.normalize(basis, dim=-1), full_matrices=False)
    # A direction that only float32 rounding sets apart from the others adds nothing to their span.
    is_independent = singular_values > 1e-6 * singular_values[0]
    orthonormal = directions[is_independent].to(model.activation_dtype).to(model.device)

    def project(activations: Tensor) -> Tensor:
        padded = _as_wide_as(orthonormal, activations)
        return activations @ padded.T @ padded

    return project
