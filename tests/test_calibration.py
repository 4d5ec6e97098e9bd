"""Intervals and tests hold on real effects. `benchmarks/calibration.py` measures the same on larger pools."""

import numpy as np
import pandas as pd
import pools
import pytest
import scipy.stats
from calibration import cases, error_and_power, interval_rates

import interp
from interp.edits import Add, At, Patch, Zero
from interp.results.reasons import missing_intervals

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
RARE = {"rare": Patch(At("z", 0, 2, "third_items"))}  # it does nothing on most prompts, and a great deal on a few


@pytest.fixture(scope="module")
def real():
    found = [*pools.of_heads("dat-tiny", "abstraction", 300), *pools.of_shared_donors("dat-tiny", 40)]
    return {(pool.name.split(", ")[-1], case.kind): case for pool in found for case in cases(pool)}


def test_intervals_seldom_miss_and_are_little_wider(real):
    rates = {key: interval_rates(case, 16, 100) for key, case in real.items() if key[0] != "logprob"}
    assert max(each["misses, worst"] for each in rates.values()) <= 0.2
    assert rates["margin", "effect"]["given"] > 0.3
    steady = interval_rates(next(cases(pools.of_heads("dat-tiny", "zero", 300)[0])), 16, 100)
    assert np.median(steady["width"]) <= 1.25
    assert steady["given, well-behaved"].mean() >= 0.95


def test_students_interval_would_fail_that(real):
    case, rng = real["kl", "effect"], np.random.default_rng(0)
    samples = case.values.mean(1)[rng.integers(len(case.values), size=(16, 100))]
    assert (scipy.stats.ttest_1samp(samples, case.truth[None, None]).pvalue < 0.05).mean(0).max() > 0.4


@pytest.mark.parametrize("key", [("margin", "effect"), ("kl", "effect"), ("margin", "shared donors")], ids=str)
def test_effects_that_are_centred_to_zero_are_seldom_significant(real, key):
    error, power, _ = error_and_power(real[key], 16, 60, studentised=True, two_sided=True).values()
    assert error <= 0.12
    assert power >= 0.3 or key[0] == "kl"


def pooled(result):
    return result.table.query("rule == 'all'").iloc[-1]


def test_a_task_draws_more_where_few_prompts_carry_the_effect_and_a_table_says_so(dat):
    asked = {"stage": "abstraction", "pairs": 32}
    grown, kept = interp.sweep(dat, RARE, **asked), interp.sweep(dat, RARE, **asked, max_growth=1)
    assert (pooled(grown).n, pooled(kept).n) == (128, 32)
    assert grown.table.equals(interp.sweep(dat, RARE, stage="abstraction", pairs=128, max_growth=1).table)
    assert "4 times as many" in grown.manifest["notes"][0]
    assert pooled(interp.sweep(dat, [Zero("0.4")], prompts=32)).n == 64, "a steady effect needs no more"

    given = interp.sweep(dat, [Patch(At("z", 0, 2, [4, 10, 16, 22]))], data=kept.tables["sweep_data"])
    assert np.isnan(pooled(given).effect_low)
    assert pooled(given).no_interval == "effect: a few prompts carry it"
    assert all("has no interval: a few prompts carry it" in each for each in (repr(given), given.figure().caption))


def test_the_sentence_on_missing_intervals_names_the_estimates_that_lack_one():
    table = pd.DataFrame({"no_interval": ["function_vector: too few", "", "p(a): too few; function_vector: rare"]})
    assert (
        missing_intervals(table)
        == "In 2 of 3 rows, function vector has no interval, nor has p(a) in 1: too few, or rare."
    )
    assert missing_intervals(table, "p(a)") == "In 1 of 3 rows, p(a) has no interval: too few."
    assert missing_intervals(table, "effect") == ""


def test_a_caption_speaks_only_of_the_estimates_that_are_drawn(dat):
    result = interp.signatures(dat, prompts=8, pairs=0, max_growth=1)
    table = result.table.assign(no_interval="function_vector: too few")
    figures = [
        interp.Result({"signatures": rows}, {}).figures["signatures"]
        for rows in (table, table.assign(no_interval="function_vector: too few; prefix_matching: rare"))
    ]
    assert "no interval" not in figures[0].caption
    assert figures[1].caption.endswith("In 24 of 24 rows, prefix matching has no interval: rare.")


def test_too_few_prompts_are_made_up_unless_an_edit_goes_by_row(dat):
    assert pooled(interp.sweep(dat, [Zero("0.4")], prompts=3)).n == 24
    by_row = pooled(interp.sweep(dat, [Add(At("resid_post", 0), np.eye(64)[:6])], prompts=3))
    assert by_row.n == 6
    assert "fewer than 6 independent prompts" in by_row.no_interval


def test_a_shared_donor_is_one_piece_of_evidence_only_where_it_is_read(dat):
    rows = interp.sweep(dat, [Zero("0.4")], prompts=24, shots=2).tables["sweep_data"].query("rule == 'ABA'")
    rows, patch = rows[["prompt", "correct", "wrong"]], [Patch(At("z", 2, None, "final"))]
    one_donor = rows[1:].assign(donor=rows.prompt.iloc[0])
    assert "few donors" in pooled(interp.sweep(dat, patch, data=one_donor)).no_interval
    assert pooled(interp.sweep(dat, [Zero(At("z", 2))], data=one_donor)).no_interval == ""

    every_pair = pd.merge(rows, rows.prompt.rename("donor"), how="cross").query("prompt != donor")
    both_ways = pooled(interp.sweep(dat, patch, data=every_pair))
    apart = pooled(
        interp.sweep(dat, patch, data=every_pair.assign(set=range(len(every_pair))).sample(24, random_state=0))
    )
    assert both_ways.effect_low < both_ways.effect < both_ways.effect_high < 0
    assert both_ways.effect_high - both_ways.effect_low > (apart.effect_high - apart.effect_low) / 4
