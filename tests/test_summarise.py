"""`interp.summarise`, and that every analysis gives the same intervals and tests as it does."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from pandas.testing import assert_frame_equal
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

import interp
from interp import InterpError
from interp.edits import At, Patch, Scale, Zero, each
from interp.plots.evidence import ESTIMATE
from interp.results.reasons import missing_intervals

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
HEADS = each(Patch(At("z", positions="final")), "layer", "unit")
EVIDENCE = ["n", "clusters", "effect", "effect_low", "effect_high", "p", "p_fwer", "half_from"]
SCORES = pd.DataFrame({"head": list("aaaabbbb"), "prompt": list("wxyz") * 2, "score": [2, 3, 4, 3, -1, 1, 0.5, -0.5]})


def pooled(result):
    return result.table.query("rule == 'all' and variant != 'baseline'").reset_index(drop=True)


def test_each_group_gets_its_mean_its_interval_and_its_corrected_test():
    summary = interp.summarise(SCORES, "score", by="head")
    students = [scipy.stats.ttest_1samp(rows.score, 0) for _, rows in SCORES.groupby("head")]  # both are symmetric
    assert summary[["head", "n", "clusters", "score"]].to_numpy().tolist() == [["a", 4, 4, 3], ["b", 4, 4, 0]]
    assert summary.score_low.tolist() == pytest.approx([test.confidence_interval().low for test in students])
    assert summary.p_fwer.tolist() == pytest.approx(multipletests([test.pvalue for test in students], method="holm")[1])
    assert summary.significant.tolist() == [True, False]


def test_a_group_depends_on_neither_the_other_groups_nor_the_order_of_rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"group": rng.integers(6, size=200), "set": rng.integers(15, size=200)})
    table["effect"] = rng.lognormal(0, 1 + table.group / 3) - 1
    together = interp.summarise(table, "effect", by="group", cluster="set").set_index("group").sort_index()
    alone = [interp.summarise(rows[::-1], "effect", cluster="set") for _, rows in table.groupby("group")]
    own_columns = [name for name in EVIDENCE if name != "p_fwer"]
    assert_frame_equal(pd.concat(alone, ignore_index=True)[own_columns], together[own_columns], check_names=False)


def test_two_columns_cluster_both_ways_even_where_their_labels_coincide():
    table = pd.DataFrame(np.indices((6, 5)).reshape(2, -1).T, columns=["prompt", "donor"])
    table["effect"] = np.random.default_rng(0).normal(size=5)[table.donor] + 0.1 * table.prompt
    by_number = interp.summarise(table, "effect", cluster=["prompt", "donor"])
    by_name = interp.summarise(table.assign(donor="d" + table.donor.astype(str)), "effect", cluster=["prompt", "donor"])
    assert_frame_equal(by_number, by_name)
    assert by_number.clusters.item() == 5
    assert by_number.effect_high.item() > interp.summarise(table, "effect", cluster="prompt").effect_high.item()


@pytest.mark.parametrize(("hits", "bounds"), [([True] * 9, None), ([1] * 9, (0, 1)), ([1.0] * 9, [0, 1])])
def test_hits_are_a_proportion(hits, bounds):
    summary = interp.summarise(pd.DataFrame({"right": hits}), "right", bounds=bounds)
    interval = (summary.right_low.item(), summary.right_high.item())
    assert interval == pytest.approx(proportion_confint(9, 9, method="wilson"))


def test_a_group_is_a_proportion_whatever_the_other_groups_hold():
    table = pd.DataFrame({"group": ["a"] * 8 + ["b"] * 2, "right": [1.0] * 9 + [0.9]})
    summary = interp.summarise(table, "right", by="group", bounds=(0, 1))
    assert summary.right_low[0] == pytest.approx(proportion_confint(8, 8, method="wilson")[0])


def test_tiny_numbers_keep_their_test_and_rounding_gets_none():
    table = pd.DataFrame({"effect": [1, 2, 3, 40.0, 2, 3]})
    assert interp.summarise(1e-170 * table, "effect").p.item() == pytest.approx(
        interp.summarise(table, "effect").p.item()
    )
    cancelling = pd.DataFrame({"effect": [0.1, 0.2, -0.3] * 4 + [0], "set": [*np.repeat(range(4), 3), 3]})
    assert "same value" in interp.summarise(cancelling, "effect", cluster="set").no_interval.item()


def test_donors_that_are_prompts_too_are_clustered_as_in_a_sweep(dat):
    rows = interp.sweep(dat, [Zero("0.4")], prompts=6, shots=2).tables["sweep_data"].query("rule == 'ABA'")
    pairs = (
        rows[["prompt", "correct", "wrong"]].merge(rows.prompt.rename("donor"), how="cross").query("prompt != donor")
    )
    result = interp.sweep(dat, [Patch(At("z", 2, None, "final"))], data=pairs)
    by_prompt = result.tables["sweep_prompts"].query("variant != 'baseline'")
    summary = interp.summarise(by_prompt, "effect", cluster=["set", "donor_set"])
    assert_frame_equal(summary[EVIDENCE], pooled(result)[EVIDENCE])


def test_estimates_are_marked_in_latex_and_among_the_signatures(dat):
    swept = interp.sweep(dat, HEADS, stage="retrieval", pairs=12, shots=2, method="gradient")
    assert "gradient" in swept.to_latex(columns=["variant", "effect"])
    result = interp.signatures(dat, shots=2, prompts=4, pairs=12, method="gradient", draws=1)
    assert result.tables["signatures_rivals"].r_low.isna().all()
    assert [series.name for series in result.figure("rivals").panels[0].series] == [ESTIMATE]
    assert [marks.name for marks in result.figure(column="induction_effect").panels[0].marks] == [ESTIMATE]


def test_a_group_with_a_missing_label_is_kept():
    table = SCORES.assign(head=SCORES["head"].where(SCORES["head"] == "a"))
    assert interp.summarise(table, "score", by="head").score.tolist() == [3, 0]


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (SCORES[:0], {}, "table is empty"),
        (SCORES.rename(columns={"score": "scores"}), {}, "no column 'score'. Did you mean 'scores'"),
        (SCORES, {"by": ["head", "layer"]}, "no column 'layer'"),
        (SCORES, {"cluster": "set"}, "no column 'set'"),
        (SCORES.assign(score=[1, 2, np.nan, *range(5)]), {}, "'score' has nan in row 2, which is not a finite"),
        (SCORES.assign(score=[1, -np.inf, *range(6)]), {}, "'score' has -inf in row 1"),
        (SCORES.assign(score=pd.array([1, None, *range(6)], "Int64")), {}, "'score' has <NA> in row 1"),
        (SCORES.assign(score=[1, "0,5", *range(6)]), {}, "'score' has '0,5' in row 1, which is not a number"),
        (SCORES, {"bounds": (0, 1)}, "has 2.0 in row 0, which is outside the bounds 0 to 1"),
        (SCORES, {"bounds": (1, 0)}, "bounds must be the lowest and the highest"),
        (SCORES.assign(prompt=[None, *"abcdefg"]), {"cluster": "prompt"}, "'prompt' has .* in row 0, which names no"),
        (SCORES.assign(n=1), {"by": "n"}, "column 'n' of its own"),
        (SCORES.assign(x=1), {"cluster": ["head", "prompt", "x"]}, "in one way, or in two"),
        (SCORES.assign(head=[[1]] * 8), {"by": "head"}, "'head' must hold single labels"),
        (SCORES.to_dict(), {}, "must be a pandas DataFrame"),
    ],
)
def test_bad_input_is_named(table, arguments, message):
    with pytest.raises(InterpError, match=message):
        interp.summarise(table, "score", **arguments)


@pytest.fixture(scope="module")
def patched(dat):
    return interp.sweep(dat, HEADS, stage="retrieval", pairs=24, shots=2)


def test_a_sweep_gives_what_summarise_gives_for_its_prompts(patched):
    by_prompt = patched.tables["sweep_prompts"].query("variant != 'baseline'")
    summary = interp.summarise(by_prompt, "effect", by="variant", cluster="set")
    is_rounding = pooled(patched).no_interval.str.contains("to rounding")  # which only the sweep can know
    assert is_rounding.sum() <= 1
    assert_frame_equal(summary[EVIDENCE][~is_rounding], pooled(patched)[EVIDENCE][~is_rounding])


def test_mediate_and_sweep_have_one_test(dat, patched):
    mediated = interp.mediate(dat, stage="retrieval", pairs=24, shots=2).table
    assert 0 < mediated.significant.sum() < len(mediated)
    for column in ("p", "p_fwer", "half_from", "effect_normalised", "effect_normalised_low"):
        of_mediate = mediated[column].astype(float).tolist()
        of_sweep = pooled(patched)[column].astype(float).tolist()
        assert of_mediate == pytest.approx(of_sweep, abs=1e-4, nan_ok=True)


def test_a_sweep_draws_the_prompts_that_were_asked_for_and_that_activations_sees(dat):
    rare = Patch(At("z", 0, 2, "third_items"))  # it does nothing on most prompts, and a great deal on a few
    row = pooled(interp.sweep(dat, [rare], stage="abstraction", pairs=32)).iloc[0]
    assert row.n == 32
    assert row.no_interval == ""
    prompts = interp.sweep(dat, [Zero("0.4")], prompts=3).tables["sweep_data"]
    place = At("resid_post", 0, positions="final")
    assert interp.activations(dat, place, prompts=3).equal(interp.activations(dat, place, data=prompts))


def test_an_interval_stays_in_its_metrics_range_and_kl_has_no_test(early):
    table = interp.sweep(early, [Zero("0.4"), Zero("2.3")], metric=["probability", "kl"], prompts=3, shots=2).table
    probability = table[table.metric == "probability"]
    assert (probability.value_low.min(), probability.value_high.max()) == (-1, 1)
    kl = table[table.metric == "kl"]
    assert kl.effect_low.min() == 0
    assert kl[["p", "p_fwer"]].isna().all(axis=None)
    assert not kl.significant.any()


def test_the_unit_of_a_metric_changes_no_test(dat):
    def in_units_of(factor):
        def metric(logits, rows):
            return factor * logits.logsumexp(-1)

        return pooled(interp.sweep(dat, HEADS, stage="induction", pairs=16, shots=2, metric=metric))

    usual = in_units_of(1)
    small = in_units_of(0.01)
    assert small.p_fwer.tolist() == pytest.approx(usual.p_fwer.tolist(), abs=1e-3, nan_ok=True)


def test_rounding_is_never_significant(dat):
    row = pooled(interp.sweep(dat, [Scale("0.4", 1 + 1e-7)], prompts=50)).iloc[0]
    assert "zero, to rounding" in row.no_interval
    assert np.isnan(row.p)


def test_a_shared_donor_matters_only_to_the_variants_that_read_it(dat):
    rows = interp.sweep(dat, [Zero("0.4")], prompts=24, shots=2).tables["sweep_data"].query("rule == 'ABA'")
    one_donor = rows[["prompt", "correct", "wrong"]][1:].assign(donor=rows.prompt.iloc[0])
    zero = Zero(At("z", 2))
    patch = Patch(At("z", 2, None, "final"))
    beside = pooled(interp.sweep(dat, [zero, patch], data=one_donor))
    assert "effect: there is only one cluster, or only one donor" in beside.no_interval[1]
    own_columns = ["clusters", "value_low", "effect_low", "effect_high", "p"]
    assert_frame_equal(beside[own_columns][:1], pooled(interp.sweep(dat, [zero], data=one_donor))[own_columns])


@pytest.mark.parametrize("method", ["gradient", "screen"])
def test_an_estimate_has_no_value_interval_or_test_and_is_drawn_as_a_cross(dat, method):
    result = interp.sweep(dat, HEADS, stage="retrieval", pairs=12, shots=2, method=method)
    table = pooled(result)
    is_estimate = table.method != "exact"
    withheld = ["value", "value_low", "effect_low", "effect_high", "effect_normalised_low", "p", "p_fwer", "half_from"]
    assert is_estimate.any()
    assert table[withheld][is_estimate].isna().all(axis=None)
    assert table[withheld][~is_estimate].notna().all(axis=None)
    assert table.effect.notna().all()
    by_prompt = result.tables["sweep_prompts"]
    assert by_prompt.value.isna().equals(by_prompt.variant.isin(table.variant[is_estimate]))
    measured = table[~is_estimate]
    if method == "screen":
        assert measured.p_fwer.min() == pytest.approx(len(table) * measured.p.min()), "every variant counts"

    for figure, kind in (("sweep", "marks"), ("sweep-largest", "series")):
        panel = result.figure(figure).panels[0]
        (crosses,) = (series for series in getattr(panel, kind) if series.name == ESTIMATE)
        assert crosses.marker == "cross"
        assert len(crosses.x) == is_estimate.sum()


def test_every_edge_that_a_circuit_keeps_is_measured(dat):
    edges = interp.circuit(dat, size=20, shots=2, pairs=12, curve=False).table.query("rule == 'all'")
    kept = edges[edges.in_circuit]
    exact = interp.circuit(dat, edges=kept, method="exact", shots=2, pairs=12).table.query("rule == 'all'")
    both = kept.merge(exact, on=["sender", "receiver"], suffixes=("", "_exact"))
    assert set(kept.method) == {"exact"}
    assert both.effect_low.tolist() == pytest.approx(both.effect_low_exact.tolist(), abs=1e-3)
    assert (both.estimate - both.effect_exact).abs().max() > 0.5, "the estimates would not have done"
    assert not edges.in_circuit.all()
    assert edges[~edges.in_circuit][["effect_low", "p"]].isna().all(axis=None)


def test_a_printed_result_has_its_baseline_its_clusters_its_shares_and_what_a_few_prompts_carry(dat):
    variants = {"rare": Patch(At("z", 0, 2, "third_items")), "steady": Patch(At("z", 0, None, "third_items"))}
    result = interp.sweep(dat, variants, stage="abstraction", pairs=40)
    baseline = result.table.query("rule == 'all'").value.iloc[0]
    lines = repr(result).splitlines()
    assert f"n 40, clusters 20, baseline {baseline:.3f}" in lines[1]
    assert "share of full effect" in lines[2]
    assert ["half from" in line for line in lines[3:5]] == [True, False]


def test_the_sentence_on_missing_intervals_names_the_estimates_that_lack_one():
    table = pd.DataFrame({"no_interval": ["function_vector: too few", "", "p(a): too few; function_vector: rare"]})
    sentence = "In 2 of 3 rows, function vector has no interval, nor has p(a) in 1: too few, or rare."
    assert missing_intervals(table) == sentence
    assert missing_intervals(table, "p(a)") == "In 1 of 3 rows, p(a) has no interval: too few."
    assert missing_intervals(table, "effect") == ""


def test_a_caption_speaks_only_of_the_estimates_that_are_drawn(dat):
    table = interp.signatures(dat, prompts=8, pairs=0).table

    def caption(no_interval):
        result = interp.Result({"signatures": table.assign(no_interval=no_interval)}, {})
        return result.figures["signatures"].caption

    assert "no interval" not in caption("function_vector: too few")
    both_missing = caption("function_vector: too few; prefix_matching: rare")
    assert both_missing.endswith("In 24 of 24 rows, prefix matching has no interval: rare.")
