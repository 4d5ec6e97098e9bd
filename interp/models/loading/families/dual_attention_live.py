"""The constructor arguments of a live `dual-attention` module, which keeps no record of them."""

from typing import Any

from torch import nn

# The attributes in which a stream of heads, the relational heads and a symbol retriever keep their arguments.
STREAM = ("n_kv_heads", "key_dim", "add_bias_kv", "add_bias_out")
_RELATIONAL = ("n_relations", "rel_activation", "activation", "symmetric_rels", "use_relative_positional_symbols")
_RETRIEVER = ("n_heads", "n_symbols", "scale", "trainable_symbols", "max_length", "max_rel_pos")
_RETRIEVER_KINDS = {
    "RelationalSymbolicAttention": "rel_sym_attn",
    "SymbolicAttention": "symbolic_attention",
    "PositionalSymbolRetriever": "positional_symbols",
    "PositionRelativeSymbolRetriever": "position_relative",
}


def live_config(module: nn.Module) -> dict[str, Any] | None:
    """Return the arguments of one of the package's language models, or None for any other module."""
    if not class_names(module) & {"DualAttnTransformerLM", "TransformerLM"}:
        return None
    model: Any = module
    layers = model.layers
    retrievers = getattr(layers, "symbol_retrievers", [None])
    config = block_arguments(layers.blocks[0], retrievers[0])
    config |= attributes(model, ("vocab_size", "pos_enc_type", "bias"))
    config |= {
        "n_layers": len(layers.blocks),
        "max_block_size": model.block_size,
        "tie_embeddings": layers.token_embedder.weight is layers.final_out.weight,
    }
    if retrievers[0] is not None:
        library = getattr(retrievers[0], "symbol_library", None)
        config["symbol_retriever_config"] = {
            "shared_symbol_retriever": retrievers[0] is retrievers[-1],
            "weight_tie_symbol_library": library is not None and library is retrievers[-1].symbol_library,
        }
    return config


def block_arguments(block: Any, retriever: nn.Module | None) -> dict[str, Any]:
    """Return a block's arguments, under the names that the language models' constructors give them."""
    config = attributes(block, ("d_model", "activation", "norm_first", "norm_type"))
    config["dff"] = block.ff_block.dff
    if not hasattr(block, "dual_attn"):
        attention = attributes(block.self_attn, ("n_kv_heads", "key_dim", "add_bias_kv"))
        return config | {"n_heads": block.self_attn.n_heads, "block_kwargs": {"attn_kwargs": attention}}
    config |= attributes(block.dual_attn, ("n_heads_sa", "n_heads_ra", "ra_type", "share_attn_params"))
    sensory_heads = getattr(block.dual_attn, "self_attention", None)
    relational_heads = getattr(block.dual_attn, "relational_attention", None)
    return config | {
        "sa_kwargs": attributes(sensory_heads, STREAM),
        "ra_kwargs": attributes(relational_heads, STREAM + _RELATIONAL),
        "symbol_retrieval": _retriever_kind(retriever),
        "symbol_retrieval_kwargs": attributes(retriever, _RETRIEVER),
    }


def _retriever_kind(retriever: nn.Module | None) -> str:
    classes = class_names(retriever)
    for class_name, kind in _RETRIEVER_KINDS.items():
        if class_name in classes:
            return kind
    return type(retriever).__name__  # for the message that refuses it


def class_names(module: object) -> set[str]:
    """Return the names of a module's class and of its base classes, so that the package need not be imported."""
    return {cls.__name__ for cls in type(module).__mro__}


def attributes(module: object, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of those of the named attributes that the module has."""
    return {name: getattr(module, name) for name in names if hasattr(module, name)}
