"""Readouts: the functions that turn a run's last residual into numbers. Only what they need is unembedded."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine.core import Engine, Readout
from interp.engine.targets import Target
from interp.engine.where import mean_over_tokens
from interp.errors import InterpError
from interp.models.model import HookedModel

_LOGITS_AT_ONCE = 2**24
_BYTES_A_LOGIT = 128  # KL holds several arrays of logits at once, and all of them get a part of the budget
_FEWEST_TO_RULE_OUT = 8  # variants
_SMALLEST_VOCABULARY_TO_RULE_OUT = 1024
_RIVALS = 32
_CLEAR_LEAD = 0.01  # in logits, and far more than rounding


@dataclass(frozen=True, eq=False)
class OfLogits:
    """A readout that needs every logit. It unembeds a few runs at a time, where a run is one variant of one prompt.

    `read` takes logits [run, vocab], each run's prompt [run] and, if it is `against_baseline`, the log-probabilities of
    each run's baseline. It gives [run, width].
    """

    engine: Engine
    read: Callable[[Tensor, Tensor, Any], Tensor]
    against_baseline: bool = False
    winners: Tensor | None = None  # [prompt, token], if `read` gives zeros unless one of these is the top token

    def __call__(self, residual: Tensor, baseline: Tensor, indices: Tensor) -> Tensor:
        n_prompts, n_variants = residual.shape[:2]
        runs = residual.flatten(0, 1)
        row_of_run = torch.arange(n_prompts, device=indices.device).repeat_interleave(n_variants)
        if self.winners is None or not self._can_rule_out(residual):
            return self._read_runs(runs, row_of_run, baseline, indices).unflatten(0, (n_prompts, n_variants))

        is_open = _may_win(self.engine.model, residual, baseline, self.winners[indices]).flatten()
        values = runs.new_zeros(len(runs), self.winners.shape[1])
        if is_open.any():
            values[is_open] = self._read_runs(runs[is_open], row_of_run[is_open], baseline, indices).to(values)
        return values.unflatten(0, (n_prompts, n_variants))

    def _can_rule_out(self, residual: Tensor) -> bool:
        """Ruling runs out costs the logits of each baseline, and would make a GPU wait for the answer."""
        model = self.engine.model
        is_worth_it = residual.shape[1] >= _FEWEST_TO_RULE_OUT and model.n_outputs >= _SMALLEST_VOCABULARY_TO_RULE_OUT
        return is_worth_it and residual.is_cpu and model.native

    def _read_runs(self, runs: Tensor, row_of_run: Tensor, baseline: Tensor, indices: Tensor) -> Tensor:
        """Unembed and read runs [run, d_model]. `row_of_run` gives each one's row in `baseline` and `indices`."""
        model = self.engine.model
        n_parts = math.ceil(len(runs) / self._runs_at_once())
        parts = []
        for some_runs, rows in zip(runs.tensor_split(n_parts), row_of_run.tensor_split(n_parts), strict=True):
            baseline_logprobs = None
            if self.against_baseline:
                distinct_rows, repeats = rows.unique_consecutive(return_inverse=True)
                baseline_logprobs = model.read_logits(baseline[distinct_rows]).log_softmax(-1)[repeats]
            parts.append(self.read(model.read_logits(some_runs), indices[rows], baseline_logprobs))
        return torch.cat(parts)

    def _runs_at_once(self) -> int:
        n_logits = min(_LOGITS_AT_ONCE, self.engine.budget // _BYTES_A_LOGIT)
        return max(1, n_logits // self.engine.model.n_outputs)


def _may_win(model: HookedModel, residual: Tensor, baseline: Tensor, tokens: Tensor) -> Tensor:
    """Mark the runs [prompt, variant] in which one of the tokens [prompt, token] may be the top one.

    It cannot be if one of the baseline's leading tokens beats it, and that shows without the other logits.
    """
    rivals = model.read_logits(baseline).topk(_RIVALS).indices
    logits = model.read_chosen_logits(residual, torch.cat([rivals, tokens], dim=1))
    lead_of_rivals = logits[..., :_RIVALS].amax(-1) - logits[..., _RIVALS:].amax(-1)
    is_beaten = lead_of_rivals.isfinite() & (lead_of_rivals > _CLEAR_LEAD)
    return ~is_beaten


def margin(model: HookedModel, prompts: Sequence[Prompt]) -> Readout:
    """Read the margin between two single tokens. It is a difference of two logits, and needs none of the others."""
    answers = torch.tensor([(prompt.correct_id, prompt.wrong_id) for prompt in prompts], device=model.device)

    def read(residual: Tensor, _: Tensor, indices: Tensor) -> Tensor:
        correct, wrong = answers[indices].T
        return model.read_margin(residual, correct, wrong)[..., None]

    return read


def kl(engine: Engine) -> Readout:
    """Read the KL divergence of each variant's prediction from the baseline's."""
    return OfLogits(engine, lambda logits, _, baseline_logprobs: _kl(logits, baseline_logprobs), against_baseline=True)


def _kl(logits: Tensor, baseline_logprobs: Tensor) -> Tensor:
    """Return KL(baseline ‖ variant) as [run, 1], from two tensors [run, vocab]."""
    divergence = (baseline_logprobs.exp() * (baseline_logprobs - logits.log_softmax(-1))).sum(-1, keepdim=True)
    return divergence.clamp(min=0)  # rounding can take it just below zero


def loss_and_kl(engine: Engine, prompts: Sequence[Prompt], with_kl: bool) -> Readout:
    """Read a whole text's loss and KL, each as a mean over its positions. Unless it is `with_kl`, KL is left at 0."""

    def read(residual: Tensor, baseline: Tensor, indices: Tensor) -> Tensor:
        ids = torch.tensor([prompts[index].ids for index in indices.tolist()], device=residual.device)
        next_ids = ids.roll(-1, 1).flatten()

        def of_position(logits: Tensor, places: Tensor, baseline_logprobs: Tensor) -> Tensor:
            loss = logits.logsumexp(-1, keepdim=True) - logits.gather(1, next_ids[places, None])
            divergence = _kl(logits, baseline_logprobs) if with_kl else 0 * loss
            return torch.cat([loss, divergence], dim=1)

        # Each position of each prompt is read as if it were a prompt of its own.
        read_positions = OfLogits(engine, of_position, against_baseline=with_kl)
        places = torch.arange(len(next_ids), device=indices.device)
        both = read_positions(residual.transpose(1, 2).flatten(0, 1), baseline.flatten(0, 1), places)
        losses, divergences = both.unflatten(0, ids.shape).unbind(-1)  # each [prompt, position, variant]
        n_predicted = max(1, losses.shape[1] - 1)  # the last position has no next token, and so no loss
        mean_loss = losses[:, :-1].sum(1) / n_predicted
        return torch.stack([mean_loss, divergences.mean(1)], dim=-1)

    return read


def of_function(engine: Engine, prompts: Sequence[Prompt], function: Callable[[Tensor, Tensor], Tensor]) -> Readout:
    """Read a user's metric, which takes logits [run, vocab] and each run's row in the data."""
    rows = torch.tensor([prompt.row for prompt in prompts])

    def read(logits: Tensor, indices: Tensor, _: None) -> Tensor:
        values = function(logits.clone(), rows[indices.cpu()])
        if getattr(values, "shape", None) != (len(logits),):
            returned = f"the shape {list(values.shape)}" if hasattr(values, "shape") else type(values).__name__
            raise InterpError(
                f"The metric returned {returned} for logits of the shape {list(logits.shape)}. "
                "It must return one number for each row of them."
            )
        if logits.requires_grad and not getattr(values, "requires_grad", False):
            raise InterpError("The metric has no gradient, so it needs the method exact.")
        return torch.as_tensor(values).to(logits.dtype).to(logits.device)[:, None]

    return OfLogits(engine, read)


def of_activation(model: HookedModel, prompts: Sequence[Prompt], target: Target, direction: Tensor | None) -> Readout:
    """Read the mean of activations [prompt, variant, position, unit, width], times any direction [width]."""

    def read(activations: Tensor, _: Tensor, indices: Tensor) -> Tensor:
        batch = [prompts[index] for index in indices.tolist()]
        means = mean_over_tokens(activations.to(model.activation_dtype), model, target, batch).mean((2, 3))
        return means if direction is None else means @ direction.to(means)[:, None]

    return read


def top_id(logits: Tensor) -> Tensor:
    """Return the id of each row's largest logit as a float, [run, 1]. A float holds every id below 2**24 exactly."""
    largest, ids = logits.max(-1, keepdim=True)
    return ids + 0 * largest  # a non-finite logit must not pass as an id


def at_final(readout: Readout) -> Readout:
    """Adapt a readout of the final position to a run that gives the whole text."""
    return lambda residual, baseline, indices: readout(residual[:, :, -1], baseline[:, -1], indices)


def together(readouts: Sequence[Readout]) -> Readout:
    """Join readouts along their last axis. Neighbours share their logits, which can cost as much as the layers do."""
    joined: list[Readout] = []
    for needs_logits, group in itertools.groupby(readouts, lambda readout: isinstance(readout, OfLogits)):
        neighbours = list(group)
        if needs_logits and len(neighbours) > 1:
            joined.append(_sharing_logits(cast(list[OfLogits], neighbours)))
        else:
            joined += neighbours
    return _side_by_side(joined)


def _sharing_logits(readouts: Sequence[OfLogits]) -> OfLogits:
    read = _side_by_side([readout.read for readout in readouts])
    against_baseline = any(readout.against_baseline for readout in readouts)
    return OfLogits(readouts[0].engine, read, against_baseline)


def _side_by_side(functions: Sequence[Callable[..., Tensor]]) -> Callable[..., Tensor]:
    return lambda *arguments: torch.cat([function(*arguments) for function in functions], dim=-1)
