"""A step of training on a small DAT, beside the same step in `dual-attention`."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import interp
from benchmarks.measure import count_flops, timed_in_turns
from benchmarks.rows import Row, largest_difference
from interp import HookedModel
from interp.training.text import next_token_losses
from tests.oracles import published_config

ROWS = 16
LENGTH = 128
SHAPE_OF_DAT_TEXT = {
    "vocab_size": 4096,
    "d_model": 128,
    "n_layers": 4,
    "n_heads_sa": 4,
    "n_heads_ra": 4,
    "dff": 448,
    "max_block_size": LENGTH,
    "sa_kwargs": {},
    "ra_kwargs": {"n_relations": 8},
    "symbol_retrieval_kwargs": {"d_model": 128, "n_heads": 4, "n_symbols": 64, "trainable_symbols": True},
}


def training_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    """Train both from the same weights on the same batch. Their losses must still agree after the last step."""
    from dual_attention.language_models import DualAttnTransformerLM

    torch.manual_seed(0)
    module = DualAttnTransformerLM(**published_config() | SHAPE_OF_DAT_TEXT).to(model.device)
    dat = interp.load(copy.deepcopy(module).eval(), device=model.device).requires_grad_()
    windows = torch.randint(dat.cfg.d_vocab, (ROWS, LENGTH + 1), device=model.device)
    next_ids = windows[:, 1:].contiguous()

    our_step = _step(dat, lambda: next_token_losses(dat, windows).mean())
    their_step = _step(module, lambda: module(windows[:, :-1], next_ids)[1])
    ours, theirs = timed_in_turns([our_step, their_step], 10)
    difference = largest_difference(our_step(), their_step())
    title = f"A DAT of 4 layers and width 128: a training step on {ROWS} × {LENGTH} tokens"
    yield Row(title, "`dual-attention`", ours.seconds, theirs.seconds, count_flops(our_step), difference)


def _step(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Return a function that takes one step of AdamW, and gives the loss before that step."""
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    @torch.enable_grad()
    def step() -> Tensor:
        loss = compute_loss()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step
