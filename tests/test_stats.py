"""Each part of the statistics agrees with SciPy, statsmodels, a published value or a computation by hand."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from interp import stats


def skewed(seed, size=20):
    """Samples of either skewness, whose means lie near enough to zero for p to fall on both sides of 0.05."""
    rng = np.random.default_rng(seed)
    return rng.choice([-1, 1]) * (rng.lognormal(0, rng.uniform(0.1, 1.5), size) - rng.uniform(0.5, 1.5))


def halls_t(values, mean):
    t = scipy.stats.ttest_1samp(values, mean).statistic
    gamma = scipy.stats.skew(values) / np.sqrt(len(values))
    return t + gamma * t**2 / 3 + gamma**2 * t**3 / 27 + gamma / 6


@pytest.mark.parametrize("seed", range(20))
def test_each_end_of_an_interval_is_the_further_of_students_and_halls(seed):
    values = skewed(seed)
    student = scipy.stats.ttest_1samp(values, 0)
    critical = scipy.stats.t.isf(0.025, 19)
    hall_low = scipy.optimize.brentq(lambda mean: halls_t(values, mean) - critical, -1e3, 1e3)
    hall_high = scipy.optimize.brentq(lambda mean: halls_t(values, mean) + critical, -1e3, 1e3)
    student_low, student_high = student.confidence_interval()
    hall_p = 2 * scipy.stats.t.sf(abs(halls_t(values, 0)), 19)

    estimate = stats.mean(values, range(20))
    assert estimate.interval() == pytest.approx((min(student_low, hall_low), max(student_high, hall_high)))
    assert estimate.p == pytest.approx(max(student.pvalue, hall_p))


def test_a_symmetric_sample_has_students_interval():
    values = np.array([-3, -1, 0, 1, 3.0]) + 2.5
    student = scipy.stats.ttest_1samp(values, 0)
    estimate = stats.mean(values, range(5))
    assert (*estimate.interval(), estimate.p) == pytest.approx((*student.confidence_interval(), student.pvalue))


def estimates_of_every_kind(seed):
    rng = np.random.default_rng(seed)
    clusters = rng.integers(12, size=40)
    values = np.column_stack([skewed(100 * seed + unit, 40) for unit in range(30)])
    before = rng.random((40, 1)) < 0.6
    after = before ^ (rng.random((40, 30)) < np.linspace(0, 0.9, 30) * np.where(before, 1, 0.2))
    return {
        "mean": stats.mean(values, clusters),
        "mean with shared donors": stats.mean(values, np.column_stack([clusters, 20 + rng.integers(9, size=40)])),
        "ratio": stats.ratio(values, rng.normal(3, 1, 40), clusters),
        "change in hits": stats.proportion(after, clusters) - stats.proportion(before, clusters),
    }


@pytest.mark.parametrize("kind", estimates_of_every_kind(0))
def test_p_is_below_the_level_exactly_when_the_interval_excludes_zero(kind):
    estimates = [estimates_of_every_kind(seed)[kind] for seed in range(10)]
    low, high = np.concatenate([estimate.interval() for estimate in estimates], axis=1)
    is_significant = np.concatenate([estimate.p for estimate in estimates]) < 0.05
    assert 0.05 < is_significant.mean() < 0.95
    assert (is_significant == ((low > 0) | (high < 0))).all()


def test_a_one_sided_p_is_at_its_level_at_the_end_of_the_interval():
    estimate = stats.mean(skewed(1), range(20))
    low, high = estimate.interval()
    assert (estimate.p_above(low), estimate.p_below(high)) == pytest.approx((0.025, 0.025))


@pytest.mark.parametrize("factor", [1e-9, 0.01, -1e6])
def test_no_result_depends_on_the_unit(factor):
    usual = stats.mean(skewed(2), range(20))
    scaled = stats.mean(factor * skewed(2), range(20))
    assert sorted(np.divide(scaled.interval(), factor)) == pytest.approx(usual.interval())
    assert (scaled.p, scaled.half_from) == pytest.approx((usual.p, usual.half_from))


def test_the_clustered_standard_error_is_that_of_statsmodels():
    rng = np.random.default_rng(0)
    clusters = np.repeat(range(12), 3)
    values = rng.normal(size=12)[clusters] + rng.normal(size=36)
    fitted = sm.OLS(values, np.ones(36)).fit(cov_type="cluster", cov_kwds={"groups": clusters})
    assert stats.mean(values, clusters).error == pytest.approx(fitted.bse[0])


def test_rows_that_share_donors_are_clustered_both_ways_as_in_statsmodels():
    rng = np.random.default_rng(0)
    prompts, donors = np.indices((20, 20)).reshape(2, -1)
    values = 9 + rng.normal(size=20)[prompts] + rng.normal(size=20)[donors] + rng.normal(size=400)
    clusters = np.column_stack([prompts, 20 + donors])
    fitted = sm.OLS(values, np.ones(400)).fit(
        cov_type="cluster", cov_kwds={"groups": clusters, "use_correction": False}
    )
    assert stats.mean(values, clusters).error == pytest.approx(fitted.bse[0] * np.sqrt(20 / 19))


def test_unequal_clusters_have_kishs_degrees_of_freedom():
    clusters = stats.mean(np.arange(8), [0, 0, 0, 0, 1, 1, 2, 3]).clusters
    assert (clusters.count, clusters.degrees_of_freedom) == pytest.approx((4, 8**2 / (16 + 4 + 1 + 1) - 1))


def test_repeating_rows_within_their_clusters_adds_no_certainty():
    twice = stats.mean(np.repeat(skewed(3), 2), np.repeat(range(20), 2))
    assert twice.interval() == pytest.approx(stats.mean(skewed(3), range(20)).interval())


def test_an_interval_is_cut_to_the_range():
    values = [0.2, 0.99, 0.98, 1.0]
    assert stats.mean(values, range(4)).interval()[1] > 1
    assert stats.mean(values, range(4), (0, 1)).interval() == (0, 1)


@pytest.mark.parametrize(("values", "expected"), [([10, 1, 1, 1], 1), ([1, -1, 1, -1], 2), ([3, 3, 3, 2, 2], 3)])
def test_half_from_by_hand(values, expected):
    assert stats.mean(values, range(len(values))).half_from == expected


@pytest.mark.parametrize("hits", [0, 1, 4, 13, 20])
def test_independent_trials_get_wilsons_interval(hits):
    estimate = stats.proportion(np.arange(20) < hits, range(20))
    assert estimate.interval() == pytest.approx(proportion_confint(hits, 20, method="wilson"))


@pytest.mark.parametrize(("first", "second"), [((56, 70), (48, 80)), ((5, 56), (0, 29)), ((0, 10), (0, 20))])
def test_independent_proportions_differ_by_newcombes_interval(first, second):
    first_hits, first_trials = first
    second_hits, second_trials = second
    first_share = stats.proportion(np.arange(first_trials) < first_hits, np.arange(first_trials))
    second_share = stats.proportion(np.arange(second_trials) < second_hits, 100 + np.arange(second_trials))
    difference = first_share - second_share
    low, high = confint_proportions_2indep(*first, *second, method="newcomb")
    assert difference.interval() == pytest.approx((low, high))
    assert (difference.p_above(low), difference.p_below(high)) == pytest.approx((0.025, 0.025))


@pytest.mark.parametrize("cells", [(36, 12, 2, 0), (20, 12, 2, 16), (18, 0, 0, 6), (24, 0, 0, 0)], ids=str)
def test_paired_proportions_differ_by_newcombes_tenth_method(cells):
    both, only_first, only_second, neither = cells
    n = sum(cells)
    first = np.repeat([True, True, False, False], cells)
    second = np.repeat([True, False, True, False], cells)
    margins = first.sum() * (n - first.sum()) * second.sum() * (n - second.sum())
    association = both * neither - only_first * only_second
    corrected = max(association - n / 2, 0) if association > 0 else association
    phi = corrected / np.sqrt(margins) if margins else 0

    def distances_to_ends(hits):
        interval = proportion_confint(hits.sum(), n, method="wilson")
        return np.abs(np.subtract(interval, hits.mean()))

    first_below, first_above = distances_to_ends(first)
    second_below, second_above = distances_to_ends(second)
    below = np.sqrt(first_below**2 - 2 * phi * first_below * second_above + second_above**2)
    above = np.sqrt(first_above**2 - 2 * phi * first_above * second_below + second_below**2)

    change = stats.proportion(first, range(n)) - stats.proportion(second, range(n))
    assert change.interval() == pytest.approx((change.value - below, change.value + above))


def test_a_ratio_has_fiellers_interval_or_none_if_its_denominator_may_be_zero():
    top, bottom = np.random.default_rng(0).normal([[6], [1]], 1, (2, 16))
    ratio = stats.ratio(top, bottom, range(16))
    for end in ratio.interval():
        assert scipy.stats.ttest_1samp(top - end * bottom, 0).pvalue == pytest.approx(0.05)
    assert ratio.p_above(ratio.interval()[0]) == pytest.approx(0.025)
    assert "may be zero" in stats.ratio(top, bottom - bottom.mean() + 0.2, range(16)).no_interval


def test_only_one_cluster_or_one_value_gives_no_interval():
    assert stats.mean([1.0, 1.1], range(2)).no_interval == ""
    assert "one cluster" in stats.mean([1.0, 1.1], [0, 0]).no_interval
    assert "one donor" in stats.mean([1.0, 1.1, 2], [[0, 5], [1, 5], [2, 5]]).no_interval
    constant = stats.mean([0.1] * 7, range(7))
    assert "same value" in constant.no_interval
    assert np.isnan([*constant.interval(), constant.p]).all()
    assert constant.p_above(0) == 1
    assert np.isnan(stats.proportion([], []).interval()).all()


def test_holms_correction_is_that_of_statsmodels_and_counts_untested_rows():
    p = np.random.default_rng(0).random(30) ** 4
    assert stats.holm(p) == pytest.approx(multipletests(p, method="holm")[1])
    assert stats.holm([0.01, np.nan, 0.02]) == pytest.approx([0.03, np.nan, 0.04], nan_ok=True)


def test_the_test_among_peers_is_the_rank_sum_test():
    effects = np.random.default_rng(0).lognormal(0, 2, 12)
    chosen = np.arange(12) % 3 == 0
    exact = scipy.stats.mannwhitneyu(effects[chosen], effects[~chosen], alternative="greater", method="exact")
    assert stats.p_among_peers(effects, chosen, [0] * 12) == pytest.approx(exact.pvalue)
    assert stats.p_among_peers(chosen, chosen, chosen) == 1, "a strong layer does not make its heads stand out"


def test_the_test_among_peers_chooses_again_within_each_group():
    effects = np.array([3, 1, 1, 7, 5, 2, 9, 4])
    ranks = scipy.stats.rankdata(effects)
    choices = itertools.product(itertools.combinations(range(4), 2), range(4, 8))
    sums = np.array([ranks[[*of_first_group, of_second_group]].sum() for of_first_group, of_second_group in choices])
    chosen = np.isin(range(8), [0, 3, 4])
    expected = (sums >= ranks[chosen].sum()).mean()
    assert stats.p_among_peers(effects, chosen, [0] * 4 + [1] * 4) == pytest.approx(expected)
