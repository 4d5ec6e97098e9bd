"""Training sparse dictionaries on a model's activations, with the trainer of `sae-lens`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Unpack, cast

import pandas as pd
import torch

from interp.analyses.features.autoencoders import TOKENS_PER_STEP, Trainer, Vectors, dictionary_from, with_metadata
from interp.analyses.features.material import Material, material_of_corpus, material_of_task
from interp.analyses.features.quality import Fit, measure_fit
from interp.analyses.harvests.reading import sites_to_store
from interp.analyses.harvests.store import Harvest, as_harvest
from interp.arguments import Count, Shots
from interp.data.corpus import Corpus, CorpusLike
from interp.data.options import Shared
from interp.data.prompts import Positions
from interp.edits import At, AtLike
from interp.engine.experiment import Experiment
from interp.engine.memory import memory_errors, require_memory
from interp.engine.targets import Target, targets_of
from interp.errors import InterpError
from interp.io.outputs import require_disk_space
from interp.models.features.dictionary import SETTINGS, WEIGHTS
from interp.models.features.places import require_readable
from interp.models.features.placing import MLP_INPUTS
from interp.models.features.provenance import describe_model
from interp.models.loading.load import ModelSource
from interp.models.model import HookedModel
from interp.packages import require_package
from interp.results.declaration import analysis, open_session
from interp.results.session import Session, as_sources

_FEATURES_A_DIMENSION = 8
_FLOAT = 4  # bytes
_MEASURES = [field.name for field in fields(Fit) if field.name != "site"]


class Dictionaries(dict[int, Any]):
    """A dictionary for each layer, by layer, as `train_features` returns them. `model.with_features` takes them all."""

    @property
    def table(self) -> pd.DataFrame:
        """A row for each layer, with its dictionary's `loss_recovered` and `explained_variance` on held-out text."""
        rows = []
        for layer, dictionary in self.items():
            config = dictionary.cfg
            metadata = config.metadata.to_dict()
            site = metadata.get("hook_name_out") or metadata["hook_name"]
            sizes = {"site": site, "layer": layer, "width": config.d_in, "size": config.d_sae, "k": config.k}
            rows.append(sizes | metadata["interp_training"])
        return pd.DataFrame(rows).astype(dict.fromkeys(_MEASURES, float))

    def __repr__(self) -> str:
        columns = ["site", "size", "active", "explained_variance", "loss_recovered"]
        return self.table[columns].to_string(index=False, float_format="{:.3f}".format)


@dataclass(frozen=True)
class _Plan:
    """Where one layer's dictionary reads and writes, and where it is saved."""

    layer: int
    written: At
    read: At  # the same, unless it is a transcoder
    prefix: str  # of its files' names

    @property
    def file_names(self) -> dict[str, str]:
        return {name: f"{self.prefix}{name}" for name in (WEIGHTS, SETTINGS)}


@analysis(tables={"dictionary": "site"})
def train_features(
    model: ModelSource,
    at: AtLike,
    *,
    reads: AtLike | None = None,
    text: CorpusLike | Harvest | None = None,
    shots: Shots = 4,
    prompts: Count = 2000,
    size: Count | None = None,
    k: Count = 16,
    steps: Count = 2000,
    **options: Unpack[Shared],
) -> Any:
    """Train a top-k sparse autoencoder or transcoder for each layer of a site, and measure it on held-out text.

    All layers come from one harvest. A prompt's first token is left out, since its activations are huge.

    Args:
        model: What `interp.load` takes.
        at: An `interp.edits.At`: the activation to reconstruct. Its units, such as a DAT's relational heads at `z`, are
            read side by side. Its positions say which tokens to train on.
        reads: For transcoders of `At("mlp_out")`, what they read, such as `At("mlp_normed")`.
        text: A harvest, or a corpus as `interp.harvest` takes it. Of a corpus, as many tokens as the steps use are
            harvested into a temporary folder. By default, the task's prompts.
        size: How many features. By default eight for each dimension.
        k: How many are active in a token.
        steps: Of Adam, each on 512 tokens.
        out: A folder to save in, in the format of `sae-lens`. Several layers go in its folders `layer-0` and on.
        overwrite: Train again, and replace what that folder holds. Otherwise the same dictionary is only opened.

    Returns:
        For one layer, the `sae_lens.SAE`, whose `cfg.metadata.interp_training` has the measures. For several,
        `{layer: SAE}`, whose `table` has them. Either goes into `model.with_features`.

    Example:
        >>> import interp
        >>> model = interp.load("dat-tiny")
        >>> sae = interp.train_features(model, "resid_post:1", prompts=20, size=64, k=4, steps=5)
        >>> interp.activations(model.with_features(sae), "features:1@final", prompts=2).shape
        torch.Size([4, 1, 64, 1])
    """
    require_package("sae_lens", "Training a dictionary")
    place = At.of(at)
    is_lone = isinstance(place.layer, int) or place.site == "embed"
    if len(as_sources(model)) > 1:
        raise InterpError("train_features takes one model at a time.")
    source = None if text is None else as_harvest(text) or Corpus.of(cast(CorpusLike, text))
    session = open_session([WEIGHTS, SETTINGS])
    (hooked,) = session.models.values()
    hooked.require_text("Training a dictionary")
    if isinstance(source, Harvest):
        source.require_model(hooked, session.options.bos)
        place = replace(place, layer=source.layers(place))
    plans = _plans(hooked, place, None if reads is None else At.of(reads), is_lone)

    run = session.run
    run.manifest["versions"]["sae-lens"] = version("sae-lens")
    if run.folder and source:
        run.manifest["inputs"]["the corpus"] = source.checksum()
    if run.folder and run.stored() is not None:
        saved = {plan.layer: dictionary_from(_read(run.folder.path, plan), hooked.device) for plan in plans}
        return _as_returned(Dictionaries(saved), plans)
    run.check_folder(name for plan in plans for name in plan.file_names.values())

    width = _width(hooked, plans[0])
    size = size or _FEATURES_A_DIMENSION * width
    if k > size:
        raise InterpError(f"k={k} features cannot be active among {size}. Lower k, or raise size.")
    _require_room(session, hooked.device, width, size, len(plans))
    with (
        session.experiments(reuse=0, keep_shards=False) as (experiment,),
        memory_errors("Training a dictionary", "Lower size"),
        _material(experiment, plans, source, shots, prompts, steps) as material,
    ):
        return _train_all(session, Trainer(experiment, size, k, steps), material, plans)


class UnsavedDictionaryError(InterpError):
    """A dictionary was trained and could not be saved. It is kept here, so that the training is not lost."""

    def __init__(self, cause: InterpError | str, dictionary: Any = None) -> None:
        super().__init__(f"{cause} The trained dictionary is this error's attribute `dictionary`.")
        self.dictionary = dictionary


def _plans(model: HookedModel, place: At, reads: At | None, is_lone: bool) -> list[_Plan]:
    """Plan a dictionary for each layer of the place, and refuse one that `with_features` could not apply."""
    targets = targets_of(model, place)
    if reads is not None:
        _require_transcoder(model, place, reads)
    plans = []
    for target in targets:
        written = replace(place, layer=target.layer)
        read = written if reads is None else replace(reads, layer=target.layer, positions=place.positions)
        for at in (written, read):
            require_readable(model, Target.of(at, model).site(model))
        plans.append(_Plan(target.layer, written, read, prefix="" if is_lone else f"layer-{target.layer}/"))
    return plans


def _require_transcoder(model: HookedModel, place: At, reads: At) -> None:
    written = targets_of(model, place)
    read = targets_of(model, reads)
    if written[0].hook != "hook_mlp_out" or read[0].hook not in MLP_INPUTS:
        raise InterpError(
            "A transcoder reads an MLP's input and writes its output, as in At('mlp_out') with reads=At('mlp_normed'). "
            f"This one would go from {reads} to {place}."
        )
    if reads.layer is not None and {target.layer for target in read} != {target.layer for target in written}:
        raise InterpError(f"A transcoder reads the layer that it writes, and {reads} has other layers than {place}.")
    if reads.positions not in (("all",), place.positions):
        raise InterpError(f"A transcoder reads the positions that it writes, so leave the positions out of {reads}.")


def _width(model: HookedModel, plan: _Plan) -> int:
    """Find the width of the vectors to train on."""
    (site,) = sites_to_store(model, [plan.written])
    return site.n_units * site.unit_width


def _material(
    experiment: Experiment,
    plans: Sequence[_Plan],
    source: Corpus | Harvest | None,
    shots: int,
    prompts: int,
    steps: int,
) -> AbstractContextManager[Material]:
    places = list(dict.fromkeys(at for plan in plans for at in (plan.written, plan.read)))
    if source is None:
        return material_of_task(experiment, places, shots, prompts)
    if isinstance(source, Corpus):
        return material_of_corpus(experiment, places, source, steps * TOKENS_PER_STEP)
    for at in places:
        source.stored(_with_units_listed(experiment.model, at))  # this refuses what the harvest lacks
    return nullcontext(Material.of_harvest(experiment, source, cast(Positions, places[0].positions)))


def _with_units_listed(model: HookedModel, at: At) -> At:
    """Spell out all of a site's units, so that a harvest which has only some of them is not taken for whole."""
    return at if at.units else replace(at, units=model.find_site(at.site)[1])


def _train_all(session: Session, trainer: Trainer, material: Material, plans: Sequence[_Plan]) -> Any:
    """Train each layer's dictionary, and save them all. With a folder, each is kept as soon as it is trained."""
    experiment = trainer.experiment
    if not len(material.rows):
        raise InterpError(f"There is no token to train on at {plans[0].written}, besides each prompt's first.")
    if not material.held_out:
        experiment.note("There is too little text to hold any out, so the dictionaries are not measured.")
    run = session.run
    keeps_each = run.folder is not None and len(plans) > 1
    dictionaries = Dictionaries()
    contents: dict[str, bytes] = {}
    for plan in plans:
        was_kept = keeps_each and all(map(run.scratch.is_whole, plan.file_names.values()))
        files = _read(run.scratch.path, plan) if was_kept else _train_one(trainer, material, plan)
        dictionaries[plan.layer] = dictionary_from(files, experiment.model.device)
        contents |= {plan.file_names[name]: content for name, content in files.items()}
        if keeps_each and not was_kept:
            with _keeping(dictionaries, plans):
                for name, content in files.items():
                    run.save(plan.file_names[name], content)
    table = dictionaries.table
    table.insert(0, "model", experiment.name)
    with _keeping(dictionaries, plans):
        session.finish({"dictionary": table}, files=contents)
    return _as_returned(dictionaries, plans)


def _train_one(trainer: Trainer, material: Material, plan: _Plan) -> dict[str, bytes]:
    """Train one layer's dictionary, and return its files, whose metadata says how well it fits."""
    model = trainer.experiment.model
    metadata = _metadata(model, plan, material.store)
    inputs = Vectors(material.store, _with_units_listed(model, plan.read), material.rows)
    if plan.read == plan.written:
        files = trainer.autoencoder(inputs, metadata)
    else:
        files = trainer.transcoder(inputs, replace(inputs, at=plan.written), metadata)

    measures: dict[str, float | None] = dict.fromkeys(_MEASURES)
    if material.held_out:
        fit = _measure(model, dictionary_from(files, model.device), material)
        measures |= {name: getattr(fit, name) for name in _MEASURES if math.isfinite(getattr(fit, name))}
    n_held_out = sum(text.n_scored for text in material.held_out)
    counts = {"steps": trainer.steps, "tokens": len(material.rows), "held_out_tokens": n_held_out}
    return with_metadata(files, {"interp_training": counts | measures})


def _measure(model: HookedModel, dictionary: Any, material: Material) -> Fit:
    spliced_model = model.with_features(dictionary, name="measured_features", any_model=True)
    *_, spliced = spliced_model.dictionaries.values()
    return measure_fit(spliced_model, spliced, material.held_out)


def _read(folder: Path, plan: _Plan) -> dict[str, bytes]:
    return {name: (folder / saved_name).read_bytes() for name, saved_name in plan.file_names.items()}


def _as_returned(dictionaries: Dictionaries, plans: Sequence[_Plan]) -> Any:
    return dictionaries if plans[0].prefix else dictionaries[plans[0].layer]


@contextmanager
def _keeping(dictionaries: Dictionaries, plans: Sequence[_Plan]) -> Iterator[None]:
    """Hand over what has been trained, if saving it fails."""
    try:
        yield
    except InterpError as error:
        raise UnsavedDictionaryError(error, _as_returned(dictionaries, plans)) from error


def _require_room(session: Session, device: torch.device, width: int, size: int, n_layers: int) -> None:
    """Refuse a dictionary that cannot be trained in the memory that is free, or saved on the disk."""
    what = f"A dictionary of {size:,} features of width {width:,}"
    weight_bytes = 2 * width * size * _FLOAT  # the encoder and the decoder
    feature_bytes = TOKENS_PER_STEP * size * _FLOAT
    # Adam keeps two moments of each weight. A step holds its features, or their gradients, nine times or more.
    needed = max(4 * weight_bytes, 3 * weight_bytes + 9 * feature_bytes)
    if n_layers > 1:
        what += f" in each of {n_layers} layers"
        needed += (n_layers - 1) * weight_bytes
    require_memory(needed, device, what, "Lower size")
    if session.run.folder:
        n_copies = 1 if n_layers == 1 else 2 * n_layers  # each is kept on the way, until all are saved
        require_disk_space(session.run.folder.path, n_copies * weight_bytes, what)


def _metadata(model: HookedModel, plan: _Plan, store: Harvest) -> dict[str, Any]:
    read = Target.of(plan.read, model)
    metadata = {
        **describe_model(model),
        "hook_name": read.site(model).name,
        "hook_units": read.units,
        "prepend_bos": store.bos,
        "seqpos_slice": [1, None],
    }
    if plan.read != plan.written:
        metadata["hook_name_out"] = Target.of(plan.written, model).site(model).name
    return metadata
