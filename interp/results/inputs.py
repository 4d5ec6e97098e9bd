"""Checksums of what decides a run's numbers, where its arguments give only a name or a short form."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xxhash
from torch import Tensor, nn

from interp.models.bridged.model import BridgedModel
from interp.models.model import HookedModel
from interp.models.text import bos_prefix
from interp.results.result import Result

_SOURCE_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
# The checksum of the package's own code. It is read on import, which is when the code that will run is read too.
SOURCE = xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in _SOURCE_FILES))
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")  # how an object prints that does not show its contents


def contents_checksum(value: object) -> str:
    """Give a checksum of every digit, type and cell of a value. Printing it would round some, and leave others out."""
    return hashlib.sha256(json.dumps(value, default=_contents).encode()).hexdigest()[:16]


def _contents(value: Any) -> object:
    """Give what stands for a value that JSON cannot hold."""
    if isinstance(value, Result):
        return value.tables
    if isinstance(value, pd.DataFrame):
        return [[name, column.tolist()] for name, column in value.items()]
    if isinstance(value, pd.Series):
        return [value.index.tolist(), value.tolist()]
    if isinstance(value, Tensor):
        stored = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), xxhash.xxh3_128_hexdigest(stored.data)]
    if hasattr(value, "__array_interface__"):  # an array, one of NumPy's numbers, or an image
        array = np.asarray(value)
        cells = array.tolist() if array.dtype == object else xxhash.xxh3_128_hexdigest(array.tobytes())
        return [str(array.dtype), array.shape, cells]
    if hasattr(value, "tolist"):  # such as an index
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    # Nothing can be known of such an object, so it must equal no other.
    return uuid.uuid4().hex if ADDRESS.search(repr(value)) else repr(value)


def model_settings_checksum(model: HookedModel) -> str:
    """Give a checksum of what a model's fingerprint leaves out, and that an analysis may still depend on."""
    origin = model.origin
    settings: list[object] = [str(model.dtype), origin.step, origin.training, origin.end_tokens]
    if model.has_tokenizer:
        settings += [bos_prefix(model.tokenizer, None), model.tokenizer.eos_token_id]
    if isinstance(model, BridgedModel):
        settings += _module_settings(model.runner.module)
    for dictionary in _dictionaries(model):
        if _is_plain_sae_lens(dictionary):
            settings.append({key: value for key, value in dictionary.cfg.to_dict().items() if key != "device"})
    return contents_checksum(settings)


def unrecordable_parts(model: HookedModel) -> list[str]:
    """Name what a model has of a user's own code. No checksum covers what that does."""
    if all(map(_is_plain_sae_lens, _dictionaries(model))):
        return list(model.alterations)
    return [*model.alterations, "a dictionary with code of its own"]


def _dictionaries(model: HookedModel) -> list[Any]:
    return [spliced.dictionary.module for spliced in dict.fromkeys(model.dictionaries.values())]


def _is_plain_sae_lens(dictionary: Any) -> bool:
    if not type(dictionary).__module__.startswith("sae_lens."):
        return False
    return not any(part._forward_hooks or part._forward_pre_hooks for part in dictionary.modules())


def _module_settings(module: nn.Module) -> Iterable[object]:
    """Yield the configuration of a `transformers` model, and the numbers that its parts keep outside their weights."""
    config: Any = module.config
    yield {key: value for key, value in config.to_dict().items() if not key.startswith("_")}
    yield [buffer for buffer in module.buffers() if buffer.is_floating_point() and not buffer.is_meta]
    for part in module.modules():
        for attribute in vars(part).values():
            values = attribute.values() if isinstance(attribute, dict) else [attribute]  # as in an adapter's scales
            yield from (value for value in values if isinstance(value, float))
