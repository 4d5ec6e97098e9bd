"""The docs' examples run, their links lead somewhere, and a run saved in each format version still opens."""

import re
from pathlib import Path

import pytest

import interp
from interp.workflows.plan import read_plan

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("models/*.md")])


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    code = "\n".join(block for block in blocks(page, "python") if "SLURMCluster" not in block)  # that needs Slurm
    if "openai-community/gpt2" in code:
        request.getfixturevalue("gpt2")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, str(page), "exec"), {})


def test_the_example_study_file_is_valid(tmp_path):
    (text,) = blocks(ROOT / "docs" / "commands.md", "toml")
    (tmp_path / "study.toml").write_text(text)
    assert len(read_plan(tmp_path / "study.toml", None, {}).plan.robustness.cells()) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_a_run_of_format_version_1_opens_whole():
    result = interp.open_run(ROOT / "tests" / "fixtures" / "run-1")
    assert result.manifest["format_version"] == 1
    assert {name: table.shape for name, table in result.tables.items()} == {
        "behaviour": (3, 25),
        "behaviour_prompts": (4, 12),
    }
    assert result.table.accuracy.tolist() == [1, 1, 1]
    assert result.tables["behaviour_prompts"].prompt.str.fullmatch(r"\w\w\^\w\w\^\w\w\n\w\w\^\w\w\^").all()
    assert list(result.figures) == ["outcomes"]
