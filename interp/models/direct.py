"""Direct contributions: how much of a margin each head and MLP writes straight to the logits.

With every norm's scale held fixed, the margin is linear in what is written to the residual stream. A model gives that
linear function, and `direct_contributions` divides it among the writers.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.models.nn.sites import Site

Activations = Mapping[Site, Tensor]  # each at one position, so [prompt, d_model] or [prompt, head, d_head]


@dataclass(frozen=True)
class LinearMargin:
    """The margin, as a constant plus the product of each writer's activation with a slope.

    The writers are the first `hook_resid_pre` and then, in the order of the layers, each `hook_z` and each output of
    an MLP or a recurrent layer. A slope has the shape of its writer's activation.
    """

    slopes: Activations
    constant: Tensor  # [prompt]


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


def direct_contributions(margin: LinearMargin, seen: Activations, n_layers: int) -> Attribution:
    """Divide a margin among its writers. `seen` holds their activations, and any terms of relational heads."""
    contributions = {site: _dot(slope, seen[site]) for site, slope in margin.slopes.items()}
    first, *in_blocks = contributions
    head_sites = [site for site in in_blocks if "head" in site.axes]
    mlp_sites = [site for site in in_blocks if "head" not in site.axes]  # a recurrent layer counts among the MLPs

    heads = torch.stack([contributions[site] for site in head_sites], dim=1)
    mlp_layers = heads.new_zeros(len(heads), n_layers)
    for site in mlp_sites:
        mlp_layers[:, site.layer()] += contributions[site]

    head_slopes = [margin.slopes[site] for site in head_sites]
    return Attribution(
        heads=heads,
        relation_terms=_relational_terms("hook_z_relation", seen, head_slopes, like=heads),
        symbol_terms=_relational_terms("hook_z_symbol", seen, head_slopes, like=heads),
        embedding=contributions[first],
        mlps=mlp_layers.sum(1),
        biases=margin.constant,
        mlp_layers=mlp_layers,
    )


def total_written(slopes: Activations, seen: Activations) -> Tensor:
    """Add up what all the writers contribute to the margin, [prompt]."""
    by_writer = [_dot(slope.flatten(1), seen[site].flatten(1)) for site, slope in slopes.items()]
    return torch.stack(by_writer).sum(0)


def _relational_terms(hook: str, seen: Activations, head_slopes: list[Tensor], like: Tensor) -> Tensor:
    """Compute the contribution of one term of the relational heads' outputs, [prompt, layer, head]."""
    terms = torch.zeros_like(like)
    for site, activation in seen.items():
        if str(site.name).endswith(hook):
            layer = site.layer()
            relational = slice(-activation.shape[1], None)  # relational heads come last
            terms[:, layer, relational] = _dot(head_slopes[layer][:, relational], activation)
    return terms


def _dot(slope: Tensor, activation: Tensor) -> Tensor:
    return (slope * activation).sum(-1)
