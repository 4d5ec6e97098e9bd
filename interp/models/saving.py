"""Writing a model's folder, as `model.save` and `interp train` do. `loading/families/native.py` reads it back."""

import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

from interp.errors import InterpError, first_line
from interp.io.ownership import WEIGHTS
from interp.models.config import ModelConfig
from interp.models.text import Tokenizer

FORMAT_VERSION = 1
MODEL_TYPE = "interp"  # in the config.json of a model that interp saved


def contents(
    weights: nn.Module, cfg: ModelConfig, training: dict[str, Any], ends: frozenset[int], tokenizer: Tokenizer | None
) -> dict[str, bytes]:
    """The files of a model's folder, by name. `training` records how it was trained, and `ends` end a text."""
    config = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "model": cfg.model_dump(),
        "training": training,
    }
    if ends:
        config["eos_token_id"] = sorted(ends)
    tensors = {name: parameter.detach().cpu().contiguous() for name, parameter in weights.named_parameters()}
    files = {WEIGHTS: save(tensors), "config.json": (json.dumps(config, indent=2) + "\n").encode()}
    if tokenizer is not None:
        files |= tokenizer_files(tokenizer)
    return files


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """A tokenizer's files, by name. It can only write them to a folder."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    except Exception as error:  # on a full disk, `tokenizers` raises a bare Exception
        raise InterpError(
            f"Cannot write the tokenizer to a temporary folder ({first_line(error)}). What was saved earlier is "
            "unchanged. Free some space there, or set TMPDIR to another folder."
        ) from None
