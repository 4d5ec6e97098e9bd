"""A model's weights, its cache's decompositions and the options of a run, against TransformerLens and plain sums."""

import functools

import oracles
import package_forms
import pytest
import test_attention_kinds
import torch
import torch.nn.functional as F
from conftest import GPT2
from torch.testing import assert_close
from transformer_lens import ActivationCache, HookedRootModule, TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module

import interp
from interp import InterpError

TOKENS = oracles.random_tokens(2, 7)
ADDITIVE = ["gpt2", "biases", "grouped", "relative symbols", "rmsnorm", "neox", "llama", "gemma2", "olmo2"]
close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def hooked(name):
    if name in test_attention_kinds.KINDS:
        return test_attention_kinds.build(name)
    return interp.load(oracles.build(name), device="cpu")


@pytest.fixture(scope="module")
def lens(gpt2):
    return TransformerBridge.boot_transformers(GPT2, device="cpu")


@pytest.fixture(scope="module")
def caches(gpt2, lens):
    """Two caches of real GPT-2: ours, and then TransformerLens's."""
    tokens = gpt2.to_tokens(["Mary gave John a", "The cat sat on"])
    with torch.no_grad():
        return gpt2.run_with_cache(tokens)[1], lens.run_with_cache(tokens)[1]


CACHE_CALLS = [
    ("accumulated_resid", {"incl_mid": True}),
    ("accumulated_resid", {"apply_ln": True, "pos_slice": -1}),
    ("decompose_resid", {"return_labels": True}),
    ("decompose_resid", {"layer": 5, "mlp_input": True, "apply_ln": True}),
    ("stack_head_results", {"incl_remainder": True, "apply_ln": True, "pos_slice": -1}),
    ("stack_neuron_results", {"layer": 2, "neuron_slice": (0, 9), "incl_remainder": True}),
    ("get_neuron_results", {"layer": 3, "neuron_slice": [5, 7]}),
    ("get_full_resid_decomposition", {"expand_neurons": False, "return_labels": True}),
    ("get_full_resid_decomposition", {"layer": 1, "apply_ln": True, "project_output_onto": torch.eye(768)[:, :2]}),
    ("stack_activation", {"activation_name": "pre"}),
    ("apply_ln_to_stack", {"residual_stack": torch.linspace(0, 1, 768).expand(1, 2, 4, 768), "layer": 3}),
]


@pytest.mark.parametrize(("method", "arguments"), CACHE_CALLS)
def test_cache_methods_equal_transformer_lenss(caches, method, arguments):
    ours, theirs = (getattr(cache, method)(**arguments) for cache in caches)
    if arguments.get("return_labels"):
        ours, labels = ours
        theirs, expected_labels = theirs
        assert labels == expected_labels
    assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


def test_the_other_cache_methods_equal_transformer_lenss(caches):
    ours, theirs = caches
    for arguments in ({"top_k": 3}, {"targets": " the", "return_type": "log_probs"}):
        our_lens = ours.logit_lens(positions=-1, **arguments)
        their_lens = theirs.logit_lens(positions=-1, **arguments)
        assert_close(our_lens.readout.values, their_lens.readout.values, atol=2e-3, rtol=1e-3)
    for chosen in (1, [1]):
        close(ours.apply_slice_to_batch_dim(chosen)["z", 2], theirs.apply_slice_to_batch_dim(chosen)["z", 2])
    our_prompt, their_prompt = (cache.apply_slice_to_batch_dim([1]).remove_batch_dim().to("cpu") for cache in caches)
    close(our_prompt["z", 2], their_prompt["z", 2])
    assert ours.decompose_resid_labels() == theirs.decompose_resid_labels()
    assert ours.ssm_layers() == theirs.ssm_layers() == []
    for method in (ours.compute_ssm_state, ours.compute_ssm_effective_attention):
        with pytest.raises(InterpError, match="no state-space layer"):
            method()


def test_no_inherited_method_is_left_untested():
    """This test fails when TransformerLens adds a method."""

    def public(cls, base):
        return {name for name in dir(cls) if not name.startswith("_")} - set(dir(base))

    of_cache = """logit_lens logit_attrs apply_slice_to_batch_dim remove_batch_dim to toggle_autodiff ssm_layers
        compute_head_results decompose_resid_labels compute_ssm_state compute_ssm_effective_attention"""
    of_model = """add_caching_hooks add_hook add_perma_hook cache_all cache_some check_and_add_hook check_hooks_to_add
        clear_contexts get_caching_hooks hook_points hooks list_hooks remove_all_hook_fns reset_hooks run_with_cache
        run_with_hooks setup"""
    assert public(ActivationCache, dict) == {method for method, _ in CACHE_CALLS} | set(of_cache.split())
    assert public(HookedRootModule, torch.nn.Module) == set(of_model.split())


def test_the_models_inherited_methods_work():
    model = interp.load(oracles.build("relative symbols"), device="cpu")
    name = "blocks.0.hook_symbols"
    _, expected = model.run_with_cache(TOKENS[:1], remove_batch_dim=True)
    everything = {}
    some = {}
    model.cache_all(everything, remove_batch_dim=True)
    model.cache_some(some, lambda hook_name: hook_name == name)
    model(TOKENS[:1])
    close(everything, expected.cache_dict)
    assert list(some) == [name]

    def remember(x, hook):
        hook.ctx["seen"] = True

    model.add_perma_hook(name, remember)
    model.reset_hooks()
    model(TOKENS)
    attached = {site: [handle.user_hook for handle in handles] for site, handles in model.list_hooks().items()}
    assert attached == {name: [remember]}
    assert [site.name for site in model.hook_points() if site.ctx] == [name]
    model.clear_contexts()
    model.remove_all_hook_fns(including_permanent=True)
    assert not model.is_hooked
    assert not model.hook_dict[name].ctx

    expected.toggle_autodiff(True)
    assert torch.is_grad_enabled()


def test_new_hooks_and_weights_equal_transformer_lenss(gpt2, lens, caches):
    ours, theirs = caches
    theirs.compute_head_results()
    norms = [
        f"{norm}.hook_{name}"
        for norm in ("blocks.4.ln1", "blocks.4.ln2", "ln_final")
        for name in ("scale", "normalized")
    ]
    for name in ("hook_embed", "hook_pos_embed", "blocks.4.mlp.hook_pre", "blocks.4.attn.hook_result", *norms):
        close(ours[name], theirs[name].expand_as(ours[name]))
    for name in "W_E W_U W_pos W_Q W_K W_V W_O W_in W_out b_Q b_K b_V b_O b_in b_out b_U".split():
        assert torch.equal(getattr(gpt2, name), getattr(lens, name)), name
    for name in ("QK", "OV"):
        close(getattr(gpt2, name)[3, 2].AB, getattr(lens, name)[3, 2].AB)


@pytest.mark.parametrize("name", ["llama", "qwen3", "olmo2", "gemma3", "neox"])
def test_rotary_and_grouped_models_equal_transformer_lenss(name):
    model = hooked(name)
    module = oracles.build(name)
    lens = build_bridge_from_module(module, type(module).__name__, hf_config=module.config)
    _, ours = model.run_with_cache(TOKENS)
    _, theirs = lens.run_with_cache(TOKENS)

    def disturb(x, hook):
        x[:, :, : x.shape[2] // 2] += torch.linspace(0, 2, x.shape[-1])  # the heads of one group

    for part in ("q", "k", "v", "rot_q", "rot_k"):
        site = f"blocks.1.attn.hook_{part}"
        heads_per_group = 4 // theirs[site].shape[2]
        close(ours[site], theirs[site].repeat_interleave(heads_per_group, dim=2))
        hooks = [(site, disturb)]
        close(model.run_with_hooks(TOKENS, fwd_hooks=hooks), lens.run_with_hooks(TOKENS, fwd_hooks=hooks))
    weights = ["W_Q", "W_K", "W_V"]
    if model.cfg.sensory.kv_bias:
        weights += ["b_K", "b_V"]
    for weight in weights:
        assert torch.equal(getattr(model, weight), getattr(lens, weight)), weight
    for circuit in ("QK", "OV"):
        close(getattr(model, circuit).AB, getattr(lens, circuit).AB)
    residual = ours["resid_pre", 0].flip(1)
    for start in (0, 1, -1):
        close(model(residual, start_at_layer=start), lens(residual, start_at_layer=start))


def test_run_options_equal_transformer_lenss(gpt2, lens):
    text = "The cat sat on"
    for options in ({"return_type": "loss"}, {"return_type": "loss", "loss_per_token": True}, {"stop_at_layer": 3}):
        close(gpt2(text, prepend_bos=True, **options), lens(text, prepend_bos=True, **options))
    _, cache = gpt2.run_with_cache(text, prepend_bos=True, stop_at_layer=0)
    assert cache.tokens[0, 0] == 50256
    tokens = gpt2.to_tokens(text)
    for ids in (tokens, tokens[0], tokens[0, 1]):
        assert gpt2.to_string(ids) == lens.to_string(ids)
    assert gpt2.to_single_token(" cat") == lens.to_single_token(" cat")
    with pytest.raises(InterpError, match=r"not a single token.*\[' cat', ' sat'\]"):
        gpt2.to_single_token(" cat sat")


@pytest.mark.parametrize("name", ADDITIVE)
def test_decompositions_sum_to_the_residual_and_attributions_to_the_margin(name):
    model = hooked(name)
    logits, cache = model.run_with_cache(TOKENS)
    last = cache["resid_post", -1]
    close(cache.decompose_resid().sum(0), last)
    close(cache.get_full_resid_decomposition().sum(0), last)
    close(cache.get_full_resid_decomposition(expand_neurons=False, apply_ln=True).sum(0), cache["normalized"])
    mlp_input = cache["resid_pre" if model.cfg.parallel else "resid_mid", 1]
    close(cache.get_full_resid_decomposition(1, mlp_input=True).sum(0), mlp_input)
    close(cache.logit_lens().readout.values[-1], logits[:, -1])

    cap = model.cfg.logit_cap
    bias = model.ln_final.bias
    uncapped = cap * (logits / cap).atanh() if cap else logits
    margin = uncapped[:, -1, 1] - uncapped[:, -1, 2]
    from_bias = 0 if bias is None else bias @ (model.W_U[:, 1] - model.W_U[:, 2])
    parts = cache.logit_attrs(cache.decompose_resid(pos_slice=-1), 1, 2, pos_slice=-1)
    close(parts.sum(0) + from_bias, margin)

    positive, negative = torch.tensor([[1, 1], [2, 2]])
    seen = {site: cache[site.name][:, -1] for site in model.direct_sites()}
    ours = model.attribute(seen, positive, negative)
    close(ours.heads.sum((1, 2)) + ours.embedding + ours.mlps + ours.biases, margin)
    close(ours.heads.flatten(1).T, cache.logit_attrs(cache.stack_head_results(pos_slice=-1), 1, 2, pos_slice=-1))
    close(ours.mlp_layers.T, parts[-2 * model.cfg.n_layers :][1::2])
    close(model.read_logits(last), logits)
    close(model.read_margin(last, positive, negative), logits[..., 1] - logits[..., 2])
    lengths = cache.stack_head_results()[: model.cfg.n_heads].norm(dim=-1)
    close(model.attentions[0].output_norms(cache["z", 0]), lengths.movedim(0, -1))


def test_a_filtered_cache_gives_what_it_can_and_names_what_it_lacks():
    model = hooked("biases")
    _, whole = model.run_with_cache(TOKENS)
    _, cache = model.run_with_cache(TOKENS, names_filter=lambda name: not name.endswith(("result", "hook_embed")))
    cache.compute_head_results()
    close(cache["result", 1], whole["result", 1])
    with pytest.raises(InterpError, match="lacks hook_embed"):
        cache.decompose_resid()
    with pytest.raises(KeyError, match=r"no hook blocks\.0\.hook_relatons"):
        cache["relatons", 0]


def test_decompositions_are_refused_where_they_would_mislead():
    with pytest.raises(InterpError, match=r"interp\.route"):
        hooked("post-norm").run_with_cache(TOKENS)[1].decompose_resid()
    with pytest.raises(InterpError, match=r"interp\.explore"):
        interp.load(package_forms.build("vision")).run_with_cache(*package_forms.inputs("vision"))[1].logit_lens()
    model = interp.load(package_forms.build("seq2seq"), device="cpu")
    with pytest.raises(InterpError, match=r"interp\.patch"):
        model.run_with_cache(*package_forms.inputs("seq2seq"))[1].accumulated_resid()
    with pytest.raises(InterpError, match="attention_mask needs a language model"):
        model(*package_forms.inputs("seq2seq"), attention_mask=torch.ones(3, 7))


def test_slicing_the_batch_leaves_position_relative_symbols_whole():
    tokens = oracles.random_tokens(7, 7)  # as many prompts as positions, so that shapes cannot tell them apart
    _, cache = hooked("relative symbols").run_with_cache(tokens)
    for chosen in (3, [3, 1]):
        part = cache.apply_slice_to_batch_dim(chosen)
        assert torch.equal(part["symbols", 0], cache["symbols", 0])
        assert torch.equal(part["z", 0], cache["z", 0][chosen])
        assert torch.equal(part.tokens, tokens[chosen].view(-1, 7))


@pytest.mark.parametrize(
    "name", ["gpt2", "biases", "grouped", "key widths", "llama, wide heads, biases, tied", "gemma2"]
)
def test_the_weights_give_the_activations(name):
    model = hooked(name)
    _, cache = model.run_with_cache(TOKENS)
    block = model.blocks[1]
    n_sensory = model.cfg.sensory.n_heads
    normed = block.ln1(cache["resid_pre", 1])

    def project(inputs, part):
        weight = getattr(model, f"W_{part}")[1]
        bias = getattr(model, f"b_{part}")[1]
        by_group = torch.einsum("bpm,hmd->bphd", inputs, weight) + bias
        return by_group.repeat_interleave(model.cfg.n_heads // by_group.shape[2], dim=2)

    close(model.W_E[TOKENS], cache["embed"])
    close(project(normed, "Q"), cache["q", 1])
    close(project(normed, "K"), cache["k", 1])
    close(project(normed, "V")[:, :, :n_sensory], cache["v", 1][:, :, :n_sensory])
    close(torch.einsum("bphd,hdm->bpm", cache["z", 1], model.W_O[1]) + model.b_O[1], block.attn.write(cache["z", 1]))
    read = block.ln2(cache["resid_mid", 1])
    close(read @ model.W_in[1] + model.b_in[1], cache["pre_linear" if model.cfg.gated_mlp else "pre", 1])
    close(cache["post", 1] @ model.W_out[1] + model.b_out[1], block.mlp(read))
    if name == "gemma2":
        close(read @ model.W_gate[1], cache["pre", 1])
    if model.cfg.n_relations:
        close(project(cache["symbols", 1], "V")[:, :, n_sensory:], cache["v", 1][:, :, n_sensory:])
        assert not model.W_O[:, :n_sensory, :, 16:].any()
        assert not model.W_O[:, n_sensory:, :, :16].any()
        q = torch.einsum("bpm,rmw->bprw", normed, model.W_Q_relation[1])
        k = torch.einsum("bpm,rmw->bprw", normed, model.W_K_relation[1])
        close(torch.einsum("bqrw,bkrw->bqkr", q, k) / q.shape[-1] ** 0.5, cache["relations", 1])
        attended = torch.einsum("bhqk,bqkr->bqhr", cache["pattern", 1][:, n_sensory:], cache["relations", 1])
        close(torch.einsum("bqhr,hrd->bqhd", attended, model.W_R[1]), cache["z_relation", 1])


def test_a_relations_form_is_the_packages_relation_in_layer_0():
    module = oracles.build("many relations")
    seen = []
    form = interp.load(module, device="cpu").relation_form(0, 5)
    attention = module.layers.blocks[0].dual_attn.relational_attention
    attention.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs[2]))
    module(torch.arange(oracles.VOCAB)[None])
    close(form.AB, seen[0][0, :, :, 5])


@pytest.mark.parametrize("name", ["biases", "grouped", "rmsnorm"])
@pytest.mark.parametrize("part", ["relation", "symbol"])
def test_what_a_relation_or_a_symbol_writes_is_what_adding_it_does(name, part):
    model = hooked(name)
    baseline, clean = model.run_with_cache(TOKENS)
    if part == "relation":
        predicted = model.relation_logits(1, 1)
        site = "attn.hook_relations"
        added = torch.eye(model.cfg.n_relations)[1]
    else:
        predicted = model.symbol_logits(1, 3)
        site = "hook_symbols"
        added = model.symbol_library[1, 3]
    relational_heads = range(model.cfg.sensory.n_heads, model.cfg.n_heads)
    assert relational_heads
    for index, head in enumerate(relational_heads):
        only = torch.eye(model.cfg.n_heads)[head, :, None]
        held = ["blocks.1.hook_mlp_out", "blocks.2.hook_attn_out", "blocks.2.hook_mlp_out", "ln_final.hook_scale"]
        hooks = [
            (f"blocks.1.{site}", lambda x, hook: x + added),
            ("blocks.1.attn.hook_z", lambda z, hook, only=only: torch.lerp(clean[hook.name], z, only)),
            (held, lambda x, hook: clean[hook.name]),
        ]
        close(model.run_with_hooks(TOKENS, fwd_hooks=hooks) - baseline, predicted[index] / clean["scale"])


@pytest.mark.parametrize(
    ("name", "use", "message"),
    [
        ("gpt2", lambda model: model.W_Q_relation, "no relations"),
        ("gpt2", lambda model: model.symbol_logits(0, 0), "no symbols"),
        ("plain", lambda model: model.W_pos, "they are rotary"),
        ("plain", lambda model: model.relation_form(0, 2), "relation 2 is out of range"),
        ("disrca", lambda model: model.relation_logits(0, 0), "no heads that send relations"),
        ("post-norm", lambda model: model.relation_logits(0, 0), "more norms lie on the way"),
        ("role-filler", lambda model: model.W_Q, "product of two projections"),
        ("gpt2", lambda model: model(TOKENS, return_type="probs"), "return_type must be one of"),
        ("gpt2", lambda model: model(TOKENS, stop_at_layer=4), "from -3 to 3"),
        ("gpt2", lambda model: model(TOKENS, start_at_layer=1), r"residual stream, \[batch, pos, 32\]"),
        ("gpt2", lambda model: model.run_with_cache("a", start_at_layer=0), "takes a residual stream"),
        ("gpt2", lambda model: model(torch.ones(1, 2, 32), start_at_layer=4), "start_at_layer must be"),
        ("gpt2", lambda model: model(torch.ones(1, 2, 32), "loss", start_at_layer=1), "need tokens"),
        ("gpt2", lambda model: model(torch.ones(1, 2, 32), start_at_layer=-1, stop_at_layer=1), "comes before"),
        ("gpt2", lambda model: model([1], return_type="loss"), "at least two tokens"),
        ("gpt2", lambda model: model.run_with_cache(TOKENS, incl_bwd=True), "return_type='loss'"),
        ("gpt2", lambda model: model([1, 2, 3], attention_mask=[1, 0, 1]), "unbroken run"),
        ("gpt2", lambda model: model([1, 2, 3], attention_mask=[0, 0, 0]), "unbroken run"),
        ("gpt2", lambda model: model(TOKENS, attention_mask=[1] * 7), r"shape \[2, 7\]"),
        (
            "gpt2",
            lambda model: interp.attention_map(model.run_with_cache([1, 2], attention_mask=[0, 1])[1], 0),
            "padding",
        ),
    ],
)
def test_what_cannot_be_given_is_refused(name, use, message):
    with pytest.raises(InterpError, match=message):
        use(hooked(name))


def padded(lengths, width):
    """Random tokens, and a mask that pads the first prompt on the left, the second on the right, the third on both."""
    starts = [width - lengths[0], 0, 2]
    spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    mask = torch.zeros(3, width, dtype=torch.long)
    for row, span in enumerate(spans):
        mask[row, span] = 1
    return oracles.random_tokens(3, width), mask, spans


@pytest.mark.parametrize("name", [*oracles.ALL_MODELS, *test_attention_kinds.KINDS])
def test_a_padded_batch_gives_what_each_prompt_gives_alone(name):
    model = hooked(name)
    tokens, mask, spans = padded([6, 7, 3], 9)
    alone = torch.cat([model(tokens[row, span])[0] for row, span in enumerate(spans)])
    close(model(tokens, attention_mask=mask)[mask == 1], alone)
    close(model.run_with_cache(tokens, attention_mask=mask)[0][mask == 1], alone)


@pytest.mark.parametrize("name", ["plain", "softmax relations", "gemma2"])
def test_padding_holds_across_query_blocks_and_in_the_loss(name):
    model = hooked(name)
    tokens, mask, spans = padded([20, 140, 150], 160)
    prompts = [tokens[row, span] for row, span in enumerate(spans)]
    alone = [model(prompt)[0] for prompt in prompts]
    logits, loss = model(tokens, "both", attention_mask=mask)
    close(logits[mask == 1], torch.cat(alone))
    predictions = torch.cat([prompt_logits[:-1] for prompt_logits in alone])
    next_tokens = torch.cat([prompt[1:] for prompt in prompts])
    close(loss, F.cross_entropy(predictions, next_tokens))


@pytest.mark.parametrize("name", ["gpt2", "plain", "positional symbols"])
def test_a_run_can_start_from_a_residual_stream(name):
    model = hooked(name)
    tokens, mask, _ = padded([6, 7, 3], 9)
    logits, whole = model.run_with_cache(tokens, attention_mask=mask)
    resumed, cache = model.run_with_cache(whole["resid_pre", 1], start_at_layer=1, attention_mask=mask)
    close(resumed, logits)
    from_layer_1 = {site: value for site, value in whole.items() if not site.startswith(("hook_", "blocks.0"))}
    close(cache.cache_dict, from_layer_1)
    close(model(whole["resid_pre", 0], start_at_layer=0, stop_at_layer=2, attention_mask=mask), whole["resid_pre", 2])


def test_a_run_can_stop_early_or_return_nothing():
    model = hooked("plain")
    _, whole = model.run_with_cache(TOKENS)
    residual, cache = model.run_with_cache(TOKENS, stop_at_layer=-1)
    close(residual, whole["resid_pre", 2])
    assert "blocks.1.hook_resid_post" in list(cache)
    assert not any(name.startswith(("blocks.2", "ln_final")) for name in cache)
    nothing, cache = model.run_with_cache(TOKENS, return_type=None)
    assert nothing is None
    close(cache.cache_dict, whole.cache_dict)


@pytest.mark.parametrize(("site", "unit"), [("ln1.hook_scale", ...), ("attn.hook_result", 1), ("mlp.hook_pre", 1)])
def test_new_sites_have_units_for_the_engine(site, unit):
    model = hooked("gemma2")
    hook, *_ = model.sites(site)
    _, cache = model.run_with_cache(TOKENS)
    activation = cache[f"blocks.0.{site}"]
    units = hook.to_units(activation)
    assert units.shape[:3] == (2, 7, model.n_units(site))
    assert torch.equal(units[:, :, unit].flatten(), activation[:, :, unit].flatten())
