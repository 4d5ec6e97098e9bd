"""Training a sparse dictionary on a model's activations, with the trainer of `sae-lens`."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, Unpack
from unittest import mock

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from interp.analyses.features.windows import text_windows
from interp.arguments import Count, Shots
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

_BATCH, _WINDOW = 512, 128  # tokens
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
        return _dictionary_from(files, hooked.device)

    target = Target.of(place, hooked)
    hooked.require_text("Training a dictionary")
    require_readable(hooked, target.site(hooked))
    width = _width(hooked, target)
    size = size or _FEATURES_A_DIMENSION * width
    if k > size:
        raise InterpError(f"k={k} features cannot be active among {size}. Lower k, or raise size.")
    _require_room(session, hooked.device, width, size)

    with session.experiments(keep_shards=False) as (experiment,), memory_errors("Training a dictionary", "Lower size"):
        if text is None:
            rows: Iterable[Prompt] = experiment.dataset(shots, prompts)
        else:
            pieces = text_windows(experiment, [as_path(file) for file in as_list(text)], _WINDOW, skip_first=True)
            rows = (window.prompt for windows in pieces for window in windows)
        vectors = _collect(experiment, place, target, iter(rows), steps * _BATCH)
        files = _files_of(_fit(experiment, vectors, size, k, steps, _metadata(experiment, target)))
        dictionary = _dictionary_from(files, hooked.device)
        summary = {"model": experiment.name, "site": target.site(hooked).name, "width": width, "size": size}
        summary |= {"k": k, "steps": steps, "tokens": len(vectors)}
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
    """The width of the vectors to train on, from a run on one token."""
    site = target.site(model)
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    recorder = Recorder([site], positions=token[0])
    model.residual(token, recorder)
    *_, units, unit_width = recorder.seen[site].shape
    return unit_width * (len(target.units) if target.units else units)


def _require_room(session: Session, device: torch.device, width: int, size: int) -> None:
    """Refuse a dictionary that cannot be trained in the memory that is free, or saved on the disk."""
    what = f"A dictionary of {size:,} features of width {width:,}"
    weights = 2 * width * size * _FLOAT  # the encoder and the decoder
    features = _BATCH * size * _FLOAT
    # Adam keeps two moments of each weight. A step holds its features, or their gradients, nine times or more.
    require_memory(max(4 * weights, 3 * weights + 9 * features), device, what, "Lower size")
    if session.run.folder:
        require_disk_space(session.run.folder.path, weights, what)


def _metadata(experiment: Experiment, target: Target) -> dict[str, Any]:
    hooked = experiment.model
    return {
        **describe_model(hooked),
        "hook_name": target.site(hooked).name,
        "hook_units": target.units,
        "prepend_bos": bool(bos_prefix(hooked.tokenizer, experiment.options.bos)),
        "seqpos_slice": [1, None],
    }


def _files_of(trained: Any) -> dict[str, bytes]:
    """What `save_inference_model` of `sae-lens` would write, made without a disk that could be full."""
    weights = trained.state_dict()
    trained.process_state_dict_for_saving_inference(weights)
    settings = trained.cfg.get_inference_sae_cfg_dict()
    return {WEIGHTS: safetensors.torch.save(weights), SETTINGS: json.dumps(settings).encode()}


def _dictionary_from(files: Mapping[str, bytes], device: torch.device) -> Any:
    from sae_lens import SAE

    def read(*_: object, **__: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return json.loads(files[SETTINGS]) | {"device": str(device)}, safetensors.torch.load(files[WEIGHTS])

    return SAE.load_from_disk("", device=str(device), converter=read)


def _collect(experiment: Experiment, place: At, target: Target, rows: Iterator[Prompt], most: int) -> Tensor:
    """[token, width]."""
    parts: list[Tensor] = []
    while chosen := list(itertools.islice(rows, 8 * experiment.shard_size)):
        bind(experiment.model, [Scale(place, 1)], chosen)
        parts += experiment.map(partial(_vectors, target=target), split(chosen), "reading activations")
        if sum(map(len, parts)) >= min(most, _MOST_VALUES // parts[0].shape[1]):
            break
    if not sum(map(len, parts)):
        raise InterpError(f"There is no token to train on at {place}, besides each prompt's first.")
    return torch.cat(parts)


def _vectors(engine: Engine, prompts: Sequence[Prompt], target: Target) -> Tensor:
    site, units, found = target.site(engine.model), list(target.units) if target.units else slice(None), []

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        later = torch.tensor([prompts[row].resolve(target.positions) for row in rows.tolist()]) > 0
        found.append(seen[site][:, :, units].flatten(2).float().cpu()[later])
        return torch.zeros(len(rows))

    engine.read(prompts, [site], target.positions, reader)
    return torch.cat(found)


@torch.enable_grad()
def _fit(experiment: Experiment, vectors: Tensor, size: int, k: int, steps: int, metadata: dict[str, Any]) -> Any:
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.saes.sae import SAEMetadata
    from sae_lens.training.sae_trainer import SAETrainer

    device, width = str(experiment.model.device), vectors.shape[1]
    centre = vectors.mean(0)
    scale = width**0.5 / max(float((vectors[:: len(vectors) // 4096 + 1] - centre).norm(dim=1).mean()), 1e-12)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(experiment.options.seed)
        sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=width, d_sae=size, k=k, metadata=SAEMetadata(**metadata)))
        generator = torch.default_generator.clone_state()
    order = (torch.randint(len(vectors), (_BATCH,), generator=generator) for _ in range(steps))
    sae.b_dec.data = scale * centre
    batches = experiment.progress.track((scale * vectors[rows] for rows in order), steps, "training the dictionary")
    rate = 2e-4 * (2**14 / size) ** 0.5  # Gao et al., arXiv 2406.04093
    settings = SAETrainerConfig(
        steps * _BATCH, _BATCH, rate, rate / 10, lr_decay_steps=steps // 5, device=device, dead_feature_window=200
    )
    with mock.patch("sae_lens.training.sae_trainer.tqdm", partial(tqdm, disable=True)):  # its bar has no switch
        SAETrainer(settings, sae.to(device), batches).fit()
    sae.fold_activation_norm_scaling_factor(scale)
    return sae
