"""The general way to run variants: whole sequences through the whole model, one variant at a time.

It serves where restarting would be wrong: while a user's hooks are attached, and where attention is not causal, so
that an edit can reach earlier positions.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from interp.engine.changes import Changes, Where, edited_positions
from interp.engine.variants import Z
from interp.models.inputs import AnyPrompt
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, Recorder, Site, Tap
from interp.models.nn.stack import Stack


class Whole:
    """One batch of prompts of one length, with the methods of `Restart`."""

    def __init__(self, model: HookedModel, prompts: Sequence[AnyPrompt], whole_text: bool = False) -> None:
        self._model, self._whole_text = model, whole_text
        self._inputs = model.join(prompts)
        self.length = len(prompts[0])
        self._positions = torch.arange(self.length, device=model.device)

    def final(self, tap: Tap = NO_EDITS) -> Tensor:
        if self._whole_text:
            return self._model.read_at(self._model.residual(self._inputs[0], tap), tap, slice(None))
        return self._model.final(self._inputs, tap)

    def embeddings(self) -> dict[Site, Tensor]:
        """Each stack's first residual stream."""
        stacks = [each for each in self._model.modules() if isinstance(each, Stack) and "blocks" in each._modules]
        inputs = zip(stacks, self._inputs, strict=True)
        return {stack.blocks[0].hook_resid_pre: stack.residual(each, stop_at_layer=0) for stack, each in inputs}

    def read(self, sites: Sequence[Site], where: Where) -> dict[Site, Tensor]:
        seen = {}

        def record(site: Site, x: Tensor) -> Tensor:
            seen[site] = where.pick(site.to_units(x))
            return x

        self.final(Tap({site: partial(record, site) for site in sites}))
        return seen

    def rerun(self, tap: Tap, n_positions: int, first_layer: int = 0) -> Tensor:
        assert n_positions == self.length
        return self.final(tap)

    def vary(self, changes: Changes) -> Tensor:
        return torch.stack([self.final(self._tap(changes, variant)) for variant in range(len(changes))], dim=1)

    def send(self, changes: Changes, receivers: Sequence[Site]) -> tuple[Tensor, dict[Site, Tensor]]:
        edited = self._positions[sorted(edited_positions(changes.select(range(len(changes)))))]
        clean = Recorder(self._model.sites(Z), self._positions)
        self.final(clean)
        finals, received = [], []
        for variant in range(len(changes)):
            tap, recorder = self._tap(changes, variant), Recorder(receivers, edited)
            frozen = {site: partial(_instead, tap.edits.get(site, torch.clone)(z)) for site, z in clean.seen.items()}
            finals.append(self.final(Tap({**frozen, **recorder.edits})))
            received.append(recorder.seen)
        by_site = {site: torch.stack([seen[site] for seen in received], dim=1) for site in receivers}
        return torch.stack(finals, dim=1), by_site

    def _tap(self, changes: Changes, variant: int) -> Tap:
        alone = range(variant, variant + 1)
        return changes.tap(changes.select(alone), alone, self._positions)


def _instead(value: Tensor, _: Tensor) -> Tensor:
    return value
