"""DAT language models and their Transformer baseline, as the `dual-attention` package stores them."""

from functools import partial
from typing import Any

from interp.errors import InterpError
from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint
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


class Arguments:
    """Constructor arguments that remember which were read, so that the rest can be refused."""

    def __init__(self, values: object, source: str, prefix: str = "") -> None:
        if not isinstance(values, dict | None):
            raise InterpError(f"In the configuration of {source}, {prefix[:-1]} must be a dictionary.")
        self._unread = dict(values or {})
        self._source, self._prefix = source, prefix
        self._sections: list[Arguments] = []

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def take(self, key: str, default: Any = None) -> Any:
        value = self._unread.pop(key, None)
        return default if value is None else value

    def need(self, key: str) -> Any:
        if (value := self.take(key)) is None:
            raise InterpError(f"The configuration of {self._source} lacks {self._prefix}{key}. Add it as trained.")
        return value

    def section(self, key: str) -> "Arguments":
        self._sections.append(Arguments(self.take(key), self._source, f"{self._prefix}{key}."))
        return self._sections[-1]

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self.take(key)

    def unread(self) -> tuple[str, ...]:
        nested = (key for section in self._sections for key in section.unread())
        return (*(f"{self._prefix}{key}" for key in self._unread), *nested)


def recognises(config: dict[str, Any]) -> bool:
    return "n_heads_ra" in config or {"n_heads", "max_block_size"} <= config.keys()


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    arguments = Arguments(checkpoint.config, source)
    arguments.ignore("dropout_rate", "use_flash_attention")
    is_dat = "n_heads_ra" in checkpoint.config
    bias, positions = arguments.take("bias", True), arguments.take("pos_enc_type", "pos_emb")
    values = block_values(arguments, source, is_dat or bias) | {  # a DAT never passes `bias` on to its blocks
        "d_vocab": arguments.need("vocab_size"),
        "n_layers": arguments.need("n_layers"),
        "n_ctx": arguments.need("max_block_size"),
        "positions": {"pos_emb": "learned", "RoPE": "rotary"}.get(positions, positions),
        "tie_embeddings": arguments.take("tie_embeddings", True),
    }
    cfg = ModelConfig.parse(values, source)
    if unknown := ", ".join(arguments.unread()):
        raise InterpError(
            f"The configuration of {source} has keys that dual-attention 0.0.7 lacks, which may make it another "
            f"model: {unknown}. Correct them or, if they change no logit, remove them in a copy."
        )
    return Blueprint(cfg, checkpoint.tensors, partial(_locate, cfg, is_dat))


def block_values(arguments: Arguments, source: str, bias: bool) -> dict[str, Any]:
    d_model, activation = arguments.need("d_model"), arguments.need("activation")
    gated = activation == "swiglu"
    values = {
        "d_model": d_model,
        "d_mlp": arguments.take("dff", 8 * d_model // 3 if gated else 4 * d_model),
        "activation": "silu" if gated else activation,
        "gated_mlp": gated,
        "mlp_bias": bias,
        "norm": arguments.take("norm_type", "layernorm"),
        "norm_first": arguments.need("norm_first"),
    }
    if "n_heads_ra" in arguments:
        return values | _dual_heads(arguments, source)
    attention = arguments.section("block_kwargs").section("attn_kwargs")
    return values | {"sensory": stream_values(arguments.need("n_heads"), attention) | {"out_bias": bias}}


def stream_values(n_heads: int, arguments: Arguments) -> dict[str, Any]:
    return {
        "n_heads": n_heads,
        "n_kv_heads": arguments.take("n_kv_heads"),
        "key_dim": arguments.take("key_dim"),
        "kv_bias": arguments.take("add_bias_kv", False),
        "out_bias": arguments.take("add_bias_out", False),
    }


def _dual_heads(arguments: Arguments, source: str) -> dict[str, Any]:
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
    relative = options.take("use_relative_positional_symbols", False)
    if relational["n_heads"] and relative != (symbols["kind"] == "position_relative"):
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
    options, sharing = arguments.section("symbol_retrieval_kwargs"), arguments.section("symbol_retriever_config")
    options.ignore("d_model", "symbol_dim", "dropout", "sinusoidal")  # the package ignores `sinusoidal` too
    one_library = "library" if sharing.take("weight_tie_symbol_library", False) else "nothing"
    return {
        "kind": kind,
        "size": options.need(_SYMBOL_SIZES[kind]),
        "n_heads": options.need("n_heads") if kind == "symbolic_attention" else 1,
        "scale": options.take("scale"),
        "trainable": options.take("trainable_symbols", True),
        "shared": "retriever" if sharing.take("shared_symbol_retriever", True) else one_library,
    }


def _locate(cfg: ModelConfig, is_dat: bool, name: str) -> Stored:
    module, _, kind = name.rpartition(".")
    if module in _OUTSIDE_BLOCKS:
        return Stored(f"layers.{_OUTSIDE_BLOCKS[module]}.{kind}")
    return locate_in_block(cfg, is_dat, name, "layers.blocks.{}", "layers.symbol_retrievers.{}")


def locate_in_block(cfg: ModelConfig, is_dat: bool, name: str, blocks: str, retrievers: str) -> Stored:
    """`blocks` and `retrievers` are where the package keeps those, with a place for the layer."""
    module, _, kind = name.rpartition(".")
    _, layer, part = module.split(".", 2)
    block = blocks.format(layer)
    if cfg.symbols and part.startswith("symbols"):
        retriever = {"library": _LIBRARIES[cfg.symbols.kind], "templates": "template_features"}
        return Stored(f"{retrievers.format(layer)}.{retriever.get(kind, f'q_proj.{kind}')}")
    if part == "attn.relations":
        return Stored(f"{block}.dual_attn.relational_attention.wr")
    parts = _NORMS_AND_MLP | ({"ln_cross": "norm2", "ln2": "norm3"} if cfg.cross else {})
    return Stored(f"{block}.{parts.get(part) or _attention_part(cfg, is_dat, part)}.{kind}")


def _attention_part(cfg: ModelConfig, is_dat: bool, part: str) -> str:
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
