"""Every hook can be read and written, and a mistake with one is never silent."""

import oracles
import pytest
import torch
from torch.testing import assert_close
from transformer_lens import patching

import interp
from interp import InterpError

TOKENS = oracles.random_tokens(2, 7)
OTHER = oracles.random_tokens(2, 7, seed=1)
KINDS = [
    "gpt2",
    "plain",
    "grouped",
    "positional symbols",
    "relative symbols",
    "rca",
    "disrca",
    "post-norm",
    "no relational heads",
    "llama",
    "neox",
    "gemma2",
    "olmo2",
]


def hooked(name, **changes):
    return interp.load(oracles.build(name, **changes), device="cpu")


def test_names_and_shapes():
    _, cache = hooked("grouped").run_with_cache(TOKENS)
    shapes = {
        name.removeprefix("blocks.1."): tuple(activation.shape)
        for name, activation in cache.items()
        if name.startswith("blocks.1.")
    }
    residual = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_in", "mlp_normed", "mlp_out", "symbols")
    assert shapes == {
        **{f"hook_{name}": (2, 7, 32) for name in residual},
        **{f"attn.hook_{name}": (2, 7, 8, 4) for name in (*"qkvz", "rot_q", "rot_k")},
        **{f"attn.hook_{name}": (2, 8, 7, 7) for name in ("attn_scores", "pattern")},
        **{f"attn.hook_z_{name}": (2, 7, 4, 4) for name in ("relation", "symbol")},
        **{f"attn.hook_relation_{name}": (2, 7, 4, 4) for name in "qk"},
        "attn.hook_relations": (2, 7, 7, 4),
        "attn.hook_result": (2, 7, 8, 32),
        **{f"mlp.hook_{name}": (2, 7, 48) for name in ("pre", "post")},
        **{f"{norm}.hook_scale": (2, 7, 1) for norm in ("ln1", "ln2")},
        **{f"{norm}.hook_normalized": (2, 7, 32) for norm in ("ln1", "ln2")},
    }
    outside = {name for name in cache if not name.startswith("blocks.")}
    assert outside == {"hook_embed", "ln_final.hook_scale", "ln_final.hook_normalized"}
    assert cache["relations", 1] is cache["relations", -2] is cache["blocks.1.attn.hook_relations"]
    assert_close(cache["blocks.1.attn.hook_z_relation"] + cache["blocks.1.attn.hook_z_symbol"], cache["z", 1][:, :, 4:])
    assert torch.equal(cache.tokens, TOKENS)
    _, relative = hooked("relative symbols").run_with_cache(TOKENS)
    assert relative["blocks.0.hook_symbols"].shape == (7, 7, 32)


def test_queries_and_keys_are_read_before_rotation():
    _, cache = hooked("plain").run_with_cache([3, 3, 3])
    for name in "qk":
        assert_close(cache[name, 0][0, 0], cache[name, 0][0, 2])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_at_any_hook_changes_the_logits_and_nothing_before_it(kind, in_place):
    model = hooked(kind, **{oracles.depth_key(kind): 2})
    baseline, clean = model.run_with_cache(TOKENS)
    order = list(clean.keys())
    assert order
    assert set(order) == set(model.hook_dict)

    def disturb(x, hook):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        if hook.name.endswith("scale"):
            noise = noise.abs()  # a divisor near zero would magnify rounding
        if not in_place:
            return x + noise
        x += noise

    for index, name in enumerate(order):
        if name.startswith("blocks.1."):
            continue
        with model.hooks(fwd_hooks=[(name, disturb)]):
            logits, cache = model.run_with_cache(TOKENS)
            alone = model(TOKENS)
        assert (logits - baseline).abs().max() > 1e-3, name
        assert_close(model.run_with_hooks(TOKENS, fwd_hooks=[(name, disturb)]), alone)
        assert_close(alone, logits, atol=1e-4, rtol=0)
        assert all(torch.equal(cache[earlier], clean[earlier]) for earlier in order[:index]), name
    assert_close(model.run_with_cache(TOKENS)[0], baseline, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "plain", "post-norm"])
@pytest.mark.parametrize("site", ["hook_resid_pre", "hook_resid_mid", "hook_resid_post"])
def test_patching_a_whole_residual_site_restores_the_donor(kind, site):
    model = hooked(kind)
    name = f"blocks.1.{site}"
    donor, cache = model.run_with_cache(OTHER)
    assert_close(model.run_with_hooks(TOKENS, fwd_hooks=[(name, lambda x, h: cache[name])]), donor)


def test_scores_are_edited_before_the_mask():
    model = hooked("plain")
    with model.hooks(fwd_hooks=[("blocks.0.attn.hook_attn_scores", lambda x, hook: 0 * x)]):
        _, cache = model.run_with_cache(TOKENS)
    assert_close(cache["pattern", 0][0, 3], torch.ones(7, 7).tril() / torch.arange(1, 8)[:, None])


def test_no_hook_stays_after_an_exception():
    model = hooked("plain")
    baseline = model(TOKENS)
    zero = ("blocks.0.attn.hook_z", lambda x, hook: 0 * x)
    for failing in (("blocks.1.attn.hook_z", lambda x, hook: 1 / 0), ("no.such.hook", zero[1])):
        with pytest.raises((ZeroDivisionError, InterpError)):
            model.run_with_hooks(TOKENS, fwd_hooks=[zero, failing])
        assert not model.is_hooked
        assert torch.equal(model(TOKENS), baseline)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("blocks.0.attn.hook_patern", r"Did you mean 'blocks\.0\.attn\.hook_pattern'"),
        ("blocks.0.attn.hook_relations", "no hook named"),
        (["blocks.0.hook_resid_pre", "blocks.9.hook_resid_pre"], r"blocks\.9"),
        (lambda name: "nothing" in name, "matched no hook"),
    ],
)
def test_a_name_that_matches_nothing_is_an_error(names, message):
    model = hooked("gpt2")
    for use in (
        lambda: model.run_with_cache(TOKENS, names_filter=names),
        lambda: model.run_with_hooks(TOKENS, fwd_hooks=[(names, lambda x, hook: x)]),
        lambda: model.add_hook(names, lambda x, hook: x),
        lambda: model.add_caching_hooks(names),
    ):
        with pytest.raises(InterpError, match=message):
            use()
    assert not model.is_hooked


def test_a_wrong_shape_is_an_error_even_where_it_would_broadcast():
    with pytest.raises(InterpError, match=r"shape \(2, 1, 32\).*shape \(2, 7, 32\) \(batch, pos, d_model\)"):
        hooked("gpt2").run_with_hooks(TOKENS, fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: x[:, -1:])])


@pytest.mark.parametrize("kind", ["plain", "relative symbols"])
def test_pos_slice_cuts_positions_at_every_site(kind):
    model = hooked(kind)
    _, whole = model.run_with_cache(TOKENS[:1])
    _, cut = model.run_with_cache(TOKENS[:1], pos_slice=(2, 5), remove_batch_dim=True)
    for name in ("attn.hook_z_symbol", "attn.hook_relations", "hook_resid_mid"):
        assert torch.equal(cut[f"blocks.0.{name}"], whole[f"blocks.0.{name}"][0, 2:5])
    assert torch.equal(cut["pattern", 0], whole["pattern", 0][0, :, 2:5])
    assert len(cut["blocks.0.hook_symbols"]) == 3


def test_backward_hooks_see_gradients():
    model = hooked("plain")
    seen = []
    with model.hooks(bwd_hooks=[("blocks.1.attn.hook_relations", lambda grad, hook: seen.append(grad))]):
        model(TOKENS)[:, -1, 0].sum().backward()
    assert seen[0].shape == (2, 7, 7, 2)
    assert seen[0].abs().max() > 0


@pytest.mark.parametrize("kind", ["gpt2", "plain", "relative symbols", "positional symbols", "gemma2"])
def test_backward_hooks_work_at_every_site_beside_edits_in_place_and_with_frozen_weights(kind):
    model = hooked(kind, **{oracles.depth_key(kind): 2})
    _, clean = model.run_with_cache(TOKENS)
    nudges = {name: torch.zeros_like(activation, requires_grad=True) for name, activation in clean.items()}
    loss = model.run_with_hooks(TOKENS, return_type="loss", fwd_hooks=[(None, lambda x, hook: x + nudges[hook.name])])
    gradients = torch.autograd.grad(loss, list(nudges.values()))
    expected = dict(zip(nudges, gradients, strict=True))

    model.requires_grad_(False)
    with torch.no_grad(), model.hooks(fwd_hooks=[(None, lambda x, hook: x.mul_(1))]):
        _, cache = model.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
    assert_close({name: cache[f"{name}_grad"] for name in expected}, expected)
    assert not model.is_hooked


def test_a_backward_hook_edits_its_own_branch_and_sees_a_patched_activation():
    model = hooked("gpt2")
    name = "blocks.1.hook_mlp_out"

    def gradients(**hooks):
        with model.hooks(**hooks):
            return model.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)[1]

    stopped = gradients(bwd_hooks=[(name, lambda gradient, hook: gradient.zero_())])
    detached = gradients(fwd_hooks=[(name, lambda x, hook: x.detach())])
    assert_close(stopped["hook_embed_grad"], detached["hook_embed_grad"])
    assert not torch.allclose(stopped["hook_embed_grad"], gradients()["hook_embed_grad"])
    assert_close(detached[f"{name}_grad"], gradients()[f"{name}_grad"])


@pytest.mark.parametrize("hook", [lambda x, **kw: 0 * x, lambda x, h: 0 * x, lambda x, h, **kw: 0 * x])
def test_a_hook_can_name_its_second_argument_as_it_likes(hook):
    model = hooked("gpt2")
    name = "blocks.0.attn.hook_z"
    with model.hooks(fwd_hooks=[(name, hook)]):
        _, cache = model.run_with_cache(TOKENS)
    assert not cache[name].any()


def test_in_an_analysis_the_final_norm_is_read_whole_and_an_edit_of_it_is_refused(dat):
    def margins():
        return interp.evaluate(dat, shots=2, prompts=2).tables["behaviour_prompts"].margin.tolist()

    expected = margins()
    shapes = set()
    with dat.hooks(fwd_hooks=[("ln_final.hook_normalized", lambda x, hook: shapes.add(x.shape[1:]))]):
        assert margins() == pytest.approx(expected, abs=1e-3)
    assert min(shapes) == (16, dat.cfg.d_model)
    doubled = dat.hooks(fwd_hooks=[("ln_final.hook_scale", lambda x, hook: 2 * x)])
    with doubled, pytest.raises(InterpError, match="last block's hook_resid_post"):
        margins()


@torch.no_grad()
def test_transformer_lens_patching_helpers_work():
    model = hooked("plain")

    def metric(logits):
        return oracles.margins(logits, 1, 2).mean()

    _, donor_cache = model.run_with_cache(OTHER)
    theirs = patching.get_act_patch_attn_head_out_all_pos(model, TOKENS, donor_cache, metric)
    ours = interp.patch_heads(model, OTHER, TOKENS, range(7), target=[1, 1], answer=[2, 2])
    assert_close(theirs - metric(model(TOKENS)), ours.mean(0), atol=1e-4, rtol=0)


def test_no_bos_is_added_unless_asked_for(gpt2):
    text = "The cat sat"
    ids = gpt2.tokenizer(text, add_special_tokens=False).input_ids
    assert gpt2.to_tokens(text).tolist() == [ids]
    assert gpt2.to_tokens(text, prepend_bos=True).tolist() == [[50256, *ids]]
    assert gpt2(text).shape == (1, 3, 50257)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1] * 200], "200 tokens is too long.*at most 128"),
        ([[1, 67]], "id 67 is out of range"),
        ([[-1]], "id -1 is out of range"),
        (["la^li", "la"], "never pad"),
        ("", "empty"),
        ("hello", "cannot spell 'hello'"),
        (torch.zeros(1, 3), "integer token ids"),
    ],
)
def test_bad_prompts_are_refused(dat, tokens, message):
    with pytest.raises(InterpError, match=message):
        dat(tokens)


@pytest.mark.parametrize("site", ["hook_attn_scores", "hook_pattern", "hook_result"])
def test_a_large_cached_activation_survives_the_rest_of_the_pass(site):
    model = hooked("plain", n_layers=1)
    tokens = oracles.random_tokens(2, 200)
    name = f"blocks.0.attn.{site}"
    copies = []
    with torch.no_grad():
        expected = model.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook: copies.append(x.clone()))])
        logits, cache = model.run_with_cache(tokens)
        assert_close(cache[name], copies[0])
        assert_close(logits, expected)

        def erase(activation, hook):
            activation.zero_()

        with model.hooks([("blocks.0.attn.hook_z", erase)]):
            _, cache = model.run_with_cache(tokens)
        assert_close(cache["blocks.0.attn.hook_pattern"].sum(-1), torch.ones(2, model.cfg.n_heads, 200))
