"""Writing a model's folder, as `model.save` and `interp train` do. `loading/families/native.py` reads it back."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save

from interp.errors import warn
from interp.io.files import PathLike, as_path
from interp.io.ownership import MODEL_TYPE as MODEL_TYPE
from interp.io.ownership import WEIGHTS, OutputFolder
from interp.models.config import ModelConfig

if TYPE_CHECKING:
    from interp.models.model import HookedModel

FORMAT_VERSION = 1
# Options that the first release does not know. They are written only when in use, so that it can open other models.
_LATER_OPTIONS = {
    "window",
    "score_scale",
    "score_cap",
    "logit_cap",
    "scale_embedding",
    "query_key_norm",
    "norm_inputs",
    "norm_outputs",
    "tie_query_key",
    "identity_terms",
}


def write(model: "HookedModel", folder: PathLike, overwrite: bool) -> Path:
    if alterations := model.alterations:
        warn(f"Only weights are saved, and {model.origin.name} also has {' and '.join(alterations)}.")
    OutputFolder(path := as_path(folder)).save_model(contents(model, model.origin.training), overwrite)
    return path


def contents(model: "HookedModel", training: dict[str, Any]) -> dict[str, bytes]:
    """The files of the model's folder, by name. `training` is the record of how it was trained."""
    config = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "model": _options(model.whole_cfg),
        "training": training,
    }
    if model.origin.end_tokens:
        config["eos_token_id"] = sorted(model.origin.end_tokens)
    tensors = {name: parameter.detach().cpu().contiguous() for name, parameter in model.named_parameters()}
    files = {WEIGHTS: save(tensors), "config.json": (json.dumps(config, indent=2) + "\n").encode()}
    if model.has_tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            model.tokenizer.save_pretrained(folder)
            files |= {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    return files


def _options(cfg: ModelConfig) -> dict[str, Any]:
    unused = _LATER_OPTIONS - cfg.model_dump(exclude_defaults=True).keys()
    return cfg.model_dump(exclude=unused) | {"encoder": _options(cfg.encoder) if cfg.encoder else None}
