"""Dictionaries of features, against splicing them in by hand with plain hooks on `transformers`."""

import functools

import families
import oracles
import pandas as pd
import pytest
import sae_lens
import torch
from hook_loop import TOKENIZER, text_of
from sae_lens.saes.sae import SAEMetadata
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.edits import Add, At, Mean, Noise, Patch, Restore, Scale, Set, Zero, each

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

IDS, DONOR_IDS = torch.randint(35, (2, 6, 7), generator=torch.Generator().manual_seed(0))
DATA = pd.DataFrame({"prompt": map(text_of, IDS.tolist()), "donor": map(text_of, DONOR_IDS.tolist())})
DATA = DATA.assign(correct_idx=20, incorrect_idx=21)
SIZE = 48
STREAM = "blocks.1.hook_resid_post"


@functools.cache
def loaded(native=True):
    module = oracles.build("gpt2")
    options = {} if native else {"native": False}
    return module, interp.load(module, device="cpu", tokenizer=TOKENIZER, **options)


def dictionary(kind="Standard", width=None, settings=(), **metadata):
    width = width or loaded()[1].cfg.d_model
    sizes = {"d_in": width, "d_sae": SIZE}
    if "Transcoder" in kind:
        name = kind
        sizes |= {"d_out": width, "apply_b_dec_to_input": False}
    else:
        name = f"{kind}SAE"
    cfg = getattr(sae_lens, f"{name}Config")(**sizes, **dict(settings), metadata=SAEMetadata(**metadata))
    sae = getattr(sae_lens, name)(cfg)
    generator = torch.Generator().manual_seed(1)
    for parameter in sae.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return sae


@torch.no_grad()
def by_hand(sae, edit, *, of_error=False, centred=False, first=0, transcodes=False):
    """Return the margins when `edit(prompt's, donor's)` replaces the features, or the error, from position `first`."""
    module, _ = loaded()
    block = module.transformer.h[1]
    hooked_part = block.mlp if transcodes else block
    donated = None

    def splice(_, inputs, output, is_donor):
        nonlocal donated
        written = output[0] if isinstance(output, tuple) else output
        if transcodes:
            read = inputs[0]
        elif centred:
            read = written - written.mean(-1, keepdim=True)
        else:
            read = written
        target = written if transcodes else read
        features = sae.encode(read)
        rebuilt = sae.decode(features)
        original = target - rebuilt if of_error else features
        if is_donor:
            donated = original
            return
        edited = edit(original.clone(), donated)
        sae.encode(read)  # which renews any scale that it keeps for `decode`
        change = edited - original if of_error else sae.decode(edited) - rebuilt
        written[:, first:] += change[:, first:]

    for is_donor, ids in ((True, DONOR_IDS), (False, IDS)):
        with hooked_part.register_forward_hook(functools.partial(splice, is_donor=is_donor)):
            logits = module(ids).logits[:, -1]
    return logits[:, 20] - logits[:, 21]


def values(model, variants, **options):
    rows = interp.sweep(model, variants, data=DATA, progress=False, **options).tables["sweep_prompts"]
    return torch.tensor(rows.value.to_numpy()).float().view(-1, len(DATA))[1:]


def setting(cells, new):
    def edit(clean, donor):
        clean[:, *cells] = new(clean, donor)[:, *cells]
        return clean

    return edit


CASES = {
    "plain": ({}, {}),
    "top-k": ({"kind": "TopK", "settings": {"k": 12}}, {}),
    "centred": ({"model_from_pretrained_kwargs": {"center_writing_weights": True}}, {"centred": True}),
    "normalised": ({"settings": {"normalize_activations": "layer_norm"}}, {}),
    "without the first token": ({"seqpos_slice": [1, None]}, {"first": 1}),
    "transcoder": (
        {"kind": "Transcoder", "hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"},
        {"transcodes": True},
    ),
}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_edits_of_features_and_of_the_error_equal_a_splice_by_hand(case, native):
    sae_options, splice_options = CASES[case]
    module, plain = loaded(native)
    sae = dictionary(**{"hook_name": STREAM} | sae_options)
    model = plain.with_features(sae)
    some = list(range(0, SIZE, 3))
    every = slice(None)
    assert_close(model(IDS), module(IDS).logits, atol=1e-4, rtol=0)
    assert "hook_features" not in str(list(plain.hook_dict))
    variants = [
        (Zero(At("features", 1, some)), setting((every, some), lambda clean, _: 0 * clean)),
        (Scale(At("features", 1, some, 3), 2.5), setting((3, some), lambda clean, _: 2.5 * clean)),
        (Add(At("features", 1, 7, "final"), 3.0), setting((-1, 7), lambda clean, _: clean + 3)),
        (Set(At("features", 1, 5, [2, 4]), 4.0), setting(([2, 4], 5), lambda clean, _: 0 * clean + 4)),
        (Patch(At("features", 1)), lambda _, donor: donor),
        (Mean(At("features", 1, None, "final")), setting((-1,), lambda clean, donor: donor.mean(0).expand_as(clean))),
        (Patch(At("features_error", 1, None, "final")), setting((-1,), lambda _, donor: donor)),
        (Zero(At("features_error", 1)), lambda clean, _: 0 * clean),
    ]
    expected = [
        by_hand(sae, function, of_error="error" in edit.at.site, **splice_options) for edit, function in variants
    ]
    assert_close(values(model, [edit for edit, _ in variants]), torch.stack(expected), atol=2e-4, rtol=1e-4)
    intact = by_hand(sae, lambda clean, _: clean, **splice_options)
    assert min(float((margins - intact).abs().max()) for margins in expected) > 1e-3


def test_features_and_error_together_are_their_site():
    model = loaded()[1].with_features(dictionary(hook_name=STREAM))
    noise = Noise(At("embed"), 1.0)
    parts = [At("features", 1), At("features_error", 1)]
    for edit, options in ((Patch, {}), (Restore, {"base": noise})):
        both, whole = values(model, [list(map(edit, parts)), edit(At("resid_post", 1))], **options)
        assert_close(both, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("native", [True, False])
def test_each_covers_the_active_features_and_every_method_estimates_them(native):
    sae = dictionary("TopK", settings={"k": 14}, hook_name=STREAM)
    sae.W_dec.data *= 0.02  # so that effects are nearly linear
    model = loaded(native)[1].with_features(sae)
    at = At("features", 1, positions="final")
    streams = [model.run_with_cache(ids)[1][STREAM][:, -1] for ids in (IDS, DONOR_IDS)]
    active = sae.encode(torch.cat(streams)).any(0).nonzero().flatten().tolist()
    assert_close(interp.activations(model, at, data=DATA)[:, 0, :, 0], sae.encode(streams[0]), atol=1e-4, rtol=0)
    exact, gradient, integrated, screened = (
        interp.sweep(model, each(Patch(at), "unit"), data=DATA, method=method).table[1:].set_index("unit")
        for method in ("exact", "gradient", "integrated", "screen")
    )
    assert exact.index.tolist() == active
    assert 16 < len(active) < SIZE
    assert gradient.effect.to_numpy() == pytest.approx(exact.effect.to_numpy(), abs=0.1 * exact.effect.abs().max())
    assert integrated.effect.corr(exact.effect) > 0.5
    largest = exact.effect.abs().nlargest(10).index
    assert set(screened.method[largest]) == {"exact"}
    assert len(interp.sweep(model, [Zero(at)], data=DATA, metric=["kl", "loss", "accuracy"]).table) == 6


def test_variants_are_encoded_a_few_at_a_time(monkeypatch):
    sae = dictionary(hook_name=STREAM)
    model = loaded()[1].with_features(sae)
    variants = each(Scale(At("features", 1), 2), "unit")
    expected = values(model, variants)
    sizes = []
    encode = sae.encode

    def record_size(activations):
        sizes.append(len(activations))
        return encode(activations)

    monkeypatch.setattr("interp.models.features.splice._VALUES_AT_ONCE", 20 * SIZE)
    monkeypatch.setattr(sae, "encode", record_size)
    assert_close(values(model, variants), expected, atol=1e-4, rtol=0)
    assert max(sizes) <= 2 * IDS.numel() < IDS.numel() * len(expected) / 4


class Mine:
    """This dictionary's features are the stream's positive and negative parts, of which it gives back half."""

    def encode(self, x):
        return torch.cat([x, -x], -1).relu()

    def decode(self, features):
        positive, negative = features.chunk(2, -1)
        return (positive - negative) / 2


def test_any_object_serves_on_a_bridged_family_and_beside_another_dictionary():
    plain = interp.load(families.build("gptj"), tokenizer=families.tokenizer())
    model = plain.with_features(Mine(), At("mlp_out", 1)).with_features(Mine(), At("attn_out", 1), name="of_heads")
    data = pd.DataFrame({"prompt": ["ba^be^bi^", "do^du^"], "correct": "ba", "wrong": "be", "verbatim": "yes"})
    ours = interp.sweep(model, [Zero(At("features", 1)), Zero(At("of_heads_error", 1))], data=data).table
    halved = interp.sweep(plain, [Scale(At(site, 1), 0.5) for site in ("mlp_out", "attn_out")], data=data).table
    assert ours.effect.to_numpy() == pytest.approx(halved.effect.to_numpy(), abs=1e-4)
    assert ours.effect[1:].abs().min() > 1e-3


def test_check_measures_the_fit(dat):
    (fit,) = interp.check(dat.with_features(Mine(), At("resid_post", 1))).features
    assert fit.active == pytest.approx(dat.cfg.d_model, abs=0.01)
    assert fit.explained_variance <= 0.75  # as half is left over, and the mean is not variance

    class Perfect(Mine):
        def decode(self, features):
            return 2 * super().decode(features)

    report = interp.check(dat.with_features(Perfect(), At("resid_post", 1)))
    assert (report.features[0].explained_variance, report.features[0].loss_recovered) == pytest.approx((1, 1), abs=1e-4)
    assert "100.0% of the variance explained" in repr(report)


def test_top_examples_of_a_feature(dat, tmp_path):
    (tmp_path / "text.txt").write_text("la^li^la\nbo^bu^bu\nka^mi^ka\n")
    model = dat.with_features(Mine(), At("resid_post", 0))
    examples = interp.top_examples(model, At("features", 0, 3), text=tmp_path / "text.txt", k=2).table
    stream = dat.run_with_cache((tmp_path / "text.txt").read_text())[1]["resid_post", 0][0, 1:, 3]
    assert examples.value.tolist() == pytest.approx(stream.relu().topk(2).values.tolist(), abs=1e-4)


def test_bos_follows_the_dictionary(dat):
    model = dat.with_features(dictionary(width=64, hook_name=STREAM, prepend_bos=True))
    assert model.to_tokens("la^").tolist() == dat.to_tokens("la^", prepend_bos=True).tolist()
    assert dat.to_tokens("la^").shape == (1, 2)
    assert not model.run_with_cache("la^")[1]["features", 1][:, 0].any()


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({"hook_name": STREAM, "model_name": "pythia-70m"}, {}, "trained on pythia-70m"),
        ({"hook_name": STREAM, "width": 7}, {}, "width 7"),
        ({"hook_name": STREAM}, {"at": At("resid_post", 0)}, "trained at blocks.1.hook_resid_post"),
        ({"hook_name": "blocks.9.hook_resid_post"}, {}, "has no site"),
        ({"hook_name": "blocks.1.attn.hook_pattern"}, {}, "a vector of the model's own"),
        ({}, {}, "does not say where"),
        ({}, {"at": At("resid_post")}, "one site of one layer"),
        ({}, {"at": At("resid_post", 1, keys=0)}, "one site of one layer"),
        ({"hook_name": STREAM}, {"name": "resid_pre"}, "is taken"),
    ],
)
def test_a_dictionary_that_does_not_belong_is_refused(made, options, message):
    with pytest.raises(InterpError, match=message):
        loaded()[1].with_features(dictionary(**made), **options)


def test_a_trained_dictionary_fits_opens_in_sae_lens_and_knows_its_place(dat, early, tmp_path):
    at = At("z", 0, [4, 5, 6, 7])
    options = {"prompts": 50, "size": 128, "k": 8, "progress": False}
    untrained = interp.train_features(dat, at, steps=1, **options)
    trained = interp.train_features(dat, at, steps=200, out=tmp_path / "sae", **options)
    assert_close(sae_lens.SAE.load_from_disk(tmp_path / "sae").W_dec, trained.W_dec)
    before = interp.check(dat.with_features(untrained)).features[0]
    after = interp.check(dat.with_features(tmp_path / "sae")).features[0]
    assert after.explained_variance > max(0.8, before.explained_variance + 0.1)
    assert after.active <= 8

    model = dat.with_features(trained)
    parts = [Patch(At(site, 0, positions="third_items")) for site in ("features", "features_error")]
    table = interp.sweep(model, [parts, Patch(At("z", 0, at.units, "third_items"))], stage="abstraction").table
    assert table.effect.iloc[-2] == pytest.approx(table.effect.iloc[-1], abs=1e-3)
    with pytest.raises(InterpError, match="trained on dat-tiny"):
        early.with_features(trained)
    with pytest.raises(InterpError, match="overwrite"):
        interp.train_features(dat, at, steps=1, out=tmp_path / "sae", **options)
    with pytest.raises(InterpError, match="a dictionary"):
        model.save(tmp_path / "model")
