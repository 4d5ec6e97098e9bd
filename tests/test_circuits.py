"""Edges, faithfulness, interactions and subspaces, against a plain model and a model whose circuit is known."""

import functools
import json

import handmade
import hook_loop
import numpy as np
import oracles
import pandas as pd
import pytest
import split_model
import torch
from conftest import slow_except
from hook_loop import TOKENIZER, text_of
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.analyses.circuits import choice as edge_choice
from interp.analyses.circuits import curves as circuit_curves
from interp.analyses.circuits.choice import Screening
from interp.data.prompts import Prompt
from interp.edits import Apply, At, Patch, Scale, Zero
from interp.engine import learning
from interp.engine.edges import Circuits, Graph, input_sites, sender_sites, with_differing
from interp.engine.experiment import Experiment
from interp.engine.rewiring import circuit_tap
from interp.metrics import KL
from interp.models.config import ModelConfig
from interp.models.heads import all_heads
from interp.models.nn.block import Block
from interp.results import graphs

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

PROMPTS = [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [2, 2, 7, 1, 3, 9]]
DONORS = [[1, 2, 9, 4, 5], [11, 7, 8, 12, 10], [2, 2, 7, 1, 3, 4]]
PAIRS = pd.DataFrame(
    {"prompt": map(text_of, PROMPTS), "donor": map(text_of, DONORS), "correct_idx": 20, "incorrect_idx": 21}
)
KINDS = [
    "plain",
    "key widths",
    "softmax relations",
    "positional symbols",
    "disrca",
    "rca",
    "gpt2",
    "qwen3",
    "neox",
    "gemma2",
    "olmo2, no bias",
]


@functools.cache
def hooked(kind, dtype=torch.float32):
    return interp.load(oracles.build(kind), device="cpu", tokenizer=TOKENIZER, dtype=dtype)


def named_edges(model):
    graph = Graph(model)
    return [(graph.senders[sender], graph.receivers[receiver].name) for sender, receiver in graph.links]


def edges_in(table):
    return set(zip(table.sender, table.receiver, strict=True))


def by_edge(table):
    return table.set_index(["sender", "receiver"])


def only(edge):
    """Return a `from_donor` under which this edge alone carries the donor's output."""
    return lambda sender, receiver: (sender, receiver) == edge


def plain_margins(model, from_donor, prompts=PROMPTS, donors=DONORS, answers=(20, 21), step=1):
    margins = []
    for prompt, donor in zip(prompts, donors, strict=True):
        _, prompt_outputs = split_model.run(model, torch.tensor([prompt]))
        _, donor_outputs = split_model.run(model, torch.tensor([donor]))
        moved = {name: torch.lerp(prompt_outputs[name], donor_outputs[name], step) for name in prompt_outputs}
        logits = split_model.run(model, torch.tensor([prompt]), moved, from_donor)[0][0]
        margins.append(float(logits[answers[0]] - logits[answers[1]]))
    return np.array(margins)


def one_edge_of_each_kind(model, rng):
    edges = pd.DataFrame(named_edges(model), columns=["sender", "receiver"]).sample(frac=1, random_state=rng)
    receiver_kinds = edges.receiver.str.replace(r"\d", "", regex=True)
    chosen = edges.drop_duplicates("receiver").groupby(receiver_kinds).head(1)
    return list(chosen.itertuples(index=False, name=None))


@pytest.mark.parametrize("kind", slow_except(KINDS, "plain", "gpt2"))
def test_edges_and_faithfulness_equal_a_model_in_which_each_receiver_sums_its_own_input(kind):
    model = hooked(kind)
    rng = hook_loop.generator(kind)
    whole = plain_margins(model, lambda *_: False)
    empty = plain_margins(model, lambda *_: True)
    first_margin = model([PROMPTS[0]])[0, -1, 20:22] @ torch.tensor([1.0, -1])
    assert_close(torch.tensor(whole[0]).float(), first_margin.detach())
    chosen = one_edge_of_each_kind(model, rng)
    table = by_edge(interp.circuit(model, data=PAIRS, edges=chosen, method="exact").table)
    for edge in chosen:
        expected = plain_margins(model, only(edge)) - whole
        assert table.effect[edge] == pytest.approx(expected.mean(), abs=1e-4), edge
    assert table.effect.abs().max() > 1e-3

    kept = {edge for edge in named_edges(model) if rng.random() < 0.7}
    rows = interp.faithfulness(model, edges=kept, data=PAIRS).tables["faithfulness_prompts"]
    circuit = plain_margins(model, lambda *edge: edge not in kept)
    expected = np.column_stack([whole, empty, circuit])
    assert rows[["whole", "empty", "circuit"]].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_edges_in_real_gpt2_equal_the_plain_model(gpt2):
    texts = [f"When Mary and John left, {name} waved to" for name in ("John", "Paul")]
    data = pd.DataFrame({"prompt": texts[:1], "donor": texts[1:], "correct": " Mary", "wrong": " John"})
    ids = [gpt2.to_tokens(text) for text in texts]
    answers = [gpt2.to_single_token(name) for name in (" Mary", " John")]
    _, donor = split_model.run(gpt2, ids[1])
    edges = [("8.6", "9.9.q"), ("9.9", "logits"), ("embed", "mlp0")]

    def margin(from_donor):
        logits = split_model.run(gpt2, ids[0], donor, from_donor)[0][0]
        return float(logits[answers[0]] - logits[answers[1]])

    effect = interp.circuit(gpt2, data=data, edges=edges[:1], method="exact").table.effect.item()
    kept = [edge for edge in named_edges(gpt2) if edge not in edges[:2]]
    row = interp.faithfulness(gpt2, edges=kept, data=data).table.iloc[0]
    assert effect == pytest.approx(margin(only(edges[0])) - row.whole, abs=1e-3)
    assert row.circuit == pytest.approx(margin(lambda *edge: edge in edges[:2]), abs=1e-3)
    assert len(kept) == 32_491 - 2
    assert abs(effect) > 2e-3


@pytest.mark.parametrize("kind", ["plain", "softmax relations", "neox"])
def test_the_gradient_is_each_edges_slope_and_integrating_it_adds_up(kind):
    model = hooked(kind, torch.float64)
    slopes = by_edge(interp.circuit(model, data=PAIRS, method="gradient", curve=False).table).estimate
    integrated = by_edge(interp.circuit(model, data=PAIRS, method="integrated", curve=False).table).estimate
    whole = plain_margins(model, lambda *_: False)
    empty = plain_margins(model, lambda *_: True)
    for edge in one_edge_of_each_kind(model, hook_loop.generator(kind)):
        nudged = plain_margins(model, only(edge), step=1e-6)
        assert slopes[edge] == pytest.approx((nudged - whole).mean() / 1e-6, abs=1e-4), edge
    # Every change starts at the embedding, so its edges' integrated effects sum to the whole difference.
    assert integrated["embed"].sum() == pytest.approx((empty - whole).mean(), abs=0.03)
    assert slopes["embed"].sum() != pytest.approx((empty - whole).mean(), abs=0.03)


@pytest.fixture(scope="module")
def known():
    """Return the hand-built model without its heads of noise, and its circuit."""
    model = handmade.build()
    real_heads = (handmade.ABSTRACTION, handmade.INDUCTION, handmade.RETRIEVAL)
    for layer, block in enumerate(model.blocks):
        real = [head.index for head in real_heads if head.layer == layer]
        noise = [index for index in range(4) if index not in real]
        by_head = block.attn.sensory.out.weight.data.unflatten(1, (4, -1))
        by_head[:, noise] = 0
    return model, interp.circuit(model, shots=handmade.SHOTS, pairs=16, method="exact", size=5, unfiltered=True)


def test_the_hand_built_circuit_is_recovered_and_nothing_else(known):
    _, result = known
    table = result.tables["circuit"].query("rule == 'all'")
    curve = result.tables["circuit_faithfulness"].query("rule == 'all'")
    with_effect = table[table.effect.abs() > 1e-3]
    # The donor has the same third items, so the abstraction head sees the other rule only through its keys.
    assert edges_in(with_effect) == {("embed", "0.1.k"), ("0.1", "1.2.v"), ("1.2", "2.0.q"), ("2.0", "logits")}
    assert (with_effect.stability == 1).all()
    assert curve.set_index("edges").faithfulness[[2, 4, len(table)]].tolist() == pytest.approx([0, 1, 1], abs=1e-3)


def test_a_curve_is_scored_on_pairs_that_did_not_choose_its_edges(monkeypatch):
    ranked_on = []
    scored_on = []
    everything = []
    means = Screening.means
    run = circuit_curves.sweep
    n_folds = 4

    def ranking(self, swept, part):
        ranked_on.append({swept.dataset[row].tokens for row in np.flatnonzero(part)})
        everything[:] = [pair.tokens for pair in swept.dataset]
        return means(self, swept, part)

    def scoring(experiment, pairs, variants, *more, **options):
        if isinstance(variants, Circuits):
            fold = len(scored_on)
            scored = {pair.tokens for pair in pairs}
            scored_on.append(scored)
            first = fold * len(ranked_on) // n_folds
            rankings_of_fold = ranked_on[first : first + len(ranked_on) // n_folds]
            assert rankings_of_fold
            assert all(scored.isdisjoint(ranked) for ranked in rankings_of_fold)
        return run(experiment, pairs, variants, *more, **options)

    monkeypatch.setattr(Screening, "means", ranking)
    monkeypatch.setattr(circuit_curves, "sweep", scoring)
    interp.circuit("dat-tiny", shots=1, pairs=12, method="gradient")
    assert scored_on
    assert sorted(tokens for scored in scored_on for tokens in scored) == sorted(everything)


def test_a_screen_labels_its_rows_and_reports_what_its_sample_finds(dat, monkeypatch):
    options = {"shots": 1, "pairs": 6, "size": 30, "curve": False}
    exact = interp.circuit(dat, method="exact", **options)
    screened = interp.circuit(dat, method="screen", **options)
    truth = by_edge(exact.table.query("rule == 'all'"))
    table = by_edge(screened.table.query("rule == 'all'"))
    made_exact = table.index[table.method == "exact"]
    assert set(table.method) == {"exact", "integrated"}
    assert table.effect[made_exact].to_numpy() == pytest.approx(truth.effect[made_exact].to_numpy(), abs=1e-4)
    assert set(truth.index[:10]) <= set(made_exact)

    # With estimates that are noise, most of the circuit is missed, and the sample must say so.
    noise = torch.rand(len(truth), generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 1e-6
    noise = torch.cat([noise[:1], noise])  # the baseline comes first
    monkeypatch.setattr("interp.engine.sweep.attribute", lambda engine, pairs, **_: noise.repeat(len(pairs), 1))
    monkeypatch.setattr("interp.engine.screen._TOLERATED_MISS", np.inf)  # or its check would make up for them
    blind = interp.circuit(dat, method="screen", **options)
    summary = blind.tables["circuit_summary"].iloc[0]
    unmeasured = blind.table.query("rule == 'all' and method != 'exact'")
    true_effects = truth.effect[list(zip(unmeasured.sender, unmeasured.receiver, strict=True))]
    n_missed = (true_effects.abs() >= summary.weakest).sum()
    assert screened.tables["circuit_summary"].missed.item() < summary.missed_low <= n_missed <= summary.missed_high


@pytest.mark.parametrize("metric", ["probability", "kl", "accuracy", lambda logits, rows: logits[:, 3]])
def test_a_circuit_takes_any_metric(dat, metric):
    data = interp.mediate(dat, stage="retrieval", shots=1, pairs=12).tables["mediation_pairs"]
    data = data.assign(answer=data.answer + "\n")
    result = interp.circuit(dat, data=data, metric=metric, size=10, method="screen")
    through_mlp = result.table.query("rule == 'all' and sender == 'mlp2'").iloc[0]
    if through_mlp.method != "exact":
        through_mlp = interp.circuit(dat, data=data, metric=metric, edges="mlp2->logits").table.iloc[-1]
    swept = interp.sweep(dat, [Patch(At("mlp_out", 2))], data=data, metric=metric).table.iloc[-1]
    assert through_mlp.effect == pytest.approx(swept.effect, abs=1e-4)
    curve = result.tables["circuit_faithfulness"].iloc[-1]
    assert curve.circuit == pytest.approx(curve.whole, abs=1e-4)


def test_a_transformers_circuit_has_the_nodes_and_edges_of_mibs_graph(tmp_path):
    result = interp.circuit("transformer-tiny", shots=1, pairs=8, unfiltered=True, size=30, curve=False)
    mib = json.loads(result.to_mib(tmp_path / "circuit.json").read_text())
    assert result.to_mib(tmp_path / "circuit.json").exists()
    (tmp_path / "mine.json").write_text("{}")
    with pytest.raises(interp.InterpError, match="no record of writing it"):
        result.to_mib(tmp_path / "mine.json")
    assert mib["cfg"] == {"n_layers": 3, "n_heads": 8, "d_model": 64, "parallel_attn_mlp": False}

    writers = ["input"]
    edges = set()
    for layer in range(3):
        heads = [f"a{layer}.h{head}" for head in range(8)]
        edges |= {f"{writer}->{head}<{part}>" for writer in writers for head in heads for part in "qkv"}
        writers += heads
        edges |= {f"{writer}->m{layer}" for writer in writers}
        writers.append(f"m{layer}")
    assert mib["edges"].keys() == edges | {f"{writer}->logits" for writer in writers}
    assert mib["nodes"].keys() == {*writers, "logits"}
    assert sum(edge["in_graph"] for edge in mib["edges"].values()) == 30
    assert sum(node["in_graph"] for node in mib["nodes"].values()) == len({*result.to_networkx(), "logits"})
    effect = result.table.query("rule == 'all' and sender == '2.4' and receiver == 'logits'").effect.item()
    assert mib["edges"]["a2.h4->logits"]["score"] == -effect != 0


def test_a_greedy_circuit_is_connected_and_exports(dat, tmp_path):
    import networkx

    result = interp.circuit(dat, shots=1, pairs=8, method="integrated", size=30, greedy=True, out=tmp_path / "run")
    graph = interp.open_run(tmp_path / "run").to_networkx()
    shared = {node for node in graph if node.startswith(("relations", "symbols"))}
    assert graph.number_of_edges() == 30
    senders = [node for node in set(graph) - shared - {"embed", "mlp0"} if graph.out_degree(node)]
    direct_senders = [node for node in senders if shared.isdisjoint(graph[node])]
    assert direct_senders
    assert all(networkx.has_path(graph, node, "logits") for node in direct_senders)
    with pytest.raises(interp.InterpError, match=r"MIB knows only heads and MLPs.*to_networkx"):
        result.to_mib(tmp_path / "circuit.json")
    assert not (tmp_path / "circuit.json").exists()
    assert result.figures
    for figure in result.figures.values():
        oracles.assert_legible(figure, "single")
        assert figure.plotly().data


def test_a_vision_model_has_a_circuit():
    curve = interp.circuit("dat-vision-tiny", pairs=4, method="gradient").tables["circuit_faithfulness"].iloc[-1]
    assert curve.circuit == pytest.approx(curve.whole, abs=1e-3)
    assert curve.whole > curve["empty"] + 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("post-norm", {}, "is post-norm"),
        ("olmo2", {}, "normalises a bias with its heads' output"),
        ("plain", {"edges": [("1.0", "0.1.q")]}, "no edge from 1.0 to 0.1.q"),
        ("plain", {"edges": [("0.0", "1.3.v")]}, "no receiver '1.3.v'"),
        ("plain", {"edges": ["0.0"]}, "is not an edge"),
        ("plain", {"data": PAIRS.drop(columns="donor")}, "lacks the column donor"),
        ("plain", {"data": PAIRS.assign(donor=text_of([1]))}, "as long as its prompt"),
    ],
)
def test_what_has_no_edges_is_refused_by_name(kind, options, message):
    with pytest.raises(InterpError, match=message):
        interp.circuit(hooked(kind), **{"data": PAIRS} | options)


@torch.no_grad()
def saturated_model():
    """Return the hand-built model, with a saturated retrieval head, and more layers of noise that ignore the rule."""
    small = handmade.build()
    config = ModelConfig(**small.whole_cfg.model_dump() | {"n_layers": 10})
    model = interp.HookedModel(config).eval()
    model.load_state_dict(small.state_dict(), strict=False)
    model.tokenizer = small.tokenizer
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name in small.state_dict():
            continue
        if ".q." in name or ".k." in name:
            scale = 0.5  # so that order matters
        elif ".attn." in name:
            scale = 0.02
        else:
            scale = 0.0
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)
    for head in set(all_heads(model.cfg)) - {handmade.INDUCTION, handmade.RETRIEVAL}:
        for part in "qkv":
            weight = getattr(model.blocks[head.layer].attn.sensory, part).weight.unflatten(0, (4, -1))
            weight[head.index, :, handmade.VARIABLE : handmade.OUTPUT + model.cfg.d_vocab] = 0
    model.blocks[2].attn.sensory.q.weight[:3] *= torch.tensor([[20], [20], [4]])
    return model


@torch.no_grad()
def test_screening_heads_finds_one_on_which_the_model_is_saturated():
    model = saturated_model()
    options = {"stage": "abstraction", "shots": handmade.SHOTS, "pairs": 12}
    gradient, integrated, screened = (
        interp.mediate(model, method=method, **options).table.set_index(["layer", "head"])
        for method in ("gradient", "integrated", "screen")
    )
    assert gradient.effect.abs().rank(ascending=False)[handmade.ABSTRACTION] > 16, "the gradient must miss it"
    assert integrated.effect.idxmax() == screened.effect.idxmax() == handmade.ABSTRACTION
    assert screened.method[handmade.ABSTRACTION] == "exact"
    assert set(screened.method) == {"exact", "gradient"}


def test_integrating_finds_the_bundled_dats_abstraction_head(dat):
    table = interp.mediate(dat, stage="abstraction", pairs=12, method="integrated").table
    assert table.effect.idxmax() == 4
    assert table.effect.max() > 10


@pytest.mark.parametrize("kind", ["plain", "gpt2"])
@pytest.mark.parametrize("positions", ["final", [1, 3], "all"])
def test_variants_that_begin_alike_share_work_and_equal_a_hook_loop(kind, positions, monkeypatch):
    model = hooked(kind)
    firsts = [Scale(At("z", 0, 1, positions), 3), Apply(At("q", 1, None, positions), hook_loop.mix_by_row)]
    seconds = []
    for site in ("k", "z", "post"):
        for layer in (1, 2):
            seconds += [Zero(At(site, layer, None, positions)), Zero(At(site, layer, None, "final"))]
    variants = [[first, second] for first in firsts for second in seconds]
    first_block_batches = []
    finish = Block.finish

    def record_batch(self, residual, *rest):
        if self.name == "blocks.0":
            first_block_batches.append(len(residual))
        return finish(self, residual, *rest)

    monkeypatch.setattr(Block, "finish", record_batch)
    margins = interp.sweep(model, dict(enumerate(variants)), data=PAIRS[:1]).tables["sweep_prompts"].value[1:]
    assert first_block_batches == [1, 1, 1], "the prompt, its variants, its donor"
    expected = []
    for variant in variants:
        logits = hook_loop.edited_logits(model, PROMPTS[:1], variant, 0, 5, {}, None, None)[-1]
        expected.append(float(logits[20] - logits[21]))
    assert margins.tolist() == pytest.approx(expected, abs=1e-4)


def test_interactions_are_their_definition_and_vanish_where_heads_add(known):
    model = hooked("plain")
    heads = ["0.1", "1.3", "2.0"]
    table = interp.interactions(model, heads=heads, data=PAIRS).table.set_index(["first", "second"])
    variants = {head: Patch(At("z", *map(int, head.split(".")), "final")) for head in heads}
    variants["both"] = [variants["0.1"], variants["2.0"]]
    effects = interp.sweep(model, variants, data=PAIRS).table.set_index("variant").effect
    assert table.interaction["0.1", "2.0"] == pytest.approx(effects["both"] - effects["0.1"] - effects["2.0"], abs=1e-5)

    result = interp.interactions(known[0], shots=handmade.SHOTS, pairs=24, unfiltered=True)
    interacting = result.table.query("rule == 'all' and abs(interaction) > 1e-3")
    assert list(zip(interacting["first"], interacting.second, strict=True)) == [("1.2", "2.0")]
    additive = result.table.query("abs(interaction) <= 1e-3")
    assert not additive.empty
    assert not additive.significant.any()
    oracles.assert_legible(result.figures["interactions"], "single")


def test_a_subspace_is_found_where_the_rule_is_one_direction_and_not_where_it_is_absent():
    model = handmade.build()
    options = {"shots": handmade.SHOTS, "pairs": 32, "steps": 10, "controls": 3}
    there = interp.subspace(model, At("resid_post", 1, positions="final"), **options)
    absent = interp.subspace(model, At("mlp_out", 1, positions="final"), **options)
    flipped = there.table.query("rule == 'all'").set_index("condition").flipped
    assert flipped[["no patch", "learned", "random"]].tolist() == [0, 1, 0]
    assert flipped["untrained, learned"] < 0.3
    weights = there.tables["subspace_basis"].weight.abs()
    assert set(weights.nlargest(2).index) == {handmade.PREDICTED, handmade.PREDICTED + 1}
    assert absent.table.query("condition == 'learned'").flipped.max() == 0
    oracles.assert_legible(there.figures["subspace"], "double")


def test_fitting_improves_on_where_it_starts(dat):
    def effect_after(steps):
        table = interp.subspace(dat, "resid_post:1@query", pairs=32, shots=2, steps=steps, controls=1).table
        return table.query("rule == 'all'").effect.iloc[2]

    start = effect_after(0)
    fitted = effect_after(30)
    assert fitted > start + 1


@pytest.mark.parametrize("hook", ["blocks.1.attn.hook_v", "blocks.0.hook_attn_out", "blocks.1.hook_mlp_out"])
def test_a_circuit_of_every_edge_is_the_whole_model_with_its_hooks(hook):
    model = hooked("gpt2")
    plain = interp.faithfulness(model, edges=named_edges(model), data=PAIRS).table.iloc[0]

    def mean_margin(prompts):
        return -np.mean([model([ids])[0, -1, 20:22].diff().item() for ids in prompts])

    with model.hooks(fwd_hooks=[(hook, lambda x, hook: x * 0.3)]):
        row = interp.faithfulness(model, edges=named_edges(model), data=PAIRS).table.iloc[0]
        of_prompts = mean_margin(PROMPTS)
        of_donors = mean_margin(DONORS)
    assert row.whole != pytest.approx(plain.whole, abs=1e-3)
    assert [row.circuit, row.whole, row["empty"]] == pytest.approx([of_prompts, of_prompts, of_donors], abs=1e-4)


def test_direct_contributions_that_a_hook_has_made_untrue_are_refused(dat):
    with dat.hooks(fwd_hooks=[("blocks.2.attn.hook_z", lambda x, hook: x * 0.5)]):
        interp.route(dat, prompts=4)
    with (
        dat.hooks(fwd_hooks=[("blocks.2.hook_attn_out", lambda x, hook: x * 0.5)]),
        pytest.raises(InterpError, match="do not add up to the margin"),
    ):
        interp.route(dat, prompts=4)


def test_a_circuit_is_the_same_in_every_form_in_which_it_can_be_given(dat, tmp_path, command):
    options = {"shots": 2, "pairs": 8}
    result = interp.circuit(dat, method="integrated", size=12, curve=False, out=tmp_path / "run", **options)
    in_circuit = result.table.query("rule == 'all' and in_circuit")
    listed = list(in_circuit[["sender", "receiver"]].itertuples(index=False))
    expected = interp.faithfulness(dat, edges=listed, **options).table
    assert expected.edges[0] == 12
    assert expected.faithfulness[0] < 0.9, "or every edge would give the same"
    for edges in (result, result.table, tmp_path / "run" / "circuit.csv"):
        pd.testing.assert_frame_equal(interp.faithfulness(dat, edges=edges, **options).table, expected)
    flags = []
    for edge in listed:
        flags += ["--edges", "->".join(edge)]
    assert not command("faithfulness", "--model", "dat-tiny", "--shots", 2, "--pairs", 8, *flags)[0]
    assert interp.open_run("runs/faithfulness").table.circuit[0] == pytest.approx(expected.circuit[0], abs=1e-4)


def test_part_of_a_circuits_table_is_refused_unless_it_says_which_rows_it_means(dat):
    options = {"shots": 2, "pairs": 8}
    table = interp.circuit(dat, size=12, curve=False, **options).table.query("rule == 'all'")
    for part in (table.head(40), table[~table.receiver.str.startswith("symbols")]):
        for analysis in (interp.faithfulness, interp.circuit):
            with pytest.raises(InterpError, match="could mean all of its rows or only the circuit's"):
                analysis(dat, edges=part, **options)
    of_forty = interp.circuit(dat, edges=table.head(40)[["sender", "receiver"]], size=5, method="gradient", **options)
    for edges, count in ((table, 12), (table.head(40).query("in_circuit"), 12), (table.head(7), 7), (of_forty, 5)):
        assert interp.faithfulness(dat, edges=edges, **options).table.edges[0] == count
    assert len(of_forty.table.query("rule == 'all'")) == 40


def test_a_circuit_in_mibs_json_is_read_as_it_is(tmp_path):
    chosen = {"input->a0.h1<v>": True, "a0.h1->m1": True, "m1->logits": True, "input->logits": False}
    circuit = {"cfg": {"n_layers": 3}, "nodes": {"input": {"in_graph": True}, "m1": {"in_graph": True}}}
    circuit["edges"] = {name: {"score": 0.5, "in_graph": inside} for name, inside in chosen.items()}
    (tmp_path / "circuit.json").write_text(json.dumps(circuit))
    kept = {("embed", "0.1.v"), ("0.1", "mlp1"), ("mlp1", "logits")}
    ours = interp.faithfulness(hooked("gpt2"), edges=kept, data=PAIRS).table
    theirs = interp.faithfulness(hooked("gpt2"), edges=tmp_path / "circuit.json", data=PAIRS).table
    pd.testing.assert_frame_equal(theirs, ours)
    assert theirs.edges[0] == 3


def test_all_unequal_pairs_are_counted_and_listed():
    data = pd.concat([PAIRS, PAIRS.assign(donor=PAIRS.donor.str[1:])])
    with pytest.raises(InterpError, match=r"An edge needs .* 3 of 6 rows .*row 3 \(5 and 4 tokens\), row 4 .*row 5"):
        interp.circuit(hooked("plain"), data=data)


def test_learning_finds_the_hand_built_circuit_from_a_ranking_that_hides_it(known, monkeypatch):
    model, exact = known
    truth = edges_in(exact.table.query("rule == 'all' and rank <= 4"))
    learn = edge_choice.learn_scores

    def from_a_poor_start(experiment, graph, fitting, checking, metric, start, size, steps):
        start = np.where(np.abs(start) > 1e-3, 1.0, np.random.default_rng(0).uniform(0, 0.5, len(start)))
        start[np.flatnonzero(start == 1)[0]] = 0.4  # one needed edge starts far outside
        return learn(experiment, graph, fitting, checking, metric, start, size, steps)

    monkeypatch.setattr(edge_choice, "learn_scores", from_a_poor_start)
    options = {"shots": handmade.SHOTS, "pairs": 18, "size": 4, "unfiltered": True, "method": "learned", "curve": False}

    def learned_edges(steps):
        table = interp.circuit(model, steps=steps, **options).table
        return edges_in(table.query("rule == 'all' and in_circuit"))

    before = learned_edges(1)
    after = learned_edges(60)
    assert before != truth == after


def test_a_learned_circuit_is_scored_on_pairs_that_it_never_saw(dat, monkeypatch, tmp_path):
    seen = set()
    scored = set()
    learn = edge_choice.learn_scores
    run = circuit_curves.sweep

    def record_learning(experiment, graph, fitting, checking, *more):
        seen.update(pair.cluster for pair in (*fitting, *checking))
        return learn(experiment, graph, fitting, checking, *more)

    def record_scoring(experiment, pairs, *more):
        scored.update(pair.cluster for pair in pairs)
        return run(experiment, pairs, *more)

    monkeypatch.setattr(edge_choice, "learn_scores", record_learning)
    monkeypatch.setattr(circuit_curves, "sweep", record_scoring)
    result = interp.circuit(dat, method="learned", shots=2, pairs=36, size=20, steps=60)
    assert len(seen) == 12
    assert len(scored) == 6
    assert seen.isdisjoint(scored)
    table = result.table.query("rule == 'all'")
    assert table.in_circuit.tolist() == (table.method == "exact").tolist() == (table["rank"] <= 20).tolist()
    assert table.score.abs().is_monotonic_decreasing
    assert table.receiver[table.in_circuit].str.startswith("relations").any()

    of_heads = table[~table.receiver.str.startswith(("relations", "symbols"))]
    mib = json.loads(graphs.to_mib({**result.tables, "circuit": of_heads}, None))
    assert max(edge["score"] for edge in mib["edges"].values()) == of_heads.score.max()


def test_the_slopes_that_teach_a_circuit_are_those_of_its_kl():
    model = hooked("plain", torch.float64)
    rng = np.random.default_rng(0)
    graph = Graph(model)
    edges = named_edges(model)
    inside = rng.random(len(edges)) < 0.6
    pair = with_differing(Prompt(tuple(PROMPTS[0]), donor=Prompt(tuple(DONORS[0]))))
    shard = [pair], np.flatnonzero(inside).tolist()
    find_slopes = functools.partial(learning._slopes, links=np.array(graph.links), metrics=[KL], gap=1)
    (slopes,) = Experiment.alone(model).map(find_slopes, [shard], "")
    senders, receivers = np.array(graph.links).T

    def loss(kept):
        _, cache = model.run_with_cache([DONORS[0]])
        donated = {site: site.to_units(cache[site.name]) for site in (*sender_sites(model), *input_sites(model))}
        shares = torch.zeros(graph.shape, dtype=torch.float64)
        shares[receivers, senders] = torch.from_numpy(kept)
        output = model.residual(torch.tensor([PROMPTS[0]]), circuit_tap(model, graph, shares, donated))
        circuit = model.to_logits(output)[0, -1].log_softmax(-1)
        whole = model([PROMPTS[0]])[0, -1].log_softmax(-1)
        kl = (whole.exp() * (whole - circuit)).sum()
        return float((kl + 0.05).log().detach())

    steepest = slopes.abs().topk(4).indices.tolist()
    for number in (*steepest, *rng.choice(len(edges), 8)):
        nudged = inside + 1e-5 * (np.arange(len(edges)) == number)
        assert float(slopes[number]) == pytest.approx((loss(nudged) - loss(inside * 1.0)) / 1e-5, abs=1e-4)


def test_mibs_areas_kl_and_random_edges_are_their_definitions(known):
    _, result = known
    summary = result.tables["circuit_summary"]
    mib = result.tables["circuit_mib"].query("rule == 'all'")
    curve = result.tables["circuit_faithfulness"].query("rule == 'all'").set_index("edges")
    # The four edges are all needed, so faithfulness steps from 0 to 1 between two of MIB's sizes.
    assert mib.faithfulness.tolist() == pytest.approx((mib.edges >= 4).astype(float).tolist(), abs=1e-3)
    step = (mib.share[mib.edges < 4].max() + mib.share[mib.edges >= 4].min()) / 2
    assert (summary.cmd.item(), summary.cpr.item()) == pytest.approx((step - 0.001, 1 - step), abs=1e-3)
    assert curve.kl[2] > 0.1
    assert curve.kl[4] < 1e-4
    assert curve.random[[4, curve.index[-1]]].tolist() == pytest.approx([0, 1], abs=1e-3)

    model = hooked("plain")
    whole = model([PROMPTS[0]])[0, -1].log_softmax(-1).detach()
    empty = model([DONORS[0]])[0, -1].log_softmax(-1).detach()
    kl = interp.faithfulness(model, edges=[], data=PAIRS[:1]).table.kl.item()
    assert kl == pytest.approx(float((whole.exp() * (whole - empty)).sum()), abs=1e-5)


@pytest.mark.parametrize("metric", ["probability", "kl", "loss", lambda logits, rows: logits[:, 3]])
def test_learning_takes_any_metric_that_has_a_gradient(metric):
    table = interp.circuit(hooked("plain"), data=PAIRS, method="learned", metric=metric, steps=2, curve=False).table
    assert not table.empty
    assert (table.score.abs() > 0).all()


@pytest.mark.parametrize("options", [{"steps": 5}, {"method": "learned", "greedy": True}])
def test_an_option_of_another_method_is_refused(dat, options):
    with pytest.raises(InterpError, match="has no effect with the method"):
        interp.circuit(dat, **options)
