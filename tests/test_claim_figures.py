"""What a study's figures, its main finding and its table of verdicts say, mostly of made-up studies."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import simulated

import interp
from interp.results.run import Run
from interp.studies.identity_rules import claims
from interp.studies.identity_rules.findings import main_finding
from interp.studies.identity_rules.head_sets import in_prose
from interp.studies.identity_rules.thresholds import beside_threshold, interval_beside_threshold
from interp.studies.identity_rules.verdict_table import verdict_table
from interp.studies.identity_rules.verdicts import judge

DAT = "my_dat (ρ = 0.7)"
BASELINE = "50% & plain (ρ = 0.7)"
PAIR = f"{DAT} against {BASELINE}"


def behaviour(**accuracies):
    return pd.DataFrame({"model": list(accuracies), "accuracy": list(accuracies.values()), "rule": "all", "shots": 4})


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    trials = list(simulated.behaviours(rng, (0.2, 0.3), (0.5, 0.6)))
    findings = [
        claims.accuracy_gap(PAIR, *trials),
        claims.more_specialised(PAIR, "induction", *simulated.joint(rng, 0.3, 0.6)),
        claims.more_wrong_copies(PAIR, *trials),
        claims.attends_right_predicts_wrong(DAT, simulated.routed(rng, lost=0.2)),
        claims.little_direct_contribution(DAT, *simulated.relational(rng, 0.3)),
        claims.ablation_hurts(DAT, *simulated.head_sets(rng, "mean", 0, -1, 19)),
        claims.ablation_hurts(BASELINE, *simulated.head_sets(rng, "mean", 0, -1, 3)),
        claims.amplification_helps(DAT, *simulated.overtaken(rng, fall=0.2), 2.0),
    ]
    streams = {
        "model": DAT,
        "rule": "all",
        "component": ["sensory", "relational"],
        "n": 400,
        "contribution": [1.4, 0.6],
    }
    tables = judge(findings) | {
        "behaviour": behaviour(**{DAT: 0.5, BASELINE: 0.8}),
        "routing_streams": pd.DataFrame(streams),
        "amplification": pd.DataFrame({"model": [DAT], "scale": 2.0, "chosen": True}),
    }
    return interp.Result(tables, {})


def drawn(figure):
    """Map each point of a figure, as its value and its interval's ends, to the thresholds in its row."""
    marks = {}
    for panel in figure.panels:
        for series in panel.series:
            ends = [[np.nan] * len(series.y) if end is None else end for end in (series.low, series.high)]
            for row, *point in zip(series.x, series.y, *ends, strict=True):
                thresholds = {threshold.value for threshold in panel.thresholds if threshold.row == row}
                marks[tuple(np.nan_to_num(point))] = thresholds
    return marks


@pytest.mark.parametrize(
    ("claim", "thresholds"), [(1, {0}), (2, {0}), (3, {0}), (4, {0.1}), (5, {-0.1, 0.1}), (6, {0}), (7, {0})]
)
def test_a_claims_figure_has_every_judged_interval_beside_its_threshold(study, claim, thresholds):
    judged = study.tables["verdicts_evidence"].query("claim == @claim and threshold != '' and estimate_low.notna()")
    marks = drawn(study.figure(f"claim-{claim}"))
    assert len(judged)
    for row in judged.itertuples():
        assert marks[row.estimate, row.estimate_low, row.estimate_high] == thresholds


def test_the_figures_show_each_model_each_stream_and_each_measure(study):
    of_models, _ = study.figure("claim-1").panels
    assert [series.name for series in of_models.series] == [DAT, BASELINE]
    assert [series.y.item() for series in of_models.series] == pytest.approx([0.5, 0.8], abs=0.06)
    assert [series.name for series in study.figure("claim-6").panels[0].series] == [DAT, BASELINE]
    _, by_stream = study.figure("claim-5").panels
    assert by_stream.names == ["relational heads", "sensory heads"]
    assert dict(zip(by_stream.series[0].x, by_stream.series[0].y, strict=True)) == {0: 0.6, 1: 1.4}

    accuracy, forced_choice, margin, _ = study.figure("claim-7").panels
    assert accuracy.series[0].y.item() < 0 < forced_choice.series[0].y.iloc[0]
    assert accuracy.x_range == forced_choice.x_range
    assert (margin.title, list(margin.thresholds)) == ("not judged", [])
    assert "scaled by 2" in study.figure("claim-7").note


def test_a_claim_that_could_not_be_tested_has_no_figure(study):
    evidence = study.tables["verdicts_evidence"].query("claim != 4")
    names = interp.Result(study.tables | {"verdicts_evidence": evidence}, {}).figures
    assert [name for name in names if name.startswith("claim")] == [f"claim-{claim}" for claim in (1, 2, 3, 5, 6, 7)]


def test_the_evidence_says_which_conditions_are_met_and_which_decided(study):
    evidence = study.tables["verdicts_evidence"]
    assert evidence.n.notna().all()
    assert (evidence.met.notna() == (evidence.threshold != "")).all()
    deciding = evidence[evidence.decides & (evidence.claim >= 6)]
    assert deciding[["model", "statistic", "met"]].to_numpy().tolist() == [
        [DAT, "margin, ablated − intact", True],
        [BASELINE, "margin, ablated − intact", True],
        [BASELINE, "control sets", False],
        [DAT, "accuracy, amplified − intact", False],
    ]
    assert evidence.query("claim == 5 and statistic.str.contains('under')").n.tolist() == [200, 200]


def test_no_number_is_rounded_onto_its_threshold_and_no_head_reads_as_a_number():
    assert interval_beside_threshold(0.004, -0.0003, 0.011, [0]) == "0.004 [−0.0003, 0.011]"
    assert [beside_threshold(p, [0.05]) for p in (0.0502, 0.05, 0.2)] == ["0.0502", "0.050", "0.200"]
    assert in_prose("0.15,0.20,0.2") == "L0H15, L0H20, L0H2"


@pytest.mark.parametrize(
    ("verdicts", "words"),
    [
        ([(1, PAIR, "supported")], "was less accurate than an ordinary Transformer (50% against 99.7% right)."),
        ([(1, PAIR, "contradicted")], "was more accurate than"),
        ([(1, PAIR, "inconclusive"), (2, PAIR, "supported")], "concentrated one of the task's three steps in fewer"),
        ([(1, PAIR, "inconclusive"), (2, PAIR, "contradicted")], "spread one of the task's three steps over more"),
        ([(1, PAIR, "supported"), (1, f"{DAT} against c", "contradicted")], "but more accurate than it in others."),
        ([(1, PAIR, "not testable"), (6, DAT, "inconclusive")], "right answer 50% to 99.7% of the time."),
        ([(6, DAT, "supported"), (6, "c", "inconclusive")], "for some models, the models gave"),
        ([(6, DAT, "supported"), (6, "c", "inconclusive")], "and some relied on a few attention heads"),
    ],
)
def test_the_main_finding_follows_the_verdicts(verdicts, words):
    tables = {
        "verdicts": pd.DataFrame(verdicts, columns=["claim", "model", "verdict"]),
        "behaviour": behaviour(**{BASELINE: 0.997, DAT: 0.5, "c": 0.6}),
    }
    assert words in main_finding(tables).text


@pytest.fixture
def saved(study, tmp_path):
    """Save the verdicts on claims 1 and 6. Each figure takes a moment to print, and these are enough."""
    verdicts = {name: study.tables[name].query("claim in (1, 6)") for name in ("verdicts", "verdicts_evidence")}
    shares = {f"{kind}{end}": 0.1 for kind in ("wrong_copy", "context_copy", "other") for end in ("", "_low", "_high")}
    with Run("study", {"seed": 0}, tmp_path / "run") as run:
        run.finish(verdicts | {"behaviour": study.tables["behaviour"].assign(n=400, **shares)})
    return tmp_path / "run"


def test_figures_writes_the_table_of_verdicts_and_never_over_an_edited_one(saved):
    files = interp.figures(saved, width="single", format="svg")
    assert [file.name for file in files] == ["claim-1.svg", "claim-6.svg", "outcomes.svg", "verdicts.tex"]
    latex = files[-1].read_text()
    assert latex.isascii()
    assert r"\begin{table}" in latex
    assert r"50\% \& plain" in latex
    assert "control sets: 3 (needs at least 19)" in latex
    files[-1].write_text("mine")
    with pytest.raises(interp.InterpError, match="has changed since"):
        interp.figures(saved)
    assert not list(files[-1].parent.glob("*.pdf"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("width", ["single", "double"])
def test_the_table_of_verdicts_compiles_within_its_margins(saved, width):
    folder = interp.figures(saved, width=width)[-1].parent
    paper = r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}A\input{verdicts}\end{document}"
    log = subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=folder, capture_output=True, text=True, check=True)
    assert "Overfull" not in log.stdout


def test_a_study_of_an_earlier_release_gets_its_figures_and_its_table(study):
    added = ["n", "clusters", "met", "decides"]
    evidence = study.tables["verdicts_evidence"].dropna(subset="estimate_low").drop(columns=added)
    evidence = evidence[~evidence.statistic.str.match("(accuracy|wrong-copy rate), (DAT|baseline)$|margin, amplified")]
    earlier = interp.Result(study.tables | {"verdicts_evidence": evidence}, {})
    assert [len(earlier.figure(f"claim-{claim}").panels) for claim in range(1, 8)] == [1, 2, 1, 1, 2, 1, 2]
    assert "Too few control sets: 3" in verdict_table(earlier.tables, True, True)


def test_combined_studies_keep_their_pairs_apart(study):
    _, differences = interp.combine([study, study]).figure("claim-1").panels
    assert len(set(differences.names)) == 2


@pytest.fixture(scope="module")
def intervened():
    return interp.intervene(["dat-tiny-early", "transformer-tiny-early"], heads="1.1,2.2", controls=2, prompts=8)


def test_dose_and_response_shows_accuracy_beside_forced_choice_and_any_column_is_a_curve(intervened):
    figure = intervened.figure("dose-response")
    assert [panel.y_label for panel in figure.panels[:3]] == ["accuracy", "forced choice", "margin (logits)"]
    assert "rescaled" in figure.note
    assert "ABA and ABB pooled" in figure.note

    chosen = "model == 'dat-tiny-early' and rule == 'ABB'"
    (panel,) = intervened.figure("dose-response", column="accuracy", where=chosen).panels
    controls, target = panel.series
    rows = intervened.table.query(f"{chosen} and condition != 'control' and mode != 'mean'").sort_values("scale")
    assert (target.line, list(target.x), list(target.y)) == ("solid", list(rows.scale), list(rows.accuracy))
    assert "rescaled" in controls.name


def test_ablation_names_its_heads_and_mode_outside_its_title_and_shares_its_scale(intervened):
    figure = intervened.figure("ablation")
    assert "heads 1.1, 2.2 replaced with their mean at the final token" in figure.note
    first, second = figure.panels
    assert first.y_range == second.y_range is not None
    assert [series.name for series in first.series] == ["intact", "target heads ablated", "controls, rescaled"]


def test_outcomes_keeps_its_shots_and_routing_shares_its_scales():
    models = ["dat-tiny-early", "transformer-tiny-early"]
    assert interp.evaluate(models, shots=[1, 2], prompts=4).figure("outcomes").note == "2-shot"
    first, second = interp.route(models, prompts=4).figure("routing").panels
    assert None not in (first.x_range, first.y_range)
    assert (first.x_range, first.y_range) == (second.x_range, second.y_range)
