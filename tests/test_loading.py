"""Every tensor is accounted for, and a bad checkpoint is refused with its cause."""

import errno
import json
import math
import os
import re
from pathlib import Path

import oracles
import pytest
import torch
from huggingface_hub import file_download
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import interp
from interp import InterpError, InterpWarning
from interp.analyses.check import PASSAGE
from interp.models import devices
from interp.models.loading.sources import BUNDLED, bundled_names

TOKENS = oracles.random_tokens(2, 7)


@pytest.fixture
def folder(tmp_path):
    oracles.build("plain").save_pretrained(tmp_path / "dat")
    return tmp_path / "dat"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value != "drop"}
    (folder / "config.json").write_text(json.dumps(kept))


@pytest.mark.parametrize("name", ["one library", "baseline", "gpt2"])
def test_the_hub_path_reads_folders_written_by_the_authors_code(name, hub, tmp_path):
    module = oracles.build(name)
    options = {"max_shard_size": "40KB"} if name == "gpt2" else {}
    module.save_pretrained(tmp_path / "saved", **options)
    commit = hub.publish("someone/model", tmp_path / "saved")
    model = interp.load("someone/model", device="cpu")
    assert_close(model(TOKENS), oracles.logits(module, TOKENS), atol=1e-4, rtol=0)
    assert model.origin.revision == commit


def test_an_unsupported_model_is_refused_before_its_weights_download(hub, folder):
    (folder / "config.json").write_text('{"model_type": "bert"}')
    hub.publish("someone/bert", folder)
    with pytest.raises(InterpError, match=r"'bert' model, which is no decoder"):
        interp.load("someone/bert")
    assert {file for _, file in hub.requests} == {"config.json", "adapter_config.json"}


@pytest.mark.parametrize("online", [True, False])
def test_an_unknown_name_gets_the_nearest_bundled_one(hub, online):
    hub.online = online
    with pytest.raises(InterpError, match="Did you mean 'dat-tiny'"):
        interp.load("dat-tinny")


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ("offline", "Check its name and your connection"),
        ("gated", "Accept its terms"),
        ("no weights", "has no weights"),
        ("no shard", "lacks model-00002"),
        ("dropped", "run again: finished files are kept"),
        ("full disk", "Free some space"),
        ("cut short", "cut short.*hf download someone/model --force-download"),
    ],
)
def test_each_failure_of_the_hub_says_what_to_do(hub, tmp_path, monkeypatch, failure, advice):
    oracles.build("gpt2").save_pretrained(tmp_path / "saved", max_shard_size="40KB")
    (shard,) = (tmp_path / "saved").glob("model-00002*")
    if failure == "cut short":
        shard.write_bytes(shard.read_bytes()[:-9])
    elif failure == "no shard":
        shard.unlink()
    elif failure == "no weights":
        shard.with_name("model.safetensors.index.json").unlink()
    hub.publish("someone/model", tmp_path / "saved")
    hub.online = failure != "offline"
    hub.gated = {"someone/model"} if failure == "gated" else set()
    download_errors = {
        "dropped": OSError("Consistency check failed: file should be of size 9 but has size 4"),
        "full disk": OSError(errno.ENOSPC, "No space left on device"),
    }
    error = download_errors.get(failure)
    download = file_download.http_get

    def fails_at_the_shard(url, *args, **kwargs):
        if error and url.endswith(shard.name):
            raise error
        return download(url, *args, **kwargs)

    monkeypatch.setattr(file_download, "http_get", fails_at_the_shard)
    with pytest.raises(InterpError, match=advice):
        interp.load("someone/model")


@pytest.mark.parametrize(
    ("denial", "token", "advice"),
    [
        ((401, "Invalid credentials in Authorization header"), "made-up", "rejects your token.*HF_TOKEN"),
        ((401, "User Access Token is expired"), "made-up", "rejects your token"),
        ((401, "Invalid username or password."), None, "Unknown model.*If it is private"),
        ((403, "Please enable access to public gated repositories"), "made-up", "denies access.*read gated"),
    ],
)
def test_a_denial_is_told_from_an_unknown_model_and_the_cache_still_serves(
    hub, folder, monkeypatch, denial, token, advice
):
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token_to_send", lambda _: token)
    hub.publish("someone/model", folder)
    hub.denial = denial
    with pytest.raises(InterpError, match=advice):
        interp.load("someone/model")
    hub.denial = None
    fetched = interp.load("someone/model")
    hub.denial = denial
    assert interp.load("someone/model").fingerprint() == fetched.fingerprint()


@pytest.mark.usefixtures("brief_final_test")
def test_a_name_that_is_both_bundled_and_a_folder_is_refused(dat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dat-tiny").mkdir()
    assert interp.load("dat-tiny").fingerprint() == dat.fingerprint(), "a folder that holds no model"
    trained = interp.train("dat-tiny", steps=2, out="dat-tiny", device="cpu")
    assert trained.origin.step == 2
    with pytest.raises(InterpError, match=r"both a bundled model and a folder.*Write \./dat-tiny") as refusal:
        interp.load("dat-tiny")
    for folder in ("./dat-tiny", Path("dat-tiny"), trained.origin.source):
        assert interp.load(folder).fingerprint() == trained.fingerprint()
    advised_name = str(refusal.value).split("or write ")[1][:-1]
    assert interp.load(advised_name).fingerprint() == dat.fingerprint()


@pytest.mark.parametrize(
    ("name", "advice"), [("bos", "bos to an analysis, or prepend_bos"), ("torch_dtype", "mean 'dtype'")]
)
def test_an_unknown_argument_is_refused(name, advice):
    with pytest.raises(InterpError, match=f"no argument '{name}'.*{advice}"):
        interp.load("dat-tiny", **{name: True})


@pytest.mark.parametrize("name", ["plain", "gpt2"])
def test_a_live_module_is_left_as_it_was(name):
    module = oracles.build(name).train()
    before = {key: value.clone() for key, value in module.state_dict().items()}
    with torch.no_grad():
        for parameter in interp.load(module).parameters():
            parameter.zero_()
    assert module.training
    assert_close(module.state_dict(), before, atol=0, rtol=0)


def test_absent_keys_take_the_packages_defaults_and_unknown_keys_are_refused(tmp_path):
    module = oracles.build("learned positions")
    module.save_pretrained(tmp_path)
    edit_config(tmp_path, pos_enc_type="drop", norm_type="drop", ra_type="drop")
    assert_close(interp.load(tmp_path, device="cpu")(TOKENS), oracles.logits(module, TOKENS), atol=1e-4, rtol=0)
    edit_config(tmp_path, ra_kwargs={"shiny": 1}, rope_theta=500)
    with pytest.raises(InterpError, match=r"rope_theta, ra_kwargs\.shiny.*remove them"):
        interp.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("layers.norm.bias"), "missing tensors: layers.norm.bias"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected tensors: extra"),
        (lambda tensors: tensors.update({"layers.norm.bias": torch.ones(3)}), r"layers.norm.bias has shape \[3\]"),
        (lambda tensors: tensors["layers.norm.bias"][4:5].fill_(math.nan), "layers.norm.bias is not all finite"),
        (
            lambda tensors: tensors.update(
                {"layers.token_embedder.weight": torch.ones(41, 32), "layers.final_out.weight": torch.zeros(41, 32)}
            ),
            "should be tied",
        ),
    ],
)
def test_every_tensor_is_accounted_for(folder, damage, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InterpError, match=message):
        interp.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layers": 2}, "unexpected tensors: layers.*2"),
        ({"ra_kwargs": {"symmetric_rels": True}}, "should be tied"),
        ({"d_model": "drop"}, "lacks d_model"),
        ({"d_model": "wide"}, "d_model|wrong type"),
        ({"n_heads_sa": 3}, "cannot be divided among 5 heads"),
        ({"symbol_retrieval": "rel_sym_attn"}, "rel_sym_attn"),
        ({"ra_kwargs": {"use_relative_positional_symbols": True}}, "must be set together"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(InterpError, match=message):
        interp.load(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "last.pt"])
def test_a_file_that_is_cut_short_is_named(folder, file):
    torch.save({"model": oracles.build("plain").state_dict(), "config": oracles.arguments("plain")}, folder / "last.pt")
    content = (folder / file).read_bytes()
    (folder / file).write_bytes(content[: len(content) // 2])
    with pytest.raises(InterpError, match=f"{file} is corrupt"):
        interp.load(folder / file if file == "last.pt" else folder)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": {}, "config": {"note": MakesAFolder()}}, tmp_path / "last.pt")
    with pytest.raises(InterpError, match="without running code"):
        interp.load(tmp_path / "last.pt")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_from_a_newer_release_is_refused(tmp_path):
    for file in (BUNDLED / "dat-tiny").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_config(tmp_path, format_version=99)
    with pytest.raises(InterpError, match=r"format version 99.*Upgrade"):
        interp.load(tmp_path)


def test_text_without_a_tokenizer_says_what_to_do(folder):
    with pytest.raises(InterpError, match=r"no tokenizer.*tokenizer=\.\.\."):
        interp.load(folder)("some text")


def test_a_dat_with_the_padded_vocabulary_gets_gpt2s_tokenizer(gpt2, tmp_path):
    oracles.build("plain", vocab_size=50304).save_pretrained(tmp_path)
    model = interp.load(tmp_path)
    assert model.to_tokens("Hello there").tolist() == gpt2.to_tokens("Hello there").tolist()
    assert model.to_str_tokens([15496, 50300]) == ["Hello", "<unused 50300>"]
    with pytest.warns(InterpWarning, match="implausible"):
        assert interp.check(model).plausible is False


def test_another_family_with_that_vocabulary_size_does_not():
    with pytest.raises(InterpError, match="no tokenizer"):
        interp.load(oracles.build("neox", vocab_size=50304))("some text")


def test_a_tokenizer_saved_beside_a_dat_is_used(dat, tmp_path):
    oracles.build("plain", vocab_size=67).save_pretrained(tmp_path)
    dat.tokenizer.save_pretrained(tmp_path)
    assert interp.load(tmp_path).to_str_tokens("la^li") == ["la", "^", "li"]


def test_check_gives_transformers_perplexity(gpt2):
    from transformers import AutoModelForCausalLM

    ids = gpt2.to_tokens(PASSAGE)
    loss = AutoModelForCausalLM.from_pretrained(gpt2.origin.name)(ids, labels=ids).loss.item()
    report = interp.check(gpt2)
    assert report.perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    assert report.plausible
    assert report.parameters == 124_439_808
    assert report.tensors_loaded == 148


def test_a_device_that_disagrees_with_the_cpu_is_not_used(monkeypatch):
    monkeypatch.setattr(devices, "accelerators", lambda: ["cuda", "mps"])
    tried = []

    def flips_signs_on_cuda(device, model, inputs):
        tried.append(device.type)
        return model(*inputs) * (-1 if device.type == "cuda" else 1)

    monkeypatch.setattr(devices, "_logits_on", flips_signs_on_cuda)
    with pytest.warns(InterpWarning, match="Not using cuda"):
        interp.load("dat-tiny")
    assert tried == ["cuda", "mps"]
    with pytest.raises(InterpError, match="failed its self-check"):
        interp.load("dat-tiny", device="cuda")


@pytest.mark.usefixtures("no_ruleless_control")
@pytest.mark.parametrize("name", [name for name in bundled_names() if not re.search("vision|text", name)])
def test_bundled_models_are_small_and_as_accurate_as_their_cards_say(name):
    assert sum(file.stat().st_size for file in (BUNDLED / name).iterdir()) < 2_000_000
    card = (Path(__file__).parents[1] / "models" / f"{name}.md").read_text(encoding="utf-8")
    assert f"| Parameters | {interp.load(name).n_parameters:,} |" in card
    stated = [float(accuracy) for accuracy in re.findall(r"\| (\d\.\d{3}) \[", card)]
    table = interp.evaluate(name, shots=[4, 10], prompts=500).table.query("rule != 'all'")
    assert list(table.accuracy) == pytest.approx(stated, abs=0.05 if name.endswith("early") else 0.01)
    if "calls its perplexity implausible" not in card:
        assert interp.check(name).plausible
