"""Downloading from the Hugging Face hub, with every file of a model from one commit."""

import errno
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from interp.errors import InterpError, UnavailableError, first_line
from interp.models.loading.address import Address
from interp.models.loading.checkpoint import ADAPTER_CONFIG, GENERATION_CONFIG, WEIGHT_FILES, shard_names

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # a tokenizer has at least one
_OTHER_TOKENIZER_FILES = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ABSENT = (401, 403, 404)  # mirrors say with any of these statuses that they lack a file


@dataclass(frozen=True)
class Snapshot:
    """One folder of one commit of a repository, whose files are fetched into the hub's local cache."""

    address: Address  # its revision is the commit
    folder: Path
    outage: str | None  # why the hub is out of reach, in which case only the cache is read

    @classmethod
    def find(cls, address: Address, names: Iterable[str]) -> "Snapshot | None":
        """Find the commit that `address` points to now. Return None if that commit has none of these files."""
        outage, denial = _probe(address)
        for name in names:
            path = _fetch(address, name, outage)
            if path:
                # The cache keeps a file at snapshots/COMMIT/SUBFOLDER/NAME.
                commit = path.parents[_subfolder_depth(address)].name
                return cls(replace(address, revision=commit), path.parent, outage)
        if outage:
            raise _unavailable(address, outage)
        if denial:  # only now, since a mirror may have meant that it lacks config.json
            raise UnavailableError(f"Cannot download {address}. {denial}")
        return None

    @property
    def root(self) -> "Snapshot":
        """The top folder of the same commit."""
        folders_upwards = (self.folder, *self.folder.parents)
        top_folder = folders_upwards[_subfolder_depth(self.address)]
        return Snapshot(replace(self.address, subfolder=None), top_folder, self.outage)

    def fetch(self, name: str) -> Path | None:
        """Fetch one file, and return its path in the cache.

        Return None if the commit has no such file or, while the hub is out of reach, if it was never fetched.
        """
        return _fetch(self.address, name, self.outage)

    def fetch_weights(self) -> None:
        weights = self._fetch_first(WEIGHT_FILES)
        if weights is None:
            problem = f"has no weights. Expected one of {', '.join(WEIGHT_FILES)}."
            return self._reconnect_or_refuse(problem).fetch_weights()
        for name in shard_names(weights):
            if self.fetch(name) is None:
                problem = f"lacks {name}, which its index lists. Tell its owner, or use another model."
                return self._reconnect_or_refuse(problem).fetch_weights()
        self.fetch(GENERATION_CONFIG)

    def fetch_adapter(self) -> None:
        if not self._fetch_first(_ADAPTER_WEIGHT_FILES):
            return self._reconnect_or_refuse("has an adapter's configuration, and not its weights.").fetch_adapter()
        if self.fetch("config.json") and self._fetch_first(WEIGHT_FILES):  # the adapted model lies beside it
            self.fetch_weights()

    def fetch_tokenizer(self) -> Path | None:
        """Fetch the tokenizer's files, and return their folder. Return None if the commit has no tokenizer there."""
        vocabularies = [self.fetch(name) for name in VOCABULARY_FILES]
        if any(vocabularies):
            for name in _OTHER_TOKENIZER_FILES:
                self.fetch(name)
            return self.folder
        # Unless the cache knows that there is none, to say so would let another tokenizer stand in for the model's.
        if self.outage and any(_cached(self.address, name) is None for name in VOCABULARY_FILES):
            return self._reconnect(f"the tokenizer of {self.address.name}").fetch_tokenizer()
        return None

    def _fetch_first(self, names: Iterable[str]) -> Path | None:
        """Fetch the first of these files that the commit has, and none of the others."""
        for name in names:
            path = self.fetch(name)
            if path:
                return path
        return None

    def _reconnect_or_refuse(self, problem: str) -> "Snapshot":
        """Deal with a missing file, which is the repository's `problem` unless only the cache was read."""
        if not self.outage:
            raise InterpError(f"{self.address.name} {problem}")
        return self._reconnect(self.address.name)

    def _reconnect(self, needed: str) -> "Snapshot":
        """Return this snapshot with the hub in reach again, since the cache lacks something that is `needed`."""
        outage, _ = _probe(self.address, cache_may_serve=False)
        if outage:
            raise _unavailable(needed, outage)
        return replace(self, outage=None)


def cached_tokenizer(address: Address) -> Path | None:
    """Return the folder of the cache that holds this model's tokenizer, if there is one."""
    for name in VOCABULARY_FILES:
        path = _cached(address, name)
        if isinstance(path, str):
            return Path(path).parent
    return None


def _subfolder_depth(address: Address) -> int:
    return len(PurePosixPath(address.subfolder or "").parts)


def _probe(address: Address, cache_may_serve: bool = True) -> tuple[str | None, str | None]:
    """Return why the hub is out of reach, and why it denies access. Each is None where that is not so.

    The hub is asked once in advance, since each download from a hub that is out of reach would retry for 30 s.
    """
    is_cached = any(isinstance(_cached(address, name), str) for name in ("config.json", ADAPTER_CONFIG))
    error = _ask(address, retry=False)
    if error is not None and _is_worth_retrying(error, is_cached and cache_may_serve):
        error = _ask(address, retry=True)
    if error is None:
        return None, None
    if _status(error) not in _ABSENT:
        return first_line(error), None
    denial = _denial(error)
    # A machine that is denied can still read a cache that another filled.
    outage = denial if is_cached else None
    return outage, denial


def _ask(address: Address, retry: bool) -> Exception | None:
    """Ask the hub about a model, and return any error. With `retry`, its client waits and tries several times."""
    try:
        url = hf_hub_url(address.name, "config.json", subfolder=address.subfolder, revision=address.revision)
        get_hf_file_metadata(url, retry_on_errors=retry)
    except errors.HFValidationError:
        return None
    except Exception as error:  # noqa: BLE001 - the hub's HTTP client has its own family of errors
        return error
    return None


def _is_worth_retrying(error: Exception, cache_serves: bool) -> bool:
    status = _status(error)
    if status is not None:
        return status not in _ABSENT
    # A machine with no network should not wait. The class goes by name, since the client's HTTP library varies.
    return not cache_serves and type(error).__name__ != "ConnectError"


def _denial(error: Any) -> str | None:
    """Say why the hub denies access, and what to do about it. Return None if the error is no denial."""
    if isinstance(error, errors.GatedRepoError):
        return "It is gated. Accept its terms on the hub, then run `hf auth login`."
    # With no token, 401 is also how the hub says that it has no such model.
    if _status(error) == 401 and "authorization" in error.response.request.headers:
        return "The hub rejects your token (401). Run `hf auth login --force`, and correct or unset HF_TOKEN."
    if _status(error) == 403:
        return (
            "The hub denies access (403). Check its name, and that your token's settings let it read gated "
            "repositories. A mirror may also say this of a model that it lacks."
        )
    return None


def _fetch(address: Address, name: str, outage: str | None) -> Path | None:
    """Download a file, or during an outage look for it in the cache. Return None if it is not there."""
    repo = address.name
    try:
        if outage:
            cached = _cached(address, name)
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repo, name, revision=address.revision, subfolder=address.subfolder))
    except errors.GatedRepoError as error:
        raise InterpError(f"Cannot download {repo}. {_denial(error)}") from None
    except errors.RevisionNotFoundError:
        raise InterpError(f"{repo} has no revision {address.revision!r}. Give a branch, a tag or a commit.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError, errors.RemoteEntryNotFoundError):
        return None
    except Exception as error:  # noqa: BLE001 - the hub's HTTP client has its own family of errors
        cause = error.__cause__ or error
        if _status(cause) in _ABSENT:
            return None
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            advice = "Free some space, or set HF_HOME to a folder that has room."
            raise UnavailableError(f"Cannot download {repo} ({first_line(cause)}). {advice}") from None
        raise _unavailable(repo, first_line(cause)) from None


def _cached(address: Address, name: str) -> object:
    """Return a file's path in the cache, a marker if it is known not to exist, or None if nothing is known."""
    path = str(PurePosixPath(address.subfolder or "", name))
    try:
        return try_to_load_from_cache(address.name, path, revision=address.revision)
    except errors.HFValidationError:  # no repository can have this name
        return None


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def _unavailable(what: object, cause: str) -> UnavailableError:
    if constants.HF_HUB_OFFLINE:
        advice = "It is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or give a folder."
        return UnavailableError(f"Cannot download {what}. {advice}")
    advice = "Check its name and your connection, and run again: finished files are kept. Offline, give a folder."
    return UnavailableError(f"Cannot download {what} ({cause}). {advice}")
