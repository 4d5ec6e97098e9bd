"""The engine: the only way that analyses run a model."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.edits import Patch
from interp.engine.changes import Changes, Sources, Where
from interp.engine.clean import CleanRuns
from interp.engine.edges import Edge, input_sites, sender_sites
from interp.engine.memory import Footprint, default_budget, is_out_of_memory
from interp.engine.paths import Receivers
from interp.engine.restart import Restart, can_restart
from interp.engine.variants import Forks, Steps, Z, in_running_order
from interp.engine.whole import Whole
from interp.errors import InterpError
from interp.models.inputs import shape_of
from interp.models.loading.load import warn_if_imprecise
from interp.models.model import HookedModel
from interp.models.nn.layers import at_least_float32
from interp.models.nn.sites import Site
from interp.models.text import Ids

T = TypeVar("T")
# Takes the last residual [prompt, variant, d_model], the same without edits [prompt, d_model], and the prompts' indices
# in the list that the engine was given. Returns [prompt, variant, ...].
Readout = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes a batch's activations [prompt, position, unit, width] by site, and its prompts' indices. Returns [prompt, ...].
Reader = Callable[[Mapping[Site, Tensor], Tensor], Tensor]


class Engine:
    """Runs prompts of any lengths, in batches of one length that fit a memory budget.

    An engine remembers clean runs, in up to `reuse` bytes, so it must not outlive a change to the model's weights.
    Every method returns one row for each prompt, in order, on the CPU.
    """

    def __init__(self, model: HookedModel, memory: int | None = None, reuse: int = 0) -> None:
        warn_if_imprecise(model.dtype)
        model.require_analysable()
        self.model = model
        self.budget = memory or default_budget(model.device)
        self._reuse = min(reuse, self.budget // 2)
        self._footprint = Footprint.of(model)
        self._halvings = 0  # of the batch size, one for each time that memory ran out
        self._clean: CleanRuns | None = None
        self.restarts = can_restart(model)

    def measure(self, prompts: Sequence[Prompt], readout: Readout) -> Tensor:
        """The readout of each unedited run."""
        return self.sweep(prompts, (), readout)[:, 0]

    def sweep(
        self, prompts: Sequence[Prompt], variants: Sequence[Steps], readout: Readout, receivers: Receivers | None = None
    ) -> Tensor:
        """The readout of the unedited run and then of each variant, [prompt, 1 + variant, ...].

        With `receivers`, edits of z act only along their direct paths to them.
        """
        steps = [step for variant in variants for step in variant]
        positions = list(dict.fromkeys(step.target.positions for step in steps))
        patched = {(step.target.site(self.model), step.target.positions) for step in steps if type(step.edit) is Patch}
        of_edges = next((step.target.positions for step in steps if type(step.edit) is Edge), None)

        def run(indices: list[int]) -> Tensor:
            chosen, index = [prompts[each] for each in indices], self._as_tensor(indices)
            sources = self._sources(chosen, patched, of_edges)
            batch = self.batch(chosen)
            unedited = batch.final()
            results, order = [readout(unedited[:, None], unedited, index)], [-1]
            for numbers in self._side_by_side(chosen, variants):
                forks = Forks.of([variants[each] for each in numbers], share=self.restarts and not receivers)
                changes = Changes.of(self.model, forks, chosen, sources)
                finals = receivers.reach(self.model, batch, changes) if receivers else batch.vary(changes)
                results.append(readout(finals[:, forks.asked], unedited, index))
                order += numbers
            return torch.cat(results, dim=1)[:, torch.tensor(order).argsort()]

        large = bool(of_edges) or any(_is_large(*each, prompts[0]) for each in patched)
        return self.in_batches(prompts, positions, run, every_layer=large, runs_each=2 if patched or of_edges else 1)

    def read(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions, reader: Reader) -> Tensor:
        """What `reader` makes of the sites' activations in unedited runs."""

        def run(indices: list[int]) -> Tensor:
            seen = self._read([prompts[each] for each in indices], sites, positions)
            return reader({site: at_least_float32(x) for site, x in seen.items()}, self._as_tensor(indices))

        return self.in_batches(
            prompts, [positions], run, every_layer=any(_is_large(site, positions, prompts[0]) for site in sites)
        )

    def outputs(self, prompts: Sequence[Prompt], positions: Positions, hook: str = Z) -> Tensor:
        """One site's activations in every layer, [prompt, layer, position, unit, width]."""
        sites = self.model.sites(hook)
        return self.read(prompts, sites, positions, lambda seen, _: torch.stack([seen[each] for each in sites], dim=1))

    def _side_by_side(self, prompts: Sequence[Prompt], variants: Sequence[Steps]) -> Iterator[list[int]]:
        """The variants that share a batch: those that start at one position, in order of entry, as many as fit."""
        length = len(prompts[0].sequence)
        first = functools.cache(
            lambda positions: min(min(each.resolve(positions), default=length - 1) for each in prompts)
        )
        starts = [min(first(step.target.positions) for step in variant) for variant in variants]
        for numbers in _grouped(in_running_order(variants), starts.__getitem__):
            tokens_each = len(prompts) * (length - starts[numbers[0]])
            yield from _even_parts(numbers, max(1, self._tokens_at_once(length) // tokens_each))

    def _sources(
        self, prompts: Sequence[Prompt], patched: Iterable[tuple[Site, Positions]], of_edges: Positions | None
    ) -> Sources:
        groups = _grouped(patched, lambda each: each[1])
        if groups or of_edges:
            self._run_with_donors(prompts)
        donated = {
            (site, group[0][1]): x
            for group in groups
            for site, x in self.from_donors(prompts, [site for site, _ in group], group[0][1]).items()
        }
        if of_edges is None:
            return Sources(donated, {}, {})
        senders = sender_sites(self.model)
        own = self._read(prompts, list(dict.fromkeys([*senders, *input_sites(self.model)])), of_edges)
        return Sources(
            donated, own, {site: x - own[site] for site, x in self.from_donors(prompts, senders, of_edges).items()}
        )

    def _run_with_donors(self, prompts: Sequence[Prompt]) -> None:
        """In one pass, so that what prompts and donors have in common is computed once."""
        length = len(prompts[0].sequence)
        if self.restarts:
            self.batch([each for one in prompts for each in (one, one.donor) if each and len(each.sequence) == length])

    # The methods below serve passes that need gradients, which are written as a `run` for `in_batches`.

    def both_sides(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions
    ) -> tuple[dict[Site, Tensor], dict[Site, Tensor]]:
        """One batch's activations, and its donors'."""
        self._run_with_donors(prompts)
        return self._read(prompts, sites, positions), self.from_donors(prompts, sites, positions)

    def from_donors(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        donors = [cast(Prompt, prompt.donor) for prompt in prompts]
        groups = _grouped(range(len(donors)), lambda index: shape_of(donors[index].sequence))
        seen = [self._read([donors[index] for index in group], sites, positions) for group in groups]
        return {site: _in_order([part[site] for part in seen], groups) for site in sites}

    def _read(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        return self.batch(prompts).read(sites, Where.of(prompts, positions, self.model.device))

    def batch(self, prompts: Sequence[Prompt]) -> Restart | Whole:
        """It is valid until the engine runs other prompts."""
        sequences = [prompt.sequence for prompt in prompts]
        if not self.restarts:
            return Whole(self.model, sequences)
        ids, n_tokens = cast(list[Ids], sequences), len(sequences) * len(sequences[0])
        self.model.require_fit(len(ids[0]), min(map(min, ids)), max(map(max, ids)))
        if self._clean is None or self._clean.spare < n_tokens:
            keep = self._footprint.kept_tokens(self._reuse) >> self._halvings
            self._clean = CleanRuns(self.model, keep, spare=max(n_tokens, self._tokens_at_once(1)))
        return Restart(self.model, self._clean, ids)

    def _tokens_at_once(self, length: int, every_layer: bool = False) -> int:
        return max(1, self._footprint.rows(self.budget - self._reuse, length, every_layer) >> self._halvings)

    def _as_tensor(self, indices: list[int]) -> Tensor:
        return torch.tensor(indices, device=self.model.device)

    @torch.inference_mode(False)
    @torch.no_grad()
    def in_batches(
        self,
        prompts: Sequence[Prompt],
        positions: Sequence[Positions],
        run: Callable[[list[int]], Tensor],
        every_layer: bool = False,
        runs_each: int = 1,
    ) -> Tensor:
        """Call `run` on the indices of each batch. Its prompts have one shape, and equally many of each of `positions`."""
        named = [each for each in positions if any(isinstance(place, str) for place in each)]

        def kind(index: int) -> Hashable:
            prompt = prompts[index]
            return shape_of(prompt.tokens), len(prompt.continuation), *(len(prompt.resolve(each)) for each in named)

        batches, results = [], []
        for group in _grouped(range(len(prompts)), kind):
            length = len(prompts[group[0]].sequence)
            waiting = deque(
                _even_parts(group, max(1, self._tokens_at_once(length, every_layer) // (length * runs_each)))
            )
            while waiting:
                try:
                    results.append(run(waiting[0]))
                    batches.append(waiting.popleft())
                except (RuntimeError, MemoryError) as error:
                    self._shrink(error, length)
                    left = [index for batch in waiting for index in batch]
                    waiting = deque(_even_parts(left, max(1, len(waiting[0]) // 2)))
        result = _in_order(results, batches).cpu()  # the only wait for the device
        if not result.isfinite().all():
            raise InterpError(
                f"{self.model.origin.name} gave a non-finite result. Check its weights, any attached hooks, "
                "the edits' values and your own functions, and use float32."
            )
        return result

    def _shrink(self, error: Exception, length: int) -> None:
        if not is_out_of_memory(error):
            raise error
        if self._tokens_at_once(length) == 1:
            raise InterpError(
                f"Out of memory with one prompt of {length} tokens. Free some memory, or use shorter prompts."
            ) from None
        self._halvings += 1
        self._clean = None


def _is_large(site: Site, positions: Positions, prompt: Prompt) -> bool:
    """Whether keeping this site of every layer may take more than a batch's ordinary working memory."""
    return len(prompt.resolve(positions)) > 1 and not str(site.name).endswith(Z)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _in_order(parts: list[Tensor], groups: list[list[int]]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts)[torch.tensor([index for group in groups for index in group]).argsort()]


def _even_parts(items: list[int], most: int) -> Iterator[list[int]]:
    """Parts of nearly one size, since a small last part would multiply slowly."""
    count = -(-len(items) // most)
    return (items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count))
