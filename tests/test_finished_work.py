"""Every command that writes locks its folder, opens finished work, and leaves earlier files whole on a full disk."""

import errno
import io
import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import typer
from conftest import slow_except
from test_ownership import PROMPTS, RECIPE, contents, refused

import interp
from interp import InterpError
from interp.cli import app
from interp.edits import Mean, Zero
from interp.engine.experiment import Experiment
from interp.io.locks import held_for_writing
from interp.results.inputs import contents_checksum
from interp.results.run import Run
from interp.training import loop

pytestmark = [pytest.mark.filterwarnings("ignore::interp.InterpWarning"), pytest.mark.usefixtures("brief_final_test")]
FEW = {"shots": 1, "prompts": 2}
FLAGS = {name: {flag.name for flag in command.params} for name, command in typer.main.get_command(app).commands.items()}
DRAWING = ["explore", "figures"]  # a drawing is made again whenever it is asked for
WORKING = [name for name, flags in FLAGS.items() if "out" in flags and name not in DRAWING]
# A command gets those of these flags that it has, and then its own.
SMALL = {"model": "dat-tiny-early", "shots": 1, "prompts": 12, "pairs": 12, "controls": 1, "steps": 2, "seeds": 1}
OWN_FLAGS = {
    "circuit": "--method gradient --size 5 --steps -",
    "compare": "design.toml",
    "faithfulness": "--edges embed->logits",
    "fit": "fit.toml --pairs -",
    "interactions": "--heads 0.4,2.4",
    "lens": "--prompt la^li^",
    "rescue": "--prompts 60",
    "retrofit": "--model transformer-tiny --text text.txt --length 8 --windows 2",
    "signatures": "--draws 1",
    "study": "--unfiltered",
    "subspace": "--at resid_post:1@final",
    "sweep": "sweep.toml --stage induction --prompts -",
    "top-examples": "--at resid_post:1 --text text.txt --shots - --prompts -",
    "train": "recipe.toml",
}
FILES = {
    "recipe.toml": RECIPE,
    "text.txt": "la^li^la\nbo^bu^bu\n" * 100,
    "sweep.toml": 'variants.a = {edit = "zero", at = "0.4"}',
    "fit.toml": 'variants.a = {edit = "add", at = "resid_post:1", value = {learn = 1}}',
    "design.toml": """
        data = {sort = 3, items = 8, sequences = 4}
        model = {n_layers = 1, d_model = 16, d_mlp = 96, n_ctx = 8, n_heads = 4}
        architectures = ["transformer", "dat"]
    """,
}


def command_line(name):
    """Return the words of a small call of the command. A flag whose value in `OWN_FLAGS` is a dash is left out."""
    words = OWN_FLAGS.get(name, "").split()
    usual = [f"--{flag}={value}" for flag, value in SMALL.items() if flag in FLAGS[name] and f"--{flag}" not in words]
    kept = [word for word, following in itertools.pairwise([*words, ""]) if "-" not in (word, following)]
    return [name, *kept, *usual]


def finished_files(folder):
    """Return a folder's contents without the ledgers, the unfinished work, and the runs that a comparison keeps."""
    return {
        name: content for name, content in contents(folder).items() if not name.startswith(".") and "/." not in name
    }


def snapshot(folder):
    """Return a record of a folder's files that changes even if a file is replaced by an equal one."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def forbid_work(monkeypatch):
    monkeypatch.setattr(Experiment, "map", lambda *_: pytest.fail("The work was done again."))
    monkeypatch.setattr(loop, "_step", lambda *_: pytest.fail("The training was done again."))


def fill_disk(monkeypatch, is_full):
    """A file for which `is_full(path)` holds can be opened, but nothing can be written to it."""
    open_file = Path.open

    def open_on_full_disk(path, mode="r", *args, **kwargs):
        file = open_file(path, mode, *args, **kwargs)
        if mode[0] in "wa" and is_full(path):
            file.close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    monkeypatch.setattr(Path, "open", open_on_full_disk)


def stop_training(monkeypatch, recipe, out):
    with monkeypatch.context() as patched:
        patched.setattr(loop, "SAVE_SECONDS", 0)
        patched.setattr("interp.training.rules.RuleData.test", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            interp.train(recipe, out=out)


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return tmp_path / "recipe.toml"


@pytest.mark.parametrize("name", slow_except(WORKING, "evaluate", "sweep", "train"))
def test_every_command_keeps_the_rules(name, command, tmp_path, monkeypatch):
    for file, text in FILES.items():
        (tmp_path / file).write_text(text)
    out = tmp_path / "out"
    call = [*command_line(name), "--out", out]
    with Run("other", {"seed": 0}, out):
        assert "Another run is in progress" in command(*call, "--overwrite")[0]

    (out / ".unfinished").mkdir(parents=True)
    (out / ".unfinished/notes.txt").write_text("mine")
    assert command(*call)[0] == 0
    assert contents(out / ".unfinished") == {"notes.txt": b"mine"}

    before = snapshot(out)
    with monkeypatch.context() as patched:
        forbid_work(patched)
        assert command(*call)[0] == 0
        assert "differs in seed" in command(*call, "--seed=1")[0]
        patched.setattr("interp.results.inputs.SOURCE", "a later release")
        assert "another version of interp" in command(*call)[0]
    assert snapshot(out) == before

    whole = finished_files(out)
    with monkeypatch.context() as patched:
        fill_disk(patched, lambda path: path == out / ".run.json.partial")  # the last file of a run
        assert "No space left on device. What was saved earlier is unchanged" in command(*call, "--overwrite")[0]
    assert finished_files(out) == whole

    assert command(*call, "--overwrite")[0] == 0
    assert snapshot(out)[out / "run.json"] != before[out / "run.json"]


@pytest.mark.parametrize("name", DRAWING)
def test_a_drawing_is_left_whole_on_a_full_disk(name, dat, command, tmp_path, monkeypatch):
    interp.evaluate(dat, **FEW, out="run")
    flags = {"explore": "--model dat-tiny --text la --effects none --out page.html", "figures": "run --format svg"}
    assert command(name, *flags[name].split())[0] == 0
    before = contents(tmp_path)
    fill_disk(monkeypatch, lambda path: True)
    assert "No space left on device" in command(name, *flags[name].split())[0]
    assert contents(tmp_path) == before


def test_a_drawing_waits_for_another_writer_and_not_for_a_run(dat, tmp_path):
    page = interp.explore(dat, "la", effects="none")
    writer = threading.Thread(target=page.save, args=[tmp_path / "page.html"])
    with Run("other", {"seed": 0}, tmp_path):
        with held_for_writing(tmp_path):
            writer.start()
            writer.join(0.3)
            assert not (tmp_path / "page.html").exists()
        writer.join()
    assert (tmp_path / "page.html").read_text() == page.html


@pytest.mark.parametrize("work", ["evaluate", "save"])
def test_wherever_the_disk_fills_the_earlier_files_stay(work, dat, early, tmp_path, monkeypatch):
    def write(model, **options):
        if work == "save":
            model.save(tmp_path, **options)
        else:
            interp.evaluate(model, **FEW, out=tmp_path, **options)

    write(dat)
    before = finished_files(tmp_path)
    for room in itertools.count():
        writes = itertools.count()
        with monkeypatch.context() as patched:
            fill_disk(patched, lambda path, writes=writes, room=room: next(writes) >= room)
            try:
                write(early, overwrite=True)
                break
            except InterpError as error:
                message = str(error)
        assert "No space left on device" in message
        assert finished_files(tmp_path) == before
    assert room > 4
    assert finished_files(tmp_path) != before


def test_saving_a_model_takes_the_lock_and_explains_a_full_temporary_folder(dat, tmp_path, monkeypatch):
    with Run("other", {"seed": 0}, tmp_path), pytest.raises(InterpError, match="in progress"):
        dat.save(tmp_path)

    def fail(*_):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(type(dat.tokenizer), "save_pretrained", fail)
    with refused(tmp_path, "No space left on device.*TMPDIR"):
        dat.save(tmp_path)


def test_an_opened_result_is_the_one_that_was_saved_even_in_a_folder_that_cannot_be_written(dat, tmp_path, monkeypatch):
    first = interp.sweep(dat, [Zero("0.4")], **FEW, out=tmp_path)
    forbid_work(monkeypatch)
    monkeypatch.setattr(os, "access", lambda *_, **__: False)
    again = interp.sweep(dat, [Zero("0.4")], **FEW, out=tmp_path, memory="64MB")
    assert list(again.tables) == list(first.tables)
    assert again.table.effect.tolist() == pytest.approx(first.table.effect.tolist(), rel=1e-6)


def test_a_run_that_another_process_finishes_first_is_not_replaced(tmp_path):
    late = Run("work", {"seed": 0}, tmp_path)
    assert late.stored() is None
    with Run("work", {"seed": 0}, tmp_path) as first:
        first.finish({"values": pd.DataFrame({"value": [1]})})
    with refused(tmp_path, "has just finished this run"), late:
        pass


def test_a_report_that_is_missing_is_drawn_from_the_saved_tables(tmp_path):
    with Run("work", {"seed": 0}, tmp_path) as run, pytest.raises(InterpError, match="tables are saved"):
        run.finish({"values": pd.DataFrame({"value": [7]})}, report=lambda result: 1 / 0)
    Run("work", {"seed": 0}, tmp_path).stored(report=lambda result: f"<p>{result.table.value[0]}")
    assert (tmp_path / "report.html").read_text() == "<p>7"


@pytest.mark.parametrize("lost", ["training.csv", "step-1/model.safetensors", "model.safetensors"])
def test_training_is_not_redone_for_a_file_that_was_removed(lost, recipe, tmp_path):
    interp.train(recipe, out=tmp_path / "model")
    (tmp_path / "model" / lost).unlink()
    with refused(tmp_path, f"has lost its {lost}"):
        interp.train(recipe, out=tmp_path / "model")


def test_an_edited_table_or_manifest_is_never_given_as_the_result(dat, tmp_path):
    for name in ("behaviour.csv", "run.json"):
        interp.evaluate(dat, **FEW, out=tmp_path / name)
        with (tmp_path / name / name).open("a") as file:
            file.write("\n")
        with refused(tmp_path, "it has changed"):
            interp.evaluate(dat, **FEW, out=tmp_path / name)


def test_a_run_saved_with_another_library_is_not_given_as_the_result(dat, tmp_path, monkeypatch):
    interp.evaluate(dat, **FEW, out=tmp_path)
    monkeypatch.setattr("interp.results.run._version", lambda name: "99")
    with refused(tmp_path, "was saved with interp"):
        interp.evaluate(dat, **FEW, out=tmp_path)


def test_a_data_file_that_is_gone_is_not_answered_for(dat, tmp_path):
    file = tmp_path / "prompts.csv"
    file.write_text(PROMPTS)
    interp.evaluate(dat, data=file, out=tmp_path / "run")
    file.unlink()
    with refused(tmp_path, r"prompts\.csv"):
        interp.evaluate(dat, data=file, out=tmp_path / "run")


def test_values_that_print_alike_are_told_apart():
    long = np.zeros(2000)
    other = long.copy()
    other[1000] = 1
    pairs = [
        (pd.DataFrame({"prompt": [long]}), pd.DataFrame({"prompt": [other]})),
        (pd.DataFrame({"correct": ["1"]}), pd.DataFrame({"correct": [1]})),
        (torch.tensor([0.12341]), torch.tensor([0.12344])),
        (pd.Series([0.12345671]), pd.Series([0.12345674])),
    ]
    for first, second in pairs:
        assert contents_checksum(first) == contents_checksum(first) != contents_checksum(second)
    unreadable = object()
    assert contents_checksum(unreadable) != contents_checksum(unreadable)


def test_tables_that_differ_only_in_a_type_make_different_runs(dat, tmp_path):
    def sweep(label):
        rows = pd.DataFrame({"prompt": ["la^li^", "bo^bu^"], "label": label})
        return interp.sweep(dat, [Mean("0.4@final", reference=rows)], **FEW, out=tmp_path)

    sweep("1")
    sweep("1")
    with refused(tmp_path, "the values in memory"):
        sweep(1)


def test_variants_in_another_order_are_not_given_in_the_old_one(dat, tmp_path):
    interp.sweep(dat, {"a": Zero("0.4"), "b": Zero("1.1")}, **FEW, out=tmp_path)
    with refused(tmp_path, "another order"):
        interp.sweep(dat, {"b": Zero("1.1"), "a": Zero("0.4")}, **FEW, out=tmp_path)


def test_other_weights_or_another_record_of_training_make_a_different_run(dat, tmp_path):
    folder = dat.save(tmp_path / "model")
    interp.evaluate(folder, **FEW, out=tmp_path / "run")
    model = interp.load(folder)
    model.ln_final.weight.data[0] += 1e-3
    config = json.loads((folder / "config.json").read_text())
    config["training"]["steps"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    with refused(tmp_path, "differs in the settings of"):
        interp.evaluate(folder, **FEW, out=tmp_path / "run")
    with refused(tmp_path, "holds a different run"):
        interp.evaluate(model, **FEW, out=tmp_path / "run")


@pytest.mark.slow
def test_a_bridged_model_with_the_same_weights_and_another_setting_makes_a_different_run(dat, tmp_path, monkeypatch):
    def evaluate(eps):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.PhiConfig(vocab_size=len(dat.tokenizer), layer_norm_eps=eps, **sizes)
        model = interp.load(transformers.PhiForCausalLM(config).eval(), tokenizer=dat.tokenizer, native=False)
        interp.evaluate(model, **FEW, out=tmp_path)
        forbid_work(monkeypatch)
        interp.evaluate(model, **FEW, out=tmp_path)

    evaluate(1e-5)
    evaluate(1e-5)
    with refused(tmp_path, "holds a different run"):
        evaluate(1e-2)


def test_a_users_files_among_the_unfinished_work_stay(dat, recipe, tmp_path, monkeypatch):
    out = tmp_path / "out"
    stop_training(monkeypatch, recipe, out)
    mine = ["lock", "notes.txt", "step-1/notes.txt", "shards/mine.pt", "writing/draft.tex"]
    for name in mine:
        (out / ".unfinished" / name).parent.mkdir(exist_ok=True)
        (out / ".unfinished" / name).write_text("mine")
    interp.train(recipe, out=out, seed=1, overwrite=True)
    assert contents(out / ".unfinished") == dict.fromkeys(mine, b"mine")
    assert not (out / "step-1/notes.txt").exists()


@pytest.mark.parametrize("name", [".unfinished", ".unfinished/run.json", ".unfinished/training.pt"])
def test_a_users_file_with_the_name_of_unfinished_work_is_refused(name, recipe, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with refused(tmp_path, "is in the way"):
        interp.train(recipe, out=tmp_path, overwrite=True)


@pytest.mark.parametrize("name", ["training.pt", "run.json", "step-1/model.safetensors"])
@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_damaged_training_is_refused_and_starts_again_only_when_asked(name, damage, recipe, tmp_path, monkeypatch):
    interp.train(recipe, out=tmp_path / "whole")
    stop_training(monkeypatch, recipe, tmp_path / "out")
    file = tmp_path / "out/.unfinished" / name
    stored = bytearray(file.read_bytes())
    stored[-2] ^= 1
    file.write_bytes(stored if damage == "one bit" else stored[: len(stored) // 2])
    with refused(tmp_path, f"{name} is damaged.*--overwrite"):
        interp.train(recipe, out=tmp_path / "out")
    interp.train(recipe, out=tmp_path / "out", overwrite=True)
    assert finished_files(tmp_path / "out") == finished_files(tmp_path / "whole")


def test_a_disk_that_fills_in_the_middle_of_the_training_state_is_named():
    class Filling(io.BytesIO):
        def write(self, piece):
            if self.tell() + len(piece) > 2000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(piece)

    with pytest.raises(OSError, match="No space left"):
        loop._write_state([torch.zeros(1000)], Filling())


def test_damaged_training_of_an_earlier_release_is_refused(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures/release-2/runs.tar.xz", tmp_path, filter="data")
    (tmp_path / "stopped/.unfinished/training.pt").write_bytes(b"")
    with refused(tmp_path / "stopped", r"training\.pt is damaged"):
        interp.train(tmp_path / "recipe.toml", out=tmp_path / "stopped")


class TestDictionaries:
    @pytest.fixture
    def train_features(self, dat):
        pytest.importorskip("sae_lens")
        options = {"prompts": 4, "size": 32, "k": 4, "steps": 2}
        return lambda **changes: interp.train_features(dat, "resid_post:1", **options | changes)

    def test_a_finished_one_is_opened_and_no_model_takes_its_place(
        self, train_features, dat, recipe, tmp_path, monkeypatch
    ):
        out = tmp_path / "out"
        with Run("other", {"seed": 0}, out), pytest.raises(InterpError, match="in progress"):
            train_features(out=out)
        first = train_features(out=out)
        before = snapshot(out)
        forbid_work(monkeypatch)
        again = train_features(out=out)
        torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)
        assert again.cfg.to_dict() == first.cfg.to_dict()
        with refused(out, "differs in k"):
            train_features(out=out, k=5)
        with refused(out, "holds a trained dictionary"):
            interp.train(recipe, out=out, overwrite=True)
        with refused(out, "already holds"):
            dat.save(out, overwrite=True)
        assert snapshot(out) == before

    def test_it_never_takes_a_models_place(self, train_features, dat, tmp_path):
        dat.save(tmp_path)
        with refused(tmp_path, "holds a trained model"):
            train_features(out=tmp_path, overwrite=True)

    def test_a_full_disk_loses_neither_the_earlier_one_nor_the_new(self, train_features, tmp_path, monkeypatch):
        train_features(out=tmp_path)
        expected = train_features(seed=1)
        fill_disk(monkeypatch, lambda path: path.is_relative_to(tmp_path))
        with refused(tmp_path, "No space left on device") as raised:
            train_features(out=tmp_path, seed=1, overwrite=True)
        assert raised.value.dictionary.W_dec.equal(expected.W_dec)

    def test_the_same_weights_with_another_k_make_a_different_run(self, train_features, dat, tmp_path):
        sae = train_features()
        for _ in range(2):
            interp.sweep(dat.with_features(sae), [Zero("features:1")], **FEW, out=tmp_path)
        sae.cfg.k = sae.activation_fn.k = 2
        with refused(tmp_path, "holds a different run"):
            interp.sweep(dat.with_features(sae), [Zero("features:1")], **FEW, out=tmp_path)
