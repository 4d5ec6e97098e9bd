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
# The keys that `rotary_model` and `rotation` read.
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
# With any of these the bridge is not tried either: the model is no decoder, or its weights may be in another file.
_REFUSED_BY_THE_BRIDGE_TOO = (
    "add_cross_attention",
    "is_causal",
    "is_encoder_decoder",
    "transformers_weights",
    "use_bidirectional_attention",
)


@dataclass(frozen=True)
class KnownKeys:
    """The keys of a family's configuration class, as words: those that we follow, and those that change no logit."""

    honoured: str
    inert: str = ""

    def __contains__(self, key: str) -> bool:
        accepted = f"{self.honoured} eos_token_id {self.inert} {INERT_IN_ANY_FAMILY}".split()
        return key in REFUSED or key in accepted


def complete(config: dict[str, Any], known: KnownKeys, source: str) -> Any:
    """Return the configuration as `transformers` reads it, with its defaults and its translation of older keys.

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
    except Exception as error:  # noqa: BLE001 - its validators raise several families of error
        raise InterpError(f"The configuration of {source} is invalid ({first_line(error)}).") from None
    values = completed.to_dict()
    config_class = type(completed)
    defaults = config_class().to_dict()
    for key, default in defaults.items():
        if key not in known and key in config and values.get(key) != default:  # from a later `transformers`
            raise unsupported(source, "sets an option that this release does not know", key)
    return completed


def unsupported(source: str, meaning: str, key: str) -> InterpError:
    """Return the error for a setting that our block does not follow. After a `NotNativeError`, the bridge is tried."""
    error_class = InterpError if key in _REFUSED_BY_THE_BRIDGE_TOO else NotNativeError
    return error_class(f"{source} {meaning} ({key} in its configuration), which interp's own block does not support.")


def activation(name: str) -> str:
    """Return our name for the activation function that `transformers` calls `name`."""
    return _ACTIVATIONS.get(name, name)


def rotary_model(config: Any) -> dict[str, Any]:
    """Return the values of a `ModelConfig` that all rotary models name alike."""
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
    """Return the values of a `RotaryConfig`, from the frequencies that `transformers` computes, however scaled.

    `layer_type` picks among the rotations of a family that has one for each type of layer.
    """
    try:
        embedding = embedding_class(config)
    except (KeyError, ValueError) as error:
        raise InterpError(f"The rope_parameters of {source} are invalid ({first_line(error)}).") from None
    rope_type = embedding.rope_type[layer_type] if layer_type else embedding.rope_type
    # Dynamic scaling starts only beyond the context length, where a prompt is refused anyway.
    if rope_type == "longrope":
        raise NotNativeError(f"{source} uses longrope, whose frequencies change with the prompt, as ours cannot.")
    prefix = f"{layer_type}_" if layer_type else ""
    frequencies = getattr(embedding, f"{prefix}inv_freq")
    gain = getattr(embedding, f"{prefix}attention_scaling")
    return {"frequencies": frequencies.tolist(), "gain": gain}
