"""When two runs are the same: everything that decides their numbers is in both manifests, and equal."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from interp.edits import Each, Edit
from interp.io.files import as_path
from interp.results.result import Result
from interp.results.storage import to_json

Manifest = Mapping[str, Any]
NAME_FILES = ("items", "data", "test", "reference", "out")  # arguments that name a file when they are text
MAY_NAME_FILES = ("text", "edges")  # arguments whose text names a file if there is one of that name
# No manifest can hold such a function, but nothing that a run saves on its way depends on it.
SCORE_OF_TEXTS = "a function that scores texts"
_EDIT_FIELDS = ("edit", "function", "reference")
_LONGEST = 50  # items of a list that a manifest spells out


def is_same(earlier: Manifest, now: Manifest) -> bool:
    return earlier.get("command") == now["command"] and not _unrecorded(earlier, now) and not _changed(earlier, now)


def goes_on_with(unfinished: Manifest, now: Manifest) -> bool:
    """Say whether a run is a further attempt at an unfinished one."""

    def until_scoring(manifest: Manifest) -> Manifest:
        return {**manifest, "unrecorded": set(manifest.get("unrecorded", ())) - {SCORE_OF_TEXTS}}

    return is_same(until_scoring(unfinished), until_scoring(now))


def is_same_grid(earlier: Manifest, now: Manifest) -> bool:
    """Say whether two runs are grids over the same arguments, which differ at most in the values that those take."""
    earlier_axes = earlier.get("arguments", {}).get("vary")
    axes = now["arguments"].get("vary")
    are_grids = "cells" in earlier and "cells" in now  # a comparison has a `vary` of its own kind
    if not are_grids or not earlier_axes or earlier_axes.keys() != axes.keys():
        return False
    return is_same(earlier, {**now, "arguments": now["arguments"] | {"vary": earlier_axes}})


def why_not_reusable(earlier: Manifest, now: Manifest) -> str:
    """Say why a finished run cannot answer this request even though it `is_same`, or nothing if it can."""
    if earlier.get("source") != now["source"]:
        return "was saved by another version of interp"
    for library, version in now["versions"].items():
        before = str(earlier["versions"].get(library))
        # What follows a plus sign names the device, which may differ.
        if library != "python" and before.partition("+")[0] != version.partition("+")[0]:
            return f"was saved with {library} {before}"
    read_before = {os.path.abspath(name) for name in earlier["inputs"]}
    read_now = {os.path.abspath(name) for name in now["inputs"]}
    if read_before != read_now:
        names = sorted(os.path.basename(name) for name in read_before ^ read_now)
        return f"differs in {', '.join(names)}"
    if json.dumps(_comparable(earlier["arguments"])) != json.dumps(_comparable(now["arguments"])):
        return "has its arguments in another order or form"
    return ""


def difference(earlier: Manifest, now: Manifest) -> str:
    """Say in brackets, for a message, how two runs differ. Say nothing if even their commands differ."""
    if earlier.get("command") != now["command"]:
        return ""
    if unrecorded := _unrecorded(earlier, now):
        return f" (one of the two used {' and '.join(unrecorded)}, which cannot be compared)"
    return f" (it differs in {', '.join(_changed(earlier, now))})"


def recorded(value: Any) -> Any:
    """Give an argument as a manifest holds it. A long one stands as its checksum."""
    if isinstance(value, Mapping):
        return _shortened({str(key): recorded(entry) for key, entry in value.items()})
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return _shortened([recorded(element) for element in value])
    if isinstance(value, Result):
        return recorded(value.tables)
    return getattr(value, "__name__", value)


def parts_of(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield everything in some arguments, down to an edit's function or reference, with the name that it is under.

    The prompts in a list under `data` have no name, so that they are not taken for the file that `data` can be.
    """
    if isinstance(value, Edit | Each):
        value = {name: getattr(value, name, None) for name in _EDIT_FIELDS}
    if isinstance(value, Mapping):
        for name, entry in value.items():
            if entry is not None:
                yield from parts_of(entry, str(name))
    elif isinstance(value, list | tuple):
        element_key = "" if key == "data" else key
        for element in value:
            yield from parts_of(element, element_key)
    else:
        yield key, value


def with_paths_in(folder: Path, value: Any, key: str = "") -> Any:
    """Take the paths among some arguments as relative to `folder`, which holds the file that they were read from."""
    if isinstance(value, Mapping) and key == "vary":
        return {name: _values_with_paths_in(folder, values, name) for name, values in value.items()}
    if isinstance(value, Mapping):
        return {name: with_paths_in(folder, entry, name) for name, entry in value.items()}
    if isinstance(value, list):
        element_key = key if key in MAY_NAME_FILES else ""
        return [with_paths_in(folder, element, element_key) for element in value]
    if not isinstance(value, str):
        return value
    is_path = key in NAME_FILES or (key in MAY_NAME_FILES and os.path.isfile(as_path(value, folder)))
    return str(as_path(value, folder)) if is_path else value


def _values_with_paths_in(folder: Path, values: Any, key: str) -> Any:
    """Take the paths among the values that a grid gives to the argument `key` as relative to `folder`."""
    if isinstance(values, Mapping):
        return {label: with_paths_in(folder, value, key) for label, value in values.items()}
    if isinstance(values, list):
        return [with_paths_in(folder, value, key) for value in values]
    return values


def _shortened(collection: Any) -> Any:
    if len(collection) <= _LONGEST:
        return collection
    return f"{len(collection)} items {_text_checksum(to_json(collection))}"


def _text_checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def tokenizer_checksum(tokenizer: Any) -> str:
    """Give a checksum of what decides how a text is split, which a model's fingerprint leaves out."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = json.loads(backend.to_str()) if backend else {"model": tokenizer.get_vocab()}
    deciding = [parts.get(key) for key in ("model", "normalizer", "pre_tokenizer", "added_tokens", "post_processor")]
    deciding.append(getattr(tokenizer, "chat_template", None))
    return _text_checksum(json.dumps([deciding, tokenizer.bos_token_id], sort_keys=True))


def _unrecorded(earlier: Manifest, now: Manifest) -> list[str]:
    return sorted({*earlier.get("unrecorded", ()), *now.get("unrecorded", ())})


def _changed(earlier: Manifest, now: Manifest) -> list[str]:
    return _changed_arguments(earlier, now) + _changed_inputs(earlier, now)


def _changed_arguments(earlier: Manifest, now: Manifest) -> list[str]:
    """Name the arguments that only one run has, or whose values differ."""
    before = _comparable(_without_none(earlier.get("arguments", {})))
    after = _comparable(_without_none(now.get("arguments", {})))
    return [name for name in after | before if before.get(name) != after.get(name)]


def _changed_inputs(earlier: Manifest, now: Manifest) -> list[str]:
    """Name the inputs that both runs have a checksum of, and that differ in it."""
    fingerprints = {name: model.get("fingerprint") for name, model in earlier.get("models", {}).items()}
    earlier_inputs = fingerprints | earlier.get("inputs", {})
    earlier_checksums = {os.path.abspath(name): checksum for name, checksum in earlier_inputs.items()}
    changed = []
    for name, checksum in now["inputs"].items():
        path = os.path.abspath(name)
        if path in earlier_checksums and earlier_checksums[path] != checksum:
            changed.append(name)
    return changed


def _comparable(value: Any, key: str = "") -> Any:
    """Give some arguments with each file under one spelling of its path."""
    if isinstance(value, dict) and key == "vary":
        return list(value.items())  # their order is that of the rows
    if isinstance(value, dict):
        return {name: _comparable(entry, name) for name, entry in value.items()}
    if isinstance(value, list):
        return [_comparable(element) for element in value]
    if isinstance(value, str) and key in NAME_FILES:
        return os.path.abspath(as_path(value))
    return value


def _without_none(value: Any) -> Any:
    """Drop the keys that are None, so that a run is still the same after an optional argument is added."""
    if not isinstance(value, dict):
        return value
    return {key: _without_none(entry) for key, entry in value.items() if entry is not None}
