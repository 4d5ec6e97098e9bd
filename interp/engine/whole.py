"""The general way to run variants: whole sequences through the whole model.

It serves where restarting would be wrong: while a user's hooks are attached, and in a model that is not causal.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from interp.engine.interventions import Edits, blend
from interp.models.model import HookedModel
from interp.models.sites import NO_EDITS, Tap
from interp.text import Ids


class Whole:
    """One batch of prompts of one length, with the methods of `Restart`."""

    def __init__(self, model: HookedModel, prompts: Sequence[Ids]) -> None:
        self._model = model
        self._tokens = torch.tensor(prompts, device=model.device)

    def final(self, tap: Tap = NO_EDITS) -> Tensor:
        return self._model.residual(self._tokens, tap)[:, -1]

    def outputs(self, positions: list[int]) -> Tensor:
        seen = []

        def record(layer: int, z: Tensor) -> Tensor:
            seen.append(z[:, positions])
            return z

        self.final(self._at_every_z(record))
        return torch.stack(seen, dim=1)

    def replay(self, tap: Tap) -> None:
        self.final(tap)

    def vary(self, edits: Edits, positions: list[int], source: Tensor | None) -> Tensor:
        edited = torch.tensor(positions, device=self._model.device)

        def edit(variant: int, layer: int, z: Tensor) -> Tensor:
            changed = edits.apply(z[:, None, edited], layer, slice(variant, variant + 1), source)
            return z.index_copy(1, edited, changed[:, 0])

        taps = (self._at_every_z(partial(edit, variant)) for variant in range(len(edits.first_layers)))
        return torch.stack([self.final(tap).clone() for tap in taps], dim=1)

    @torch.enable_grad()
    def slopes(self, positions: list[int], source: Tensor, metric: Callable[[Tensor], Tensor]) -> Tensor:
        """The derivative of `metric` as each head's z moves toward `source`, [prompt, layer, head]."""
        edited = torch.tensor(positions, device=self._model.device)
        masks = source.new_zeros(*source.shape[:2], 1, source.shape[3], 1).requires_grad_()

        def edit(layer: int, z: Tensor) -> Tensor:
            return z.index_copy(1, edited, blend(z[:, edited], source[:, layer], masks[:, layer]))

        (slopes,) = torch.autograd.grad(metric(self.final(self._at_every_z(edit))[:, None]).sum(), masks)
        return slopes[:, :, 0, :, 0]

    def _at_every_z(self, edit: Callable[[int, Tensor], Tensor]) -> Tap:
        return Tap({block.attn.hook_z: partial(edit, layer) for layer, block in enumerate(self._model.blocks)})
