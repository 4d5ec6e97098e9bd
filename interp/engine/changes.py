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
from interp.engine.variants import Forks, Step, Target, entry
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
    own: Mapping[Site, Tensor] = field(default_factory=dict)  # at the senders, and at the sums that receivers read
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

    def pick(self, x: Tensor, first: int = 0) -> Tensor:
        """From x [prompt, position, ...], whose positions start at `first`."""
        return x[torch.arange(len(x), device=x.device)[:, None], self.indices - first]


@dataclass(frozen=True)
class Change:
    """One operation at one site, on some variants of a batch."""

    target: Target  # for its site; the positions and units are below
    where: Where
    variants: list[int]  # in rising order
    cells: Tensor  # [variant, 1 + unit]: each variant's number, then its units. With none, all units are meant
    act: Act

    def among(self, variants: range) -> slice:
        return slice(bisect_left(self.variants, variants.start), bisect_left(self.variants, variants.stop))

    def apply(self, x: Tensor, variants: range, positions: Tensor) -> None:
        """In place, to x [prompt, variant, position, unit, width], which holds these variants at these positions."""
        index = self.index(x, variants, positions)
        x[index] = self.act(x[index], self.among(variants)).to(x.dtype)

    def index(self, x: Tensor, variants: range, positions: Tensor) -> tuple[Tensor, ...]:
        """Of the cells that it changes in such an x."""
        own = self.among(variants)
        cells = self.cells[own]
        index: tuple[Tensor, ...] = (
            torch.arange(len(x), device=x.device)[:, None, None],
            (cells[:, 0] - variants.start)[None, :, None],
            torch.searchsorted(positions, self.where.indices)[:, None],
        )
        if cells.shape[1] > 1:
            index = (*(each[..., None] for each in index), cells[None, :, None, 1:])
        return index


class Changes:
    """All changes of one batch, whose variants are in the order of their `entries`."""

    def __init__(
        self,
        model: HookedModel,
        entries: list[tuple[int, bool]],
        changes: Sequence[Change],
        parents: Sequence[int | None] = (),
    ) -> None:
        self._model, self.entries, self._parents = model, entries, parents
        self._parent_indices = torch.tensor([-1 if each is None else each for each in parents], device=model.device)
        self._changes = [change for change in changes if change.where.anywhere]
        self._by_layer: dict[int, list[Change]] = defaultdict(list)
        for change in self._changes:
            self._by_layer[change.target.layer].append(change)

    @classmethod
    def of(cls, model: HookedModel, forks: Forks, prompts: Sequence[Prompt], sources: Sources) -> "Changes":
        groups: dict[tuple[object, ...], list[tuple[int, Step]]] = defaultdict(list)
        for number, steps in enumerate(forks.variants):
            earlier: Counter[tuple[str, int]] = Counter()  # a variant's edits of one site apply in turn
            for step in steps:
                target, site = step.target, (step.target.hook, step.target.layer)
                # Edges into one receiver go together, whatever their senders.
                operation = target.units if isinstance(step.edit, Edge) else (step.edit.action, step.draw)
                groups[earlier[site], site, target.positions, len(target.units or ()), operation].append((number, step))
                earlier[site] += 1
        ordered = [groups[key] for key in sorted(groups, key=lambda key: cast(int, key[0]))]
        cells = [[each for number, step in group for each in (number, *(step.target.units or ()))] for group in ordered]
        # One transfer to the device serves every change.
        parts = torch.tensor([each for part in cells for each in part], device=model.device).split(
            list(map(len, cells))
        )
        where = functools.cache(lambda positions: Where.of(prompts, positions, model.device))
        changes = []
        for group, part in zip(ordered, parts, strict=True):
            (numbers, steps), indices = zip(*group, strict=True), part.view(len(group), -1)
            act = _act(model, steps, prompts, sources, indices[:, 1:])
            if any(step.edit.share != 1 for step in steps):
                act = partial(_partly, act, torch.tensor([step.edit.share for step in steps], device=model.device))
            changes.append(Change(steps[0].target, where(steps[0].target.positions), list(numbers), indices, act))
        return cls(model, list(map(entry, forks.variants)), changes, forks.parents)

    def forks(self, variants: range) -> bool:
        """Whether any of these variants joins as a copy of another."""
        return any(parent is not None for parent in self._parents[variants.start : variants.stop])

    def inherit(self, variants: range, clean: Tensor, running: Tensor) -> Tensor:
        """What these variants start from, [prompt, variant, ...]: `clean`, or their parent's column of `running`."""
        parents = self._parent_indices[variants.start : variants.stop]
        return torch.where((parents >= 0).view(-1, *[1] * (clean.ndim - 2)), running[:, parents], clean)

    def __len__(self) -> int:
        return len(self.entries)

    def select(self, variants: range, layer: int | None = None) -> list[Change]:
        """The changes that these variants make: anywhere, or in one layer."""
        return [
            change
            for change in (self._changes if layer is None else self._by_layer[layer])
            if (own := change.among(variants)).start < own.stop
        ]

    def tap(self, changes: Sequence[Change], variants: range, positions: Tensor, unedited: int = 0) -> Tap:
        """For a pass whose batch holds each prompt's `variants` side by side, at these positions in rising order.

        Before them come so many `unedited` rows.
        """
        return _OfVariants(self._model, changes, variants, positions, unedited)


class _OfVariants(Tap):
    def __init__(
        self, model: HookedModel, changes: Sequence[Change], variants: range, positions: Tensor, unedited: int
    ) -> None:
        by_site: dict[Site, list[Change]] = defaultdict(list)
        for change in changes:
            by_site[change.target.site(model)].append(change)

        def edit(site: Site, x: Tensor) -> Tensor:
            x = x.clone(memory_format=torch.contiguous_format)  # the original may be a clean run's, or another site's
            edited = site.to_units(x).unflatten(0, (-1, unedited + len(variants)))[:, unedited:]
            for change in by_site[site]:
                change.apply(edited, variants, positions)
            return x

        super().__init__({site: partial(edit, site) for site in by_site}, positions)
        self._model, self._by_site, self._variants, self._unedited = model, by_site, variants, unedited

    def pieces(self, sites: Sequence[Site], n_rows: int, most: int) -> Iterator[tuple[Tensor | None, Tap]]:
        """A few variants at a time, so that memory does not grow with their number times the dictionary's size."""
        variants, side_by_side = self._variants, self._unedited + len(self._variants)
        if side_by_side == 1:
            yield None, self
            return
        assert self.positions is not None
        changes = [change for site in sites for change in self._by_site.get(site, ())]
        waiting = sorted({number for change in changes for number in change.variants[change.among(variants)]})
        rows = torch.arange(n_rows, device=self.positions.device).view(-1, side_by_side)[:, self._unedited :]
        while waiting:
            count = bisect_left(waiting, waiting[0] + max(1, most // len(rows)))
            piece, waiting = range(waiting[0], waiting[count - 1] + 1), waiting[count:]
            own = [change for change in changes if change.variants[change.among(piece)]]
            chosen = rows[:, piece.start - variants.start : piece.stop - variants.start].flatten()
            yield chosen, _OfVariants(self._model, own, piece, self.positions, 0)


def chained(taps: Sequence[Tap]) -> Tap:
    """Return one tap that makes the edits of all these, in turn."""

    def in_turn(site: Site, x: Tensor) -> Tensor:
        for tap in taps:
            x = tap.edits[site](x) if site in tap.edits else x
        return x

    return Tap({site: partial(in_turn, site) for tap in taps for site in tap.edits})


def in_batch(prompts: Sequence[Prompt], positions: Positions) -> list[list[int]]:
    """Each prompt's positions, as `Where` counts them."""
    lengths = [len(prompt.sequence) for prompt in prompts]
    longest = max(lengths)
    return [[at + longest - own for at in each.resolve(positions)] for each, own in zip(prompts, lengths, strict=True)]


def edited_positions(changes: Sequence[Change]) -> frozenset[int]:
    return frozenset().union(*(change.where.anywhere for change in changes))


def alignment(model: HookedModel, target: Target, prompt: Prompt) -> object:
    """Prompts that agree in this have corresponding activations at the target, which can be averaged or exchanged."""
    inside = sum(position < len(prompt.tokens) for position in prompt.resolve(target.positions))
    return inside, shape_of(prompt.tokens) if target.needs_one_length(model) else None


def _act(model: HookedModel, steps: Sequence[Step], prompts: Sequence[Prompt], sources: Sources, units: Tensor) -> Act:
    """What some like edits do to activations, one for each variant. `units` are those of each, [variant, unit]."""
    step, rows = steps[0], [prompt.row for prompt in prompts]
    edit, target = step.edit, step.target

    def of_units(values: Tensor, own: slice) -> Tensor:
        """From [prompt, position, all units, width], each variant's units."""
        return values[:, :, units[own]].transpose(1, 2) if units.shape[1] else values[:, None]

    def operand(values: Tensor) -> Tensor:
        """On the device, and stretched over the tokens that follow the prompt, which take the last position's value."""
        if values.shape[1] > 1 and prompts[0].continuation:
            inside = torch.tensor(prompts[0].resolve(target.positions)) < len(prompts[0].tokens)
            values = values[:, torch.where(inside, inside.cumsum(0) - 1, -1)]
        return values.to(model.activation_dtype).to(model.device)

    match edit:
        case Zero():
            return lambda x, own: torch.zeros_like(x)
        case Scale():
            return lambda x, own: x * edit.factor
        case Set() | Add():
            given = cast(Tensor, edit.value)
            shaped = given if given.ndim == 4 else torch.atleast_2d(given)[:, None, None]
            value = operand(shaped[rows] if len(shaped) > 1 else shaped)[:, None]
            fit = (lambda value, x: value) if given.ndim == 0 else _as_wide_as
            return lambda x, own: fit(value, x) + x if isinstance(edit, Add) else fit(value, x).expand_as(x)
        case Mean():
            assert step.means is not None
            means = step.means[alignment(model, target, prompts[0])]  # and then the mean at the final position
            mean = operand(means if prompts[0].continuation else means[:, :-1])
            return lambda x, own: _as_wide_as(of_units(mean, own), x).expand_as(x)
        case Noise():
            shape = model.n_units(target.hook), step.draw
            noise = functools.cache(lambda width: draw_noise(prompts, target, width, *shape).to(model.device))
            return lambda x, own: x + edit.std * of_units(noise(x.shape[-1]), own)
        case Patch() | Restore():
            donors = sources.taken[type(edit), target.site(model), target.positions]
            if isinstance(edit, Restore) or edit.basis is None:
                return lambda x, own: of_units(donors, own).expand_as(x)
            within = _projection(cast(Tensor, edit.basis), model)
            return lambda x, own: x + within(of_units(donors, own) - x)
        case Project():
            inside = _projection(cast(Tensor, edit.basis), model)
            return lambda x, own: x - inside(x)
        case Edge():
            return lambda x, own: _along_edges(
                model, target, [cast(Edge, each.edit).sender for each in steps[own]], sources
            )
    assert isinstance(edit, Apply)
    return lambda x, own: apply_function(edit, x, prompts, target)


def _partly(act: Act, shares: Tensor, x: Tensor, own: slice) -> Tensor:
    return x + shares[own, None, None, None] * (act(x, own) - x)


def _along_edges(model: HookedModel, target: Target, senders: list[int], sources: Sources) -> Tensor:
    """One receiver's activations [prompt, variant, position, unit, width], with one sender's output from the donor."""
    graph = cast(Graph, sources.graph)
    inputs = sources.own[input_site(model, target.hook, target.layer)] + graph.written(sources.differences, senders)
    received = graph.receive(
        target.hook, target.layer, target.units or (), inputs.transpose(1, 2).flatten(0, 1)[:, :, None]
    )
    return received.unflatten(0, (len(inputs), -1))


def _as_wide_as(value: Tensor, x: Tensor) -> Tensor:
    """Tokens after the prompt add keys to a pattern. A value that was given for the prompt's keys is zero for those."""
    return value if value.shape[-1] == x.shape[-1] else F.pad(value, (0, x.shape[-1] - value.shape[-1]))


def _projection(basis: Tensor, model: HookedModel) -> Callable[[Tensor], Tensor]:
    """The orthogonal projection onto the span of the rows of `basis`."""
    _, sizes, directions = torch.linalg.svd(F.normalize(basis, dim=-1), full_matrices=False)
    # A direction that only float32 rounding sets apart from the others adds nothing to their span.
    orthonormal = directions[sizes > 1e-6 * sizes[0]].to(model.activation_dtype).to(model.device)
    return lambda x: x @ _as_wide_as(orthonormal, x).T @ _as_wide_as(orthonormal, x)
