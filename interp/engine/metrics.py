"""What is read from the final residual. Only what a metric needs is unembedded."""

from collections.abc import Callable, Sequence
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


def top_token(model: HookedModel) -> Metric:
    return partial(_top_token, model)


def margin_and_top_token(model: HookedModel, positive: Sequence[int], negative: Sequence[int]) -> Metric:
    """Both, along a last axis. float32 holds every id below 2**24 exactly."""
    metrics = margin(model, positive, negative), top_token(model)
    return lambda residual, rows: torch.stack([metric(residual, rows) for metric in metrics], dim=-1)


def _top_token(model: HookedModel, residual: Tensor, rows: Tensor) -> Tensor:
    tops = []
    for chunk in residual.flatten(0, 1).split(max(1, _LOGITS_AT_ONCE // model.unembed.out_features)):
        largest, top = readout.logits(model, chunk).max(-1)
        tops.append(top + 0 * largest)  # a non-finite logit must not pass as an id
    return torch.cat(tops).view(residual.shape[:2])
