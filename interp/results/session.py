"""A run of an analysis on some models: loading them, choosing where their shards run, and saving the result."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from interp.data.options import Options
from interp.data.sampler import Sampler
from interp.data.tables import images_in
from interp.data.task import Task
from interp.engine.experiment import Experiment
from interp.engine.memory import MIB, parse_memory
from interp.engine.progress import Progress
from interp.engine.shards import Executor
from interp.errors import InterpError, NotApplicableError
from interp.generated import Generated
from interp.io.files import PathLike, checksum, noting_code_pages
from interp.models.images import names_image
from interp.models.loading.load import ModelSource
from interp.models.model import HookedModel
from interp.models.nn.kernels import cpu_kernel
from interp.results.identity import MAY_NAME_FILES, NAME_FILES, SCORE_OF_TEXTS, parts_of, recorded, tokenizer_checksum
from interp.results.inputs import contents_checksum, model_settings_checksum, unrecordable_parts
from interp.results.result import Result
from interp.results.resuming import ResumingExecutor
from interp.results.run import Report, Run
from interp.results.tables import Tables, checked_keys, labelled, with_labels
from interp.results.workplace import InGrid, RehearsalOver, RehearsingExecutor, Workplace

Models = ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]

_REUSE = 512 * MIB  # of clean runs; little, so that a longer run peaks no higher
_WRITTEN_IN_FULL = (str, int, float, os.PathLike, type(None))  # the arguments that a manifest holds exactly
_HASHED_AT_ONCE = 10**7  # parameters whose SHA-256 takes no time worth saving


class Session:
    """One call of an analysis, with its models, its options and its run.

    First `add` the models. Unless `run.stored()` already has the result, work on them inside `experiments`, and call
    `finish` there. `in_grid` is given if the call is one cell of a grid.
    """

    def __init__(
        self,
        command: str,
        arguments: Mapping[str, Any],
        options: Options,
        writes: Iterable[str] = (),
        in_grid: InGrid | None = None,
    ) -> None:
        self.workplace = in_grid.workplace if in_grid else Workplace()
        self._is_rehearsal = in_grid is not None and in_grid.is_rehearsal
        self.cell = in_grid.cell if in_grid else ""
        self.options = options
        self.notes: list[str] = []
        self.models: dict[str, HookedModel] = {}
        self.sources: dict[str, ModelSource] = {}  # what each model was loaded from
        self.data: dict[str, Any] = {}  # the user's `table` and its `columns`, for every experiment
        self._memory = None if options.memory is None else parse_memory(options.memory)
        # A file of items is read again, so that this session too can say how it was read.
        has_item_file = isinstance(options.items, os.PathLike)
        self._samplers: dict[Hashable, Sampler] = in_grid.samplers if in_grid and not has_item_file else {}
        self._fingerprints: dict[HookedModel, str] = {}
        self._readings: dict[str, dict[str, None]] = {}
        arguments = {**arguments, **options.for_prompts()}
        if options.stack:
            arguments["stack"] = options.stack
        described = {name: recorded(value) for name, value in arguments.items()}
        # The models have fingerprints of their own.
        besides_models = {name: value for name, value in arguments.items() if name not in ("model", "models")}
        parts = list(parts_of(besides_models))
        self.run = Run(command, described, options.out, options.overwrite, _files_among(parts), writes)
        if isinstance(options.task, Task):
            self.run.depends_on("a Task of its own")
        if any(callable(part) for _, part in parts):
            self.run.depends_on("a function")
        if any(isinstance(part, Generated) and callable(part.score) for _, part in parts):
            self.run.depends_on(SCORE_OF_TEXTS)
        in_memory = [part for _, part in parts if not isinstance(part, _WRITTEN_IN_FULL)]
        if options.out and in_memory:
            self.run.manifest["inputs"]["the values in memory"] = contents_checksum(in_memory)
        if in_grid:
            self.run.is_cell = True
            in_grid.runs.append(self.run)
        self.run.check_folder()

    def add(self, source: ModelSource, called: str | None = None) -> str:
        """Load a model, and return the name that the tables give it."""
        model = self.workplace.model(source, self.options)
        name = self._unused_name(called or model.origin.name)
        self.models[name] = model
        self.sources[name] = source
        in_full = self.options.out or model.n_parameters <= _HASHED_AT_ONCE
        self._fingerprints[model] = model.fingerprint() if in_full else model.quick_fingerprint()
        self.run.manifest["inputs"][name] = self._fingerprints[model]
        for part in unrecordable_parts(model):
            self.run.depends_on(part)
        if self.options.out:
            self.run.manifest["inputs"][f"the settings of {name}"] = model_settings_checksum(model)
            self.run.manifest["inputs"] |= self._further_inputs(model, name)
        return name

    def _unused_name(self, wanted: str) -> str:
        name = wanted
        copies = 1
        while name in self.models:
            copies += 1
            name = f"{wanted} ({copies})"
        return name

    def _further_inputs(self, model: HookedModel, name: str) -> dict[str, str]:
        """Give the checksums of what turns a table or a task into this model's prompts."""
        if model.whole_cfg.image and self.data.get("table") is not None:
            images = [checksum(path) for path in images_in(**self.data) if os.path.isfile(path)]
            return {"the images": hashlib.sha256("".join(images).encode()).hexdigest()[:16]}
        try:
            return {f"the tokenizer of {name}": tokenizer_checksum(model.tokenizer)}
        except InterpError:  # it has none
            return {}

    @contextmanager
    def experiments(self, reuse: int = _REUSE, keep_shards: bool = True) -> Iterator[list[Experiment]]:
        """Give an experiment for each model, and hold the output folder meanwhile.

        Args:
            reuse: How many bytes of clean runs are kept.
            keep_shards: Whether each shard's result is saved on the way, for a second attempt to go on from.
        """
        options = self.options
        with self._executor(reuse, keep_shards) as executor, noting_code_pages(self.notes):
            progress = Progress(options.progress)
            yield [
                Experiment(
                    model,
                    options,
                    name,
                    executor,
                    progress,
                    self.notes,
                    variation=f" ({self.cell})" if self.cell else "",
                    samplers=self._samplers,
                    readings=self._readings.setdefault(name, {}),
                    **self.data,
                )
                for name, model in self.models.items()
            ]

    def end_checks(self) -> None:
        """Say that the work begins, where it does not go through `Experiment.map`. A grid's rehearsal stops here."""
        if self._is_rehearsal:
            raise RehearsalOver

    def finish(self, tables: Tables, report: Report | None = None, files: Mapping[str, bytes] | None = None) -> Result:
        """Make the result, with a manifest that describes the models, and save it if there is a folder."""
        self.end_checks()
        models = {
            name: _describe(model, self._fingerprints[model], list(self._readings[name]))
            for name, model in self.models.items()
        }
        facts = {
            "models": models,
            "keys": checked_keys(tables),
            "cpu_kernel": cpu_kernel(),
            "threads": torch.get_num_threads(),
            "cluster": self.options.scheduler or self.options.workers,
            "notes": self.notes,
        }
        return self.run.finish(tables, facts, files, report)

    @contextmanager
    def _executor(self, reuse: int, keep_shards: bool) -> Iterator[Executor]:
        """Give what runs the shards, and hold the output folder meanwhile. A rehearsal leaves the folder alone."""
        if self._is_rehearsal:
            yield RehearsingExecutor()
            return
        with self.run, self.workplace.executor(self.options, self._memory, reuse) as executor:
            is_resumable = self.options.out and keep_shards
            yield ResumingExecutor(executor, self.run, self._fingerprints) if is_resumable else executor


def _files_among(parts: Iterable[tuple[str, Any]]) -> list[PathLike]:
    """Pick out the parts of some arguments that may name a file, which `Run` then looks for."""
    return [part for key, part in parts if _may_name_file(key, part)]


def _may_name_file(key: str, part: Any) -> bool:
    if isinstance(part, os.PathLike):
        return True
    return isinstance(part, str) and (key in (*NAME_FILES, *MAY_NAME_FILES) or names_image(part))


def those_that_apply(steps: Sequence[tuple[Experiment, str, Callable[[], Tables]]]) -> list[tuple[Experiment, Tables]]:
    """Run steps, each an experiment, a name and a function. A step that does not apply is noted and left out.

    If none applies, the first one's error is raised. A rehearsal takes every step as far as its first work.
    """
    done = []
    failed = []
    is_rehearsal = False
    for experiment, name, step in steps:
        try:
            done.append((experiment, step()))
        except NotApplicableError as error:
            failed.append((experiment, name, error))
        except RehearsalOver:
            is_rehearsal = True
    if is_rehearsal:
        raise RehearsalOver
    if not done:
        _, _, first_error = failed[0]
        raise first_error
    for experiment, name, reason in failed:
        experiment.note(f"{name} is left out. {reason}")
    return done


def of_experiment(experiment: Experiment, tables: Tables) -> Tables:
    """Label tables with the model's name in front and, where that is known, its training step at the end."""
    model = experiment.model
    labels = {"model": experiment.name}
    if model.stack:
        labels["stack"] = model.stack
    tables = labelled(tables, **labels)
    if model.origin.step is None:
        return tables
    return {name: with_labels(table, step=model.origin.step) for name, table in tables.items()}


def as_sources(model: Models) -> list[tuple[str | None, ModelSource]]:
    """List each model with its label, which is None if it was given none."""
    if isinstance(model, Mapping):
        sources: list[tuple[str | None, ModelSource]] = [(str(label), source) for label, source in model.items()]
    else:
        sources = [(None, source) for source in as_list(model)]
    if not sources:
        raise InterpError("No model was given. Name one, such as dat-tiny.")
    return sources


def name_of(source: ModelSource) -> str:
    if isinstance(source, HookedModel):
        return source.origin.name
    return type(source).__name__ if isinstance(source, nn.Module) else str(source)


def as_list(value: Any) -> list[Any]:
    """Give an option that may repeat as a list, whether it holds one value or several."""
    single = isinstance(value, str | os.PathLike | nn.Module) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def _describe(model: HookedModel, fingerprint: str, reading: list[str]) -> dict[str, Any]:
    cfg = model.cfg
    origin = model.origin
    return {
        "family": origin.family,
        "source": origin.source,
        "revision": origin.revision,
        "step": origin.step,
        "fingerprint": fingerprint,
        "parameters": model.n_parameters,
        "layers": cfg.n_layers,
        "sensory_heads": cfg.sensory.n_heads,
        "relational_heads": cfg.relational.n_heads,
        "device": cfg.device,
        "dtype": str(model.dtype).removeprefix("torch."),
        "hooks_attached": model.is_hooked,
        "training": origin.training,
        "reading": reading,
    }
