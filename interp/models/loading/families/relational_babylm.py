"""The DATs of Brasoveanu, Takmaz and Dotlačil's Relational BabyLM (arXiv 2609.20530), as they export them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from interp.errors import InterpError
from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint, end_tokens
from interp.models.loading.families.constructor_arguments import Arguments
from interp.models.loading.families.transformers_common import INERT_IN_ANY_FAMILY, REFUSED
from interp.models.loading.weights import Blueprint, Stored

NAME = "Relational BabyLM"

_ROPE_BASE = 10000.0
_LIBRARY = "model.symbol_retriever.position_encoder.rel_pos_embeddings_table.weight"
# These act only on training, on other kinds of symbol, or on how `transformers` handles the model.
_INERT = """auto_map torch_dtype dropout init_range init_scheme max_position_embeddings tie_word_embeddings n_symbols
    symbolic_attn_n_heads symbolic_use_bias positional_symbols_sinusoidal"""
_KINDS = {"ra": "relational_attention", "rca": "rca", "disrca": "disrca"}
_PARTS = {
    "embed": "token_embeddings",
    "ln_final": "final_norm",
    "unembed": "lm_head",
    "ln1": "norm1",
    "ln2": "norm2",
    "attn.relations.q": "relational_attention.wq_rel",
    "attn.relations.k": "relational_attention.wk_rel",
    "attn.sensory.q": "sensory_attention.q_proj",
    "attn.sensory.k": "sensory_attention.k_proj",
    "attn.sensory.v": "sensory_attention.v_proj",
    "attn.sensory.out": "sensory_attention.o_proj",
    "attn.relational.q": "relational_attention.q_proj",
    "attn.relational.k": "relational_attention.k_proj",
    "attn.relational.v": "relational_attention.v_proj",
    "attn.relational.out": "relational_attention.o_proj",
}
_PLAIN_MLP = {"mlp.up": "feed_forward.linear1", "mlp.down": "feed_forward.linear2"}
_GATED_MLP = {"mlp.up": "feed_forward.w_gate", "mlp.gated": "feed_forward.w_up", "mlp.down": "feed_forward.w_down"}


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "dat" and "hidden_dim" in config


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    arguments = Arguments(checkpoint.config, source)
    arguments.ignore(*_INERT.split(), *INERT_IN_ANY_FAMILY.split())
    arguments.ignore(*(key for key in checkpoint.config if key.startswith("relsymbolic_")))
    # A live module's configuration also lists these at their defaults. One that is set stays unread, and is refused.
    arguments.ignore(*(key for key in (*REFUSED, "is_decoder") if not checkpoint.config.get(key)))

    values = _model_values(arguments, source)
    cfg = ModelConfig.parse(values, source)
    unknown = ", ".join(arguments.unread())
    if unknown:
        raise InterpError(f"The configuration of {source} has keys that may make it another model: {unknown}.")
    tensors = checkpoint.tensors
    if tensors and not values["symbols"]["trainable"]:
        tensors = {_LIBRARY: _rotary_symbols(values["symbols"]["size"], cfg.d_model)} | tensors
    ends = end_tokens(values["document_start"], source)
    return Blueprint(cfg, tensors, partial(_locate, cfg.gated_mlp), end_tokens=ends)


def _model_values(arguments: Arguments, source: str) -> dict[str, Any]:
    """Translate a Relational BabyLM's configuration into the values of a `ModelConfig`."""
    one_of = partial(_one_of, arguments, source)
    width = arguments.need("hidden_dim")
    length = arguments.need("max_seq_len")
    if arguments.need("symbol_retrieval") != "relative":
        raise InterpError(
            f"Of the Relational BabyLMs, interp supports those with relative symbols, and {source} has others."
        )
    one_of("pe_type", "rope")
    one_of("rope_theta", _ROPE_BASE)
    one_of("symbol_dim", width)
    one_of("ffn_hidden_dim_mode", "dff_factor")
    one_of("sequence_boundary_policy", "eos_document", "document_boundary")
    gated = one_of("ffn_activation", "gelu", "swiglu") == "swiglu"
    biased = arguments.take("use_bias_qkv", False)
    biases = {"query_bias": biased, "kv_bias": biased, "out_bias": arguments.take("use_bias_out", True)}
    return {
        "d_vocab": arguments.need("vocab_size"),
        "d_model": width,
        "d_mlp": width * arguments.take("dff_factor", 4),
        "n_layers": arguments.need("n_layers"),
        "n_ctx": length,
        "sensory": biases | {"n_heads": arguments.need("n_heads_sa")},
        "relational": biases | _relational_values(arguments, source),
        "symbols": {
            "kind": "position_relative",
            "size": arguments.take("max_rel_pos", max(1, length // 2)),
            "trainable": not arguments.take("relative_symbols_rope", False),
        },
        "positions": "rotary",
        "activation": "silu" if gated else "gelu_exact",
        "gated_mlp": gated,
        "mlp_bias": arguments.take("use_bias_ffn", True),
        "norm": arguments.take("norm_type", "rmsnorm"),
        "norm_first": arguments.take("norm_first", True),
        "tie_embeddings": arguments.take("tie_lm_head", True),
        "document_start": arguments.need("eos_token_id"),
    }


def _relational_values(arguments: Arguments, source: str) -> dict[str, Any]:
    kind = _KINDS[_one_of(arguments, source, "ra_type", *_KINDS)]
    activations = ["identity", "tanh", "sigmoid"]
    activation_key = "relation_activation"
    if kind == "rca":  # without relations, the activation stands in for the softmax of the attention scores
        activations.append("softmax")
        activation_key = "score_activation"
    return {
        "n_heads": arguments.need("n_heads_ra"),
        "kind": kind,
        "n_relations": arguments.take("ra_n_relations"),
        "symmetric": arguments.take("ra_symmetric_rels", False),
        activation_key: _one_of(arguments, source, "ra_rel_activation", *activations),
    }


def _one_of(arguments: Arguments, source: str, key: str, default: object, *others: object) -> Any:
    """Read an argument, and refuse any value but the default and the `others`."""
    value = arguments.take(key, default)
    if value not in (default, *others):
        supported = " or ".join(map(repr, (default, *others)))
        raise InterpError(f"{source} has {key} = {value!r}. In a Relational BabyLM, interp supports {supported}.")
    return value


def _rotary_symbols(furthest: int, width: int) -> Tensor:
    """Return symbols as [offset from query to key, width]: the cosine and the sine, in turn, of RoPE's angles."""
    offsets = torch.arange(-furthest, furthest + 1.0)
    frequencies = _ROPE_BASE ** -(torch.arange(0, width, 2) / width)
    angles = torch.outer(offsets, frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)


def _locate(gated: bool, name: str) -> Stored:
    module, _, kind = name.rpartition(".")
    if not module.startswith("blocks."):
        return Stored(f"model.{_PARTS[module]}.{kind}")
    _, layer, part = module.split(".", 2)
    if part == "symbols":
        return Stored(_LIBRARY)
    if part == "attn.relations":
        return Stored(f"model.layers.{layer}.relational_attention.wr_proj")
    stored_parts = _PARTS | (_GATED_MLP if gated else _PLAIN_MLP)
    return Stored(f"model.layers.{layer}.{stored_parts[part]}.{kind}")
