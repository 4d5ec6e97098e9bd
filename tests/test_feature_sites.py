"""A dictionary of `sae-lens` gets the activations that it was trained on, and computes what it does there."""

import functools

import families
import oracles
import pytest
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata
from test_features import IDS, STREAM, Mine, dictionary, loaded
from torch.testing import assert_close
from transformer_lens.model_bridge.sources import build_bridge_from_module

import interp
from interp import InterpError
from interp.edits import At
from interp.models.features.dictionary import Dictionary

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*model_from_pretrained_kwargs")


def build(family):
    return families.build(family) if family in families.FAMILIES else oracles.build(family)


@functools.cache
def module_and_model(family, native=None):
    module = build(family)
    return module, interp.load(module, device="cpu", native=native)


@torch.no_grad()
def bridge_cache(family, **processing):
    """Return the activations that `sae-lens` would train on, from TransformerLens's bridge."""
    module = build(family)
    module.set_attn_implementation("eager")
    bridge = build_bridge_from_module(module, type(module).__name__, hf_config=module.config, model_name=family)
    if processing:
        options = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
        switched_off = dict.fromkeys(options, False)
        bridge.process_weights(**switched_off | processing)
    return bridge.run_with_cache(IDS)[1]


def assert_reads(model, sae, activations, **options):
    cache = model.with_features(sae, **options).run_with_cache(IDS)[1]
    assert_close(cache["features", 1], sae.encode(activations.flatten(2)), atol=1e-3, rtol=1e-4)


MODULES = {
    "gpt2": "transformer.h.1 .attn .attn.c_proj .mlp .mlp.c_proj .ln_2",
    "llama": "model.layers.1 .self_attn .self_attn.o_proj .mlp .mlp.down_proj .post_attention_layernorm",
    "neox": "gpt_neox.layers.1 .attention .attention.dense .mlp .mlp.dense_4h_to_h .post_attention_layernorm",
    "gemma2": "model.layers.1 .post_attention_layernorm .pre_feedforward_layernorm .post_feedforward_layernorm",
    "olmo2": "model.layers.1 .post_attention_layernorm .post_feedforward_layernorm",
    "gptj": "transformer.h.1 .attn .mlp",
    "stablelm": "model.layers.1 .self_attn .mlp .mlp.down_proj .post_attention_layernorm",
}


@pytest.mark.parametrize("family", MODULES)
def test_a_modules_name_means_its_output(family):
    module, model = module_and_model(family)
    block, *parts = MODULES[family].split()
    for name in [block] + [block + part for part in parts]:
        assert_reads(model, dictionary(hook_name=name), families.seen(module, IDS, name, before=False))


ON_ANY_MODEL = "hook_in hook_out attn.o.hook_in mlp.hook_in mlp.out.hook_in hook_attn_out hook_mlp_out"
WITHOUT_OUTPUT_NORMS = "attn.hook_out attn.o.hook_out mlp.hook_out mlp.out.hook_out ln2.hook_in ln2.hook_out"


@pytest.mark.parametrize(
    ("family", "native", "further_hooks"),
    [
        ("gpt2", True, WITHOUT_OUTPUT_NORMS),
        ("gpt2", False, WITHOUT_OUTPUT_NORMS),
        ("gemma2", True, "ln1_post.hook_out ln2_post.hook_out ln2.hook_in ln2.hook_out ln2.hook_normalized"),
    ],
    ids=["gpt2", "bridged gpt2", "gemma2"],
)
def test_a_hook_of_the_bridge_means_what_it_does_there(family, native, further_hooks):
    model = module_and_model(family, native)[1]
    cache = bridge_cache(family)
    for hook in f"{ON_ANY_MODEL} {further_hooks}".split():
        activations = cache[f"blocks.1.{hook}"].flatten(2)
        assert_reads(model, dictionary(hook_name=f"blocks.1.{hook}", width=activations.shape[-1]), activations)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma2", "blocks.1.mlp.hook_out"),  # before a norm
        ("olmo2", "model.layers.1.mlp"),
        ("granite", "blocks.1.mlp.hook_out"),  # before a factor
        ("granite", "model.layers.1.mlp"),
        ("bloom", "transformer.h.1.mlp"),  # with the residual stream added
        ("gpt2", "transformer.h.1.ln_1"),
    ],
)
def test_an_output_that_is_none_of_our_sites_is_refused(family, name):
    for at in (None, At("mlp_out", 1)):
        with pytest.raises(InterpError, match="has no site that holds"):
            module_and_model(family)[1].with_features(dictionary(hook_name=name), at)


def test_at_places_a_module_that_is_not_known_and_must_agree_with_one_that_is():
    module, model = module_and_model("gpt2")
    name = "transformer.h.1.mlp.c_fc"
    sae = dictionary(hook_name=name, width=128)
    with pytest.raises(InterpError, match="Say which site"):
        model.with_features(sae)
    assert_reads(model, sae, families.seen(module, IDS, name, before=False), at=At("pre", 1))
    with pytest.raises(InterpError, match=r"trained at blocks\.1"):
        model.with_features(sae, At("pre", 0))

    sae = dictionary(hook_name="transformer.h.1")
    assert_reads(model, sae, families.seen(module, IDS, "transformer.h.1", before=False), at=At("resid_post", 1))
    with pytest.raises(InterpError, match=r"trained at blocks\.1\.hook_resid_post"):
        model.with_features(sae, At("resid_pre", 1))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_stream_is_centred_where_transformer_lens_centres_it(family, native):
    model = module_and_model(family, native)[1]
    options = {"center_writing_weights": True}
    cache = bridge_cache(family, **options)
    hooks = {"hook_resid_post": "hook_resid_post", "hook_mlp_out": "hook_mlp_out", "hook_mlp_in": "hook_resid_mid"}
    for hook, holder in hooks.items():
        sae = dictionary(hook_name=f"blocks.1.{hook}", model_from_pretrained_kwargs=options)
        assert_reads(model, sae, cache[f"blocks.1.{holder}"])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_transcoder_reads_and_writes_as_in_a_model_with_folded_weights(family):
    options = {"fold_ln": True, "center_writing_weights": True}
    cache = bridge_cache(family, **options)
    transcoder = dictionary("Transcoder", hook_name="blocks.1.mlp.hook_in", model_from_pretrained_kwargs=options)
    ours = module_and_model(family)[1].with_features(transcoder).run_with_cache(IDS)[1]
    error = cache["blocks.1.hook_mlp_out"] - transcoder(cache["blocks.1.mlp.hook_in"])
    assert_close(ours["features_error", 1], error, atol=1e-3, rtol=0)


ARCHITECTURES = {
    "Standard": {"normalize_activations": "constant_norm_rescale"},
    "Gated": {},
    "JumpReLU": {},
    "TopK": {"k": 6, "rescale_acts_by_decoder_norm": True},
    "MatchingPursuit": {"max_iterations": 2},
    "SkipTranscoder": {},
    "JumpReLUSkipTranscoder": {},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_error_is_what_the_dictionarys_own_forward_leaves(kind):
    is_transcoder = "Transcoder" in kind
    read = "blocks.1.hook_resid_mid" if is_transcoder else STREAM
    written = "blocks.1.hook_mlp_out" if is_transcoder else STREAM
    sae = dictionary(kind, settings=ARCHITECTURES[kind], hook_name=read)
    cache = loaded()[1].with_features(sae).run_with_cache(IDS)[1]
    assert_close(cache["features_error", 1], cache[written] - sae(cache[read]), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("takes_heads_apart", [True, False])
def test_a_dictionary_of_heads(takes_heads_apart):
    sae = dictionary(settings={"reshape_activations": "hook_z"}, hook_name="blocks.1.attn.hook_z")
    _, model = loaded()
    z = model.run_with_cache(IDS)[1]["z", 1]
    expected = sae.encode(z)
    if not takes_heads_apart:
        sae.turn_off_forward_pass_hook_z_reshaping()
    _, cache = model.with_features(sae).run_with_cache(IDS)
    assert_close(cache["features", 1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"hook_name": "blocks.1.attn.hook_z", "hook_head_index": 9}, "has no site"),
        ({"hook_name": "blocks.1.attn.hook_v", "hook_head_index": 1}, "several heads"),
        (
            {"hook_name": "blocks.1.attn.hook_z", "model_from_pretrained_kwargs": {"fold_value_biases": True}},
            "fold_value_biases",
        ),
    ],
)
def test_heads_that_are_not_those_of_its_training_are_refused(metadata, message):
    with pytest.raises(InterpError, match=message):
        module_and_model("llama")[1].with_features(dictionary(width=8, **metadata))


def test_features_that_depend_on_earlier_tokens_are_refused():
    class Running(Mine):
        def encode(self, x):
            return super().encode(x.cumsum(0))

    with pytest.raises(InterpError, match="depend on the other tokens"):
        loaded()[1].with_features(Running(), At("resid_post", 1))

    metadata = SAEMetadata(hook_name=STREAM)
    cfg = sae_lens.TemporalSAEConfig(d_in=32, d_sae=64, n_heads=2, bottleneck_factor=4, metadata=metadata)
    with pytest.raises(InterpError, match=r"TemporalSAE .* earlier tokens"):
        loaded()[1].with_features(sae_lens.TemporalSAE(cfg))


def test_a_folder_opens_on_the_models_device_in_float32(tmp_path):
    sae = dictionary(hook_name=STREAM).to(torch.bfloat16)
    sae.cfg.device = "cuda"  # where it was trained
    sae.save_model(tmp_path)
    _, model = loaded()
    activations = model.run_with_cache(IDS)[1][STREAM]
    features = model.with_features(tmp_path).run_with_cache(IDS)[1]["features", 1]
    assert_close(features, sae.float().encode(activations), atol=1e-4, rtol=0)
    assert Dictionary(tmp_path, torch.device("meta")).module.W_dec.is_meta
