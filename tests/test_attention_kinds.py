"""The further kinds of attention against their definitions, and the measurements that go with them."""

import numpy as np
import oracles
import pytest
import torch
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.models.config import ModelConfig
from interp.models.devices import accelerators
from interp.studies.binding import retrieval_check
from interp.training import scenes

DONOR = oracles.random_tokens(3, 9)
RECIPIENT = oracles.random_tokens(3, 9, seed=1)
TARGET = [1, 2, 3]
ANSWER = [4, 5, 6]
KINDS = {
    "gfsa": {"graph_filter": {"order": 4}, "positions": "rotary"},
    "gfsa, even": {"graph_filter": {"layers": "even"}},
    "role-filler": {"role_filler": {"roles": 2}, "positions": "rotary"},
    "role-filler, learned": {"role_filler": {"roles": 4, "learned": True, "temperature": 0.5}},
    "tied": {"tie_query_key": True, "positions": "rotary"},
    "identity": {"identity_terms": True, "positions": "rotary"},
}


def build(kind):
    shape = {"d_vocab": oracles.VOCAB, "d_model": 32, "d_mlp": 48, "n_layers": 3, "n_ctx": 300}
    config = ModelConfig(**shape, sensory={"n_heads": 4}, **KINDS[kind])
    return oracles.randomised(interp.HookedModel(config))


def test_the_filter_is_its_formula():
    model = build("gfsa")
    logits, cache = model.run_with_cache(DONOR)
    coefficients = model.blocks[1].attn.filter
    w0 = coefficients.w0.detach()[:, None, None]
    w1 = coefficients.w1.detach()[:, None, None]
    high = coefficients.wK.detach()[:, None, None]
    pattern = cache["pattern", 1]
    filtered = w0 * torch.eye(9) + w1 * pattern + high * (pattern + 3 * (pattern @ pattern - pattern))
    assert_close(cache["blocks.1.attn.hook_filter"], filtered)
    assert_close(cache["z", 1], torch.einsum("bhqk,bkhd->bqhd", filtered, cache["v", 1]))
    assert_close(model(DONOR), logits)
    assert [block.attn.filter is not None for block in build("gfsa, even").blocks] == [True, False, True]


def test_a_role_filler_head_matches_extracts_and_rebinds():
    model = build("role-filler, learned")
    _, cache = model.run_with_cache(DONOR)
    stream = model.blocks[0].attn.sensory
    roles = stream.role(torch.eye(4)[:, None].expand(4, 4, 4)).detach()  # [role, head, width]
    assert_close(torch.einsum("rhs,ths->hrt", roles, roles), torch.eye(4).expand(4, 4, 4))
    match, target, output = (
        torch.einsum("bqhr,rhs->bqhs", cache[f"blocks.0.attn.hook_role_{name}"], roles)
        for name in ("match", "target", "output")
    )
    objects = cache["k", 0].unflatten(-1, (4, 2))
    filler = stream.fillers(model.blocks[0].ln1(cache["resid_pre", 0]))
    scores = torch.einsum("bqhs,bqhf,bkhsf->bhqk", match, filler, objects) / 0.5
    assert_close(cache["attn_scores", 0], scores)
    extracted = torch.einsum("bhqk,bkhsf,bqhs->bqhf", cache["pattern", 0], objects, target)
    assert_close(cache["z", 0], torch.einsum("bqhs,bqhf->bqhsf", output, extracted).flatten(-2))


def rotated(vectors):
    """Rotate adjacent pairs of coordinates of `vectors`, [batch, pos, head, 8], by the usual angles."""
    angles = torch.arange(vectors.shape[1])[:, None, None] * 10000 ** (-torch.arange(4) / 4)
    even = vectors[..., 0::2]
    odd = vectors[..., 1::2]
    new_even = even * angles.cos() - odd * angles.sin()
    new_odd = even * angles.sin() + odd * angles.cos()
    return torch.stack([new_even, new_odd], -1).flatten(-2)


@torch.no_grad()
def test_identity_terms_are_their_formula():
    model = build("identity")
    _, cache = model.run_with_cache(DONOR)
    stream = model.blocks[1].attn.sensory
    normed = model.blocks[1].ln1(cache["resid_pre", 1])
    score_gain = stream.q.gain
    output_gain = stream.out.gain
    assert torch.cat([score_gain, output_gain]).abs().min() > 0

    def project(projection):
        return (normed @ projection.learned_weight.T).unflatten(-1, (4, 8))

    q, k, v = map(project, (stream.q, stream.k, stream.v))
    learned_scores = torch.einsum("bqhd,bkhd->bhqk", rotated(q), rotated(k))
    identity_scores = score_gain[:, None, None] * (normed @ normed.mT)[:, None]
    causal_mask = torch.full((9, 9), -torch.inf).triu(1)
    pattern = ((learned_scores + identity_scores) / 8**0.5 + causal_mask).softmax(-1)
    learned_output = torch.einsum("bhqk,bkhd->bqhd", pattern, v).flatten(-2) @ stream.out.learned_weight.T
    identity_output = torch.einsum("h,bhqk,bkd->bqd", output_gain, pattern, normed)
    assert_close(cache["attn_out", 1], learned_output + identity_output, atol=1e-4, rtol=0)


@torch.no_grad()
def test_tied_queries_and_keys_are_one_matrix():
    model = build("tied")
    cache = model.run_with_cache(DONOR)[1]
    assert torch.equal(cache["q", 1], cache["k", 1])
    plain = interp.HookedModel(model.cfg.model_copy(update={"tie_query_key": False}))
    assert plain.n_parameters - model.n_parameters == 3 * 32 * 32


@pytest.mark.parametrize("kind", ["tied", "identity"])
def test_a_baseline_is_saved_whole_and_refuses_what_it_cannot_go_with(kind, tmp_path):
    model = build(kind)
    reloaded = interp.load(model.save(tmp_path / "model"))
    assert torch.equal(reloaded(DONOR), model(DONOR))
    with pytest.raises(InterpError, match="cannot go with n_kv_heads"):
        ModelConfig.parse(model.cfg.model_dump() | {"sensory": {"n_heads": 4, "n_kv_heads": 2}}, "here")


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_patching_equals_a_hook_loop(kind):
    model = build(kind)
    for length, positions in ((9, [0, 6]), (290, [150, 289])):
        donor = oracles.random_tokens(3, length)
        recipient = oracles.random_tokens(3, length, seed=1)
        effects = interp.patch_heads(model, donor, recipient, positions, target=TARGET, answer=ANSWER)
        expected = oracles.patch_by_loop(model, donor, recipient, positions, TARGET, ANSWER)
        assert_close(effects, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layers", ["all", "even"])
def test_a_filter_leaves_gpt2s_logits_as_they_were(gpt2, layers):
    filtered = interp.add_graph_filter(gpt2, layers=layers)
    text = "When Mary and John went to the store"
    assert_close(filtered(text), gpt2(text), atol=1e-4, rtol=0)
    n_trained = sum(parameter.numel() for parameter in filtered.parameters() if parameter.requires_grad)
    assert n_trained == (144 if layers == "all" else 72)
    assert gpt2.cfg.graph_filter is None


def test_a_retrofit_trains_the_coefficients_alone_and_reports_the_saved_models_perplexity(tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path))
    source = interp.load("transformer-tiny-early", device="cpu")
    rng = np.random.default_rng(0)
    text = "".join(f"{a}^{b}^{a}\n" for a, b in rng.choice(["ba", "di", "fo", "ku"], (400, 2)))
    (tmp_path / "a.txt").write_text(text)
    row = interp.retrofit(source, tmp_path / "a.txt", steps=10, length=30, out=tmp_path / "run").table.iloc[0]
    tuned = interp.load(tmp_path / "run", device="cpu")
    ids = source.to_tokens(text[-180:])[0]
    windows = torch.cat([ids, torch.tensor([source.tokenizer.eos_token_id])]).unfold(0, 31, 30)
    for model, reported in ((source, row.perplexity_before), (tuned, row.perplexity_after)):
        logits = model(windows[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        assert reported == pytest.approx(loss.exp().item(), rel=1e-4)
    assert row.ratio < 1
    assert all(torch.equal(tuned.state_dict()[name], weight) for name, weight in source.state_dict().items())
    with pytest.raises(InterpError, match="needs ordinary attention"):
        interp.add_graph_filter("dat-tiny")


def test_smoothing_measures_what_is_planted(dat):
    text = "la^li^la\nbo^bu^bo\nka^mi^"
    with dat.hooks(
        fwd_hooks=[
            ("blocks.0.attn.hook_pattern", lambda x, hook: torch.eye(16).expand_as(x)),
            ("blocks.1.attn.hook_pattern", lambda x, hook: torch.full_like(x, 1 / 16)),
            ("blocks.2.hook_resid_post", lambda x, hook: x[:, :1].expand_as(x)),
        ]
    ):
        result = interp.smoothing(dat, text=text)
        _, cache = dat.run_with_cache(text)
    residual = cache["resid_post", 0][0]
    gains = result.tables["smoothing_response"].pivot(index="layer", columns="frequency", values="gain").to_numpy()
    assert gains[:2] == pytest.approx(np.array([[1] * 9, [1] + [0] * 8]), abs=1e-5)
    cosines = torch.cosine_similarity(residual[:, None], residual[None], dim=-1)[~torch.eye(16, dtype=torch.bool)]
    assert result.table.similarity[[0, 2]].tolist() == pytest.approx([cosines.mean().item(), 1], abs=1e-5)
    spectrum = result.tables["smoothing_spectrum"].query("layer == 2").value
    assert spectrum.tolist() == pytest.approx([1] + [0] * 15, abs=1e-5)
    of_two_models = interp.smoothing([dat, "transformer-tiny"], prompts=4)
    oracles.assert_legible(of_two_models.figures["smoothing"], "double")


def test_retrieval_needs_the_role():
    row = retrieval_check(seed=1)
    assert row["contraction_error"] < 1e-14
    assert row["accuracy_role_filler_low"] > 0.95 > 0.7 > row["accuracy_dense_high"]


@pytest.mark.parametrize("held_out", [False, True])
def test_a_scenes_question_has_one_answer_and_new_combinations_are_kept_for_the_test(held_out):
    drawn, answers = scenes.draw_scenes(200, torch.Generator().manual_seed(0), held_out)
    assert len(drawn) == 200
    for scene, answer in zip(drawn, answers, strict=True):
        objects = scene[:-1].nonzero()[:, 1].view(6, 3)
        filler, match, target = scene[-1].nonzero()[:, 0]
        asked = objects[:, match - 24] == filler
        assert objects[asked, target - 27].tolist() == [answer]
        assert torch.equal(scenes.is_held_out(objects), asked & held_out)


def test_the_coloured_shape_test_matches_its_models_and_scores_each_prediction(command, tmp_path):
    assert command("binding", "--seeds", 2, "--steps", 3, "--out", "run")[0] == 0
    result = interp.open_run(tmp_path / "run")
    models = result.tables["binding_models"]
    assert models.parameters.max() < 1.02 * models.parameters.min()
    assert models.flops_per_token.max() < 1.15 * models.flops_per_token.min()
    mean = models.groupby("architecture").mean()
    gain = mean.loc["role-filler"] - mean.loc[["dense", "mlp"]]
    expected = [*gain.accuracy_held_out, *gain.accuracy_seen, mean.entropy_gap["role-filler"]]
    assert result.table.difference.tolist() == pytest.approx(expected, abs=1e-6)
    assert not result.table.met.any(), "two seeds can show nothing, whatever their mean"
    oracles.assert_legible(result.figures["binding"], "double")


@pytest.mark.skipif(not accelerators(), reason="no GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_patches_as_the_cpu_does(kind):
    on_gpu, on_cpu = (
        interp.patch_heads(build(kind).to(device), DONOR, RECIPIENT, [2, 8], target=TARGET, answer=ANSWER)
        for device in (accelerators()[0], "cpu")
    )
    assert_close(on_gpu, on_cpu, atol=1e-3, rtol=0)


def test_a_filter_gives_the_same_after_a_remembered_prefix():
    model = build("gfsa")
    prompts = [(1, 2, 3, 6, 7), (9, 8, 3, 4, 5)]
    engine = Engine(model, reuse=2**24)
    for batch in ([(1, 2, 3, 4, 5)], prompts):
        logits = engine.measure(list(map(Prompt, batch)), lambda residual, *_: model.read_logits(residual))
    assert_close(logits, model(prompts)[:, -1], atol=1e-4, rtol=0)
