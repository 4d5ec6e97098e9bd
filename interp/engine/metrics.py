"""What is read from the final residual. Only what a metric needs is unembedded."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from interp.models import readout
from interp.models.model import HookedModel

# From the residual [prompt, variant, d_model], and the prompts' places in the whole list, to [prompt, variant, ...].
Metric = Callable[[Tensor, Tensor], Tensor]

_LOGITS_AT_ONCE = 2**23


def margin(model: HookedModel, positive: Sequence[int], negative: Sequence[int]) -> Metric:
    """logit(positive) − logit(negative)."""
    ids = torch.tensor([positive, negative], device=model.device)
    return lambda residual, rows: readout.margin(model, residual, *ids[:, rows])


def probability(model: HookedModel, tokens: Sequence[int]) -> Metric:
    ids = torch.tensor(tokens, device=model.device)

    def metric(residual: Tensor, rows: Tensor) -> Tensor:
        wanted = ids[rows].repeat_interleave(residual.shape[1])
        parts = zip(_logits(model, residual), wanted.split(_rows_at_once(model)), strict=True)
        return torch.cat([logits.softmax(-1).gather(1, part[:, None]) for logits, part in parts]).view(
            residual.shape[:2]
        )

    return metric


def top_token(model: HookedModel) -> Metric:
    return partial(_top_token, model)


def margin_and_top_token(model: HookedModel, positive: Sequence[int], negative: Sequence[int]) -> Metric:
    """Both, along a last axis. float32 holds every id below 2**24 exactly."""
    metrics = margin(model, positive, negative), top_token(model)
    return lambda residual, rows: torch.stack([metric(residual, rows) for metric in metrics], dim=-1)


def _top_token(model: HookedModel, residual: Tensor, rows: Tensor) -> Tensor:
    tops = []
    for logits in _logits(model, residual):
        largest, top = logits.max(-1)
        tops.append(top + 0 * largest)  # a non-finite logit must not pass as an id
    return torch.cat(tops).view(residual.shape[:2])


def _logits(model: HookedModel, residual: Tensor) -> Iterator[Tensor]:
    return (readout.logits(model, chunk) for chunk in residual.flatten(0, 1).split(_rows_at_once(model)))


def _rows_at_once(model: HookedModel) -> int:
    return max(1, _LOGITS_AT_ONCE // model.unembed.out_features)
