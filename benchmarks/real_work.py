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
from benchmarks.rows import THIRD_ITEMS, Loop, Row, draw_batch, patcher, single_heads
from interp import HookedModel
from interp.edits import At, Patch, each
from interp.engine import core

FINAL = each(Patch(At("z", positions="final")), "layer", "unit")


def _table(model: HookedModel, variants: object, data: pd.DataFrame, **options: object) -> pd.DataFrame:
    """Sweep, and give the table by variant, without the baseline's row."""
    table = interp.sweep(model, variants, data=data, progress=False, **options).table
    return table[1:].set_index("variant")


def bridge_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(model.origin.name).to(model.device)
    bridged = interp.load(module, native=False)
    readers = [block.attn.c_proj for block in module.transformer.h]
    for name, count, positions in (("final position", pairs, [-1]), ("third items", pairs // 4, THIRD_ITEMS)):
        batch = draw_batch(model, count)
        prepare = partial(peers.module_loop, module, readers, batch, positions)
        loop = Loop.time("`transformers` hook loop", prepare, single_heads(model))
        ours = timed(patcher(bridged, batch, positions), 1)
        yield loop.row(f"Through the bridge: {name}, {count} pairs", ours, None)


def length_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    """Time a sweep on the same words, cut to 16 lengths or to the mean of those."""
    names = indirect_objects(200).correct.unique()
    n_pairs = 2 * pairs
    words = np.random.default_rng(0).choice(names, (n_pairs, 2, 45))  # [pair, prompt or donor, word]

    def cut_to(lengths: np.ndarray) -> pd.DataFrame:
        rows = []
        for pair, length in zip(words, lengths, strict=True):
            rows.append(["The" + "".join(text[: length - 1]) for text in pair])
        return pd.DataFrame(rows, columns=["prompt", "donor"]).assign(correct=" and", wrong=" or")

    mixed = cut_to(np.resize(np.arange(10, 42, 2), n_pairs))
    even = cut_to(np.full(n_pairs, 25))
    sweep = partial(_table, model, FINAL)
    ours, theirs = timed_in_turns([partial(sweep, mixed), partial(sweep, even)], 2)

    apart = sum(sweep(mixed[row : row + 1]).effect for row in range(3)) / 3
    together = sweep(mixed[:3]).effect
    difference = float((together - apart).abs().max())
    title = f"{n_pairs} pairs of 16 lengths"
    remark = f"{ours.seconds / theirs.seconds:.2f}× its time"
    yield Row(title, "as many of their mean length", ours.seconds, theirs.seconds, None, difference, remark)


def sixteen_bit_rows(name: str, gpt2: HookedModel, pairs: int) -> Iterator[Row]:
    """Time bfloat16 against float32, both with the weights that bfloat16 can hold.

    The difference is the median error, as a share of the effect.
    A device that does not multiply bfloat16 is also made to, slowly, so that its error shows on any machine.
    """
    for source in (gpt2.origin.name, name):
        half = interp.load(source, device=gpt2.device, dtype="bfloat16")
        whole = interp.load(source, device=gpt2.device, dtype="float32")
        whole.load_state_dict(half.state_dict())
        batch = draw_batch(half, pairs // 2)
        theirs = timed(patcher(whole, batch, [-1]), 1)
        share_of_memory = _bytes_of_weights(half) / _bytes_of_weights(whole)
        short_name = source.rpartition("/")[2]
        settings = [True] if core.multiplies_bfloat16(half.device) else [False, True]
        for multiplies in settings:
            with mock.patch.object(core, "multiplies_bfloat16", return_value=multiplies):
                ours = timed(patcher(half, batch, [-1]), 1)
            relative_errors = ours.result.mean(0) / theirs.result.mean(0) - 1
            error = float(relative_errors.abs().nanmedian())
            remark = f"median error {error:.2%}; {share_of_memory:.0%} of the weights' memory"
            title = f"{short_name} in bfloat16, products in {'bfloat16' if multiplies else 'float32'}"
            peer = "the same weights in float32"
            yield Row(title, peer, ours.seconds, theirs.seconds, None, error, remark, tolerance=0.02)


def _bytes_of_weights(model: HookedModel) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def feature_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    """Time a screen of a dictionary of the usual size and sparsity.

    The dictionary is untrained, so more of its features are active than usually.
    """
    from sae_lens import TopKSAE, TopKSAEConfig

    torch.manual_seed(0)
    sae = TopKSAE(TopKSAEConfig(d_in=model.cfg.d_model, d_sae=24_576, k=32, device=str(model.device)))
    data = indirect_objects(2 * pairs)
    spliced = model.with_features(sae, At("resid_pre", 8))
    variants = each(Patch(At("features", 8, positions="final")), "unit")
    screen_features = partial(_table, spliced, variants, data, method="screen")
    screen_heads = partial(_table, model, FINAL, data, method="screen")
    ours, theirs = timed_in_turns([screen_features, screen_heads], 2)

    top = ours.result.loc[ours.result.effect.abs().nlargest(10).index]
    exact = _table(spliced, [Patch(At("features", 8, int(unit), "final")) for unit in top.unit], data)
    difference = float(np.abs(exact.effect.to_numpy() - top.effect.to_numpy()).max())
    megabytes = peak_memory(screen_features, model.device) / 2**20
    remark = f"{ours.seconds / theirs.seconds:.2f}× its time; {len(ours.result):,} active; a peak of {megabytes:.0f} MB"
    title = "`screen` of 24,576 features"
    yield Row(title, "`screen` of heads", ours.seconds, theirs.seconds, None, difference, remark)
