"""Whether a model is the one that a dictionary was trained on."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from interp.errors import InterpError
from interp.models.saving import raw_bytes

_SAMPLED_A_TENSOR = 8
_FLOAT16_SPACING = 2**-24  # of its numbers near zero, where its rounding is not relative
# The name of such a checkpoint says nothing without that of its run.
_IN_EVERY_RUN = re.compile(r"(final|best|last|latest|model|checkpoint|ckpt|step|epoch)[-_]?\d*(\.pth?)?")


def describe_model(model: Any) -> dict[str, Any]:
    """Return the metadata by which a dictionary later knows this model, in whichever dtype it is then loaded."""
    metadata: dict[str, Any] = {
        "model_name": model.origin.name,
        "model_weights": {
            "dtype": str(model.dtype).removeprefix("torch."),
            "checksum": _checksum(model),
            "sample": _sample_weights(model).tolist(),
        },
    }
    if model.dtype == torch.float32:
        metadata["model_fingerprint"] = model.fingerprint(of_dictionaries=False)
    return metadata


def require_its_model(model: Any, metadata: Mapping[str, Any]) -> None:
    """Refuse a model other than the one that the metadata describes: by its weights, or else by its name."""
    if metadata.get("model_fingerprint") and model.dtype == torch.float32:
        matches = metadata["model_fingerprint"] == model.fingerprint(of_dictionaries=False)
    elif metadata.get("model_weights"):
        matches = _has_weights(model, metadata["model_weights"])
    else:
        matches = _has_name(model, metadata)
    if matches:
        return
    trained_on = metadata.get("model_name")
    if trained_on == model.origin.name:
        trained_on = "other weights"
    raise InterpError(
        f"This dictionary was trained on {trained_on}, and this model is {model.origin.name}. If that is the same "
        "model in another form, or you mean to try it on another, pass any_model=True."
    )


def _has_weights(model: Any, recorded: Mapping[str, Any]) -> bool:
    """Say whether a model has the recorded weights.

    In one dtype they must be equal. Between two, a sample of every tensor must agree to within rounding.
    """
    recorded_dtype = getattr(torch, recorded["dtype"])
    if recorded_dtype == model.dtype and recorded["checksum"] != _checksum(model):
        return False
    expected = torch.tensor(recorded["sample"], dtype=torch.float64)
    sample = _sample_weights(model)
    rounding = max(torch.finfo(recorded_dtype).eps, torch.finfo(model.dtype).eps)
    return sample.shape == expected.shape and torch.allclose(sample, expected, rtol=rounding, atol=_FLOAT16_SPACING)


def _checksum(model: Any) -> str:
    """Hash the matrices alone, since a 16-bit model's vectors are rounded by some ways of loading and not others."""
    digest = xxhash.xxh3_64()
    for tensor in model.stored_tensors():
        if tensor.ndim > 1 and tensor.dtype == model.dtype:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def _sample_weights(model: Any) -> Tensor:
    samples = []
    for tensor in model.stored_tensors():
        indices = torch.arange(_SAMPLED_A_TENSOR) * (tensor.numel() - 1) // (_SAMPLED_A_TENSOR - 1)
        samples.append(tensor.detach().flatten()[indices].cpu().double())
    return torch.cat(samples)


def _has_name(model: Any, metadata: Mapping[str, Any]) -> bool:
    trained_on = metadata.get("model_name")
    name = model.origin.name
    if not trained_on:
        return True
    if os.path.exists(trained_on) and os.path.exists(name):
        return os.path.samefile(trained_on, name)
    options = metadata.get("model_from_pretrained_kwargs") or {}
    trained_revision = options.get("revision") or _revision_in(trained_on)
    trained_step = options.get("checkpoint_value") or _step_in(trained_revision)
    if trained_step != _step_in(_revision_in(name)):
        return False
    return _short_name(trained_on) == _short_name(name)


def _revision_in(name: str) -> str:
    _, _, revision = name.partition("@")
    return revision


def _step_in(revision: str) -> int | None:
    """Return the training step that a revision on the hub names, as `step1000` does."""
    step = re.search(r"step[-_]?(\d+)", revision)
    return int(step[1]) if step else None


def _short_name(name: str) -> str:
    """Return a name that is the same for a model on the hub, and for TransformerLens's name of it."""
    from transformer_lens.supported_models import get_official_model_name

    try:
        name = get_official_model_name(name)
    except ValueError:
        name = name.partition("@")[0]
    parts = os.path.normpath(name).casefold().split(os.sep)
    return "/".join(parts[-2:]) if _IN_EVERY_RUN.fullmatch(parts[-1]) else parts[-1]
