"""A user's script against the releases, with the changelog's upgrade steps, and a description of the interface.

`python tests/released.py FOLDER` records both. Each `fixtures/release-N` was recorded by that release, for good.
"""

import inspect
import json
import shutil
import sys
import tempfile
import warnings
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import typer

import interp
from interp.cli import app
from interp.edits import At, Mean, Patch, Scale, Zero, each
from interp.results.run import Run


def _prompts():
    rows = []
    for a, b, c, d in (["la", "li", "bo", "bu"], ["ka", "mi", "la", "bo"], ["bu", "ka", "mi", "li"]):
        rows.append((f"{a}^{b}^{a}\n{c}^{d}^", c, d, "ABA"))
        rows.append((f"{a}^{b}^{b}\n{c}^{d}^", d, c, "ABB"))
    return pd.DataFrame(rows, columns=["prompt", "correct", "wrong", "rule"])


PROMPTS = _prompts()
PAIRS = pd.DataFrame(
    {
        "donor": PROMPTS.prompt[1::2].tolist(),
        "recipient": PROMPTS.prompt[::2].tolist(),
        "target": PROMPTS.wrong[::2].tolist(),
        "answer": PROMPTS.correct[::2].tolist(),
    }
)
FEW = {"shots": 2, "prompts": 12}
PAIRED = {"shots": 2, "pairs": 12}
FIRST = {
    "evaluate": ("evaluate", ["dat-tiny", "transformer-tiny-early"], {"shots": [1, 2], "prompts": 8}),
    "evaluate-file": ("evaluate", "dat-tiny", {"data": PROMPTS}),
    "evaluate-vision": ("evaluate", "dat-vision-tiny", {"prompts": 4}),
    "mediate": ("mediate", "dat-tiny", PAIRED),
    "mediate-gradient": ("mediate", "transformer-tiny", PAIRED | {"stage": "retrieval", "method": "gradient"}),
    "mediate-file": ("mediate", "dat-tiny", {"data": PAIRS, "positions": "4,-1"}),
    "mediate-vision": ("mediate", "dat-vision-tiny", {"pairs": 4, "unfiltered": True}),
    "route": ("route", "dat-tiny-early", FEW),
    "intervene": ("intervene", "dat-tiny", FEW | {"heads": "2.0,1.1", "controls": 3, "scale": [0, 2]}),
    "intervene-ablate": (
        "intervene",
        "dat-tiny",
        FEW | {"stream": "relational", "mode": ["zero", "mean", "resample"], "positions": "all", "controls": 0},
    ),
    "patch-resid": ("patch", "dat-tiny", PAIRED),
    "patch-pattern": ("patch", "dat-tiny", PAIRED | {"site": "pattern"}),
    "patch-relations": ("patch", "dat-tiny", PAIRED | {"site": "relations", "stage": "abstraction"}),
    "patch-term": ("patch", "dat-tiny", PAIRED | {"site": "z_relation", "stage": "abstraction"}),
    "paths": ("paths", "dat-tiny", PAIRED),
    "paths-keys": ("paths", "transformer-tiny", PAIRED | {"receivers": "2.0,2.3", "site": "k"}),
    "signatures": ("signatures", "dat-tiny", {"shots": 2, "prompts": 4, "pairs": 12}),
    "probe": ("probe", "dat-tiny", FEW | {"pairs": 12}),
    "rescue": ("rescue", "dat-tiny-early", {"shots": 2, "prompts": 30, "heads": "2.0,2.1", "controls": 2}),
    "relations": ("relations", "dat-tiny", {"shots": 2, "prompts": 3}),
    "smoothing": ("smoothing", "transformer-tiny", {"shots": 2, "prompts": 3}),
}


STUDY = """
format_version = 1
models = ["dat-tiny"]
shots = 1
prompts = 6
pairs = 12
controls = 1
analyses = [
  { name = "patch", site = "z", pairs_file = "pairs.csv", positions = 4, shots = 2 },
  { name = "smoothing", prompts_file = "prompts.csv" },
  { name = "sweep", data = "prompts.csv", variants.a = { edit = "zero", at = "0.4" } },
]
"""
RECIPE = """
steps = 4
model = {n_layers = 1, d_model = 8, d_mlp = 8, n_ctx = 16, sensory = {n_heads = 2}}
data = {items = 8, batches = [{shots = 1, prompts = 2}]}
validation = {shots = [1], prompts = 2, every = 1}
"""
VARIANTS = {"zero": Zero("0.4"), "mean": [Mean(At("z", 1, 1, "final")), Scale(At("relations", 0, 1), 2)]}
HEADS = each(Patch(At("z", positions="final")), "layer", "unit")
SECOND = {
    "sweep": ("sweep", "dat-tiny", FEW | {"variants": VARIANTS}),
    "sweep-data": ("sweep", "dat-tiny", {"variants": VARIANTS, "data": PROMPTS, "metric": "kl"}),
    "locate": ("locate", "dat-tiny", PAIRED),
    "circuit": ("circuit", "dat-tiny", {"shots": 1, "pairs": 8, "method": "integrated"}),
    "faithfulness": ("faithfulness", "dat-tiny", PAIRED | {"edges": "embed->2.0.v,2.0->logits"}),
    "interactions": ("interactions", "dat-tiny", PAIRED | {"heads": "0.4,1.1,2.4"}),
    "subspace": ("subspace", "dat-tiny", PAIRED | {"at": "resid_post:1@final", "steps": 2, "controls": 2}),
}
THIRD = {
    "sweep-each": ("sweep", "dat-tiny", PAIRED | {"variants": HEADS, "stage": "induction", "method": "screen"}),
    "mediate-retrieval": ("mediate", "dat-tiny", PAIRED | {"stage": "retrieval", "metric": "probability"}),
    "evaluate-similar": ("evaluate", "dat-tiny", FEW | {"similarity": [0, 0.5]}),
}
RELEASES = {"release-1": FIRST, "release-2": SECOND, "release-3": THIRD}
CALLS = FIRST | SECOND | THIRD


def write_files(folder):
    """Write a study file of version 1 with its tables, and a recipe."""
    PROMPTS.to_csv(folder / "prompts.csv")
    PAIRS.to_csv(folder / "pairs.csv")
    (folder / "study.toml").write_text(STUDY)
    (folder / "recipe.toml").write_text(RECIPE)


def stop_training(folder):
    """Leave the run `stopped`, as Ctrl-C would just after the first state was saved."""
    save = Run.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with (
        patch.object(Run, "save", save_and_stop),
        patch("interp.training.loop.SAVE_SECONDS", 0),
        suppress(KeyboardInterrupt),
    ):
        interp.train(folder / "recipe.toml", out=folder / "stopped", device="cpu")


def run(name, **options):
    function, model, arguments = CALLS[name]
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        return getattr(interp, function)(model, **arguments, device="cpu", progress=False, **options)


def parameters(function):
    """List each parameter's name, kind and default, in order. Further keywords (`**options`) name nothing."""
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        described.append([name, parameter.kind.name, default])
    return described


METHODS = {
    "Figure": ["plotly", "matplotlib", "save", "show"],
    "Head": ["stream"],
    "HookedModel": ["run_with_cache", "to_tokens", "to_str_tokens", "save", "fingerprint", "add_hook", "hooks"],
    "Result": ["plot", "save", "to_latex"],
    "Task": ["draw", "question", "answer", "mirror", "wrong", "rest"],
}


def interface():
    public = {name: getattr(interp, name) for name in interp.__all__}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    for class_name, methods in METHODS.items():
        for method in methods:
            functions[f"{class_name}.{method}"] = getattr(public[class_name], method)
    program = typer.main.get_command(app)
    context = program.make_context("interp", [], resilient_parsing=True)
    return {
        "names": sorted(public),
        "parameters": {name: parameters(function) for name, function in functions.items()},
        "flags": {name: _flags(program.get_command(context, name)) for name in program.list_commands(context)},
    }


def _flags(command):
    kinds = {}
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            kinds[flag] = _kind_of_flag(parameter)
    return kinds


def _kind_of_flag(parameter):
    if parameter.multiple or parameter.nargs < 0:
        return "repeats"
    if getattr(parameter, "is_flag", False):
        return "switch"
    return "value"


def record(folder):
    folder.mkdir()
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as runs, chdir(runs):
        for call in RELEASES[folder.name]:
            run(call, out=call)
        write_files(Path())
        interp.figures("sweep", format="svg")
        interp.study("study.toml", out="study", progress=False)
        Path("study/report.html").write_text("<p>A report, left out for its size.")
        interp.train("recipe.toml", out="trained", device="cpu", progress=False)
        stop_training(Path())
        shutil.make_archive(str(folder / "runs"), "xztar", runs)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
