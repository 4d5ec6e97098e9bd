"""Verdicts on made-up rows whose truth is known."""

import numpy as np
import pandas as pd
import pytest

from interp.workflows import claims
from interp.workflows.verdicts import Finding, judge

N = 400
TRIALS = pd.DataFrame({"trial": range(N), "set": np.arange(N) // 2, "rule": ["ABA", "ABB"] * (N // 2)})


def verdict(finding):
    return judge([finding])["verdicts"].verdict.item()


def noise(seed, spread=1.0):
    return np.random.default_rng(seed).normal(0, spread, N)


def behaviour(correct, wrong_copy, seed, forced=None):
    shares = [correct, wrong_copy, max(0, 1 - correct - wrong_copy)]
    outcome = np.random.default_rng(seed).choice(["correct", "wrong_copy", "other"], N, p=shares)
    return TRIALS.assign(outcome=outcome, margin=np.where(outcome == "correct", 1, -1) if forced is None else forced)


@pytest.mark.parametrize(
    ("baseline", "dat", "first", "third"),
    [
        (behaviour(0.8, 0.05, 0), behaviour(0.5, 0.45, 1), "supported", "supported"),
        (behaviour(0.5, 0.45, 0), behaviour(0.8, 0.05, 1), "contradicted", "contradicted"),
        (behaviour(0.6, 0.2, 0), behaviour(0.6, 0.2, 1), "inconclusive", "inconclusive"),
        (behaviour(0.8, 0.16, 0), behaviour(0.25, 0.5, 1, forced=1), "inconclusive", "inconclusive"),
        (behaviour(1, 0, 0), behaviour(1, 0, 1), "not testable", "not testable"),
    ],
)
def test_claims_1_and_3_need_both_of_their_measures(baseline, dat, first, third):
    assert verdict(claims.accuracy_gap("", baseline, dat)) == first
    assert verdict(claims.more_wrong_copies("", baseline, dat)) == third


@pytest.mark.parametrize(
    ("effect", "swing", "expected"), [(3, 5, "supported"), (3, 30, "contradicted"), (3, 0, "not testable")]
)
def test_claim_2_compares_shares_and_not_logits(effect, swing, expected):
    baseline = TRIALS.assign(effect=1 + noise(0), swing=5 + noise(1), heads="")
    dat = TRIALS.assign(effect=effect + noise(2), swing=swing + noise(3), heads="")
    assert verdict(claims.stronger_heads("", "induction", baseline, dat)) == expected


@pytest.mark.parametrize(
    ("errors", "looking_right", "expected"),
    [(100, 50, "supported"), (100, 0, "contradicted"), (100, 11, "inconclusive"), (5, 5, "not testable")],
)
def test_claim_4_is_held_against_its_floor(errors, looking_right, expected):
    trials = TRIALS.assign(
        outcome=np.where(TRIALS.trial < errors, "wrong_copy", "correct"),
        summed_routing=looking_right - 0.5 - TRIALS.trial,
    )
    assert verdict(claims.attends_right_predicts_wrong("", trials)) == expected


def intervened(mode, scale, **margins):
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


def ranks(mode, scale, measure, p):
    row = {
        "rule": "all",
        "mode": mode,
        "scale": scale,
        "measure": measure,
        "heads": "",
        "controls": 39,
        "p_smallest": 1 / 40,
    }
    return pd.DataFrame([row | {"p_rank_lowest": p, "p_rank_highest": p}])


@pytest.mark.parametrize(
    ("mean", "spread", "expected"),
    [(0.1, 1, "supported"), (-2, 1, "contradicted"), (2, 1, "contradicted"), (0, 12, "inconclusive")],
)
def test_claim_5_is_an_equivalence_test(mean, spread, expected):
    trials = TRIALS.assign(margin=5 * np.sign(noise(0)), from_relational=mean + noise(1, spread))
    assert (
        verdict(claims.little_direct_contribution("", trials, intervened("mean", np.nan, baseline=5, target=1)))
        == expected
    )


@pytest.mark.parametrize(
    ("target", "control", "rank", "expected"),
    [(1, 4, 0.025, "supported"), (1, 4, 0.3, "inconclusive"), (1, 1, 0.025, "inconclusive"), (7, 5, 1, "contradicted")],
)
def test_claim_6_needs_the_target_to_stand_out(target, control, rank, expected):
    rows = intervened("mean", np.nan, baseline=5 + noise(0), target=target + noise(1), control=control + noise(2))
    assert verdict(claims.ablation_hurts("", rows, ranks("mean", np.nan, "margin", rank))) == expected


@pytest.mark.parametrize(
    ("baseline", "aba", "abb", "expected"),
    [
        (0, 1, 1, "supported"),
        (0, -1, -1, "contradicted"),
        (0, 0, 0, "inconclusive"),
        (0, -0.3, 3, "inconclusive"),
        (9, 1, 1, "not testable"),
    ],
)
def test_claim_7_is_not_supported_by_helping_one_rule_at_the_others_cost(baseline, aba, abb, expected):
    margins = baseline + noise(0)
    rows = intervened(
        "scale", 2.0, baseline=margins, control=margins, target=margins + np.where(TRIALS.rule == "ABA", aba, abb)
    )
    assert verdict(claims.amplification_helps("", rows, ranks("scale", 2.0, "forced_choice", 0.025), 2.0)) == expected


def test_claim_6_says_when_ablation_helps_one_rule():
    rows = intervened("mean", np.nan, baseline=5, control=5, target=noise(0) + np.where(TRIALS.rule == "ABA", 0, 6))
    assert "Ablation helps ABB" in claims.ablation_hurts("", rows, ranks("mean", np.nan, "margin", 0.025)).note


def test_holms_correction_counts_only_the_tested_claims():
    statistics = claims.accuracy_gap("", behaviour(0.8, 0.1, 0), behaviour(0.5, 0.1, 1)).statistics
    marginal, null = Finding(1, "a", statistics=statistics, p_for=0.02), Finding(4, "b", statistics=statistics)
    assert judge([marginal, Finding(2, "c", "no data")])["verdicts"].verdict.tolist() == ["supported", "not testable"]
    assert judge([marginal, null])["verdicts"].verdict.tolist() == ["inconclusive", "inconclusive"]
