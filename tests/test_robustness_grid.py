"""A study's `[robustness]`, and a study with `[vary]`, are grids of whole studies."""

import pytest
from test_vary import assert_cell_equals

import interp
from interp import InterpError
from interp.studies.identity_rules import study

pytestmark = [
    pytest.mark.filterwarnings("ignore::interp.InterpWarning"),
    pytest.mark.usefixtures("no_ruleless_control"),
]

SIZES = "shots = 1\nprompts = 4\npairs = 4\ncontrols = 0\nscales = [2]\nunfiltered = true\n"


@pytest.fixture
def judged(monkeypatch):
    """Give a list of the experiments that have been analysed and judged."""
    experiments = []
    run_plan = study.run_plan

    def record(studied, *arguments):
        tables = run_plan(studied, *arguments)
        experiments.extend(studied)
        return tables

    monkeypatch.setattr(study, "run_plan", record)
    return experiments


def study_file(folder, text, name="study.toml"):
    (folder / name).write_text(f"models = ['dat-tiny']\n{SIZES}{text}")
    return folder / name


@pytest.mark.slow
def test_a_cell_with_other_tokens_equals_the_separate_study_and_has_similar_items(tmp_path, judged):
    alike = "similarity = 0.7\ndraws = 2\ntokens = 'common'\n"
    result = interp.study(study_file(tmp_path, f"{alike}[robustness]\ntokens = ['common', 'rare']"))
    _, cell = judged  # the main study serves as the first cell
    assert set(cell.sampler(1).item_ids) == set(cell.similar.ids)
    assert (cell.options.tokens, cell.similar.similarity, cell.similar.count) == ("rare", 0.7, 2)
    assert result.manifest["robustness"] == {"tokens": ["common", "rare"]}

    separate = interp.study(study_file(tmp_path, alike), tokens="rare")
    kept = {f"robustness_{name}": separate.tables[name] for name in ("verdicts", "behaviour", "mediation")}
    assert_cell_equals(result, interp.Result(kept, {}), tokens="rare")


@pytest.mark.slow
def test_a_stopped_study_keeps_its_finished_cells(tmp_path, judged, monkeypatch):
    file = study_file(tmp_path, "[robustness]\nseed = [1, 2]")
    run_plan = study.run_plan

    def stop_at_seed_2(studied, *arguments):
        tables = run_plan(studied, *arguments)
        if studied[0].options.seed == 2:
            raise KeyboardInterrupt
        return tables

    with monkeypatch.context() as patched:
        patched.setattr(study, "run_plan", stop_at_seed_2)
        with pytest.raises(KeyboardInterrupt):
            interp.study(file, out=tmp_path / "out")
    judged.clear()
    result = interp.study(file, out=tmp_path / "out")
    assert [experiment.options.seed for experiment in judged] == [0, 2]
    assert result.tables["robustness_behaviour"].groupby("seed").margin.mean().nunique() == 2


@pytest.mark.slow
def test_a_study_file_may_vary_and_each_cell_has_a_report(tmp_path, command):
    status, printed = command("study", study_file(tmp_path, "[vary]\nseed = [0, 1]"), "--out", "grid")
    assert status == 0
    reports = [line.removeprefix("Report: ") for line in printed.out.splitlines() if line.startswith("Report: ")]
    assert reports == [str(path) for path in sorted(tmp_path.resolve().glob("grid/cells/*/report.html"))]
    assert len(reports) == 2
    assert interp.open_run("grid").table.groupby("seed").claim.nunique().to_dict() == {0: 7, 1: 7}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[vary]\nsead = [0]", "Did you mean 'seed'"),
        ("[vary]\nshots = [1, 40]", "In the cell shots=40"),
        ("[robustness]\nshots = [1, 0]", "greater than or equal to 1"),
    ],
)
def test_a_mistake_in_a_studys_grid_is_refused_before_any_work(tmp_path, judged, text, message):
    with pytest.raises(InterpError, match=message):
        interp.study(study_file(tmp_path, text))
    assert judged == []
