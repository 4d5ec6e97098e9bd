"""Tiny random decoders of families that interp has no code for, and plain hooks on them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from interp.models.loading.tokenizer import word_tokenizer

WORDS = [consonant + vowel for consonant in "bdfgklm" for vowel in "aeiou"] + ["^", "\n"]
SIZES = {"vocab_size": len(WORDS) + 1, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
USUAL = ("model.layers", "self_attn.o_proj", "mlp.down_proj")
EXPERTS = LLAMA | {"num_experts_per_tok": 2}
# For each family: its settings; its blocks; and within one, what reads the heads' outputs and what reads the neurons.
FAMILIES = {
    "phi": (LLAMA | {"num_key_value_heads": 4}, "model.layers", "self_attn.dense", "mlp.fc2"),  # parallel
    "phi3": (LLAMA | {"sliding_window": 4}, *USUAL),
    "gptj": ({"rotary_dim": 4}, "transformer.h", "attn.out_proj", "mlp.fc_out"),  # parallel
    "opt": ({"ffn_dim": 48, "word_embed_proj_dim": 32}, "model.decoder.layers", "self_attn.out_proj", "fc2"),
    "bloom": ({}, "transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),  # ALiBi
    "falcon": ({}, "transformer.h", "self_attention.dense", "mlp.dense_4h_to_h"),  # one key for all heads
    "gpt_bigcode": ({}, "transformer.h", "attn.c_proj", "mlp.c_proj"),
    "starcoder2": (LLAMA | {"sliding_window": 4}, "model.layers", "self_attn.o_proj", "mlp.c_proj"),
    "cohere": (LLAMA | {"logit_scale": 0.5}, *USUAL),
    "granite": (LLAMA | {"residual_multiplier": 0.5, "logits_scaling": 2.0}, *USUAL),
    "stablelm": (LLAMA, *USUAL),
    "gemma": (LLAMA | {"head_dim": 12}, *USUAL),
    "mixtral": (EXPERTS | {"num_local_experts": 5}, *USUAL[:2], None),
    "qwen3_moe": (EXPERTS | {"num_experts": 5, "moe_intermediate_size": 16, "head_dim": 8}, *USUAL[:2], None),
    "olmoe": (EXPERTS | {"num_experts": 5}, *USUAL[:2], None),
    "jamba": (  # recurrent in layers 0 and 2
        EXPERTS | {"num_experts": 5, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        *USUAL[:2],
        None,
    ),
}


def build(kind, **changes):
    torch.manual_seed(0)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), len(WORDS))
    settings = FAMILIES[kind][0] if kind in FAMILIES else {}
    config = AutoConfig.for_model(kind, **SIZES | ids | settings | changes)
    module = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = 0.15 * torch.randn_like(parameter)  # large enough for every part to matter
            if "A_log" not in name:
                parameter.add_(noise)
    return module


def tokenizer():
    return word_tokenizer(WORDS)


@torch.no_grad()
def logits(module, tokens, part=None, edit=None, before=True):
    """Give the logits, with `edit` applied to the input of the named part or, if not `before`, to its output.

    `edit` takes and returns an activation [batch, pos, width].
    """
    if part is None:
        return module(tokens).logits

    def edited(activation):
        by_token = activation.reshape(*tokens.shape, -1).clone()
        return edit(by_token).reshape(activation.shape)

    def edit_input(_module, inputs):
        return (edited(inputs[0]), *inputs[1:])

    def edit_output(_module, _inputs, output):
        if isinstance(output, torch.Tensor):
            return edited(output)
        return (edited(output[0]), *output[1:])

    submodule = module.get_submodule(part)
    hook = submodule.register_forward_pre_hook(edit_input) if before else submodule.register_forward_hook(edit_output)
    with hook:
        return module(tokens).logits


def seen(module, tokens, part, before=True):
    """Give the input of the named part or, if not `before`, its output, as [batch, pos, width]."""
    activations = []

    def keep(activation):
        activations.append(activation)
        return activation

    logits(module, tokens, part, keep, before)
    return activations[0]
