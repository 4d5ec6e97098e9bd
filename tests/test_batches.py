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
    rows = [oracles.random_tokens(2, length, seed=seed, vocab=40).tolist() for seed, length in enumerate(lengths)]
    texts = [(text_of(own), text_of(own[:-3] + other[-3:])) for own, other in rows]
    return pd.DataFrame(texts, columns=["prompt", "donor"]).assign(correct_idx=20, incorrect_idx=21)


def effects(model, variants, data, **options):
    rows = interp.sweep(model, variants, data=data, progress=False, **options).tables["sweep_prompts"]
    return torch.tensor(rows.effect.to_numpy()).view(-1, len(data))[1:]


@pytest.mark.parametrize("name", slow_except(DEEP_MODELS, "plain", "gpt2", "gemma3"))
def test_prompts_of_several_lengths_share_a_batch_and_get_what_they_get_apart(name, monkeypatch):
    model, data = interp.load(oracles.build(name), tokenizer=TOKENIZER), pairs([14, 9, 11, 9, 17, 10])
    variants = [
        Patch(At("z", 0, 1, "final")),
        [Zero(At("v", 0, 0, [-3, -2])), Scale(At("post", 1, positions=-1), 2)],
        Patch(At("embed", positions=[-3])),
        Mean(At("resid_post", 0, positions=[-2, -1])),
        Noise(At("k", 1, positions=-3), 1.0),
        Add(At("resid_pre", 1, positions=[8, -1]), torch.arange(model.cfg.d_model) / 10),
    ]

    def everything():
        found = [effects(model, variants[:5], data, method=method) for method in ("exact", "gradient", "integrated")]
        found += [effects(model, variants[5:], data), interp.activations(model, At("q", 1, positions=-2), data=data)]
        if model.cfg.norm_first and not (model.cfg.norm_outputs and model.cfg.sensory.out_bias):  # so it has edges
            edges = [("embed", "1.0.k"), ("0.1", "mlp1"), ("mlp0", "logits")]
            circuit = interp.faithfulness(model, edges=edges, data=data).tables["faithfulness_prompts"].circuit
            scored = interp.circuit(model, edges=edges, data=data, method="gradient").table
            found += [torch.tensor(column.to_numpy()) for column in (circuit, scored.effect, scored.estimate)]
        return found

    sizes, vary = [], Restart.vary
    monkeypatch.setattr(Restart, "vary", lambda self, changes: sizes.append(len(self.final())) or vary(self, changes))
    together = everything()
    assert not sizes or sizes[0] == len(data)
    monkeypatch.setattr(core.Engine, "can_pad", lambda *_: False)
    assert_close(together, everything(), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", slow_except(oracles.ALL_MODELS, "plain", "gemma3"))
def test_sixteen_bits_give_the_effects_that_the_same_weights_give_in_float32(name, dtype, monkeypatch):
    monkeypatch.setattr(core, "multiplies_bfloat16", lambda _: True)
    small, data = interp.load(oracles.build(name), tokenizer=TOKENIZER, dtype=dtype), pairs([8, 8, 11])
    raised = copy.deepcopy(small).float()
    assert (small.dtype, raised.dtype) == (dtype, torch.float32)
    assert sum(each.nbytes for each in small.parameters()) < 0.7 * sum(each.nbytes for each in raised.parameters())
    heads = each(Patch(At("z", positions=[-3, -1])), "layer", "unit")
    for method in ("exact", "gradient"):
        found, expected = (effects(model, heads, data, method=method) for model in (small, raised))
        assert ((found - expected).abs() / expected.abs()).nanmedian() < 0.02
    assert effects(small, each(Scale(At("z"), 1), "layer", "unit"), data).abs().max() < 1e-4


def test_a_model_that_is_cast_afterwards_works_in_every_way():
    cast = interp.load("dat-tiny").bfloat16()
    raised, tokens = copy.deepcopy(cast).float(), cast.to_tokens("la^li^la\nbo^bu^")
    (logits, cache), options = cast.run_with_cache(tokens), {"shots": 2, "progress": False}
    assert_close(logits, raised(tokens), atol=1e-4, rtol=0)
    assert_close(cache["resid_post", -1] @ cast.W_U, cache["resid_post", -1] @ raised.W_U)
    assert_close(cache.stack_head_results(), raised.run_with_cache(tokens)[1].stack_head_results(), atol=1e-4, rtol=0)
    for analyse, sizes in ((interp.route, {"prompts": 4}), (interp.circuit, {"pairs": 2, "method": "integrated"})):
        found, expected = (analyse(model, **sizes, **options).table for model in (cast, raised))
        pd.testing.assert_frame_equal(found[:5], expected[:5], atol=1e-3)


def test_a_backward_pass_keeps_no_float32_copy_of_the_weights():
    from interp.models.nn.kernels import linear
    from interp.models.nn.sixteen_bits import sparing_memory

    weight, x = torch.randn(8, 4).bfloat16(), torch.ones(3, 4, requires_grad=True)
    with sparing_memory():
        output = linear(x, weight)
    weight.mul_(2)  # which a kept copy would not see
    assert_close(torch.autograd.grad(output.sum(), x)[0][0], weight.float().sum(0))
