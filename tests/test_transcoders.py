"""`with_features` takes a transcoder for each layer at once, and refuses those that it would misread."""

import oracles
import pytest
import torch
from test_features import dictionary
from torch.testing import assert_close
from transcoders import Transcoder, of_sae_lens

import interp
from interp import InterpError
from interp.edits import At

IDS = oracles.random_tokens(1, 5)
OF_MLPS = {"at": At("mlp_out"), "reads": At("mlp_normed")}


@pytest.fixture(scope="module")
def plain():
    return interp.load(oracles.build("gpt2"), device="cpu")


def assert_has_transcoders(model, layers=(0, 1, 2)):
    _, cache = model.run_with_cache(IDS)
    assert [site.layer() for site in model.sites("hook_features")] == list(layers)
    for layer in layers:
        assert_close(cache["features", layer], Transcoder(32, layer).encode(cache["mlp_normed", layer]))


def test_a_list_a_mapping_and_folders_give_each_layer_its_transcoder(plain, tmp_path):
    transcoders = [of_sae_lens(32, layer) for layer in range(3)]
    for layer, transcoder in enumerate(transcoders):
        transcoder.save_model(tmp_path / f"layer-{layer}")
    (tmp_path / "figures").mkdir()
    for source in (transcoders[::-1], dict(enumerate(transcoders)), tmp_path, str(tmp_path / "layer-{layer}")):
        assert_has_transcoders(plain.with_features(source))
    assert not plain.dictionaries


def test_at_gives_the_layers_of_transcoders_that_have_no_metadata(plain):
    transcoders = [Transcoder(32, layer) for layer in range(3)]
    assert_has_transcoders(plain.with_features(torch.nn.ModuleList(transcoders), **OF_MLPS))
    assert_has_transcoders(plain.with_features({2: transcoders[2]}, **OF_MLPS), [2])
    outer_layers = plain.with_features(transcoders[::2], At("mlp_out", [0, -1]), reads=At("mlp_normed"))
    assert_has_transcoders(outer_layers, [0, 2])


def test_dictionaries_that_do_not_match_their_layers_are_refused(plain):
    first = of_sae_lens(32, 0)
    refusals = [
        ({1: first}, {}, "given for layer 1 was trained at blocks.0.hook_mlp_out"),
        ({"mlp": first}, {}, "keys of several dictionaries are their layers"),
        ({3: first}, {}, "keys of several dictionaries are their layers"),
        ([first, first], {}, "is taken in layer 0"),
        ([], {}, "empty"),
        ([Transcoder(32, 0)] * 2, OF_MLPS, "2 dictionaries for the 3 layers"),
        ([Transcoder(32, 0)], {"at": At("mlp_out", 0), "reads": At("mlp_normed", 1)}, "other layers"),
    ]
    for source, options, message in refusals:
        with pytest.raises(InterpError, match=message):
            plain.with_features(source, **options)


@pytest.mark.usefixtures("hub")
def test_a_layer_of_a_cross_layer_transcoder_is_refused_by_name(plain, tmp_path):
    (tmp_path / "W_dec_0.safetensors").touch()
    writes_to_all = Transcoder(32, 0)
    writes_to_all.W_dec = torch.nn.Parameter(torch.zeros(24, 3, 32))
    sources = [
        ("mntss-gemma-2-2b-2.5m-clt-as-per-layer:layer_{layer}", {}),  # before anything is downloaded
        (tmp_path, {}),
        (of_sae_lens(32, 0, neuronpedia_id="gemma-2-2b/0-clt-hp"), {}),  # as sae-lens loads that release
        (of_sae_lens(32, 0, hook_name_out="blocks.2.hook_mlp_out"), {}),
        ({0: writes_to_all}, OF_MLPS),
    ]
    for source, options in sources:
        with pytest.raises(InterpError, match="cross-layer transcoder"):
            plain.with_features(source, **options)


def test_a_transcoder_that_was_loaded_as_an_autoencoder_is_refused(plain):
    misread = dictionary(hook_name="blocks.0.ln2.hook_normalized", hook_name_out="blocks.0.hook_mlp_out")
    with pytest.raises(InterpError, match="architecture of an autoencoder"):
        plain.with_features(misread)
