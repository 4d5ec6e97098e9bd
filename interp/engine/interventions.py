"""Interventions as values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.models.heads import Head
from interp.models.model import HookedModel


@dataclass(frozen=True)
class Intervention:
    """Scale the outputs of some heads or, where `scale` is None, replace them with the sweep's source.

    The source decides what a replacement is: a donor's outputs patch or resample, and their average ablates.
    """

    heads: tuple[Head, ...]
    scale: float | None = None

    @property
    def first_layer(self) -> int:
        return min(head.layer for head in self.heads)


@dataclass(frozen=True)
class Edits:
    """Interventions side by side, in order of first layer, as tensors: `z + mask * (target(z) - z)`."""

    first_layers: list[int]
    later_layers: frozenset[int]  # those that some variant edits after its first
    mask: Tensor  # [layer, variant, 1, head, 1]
    scale: Tensor  # [variant, 1, 1, 1], as is `replace`
    replace: Tensor

    @classmethod
    def of(cls, interventions: Sequence[Intervention], model: HookedModel) -> "Edits":
        cfg = model.cfg
        mask = torch.zeros(cfg.n_layers, len(interventions), 1, cfg.n_heads, 1)
        cells = [(head.layer, variant, head.index) for variant, each in enumerate(interventions) for head in each.heads]
        layers, variants, heads = zip(*cells, strict=True)
        mask[layers, variants, 0, heads] = 1
        what = torch.tensor([(each.scale or 0.0, each.scale is None) for each in interventions])
        scale, replace = what.to(model.device, model.dtype).T[..., None, None, None]
        first_layers = [each.first_layer for each in interventions]
        later_layers = frozenset(layer for layer, variant, _ in cells if layer > first_layers[variant])
        return cls(first_layers, later_layers, mask.to(model.device, model.dtype), scale, replace)

    def apply(self, z: Tensor, layer: int, variants: slice, source: Tensor | None) -> Tensor:
        """Edit z [prompt, variant, position, head, d_head]. `source` is [prompt, layer, position, head, d_head]."""
        target = z * self.scale[variants]
        if source is not None:
            target = target + self.replace[variants] * source[:, layer, None]
        return blend(z, target, self.mask[layer, variants])


def blend(x: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The one form of every edit. Its derivative by `mask` is the first-order estimate of its effect."""
    return x + mask * (target - x)
