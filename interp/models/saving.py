"""Writing a model's folder, as `model.save` and `interp train` do. `loading/families/saved.py` reads it back."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from interp.errors import InterpError, first_line
from interp.io.ownership import WEIGHTS
from interp.models.config import ModelConfig
from interp.models.text import Tokenizer

FORMAT_VERSION = 1
MODEL_TYPE = "interp"  # in the config.json of a model that interp saved


def contents(
    weights: nn.Module, cfg: ModelConfig, training: dict[str, Any], ends: frozenset[int], tokenizer: Tokenizer | None
) -> dict[str, bytes]:
    """Return the files of a model's folder, by name. `training` records how it was trained, and `ends` end a text."""
    config = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "model": cfg.model_dump(),
        "training": training,
    }
    if ends:
        config["eos_token_id"] = sorted(ends)
    tensors = {name: parameter.detach().cpu().contiguous() for name, parameter in weights.named_parameters()}
    config_text = json.dumps(config, indent=2) + "\n"
    files = {WEIGHTS: save(tensors), "config.json": config_text.encode()}
    if tokenizer is not None:
        files |= tokenizer_files(tokenizer)
    return files


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return a tokenizer's files, by name. A tokenizer can only write them to a folder, so they pass through one."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    except Exception as error:  # noqa: BLE001 - on a full disk, `tokenizers` raises a bare Exception
        raise InterpError(
            f"Cannot write the tokenizer to a temporary folder ({first_line(error)}). What was saved earlier is "
            "unchanged. Free some space there, or set TMPDIR to another folder."
        ) from None


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes for a checksum, without a copy where it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous().flatten()
    return flat.view(torch.uint8).numpy().data
