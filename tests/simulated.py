"""Made-up studies of the default size, in which each claim is known to be false or true."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from interp import Head
from interp.analyses.routing import copying_strength
from interp.engine.controls import matched_controls
from interp.models.config import ModelConfig
from interp.models.heads import all_heads, format_heads
from interp.studies import claims
from interp.studies.verdicts import judge

N, PAIRS, CONTROLS = 400, 32, 39
TRIALS = pd.DataFrame({"trial": range(N), "set": np.arange(N) // 2, "rule": ["ABA", "ABB"] * (N // 2)})
_GPT2 = ModelConfig(d_vocab=2, d_model=12, d_mlp=1, n_layers=12, n_ctx=1, sensory={"n_heads": 12})
_TARGET = (Head(8, 1), Head(9, 2), Head(9, 6), Head(10, 0), Head(10, 3))


def verdict(finding):
    return judge([finding])["verdicts"].verdict.item()


def noise(rng, rows=N):
    """Standard normal, with the two prompts of a token set correlated at 0.5."""
    return (rng.normal(size=rows // 2).repeat(2) + rng.normal(size=rows)) / np.sqrt(2)


def behaviours(rng, *models):
    """For each model's (error rate, share of its errors that are wrong copies). Hard prompts are hard for all."""
    shared = noise(rng)
    for errors, copies in models:
        margin = (shared + noise(rng)) / np.sqrt(2) - norm.ppf(errors)
        outcome = np.where(margin > 0, "correct", np.where(rng.random(N) < copies, "wrong_copy", "other"))
        yield TRIALS.assign(outcome=outcome, margin=margin)


def joint(rng, *shares, spread=0.2):
    for share in shares:
        swing = 10 + 2 * noise(rng, PAIRS)
        yield TRIALS[:PAIRS].assign(effect=swing * (share + spread * noise(rng, PAIRS)), swing=swing, heads="")


def routed(rng, lost=0.0, uneven=0.0, aim=0.03):
    """24 heads, some of which suppress what they see. The margin is their routing, each times its strength.

    In the share `lost` of the prompts, something else then overturns the answer. With `uneven`, a head's strength
    differs from prompt to prompt by that much of itself. `aim` is a head's typical routing.
    """
    strengths, typical = rng.normal(1, 1, 24), aim * rng.normal(1, 1, 24)
    discovery, routing = rng.normal(typical, 0.15, (2, N, 24))
    sent, contributions = (each * strengths * rng.normal(1, uneven, each.shape) for each in (discovery, routing))
    margin = np.where(rng.random(N) < lost, -1, contributions.sum(1))
    return TRIALS.assign(
        outcome=np.where(margin > 0, "correct", "wrong_copy"),
        weighted_routing=routing @ copying_strength(discovery, sent),
        summed_routing=routing[:, np.argsort(-typical)[:3]].sum(1),
    )


def intervened(mode, scale, **margins):
    """Rows of `interventions_prompts`."""
    parts = [
        TRIALS.assign(
            condition=name,
            mode="none" if name == "baseline" else mode,
            scale=1 if name == "baseline" else scale,
            margin=margin,
        )
        for name, margin in margins.items()
    ]
    return pd.concat(parts, ignore_index=True)


def relational(rng, share, mean_margin=2.0, bias=0.0):
    """The relational heads give `share` of the margin. A bias to the last item moves some from ABA to ABB."""
    parts = [mean_margin * each + 0.5 * noise(rng) for each in (share, 1 - share)]
    margin = sum(parts) + np.where(TRIALS.rule == "ABB", bias, -bias)
    trials = TRIALS.assign(margin=margin, from_relational=parts[0], from_sensory=margin - parts[0])
    return trials, intervened("mean", np.nan, baseline=margin, target=margin - parts[0])


def head_sets(rng, mode, typical, lead, controls=CONTROLS, inert=False):
    """The tables of an intervention on five of GPT-2's heads and on real matched sets, which share heads.

    Every head changes the margin by `typical`, give or take 0.1. The target's heads each change it by `lead` more,
    or not at all if they are `inert`.
    """
    heads = all_heads(_GPT2)
    norms = dict(zip(heads, rng.lognormal(size=len(heads)), strict=True))
    effects = dict(zip(heads, rng.normal(typical, 0.1, len(heads)), strict=True))
    effects |= dict.fromkeys(_TARGET if inert else (), 0)
    sets = [_TARGET, *(each.heads for each in matched_controls(_TARGET, norms, _GPT2, controls))]
    shifts = np.array([sum(effects[head] + lead * (head in _TARGET) for head in each) for each in sets])
    baseline = 1 + 2 * noise(rng)
    margins = baseline + shifts[:, None] + 0.2 * rng.normal(size=(len(sets), N))
    scale = 2.0 if mode == "scale" else np.nan
    rows = intervened(mode, scale, baseline=baseline, target=margins[0])
    of_controls = pd.concat([rows[rows.condition == "target"]] * (len(sets) - 1))
    summary = pd.DataFrame({"heads": map(format_heads, sets), "margin": margins.mean(1)})
    return (
        pd.concat([rows, of_controls.assign(condition="control", margin=margins[1:].ravel())], ignore_index=True),
        summary.assign(rule="all", mode=mode, scale=scale, forced_choice=(margins > 0).mean(1)),
    )


def _claim_1(*models):
    return lambda rng: claims.accuracy_gap("", *behaviours(rng, *models))


def _claim_2(*shares, **options):
    return lambda rng: claims.stronger_heads("", "induction", *joint(rng, *shares, **options))


def _claim_3(*models):
    return lambda rng: claims.more_wrong_copies("", *behaviours(rng, *models))


def _claim_4(**options):
    return lambda rng: claims.attends_right_predicts_wrong("", routed(rng, **options))


def _claim_5(*given, **options):
    return lambda rng: claims.little_direct_contribution("", *relational(rng, *given, **options))


def _claim_6(*given, **options):
    return lambda rng: claims.ablation_hurts("", *head_sets(rng, "mean", *given, **options))


def _claim_7(*given, **options):
    return lambda rng: claims.amplification_helps("", *head_sets(rng, "scale", *given, **options), 2.0)


# By claim, whether it is true, and what the made-up models are like.
CASES = {
    (1, False, "both are 70% accurate"): _claim_1((0.3, 0.5), (0.3, 0.5)),
    (1, False, "both are 99% accurate"): _claim_1((0.01, 0.5), (0.01, 0.5)),
    (1, True, "80% against 65%"): _claim_1((0.2, 0.5), (0.35, 0.5)),
    (2, False, "both carry 0.5"): _claim_2(0.5, 0.5),
    (2, False, "neither has the stage: 0.02 against 0.00"): _claim_2(0.0, 0.02, spread=0.01),
    (2, True, "0.7 against 0.4"): _claim_2(0.4, 0.7),
    (3, False, "10% wrong copies each, among 12% and 40% errors"): _claim_3((0.12, 10 / 12), (0.4, 0.25)),
    (3, True, "80 errors against 10, half of them wrong copies"): _claim_3((0.025, 0.5), (0.2, 0.5)),
    (4, False, "every error is looking in the wrong place"): _claim_4(),
    (4, False, "the same, and copying varies by 10% among prompts"): _claim_4(uneven=0.1),
    (4, False, "attention is blind to the answer, and 30% are overturned"): _claim_4(lost=0.3, aim=0),
    (4, True, "15% of answers are overturned after attention"): _claim_4(lost=0.15),
    (5, False, "they give all of the margin, under a strong bias"): _claim_5(1.0, mean_margin=0.3, bias=8),
    (5, False, "the model is at chance, under a strong bias"): _claim_5(1.0, mean_margin=0, bias=8),
    (5, False, "they give just 10%"): _claim_5(0.1),
    (5, True, "they give 2%"): _claim_5(0.02),
    (6, False, "ablating any head hurts alike"): _claim_6(-0.1, 0),
    (6, False, "the same, with 6 control sets"): _claim_6(-0.1, 0, controls=6),
    (6, True, "the chosen heads hurt by 3 standard deviations more"): _claim_6(-0.1, -0.3),
    (7, False, "amplifying any head helps alike"): _claim_7(0.05, 0),
    (7, False, "the chosen heads do nothing, and any other hurts"): _claim_7(-0.3, 0, inert=True),
    (7, True, "the chosen heads help by 3 standard deviations more"): _claim_7(0, 0.3),
}


def support_rate(case, repeats):
    """Each is judged alone, with no other test for Holm's correction to count."""
    return np.mean([verdict(CASES[case](np.random.default_rng(seed))) == "supported" for seed in range(repeats)])
