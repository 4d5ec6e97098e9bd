"""Nothing that a user gives is dropped: every argument and flag changes the result, or is refused."""

import dataclasses
import inspect
import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from test_ownership import RECIPE
from transcoders import with_own_transcoders

import interp
from interp import InterpError
from interp.cli import app
from interp.edits import Add, At, Learn, Zero

pytestmark = [
    pytest.mark.filterwarnings("ignore::interp.InterpWarning"),
    pytest.mark.usefixtures("brief_final_test"),
]

FUNCTIONS = [name for name in interp.__all__ if inspect.isfunction(getattr(interp, name))]
PROGRAM = typer.main.get_command(app)
TEXT = "la^li^la\nbo^bu^"
DATA = pd.DataFrame(
    {"prompt": f"{a}^{b}^{a}\n{c}^{d}^", "donor": f"{a}^{b}^{b}\n{c}^{d}^", "correct": c, "wrong": d}
    for a, b, c, d in itertools.islice(itertools.permutations(["la", "li", "bo", "bu", "ka"], 4), 0, None, 3)
)
LABELLED = DATA.assign(label=DATA.index % 2)
# What a function needs beside a table, or in place of the usual one.
WITH_DATA = {"probe": {"data": LABELLED, "at": "resid_post:0@final"}}
# These say where the work is done and saved. By design they leave its result alone, and have tests of their own.
PLACEMENT = {"device", "memory", "workers", "scheduler", "progress", "out", "overwrite"}
# For each argument, a value other than the one in `calls`. A key that names the function comes first.
OTHER = {
    # Prompts
    "seed": 1,
    "bos": True,
    "task": "ABBA,ABBB",
    "separator": "\n",
    "tokens": "rare",
    "stack": "decoder",
    "items": ["la", "li", "bo", "bu", "ka", "mi", "lo", "lu"],
    "shots": 2,
    "prompts": 14,
    "pairs": 14,
    "data": DATA,
    "columns": {"prompt": "donor", "donor": "prompt"},
    "stage": "retrieval",
    "unfiltered": True,
    "same_query": True,
    "toward_donor": True,
    "text": "ka^mi^mi",
    "donor": "li^la^la\nbu^bo^",
    "correct": "li",
    "wrong": "li",
    "verbatim": True,
    "held_out": False,
    "image": "a.png",
    # Analyses
    "top": 1,
    "metric": "logprob",
    "method": "integrated",
    "positions": -2,
    "controls": 2,
    "heads": "1.1,1.2",
    "stream": "sensory",
    "mode": "zero",
    "scale": 3.0,
    "site": "k",
    "receivers": "2.0",
    "size": 5,
    "greedy": True,
    "curve": False,
    "edges": "0.4->logits",
    "donors": True,
    "rank": 2,
    "vary": {"seed": [3]},
    "pool": "mean",
    "goal": "lower",
    "rate": 0.5,
    "untrained": False,
    "fit.variants": {"a": Add(At("mlp_out", 0), Learn())},
    "roles": False,
    "draws": 2,
    "k": 2,
    "length": 5,
    "smallest": True,
    "skip_first": False,
    "axes": "mine",
    "base": Zero("0.0"),
    "edits": Zero(At("z")),
    "temperature": 9.0,
    "max_new_tokens": 2,
    "layers": [1],
    "effects": "none",
    "similarity": 0.5,
    "preset": "unknown",
    "comparable": [("a", "b")],
    "file": "other.toml",
    "stop_after": 1,
    "run": "nowhere",
    # Maps and figures
    "head": 5,
    "scores": True,
    "prompt": 1,
    "relation": 1,
    "transform": "sigmoid",
    "masked": False,
    "token": 2,
    "sensory": 1,
    "relational": 5,
    "x": ["a", "b"],
    "y": ["c"],
    "limits": (0, 9),
    "panels": ["p"],
    "x_label": "mine",
    "y_label": "mine",
    "label": "mine",
    "title": "mine",
    "caption": "mine",
    "format": "png",
    "width": "single",
    "captions": False,
    # Loading
    "device_map": "cpu",
    "trust_remote_code": True,
    "native": False,
    "revision": "other",
    "subfolder": "other",
    "dtype": torch.float64,
    "tokenizer": "nowhere/",
    # Training
    "steps": 2,
    "seeds": 2,
    "order": 2,
    "learning_rate": 0.1,
    "sequences": 2,
    "windows": 3,
    # Statistics
    "by": "wrong",
    "cluster": "wrong",
    "bounds": (0, 9),
    # For one function only
    "study.unfiltered": False,
    "signatures.at": "third_items",
    "generate.seed": 2,
    "attribution_graph.answers": "li",
    "attribution_graph.features": 3,
    "attribution_graph.node_share": 0.5,
    "attribution_graph.edge_share": 0.5,
    "attribution_graph.relations": 1,
    "attribution_graph.scores": 1,
    "attribution_graph.effects": False,
    "attribution_graph.text": "text.txt",
    "explore.correct": "bu",
    "probe.at": "z:0@final",
    "probe.label": "correct",
    "probe.kind": "numbers",
    "probe.test": LABELLED.head(20),
    "lens.answer": "bo",
    "lens.tuned": "nowhere",
    "train_lens.text": "text.txt",
    "sweep.variants": {"a": Zero("1.1")},
    "train_features.text": "text.txt",
    "train_features.reads": "mlp_normed",
    "harvest.dtype": "float16",
    "max_tokens": 7,
}
# A table is never filtered, and a seed holds even where nothing turns out to be random.
OF_ANY_TABLE = {"data", "unfiltered", "seed"}
# These matter only to other input: an answer that is not tidy, or a seed where something is drawn at random. So does
# trust_remote_code, where a model has code.
CONDITIONAL = {"explore": ["verbatim"], "load": ["trust_remote_code"]}
CONDITIONAL |= {name: ["seed"] for name in ("lens", "top_examples", "harvest")}
FEW = {"shots": 1, "prompts": 12}
PAIRED = {"shots": 1, "pairs": 12}


def write_input_files(folder):
    (folder / "text.txt").write_text(f"{TEXT}bo\nka^mi^mi\n" * 200)
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "other.toml").write_text("seed = 5\nmetric = 'kl'")
    design = "\n".join(line for line in RECIPE.splitlines() if not line.startswith(("model", "checkpoints")))
    design += "\nmodel = {n_layers = 1, d_model = 8, d_mlp = 128, n_ctx = 32, n_heads = 2}"
    design += "\nseeds = 1\narchitectures = ['transformer', 'dat']"
    (folder / "design.toml").write_text(design)


def analysis_calls(dat):
    """Return the arguments of a small call of each function that analyses a model."""
    early = interp.load("dat-tiny-early")  # so that pairs are filtered
    analyses = {
        **dict.fromkeys(("evaluate", "route", "relations", "smoothing"), FEW),
        **dict.fromkeys(("mediate", "patch", "paths", "locate"), PAIRED | {"model": early}),
        "activations": FEW | {"at": At("z", 1, positions=[0, "final"])},
        "circuit": PAIRED | {"model": early, "method": "gradient", "size": 9},
        "faithfulness": PAIRED | {"edges": "embed->logits"},
        "interactions": PAIRED | {"heads": "0.4,2.4"},
        "intervene": FEW | {"prompts": 30, "controls": 1},
        "probe": FEW | PAIRED,
        "rescue": FEW | {"model": early, "prompts": 60, "controls": 1},
        "signatures": PAIRED | {"prompts": 4, "draws": 1},
        "study": FEW | PAIRED | {"controls": 0, "unfiltered": True},
        "subspace": PAIRED | {"model": early, "at": "resid_post:1@final", "steps": 1, "controls": 1},
        "sweep": FEW | {"variants": {"a": Zero("0.4")}},
        "fit": FEW | {"variants": {"a": Add(At("resid_post", 1), Learn())}, "steps": 1, "controls": 1},
        "train_features": FEW | {"at": "resid_post:1", "steps": 1, "size": 32},
        "top_examples": {"at": "resid_post:1", "text": "text.txt"},
        "attribution_graph": {"model": with_own_transcoders(dat), "prompt": "la^li^"},
        "harvest": {"at": "resid_post:1", "text": "text.txt", "out": "acts", "overwrite": True},
        "train_lens": FEW | {"steps": 1},
        "lens": {"prompt": TEXT},
        "check": {},
        "explore": {"text": TEXT, "correct": "bo", "wrong": "bu"},
        "generate": {"prompt": "la", "max_new_tokens": 24, "temperature": 3.0},
        "patch_heads": {"donor": [[5, 6, 7]], "recipient": [[7, 8, 9]], "target": [5], "answer": [7]},
    }
    return {name: {"model": dat} | arguments for name, arguments in analyses.items()}


def calls(dat, folder):
    """Return the arguments of a small call of each function, and write the files that those calls read."""
    write_input_files(folder)
    interp.evaluate(dat, **FEW, out="run")
    interp.harvest(dat, "z:0", text="text.txt", out="opened", max_tokens=9)
    _, cache = dat.run_with_cache([TEXT, "ka^mi^mi\nlo^lu^"])
    _, image_cache = interp.load("dat-vision-tiny").run_with_cache(images())
    of_map = {"cache": cache, "layer": 0}
    return analysis_calls(dat) | {
        "attention_map": of_map,
        "stream_map": of_map,
        "relation_map": of_map,
        "relation_text": of_map | {"relation": 0},
        "image_map": {"cache": image_cache, "layer": 0, "patch": (0, 1)},
        "heatmap": {"array": [[[1, 2]]]},
        "game_pairs": {"game": "same"},
        "load": {"model": "dat-tiny"},
        "add_graph_filter": {"model": "transformer-tiny"},
        "retrofit": {"model": "transformer-tiny", "text": "text.txt", "steps": 1, "length": 8, "windows": 2},
        "train": {"recipe": "recipe.toml", "steps": 1, "out": "trained", "overwrite": True},
        "compare": {"file": "design.toml", "steps": 1},
        "binding": {"seeds": 1, "steps": 1},
        "figures": {"run": "run", "format": "svg"},
        "open_run": {"folder": "run"},
        "open_harvest": {"folder": "opened"},
        "combine": {"results": ["run"]},
        "summarise": {"table": DATA.assign(score=[9] + [0] * (len(DATA) - 1)), "column": "score"},
    }


def images():
    return torch.rand(2, 3, 36, 36, generator=torch.Generator().manual_seed(0))


def contents(result):
    """Return what a call gave, without the record of its arguments."""
    if isinstance(result, interp.Result):
        measured = [table for name, table in result.tables.items() if not name.endswith("_setup")]  # words do not count
        return [table.drop(columns=["seconds"], errors="ignore").to_csv() for table in measured]
    if isinstance(result, interp.TunedLens):
        return result.checksum()
    if isinstance(result, pd.DataFrame):
        return result.to_csv()
    if isinstance(result, interp.Harvest):
        return result.checksum()
    if isinstance(result, interp.HookedModel):
        return result.fingerprint(), result.dtype
    if isinstance(result, torch.nn.Module):
        return [parameter.tolist() for parameter in result.parameters()], vars(result.cfg)
    if isinstance(result, list) and hasattr(result[0], "read_bytes"):
        return [path.read_bytes() for path in result]
    if getattr(result, "html", None):
        return result.html
    with np.printoptions(threshold=10**9):
        return repr(vars(result) if dataclasses.is_dataclass(result) else plain(result))


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, tuple):
        return [plain(part) for part in value]
    return value


def arguments_to_skip(name, call):
    """Return the arguments that need not change the result of this call of the function `name`."""
    skipped = {"model", *PLACEMENT, *CONDITIONAL.get(name, ())}
    if "data" in call:
        skipped |= OF_ANY_TABLE
        if name == "rescue":
            skipped.add("top")  # so few rows show at most one head
    return skipped


@pytest.mark.slow
@pytest.mark.usefixtures("no_ruleless_control")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_changes_the_result_or_is_refused(name, dat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(interp, name)
    call = calls(dat, tmp_path)[name]
    parameters = inspect.signature(function).parameters
    optional = [key for key, parameter in parameters.items() if parameter.default is not parameter.empty]
    cases = [call]
    if "data" in parameters:
        without_sizes = {key: value for key, value in call.items() if key not in FEW | PAIRED}
        if name == "generate":
            del without_sizes["prompt"]  # which data replaces
        cases.append(without_sizes | {"data": DATA} | WITH_DATA.get(name, {}))

    dropped = []
    for case in cases:
        skipped = arguments_to_skip(name, case)
        usual = contents(function(**case))
        assert contents(function(**case)) == usual, "or any argument would seem to matter"
        for key in optional:
            if key in skipped:
                continue
            other_value = OTHER.get(f"{name}.{key}", OTHER.get(key))
            try:
                changed = contents(function(**case | {key: other_value}))
            except InterpError:
                continue  # it is refused, and so not dropped
            if changed == usual:
                dropped.append((key, "data" in case))
    assert dropped == []
    with pytest.raises((InterpError, TypeError), match="unheard_of"):
        function(**call, unheard_of=1)


def is_option(parameter):
    return parameter.opts[0].startswith("--")


def required_words(parameters, but):
    """Return the words of a command line that give "x" to every required parameter but one."""
    words = []
    for parameter in parameters:
        if parameter.required and parameter is not but:
            if is_option(parameter):
                words.append(parameter.opts[0])
            words.append("x")
    return words


@pytest.mark.parametrize("name", sorted(PROGRAM.commands))
def test_a_repeated_flag_gives_both_values_or_is_refused(name, command, monkeypatch):
    received = []

    def record(*_, **arguments):
        received.append(arguments)
        raise InterpError("It has come far enough.")

    monkeypatch.setattr(interp, name.replace("-", "_"), record)
    monkeypatch.setattr(interp, "check", lambda model, **arguments: received.append({"model": model, **arguments}))
    parameters = PROGRAM.commands[name].params
    flags = [parameter for parameter in parameters if is_option(parameter) and not parameter.is_flag]
    assert flags
    for flag in flags:
        required = required_words(parameters, but=flag)
        received.clear()
        status, _ = command(name, *required, flag.opts[0], "first,a", flag.opts[0], "second,b")
        passed = json.dumps([arguments.get(flag.name) for arguments in received])
        assert "is given 2 times" in str(status) or ("first" in passed and "second" in passed), flag.name
