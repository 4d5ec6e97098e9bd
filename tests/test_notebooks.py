"""The notebooks run, and read well without running."""

import os
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_ships_with_its_figures(path, tmp_path, request, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    if any("openai-community/gpt2" in cell.source for cell in notebook.cells if cell.cell_type == "code"):
        request.getfixturevalue("gpt2")
    assert notebook.cells[0].source.splitlines()[0].endswith("?")
    assert path.stat().st_size < 700_000
    shipped = pictures(notebook)
    for table in path.parent.glob("*.csv"):
        shutil.copy(table, tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert pictures(notebook) == shipped > 0
