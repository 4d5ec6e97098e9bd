"""What are the activations of a whole corpus?"""

import logging
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Unpack, cast, get_args

import torch
from annotated_types import Interval

from interp import limits
from interp.analyses.harvests.folder import HarvestFolder
from interp.analyses.harvests.layout import (
    TOKENS,
    Manifest,
    Settings,
    Source,
    StoredSite,
    StoredType,
    bytes_a_token,
    windows_between,
)
from interp.analyses.harvests.reading import WindowReader, sites_to_store
from interp.analyses.harvests.store import Harvest
from interp.analyses.harvests.tokenizing import CutDocument, Spool, cut_documents
from interp.arguments import Count
from interp.data.corpus import Corpus, CorpusLike, WindowCutter
from interp.data.options import Unsaved
from interp.edits import At, AtLike
from interp.engine.experiment import Experiment
from interp.errors import InterpError, require_choice
from interp.io.files import PathLike, as_path
from interp.io.locks import held_for_work
from interp.io.outputs import require_disk_space, write_error
from interp.io.ownership import require_writable
from interp.models.loading.load import ModelSource
from interp.models.model import HookedModel
from interp.models.text import bos_prefix
from interp.results.declaration import analysis, open_session
from interp.results.inputs import model_settings_checksum, unrecordable_parts
from interp.results.session import as_sources

_FEWEST_TOKENS_SORTED = 2**14  # windows are sorted by length within so many tokens, or within a few shards
_SHARDS_SORTED = 8  # for each worker
_SAVE_SECONDS = 10
_WAYS_OUT = "Choose another folder, or pass overwrite=True to replace it."


@analysis()
def harvest(
    model: ModelSource,
    at: AtLike | Sequence[AtLike],
    *,
    text: CorpusLike,
    out: PathLike,
    length: Count = 1024,
    dtype: str | torch.dtype = "float32",
    max_tokens: Annotated[int, Interval(ge=1, le=limits.STEPS)] | None = None,
    overwrite: bool = False,
    **options: Unpack[Unsaved],
) -> Harvest:
    """Store the activations of every token of a corpus on disk, from one pass that stops after the last site it needs.

    Each document is run alone, and no token is appended to it.

    Args:
        model: What `interp.load` takes.
        at: An `interp.edits.At`, or a list of them, with any layers and units.
        text: The corpus: a text file, a table, a folder of those, a DataFrame or a data set of `datasets`; or a list of
            such. A document is a text file, or a row's column `text`.
        out: The folder to write. After a stop, the same call goes on from where it was.
        length: A longer document is cut into windows of so many tokens, or of the model's context if that is shorter.
        dtype: `float32`, `float16` or `bfloat16`.
        max_tokens: Stop after so many tokens.
        overwrite: Replace the harvest in that folder. Otherwise the same harvest is only opened.

    Returns:
        The `interp.Harvest`, which `train_features`, `top_examples` and `probe` take.

    Example:
        >>> import interp, pathlib
        >>> from interp.edits import At
        >>> _ = pathlib.Path("rules.txt").write_text("la^li^la\\n" * 50)
        >>> store = interp.harvest("dat-tiny", At("resid_post"), text="rules.txt", out="acts")
        >>> store[At("resid_post", 1)].shape
        torch.Size([300, 64])
    """
    places = as_places(at, "A harvest stores")
    stored_type = str(dtype).removeprefix("torch.")
    require_choice("dtype", stored_type, get_args(StoredType))
    if len(as_sources(model)) > 1:
        raise InterpError("harvest reads one model at a time.")
    folder = as_path(out)
    _require_outside_corpus(folder, text)
    corpus = Corpus.of(text)
    with open_session().experiments(reuse=0) as (experiment,):
        experiment.model.require_text("A harvest")
        job = Harvesting.of(experiment, places, length, cast(StoredType, stored_type))
        cutter = WindowCutter(experiment.model, length, experiment.options.bos)
        return job.write(cut_documents(corpus, cutter), folder, max_tokens, overwrite)


def as_places(at: AtLike | Sequence[AtLike], subject: str) -> list[At]:
    """Read one place or a list of them, each with all positions. `subject` starts the sentence that refuses others."""
    is_head = isinstance(at, tuple) and all(isinstance(number, int) for number in at)
    several: Sequence[Any] = at if isinstance(at, list | tuple) and not is_head else [at]
    places = [At.of(place) for place in several]
    if not places:
        raise InterpError("at is an empty list. Name a site, such as At('resid_post', 3).")
    for place in places:
        if place.positions != ("all",):
            raise InterpError(f"{subject} every position, so leave the positions out of {place}.")
        if place.keys:
            raise InterpError(f"{subject} every key, so leave the keys out of {place}.")
    return places


def _require_outside_corpus(folder: Path, text: CorpusLike) -> None:
    for part in text if isinstance(text, list | tuple) else [text]:
        if isinstance(part, str | Path) and folder.resolve().is_relative_to(as_path(part).resolve()):
            raise InterpError(
                f"{folder} lies in the corpus {part}, which would then include it. Choose another folder."
            )


@dataclass(frozen=True)
class Harvesting:
    """The work of storing some sites of one model."""

    experiment: Experiment
    source: Source
    settings: Settings
    sites: tuple[StoredSite, ...]

    @classmethod
    def of(cls, experiment: Experiment, places: Sequence[At], length: int, dtype: StoredType) -> "Harvesting":
        model = experiment.model
        sites = sites_to_store(model, places)
        prefix = bos_prefix(model.tokenizer, experiment.options.bos)
        length = min(length, model.cfg.max_length)
        if length <= len(prefix):
            raise InterpError(f"A window of {length} has no room for text after BOS. Raise length.")
        return cls(experiment, _source(model, sites), Settings(length=length, bos=bool(prefix), dtype=dtype), sites)

    def write(
        self, documents: Iterable[CutDocument], path: Path, max_tokens: int | None = None, overwrite: bool = False
    ) -> Harvest:
        """Harvest the documents into a folder, or go on with the same harvest there, or open it."""
        require_writable(path)
        n_prefix = len(bos_prefix(self.experiment.model.tokenizer, self.experiment.options.bos))
        try:
            with (
                held_for_work(path),
                tempfile.TemporaryFile(dir=path) as token_file,
                tempfile.TemporaryFile(dir=path) as document_file,
            ):
                manifest = Manifest.read(path)
                earlier = HarvestFolder(path, manifest) if manifest else None
                if earlier and not overwrite:
                    _refuse_another(earlier, self._differences(earlier.manifest))
                reusable_bytes = earlier.bytes_taken if earlier else 0
                spool = Spool(token_file, document_file, n_prefix)
                spool.fill(documents, max_tokens, lambda so_far: self._require_disk(path, so_far, reusable_bytes))
                self._fill(self._folder_for(spool, path, earlier, overwrite))
        except OSError as error:
            raise write_error(path, error) from None
        return Harvest(path)

    def _folder_for(self, spool: Spool, path: Path, earlier: HarvestFolder | None, overwrite: bool) -> HarvestFolder:
        """Return the folder's harvest if it can serve, or else begin a new one."""
        if not spool.n_tokens:
            raise InterpError("There is no text to harvest: the corpus has no document, or only empty ones.")
        manifest = self._manifest(spool)
        self._require_disk(path, spool, earlier.bytes_taken if earlier else 0, is_whole=True)
        if earlier:
            differences = self._differences(earlier.manifest) + _corpus_differences(earlier.manifest, manifest)
            damaged = earlier.damaged_files() if earlier.manifest.written else []
            if not overwrite:
                _refuse_another(earlier, differences)
                if damaged:
                    raise InterpError(f"{damaged[0]} is missing, or has changed since it was harvested. {_WAYS_OUT}")
            is_to_be_redone = overwrite and earlier.manifest.finished
            if earlier.manifest.written and not (differences or damaged or is_to_be_redone):
                return earlier
        folder = HarvestFolder(path, manifest)
        folder.take_place_of(earlier)
        folder.begin(spool)
        return folder

    def _manifest(self, spool: Spool) -> Manifest:
        return Manifest(
            interp_version=version("interp"),
            model=self.source,
            settings=self.settings,
            sites=self._sites_for(spool.longest),
            tokens=spool.n_tokens,
            documents=spool.n_documents,
            tokens_checksum=spool.tokens_checksum,
            documents_checksum=spool.documents_checksum,
        )

    def _sites_for(self, longest: int) -> tuple[StoredSite, ...]:
        return tuple(site.for_windows_of(longest) for site in self.sites)

    def _differences(self, earlier: Manifest) -> list[str]:
        """Name what an earlier harvest differs in, as far as that is known before the corpus is read."""
        differences = [name for name, value in self.settings if getattr(earlier.settings, name) != value]
        if earlier.model != self.source.model_copy(update={"name": earlier.model.name}):
            differences.append("the model")
        elif not self.source.is_known:
            differences.append("your own code in the model, which cannot be compared")
        if {site.for_windows_of(1) for site in earlier.sites} != set(self._sites_for(1)):
            differences.append("the sites")
        return differences

    def _require_disk(self, path: Path, spool: Spool, reusable_bytes: int, is_whole: bool = False) -> None:
        needed = spool.n_tokens * bytes_a_token(self._sites_for(spool.longest), self.settings.dtype)
        tokens = f"{spool.n_tokens:,} tokens" if is_whole else f"just the corpus's first {spool.n_tokens:,} tokens"
        require_disk_space(path, needed - reusable_bytes, f"A harvest of {tokens}")

    def _fill(self, folder: HarvestFolder) -> None:
        """Run the windows that are not yet written, and finish the harvest."""
        manifest = folder.manifest
        if manifest.finished:
            logging.getLogger("interp").warning(
                f"{folder.path} already holds this harvest, so it was opened. Pass overwrite=True to do it again."
            )
            return
        experiment = self.experiment
        reader = WindowReader(experiment, manifest.sites, self.settings.dtype)
        step = max(_FEWEST_TOKENS_SORTED, _SHARDS_SORTED * experiment.executor.width * reader.tokens_in_a_shard)
        starts = range(manifest.written, manifest.tokens, step)
        n_done = manifest.written
        saved_at = time.monotonic()
        try:
            for start in experiment.progress.track(starts, len(starts), f"{experiment.name}: harvesting"):
                stop = min(start + step, manifest.tokens)
                for file, rows in reader.read(windows_between(manifest, folder.place_of(TOKENS), start, stop)):
                    folder.write(file, rows)
                n_done = stop
                if time.monotonic() - saved_at >= _SAVE_SECONDS:
                    folder.mark_written(n_done)
                    saved_at = time.monotonic()
        finally:
            folder.mark_written(n_done)
        folder.finish()


def _source(model: HookedModel, sites: Sequence[StoredSite]) -> Source:
    stores_features = any(model.hook_dict[site.name] in model.dictionaries for site in sites)
    return Source(
        name=model.origin.name,
        layers=model.cfg.n_layers,
        fingerprint=model.fingerprint(of_dictionaries=False),
        with_dictionaries=model.fingerprint() if stores_features else None,
        settings=model_settings_checksum(model),
        alterations=tuple(model.alterations),
        is_known=not unrecordable_parts(model),
    )


def _corpus_differences(earlier: Manifest, now: Manifest) -> list[str]:
    if earlier.tokens_checksum != now.tokens_checksum:
        return ["the corpus's tokens"]
    return ["the documents' names or columns"] if earlier.documents_checksum != now.documents_checksum else []


def _refuse_another(earlier: HarvestFolder, differences: Sequence[str]) -> None:
    """Refuse to replace another harvest. One that stopped before it had stored anything is no loss."""
    if differences and earlier.manifest.written:
        state = "a" if earlier.manifest.finished else "an unfinished and"
        raise InterpError(
            f"{earlier.path} holds {state} different harvest (it differs in {', '.join(differences)}). {_WAYS_OUT}"
        )
