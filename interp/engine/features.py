"""Which of a dictionary's features are active in the runs of a sweep."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from interp.data.columns import as_table
from interp.data.dataset import Dataset
from interp.data.prompts import Positions, Prompt
from interp.data.tables import read_table
from interp.edits import At, Edit, Mean
from interp.engine.changes import Changes, chained
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.extent import Reads
from interp.engine.scoring import scorers_of
from interp.engine.shards import split
from interp.engine.steps import Forks, Steps
from interp.engine.sweep import prepare
from interp.engine.targets import Target, targets_of
from interp.engine.where import Where
from interp.engine.whole import Whole
from interp.errors import InterpError
from interp.metrics import Metric
from interp.models.nn.sites import Site, Tap


def active_features(
    experiment: Experiment, edit: Edit, dataset: Dataset, metrics: Sequence[Metric] = (), base: Sequence[Edit] = ()
) -> Tensor:
    """Return [layer, feature]: whether the feature is nonzero at the edit's positions, in any run that the sweep reads.

    Those runs are the prompts with and without `base`, their donors, and the reference of a `Mean`.
    """
    targets = targets_of(experiment.model, cast(At, edit.at))
    prompts, base_steps, _ = prepare(experiment, dataset, [], metrics, base)
    work = partial(_active_in_sweep, targets=targets, metrics=metrics, base=base_steps)
    masks = list(experiment.map(work, split(prompts, experiment.shard_size), "active features"))

    if isinstance(edit, Mean) and edit.reference is not None:
        reference = read_table(as_table(edit.reference), experiment.model, experiment.options.bos)
        shards = split(reference.prompts, experiment.shard_size)
        masks += experiment.map(partial(_active_unedited, targets=targets), shards, "active features")
    return torch.stack(masks).any(0)


def _active_in_sweep(
    engine: Engine, prompts: Sequence[Prompt], targets: Sequence[Target], metrics: Sequence[Metric], base: Steps
) -> Tensor:
    # A metric runs the start of a longer answer after the prompt, and an edit of all positions reaches those tokens.
    sequences = list(prompts)
    for scorer in scorers_of(engine, prompts, metrics):
        sequences += [sequence for sequence in scorer.sequences if sequence.continuation]
    donors = [sequence.donor for sequence in sequences if sequence.donor]
    donors = [donor for donor in donors if _has_positions(donor, targets[0].positions)]
    active = _active_unedited(engine, [*sequences, *donors], targets)
    if base:
        active = active | _active_under(engine, sequences, targets, base)
    return active


def _has_positions(donor: Prompt, positions: Positions) -> bool:
    """Say whether a donor has its prompt's positions. It need not, unless something is patched from it."""
    try:
        return bool(donor.resolve(positions))
    except InterpError:
        return False


def _active_unedited(engine: Engine, prompts: Sequence[Prompt], targets: Sequence[Target]) -> Tensor:
    """Return [layer, feature]: whether the feature is nonzero in the unedited run of any of these prompts."""
    sites = [target.site(engine.model) for target in targets]
    by_prompt = engine.read(prompts, sites, targets[0].positions, lambda features, _: _are_nonzero(features, sites))
    return by_prompt.any(0)


def _active_under(engine: Engine, prompts: Sequence[Prompt], targets: Sequence[Target], base: Steps) -> Tensor:
    """Return [layer, feature]: whether the feature is nonzero in any of these prompts, under the edits of `base`."""
    model = engine.model
    sites = [target.site(model) for target in targets]
    reads = Reads.of(model, base)

    def run(indices: list[int]) -> Tensor:
        batch = [prompts[index] for index in indices]
        where = Where.of(batch, targets[0].positions, model.device)
        is_active: dict[Site, Tensor] = {}

        def record(site: Site, features: Tensor) -> Tensor:
            is_active[site] = where.pick(site.to_units(features)) != 0
            return features

        runner = Whole(model, [prompt.sequence for prompt in batch])
        changes = Changes.of(model, Forks.of([base]), batch, engine.sources(batch, reads))
        only_variant = range(1)
        all_positions = torch.arange(runner.length, device=model.device)
        editing = changes.tap(changes.select(only_variant), only_variant, all_positions)
        recording = Tap({site: partial(record, site) for site in sites})
        runner.final(chained([editing, recording]))
        return _are_nonzero(is_active, sites)

    positions = [targets[0].positions, *(step.target.positions for step in base)]
    by_prompt = engine.in_batches(prompts, positions, run, every_layer=True, runs_each=2 if reads.of_donors else 1)
    return by_prompt.any(0)


def _are_nonzero(features: Mapping[Site, Tensor], sites: Sequence[Site]) -> Tensor:
    """Return [prompt, site, feature], from each site's activations [prompt, position, feature, 1]."""
    return torch.stack([features[site].any(dim=(1, 3)) for site in sites], dim=1)
