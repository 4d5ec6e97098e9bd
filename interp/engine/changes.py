"""Edits as operations on the tensors of one batch.

A batch holds several variants of each prompt side by side. Edits that do the same thing at one site, each to its own
variant and units, become one `Change`, so that a thousand single-head ablations cost a dozen tensor operations.
"""

import functools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.edits import Block
from interp.engine.actions import Act, LikeEdits, Sources
from interp.engine.edges import Edge
from interp.engine.steps import Forks, Step, Steps, entry
from interp.engine.targets import Target
from interp.engine.where import Where
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap
from interp.models.nn.sixteen_bits import by_differences


@dataclass(frozen=True)
class Change:
    """One operation at one site, on some variants of a batch."""

    target: Target  # for its site; the positions and units are below
    where: Where
    variants: list[int]  # in rising order
    cells: Tensor  # [variant, 1 + unit]: each variant's number, then its units. With none, all units are meant
    act: Act
    keys: Tensor | None = None  # [prompt, key]: the part of each row that it edits, at a site with a value for each key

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
        """Return the index of the cells that `apply` edits: by prompt, variant, position, and any units and keys."""
        cells = self.cells[self.among(variants)]
        by_prompt = torch.arange(len(activations), device=activations.device)[:, None, None]
        by_variant = (cells[:, 0] - variants.start)[None, :, None]
        by_position = torch.searchsorted(positions, self.where.indices)[:, None]
        index = [by_prompt, by_variant, by_position]
        names_units = cells.shape[1] > 1
        if names_units or self.keys is not None:
            units = cells[:, 1:] if names_units else torch.arange(activations.shape[-2], device=cells.device)[None]
            index = [*(part[..., None] for part in index), units[None, :, None]]
        if self.keys is not None:
            index = [*(part[..., None] for part in index), self.keys[:, None, None, None]]
        return tuple(index)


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
        receivers = [step for steps in forks.variants for step in steps if step.senders]
        arrived = sources.arrivals(receivers) if receivers and sources.arrivals else {}
        is_causal = model.cfg.causal
        changes = []
        for group, cells in zip(groups, _cells_of(groups, model.device), strict=True):
            numbers, steps = zip(*group, strict=True)
            act = LikeEdits(model, steps, prompts, sources, arrived, units=cells[:, 1:]).act()
            shares = [step.edit.share for step in steps]
            if any(share != 1 for share in shares):
                act = partial(_partly, act, torch.tensor(shares, device=model.device))
            target = steps[0].target
            where = where_of(target.positions)
            keys = where_of(target.keys).indices if edits_only_its_keys(steps[0]) else None
            if keys is not None and is_causal:
                act = partial(_only_where, act, keys[:, None] <= where.indices[..., None])
            changes.append(Change(target, where, list(numbers), cells, act, keys))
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
            kind = site, target.positions, target.keys, len(target.units or ()), operation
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
            with by_differences(0):  # an edit's own products have no unedited rows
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


def chained(taps: Sequence[Tap], positions: Tensor | None = None) -> Tap:
    """Return one tap that makes the edits of all these, in turn, in a pass that runs these positions."""

    def in_turn(site: Site, activations: Tensor) -> Tensor:
        for tap in taps:
            if site in tap.edits:
                activations = tap.edits[site](activations)
        return activations

    return Tap({site: partial(in_turn, site) for tap in taps for site in tap.edits}, positions)


def edits_only_its_keys(step: Step) -> bool:
    """A `Block` names keys too, but changes whole rows. So its prompts need not have equally many keys."""
    return bool(step.target.keys) and type(step.edit) is not Block


def edited_positions(changes: Sequence[Change]) -> frozenset[int]:
    return frozenset().union(*(change.where.anywhere for change in changes))


def _partly(act: Act, shares: Tensor, activations: Tensor, among: slice) -> Tensor:
    """Move the activations toward what `act` makes of them, by each variant's share of the way."""
    return activations + shares[among, None, None, None] * (act(activations, among) - activations)


def _only_where(act: Act, is_pair: Tensor, activations: Tensor, among: slice) -> Tensor:
    """Make an edit only at the pairs [prompt, position, key] whose key does not come after its query."""
    return torch.where(is_pair[:, None, :, None], act(activations, among), activations)
