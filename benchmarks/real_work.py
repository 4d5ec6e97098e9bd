"""Work as researchers have it: the bridge, prompts of many lengths, 16 bits, and a dictionary of features."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import torch

import interp
from analyses.pairs import indirect_objects
from benchmarks import peers
from benchmarks.measure import peak_memory, timed, timed_in_turns
from benchmarks.rows import Loop, Row, draw_batch, patcher
from interp import HookedModel
from interp.edits import At, Patch, each
from interp.engine import core
from interp.models.heads import all_heads

FINAL = each(Patch(At("z", positions="final")), "layer", "unit")


def _table(model: HookedModel, variants: object, data: pd.DataFrame, **options: object) -> pd.DataFrame:
    return interp.sweep(model, variants, data=data, progress=False, **options).table[1:].set_index("variant")


def bridge_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(model.origin.name).to(model.device)
    bridged, singly = interp.load(module, native=False), [[head] for head in all_heads(model.cfg)]
    for name, count, positions in (("final position", pairs, [-1]), ("third items", pairs // 4, list(range(4, 60, 6)))):
        batch = draw_batch(model, count)
        prepare = partial(
            peers.module_loop, module, [block.attn.c_proj for block in module.transformer.h], batch, positions
        )
        loop = Loop.time("`transformers` hook loop", prepare, singly)
        yield loop.row(f"Through the bridge: {name}, {count} pairs", timed(patcher(bridged, batch, positions), 1), None)


def length_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    """The same words, cut to 16 lengths or to the mean of those."""
    words, rng = indirect_objects(200).correct.unique(), np.random.default_rng(0)
    texts = rng.choice(words, (2 * pairs, 2, 45))

    def data(lengths: np.ndarray) -> pd.DataFrame:
        rows = [["The" + "".join(each[: n - 1]) for each in pair] for pair, n in zip(texts, lengths, strict=True)]
        return pd.DataFrame(rows, columns=["prompt", "donor"]).assign(correct=" and", wrong=" or")

    mixed = data(np.resize(np.arange(10, 42, 2), len(texts)))
    ours, even = timed_in_turns(
        [partial(_table, model, FINAL, each) for each in (mixed, data(np.full(len(texts), 25)))], 2
    )
    apart = sum(_table(model, FINAL, mixed[row : row + 1]).effect for row in range(3)) / 3
    difference = float((_table(model, FINAL, mixed[:3]).effect - apart).abs().max())
    work, remark = f"{len(texts)} pairs of 16 lengths", f"{ours.seconds / even.seconds:.2f}× its time"
    yield Row(work, "as many of their mean length", ours.seconds, even.seconds, None, difference, remark)


def sixteen_bit_rows(name: str, gpt2: HookedModel, pairs: int) -> Iterator[Row]:
    """Both have the weights that bfloat16 can hold. The difference is the median error, as a share of the effect.

    A device that does not multiply bfloat16 is also made to, slowly, so that its error shows on any machine.
    """
    for source in (gpt2.origin.name, name):
        half, whole = (interp.load(source, device=gpt2.device, dtype=dtype) for dtype in ("bfloat16", "float32"))
        whole.load_state_dict(half.state_dict())
        batch = draw_batch(half, pairs // 2)
        theirs = timed(patcher(whole, batch, [-1]), 1)
        sizes = [sum(each.nbytes for each in model.parameters()) for model in (half, whole)]
        for multiplies in sorted({core.multiplies_bfloat16(half.device), True}):
            with mock.patch.object(core, "multiplies_bfloat16", return_value=multiplies):
                ours = timed(patcher(half, batch, [-1]), 1)
            error = float((ours.result.mean(0) / theirs.result.mean(0) - 1).abs().nanmedian())
            remark = f"median error {error:.2%}; {sizes[0] / sizes[1]:.0%} of the weights' memory"
            work = f"{source.rpartition('/')[2]} in bfloat16, products in {'bfloat16' if multiplies else 'float32'}"
            yield Row(work, "the same weights in float32", ours.seconds, theirs.seconds, None, error, remark, 0.02)


def feature_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    """A dictionary of the usual size and sparsity. It is untrained, so more of its features are active than usually."""
    from sae_lens import TopKSAE, TopKSAEConfig

    torch.manual_seed(0)
    sae = TopKSAE(TopKSAEConfig(d_in=model.cfg.d_model, d_sae=24_576, k=32, device=str(model.device)))
    data, spliced = indirect_objects(2 * pairs), model.with_features(sae, At("resid_pre", 8))
    variants = each(Patch(At("features", 8, positions="final")), "unit")
    works = [partial(_table, *own, data, method="screen") for own in ((spliced, variants), (model, FINAL))]
    ours, theirs = timed_in_turns(works, 2)
    top = ours.result.loc[ours.result.effect.abs().nlargest(10).index]
    exact = _table(spliced, [Patch(At("features", 8, int(unit), "final")) for unit in top.unit], data)
    remark = f"{ours.seconds / theirs.seconds:.2f}× its time; {len(ours.result):,} active; a peak of "
    remark += f"{peak_memory(works[0], model.device) / 2**20:.0f} MB"
    difference = float(np.abs(exact.effect.to_numpy() - top.effect.to_numpy()).max())
    yield Row(
        "`screen` of 24,576 features", "`screen` of heads", ours.seconds, theirs.seconds, None, difference, remark
    )
