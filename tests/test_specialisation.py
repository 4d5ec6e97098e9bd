"""Claim 2 and the controls of claims 6 and 7 do not depend on how a model's work is divided among its heads."""

import numpy as np
import pytest
import torch
from conftest import slow_except

import interp
from interp import stats
from interp.edits import At, Patch, Scale, Zero
from interp.engine.controls import equalising_shares, output_norms
from interp.engine.experiment import Experiment
from interp.models.heads import Head
from interp.models.loading.weights import build
from interp.studies.identity_rules import claims
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.specialisation import held_out_pairs, measure_stage
from interp.studies.identity_rules.verdicts import judge

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
PLAN = Plan(models=("any",), shots=2, prompts=60, pairs=16, controls=0, unfiltered=True)


def with_heads(model, order, copies):
    """Return a model with the same function, whose heads are in this order and split into copies that share output."""
    cfg = model.cfg
    source = torch.tensor(order).repeat_interleave(copies)
    sensory = cfg.sensory.model_copy(update={"n_heads": len(source)})
    changed = build(cfg.model_copy(update={"sensory": sensory, "head_width": cfg.d_head}))
    weights = model.state_dict()
    for name, weight in weights.items():
        if name.endswith("sensory.out.weight"):
            weights[name] = weight.unflatten(1, (cfg.n_heads, -1))[:, source].flatten(1) / copies
        elif "sensory" in name and ".out." not in name:
            weights[name] = weight.unflatten(0, (cfg.n_heads, -1))[source].flatten(0, 1)
    changed.load_state_dict(weights)
    changed.tokenizer = model.tokenizer
    return changed.eval()


def measures(model, stage):
    experiment = Experiment.alone(model)
    return measure_stage(experiment, stage, PLAN, held_out_pairs(experiment, stage, PLAN))


@pytest.mark.parametrize("stage", slow_except(["induction", "abstraction", "retrieval"], "induction"))
def test_claim_2_stays_when_heads_are_split_or_put_in_another_order(stage):
    model = interp.load("transformer-abstract")
    of_dat = measures(interp.load("dat-abstract"), stage)
    order = np.random.default_rng(0).permutation(model.cfg.n_heads).tolist()
    usual = measures(model, stage)
    low, high = usual.share("effect").interval()

    def verdict_on(of_transformer):
        finding = claims.more_specialised("", stage, of_transformer, of_dat)
        return judge([finding])["verdicts"].verdict.item()

    for changed in (with_heads(model, order, 1), with_heads(model, order, 3)):
        assert torch.allclose(changed("la^li^"), model("la^li^"), atol=1e-4)
        rearranged = measures(changed, stage)
        assert rearranged.share("effect").value == pytest.approx(usual.share("effect").value, abs=(high - low) / 20)
        assert rearranged.share("of_layer").value == pytest.approx(usual.share("of_layer").value, abs=1e-4)
        if stage != "retrieval":
            assert rearranged.d_prime.value == pytest.approx(usual.d_prime.value, rel=1e-3)
        assert verdict_on(usual) == verdict_on(rearranged) != "not testable"


def test_d_prime_is_the_distance_in_standard_deviations_and_its_interval_covers():
    first = np.tile([True, False], 100)
    covered = 0
    for seed in range(200):
        scores = 3 * np.random.default_rng(seed).normal(size=200) + 6 * first
        low, high = stats.separation(scores, first, np.arange(200) // 2).interval()
        covered += low <= 2 <= high
        assert high - low < 1.2
    assert covered >= 186


def test_an_edit_in_part_goes_that_share_of_the_way(dat):
    at = At("z", 2, 4, "final")
    variants = [Scale(at, 0.75), Zero(at).partly(0.25), Scale(at, 2).partly(-0.25), Patch(at).partly(0), Zero(at)]
    table = interp.sweep(dat, variants, stage="retrieval", pairs=12).table.query("rule == 'all'")
    _, scaled, *same, untouched, whole = table.effect
    assert same == pytest.approx([scaled] * 2, abs=1e-4)
    assert untouched == pytest.approx(0, abs=1e-4)
    assert abs(whole) > 2 * abs(scaled) > 0.01


@torch.no_grad()
def test_a_control_changes_the_residual_stream_by_as_much_as_its_target(dat):
    experiment = Experiment.alone(dat)
    target = Head(2, 0)
    control = Head(2, 3)
    prompts = experiment.dataset(2, 30)
    _, cache = dat.run_with_cache([prompt.ids for prompt in prompts])
    written = cache["result", 2][:, -1].double()
    for centred, change in ((False, written), (True, written - written.mean(0))):
        lengths = change.norm(dim=-1).mean(0)
        (share,) = equalising_shares([control], [target], output_norms(experiment, prompts, ("final",), centred))
        assert share * lengths[3].item() == pytest.approx(lengths[0].item(), rel=1e-3)
        assert abs(share - 1) > 0.05

    ablated = interp.intervene(dat, heads="2.0", mode="zero", controls=3, shots=2, prompts=30).table
    discovery = experiment.split(prompts).discovery
    (share,) = equalising_shares([control], [target], output_norms(experiment, discovery, ("final",)))
    expected = interp.sweep(dat, [Scale(At("z", *control, "final"), 1 - share)], shots=2, prompts=30).table
    assert ablated.query("heads == '2.3'").margin.tolist() == pytest.approx(expected.value[1::2].tolist(), abs=1e-3)
