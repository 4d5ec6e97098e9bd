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
_Vet = Callable[[dict[str, Any], str], object]  # given a model's configuration and name, it raises to refuse the model


@dataclass(frozen=True)
class LocatedModel:
    """A model whose weights are yet to be read, with the fields of an `Origin` that its place decides."""

    config: dict[str, Any]
    read: Callable[[], Checkpoint]
    name: str
    source: str | None = None  # what `load` can be given to get it again; a user's module has none
    tokenizer_homes: tuple[Home, ...] = ()
    revision: str | None = None
    step: int | None = None
    folder: Path | None = None  # which `transformers` could open

    @property
    def is_adapter(self) -> bool:
        return self.folder is not None and (self.folder / ADAPTER_CONFIG).is_file()


def _in_folder(
    folder: Path, name: str, source: str, tokenizer_homes: tuple[Home, ...], step: int | None = None
) -> LocatedModel:
    config = read_config(folder)
    return LocatedModel(config, partial(read_folder, folder), name, source, tokenizer_homes, step=step, folder=folder)


def bundled_names() -> list[str]:
    return sorted(config.parent.name for config in BUNDLED.glob("*/config.json"))


def from_module(module: nn.Module) -> LocatedModel | None:
    """Describe a module that is in memory. Return None if it has no configuration that we can read."""
    config = live.config_of(module)
    if config is None:
        return None
    read = partial(live.read_module, module)
    name = getattr(module, "name_or_path", None)
    if not name:
        return LocatedModel(config, read, type(module).__name__)
    tokenizer_home = Path(name).resolve() if Path(name).is_dir() else name
    return LocatedModel(config, read, name, tokenizer_homes=(tokenizer_home,))


def from_name(model: object, revision: object, subfolder: object, vet: _Vet) -> LocatedModel:
    """Find the model that a name or a path means: a bundled one, one on this machine, or else one on the hub.

    `vet(config, name)` can refuse a model on the hub before its weights are downloaded.
    """
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise InterpError(f"Expected a model's name, a path or a module, not {model!r}.")
    address = Address.parse(str(model), revision, subfolder)
    path = Path(address.name).expanduser()
    if isinstance(model, str) and address.name in bundled_names():
        return _from_bundled(address)
    if path.exists():
        return _from_path(address, path.absolute())
    return _from_hub(address, vet)


def _from_bundled(address: Address) -> LocatedModel:
    name = address.name
    folder = BUNDLED / name
    if Path(name, address.subfolder or "", "config.json").is_file():
        raise InterpError(
            f"{name} is both a bundled model and a folder here. Write ./{name} for the folder. "
            f"For the bundled model, rename the folder, or write {folder}."
        )
    if address != Address(name):
        raise InterpError(f"{name} is bundled, and has only one checkpoint. Leave out revision and subfolder.")
    return _in_folder(folder, name, source=name, tokenizer_homes=(folder,))


def _from_path(address: Address, top: Path) -> LocatedModel:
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
        checkpoint = read_training_file(path)
        return LocatedModel(checkpoint.config, lambda: checkpoint, name, str(path), step=step_in(path.name))
    homes = tuple(dict.fromkeys([path, top]))  # a run's checkpoints often share one tokenizer, at its top
    return _in_folder(path, name, str(path), homes, step=step_in(address.subfolder, path.name))


def _from_hub(address: Address, vet: _Vet) -> LocatedModel:
    name = str(address)
    snapshot = _find_snapshot(address)
    if snapshot.fetch(ADAPTER_CONFIG):
        snapshot.fetch_adapter()
    else:
        vet(read_config(snapshot.folder), name)
        snapshot.fetch_weights()
    tokenizer_homes = _fetch_tokenizer_homes(snapshot)
    return LocatedModel(
        config=read_config(snapshot.folder),
        read=partial(_read_download, snapshot.folder, address),
        name=name,
        source=str(snapshot.address),  # which names the commit
        tokenizer_homes=tokenizer_homes,
        revision=snapshot.address.revision,
        step=step_in(address.subfolder, address.revision),
        folder=snapshot.folder,
    )


def _find_snapshot(address: Address) -> hub.Snapshot:
    """Find a model's commit on the hub, or refuse with advice on what else the user may have meant."""
    name = str(address)
    bundled = bundled_names()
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
    return snapshot


def _fetch_tokenizer_homes(snapshot: hub.Snapshot) -> tuple[Home, ...]:
    """Return where a snapshot's tokenizer is or, while the hub is out of reach, where to look for it later.

    It is fetched now, so that it is there offline, and whatever becomes of the repository.
    """
    if snapshot.outage:
        return tuple(dict.fromkeys([snapshot, snapshot.root]))
    folder = snapshot.fetch_tokenizer()
    if folder is None and snapshot.address.subfolder:
        folder = snapshot.root.fetch_tokenizer()
    return (folder,) if folder else ()


def _read_download(folder: Path, address: Address) -> Checkpoint:
    try:
        return read_folder(folder)
    except InterpError as error:
        option = f" --revision {address.revision}" if address.revision else ""
        command = f"hf download {address.name}{option} --force-download"
        raise InterpError(f"{error} To download it afresh, run `{command}`.") from None


def beside(file: Path, name: str) -> str:
    """Return the model that a TOML file means by this name: what lies beside the file, if anything does."""
    path = as_path(name, file.parent).absolute()
    if name not in bundled_names():
        return str(path) if path.exists() else name
    if (path / "config.json").is_file():
        raise InterpError(f"{file}: {name} is both a bundled model and a folder here. Write ./{name}, or rename it.")
    return name
