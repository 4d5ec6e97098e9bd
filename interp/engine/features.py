"""Which of a dictionary's features are active on some prompts."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.engine.variants import Target
from interp.errors import InterpError
from interp.models.nn.sites import Site


def active_features(experiment: Experiment, targets: Sequence[Target], prompts: Sequence[Prompt]) -> Tensor:
    """[target, feature]: whether it is nonzero, at the targets' positions, in some prompt or donor."""
    donors = [prompt.donor for prompt in prompts if prompt.donor and _has(prompt.donor, targets[0])]
    shards = split([*prompts, *donors], 2 * experiment.shard_size)
    return torch.stack(list(experiment.map(partial(_active, targets=targets), shards, "active features"))).any(0)


def _has(donor: Prompt, target: Target) -> bool:
    """Unless something is patched from it, a donor need not have its prompt's positions."""
    try:
        return bool(donor.resolve(target.positions))
    except InterpError:
        return False


def _active(engine: Engine, prompts: Sequence[Prompt], targets: Sequence[Target]) -> Tensor:
    sites, found = [target.site(engine.model) for target in targets], []

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        found.append(torch.stack([seen[site].any(dim=(0, 1, 3)) for site in sites]).cpu())
        return torch.zeros(len(rows))

    engine.read(prompts, sites, targets[0].positions, reader)
    return torch.stack(found).any(0)
