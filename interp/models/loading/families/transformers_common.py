"""What the families from `transformers` share: reading a configuration so that no key of it is passed over."""

import copy
from dataclasses import dataclass
from typing import Any

from interp.errors import InterpError, NotNativeError, first_line

_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu": "gelu_exact",
    "swish": "silu",
}
# Those that `rotary_model` and `rotation` read.
ROTARY_KEYS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings
    tie_word_embeddings rope_parameters head_dim"""
# In any family, these act only on training, on a classifier's head, or on how results are returned.
INERT_IN_ANY_FAMILY = """_name_or_path architectures attention_dropout bos_token_id chunk_size_feed_forward
    classifier_dropout dtype id2label initializer_range label2id model_type num_labels output_attentions
    output_hidden_states pad_token_id problem_type return_dict transformers_version use_cache _attn_implementation"""
# Keys that change the forward pass in a way that no model here follows, each with what it means when it is set.
REFUSED = {
    "add_cross_attention": "has cross-attention",
    "is_encoder_decoder": "is an encoder-decoder",
    "per_layer_config": "configures its layers one by one",
    "quantization_config": "is quantised",
    "transformers_weights": "keeps its weights in a file of another name",
    "use_bidirectional_attention": "attends to later tokens",
}


@dataclass(frozen=True)
class KnownKeys:
    """The keys of a family's configuration class, as words: those that we follow, and those that change no logit."""

    honoured: str
    inert: str = ""

    def __contains__(self, key: str) -> bool:
        return key in REFUSED or key in f"{self.honoured} eos_token_id {self.inert} {INERT_IN_ANY_FAMILY}".split()


def complete(config: dict[str, Any], known: KnownKeys, source: str) -> Any:
    """The configuration as `transformers` reads it, with its defaults and its translation of older keys.

    A setting that would make it another model than ours is refused. A key that the configuration class does not
    have is passed over, as it is by `transformers`.
    """
    from transformers import AutoConfig

    for key, meaning in REFUSED.items():
        if config.get(key):
            raise unsupported(source, meaning, key)
    if config.get("is_causal") is False:
        raise unsupported(source, "attends to later tokens", "is_causal")
    if any(name.startswith(("AutoModel", "AutoConfig")) for name in config.get("auto_map") or ()):
        raise unsupported(source, "runs code of its own", "auto_map")
    try:
        completed = AutoConfig.for_model(**copy.deepcopy(config))  # it writes into the tables that it is given
    except Exception as error:  # its validators raise several families of error
        raise InterpError(f"The configuration of {source} is invalid ({first_line(error)}).") from None
    values = completed.to_dict()
    for key, default in type(completed)().to_dict().items():
        if key not in known and key in config and values.get(key) != default:  # from a later `transformers`
            raise unsupported(source, "sets an option that this release does not know", key)
    return completed


def unsupported(source: str, meaning: str, key: str) -> InterpError:
    """The bridge is tried next, unless the model is no decoder, or its weights might come from another file."""
    is_final = key in ("add_cross_attention", "is_encoder_decoder", "transformers_weights", "is_causal")
    refusal = InterpError if is_final or key == "use_bidirectional_attention" else NotNativeError
    return refusal(f"{source} {meaning} ({key} in its configuration), which interp's own block does not support.")


def activation(name: str) -> str:
    return _ACTIVATIONS.get(name, name)


def rotary_model(config: Any) -> dict[str, Any]:
    """The values of a `ModelConfig` that all rotary models name alike."""
    return {
        "d_vocab": config.vocab_size,
        "d_model": config.hidden_size,
        "d_mlp": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_ctx": config.max_position_embeddings,
        "positions": "rotary",
        "tie_embeddings": config.tie_word_embeddings,
    }


def rotation(embedding_class: Any, config: Any, source: str, layer_type: str | None = None) -> dict[str, Any]:
    """A `RotaryConfig`, from the frequencies that `transformers` computes, whatever their scaling.

    `layer_type` picks among the rotations of a family that has one for each type of layer.
    """
    try:
        embedding = embedding_class(config)
    except (KeyError, ValueError) as error:
        raise InterpError(f"The rope_parameters of {source} are invalid ({first_line(error)}).") from None
    # Dynamic scaling starts only beyond the context length, where a prompt is refused anyway.
    if (embedding.rope_type[layer_type] if layer_type else embedding.rope_type) == "longrope":
        raise NotNativeError(f"{source} uses longrope, whose frequencies change with the prompt, as ours cannot.")
    prefix = f"{layer_type}_" if layer_type else ""
    frequencies, gain = (getattr(embedding, f"{prefix}{name}") for name in ("inv_freq", "attention_scaling"))
    return {"frequencies": frequencies.tolist(), "gain": gain}
