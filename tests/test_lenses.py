"""The logit lens against the original modules, and the tuned lens with its file."""

import json

import families
import numpy as np
import oracles
import package_forms
import pytest
import safetensors.torch
import torch
from safetensors import safe_open

import interp
from interp import InterpError

PROMPT = "la^li^la\nbo^bu^"


def cells(result, column):
    return result.table.pivot(index="layer", columns="position", values=column).to_numpy()


@torch.no_grad()
def lensed_by_transformers(module, tokens, scale=1.0):
    """Give log-probabilities [layer, position, vocab]. The last hidden state has been normalised already."""
    output = module(tokens, output_hidden_states=True)
    logits = [scale * module.lm_head(module.model.norm(state)) for state in output.hidden_states[1:-1]]
    return torch.cat([*logits, output.logits]).log_softmax(-1)


@pytest.mark.parametrize(("family", "is_native", "scale"), [("llama", True, 1.0), ("cohere", False, 0.5)])
def test_the_logit_lens_is_that_of_the_original_module(family, is_native, scale):
    module = families.build(family, **families.LLAMA)
    text = "la^li^"
    tokens = torch.tensor([[families.WORDS.index(word) for word in ("la", "^", "li", "^")]])
    expected = lensed_by_transformers(module, tokens, scale)
    model = interp.load(module, tokenizer=families.tokenizer())
    assert model.native == is_native
    result = interp.lens(model, text, answer="bo")

    top = expected.max(-1)
    answer = families.WORDS.index("bo")
    assert (cells(result, "token_id") == top.indices.numpy()).all()
    assert result.table.token.tolist() == [model.to_string(token) for token in top.indices.flatten()]
    assert (cells(result, "answer_rank") == 1 + (-expected).argsort(-1).argsort(-1)[..., answer].numpy()).all()
    for column, values in {
        "probability": top.values.exp(),
        "answer_probability": expected[..., answer].exp(),
        "entropy": torch.distributions.Categorical(logits=expected).entropy(),
        "kl": torch.nn.functional.kl_div(expected, expected[-1:], log_target=True, reduction="none").sum(-1),
    }.items():
        np.testing.assert_allclose(cells(result, column), values, atol=1e-4, err_msg=column)


def test_the_map_has_each_layers_token_in_its_cell(dat, tmp_path):
    result = interp.lens(dat, PROMPT, answer="bo", positions=[-1, 4], out=tmp_path)
    (panel,) = interp.open_run(tmp_path).figure().panels
    assert (panel.x_ticks, panel.y_ticks) == (["la", "^"], ["2", "1", "0"])
    assert panel.texts[0, -1] == "bo"
    assert panel.values[0, -1] == pytest.approx(float(dat(PROMPT)[0, -1].softmax(-1).max().detach()), abs=1e-5)
    assert "answer_rank" in repr(result)
    for figure in result.figures.values():
        oracles.assert_legible(figure, "single")


def test_a_long_prompt_is_drawn_in_parts_and_says_what_is_left_out(dat):
    figure = interp.lens(dat, "la^li^la\n" * 7).figure()
    assert [len(panel.x_ticks) for panel in figure.panels] == [12, 12, 12]
    assert "last 36 positions" in figure.note


def test_models_without_text_have_a_lens_too():
    vision = interp.load("dat-vision-tiny")
    image = torch.rand(1, 3, 36, 36, generator=torch.Generator().manual_seed(0))
    last = interp.lens(vision, image).table.query("position == 0").iloc[-1]
    assert last.probability == pytest.approx(float(vision(image).softmax(-1).max().detach()), abs=1e-5)
    without_tokenizer = interp.load(oracles.build("plain"))
    assert interp.lens(without_tokenizer, [3, 4]).table.input.tolist()[:2] == ["#3", "#4"]


def test_an_encoder_decoder_is_read_in_its_decoder():
    module = package_forms.build("seq2seq")
    source, target = (tensor[:1] for tensor in package_forms.inputs("seq2seq"))
    model = interp.load(module)
    expected = package_forms.output(module, source, target)[0].softmax(-1).amax(-1).detach()
    result = interp.lens(model, (source, target), stack="decoder")
    np.testing.assert_allclose(cells(result, "probability")[-1], expected, atol=1e-4)
    with pytest.raises(InterpError, match="stack='decoder'"):
        interp.lens(model, (source, target))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": [PROMPT, PROMPT]}, "one prompt, not 2"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "prompts.txt"}, "a file's name"),
        ({"positions": 40}, "out of range"),
        ({"tuned": "nowhere"}, "not a lens"),
        ({"tuned": True}, "tuned must be"),
    ],
)
def test_a_mistake_is_named(dat, arguments, message):
    with pytest.raises(InterpError, match=message):
        interp.lens(dat, **{"prompt": PROMPT} | arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lens")


@pytest.fixture(scope="module")
def tuned(dat, folder):
    return interp.train_lens(dat, shots=1, prompts=100, steps=16, out=folder)


def test_each_stage_of_training_lowers_the_kl_on_held_out_prompts(dat, tuned):
    table = tuned.result.table
    regressed = interp.train_lens(dat, shots=1, prompts=100, steps=0).result.table
    assert (table.tuned_kl < regressed.tuned_kl)[:-1].all()
    assert (regressed.gain_low > 0)[:-1].all()
    assert table.tuned_kl.iloc[-1] == table.logit_kl.iloc[-1] == 0
    oracles.assert_legible(tuned.result.figure(), "single")


def test_the_saved_file_is_an_affine_map_that_anyone_can_apply(dat, tuned, folder):
    tensors = safetensors.torch.load_file(folder / "lens.safetensors")
    stream = dat.run_with_cache(PROMPT)[1]["resid_post", 0][0].detach()
    with torch.no_grad():
        logits = dat.unembed(dat.ln_final((stream + stream @ tensors["weights"][0] + tensors["biases"][0])[None]))[0]
    for lens in (tuned, folder, tuned.save(folder.parent / "copy")):
        result = interp.lens(dat, PROMPT, tuned=lens)
        np.testing.assert_allclose(cells(result, "probability")[0], logits.softmax(-1).amax(-1), atol=1e-5)
    assert not np.allclose(cells(interp.lens(dat, PROMPT), "probability")[0], cells(result, "probability")[0])


def test_the_same_call_opens_the_saved_lens(dat, tuned, folder, monkeypatch):
    monkeypatch.setattr("interp.analyses.readouts.lens_training.fit_translators", None)
    assert interp.train_lens(dat, shots=1, prompts=100, steps=16, out=folder).checksum() == tuned.checksum()


def test_another_lens_is_another_run(dat, tuned, tmp_path):
    interp.lens(dat, PROMPT, tuned=tuned, out=tmp_path)
    with pytest.raises(InterpError, match="different run"):
        interp.lens(dat, PROMPT, tuned=interp.train_lens(dat, shots=1, prompts=10, steps=0), out=tmp_path)


def test_a_lens_refuses_other_weights_and_a_later_format(early, tuned, folder, tmp_path):
    with pytest.raises(InterpError, match=r"trained on dat-tiny, .* has other weights"):
        interp.lens(early, PROMPT, tuned=folder)
    assert len(interp.lens(interp.load("dat-tiny", dtype=torch.bfloat16), PROMPT, tuned=folder).table)

    with safe_open(folder / "lens.safetensors", "pt") as stored:
        metadata = json.loads(stored.metadata()["interp.tuned_lens"]) | {"format_version": 2}
    safetensors.torch.save_file({}, tmp_path / "lens.safetensors", {"interp.tuned_lens": json.dumps(metadata)})
    with pytest.raises(InterpError, match="format version 2"):
        interp.lens("dat-tiny", PROMPT, tuned=tmp_path)


def test_a_bridged_model_trains_on_text_and_keeps_its_weights(tmp_path):
    module = families.build("cohere")
    model = interp.load(module, tokenizer=families.tokenizer())
    before = model.fingerprint()
    text = tmp_path / "text.txt"
    text.write_text("^".join(np.random.default_rng(0).choice(families.WORDS[:35], 1500)))
    table = interp.train_lens(model, text=text, steps=2).result.table
    assert (table.gain > 0)[:-1].all()
    assert model.fingerprint() == before
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_text_that_repeats_has_nothing_to_hold_out(dat, tmp_path):
    (tmp_path / "text.txt").write_text("la^li^la\n" * 1000)
    with pytest.raises(InterpError, match="Give more text"):
        interp.train_lens(dat, text=tmp_path / "text.txt")
