"""From the residual stream to the logits, in float32 whatever the weights are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from interp.errors import InterpError
from interp.models.config import ModelConfig
from interp.models.nn.block import Block
from interp.models.nn.kernels import linear
from interp.models.nn.layers import Linear, Norm, soft_cap
from interp.models.nn.sites import NO_HOOKS, Site
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.origin import Origin


@dataclass(frozen=True)
class Attribution:
    """A margin as a sum of direct contributions: the heads, the embedding, the MLPs and the biases.

    Where a model caps its logits softly, they sum to the margin before that cap, since the cap is not linear.
    """

    heads: Tensor  # [prompt, layer, head]
    relation_terms: Tensor  # these two divide a relational head's contribution, and are zero for other heads
    symbol_terms: Tensor
    embedding: Tensor  # [prompt], as are the rest
    mlps: Tensor
    biases: Tensor  # of the norms, the attention outputs and the logits
    mlp_layers: Tensor  # [prompt, layer]: divides `mlps`


class Readout:
    """The part of `HookedModel` that the analyses read its output through."""

    if TYPE_CHECKING:  # what the model supplies
        origin: Origin
        blocks: Sequence[Block]
        ln_final: Norm
        unembed: Linear

        @property
        def whole_cfg(self) -> ModelConfig: ...
        @property
        def activation_dtype(self) -> torch.dtype: ...
        @property
        def alterations(self) -> list[str]: ...
        def modules(self) -> Iterator[nn.Module]: ...

    def read_logits(self, residual: Tensor) -> Tensor:
        """Every logit, for a residual [..., d_model]."""
        uncapped = linear(self._normed(residual), self.unembed.weight, self.unembed.bias)
        return soft_cap(uncapped, self.whole_cfg.logit_cap)

    def read_margin(self, residual: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """logit(positive) − logit(negative), for a residual [prompt, variant, d_model], without the other logits."""
        normed, cap = self._normed(residual), self.whole_cfg.logit_cap
        if cap is None:  # subtracting the directions first loses less to rounding where the logits are large
            along = (normed * self._direction(positive, negative)[:, None]).sum(-1)
            return along + self._offset(positive, negative)[:, None]
        ids = torch.stack([positive, negative], dim=1)
        both = normed @ at_least_float32(self.unembed.weight[ids]).mT + self.unembed.bias_or_zeros()[ids][:, None]
        capped = soft_cap(both, cap)
        return capped[..., 0] - capped[..., 1]

    def direct_sites(self) -> list[Site]:
        """What `attribute` reads."""
        kinds = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post", "z", "z_relation", "z_symbol")
        return [
            site for site in self.modules() if isinstance(site, Site) and str(site.name).split(".hook_")[-1] in kinds
        ]

    def attribute(self, seen: Mapping[Site, Tensor], positive: Tensor, negative: Tensor) -> Attribution:
        """Carry the margin's direction back through every norm on the residual path, each with its scale held fixed.

        `seen` holds the `direct_sites` at one position, without the position axis.
        """
        direction, biases = self.ln_final.pull_back(
            self._direction(positive, negative), seen[self.blocks[-1].hook_resid_post]
        )
        by_layer, mlps, biases = [], [], biases + self._offset(positive, negative)
        for block in reversed(self.blocks):
            if block.hook_resid_mid and not block.norm_first:
                direction, bias = block.ln2.pull_back(direction, seen[block.hook_resid_mid] + seen[block.hook_mlp_out])
                biases = biases + bias
            mlps.append((direction * seen[block.hook_mlp_out]).sum(-1))
            if not block.norm_first:
                direction, bias = block.ln1.pull_back(direction, seen[block.hook_resid_pre] + seen[block.hook_attn_out])
                biases = biases + bias
            onto_output = direction
            if block.ln1_post:  # an RMSNorm, so it adds no bias
                written = block.attn.write(seen[block.attn.hook_z].to(self.activation_dtype), NO_HOOKS)
                onto_output, _ = block.ln1_post.pull_back(direction, written)
            onto_z, bias = block.attn.pull_back(onto_output)
            terms = onto_z.new_zeros(3, *onto_z.shape[:2])
            for row, site in enumerate((block.attn.hook_z, block.attn.hook_z_relation, block.attn.hook_z_symbol)):
                if site is not None:
                    last = slice(-seen[site].shape[1], None)  # relational heads come last
                    terms[row, :, last] = (seen[site] * onto_z[:, last]).sum(-1)
            by_layer.append(terms)
            biases = biases + bias
        embedding = (direction * seen[self.blocks[0].hook_resid_pre]).sum(-1)
        heads, relation_terms, symbol_terms = torch.stack(by_layer[::-1], dim=2)
        mlp_layers = torch.stack(mlps[::-1], dim=1)
        output = self._normed(seen[self.blocks[-1].hook_resid_post]) * self._direction(positive, negative)
        parts = heads.sum((1, 2)) + embedding + mlp_layers.sum(1) + biases - self._offset(positive, negative)
        if ((output.sum(-1) - parts).abs() > 1e-3 * output.abs().sum(-1)).any() and any(self.alterations):
            raise InterpError(
                f"Direct contributions do not add up to the margin: {self.origin.name} has {self.alterations[0]}, "
                "which change what reaches the residual stream. Remove them, or edit only hook_z, the MLPs and what "
                "they read."
            )
        return Attribution(heads, relation_terms, symbol_terms, embedding, mlp_layers.sum(1), biases, mlp_layers)

    def _normed(self, residual: Tensor) -> Tensor:
        """Hooks on the final norm expect whole sequences, so `final` runs them, and they are left out here."""
        return self.ln_final.forward(at_least_float32(residual), NO_HOOKS)

    def _offset(self, positive: Tensor, negative: Tensor) -> Tensor:
        if self.unembed.bias is None:
            return torch.zeros_like(positive)
        return self.unembed.bias[positive] - self.unembed.bias[negative]

    def _direction(self, positive: Tensor, negative: Tensor) -> Tensor:
        return at_least_float32(self.unembed.weight[positive]) - at_least_float32(self.unembed.weight[negative])
