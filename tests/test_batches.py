"""Prompts of several lengths in one batch, and weights of 16 bits: neither may change an effect."""

import copy

import oracles
import pandas as pd
import pytest
import torch
from conftest import slow_except
from hook_loop import TOKENIZER, text_of
from torch.testing import assert_close

import interp
from interp.edits import Add, At, Mean, Noise, Patch, Scale, Zero, each
from interp.engine import core
from interp.engine.restart import Restart

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
DEEP_MODELS = [name for name in oracles.ALL_MODELS if name != "one layer"]


def pairs(lengths):
    texts = []
    for seed, length in enumerate(lengths):
        prompt, other = oracles.random_tokens(2, length, seed=seed, vocab=40).tolist()
        donor = prompt[:-3] + other[-3:]
        texts.append((text_of(prompt), text_of(donor)))
    return pd.DataFrame(texts, columns=["prompt", "donor"]).assign(correct_idx=20, incorrect_idx=21)


def effects(model, variants, data, **options):
    rows = interp.sweep(model, variants, data=data, progress=False, **options).tables["sweep_prompts"]
    return torch.tensor(rows.effect.to_numpy()).view(-1, len(data))[1:]


@pytest.mark.parametrize("name", slow_except(DEEP_MODELS, "plain", "gpt2", "gemma3"))
def test_prompts_of_several_lengths_share_a_batch_and_get_what_they_get_apart(name, monkeypatch):
    model = interp.load(oracles.build(name), tokenizer=TOKENIZER)
    data = pairs([14, 9, 11, 9, 17, 10])
    variants = [
        Patch(At("z", 0, 1, "final")),
        [Zero(At("v", 0, 0, [-3, -2])), Scale(At("post", 1, positions=-1), 2)],
        Patch(At("embed", positions=[-3])),
        Mean(At("resid_post", 0, positions=[-2, -1])),
        Noise(At("k", 1, positions=-3), 1.0),
        Add(At("resid_pre", 1, positions=[8, -1]), torch.arange(model.cfg.d_model) / 10),
    ]

    def everything():
        results = [effects(model, variants[:5], data, method=method) for method in ("exact", "gradient", "integrated")]
        results.append(effects(model, variants[5:], data))
        results.append(interp.activations(model, At("q", 1, positions=-2), data=data))
        has_edges = model.cfg.norm_first and not (model.cfg.norm_outputs and model.cfg.sensory.out_bias)
        if has_edges:
            edges = [("embed", "1.0.k"), ("0.1", "mlp1"), ("mlp0", "logits")]
            circuit = interp.faithfulness(model, edges=edges, data=data).tables["faithfulness_prompts"].circuit
            scored = interp.circuit(model, edges=edges, data=data, method="gradient").table
            results += [torch.tensor(column.to_numpy()) for column in (circuit, scored.effect, scored.estimate)]
        return results

    batch_sizes = []
    vary = Restart.vary

    def record_batch_size(self, changes):
        batch_sizes.append(len(self.final()))
        return vary(self, changes)

    monkeypatch.setattr(Restart, "vary", record_batch_size)
    together = everything()
    assert batch_sizes[:1] == ([len(data)] if core.Engine(model).restarts else [])
    monkeypatch.setattr(core.Engine, "can_pad", lambda *_: False)
    assert_close(together, everything(), atol=2e-4, rtol=1e-4)


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", slow_except(oracles.ALL_MODELS, "plain", "gemma3"))
def test_sixteen_bits_give_the_effects_that_the_same_weights_give_in_float32(name, dtype, monkeypatch):
    monkeypatch.setattr(core, "multiplies_bfloat16", lambda _: True)
    small = interp.load(oracles.build(name), tokenizer=TOKENIZER, dtype=dtype)
    data = pairs([8, 8, 11])
    raised = copy.deepcopy(small).float()
    assert (small.dtype, raised.dtype) == (dtype, torch.float32)
    assert weight_bytes(small) < 0.7 * weight_bytes(raised)
    heads = each(Patch(At("z", positions=[-3, -1])), "layer", "unit")
    for method in ("exact", "gradient"):
        rounded = effects(small, heads, data, method=method)
        expected = effects(raised, heads, data, method=method)
        relative_errors = (rounded - expected).abs() / expected.abs()
        assert relative_errors.nanmedian() < 0.02
    unchanged_heads = each(Scale(At("z"), 1), "layer", "unit")
    assert effects(small, unchanged_heads, data).abs().max() < 1e-4


@pytest.mark.parametrize("multiplies_bfloat16", [False, True])
def test_a_model_that_is_cast_afterwards_works_in_every_way(multiplies_bfloat16, monkeypatch):
    monkeypatch.setattr(core, "multiplies_bfloat16", lambda _: multiplies_bfloat16)
    cast = interp.load("dat-tiny").bfloat16()
    raised = copy.deepcopy(cast).float()
    tokens = cast.to_tokens("la^li^la\nbo^bu^")
    logits, cache = cast.run_with_cache(tokens)
    assert_close(logits, raised(tokens), atol=1e-4, rtol=0)
    assert_close(cache["resid_post", -1] @ cast.W_U, cache["resid_post", -1] @ raised.W_U)
    _, raised_cache = raised.run_with_cache(tokens)
    assert_close(cache.stack_head_results(), raised_cache.stack_head_results(), atol=1e-4, rtol=0)

    options = {"shots": 2, "progress": False}
    for analyse, sizes in ((interp.route, {"prompts": 4}), (interp.circuit, {"pairs": 2, "method": "integrated"})):
        table = analyse(cast, **sizes, **options).table
        expected = analyse(raised, **sizes, **options).table
        pd.testing.assert_frame_equal(table[:5], expected[:5], atol=1e-3, rtol=0.01 if multiplies_bfloat16 else 1e-5)


def test_a_backward_pass_keeps_no_float32_copy_of_the_weights():
    from interp.models.nn.kernels import linear
    from interp.models.nn.sixteen_bits import sparing_memory

    weight = torch.randn(8, 4).bfloat16()
    inputs = torch.ones(3, 4, requires_grad=True)
    with sparing_memory():
        output = linear(inputs, weight)
    weight.mul_(2)  # which a kept copy would not see
    (gradient,) = torch.autograd.grad(output.sum(), inputs)
    assert_close(gradient[0], weight.float().sum(0))
