"""Keeping each shard's result on disk, so that a run that was stopped goes on from where it was."""

import hashlib
import inspect
import io
import marshal
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
import xxhash
from torch import Tensor

from interp.edits import Apply, Edit
from interp.engine.core import Engine
from interp.engine.shards import Executor, Output, Shard
from interp.metrics import Metric
from interp.models.inputs import Input
from interp.models.model import HookedModel
from interp.results import inputs
from interp.results.run import Run


class ResumingExecutor:
    """A result is filed under a checksum of its model, code and prompts, so it can never answer other work."""

    def __init__(self, executor: Executor, run: Run, fingerprints: Mapping[HookedModel, str]) -> None:
        self._executor = executor
        self._run = run
        self._fingerprints = fingerprints

    @property
    def width(self) -> int:
        return self._executor.width

    def map(
        self, model: HookedModel, work: Callable[[Engine, Shard], Output], shards: Sequence[Shard]
    ) -> Iterator[Output]:
        try:
            job = self._job_checksum(model, work)
            names = [f"shards/{_checksum((job, shard))}.pt" for shard in shards]
        except _NoChecksumError:
            yield from self._executor.map(model, work, shards)
            return
        scratch = self._run.scratch
        saved = [scratch.is_whole(name) for name in names]  # one that a power cut damaged is computed again
        missing = [shard for shard, is_saved in zip(shards, saved, strict=True) if not is_saved]
        fresh = self._executor.map(model, work, missing)
        for name, is_saved in zip(names, saved, strict=True):
            if is_saved:
                output = self._read(name)
            else:
                output = next(fresh)
                self._write(name, output)
            yield output

    def _job_checksum(self, model: HookedModel, work: Callable[[Engine, Shard], Output]) -> str:
        if inputs.unrecordable_parts(model):
            raise _NoChecksumError
        # A shard's function calls much of the package, so an edit anywhere in it may change what a shard gives.
        code = self._run.manifest["versions"], inputs.SOURCE, work
        weights = self._fingerprints.get(model) or model.quick_fingerprint()
        return _checksum((code, weights, inputs.model_settings_checksum(model), model.stack, model))

    def close(self) -> None:
        self._executor.close()

    # A shard's file holds a list, whose one element is the output.

    def _read(self, name: str) -> Any:
        return torch.load(self._run.scratch.path / name, weights_only=True)[0]

    def _write(self, name: str, output: object) -> None:
        self._run.save(name, _serialise([output]))


def _serialise(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


class _NoChecksumError(Exception):
    """The work depends on a user's hook or function. No checksum covers what that does, so nothing may be reused."""


class _ByValue(pickle.Pickler):
    """This pickler gives equal bytes for equal work. torch's own pickle of a tensor holds its address, which varies."""

    def reducer_override(self, value: object) -> Any:
        """Say what to pickle in place of a value, as a type and its arguments."""
        if isinstance(value, HookedModel) and not value.is_hooked:
            return tuple, ()  # its fingerprint stands for it
        if isinstance(value, HookedModel | Apply) or (isinstance(value, Metric) and value.function):
            raise _NoChecksumError
        if isinstance(value, Tensor):
            contents = value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            description = str(value.dtype), tuple(value.shape), xxhash.xxh3_128_hexdigest(contents)
            return tuple, (description,)
        if isinstance(value, FunctionType):  # by its code, where pickle would take its name
            function = inspect.unwrap(value)
            captured = [cell.cell_contents for cell in function.__closure__ or ()]
            code = marshal.dumps(function.__code__, 2)  # version 2 of marshal has no back references either
            return tuple, ((code, function.__defaults__, captured),)
        if isinstance(value, Edit):
            return str, (repr(value),)
        if isinstance(value, Input):
            return str, (value.checksum,)
        return NotImplemented


def _checksum(value: object) -> str:
    buffer = io.BytesIO()
    pickler = _ByValue(buffer)
    pickler.fast = True  # no back references, which depend on what shares an object
    pickler.dump(value)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()[:32]
