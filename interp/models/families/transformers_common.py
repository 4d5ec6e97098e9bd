"""What the families from `transformers` share."""

from typing import Any

from torch import nn

from interp.errors import InterpError, first_line

_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu": "gelu_exact",
    "swish": "silu",
}


def live_config(module: nn.Module) -> dict[str, Any] | None:
    config = getattr(module, "config", None)
    return config.to_dict() if config is not None and hasattr(config, "to_dict") else None


def complete(config: dict[str, Any], source: str) -> Any:
    """The configuration as `transformers` reads it, with its defaults and its translation of older keys."""
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**config)
    except Exception as error:  # its validators raise several families of error
        raise InterpError(f"The configuration of {source} is invalid ({first_line(error)}).") from None


def activation(name: str) -> str:
    return _ACTIVATIONS.get(name, name)


def rotary(embedding: Any, source: str) -> dict[str, Any]:
    """The frequencies of one of `transformers`' rotary embeddings, whatever its scaling."""
    # Dynamic scaling starts only beyond the context length, where a prompt is refused anyway.
    if embedding.rope_type == "longrope":
        raise InterpError(
            f"{source} uses longrope, whose frequencies change with the prompt's length. It is not supported."
        )
    return {"frequencies": embedding.inv_freq.tolist(), "gain": embedding.attention_scaling}
