"""The folders that `interp train` and `model.save` write, through `models/saving.py`."""

from typing import Any

from interp.io.schemas import require_format
from interp.models.config import ModelConfig
from interp.models.loading.checkpoint import Checkpoint, end_tokens
from interp.models.loading.weights import Blueprint, Stored
from interp.models.saving import FORMAT_VERSION, MODEL_TYPE

NAME = MODEL_TYPE


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") == MODEL_TYPE


def read(checkpoint: Checkpoint, source: str) -> Blueprint:
    config = checkpoint.config
    require_format(config.get("format_version"), FORMAT_VERSION, source)
    cfg = ModelConfig.parse(config.get("model", {}), source)
    ends = end_tokens(config.get("eos_token_id"), source)
    return Blueprint(cfg, checkpoint.tensors, Stored, training=config.get("training", {}), end_tokens=ends)
