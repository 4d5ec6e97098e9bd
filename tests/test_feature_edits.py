"""Which features a sweep covers, which tokens their edits reach, and what results say of a dictionary."""

import pandas as pd
import pytest
import torch
from hook_loop import text_of
from test_features import DATA, IDS, SIZE, STREAM, by_hand, dictionary, loaded, values
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.edits import Add, Apply, At, Mean, Noise, Scale, Set, Zero, each

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def sparse_dictionary(**metadata):
    return dictionary("TopK", settings={"k": 2}, hook_name=STREAM, **metadata)


def effects_by_feature(model, edit, **options):
    table = interp.sweep(model, each(edit, "unit"), progress=False, **options).table
    return table[1:].set_index("unit").effect


def assert_no_effect_is_left_out(model, edit, **options):
    """Compare with a sweep that names every feature, and return the features that `each` chose."""
    chosen = effects_by_feature(model, edit, **options)
    every = effects_by_feature(model, edit.narrowed(units=tuple(range(SIZE))), **options)
    assert len(chosen) < SIZE
    assert every.drop(chosen.index).abs().max() < 1e-5
    assert chosen.to_numpy() == pytest.approx(every[chosen.index].to_numpy(), abs=1e-5)
    return set(chosen.index)


STEERING = 3 * torch.randn(32, generator=torch.Generator().manual_seed(2))
BASES = {
    "steering": Add(At("resid_post", 0), STEERING),
    "steering by row": Add(At("resid_post", 1), torch.stack([STEERING.roll(row) for row in range(len(DATA))])),
    "noise": Noise(At("embed"), 2.0),
    "a clamped feature": Set(At("features", 1, [0, 1, 2, 3]), 2.0),
}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("base", BASES)
def test_each_covers_the_features_that_are_active_under_the_base(base, native):
    model = loaded(native)[1].with_features(sparse_dictionary())
    edit = Zero(At("features", 1, positions="final"))
    chosen = assert_no_effect_is_left_out(model, edit, data=DATA, base=BASES[base])
    assert chosen > set(effects_by_feature(model, edit, data=DATA).index)


def test_effects_under_steering_equal_a_splice_by_hand():
    module, plain = loaded()
    sae = sparse_dictionary()
    effects = effects_by_feature(plain.with_features(sae), Zero(At("features", 1)), data=DATA, base=BASES["steering"])
    with module.transformer.h[0].register_forward_hook(lambda _module, _inputs, output: output + STEERING):
        baseline = by_hand(sae, lambda features, _: features)
        for feature in range(SIZE):

            def zero_feature(features, _, feature=feature):
                return features.index_fill(-1, torch.tensor(feature), 0)

            without = by_hand(sae, zero_feature)
            assert effects.get(feature, 0) == pytest.approx(float((without - baseline).mean()), abs=1e-4)


def test_each_covers_the_features_of_a_longer_answer_and_of_a_means_reference():
    model = loaded()[1].with_features(sparse_dictionary())
    short = pd.DataFrame({"prompt": [text_of([1, 2])], "correct": text_of([20]), "wrong": text_of([21])})
    usual = set(effects_by_feature(model, Zero(At("features", 1)), data=short).index)

    longer = short.assign(correct=text_of([20, 7, 30, 11, 5]))
    assert assert_no_effect_is_left_out(model, Zero(At("features", 1)), data=longer) > usual
    mean = Mean(At("features", 1), reference=[text_of([9, 14]), text_of([25, 31])])
    assert assert_no_effect_is_left_out(model, mean, data=short) > usual


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("metadata", "n_skipped"),
    [({"seqpos_slice": [1, None]}, 1), ({"seqpos_slice": [3, None]}, 3), ({"seqpos_slice": [5]}, 0)],
)
def test_no_edit_reaches_the_tokens_that_training_left_out(metadata, n_skipped, native):
    sae = dictionary(hook_name=STREAM, **metadata)
    model = loaded(native)[1].with_features(sae)
    edits = [
        (Add(At("features", 1), 1.0), lambda features, _: features + 1),
        (Set(At("features", 1), 2.0), lambda features, _: torch.full_like(features, 2)),
        (Apply(At("features", 1), lambda x, rows: x - 1), lambda features, _: features - 1),
    ]
    expected = torch.stack([by_hand(sae, function, first=n_skipped) for _, function in edits])
    assert_close(values(model, [edit for edit, _ in edits]), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_the_first_token_is_found_among_prompts_of_several_lengths(method):
    model = loaded()[1].with_features(dictionary(hook_name=STREAM, seqpos_slice=[1, None]))
    prompts = [text_of(range(1, 1 + length)) for length in (8, 9, 9, 9)]
    data = pd.DataFrame({"prompt": prompts, "correct_idx": 20, "incorrect_idx": 21, "at_start": 0})
    at = At("features", 1, positions="start")
    variants = [Add(at, 1.0), Noise(at, 1.0), Scale(at, 3), Zero(At("features_error", 1, positions="start"))]
    rows = interp.sweep(model, variants, data=data, method=method).tables["sweep_prompts"]
    assert rows.effect.abs().max() < 1e-5
    assert not interp.activations(model, at, data=data).any()


@pytest.mark.parametrize("native", [True, False])
def test_the_first_token_is_found_after_padding(native):
    model = loaded(native)[1].with_features(dictionary(hook_name=STREAM, seqpos_slice=[1, None]))
    mask = torch.ones_like(IDS)
    mask[0, :2] = 0
    padded = model.run_with_cache(IDS, attention_mask=mask)[1]["features", 1][0, 2:]
    alone = model.run_with_cache(IDS[:1, 2:])[1]["features", 1][0]
    assert_close(padded, alone, atol=1e-4, rtol=0)


def test_results_say_that_a_dictionary_changed_bos(dat, tmp_path):
    model = dat.with_features(dictionary(width=64, hook_name=STREAM, prepend_bos=True))
    options = {"data": ["la^li^", "bo^bu^"], "metric": "kl"}
    interp.sweep(model, [Zero("1.1")], out=tmp_path / "run", **options)
    assert "Texts start with BOS" in repr(interp.open_run(tmp_path / "run"))
    assert "Texts start with BOS" in repr(interp.check(model))
    assert "Texts start" not in repr(interp.sweep(model, [Zero("1.1")], bos=False, **options))
    assert "Texts start" not in repr(interp.sweep(dat, [Zero("1.1")], **options))

    ids = dat.to_tokens("la^li^")
    assert torch.equal(model(ids), dat(ids))


def test_analyses_that_have_no_place_for_features_say_so(dat):
    model = dat.with_features(dictionary(width=64, hook_name=STREAM))
    with pytest.raises(InterpError, match="leave out the dictionary"):
        interp.circuit(model)
    with pytest.raises(InterpError, match="leave out the dictionary"):
        interp.faithfulness(model, edges=[("embed", "logits")])
    with pytest.raises(InterpError, match="belongs to a dictionary"):
        interp.subspace(model, At("features_error", 1, positions="query"))
