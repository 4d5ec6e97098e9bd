"""GPT-2, as `transformers` stores it."""

import re
from typing import Any

from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint, end_tokens
from interp.models.loading.families.transformers_common import KnownKeys, activation, complete
from interp.models.loading.weights import Blueprint, Stored

NAME = "GPT-2"
KEYS = KnownKeys(
    honoured="""vocab_size n_embd n_inner n_layer n_positions n_head scale_attn_weights scale_attn_by_inverse_layer_idx
        activation_function layer_norm_epsilon tie_word_embeddings hidden_size num_attention_heads num_hidden_layers
        max_position_embeddings""",
    # Scores are computed in float32 in any case, and the summary is a classifier's head.
    inert="""resid_pdrop embd_pdrop attn_pdrop reorder_and_upcast_attn summary_type summary_use_proj summary_activation
        summary_proj_to_labels summary_first_dropout summary_last_dropout hidden_dropout""",
)

_OUTSIDE_BLOCKS = {"embed": "wte", "pos_embed": "wpe", "ln_final": "ln_f", "unembed": "lm_head"}
_NORMS = {"ln1": "ln_1", "ln2": "ln_2"}
_MATRICES = {"attn.sensory.out": "attn.c_proj", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "gpt2"


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    config = complete(checkpoint.config, KEYS, source).to_dict()
    values = {
        "d_vocab": config["vocab_size"],
        "d_model": config["n_embd"],
        "d_mlp": config["n_inner"] or 4 * config["n_embd"],
        "n_layers": config["n_layer"],
        "n_ctx": config["n_positions"],
        "sensory": {"n_heads": config["n_head"], "query_bias": True, "kv_bias": True, "out_bias": True},
        "scale_by_width": config["scale_attn_weights"],
        "scale_by_depth": config["scale_attn_by_inverse_layer_idx"],
        "activation": activation(config["activation_function"]),
        "eps": config["layer_norm_epsilon"],
        "tie_embeddings": config["tie_word_embeddings"],
    }
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in checkpoint.tensors.items()}
    masks = tuple(name for name in tensors if re.fullmatch(r"h\.\d+\.attn\.(masked_)?bias", name))
    ends = end_tokens(config["eos_token_id"], source)
    cfg = ModelConfig.parse(values, source)
    return Blueprint(cfg, tensors, _locate, skipped=masks, end_tokens=ends)


def _locate(name: str) -> Stored:
    module, _, kind = name.rpartition(".")
    if module in _OUTSIDE_BLOCKS:
        return Stored(f"{_OUTSIDE_BLOCKS[module]}.{kind}")
    _, layer, part = module.split(".", 2)
    if part in _NORMS:
        return Stored(f"h.{layer}.{_NORMS[part]}.{kind}")
    # Matrices are stored as [in, out], with q, k and v side by side.
    if part in _MATRICES:
        return Stored(f"h.{layer}.{_MATRICES[part]}.{kind}", lambda tensor: tensor.t())
    qkv_index = "qkv".index(part[-1])
    return Stored(f"h.{layer}.attn.c_attn.{kind}", lambda tensor: tensor.t().unflatten(0, (3, -1))[qkv_index])
