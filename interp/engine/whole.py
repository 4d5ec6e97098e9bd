"""The general way to run variants: whole sequences through the whole model, one variant at a time.

It serves where restarting would be wrong: while a user's hooks are attached, and where attention is not causal, so
that an edit can reach earlier positions.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from interp.engine.changes import Changes, Where
from interp.engine.variants import Z
from interp.models.inputs import AnyPrompt
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, Recorder, Site, Tap
from interp.models.nn.stack import Stack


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
        recorded = {}

        def record(site: Site, activations: Tensor) -> Tensor:
            recorded[site] = where.pick(site.to_units(activations))
            return activations

        self.final(Tap({site: partial(record, site) for site in sites}))
        return recorded

    def rerun(self, tap: Tap, n_positions: int, first_layer: int = 0) -> Tensor:
        assert n_positions == self.length
        return self.final(tap)

    def vary(self, changes: Changes) -> Tensor:
        outputs = [self.final(self._tap(changes, variant)) for variant in range(len(changes))]
        return torch.stack(outputs, dim=1)

    def send(self, changes: Changes, receivers: Sequence[Site]) -> tuple[Tensor, dict[Site, Tensor]]:
        edited = self._positions[sorted(changes.positions())]
        clean = Recorder(self._model.sites(Z), self._positions)
        self.final(clean)

        outputs = []
        received = []
        for variant in range(len(changes)):
            tap = self._tap(changes, variant)
            frozen = {}
            for site, clean_z in clean.seen.items():
                edit = tap.edits.get(site, torch.clone)
                frozen[site] = partial(_replace_with, edit(clean_z))
            recorder = Recorder(receivers, edited)
            outputs.append(self.final(Tap({**frozen, **recorder.edits})))
            received.append(recorder.seen)
        by_site = {site: torch.stack([of_variant[site] for of_variant in received], dim=1) for site in receivers}
        return torch.stack(outputs, dim=1), by_site

    def _tap(self, changes: Changes, variant: int) -> Tap:
        alone = range(variant, variant + 1)
        return changes.tap(changes.select(alone), alone, self._positions)


def _replace_with(value: Tensor, _: Tensor) -> Tensor:
    return value
