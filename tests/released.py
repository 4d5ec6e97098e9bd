"""A user's script against the releases, with the changelog's upgrade steps, and a description of the interface.

`python tests/released.py FOLDER` records both. `fixtures/release-1` was recorded by that release, and is never redone.
"""

import inspect
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import typer

import interp
from interp.cli import app

PROMPTS = pd.DataFrame(
    [
        (f"{a}^{b}^{a if rule == 'ABA' else b}\n{c}^{d}^", *((c, d) if rule == "ABA" else (d, c)), rule)
        for a, b, c, d in (["la", "li", "bo", "bu"], ["ka", "mi", "la", "bo"], ["bu", "ka", "mi", "li"])
        for rule in ("ABA", "ABB")
    ],
    columns=["prompt", "correct", "wrong", "rule"],
)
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
CALLS = {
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


def run(name, **options):
    function, model, arguments = CALLS[name]
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        return getattr(interp, function)(model, **arguments, device="cpu", progress=False, **options)


def parameters(function):
    """In order: each one's name, kind and default. A set of further keywords (`**options`) names nothing."""
    return [
        [name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]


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
    functions |= {f"{name}.{each}": getattr(public[name], each) for name, own in METHODS.items() for each in own}
    program = typer.main.get_command(app)
    context = program.make_context("interp", [], resilient_parsing=True)
    return {
        "names": sorted(public),
        "parameters": {name: parameters(function) for name, function in functions.items()},
        "flags": {
            name: {
                flag: "repeats"
                if each.multiple or each.nargs < 0
                else "switch"
                if getattr(each, "is_flag", 0)
                else "value"
                for each in program.get_command(context, name).params
                for flag in (*each.opts, *each.secondary_opts)
            }
            for name in program.list_commands(context)
        },
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as runs:
        for call in CALLS:
            run(call, out=Path(runs) / call)
        shutil.make_archive(str(folder / "runs"), "xztar", runs)
