"""Independent implementations to test against: `transformers`, `dual-attention` and plain hook loops."""

import copy
import itertools

import torch
from dual_attention import model_utils, relational_attention
from dual_attention.hf import DualAttnTransformerLM_HFHub, TransformerLM_HFHub
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from pandas.testing import assert_frame_equal
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from interp.data.patterns import Patterns
from interp.data.sampler import Sampler

relational_attention.model_utils = model_utils  # the package forgets this import, and rca and disrca need it

VOCAB = 41
_COMMON = {
    "vocab_size": VOCAB,
    "d_model": 32,
    "n_layers": 3,
    "dff": 48,
    "dropout_rate": 0.0,
    "activation": "gelu",
    "norm_first": True,
    "max_block_size": 300,
}
_DAT = _COMMON | {
    "n_heads_sa": 2,
    "n_heads_ra": 2,
    "pos_enc_type": "RoPE",
    "symbol_retrieval_kwargs": {"d_model": 32, "n_heads": 2, "n_symbols": 7},
}
_POSITIONAL = {
    "symbol_retrieval": "positional_symbols",
    "symbol_retrieval_kwargs": {"symbol_dim": 32, "max_length": 290},
}
_RELATIVE = {
    "symbol_retrieval": "position_relative",
    "symbol_retrieval_kwargs": {"symbol_dim": 32, "max_rel_pos": 4},
    "ra_kwargs": {"use_relative_positional_symbols": True},
}
_PER_LAYER = {"symbol_retriever_config": {"shared_symbol_retriever": False}}
_ONE_LIBRARY = {"symbol_retriever_config": {"shared_symbol_retriever": False, "weight_tie_symbol_library": True}}
_BIASES = {"add_bias_kv": True, "add_bias_out": True}

DAT_OPTIONS = {
    "plain": {},
    "learned positions": {"pos_enc_type": "pos_emb"},
    "positional symbols": _POSITIONAL,
    "relative symbols": _RELATIVE,
    "relative symbols, grouped": _RELATIVE | {"ra_kwargs": _RELATIVE["ra_kwargs"] | {"n_kv_heads": 1} | _BIASES},
    "relative symbols per layer": _RELATIVE | _PER_LAYER,
    "per-layer retrievers": _PER_LAYER,
    "one library": _ONE_LIBRARY,
    "one positional library": _POSITIONAL | _ONE_LIBRARY,
    "frozen scaled symbols": {
        "symbol_retrieval_kwargs": _DAT["symbol_retrieval_kwargs"] | {"scale": 0.7, "trainable_symbols": False}
    },
    "symmetric": {"ra_kwargs": {"symmetric_rels": True}},
    "many relations": {"ra_kwargs": {"n_relations": 8, "rel_proj_dim": 2}},
    **{
        f"{name} relations": {"ra_kwargs": {"rel_activation": name}}
        for name in ("relu", "sigmoid", "tanh", "gelu", "silu", "softmax")
    },
    "grouped": {"n_heads_sa": 4, "n_heads_ra": 4, "sa_kwargs": {"n_kv_heads": 2}, "ra_kwargs": {"n_kv_heads": 2}},
    "key widths": {"pos_enc_type": "pos_emb", "sa_kwargs": {"key_dim": 5}, "ra_kwargs": {"key_dim": 12}},
    "biases": {"sa_kwargs": _BIASES, "ra_kwargs": _BIASES},
    "bias false": {"bias": False},
    "shared attention": {"share_attn_params": True},
    "rca": {"ra_type": "rca"},
    "rca, tanh scores": {"ra_type": "rca", "ra_kwargs": {"activation": "tanh", "n_kv_heads": 1}},
    "rca, relative": _RELATIVE | {"ra_type": "rca"},
    "disrca": {"ra_type": "disrca", "ra_kwargs": _BIASES},
    "disrca, softmax, shared": {
        "ra_type": "disrca",
        "share_attn_params": True,
        "ra_kwargs": {"rel_activation": "softmax"},
    },
    "disrca, relative": _RELATIVE | {"ra_type": "disrca"},
    "post-norm": {"norm_first": False, "sa_kwargs": _BIASES},
    "post-rmsnorm": {"norm_first": False, "norm_type": "rmsnorm"},
    "rmsnorm": {"norm_type": "rmsnorm"},
    "no norm": {"norm_type": "none"},
    "swiglu": {"activation": "swiglu", "dff": None},
    "relu, default width": {"activation": "relu", "dff": None},
    "no sensory heads": {"n_heads_sa": 0},
    "no relational heads": {"n_heads_ra": 0},
    "uneven streams": {"n_heads_sa": 1, "n_heads_ra": 3},
    "one layer": {"n_layers": 1},
}
BASELINE_OPTIONS = {
    "baseline": {},
    "baseline, RoPE, no bias": {"pos_enc_type": "RoPE", "bias": False},
    "baseline, post-norm": {"norm_first": False, "norm_type": "rmsnorm", "activation": "swiglu"},
    "baseline, grouped": {"block_kwargs": {"attn_kwargs": {"n_kv_heads": 2, "add_bias_kv": True}}},
}
GPT2_OPTIONS = {
    "gpt2": {},
    "gpt2, depth scaling": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "activation_function": "gelu"},
    "gpt2, untied": {"tie_word_embeddings": False, "scale_attn_weights": False, "layer_norm_epsilon": 1e-2},
}
_LLAMA = {"model_type": "llama", "num_key_value_heads": 2}
_STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 75}
# Windows are shorter than the tests' prompts, and caps are low enough to bend the scores and logits of random weights.
_GEMMA = _LLAMA | {"head_dim": 12, "sliding_window": 4, "query_pre_attn_scalar": 7}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
ROTARY_OPTIONS = {
    "llama": _LLAMA,
    "llama, wide heads, biases, tied": _LLAMA
    | {"head_dim": 12, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama 3 scaling": _LLAMA
    | {"rope_parameters": _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": _LLAMA | {"model_type": "qwen2"},
    "qwen2, yarn": _LLAMA | {"model_type": "qwen2", "rope_parameters": _STRETCHED | {"rope_type": "yarn"}},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 12, "attention_bias": True} | _QWEN_WINDOW,
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 3},
    "olmo2": _LLAMA | {"model_type": "olmo2", "attention_bias": True},
    "olmo2, no bias": _LLAMA | {"model_type": "olmo2"},
    "gemma2": _GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3": _GEMMA
    | _ALTERNATING
    | {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "neox": {"model_type": "gpt_neox", "rotary_pct": 0.5},
    "neox, in series, no bias": {"model_type": "gpt_neox", "use_parallel_residual": False, "attention_bias": False},
}
PACKAGE_MODELS = [*DAT_OPTIONS, *BASELINE_OPTIONS]
ALL_MODELS = [*PACKAGE_MODELS, *GPT2_OPTIONS, *ROTARY_OPTIONS]


def arguments(name):
    if name in BASELINE_OPTIONS:
        return copy.deepcopy(_COMMON | {"n_heads": 4} | BASELINE_OPTIONS[name])
    return copy.deepcopy(_DAT | DAT_OPTIONS[name])


def depth_key(name):
    """Give what this model's configuration calls its number of layers."""
    if name in PACKAGE_MODELS:
        return "n_layers"
    if name in GPT2_OPTIONS:
        return "n_layer"
    return "num_hidden_layers"


def build(name, **changes):
    if name in GPT2_OPTIONS:
        shape = {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 300}
        options = shape | {"bos_token_id": 0, "eos_token_id": 0} | GPT2_OPTIONS[name] | changes
        return randomised(GPT2LMHeadModel(GPT2Config(**options)))
    if name in ROTARY_OPTIONS:
        shape = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
        shape |= {"num_attention_heads": 4, "max_position_embeddings": 300}
        config = AutoConfig.for_model(**shape | copy.deepcopy(ROTARY_OPTIONS[name]) | changes)
        return randomised(AutoModelForCausalLM.from_config(config))
    model_class = TransformerLM_HFHub if name in BASELINE_OPTIONS else DualAttnTransformerLM_HFHub
    return randomised(model_class(**arguments(name) | changes))


@torch.no_grad()
def randomised(module):
    """Draw every parameter anew, the biases and norm weights too, so that no zero or one can hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        spread = 0.2 if parameter.ndim == 1 else max(parameter.shape[-1], 32) ** -0.5
        centre = 1 if is_gain else 0
        parameter.copy_(centre + spread * torch.randn(parameter.shape, generator=generator))
    return module.eval()


@torch.no_grad()
def logits(module, tokens):
    return module(tokens)[0]


def random_tokens(*shape, seed=0, vocab=VOCAB):
    return torch.randint(vocab, shape, generator=torch.Generator().manual_seed(seed))


def margins(all_logits, positive, negative):
    rows = torch.arange(len(all_logits))
    return all_logits[rows, -1, positive] - all_logits[rows, -1, negative]


@torch.no_grad()
def edited_logits(model, tokens, heads, positions, edit):
    """Give the logits with `edit(z[:, positions, head], layer, head)` written over each head, by ordinary hooks."""

    def write(z, hook):
        for layer, head in heads:
            if layer == hook.layer():
                z[:, positions, head] = edit(z[:, positions, head], layer, head)

    return model.run_with_hooks(tokens, fwd_hooks=[(lambda name: name.endswith("attn.hook_z"), write)])


@torch.no_grad()
def patch_by_loop(model, donor, recipient, positions, target, answer, step=1.0):
    """Do what `patch_heads` does, with one whole forward pass a head.

    A small `step` gives the slope by finite differences.
    """
    _, cache = model.run_with_cache(donor)
    clean = margins(model(recipient), target, answer)
    effects = torch.zeros(len(donor), model.cfg.n_layers, model.cfg.n_heads, dtype=clean.dtype)

    def toward_donor(z, layer, head):
        return z + step * (cache["z", layer][:, positions, head] - z)

    for layer in range(model.cfg.n_layers):
        for head in range(model.cfg.n_heads):
            patched = edited_logits(model, recipient, [(layer, head)], positions, toward_donor)
            effects[:, layer, head] = (margins(patched, target, answer) - clean) / step
    return effects


def published_config(relations=64):
    """Give the configuration of the 343M DAT, as inferred from its authors' training script."""
    return {
        "vocab_size": 50304,
        "d_model": 1024,
        "n_layers": 24,
        "n_heads_sa": 8,
        "n_heads_ra": 8,
        "dff": None,
        "activation": "gelu",
        "bias": False,
        "dropout_rate": 0.0,
        "max_block_size": 1024,
        "norm_first": True,
        "pos_enc_type": "RoPE",
        "sa_kwargs": {"n_kv_heads": 4},
        "ra_kwargs": {"n_kv_heads": 4, "n_relations": relations, "rel_proj_dim": relations and 512 // relations},
        "symbol_retrieval_kwargs": {"d_model": 1024, "n_heads": 8, "n_symbols": 1024, "trainable_symbols": False},
    }


def identity(tokenizer, shots, seed, separator="^", **options):
    return Sampler(Patterns(["ABA", "ABB"], separator), tokenizer, shots, seed, **options)


def assert_legible(figure, width):
    drawing = figure.matplotlib(width=width)
    FigureCanvasAgg(drawing).draw()
    texts = list(drawing.texts)
    for axes in drawing.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
    for legend in drawing.legends:
        texts += legend.findobj(Text)
    assert any(text.get_text() for text in texts), f"nothing is written in {figure}"

    page = drawing.bbox.padded(1)
    for text in texts:
        box = text.get_window_extent()
        if text.get_text():
            assert page.contains(*box.p0), text
            assert page.contains(*box.p1), text
    for axes in drawing.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels() if label.get_text()]
        assert all(left.x1 <= right.x0 + 1 for left, right in itertools.pairwise(boxes)), f"ticks overlap in {figure}"


def assert_same_to_rounding(found, expected, atol, rtol=0):
    """Compare two results' tables. Rounding moves the p of a tiny effect more than it moves the effect."""
    assert expected
    assert found.keys() == expected.keys()
    for name, expected_table in expected.items():
        table = found[name]
        p_columns = expected_table.filter(regex="^p(_fwer.*)?$").columns
        assert_frame_equal(
            table.drop(columns=p_columns), expected_table.drop(columns=p_columns), atol=atol, rtol=rtol, obj=name
        )
        assert_frame_equal(table[p_columns], expected_table[p_columns], atol=0.02, rtol=0, obj=name)
