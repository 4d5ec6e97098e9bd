"""Loading gives the right model, or says why not, on odd modules, a faulty device and a hub that falters."""

import families
import oracles
import pytest
import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_download
from test_babylm import CONFIG, reference, saved
from torch import nn
from torch.testing import assert_close

import interp
from interp import InterpError, InterpWarning
from interp.edits import Zero
from interp.errors import UnavailableError
from interp.models import devices

TOKENS = oracles.random_tokens(2, 11, vocab=35)
REPO = "someone/model"


def bridged_module():
    return families.build("granite", num_hidden_layers=2)


def test_an_attention_function_of_the_users_is_not_dropped_by_the_bridge(monkeypatch):
    def halved(*arguments, **options):
        output, pattern = transformers.AttentionInterface()["sdpa"](*arguments, **options)
        return 0.5 * output, pattern

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "halved", halved)
    module = bridged_module()
    module.set_attn_implementation("halved")
    with pytest.raises(InterpError, match=r"its logits differ.*attention function"):
        interp.load(module)


def test_a_modules_eval_is_never_called():
    module = oracles.build("llama").train()
    calls = []
    module.model.norm.train = calls.append  # some layers rewrite their weights here
    interp.load(module)
    assert calls == []
    assert all(part.training for part in module.modules())


@pytest.mark.parametrize("native", [True, False])
def test_a_module_is_checked_on_text_too(native):
    def on_text_alone(_, inputs, output):
        if inputs and len(inputs[0]) == 1:  # the random ids come in a batch of two
            output.logits.mul_(2)

    module = oracles.build("llama")
    module.register_forward_hook(on_text_alone)
    with pytest.raises(InterpError, match="its logits differ"):
        interp.load(module, tokenizer=families.tokenizer(), native=native)


class FourBit(nn.Module):
    """This layer stores its weights as integers and multiplies in a type of its own, as those of bitsandbytes do."""

    def __init__(self, linear, compute_dtype):
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = None
        self.compute_dtype = compute_dtype
        self.scale = linear.weight.abs().max().item() / 7
        self.weight = nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        product = x.to(self.compute_dtype) @ self.weight.T.to(self.compute_dtype)
        return self.scale * product.to(x.dtype)


def quantise(module, compute_dtype):
    for block in module.model.layers:
        block.self_attn.o_proj = FourBit(block.self_attn.o_proj, compute_dtype)
        block.mlp.up_proj = FourBit(block.mlp.up_proj, compute_dtype)
    return module


@pytest.mark.parametrize("compute_dtype", [torch.bfloat16, torch.float16])
def test_a_float32_module_whose_quantised_layers_compute_in_sixteen_bits_is_not_analysed(compute_dtype):
    module = quantise(bridged_module(), compute_dtype)
    model = interp.load(module, dtype="float32", tokenizer=families.tokenizer())
    with pytest.raises(InterpError, match=r"rounding is larger.*bnb_4bit_compute_dtype"):
        interp.sweep(model, [Zero("1.0")])
    assert module.model.layers[0].mlp.up_proj.compute_dtype == compute_dtype


class ScaledWeight(nn.Parameter):
    """This weight carries a scale until its layer takes it, at the first forward pass, as in 8-bit bitsandbytes."""


class TakesItsScale(nn.Linear):
    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = vars(self.weight).pop("scale")
        return self.scale * super().forward(x)


def test_a_quantisers_state_is_not_taken_from_the_users_module():
    module = bridged_module()
    layer = module.model.layers[0].mlp.up_proj
    layer.__class__ = TakesItsScale
    layer.weight = ScaledWeight(layer.weight.data, requires_grad=False)
    layer.weight.scale = 2.0
    logits = interp.load(module)(TOKENS)
    assert vars(layer.weight) == {"scale": 2.0}
    assert_close(logits, families.logits(module, TOKENS), atol=1e-4, rtol=0)


def test_a_quantised_folder_that_is_loaded_in_float32_computes_in_float32(tmp_path, monkeypatch):
    bridged_module().save_pretrained(tmp_path)
    opened = quantise(bridged_module(), torch.bfloat16)
    monkeypatch.setattr("interp.models.loading.bridging.open_module", lambda *_, **__: opened)
    model = interp.load(tmp_path, dtype="float32")
    model.require_analysable()
    expected = families.logits(quantise(bridged_module(), torch.float32), TOKENS)
    assert_close(model(TOKENS), expected, atol=1e-4, rtol=0)


def test_a_bridged_model_is_not_put_on_a_device_that_fails_the_self_check(tmp_path, monkeypatch):
    module = bridged_module()
    module.save_pretrained(tmp_path)
    monkeypatch.setattr(devices, "accelerators", lambda: ["cuda"])
    monkeypatch.setattr(devices, "_logits_on", lambda device, model, inputs: -model(*inputs))
    with pytest.warns(InterpWarning, match="Not using cuda"):
        model = interp.load(tmp_path)
    assert_close(model(TOKENS), families.logits(module, TOKENS), atol=1e-4, rtol=0)
    with pytest.raises(InterpError, match="cuda failed its self-check"):
        interp.load(tmp_path, device="cuda")


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("obstacle", ["inference mode", "a module from inference mode", "frozen weights"])
def test_a_cache_has_the_gradients_of_transformers_whatever_turns_gradients_off(native, obstacle):
    oracle = oracles.build("llama")
    embedded = oracle.model.embed_tokens(TOKENS)
    (expected,) = torch.autograd.grad(oracle(inputs_embeds=embedded, labels=TOKENS).loss, embedded)

    with torch.inference_mode(obstacle == "a module from inference mode"):
        module = oracles.build("llama")
    model = interp.load(module, native=native, device="cpu")
    is_frozen = obstacle == "frozen weights"
    for weight in model.parameters():
        weight.requires_grad_(not is_frozen)
    with torch.inference_mode(not is_frozen):
        tokens = TOKENS.clone()
        model(tokens)
        _, cache = model.run_with_cache(tokens, return_type="loss", incl_bwd=True, attention_mask=tokens >= 0)
    assert_close(cache["blocks.0.hook_resid_pre_grad"], expected, atol=1e-5, rtol=0)
    assert {weight.requires_grad for weight in model.parameters()} == {not is_frozen}


class BabyConfig(transformers.PreTrainedConfig):
    model_type = "dat"


class BabyLM(transformers.PreTrainedModel):
    """A live Relational BabyLM, which computes by the plain reference and, as the authors' does, hides padding."""

    base_model_prefix = "model"

    def __init__(self, config, weights):
        super().__init__(config)
        for name, weight in weights.items():
            *path, last = f"model.{name}".split(".")
            owner = self
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, nn.Module())
                owner = owner._modules[part]
            owner.register_parameter(last, nn.Parameter(weight))

    def get_input_embeddings(self):
        return self.model.token_embeddings

    def forward(self, input_ids):
        weights = dict(self.model.named_parameters())
        logits = torch.stack([reference(weights, "ra", row) for row in input_ids])
        return (logits.masked_fill(input_ids[..., None] == self.config.pad_token_id, 0),)


def test_a_live_relational_babylm_is_the_model_in_its_folder(tmp_path):
    weights = saved(tmp_path)
    module = BabyLM(BabyConfig(**CONFIG), weights)
    model = interp.load(module, device="cpu")
    assert_close(model(TOKENS)[0], reference(weights, "ra", TOKENS[0]), atol=1e-4, rtol=0)
    assert model.fingerprint() == interp.load(tmp_path).fingerprint()
    for key in ("loops", "is_encoder_decoder"):
        with pytest.raises(InterpError, match=key):
            interp.load(BabyLM(BabyConfig(**CONFIG | {key: True}), weights))


@pytest.fixture
def published(hub, tmp_path, monkeypatch):
    """A model with a tokenizer on a hub, whose client soon gives up waiting for a first answer."""

    def impatient(url, retry_on_errors=False):
        is_stalled = hub.hiccups[:1] == ["timeout"]
        return get_hf_file_metadata(url, timeout=0.05 if is_stalled else 10, retry_on_errors=retry_on_errors)

    monkeypatch.setattr("interp.models.loading.hub.get_hf_file_metadata", impatient)
    module = oracles.build("llama")
    module.save_pretrained(tmp_path / "saved")
    families.tokenizer().save_pretrained(tmp_path / "saved")
    hub.publish(REPO, tmp_path / "saved")
    return module


@pytest.mark.parametrize("hiccups", [["timeout"], [429], [503, 429, 429]], ids=str)
@pytest.mark.parametrize("cached", [[], ["config.json"], ["config.json", "model.safetensors"]], ids=len)
def test_a_hub_that_falters_is_asked_again(hub, published, hiccups, cached):
    for name in cached:
        hf_hub_download(REPO, name)
    hub.hiccups = list(hiccups)
    model = interp.load(REPO, device="cpu")
    assert hub.hiccups == []
    assert_close(model(TOKENS), oracles.logits(published, TOKENS), atol=1e-4, rtol=0)
    assert model.to_tokens("be").item() == 1


def test_a_hub_that_keeps_refusing_is_an_outage_in_which_the_cache_serves(hub, published):
    hub.denial = 429, "Too many requests"
    with pytest.raises(UnavailableError, match="429"):
        interp.load(REPO)
    hub.denial = None
    fingerprint = interp.load(REPO).fingerprint()
    hub.denial = 429, "Too many requests"
    assert interp.load(REPO).fingerprint() == fingerprint


def test_a_cached_model_does_not_wait_for_a_silent_hub_and_a_live_one_does_not_ask(hub, published):
    interp.load(REPO)
    hub.requests.clear()
    hub.hiccups = ["timeout"]
    assert interp.load(REPO).to_tokens("be").item() == 1
    published.name_or_path = REPO
    interp.load(published)
    assert hub.requests == [(REPO, "config.json")]
