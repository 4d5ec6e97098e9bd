"""Paths, generation and the measures of relations, against plain hooks and hand calculation."""

from pathlib import Path

import numpy as np
import oracles
import pytest
import scipy.stats
import torch
from conftest import slow_except
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

import interp
from interp import Head, InterpError, stats
from interp.analyses.pairs import patch_of
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt, single
from interp.edits import At, Scale
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

DONOR = oracles.random_tokens(2, 8)
RECIPIENT = oracles.random_tokens(2, 8, seed=1)
PATCHES = [
    Prompt(tuple(recipient), single(1), single(2), donor=Prompt(tuple(donor)))
    for donor, recipient in zip(DONOR.tolist(), RECIPIENT.tolist(), strict=True)
]
KINDS = ["plain", "post-norm", "softmax relations", "disrca", "positional symbols", "llama", "neox"]


def hooked(name):
    return interp.load(oracles.build(name), device="cpu")


def effect(model, hooks):
    return oracles.margins(model.run_with_hooks(RECIPIENT, fwd_hooks=hooks) - model(RECIPIENT), 1, 2)


def copy_from(cache, name, positions, unit):
    index = (slice(None), positions, unit)

    def write(x, hook):
        x[index] = cache[name][index]

    return name, write


@pytest.mark.parametrize("kind", slow_except(KINDS, "plain", "llama"))
@pytest.mark.parametrize("positions", [[-1], [1, 4], list(range(8))])
@pytest.mark.parametrize("to", ["q", "k", "v", "logits"])
@torch.no_grad()
def test_path_patching_equals_the_three_runs_of_its_definition(kind, positions, to):
    model = hooked(kind)
    ends = (Head(1, 0), Head(2, 3))
    _, donor = model.run_with_cache(DONOR)
    _, clean = model.run_with_cache(RECIPIENT)
    senders = [Head(0, 2), Head(1, 1), Head(0, 0)]
    if to == "logits":  # no other receiver comes after the last layer's heads
        senders.append(Head(2, 1))
    expected = []
    for layer, head in senders:
        frozen = [(lambda name: name.endswith("hook_z"), lambda z, hook: clean[hook.name].clone())]
        frozen.append(copy_from(donor, f"blocks.{layer}.attn.hook_z", positions, head))
        with model.hooks(fwd_hooks=frozen):
            _, arrived = model.run_with_cache(RECIPIENT)
        received = [copy_from(arrived, f"blocks.{end.layer}.attn.hook_{to}", slice(None), end.index) for end in ends]
        expected.append(effect(model, frozen if to == "logits" else received))
    receivers = to if to == "logits" else [At(to, *end) for end in ends]
    variants = [patch_of([sender], tuple(positions), receivers) for sender in senders]
    swept = sweep(Experiment.alone(model), Dataset(PATCHES), variants)
    assert_close(torch.tensor(swept.effects).float(), torch.stack(expected, dim=1), atol=1e-4, rtol=0)


def test_paths_into_the_name_movers_queries_find_the_s_inhibition_heads(gpt2):
    file = Path(__file__).parents[1] / "analyses" / "indirect-object.csv"
    top = interp.paths(gpt2, receivers="9.6,9.9,10.0", site="q", data=file).table.nlargest(4, "effect")
    top_heads = {f"{layer}.{head}" for layer, head in zip(top.layer, top["head"], strict=True)}
    assert top_heads == {"7.3", "7.9", "8.6", "8.10"}
    assert (top.effect > 0.15).all()
    assert top.significant.any()


def test_terms_are_numbered_as_their_heads(dat):
    z = interp.patch(dat, site="z", stage="abstraction", pairs=12).table.set_index(["layer", "head"])
    relation = interp.patch(dat, site="z_relation", stage="abstraction", pairs=12).table.set_index(["layer", "head"])
    assert set(relation.index.get_level_values("head")) == {4, 5, 6, 7}
    assert relation.effect.idxmax() == z.effect.idxmax() == (0, 4)
    with pytest.raises(InterpError, match="has no site 'relations'"):
        interp.patch("transformer-tiny", site="relations")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generation_matches_transformers_with_and_without_an_ablation(name):
    module = oracles.build(name)
    model = interp.load(module, device="cpu")

    def theirs():
        return module.generate(
            DONOR, attention_mask=torch.ones_like(DONOR), max_new_tokens=12, do_sample=False, eos_token_id=None
        )[:, 8:]

    plain = theirs()
    assert torch.equal(interp.generate(model, DONOR, max_new_tokens=12), plain)
    out = module.transformer.h[0].attn.c_proj if name == "gpt2" else module.model.layers[0].self_attn.o_proj
    for positions, start in (
        ("all", 0),
        (["final", "continuation"], -1),
    ):  # with a cache, each step after the first has one position

        def scale_head_1(_, inputs, start=start):
            inputs[0][:, start:, 8:16].mul_(-9)

        with out.register_forward_pre_hook(scale_head_1):
            edited = theirs()
        assert not torch.equal(edited, plain)
        scaled = Scale(At("z", 0, 1, positions), -9)
        assert torch.equal(interp.generate(model, DONOR, max_new_tokens=12, edits=scaled), edited)


def test_attached_hooks_hold_during_generation(dat):
    prompt = "la^li^la\nbo^bu^"
    assert interp.generate(dat, prompt, max_new_tokens=2) == "bo\n"
    other_rule = dat.run_with_cache("li^la^la\nbo^bu^")[1]["resid_pre", 1]

    def swap_the_example(x, hook):
        x[:, :6] = other_rule[:, :6]

    with dat.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", swap_the_example)]):
        assert interp.generate(dat, prompt, max_new_tokens=2) == "bu\n"
    samples = [interp.generate(dat, "la^", max_new_tokens=8, temperature=5, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]


@torch.no_grad()
def test_the_measures_of_relations_by_hand(dat):
    texts = ["la^li^la\nbo^bu^bu\nla^", "ka^ka^"]
    tables = interp.relations(dat, text=texts).tables
    _, cache = dat.run_with_cache(texts[0])
    relation = cache["blocks.1.attn.hook_relations"][0, :, :, 2].numpy()
    scores = cache["attn_scores", 1][0, 5].numpy()
    tokens = dat.to_str_tokens(texts[0])
    query, key = np.tril_indices(14, -1)
    row = tables["relations_prompts"].query("layer == 1 and relation == 2")
    symmetry = np.corrcoef(relation[query, key], relation[key, query])[0, 1]
    assert row.symmetry.iloc[0] == pytest.approx(symmetry, abs=1e-4)
    words = [(i, j) for i, j in zip(query, key, strict=True) if tokens[i].isalpha() and tokens[j].isalpha()]
    area = roc_auc_score([tokens[i] == tokens[j] for i, j in words], [relation[pair] for pair in words])
    assert row.same_different.iloc[0] == pytest.approx(2 * area - 1, abs=1e-4)
    assert np.isnan(row.same_different.iloc[1]), "the second text has no two different words"

    def centred_rows(matrix):
        visible_rows = [matrix[position, : position + 1] for position in range(14)]
        return np.concatenate([visible - visible.mean() for visible in visible_rows])

    correlation = np.corrcoef(centred_rows(relation), centred_rows(scores))[0, 1]
    attention = interp.relations(dat, text=texts[0]).tables["relations_attention"]
    alone = attention.query("layer == 1 and relation == 2 and head == 5")
    assert alone.correlation.item() == pytest.approx(correlation, abs=1e-4)
    weights = dat.blocks[1].attn.relations
    form = weights.q.weight[16:24].T @ weights.k.weight[16:24]
    expected = torch.cosine_similarity(form.flatten(), form.T.flatten(), dim=0).item()
    weight_symmetry = tables["relations"].query("layer == 1 and relation == 2").weight_symmetry.item()
    assert weight_symmetry == pytest.approx(expected, abs=1e-5)


def test_symmetric_relations_score_one_and_symbols_are_the_retrievers(dat):
    module = oracles.build("symmetric", vocab_size=67)
    tables = interp.relations(interp.load(module, tokenizer=dat.tokenizer), prompts=3).tables
    assert tables["relations"][["symmetry", "weight_symmetry"]].to_numpy() == pytest.approx(1, abs=1e-5)
    retriever = module.layers.symbol_retrievers[0]
    rows = tables["symbols"].query("layer == 0 and symbol_head == 1")
    queries = retriever.q_proj(module.layers.token_embedder(torch.tensor(rows.token_id.tolist())))
    assert list(rows.symbol) == (queries[:, 16:] @ retriever.template_features[:, 16:].T).argmax(-1).tolist()
    assert rows.n.sum() == 6 * 28


def test_similarity_is_pearsons_r_with_a_jackknife_over_sets():
    rng = np.random.default_rng(0)
    sets = np.repeat(range(6), 4)
    vectors = rng.normal(size=(24, 5))
    labels = np.tile([0, 0, 1, 1], 6)
    similarity = vectors @ vectors.T
    same_label = np.equal.outer(labels, labels).astype(float)

    def pearson_r(rows):
        lower = np.tril_indices(rows.sum(), -1)
        return scipy.stats.pearsonr(similarity[rows][:, rows][lower], same_label[rows][:, rows][lower]).statistic

    estimate = stats.matrix_correlation(similarity, same_label, sets)
    assert estimate.value == pytest.approx(pearson_r(sets >= 0))
    jackknife = [pearson_r(sets != left_out) for left_out in range(6)]
    assert estimate.error == pytest.approx(np.sqrt(5 * np.var(jackknife)), rel=0.1)


@pytest.mark.parametrize("bos", [False, True])
def test_prefix_matching_scores_a_planted_induction_pattern(dat, bos):
    def look_after_the_earlier_copy(pattern, hook):
        if pattern.shape[-1] >= 50:
            pattern[:, 3] = torch.eye(pattern.shape[-1]).roll(-24, dims=1)

    with dat.hooks(fwd_hooks=[("blocks.1.attn.hook_pattern", look_after_the_earlier_copy)]):
        scores = interp.signatures(dat, prompts=3, pairs=0, bos=bos).table.set_index(["layer", "head"]).prefix_matching
    assert scores[1, 3] == 1 > 0.5 > scores.drop((1, 3)).max()


@pytest.mark.slow
def test_a_study_file_names_further_analyses(tmp_path):
    (tmp_path / "study.toml").write_text("""
        models = ["dat-tiny-early", "transformer-tiny-early"]
        shots = 2
        prompts = 20
        pairs = 12
        controls = 1
        analyses = ["signatures", "probe", "relations", "paths", {name = "rescue", controls = 2},
                    {name = "patch", site = "mlp"}, {name = "patch", site = "relations"}]
    """)
    result = interp.study(tmp_path / "study.toml", out=tmp_path / "out")
    assert result.tables["patching"].groupby("model").site.nunique().tolist() == [2, 1]
    assert any("transformer-tiny-early: relations is left out" in note for note in result.manifest["notes"])
    page = (tmp_path / "out" / "report.html").read_text()
    reopened = interp.open_run(tmp_path / "out")
    for name in "signatures similarity cumulative rivals probes relations symbols paths rescue patching".split():
        assert f'id="{name}"' in page
        for width in ("single", "double"):
            oracles.assert_legible(reopened.figures[name], width)
    (tmp_path / "study.toml").write_text("analyses = [{name = 'patch', sight = 'q'}]")
    with pytest.raises(InterpError, match=r"no option 'sight'. Did you mean 'site'"):
        interp.study(tmp_path / "study.toml")


@pytest.mark.parametrize(
    ("arguments", "table", "columns"),
    [
        (
            "signatures --shots 2 --prompts 4 --pairs 0 --at third_item",
            "signatures",
            "rsa_variable rsa_token prefix_matching",
        ),
        ("patch --site resid --positions=-2,-1 --pairs 4", "patching", "position token effect"),
        ("paths --receivers 2.0,2.1 --site k --pairs 4", "paths", "to head effect"),
        ("probe --prompts 10 --pairs 4 --positions third_items", "probes", "variable measure accuracy"),
        ("rescue --prompts 20 --heads 2.0 --controls 1", "rescue", "method repaired"),
        ("relations --text la^li^la --text bo^bu^bo", "relations", "symmetry same_different"),
    ],
)
def test_each_command_writes_its_table(command, tmp_path, arguments, table, columns):
    code, printed = command(*arguments.split(), "--model", "dat-tiny-early", "--out", "o")
    assert code == 0
    assert "dat-tiny-early" in printed.out
    assert {"model", "layer", *columns.split()} <= set(interp.open_run(tmp_path / "o").tables[table])


def test_relations_that_stand_in_for_each_other_show_in_their_layer_as_a_whole():
    result = interp.patch("dat-abstract", site="relations", stage="abstraction", pairs=12)
    first = result.table.query("layer == 0")
    assert first.effect_normalised.abs().max() < 0.1
    assert first.layer_effect_normalised.iloc[0] > 0.8
    assert result.figure().panels[0].x_ticks[-1] == "all"
