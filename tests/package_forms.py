"""The vision models and encoder-decoders of `dual-attention`, with random weights, across their options."""

import copy

import oracles
import torch
from dual_attention.seq2seq_models import Seq2SeqDualAttnTransformer, Seq2SeqTransformer
from dual_attention.vision_models import VisionDualAttnTransformer, VisionTransformer

_BLOCK = {"dff": 48, "dropout_rate": 0.0, "activation": "gelu", "norm_first": True}
_BIASES = {"add_bias_kv": True, "add_bias_out": True}
_SYMBOLS = {
    "symbolic_attention": {"d_model": 32, "n_heads": 2, "n_symbols": 7},
    "positional_symbols": {"symbol_dim": 32, "max_length": 12},
    "position_relative": {"symbol_dim": 32, "max_rel_pos": 3},
}
_OF_ANY_BLOCK = {
    "plain": {},
    "post-norm": {"norm_first": False},
    "rmsnorm, swiglu, no bias": {"norm_type": "rmsnorm", "activation": "swiglu", "bias": False},
    "no norm, relu": {"norm_type": "none", "activation": "relu"},
}
_OF_DUAL_BLOCKS = {
    "positional": {"symbols": "positional_symbols", "ra_kwargs": {"symmetric_rels": True, "n_relations": 4}},
    "relative": {"symbols": "position_relative", "ra_kwargs": {"use_relative_positional_symbols": True}},
    "softmax relations": {"ra_kwargs": {"rel_activation": "softmax"}},
    "grouped, biases": {"sa_kwargs": _BIASES | {"n_kv_heads": 1}, "ra_kwargs": _BIASES | {"n_kv_heads": 1}},
    "rca": {"ra_type": "rca"},
    "disrca": {"ra_type": "disrca"},
    "no sensory heads": {"n_heads_sa": 0},
    "no relational heads": {"n_heads_ra": 0},
}
_OF_FORM = {
    "vision": {"mean": {"pool": "mean"}, "oblong": {"image_shape": (1, 12, 8), "patch_size": (4, 2)}},
    "seq2seq": {
        "vectors": {"input_spec": {"type": "vector", "dim": 5}, "output_spec": {"type": "vector", "dim": 3}},
        "depths, untied": {"n_layers_dec": 3, "tie_weights": False},
    },
}


def _options(form, dual):
    options = [*_OF_ANY_BLOCK, *_OF_FORM[form]]
    if dual:
        options += _OF_DUAL_BLOCKS
    return options


NAMES = [(form, dual, option) for form in _OF_FORM for dual in (True, False) for option in _options(form, dual)]


def build(form, dual=True, option="plain"):
    heads = {"n_heads_sa": 2, "n_heads_ra": 2} if dual else {"n_heads": 4}
    block_options = (_OF_ANY_BLOCK | _OF_DUAL_BLOCKS).get(option, {})
    block = copy.deepcopy(_BLOCK | heads | block_options)
    symbols = block.pop("symbols", "symbolic_attention")
    shared = {"d_model": 32}
    if dual:
        shared |= {"symbol_retrieval": symbols, "symbol_retrieval_kwargs": _SYMBOLS[symbols]}
    form_options = _OF_FORM[form].get(option, {})

    if form == "vision":
        shape = {"image_shape": (3, 12, 12), "patch_size": (4, 4), "num_classes": 5, "n_layers": 2}
        model_class = VisionDualAttnTransformer if dual else VisionTransformer
        return oracles.randomised(model_class(**shape | shared | block | form_options))
    shape = {
        "input_spec": {"type": "token", "vocab_size": 11},
        "output_spec": {"type": "token", "vocab_size": 9},
        "out_dim": 9,
        "n_layers_enc": 2,
        "n_layers_dec": 2,
        "in_block_size": 10,
        "out_block_size": 8,
        "encoder_kwargs": block,
        "decoder_kwargs": block | {"n_heads_cross": 2},
    }
    model_class = Seq2SeqDualAttnTransformer if dual else Seq2SeqTransformer
    return oracles.randomised(model_class(**shape | shared | form_options))


def inputs(form, option="plain", seed=0):
    generator = torch.Generator().manual_seed(seed)
    if form == "vision":
        image_shape = (1, 8, 12) if option == "oblong" else (3, 12, 12)
        return (torch.randn(3, *image_shape, generator=generator),)
    if option == "vectors":
        source = torch.randn(3, 7, 5, generator=generator)
        target = torch.randn(3, 4, 3, generator=generator)
    else:
        source = torch.randint(11, (3, 7), generator=generator)
        target = torch.randint(9, (3, 4), generator=generator)
    return source, target


@torch.no_grad()
def output(module, *tensors):
    if len(tensors) == 1:
        return module(*tensors)
    source, target = tensors
    labels = torch.zeros(target.shape[:2], dtype=torch.long)  # without them, only the last position is returned
    return module(source, target, targets=labels)[0]
