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
from benchmarks.rows import Loop, Row, draw_batch, patcher
from interp import HookedModel
from interp.edits import Add, Apply, At, Edit, Patch, Scale, Zero
from interp.models.heads import all_heads

# An edit, and the hook that does the same in TransformerLens.
Both = tuple[Edit, tuple[str, Callable[..., Tensor]]]


def sweep_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge

    batch, heads, rng = draw_batch(model, 2 * pairs), all_heads(model.cfg), np.random.default_rng(0)
    work = _sweeper(model, batch, [[Patch(At("z", *head, "final"))] for head in heads])
    peer = patcher(model, batch, [-1])
    ours, theirs = timed_in_turns([work, peer], 2)
    difference = float((ours.result - theirs.result.flatten(1)).abs().max())
    remark = f"{ours.seconds / theirs.seconds:.2f}× its time"
    yield Row(
        "`sweep`: 144 patches", "`patch_heads`", ours.seconds, theirs.seconds, count_flops(work), difference, remark
    )

    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    studies = {
        "199 sets of 5 heads, ablated": [
            [_zero(*heads[each]) for each in rng.choice(len(heads), 5, replace=False)] for _ in range(199)
        ],
        "144 variants that mix four sites": [_mixed(model, rng) for _ in heads],
        "the same, each with an `Apply` too": [[*_mixed(model, rng), _clamp(model, rng)] for _ in heads],
    }
    for name, variants in studies.items():
        work = _sweeper(model, batch, [[edit for edit, _ in variant] for variant in variants])
        hooks = [[hook for _, hook in variant] for variant in variants]
        loop = Loop.time("TransformerLens loop", partial(peers.variant_loop, bridge, batch), hooks, count=2)
        yield loop.row(f"`sweep`: {name}", timed(work, 1), None)


def overhead(model: HookedModel) -> str:
    """Of a call with next to no arithmetic, which is timed apart and taken off."""
    data = pd.DataFrame({"prompt": ["One two"], "correct": " three", "wrong": " four"})
    call = timed(lambda: interp.sweep(model, [Zero(At("z", -1, 0, "final"))], data=data), 5).seconds
    arithmetic = timed(lambda: model.residual(model.to_tokens("One two")), 5).seconds
    return f"A sweep on a loaded model takes {call - arithmetic:.3f} s beyond its arithmetic."


def _sweeper(model: HookedModel, batch: peers.Batch, variants: Sequence[Sequence[Edit]]) -> Callable[[], Tensor]:
    texts = {"prompt": batch.recipient, "donor": batch.donor}
    data = pd.DataFrame({name: map(model.describe, ids.tolist()) for name, ids in texts.items()})
    data = data.assign(correct_idx=batch.target.tolist(), incorrect_idx=batch.answer.tolist())

    def effects() -> Tensor:
        rows = interp.sweep(model, dict(enumerate(variants)), data=data, progress=False).tables["sweep_prompts"]
        return torch.tensor(rows.effect.to_numpy()).view(-1, len(data))[1:].T.float()

    return effects


def _hook(name: str, units: Any, change: Callable[[Tensor], Tensor]) -> tuple[str, Callable[..., Tensor]]:
    def write(x: Tensor, hook: Any) -> Tensor:
        x = x.clone()
        x[:, -1, units] = change(x[:, -1, units])
        return x

    return name, write


def _zero(layer: int, head: int) -> Both:
    return Zero(At("z", layer, head, "final")), _hook(f"blocks.{layer}.attn.hook_z", head, torch.zeros_like)


def _mixed(model: HookedModel, rng: np.random.Generator) -> list[Both]:
    """A head ablated, a query doubled, ten neurons halved and the residual steered, each in a random layer."""
    cfg = model.cfg
    layers, heads = rng.integers(cfg.n_layers, size=4).tolist(), rng.integers(cfg.n_heads, size=2).tolist()
    neurons = rng.choice(cfg.d_mlp, 10, replace=False).tolist()
    direction = torch.tensor(rng.normal(size=cfg.d_model), dtype=model.dtype, device=model.device)
    return [
        _zero(layers[0], heads[0]),
        (
            Scale(At("q", layers[1], heads[1], "final"), 2),
            _hook(f"blocks.{layers[1]}.attn.hook_q", heads[1], lambda x: 2 * x),
        ),
        (
            Scale(At("post", layers[2], neurons, "final"), 0.5),
            _hook(f"blocks.{layers[2]}.mlp.hook_post", neurons, lambda x: x / 2),
        ),
        (
            Add(At("resid_post", layers[3], positions="final"), direction),
            _hook(f"blocks.{layers[3]}.hook_resid_post", slice(None), direction.add),
        ),
    ]


def _clamp(model: HookedModel, rng: np.random.Generator) -> Both:
    layer, limit = int(rng.integers(model.cfg.n_layers)), rng.uniform(0.5, 2)
    edit = Apply(At("mlp_out", layer, positions="final"), lambda x, rows: x.clamp(-limit, limit))
    return edit, _hook(f"blocks.{layer}.hook_mlp_out", slice(None), lambda x: x.clamp(-limit, limit))
