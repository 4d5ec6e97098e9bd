"""A run that is stopped goes on from where it was, and ends as an unbroken one does."""

import errno
import json
import os
import signal
import subprocess
import sys
import time

import oracles
import pytest

import interp
from interp import InterpError
from interp.engine.shards import LocalExecutor
from interp.io import outputs
from interp.results.run import Run
from interp.training import loop

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
STUDY = """
models = ["dat-tiny-early"]
shots = 2
prompts = 40
pairs = 12
controls = 2
unfiltered = true
analyses = [{name = "patch", site = "z"}]
"""
RECIPE = """
steps = 150
checkpoints = [20]
model = {n_layers = 1, d_model = 16, d_mlp = 16, n_ctx = 32, sensory = {n_heads = 2}}
data = {items = 12, batches = [{shots = 1, prompts = 8}, {shots = 2, prompts = 4}]}
validation = {shots = [1], prompts = 8, every = 10}
optimiser = {accumulate = 2, warmup_steps = 30}
"""


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def computed(monkeypatch):
    """The shards that reach the model."""
    shards = []
    engine = LocalExecutor.engine

    def counted(self, model):
        shards.append(model)
        return engine(self, model)

    monkeypatch.setattr(LocalExecutor, "engine", counted)
    return shards


def stop_once_saved(arguments, folder, pattern, how):
    program = "from interp.training import loop; loop.SAVE_SECONDS = 0; from interp.cli import main; main()"
    command = [sys.executable, "-c", program, *map(str, arguments), "--device", "cpu", "--out", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not any((folder / outputs.UNFINISHED).glob(pattern)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.send_signal(how)
        return process.communicate()[1]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT", "full disk"])
def test_a_study_ends_with_the_tables_of_an_unbroken_one(how, tmp_path, monkeypatch, computed):
    file = tmp_path / "study.toml"
    file.write_text(STUDY)
    interp.study(file, out=tmp_path / "whole", device="cpu")
    total = len(computed)
    folder = tmp_path / "broken"
    if how == "full disk":
        write = outputs.write_in_place
        room = iter(range(6))

        def fill_up(path, content):
            is_full = next(room, None) is None
            if is_full:
                write(path, content[: len(content) // 2])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write(path, content)

        with monkeypatch.context() as patched:
            patched.setattr(outputs, "write_in_place", fill_up)
            with pytest.raises(InterpError, match="run the same command again"):
                interp.study(file, out=folder, device="cpu")
    else:
        printed = stop_once_saved(["study", file], folder, "shards/[!.]*", getattr(signal, how))
        assert "Traceback" not in printed
        assert ("Run the same command again" in printed) == (how == "SIGINT")
    with pytest.raises(InterpError, match="is unfinished"):
        interp.open_run(folder)
    with pytest.raises(InterpError, match=r"holds a different run, which is unfinished.*differs in seed"):
        interp.study(file, out=folder, seed=1)
    computed.clear()
    interp.study(file, out=folder, device="cpu")
    assert 0 < len(computed) < total
    assert files(folder).keys() == files(tmp_path / "whole").keys()
    oracles.assert_same_to_rounding(interp.open_run(folder).tables, interp.open_run(tmp_path / "whole").tables, 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_training_that_was_killed_ends_with_the_same_weights(tmp_path, monkeypatch):
    file = tmp_path / "recipe.toml"
    file.write_text(RECIPE)
    interp.train(file, out=tmp_path / "whole", device="cpu")
    stop_once_saved(["train", file], tmp_path / "broken", "step-20/config.json", signal.SIGKILL)
    steps = []
    step = loop._step

    def recorded(*arguments):
        steps.append(arguments[-1])
        return step(*arguments)

    monkeypatch.setattr(loop, "_step", recorded)
    interp.train(file, out=tmp_path / "broken", device="cpu")
    assert 1 < steps[0] < 150
    assert files(tmp_path / "broken") == files(tmp_path / "whole")


def test_an_accumulated_step_averages_its_batches(tmp_path):
    def log(accumulate):
        text = RECIPE.replace("accumulate = 2", f"accumulate = {accumulate}").replace("every = 10", "every = 1")
        (tmp_path / "r.toml").write_text(text.replace("warmup_steps = 30", "learning_rate = 1e-12"))
        interp.train(tmp_path / "r.toml", out=tmp_path / str(accumulate), steps=2 // accumulate)
        return interp.open_run(tmp_path / str(accumulate)).table

    apart = log(1)
    joined = log(2)
    assert joined.loss.item() == pytest.approx(apart.loss.mean(), rel=1e-5)
    assert joined.tokens.item() == apart.tokens.iloc[-1]


def test_a_run_in_progress_is_never_overwritten(dat, tmp_path):
    with Run("other", {"seed": 0}, tmp_path), pytest.raises(InterpError, match="progress"):
        interp.evaluate(dat, shots=1, prompts=2, out=tmp_path, overwrite=True)


def test_a_changed_file_makes_a_different_run(dat, tmp_path):
    file = tmp_path / "prompts.csv"
    file.write_text("prompt,correct,wrong\nla^li^,la,li")
    interp.evaluate(dat, data=file, out=tmp_path / "run")
    file.write_text("prompt,correct,wrong\nla^li^,li,la\n")
    with pytest.raises(InterpError, match=r"differs in .*prompts\.csv"):
        interp.evaluate(dat, data=file, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "Upgrade interp"), ({"tables": [1]}, "corrupt")]
)
def test_a_run_that_cannot_be_read_says_why(dat, tmp_path, change, message):
    interp.evaluate(dat, shots=1, prompts=2, out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | change))
    with pytest.raises(InterpError, match=message):
        interp.open_run(tmp_path)
