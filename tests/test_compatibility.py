"""What an earlier release saved still opens, whole."""

import json
from pathlib import Path

import pytest

import interp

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
