"""GPT-NeoX and Pythia, as `transformers` stores them."""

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
)
from interp.models.loading.weights import Blueprint, Stored

NAME = "GPT-NeoX"
KEYS = KnownKeys(
    honoured=f"{ROTARY_KEYS} hidden_act attention_bias use_parallel_residual layer_norm_eps",
    inert="hidden_dropout is_decoder",
)

_OUTSIDE_BLOCKS = {"embed": "embed_in", "ln_final": "final_layer_norm", "unembed": "embed_out"}
_INSIDE_BLOCKS = {
    "ln1": "input_layernorm",
    "ln2": "post_attention_layernorm",
    "attn.sensory.out": "attention.dense",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
}
_BUFFERS = ("attention.bias", "attention.masked_bias", "rotary_emb.inv_freq")


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "gpt_neox"


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding

    config = complete(checkpoint.config, KEYS, source)
    biases = dict.fromkeys(("query_bias", "kv_bias", "out_bias"), config.attention_bias)
    values = rotary_model(config) | {
        "rotary": rotation(GPTNeoXRotaryEmbedding, config, source),
        "activation": activation(config.hidden_act),
        "sensory": {"n_heads": config.num_attention_heads} | biases,
        "parallel": config.use_parallel_residual,
        "eps": config.layer_norm_eps,
    }
    # A live module calls its unembedding lm_head, and the files call it embed_out.
    tensors = {
        name.removeprefix("gpt_neox.").replace("lm_head", "embed_out"): tensor
        for name, tensor in checkpoint.tensors.items()
    }
    buffers = tuple(name for name in tensors if name.endswith(_BUFFERS))
    cfg = ModelConfig.parse(values, source)
    ends = end_tokens(config.eos_token_id, source)
    return Blueprint(cfg, tensors, partial(_locate, cfg), skipped=buffers, end_tokens=ends)


def _locate(cfg: ModelConfig, name: str) -> Stored:
    module, _, kind = name.rpartition(".")
    if module in _OUTSIDE_BLOCKS:
        return Stored(f"{_OUTSIDE_BLOCKS[module]}.{kind}")
    _, layer, part = module.split(".", 2)
    if part in _INSIDE_BLOCKS:
        return Stored(f"layers.{layer}.{_INSIDE_BLOCKS[part]}.{kind}")
    qkv_index = "qkv".index(part[-1])  # stored head by head, each with its q, k and v in turn
    return Stored(
        f"layers.{layer}.attention.query_key_value.{kind}",
        lambda tensor: tensor.unflatten(0, (cfg.n_heads, 3, -1))[:, qkv_index].flatten(0, 1),
    )
