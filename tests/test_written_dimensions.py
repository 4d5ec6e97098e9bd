"""Streams that write part of the residual stream, or that overlap, against a forward pass that is written by hand."""

import functools

import hook_loop
import numpy as np
import oracles
import pytest
import test_circuits
import test_graphs
import test_sweep
import torch
import torch.nn.functional as F
from test_attention_kinds import rotated
from torch.testing import assert_close
from transcoders import with_own_transcoders

import interp
from interp import InterpError
from interp.models.config import ModelConfig

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

TOKENS = oracles.random_tokens(2, 7, vocab=40)
COMMON = {"d_vocab": oracles.VOCAB, "d_model": 32, "d_mlp": 48, "n_layers": 3, "n_ctx": 64, "positions": "rotary"}
RELATIONAL = {
    "relational": {"n_heads": 2, "writes": 16, "out_bias": True},
    "symbols": {"size": 5, "n_heads": 2},
}
# For each shape: its streams, and how many of the first dimensions its sensory heads write.
SHAPES = {
    "narrow": ({"sensory": {"n_heads": 2, "writes": 16, "out_bias": True}}, 16),
    "wide": ({"sensory": {"n_heads": 4, "writes": 32, "out_bias": True}, **RELATIONAL}, 32),
    "with a gap": ({"sensory": {"n_heads": 1, "writes": 8, "out_bias": True}, **RELATIONAL}, 8),
}
every_shape = pytest.mark.parametrize("shape", SHAPES)
the_designs_shapes = pytest.mark.parametrize("shape", ["narrow", "wide"])


@functools.cache
def build(shape):
    streams, _ = SHAPES[shape]
    model = oracles.randomised(interp.HookedModel(ModelConfig(**COMMON, head_width=8, **streams)))
    model.tokenizer = hook_loop.TOKENIZER
    return model


def normed(norm, x):
    return F.layer_norm(x, (32,), norm.weight, norm.bias)


def by_head(projection, x):
    return (x @ projection.weight.T).unflatten(-1, (-1, 8))


def pattern_of(stream, x):
    scores = torch.einsum("bqhd,bkhd->bhqk", rotated(by_head(stream.q, x)), rotated(by_head(stream.k, x)))
    return (scores / 8**0.5 + torch.full((7, 7), -torch.inf).triu(1)).softmax(-1)


def relational_output(block, residual, x):
    retriever = block.symbols
    queries = F.linear(residual, retriever.query.weight, retriever.query.bias).unflatten(-1, (2, 16))
    choices = (torch.einsum("bphd,shd->bphs", queries, retriever.templates.view(5, 2, 16)) / 4).softmax(-1)
    symbols = torch.einsum("bphs,shd->bphd", choices, retriever.library.view(5, 2, 16)).flatten(-2)
    stream = block.attn.relational
    maps = block.attn.relations
    relations = torch.einsum("bqrd,bkrd->bqkr", by_head(maps.q, x), by_head(maps.k, x)) / 8**0.5
    messages = torch.einsum("bqkr,hdr->bqkhd", relations, maps.out) + by_head(stream.v, symbols)[:, None]
    z = torch.einsum("bhqk,bqkhd->bqhd", pattern_of(stream, x), messages)
    return F.linear(z.flatten(-2), stream.out.weight, stream.out.bias)


def logits_by_hand(model, sensory_width):
    residual = model.get_parameter("embed.weight")[TOKENS]
    for block in model.blocks:
        x = normed(block.ln1, residual)
        stream = block.attn.sensory
        z = torch.einsum("bhqk,bkhd->bqhd", pattern_of(stream, x), by_head(stream.v, x))
        written = torch.zeros_like(residual)
        written[..., :sensory_width] += F.linear(z.flatten(-2), stream.out.weight, stream.out.bias)
        if block.attn.relational:
            written[..., 16:] += relational_output(block, residual, x)
        residual = residual + written
        residual = residual + block.mlp(normed(block.ln2, residual))
    return normed(model.ln_final, residual) @ model.get_parameter("embed.weight").T


@every_shape
def test_logits_and_gradients_are_those_of_the_pass_by_hand(shape, tmp_path):
    model = build(shape)
    expected = logits_by_hand(model, SHAPES[shape][1])
    logits = model(TOKENS)
    assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert_close(model.run_with_cache(TOKENS)[0], expected, atol=1e-4, rtol=1e-4)
    weights = list(model.parameters())
    gradients = torch.autograd.grad(logits.square().mean(), weights)
    assert_close(gradients, torch.autograd.grad(expected.square().mean(), weights), atol=1e-4, rtol=1e-3)
    assert_close(interp.load(model.save(tmp_path / "model"), device="cpu")(TOKENS), logits)


@every_shape
@torch.no_grad()
def test_a_heads_direct_contribution_is_what_it_writes_along_the_margin(shape):
    model = build(shape)
    _, cache = model.run_with_cache(TOKENS)
    seen = {site: cache[site.name][:, -1] for site in model.direct_sites()}
    attribution = model.attribute(seen, positive=torch.tensor([1, 1]), negative=torch.tensor([2, 2]))

    direction = (model.unembed.weight[1] - model.unembed.weight[2]) * model.ln_final.weight
    direction = direction - direction.mean()
    scale = (cache["resid_post", 2][:, -1].var(-1, correction=0) + 1e-5).sqrt()
    attention = model.blocks[1].attn
    slopes = [direction[: SHAPES[shape][1]] @ attention.sensory.out.weight]
    if attention.relational:
        slopes.append(direction[16:] @ attention.relational.out.weight)
    expected = (cache["z", 1][:, -1] * torch.cat(slopes).view(-1, 8)).sum(-1) / scale[:, None]
    assert_close(attribution.heads[:, 1], expected, atol=1e-4, rtol=1e-3)
    by_matrices = torch.einsum("bphd,hdm->bpm", cache["z", 1], model.W_O[1]) + model.b_O[1]
    assert_close(by_matrices, cache["attn_out", 1], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@the_designs_shapes
def test_random_sweeps_equal_a_hook_loop(shape):
    model = build(shape)
    sites = hook_loop.sites_of(model, [[1, 2, 3]])
    rng = hook_loop.generator(shape)
    assert test_sweep.check_a_random_sweep(rng, model, sites, [5, 8, 5, 8], memory=None, with_base=False) > 0.5


@pytest.mark.slow
@the_designs_shapes
def test_edges_equal_a_model_in_which_each_receiver_sums_its_own_input(shape):
    model = build(shape)
    whole = test_circuits.plain_margins(model, lambda *_: False)
    chosen = test_circuits.one_edge_of_each_kind(model, hook_loop.generator(shape))
    table = test_circuits.by_edge(interp.circuit(model, data=test_circuits.PAIRS, edges=chosen, method="exact").table)
    expected = [np.mean(test_circuits.plain_margins(model, test_circuits.only(edge)) - whole) for edge in chosen]
    assert table.effect[chosen].tolist() == pytest.approx(expected, abs=1e-4)
    assert table.effect.abs().max() > 1e-3


@every_shape
def test_attribution_graphs_add_up(shape):
    model = with_own_transcoders(build(shape))
    graph = interp.attribution_graph(model, test_graphs.IDS, **test_graphs.WHOLE)
    test_graphs.assert_adds_up(model, graph)
    test_graphs.assert_pairs_sum(model, graph)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensory": {"n_heads": 4, "writes": 33}}, "cannot write 33 dimensions of a width of 32"),
        ({"sensory": {"n_heads": 4}, "relational": {"writes": 8}}, "without heads writes nothing"),
        ({"sensory": {"n_heads": 4, "writes": 8}, "identity_terms": True}, "cannot go with writes"),
        ({"sensory": {"n_heads": 4}, "head_width": 8, **RELATIONAL}, "unless each stream says"),
    ],
)
def test_an_impossible_shape_is_refused(options, message):
    with pytest.raises(InterpError, match=message):
        ModelConfig.parse(COMMON | options, "here")
