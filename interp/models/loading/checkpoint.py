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
_GET_AGAIN = "Download or copy it again."
# For each pattern of a configuration's keys, the largest value that is accepted.
_SIZE_LIMITS = {
    "n_layers?|num_hidden_layers": limits.LAYERS,
    "(n|num)_.*heads?(_..)?": limits.HEADS,
    "d_model|d_mlp|dff|n_embd|n_inner|(hidden|intermediate)_size|.*_dim|n_relations|num_labels": limits.WIDTH,
    "vocab_size|d_vocab": limits.VOCABULARY,
    "n_ctx|n_positions|n_symbols|max_(block_size|length|seq_len|rel_pos|position_embeddings)": limits.CONTEXT,
}


@dataclass(frozen=True)
class Checkpoint:
    """A model's configuration and tensors, under the names that they were stored with."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    generation: dict[str, Any] = field(default_factory=dict)  # the settings that `transformers` generates text with
    step: int | None = None  # of training, where the file records it


def read_config(folder: Path) -> dict[str, Any]:
    """Read a folder's config.json. A folder that holds only an adapter has an empty configuration."""
    if (folder / "config.json").is_file():
        return read_json(folder / "config.json")
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InterpError(f"{folder} has no config.json. A model folder holds config.json and model.safetensors.")
    return {}


def read_folder(folder: Path) -> Checkpoint:
    """Read a model from a folder in the layout of `transformers`, whose weights may be in several shards."""
    config = read_config(folder)
    weights = _weights_file(folder)
    tensors: dict[str, Tensor] = {}
    for name in shard_names(weights):
        path = folder / name
        if not path.is_file():
            raise InterpError(f"{folder} lacks {name}, which {weights.name} lists. {_GET_AGAIN}")
        if path.suffix == ".safetensors":
            tensors |= _read_safetensors(path)
        else:
            tensors |= _state_dict(_unpickle(path), path)
    generation_file = folder / GENERATION_CONFIG
    generation = read_json(generation_file) if generation_file.is_file() else {}
    return Checkpoint(config, tensors, generation)


def _weights_file(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    raise InterpError(f"{folder} has no weights. Expected one of {', '.join(WEIGHT_FILES)}.")


def read_training_file(path: Path) -> Checkpoint:
    """Read a `.pt` file that holds a state dict under `model`, and the constructor's arguments under `config`."""
    if path.suffix in (".safetensors", ".json"):
        raise InterpError(f"{path} is only part of a model. Give the folder that holds it and its config.json.")
    saved = _unpickle(path)
    if not isinstance(saved, Mapping) or "model" not in saved or not isinstance(saved.get("config"), Mapping):
        raise InterpError(
            f"{path} is not a training checkpoint. Save one as "
            "torch.save({'model': model.state_dict(), 'config': constructor_arguments}, path)."
        )
    step = saved["step"] if type(saved.get("step")) is int else None
    config = require_shallow(dict(saved["config"]), path)
    tensors = _state_dict(saved["model"], path)
    return Checkpoint(config, tensors, step=step)


def end_tokens(eos_token_id: object, source: str) -> frozenset[int]:
    """Return the ids in a configuration's `eos_token_id`, which is one id, a list of them, or null."""
    if eos_token_id is None:
        return frozenset()
    ids: Sequence[Any] = eos_token_id if isinstance(eos_token_id, list | tuple) else [eos_token_id]
    if not all(type(token_id) is int for token_id in ids):
        raise InterpError(f"The eos_token_id of {source} must be an id or a list of ids, not {eos_token_id!r}.")
    return frozenset(ids)


def require_modest(config: Mapping[str, Any], source: str) -> None:
    """Refuse a configuration with a size above the limits, before any library builds a table or a list that large."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            require_modest(value, source)
        elif isinstance(value, int | float):
            most = _size_limit(str(key))
            if most and value > most:
                raise InterpError(f"The configuration of {source} has {key} = {value:,}, above the limit of {most:,}.")


def _size_limit(key: str) -> int | None:
    for pattern, limit in _SIZE_LIMITS.items():
        if re.fullmatch(pattern, key):
            return limit
    return None


def kind_in_words(config: Mapping[str, Any]) -> str:
    """Say what kind of model a configuration describes, in words that can follow "is" in a message."""
    if "model_type" in config:
        return f"a {config['model_type']!r} model"
    return "of an unknown architecture"


def weights_mismatch(source: str, problem: str) -> InterpError:
    return InterpError(
        f"The weights of {source} do not match its configuration ({problem}). Check that both come from one model."
    )


def shard_names(weights: Path) -> list[str]:
    """Return the names of the files that hold the tensors: those that an index lists, or that of the file itself."""
    if weights.suffix != ".json":
        return [weights.name]
    files = read_json(weights).get("weight_map")
    if not isinstance(files, dict):
        raise InterpError(f"{weights} is corrupt (it has no weight_map). {_GET_AGAIN}")
    return sorted({Path(str(name)).name for name in files.values()})


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            aliases = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InterpError(f"{path} is corrupt or cut short ({first_line(error)}). {_GET_AGAIN}") from None
    # A tied tensor is stored once, and the metadata maps each dropped name to the kept one.
    tied = {dropped: tensors[kept] for dropped, kept in aliases.items() if kept in tensors}
    return _state_dict(tied | tensors, path)


def _unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InterpError(
            f"{path} is corrupt, or holds Python objects that cannot be read without running code from it. "
            "Save only tensors and plain values: the state dict under 'model', a dict of arguments under 'config'."
        ) from None
    except Exception as error:  # noqa: BLE001 - a damaged archive fails in many ways
        raise InterpError(f"{path} is corrupt or cut short ({first_line(error)}). {_GET_AGAIN}") from None


def _state_dict(state: object, path: Path) -> dict[str, Tensor]:
    """Check that what a file holds is a state dict, and return it without the prefixes of any wrappers."""
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InterpError(f"{path} holds no state dict. Save model.state_dict(), not the model.")
    # torch.compile and DistributedDataParallel each add a prefix.
    return {str(name).replace("_orig_mod.", "").removeprefix("module."): value for name, value in state.items()}
