"""The fast way to run variants: restart from the clean run at the first changed layer and position."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import torch
from torch import Tensor

from interp.engine.clean import CleanRuns
from interp.engine.interventions import Edits
from interp.models.model import HookedModel
from interp.models.sites import Tap
from interp.text import Ids


class Restart:
    """One batch of prompts of one length. Tensors of variants are [prompt, variant, position, ...]."""

    def __init__(self, model: HookedModel, clean: CleanRuns, prompts: Sequence[Ids]) -> None:
        self._model, self._clean = model, clean
        self._nodes = clean.run(prompts)
        self._positions = torch.arange(self._nodes.shape[1], device=model.device)
        self._last = len(model.blocks) - 1

    def final(self) -> Tensor:
        """The last residual at the final position, [prompt, d_model]."""
        nodes = self._nodes[:, -1:]
        return self._model.blocks[-1].finish(self._clean.residual(self._last, nodes), self._clean.z(self._last, nodes))[
            :, 0
        ]

    def outputs(self, positions: list[int]) -> Tensor:
        """Every head's z, [prompt, layer, position, head, d_head]."""
        nodes = self._nodes[:, positions]
        return torch.stack([self._clean.z(layer, nodes) for layer in range(self._last + 1)], dim=1)

    def replay(self, tap: Tap) -> None:
        """Pass the final position through every site again."""
        x = self._clean.residual(0, self._nodes[:, -1:])
        for layer, block in enumerate(self._model.blocks):
            x = block(x, self._positions[-1:], self._clean.state(layer, self._nodes[:, :-1]), tap)

    def vary(self, edits: Edits, positions: list[int], source: Tensor | None) -> Tensor:
        """The last residual at the final position under each edit, [prompt, variant, d_model].

        Variants join the batch after their first layer, so that every layer multiplies all that are under way at once.
        """
        start = positions[0]
        edited = torch.tensor(positions, device=self._model.device) - start
        edits_final = positions[-1] == len(self._positions) - 1
        x = None
        for layer in range(edits.first_layers[0], self._last + 1):
            joining = slice(bisect_left(edits.first_layers, layer), bisect_right(edits.first_layers, layer))
            if layer < self._last:
                x = self._inner_layer(layer, x, joining, edits, start, edited, source)
            else:
                x = self._last_layer(x, joining, edits, start, edits_final, source)
        assert x is not None
        return x[:, :, -1]

    def _inner_layer(
        self,
        layer: int,
        x: Tensor | None,
        joining: slice,
        edits: Edits,
        start: int,
        edited: Tensor,
        source: Tensor | None,
    ) -> Tensor:
        block, nodes = self._model.blocks[layer], self._nodes[:, start:]
        parts = []
        if x is not None:
            z = self._attend(layer, x, start, slice(None))
            if layer in edits.later_layers:
                z = z.index_copy(2, edited, edits.apply(z[:, :, edited], layer, slice(joining.start), source))
            parts.append((x, z))
        if joining.start == joining.stop:
            return block.finish(*parts[0])

        changed = nodes[:, edited]
        z = edits.apply(self._clean.z(layer, changed)[:, None], layer, joining, source)
        parts.append((self._clean.residual(layer, changed)[:, None].expand(*z.shape[:3], -1), z))
        if changed.shape == nodes.shape:
            return block.finish(*_side_by_side(parts))
        # Within its first layer an edit stays at its own positions, so the others keep their clean values.
        *running, joined = (block.finish(*part) for part in parts)
        clean = self._clean.residual(layer + 1, nodes)[:, None].expand(-1, joined.shape[1], -1, -1)
        return torch.cat([*running, clean.index_copy(2, edited, joined)], dim=1)

    def _last_layer(
        self, x: Tensor | None, joining: slice, edits: Edits, start: int, edits_final: bool, source: Tensor | None
    ) -> Tensor:
        """Only the final position is read, so the others give their keys and values and stop."""
        layer, nodes = self._last, self._nodes[:, -1:]
        parts = [] if x is None else [(x[:, :, -1:], self._attend(layer, x, start, slice(-1, None)))]
        clean = (self._clean.residual(layer, nodes), self._clean.z(layer, nodes))
        x, z = (part[:, None].expand(-1, joining.stop - joining.start, *part.shape[1:]) for part in clean)
        x, z = _side_by_side([*parts, (x, z)])
        if edits_final:
            z = edits.apply(z, layer, slice(None), None if source is None else source[:, :, -1:])
        return self._model.blocks[layer].finish(x, z)

    def _attend(self, layer: int, x: Tensor, start: int, asking: slice) -> Tensor:
        block = self._model.blocks[layer]
        queries, state = block.project(x.flatten(0, 1), self._positions[start:], asking=asking)
        past = self._clean.state(layer, self._nodes[:, :start])
        return block.attend(queries, state, past).unflatten(0, x.shape[:2])


def _side_by_side(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    residuals, outputs = zip(*parts, strict=True)
    return torch.cat(residuals, dim=1), torch.cat(outputs, dim=1)
