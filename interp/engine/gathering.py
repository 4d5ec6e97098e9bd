"""The second part of the engine: gathering the activations of one batch, for its edits to write or to be read."""

import functools
from collections.abc import Collection, Sequence
from typing import cast

from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine.actions import Sources
from interp.engine.arrivals import arrivals
from interp.engine.batches import alike, grouped, in_order
from interp.engine.batching import Batching
from interp.engine.changes import Changes
from interp.engine.edges import Circuit, Edge, Edges, Graph, input_sites, sender_sites
from interp.engine.extent import Extent, Reads
from interp.engine.runner import Runner
from interp.engine.steps import Forks, Source, Step, Steps
from interp.engine.targets import Target
from interp.engine.where import Where, narrow
from interp.engine.whole import Whole
from interp.models.nn.sites import Site


class Gathering(Batching):
    """This part of `Engine` serves the `run` of `in_batches`. Its methods leave their tensors on the device."""

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.model)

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
        sites = list(dict.fromkeys(target.site(self.model) for target in targets))
        observed = runner.observe(changes, sites, positions)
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
