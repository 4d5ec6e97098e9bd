"""Fitting a tuned lens's translators: a regression to start from, and then Adam on the KL."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.analyses.readouts.ridge import fit_ridges
from interp.analyses.readouts.tuned_lens import Translators
from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.models.model import HookedModel
from interp.models.nn.sites import Site

_TOKENS_PER_STEP = 256
_STEPS_PER_BUFFER = 16  # a buffer of tokens is shuffled, so that a step sees many windows
_REGRESSION_TOKENS = 4096
_RATE = 0.5  # a step of Adam can move a translator's output by up to about this many standard deviations


def tokens_needed(steps: int) -> int:
    """Count the tokens that fitting reads. From fewer, it reads some again."""
    return _REGRESSION_TOKENS + steps * _TOKENS_PER_STEP


def take_tokens(windows: Iterator[Prompt], enough: int) -> list[Prompt]:
    """Take windows until they hold `enough` tokens, or run out."""
    taken = []
    n_tokens = 0
    for window in windows:
        taken.append(window)
        n_tokens += len(window.ids)
        if n_tokens >= enough:
            break
    return taken


@torch.inference_mode(False)
def fit_translators(experiment: Experiment, windows: Sequence[Prompt], steps: int) -> Translators:
    """Fit a translator for each layer but the last, on these windows in their order."""
    first = take_tokens(iter(windows), _REGRESSION_TOKENS)
    residuals = _read_tokens(experiment, first)
    start = _regression(experiment, residuals, window_of_token=np.repeat(range(len(first)), lengths_of(first)))
    if not steps:
        return start
    tuning = _Tuning(experiment.model, start, residuals, steps)
    del residuals
    # The regression's own windows come last, since on those it already looks better than it is.
    batches = _batches(experiment, itertools.cycle([*windows[len(first) :], *first]), steps)
    for batch in experiment.progress.track(batches, steps, f"{experiment.name}: tuning the lens"):
        tuning.step(batch)
    return tuning.translators()


def lengths_of(windows: Sequence[Prompt]) -> list[int]:
    return [len(window.ids) for window in windows]


def _regression(experiment: Experiment, residuals: Tensor, window_of_token: np.ndarray) -> Translators:
    """Regress what the later layers write on each layer's residual stream. `residuals` are [token, layer, d_model]."""
    layers = range(residuals.shape[1] - 1)
    last = residuals[:, -1].double().numpy()
    weights = []
    biases = []
    for layer in experiment.progress.track(layers, len(layers), f"{experiment.name}: starting the lens"):
        stream = residuals[:, layer].double().numpy()
        (regression,) = fit_ridges(stream, [last - stream], window_of_token)
        weights.append(torch.from_numpy(regression.weights).float())
        biases.append(torch.from_numpy(regression.offsets).float())
    return Translators(torch.stack(weights), torch.stack(biases))


def _batches(experiment: Experiment, windows: Iterator[Prompt], steps: int) -> Iterator[Tensor]:
    """Yield the residual streams for each step, [token, layer, d_model]."""
    generator = torch.Generator().manual_seed(experiment.options.seed)
    for first_step in range(0, steps, _STEPS_PER_BUFFER):
        n_tokens = min(_STEPS_PER_BUFFER, steps - first_step) * _TOKENS_PER_STEP
        residuals = _read_tokens(experiment, take_tokens(windows, n_tokens))
        order = torch.randperm(len(residuals), generator=generator)[:n_tokens]
        for rows in order.split(_TOKENS_PER_STEP):
            yield residuals[rows]


def _read_tokens(experiment: Experiment, windows: Sequence[Prompt]) -> Tensor:
    return torch.cat(list(experiment.executor.map(experiment.model, read_residuals, split(windows))))


def read_residuals(engine: Engine, windows: Sequence[Prompt]) -> Tensor:
    """Read every layer's residual stream at all the windows' tokens, in order, [token, layer, d_model]."""
    sites = engine.model.sites("hook_resid_post")

    def stack_layers(activations: Mapping[Site, Tensor], _: Tensor) -> Tensor:
        return torch.cat([activations[site] for site in sites], dim=2).float().cpu()

    by_window: dict[int, Tensor] = {}
    for indices, of_batch in engine.read_batches(windows, sites, ("all",), stack_layers):
        by_window.update(zip(indices, of_batch, strict=True))
    residuals = torch.cat([by_window[index] for index in range(len(windows))])
    engine.require_finite(residuals)
    return residuals


class _Tuning:
    """Adam learns an affine correction to each translator, in standardised units, so that one rate suits any model."""

    def __init__(self, model: HookedModel, start: Translators, residuals: Tensor, steps: int) -> None:
        device = model.device
        self._model = model
        self._start = Translators(start.weights.to(device), start.biases.to(device))
        self._means = residuals.mean(0).to(device)  # [layer, d_model]
        deviations = residuals.std(0).to(device)
        self._deviations = deviations.clamp(min=1e-3 * float(deviations.median()) or 1.0)
        self._weights = [torch.zeros_like(weight, requires_grad=True) for weight in self._start.weights]
        self._biases = [torch.zeros_like(bias, requires_grad=True) for bias in self._start.biases]
        width = residuals.shape[-1]
        self._optimiser = torch.optim.Adam(self._weights, lr=_RATE / width)
        self._optimiser.add_param_group({"params": self._biases, "lr": _RATE / math.sqrt(width)})
        self._schedule = torch.optim.lr_scheduler.LinearLR(self._optimiser, 1, 0, steps)

    @torch.enable_grad()
    def step(self, residuals: Tensor) -> None:
        """Lower each layer's KL from the model's output, on `residuals` [token, layer, d_model]."""
        model = self._model
        residuals = residuals.to(model.device)
        with torch.no_grad():
            output = model.read_logits(residuals[:, -1].to(model.activation_dtype)).softmax(-1)
        for layer, (weight, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            standardised = (residuals[:, layer] - self._means[layer]) / self._deviations[layer]
            correction = (standardised @ weight + bias) * self._deviations[-1]
            translated = self._start.translate(layer, residuals[:, layer]) + correction
            loss = F.cross_entropy(model.read_logits(translated.to(model.activation_dtype)), output)
            loss.backward(inputs=[weight, bias])
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._schedule.step()

    @torch.no_grad()
    def translators(self) -> Translators:
        """Fold the corrections into the translators."""
        weights = torch.stack(self._weights) * self._deviations[-1] / self._deviations[:-1, :, None]
        at_the_means = torch.einsum("li,lio->lo", self._means[:-1], weights)
        biases = torch.stack(self._biases) * self._deviations[-1] - at_the_means
        return Translators((self._start.weights + weights).cpu(), (self._start.biases + biases).cpu())
