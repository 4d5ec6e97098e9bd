"""The engine: the only way that analyses run a model."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine.batches import even_parts, grouped, in_order
from interp.engine.batching import Output, is_large
from interp.engine.changes import Changes
from interp.engine.edges import Circuit
from interp.engine.extent import Extent, Reads
from interp.engine.gathering import Gathering
from interp.engine.keeping import Keeper, Keeping
from interp.engine.resumed import reruns_prefix
from interp.engine.rewiring import circuit_tap
from interp.engine.steps import Forks, Steps, in_running_order
from interp.engine.targets import Target, Z
from interp.engine.where import in_batch
from interp.models.inputs import shape_of
from interp.models.nn.sites import Site
from interp.models.nn.sixteen_bits import at_least_float32, multiplies_bfloat16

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


class Engine(Gathering):
    """An engine runs prompts of any lengths, in batches that fit a memory budget.

    It remembers clean runs, in up to `reuse` bytes, so it must not outlive a change to the model's weights. A method
    that returns a tensor gives one row for each prompt, in order, on the CPU.

    This file runs sweeps and readings. The base classes split prompts into batches (`batching.py`), and gather one
    batch's activations (`gathering.py`).
    """

    @functools.cached_property
    def _multiplies_differences(self) -> bool:
        return self.model.dtype == torch.bfloat16 and multiplies_bfloat16(self.model.device)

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
        for numbers, outputs in self._run_circuits(prompts, sweep, sources.donated):
            columns.append(sweep.readout(outputs, baseline, rows))
            order += numbers
        return torch.cat(columns, dim=1)[:, torch.tensor(order).argsort()]

    def _run_circuits(
        self, prompts: Sequence[Prompt], sweep: _Sweep, donated: Mapping[Site, Tensor]
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the circuits that share a pass, and their outputs [prompt, circuit, ...]."""
        if not sweep.circuits:
            return
        length = max(len(prompt.sequence) for prompt in prompts)
        n_positions = len(prompts[0].resolve(self.graph.positions))
        n_tokens = self._tokens_at_once(length, every_layer=True, runs_each=2)
        for numbers in even_parts(list(sweep.circuits), max(1, n_tokens // (len(prompts) * length))):
            kept = torch.stack([sweep.circuits[number].kept for number in numbers])
            runner = self.batch([*prompts] * len(numbers), sweep.whole_text)
            outputs = runner.rerun(circuit_tap(self.model, self.graph, kept, donated), n_positions)
            yield numbers, outputs.unflatten(0, (len(numbers), -1)).transpose(0, 1)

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

        takes_much = any(is_large(str(site.name), positions, prompts[0]) for site in sites)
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
