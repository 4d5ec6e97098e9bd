"""From the residual stream to the logits, in float32 whatever the weights are."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.models.kernels import linear
from interp.models.layers import at_least_float32
from interp.models.model import HookedModel
from interp.models.sites import Site


def logits(model: HookedModel, residual: Tensor) -> Tensor:
    return linear(model.ln_final(at_least_float32(residual)), at_least_float32(model.unembed.weight))


def margin(model: HookedModel, residual: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """logit(positive) − logit(negative), without the rest of the vocabulary. [prompt, variant, d] to [prompt, variant]."""
    return (model.ln_final(at_least_float32(residual)) * _direction(model, positive, negative)[:, None]).sum(-1)


@dataclass(frozen=True)
class Attribution:
    """A margin as a sum of direct contributions. `(per_z * z).sum(-1)` is each head's."""

    per_z: Tensor  # [prompt, layer, head, d_head]
    embedding: Tensor  # [prompt], as are the rest
    mlps: Tensor
    biases: Tensor  # of the norms and of the attention outputs


def attribution_sites(model: HookedModel) -> list[Site]:
    return [
        site
        for block in model.blocks
        for site in (
            block.hook_resid_pre,
            block.hook_attn_out,
            block.hook_resid_mid,
            block.hook_mlp_out,
            block.hook_resid_post,
        )
    ]


def attribute(model: HookedModel, seen: Mapping[Site, Tensor], positive: Tensor, negative: Tensor) -> Attribution:
    """Carry the margin's direction back through every norm on the residual path, each with its scale held fixed.

    `seen` holds the `attribution_sites` at one position, as [prompt, d_model].
    """
    direction, biases = model.ln_final.pull_back(
        _direction(model, positive, negative), seen[model.blocks[-1].hook_resid_post]
    )
    per_z, mlps = [], torch.zeros_like(biases)
    for block in reversed(model.blocks):
        if not block.norm_first:
            direction, bias = block.ln2.pull_back(direction, seen[block.hook_resid_mid] + seen[block.hook_mlp_out])
            biases = biases + bias
        mlps = mlps + (direction * seen[block.hook_mlp_out]).sum(-1)
        if not block.norm_first:
            direction, bias = block.ln1.pull_back(direction, seen[block.hook_resid_pre] + seen[block.hook_attn_out])
            biases = biases + bias
        onto_z, bias = block.attn.pull_back(direction)
        per_z.append(onto_z)
        biases = biases + bias
    embedding = (direction * seen[model.blocks[0].hook_resid_pre]).sum(-1)
    return Attribution(torch.stack(per_z[::-1], dim=1), embedding, mlps, biases)


def _direction(model: HookedModel, positive: Tensor, negative: Tensor) -> Tensor:
    return at_least_float32(model.unembed.weight[positive]) - at_least_float32(model.unembed.weight[negative])
