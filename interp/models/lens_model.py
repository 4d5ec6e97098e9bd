"""A description of one of our models, in the terms that the methods of TransformerLens's cache expect."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from interp.models.nn.block import Block
from interp.models.nn.layers import Norm, soft_cap

_NORMALIZATION_TYPES = {"layernorm": "LN", "rmsnorm": "RMS", "none": None}


class LensModel(nn.Module):
    """This stand-in holds what TransformerLens's methods ask of a model, under their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        cfg = model.cfg
        sizes = {name: getattr(cfg, name) for name in ("n_layers", "n_heads", "d_model", "d_mlp", "device")}
        self.cfg = SimpleNamespace(**sizes, attn_only=False, normalization_type=_NORMALIZATION_TYPES[cfg.norm])
        self.blocks = [_lens_block(block) for block in model.blocks]
        self.unembed = model.unembed.forward
        self.W_U = model.W_U
        self.b_U = model.b_U
        self.to_single_token = model.to_single_token
        self.to_string = model.to_string
        self.ln_final = Norm(cfg, present=cfg.final_norm, hooked=False)  # hooks that are still attached must not run
        self.ln_final.weight = model.ln_final.weight
        self.ln_final.bias = model.ln_final.bias
        self.adapter = SimpleNamespace(apply_output_logits_transform=functools.partial(soft_cap, cap=cfg.logit_cap))
        self.eval()

    def tokens_to_residual_directions(self, tokens: Any) -> Tensor:
        """Return the tokens' directions times the final norm's gain, which TransformerLens expects `W_U` to hold."""
        ids = self.to_single_token(tokens) if isinstance(tokens, str) else tokens
        directions = self.W_U.T[ids]
        gain = self.ln_final.weight
        return directions if gain is None else directions * gain.detach()

    def accumulated_bias(self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True) -> Tensor:
        biases = [block.attn.b_O for block in self.blocks[:layer]]
        if include_mlp_biases:
            biases += [block.mlp.b_out for block in self.blocks[:layer]]
        if mlp_input and self.blocks[layer].mlp_input_includes_attn:
            biases.append(self.blocks[layer].attn.b_O)
        return sum(biases, torch.zeros_like(self.blocks[0].attn.b_O))

    def _get_block_variant_bias(self, block: SimpleNamespace) -> Tensor:
        return block.attn.b_O


def _lens_block(block: Block) -> SimpleNamespace:
    weights, bias = block.attn.output_weights()
    down = block.mlp.down
    parts = {
        "attn": SimpleNamespace(W_O=weights.detach(), b_O=bias.detach()),
        "mlp": SimpleNamespace(W_out=down.weight.detach().to(bias).T, b_out=down.bias_or_zeros().detach()),
        "ln1_post": _lens_output_norm(block.ln1_post),
        "ln2_post": _lens_output_norm(block.ln2_post),
    }
    in_series = block.hook_resid_mid is not None
    return SimpleNamespace(**parts, _modules=parts, ln1=block.ln1, ln2=block.ln2, mlp_input_includes_attn=in_series)


def _lens_output_norm(norm: Norm | None) -> SimpleNamespace | None:
    if norm is None or norm.weight is None:
        return None
    return SimpleNamespace(weight=norm.weight.detach(), uses_rms_norm=True, _modules=norm._modules)
