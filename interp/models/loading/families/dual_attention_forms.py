"""The vision models and encoder-decoders of `dual-attention`, which saves no configuration for them.

They are read from a live module's structure, since some of its arguments are not what it builds.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from interp.errors import InterpError
from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint
from interp.models.loading.families.constructor_arguments import Arguments
from interp.models.loading.families.dual_attention import block_values, locate_in_block, stream_values
from interp.models.loading.families.dual_attention_live import STREAM, attributes, block_arguments, class_names
from interp.models.loading.weights import Blueprint, Stored
from interp.models.nn.layers import sinusoids

NAME = "dual-attention"
_KEY = "dual_attention_form"  # under which `live_config` puts the values of a `ModelConfig`
_OUTPUT = {"final_norm": False, "unembed_bias": True, "tie_embeddings": False}
_OUTSIDE_VISION_BLOCKS = {
    "embed.before": "to_patch_embedding.1",
    "embed.project": "to_patch_embedding.2",
    "embed.after": "to_patch_embedding.3",
    "unembed": "final_out",
}
_SIDES = {"encoder": "source", "decoder": "target"}


def live_config(module: nn.Module) -> dict[str, Any] | None:
    """Return the configuration of one of the package's vision models or encoder-decoders, and otherwise None."""
    classes = class_names(module)
    if classes & {"VisionDualAttnTransformer", "VisionTransformer"} and hasattr(module, "encoder_blocks"):
        return {_KEY: _vision(module), "dual": "VisionDualAttnTransformer" in classes}
    if classes & {"Seq2SeqDualAttnTransformer", "Seq2SeqTransformer"} and hasattr(module, "input_spec"):
        return {_KEY: _encoder_decoder(module), "dual": "Seq2SeqDualAttnTransformer" in classes}
    return None


def recognises(config: dict[str, Any]) -> bool:
    return _KEY in config


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    cfg = ModelConfig.parse(checkpoint.config[_KEY], source)
    tensors = checkpoint.tensors
    position_tables = tuple(name for name in tensors if name.endswith(".pe"))
    for name in position_tables:
        table = tensors[name].float().cpu()  # [position, d_model]
        expected = sinusoids(torch.arange(len(table)), cfg.d_model)
        if not torch.allclose(table, expected, atol=1e-2):
            raise InterpError(f"The sinusoidal position encodings of {source} were changed, which is not supported.")
    # `tie_weights` ties nothing: it only lists the output layer under a second name.
    second_names = tuple(name for name in tensors if ".target_embedder.weights." in name)
    locate = partial(_locate, cfg, checkpoint.config["dual"])
    return Blueprint(cfg, tensors, locate, skipped=position_tables + second_names)


def _stack(model: Any, blocks: Any, retriever: nn.Module | None) -> dict[str, Any]:
    """Describe a stack of blocks, which are all like the first, by the values of a `ModelConfig`."""
    source = type(model).__name__
    block = blocks[0]
    arguments = Arguments(block_arguments(block, retriever), source)
    values = block_values(arguments, source, block.ff_block.use_bias)
    return values | {"n_layers": len(blocks), "masked": block.causal}


def _vision(model: Any) -> dict[str, Any]:
    image = {name: getattr(model, f"img_{name}") for name in ("channels", "height", "width")}
    image |= attributes(model, ("patch_height", "patch_width", "pool"))
    stack = _stack(model, model.encoder_blocks, getattr(model, "symbol_retriever", None))
    return stack | _OUTPUT | {"image": image, "d_vocab": model.final_out.out_features, "n_ctx": model.num_patches + 1}


def _encoder_decoder(model: Any) -> dict[str, Any]:
    encoder = _encoder_or_decoder(model, "encoder")
    decoder = _encoder_or_decoder(model, "decoder")
    cross_attention = model.layers.decoder_blocks[0].cross_attn
    cross_arguments = Arguments(attributes(cross_attention, STREAM), type(model).__name__)
    return decoder | {
        "encoder": encoder,
        "cross": stream_values(cross_attention.n_heads, cross_arguments),
        "d_out": model.layers.final_out.out_features,
    }


def _encoder_or_decoder(model: Any, stack: str) -> dict[str, Any]:
    layers = model.layers
    embedder = layers[f"{_SIDES[stack]}_embedder"]  # an embedding of tokens, or a linear layer for vectors
    position_encoding = layers[f"{_SIDES[stack]}_pos_embedder"]
    values = _stack(model, layers[f"{stack}_blocks"], getattr(layers, "symbol_retriever", None)) | _OUTPUT
    return values | {
        "d_vocab": getattr(embedder, "num_embeddings", 1),
        "n_ctx": len(position_encoding.pe),
        "d_input": getattr(embedder, "in_features", None),
        "positions": "sinusoidal",
    }


def _locate(cfg: ModelConfig, is_dat: bool, name: str) -> Stored:
    if cfg.image:
        return _locate_in_vision_model(cfg, is_dat, name)
    return _locate_in_encoder_decoder(cfg, is_dat, name)


def _locate_in_vision_model(cfg: ModelConfig, is_dat: bool, name: str) -> Stored:
    if name == "embed.class_token":
        return Stored("cls_token")
    if name == "pos_embed.weight":
        return Stored("pos_embedding", lambda table: table[0])  # stored as [1, position, d_model]
    module, _, kind = name.rpartition(".")
    if module in _OUTSIDE_VISION_BLOCKS:
        return Stored(f"{_OUTSIDE_VISION_BLOCKS[module]}.{kind}")
    return locate_in_block(cfg, is_dat, name, "encoder_blocks.{}", "symbol_retriever")


def _locate_in_encoder_decoder(cfg: ModelConfig, is_dat: bool, name: str) -> Stored:
    module, _, kind = name.rpartition(".")
    if module == "unembed":
        return Stored(f"layers.final_out.{kind}")
    stack, name_in_stack = name.split(".", 1)
    if name_in_stack.startswith("embed."):
        return Stored(f"layers.{_SIDES[stack]}_embedder.{kind}")
    stack_cfg = cfg.encoder if cfg.encoder and stack == "encoder" else cfg
    return locate_in_block(stack_cfg, is_dat, name_in_stack, f"layers.{stack}_blocks.{{}}", "layers.symbol_retriever")
