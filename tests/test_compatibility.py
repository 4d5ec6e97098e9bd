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
    assert {f"{name}.csv" for name in interp.open_run(folder).tables} == {path.name for path in folder.glob("*.csv")}


RELEASED = json.loads((FIXTURES / "release-2" / "interface.json").read_text())
CHANGELOG = (FIXTURES.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
# The arguments that have gone or have another default, and the flags that have gone. Each needs its upgrade step.
REPLACED = ["prompts_file", "pairs_file", "bos", "prepend_bos", "skip_first", "format", "dtype"]
REPLACED_DEFAULTS = {"circuit": ["method"]}
REPLACED_FLAGS = ["--prompts-file", "--pairs-file", "explore --seed"]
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
    before, now = RELEASED["parameters"][function], interface["parameters"][function]
    replaced = REPLACED + REPLACED_DEFAULTS.get(function, [])
    by_place = [each[:2] for each in before if each[1] != "KEYWORD_ONLY"]
    assert [each[:2] for each in now[: len(by_place)]] == by_place
    assert [each for each in before if each not in now and each[0] not in replaced] == []
    assert all(default is not None for *_, default in (each for each in now if each not in before))


@pytest.mark.parametrize("name", REPLACED + REPLACED_FLAGS)
def test_what_was_replaced_has_its_upgrade_step(name):
    assert f"`{name}" in CHANGELOG


@pytest.mark.parametrize("function", sorted({"study", *(call[0] for call in released.CALLS.values())}))
def test_the_analyses_take_the_shared_options(function):
    inspect.signature(getattr(interp, function)).bind_partial(**dict.fromkeys(SHARED_OPTIONS.split()))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_are_kept(command, interface):
    for flag, kind in RELEASED["flags"][command].items():
        if not {flag, f"{command} {flag}"} & set(REPLACED_FLAGS):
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
}
# Intervals and tests did not hold on skewed effects, and the verdicts have other rules.
RECALIBRATED = r".*_(low|high)|p_.*|significant.*"
REJUDGED = ("verdicts", "verdicts_evidence", "joint_patching")


@pytest.mark.parametrize("call", released.CALLS)
def test_a_released_script_gives_the_same_tables(call, released_runs):
    before = interp.open_run(released_runs / call)
    assert before.figures
    with pytest.raises(InterpError, match="saved without checksums"):
        released.run(call, out=released_runs / call)
    released.run(call, out=released_runs / call, overwrite=True)
    assert_same_tables(interp.open_run(released_runs / call), before)


def test_a_study_file_of_version_1_gives_the_same_tables(released_runs):
    before = interp.open_run(released_runs / "study")
    assert before.manifest["format_version"] == 1
    assert (before.manifest["verdict_rules"], before.table.supported_if[0][:30]) == (
        3,
        "the baseline's accuracy and it",
    )
    assert {"data"} == {"data", "pairs_file"} & set(before.manifest["arguments"]["analyses"][0])
    interp.study(released_runs / "study.toml", out=released_runs / "study", overwrite=True)
    now = interp.open_run(released_runs / "study")
    assert before.figures
    # The test that chooses the positive-routing heads was recalibrated, so what is done to them may differ too.
    for name in [
        name for name in before.tables if name.startswith(("interventions", "amplification", "routing_errors"))
    ]:
        assert set(before.tables.pop(name)) <= set(now.tables[name])
    assert_same_tables(now, before)


def test_training_that_a_release_left_unfinished_goes_on(released_runs, monkeypatch):
    steps, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: steps.append(1) or step(self))
    resumed = interp.train(released_runs / "recipe.toml", out=released_runs / "stopped", device="cpu")
    assert 0 < len(steps) < 4
    assert_close(
        resumed.state_dict(), interp.load(released_runs / "trained", device="cpu").state_dict(), atol=1e-3, rtol=0
    )
    with pytest.raises(InterpError, match="saved without checksums"):
        interp.train(released_runs / "recipe.toml", out=released_runs / "trained", device="cpu")


def assert_same_tables(now, before):
    assert next(iter(now.tables)) == next(iter(before.tables))
    assert before.figures.keys() <= now.figures.keys()
    for name, table in before.tables.items():
        assert set(table) <= set(now.tables[name])
        if name == "circuit":  # edges with equal effects may come in either order
            table, now.tables[name] = (
                each.sort_values(["rule", "sender", "receiver"], ignore_index=True)
                for each in (table, now.tables[name])
            )
            table = table.drop(columns="rank")
        kept = [
            each for each in table.columns.drop(CORRECTED.get(name, "").split()) if not re.fullmatch(RECALIBRATED, each)
        ]
        rows = (
            table.condition != "control" if name.startswith("interventions") and "condition" in table else table.index
        )
        if name not in REJUDGED:
            assert_frame_equal(
                now.tables[name].loc[rows, kept], table.loc[rows, kept], atol=2e-3, check_dtype=False, obj=name
            )
