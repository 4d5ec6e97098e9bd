"""The engine: the only way that analyses run a model."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar, cast

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine.actions import Sources
from interp.engine.arrivals import arrivals
from interp.engine.batches import alike, even_parts, grouped, in_order
from interp.engine.changes import Changes
from interp.engine.clean import CleanRuns
from interp.engine.edges import Circuit, Edge, Edges, Graph, input_sites, sender_sites
from interp.engine.extent import Extent, Reads
from interp.engine.keeping import Keeper, Keeping
from interp.engine.memory import Footprint, default_budget, is_out_of_memory
from interp.engine.restart import Restart, can_restart
from interp.engine.resumed import Resumed, can_resume, reruns_prefix
from interp.engine.rewiring import circuit_tap
from interp.engine.runner import Runner
from interp.engine.steps import Forks, OtherModel, Source, Step, Steps, in_running_order
from interp.engine.targets import Target, Z
from interp.engine.where import Where, in_batch, narrow
from interp.engine.whole import Whole
from interp.errors import InterpError
from interp.models.inputs import shape_of
from interp.models.model import HookedModel
from interp.models.nn.sites import Site
from interp.models.nn.sixteen_bits import SIXTEEN_BITS, at_least_float32, multiplies_bfloat16, sparing_memory
from interp.models.text import Ids

Output = TypeVar("Output")

# Takes the last residual [prompt, variant, d_model], the baseline's [prompt, d_model], and the prompts' indices in the
# list that the engine was given. Returns [prompt, variant, ...]. For a whole text, d_model has positions before it.
# Where a sweep has an `outcome`, its activations [position, unit, width] stand in place of the last residual.
Readout = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes a batch's activations [prompt, position, unit, width] by site, and its prompts' indices.
Reader = Callable[[Mapping[Site, Tensor], Tensor], Output]


@dataclass(frozen=True)
class _Sweep:
    """What every batch of one sweep runs. A variant's key is its place in the list that the sweep was given."""

    prompts: Sequence[Prompt]
    readout: Readout
    whole_text: bool
    base: Steps
    variants: Mapping[int, Steps]  # all but the circuits, each after the steps of the base
    circuits: Mapping[int, Circuit]
    outcome: Target | None
    reads: Reads
    keeper: Keeper | None


class Engine:
    """An engine runs prompts of any lengths, in batches that fit a memory budget.

    It remembers clean runs, in up to `reuse` bytes, so it must not outlive a change to the model's weights. A method
    that returns a tensor gives one row for each prompt, in order, on the CPU.
    """

    def __init__(self, model: HookedModel, memory: int | None = None, reuse: int = 0) -> None:
        model.require_analysable()
        self.model = model
        self.budget = memory or default_budget(model.device)
        self.restarts = can_restart(model)
        self._resumes = can_resume(model)
        self._reuse = min(reuse, self.budget // 2)
        self._reserved = 0  # bytes of the budget, for what decoding keeps
        self._footprint = Footprint.of(model)
        self._halvings = 0  # of the batch size, one for each time that memory ran out
        self._clean: CleanRuns | None = None
        self._depth: int | None = None  # see `shallow`
        self._others: dict[OtherModel, Engine] = {}  # for the models that patches read
        self._multiplies_differences = model.dtype == torch.bfloat16 and multiplies_bfloat16(model.device)

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.model)

    def shallow(self, depth: int) -> "Engine":
        """Give an engine that can only read unedited runs, in the first `depth` layers, and runs no later ones."""
        engine = Engine(self.model, self.budget - self._reuse)
        engine._depth = depth
        return engine

    # Measuring the model's output

    def measure(self, prompts: Sequence[Prompt], readout: Readout, whole_text: bool = False) -> Tensor:
        """Return the readout of each unedited run, [prompt, ...]."""
        return self.sweep(prompts, readout, whole_text)[:, 0]

    def sweep(
        self,
        prompts: Sequence[Prompt],
        readout: Readout,
        whole_text: bool = False,
        variants: Sequence[Steps] = (),
        base: Steps = (),
        outcome: Target | None = None,
        keeper: Keeper | None = None,
    ) -> Tensor:
        """Return the readout of the baseline and then of each variant, [prompt, 1 + variant, ...].

        Args:
            whole_text: Give the readout every position, and not only the final one.
            base: Steps that come first in every variant, and that make the baseline.
            outcome: Give the readout this activation, and not the last residual.
            keeper: Is shown the unedited run's keys and values, and then those that each variant changes. With it,
                there must be no base, and the model must be one that restarts or resumes.
        """
        circuits: dict[int, Circuit] = {}
        after_base: dict[int, Steps] = {}
        for number, variant in enumerate(variants):
            first_edit = variant[0].edit
            if type(first_edit) is Circuit:
                circuits[number] = first_edit
            else:
                after_base[number] = base + variant
        steps = [*base, *chain.from_iterable(variants)]
        reads = Reads.of(self.model, steps)
        sweep = _Sweep(prompts, readout, whole_text, base, after_base, circuits, outcome, reads, keeper)

        extent = Extent.of(self.model, steps, [outcome] if outcome else [])
        return self.in_batches(
            prompts,
            extent.counted,
            functools.partial(self._sweep_batch, sweep),
            every_layer=bool(reads.edges) or self.takes_much(reads.taken, prompts[0]),
            runs_each=2 if reads.of_donors else 1,
            pads=not whole_text and self.can_pad_for(extent, prompts),
            runs_ahead=not reads.of_donors,
        )

    def _sweep_batch(self, sweep: _Sweep, indices: list[int]) -> Tensor:
        prompts = [sweep.prompts[index] for index in indices]
        rows = self._as_tensor(indices)
        if sweep.reads.of_donors:
            self.run_with_donors(prompts)
        sources = self.sources(prompts, sweep.reads)
        # Under a base, a variant's difference from the unedited run is mostly the base's, and so is its rounding.
        differences = self._multiplies_differences and not sweep.base and not sweep.keeper
        runner = self.batch(prompts, sweep.whole_text, differences)
        keeping = Keeping(runner, sweep.keeper, indices) if sweep.keeper else None

        def run(variants: Sequence[Steps], numbers: Sequence[int] = ()) -> Tensor:
            forks = Forks.of(variants, share=self.restarts and not sweep.outcome and not keeping)
            if keeping:
                keeping.expect(forks, numbers)
            changes = Changes.of(self.model, forks, prompts, sources)
            if sweep.outcome is None:
                return runner.vary(changes)[:, forks.asked]
            (activations,) = self._observe(runner, prompts, changes, [sweep.outcome])
            return activations[:, forks.asked]

        if sweep.base:
            baseline = run([sweep.base])[:, 0]
        elif sweep.outcome:
            (baseline,) = self.read_targets(runner, prompts, [sweep.outcome])
        else:
            baseline = runner.final()

        columns = [sweep.readout(baseline[:, None], baseline, rows)]
        order = [-1]  # the variant of each column; the baseline sorts first
        for numbers in self._side_by_side(prompts, sweep):
            outputs = run([sweep.variants[number] for number in numbers], numbers)
            columns.append(sweep.readout(outputs, baseline, rows))
            order += numbers
        for number, circuit in sweep.circuits.items():
            tap = circuit_tap(self.model, self.graph, circuit.kept, sources.donated)
            n_positions = len(prompts[0].resolve(self.graph.positions))
            output = runner.rerun(tap, n_positions)
            columns.append(sweep.readout(output[:, None], baseline, rows))
            order.append(number)
        return torch.cat(columns, dim=1)[:, torch.tensor(order).argsort()]

    def _side_by_side(self, prompts: Sequence[Prompt], sweep: _Sweep) -> Iterator[list[int]]:
        """Yield the variants that share a pass: as many as fit of those that start at one position, by their entry."""
        variants = sweep.variants
        length = max(len(prompt.sequence) for prompt in prompts)

        @functools.cache
        def earliest(positions: Positions) -> int:
            return min(chain.from_iterable(in_batch(prompts, positions)), default=length - 1)

        def start_of(number: int) -> int:
            edited = min(earliest(step.target.positions) for step in variants[number])
            return min(edited, earliest(sweep.outcome.positions)) if sweep.outcome else edited

        numbers = list(variants)
        by_entry = [numbers[index] for index in in_running_order(list(variants.values()))]
        runs_every_position = sweep.whole_text or reruns_prefix(self.model)
        for group in grouped(by_entry, start_of):
            n_positions = length if runs_every_position else length - start_of(group[0])
            tokens_per_variant = len(prompts) * n_positions
            yield from even_parts(group, max(1, self._tokens_at_once(length) // tokens_per_variant))

    def with_counterfactuals(
        self, prompts: Sequence[Prompt], readout: Readout, whole_text: bool = False, outcome: Target | None = None
    ) -> Tensor:
        """Return the readout of each prompt, and of a whole prompt that its target answers, [prompt, 2, ...]."""

        def output_of(batch: Sequence[Prompt]) -> Tensor:
            runner = self.batch(batch, whole_text)
            return self.read_targets(runner, batch, [outcome])[0] if outcome else runner.final()

        def run(indices: list[int]) -> Tensor:
            pairs = [prompts[index] for index in indices]
            counterfactuals = [cast(Prompt, pair.counterfactual or pair.donor) for pair in pairs]
            groups = grouped(range(len(pairs)), lambda row: shape_of(counterfactuals[row].sequence))
            by_group = [output_of([counterfactuals[row] for row in group]) for group in groups]
            baseline = output_of(pairs)
            both = torch.stack([baseline, in_order(by_group, groups)], dim=1)
            return readout(both, baseline, self._as_tensor(indices))

        extent = Extent.of(self.model, [], [outcome] if outcome else [])
        return self.in_batches(prompts, extent.counted, run, runs_each=2)

    # Reading activations

    def read_batches(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions, reader: Reader[Output]
    ) -> Iterator[tuple[list[int], Output]]:
        """Yield the indices of each batch's prompts, and what `reader` makes of their activations in unedited runs.

        The reader may return anything, and the batches come in any order. If memory runs out, a batch is split and
        read again, so the reader must have no side effect. Nothing here checks that the numbers are finite.
        """
        read = self._read_in_one_pass if "all" in positions else self._read

        def run(indices: list[int]) -> Output:
            batch = [prompts[index] for index in indices]
            stored = read(batch, sites, positions)
            activations = {site: at_least_float32(values) for site, values in stored.items()}
            return reader(activations, self._as_tensor(indices))

        takes_much = any(_is_large(str(site.name), positions, prompts[0]) for site in sites)
        pads = self.can_pad(sites, [positions], prompts)
        return self.run_batches(prompts, [positions], run, every_layer=takes_much, pads=pads)

    def read(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions, reader: Reader[Tensor]
    ) -> Tensor:
        """Join the batches of `read_batches`, for a reader that returns [prompt, ...]."""
        return self._join(self.read_batches(prompts, sites, positions, reader))

    def outputs(self, prompts: Sequence[Prompt], positions: Positions, hook: str = Z) -> Tensor:
        """Return one site's activations in every layer, [prompt, layer, position, unit, width]."""
        sites = self.model.sites(hook)

        def stack_layers(activations: Mapping[Site, Tensor], _: Tensor) -> Tensor:
            return torch.stack([activations[site] for site in sites], dim=1)

        return self.read(prompts, sites, positions, stack_layers)

    # Working on one batch. These methods serve the `run` of `in_batches`, and leave their tensors on the device.

    def batch(self, prompts: Sequence[Prompt], whole_text: bool = False, differences: bool = False) -> Runner:
        """Return the fastest runner that is right for the model. It is valid until the engine runs other prompts."""
        sequences = [prompt.sequence for prompt in prompts]
        if self._resumes:
            return Resumed(self.model, sequences, whole_text)
        if not self.restarts:
            return Whole(self.model, sequences, whole_text)
        ids = cast(list[Ids], sequences)
        longest = max(map(len, ids))
        lowest_id = min(map(min, ids))
        highest_id = max(map(max, ids))
        self.model.require_fit(longest, lowest_id, highest_id)
        return Restart(self.model, self._clean_runs(sum(map(len, ids))), ids, whole_text, differences)

    def _clean_runs(self, n_tokens: int) -> CleanRuns:
        """Return the store of clean runs, which is made anew if it has no room for a batch of `n_tokens`."""
        if self._clean is None or self._clean.spare < n_tokens:
            keep = self._footprint.kept_tokens(self._reuse) >> self._halvings
            self._clean = CleanRuns(self.model, keep, spare=max(n_tokens, self._tokens_at_once(1)), depth=self._depth)
        return self._clean

    def run_with_donors(self, prompts: Sequence[Prompt]) -> None:
        """Run the prompts and their donors in one pass, so that what they have in common is computed once."""
        if not self.restarts:
            return
        lengths = {len(prompt.sequence) for prompt in prompts}
        together = []
        for prompt in prompts:
            together.append(prompt)
            if prompt.donor and len(prompt.donor.sequence) in lengths:
                together.append(prompt.donor)
        self.batch(together)

    def sources(self, prompts: Sequence[Prompt], reads: Reads) -> Sources:
        """Gather the activations that a batch's edits read, from unedited runs of the prompts and their donors."""
        taken: dict[Source, Tensor] = {}
        for sources in grouped(reads.taken, lambda source: (source.prefers_donor, source.other)):
            taken.update(zip(sources, self._take(prompts, sources), strict=True))
        if not reads.edges:
            return Sources(taken, functools.partial(self._arrivals, prompts, Sources(taken)))

        prompt_sites, donor_sites = self._sites_for_edges(reads.edges)
        clean = self._read(prompts, prompt_sites, self.graph.positions)
        donated = self.from_donors(prompts, donor_sites, self.graph.positions)
        self.graph.require_sums(clean, donated)
        senders = [site for site in sender_sites(self.model) if site in clean]
        differences = {site: self.graph.difference(site, donated[site], clean[site]) for site in senders}
        return Sources(taken, graph=self.graph, clean=clean, donated=donated, differences=differences)

    def _take(self, prompts: Sequence[Prompt], sources: Sequence[Source]) -> list[Tensor]:
        """Read sources that are all in the same run: that of one model, on the prompts or on their donors."""
        other = sources[0].other
        engine = self.for_other(other) if other else self
        read_in = [sources[0].prompt_of(prompt) for prompt in prompts]
        taken = engine._read_unlike(read_in, [source.target for source in sources])
        return [values.to(self.model.device, self.model.activation_dtype) if other else values for values in taken]

    def for_other(self, other: OtherModel) -> "Engine":
        """Give the engine of a model that patches read."""
        if other not in self._others:
            self._others[other] = Engine(other.model, self.budget, self._reuse // 2)
        return self._others[other]

    def _read_unlike(self, prompts: Sequence[Prompt], targets: Sequence[Target]) -> list[Tensor]:
        """Read targets in prompts that may not fit in one batch, since their lengths differ."""
        extent = Extent.of(self.model, [], targets)
        groups = alike(prompts, extent.counted, self.can_pad_for(extent, prompts))
        by_group = []
        for group in groups:
            batch = [prompts[index] for index in group]
            by_group.append(self.read_targets(self.batch(batch), batch, targets))
        return [in_order(list(parts), groups) for parts in zip(*by_group, strict=True)]

    def _arrivals(self, prompts: Sequence[Prompt], sources: Sources, steps: Sequence[Step]) -> dict[Step, Tensor]:
        tokens_at_once = self._tokens_at_once(max(len(prompt.sequence) for prompt in prompts))
        return arrivals(self.model, self.batch(prompts), prompts, sources, steps, tokens_at_once)

    def read_targets(self, runner: Runner, prompts: Sequence[Prompt], targets: Sequence[Target]) -> list[Tensor]:
        """Return each target's activations in one batch's unedited run, [prompt, position, unit, width]."""
        places = {target: (target.site(self.model), target.positions) for target in targets}
        by_place = {}
        for group in grouped(dict.fromkeys(places.values()), lambda place: place[1]):
            _, positions = group[0]
            read = runner.read([site for site, _ in group], Where.of(prompts, positions, self.model.device))
            by_place.update({(site, positions): values for site, values in read.items()})
        return [narrow(by_place[places[target]], target, prompts) for target in targets]

    def under_edits(self, prompts: Sequence[Prompt], steps: Steps, targets: Sequence[Target]) -> list[Tensor]:
        """Return each target's activations in one batch, [prompt, position, unit, width], in a run with these steps."""
        if not steps:
            return self.read_targets(self.batch(prompts), prompts, targets)
        reads = Reads.of(self.model, steps)
        if reads.of_donors:
            self.run_with_donors(prompts)
        sources = self.sources(prompts, reads)
        runner = self.batch(prompts)
        changes = Changes.of(self.model, Forks.of([steps]), prompts, sources)
        return [activations[:, 0] for activations in self._observe(runner, prompts, changes, targets)]

    def _observe(
        self, runner: Runner, prompts: Sequence[Prompt], changes: Changes, targets: Sequence[Target]
    ) -> list[Tensor]:
        """Return each target's activations in each variant, [prompt, variant, position, unit, width]."""
        wheres = [Where.of(prompts, target.positions, self.model.device) for target in targets]
        positions = sorted(frozenset().union(*(where.anywhere for where in wheres)))
        observed = runner.observe(
            changes, list(dict.fromkeys(target.site(self.model) for target in targets)), positions
        )
        by_target = []
        for target, where in zip(targets, wheres, strict=True):
            activations = where.pick_among(observed[target.site(self.model)], positions)
            by_target.append(narrow(activations, target, prompts))
        return by_target

    def _sites_for_edges(self, kinds: Collection[type]) -> tuple[list[Site], list[Site]]:
        """Return the sites that edges of these kinds read in the prompts, and those that they read in the donors."""
        senders = sender_sites(self.model)
        senders_and_sums = list(dict.fromkeys([*senders, *input_sites(self.model)]))
        if not self.restarts:
            return senders_and_sums, senders_and_sums
        # Single edges start from the prompt's own sums, circuits from the donor's, and slopes from neither.
        donor_sites = senders_and_sums if Circuit in kinds else senders
        if Edge in kinds:
            return senders_and_sums, donor_sites
        if Edges in kinds:
            return senders, donor_sites
        return [], donor_sites

    def both_sides(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions
    ) -> tuple[dict[Site, Tensor], dict[Site, Tensor]]:
        """Return one batch's activations, and those of its donors."""
        self.run_with_donors(prompts)
        return self._read(prompts, sites, positions), self.from_donors(prompts, sites, positions)

    def from_donors(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        """Return the activations of one batch's donors, [prompt, position, unit, width]."""
        donors = [cast(Prompt, prompt.donor) for prompt in prompts]
        groups = alike(donors, [positions], self.can_pad(sites, [positions], donors))
        by_group = [self._read([donors[index] for index in group], sites, positions) for group in groups]
        return {site: in_order([activations[site] for activations in by_group], groups) for site in sites}

    def _read(self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions) -> dict[Site, Tensor]:
        return self.batch(prompts).read(sites, Where.of(prompts, positions, self.model.device))

    def _read_in_one_pass(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], positions: Positions
    ) -> dict[Site, Tensor]:
        """Read prompts of one length without the clean runs, which would take every layer, and some of them twice."""
        runner = Whole(self.model, [prompt.sequence for prompt in prompts])
        return runner.read(sites, Where.of(prompts, positions, self.model.device))

    def _as_tensor(self, indices: list[int]) -> Tensor:
        return torch.tensor(indices, device=self.model.device)

    # Splitting prompts into batches

    def can_pad_for(self, extent: Extent, prompts: Sequence[Prompt]) -> bool:
        """Say whether prompts of several lengths may share a batch of a run that has this extent."""
        return not extent.has_paths and self.can_pad(extent.sites, extent.positions, prompts)

    def takes_much(self, sources: Iterable[Source], prompt: Prompt) -> bool:
        """Say whether keeping these sources may take more than a batch's ordinary working memory."""
        return any(
            _is_large(source.target.hook, source.target.positions, source.prompt_of(prompt)) for source in sources
        )

    def can_pad(self, sites: Collection[Site], positions: Sequence[Positions], prompts: Sequence[Prompt] = ()) -> bool:
        """Say whether prompts of several lengths may share a batch that reads or edits these sites and positions."""
        if not self.restarts or self.model.whole_cfg.graph_filter:
            return False
        if any("key" in site.axes for site in sites) or any("all" in places for places in positions):
            return False
        # A dictionary that skips a prompt's first tokens finds them at the start of the batch.
        dictionaries = self.model.dictionaries
        n_skipped = max((dictionaries[site].skips_first for site in sites if site in dictionaries), default=0)
        if not n_skipped:
            return True
        resolved = (prompt.resolve(places) for prompt in prompts for places in positions)
        return all(index >= n_skipped for index in chain.from_iterable(resolved))

    def in_batches(
        self,
        prompts: Sequence[Prompt],
        positions: Sequence[Positions],
        run: Callable[[list[int]], Tensor],
        every_layer: bool = False,
        runs_each: int = 1,
        pads: bool = False,
        runs_ahead: bool = False,
    ) -> Tensor:
        """Join the batches of `run_batches`, for a `run` that returns [prompt, ...]."""
        return self._join(self.run_batches(prompts, positions, run, every_layer, runs_each, pads, runs_ahead))

    def run_batches(
        self,
        prompts: Sequence[Prompt],
        positions: Sequence[Positions],
        run: Callable[[list[int]], Output],
        every_layer: bool = False,
        runs_each: int = 1,
        pads: bool = False,
        runs_ahead: bool = False,
    ) -> Iterator[tuple[list[int], Output]]:
        """Call `run` on the indices of each batch, whose prompts are `alike`, and yield the indices and its output.

        A batch that runs out of memory is split, and run again.

        Args:
            positions: Those that `run` reads or edits.
            every_layer: Leave room for every block's intermediate results, as a backward pass needs.
            runs_each: How many runs' worth of memory each prompt takes.
            pads: Let prompts of several lengths share a batch. See `can_pad`.
            runs_ahead: Make the clean runs of several small batches in one pass, for a `run` that needs them.
        """
        groups = alike(prompts, positions, pads)
        n_run_ahead = 0  # groups
        for number, group in enumerate(groups):
            if runs_ahead and number >= n_run_ahead:
                n_run_ahead = number + self._run_ahead(prompts, groups[number:])
            length = len(prompts[group[-1]].sequence)
            batch_size = max(1, self._tokens_at_once(length, every_layer, runs_each) // length)
            waiting = deque(even_parts(group, batch_size))
            while waiting:
                try:
                    output = self._run_batch(run, waiting[0])
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._shrink(length)
                    batch_size = max(1, len(waiting[0]) // 2)
                    waiting = deque(even_parts(list(chain.from_iterable(waiting)), batch_size))
                else:
                    yield waiting.popleft(), output

    def _run_ahead(self, prompts: Sequence[Prompt], groups: Sequence[list[int]]) -> int:
        """Make the clean runs of as many of the first groups as fit in one pass, and say how many those are.

        A few short prompts multiply slowly. The clean runs spend no product on padding, so they take any lengths.
        """
        if not self.restarts or self.model.whole_cfg.graph_filter:
            return len(groups)
        together: list[int] = []
        longest = 0
        n_groups = 0
        for group in groups:
            longest = max(longest, len(prompts[group[-1]].sequence))
            if (len(together) + len(group)) * longest > self._tokens_at_once(longest):
                break
            together += group
            n_groups += 1
        if n_groups > 1:
            try:
                self._run_batch(lambda indices: self.batch([prompts[index] for index in indices]), together)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):  # if it is, each batch makes its own clean runs
                    raise
        return n_groups

    @torch.inference_mode(False)
    @torch.no_grad()
    def _run_batch(self, run: Callable[[list[int]], Output], indices: list[int]) -> Output:
        with sparing_memory() if self.model.dtype in SIXTEEN_BITS else nullcontext():
            return run(indices)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _join(self, batches: Iterable[tuple[list[int], Tensor]]) -> Tensor:
        """Put the batches' rows into one tensor, in the order of their prompts."""
        groups = []
        outputs = []
        for indices, output in batches:
            groups.append(indices)
            outputs.append(output)
        joined = in_order(outputs, groups).cpu()  # the only wait for the device
        self.require_finite(joined)
        return joined

    def require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise InterpError(
                f"{self.model.origin.name} gave a non-finite result. Check its weights, any attached hooks, "
                "the edits' values and your own functions."
            )

    @contextmanager
    def reserving_half(self) -> Iterator[int]:
        """Give the caller half of the bytes that batches may take, and keep batches within the rest meanwhile."""
        self._reserved = (self.budget - self._reuse) // 2
        try:
            yield self._reserved
        finally:
            self._reserved = 0

    def _tokens_at_once(self, length: int, every_layer: bool = False, runs_each: int = 1) -> int:
        n_tokens = self._footprint.rows(self.budget - self._reuse - self._reserved, length, every_layer, runs_each)
        return max(1, n_tokens >> self._halvings)

    def _shrink(self, length: int) -> None:
        """Halve all later batches and drop the clean runs, after memory ran out on prompts of this length."""
        if self._tokens_at_once(length) == 1:
            raise InterpError(
                f"Out of memory with one prompt of {length} tokens. Free some memory, or use shorter prompts."
            ) from None
        self._halvings += 1
        self._clean = None


def _is_large(hook: str, positions: Positions, prompt: Prompt) -> bool:
    """Say whether keeping this site of every layer may take more than a batch's ordinary working memory."""
    return len(prompt.resolve(positions)) > 1 and not hook.endswith(Z)
