"""The statistics agree with SciPy, and are calibrated where the rows of a set are correlated."""

import numpy as np
import pytest
import scipy.stats
from nulls import correlated_directions, coverage, familywise_error

from interp import stats
from interp.stats.intervals import Allowance


@pytest.mark.parametrize("studentised", [False, True])
def test_the_familywise_error_is_held_only_if_sets_flip_together(studentised):
    together, apart = familywise_error(300, studentised)
    assert together <= 0.05 < 0.1 < apart


def test_a_planted_effect_is_found_and_a_negative_one_is_not():
    effects, sets = correlated_directions(np.random.default_rng(0))
    effects[:, 3] += 4
    effects[:, 5] -= 4
    assert np.flatnonzero(stats.familywise_p(effects, sets, 0) <= 0.05).tolist() == [3]


def test_only_the_maximum_of_t_finds_a_small_steady_effect():
    effects, sets = correlated_directions(np.random.default_rng(0))
    effects[:, 0] = 0.3 + 0.001 * effects[:, 0]
    effects[:, 1] = 0
    by_mean, by_t = (stats.familywise_p(effects, sets, 0, studentised) for studentised in (False, True))
    assert by_t[0] < 0.01 < 0.3 < min(by_mean[0], by_t[1])


def test_rounding_errors_are_never_significant():
    rounded, sets = np.random.default_rng(1).normal(2e-6, 1e-7, (32, 4)), np.arange(32) // 2
    assert stats.familywise_p(rounded, sets, 0, studentised=True).max() < 0.01, "a steady error looks like an effect"
    assert stats.familywise_p(rounded, sets, 0, studentised=True, noise=1e-4).tolist() == [1] * 4


def test_sign_flips_are_a_little_stricter_than_scipys_exact_test():
    values = np.random.default_rng(1).normal(0.8, 1, 14)
    exact = scipy.stats.permutation_test((values,), np.mean, permutation_type="samples", alternative="greater")
    assert exact.pvalue < stats.familywise_p(values[:, None], range(14), 0)[0] < 0.05


def test_on_normal_noise_intervals_cover_and_are_given():
    for covered, given in coverage(400).values():
        assert 0.93 <= covered < 0.998
        assert given >= 0.88


@pytest.mark.parametrize("hits", [0, 4, 13, 20])
def test_independent_proportions_get_wilsons_interval(hits):
    expected = scipy.stats.binomtest(hits, 20).proportion_ci(method="wilson")
    assert stats.proportion(np.arange(20) < hits, range(20)).interval() == pytest.approx(tuple(expected))


def test_a_steady_paired_difference_has_students_interval_and_room_for_one_more_cluster():
    first, second = np.random.default_rng(0).normal([[5], [0]], 1, (2, 12))
    difference, gaps = stats.mean(first, range(12)) - stats.mean(second, range(12)), first - second
    unseen = 0.75 * (np.array([gaps.min(), gaps.max()]) - gaps.mean()) / 12
    low, high = scipy.stats.ttest_rel(first, second).confidence_interval() + unseen
    assert difference.interval() == pytest.approx((low, high))
    assert (difference.p_above(low), difference.p_below(high)) == pytest.approx((0.025, 0.025))


def test_a_ratio_has_fiellers_interval_or_none_if_its_denominator_may_be_zero():
    top, bottom = np.random.default_rng(0).normal([[6], [1]], 1, (2, 16))
    ratio = stats.ratio(top, bottom, range(16))
    ends = np.subtract(ratio.interval(), [-Allowance.of(ratio.value, ratio.influence, ratio.clusters).below, 0])
    assert scipy.stats.ttest_1samp(top - ends[0] * bottom, 0).pvalue == pytest.approx(0.05)
    assert ratio.p_above(ratio.interval()[0]) == pytest.approx(0.025)
    assert "may be zero" in stats.ratio(top, bottom - bottom.mean() + 0.2, range(16)).no_interval


def test_rows_that_share_donors_are_clustered_both_ways():
    rng, (prompts, donors) = np.random.default_rng(0), np.indices((20, 20)).reshape(2, -1)
    values = 9 + rng.normal(size=20)[prompts] + rng.normal(size=20)[donors] + rng.normal(size=400)
    variances = [stats.mean(values, each).error ** 2 for each in (prompts, donors)]
    by_hand = sum(variances) - values.var() / 400 * 20 / 19
    assert stats.mean(values, np.column_stack([prompts, 20 + donors])).error ** 2 == pytest.approx(by_hand)
    assert "few donors" in stats.mean(values, np.column_stack([prompts, 20 + donors % 5])).no_interval


def test_no_change_in_accuracy_is_not_known_to_be_none():
    found = stats.column_means(np.zeros((20, 1), dtype=np.int8), range(20), "x")
    reach = scipy.stats.binomtest(0, 20).proportion_ci(method="wilson").high
    assert (found["x_low"][0], found["x_high"][0]) == pytest.approx((-reach, reach))


def test_repeating_rows_within_their_sets_adds_no_certainty():
    values = np.random.default_rng(0).normal(size=10)
    twice = stats.mean(np.repeat(values, 2), np.repeat(range(10), 2))
    assert twice.interval() == pytest.approx(stats.mean(values, range(10)).interval())


def test_too_little_data_gives_no_evidence():
    assert "fewer than 6" in stats.mean([1.0, 1.1, 0.9, 1.0, 1.2], range(5)).no_interval
    assert stats.mean([1.0], [0]).p_above(0) == stats.mean([0] * 7, range(7)).p_above(0) == 1
    assert stats.mean([1] * 7, range(7)).p_above(0) == pytest.approx(1 / 128)
    assert "zero, to rounding" in stats.column_means(np.full((9, 1), 1e-6), range(9), "x", 1e-4)["x_no_interval"][0]
    assert np.isnan(stats.proportion([], []).interval()).all()
    assert np.isnan(stats.familywise_p(np.ones((5, 1)), range(5), 0)).all()


def test_holm_by_hand():
    assert stats.holm([0.01, 0.04, 0.03, 0.5]) == pytest.approx([0.04, 0.09, 0.09, 0.5])


@pytest.mark.parametrize(("first", "second"), [((56, 70), (48, 80)), ((5, 56), (0, 29)), ((0, 10), (0, 20))])
def test_independent_proportions_differ_by_newcombes_interval(first, second):
    one, other = (
        stats.proportion(np.arange(n) < hits, start + np.arange(n)) for start, (hits, n) in ((0, first), (100, second))
    )
    (low, high), (other_low, other_high) = (
        scipy.stats.binomtest(*each).proportion_ci(method="wilson") for each in (first, second)
    )
    gap, (p, q) = one - other, (hits / n for hits, n in (first, second))
    by_hand = p - q - np.hypot(p - low, other_high - q), p - q + np.hypot(high - p, q - other_low)
    assert gap.interval() == pytest.approx(by_hand)
    assert (gap.p_above(by_hand[0]), gap.p_below(by_hand[1])) == pytest.approx((0.025, 0.025))


def test_the_test_among_peers_is_the_rank_sum_test_and_keeps_to_each_group():
    effects, chosen = np.random.default_rng(0).lognormal(0, 2, 12), np.arange(12) % 3 == 0
    exact = scipy.stats.mannwhitneyu(effects[chosen], effects[~chosen], alternative="greater", method="exact")
    assert stats.p_among_peers(effects, chosen, [0] * 12) == pytest.approx(exact.pvalue, abs=0.02)
    assert stats.p_among_peers(chosen, chosen, [0] * 12) < 0.01
    assert stats.p_among_peers(chosen, chosen, chosen) == 1, "a strong layer does not make its heads stand out"
