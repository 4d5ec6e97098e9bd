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
    column = "effect" if method == "exact" else "estimate"
    return table.set_index(["sender", "receiver"])[column]


def _first_pair(model: HookedModel, data: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    """Give the first pair's prompt and donor, each [1, pos], and the ids of its correct and wrong answers."""
    pair = data.iloc[0]
    correct = model.to_single_token(pair.correct)
    wrong = model.to_single_token(pair.wrong)
    return model.to_tokens(pair.prompt), model.to_tokens(pair.donor), correct, wrong


def _exact_edges(model: HookedModel, data: pd.DataFrame) -> Row:
    """Time the exact effect of every edge on one pair.

    The peer runs a batch of all the pairs, and is charged one pair's share of it for each edge.
    """
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(model.origin.name).to(model.device)
    tokens = model.to_tokens(list(data.prompt))
    seconds_a_pass = timed(partial(module, tokens), 5).seconds / len(data)
    ours = timed(partial(_edges, model, data[:1], "exact"), 1)

    prompt, donor, correct, wrong = _first_pair(model, data)
    _, donor_outputs = split_model.run(model, donor)

    def margin(patched: tuple[str, str] | None) -> float:
        logits, _ = split_model.run(model, prompt, donor_outputs, lambda *edge: edge == patched)
        return float(logits[0, correct] - logits[0, wrong])

    difference = max(abs(margin(edge) - margin(None) - effect) for edge, effect in ours.result[:3].items())
    n_edges = len(ours.result)
    title = f"All {n_edges:,} edges exactly, one pair"
    return Row(title, "a `transformers` forward pass an edge", ours.seconds, seconds_a_pass * n_edges, None, difference)


def _gradient_edges(model: HookedModel, data: pd.DataFrame) -> Row:
    """Time the estimate of every edge.

    TransformerLens takes one pair at a time, so it is timed on one. Its scores are summed over positions.
    """
    from transformer_lens import TransformerBridge
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    prompt, donor, correct, wrong = _first_pair(model, data)

    def margin(logits: torch.Tensor) -> torch.Tensor:
        return logits[0, -1, correct] - logits[0, -1, wrong]

    @torch.enable_grad()
    def peer() -> Any:
        config = EdgeAttributionConfig(granularity="edge")
        return attribution_patch(bridge, donor, prompt, margin, config)

    theirs = timed(peer, 1)
    their_scores: Counter[tuple[str, str]] = Counter()
    for (sender, receiver), score in theirs.result.edge_scores.items():
        their_scores[_our_name(sender), _our_name(receiver)] += score
    our_scores = _edges(model, data[:1], "gradient")
    difference = max(abs(score - their_scores[edge]) for edge, score in our_scores.items())

    work = partial(_edges, model, data, "gradient")
    our_seconds = timed(work, 2).seconds
    their_seconds = theirs.seconds * len(data)
    peer_name = "TransformerLens's `attribution_patch`"
    return Row("All edges by `gradient`", peer_name, our_seconds, their_seconds, count_flops(work), difference)


def _our_name(node: Any) -> str:
    if node.kind in ("embed", "logits"):
        return node.kind
    if node.kind.startswith("mlp"):
        return f"mlp{node.layer}"
    if node.kind.endswith("_input"):
        return f"{node.layer}.{node.head}.{node.kind[0]}"
    return f"{node.layer}.{node.head}"


def _pairs_of_heads(model: HookedModel, data: pd.DataFrame) -> Row:
    """Time every pair of heads against as many single heads.

    A single head is charged at the rate of a sweep on the same prompts, less that sweep's clean runs and tables.
    """
    patches = {str(head): Patch(At("z", *head, "final")) for head in all_heads(model.cfg)}
    last_patch = list(patches.values())[-1]
    sweep = partial(interp.sweep, model, data=data, progress=False)
    all_heads_seconds = timed(partial(sweep, patches), 3).seconds
    last_head_seconds = timed(partial(sweep, [last_patch]), 3).seconds
    seconds_a_head = (all_heads_seconds - last_head_seconds) / (len(patches) - 1)
    ours = timed(lambda: interp.interactions(model, data=data, progress=False).table, 1)

    top = ours.result.iloc[0]
    together = sweep([[patches[top["first"]], patches[top["second"]]]])
    difference = abs(together.table.effect.iloc[-1] - top.effect)
    n_pairs = len(ours.result)
    their_seconds = seconds_a_head * (n_pairs + len(patches))
    title = f"All {n_pairs:,} pairs of heads, {len(data)} prompts"
    return Row(title, "as many single heads", ours.seconds, their_seconds, None, difference)
