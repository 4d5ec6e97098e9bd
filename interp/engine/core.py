"""The engine: the only way that analyses run a model."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.edits import Patch, Restore
from interp.engine.batches import alike, even_parts, grouped, in_order
from interp.engine.changes import Changes, Sources, Where, in_batch
from interp.engine.clean import CleanRuns
from interp.engine.edges import Circuit, Edge, Edges, Graph, input_sites, sender_sites
from interp.engine.memory import Footprint, default_budget, is_out_of_memory
from interp.engine.paths import Receivers
from interp.engine.restart import Restart, can_restart
from interp.engine.resumed import Resumed
from interp.engine.rewiring import circuit_tap
from interp.engine.variants import Forks, Step, Steps, Target, Z, in_running_order
from interp.engine.whole import Whole
from interp.errors import InterpError
from interp.models.bridged.model import BridgedModel
from interp.models.inputs import shape_of
from interp.models.model import HookedModel
from interp.models.nn.sites import Site
from interp.models.nn.sixteen_bits import SIXTEEN_BITS, at_least_float32, multiplies_bfloat16, sparing_memory
from interp.models.text import Ids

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
    """Runs prompts of any lengths, in batches that fit a memory budget.

    An engine remembers clean runs, in up to `reuse` bytes, so it must not outlive a change to the model's weights.
    Every method returns one row for each prompt, in order, on the CPU.
    """

    def __init__(self, model: HookedModel, memory: int | None = None, reuse: int = 0) -> None:
        model.require_analysable()
        self.model = model
        self.budget = memory or default_budget(model.device)
        self._reuse = min(reuse, self.budget // 2)
        self._footprint = Footprint.of(model)
        self._halvings = 0  # of the batch size, one for each time that memory ran out
        self._clean: CleanRuns | None = None
        self.restarts = can_restart(model)
        self._differences = model.dtype == torch.bfloat16 and multiplies_bfloat16(model.device)
        self._resumes = isinstance(model, BridgedModel) and model.shortcuts.restarts and not model.is_hooked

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
            # Under a base, a variant's difference from the unedited run is mostly the base's, and so is its rounding.
            sources, batch = self.sources(chosen, reads), self.batch(chosen, whole_text, self._differences and not base)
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
        edited_sites = {step.target.site(self.model) for step in steps}
        pads = not (whole_text or receivers) and self.can_pad(edited_sites, positions, prompts)
        return self.in_batches(prompts, positions, run, every_layer=large, runs_each=1 + reads.of_donors, pads=pads)

    def with_counterfactuals(self, prompts: Sequence[Prompt], readout: Readout, whole_text: bool = False) -> Tensor:
        """The readout of each prompt, and of a whole prompt that its target answers, [prompt, 2, ...]."""

        def run(indices: list[int]) -> Tensor:
            chosen = [prompts[each] for each in indices]
            others = [cast(Prompt, each.counterfactual or each.donor) for each in chosen]
            groups = grouped(range(len(others)), lambda index: shape_of(others[index].sequence))
            outputs = [self.batch([others[index] for index in group], whole_text).final() for group in groups]
            own = self.batch(chosen, whole_text).final()
            return readout(torch.stack([own, in_order(outputs, groups)], dim=1), own, self._as_tensor(indices))

        return self.in_batches(prompts, [], run, runs_each=2)

    def read(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions, reader: Reader) -> Tensor:
        """What `reader` makes of the sites' activations in unedited runs."""

        def run(indices: list[int]) -> Tensor:
            seen = self._read([prompts[each] for each in indices], sites, positions)
            return reader({site: at_least_float32(x) for site, x in seen.items()}, self._as_tensor(indices))

        large = any(_is_large(site, positions, prompts[0]) for site in sites)
        pads = self.can_pad(sites, [positions], prompts)
        return self.in_batches(prompts, [positions], run, every_layer=large, pads=pads)

    def can_pad(self, sites: Collection[Site], positions: Sequence[Positions], prompts: Sequence[Prompt] = ()) -> bool:
        """Whether prompts of several lengths may share a batch, when these sites and positions are read or edited."""
        if not self.restarts or self.model.whole_cfg.graph_filter:
            return False
        if any("key" in site.axes for site in sites) or any("all" in places for places in positions):
            return False
        # A dictionary that skips a prompt's first tokens finds them at the start of the batch.
        dictionaries = self.model.dictionaries
        n_skipped = max((dictionaries[site].skips_first for site in sites if site in dictionaries), default=0)
        if not n_skipped:
            return True
        indices = (index for prompt in prompts for places in positions for index in prompt.resolve(places))
        return all(index >= n_skipped for index in indices)

    def outputs(self, prompts: Sequence[Prompt], positions: Positions, hook: str = Z) -> Tensor:
        """One site's activations in every layer, [prompt, layer, position, unit, width]."""
        sites = self.model.sites(hook)
        return self.read(prompts, sites, positions, lambda seen, _: torch.stack([seen[each] for each in sites], dim=1))

    def _side_by_side(
        self, prompts: Sequence[Prompt], variants: Mapping[int, Steps], whole_text: bool
    ) -> Iterator[list[int]]:
        """The variants that share a batch: those that start at one position, in order of entry, as many as fit."""
        length, keys = max(len(prompt.sequence) for prompt in prompts), list(variants)
        runs_prefix = isinstance(self.model, BridgedModel) and not self.model.shortcuts.reuses_prefix
        first = functools.cache(lambda at: min(min(each, default=length - 1) for each in in_batch(prompts, at)))
        starts = {key: min(first(step.target.positions) for step in steps) for key, steps in variants.items()}
        for numbers in grouped((keys[each] for each in in_running_order(list(variants.values()))), starts.__getitem__):
            tokens_each = len(prompts) * (length if whole_text or runs_prefix else length - starts[numbers[0]])
            yield from even_parts(numbers, max(1, self._tokens_at_once(length) // tokens_each))

    def run_with_donors(self, prompts: Sequence[Prompt]) -> None:
        """In one pass, so that what prompts and donors have in common is computed once."""
        lengths = {len(prompt.sequence) for prompt in prompts}
        if self.restarts:
            self.batch([each for one in prompts for each in (one, one.donor) if each and len(each.sequence) in lengths])

    # The methods below serve passes that need gradients, which are written as a `run` for `in_batches`.

    def sources(self, prompts: Sequence[Prompt], reads: Reads) -> Sources:
        taken: dict[Any, Tensor] = {}
        for group in grouped(reads.taken, lambda each: (each[0], each[2])):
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
        return Sources(
            taken,
            graph,
            own,
            donated,
            {site: graph.difference(site, donated[site], own[site]) for site in senders if site in own},
        )

    def both_sides(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions
    ) -> tuple[dict[Site, Tensor], dict[Site, Tensor]]:
        """One batch's activations, and its donors'."""
        self.run_with_donors(prompts)
        return self._read(prompts, sites, positions), self.from_donors(prompts, sites, positions)

    def from_donors(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        donors = [cast(Prompt, prompt.donor) for prompt in prompts]
        groups = alike(donors, [positions], self.can_pad(sites, [positions], donors))
        seen = [self._read([donors[index] for index in group], sites, positions) for group in groups]
        return {site: in_order([part[site] for part in seen], groups) for site in sites}

    def _read(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        return self.batch(prompts).read(sites, Where.of(prompts, positions, self.model.device))

    def batch(self, prompts: Sequence[Prompt], whole_text: bool = False, differences: bool = False) -> Restart | Whole:
        """It is valid until the engine runs other prompts."""
        sequences = [prompt.sequence for prompt in prompts]
        if isinstance(self.model, BridgedModel) and self._resumes:
            return Resumed(self.model, sequences, whole_text)
        if not self.restarts:
            return Whole(self.model, sequences, whole_text)
        ids, n_tokens = cast(list[Ids], sequences), sum(map(len, sequences))
        self.model.require_fit(max(map(len, ids)), min(map(min, ids)), max(map(max, ids)))
        if self._clean is None or self._clean.spare < n_tokens:
            keep = self._footprint.kept_tokens(self._reuse) >> self._halvings
            self._clean = CleanRuns(self.model, keep, spare=max(n_tokens, self._tokens_at_once(1)))
        return Restart(self.model, self._clean, ids, whole_text, differences)

    def _tokens_at_once(self, length: int, every_layer: bool = False, runs_each: int = 1) -> int:
        rows = self._footprint.rows(self.budget - self._reuse, length, every_layer, runs_each)
        return max(1, rows >> self._halvings)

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
        pads: bool = False,
    ) -> Tensor:
        """Call `run` on the indices of each batch, whose prompts are `alike`."""
        batches, results = [], []
        for group in alike(prompts, positions, pads):
            length = len(prompts[group[-1]].sequence)
            waiting = deque(even_parts(group, max(1, self._tokens_at_once(length, every_layer, runs_each) // length)))
            while waiting:
                try:
                    with sparing_memory() if self.model.dtype in SIXTEEN_BITS else nullcontext():
                        results.append(run(waiting[0]))
                    batches.append(waiting.popleft())
                except (RuntimeError, MemoryError) as error:
                    self._shrink(error, length)
                    left = [index for batch in waiting for index in batch]
                    waiting = deque(even_parts(left, max(1, len(waiting[0]) // 2)))
        result = in_order(results, batches).cpu()  # the only wait for the device
        if not result.isfinite().all():
            raise InterpError(
                f"{self.model.origin.name} gave a non-finite result. Check its weights, any attached hooks, "
                "the edits' values and your own functions."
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
