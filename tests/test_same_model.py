"""What is loaded is the model that `transformers` would run, from the commit that was asked for, or is refused."""

import inspect
import io
import json
import re
import shutil

import oracles
import peft
import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import interp
from interp import InterpError
from interp.errors import UnavailableError
from interp.models.loading.address import step_in
from interp.models.loading.families import gemma, gpt2, llama, neox
from interp.models.loading.tokenizer import word_tokenizer

TOKENS = oracles.random_tokens(2, 11)
REPO = "someone/model"
KNOWN_KEYS = llama.KEYS | {"gpt2": gpt2.KEYS, "gpt_neox": neox.KEYS, "gemma2": gemma.KEYS, "gemma3_text": gemma.KEYS}


def assert_same(model, module):
    assert_close(model(TOKENS.to(model.device)).cpu(), oracles.logits(module, TOKENS), atol=1e-4, rtol=0)


def saved(module, folder, **changes):
    module.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


@pytest.mark.parametrize("kind", KNOWN_KEYS)
def test_every_key_that_transformers_has_or_reads_is_accounted_for(kind):
    """This test fails when `transformers` adds a key. Follow that key, refuse it, or list it as inert."""
    config = AutoConfig.for_model(kind)
    module = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    source = inspect.getsource(module).split("class Gemma3MultiModalProjector")[0]  # the rest reads images
    read = set(re.findall(r"""\bconfig(?:\.|, ")(\w+)""", source)) - {"text_config"}
    assert len(read) > 10
    assert {key for key in {*config.to_dict(), *read} if key not in KNOWN_KEYS[kind]} == set()


def test_a_key_from_a_later_transformers_sends_the_model_through_the_bridge(tmp_path, monkeypatch):
    folder = saved(oracles.build("llama"), tmp_path)
    older = llama.KEYS["llama"].honoured.replace("rms_norm_eps", "")
    monkeypatch.setitem(llama.KEYS, "llama", type(llama.KEYS["llama"])(older))
    assert interp.load(folder).native
    folder = saved(oracles.build("llama"), tmp_path, rms_norm_eps=0.1)
    assert_same(interp.load(folder), AutoModelForCausalLM.from_pretrained(folder))
    with pytest.raises(InterpError, match=r"does not know \(rms_norm_eps"):
        interp.load(folder, native=True)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rms_norm_eps": 0.1, "hidden_act": "relu", "sliding_window": 2, "partial_rotary_factor": 0.5}),
        ("llama", {"auto_map": {"AutoTokenizer": ["a.B", None]}, "pretraining_tp": 2}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2, "layer_types": None}),
        ("qwen2", {"sliding_window": 3, "max_window_layers": 0, "layer_types": None, "mlp_bias": True}),
        ("mistral", {"sliding_window": None, "attention_bias": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("gemma2", {"hidden_act": "relu", "attn_logit_softcapping": None, "rms_norm_eps": 0.1}),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 2, "final_logit_softcapping": 2.0}),
        ("gemma3", {"rope_parameters": None, "rope_local_base_freq": 50.0, "rope_theta": 900.0, "layer_types": None}),
        ("neox", {"layer_norm_eps": 0.1, "hidden_act": "gelu_fast"}),
    ],
)
def test_a_key_in_a_file_does_what_it_does_in_transformers(name, changes, tmp_path):
    folder = saved(oracles.build(name), tmp_path, **changes)
    assert_same(interp.load(folder), AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}),
        ("llama", {"is_causal": False}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
        ("gpt2", {"add_cross_attention": True}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 5.0}),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}),
    ],
)
def test_a_key_that_is_not_followed_is_refused_before_the_weights_download(name, changes, hub, tmp_path):
    hub.publish(REPO, saved(oracles.build(name), tmp_path / "saved", **changes))
    with pytest.raises(InterpError, match=f"{next(iter(changes))} in its configuration"):
        interp.load(REPO, native=True)
    assert (REPO, "model.safetensors") not in hub.requests


def test_gemma_3_with_an_image_encoder_gives_its_language_model(tmp_path):
    text = oracles.build("gemma3").config.to_dict() | {"final_logit_softcapping": 2.0}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    assert [key for key in config.to_dict() if key not in gemma.WRAPPER_KEYS] == []
    module = oracles.randomised(transformers.Gemma3ForConditionalGeneration(config))
    for source in (module, saved(module, tmp_path)):
        assert_same(interp.load(source), module)


def with_lora():
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(oracles.build("llama"), config).eval()


def test_a_live_adapter_is_merged_in_a_copy():
    module = with_lora()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert (oracles.logits(module, TOKENS) - oracles.logits(oracles.build("llama"), TOKENS)).abs().max() > 0.1
    assert_same(interp.load(module), module)
    assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert_same(interp.load(module.merge_and_unload()), module)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InterpError, match=r"PROMPT_TUNING adapter.*cannot be merged"):
        interp.load(peft.get_peft_model(oracles.build("llama"), tuning))


def test_an_adapter_holds_wherever_it_comes_from(hub, tmp_path):
    module = with_lora()
    base = saved(oracles.build("llama"), tmp_path / "base")
    module.peft_config["default"].base_model_name_or_path = str(base)
    module.save_pretrained(tmp_path / "adapter")
    both = shutil.copytree(tmp_path / "adapter", tmp_path / "both")
    shutil.copytree(base, both, dirs_exist_ok=True)
    hub.publish("someone/adapter", tmp_path / "adapter")
    hub.publish("someone/both", both)
    attached = AutoModelForCausalLM.from_pretrained(both)
    for source in (tmp_path / "adapter", both, "someone/adapter", "someone/both", attached):
        assert_same(interp.load(source), module)
    assert_same(interp.load(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), module)


@pytest.mark.parametrize("change", ["hook", "forward", "buffer", "hook on a DAT"])
def test_a_live_module_that_computes_something_else_is_refused(change):
    module = oracles.build("plain" if change.endswith("DAT") else "llama")
    if change == "forward":

        class Sharpened(type(module)):
            def forward(self, tokens):
                return (1.1 * super().forward(tokens).logits,)

        module.__class__ = Sharpened
    elif change == "buffer":
        module.model.rotary_emb.inv_freq *= 2
    else:
        mlp = module.model.layers[1].mlp if change == "hook" else module.layers.blocks[1].ff_block
        mlp.register_forward_hook(lambda _, inputs, output: 0.5 * output)
    with pytest.raises(InterpError, match="its logits differ"):
        interp.load(module)


def test_a_live_module_in_bfloat16_is_checked_as_closely_as_any(tmp_path):
    module = AutoModelForCausalLM.from_pretrained(saved(oracles.build("llama"), tmp_path), dtype=torch.bfloat16)
    assert interp.load(module).dtype == module.dtype == torch.bfloat16
    module.model.layers[1].mlp.register_forward_hook(lambda _, inputs, output: 0.9 * output)
    with pytest.raises(InterpError, match="its logits differ"):
        interp.load(module)


@pytest.mark.parametrize("name", ["gpt2", "plain", "gemma3", "neox"])
@pytest.mark.parametrize(("theirs", "ours"), [("bfloat16", "float32"), ("float64", "float16"), ("float16", "float64")])
def test_a_live_module_of_any_precision_passes_the_check(name, theirs, ours):
    module = oracles.build(name).to(getattr(torch, theirs))
    assert interp.load(module, dtype=ours, device="cpu").dtype == getattr(torch, ours)


@pytest.mark.parametrize("name", ["llama", "neox", "plain"])
def test_a_live_module_that_was_cast_is_checked_as_closely_as_any(name):
    module = oracles.build(name).bfloat16()
    mlp = next(part for path, part in module.named_modules() if path.endswith(("1.mlp", "1.ff_block")))
    mlp.register_forward_hook(lambda _, inputs, output: 0.9 * output)
    with pytest.raises(InterpError, match="its logits differ"):
        interp.load(module)


@pytest.mark.parametrize("name", ["llama", "qwen2, yarn", "gemma3", "neox"])
@pytest.mark.parametrize("casts", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32]])
def test_the_copy_of_a_module_that_was_cast_follows_it_along_a_long_prompt(name, casts):
    module = oracles.build(name)
    tokens = oracles.random_tokens(1, 300)
    for dtype in casts:
        module.to(dtype)
    model = interp.load(module, device="cpu")
    assert_close(model(tokens), oracles.logits(module.float(), tokens), atol=1e-4, rtol=0)


def test_a_live_module_and_its_folder_are_one_model(tmp_path):
    module = oracles.build("gemma3")
    assert interp.load(module).fingerprint() == interp.load(saved(module, tmp_path)).fingerprint()


def test_a_live_module_whose_logits_cannot_be_compared_is_refused():
    module = oracles.build("llama")
    module.lm_head.register_forward_hook(lambda _, inputs, output: output.index_fill(-1, torch.tensor(0), -torch.inf))
    with pytest.raises(InterpError, match="not finite"):
        interp.load(module)


@pytest.mark.parametrize("place", ["folder", "hub"])
@pytest.mark.parametrize("size", [4, 48])  # within the padding of its 41 ids, and beyond it
def test_a_resized_module_does_not_get_its_old_tokenizer(place, size, hub, tmp_path):
    folder = tmp_path / "saved"
    checkpoint(folder, 0.1, ["a", "b"])
    hub.publish(REPO, folder)
    module = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = word_tokenizer(["a", "b"])
    if place == "hub":
        module.name_or_path = REPO
    assert interp.load(module).to_tokens("b").item() == 1
    tokenizer.add_tokens(["c"])
    module.resize_token_embeddings(size, mean_resizing=False)
    with pytest.raises(InterpError, match=rf"resized from 41 ids to {size}.*tokenizer=\.\.\."):
        interp.load(module).to_tokens("b")
    assert interp.load(module)([3]).shape == (1, 1, size)
    assert interp.load(module, tokenizer=tokenizer).to_tokens("c").item() == 3


def test_a_gpt2_that_was_grown_to_the_padded_size_does_not_get_gpt2s_tokenizer(tmp_path):
    module = AutoModelForCausalLM.from_pretrained(saved(oracles.build("gpt2", vocab_size=50257, n_embd=4), tmp_path))
    module.resize_token_embeddings(50258, pad_to_multiple_of=64, mean_resizing=False)
    with pytest.raises(InterpError, match="resized from 50,257 ids to 50,304"):
        interp.load(module).to_tokens("a")


def test_a_live_module_with_dropout_on_or_no_output_layer_passes_the_check():
    module = oracles.build("gpt2").train()
    for source in (module, module.transformer):
        model = interp.load(source)
        assert module.transformer.drop.training
    assert_same(model, module.eval())


def test_eight_bit_weights_that_nothing_explains_are_refused(tmp_path):
    folder = saved(oracles.build("llama"), tmp_path / "saved")
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InterpError, match=r"quantised.*float8"):
        interp.load(folder)


def test_a_dtype_can_be_named():
    assert interp.load("dat-tiny", dtype="float64", device="cpu").dtype == torch.float64
    for dtype in ("half precision", torch.int8):
        with pytest.raises(InterpError, match="dtype must be one of"):
            interp.load("dat-tiny", dtype=dtype)


@torch.no_grad()
def test_scores_beyond_the_range_of_float16_stay_finite_in_a_cache():
    module = oracles.build("neox")
    module.gpt_neox.layers[1].attention.query_key_value.weight.view(4, 3, 8, 32)[:, :2] *= 400
    model = interp.load(module, dtype=torch.float16, device="cpu")
    logits, cache = model.run_with_cache(TOKENS)
    assert cache["attn_scores", 1].abs().max() > torch.finfo(torch.float16).max
    assert_close(logits, model(TOKENS), atol=0.05, rtol=0)


def test_end_tokens_are_where_transformers_stops(tmp_path, dat):
    module = oracles.build("llama")
    continuation = module.generate(TOKENS[:1], max_new_tokens=6, min_new_tokens=6, do_sample=False)[0, 11:].tolist()
    module.generation_config.eos_token_id = [2, continuation[3]]
    folder = saved(module, tmp_path / "chat")
    stopped = AutoModelForCausalLM.from_pretrained(folder).generate(TOKENS[:1], max_new_tokens=6, do_sample=False)
    for source in (module, folder, interp.load(folder).save(tmp_path / "again")):
        assert interp.load(source).end_tokens == {2, int(stopped[0, -1])}
    (folder / "generation_config.json").unlink()
    assert interp.load(folder).end_tokens == {module.config.eos_token_id}
    assert dat.end_tokens == {dat.tokenizer.eos_token_id}
    assert interp.load(oracles.build("plain")).end_tokens == frozenset()


@pytest.fixture(scope="module")
def sentence_pieces(tmp_path_factory):
    """A tiny Llama whose vocabulary is only in a `tokenizer.model`."""
    folder = tmp_path_factory.mktemp("pieces")
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a bobcat and the cat"] * 20),
        model_writer=written,
        model_type="bpe",
        vocab_size=295,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return saved(oracles.build("llama", vocab_size=295), folder)


def test_a_sentencepiece_file_is_read_and_its_labels_keep_their_spaces(sentence_pieces):
    model = interp.load(sentence_pieces)
    reference = AutoTokenizer.from_pretrained(sentence_pieces)
    text = "the cat\nsat"
    assert model.to_tokens(text)[0].tolist() == reference(text, add_special_tokens=False).input_ids
    assert "".join(model.to_str_tokens(text)) == f" {text}"
    labels = [model.to_str_tokens([token])[0] for token in range(295)]
    assert [model.to_single_token(label) for label in labels] == list(range(295))


def test_text_that_begins_with_bos_gets_no_second_one(sentence_pieces):
    model = interp.load(sentence_pieces)
    for text in ("<s>the cat", "the cat"):
        assert model.to_str_tokens(text, prepend_bos=True).count("<s>") == 1


def test_parts_of_a_character_have_labels_of_their_own(gpt2):
    labels = gpt2.to_str_tokens("猫犬 🙂")
    assert "".join(labels[:-1]) == "".join(f"\\x{byte:02x}" for byte in "猫犬".encode())
    assert len(set(gpt2.to_str_tokens(range(1000)))) == 1000


def checkpoint(folder, eps, words=None):
    """A Llama that `eps` tells from others, with a tokenizer of these words."""
    module = oracles.build("llama", rms_norm_eps=eps)
    module.save_pretrained(folder)
    if words:
        word_tokenizer(words).save_pretrained(folder)
    return module


def test_revisions_and_subfolders_load_their_own_checkpoints_and_can_be_replayed(hub, tmp_path):
    early = checkpoint(tmp_path / "early", 0.1)
    inner = checkpoint(tmp_path / "main" / "runs" / "checkpoint-20", 0.2)
    last = checkpoint(tmp_path / "main", 0.3, ["a", "b"])
    branch = hub.publish(REPO, tmp_path / "early", "step1000")
    main = hub.publish(REPO, tmp_path / "main")
    loads = [
        (interp.load(REPO), last, main, None),
        (interp.load(REPO, revision="step1000"), early, branch, 1000),
        (interp.load(f"{REPO}@step1000"), early, branch, 1000),
        (interp.load(REPO, subfolder="runs/checkpoint-20"), inner, main, 20),
        (interp.load(tmp_path / "main", subfolder="runs/checkpoint-20"), inner, None, 20),
    ]
    assert len({model.origin.name for model, *_ in loads}) == 4
    for model, *_ in loads[-2:]:
        assert model.to_tokens("b").item() == 1, "the tokenizer is at the top"

    checkpoint(tmp_path / "later", 0.4)
    for name in ("main", "step1000"):
        hub.publish(REPO, tmp_path / "later", name)
    for model, module, commit, step in loads:
        assert (model.origin.revision, model.origin.step) == (commit, step)
        assert_same(model, module)
        assert_same(interp.load(model.origin.source), module)
    assert_same(interp.load(REPO, revision=branch), early)


def test_every_file_is_from_one_commit_and_loads_again_offline(hub, tmp_path):
    module = checkpoint(tmp_path / "first", 0.1, ["a", "b"])
    checkpoint(tmp_path / "second", 0.2, ["b", "a"])
    hub.publish(REPO, tmp_path / "first")
    model = interp.load(REPO)
    hub.publish(REPO, tmp_path / "second")
    assert model.to_tokens("b").item() == 1
    hub.online = False
    again = interp.load(REPO)
    assert_same(again, module)
    assert again.to_tokens("b").item() == 1


@pytest.mark.parametrize("form", ["shards", "bin"])
@pytest.mark.parametrize("outage", ["offline mode", "no answer"])
def test_files_that_were_cached_one_by_one_load_offline(form, outage, hub, tmp_path, monkeypatch):
    module = oracles.build("gpt2", vocab_size=50257, n_embd=4)
    folder = tmp_path / "saved"
    module.save_pretrained(folder, max_shard_size="100KB" if form == "shards" else "1GB")
    if form == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(module.state_dict(), folder / "pytorch_model.bin")
    names = [path.name for path in folder.iterdir()]
    word_tokenizer(["a"]).save_pretrained(folder)
    hub.publish(REPO, folder)
    for name in names:
        hf_hub_download(REPO, name)
    hub.online = False
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", outage == "offline mode")
    model = interp.load(REPO)
    assert_same(model, module)
    with pytest.raises(UnavailableError, match=f"the tokenizer of {REPO}"):  # and GPT-2's does not stand in for it
        model.to_tokens("a")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (f"{REPO}@step7", {}, "no revision 'step7'"),
        (f"{REPO}@step7", {"revision": "step8"}, "Give only one"),
        (f"{REPO}@", {}, "revision must be a name"),
        (REPO, {"revision": 1000}, "revision must be a name"),
        (REPO, {"subfolder": "../other"}, "subfolder must be a name"),
        (REPO, {"subfolder": "nowhere"}, "main:nowhere.*does not offer it"),
        ("dat-tiny@step5", {}, "only one checkpoint"),
        ("saved@step5", {}, "only the hub has revisions"),
        ("saved", {"subfolder": "nowhere"}, "no subfolder 'nowhere'"),
    ],
)
def test_a_checkpoint_that_does_not_exist_is_never_replaced_by_another(
    name, options, message, hub, tmp_path, monkeypatch
):
    checkpoint(tmp_path / "saved", 0.1)
    hub.publish(REPO, tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InterpError, match=message):
        interp.load(name, **options)


def test_the_step_is_known_from_a_record_or_a_name(dat, tmp_path):
    assert dat.origin.step == dat.origin.training["steps"] > 0
    state = {"model": oracles.build("plain").state_dict(), "config": oracles.arguments("plain"), "step": 5}
    torch.save(state, tmp_path / "step9.pt")
    assert interp.load(tmp_path / "step9.pt").origin.step == 5
    steps = {"step0": 0, "stage1-step140000-tokens294B": 140000, "global_step_30": 30}
    steps |= dict.fromkeys(("main", "step10k", "step1.5k", "footstep3"), None)
    for name, step in steps.items():
        assert step_in(name) == step, name
