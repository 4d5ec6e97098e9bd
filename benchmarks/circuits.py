"""Edges and pairs of heads on indirect-object pairs, called as a user would, with their tables inside the time."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import torch

import interp
from analyses.pairs import indirect_objects
from benchmarks.measure import count_flops, timed
from benchmarks.rows import Row
from interp import HookedModel
from interp.edits import At, Patch
from interp.models.heads import all_heads
from tests import split_model


def circuit_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    data = indirect_objects(50 * pairs)
    data = data[data.prompt.str.contains("^When .* went")][:pairs]  # of one length, so that a peer can batch them
    yield _exact_edges(model, data)
    yield _gradient_edges(model, data)
    yield _pairs_of_heads(model, data[:4])


def _edges(model: HookedModel, data: pd.DataFrame, method: str) -> pd.Series:
    """Score every edge. The circuit has one edge, since a larger one would add the time of measuring its edges."""
    table = interp.circuit(model, data=data, method=method, size=1, curve=False, progress=False).table
    return table.set_index(["sender", "receiver"])["effect" if method == "exact" else "estimate"]


def _first_pair(model: HookedModel, data: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    pair = data.iloc[0]
    answers = model.to_single_token(pair.correct), model.to_single_token(pair.wrong)
    return model.to_tokens(pair.prompt), model.to_tokens(pair.donor), *answers


def _exact_edges(model: HookedModel, data: pd.DataFrame) -> Row:
    """The peer runs a batch of all the pairs, and is charged one pair's share of it for each edge."""
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(model.origin.name).to(model.device)
    forward = timed(partial(module, model.to_tokens(list(data.prompt))), 5).seconds / len(data)
    ours = timed(partial(_edges, model, data[:1], "exact"), 1)

    prompt, donor, correct, wrong = _first_pair(model, data)
    donated = split_model.run(model, donor)[1]

    def margin(patched: tuple[str, str] | None) -> float:
        logits = split_model.run(model, prompt, donated, lambda *edge: edge == patched)[0][0]
        return float(logits[correct] - logits[wrong])

    difference = max(abs(margin(edge) - margin(None) - effect) for edge, effect in ours.result[:3].items())
    work, theirs = f"All {len(ours.result):,} edges exactly, one pair", forward * len(ours.result)
    return Row(work, "a `transformers` forward pass an edge", ours.seconds, theirs, None, difference)


def _gradient_edges(model: HookedModel, data: pd.DataFrame) -> Row:
    """TransformerLens takes one pair at a time, so it is timed on one. Its scores are summed over positions."""
    from transformer_lens import TransformerBridge
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    prompt, donor, correct, wrong = _first_pair(model, data)

    @torch.enable_grad()
    def peer() -> Any:
        config = EdgeAttributionConfig(granularity="edge")
        return attribution_patch(bridge, donor, prompt, lambda out: out[0, -1, correct] - out[0, -1, wrong], config)

    theirs, summed = timed(peer, 1), Counter[tuple[str, str]]()
    for (sender, receiver), score in theirs.result.edge_scores.items():
        summed[_our_name(sender), _our_name(receiver)] += score
    difference = max(abs(effect - summed[edge]) for edge, effect in _edges(model, data[:1], "gradient").items())
    work = partial(_edges, model, data, "gradient")
    seconds = timed(work, 2).seconds, theirs.seconds * len(data)
    return Row(
        "All edges by `gradient`", "TransformerLens's `attribution_patch`", *seconds, count_flops(work), difference
    )


def _our_name(node: Any) -> str:
    if node.kind in ("embed", "logits"):
        return node.kind
    if node.kind.startswith("mlp"):
        return f"mlp{node.layer}"
    return f"{node.layer}.{node.head}" + (f".{node.kind[0]}" if node.kind.endswith("_input") else "")


def _pairs_of_heads(model: HookedModel, data: pd.DataFrame) -> Row:
    """Against as many single heads, at the rate of a sweep on the same pairs, less its clean runs and tables."""
    patches = {str(head): Patch(At("z", *head, "final")) for head in all_heads(model.cfg)}
    every, last = (
        timed(partial(interp.sweep, model, variants, data=data, progress=False), 3).seconds
        for variants in (patches, list(patches.values())[-1:])
    )
    each = (every - last) / (len(patches) - 1)
    ours = timed(lambda: interp.interactions(model, data=data, progress=False).table, 1)

    top = ours.result.iloc[0]
    both = interp.sweep(model, [[patches[top["first"]], patches[top.second]]], data=data, progress=False)
    work, difference = (
        f"All {len(ours.result):,} pairs of heads, {len(data)} prompts",
        abs(both.table.effect.iloc[-1] - top.effect),
    )
    return Row(work, "as many single heads", ours.seconds, each * (len(ours.result) + len(patches)), None, difference)
