"""Vision models and encoder-decoders: equal to `dual-attention`, and analysed as a plain hook loop would."""

import numpy as np
import oracles
import package_forms
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.models.devices import accelerators

TARGET = torch.tensor([1, 2, 3])
ANSWER = torch.tensor([4, 0, 1])
STACKS = [
    ("vision", "plain", None, "blocks.{}.attn"),
    ("vision", "mean", None, "blocks.{}.attn"),
    ("vision", "relative", None, "blocks.{}.attn"),
    ("seq2seq", "plain", "encoder", "encoder.blocks.{}.attn"),
    ("seq2seq", "post-norm", "decoder", "decoder.blocks.{}.attn"),
    ("seq2seq", "plain", "cross", "decoder.blocks.{}.cross"),
]


def hooked(form, option="plain", device="cpu"):
    return interp.load(package_forms.build(form, True, option), device=device)


def margin(logits, positive, negative):
    return oracles.margins(logits if logits.ndim == 3 else logits[:, None], positive, negative)


def as_one_argument(inputs):
    """Return inputs as `patch_heads` takes them: a source and a target stay a pair, and images stand alone."""
    return inputs if len(inputs) == 2 else inputs[0]


def as_text(ids):
    return " ".join(map(str, ids.tolist()))


@pytest.fixture(scope="module")
def vision():
    return interp.load("dat-vision-tiny", device="cpu")


@pytest.fixture(scope="module")
def sorter(tmp_path_factory):
    return interp.train("dat-sort", out=tmp_path_factory.mktemp("sort"), steps=800, device="cpu", progress=False)


@pytest.mark.parametrize(("form", "dual", "option"), package_forms.NAMES)
def test_outputs_equal_the_packages_and_survive_saving(form, dual, option, tmp_path):
    module = package_forms.build(form, dual, option)
    inputs = package_forms.inputs(form, option)
    model = interp.load(module, device="cpu")
    expected = package_forms.output(module, *inputs)
    assert_close(model(*inputs), expected, atol=1e-4, rtol=0)
    assert_close(model.run_with_cache(*inputs)[0], expected, atol=1e-4, rtol=0)
    reloaded = interp.load(model.save(tmp_path), device="cpu")
    assert torch.equal(reloaded(*inputs), model(*inputs))


@pytest.mark.parametrize("form", ["vision", "seq2seq"])
def test_an_edit_at_any_hook_reaches_the_output(form):
    model = hooked(form)
    inputs = package_forms.inputs(form)
    baseline, clean = model.run_with_cache(*inputs)
    assert model.hook_dict
    assert set(clean.keys()) == set(model.hook_dict)
    for name in model.hook_dict:
        noise = torch.randn(clean[name].shape, generator=torch.Generator().manual_seed(0))
        edited = model.run_with_hooks(*inputs, fwd_hooks=[(name, lambda x, hook, noise=noise: x + noise)])
        assert (edited - baseline).abs().max() > 1e-3, name
    if form == "seq2seq":
        assert clean["decoder.blocks.1.cross.hook_pattern"].shape == (3, 2, 4, 7)


@pytest.mark.parametrize(("form", "option", "stack", "place"), STACKS)
@torch.no_grad()
def test_patching_equals_a_hook_loop(form, option, stack, place):
    model = hooked(form, option)
    donor = package_forms.inputs(form, seed=0)
    recipient = package_forms.inputs(form, seed=1)
    _, cache = model.run_with_cache(*donor)
    clean = margin(model(*recipient), TARGET, ANSWER)
    pair = [as_one_argument(donor), as_one_argument(recipient)]
    for positions, where in (([3], [3]), ([0, 2], [0, 2]), ("all", slice(None))):
        effects = interp.patch_heads(model, *pair, positions, target=TARGET, answer=ANSWER, stack=stack)
        for layer, head in np.ndindex(effects.shape[1:]):

            def write(z, hook, where=where, head=head):
                z[:, where, head] = cache[hook.name][:, where, head]

            logits = model.run_with_hooks(*recipient, fwd_hooks=[(f"{place.format(layer)}.hook_z", write)])
            assert_close(effects[:, layer, head], margin(logits, TARGET, ANSWER) - clean, atol=1e-4, rtol=0)
    assert effects.abs().max() > 1e-2


@pytest.mark.parametrize(("form", "option", "stack", "place"), STACKS)
@torch.no_grad()
def test_ablation_and_amplification_of_a_file_equal_hooks(form, option, stack, place, tmp_path):
    model = hooked(form, option)
    inputs = package_forms.inputs(form)
    if form == "vision":
        prompts = [tmp_path / f"{index}.png" for index in range(3)]
        for path, pixels in zip(prompts, inputs[0], strict=True):
            levels = (pixels.sigmoid() * 255).byte()
            Image.fromarray(levels.permute(1, 2, 0).numpy()).save(path)
        inputs = (prompts,)
    else:
        prompts = [f"{as_text(source)} -> {as_text(target)}" for source, target in zip(*inputs, strict=True)]
    table = pd.DataFrame({"prompt": map(str, prompts), "correct": TARGET.tolist(), "wrong": ANSWER.tolist()})
    options = {"heads": "0.1", "mode": ["mean", "scale"], "scale": [0, 3], "positions": "all", "controls": 1}
    rows = interp.intervene(model, data=table, stack=stack, **options).tables["interventions_prompts"]
    if stack:
        assert set(rows["stack"]) == {stack}
    else:
        assert "stack" not in rows
    edits = {"mode == 'mean'": lambda z: z.mean(0), "scale == 0": lambda z: 0 * z, "scale == 3": lambda z: 3 * z}
    for query, edit in edits.items():

        def write(z, hook, edit=edit):
            z[:, :, 1] = edit(z[:, :, 1])

        logits = model.run_with_hooks(*inputs, fwd_hooks=[(f"{place.format(0)}.hook_z", write)])
        margins = rows.query(f"condition == 'target' and {query}").margin.to_numpy()
        assert margins == pytest.approx(margin(logits, TARGET, ANSWER).numpy(), abs=1e-4)


def test_the_bundled_vision_model_plays_its_game_on_new_shapes(vision):
    assert interp.evaluate(vision, prompts=200).table.query("rule == 'all'").accuracy.item() > 0.97
    no, yes = interp.game_pairs("same", 50)
    assert vision(no).argmax(-1).sum() <= 2
    assert vision(yes).argmax(-1).sum() >= 48
    assert interp.check(vision).perplexity is None


def test_the_analyses_run_on_games_and_draw(vision, tmp_path):
    streams = interp.mediate(vision, pairs=16, out=tmp_path).tables["mediation_streams"]
    assert set(streams.stage) == {"counterfactual"}
    whole = interp.patch(vision, site="resid", pairs=16)
    assert whole.table.token.tolist()[:3] == ["class", "0,0", "0,1"]
    # A pair differs in one patch, so patching each input in turn adds up to the whole change.
    assert whole.table.query("layer == 0").effect_normalised.sum() == pytest.approx(1, abs=1e-3)
    others = [
        interp.patch(vision, site="relations", pairs=12),
        interp.paths(vision, receivers="1.0", pairs=12),
        interp.smoothing(vision, prompts=4),
        interp.open_run(tmp_path),
    ]
    for result in (whole, *others):
        oracles.assert_legible(next(iter(result.figures.values())), "double")


def test_sorting_trains_and_a_relation_tracks_order(sorter):
    assert interp.evaluate(sorter, prompts=100).table.accuracy.item() > 0.9
    source = torch.tensor([[20, 3, 31, 11, 7, 26, 0, 15]])
    assert sorter(source, [[8, 5, 1, 7, 3, 2, 6, 0]]).argmax(-1).tolist() == [[5, 1, 7, 3, 2, 6, 0, 4]]
    cache = sorter.run_with_cache(source, torch.tensor([[8]]))[1]
    panels = interp.relation_map(cache, 0).panels
    order = (source.T - source).sign().numpy()
    assert list(panels[0].x_ticks) == list(map(str, source[0].tolist()))
    correlations = [np.corrcoef(panel.values.ravel(), order.ravel())[0, 1] for panel in panels]
    assert max(map(abs, correlations)) > 0.5
    assert interp.attention_map(cache, 0, stack="cross").panels[0].values.shape == (1, 8)
    assert interp.mediate(sorter, stack="cross", pairs=16).table.effect_normalised.sum() > 0.5


@pytest.mark.parametrize("game", ["same", "occurs", "xoccurs", "between", "match-pattern"])
def test_a_games_answer_can_be_read_from_its_pixels(game):
    def cells(image):
        cut = image.reshape(3, 3, 12, 3, 12).transpose(1, 3, 0, 2, 4).reshape(9, -1)
        return {index: cell.tobytes() for index, cell in enumerate(cut) if cell.any()}

    def pattern_of(row):
        return [row.index(thing) for thing in row]

    def answer(scene):
        things = list(scene.values())
        if game in ("same", "between"):
            return things[0] == things[-1]
        if game == "match-pattern":
            return pattern_of(things[:3]) == pattern_of(things[3:])
        return things[0] in things[1:] and (game == "occurs" or len(set(things[1:])) == 3)

    shapes = {}
    for held_out in (False, True):
        no, yes = interp.game_pairs(game, 200, held_out=held_out)
        assert [answer(cells(image)) for image in (*no, *yes)] == [False] * 200 + [True] * 200
        assert all(cells(first).keys() == cells(second).keys() for first, second in zip(no, yes, strict=True))
        lit = yes.any(1).reshape(-1, 3, 12, 3, 12).transpose(0, 1, 3, 2, 4).reshape(-1, 144)
        shapes[held_out] = {cell.tobytes() for cell in lit if cell.any()}
    assert not shapes[False] & shapes[True]


def test_an_image_map_shows_the_sources_row_over_its_patches():
    model = hooked("vision", "oblong")
    (pixels,) = package_forms.inputs("vision", "oblong")
    cache = model.run_with_cache(pixels)[1]
    figure = interp.image_map(cache, 1, (3, 1), prompt=2)
    assert_close(figure.panels[2].values, cache["pattern", 1][2, 2, 11, 1:].view(4, 3).double().numpy())
    relations = cache["blocks.1.attn.hook_relations"][2, 11, 1:, 1]
    assert_close(figure.panels[-1].values, relations.view(4, 3).double().numpy())
    oracles.assert_legible(figure, "double")
    assert len(figure.plotly().layout.images) == 6
    assert not np.isnan(interp.attention_map(cache, 0).panels[0].values).any()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "L", "LA", "1", "I;16", "turned"])
def test_ordinary_image_files_give_the_same_pixels(vision, tmp_path, mode):
    upright = np.zeros((36, 36), np.uint8)
    upright[:12, 12:] = 255
    large = Image.fromarray(upright).resize((720, 360), 0)
    options = {}
    if mode == "turned":
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = 6
        large = large.rotate(90, expand=True)
    elif mode == "I;16":
        large = Image.fromarray(np.asarray(large).astype(np.uint16) * 257)
    else:
        large = large.convert(mode)
    path = tmp_path / ("a.jpg" if mode in ("CMYK", "turned") else "a.png")
    large.save(path, quality=100, **options)
    expected = torch.tensor(upright / 255).float().expand(1, 3, -1, -1)
    assert_close(vision.to_pixels(path), expected, atol=0.03, rtol=0)


def test_the_wrong_kind_of_input_gets_a_plain_message(vision, dat, sorter, tmp_path, command):
    Image.new("RGB", (5, 5)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("not a picture")
    for call, message in (
        (lambda: dat(torch.rand(1, 3, 36, 36)), "not an image"),
        (lambda: dat(str(tmp_path / "a.png")), "not an image"),
        (lambda: vision("la^li^"), "images, not text"),
        (lambda: vision(torch.tensor([[1, 2]])), "is a vision model"),
        (lambda: vision(tmp_path / "b.png"), "not an image that can be read"),
        (lambda: sorter("la^li^"), "encoder-decoder"),
        (lambda: interp.route(vision), "needs a language model"),
        (lambda: interp.study(model=vision), "needs a language model"),
        (lambda: interp.mediate(vision, stage="induction"), "needs a language model"),
        (lambda: interp.evaluate(vision, task="letters"), "needs a language model"),
        (lambda: interp.evaluate(dat, task="same"), "needs a vision model"),
        (lambda: interp.evaluate(hooked("vision")), "Give it data"),
        (lambda: interp.evaluate(dat, stack="encoder"), "one stack"),
        (lambda: interp.intervene(vision), "Name the heads"),
    ):
        with pytest.raises(InterpError, match=message):
            call()
    assert "not an image" in command("explore", "--model", "dat-tiny", "--image", "a.png")[0]
    assert "images, not text" in command("explore", "--model", "dat-vision-tiny", "--text", "la")[0]


@pytest.mark.skipif(not accelerators(), reason="no GPU")
@pytest.mark.parametrize(("form", "option", "stack", "place"), STACKS)
def test_a_gpu_patches_as_the_cpu_does(form, option, stack, place):
    pair = [as_one_argument(package_forms.inputs(form, seed=seed)) for seed in (0, 1)]
    on_gpu, on_cpu = (
        interp.patch_heads(hooked(form, option, device), *pair, "all", target=TARGET, answer=ANSWER, stack=stack)
        for device in (accelerators()[0], "cpu")
    )
    assert_close(on_gpu, on_cpu, atol=1e-3, rtol=0)
