"""A model with a PEFT adapter is loaded as `peft` runs it, in whatever state it is, and is left as it was."""

import contextlib
import copy
import shutil

import families
import oracles
import peft
import pytest
import torch
from conftest import slow_except
from peft.helpers import rescale_adapter_scale
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import interp
from interp import InterpError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(36).view(2, 18)  # nearly every id, since some adapters change only a few
# One family runs on our own block, and the other through the bridge.
KINDS = ("llama", "granite")
PROJECTIONS = ["q_proj", "v_proj", "down_proj"]


def lora(targets=PROJECTIONS, **options):
    options = {"task_type": "CAUSAL_LM"} | options
    return peft.LoraConfig(r=2, target_modules=targets, **options)


METHODS = {
    "lora": lambda: lora(lora_dropout=0.5),
    "lora on a tied output": lambda: lora(["lm_head", "q_proj"]),
    "lora on tied embeddings": lambda: lora(["embed_tokens"]),
    "lora on both": lambda: lora(["embed_tokens", "lm_head"]),
    "dora": lambda: lora(use_dora=True),
    "rslora": lambda: lora(use_rslora=True, alpha_pattern={"v_proj": 3}),
    "saved output": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "saved embeddings": lambda: lora(modules_to_save=["embed_tokens"]),
    "lora with trainable tokens": lambda: lora(trainable_token_indices=[3, 20]),
    "trainable tokens": lambda: peft.TrainableTokensConfig(token_indices=[3, 20]),
    "repeated layers": lambda: lora(layer_replication=[(0, 2), (1, 2)]),
    "ia3": lambda: peft.IA3Config(target_modules=PROJECTIONS, feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=PROJECTIONS),
    "vera": lambda: peft.VeraConfig(r=2, target_modules=PROJECTIONS),
    "tuned norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
}


def base_model(kind):
    return families.build(kind, **families.LLAMA, num_hidden_layers=2, tie_word_embeddings=True)


@torch.no_grad()
def adapted(base, config, second=None, size=0.1):
    """Give a model one or two adapters, and move their weights as training would."""
    untouched = {id(parameter) for parameter in base.parameters()}
    module = peft.get_peft_model(base, config)
    if second:
        module.add_adapter("second", second)
    for parameter in module.parameters():
        if id(parameter) not in untouched:
            parameter.add_(size * torch.randn_like(parameter))
    return module.eval()


def logits_by_peft(module):
    """Run a copy, since a forward pass can unmerge an adapter."""
    return families.logits(copy.deepcopy(module).float().eval(), TOKENS)


def assert_gives(model, expected):
    assert_close(model(TOKENS.to(model.device)).cpu(), expected, atol=2e-4, rtol=0)


def state_of(module):
    """Return everything about a module that loading must leave alone, in a form that can be compared."""
    state = {"config": module.config.to_dict(), "attention": module.config._attn_implementation}
    for name, tensor in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
        state[name] = id(tensor), tensor.dtype, tensor.tolist(), tensor.requires_grad, tensor.grad is None
    for name, part in module.named_modules():
        settings = ("training", "merged_adapters", "_disable_adapters", "_active_adapter", "scaling")
        state[f"settings of {name}"] = id(part), [repr(vars(part).get(setting)) for setting in settings]
        state[f"hooks of {name}"] = list(part._forward_hooks), list(part._forward_pre_hooks), "forward" in vars(part)
    return state


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", slow_except(METHODS, "lora on a tied output", "dora", "lora with trainable tokens"))
def test_each_method_gives_pefts_logits_live_and_from_its_folder(kind, method, tmp_path):
    if (kind, method) == ("granite", "repeated layers"):
        pytest.skip("peft repeats the layers of only a few families")
    base_model(kind).save_pretrained(tmp_path / "base")
    module = adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), METHODS[method]())
    module.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = logits_by_peft(module)
    assert (expected - families.logits(base_model(kind), TOKENS)).abs().max() > 0.01

    before = state_of(module.train())
    for source in (module, tmp_path / "adapter"):
        model = interp.load(source)
        assert model.native == (kind == "llama")
        assert_gives(model, expected)
    assert state_of(module) == before


@contextlib.contextmanager
def in_state(module, state):
    if "both active" in state:
        module.base_model.set_adapter(["default", "second"])
    if "second active" in state:
        module.set_adapter("second")
    if "merged" in state:  # only now, since choosing an adapter unmerges
        module.merge_adapter(["default"])
    if state == "one layer off":
        module.get_base_model().model.layers[0].self_attn.v_proj.enable_adapters(False)
    with contextlib.ExitStack() as stack:
        if "disabled" in state:
            stack.enter_context(module.disable_adapter())
        if state == "scaled":
            stack.enter_context(rescale_adapter_scale(module, 0.5))
        yield


STATES = [
    "disabled",
    "merged",
    "merged and disabled",
    "merged and both active",
    "merged and second active",
    "both active",
    "second active",
    "one layer off",
    "scaled",
]


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "float32"), ("granite", "float32"), ("llama", "bfloat16")])
@pytest.mark.parametrize("state", slow_except(STATES, "merged and disabled", "merged and both active"))
def test_an_adapter_is_loaded_in_the_state_that_it_is_in(kind, dtype, state):
    base = base_model(kind).to(getattr(torch, dtype))
    module = adapted(base, lora(), lora(["v_proj", "up_proj"]))
    module.get_base_model().model.norm.register_forward_hook(lambda *_: None)  # which must stay
    with in_state(module, state):
        before = state_of(module)
        model = interp.load(module)
        assert state_of(module) == before
        assert model.native == ((kind, dtype) == ("llama", "float32"))
        model.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
        assert state_of(module) == before
        families.logits(module, TOKENS)  # which unmerges a disabled adapter, in the weights' own type
        expected = logits_by_peft(module)
    assert_gives(model, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", slow_except(METHODS, "lora with trainable tokens", "saved output"))
def test_a_disabled_adapter_is_left_out_however_small_its_effect(kind, method):
    if method == "repeated layers":
        pytest.skip("the layers stay repeated")
    module = adapted(base_model(kind), METHODS[method](), size=1e-3)
    with module.disable_adapter():
        model = interp.load(module)
    assert model.fingerprint() == interp.load(base_model(kind)).fingerprint()


@pytest.mark.skipif(not hasattr(peft, "PacaConfig"), reason="an older peft")
def test_an_adapter_that_writes_into_sixteen_bit_weights_as_it_runs_is_not_lost():
    module = adapted(base_model("llama").bfloat16(), peft.PacaConfig(target_modules=PROJECTIONS))
    before = state_of(module)
    assert_close(interp.load(module)(TOKENS), logits_by_peft(module), atol=0.05, rtol=0)
    assert state_of(module) == before


def test_adapters_that_lie_beside_the_same_weights_are_told_apart_by_their_state():
    module = adapted(base_model("llama").bfloat16(), lora(), lora())
    fingerprints = []
    for state in ("as it is", "as it is", "disabled", "scaled", "second active"):
        with in_state(module, state):
            fingerprints.append(interp.load(module).fingerprint())
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 4


def test_merging_into_shared_weights_after_loading_is_refused_and_a_copy_is_unaffected():
    module = adapted(base_model("granite").bfloat16(), lora())
    model = interp.load(module)
    module.merge_and_unload()
    with pytest.raises(InterpError, match="merged or unmerged since"):
        model(TOKENS)

    module = adapted(base_model("granite"), METHODS["lora on a tied output"]())
    expected = logits_by_peft(module)
    model = interp.load(module)
    module.merge_and_unload()
    assert_gives(model, expected)


def test_an_adapter_that_merges_wrongly_stays_beside_its_weights(monkeypatch, tmp_path):
    base_model("llama").save_pretrained(tmp_path / "base")
    module = adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora())
    module.save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *_: torch.tensor(0.1))
    for source in (module, tmp_path / "adapter"):
        model = interp.load(source)
        assert not model.native
        assert_gives(model, logits_by_peft(module))


@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_on_pefts_wrapper_is_not_dropped(kind):
    module = adapted(base_model(kind), lora())
    module.register_forward_hook(lambda _, inputs, output: (2 * output.logits,))
    with pytest.raises(InterpError, match="its logits differ"):
        interp.load(module)


@pytest.mark.slow
def test_other_wrappers_of_adapters_give_their_own_logits(tmp_path):
    mixed = peft.get_peft_model(base_model("llama"), lora(init_lora_weights=False), mixed=True)
    mixed.add_adapter("second", peft.LoHaConfig(r=2, target_modules=PROJECTIONS, init_weights=False))
    mixed.set_adapter(["default", "second"])
    injected = peft.inject_adapter_in_model(lora(["lm_head"], init_lora_weights=False), base_model("llama"))
    attached = base_model("llama")
    attached.add_adapter(lora(init_lora_weights=False))
    attached.disable_adapters()
    for module in (mixed, injected, attached):
        assert_gives(interp.load(module), logits_by_peft(module))

    module = adapted(base_model("llama"), METHODS["lora on a tied output"]())
    assert_gives(interp.load(torch.compile(module)), logits_by_peft(module))
    module.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    base_model("llama").save_pretrained(tmp_path / "both")
    shutil.copytree(tmp_path / "adapter", tmp_path / "both", dirs_exist_ok=True)
    assert_gives(interp.load(tmp_path / "both"), logits_by_peft(module))


def test_an_adapter_on_a_dat_is_merged():
    module = adapted(oracles.build("plain"), lora(["wq", "wv"], task_type=None))
    assert_gives(interp.load(module), oracles.logits(module, TOKENS))


REFUSED = {
    "Activated LoRA": lambda: lora(alora_invocation_tokens=[5, 6]),
    "PROMPT_TUNING": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "PREFIX_TUNING": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "P_TUNING": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", slow_except(REFUSED, "Activated LoRA", "PREFIX_TUNING"))
def test_an_adapter_that_is_no_change_to_weights_is_refused_by_name_unless_it_is_disabled(method, dtype, tmp_path):
    base_model("llama").save_pretrained(tmp_path / "base")
    module = adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype), REFUSED[method]())
    module.save_pretrained(tmp_path / "adapter")
    for source in (module, tmp_path / "adapter"):
        with pytest.raises(InterpError, match=method):
            interp.load(source, dtype=dtype)
    with module.disable_adapter():
        model = interp.load(module)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype)
    assert_gives(model, logits_by_peft(base))


def test_a_classifiers_adapter_is_not_taken_for_a_language_models(tmp_path):
    base_model("llama").save_pretrained(tmp_path / "base")
    module = adapted(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora(task_type="SEQ_CLS"))
    module.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InterpError, match="output layer for classes"):
        interp.load(tmp_path / "adapter")
