"""From the residual stream to the logits, in float32 whatever the weights are."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from interp.errors import InterpError
from interp.models.alterations import refuse_at_output
from interp.models.config import ModelConfig
from interp.models.direct import Activations, Attribution, LinearMargin, direct_contributions, total_written
from interp.models.nn.block import Block
from interp.models.nn.kernels import linear
from interp.models.nn.layers import Linear, Norm, soft_cap
from interp.models.nn.sites import NO_HOOKS, Site, Tap, has_hooks
from interp.models.nn.sixteen_bits import at_least_float32
from interp.models.origin import Origin

_DIRECT_SITES = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post", "z", "z_relation", "z_symbol")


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

    def read_at(self, residual: Tensor, tap: Tap, positions: int | slice = -1) -> Tensor:
        """Keep these positions of the last residual stream [batch, pos, d_model], after hooks have seen all of it.

        The analyses apply the final norm later, to these positions alone, where a hook's edit would land on the wrong
        axes. So a hook on the norm or the unembedding may read, and is refused if it edits.
        """
        self._refuse_edited_norm(residual, tap, positions)
        self._refuse_edited_logits(residual, positions)
        return residual[:, positions].clone()

    def _refuse_edited_norm(self, residual: Tensor, tap: Tap, positions: int | slice) -> None:
        norm = self.ln_final
        if not tap.wants(norm.hook_scale) and not tap.wants(norm.hook_normalized):
            return
        change = norm.normalized(residual, tap) - norm.normalized(residual, NO_HOOKS)
        if change[:, positions].nan_to_num().any():
            raise InterpError(
                "An edit of ln_final holds only when you call the model yourself. "
                "For an analysis, edit the last block's hook_resid_post."
            )

    def _refuse_edited_logits(self, residual: Tensor, positions: int | slice) -> None:
        hooked_names = [name for name in ("ln_final", "unembed") if has_hooks(getattr(self, name))]
        if not hooked_names:
            return
        plain_logits = self.unembed.forward(self.ln_final.forward(residual))  # `forward` passes torch's hooks by
        hooked_logits = self.unembed(self.ln_final(residual.clone()))
        if not torch.equal(hooked_logits[:, positions], plain_logits[:, positions]):
            raise refuse_at_output(" or ".join(hooked_names))

    def run_final_hooks(self, residual: Tensor) -> None:
        """Run the hooks that come after the last block, in a pass that needs no logits."""
        self.ln_final(residual)

    def to_logits(self, residual: Tensor) -> Tensor:
        """Compute the logits of a residual stream [..., d_model] as `forward` does, with its hooks."""
        uncapped = self.unembed(self.ln_final(residual))
        return soft_cap(uncapped, self.whole_cfg.logit_cap)

    def read_logits(self, residual: Tensor) -> Tensor:
        """Compute every logit of a residual stream [..., d_model], and run no hook."""
        uncapped = linear(self._normed(residual), self.unembed.weight, self.unembed.bias)
        return soft_cap(uncapped, self.whole_cfg.logit_cap)

    def read_margin(self, residual: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """Compute logit(positive) − logit(negative), without the other logits.

        `residual` is [prompt, variant, d_model], the ids are [prompt], and the result is [prompt, variant].
        """
        if self.whole_cfg.logit_cap is None:  # subtracting the directions first loses less to rounding
            direction = self._direction(positive, negative)
            along_direction = (self._normed(residual) * direction[:, None]).sum(-1)
            return along_direction + self._offset(positive, negative)[:, None]
        logits = self.read_chosen_logits(residual, torch.stack([positive, negative], dim=1))
        return logits[..., 0] - logits[..., 1]

    def read_chosen_logits(self, residual: Tensor, ids: Tensor) -> Tensor:
        """Compute the logits [prompt, variant, token] of each prompt's ids [prompt, token], without the others."""
        weights = at_least_float32(self.unembed.weight[ids])  # [prompt, token, d_model]
        biases = self.unembed.bias_or_zeros()[ids]
        return soft_cap(self._normed(residual) @ weights.mT + biases[:, None], self.whole_cfg.logit_cap)

    def direct_sites(self) -> list[Site]:
        """List the sites that `attribute` reads."""
        sites = [module for module in self.modules() if isinstance(module, Site)]
        return [site for site in sites if str(site.name).split(".hook_")[-1] in _DIRECT_SITES]

    def attribute(self, seen: Activations, positive: Tensor, negative: Tensor) -> Attribution:
        """Divide logit(positive) − logit(negative) into direct contributions. The ids are [prompt].

        `seen` holds the `direct_sites` at one position, without the position axis.
        """
        margin = self._linear_margin(seen, positive, negative)
        return direct_contributions(margin, seen, n_layers=len(self.blocks))

    def _linear_margin(self, seen: Activations, positive: Tensor, negative: Tensor) -> LinearMargin:
        """Carry the margin's direction back through every norm on the residual path, each with its scale held fixed."""
        last_residual = seen[self.blocks[-1].hook_resid_post]
        direction, constant = self.ln_final.pull_back(self._direction(positive, negative), last_residual)
        constant = constant + self._offset(positive, negative)
        slopes = {}
        for block in reversed(self.blocks):
            if block.hook_resid_mid and not block.norm_first:
                norm_input = seen[block.hook_resid_mid] + seen[block.hook_mlp_out]
                direction, bias = block.ln2.pull_back(direction, norm_input)
                constant = constant + bias
            slopes[block.hook_mlp_out] = direction
            if not block.norm_first:
                norm_input = seen[block.hook_resid_pre] + seen[block.hook_attn_out]
                direction, bias = block.ln1.pull_back(direction, norm_input)
                constant = constant + bias
            slopes[block.attn.hook_z], bias = self._pull_back_to_heads(block, direction, seen)
            constant = constant + bias
        slopes[self.blocks[0].hook_resid_pre] = direction

        margin = LinearMargin(dict(reversed(slopes.items())), constant)
        self._require_adds_up(margin, seen, positive, negative)
        return margin

    def _pull_back_to_heads(self, block: Block, direction: Tensor, seen: Activations) -> tuple[Tensor, Tensor]:
        if block.ln1_post:  # an RMSNorm, so it adds no bias
            z = seen[block.attn.hook_z].to(self.activation_dtype)
            direction, _ = block.ln1_post.pull_back(direction, block.attn.write(z, NO_HOOKS))
        return block.attn.pull_back(direction)

    def _require_adds_up(self, margin: LinearMargin, seen: Activations, positive: Tensor, negative: Tensor) -> None:
        """Refuse a model whose alterations change the residual stream in a way that no writer accounts for."""
        last_residual = seen[self.blocks[-1].hook_resid_post]
        by_dimension = self._normed(last_residual) * self._direction(positive, negative)
        real_margin = by_dimension.sum(-1) + self._offset(positive, negative)
        sum_of_parts = total_written(margin.slopes, seen) + margin.constant
        tolerance = 1e-3 * by_dimension.abs().sum(-1)
        disagrees = (real_margin - sum_of_parts).abs() > tolerance
        if disagrees.any() and self.alterations:
            raise InterpError(
                f"Direct contributions do not add up to the margin: {self.origin.name} has {self.alterations[0]}, "
                "which change what reaches the residual stream. Remove them, or edit only hook_z, the MLPs and what "
                "they read."
            )

    def _normed(self, residual: Tensor) -> Tensor:
        """Apply the final norm without its hooks. They expect whole sequences, so `read_at` runs them."""
        return self.ln_final.forward(at_least_float32(residual), NO_HOOKS)

    def _offset(self, positive: Tensor, negative: Tensor) -> Tensor:
        """Compute what the logits' biases add to the margin, [prompt]."""
        if self.unembed.bias is None:
            return torch.zeros_like(positive)
        return self.unembed.bias[positive] - self.unembed.bias[negative]

    def _direction(self, positive: Tensor, negative: Tensor) -> Tensor:
        """Compute the direction that the margin reads from the final norm's output, [prompt, d_model]."""
        return at_least_float32(self.unembed.weight[positive]) - at_least_float32(self.unembed.weight[negative])
