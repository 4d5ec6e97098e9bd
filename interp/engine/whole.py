"""The general way to run variants: whole sequences through the whole model, one variant at a time.

It serves where restarting would be wrong: while a user's hooks are attached, and where attention is not causal, so
that an edit can reach earlier positions.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from interp.engine.changes import Changes, chained
from interp.engine.targets import Z
from interp.engine.where import Where
from interp.models.inputs import AnyPrompt
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, Recorder, Site, Tap
from interp.models.nn.stack import Stack


class _AllRead(Exception):
    """Raising this ends a pass whose remaining layers nobody reads."""


class Whole:
    """A `Runner` for any model, on one batch of prompts of one length."""

    def __init__(self, model: HookedModel, prompts: Sequence[AnyPrompt], whole_text: bool = False) -> None:
        self._model = model
        self._whole_text = whole_text
        self._inputs = model.join(prompts)  # one tensor for each of the model's stacks
        self.length = len(prompts[0])
        self._positions = torch.arange(self.length, device=model.device)

    def final(self, tap: Tap = NO_EDITS) -> Tensor:
        if self._whole_text:
            residual = self._model.residual(self._inputs[0], tap)
            return self._model.read_at(residual, tap, slice(None))
        return self._model.final(self._inputs, tap)

    def embeddings(self) -> dict[Site, Tensor]:
        """Return each stack's first residual stream, [prompt, position, d_model]."""
        modules = self._model.modules()
        stacks = [module for module in modules if isinstance(module, Stack) and "blocks" in module._modules]
        embeddings = {}
        for stack, inputs in zip(stacks, self._inputs, strict=True):
            embeddings[stack.blocks[0].hook_resid_pre] = stack.residual(inputs, stop_at_layer=0)
        return embeddings

    def read(self, sites: Sequence[Site], where: Where) -> dict[Site, Tensor]:
        return self._record(NO_EDITS, sites, where.pick)

    def _record(self, tap: Tap, sites: Sequence[Site], pick: Callable[[Tensor], Tensor]) -> dict[Site, Tensor]:
        """Run through the tap as far as the last of the sites, and keep what `pick` takes of each one's activations."""
        recorded = {}
        n_sites = len(set(sites))

        def record(site: Site, activations: Tensor) -> Tensor:
            recorded[site] = pick(site.to_units(activations))
            if len(recorded) == n_sites:
                raise _AllRead
            return activations

        with suppress(_AllRead):
            self.final(chained([tap, Tap({site: partial(record, site) for site in sites})]))
        return recorded

    def rerun(self, tap: Tap, n_positions: int, first_layer: int = 0) -> Tensor:
        assert n_positions == self.length
        return self.final(tap)

    def vary(self, changes: Changes) -> Tensor:
        outputs = [self.final(self._tap(changes, variant)) for variant in range(len(changes))]
        return torch.stack(outputs, dim=1)

    def observe(self, changes: Changes, sites: Sequence[Site], positions: Sequence[int]) -> dict[Site, Tensor]:
        return self._record_variants([self._tap(changes, variant) for variant in range(len(changes))], sites, positions)

    def send(self, changes: Changes, receivers: Sequence[Site]) -> dict[Site, Tensor]:
        clean = Recorder(self._model.sites(Z), self._positions)
        self.final(clean)
        frozen = Tap({site: partial(_replace_with, clean_z) for site, clean_z in clean.seen.items()})
        taps = [chained([frozen, self._tap(changes, variant)]) for variant in range(len(changes))]
        return self._record_variants(taps, receivers, sorted(changes.positions()))

    def _record_variants(
        self, taps: Sequence[Tap], sites: Sequence[Site], positions: Sequence[int]
    ) -> dict[Site, Tensor]:
        by_variant = [self._record(tap, sites, lambda values: values[:, list(positions)]) for tap in taps]
        return {site: torch.stack([recorded[site] for recorded in by_variant], dim=1) for site in sites}

    def _tap(self, changes: Changes, variant: int) -> Tap:
        alone = range(variant, variant + 1)
        return changes.tap(changes.select(alone), alone, self._positions)


def _replace_with(value: Tensor, _: Tensor) -> Tensor:
    return value
