"""DAT language models and their Transformer baseline, as the `dual-attention` package stores them."""

from functools import partial
from typing import Any

from interp.errors import InterpError
from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint
from interp.models.loading.families.constructor_arguments import Arguments
from interp.models.loading.weights import Blueprint, Stored

NAME = "dual-attention"

_OUTSIDE_BLOCKS = {
    "embed": "token_embedder",
    "pos_embed": "positional_embedder",
    "ln_final": "norm",
    "unembed": "final_out",
}
_NORMS_AND_MLP = {
    "ln1": "norm1",
    "ln2": "norm2",
    "mlp.up": "ff_block.linear1",
    "mlp.down": "ff_block.linear2",
    "mlp.gated": "ff_block.linear3",
}
_NORMS_WITH_CROSS_ATTENTION = {"ln_cross": "norm2", "ln2": "norm3"}
_POSITIONS = {"pos_emb": "learned", "RoPE": "rotary"}
# For each kind of symbol: the parameter that holds the library, and the argument that gives its size.
_LIBRARIES = {
    "symbolic_attention": "symbol_library",
    "positional_symbols": "symbol_library.weight",
    "position_relative": "rel_pos_enc.rel_pos_embeddings",
}
_SYMBOL_SIZES = {
    "symbolic_attention": "n_symbols",
    "positional_symbols": "max_length",
    "position_relative": "max_rel_pos",
}


def recognises(config: dict[str, Any]) -> bool:
    return "n_heads_ra" in config or {"n_heads", "max_block_size"} <= config.keys()


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    arguments = Arguments(checkpoint.config, source)
    arguments.ignore("dropout_rate", "use_flash_attention")
    is_dat = "n_heads_ra" in checkpoint.config
    bias = arguments.take("bias", True)
    positions = arguments.take("pos_enc_type", "pos_emb")
    values = block_values(arguments, source, bias=is_dat or bias)  # a DAT never passes `bias` on to its blocks
    values |= {
        "d_vocab": arguments.need("vocab_size"),
        "n_layers": arguments.need("n_layers"),
        "n_ctx": arguments.need("max_block_size"),
        "positions": _POSITIONS.get(positions, positions),
        "tie_embeddings": arguments.take("tie_embeddings", True),
    }
    cfg = ModelConfig.parse(values, source)
    unknown = ", ".join(arguments.unread())
    if unknown:
        raise InterpError(
            f"The configuration of {source} has keys that dual-attention 0.0.7 lacks, which may make it another "
            f"model: {unknown}. Correct them or, if they change no logit, remove them in a copy."
        )
    return Blueprint(cfg, checkpoint.tensors, partial(_locate, cfg, is_dat))


def block_values(arguments: Arguments, source: str, bias: bool) -> dict[str, Any]:
    """Translate the arguments of a block into the values of a `ModelConfig`."""
    d_model = arguments.need("d_model")
    activation = arguments.need("activation")
    gated = activation == "swiglu"
    default_d_mlp = 8 * d_model // 3 if gated else 4 * d_model
    values = {
        "d_model": d_model,
        "d_mlp": arguments.take("dff", default_d_mlp),
        "activation": "silu" if gated else activation,
        "gated_mlp": gated,
        "mlp_bias": bias,
        "norm": arguments.take("norm_type", "layernorm"),
        "norm_first": arguments.need("norm_first"),
    }
    if "n_heads_ra" in arguments:
        return values | _dual_heads(arguments, source)
    attention = arguments.section("block_kwargs").section("attn_kwargs")
    sensory = stream_values(arguments.need("n_heads"), attention)
    sensory["out_bias"] = bias
    return values | {"sensory": sensory}


def stream_values(n_heads: int, arguments: Arguments) -> dict[str, Any]:
    """Translate the arguments of one stream of heads: sensory, relational or cross-attention."""
    return {
        "n_heads": n_heads,
        "n_kv_heads": arguments.take("n_kv_heads"),
        "key_dim": arguments.take("key_dim"),
        "kv_bias": arguments.take("add_bias_kv", False),
        "out_bias": arguments.take("add_bias_out", False),
    }


def _dual_heads(arguments: Arguments, source: str) -> dict[str, Any]:
    """Translate the arguments of a DAT's two streams of heads, and of its symbols."""
    options = arguments.section("ra_kwargs")
    relational = stream_values(arguments.need("n_heads_ra"), options) | {
        "kind": arguments.take("ra_type", "relational_attention"),
        "n_relations": options.take("n_relations"),
        "symmetric": options.take("symmetric_rels", False),
        "relation_activation": options.take("rel_activation", "identity"),
        "score_activation": options.take("activation", "softmax"),
    }
    options.ignore("rel_proj_dim")  # the package asserts that it is the stream's width over n_relations
    symbols = _symbols(arguments, source)
    heads_expect_relative = options.take("use_relative_positional_symbols", False)
    symbols_are_relative = symbols["kind"] == "position_relative"
    if relational["n_heads"] and heads_expect_relative != symbols_are_relative:
        raise InterpError(
            f"In {source}, symbol_retrieval='position_relative' and ra_kwargs.use_relative_positional_symbols "
            "must be set together or not at all."
        )
    return {
        "sensory": stream_values(arguments.need("n_heads_sa"), arguments.section("sa_kwargs")),
        "relational": relational,
        "symbols": symbols,
        "share_attention": arguments.take("share_attn_params", False),
    }


def _symbols(arguments: Arguments, source: str) -> dict[str, Any]:
    kind = arguments.take("symbol_retrieval", "symbolic_attention")
    if kind not in _SYMBOL_SIZES:
        raise InterpError(f"{source} retrieves symbols by {kind!r}. Supported: {', '.join(_SYMBOL_SIZES)}.")
    options = arguments.section("symbol_retrieval_kwargs")
    sharing = arguments.section("symbol_retriever_config")
    options.ignore("d_model", "symbol_dim", "dropout", "sinusoidal")  # the package ignores `sinusoidal` too
    return {
        "kind": kind,
        "size": options.need(_SYMBOL_SIZES[kind]),
        "n_heads": options.need("n_heads") if kind == "symbolic_attention" else 1,
        "scale": options.take("scale"),
        "trainable": options.take("trainable_symbols", True),
        "shared": _shared_between_layers(sharing),
    }


def _shared_between_layers(sharing: Arguments) -> str:
    # Both are read before either decides, since an unread argument is refused.
    shares_library = sharing.take("weight_tie_symbol_library", False)
    shares_retriever = sharing.take("shared_symbol_retriever", True)
    if shares_retriever:
        return "retriever"
    return "library" if shares_library else "nothing"


def _locate(cfg: ModelConfig, is_dat: bool, name: str) -> Stored:
    module, _, kind = name.rpartition(".")
    if module in _OUTSIDE_BLOCKS:
        return Stored(f"layers.{_OUTSIDE_BLOCKS[module]}.{kind}")
    return locate_in_block(cfg, is_dat, name, "layers.blocks.{}", "layers.symbol_retrievers.{}")


def locate_in_block(cfg: ModelConfig, is_dat: bool, name: str, blocks: str, retrievers: str) -> Stored:
    """Say where the package stores a parameter of one of our blocks.

    `blocks` and `retrievers` are the package's names for its blocks and its symbol retrievers, with `{}` for the layer.
    """
    module, _, kind = name.rpartition(".")
    _, layer, part = module.split(".", 2)
    if cfg.symbols and part.startswith("symbols"):
        renamed = {"library": _LIBRARIES[cfg.symbols.kind], "templates": "template_features"}
        parameter = renamed.get(kind, f"q_proj.{kind}")
        return Stored(f"{retrievers.format(layer)}.{parameter}")
    block = blocks.format(layer)
    if part == "attn.relations":
        return Stored(f"{block}.dual_attn.relational_attention.wr")
    norms_and_mlp = _NORMS_AND_MLP
    if cfg.cross:
        norms_and_mlp = _NORMS_AND_MLP | _NORMS_WITH_CROSS_ATTENTION
    stored_part = norms_and_mlp.get(part) or _attention_part(cfg, is_dat, part)
    return Stored(f"{block}.{stored_part}.{kind}")


def _attention_part(cfg: ModelConfig, is_dat: bool, part: str) -> str:
    """Return the package's name for a projection of attention, such as our `attn.sensory.q`."""
    sublayer, owner, matrix = part.split(".")
    weight = f"w{matrix[0]}"
    if sublayer == "cross":
        return f"cross_attn.{weight}"
    if owner == "sensory":
        return f"dual_attn.self_attention.{weight}" if is_dat else f"self_attn.{weight}"
    if owner == "relations":
        weight += "_rel"
    elif matrix in ("q", "k") and cfg.relational.kind != "rca":
        weight += "_attn"
    return f"dual_attn.relational_attention.{weight}"
