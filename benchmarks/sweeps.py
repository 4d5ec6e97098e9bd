"""Users' own experiments: `interp.sweep`, called as a user would, with its tables and tests inside the time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import interp
from benchmarks import peers
from benchmarks.measure import count_flops, timed, timed_in_turns
from benchmarks.rows import Loop, Row, draw_batch, largest_difference, patcher
from interp import HookedModel
from interp.edits import Add, Apply, At, Edit, Patch, Scale, Zero
from interp.models.heads import all_heads

# An edit, and the hook that does the same in TransformerLens.
EditAndHook = tuple[Edit, tuple[str, Callable[..., Tensor]]]


def sweep_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge

    batch = draw_batch(model, 2 * pairs)
    heads = all_heads(model.cfg)
    work = _sweeper(model, batch, [[Patch(At("z", *head, "final"))] for head in heads])
    peer = patcher(model, batch, [-1])
    ours, theirs = timed_in_turns([work, peer], 2)
    difference = largest_difference(ours.result, theirs.result.flatten(1))
    remark = f"{ours.seconds / theirs.seconds:.2f}× its time"
    flops = count_flops(work)
    yield Row("`sweep`: 144 patches", "`patch_heads`", ours.seconds, theirs.seconds, flops, difference, remark)

    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    rng = np.random.default_rng(0)
    studies = {
        "199 sets of 5 heads, ablated": [_five_ablated(model, rng) for _ in range(199)],
        "144 variants that mix four sites": [_mixed(model, rng) for _ in heads],
        "the same, each with an `Apply` too": [[*_mixed(model, rng), _clamp(model, rng)] for _ in heads],
    }
    for name, variants in studies.items():
        work = _sweeper(model, batch, [[edit for edit, _ in variant] for variant in variants])
        hooks = [[hook for _, hook in variant] for variant in variants]
        loop = Loop.time("TransformerLens loop", partial(peers.variant_loop, bridge, batch), hooks, count=2)
        yield loop.row(f"`sweep`: {name}", timed(work, 1), None)


def overhead(model: HookedModel) -> str:
    """Report the overhead of a sweep with next to no arithmetic. That arithmetic is timed apart and taken off."""
    data = pd.DataFrame({"prompt": ["One two"], "correct": " three", "wrong": " four"})
    call = timed(lambda: interp.sweep(model, [Zero(At("z", -1, 0, "final"))], data=data), 5).seconds
    arithmetic = timed(lambda: model.residual(model.to_tokens("One two")), 5).seconds
    return f"A sweep on a loaded model takes {call - arithmetic:.3f} s beyond its arithmetic."


def _sweeper(model: HookedModel, batch: peers.Batch, variants: Sequence[Sequence[Edit]]) -> Callable[[], Tensor]:
    """Give the work to time: a sweep of the batch, as text, which returns the effects [pair, variant]."""
    data = pd.DataFrame(
        {
            "prompt": [model.describe(ids) for ids in batch.recipient.tolist()],
            "donor": [model.describe(ids) for ids in batch.donor.tolist()],
            "correct_idx": batch.target.tolist(),
            "incorrect_idx": batch.answer.tolist(),
        }
    )

    def effects() -> Tensor:
        rows = interp.sweep(model, dict(enumerate(variants)), data=data, progress=False).tables["sweep_prompts"]
        by_variant = torch.tensor(rows.effect.to_numpy()).view(-1, len(data))
        return by_variant[1:].T.float()  # the first is the baseline

    return effects


def _hook(name: str, units: Any, change: Callable[[Tensor], Tensor]) -> tuple[str, Callable[..., Tensor]]:
    def write(activation: Tensor, hook: Any) -> Tensor:
        activation = activation.clone()
        activation[:, -1, units] = change(activation[:, -1, units])
        return activation

    return name, write


def _zero(layer: int, head: int) -> EditAndHook:
    return Zero(At("z", layer, head, "final")), _hook(f"blocks.{layer}.attn.hook_z", head, torch.zeros_like)


def _five_ablated(model: HookedModel, rng: np.random.Generator) -> list[EditAndHook]:
    heads = all_heads(model.cfg)
    return [_zero(*heads[index]) for index in rng.choice(len(heads), 5, replace=False)]


def _mixed(model: HookedModel, rng: np.random.Generator) -> list[EditAndHook]:
    """Ablate a head, double a query, halve ten neurons and steer the residual, each in a random layer."""
    cfg = model.cfg
    z_layer, q_layer, mlp_layer, resid_layer = rng.integers(cfg.n_layers, size=4).tolist()
    z_head, q_head = rng.integers(cfg.n_heads, size=2).tolist()
    neurons = rng.choice(cfg.d_mlp, 10, replace=False).tolist()
    direction = torch.tensor(rng.normal(size=cfg.d_model), dtype=model.dtype, device=model.device)
    doubled = (
        Scale(At("q", q_layer, q_head, "final"), 2),
        _hook(f"blocks.{q_layer}.attn.hook_q", q_head, lambda query: 2 * query),
    )
    halved = (
        Scale(At("post", mlp_layer, neurons, "final"), 0.5),
        _hook(f"blocks.{mlp_layer}.mlp.hook_post", neurons, lambda post: post / 2),
    )
    steered = (
        Add(At("resid_post", resid_layer, positions="final"), direction),
        _hook(f"blocks.{resid_layer}.hook_resid_post", slice(None), direction.add),
    )
    return [_zero(z_layer, z_head), doubled, halved, steered]


def _clamp(model: HookedModel, rng: np.random.Generator) -> EditAndHook:
    layer = int(rng.integers(model.cfg.n_layers))
    limit = rng.uniform(0.5, 2)
    edit = Apply(At("mlp_out", layer, positions="final"), lambda output, rows: output.clamp(-limit, limit))
    hook = _hook(f"blocks.{layer}.hook_mlp_out", slice(None), lambda output: output.clamp(-limit, limit))
    return edit, hook
