"""Attribution graphs add up, equal `circuit-tracer`'s, and agree with interventions that are really made."""

import functools
import json
from pathlib import Path

import families
import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from conftest import slow_except
from hook_loop import TOKENIZER, text_of
from transcoders import Transcoder, of_sae_lens, with_own_transcoders

import interp
from interp import InterpError, NotApplicableError, limits
from interp.analyses.graphs.tables import misleads
from interp.edits import At, Scale, Zero
from interp.engine import frozen
from interp.engine.attribution_graph_pairs import largest_products
from interp.models.config import ModelConfig

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning", "ignore:(?s).*model_from_pretrained_kwargs")

IDS = oracles.random_tokens(7, vocab=40).tolist()
WHOLE = {"node_share": 1, "edge_share": 1, "effects": False}
NO_SPLITS = {"scores": 0, "relations": 0}


@functools.cache
def plain_model(name):
    return interp.load(oracles.build(name), device="cpu", tokenizer=TOKENIZER)


@functools.cache
def model_of(name):
    return with_own_transcoders(plain_model(name))


@functools.cache
def usual_graph(name):
    return interp.attribution_graph(model_of(name), IDS)


def nodes_of(graph):
    return graph.tables["graph_nodes"].set_index("node")


def centred_logits(model, **hooks):
    logits = model.run_with_hooks(IDS, **hooks)[0, -1].detach()
    return logits - logits.mean()


def assert_adds_up(model, graph):
    """Compare each node's edges and bias with the value that an ordinary run gives it."""
    _, cache = model.run_with_cache(IDS)
    logits = model.unembed(model.ln_final(cache["resid_post", -1][0, -1])).detach()  # before any cap
    incoming = graph.tables["graph_edges"].groupby("receiver").weight.sum()
    receivers = nodes_of(graph).query("kind in ('feature', 'logit')")
    assert (receivers.kind == "feature").any()
    for node in receivers.itertuples():
        if node.kind == "logit":
            value = logits[node.unit] - logits.mean()
        else:
            value = cache["features", node.layer][0, node.position, node.unit]
        assert node.activation == pytest.approx(float(value), abs=1e-4)
        assert incoming[node.Index] + node.pruned + node.bias == pytest.approx(float(value), abs=1e-4)


def comparisons_in(graph, table):
    pairs = graph.tables.get(table, pd.DataFrame({"rank": []}))
    return [rows for _, rows in pairs.groupby((pairs["rank"] == 1).cumsum())]


def assert_pairs_sum(model, graph):
    _, cache = model.run_with_cache(IDS)
    for rows in comparisons_in(graph, "relation_pairs"):
        layer, relation, query, key = rows[["layer", "relation", "query", "key"]].iloc[0]
        value = float(cache["relations", layer][0, query, key, relation])
        assert [rows.weight.sum(), rows.value.iloc[0]] == pytest.approx([value, value], abs=1e-4)
    for rows in comparisons_in(graph, "score_pairs"):
        layer, head, query, key = rows[["layer", "head", "query", "key"]].iloc[0]
        value = float(cache["attn_scores", layer][0, head, query, key])
        assert [rows.weight.sum(), rows.value.iloc[0]] == pytest.approx([value, value], abs=1e-4)


QUICK = ("plain", "biases", "disrca", "post-norm", "relu relations", "gpt2", "gemma2", "qwen3", "neox")


@pytest.mark.parametrize("name", slow_except(oracles.ALL_MODELS, *QUICK))
def test_each_node_is_the_sum_of_its_edges_and_each_comparison_of_its_pairs(name):
    model = model_of(name)
    graph = interp.attribution_graph(model, IDS, **WHOLE)
    assert_adds_up(model, graph)
    assert nodes_of(graph).pruned.abs().max() < 1e-5
    assert_pairs_sum(model, graph)
    cfg = model.cfg
    splits_relations = cfg.n_relations and cfg.relational.relation_activation == "identity"
    assert len(comparisons_in(graph, "relation_pairs")) == (8 if splits_relations else 0)
    assert len(comparisons_in(graph, "score_pairs")) == (0 if cfg.score_cap else 4)
    assert ("relation_pairs" in graph.tables) == bool(cfg.relational.n_heads)
    assert ("symbol" in graph.table.kind.tolist()) == bool(cfg.relational.n_heads and not cfg.relative_symbols)


def built(**options):
    cfg = ModelConfig(d_vocab=41, d_model=32, d_mlp=16, n_layers=3, n_ctx=2000, sensory={"n_heads": 4}, **options)
    return oracles.randomised(interp.HookedModel(cfg))


@pytest.mark.parametrize("options", [{"graph_filter": {"layers": "even"}}, {"identity_terms": True}], ids=str)
def test_other_kinds_of_attention_add_up_with_no_tokenizer(options):
    model = with_own_transcoders(built(**options))
    graph = interp.attribution_graph(model, IDS, **WHOLE)
    assert_adds_up(model, graph)
    assert_pairs_sum(model, graph)


CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True, "fold_ln": True}}
TRANSCODERS = {
    "top-k": {"kind": "TopKTranscoder", "settings": {"k": 3}},
    "rescaled": {"kind": "TopKTranscoder", "settings": {"k": 3, "rescale_acts_by_decoder_norm": True}},
    "thresholds and a skip": {"kind": "JumpReLUSkipTranscoder", "seqpos_slice": [2, None]},
    "before the gain": {"reads": "ln2.hook_normalized"},
    "before the norm, centred": {"kind": "SkipTranscoder", "reads": "hook_resid_mid", **CENTRED},
    "folded": CENTRED,
}


@pytest.mark.parametrize("options", TRANSCODERS.values(), ids=TRANSCODERS)
def test_each_kind_of_transcoder_adds_up(options):
    model = plain_model("gpt2").with_features([of_sae_lens(32, layer, **options) for layer in range(3)])
    assert_adds_up(model, interp.attribution_graph(model, IDS, **WHOLE, scores=0))


def test_a_transcoder_that_is_not_linear_is_refused():
    class Bent(Transcoder):
        def decode(self, features):
            return super().decode(features).tanh()

    model = plain_model("gpt2").with_features([Bent(32, 0)] * 3, At("mlp_out"), reads=At("mlp_normed"))
    with pytest.raises(InterpError, match=r"differs by .* from the sum of its edges"):
        interp.attribution_graph(model, IDS)


def test_edges_and_influence_equal_circuit_tracers():
    """`python -m benchmarks.graphs --peer PYTHON --fixture` recorded its graph."""
    theirs = json.loads((Path(__file__).parent / "fixtures" / "circuit-tracer.json").read_text())
    model = plain_model("gpt2").with_features([of_sae_lens(32, layer, prepend_bos=True) for layer in range(3)])
    graph = interp.attribution_graph(model, theirs["ids"], **WHOLE, scores=0)

    influential = {name: influence for name, influence in theirs["influence"].items() if influence > 0}
    assert nodes_of(graph).influence.to_dict() == pytest.approx(influential, abs=1e-5)
    expected = {}
    for receiver in influential.keys() & theirs["edges"].keys():
        expected |= {(sender, receiver): weight for sender, weight in theirs["edges"][receiver].items()}
    assert len(expected) > 500
    edges = graph.tables["graph_edges"].set_index(["sender", "receiver"]).weight
    assert edges.to_dict() == pytest.approx(expected, abs=1e-5)
    assert graph.tables["graph_summary"].error_share.item() == pytest.approx(1 - theirs["replacement_score"], abs=1e-5)


def zeroing(node):
    """Return an ordinary hook that zeroes one node."""

    def zero(activation, hook):
        index = (0, node.position, node.unit) if node.kind == "feature" else (0, node.position)
        activation[index] = 0

    hooks = {"feature": "hook_features", "error": "hook_features_error", "symbol": "hook_symbols"}
    return "hook_embed" if node.kind == "token" else f"blocks.{node.layer}.{hooks[node.kind]}", zero


@pytest.mark.parametrize("name", ["plain", "gemma2"])
def test_every_shown_node_has_the_effect_of_really_zeroing_it(name):
    model = model_of(name)
    graph = usual_graph(name)
    clean = centred_logits(model)
    answer = int(clean.argmax())
    nodes = graph.table[graph.table.kind != "logit"]
    assert {"token", "feature", "error"} <= set(nodes.kind)
    expected = [
        float((centred_logits(model, fwd_hooks=[zeroing(node)]) - clean)[answer]) for node in nodes.itertuples()
    ]
    assert nodes.effect.tolist() == pytest.approx(expected, abs=1e-4)

    (summary,) = graph.tables["graph_summary"].itertuples()
    assert summary.correlation == pytest.approx(np.corrcoef(nodes.predicted, expected)[0, 1], abs=1e-3)
    assert 0 < summary.misleading_nodes == nodes.misleads.sum() < len(nodes)


def test_a_prediction_is_the_change_in_a_model_that_hooks_have_frozen():
    model = model_of("biases")
    _, clean = model.run_with_cache(IDS)
    inputs = {}

    def freeze(_, hook):
        return clean[hook.name].clone()

    def keep_input(x, hook):
        inputs[hook.layer()] = x

    def keep_gates(_, hook):
        transcoder = model.dictionaries[hook].dictionary.module
        return (inputs[hook.layer()] @ transcoder.W_enc + transcoder.b_enc) * (clean[hook.name] > 0)

    frozen_sites = ("hook_scale", "hook_pattern", "hook_relation_q", "hook_symbols", "hook_features_error")
    hooks = [
        (lambda name: name.endswith(frozen_sites), freeze),
        (lambda name: name.endswith("hook_mlp_normed"), keep_input),
        (lambda name: name.endswith("hook_features"), keep_gates),
    ]
    graph = interp.attribution_graph(model, IDS, **WHOLE, features=9)  # paths pass the untraced features too
    baseline = centred_logits(model)
    nodes = graph.table[graph.table.kind != "logit"].groupby("kind").head(4)
    assert set(nodes.kind) == {"token", "symbol", "error", "feature"}
    for node in nodes.itertuples():
        change = centred_logits(model, fwd_hooks=[*hooks, zeroing(node)]) - baseline
        assert node.predicted == pytest.approx(float(change[baseline.argmax()]), abs=1e-4)


def test_under_a_cap_on_the_logits_a_prediction_has_the_caps_slope():
    model = with_own_transcoders(built(norm="none", logit_cap=2.0))
    graph = interp.attribution_graph(model, IDS, **WHOLE)
    node = nodes_of(graph).loc[f"error:2@{len(IDS) - 1}"]
    clean = centred_logits(model)
    shrunk = centred_logits(model, fwd_hooks=[("blocks.2.hook_features_error", lambda x, hook: 0.99 * x)])
    assert node.predicted == pytest.approx(100 * float((shrunk - clean)[clean.argmax()]), rel=0.02)


def test_a_node_misleads_if_its_sign_or_size_is_wrong_by_enough_to_matter():
    predicted = pd.Series([1.0, 1.0, 1.0, 0.0, 0.04, 1.0])
    effects = pd.Series([0.6, 0.4, -1.0, 3.0, -0.04, np.nan])
    assert misleads(predicted, effects).tolist() == [False, True, True, True, False, False]


def test_a_first_token_without_features_has_its_whole_mlp_as_an_error():
    model = plain_model("gpt2").with_features([of_sae_lens(32, layer, seqpos_slice=[1, None]) for layer in range(3)])
    graph = interp.attribution_graph(model, IDS, node_share=1, scores=0)
    assert graph.group("error:0@0") == [Zero(At("mlp_out", 0, positions=0))]
    assert abs(nodes_of(graph).effect["error:0@0"]) > 1e-3
    assert not ((graph.table.kind == "feature") & (graph.table.position == 0)).any()
    with pytest.raises(InterpError, match="no counterpart"):
        graph.group("error:0@0", positions="final")


def test_pruning_keeps_the_fewest_nodes_that_hold_the_share_and_accounts_for_the_rest():
    model = model_of("plain")
    whole = nodes_of(interp.attribution_graph(model, IDS, **WHOLE, **NO_SPLITS)).query("kind != 'logit'")
    graph = interp.attribution_graph(model, IDS, node_share=0.6, edge_share=0.5, effects=False, **NO_SPLITS)
    held_before = whole.influence.cumsum() - whole.influence
    expected = whole[(held_before < 0.6 * whole.influence.sum()) | (whole.kind == "token")]
    assert nodes_of(graph).query("kind != 'logit'").index.tolist() == expected.index.tolist()
    assert len(expected) < len(whole) / 2
    assert nodes_of(graph).pruned.abs().max() > 0.1
    assert_adds_up(model, graph)


def test_all_influence_ends_at_an_input_or_at_a_feature_that_is_not_traced():
    graph = interp.attribution_graph(model_of("plain"), IDS, features=7, **WHOLE, **NO_SPLITS)
    (summary,) = graph.tables["graph_summary"].itertuples()
    of_inputs = graph.table.query("kind in ('token', 'symbol', 'error')").influence.sum()
    assert summary.traced_features == (graph.table.kind == "feature").sum() == 7
    assert summary.untraced_share > 0.01
    assert of_inputs + summary.untraced_share == pytest.approx(1)
    assert "stops at features that were not traced" in repr(graph)
    assert "unchecked" in repr(graph)


def test_a_small_budget_gives_the_same_graph_from_more_passes(monkeypatch):
    model = with_own_transcoders(plain_model("plain"), size=160)
    rows_in_passes = []
    into_features = frozen.FrozenRun.into_features

    def counting(run, layer, active):
        rows_in_passes.append(len(active))
        return into_features(run, layer, active)

    monkeypatch.setattr(frozen.FrozenRun, "into_features", counting)
    draw = functools.partial(interp.attribution_graph, model, IDS, **WHOLE, **NO_SPLITS)
    roomy = draw()
    n_traced = sum(rows_in_passes)
    most_rows = max(rows_in_passes)
    rows_in_passes.clear()
    tight = draw(memory="1MB")
    assert sum(rows_in_passes) == 2 * n_traced  # the edges were not kept
    assert max(rows_in_passes) < most_rows / 2
    pd.testing.assert_frame_equal(nodes_of(tight), nodes_of(roomy), check_like=True, atol=1e-5)


def test_a_pairs_weight_is_the_product_of_what_its_two_nodes_add():
    """In layer 0 a query reads only its token and the biases, so the four pairs can be computed by hand."""
    model = model_of("plain")
    graph = interp.attribution_graph(model, IDS, relations=[(0, 1, -1, 2)], scores=0)
    _, cache = model.run_with_cache(IDS)
    block = model.blocks[0]
    stream = cache["resid_pre", 0][0]
    normed = block.ln1(stream)
    queries = {"token@6": normed[6] - block.ln1.bias, "bias": block.ln1.bias}
    keys = {"token@2": normed[2] - block.ln1.bias, "bias": block.ln1.bias}
    expected = {("rest", "rest"): 0}
    for query_name, query in queries.items():
        for key_name, key in keys.items():
            product = block.attn.relations.queries(query)[1] @ block.attn.relations.keys(key)[1]
            expected[query_name, key_name] = product.item()
    pairs = graph.tables["relation_pairs"]
    assert pairs.set_index(["query_node", "key_node"]).weight.to_dict() == pytest.approx(expected, abs=1e-5)


def test_the_comparisons_are_those_whose_removal_matters_most_and_their_nodes_are_shown():
    model = model_of("plain")
    graph = usual_graph("plain")
    clean = centred_logits(model)
    for table, hook_name in (("relation_pairs", "hook_relations"), ("score_pairs", "hook_pattern")):
        pairs = graph.tables[table]
        leaders = pairs[pairs["rank"] == 1]
        assert leaders.effect.abs().is_monotonic_decreasing
        assert {*pairs.query_node, *pairs.key_node} - set(graph.table.node) <= {"bias", "position", "rest"}
        row = next(leaders.itertuples())
        cell = (row.query, row.key, row.relation) if table == "relation_pairs" else (row.head, row.query, row.key)

        def zero(x, hook, cell=cell):
            x[0][cell] = 0

        change = centred_logits(model, fwd_hooks=[(f"blocks.{row.layer}.attn.{hook_name}", zero)]) - clean
        assert row.effect == pytest.approx(float(change[clean.argmax()]), abs=1e-4)

    every_one = [(layer, unit, 6, key) for layer in range(3) for unit in range(2) for key in range(7)]
    at_last_token = interp.attribution_graph(model, IDS, relations=every_one, scores=0, node_share=0.01)
    largest = at_last_token.tables["relation_pairs"].effect.abs().max()
    assert graph.tables["relation_pairs"].effect.abs().max() >= largest - 1e-5


def test_position_embeddings_have_a_term_of_their_own():
    graph = interp.attribution_graph(model_of("gpt2"), IDS, scores=[(0, 1, 4, 3)], effects=False)
    block = model_of("gpt2").blocks[0]
    _, cache = model_of("gpt2").run_with_cache(IDS)
    read = block.ln1.centre(cache["hook_pos_embed"][0]) * block.ln1.weight / cache["blocks.0.ln1.hook_scale"][0]
    heads = block.attn.sensory
    query = (read[4] @ heads.q.weight.T).view(4, -1)[1]
    key = (read[3] @ heads.k.weight.T).view(4, -1)[1]
    weights = graph.tables["score_pairs"].set_index(["query_node", "key_node"]).weight
    assert weights["position", "position"] == pytest.approx((query @ key).item() * block.attn.scale, abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_largest_products_are_those_of_the_whole_matrix(seed, monkeypatch):
    monkeypatch.setattr("interp.engine.attribution_graph_pairs._PAIRS_AT_ONCE", 100)
    generator = torch.Generator().manual_seed(seed)
    queries, keys = torch.randn(2, 60, 4, generator=generator) * torch.rand(2, 60, 1, generator=generator) ** seed
    rows, columns, values = largest_products(queries, keys, 8)
    products = queries @ keys.T
    torch.testing.assert_close(values.abs(), products.abs().flatten().topk(8).values)
    torch.testing.assert_close(values, products[rows, columns])


def test_a_group_of_nodes_is_a_variant_for_any_prompt():
    model = model_of("plain")
    graph = usual_graph("plain")
    group = graph.table.query("kind != 'logit'").groupby("kind").head(2)
    answer = graph.tables["graph_summary"].answer_id.item()

    def centred(logits, rows):
        return logits[:, answer] - logits.mean(-1)

    swept = interp.sweep(model, {"group": graph.group(group)}, data=[text_of(IDS)], metric=centred)
    expected = centred_logits(model, fwd_hooks=list(map(zeroing, group.itertuples())))[answer]
    assert swept.table.value.iloc[-1] == pytest.approx(float(expected), abs=1e-4)

    features = graph.table.query("kind == 'feature' and layer == 0")
    doubled = graph.group(features.node, lambda at: Scale(at, 2), positions="all")
    assert doubled == [Scale(At("features", 0, features.unit.unique().tolist()), 2)]  # each of them once
    for nodes, message in (("feature:9:9@9", "shows no node"), (f"logit:{answer}", "is an output"), ([], "no nodes")):
        with pytest.raises(InterpError, match=message):
            graph.group(nodes)


def test_chosen_answers_are_explained_and_effects_are_on_the_first():
    model = model_of("gpt2")
    graph = interp.attribution_graph(model, IDS, answers=[3, 5], node_share=0.3, scores=0)
    assert set(graph.table.query("kind == 'logit'").node) == {"logit:3", "logit:5"}
    node = next(graph.table.query("kind == 'error'").itertuples())
    change = centred_logits(model, fwd_hooks=[zeroing(node)]) - centred_logits(model)
    assert node.effect == pytest.approx(float(change[3]), abs=1e-4)


def test_a_feature_promotes_what_its_decoder_adds_to_the_logits():
    model = model_of("gpt2")
    promoted = interp.attribution_graph(model, IDS, **WHOLE).tables["graph_promoted"]
    layer, unit = promoted[["layer", "unit"]].iloc[0]
    decoder = Transcoder(32, int(layer)).W_dec[unit].detach()
    logits = model.unembed.weight @ ((decoder - decoder.mean()) * model.ln_final.weight)
    tokens = promoted.query("layer == @layer and unit == @unit").set_index("rank").token
    assert [tokens[1], tokens[-1]] == [model.answer_label(int(index)) for index in (logits.argmax(), logits.argmin())]


def test_a_saved_graph_opens_whole(tmp_path):
    model = plain_model("plain").with_features([of_sae_lens(32, layer) for layer in range(3)])
    draw = functools.partial(interp.attribution_graph, model, IDS, node_share=0.3, out=tmp_path / "run")
    graph = draw()
    assert (tmp_path / "run" / "graph.html").read_text(encoding="utf-8") == graph.html
    for opened in (draw(), interp.open_run(tmp_path / "run")):
        assert opened.tables.keys() == graph.tables.keys()
        pd.testing.assert_frame_equal(opened.table, graph.table, check_dtype=False, check_categorical=False, atol=1e-5)
        assert list(opened.figures) == ["graph", "graph-check", "relation-pairs", "score-pairs"]
    assert draw().group("token@1") == [Zero(At("embed", positions=1))]


def test_a_grid_gives_a_graph_for_each_cell():
    grid = interp.attribution_graph(model_of("gpt2"), IDS, vary={"features": [2, 5]}, effects=False, scores=0)
    assert grid.tables["graph_summary"].traced_features.tolist() == [2, 5]
    assert len(grid.figure("graph").panels) == 2
    assert "graph_summary" in repr(grid)


def test_a_graph_of_one_token_with_no_active_feature_still_has_its_page_and_figures():
    silent = [Transcoder(32, layer) for layer in range(3)]
    for transcoder in silent:
        transcoder.b_enc.data -= 100
    model = plain_model("plain").with_features(silent, At("mlp_out"), reads=At("mlp_normed"))
    graph = interp.attribution_graph(model, IDS[:1], text=pd.DataFrame({"text": [text_of(IDS)]}))
    assert graph.tables["graph_summary"].active_features.item() == 0
    assert graph.table.query("kind != 'logit'").effect.notna().all()
    assert "error:0@0" in graph.html
    assert graph.figure().panels[0].links


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_gives_the_same_graph():
    model = with_own_transcoders(interp.load(oracles.build("plain"), device="cuda", tokenizer=TOKENIZER))
    on_gpu = nodes_of(interp.attribution_graph(model, IDS))
    pd.testing.assert_frame_equal(on_gpu, nodes_of(usual_graph("plain")), check_like=True, atol=1e-3)


def test_sixteen_bits_and_inference_mode_change_nothing():
    small = with_own_transcoders(interp.load(oracles.build("plain"), tokenizer=TOKENIZER, dtype=torch.bfloat16))
    with torch.inference_mode():
        graph = interp.attribution_graph(small, IDS, **WHOLE)
    assert graph.tables["graph_summary"].largest_mismatch.item() < 1e-4
    assert_pairs_sum(small, graph)


def test_a_model_that_cannot_have_a_graph_is_refused_by_its_cause():
    plain = plain_model("gpt2")
    first, second, third = (of_sae_lens(32, layer) for layer in range(3))
    normalising = of_sae_lens(32, 2, settings={"normalize_activations": "layer_norm"})
    hooked = with_own_transcoders(plain)
    hooked.add_hook("blocks.0.attn.hook_z", lambda z, hook: 2 * z)
    refusals = {
        "in every layer, and .* has none. Train": plain,
        "has none in layer 1": plain.with_features([first, third]),
        "blocks.1.hook_mlp_out is not a transcoder": plain.with_features([first, third]).with_features(
            Transcoder(32, 0), At("mlp_out", 1)
        ),
        "Layer 1 has several": model_of("gpt2").with_features(second, name="more"),
        r"layer 2 normalises each input \(layer_norm\)": plain.with_features([first, second, normalising]),
        "also has attached hooks": hooked,
        "role-filler": built(role_filler={"roles": 2}),
        "needs a language model": "dat-vision-tiny",
        "one model at a time": [plain, plain],
    }
    for message, model in refusals.items():
        with pytest.raises(InterpError, match=message):
            interp.attribution_graph(model, IDS)


@pytest.mark.slow
def test_a_bridged_model_is_refused():
    with pytest.raises(NotApplicableError, match="needs interp's own block"):
        interp.attribution_graph(interp.load(families.build("gptj"), tokenizer=families.tokenizer()), IDS)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("plain", {"prompt": [IDS, IDS]}, "one prompt, and 2"),
        ("plain", {"prompt": "corpus.txt"}, "a file's name"),
        ("plain", {"prompt": IDS * 40, "memory": "1MB"}, "needs .* MB of memory, and the budget is 1 MB"),
        ("plain", {"bos": True}, "bos applies to a text"),
        ("plain", {"answers": [41]}, "its id from 0 to 40"),
        ("plain", {"answers": [1, 1]}, "each once"),
        ("plain", {"node_share": 0}, "node_share"),
        ("plain", {"relations": [(0, 2, 3, 1)]}, "relations 0 to 1"),
        ("plain", {"relations": (0, 1, 3, 1)}, "a list of \\(layer, relation, query, key\\)"),
        ("plain", {"scores": [(0, 0, 1, 3)]}, "the key comes after the query"),
        ("plain", {"scores": [(0, 0, 7, 3)]}, "Position 7 is out of range"),
        ("plain", {"scores": 10**6}, "from 0 to 200"),
        ("relu relations", {"relations": 2}, "pass through relu"),
        ("gpt2", {"relations": 2}, "has no relations"),
        ("gemma2", {"scores": 2}, "are capped"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, message):
    with pytest.raises(InterpError, match=message):
        interp.attribution_graph(model_of(name), **{"prompt": IDS} | arguments)


def test_a_prompt_past_the_limit_is_refused():
    with pytest.raises(InterpError, match="1,025 tokens, and a graph's limit is 1,024"):
        interp.attribution_graph(with_own_transcoders(built()), [1] * (limits.GRAPH_TOKENS + 1))
