"""Reading checkpoint files, without running any code from them."""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interp import limits
from interp.errors import InterpError, first_line
from interp.io.files import read_json, require_shallow

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
_REPLACE = "Download or copy it again."
_SIZES = {
    "n_layers?|num_hidden_layers": limits.LAYERS,
    "(n|num)_.*heads?(_..)?": limits.HEADS,
    "d_model|d_mlp|dff|n_embd|n_inner|(hidden|intermediate)_size|.*_dim|n_relations|num_labels": limits.WIDTH,
    "vocab_size|d_vocab": limits.VOCABULARY,
    "n_ctx|n_positions|n_symbols|max_(block_size|length|seq_len|rel_pos|position_embeddings)": limits.CONTEXT,
}


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    generation: dict[str, Any] = field(default_factory=dict)  # the settings that `transformers` generates text with
    step: int | None = None  # of training, where the file records it


def read_config(folder: Path) -> dict[str, Any]:
    """An adapter alone has none."""
    if (folder / "config.json").is_file():
        return read_json(folder / "config.json")
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InterpError(f"{folder} has no config.json. A model folder holds config.json and model.safetensors.")
    return {}


def read_folder(folder: Path) -> Checkpoint:
    config = read_config(folder)
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if weights is None:
        raise InterpError(f"{folder} has no weights. Expected one of {', '.join(WEIGHT_FILES)}.")
    tensors: dict[str, Tensor] = {}
    for name in shard_names(weights):
        path = folder / name
        if not path.is_file():
            raise InterpError(f"{folder} lacks {name}, which {weights.name} lists. {_REPLACE}")
        tensors |= _read_safetensors(path) if path.suffix == ".safetensors" else _tensors(_unpickle(path), path)
    generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).is_file() else {}
    return Checkpoint(config, tensors, generation)


def read_training_file(path: Path) -> Checkpoint:
    if path.suffix in (".safetensors", ".json"):
        raise InterpError(f"{path} is only part of a model. Give the folder that holds it and its config.json.")
    saved = _unpickle(path)
    if not isinstance(saved, Mapping) or "model" not in saved or not isinstance(saved.get("config"), Mapping):
        raise InterpError(
            f"{path} is not a training checkpoint. Save one as "
            "torch.save({'model': model.state_dict(), 'config': constructor_arguments}, path)."
        )
    step = saved["step"] if type(saved.get("step")) is int else None
    return Checkpoint(require_shallow(dict(saved["config"]), path), _tensors(saved["model"], path), step=step)


def end_tokens(eos_token_id: object, source: str) -> frozenset[int]:
    """From a configuration's `eos_token_id`, which is one id, a list of them, or null."""
    if eos_token_id is None:
        return frozenset()
    ids: Sequence[Any] = eos_token_id if isinstance(eos_token_id, list | tuple) else [eos_token_id]
    if not all(type(each) is int for each in ids):
        raise InterpError(f"The eos_token_id of {source} must be an id or a list of ids, not {eos_token_id!r}.")
    return frozenset(ids)


def require_modest(config: Mapping[str, Any], source: str) -> None:
    """Before any library builds a table or a list of a size that the configuration gives."""
    for key, value in config.items():
        most = next((limit for pattern, limit in _SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if isinstance(value, Mapping):
            require_modest(value, source)
        elif most and isinstance(value, int | float) and value > most:
            raise InterpError(f"The configuration of {source} has {key} = {value:,}, above the limit of {most:,}.")


def shard_names(weights: Path) -> list[str]:
    """The files that hold the tensors: those that an index lists, or the file itself."""
    if weights.suffix != ".json":
        return [weights.name]
    files = read_json(weights).get("weight_map")
    if not isinstance(files, dict):
        raise InterpError(f"{weights} is corrupt (it has no weight_map). {_REPLACE}")
    return sorted({Path(str(name)).name for name in files.values()})


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            aliases = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InterpError(f"{path} is corrupt or cut short ({first_line(error)}). {_REPLACE}") from None
    # A tied tensor is stored once, and the metadata maps each dropped name to the kept one.
    return _tensors({dropped: tensors[kept] for dropped, kept in aliases.items() if kept in tensors} | tensors, path)


def _unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InterpError(
            f"{path} is corrupt, or holds Python objects that cannot be read without running code from it. "
            "Save only tensors and plain values: the state dict under 'model', a dict of arguments under 'config'."
        ) from None
    except Exception as error:  # a damaged archive fails in many ways
        raise InterpError(f"{path} is corrupt or cut short ({first_line(error)}). {_REPLACE}") from None


def _tensors(state: object, path: Path) -> dict[str, Tensor]:
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InterpError(f"{path} holds no state dict. Save model.state_dict(), not the model.")
    # torch.compile and DistributedDataParallel each add a prefix.
    return {str(name).replace("_orig_mod.", "").removeprefix("module."): value for name, value in state.items()}
