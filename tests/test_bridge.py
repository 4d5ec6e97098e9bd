"""Decoders that run through TransformerLens's bridge, against plain hooks on `transformers`."""

import copy
import functools
import json

import families
import numpy as np
import oracles
import pandas as pd
import peft
import pytest
import torch
from conftest import slow_except
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import interp
from interp import InterpError
from interp.edits import Add, At, Mean, Noise, Patch, Restore, Scale, Set, Zero, each

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def text_of(words):
    return "".join(f"{families.WORDS[word]}^" for word in words)


PROMPTS, DONORS = torch.randint(35, (2, 3, 9), generator=torch.Generator().manual_seed(0))
DATA = pd.DataFrame({"prompt": map(text_of, PROMPTS), "donor": map(text_of, DONORS)})
DATA = DATA.assign(correct="ba", wrong="be", verbatim="yes")
IDS = torch.tensor(families.tokenizer()(DATA.prompt.tolist()).input_ids)
DONOR_IDS = torch.tensor(families.tokenizer()(DATA.donor.tolist()).input_ids)
EVERY = slow_except(families.FAMILIES, "gptj", "mixtral", "jamba")


@functools.cache
def loaded(kind):
    module = families.build(kind)
    return module, interp.load(module, tokenizer=families.tokenizer())


def values(model, variants, **options):
    """Return a sweep's values, [variant, prompt], without the baseline."""
    rows = interp.sweep(model, variants, data=DATA, progress=False, **options).tables["sweep_prompts"]
    baseline = torch.tensor(rows.value.to_numpy()[: len(DATA)])
    effects = torch.tensor(rows.effect.to_numpy()).view(-1, len(DATA))[1:]  # an estimate has no value of its own
    return (baseline + effects).float()


def margin(logits):
    return logits[:, -1, 0] - logits[:, -1, 1]


def loss(logits):
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:], reduction="none").mean(1)


def replacing(positions, columns, source):
    def edit(activations):
        activations[:, positions, columns] = source[:, positions, columns]
        return activations

    return edit


@pytest.mark.parametrize("kind", EVERY)
def test_edits_do_what_plain_hooks_do_and_the_module_is_left_alone(kind):
    module, model = loaded(kind)
    _, blocks, heads, neurons = families.FAMILIES[kind]
    assert not model.native
    assert all(type(part).__module__.startswith(("torch", "transformers.")) for part in module.modules())
    assert_close(model(IDS), families.logits(module, IDS), atol=1e-4, rtol=0)

    variants = []
    expected = []
    width = model.cfg.d_head
    for layer, position in ((1, 17), (1, 5), (3, 17)):
        part = f"{blocks}.{layer}.{heads}"
        edit = replacing(position, slice(2 * width, 3 * width), families.seen(module, DONOR_IDS, part))
        variants.append(Patch(At("z", layer, 2, position)))
        expected.append(families.logits(module, IDS, part, edit))
    part = f"{blocks}.1"
    edit = replacing(slice(10, 12), slice(None), families.seen(module, DONOR_IDS, part, before=False))
    variants.append(Patch(At("resid_post", 1, positions=[10, 11])))
    expected.append(families.logits(module, IDS, part, edit, before=False))
    if neurons:
        variants.append(Zero(At("post", 2, [3, 4])))
        part = f"{blocks}.2.{neurons}"
        expected.append(families.logits(module, IDS, part, lambda x: x.index_fill(2, torch.tensor([3, 4]), 0)))
    margins = torch.stack([margin(logits) for logits in expected])
    assert_close(values(model, variants), margins, atol=2e-4, rtol=0)
    losses = torch.stack([loss(logits) for logits in expected])
    assert_close(values(model, variants, metric="loss"), losses, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", EVERY)
def test_every_site_that_is_offered_acts_and_the_shortcuts_change_nothing(kind):
    _, model = loaded(kind)
    report = interp.check(model)
    whole = copy.copy(model)
    assert {"z", "resid_pre", "resid_post", "embed"} <= set(report.sites)
    assert ("whole sequences" in report.runs) == (kind == "jamba")
    whole.shortcuts = type(model.shortcuts)()
    variants = [Noise(At(site, positions=[12, 17]), 1.0) for site in report.sites]
    margins = values(model, variants)
    largest_changes = (margins - margin(model(IDS))).abs().amax(1)
    assert (largest_changes > 1e-4).all()
    assert_close(margins, values(whole, variants), atol=5e-4, rtol=0)


def test_an_edit_that_would_do_nothing_is_refused_and_its_site_can_still_be_read():
    module, model = loaded("gptj")
    assert interp.check(model).read_only == ("pattern",)
    with pytest.raises(InterpError, match="editing it would do nothing"):
        values(model, [Zero(At("pattern", 1, 0))])
    with pytest.raises(InterpError, match="editing it would do nothing"):
        model.run_with_hooks(IDS, fwd_hooks=[("blocks.1.attn.hook_pattern", lambda x, hook: 0 * x)])
    expected = copy.deepcopy(module)(IDS, output_attentions=True).attentions[1]
    assert_close(interp.activations(model, At("pattern", 1), data=DATA), expected.transpose(1, 2))
    with pytest.raises(InterpError, match="no site 'resid_mid'"):  # its MLP runs beside attention
        values(model, [Zero(At("resid_mid", 1))])


@pytest.mark.parametrize("kind", slow_except(("mixtral", "qwen3_moe", "olmoe"), "mixtral"))
def test_an_expert_can_be_switched_off_or_patched(kind):
    module, model = loaded(kind)
    chosen = []

    def record_experts(_, inputs):
        chosen.append(inputs[1].flatten())

    def switch_off_expert_3(scores, hook):
        return scores.index_fill(2, torch.tensor(3), -1e4)

    experts = model.runner.module.model.layers[1].mlp.original_component.experts
    with experts.register_forward_pre_hook(record_experts):
        model(IDS)
        model.run_with_hooks(IDS, fwd_hooks=[("blocks.1.mlp.hook_router", switch_off_expert_3)])
    assert 3 in chosen[0]
    assert 3 not in chosen[1]

    gate = "model.layers.1.mlp.gate"
    donated = families.seen(module, DONOR_IDS, gate)
    expected = families.logits(module, IDS, gate, lambda x: donated)
    assert_close(values(model, [Patch(At("router", 1))])[0], margin(expected), atol=2e-4, rtol=0)
    assert len(values(model, each(Set(At("router", 1), -1e4), "unit"))) == 5


@pytest.mark.parametrize("name", slow_except(("gpt2", "llama", "gemma2", "olmo2", "neox"), "gemma2"))
def test_the_bridge_and_our_own_block_give_the_same_answers(name):
    module = oracles.build(name)
    native = interp.load(module, tokenizer=families.tokenizer(), native=True)
    bridged = interp.load(module, tokenizer=families.tokenizer(), native=False)
    sites = [site for site in interp.check(bridged).sites if site in interp.check(native).sites]
    assert {"q", "z", "attn_out", "mlp_out", "post"} <= set(sites)
    variants = []
    for site in sites:
        at = At(site, None if site == "embed" else 1, positions=[6, 17])
        variants += [Patch(at), Mean(at)]
    for options in ({}, {"method": "gradient"}, {"method": "integrated"}, {"metric": "kl"}, {"metric": "probability"}):
        assert_close(values(bridged, variants, **options), values(native, variants, **options), atol=1e-3, rtol=1e-3)
    traced = {"variants": each(Restore(At("resid_post", positions="final")), "layer"), "base": Noise(At("embed"), 0.3)}
    assert_close(values(bridged, **traced), values(native, **traced), atol=1e-3, rtol=1e-3)

    n_controls = 0 if name in ("gemma2", "olmo2") else 2
    for analyse, options, columns in (
        (interp.route, {"prompts": 8}, ["routing", "contribution"]),
        (interp.intervene, {"prompts": 8, "heads": "1.1", "mode": "zero", "controls": n_controls}, ["margin"]),
        (interp.paths, {"pairs": 4, "unfiltered": True, "receivers": "1.0"}, ["effect"]),
    ):
        table = analyse(bridged, shots=1, **options).table
        expected = analyse(native, shots=1, **options).table
        np.testing.assert_allclose(table[columns].to_numpy(), expected[columns].to_numpy(), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gptj", "mixtral", "jamba"])
def test_the_analyses_take_a_bridged_model(kind, tmp_path):
    module, model = loaded(kind)
    small = {"shots": 1, "pairs": 12, "unfiltered": True}
    study = interp.study(model=model, **small, prompts=12, controls=2, out=tmp_path)
    attention_layers = {1, 3} if kind == "jamba" else {0, 1, 2, 3}
    assert set(study.tables["stages"].layer) == set(model.cfg.attention_layers) == attention_layers
    exact = interp.mediate(model, stage="retrieval", method="exact", **small).table
    screened = interp.mediate(model, stage="retrieval", method="screen", **small).table
    assert screened.effect.abs().max() == pytest.approx(exact.effect.abs().max(), abs=1e-4)
    continued = module.generate(IDS, max_new_tokens=3, do_sample=False, eos_token_id=None, attention_mask=IDS >= 0)
    assert interp.generate(model, IDS, max_new_tokens=3).tolist() == continued[:, -3:].tolist()
    if kind != "jamba":
        assert "1.2" in interp.explore(model, DATA.prompt[0], progress=False).html


def test_what_needs_our_own_block_says_so(tmp_path):
    _, model = loaded("gptj")
    for call in (
        lambda: interp.circuit(model),
        lambda: model.W_Q,
        lambda: model.run_with_cache(IDS)[1].decompose_resid(),
        lambda: interp.add_graph_filter(model),
        lambda: interp.load(families.build("gptj"), native=True),
    ):
        with pytest.raises(InterpError, match="own block"):
            call()
    with pytest.raises(InterpError, match="only in the layers"):
        values(loaded("jamba")[1], [Zero("0.1")])


@pytest.mark.parametrize("kind", slow_except(("phi3", "llama"), "llama"))
def test_an_adapter_loads_from_its_folder(kind, tmp_path):
    families.build(kind, **families.LLAMA).save_pretrained(tmp_path / "base")
    families.tokenizer().save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["o_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    model = interp.load(tmp_path / "adapter")
    expected = families.logits(adapted, IDS)
    assert model.native == (kind == "llama")
    assert_close(model(DATA.prompt.tolist()), expected, atol=1e-4, rtol=0)
    assert (interp.load(tmp_path / "base")(IDS) - expected).abs().max() > 0.1
    beside = interp.load(tmp_path / "adapter", dtype="bfloat16")  # merging would round the adapter
    assert_close(beside(IDS), expected, atol=0.15, rtol=0)


def test_sixteen_bits_stay_sixteen_bits_and_keep_the_effects():
    rounded = families.build("phi3").bfloat16()
    in_float32 = copy.deepcopy(rounded).float()
    model = interp.load(rounded, tokenizer=families.tokenizer())
    raised = interp.load(in_float32, tokenizer=families.tokenizer())
    heads = each(Patch(At("z", positions="final")), "layer", "unit")
    assert_close(values(model, heads), values(raised, heads), atol=1e-4, rtol=0)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert rounded.lm_head.weight.data_ptr() in {parameter.data_ptr() for parameter in model.parameters()}
    assert model.n_parameters == rounded.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_with_layers_offloaded_to_disk(dtype, tmp_path):
    families.build("llama", **families.LLAMA).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    places = {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
    places |= dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm"), "cpu") | {"lm_head": "disk"}
    options = {"tokenizer": families.tokenizer(), "dtype": dtype}
    spread = interp.load(tmp_path, device_map=places, **options)
    whole = interp.load(tmp_path, native=False, **options)
    variants = [Patch(At("z", 1, 2, "final")), Scale(At("post", 3), 2), Add(At("resid_mid", 1), 1.0)]
    assert_close(values(spread, variants), values(whole, variants), atol=1e-4, rtol=0)
    assert any(parameter.is_meta for parameter in spread.parameters())
    module = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "o", dtype=dtype
    )
    live = interp.load(module)
    assert_close(live(IDS), whole(IDS), atol=1e-4, rtol=0)


class EightBit(torch.nn.Module):
    """This linear layer stores its weights as quantisers do."""

    def __init__(self, linear):
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = None
        self.scale = linear.weight.abs().max().item() / 127
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.T.to(x.dtype) * self.scale


def test_a_quantised_module_stays_quantised():
    module = families.build("llama", **families.LLAMA)
    for block in module.model.layers:
        block.self_attn.o_proj = EightBit(block.self_attn.o_proj)
        block.mlp.up_proj = EightBit(block.mlp.up_proj)
    model = interp.load(module, tokenizer=families.tokenizer())
    part = "model.layers.1.self_attn.o_proj"
    expected = families.logits(module, IDS, part, lambda x: x.index_fill(2, torch.arange(8), 0))
    assert_close(values(model, [Zero("1.0")])[0], margin(expected), atol=1e-4, rtol=0)
    assert sum(parameter.dtype == torch.int8 for parameter in model.parameters()) == 8
    with pytest.raises(InterpError, match="rounding is larger"):
        values(interp.load(module.bfloat16(), tokenizer=families.tokenizer()), [Zero("1.0")])


@pytest.mark.slow
def test_code_from_a_folder_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    module = families.build("phi3")
    ran = tmp_path / "ran"
    module.save_pretrained(tmp_path)
    code = f"import transformers\nopen({str(ran)!r}, 'w').close()\nclass Mine(transformers.Phi3ForCausalLM): pass\n"
    (tmp_path / "mine.py").write_text(code)
    config = json.loads((tmp_path / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InterpError, match="trust_remote_code=True"):
        interp.load(tmp_path)
    assert not ran.exists()
    assert_close(interp.load(tmp_path, trust_remote_code=True)(IDS), families.logits(module, IDS), atol=1e-4, rtol=0)
    assert ran.exists()


def test_a_tensor_that_is_missing_is_not_made_up(tmp_path):
    module = families.build("gptj")
    weights = {name: weight for name, weight in module.state_dict().items() if "h.1.mlp.fc_in" not in name}
    module.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(InterpError, match=r"missing tensors: transformer\.h\.1\.mlp\.fc_in"):
        interp.load(tmp_path)


def test_stored_masks_are_passed_over_and_any_other_stray_tensor_is_refused(tmp_path):
    module = families.build("gpt_neo", attention_types=[[["global", "local"], 2]], max_position_embeddings=32)
    module.save_pretrained(tmp_path)
    stored = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    within = "transformer.h.0.attn.attention"
    stored |= {f"{within}.bias": torch.ones(1, 1, 32, 32).tril(), f"{within}.masked_bias": torch.tensor(-1e9)}
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    assert_close(interp.load(tmp_path, tokenizer=families.tokenizer())(IDS), module(IDS).logits, atol=1e-4, rtol=0)
    save_file(stored | {f"{within}.gate": torch.ones(2)}, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InterpError, match=r"unexpected tensors: .*gate\)"):
        interp.load(tmp_path)
