"""Downloading from the Hugging Face hub."""

from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from interp.errors import InterpError, UnavailableError, first_line
from interp.models.checkpoint import WEIGHT_FILES, shard_names


class NotOnHubError(InterpError):
    """The hub answers, and has no such repository for this user."""


def fetch_first(repo: str, names: Iterable[str]) -> Path | None:
    """The first of these files that the repository has, from the local cache if the hub is out of reach."""
    unreachable: Exception | None = None
    for name in names:
        try:
            return Path(hf_hub_download(repo, name))
        except errors.LocalEntryNotFoundError as error:
            unreachable = error  # a later name may still be cached
        except errors.EntryNotFoundError:
            continue
        except errors.GatedRepoError:
            raise InterpError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise NotOnHubError(f"{repo} is not on the hub.") from None
        except Exception as error:  # the hub's HTTP client has its own family of errors
            unreachable = error
            break
    if unreachable:
        raise UnavailableError(
            f"Cannot download {repo} ({first_line(unreachable.__cause__ or unreachable)}). "
            "Check its name and your connection, or give a local folder."
        )
    return None


def fetch_weights(repo: str, folder: Path) -> None:
    """Download the weights into the snapshot `folder`, which holds the repository's config.json."""
    weights = fetch_first(repo, WEIGHT_FILES)
    if weights is None:
        raise InterpError(f"{repo} has no weights. Expected one of {', '.join(WEIGHT_FILES)}.")
    for name in set(shard_names(weights)) - {weights.name}:
        fetch_first(repo, [name])
    if weights.parent != folder:
        raise InterpError(f"{repo} changed on the hub during the download. Load it again.")
