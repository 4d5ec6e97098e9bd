"""Finding the checkpoint that a user means: bundled, in a folder or a file, on the hub, or in memory."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from interp.errors import InterpError, UnavailableError, suggest
from interp.io.files import as_path
from interp.models.loading import hub, live
from interp.models.loading.address import Address, step_in
from interp.models.loading.checkpoint import ADAPTER_CONFIG, Checkpoint, read_config, read_folder, read_training_file
from interp.models.loading.tokenizer import Home

BUNDLED = Path(__file__).parents[1] / "bundled"


@dataclass(frozen=True)
class Found:
    """A model whose weights are yet to be read, with the fields of an `Origin` that its place decides."""

    config: dict[str, Any]
    read: Callable[[], Checkpoint]
    name: str
    source: str | None = None
    tokenizer_homes: tuple[Home, ...] = ()
    revision: str | None = None
    step: int | None = None
    folder: Path | None = None  # which `transformers` could open

    @property
    def is_adapter(self) -> bool:
        return self.folder is not None and (self.folder / ADAPTER_CONFIG).is_file()


def _in_memory(checkpoint: Checkpoint, *fields: Any, **named: Any) -> Found:
    return Found(checkpoint.config, lambda: checkpoint, *fields, **named)


def _in_folder(folder: Path, *fields: Any, **named: Any) -> Found:
    return Found(read_config(folder), partial(read_folder, folder), *fields, **dict[str, Any](named, folder=folder))


def bundled_names() -> list[str]:
    return sorted(config.parent.name for config in BUNDLED.glob("*/config.json"))


def from_module(module: nn.Module) -> Found | None:
    config = live.config_of(module)
    if config is None:
        return None
    read, name = partial(live.read_module, module), getattr(module, "name_or_path", None)
    if not name:
        return Found(config, read, type(module).__name__)
    return Found(config, read, name, tokenizer_homes=(Path(name).resolve() if Path(name).is_dir() else name,))


def from_name(
    model: object, revision: object, subfolder: object, vet: Callable[[dict[str, Any], str], object]
) -> Found:
    """`vet(config, name)` can refuse a model on the hub before its weights are downloaded."""
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise InterpError(f"Expected a model's name, a path or a module, not {model!r}.")
    address = Address.parse(str(model), revision, subfolder)
    name, path = address.name, Path(address.name).expanduser()
    if isinstance(model, str) and name in bundled_names():
        if (path / (address.subfolder or "") / "config.json").is_file():
            raise InterpError(
                f"{name} is both a bundled model and a folder here. Write ./{name} for the folder. "
                f"For the bundled model, rename the folder, or write {BUNDLED / name}."
            )
        if address != Address(name):
            raise InterpError(f"{name} is bundled, and has only one checkpoint. Leave out revision and subfolder.")
        return _in_folder(BUNDLED / name, name, name, (BUNDLED / name,))
    return _from_path(address, path.absolute()) if path.exists() else _from_hub(address, vet)


def _from_path(address: Address, top: Path) -> Found:
    if address.revision:
        raise InterpError(
            f"{address.name} is on this machine, and only the hub has revisions. "
            "For a checkpoint inside a folder, give its path, or a subfolder."
        )
    path = top / (address.subfolder or "")
    name = os.path.join(address.name, address.subfolder) if address.subfolder else address.name
    if not path.exists():
        raise InterpError(f"{address.name} has no subfolder {address.subfolder!r}.")
    if not path.is_dir():
        return _in_memory(read_training_file(path), name, str(path), step=step_in(path.name))
    homes = tuple(dict.fromkeys([path, top]))  # a run's checkpoints often share one tokenizer, at its top
    return _in_folder(path, name, str(path), homes, step=step_in(address.subfolder, path.name))


def _from_hub(address: Address, vet: Callable[[dict[str, Any], str], object]) -> Found:
    name, bundled = str(address), bundled_names()
    advice = f"{suggest(name, bundled)} Give a hub id, a folder, a .pt file, or one of {', '.join(bundled)}."
    if name.startswith((".", "/", "~")) or name.endswith((".pt", ".pth")):
        raise InterpError(f"Unknown model {name!r}: there is no such file or folder.{advice}")
    try:
        snapshot = hub.Snapshot.find(address, ("config.json", ADAPTER_CONFIG))
    except UnavailableError as error:
        raise UnavailableError(f"{error}{advice}") from None
    if snapshot is None:
        problem = "it is not a path, and the hub does not offer it. If it is private, run `hf auth login`"
        raise UnavailableError(f"Unknown model {name!r}: {problem}.{advice}")
    if snapshot.fetch(ADAPTER_CONFIG):
        snapshot.fetch_adapter()
    else:
        vet(read_config(snapshot.folder), name)
        snapshot.fetch_weights()

    def read() -> Checkpoint:
        try:
            return read_folder(snapshot.folder)
        except InterpError as error:
            option = f" --revision {address.revision}" if address.revision else ""
            again = f"hf download {address.name}{option} --force-download"
            raise InterpError(f"{error} To download it afresh, run `{again}`.") from None

    homes: tuple[Home, ...] = tuple(dict.fromkeys([snapshot, snapshot.root]))
    if not snapshot.outage:  # now, so that the tokenizer is there offline, and whatever becomes of the repository
        folder = snapshot.fetch_tokenizer() or (snapshot.root.fetch_tokenizer() if address.subfolder else None)
        homes = (folder,) if folder else ()
    pinned = snapshot.address
    step = step_in(address.subfolder, address.revision)
    return Found(read_config(snapshot.folder), read, name, str(pinned), homes, pinned.revision, step, snapshot.folder)


def beside(file: Path, name: str) -> str:
    """The model that a TOML file means by this name: what lies beside the file, if anything does."""
    path = as_path(name, file.parent).absolute()
    if name not in bundled_names():
        return str(path) if path.exists() else name
    if (path / "config.json").is_file():
        raise InterpError(f"{file}: {name} is both a bundled model and a folder here. Write ./{name}, or rename it.")
    return name
