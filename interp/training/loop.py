"""The training loop. After a stop it goes on from its last save, and ends with the weights of an unbroken run."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.optim import Optimizer

from interp.engine.memory import is_out_of_memory
from interp.engine.progress import Progress
from interp.errors import DivergedError, InterpError, first_line
from interp.io.scratch import TRAINING_STATE
from interp.models.model import HookedModel
from interp.results.migration import upgrade_optimisers
from interp.results.run import Run, damaged_work
from interp.training.data import Data
from interp.training.optimisers import make_optimisers
from interp.training.recipe import Optimiser, Schedule

SAVE_SECONDS = 10.0  # or longer, so that saving takes at most a fiftieth of the time
Row = dict[str, Any]


@dataclass
class History:
    """What training has done so far."""

    step: int = 0
    log: list[Row] = field(default_factory=list)  # a row for each validation
    # The early checkpoint: its `_room`, its row of the log, and its weights. Saved states hold it as a plain tuple.
    early: tuple[float, Row, dict[str, Tensor]] | None = None


def fit(
    model: HookedModel,
    data: Data,
    plan: Schedule,
    bar: Progress,
    run: Run | None = None,
    at_checkpoint: Callable[[Row], None] = lambda row: None,
) -> History:
    """Train the parameters that require gradients, in place."""
    check = plan.validation
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimisers = make_optimisers(trained, plan.optimiser)
    history = _restore(model, optimisers, data, run) if run else History()
    next_save = time.monotonic() + SAVE_SECONDS
    remaining = range(history.step + 1, plan.steps + 1)

    if 0 in plan.checkpoints and not history.step:
        at_checkpoint({"step": 0, "tokens": 0})
    for step in bar.track(remaining, len(remaining), "training"):
        history.step = step
        with _device_errors(model.device):
            loss = _step(model, data, optimisers, plan, step)
        if step % check.every == 0 or step == plan.steps or step in plan.checkpoints:
            with torch.no_grad():
                row = {"step": step, "tokens": data.counts["tokens"], "loss": loss, **data.validate(model)}
            history.log.append(row)
            if step in plan.checkpoints and step < plan.steps:
                at_checkpoint(row)
            if check.early:
                _keep_if_best_early(history, model, row, check.early)
            if check.stop_at is not None and row.get("lowest_accuracy", 0) >= check.stop_at:
                break
        if run and time.monotonic() >= next_save:
            seconds = _save(trained, optimisers, data, history, run)
            next_save = time.monotonic() + max(SAVE_SECONDS, 50 * seconds)
    return history


def _keep_if_best_early(history: History, model: HookedModel, row: Row, bounds: tuple[float, float]) -> None:
    """Make this the early checkpoint if its accuracies lie within the bounds, and no less deeply than the last's."""
    room = _room(row, *bounds)
    best_room = history.early[0] if history.early else 0
    if room >= best_room:
        weights = {name: weight.clone() for name, weight in model.state_dict().items()}
        history.early = (room, row, weights)


@contextmanager
def _device_errors(device: torch.device) -> Iterator[None]:
    """Explain a lack of memory, or a failure on MPS.

    A device's self-check covers the forward pass alone, and MPS lacks some types and operations of training.
    """
    try:
        yield
    except (RuntimeError, TypeError, MemoryError) as error:
        if is_out_of_memory(error):
            advice = "Use smaller batches, with optimiser.accumulate to make up for them"
            raise InterpError(f"Training ran out of memory on {device}. {advice}.") from None
        if device.type == "mps":
            raise InterpError(f"Training failed on {device} ({first_line(error)}). Use the device cpu.") from None
        raise


@torch.enable_grad()
def _step(model: HookedModel, data: Data, optimisers: Sequence[Optimizer], plan: Schedule, step: int) -> float:
    """Take one step of the optimisers, and return the loss before it."""
    settings = plan.optimiser
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    rate = _learning_rate(settings, step, plan.steps)
    for group in groups:
        group["lr"] = rate
    parameters = [parameter for group in groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = None
    data.begin_step(model, step)
    losses = []
    in_bfloat16 = settings.precision == "bfloat16"
    for _ in range(settings.accumulate):
        with torch.autocast(model.device.type, torch.bfloat16) if in_bfloat16 else nullcontext():
            loss = data.loss(model) / settings.accumulate
        loss.backward()
        losses.append(loss.detach())
    total = torch.stack(losses).float().sum()
    at_once = model.device.type != "mps"  # which has no kernels for lists of tensors
    norm = torch.nn.utils.clip_grad_norm_(parameters, settings.clip, foreach=at_once)
    if not math.isfinite(total + norm):
        raise DivergedError(f"The loss became non-finite at step {step}. Lower optimiser.learning_rate.")
    for optimiser in optimisers:
        optimiser.step()
    return float(total)


def _learning_rate(settings: Optimiser, step: int, steps: int) -> float:
    """Return the rate at a step. It rises linearly, stays level, and then falls linearly."""
    warmup = step / max(1, settings.warmup_steps)
    decay = (steps - step + 1) / max(1.0, settings.decay_share * steps)
    return settings.learning_rate * min(1.0, decay, warmup)


def _save(
    trained: Mapping[str, Tensor], optimisers: Sequence[Optimizer], data: Data, history: History, run: Run
) -> float:
    """Save all that `_restore` needs, and return how many seconds that took."""
    started = time.monotonic()
    moments = [optimiser.state_dict() for optimiser in optimisers]
    state = (trained, moments, data.generator.get_state(), dict(data.counts), vars(history))
    run.save(TRAINING_STATE, partial(_write_state, state))
    return time.monotonic() - started


def _write_state(state: object, file: BinaryIO) -> None:
    """Write straight to the file, since a copy in memory would be three times as large as the model."""
    try:
        torch.save(state, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # on a full disk, torch fails again as it closes its archive
            raise error.__context__ from None
        raise


def _restore(model: HookedModel, optimisers: Sequence[Optimizer], data: Data, run: Run) -> History:
    """Put the model, the optimisers and the data back as they were last saved, if they were."""
    if TRAINING_STATE not in run.scratch.names:
        return History()
    try:
        saved = torch.load(run.scratch.path / TRAINING_STATE, "cpu", weights_only=True)
        weights, moments, generator, counts, history = saved
    except Exception as error:
        # Unpickling a damaged file can raise almost anything. An earlier release kept no checksum, by which the
        # damage would have shown sooner.
        if is_out_of_memory(error):
            raise
        if run.overwrite:
            return History()
        raise damaged_work(run.scratch, TRAINING_STATE) from None
    model.load_state_dict(weights, strict=False)  # frozen parameters are not saved
    for optimiser, state in zip(optimisers, upgrade_optimisers(moments), strict=True):
        optimiser.load_state_dict(state)
    data.generator.set_state(generator)
    data.counts.update(counts)
    return History(**history)


def _room(row: Row, low: float, high: float) -> float:
    """Return how far inside the range the worst-placed accuracy lies. It is negative if one lies outside."""
    accuracies = [value for name, value in row.items() if name.endswith(("_shots", "accuracy"))]
    margins = [min(accuracy - low, high - accuracy) for accuracy in accuracies]
    return min(margins, default=-1.0)
