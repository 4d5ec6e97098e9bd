"""Gemma 2, and the language model of Gemma 3. `transformers` stores them as it does Llama, with more norms."""

import re
from functools import partial
from typing import Any

from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint, end_tokens
from interp.models.loading.families import llama
from interp.models.loading.families.transformers_common import KnownKeys, activation, complete, rotation, unsupported
from interp.models.loading.weights import Blueprint, Stored
from interp.models.nn.sixteen_bits import at_least_float32

NAME = "Gemma"
KEYS = KnownKeys(
    honoured=f"""{llama.SHARED_KEYS} hidden_activation attention_bias query_pre_attn_scalar sliding_window layer_types
        _sliding_window_pattern final_logit_softcapping attn_logit_softcapping"""
)
# The larger Gemma 3 models wrap their language model together with an image encoder, which text never reaches.
WRAPPER_KEYS = KnownKeys(
    honoured="text_config tie_word_embeddings",
    inert="vision_config mm_tokens_per_image boi_token_index eoi_token_index image_token_index",
)
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("gemma2", "gemma3_text", "gemma3")


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    config = _language_config(checkpoint.config, source)
    bias = config.attention_bias
    values = llama.block_values(config, KEYS, source, qkv_bias=bias, out_bias=bias)
    values |= {
        "activation": activation(config.hidden_activation),
        "mlp_bias": False,
        "norm_outputs": True,
        "scale_embedding": True,
        "score_scale": config.query_pre_attn_scalar**-0.5 if config.query_pre_attn_scalar > 0 else 0,
        "score_cap": config.attn_logit_softcapping,
        "logit_cap": config.final_logit_softcapping,
    }
    if config.model_type == "gemma2":
        values |= _gemma2_values(config, source)
    else:
        values |= _gemma3_values(config, values["window"], source)
    cfg = ModelConfig.parse(values, source)
    tensors = {re.sub(r"^((language_)?model\.)*", "", name): tensor for name, tensor in checkpoint.tensors.items()}
    skipped = tuple(name for name in tensors if name.startswith(_IMAGE_PARTS))
    ends = end_tokens(checkpoint.config.get("eos_token_id") or config.eos_token_id, source)
    return Blueprint(cfg, tensors, partial(_locate, cfg), skipped=skipped, end_tokens=ends)


def _language_config(config: dict[str, Any], source: str) -> Any:
    """Return the completed configuration of the language model, which a Gemma 3 may hold inside a wrapper's."""
    if config["model_type"] != "gemma3":
        return complete(config, KEYS, source)
    wrapper = complete(config, WRAPPER_KEYS, source)
    # The wrapper has its own output layer: it decides whether that is tied, and it never caps the logits.
    output = {"tie_word_embeddings": bool(wrapper.tie_word_embeddings), "final_logit_softcapping": None}
    return complete(wrapper.text_config.to_dict() | output, KEYS, source)


def _gemma2_values(config: Any, source: str) -> dict[str, Any]:
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RotaryEmbedding

    return {"rotary": rotation(Gemma2RotaryEmbedding, config, source)}


def _gemma3_values(config: Any, window: dict[str, Any] | None, source: str) -> dict[str, Any]:
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding

    if config.attn_logit_softcapping:  # `transformers` ignores it here, so it is unclear which model is meant
        raise unsupported(source, "is a Gemma 3 that caps its attention scores", "attn_logit_softcapping")
    rotations = {kind: rotation(Gemma3RotaryEmbedding, config, source, kind) for kind in set(config.layer_types)}
    if window:  # the layers with a window have a rotation of their own
        window = window | {"rotary": rotations["sliding_attention"]}
    return {
        "query_key_norm": "each_head",
        "rotary": rotations.get("full_attention") or rotations["sliding_attention"],
        "window": window,
    }


def _locate(cfg: ModelConfig, name: str) -> Stored:
    stored = llama.locate(cfg, name)
    if stored.name.endswith("norm.weight"):  # Gemma stores a gain as its distance from 1
        return Stored(stored.name, lambda offset: at_least_float32(offset) + 1)
    return stored
