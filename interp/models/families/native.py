"""The folders that `interp train` writes."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save

from interp.models.checkpoint import Checkpoint
from interp.models.config import ModelConfig
from interp.models.model import HookedModel
from interp.models.weights import Blueprint, Stored
from interp.runs import write_file
from interp.schemas import require_format

NAME = "interp"
FORMAT_VERSION = 1


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") == NAME


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    config = checkpoint.config
    require_format(config.get("format_version"), FORMAT_VERSION, source)
    cfg = ModelConfig.parse(config.get("model", {}), source)
    return Blueprint(cfg, checkpoint.tensors, Stored, training=config.get("training", {}))


def write(model: HookedModel, folder: Path, training: dict[str, Any]) -> list[Path]:
    config = {
        "model_type": NAME,
        "format_version": FORMAT_VERSION,
        "model": model.cfg.model_dump(),
        "training": training,
    }
    tensors = {name: parameter.detach().cpu().contiguous() for name, parameter in model.named_parameters()}
    return [
        write_file(folder / "model.safetensors", save(tensors)),
        write_file(folder / "config.json", json.dumps(config, indent=2) + "\n"),
        *map(Path, model.tokenizer.save_pretrained(folder)),
    ]
