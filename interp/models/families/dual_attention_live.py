"""The constructor arguments of a live `dual-attention` module, which keeps no record of them."""

from typing import Any

from torch import nn

_STREAM = ("n_kv_heads", "key_dim", "add_bias_kv", "add_bias_out")
_RELATIONAL = ("n_relations", "rel_activation", "activation", "symmetric_rels", "use_relative_positional_symbols")
_RETRIEVER = ("n_heads", "n_symbols", "scale", "trainable_symbols", "max_length", "max_rel_pos")
_MODEL = ("vocab_size", "d_model", "activation", "norm_first", "norm_type", "pos_enc_type", "bias")


def live_config(module: nn.Module) -> dict[str, Any] | None:
    classes = {cls.__name__ for cls in type(module).__mro__}
    if not classes & {"DualAttnTransformerLM", "TransformerLM"}:
        return None
    model: Any = module
    layers = model.layers
    block = layers.blocks[0]
    config = _attributes(model, _MODEL) | {
        "n_layers": len(layers.blocks),
        "dff": block.ff_block.dff,
        "max_block_size": model.block_size,
        "tie_embeddings": layers.token_embedder.weight is layers.final_out.weight,
    }
    if "TransformerLM" in classes:
        attention = _attributes(block.self_attn, ("n_kv_heads", "key_dim", "add_bias_kv"))
        return config | {"n_heads": model.n_heads, "block_kwargs": {"attn_kwargs": attention}}

    first, last = layers.symbol_retrievers[0], layers.symbol_retrievers[-1]
    library = getattr(first, "symbol_library", None)
    return (
        config
        | _attributes(block.dual_attn, ("n_heads_sa", "n_heads_ra", "ra_type", "share_attn_params"))
        | {
            "sa_kwargs": _attributes(getattr(block.dual_attn, "self_attention", None), _STREAM),
            "ra_kwargs": _attributes(getattr(block.dual_attn, "relational_attention", None), _STREAM + _RELATIONAL),
            "symbol_retrieval": model.symbol_retriever,
            "symbol_retrieval_kwargs": _attributes(first, _RETRIEVER),
            "symbol_retriever_config": {
                "shared_symbol_retriever": first is last,
                "weight_tie_symbol_library": library is not None and library is last.symbol_library,
            },
        }
    )


def _attributes(module: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names if hasattr(module, name)}
