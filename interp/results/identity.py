"""When two runs are the same: everything that decides their numbers is in both manifests, and equal."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from interp.edits import Each, Edit
from interp.io.files import as_path
from interp.results.result import Result
from interp.results.storage import to_json

Manifest = Mapping[str, Any]
NAME_FILES, MAY_NAME_FILES = ("items", "data", "reference", "out"), ("text", "edges")  # arguments, when they are text
_OF_EDITS = ("edit", "function", "reference")
_LONGEST = 50  # items of a list that a manifest spells out


def is_same(earlier: Manifest, now: Manifest) -> bool:
    return earlier.get("command") == now["command"] and not _unrecorded(earlier, now) and not _changed(earlier, now)


def why_not_reusable(earlier: Manifest, now: Manifest) -> str:
    """Why a finished run that `is_same` cannot answer this request all the same. Nothing if it can."""
    if earlier.get("source") != now["source"]:
        return "was saved by another version of interp"
    for library, version in now["versions"].items():
        before = str(earlier["versions"].get(library))
        # What follows a plus sign names the device, which may differ.
        if library != "python" and before.partition("+")[0] != version.partition("+")[0]:
            return f"was saved with {library} {before}"
    read_before, read_now = ({os.path.abspath(name) for name in run["inputs"]} for run in (earlier, now))
    if read_before != read_now:
        names = sorted(os.path.basename(name) for name in read_before ^ read_now)
        return f"differs in {', '.join(names)}"
    if json.dumps(_comparable(earlier["arguments"])) != json.dumps(_comparable(now["arguments"])):
        return "has its arguments in another order or form"
    return ""


def difference(earlier: Manifest, now: Manifest) -> str:
    """For a message, in brackets. Nothing if even the commands differ."""
    if earlier.get("command") != now["command"]:
        return ""
    if unrecorded := _unrecorded(earlier, now):
        return f" (one of the two used {' and '.join(unrecorded)}, which cannot be compared)"
    return f" (it differs in {', '.join(_changed(earlier, now))})"


def recorded(value: Any) -> Any:
    """An argument as a manifest holds it. A long one stands as its checksum."""
    if isinstance(value, Mapping):
        return _shortened({str(key): recorded(each) for key, each in value.items()})
    if isinstance(value, list | tuple | set | frozenset):
        return _shortened(list(map(recorded, sorted(value, key=repr) if isinstance(value, Set) else value)))
    return recorded(value.tables) if isinstance(value, Result) else getattr(value, "__name__", value)


def parts_of(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in some arguments, down to an edit's function or reference, each with the name that it is under."""
    if isinstance(value, Mapping | Edit | Each):
        named = value if isinstance(value, Mapping) else {name: getattr(value, name, None) for name in _OF_EDITS}
        yield from (part for name, each in named.items() if each is not None for part in parts_of(each, str(name)))
    elif isinstance(value, list | tuple):
        yield from (part for each in value for part in parts_of(each, key))
    else:
        yield key, value


def with_paths_in(folder: Path, value: Any, key: str = "") -> Any:
    """Arguments that were read from a file, with the paths among them made relative to its folder."""
    if isinstance(value, Mapping):
        return {name: with_paths_in(folder, each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [with_paths_in(folder, each, key * (key in MAY_NAME_FILES)) for each in value]
    is_path = isinstance(value, str) and (
        key in NAME_FILES or (key in MAY_NAME_FILES and os.path.isfile(as_path(value, folder)))
    )
    return str(as_path(value, folder)) if is_path else value


def _shortened(value: Any) -> Any:
    text = to_json(value) if len(value) > _LONGEST else ""
    return f"{len(value)} items {hashlib.sha256(text.encode()).hexdigest()[:16]}" if text else value


def tokenizer_checksum(tokenizer: Any) -> str:
    """Of what decides how a text is split, which a model's fingerprint leaves out."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = json.loads(backend.to_str()) if backend else {"model": tokenizer.get_vocab()}
    deciding = [parts.get(key) for key in ("model", "normalizer", "pre_tokenizer", "added_tokens", "post_processor")]
    deciding.append(getattr(tokenizer, "chat_template", None))
    return hashlib.sha256(json.dumps([deciding, tokenizer.bos_token_id], sort_keys=True).encode()).hexdigest()[:16]


def _unrecorded(*manifests: Manifest) -> list[str]:
    return sorted({name for each in manifests for name in each.get("unrecorded", ())})


def _changed(earlier: Manifest, now: Manifest) -> list[str]:
    """The arguments that differ, and the inputs that both have a checksum of and that differ in it."""
    before, after = (_comparable(_given(each.get("arguments", {}))) for each in (earlier, now))
    arguments = [name for name in after | before if name not in after.keys() & before or before[name] != after[name]]
    weights = {name: model.get("fingerprint") for name, model in earlier.get("models", {}).items()}
    checksums = {os.path.abspath(name): digest for name, digest in (weights | earlier.get("inputs", {})).items()}
    inputs = [name for name, digest in now["inputs"].items() if checksums.get(os.path.abspath(name), digest) != digest]
    return arguments + inputs


def _comparable(value: Any, key: str = "") -> Any:
    """The arguments, with each file under one spelling of its path."""
    if isinstance(value, dict):
        return {name: _comparable(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_comparable(each) for each in value]
    return os.path.abspath(as_path(value)) if isinstance(value, str) and key in NAME_FILES else value


def _given(value: Any) -> Any:
    """Without the keys that are None, so that a run is still the same after an optional argument is added."""
    return {key: _given(each) for key, each in value.items() if each is not None} if isinstance(value, dict) else value
