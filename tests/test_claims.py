"""Verdicts on made-up rows whose truth is known."""

import numpy as np
import pytest
import simulated
from real_worlds import real_worlds
from scipy.stats import binom
from simulated import TRIALS, N, head_sets, intervened, measured, verdict

from interp import stats
from interp.studies.identity_rules import claims
from interp.studies.identity_rules.thresholds import Threshold
from interp.studies.identity_rules.verdicts import Finding, judge


@pytest.mark.slow
@pytest.mark.parametrize("case", simulated.CASES, ids=lambda case: f"{case[0]}: {case[2]}")
def test_a_claim_is_seldom_supported_when_false_and_mostly_when_true(case):
    """The docs' rates come from 200 studies each. These fewer catch a rule that has stopped working."""
    claim, is_true, _ = case
    if is_true:
        studies = 5
    elif claim >= 6:
        studies = 12
    else:
        studies = 30
    supported = round(studies * simulated.support_rate(simulated.CASES[case], studies))
    if is_true:
        assert supported >= 0.8 * studies
    else:
        assert supported <= binom.isf(0.05, studies, 0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
def test_no_claim_is_supported_by_real_effects_that_were_arranged_to_make_it_false():
    rates = {case: simulated.support_rate(world, 12) for case, world in real_worlds(100).items()}
    assert max(rates.values()) <= 2 / 12, rates


def noise(seed, spread=1.0):
    return np.random.default_rng(seed).normal(0, spread, N)


def behaviour(correct, wrong_copy, seed, forced=None):
    shares = [correct, wrong_copy, max(0, 1 - correct - wrong_copy)]
    outcome = np.random.default_rng(seed).choice(["correct", "wrong_copy", "other"], N, p=shares)
    margin = np.where(outcome == "correct", 1, -1) if forced is None else forced
    return TRIALS.assign(outcome=outcome, margin=margin)


@pytest.mark.parametrize(
    ("baseline", "dat", "first", "third"),
    [
        (behaviour(0.8, 0.05, 0), behaviour(0.5, 0.45, 1), "supported", "supported"),
        (behaviour(0.5, 0.45, 0), behaviour(0.8, 0.05, 1), "contradicted", "contradicted"),
        (behaviour(0.6, 0.2, 0), behaviour(0.6, 0.2, 1), "inconclusive", "inconclusive"),
        (behaviour(0.8, 0.16, 0), behaviour(0.25, 0.5, 1, forced=1), "supported", "supported"),
        (behaviour(1, 0, 0), behaviour(1, 0, 1), "not testable", "not testable"),
    ],
)
def test_claim_1_judges_accuracy_and_claim_3_the_overall_rate(baseline, dat, first, third):
    assert verdict(claims.accuracy_gap("", baseline, dat)) == first
    assert verdict(claims.more_wrong_copies("", baseline, dat)) == third


@pytest.mark.parametrize(
    ("effect", "swing", "expected"), [(3, 5, "supported"), (3, 30, "contradicted"), (3, 0, "not testable")]
)
def test_claim_2_compares_shares_and_not_logits(effect, swing, expected):
    baseline = measured(1 + noise(0), 5 + noise(1))
    dat = measured(effect + noise(2), swing + noise(3))
    assert verdict(claims.more_specialised("", "induction", baseline, dat)) == expected


@pytest.mark.parametrize(
    ("errors", "looking_right", "expected"),
    [(100, 50, "supported"), (100, 0, "contradicted"), (100, 11, "inconclusive"), (5, 5, "not testable")],
)
def test_claim_4_is_held_against_its_floor(errors, looking_right, expected):
    trials = TRIALS.assign(
        outcome=np.where(TRIALS.trial < errors, "wrong_copy", "correct"),
        weighted_routing=np.where(TRIALS.trial < errors, looking_right - 0.5 - TRIALS.trial, 100),
        summed_routing=1,
    )
    assert verdict(claims.attends_right_predicts_wrong("", trials)) == expected


@pytest.mark.parametrize(
    ("mean", "spread", "expected"),
    [(0.1, 1, "supported"), (-2, 1, "contradicted"), (2, 1, "contradicted"), (0, 12, "inconclusive")],
)
def test_claim_5_is_an_equivalence_test(mean, spread, expected):
    trials = TRIALS.assign(margin=5 + noise(0), from_relational=mean + noise(1, spread))
    ablated = intervened("mean", np.nan, baseline=5, target=1)
    assert verdict(claims.little_direct_contribution("", trials, ablated)) == expected
    assert verdict(claims.little_direct_contribution("", trials.assign(margin=noise(0) - 1), ablated)) == "not testable"


@pytest.mark.parametrize(
    ("typical", "lead", "controls", "expected", "why"),
    [
        (0, -1, 19, "supported", "Every threshold"),
        (0, -1, 18, "inconclusive", "Too few control sets: 18"),
        (-1, 0.5, 39, "inconclusive", "“margin, ablated − controls” is not clearly below 0"),
        (0, 1, 39, "contradicted", "the margin rises"),
    ],
)
def test_claim_6_says_what_decided_it(typical, lead, controls, expected, why):
    finding = claims.ablation_hurts("", *head_sets(np.random.default_rng(0), "mean", typical, lead, controls))
    row = judge([finding])["verdicts"].iloc[0]
    assert row.verdict == expected
    assert why in row.decided_by


def amplified(baseline, aba, abb):
    margins = baseline + noise(0)
    target = margins + np.where(TRIALS.rule == "ABA", aba, abb)
    _, *standing_out = head_sets(np.random.default_rng(0), "scale", 0, 1)
    return intervened("scale", 2.0, baseline=margins, control=margins, target=target), *standing_out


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
    assert verdict(claims.amplification_helps("", *amplified(baseline, aba, abb), 2.0)) == expected


def test_claim_7_is_contradicted_where_accuracy_falls_though_forced_choice_rises():
    finding = claims.amplification_helps("", *simulated.overtaken(np.random.default_rng(0), fall=0.2), 2.0)
    assert finding.statistics["forced choice, amplified − intact"].interval()[0] > 0
    assert finding.statistics["forced choice, amplified − controls"].interval()[0] > 0
    assert verdict(finding) == "contradicted"
    assert "Accuracy falls." in finding.note


def test_one_draw_of_similar_items_would_support_claim_1_for_models_that_are_level():
    one_draw = simulated.judged_over_draws(claims.accuracy_gap, (0.35, 0.35), 1)
    many_draws = simulated.judged_over_draws(claims.accuracy_gap, (0.35, 0.35), 20)
    assert simulated.support_rate(one_draw, 40) > 0.15
    assert simulated.support_rate(many_draws, 40) <= 0.05


def test_claim_6_says_when_ablation_helps_one_rule():
    rows = intervened("mean", np.nan, baseline=5, control=5, target=noise(0) + np.where(TRIALS.rule == "ABA", 0, 6))
    _, *tables = head_sets(np.random.default_rng(0), "mean", 0, -1)
    assert "Ablation helps ABB" in claims.ablation_hurts("", rows, *tables).note


def test_holms_correction_counts_only_the_tested_claims_and_is_named_when_it_decides():
    centred = noise(0) - noise(0).mean()
    needs = {"x": Threshold(above=0)}
    marginal = Finding(1, "", statistics={"x": stats.mean(centred + 0.11, range(N))}, needs=needs)
    null = Finding(1, "", statistics={"x": stats.mean(centred, range(N))}, needs=needs)
    assert judge([marginal, Finding(2, "c", "no data")])["verdicts"].verdict.tolist() == ["supported", "not testable"]
    both = judge([marginal, null])["verdicts"]
    assert both.verdict.tolist() == ["inconclusive", "inconclusive"]
    assert ["not after Holm's correction for 2 tests" in reason for reason in both.decided_by] == [True, False]


def test_an_interval_that_contradicts_alone_is_not_called_unclear():
    centred = noise(0) - noise(0).mean()
    statistics = {"x": stats.mean(centred - 0.11, range(N)), "y": stats.mean(centred, range(N))}
    against = {name: estimate.p_below(0) for name, estimate in statistics.items()}
    finding = Finding(7, "", statistics=statistics, needs={"x": Threshold(above=0)}, against=against)
    assert statistics["x"].interval()[1] < 0
    row = judge([finding])["verdicts"].iloc[0]
    assert row.verdict == "inconclusive"
    assert row.decided_by.startswith("Alone, “x” would contradict the claim, but not after a correction for the 2")
