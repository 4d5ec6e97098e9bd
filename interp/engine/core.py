"""The engine: the only way that analyses run a model."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.edits import Patch, Restore
from interp.engine.changes import Changes, Sources, Where
from interp.engine.clean import CleanRuns
from interp.engine.edges import Circuit, Edge, Edges, Graph, input_sites, sender_sites
from interp.engine.memory import Footprint, default_budget, is_out_of_memory
from interp.engine.paths import Receivers
from interp.engine.restart import Restart, can_restart
from interp.engine.rewiring import circuit_tap
from interp.engine.variants import Forks, Step, Steps, Target, Z, in_running_order
from interp.engine.whole import Whole
from interp.errors import InterpError
from interp.models.inputs import shape_of
from interp.models.loading.load import warn_if_imprecise
from interp.models.model import HookedModel
from interp.models.nn.layers import at_least_float32
from interp.models.nn.sites import Site
from interp.models.text import Ids

T = TypeVar("T")
# Takes the last residual [prompt, variant, d_model], the baseline's [prompt, d_model], and the prompts' indices in the
# list that the engine was given. Returns [prompt, variant, ...]. For a whole text, d_model has positions before it.
Readout = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes a batch's activations [prompt, position, unit, width] by site, and its prompts' indices. Returns [prompt, ...].
Reader = Callable[[Mapping[Site, Tensor], Tensor], Tensor]


class Reads(NamedTuple):
    """What some steps read from unedited runs."""

    taken: list[tuple[type, Site, Positions]]  # as `Sources.taken` has them
    edges: set[type]  # `Edge`, `Circuit`, or for the slopes of all, `Edges`

    @classmethod
    def of(cls, model: HookedModel, steps: Iterable[Step]) -> "Reads":
        kinds = dict.fromkeys(
            (type(step.edit), step.target.hook, step.target.layer, step.target.positions) for step in steps
        )
        taken = [
            (kind, Target(hook, layer, None, at).site(model), at)
            for kind, hook, layer, at in kinds
            if kind in (Patch, Restore)
        ]
        return cls(list(taken), {kind for kind, *_ in kinds} & {Edge, Circuit})

    @property
    def of_donors(self) -> bool:
        return bool(self.edges) or any(kind is Patch for kind, _, _ in self.taken)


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

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.model)

    def measure(self, prompts: Sequence[Prompt], readout: Readout, whole_text: bool = False) -> Tensor:
        """The readout of each unedited run."""
        return self.sweep(prompts, readout, whole_text)[:, 0]

    def sweep(
        self,
        prompts: Sequence[Prompt],
        readout: Readout,
        whole_text: bool = False,
        variants: Sequence[Steps] = (),
        base: Steps = (),
        receivers: Receivers | None = None,
    ) -> Tensor:
        """The readout of the baseline and then of each variant, [prompt, 1 + variant, ...].

        Args:
            whole_text: Give the readout every position, and not only the final one.
            base: Steps that come first in every variant, and that make the baseline.
            receivers: Let edits of z act only along their direct paths to these.
        """
        steps = [*base, *(step for variant in variants for step in variant)]
        circuits = {number: each[0].edit for number, each in enumerate(variants) if type(each[0].edit) is Circuit}
        others = {number: base + each for number, each in enumerate(variants) if number not in circuits}
        reads = Reads.of(self.model, steps)

        def run(indices: list[int]) -> Tensor:
            chosen, index = [prompts[each] for each in indices], self._as_tensor(indices)
            if reads.of_donors:
                self.run_with_donors(chosen)
            sources, batch = self.sources(chosen, reads), self.batch(chosen, whole_text)
            baseline = (
                batch.vary(Changes.of(self.model, Forks.of([base]), chosen, sources))[:, 0] if base else batch.final()
            )
            results, order = [readout(baseline[:, None], baseline, index)], [-1]
            for numbers in self._side_by_side(chosen, others, whole_text):
                forks = Forks.of([others[each] for each in numbers], share=self.restarts and not receivers)
                changes = Changes.of(self.model, forks, chosen, sources)
                outputs = receivers.reach(self.model, batch, changes) if receivers else batch.vary(changes)
                results.append(readout(outputs[:, forks.asked], baseline, index))
                order += numbers
            for number, circuit in circuits.items():
                tap = circuit_tap(self.model, self.graph, circuit.kept, sources.donated)
                output = batch.rerun(tap, len(chosen[0].resolve(self.graph.positions)))
                results.append(readout(output[:, None], baseline, index))
                order.append(number)
            return torch.cat(results, dim=1)[:, torch.tensor(order).argsort()]

        large = bool(reads.edges) or any(_is_large(site, at, prompts[0]) for _, site, at in reads.taken)
        positions = list(dict.fromkeys(step.target.positions for step in steps))
        return self.in_batches(prompts, positions, run, every_layer=large, runs_each=1 + reads.of_donors)

    def with_counterfactuals(self, prompts: Sequence[Prompt], readout: Readout, whole_text: bool = False) -> Tensor:
        """The readout of each prompt, and of a whole prompt that its target answers, [prompt, 2, ...]."""

        def run(indices: list[int]) -> Tensor:
            chosen = [prompts[each] for each in indices]
            others = [cast(Prompt, each.counterfactual or each.donor) for each in chosen]
            groups = _grouped(range(len(others)), lambda index: shape_of(others[index].sequence))
            outputs = [self.batch([others[index] for index in group], whole_text).final() for group in groups]
            own = self.batch(chosen, whole_text).final()
            return readout(torch.stack([own, _in_order(outputs, groups)], dim=1), own, self._as_tensor(indices))

        return self.in_batches(prompts, [], run, runs_each=2)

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

    def _side_by_side(
        self, prompts: Sequence[Prompt], variants: Mapping[int, Steps], whole_text: bool
    ) -> Iterator[list[int]]:
        """The variants that share a batch: those that start at one position, in order of entry, as many as fit."""
        length, keys = len(prompts[0].sequence), list(variants)
        first = functools.cache(lambda at: min(min(each.resolve(at), default=length - 1) for each in prompts))
        starts = {key: min(first(step.target.positions) for step in steps) for key, steps in variants.items()}
        for numbers in _grouped((keys[each] for each in in_running_order(list(variants.values()))), starts.__getitem__):
            tokens_each = len(prompts) * (length if whole_text else length - starts[numbers[0]])
            yield from _even_parts(numbers, max(1, self._tokens_at_once(length) // tokens_each))

    def run_with_donors(self, prompts: Sequence[Prompt]) -> None:
        """In one pass, so that what prompts and donors have in common is computed once."""
        length = len(prompts[0].sequence)
        if self.restarts:
            self.batch([each for one in prompts for each in (one, one.donor) if each and len(each.sequence) == length])

    # The methods below serve passes that need gradients, which are written as a `run` for `in_batches`.

    def sources(self, prompts: Sequence[Prompt], reads: Reads) -> Sources:
        taken: dict[Any, Tensor] = {}
        for group in _grouped(reads.taken, lambda each: (each[0], each[2])):
            (kind, _, at), sites = group[0], [site for _, site, _ in group]
            seen = (self.from_donors if kind is Patch else self._read)(prompts, sites, at)
            taken |= {(kind, site, at): x for site, x in seen.items()}
        if not reads.edges:
            return Sources(taken)
        graph, senders = self.graph, sender_sites(self.model)
        every = list(dict.fromkeys([*senders, *input_sites(self.model)]))
        # Single edges start from the prompt's own sums, circuits from the donor's, and slopes from neither.
        own = self._read(
            prompts,
            every if Edge in reads.edges or not self.restarts else senders * (Edges in reads.edges),
            graph.positions,
        )
        donated = self.from_donors(
            prompts, every if Circuit in reads.edges or not self.restarts else senders, graph.positions
        )
        graph.require_sums(own, donated)
        return Sources(taken, graph, own, donated, {site: donated[site] - own[site] for site in senders if site in own})

    def both_sides(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions
    ) -> tuple[dict[Site, Tensor], dict[Site, Tensor]]:
        """One batch's activations, and its donors'."""
        self.run_with_donors(prompts)
        return self._read(prompts, sites, positions), self.from_donors(prompts, sites, positions)

    def from_donors(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        donors = [cast(Prompt, prompt.donor) for prompt in prompts]
        groups = _grouped(range(len(donors)), lambda index: shape_of(donors[index].sequence))
        seen = [self._read([donors[index] for index in group], sites, positions) for group in groups]
        return {site: _in_order([part[site] for part in seen], groups) for site in sites}

    def _read(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        return self.batch(prompts).read(sites, Where.of(prompts, positions, self.model.device))

    def batch(self, prompts: Sequence[Prompt], whole_text: bool = False) -> Restart | Whole:
        """It is valid until the engine runs other prompts."""
        sequences = [prompt.sequence for prompt in prompts]
        if not self.restarts:
            return Whole(self.model, sequences, whole_text)
        ids, n_tokens = cast(list[Ids], sequences), len(sequences) * len(sequences[0])
        self.model.require_fit(len(ids[0]), min(map(min, ids)), max(map(max, ids)))
        if self._clean is None or self._clean.spare < n_tokens:
            keep = self._footprint.kept_tokens(self._reuse) >> self._halvings
            self._clean = CleanRuns(self.model, keep, spare=max(n_tokens, self._tokens_at_once(1)))
        return Restart(self.model, self._clean, ids, whole_text)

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
        """Call `run` on the indices of each batch. Its prompts have one shape, and equally many `positions`."""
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
