"""`vary=` runs an analysis over a grid. Each cell equals the separate call, and finished cells are kept."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest

import interp
from interp import InterpError, InterpWarning, NotApplicableError
from interp.edits import Scale, Zero
from interp.engine.shards import LocalExecutor
from interp.errors import warn
from interp.results import workplace
from interp.results.grid import Grid, parse_vary

SMALL = {"shots": 1, "prompts": 4}
ZERO = {"a": Zero("0.4")}
ROWS = pd.DataFrame(
    {"prompt": ["la^li^la\nbo^bu^", "ka^mi^ka\nlo^lu^"], "correct": ["bo", "lo"], "wrong": ["bu", "lu"]}
)


@pytest.fixture
def work(monkeypatch):
    """Give a list that gains an entry whenever a model is set to work."""
    jobs = []
    run_shards = LocalExecutor.map

    def counted(self, model, function, shards):
        jobs.append(len(shards))
        return run_shards(self, model, function, shards)

    monkeypatch.setattr(LocalExecutor, "map", counted)
    return jobs


def assert_cell_equals(grid, separate, **labels):
    for name, expected in separate.tables.items():
        rows = grid.tables[name]
        for column, label in labels.items():
            rows = rows[rows[column] == label]
        actual = rows[list(expected)].reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, expected, check_exact=True, check_dtype=False)


def sweep(dat, out, vary, **arguments):
    return interp.sweep(dat, ZERO, **SMALL | arguments, vary=vary, out=out)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_cell_equals_the_separate_call_and_models_load_once(monkeypatch):
    loaded = []
    load = workplace.load
    monkeypatch.setattr(workplace, "load", lambda name, **options: loaded.append(name) or load(name, **options))
    models = ["dat-tiny", "transformer-tiny"]
    arguments = {"heads": "1.1", "mode": "mean", "controls": 2, "prompts": 4}
    grid = interp.intervene(models, **arguments, vary={"seed": [0, 1], "shots": [1, 2]})

    assert loaded == models
    assert grid.manifest["vary"] == {"seed": [0, 1], "shots": [1, 2]}
    assert grid.table.model.unique().tolist() == models
    for name, table in grid.tables.items():
        assert list(table)[:3] == ["model", "seed", "shots"]
        assert not table.duplicated(grid.manifest["keys"][name]).any()
    for seed, shots in itertools.product([0, 1], [1, 2]):
        assert_cell_equals(grid, interp.intervene(models, **arguments, seed=seed, shots=shots), seed=seed, shots=shots)
    assert grid.table.groupby(["seed", "shots"]).margin.mean().nunique() == 4


def test_a_column_with_values_of_its_own_keeps_them(dat):
    arguments = {"heads": "1.1", "controls": 0, **SMALL}
    grid = interp.intervene(dat, **arguments, vary={"scale": [2, [0, 4]]})
    assert grid.manifest["vary"] == {"vary_scale": ["2.0", "0.0,4.0"]}
    assert_cell_equals(grid, interp.intervene(dat, **arguments, scale=2), vary_scale="2.0")
    assert_cell_equals(grid, interp.intervene(dat, **arguments, scale=[0, 4]), vary_scale="0.0,4.0")


def test_the_remarks_name_the_cells_that_were_edited_in_other_ways(dat):
    grid = interp.intervene(dat, mode="zero", controls=0, **SMALL, vary={"heads": ["1.1", "0.4"], "seed": [0]})
    assert "For heads 1.1, the output of head 1.1 " in grid.remarks[0]
    assert "For heads 0.4, the output of head 0.4 " in grid.remarks[0]
    assert "seed" not in grid.remarks[0]


def test_a_grid_and_a_plain_run_combine_with_the_remarks_of_both(dat):
    arguments = {"mode": "zero", "controls": 0, "prompts": 4}
    grid = interp.intervene(dat, heads="1.1", **arguments, vary={"shots": [1]})
    remark = interp.combine([grid, interp.intervene(dat, heads="0.4", shots=1, **arguments)]).remarks[0]
    assert "head 1.1" in remark
    assert "head 0.4" in remark


def test_values_without_a_name_are_numbered_or_labelled(dat):
    tables = {"both": ROWS, "first": ROWS.head(1)}
    grid = interp.sweep(dat, vary={"data": tables, "variants": [ZERO, {"a": Scale("0.4", 3)}]})
    assert grid.manifest["vary"] == {"data": ["both", "first"], "variants": ["variants 1", "variants 2"]}
    separate = interp.sweep(dat, {"a": Scale("0.4", 3)}, data=ROWS.head(1))
    assert_cell_equals(grid, separate, data="first", variants="variants 2")
    assert "corrected within each cell" in repr(grid)


def test_models_that_vary_are_just_the_models():
    result = interp.sweep(variants=ZERO, **SMALL, vary={"model": ["dat-tiny", "dat-tiny-early"], "seed": np.arange(1)})
    assert result.table.model.unique().tolist() == ["dat-tiny", "dat-tiny-early"]
    assert result.manifest["vary"] == {"seed": [0]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"seeds": [0]}}, "no such argument. Did you mean 'seed'"),
        ({"vary": {"out": ["a"]}}, "out cannot vary"),
        ({"vary": {"seed": 3}}, "needs a list of values for seed"),
        ({"vary": {"separator": "^-"}}, "needs a list of values for separator"),
        ({"vary": {"seed": []}}, "no values for seed"),
        ({"vary": {"seed": [1, "1"]}}, "seed=1 twice"),
        ({"vary": {"seed": [0, -1]}}, "seed"),
        ({"vary": {"seed": range(10**12)}}, "limit"),
        ({"vary": {"seed": range(200), "shots": range(1, 200)}}, "39,800 cells"),
        ({"vary": 3}, "some values for each argument"),
        ({"vary": "seed"}, "such as seed=0,1,2"),
        ({"vary": ["seed=0", "seed=1"]}, "seed twice"),
        ({"vary": "separator=^,,"}, "empty value"),
        ({"vary": "seed=[0,"}, "not valid TOML"),
        ({"vary": {"seed": [0]}, "seed": 1}, "both on its own and in vary"),
        ({"vary": {"shots": [1, 0]}}, "shots must be"),
        ({"vary": {"shots": [1, 2]}, "data": ROWS}, "shots has no effect when data is given"),
        ({"vary": {"shots": [1, 40]}}, "In the cell shots=40: "),
        ({"vary": {"separator": ["^", "-"]}}, "In the cell separator='-': .* not one token"),
        ({"vary": {"base": [Zero("0.0"), Zero("9.0")]}}, "In the cell .*9"),
        ({"vary": {"metric": ["margin", "margn"]}}, "In the cell metric='margn'"),
    ],
)
def test_a_mistake_in_any_cell_is_refused_before_any_work(dat, work, tmp_path, arguments, message):
    with pytest.raises(InterpError, match=message):
        interp.sweep(dat, ZERO, **arguments, out=tmp_path / "out")
    assert work == []
    assert list(tmp_path.iterdir()) == []


def test_a_cell_that_only_the_second_model_refuses_is_refused_before_any_work(dat, work):
    models = [interp.load("dat-abstract"), dat]
    with pytest.raises(InterpError, match=r"In the cell heads='0\.11'"):
        interp.intervene(models, **SMALL, vary={"heads": ["0.0", "0.11"]})
    assert work == []


def test_one_more_seed_does_only_that_seed(dat, work, tmp_path):
    out = tmp_path / "grid"
    sweep(dat, out, {"seed": [0, 1]})
    for_two_cells = len(work)
    work.clear()
    sweep(dat, out, {"seed": [0, 1]})
    assert work == []
    grown = sweep(dat, out, {"seed": [2, 0, 1]})
    assert len(work) == for_two_cells / 2
    assert grown.table.seed.unique().tolist() == [2, 0, 1]

    sweep(dat, tmp_path / "at once", {"seed": [2, 0, 1]})
    for name in grown.tables:
        assert (out / f"{name}.csv").read_bytes() == (tmp_path / "at once" / f"{name}.csv").read_bytes()
    reopened = interp.open_run(out)
    for folder, labels in reopened.manifest["cells"].items():
        assert_cell_equals(reopened, interp.open_run(out / "cells" / folder), **labels)


def test_keys_in_another_order_reorder_the_rows(dat, work, tmp_path):
    sweep(dat, tmp_path, {"seed": [0, 1], "bos": [False]})
    work.clear()
    assert list(sweep(dat, tmp_path, {"bos": [False], "seed": [0, 1]}).table)[:3] == ["model", "bos", "seed"]
    assert work == []


def test_each_warning_is_given_once_and_names_its_cell(monkeypatch):
    load = workplace.load

    def load_and_warn(name, **options):
        warn("It was loaded with care.")
        return load(name, **options)

    monkeypatch.setattr(workplace, "load", load_and_warn)
    with pytest.warns(InterpWarning) as caught:
        result = interp.mediate("dat-tiny", task="ABA", shots=1, pairs=2, unfiltered=True, vary={"seed": [0, 1]})
    notes = result.manifest["notes"]
    assert [note.partition(":")[0] for note in notes] == ["dat-tiny (seed=0)", "dat-tiny (seed=1)"]
    assert [str(warning.message) for warning in caught] == ["It was loaded with care.", *notes]


def test_fewer_seeds_lose_no_cell(dat, work, tmp_path):
    both = sweep(dat, tmp_path, {"seed": [0, 1]})
    work.clear()
    assert sweep(dat, tmp_path, {"seed": [1]}).table.seed.unique().tolist() == [1]
    assert len(sweep(dat, tmp_path, {"seed": [0, 1]}).table) == len(both.table)
    assert work == []

    shutil.rmtree(tmp_path / "cells")
    assert len(sweep(dat, tmp_path, {"seed": [0, 1]}).table) == len(both.table)
    with pytest.raises(InterpError, match="only copy of the cell seed=0"):
        sweep(dat, tmp_path, {"seed": [1]})
    assert work == []
    assert len(interp.open_run(tmp_path).table) == len(both.table)


def test_another_experiment_is_never_mixed_in(dat, early, work, tmp_path):
    sweep({"m": dat}, tmp_path, {"seed": [0]})
    before = contents(tmp_path)
    work.clear()
    for model, vary, arguments in [
        (dat, {"seed": [0, 1]}, {"prompts": 5}),
        (dat, {"seed": [1]}, {"prompts": 5}),
        (dat, {"seed": [0], "bos": [True]}, {}),
        (dat, None, {}),
        (early, {"seed": [0, 1]}, {}),
        (early, {"seed": [1]}, {}),
    ]:
        with pytest.raises(InterpError, match="holds a different run"):
            sweep({"m": model}, tmp_path, vary, **arguments)
    assert work == []
    assert contents(tmp_path) == before


def test_a_varied_file_that_has_changed_is_noticed(dat, tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for file in files:
        ROWS.to_csv(file, index=False)
    interp.sweep(dat, ZERO, vary={"data": files}, out=tmp_path / "out")
    ROWS.head(1).to_csv(files[1], index=False)
    with pytest.raises(InterpError, match=r"differs in .*b\.csv"):
        interp.sweep(dat, ZERO, vary={"data": files}, out=tmp_path / "out")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_stopped_grid_goes_on(dat, work, tmp_path, monkeypatch, overwrite):
    vary = {"seed": [0, 1, 2]}
    expected = sweep(dat, None, vary)
    for_one_cell = len(work) // 3
    if overwrite:
        sweep(dat, tmp_path, {"seed": [0, 2, 7]}, prompts=5)
    work.clear()
    run_shards = LocalExecutor.map

    def stop_in_the_third_cell(*arguments):
        if len(work) == 2 * for_one_cell:
            raise KeyboardInterrupt
        return run_shards(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(LocalExecutor, "map", stop_in_the_third_cell)
        with pytest.raises(KeyboardInterrupt):
            sweep(dat, tmp_path, vary, overwrite=overwrite)
    work.clear()
    resumed = sweep(dat, tmp_path, vary, overwrite=overwrite)
    assert len(work) == for_one_cell
    np.testing.assert_allclose(resumed.table.value, expected.table.value, rtol=1e-6)  # a file has seven digits
    assert sorted(path.name for path in (tmp_path / "cells").iterdir()) == sorted(resumed.manifest["cells"])

    work.clear()
    sweep(dat, tmp_path, vary, overwrite=True)
    assert len(work) == 3 * for_one_cell


def test_overwrite_keeps_a_users_files_among_the_cells(dat, tmp_path):
    (folder,) = sweep(dat, tmp_path, {"seed": [0]}).manifest["cells"]
    edited = tmp_path / "cells" / folder / "sweep.csv"
    edited.write_text("mine")
    with pytest.raises(InterpError, match="has changed since"):
        sweep(dat, tmp_path, {"seed": [0]}, overwrite=True)
    sweep(dat, tmp_path, {"seed": [1]}, overwrite=True)
    assert edited.read_text() == "mine"
    assert list(edited.parent.glob("*.csv")) == [edited]


def test_a_cell_that_proves_not_to_apply_is_left_out(dat, monkeypatch):
    def not_for_seed_1(experiment, *_):
        if experiment.options.seed == 1:
            raise NotApplicableError("Too few.")
        return {}

    monkeypatch.setattr("interp.studies.identity_rules.behaviour.ruleless_control", not_for_seed_1)
    with pytest.warns(InterpWarning, match="In the cell seed=1: Too few. That cell is left out."):
        result = interp.evaluate(dat, **SMALL, vary={"seed": [0, 1, 2]})
    assert result.table.seed.unique().tolist() == [0, 2]
    assert len(result.manifest["notes"]) == 1
    with pytest.raises(NotApplicableError, match="Too few"):
        interp.evaluate(dat, **SMALL, vary={"seed": [1]})


def test_a_file_has_a_table_vary_whose_paths_are_beside_it(tmp_path):
    ROWS.to_csv(tmp_path / "a.csv", index=False)
    ROWS.head(1).to_csv(tmp_path / "b.csv", index=False)
    file = tmp_path / "sweep.toml"
    file.write_text("""
        model = "dat-tiny"
        variants.a = {edit = "zero", at = "0.4"}
        [vary]
        data = {long = "a.csv", short = "b.csv"}
        metric = ["margin", "logprob"]
    """)
    result = interp.sweep(file=file)
    assert result.manifest["vary"] == {"data": ["long", "short"], "metric": ["margin", "logprob"]}
    assert result.table.query("rule == 'all'").groupby("data").n.max().to_dict() == {"long": 2, "short": 1}
    assert interp.sweep(file=file, metric="kl").manifest["vary"] == {"data": ["long", "short"]}


def test_the_command_line_shares_its_cells_with_python(command, work):
    fixed = ["--model", "dat-tiny", "--prompts", 4, "--mode", "zero", "--controls", 0, "--out", "grid"]
    status, printed = command("intervene", *fixed, "--vary", "shots=1,2", "--vary", 'heads=["1.1,1.2", "0.4"]')
    assert status == 0
    assert "1.1,1.2" in printed.out
    work.clear()
    vary = {"shots": [2], "heads": ["0.4"]}
    table = interp.intervene("dat-tiny", prompts=4, mode=["zero"], controls=0, vary=vary, out="grid").table
    assert table.shots.unique().tolist() == [2]
    assert work == []


def test_a_required_flag_may_be_varied(command):
    fixed = ["--model", "dat-tiny", "--shots", 1, "--pairs", 4, "--unfiltered"]
    status, _ = command("faithfulness", *fixed, "--vary", "edges=embed->logits,0.4->logits")
    assert status == 0
    assert command("faithfulness", *fixed, "--vary", "seed=0,1")[0] == 2


def test_every_cell_has_a_folder_of_its_own_whatever_its_values():
    rng = np.random.default_rng(0)
    texts = {"".join(rng.choice(list("aA/\\. ,=\n:é"), rng.integers(1, 4))) for _ in range(200)}
    grid = Grid.of(parse_vary({"a": texts, "b": [1, "x" * 300, None, [1, 2]]}), lambda _, value: value)
    folders = [cell.folder for cell in grid.cells()]
    assert len({folder.lower() for folder in folders}) == 4 * len(texts)
    assert all(len(folder) < 80 and folder.isascii() and not set(folder) & set("/\\: \n") for folder in folders)
