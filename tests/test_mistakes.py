"""An ordinary mistake in a call ends in one message, whichever function it is made in."""

import contextlib
import inspect
import math

import pytest

import interp
from interp import InterpError
from interp.data.options import Options
from interp.edits import At, Zero
from interp.engine.shards import LocalExecutor
from interp.results.run import Run

TEXT = "la^li^la\nbo^bu^"
SLIPS = (None, -1, 2**70, 1.5, math.nan, "?", "", True, [], ["?"], {"?": 1})
ON_PROMPTS = ("evaluate", "route", "intervene", "rescue", "relations", "smoothing")
ON_PAIRS = ("mediate", "locate", "patch", "paths", "circuit", "interactions")
MAPS = ("relation_map", "attention_map", "stream_map")


class WorkBeganError(BaseException):
    """The arguments were accepted."""


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
def test_no_slip_in_any_argument_ends_in_a_traceback(dat, tmp_path, monkeypatch):
    def begin(*_, **__):
        raise WorkBeganError

    monkeypatch.chdir(tmp_path)
    result = interp.evaluate(dat, shots=1, prompts=2, out="run")
    _, cache = dat.run_with_cache(TEXT)
    monkeypatch.setattr(LocalExecutor, "engine", begin)
    for name in ("engine.cluster.Cluster.__init__", "plots.printed.draw", "training.loop._step"):
        monkeypatch.setattr(f"interp.{name}", begin)
    prompts = {"model": dat, "shots": 1, "prompts": 2}
    pairs = {"model": dat, "shots": 1, "pairs": 2}
    calls = {getattr(interp, name): prompts for name in ON_PROMPTS}
    calls |= {getattr(interp, name): pairs for name in ON_PAIRS}
    calls |= {getattr(interp, name): {"cache": cache, "layer": 0} for name in MAPS}
    calls |= {
        interp.sweep: prompts | {"variants": [Zero("0.1")]},
        interp.faithfulness: pairs | {"edges": [("0.1", "logits")]},
        interp.subspace: pairs | {"at": At("resid_post", 0, positions="final")},
        interp.check: {"model": dat},
        interp.explore: {"model": dat, "text": TEXT},
        interp.patch_heads: {"model": dat, "donor": TEXT, "recipient": TEXT, "target": 1, "answer": 2},
        interp.train: {"recipe": "dat-sort", "out": "model"},
        interp.game_pairs: {"game": "same", "pairs": 1},
        interp.figures: {"run": "run"},
        interp.open_run: {},
        interp.combine: {},
        interp.heatmap: {"array": [[1, 2]]},
        result.figure: {},
        result.to_latex: {},
        result.save: {"path": "figure.svg"},
        dat.save: {"folder": "saved"},
    }
    for function, arguments in calls.items():
        skipped = {"model"}  # a model's name would be asked of the hub
        if hasattr(function, "keys") and function is not interp.evaluate:
            skipped.update(Options.model_fields)  # the options that analyses share are tried once
        for name in inspect.signature(function).parameters.keys() - skipped:
            for slip in SLIPS:
                with contextlib.suppress(InterpError, WorkBeganError):
                    function(**arguments | {name: slip})


def test_a_command_names_the_mistake(command):
    assert "seed must be a whole number of at least 0" in command("check", "--model", "dat-tiny", "--seed", "-1")[0]
    with Run("train", {"seed": 0}, "trained") as run:
        run.finish({})
    explore = ("explore", "--model", "dat-tiny", "--text", "la", "--run", "trained")
    assert "has neither mediation nor routing" in command(*explore)[0]


@pytest.mark.parametrize("where", ["nope", "n >", "n", "rule = 'all'"])
def test_a_condition_that_selects_no_rows_lists_the_columns(dat, where):
    with pytest.raises(InterpError, match=r"does not select rows.*on the columns model, "):
        interp.evaluate(dat, shots=1, prompts=2).to_latex(where=where)


def test_a_switch_given_as_the_text_no_replaces_no_model(dat, tmp_path):
    dat.save(tmp_path)
    with pytest.raises(InterpError, match="already holds a model"):
        dat.save(tmp_path, overwrite="no")


@pytest.mark.parametrize("analysis", [name for name in ON_PROMPTS if name != "intervene"])
def test_a_weight_that_is_not_a_number_gives_one_message(analysis):
    model = interp.load("dat-tiny", device="cpu")
    model.blocks[0].mlp.up.weight.data[0, 0] = math.nan
    with pytest.raises(InterpError, match="non-finite"):
        getattr(interp, analysis)(model, shots=2, prompts=4)
