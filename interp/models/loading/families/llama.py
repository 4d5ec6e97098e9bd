"""Llama and the families that `transformers` stores as it does: Mistral, Qwen2, Qwen3 and OLMo 2."""

from functools import partial
from typing import Any

from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint, end_tokens
from interp.models.loading.families.transformers_common import (
    ROTARY_KEYS,
    KnownKeys,
    activation,
    complete,
    rotary_model,
    rotation,
    unsupported,
)
from interp.models.loading.weights import Blueprint, Stored

NAME = "Llama-style"
SHARED_KEYS = f"{ROTARY_KEYS} num_key_value_heads rms_norm_eps"
_QWEN_WINDOW = "use_sliding_window sliding_window max_window_layers layer_types"
KEYS = {
    # pretraining_tp once split the matrix products into slices, with the same result.
    "llama": KnownKeys(f"{SHARED_KEYS} hidden_act attention_bias mlp_bias", inert="pretraining_tp"),
    "mistral": KnownKeys(f"{SHARED_KEYS} hidden_act sliding_window"),
    "ministral": KnownKeys(f"{SHARED_KEYS} hidden_act sliding_window layer_types"),
    "qwen2": KnownKeys(f"{SHARED_KEYS} hidden_act {_QWEN_WINDOW}"),
    "qwen3": KnownKeys(f"{SHARED_KEYS} hidden_act attention_bias {_QWEN_WINDOW}"),
    "olmo2": KnownKeys(f"{SHARED_KEYS} hidden_act attention_bias"),
}
_NORMS: dict[str, dict[str, Any]] = {
    "qwen3": {"query_key_norm": "each_head"},
    "olmo2": {"query_key_norm": "all_heads", "norm_inputs": False, "norm_outputs": True},
}

_OUTSIDE_BLOCKS = {"embed": "embed_tokens", "ln_final": "norm", "unembed": "lm_head"}
_INSIDE_BLOCKS = {
    "ln1": "input_layernorm",
    "ln1_post": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ln2_post": "post_feedforward_layernorm",
    "attn.sensory.q": "self_attn.q_proj",
    "attn.sensory.k": "self_attn.k_proj",
    "attn.sensory.v": "self_attn.v_proj",
    "attn.sensory.q_norm": "self_attn.q_norm",
    "attn.sensory.k_norm": "self_attn.k_norm",
    "attn.sensory.out": "self_attn.o_proj",
    "mlp.up": "mlp.gate_proj",  # the one that passes through the activation
    "mlp.gated": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") in tuple(KEYS)


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    model_type = checkpoint.config["model_type"]
    if model_type == "mistral" and "layer_types" in checkpoint.config:  # as `transformers` reads such a file
        model_type = "ministral"
    known = KEYS[model_type]
    config = complete(checkpoint.config | {"model_type": model_type}, known, source)
    # A key that the family's class lacks may still be in the file, where `transformers` ignores it.
    bias = "attention_bias" in known and config.attention_bias
    qkv_bias = bias or model_type == "qwen2"
    values = block_values(config, known, source, qkv_bias=qkv_bias, out_bias=bias)
    values |= {
        "rotary": rotation(LlamaRotaryEmbedding, config, source),
        "activation": activation(config.hidden_act),
        "mlp_bias": "mlp_bias" in known and config.mlp_bias,
    }
    values |= _NORMS.get(model_type, {})
    cfg = ModelConfig.parse(values, source)
    tensors = {name.removeprefix("model."): tensor for name, tensor in checkpoint.tensors.items()}
    buffers = tuple(name for name in tensors if name.endswith("rotary_emb.inv_freq"))
    ends = end_tokens(config.eos_token_id, source)
    return Blueprint(cfg, tensors, partial(locate, cfg), skipped=buffers, end_tokens=ends)


def block_values(config: Any, known: KnownKeys, source: str, qkv_bias: bool, out_bias: bool) -> dict[str, Any]:
    """Return the values of a `ModelConfig` that these families and Gemma name alike."""
    heads = {"n_heads": config.num_attention_heads, "n_kv_heads": config.num_key_value_heads}
    return rotary_model(config) | {
        "head_width": getattr(config, "head_dim", None),
        "sensory": heads | {"query_bias": qkv_bias, "kv_bias": qkv_bias, "out_bias": out_bias},
        "window": _window(config, known, source),
        "gated_mlp": True,
        "norm": "rmsnorm",
        "eps": config.rms_norm_eps,
    }


def locate(cfg: ModelConfig, name: str) -> Stored:
    module, _, kind = name.rpartition(".")
    if module in _OUTSIDE_BLOCKS:
        return Stored(f"{_OUTSIDE_BLOCKS[module]}.{kind}")
    _, layer, part = module.split(".", 2)
    # Where nothing normalises attention's output, "post attention" names the norm that the MLP reads through.
    if part == "ln2" and not cfg.norm_outputs:
        return Stored(f"layers.{layer}.post_attention_layernorm.{kind}")
    return Stored(f"layers.{layer}.{_INSIDE_BLOCKS[part]}.{kind}")


def _window(config: Any, known: KnownKeys, source: str) -> dict[str, Any] | None:
    """Return the size of the sliding window and the layers that have it, or None if no layer does."""
    size = config.sliding_window if "sliding_window" in known else None
    if "layer_types" in known:
        layer_types = config.layer_types
    else:
        only_type = "sliding_attention" if size else "full_attention"
        layer_types = [only_type] * config.num_hidden_layers
    other_types = set(layer_types) - {"sliding_attention", "full_attention"}
    if other_types:
        raise unsupported(source, f"has {min(other_types)} layers", "layer_types")
    layers = [layer for layer, layer_type in enumerate(layer_types) if layer_type == "sliding_attention"]
    return {"size": size, "layers": layers} if layers else None
