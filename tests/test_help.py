"""`help()` and `--help` explain everything, and their examples run."""

import doctest
import inspect
import re
import subprocess
import sys

import docstring_parser
import pytest

import interp
from interp import edits, metrics
from interp.data.options import Options, Shared

EXPORTED = {name: getattr(interp, name) for name in interp.__all__}
FUNCTIONS = {name: exported for name, exported in EXPORTED.items() if inspect.isfunction(exported)}
EXPLAINED = FUNCTIONS | {name: getattr(edits, name) for name in edits.__all__ if name != "Edit"}
EXPLAINED |= {name: getattr(metrics, name) for name in metrics.__all__}


@pytest.mark.parametrize("name", EXPLAINED)
def test_every_argument_and_table_is_explained(name):
    function = EXPLAINED[name]
    documented = docstring_parser.parse(inspect.getdoc(function), docstring_parser.Style.GOOGLE)
    documented_names = [parameter.arg_name.lstrip("*") for parameter in documented.params]
    assert sorted(documented_names) == sorted(inspect.signature(function).parameters)
    if name in FUNCTIONS:
        assert documented.returns
    tables = set(getattr(function, "tables", ()))
    if "the tables of `interp.mediate`" in function.__doc__:
        tables -= set(interp.mediate.tables)
    if name != "train_features":  # which returns a dictionary, and only saves its table
        assert [table for table in tables if f"`{table}`" not in function.__doc__] == []


@pytest.mark.slow
@pytest.mark.usefixtures("brief_final_test")
@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@pytest.mark.parametrize("name", [*EXPLAINED, "edits"])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path))
    docstring = inspect.getdoc(EXPLAINED.get(name, edits))
    example = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert failed == 0
    assert tried > 0


def test_editors_are_shown_the_options_that_exist():
    assert set(Shared.__annotations__) == set(Options.model_fields)


def test_help_imports_no_heavy_library_and_shows_the_defaults():
    program = "import atexit, sys; from interp.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    printed = subprocess.check_output([sys.executable, "-c", program, "mediate", "--help"], text=True)
    imported = set(printed.splitlines()[-1].split())
    assert "interp.cli" in imported
    assert not {"torch", "pandas", "transformers"} & imported
    assert re.search(r"--pairs PAIRS [^[]*\[default: 32\].*--seed", " ".join(printed.split()))


def test_what_users_receive_is_exported(dat):
    assert isinstance(dat.run_with_cache("la^")[1], interp.Cache)
    assert issubclass(interp.NotApplicableError, interp.InterpError)
    assert re.fullmatch(r"\d+\.\d+\.\d+", interp.__version__)


def test_an_analysis_of_a_bundled_model_imports_no_compiler(tmp_path):
    program = "import atexit, sys; from interp.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    arguments = "evaluate --model dat-tiny --shots 2 --prompts 4".split()
    printed = subprocess.check_output([sys.executable, "-c", program, *arguments], cwd=tmp_path, text=True)
    imported = set(printed.splitlines()[-1].split())
    assert "torch" in imported
    assert "torch._dynamo" not in imported  # which takes over a second
