"""What an earlier release saved still opens, whole, and programs written against it still work."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import released
import torch
from pandas.testing import assert_frame_equal
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.studies.identity_rules.plan import read_plan

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_run_of_format_version_1():
    result = interp.open_run(FIXTURES / "run-1")
    assert result.manifest["format_version"] == 1
    assert {name: table.shape for name, table in result.tables.items()} == {
        "behaviour": (3, 25),
        "behaviour_prompts": (4, 12),
    }
    assert result.table.accuracy.tolist() == [1, 1, 1]
    assert result.tables["behaviour_prompts"].prompt.str.fullmatch(r"\w\w\^\w\w\^\w\w\n\w\w\^\w\w\^").all()
    assert list(result.figures) == ["outcomes"]


def test_a_checkpoint_of_format_version_1():
    model = interp.load(FIXTURES / "checkpoint-1", device="cpu")
    saved = json.loads((FIXTURES / "checkpoint-1" / "logits.json").read_text())
    assert model(saved["text"])[0, -1].tolist() == pytest.approx(saved["logits"], abs=1e-5)
    assert model.origin.training["steps"] == interp.open_run(FIXTURES / "checkpoint-1").table.step.item() == 5


@pytest.mark.parametrize("folder", sorted((FIXTURES.parents[1] / "results").glob("*/")), ids=lambda path: path.name)
def test_the_published_results_open(folder):
    files = {path.name for path in folder.glob("*.csv")}
    assert files
    assert {f"{name}.csv" for name in interp.open_run(folder).tables} == files


RELEASED = json.loads((FIXTURES / "release-3" / "interface.json").read_text())
CHANGELOG = (FIXTURES.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
# The arguments that have gone, by function. The flags of the same names have gone with them.
REMOVED_EVERYWHERE = {"max_growth", "alternative"}
REMOVED = {"generate": {"heads", "scale", "positions"}}
SHARED_OPTIONS = "seed bos task separator items tokens stack device memory scheduler workers out overwrite progress"


@pytest.fixture(scope="module")
def interface():
    return released.interface()


@pytest.fixture(scope="module")
def released_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in released.RELEASES:
        shutil.unpack_archive(FIXTURES / release / "runs.tar.xz", folder, filter="data")
    return folder


def test_every_released_name_is_still_public(interface):
    assert set(RELEASED["names"]) <= set(interface["names"])


@pytest.mark.parametrize("function", RELEASED["parameters"])
def test_released_arguments_keep_their_names_places_and_defaults(function, interface):
    # Each parameter is a list of its name, its kind and its default.
    before = RELEASED["parameters"][function]
    now = interface["parameters"][function]
    replaced = REMOVED_EVERYWHERE | REMOVED.get(function, set())
    by_place = [(name, kind) for name, kind, _ in before if kind != "KEYWORD_ONLY"]
    assert [(name, kind) for name, kind, _ in now[: len(by_place)]] == by_place
    now_optional = [[name, kind, None] for name, kind, _ in now]  # a required argument may gain a default
    changed = [parameter for parameter in before if parameter not in now + now_optional]
    assert [name for name, _, _ in changed if name not in replaced] == []
    added = [parameter for parameter in now if parameter not in before]
    assert [name for name, _, default in added if default is None] == []


def test_every_argument_that_has_gone_has_a_row_in_this_releases_upgrade_table(interface):
    newest = CHANGELOG.split("\n## ")[1]
    assert newest.startswith(interp.__version__)
    steps = dict(re.findall(r"^\| (.*?) \| (.*) \|$", newest, re.MULTILINE))
    gone = set()
    for function, parameters in RELEASED["parameters"].items():
        gone |= {name for name, *_ in parameters} - {name for name, *_ in interface["parameters"][function]}
    assert gone == REMOVED_EVERYWHERE.union(*REMOVED.values())
    for name in gone:
        assert [now for before, now in steps.items() if f"{name}=" in before], name


@pytest.mark.parametrize("function", sorted({"study", *(call[0] for call in released.CALLS.values())}))
def test_the_analyses_take_the_shared_options(function):
    inspect.signature(getattr(interp, function)).bind_partial(**dict.fromkeys(SHARED_OPTIONS.split()))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_are_kept(command, interface):
    removed = REMOVED_EVERYWHERE | REMOVED.get(command, set())
    for flag, kind in RELEASED["flags"][command].items():
        argument = flag.removeprefix("--").replace("-", "_")
        if argument not in removed:
            assert interface["flags"][command][flag] in (kind, "repeats")


# Results that the release got wrong, as the columns whose values may differ. Their rows and columns are still pinned.
CORRECTED = {
    # Heads were ablated on prompts that had ranked them.
    "cumulative": "accuracy margin",
    "cumulative_prompts": "correct margin",
    # The nearest head was chosen and measured on the same prompts.
    "relations": "nearest_head attention_correlation",
    # Controls made changes of another size than their targets.
    "interventions_tests": "beyond_controls",
    # These go by a test of each head's routing.
    "routing": "positive_routing",
    "routing_trials": "summed_routing",
    "routing_errors": "heads attends_right",
    # The edges of a circuit are now measured, where they were estimated.
    "circuit": "effect method",
    "circuit_summary": "weakest exact",
}
# Intervals and tests did not hold on skewed effects, and the verdicts have other rules.
RECALIBRATED = r".*_(low|high)|p_.*|significant.*|no_interval"
REMOVED_COLUMNS = ["p_fwer_t", "significant_t", "alternative"]
REJUDGED = ("verdicts", "verdicts_evidence", "joint_patching")


@pytest.mark.parametrize("call", released.CALLS)
def test_a_released_script_gives_the_same_tables(call, released_runs):
    before = interp.open_run(released_runs / call)
    assert before.figures
    with pytest.raises(InterpError, match=r"saved without checksums|--overwrite"):
        released.run(call, out=released_runs / call)
    released.run(call, out=released_runs / call, overwrite=True)
    assert_same_tables(interp.open_run(released_runs / call), before)


def test_a_study_file_of_version_1_gives_the_same_tables(released_runs):
    before = interp.open_run(released_runs / "study")
    assert before.manifest["format_version"] == 1
    assert before.manifest["verdict_rules"] == 3
    assert before.table.supported_if[0].startswith("the baseline's accuracy and it")
    first_analysis = before.manifest["arguments"]["analyses"][0]
    assert "data" in first_analysis
    assert "pairs_file" not in first_analysis
    interp.study(released_runs / "study.toml", out=released_runs / "study", overwrite=True)
    now = interp.open_run(released_runs / "study")
    assert before.figures
    # The test that chooses the positive-routing heads was recalibrated, so what is done to them may differ too.
    may_differ = [
        name for name in before.tables if name.startswith(("interventions", "amplification", "routing_errors"))
    ]
    assert may_differ
    for name in may_differ:
        assert set(before.tables.pop(name)) <= set(now.tables[name])
    assert_same_tables(now, before)


def test_a_stored_run_keeps_its_columns_and_its_figure_names_its_test(released_runs):
    stored = interp.open_run(released_runs / "study-2")
    assert stored.manifest["format_version"] == 2
    assert set(REMOVED_COLUMNS) <= set(stored.tables["mediation"])
    assert "an earlier release's sign-flip test" in stored.figures["paths"].caption
    assert "The claims" in repr(stored)


def test_files_that_have_the_removed_options_still_open(released_runs):
    assert "max_growth" in (released_runs / "sweep-1.toml").read_text()
    assert_same_tables(interp.sweep(file=released_runs / "sweep-1.toml"), interp.open_run(released_runs / "sweep-1"))
    study = (released_runs / "study-2.toml").read_text()
    assert "alternative" in study
    assert read_plan(released_runs / "study-2.toml", None, {}).plan.analyses == ({"name": "paths"},)
    (released_runs / "study-3.toml").write_text(study.replace("format_version = 2", "format_version = 3"))
    with pytest.raises(InterpError, match="max_growth"):
        read_plan(released_runs / "study-3.toml", None, {})


def test_training_that_a_release_left_unfinished_goes_on(released_runs, monkeypatch):
    steps = []
    step = torch.optim.AdamW.step

    def record_step(optimiser):
        steps.append(1)
        return step(optimiser)

    monkeypatch.setattr(torch.optim.AdamW, "step", record_step)
    resumed = interp.train(released_runs / "recipe.toml", out=released_runs / "stopped", device="cpu")
    assert 0 < len(steps) < 4
    unbroken = interp.load(released_runs / "trained", device="cpu")
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-3, rtol=0)
    with pytest.raises(InterpError, match="saved without checksums"):
        interp.train(released_runs / "recipe.toml", out=released_runs / "trained", device="cpu")


def assert_same_tables(now, before):
    assert next(iter(now.tables)) == next(iter(before.tables))
    assert before.figures.keys() <= now.figures.keys()
    for name, table in before.tables.items():
        assert_same_table(name, now.tables[name], table)


def assert_same_table(name, now, before):
    before = before.drop(columns=REMOVED_COLUMNS, errors="ignore")
    assert set(before) <= set(now)
    if name in REJUDGED:
        return

    if name.startswith("sweep") and "value" in before:  # an estimate has no value now
        before["value"] = before.value.where(now.value.notna())
    if name == "circuit":  # edges with equal effects may come in either order
        keys = ["rule", "sender", "receiver"]
        before = before.sort_values(keys, ignore_index=True).drop(columns="rank")
        now = now.sort_values(keys, ignore_index=True)
        pooled = before.rule == "all"
        assert now.estimate[pooled].tolist() == pytest.approx(before.effect[pooled].tolist(), abs=2e-3)

    corrected = CORRECTED.get(name, "").split()
    kept = [column for column in before if column not in corrected and not re.fullmatch(RECALIBRATED, column)]
    has_controls = name.startswith("interventions") and "condition" in before
    rows = before.condition != "control" if has_controls else before.index
    assert_frame_equal(now.loc[rows, kept], before.loc[rows, kept], atol=2e-3, check_dtype=False, obj=name)
