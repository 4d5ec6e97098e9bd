"""Nothing is replaced or removed but what interp wrote, and two runs are the same only if nothing tells them apart."""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Unpack

import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from matplotlib.figure import Figure as Drawing
from PIL import Image

import interp
from interp import InterpError
from interp.data.options import Shared
from interp.data.patterns import Patterns
from interp.edits import Zero
from interp.engine.experiment import Experiment
from interp.io.ownership import LEDGER
from interp.results import inputs
from interp.results.declaration import analysis, run_analysis
from interp.training import loop

pytestmark = [pytest.mark.filterwarnings("ignore::interp.InterpWarning"), pytest.mark.usefixtures("brief_final_test")]
FEW = {"shots": 1, "prompts": 2}
PROMPTS = "prompt,correct,wrong\nla^li^,la,li\nbo^bu^,bo,bu\n"
RECIPE = """
steps = 2
checkpoints = [1]
model = {n_layers = 1, d_model = 8, d_mlp = 8, n_ctx = 16, sensory = {n_heads = 2}}
data = {items = 8, batches = [{shots = 1, prompts = 2}]}
validation = {shots = [1], prompts = 2}
"""


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def refused(folder, message):
    """The call inside must be refused with this message, and leave the folder as it was."""
    before = contents(folder)
    with pytest.raises(InterpError, match=message) as raised:
        yield raised
    assert contents(folder) == before


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipe") / "recipe.toml"
    file.write_text(RECIPE)
    return file


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_analysis_never_removes_a_model_nor_advises_it(dat, recipe, tmp_path, overwrite):
    interp.train(recipe, out=tmp_path)
    for model in (tmp_path, dat):
        with refused(tmp_path, "holds a trained model") as raised:
            interp.evaluate(model, **FEW, out=tmp_path, overwrite=overwrite)
        assert "--overwrite" not in str(raised.value)


def test_nor_one_whose_training_was_stopped(dat, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.training.rules.RuleData.test", lambda *_: sys.exit())
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    with pytest.raises(SystemExit):
        interp.train(recipe, out=tmp_path)
    with pytest.raises(InterpError, match="holds a trained model"):
        interp.evaluate(dat, **FEW, out=tmp_path, overwrite=True)
    assert interp.load(tmp_path / ".unfinished" / "step-1").origin.step == 1


def test_a_retrofit_does_not_replace_the_model_that_it_starts_from(recipe, tmp_path):
    interp.train(recipe, out=tmp_path / "model")
    text = tmp_path / "text.txt"
    text.write_text("ba^bi^ba\n" * 100)
    with refused(tmp_path, "is read by this run"):
        interp.retrofit(tmp_path / "model", text, steps=1, length=6, out=tmp_path / "model", overwrite=True)


def test_a_saved_model_is_replaced_only_by_a_model_and_only_when_asked(dat, recipe, tmp_path):
    dat.save(tmp_path)
    with refused(tmp_path, "holds another model"):
        interp.train(recipe, out=tmp_path)
    interp.evaluate(tmp_path, **FEW, out=tmp_path, overwrite=True)
    assert interp.load(tmp_path, device="cpu").fingerprint() == dat.fingerprint()
    assert interp.train(recipe, out=tmp_path, overwrite=True).cfg.n_layers == 1


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("behaviour.csv", "evaluate"),
        ("run.json", "evaluate"),
        ("report.html", "study"),
        ("behaviour.csv", "study"),
        ("tokenizer.json", "train"),
        ("config.json", "train"),
        ("tokenizer.json", "save"),
        ("model.safetensors", "save"),
    ],
)
def test_a_users_file_in_the_way_is_named_before_any_work(dat, recipe, tmp_path, monkeypatch, name, command, overwrite):
    (tmp_path / "data.csv").write_text("mine")
    (tmp_path / name).write_text('{"files": ["data.csv"], "format_version": 1, "command": "evaluate"}')
    monkeypatch.setattr(Experiment, "map", lambda *_: pytest.fail("work began"))
    monkeypatch.setattr(loop, "_step", lambda *_: pytest.fail("work began"))
    calls = {
        "evaluate": lambda: interp.evaluate(dat, out=tmp_path, overwrite=overwrite),
        "study": lambda: interp.study(model=dat, out=tmp_path, overwrite=overwrite),
        "train": lambda: interp.train(recipe, out=tmp_path, overwrite=overwrite),
        "save": lambda: dat.save(tmp_path, overwrite=overwrite),
    }
    with refused(tmp_path, f"{name} is in the way"):
        calls[command]()


def test_a_runs_own_table_is_kept_while_it_is_an_input(dat, tmp_path):
    interp.mediate(dat, shots=2, pairs=2, unfiltered=True, out=tmp_path)
    with refused(tmp_path, r"mediation_pairs\.csv is read by this run"):
        interp.mediate(dat, data=tmp_path / "mediation_pairs.csv", out=tmp_path, overwrite=True)


def test_a_manifest_cannot_reach_outside_its_folder(dat, tmp_path):
    run = tmp_path / "run"
    interp.evaluate(dat, **FEW, out=run)
    outside = tmp_path / "data.csv"
    outside.write_text("mine")
    manifest = json.loads((run / "run.json").read_text())
    manifest["files"] += ["../data.csv", str(outside), 3]
    (run / "run.json").write_text(json.dumps(manifest))
    (run / LEDGER).unlink()  # as in a run that was saved without checksums, whose manifest has to be believed
    interp.evaluate(dat, **FEW, out=run, overwrite=True)
    assert outside.read_text() == "mine"


def test_a_run_that_dies_while_its_files_are_swapped_still_owns_them(dat, tmp_path, monkeypatch):
    interp.evaluate(dat, **FEW, out=tmp_path)
    replace = Path.replace

    def die_at_the_data(old, new):
        if "data" in new.name:
            sys.exit()
        return replace(old, new)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", die_at_the_data)
        with pytest.raises(SystemExit):
            interp.sweep(dat, [Zero("0.4")], **FEW, out=tmp_path, overwrite=True)
    with pytest.raises(InterpError, match="unfinished"):
        interp.open_run(tmp_path)
    interp.sweep(dat, [Zero("0.4")], **FEW, out=tmp_path)
    files = contents(tmp_path).keys()
    table_files = [f"{name}.csv" for name in interp.open_run(tmp_path).tables]
    assert files == {"run.json", LEDGER, *table_files}


def test_what_a_manifest_cannot_hold_makes_a_different_run(dat, tmp_path):
    interp.evaluate(dat, **FEW, out=tmp_path)
    with dat.hooks([("blocks.2.hook_resid_post", lambda x, hook: -x)]), refused(tmp_path, "attached hooks"):
        interp.evaluate(dat, **FEW, out=tmp_path)

    interp.evaluate(dat, **FEW, task=Patterns(["ABA", "ABB"], items=["la", "li", "bo", "bu"]), out=tmp_path / "task")
    with refused(tmp_path, "a Task of its own"):
        interp.evaluate(dat, **FEW, task=Patterns(["ABA", "ABB"]), out=tmp_path / "task")

    assert interp.intervene(dat, heads=iter(["1.1"]), controls=0, **FEW).manifest["arguments"]["heads"] == ["1.1"]


def test_another_tokenizer_makes_a_different_run(dat, tmp_path):
    model = tmp_path / "model"
    dat.save(model)
    interp.evaluate(model, **FEW, out=tmp_path / "run")
    text = (model / "tokenizer.json").read_text()
    swapped = text.replace('"la"', '"?"').replace('"li"', '"la"').replace('"?"', '"li"')
    (model / "tokenizer.json").write_text(swapped)
    with refused(tmp_path, "differs in the tokenizer"):
        interp.evaluate(model, **FEW, out=tmp_path / "run")


def test_another_image_under_the_same_name_makes_a_different_run(tmp_path):
    model = interp.load("dat-vision-tiny")
    file = tmp_path / "images.csv"
    file.write_text("prompt,correct,wrong\na.png,0,1\n")
    size = model.cfg.image.width, model.cfg.image.height
    Image.new("RGB", size, "red").save(tmp_path / "a.png")
    for _ in range(2):
        interp.evaluate(model, data=file, out=tmp_path / "run")
    Image.new("RGB", size, "blue").save(tmp_path / "a.png")
    with refused(tmp_path, "differs in the images"):
        interp.evaluate(model, data=file, out=tmp_path / "run")


@pytest.mark.parametrize("edited", ["nothing", "the function", "the package"])
def test_shards_start_again_after_an_edit_to_their_code(dat, tmp_path, monkeypatch, edited):
    def attempt(value, stop):
        namespace = {"__name__": __name__}
        exec(f"def work(engine, shard):\n    print('computed')\n    return {value}", namespace)

        def analyse(experiment):
            values = list(experiment.map(namespace["work"], [0, 1], "values"))
            if stop:
                sys.exit()
            return {"values": pd.DataFrame({"shard": [0, 1], "value": values})}

        @analysis(tables={"values": "shard"})
        def values(model, **options: Unpack[Shared]):
            """Gives values.

            Returns:
                Them.
            """
            return run_analysis(analyse)

        return values(dat, out=tmp_path).table.value.tolist()

    printed = []
    monkeypatch.setattr("builtins.print", printed.append)
    with pytest.raises(SystemExit):
        attempt(1, stop=True)
    if edited == "the package":
        monkeypatch.setattr(inputs, "SOURCE", "other")
    value = 2 if edited == "the function" else 1
    assert attempt(value, stop=False) == [value, value]
    assert len(printed) == (2 if edited == "nothing" else 4)


def test_figures_go_with_their_run_unless_they_became_the_users(dat, tmp_path):
    result = interp.evaluate(dat, **FEW, out=tmp_path)
    (drawn,) = interp.figures(tmp_path)
    (edited,) = result.save(tmp_path / "figures", format="svg")
    edited.write_text(edited.read_text() + "<!-- my arrow -->")
    (other,) = interp.evaluate(dat, **FEW, seed=5).save(tmp_path / "figures" / "other.pdf")
    interp.evaluate(dat, **FEW, out=tmp_path, overwrite=True)
    assert drawn.exists()
    interp.evaluate(dat, **FEW, seed=1, out=tmp_path, overwrite=True)
    assert set((tmp_path / "figures").glob("[!.]*")) == {edited, other}


@pytest.mark.parametrize("kind", ["pdf", "svg", "png"])
def test_a_figure_replaces_an_earlier_one_and_not_the_users(dat, tmp_path, kind):
    result = interp.evaluate(dat, **FEW)
    (file,) = result.save(tmp_path / f"ours.{kind}")
    before = file.read_bytes()
    assert result.save(file, captions=False)[0].read_bytes() != before
    Drawing().savefig(file)
    with refused(tmp_path, f"ours.{kind} is in the way"):
        result.save(file)


def test_the_explorer_replaces_a_report_only_when_asked(dat, tmp_path, command):
    interp.study(model=dat, shots=1, prompts=2, pairs=2, controls=0, unfiltered=True, out=tmp_path)
    with refused(tmp_path, "part of a saved run"):
        interp.explore(dat, "la^li", out=tmp_path / "report.html")
    (tmp_path / "mine.html").write_text("<p>mine")
    with refused(tmp_path, r"mine\.html is in the way"):
        interp.explore(dat, "la^li", out=tmp_path / "mine.html", overwrite=True)
    assert not command("explore", "--model", "dat-tiny", "--text", "la", "--out", "report.html", "--overwrite")[0]
    page = interp.explore(dat, "bo^bu", out=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text() == page.html


def test_tables_are_saved_before_anything_is_drawn(tmp_path, monkeypatch):
    file = tmp_path / "study.toml"
    file.write_text("""
        models = ["dat-tiny"]
        shots = 1
        prompts = 2
        pairs = 2
        controls = 0
        unfiltered = true
        analyses = [{name = "patch", site = "z", positions = 1}, {name = "patch", site = "z", positions = "final"}]
    """)
    monkeypatch.setattr("interp.studies.page.draw", lambda *_: 1 / 0)
    with pytest.raises(InterpError, match=r"tables are saved in .*division by zero"):
        interp.study(file, out=tmp_path / "run")
    monkeypatch.undo()
    figure = interp.open_run(tmp_path / "run").figures["patching"]
    assert ["entry 1" in panel.title for panel in figure.panels] == [True, False]
    assert figure.plotly().data


def test_a_path_means_one_file_however_it_is_typed(dat, recipe, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "prompts.csv").write_text(PROMPTS)
    for file in ("~/prompts.csv", Path("../prompts.csv"), tmp_path / "prompts.csv", "./../prompts.csv"):
        result = interp.evaluate(dat, data=file, out="~/run")
    (tmp_path / "prompts.csv").write_text(PROMPTS.replace("la,li", "li,la"))
    with refused(tmp_path, r"differs in .*prompts\.csv"):
        interp.evaluate(dat, data="~/prompts.csv", out="~/run")

    (tmp_path / "work" / "sweep.toml").write_text('data = "~/prompts.csv"\nvariants.a = {edit = "zero", at = "0.4"}')
    interp.sweep(dat, file="~/work/sweep.toml")
    shutil.copy(recipe, tmp_path)
    interp.train("~/recipe.toml", out="~/trained")
    interp.explore(dat, "la", out="~/page.html")
    assert interp.combine(["~/run"]).table.run[0] == "run"
    for path in (*interp.figures("~/run"), *result.save("~/one.svg"), dat.save("~/model")):
        assert path.is_relative_to(tmp_path)
    assert list(Path().iterdir()) == [Path("sweep.toml")]


USERS_FILES = (
    "notes.txt",
    "behaviour.csv",
    "sweep_data.csv",
    "training.csv",
    "tokenizer.json",
    "config.json",
    "run.json",
    "page.html",
    "figures/outcomes.svg",
    "figures/mine.svg",
    "step-1/config.json",
    "step-1/notes.txt",
)


def is_hidden(name):
    return re.search(r"(^|/)\.", name) is not None


class Folder(RuleBasedStateMachine):
    """A folder in which commands are run in any order, between a user's own edits.

    `kept` holds the user's files, which must never change. `model` holds the weights, which must not change until a
    command is told to replace them. `outcomes` gathers what happened in all the folders of a test.
    """

    def __init__(self, dat, early, recipe, page, outcomes):
        super().__init__()
        self.dat = dat
        self.early = early
        self.recipe = recipe
        self.page = page
        self.outcomes = outcomes
        self.top = Path(tempfile.mkdtemp())
        self.kept = {}
        self.model = {}

    def teardown(self):
        shutil.rmtree(self.top)

    def attempt(self, name, call, overwrite=False, makes_model=False):
        before = contents(self.top)
        try:
            call()
        except InterpError:
            self.outcomes.add((name, "refused"))
            assert contents(self.top).items() >= before.items()
            return
        self.outcomes.add((name, "done"))
        if makes_model:
            weights = {file: content for file, content in contents(self.top).items() if file.endswith(".safetensors")}
            if not overwrite:
                assert weights.items() >= self.model.items()
            self.model = weights

    @initialize(how=st.sampled_from(["save", "train", "later"]), names=st.lists(st.sampled_from(USERS_FILES)))
    def start(self, how, names):
        (self.top / "prompts.csv").write_text(PROMPTS)
        self.kept = contents(self.top)
        if how == "save":
            self.save(other=False, overwrite=False)
        elif how == "train":
            self.train(seed=0, overwrite=False)
        for name in names:
            self.add_a_file(name)

    @rule(name=st.sampled_from(USERS_FILES))
    def add_a_file(self, name):
        if not (self.top / name).exists():
            (self.top / name).parent.mkdir(exist_ok=True)
            self.kept[name] = json.dumps({"files": [*self.kept], "command": "evaluate"}).encode()
            (self.top / name).write_bytes(self.kept[name])

    @rule(choice=st.integers(0, 100))
    def edit_one_of_ours(self, choice):
        written = contents(self.top).keys() - self.kept.keys()
        ours = sorted(name for name in written if not is_hidden(name))
        if ours:
            name = ours[choice % len(ours)]
            self.kept[name] = (self.top / name).read_bytes() + b" "  # which leaves most of them readable
            (self.top / name).write_bytes(self.kept[name])
            self.model.pop(name, None)
            self.outcomes.add(("edit", Path(name).suffix))

    @rule(moves=st.integers(0, 8), trains=st.booleans())
    def interrupt(self, moves, trains):
        """The user presses Ctrl-C, just as a finished file is to be moved into its place."""
        moves_left = iter(range(moves))
        move = Path.replace

        def move_or_stop(path, target):
            if next(moves_left, None) is None:
                raise KeyboardInterrupt
            return move(path, target)

        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(Path, "replace", move_or_stop)
            try:
                if trains:
                    self.train(seed=0, overwrite=True)
                else:
                    self.evaluate(seed=1, overwrite=True, source="task")
            except KeyboardInterrupt:
                self.outcomes.add(("any", "interrupted"))
                if trains:
                    self.model = {}

    @rule(seed=st.integers(0, 1), overwrite=st.booleans(), source=st.sampled_from(["task", "file", "folder"]))
    def evaluate(self, seed, overwrite, source):
        model = self.top if source == "folder" else self.dat
        options = {"data": self.top / "prompts.csv"} if source == "file" else FEW
        options = options | {"seed": seed, "out": self.top, "overwrite": overwrite}
        self.attempt("evaluate", lambda: interp.evaluate(model, **options))
        if seed:
            self.figures()

    @rule(overwrite=st.booleans(), again=st.booleans())
    def sweep(self, overwrite, again):
        data = self.top / ("sweep_data.csv" if again else "prompts.csv")

        def inode():
            return data.stat().st_ino if data.exists() else None

        before = inode()
        options = {"data": data, "out": self.top, "overwrite": overwrite}
        self.attempt("sweep", lambda: interp.sweep(self.dat, [Zero("0.4")], **options))
        assert inode() == before

    @rule(seed=st.integers(0, 1), overwrite=st.booleans())
    def train(self, seed, overwrite):
        options = {"out": self.top, "seed": seed, "overwrite": overwrite, "device": "cpu"}
        self.attempt("train", lambda: interp.train(self.recipe, **options), overwrite, makes_model=True)

    @rule(other=st.booleans(), overwrite=st.booleans())
    def save(self, other, overwrite):
        model = self.early if other else self.dat
        self.attempt("save", lambda: model.save(self.top, overwrite=overwrite), overwrite, makes_model=True)

    def figures(self):
        self.attempt("figures", lambda: interp.figures(self.top, format="svg"))

    @rule(overwrite=st.booleans())
    def explore(self, overwrite):
        self.attempt("explore", lambda: self.page.save(self.top / "page.html", overwrite=overwrite))

    @invariant()
    def nothing_else_has_changed(self):
        assert contents(self.top).items() >= (self.kept | self.model).items()


def test_no_sequence_of_commands_changes_a_file_that_is_not_its_own(dat, early, recipe):
    outcomes = set()
    drawing = interp.evaluate(dat, **FEW).figures["outcomes"].matplotlib()
    page = interp.explore(dat, "la")

    @seed(0)
    def new_folder():
        return Folder(dat, early, recipe, page, outcomes)

    quick = settings(
        max_examples=40,
        stateful_step_count=14,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(interp.Figure, "matplotlib", lambda *_, **__: drawing)  # laying a figure out is slow
        run_state_machine_as_test(new_folder, settings=quick)
    assert outcomes >= {(name, outcome) for name in ("evaluate", "train", "save") for outcome in ("done", "refused")}
    assert outcomes >= {("any", "interrupted"), ("edit", ".csv"), ("edit", ".safetensors"), ("edit", ".json")}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_of_ours_that_has_been_edited_is_the_users(dat, recipe, tmp_path, overwrite):
    def sweep(**options):
        return interp.sweep(dat, [Zero("0.4")], out=tmp_path / "sweep", **FEW, **options)

    (drawing,) = sweep().save(tmp_path / "sweep.svg")
    table = pd.read_csv(tmp_path / "sweep" / "sweep.csv")
    table.assign(mine=1).to_csv(tmp_path / "sweep" / "sweep.csv", index=False)
    with refused(tmp_path, r"sweep\.csv is in the way, and it has changed"):
        sweep(overwrite=overwrite)

    result = interp.evaluate(dat, **FEW)
    drawing.write_text(drawing.read_text().replace("</svg>", "<text>mine</text></svg>"))
    Drawing().savefig(tmp_path / "mine.png", dpi=200)
    for path in (drawing, tmp_path / "mine.png"):
        with refused(tmp_path, "is in the way"):
            result.save(path)

    interp.train(recipe, out=tmp_path / "model")
    shutil.copy(tmp_path / "model" / "step-1" / "model.safetensors", tmp_path / "model")
    with refused(tmp_path, r"model\.safetensors is in the way, and it has changed"):
        interp.train(recipe, out=tmp_path / "model", overwrite=overwrite)


def test_a_destination_is_refused_before_any_work(dat, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.models.nn.block.Block.project", lambda *_, **__: pytest.fail("The model was run."))
    (tmp_path / "step-1").mkdir()
    for name in ("step-1/config.json", "patching.csv"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "study.toml").write_text('models = ["dat-tiny"]\nanalyses = ["patch"]')
    with refused(tmp_path, r"page\.htlm"):
        interp.explore(dat, "la^li", out=tmp_path / "page.htlm")
    with refused(tmp_path, r"config\.json is in the way"):
        interp.train(recipe, out=tmp_path)
    with refused(tmp_path, r"patching\.csv is in the way"):
        interp.study(tmp_path / "study.toml", out=tmp_path)


def test_a_refused_call_is_not_in_the_way_of_its_correction(dat, tmp_path):
    options = {"at": "resid_post:1", "shots": 1, "pairs": 12, "steps": 1, "out": tmp_path}
    with pytest.raises(InterpError, match="65"):
        interp.subspace(dat, rank=65, **options)
    interp.subspace(dat, rank=1, **options)
    assert interp.open_run(tmp_path).manifest["command"] == "subspace"


def test_a_model_is_not_saved_without_its_hooks(dat, tmp_path):
    with dat.hooks(fwd_hooks=[("blocks.0.attn.hook_z", lambda z, hook: 0 * z)]), refused(tmp_path, "attached hooks"):
        dat.save(tmp_path / "model")
