"""A dictionary is accepted by the model that it was trained on, in any dtype, and by no other."""

import copy
import itertools
from dataclasses import replace

import oracles
import pytest
import torch
from test_features import STREAM, dictionary, loaded

import interp
from interp import InterpError
from interp.edits import At
from interp.models.features.provenance import describe_model

DTYPES = ("float32", "bfloat16", "float16")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Save two runs' final checkpoints, of which the second differs a little in a single matrix."""
    folder = tmp_path_factory.mktemp("runs")
    model = interp.load("dat-tiny", device="cpu")
    model.save(folder / "run_a" / "final")
    model.blocks[1].mlp.up.weight.data *= 1.03
    model.save(folder / "run_b" / "final")
    return folder / "run_a" / "final", folder / "run_b" / "final"


@pytest.mark.parametrize("trained_in", DTYPES)
def test_a_trained_dictionary_knows_its_run_in_every_dtype(runs, trained_in, tmp_path):
    right, wrong = runs
    model = interp.load(right, dtype=trained_in)
    interp.train_features(model, At("resid_post", 1), prompts=4, size=16, k=2, steps=1, out=tmp_path, progress=False)
    for dtype in DTYPES:
        assert interp.load(right, dtype=dtype).with_features(tmp_path).dictionaries
        assert interp.load(right).to(getattr(torch, dtype)).with_features(tmp_path).dictionaries
        other = interp.load(wrong, dtype=dtype)
        with pytest.raises(InterpError, match=r"trained on .*run_a.*any_model=True"):
            other.with_features(tmp_path)
        assert other.with_features(tmp_path, any_model=True).dictionaries


def test_in_one_dtype_a_single_weight_tells_models_apart(runs):
    model = interp.load(runs[0], dtype="bfloat16")
    sae = dictionary(width=64, hook_name=STREAM, **describe_model(model))
    model.blocks[0].mlp.up.weight.data[3, 5] += 1
    with pytest.raises(InterpError, match="trained on other weights"):
        model.with_features(sae)


@pytest.mark.parametrize(("family", "native"), [("gemma2", True), ("gpt2", False)])
def test_a_live_module_is_known_after_it_is_cast(family, native):
    module = oracles.build(family)
    models = [interp.load(copy.deepcopy(module).to(dtype), native=native) for dtype in (torch.float32, torch.bfloat16)]
    for trained_on, model in itertools.permutations(models):
        assert model.with_features(dictionary(hook_name=STREAM, **describe_model(trained_on))).dictionaries


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_a_dictionary_with_no_sample_of_the_weights_goes_by_its_folder(runs, dtype, has_fingerprint):
    right, wrong = runs
    metadata = {"model_name": str(right), "hook_name": STREAM}
    if has_fingerprint:
        metadata["model_fingerprint"] = interp.load(right).fingerprint()
    sae = dictionary(width=64, **metadata)
    assert interp.load(right, dtype=dtype).with_features(sae).dictionaries
    with pytest.raises(InterpError, match="run_a"):
        interp.load(wrong, dtype=dtype).with_features(sae)


def test_a_checkpoint_that_has_moved_is_known_by_the_name_of_its_run(runs):
    right, wrong = runs
    sae = dictionary(width=64, hook_name=STREAM, model_name="/on/another/machine/run_a/final")
    assert interp.load(right).with_features(sae).dictionaries
    with pytest.raises(InterpError, match="run_a"):
        interp.load(wrong).with_features(sae)


def test_a_published_dictionary_is_not_for_an_earlier_step_of_its_model():
    sae = dictionary(hook_name=STREAM, model_name="pythia-70m-deduped")
    model = copy.deepcopy(loaded()[1])
    model.origin = replace(model.origin, name="EleutherAI/pythia-70m-deduped@main")
    assert model.with_features(sae).dictionaries
    model.origin = replace(model.origin, name="EleutherAI/pythia-70m-deduped@step1000")
    with pytest.raises(InterpError, match="step1000"):
        model.with_features(sae)
