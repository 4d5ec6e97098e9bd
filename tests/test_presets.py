"""Each preset gives the numbers of the sweep that docs/presets.md shows, and every result says what it measured."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import interp
from interp import InterpError
from interp.edits import At, Mean, Patch, Scale, Zero, each

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

PAGE = Path(__file__).parents[1] / "docs" / "presets.md"
EFFECT = ["effect", "effect_low", "effect_high"]
EFFECT_AND_TEST = [*EFFECT, "p", "p_fwer"]
SHARE = ["effect_normalised", "effect_normalised_low", "effect_normalised_high"]
FEW_PAIRS = {"shots": 1, "pairs": 4, "unfiltered": True}
OWN_ANSWER = "harm to the prompt's own answer counts as negative"
SAME_ANSWER = "follows the other rule but has the same answer"
SAME_QUERY = "asks the same query under the other rule"


@pytest.fixture(scope="module")
def page():
    """Run the page's examples in order. For each heading, give the variables as they stand after its example."""
    variables = {}
    by_heading = {}
    for section in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]:
        for code in re.findall("^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
            exec(compile(code, str(PAGE), "exec"), variables)
        by_heading[section.splitlines()[0].strip("`")] = dict(variables)
    return by_heading


def pooled(table):
    rows = table[table.rule == "all"]
    return rows[rows.variant != "baseline"] if "variant" in rows else rows


def assert_same_numbers(actual, expected):
    """Batches of other shapes round differently, which the tolerance allows for."""
    assert np.isfinite(np.asarray(expected, dtype=float)).any()
    np.testing.assert_allclose(np.asarray(actual, dtype=float), np.asarray(expected, dtype=float), rtol=2e-3, atol=1e-4)


def statement_of(result):
    """Return the result's statement, once it is known to be in the printed text, in Jupyter and in the caption."""
    statement = result.remarks[0]
    assert statement in repr(result)
    assert html.escape(statement) in result._repr_html_()
    assert statement in result.figure().caption
    return statement


@pytest.mark.parametrize(("preset", "table"), [("mediate", "mediation_rules"), ("patch", "patching_rules")])
def test_a_patching_preset_is_its_sweep(page, preset, table):
    swept = page[preset]["swept"].table.query("variant != 'baseline'")
    expected = page[preset]["preset"].tables[table]
    assert swept.rule.tolist() == expected.rule.tolist()
    for columns in (EFFECT_AND_TEST, SHARE):
        assert_same_numbers(swept[columns], expected[columns])


def test_patch_heads_is_its_sweep(page):
    by_prompt = page["patch_heads"]["swept"].tables["sweep_prompts"].query("variant != 'baseline'")
    assert_same_numbers(by_prompt.effect, page["patch_heads"]["preset"].flatten())


def change_in_margin(result):
    tests = pooled(result.tables["interventions_tests"])
    return tests[tests.measure == "margin"][["change", "change_low", "change_high"]]


def test_intervene_is_its_sweep(page):
    example = page["intervene"]
    assert_same_numbers(pooled(example["swept"].table)[EFFECT], change_in_margin(example["preset"]))


def test_a_resample_and_a_scale_are_repeated_from_the_table_of_prompts(dat):
    preset = interp.intervene(dat, heads="2.0", mode=["resample", "scale"], scale=2, controls=0, prompts=10)
    at = At("z", 2, 0, "final")
    swept = interp.sweep(dat, [Patch(at), Scale(at, 2)], data=preset.tables["interventions_data"])
    assert_same_numbers(pooled(swept.table).effect, change_in_margin(preset).change)


def test_interactions_is_its_sweep(page):
    example = page["interactions"]
    columns = ["interaction", "interaction_low", "interaction_high", "p", "p_fwer"]
    assert_same_numbers(example["summary"][columns], pooled(example["preset"].table)[columns])
    together = pooled(example["swept"].table).query("variant == 'both'")
    assert_same_numbers(together[EFFECT], pooled(example["preset"].table)[EFFECT])


def test_locate_is_the_difference_of_two_sweeps(page):
    example = page["locate"]
    expected = example["preset"].table.query("stage == 'induction'")
    assert_same_numbers(example["summary"][EFFECT_AND_TEST], expected[EFFECT_AND_TEST])


def test_two_mean_ablations_say_at_which_positions(page):
    example = page["Every result says what it measured"]
    assert "head 1.1 is replaced with its mean at the final position" in statement_of(example["at_the_end"])
    assert "head 1.1 with the mean at all positions" in statement_of(example["everywhere"])


def test_two_patches_say_whose_answer_they_score(dat):
    options = {"stage": "retrieval", "metric": "logprob", **FEW_PAIRS}
    mediated = interp.mediate(dat, **options)
    own_answer = interp.sweep(dat, [Patch("z:2:0@final")], **options)
    target = interp.sweep(dat, [Patch("z:2:0@final")], toward_donor=True, **options)
    for result in (mediated, target):
        assert "The score is log P(target), so a move toward the target" in statement_of(result)
    assert f"The score is log P(prompt's own answer), so {OWN_ANSWER}" in statement_of(own_answer)
    assert_same_numbers(pooled(target.table)[EFFECT], mediated.table.query("layer == 2 and head == 0")[EFFECT])


@pytest.mark.parametrize(
    ("function", "arguments", "donor"),
    [
        ("sweep", {"variants": [Patch("1.1")]}, SAME_ANSWER),
        ("mediate", {}, SAME_ANSWER),
        ("patch", {"site": "relations"}, SAME_ANSWER),
        ("subspace", {"at": "resid_post:1@final", "steps": 1, "controls": 1}, SAME_ANSWER),
        ("paths", {"receivers": "1.1"}, SAME_ANSWER),
        ("sweep", {"variants": [Patch("1.1")], "same_query": True}, SAME_QUERY),
        ("interactions", {"heads": "1.1,2.0"}, SAME_QUERY),
        ("circuit", {"edges": "2.0->logits"}, SAME_QUERY),
        ("faithfulness", {"edges": "2.0->logits"}, SAME_QUERY),
    ],
)
def test_one_stage_says_which_donor_it_means(dat, function, arguments, donor):
    result = getattr(interp, function)(dat, stage="induction", **arguments, **FEW_PAIRS)
    assert f"The donor {donor}" in statement_of(result)


def test_locate_says_that_it_has_two_donors(page):
    statement = statement_of(page["locate"]["preset"])
    assert "For abstraction and induction, each prompt has two donors" in statement
    assert "For retrieval, the donor follows the same rule" in statement


def test_a_statement_is_saved_and_printed_by_the_command(command):
    code, printed = command("sweep", "--model", "dat-tiny", "--variants", '{edit = "zero", at = "0.4"}', "--prompts", 2)
    statement = statement_of(interp.open_run("runs/sweep"))
    assert statement.startswith("The edits set the output of head 0.4 to zero at all positions. No donor is used.")
    assert code == 0
    assert statement in printed.out


def test_combined_runs_are_named_where_they_differ(page):
    combined = interp.combine({"one": page["mediate"]["swept"], "two": page["patch"]["swept"]})
    statement = combined.remarks[0]
    assert "For one, the edits patch the heads' outputs at the examples' answers" in statement
    assert "For two, the edits patch resid_pre at position -4 and position -1" in statement
    assert ". The score is" in statement
    assert statement in combined.figure().caption


def test_a_run_without_a_setup_draws_and_borrows_no_statement(page):
    new = page["locate"]["preset"]
    old = interp.Result({name: table for name, table in new.tables.items() if name != "stages_setup"}, new.manifest)
    assert "score is" not in repr(old) + old.figure().caption
    assert "For new, the score is" in interp.combine({"old": old, "new": new}).remarks[0]


def test_a_study_keeps_each_entrys_statement(tmp_path):
    entries = [f'{{name = "sweep", variants = [{{edit = "zero", at = "{at}"}}]}}' for at in ("0.1", "z:1:1@final")]
    (tmp_path / "study.toml").write_text(f"analyses = [{', '.join(entries)}]")
    sizes = {"prompts": 4, "controls": 0, **FEW_PAIRS}
    study = interp.study(tmp_path / "study.toml", model="transformer-tiny", **sizes)
    assert "For entry 2, the edits set the output of head 1.1 to zero at the final" in study.figure("sweep").caption
    assert SAME_ANSWER in study.figure("mediation").caption
    assert "two donors" in study.figure("stages").caption


def test_a_statement_takes_no_name_from_an_axis_or_a_users_column(dat):
    data = pd.DataFrame({"prompt": ["la^li^la\nbo^bu^", "li^la^li\nbu^bo^"], "edit": "mine", "score": "high"})
    variants = {("a", 1): Zero("0.4"), ("b", 1): Mean("1.1")}
    result = interp.sweep(dat, variants, axes=["edit", "score"], data=data, metric="kl")
    assert pooled(result.table)[["edit", "score"]].to_numpy().tolist() == [["a", 1], ["b", 1]]
    assert result.tables["sweep_data"][["edit", "score"]].to_numpy().tolist() == [["mine", "high"]] * 2
    assert "any change counts as positive" in statement_of(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"toward_donor": True, "prompts": 2}, "toward_donor needs donors"),
        ({"same_query": True}, "same_query has no effect without stage"),
        ({"same_query": True, "stage": "retrieval"}, "same_query has no effect in the stage retrieval"),
    ],
)
def test_a_choice_of_donor_that_cannot_apply_is_refused(dat, arguments, message):
    with pytest.raises(InterpError, match=message):
        interp.sweep(dat, each(Zero(At("z", 0)), "unit"), **arguments)
