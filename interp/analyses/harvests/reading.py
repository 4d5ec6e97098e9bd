"""Running a corpus's windows through a model, in batches that waste little on padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.analyses.harvests.layout import StoredSite, StoredType, bytes_a_token
from interp.data.corpus import Window
from interp.data.prompts import Prompt
from interp.edits import At
from interp.engine.batches import even_parts, grouped
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.memory import MIB
from interp.engine.targets import Target, targets_of
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, short_name

_SIGNIFICANT_BITS = 4  # of a padded length, so that padding adds at most an eighth
_TOKENS_IN_A_CPU_SHARD = 576  # more are no faster
_BYTES_IN_A_SHARD = 256 * MIB  # elsewhere

Batch = tuple[list[int], dict[str, Tensor]]  # its prompts' indices, and by file, [prompt, position, width]


def sites_to_store(model: HookedModel, places: Sequence[At]) -> tuple[StoredSite, ...]:
    """Describe each layer of each place, by running the model once on a short prompt."""
    targets: dict[Site, Target] = {}
    for place in places:
        for target in targets_of(model, place):
            if targets.setdefault(target.site(model), target).units != target.units:
                raise InterpError(f"{target.site(model).name} is named twice, with other units. List them in one At.")

    def shapes_of(activations: Mapping[Site, Tensor], _: Tensor) -> dict[Site, torch.Size]:
        return {site: values.shape for site, values in activations.items()}

    ((_, shapes),) = Engine(model).read_batches([Prompt((0,))], list(targets), ("all",), shapes_of)
    return tuple(_described(model, target, shapes[site]) for site, target in targets.items())


def _described(model: HookedModel, target: Target, shape: torch.Size) -> StoredSite:
    """Describe a target whose whole site has the shape [prompt, position, unit, width]."""
    site = target.site(model)
    *_, n_units, unit_width = shape
    _, unit_numbers = model.find_site(target.hook)
    first_unit = unit_numbers[0]
    return StoredSite(
        name=str(site.name),
        site=short_name(target.hook),
        layer=target.layer,
        units=tuple(first_unit + index for index in target.units) if target.units else None,
        first_unit=first_unit,
        n_units=len(target.units) if target.units else n_units,
        unit_width=unit_width,
        has_keys="key" in site.axes,
    )


@dataclass(frozen=True)
class WindowReader:
    """Reads the stored sites of some windows, wherever the experiment runs its work."""

    experiment: Experiment
    sites: tuple[StoredSite, ...]
    dtype: StoredType

    @property
    def tokens_in_a_shard(self) -> int:
        options = self.experiment.options
        if self.experiment.model.device.type == "cpu" and not (options.scheduler or options.workers):
            return _TOKENS_IN_A_CPU_SHARD
        return max(1, _BYTES_IN_A_SHARD // bytes_a_token(self.sites, self.dtype))

    def read(self, windows: Mapping[int, Window]) -> Iterator[tuple[str, dict[int, Tensor]]]:
        """Yield a site's file, and the activations [position, width] of some windows, under those windows' keys."""
        model = self.experiment.model
        prompts = self._padded({row: window.prompt for row, window in windows.items()})
        shards: list[list[int]] = []
        for rows in grouped(prompts, lambda row: len(prompts[row].ids)):
            length = len(prompts[rows[0]].ids)
            shards += even_parts(rows, max(1, self.tokens_in_a_shard // length))

        work = partial(_read_shard, sites=self.sites, dtype=getattr(torch, self.dtype))
        by_shard = self.experiment.executor.map(model, work, [[prompts[row] for row in rows] for rows in shards])
        for shard_rows, batches in zip(shards, by_shard, strict=True):
            for indices, by_file in batches:
                lengths = {shard_rows[index]: len(windows[shard_rows[index]].prompt.ids) for index in indices}
                while by_file:  # each is let go before the next shard is run
                    file, values = by_file.popitem()
                    yield file, {row: values[index, :length] for index, (row, length) in enumerate(lengths.items())}

    def _padded(self, prompts: dict[int, Prompt]) -> dict[int, Prompt]:
        """Lengthen prompts of nearly one length to the longest of them, if later tokens cannot reach earlier ones."""
        model = self.experiment.model
        if not model.cfg.causal or model.is_hooked or any(site.has_keys for site in self.sites):
            return prompts
        padded = {}
        for rows in grouped(prompts, lambda row: _rounded_up(len(prompts[row].ids))):
            longest = max(len(prompts[row].ids) for row in rows)
            for row in rows:
                ids = prompts[row].ids
                padded[row] = Prompt(ids + ids[-1:] * (longest - len(ids)))
        return padded


def _rounded_up(length: int) -> int:
    step = 2 ** max(0, length.bit_length() - _SIGNIFICANT_BITS)
    return length + -length % step


def _read_shard(
    engine: Engine, prompts: Sequence[Prompt], sites: Sequence[StoredSite], dtype: torch.dtype
) -> list[Batch]:
    hooks = [cast(Site, engine.model.hook_dict[site.name]) for site in sites]

    def as_stored(activations: Mapping[Site, Tensor], _: Tensor) -> dict[str, Tensor]:
        pairs = zip(sites, hooks, strict=True)
        return {site.file: _as_stored(engine, site, activations[hook], dtype) for site, hook in pairs}

    return list(engine.read_batches(prompts, hooks, ("all",), as_stored))


def _as_stored(engine: Engine, site: StoredSite, activations: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn activations [prompt, position, unit, width] into [prompt, position, unit × width], on the CPU."""
    if site.units:
        activations = activations[:, :, [number - site.first_unit for number in site.units]]
    if site.has_keys:
        activations = F.pad(activations, (0, site.unit_width - activations.shape[-1]))
    extremes = torch.stack(activations.aminmax())
    if site.has_keys:  # the score of a masked key is minus infinity
        extremes = extremes.clamp(min=0)
    engine.require_finite(extremes)
    if not extremes.to(dtype).isfinite().all():
        raise InterpError(
            f"{site.name} reaches {extremes.abs().max():.3g}, which {dtype} cannot hold. Use the dtype bfloat16."
        )
    return activations.flatten(2).to(dtype).cpu()
