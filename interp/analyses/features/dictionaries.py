"""Training a sparse dictionary on a model's activations, with the trainer of `sae-lens`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, Unpack

import pandas as pd
import torch
from torch import Tensor

from interp.analyses.features.autoencoders import TOKENS_PER_STEP, dictionary_from, files_of, fit_autoencoder
from interp.arguments import Count, Shots
from interp.data.corpus import text_windows
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.edits import At, AtLike, Scale
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.memory import memory_errors, require_memory
from interp.engine.shards import split
from interp.engine.variants import Target, bind
from interp.errors import InterpError
from interp.io.files import PathLike, as_path
from interp.io.outputs import require_disk_space
from interp.models.features.dictionary import SETTINGS, WEIGHTS
from interp.models.features.places import require_readable
from interp.models.features.provenance import describe_model
from interp.models.loading.load import ModelSource
from interp.models.model import HookedModel
from interp.models.nn.sites import Recorder, Site
from interp.models.text import bos_prefix
from interp.packages import require_package
from interp.results.declaration import analysis, open_session
from interp.results.session import Session, as_list, as_sources

_WINDOW = 128  # tokens
_SHARDS_AT_ONCE = 8  # that are read before the tokens are counted again
_MOST_VALUES = 2**28  # of activations that are kept: 1 GB
_FEATURES_A_DIMENSION = 8
_FLOAT = 4  # bytes


@analysis(tables={"dictionary": "site"})
def train_features(
    model: ModelSource,
    at: AtLike,
    *,
    text: PathLike | Sequence[PathLike] | None = None,
    shots: Shots = 4,
    prompts: Count = 2000,
    size: Count | None = None,
    k: Count = 16,
    steps: Count = 2000,
    **options: Unpack[Shared],
) -> Any:
    """Train a top-k sparse autoencoder on one site, over a text or the task's prompts.

    A prompt's first token is left out, since its activations are huge.

    Args:
        model: What `interp.load` takes.
        at: An `interp.edits.At` with one layer. Its units, such as a DAT's relational heads at `z`, are read side by
            side. Its positions say which tokens to train on.
        text: A text file, or several. At most 1 GB of activations is read from their start.
        size: How many features. By default eight for each dimension.
        k: How many are active in a token.
        steps: Of Adam, each on 512 tokens.
        out: A folder to save it in, in the format of `sae-lens`.
        overwrite: Train again, and replace what that folder holds. Otherwise the same dictionary is only opened.

    Returns:
        The `sae_lens.SAE`, for `model.with_features`.

    Example:
        >>> import interp
        >>> model = interp.load("dat-tiny")
        >>> sae = interp.train_features(model, "resid_post:1", prompts=20, size=64, k=4, steps=5)
        >>> interp.activations(model.with_features(sae), "features:1@final", prompts=2).shape
        torch.Size([4, 1, 64, 1])
    """
    require_package("sae_lens", "Training a dictionary")
    place = At.of(at)
    if len(as_sources(model)) > 1:
        raise InterpError("train_features takes one model at a time.")
    session = open_session([WEIGHTS, SETTINGS])
    (hooked,) = session.models.values()
    folder = session.run.folder
    session.run.manifest["versions"]["sae-lens"] = version("sae-lens")
    if folder and session.run.stored() is not None:
        files = {name: (folder.path / name).read_bytes() for name in (WEIGHTS, SETTINGS)}
        return dictionary_from(files, hooked.device)

    target = Target.of(place, hooked)
    hooked.require_text("Training a dictionary")
    require_readable(hooked, target.site(hooked))
    width = _width(hooked, target)
    size = size or _FEATURES_A_DIMENSION * width
    if k > size:
        raise InterpError(f"k={k} features cannot be active among {size}. Lower k, or raise size.")
    _require_room(session, hooked.device, width, size)

    with session.experiments(keep_shards=False) as (experiment,), memory_errors("Training a dictionary", "Lower size"):
        rows = iter(experiment.dataset(shots, prompts)) if text is None else _windows_of(experiment, text)
        vectors = _collect(experiment, place, target, rows, steps * TOKENS_PER_STEP)
        files = files_of(fit_autoencoder(experiment, vectors, size, k, steps, _metadata(experiment, target)))
        dictionary = dictionary_from(files, hooked.device)
        summary = {
            "model": experiment.name,
            "site": target.site(hooked).name,
            "width": width,
            "size": size,
            "k": k,
            "steps": steps,
            "tokens": len(vectors),
        }
        try:
            session.finish({"dictionary": pd.DataFrame([summary])}, files=files)
        except InterpError as error:
            raise UnsavedDictionaryError(error, dictionary) from error
    return dictionary


class UnsavedDictionaryError(InterpError):
    """A dictionary was trained and could not be saved. It is kept here, so that the training is not lost."""

    def __init__(self, cause: InterpError | str, dictionary: Any = None) -> None:
        super().__init__(f"{cause} The trained dictionary is this error's attribute `dictionary`.")
        self.dictionary = dictionary


@torch.no_grad()
def _width(model: HookedModel, target: Target) -> int:
    """Find the width of the vectors to train on, by running the model on one token."""
    site = target.site(model)
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    recorder = Recorder([site], positions=token[0])
    model.residual(token, recorder)
    *_, n_units, unit_width = recorder.seen[site].shape
    if target.units:
        n_units = len(target.units)
    return n_units * unit_width


def _require_room(session: Session, device: torch.device, width: int, size: int) -> None:
    """Refuse a dictionary that cannot be trained in the memory that is free, or saved on the disk."""
    what = f"A dictionary of {size:,} features of width {width:,}"
    weight_bytes = 2 * width * size * _FLOAT  # the encoder and the decoder
    feature_bytes = TOKENS_PER_STEP * size * _FLOAT
    # Adam keeps two moments of each weight. A step holds its features, or their gradients, nine times or more.
    needed = max(4 * weight_bytes, 3 * weight_bytes + 9 * feature_bytes)
    require_memory(needed, device, what, "Lower size")
    if session.run.folder:
        require_disk_space(session.run.folder.path, weight_bytes, what)


def _metadata(experiment: Experiment, target: Target) -> dict[str, Any]:
    hooked = experiment.model
    return {
        **describe_model(hooked),
        "hook_name": target.site(hooked).name,
        "hook_units": target.units,
        "prepend_bos": bool(bos_prefix(hooked.tokenizer, experiment.options.bos)),
        "seqpos_slice": [1, None],
    }


def _windows_of(experiment: Experiment, text: PathLike | Sequence[PathLike]) -> Iterator[Prompt]:
    files = [as_path(file) for file in as_list(text)]
    pieces = text_windows(experiment.model, files, _WINDOW, experiment.options.bos, skip_first=True)
    return (window.prompt for windows in pieces for window in windows)


def _collect(experiment: Experiment, place: At, target: Target, rows: Iterator[Prompt], enough: int) -> Tensor:
    """Read the vectors to train on, [token, width], until there are `enough` tokens or the prompts run out."""
    work = partial(_vectors, target=target)
    parts: list[Tensor] = []
    n_tokens = 0
    while prompts := list(itertools.islice(rows, _SHARDS_AT_ONCE * experiment.shard_size)):
        bind(experiment.model, [Scale(place, 1)], prompts)  # this refuses positions that a prompt lacks
        parts += experiment.map(work, split(prompts), "reading activations")
        n_tokens = sum(map(len, parts))
        width = parts[0].shape[1]
        if n_tokens >= min(enough, _MOST_VALUES // width):
            break
    if not n_tokens:
        raise InterpError(f"There is no token to train on at {place}, besides each prompt's first.")
    return torch.cat(parts)


def _vectors(engine: Engine, prompts: Sequence[Prompt], target: Target) -> Tensor:
    """Return the target's units side by side, [token, width], at each of its positions but a prompt's first."""
    site = target.site(engine.model)
    units = list(target.units) if target.units else slice(None)

    def vectors_of_batch(activations: Mapping[Site, Tensor], indices: Tensor) -> Tensor:
        positions = torch.tensor([prompts[index].resolve(target.positions) for index in indices.tolist()])
        side_by_side = activations[site][:, :, units].flatten(2)
        return side_by_side.float().cpu()[positions > 0]

    batches = engine.read_batches(prompts, [site], target.positions, vectors_of_batch)
    vectors = torch.cat([of_batch for _, of_batch in batches])
    engine.require_finite(vectors)
    return vectors
