"""How long a user waits for each analysis, beside the time that its matrix products alone would take."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import interp
from analyses.pairs import indirect_objects
from benchmarks.measure import count_flops, matmul_rate, timed, timed_in_turns
from benchmarks.rows import Row, largest_difference
from interp import HookedModel
from interp.cli import app
from interp.edits import At, Zero

ROOT = Path(__file__).parents[1]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Input:
    """A model, and the prompts that the analyses give it."""

    model: str
    shots: int
    prompts: int  # for each rule
    pairs: int
    passages: int
    knows_english: bool = True  # then its pairs are of indirect objects, and its passages have 2,000 characters


INPUTS = {
    "small": Input("dat-abstract", shots=4, prompts=200, pairs=32, passages=200, knows_english=False),
    "large": Input("openai-community/gpt2", shots=4, prompts=50, pairs=16, passages=10),
    # Nothing is profiled on this one, so it shows whether a gain was only a fit to the other two.
    "untuned": Input("EleutherAI/pythia-70m", shots=7, prompts=70, pairs=27, passages=13),
}

SWEEP_FILE = """format_version = 2
[variants]
heads = { edit = "mean", at = "z@final", each = ["layer", "unit"] }
"""
FIT_FILE = """format_version = 2
[variants]
vector = {{ edit = "add", at = "resid_post:{layer}@final", value = {{ learn = 1 }} }}
"""


def arguments_by_analysis(given: Input, model: HookedModel, folder: Path) -> dict[str, Arguments]:
    """Choose each analysis's arguments, in forms that its command takes too. Their files are written to `folder`."""
    layer = model.cfg.n_layers // 2
    heads = f"{layer}.0,{layer + 1}.1"
    residual = f"resid_post:{layer}"
    prompts: Arguments = {"shots": given.shots, "prompts": given.prompts}
    task_pairs: Arguments = {"shots": given.shots, "pairs": given.pairs, "unfiltered": True}

    if given.knows_english:
        pairs = {"data": folder / "pairs.csv"}
        indirect_objects(given.pairs).to_csv(pairs["data"], index=False)
        passages = pd.read_csv(ROOT / "notebooks" / "english-held-out.csv").text
        sentence = "The Eiffel Tower is in the city of"
    else:
        pairs = task_pairs | {"stage": "induction"}
        passages = interp.evaluate(model, progress=False).tables["behaviour_prompts"].prompt.rename("text")
        sentence = passages[0]

    text = folder / "text.csv"
    passages[: given.passages].to_csv(text, index=False)
    longer_text = folder / "longer.csv"  # enough for training to hold some out
    passages.to_csv(longer_text, index=False)
    (folder / "sweep.toml").write_text(SWEEP_FILE)
    (folder / "fit.toml").write_text(FIT_FILE.format(layer=layer))
    (folder / "edges.csv").write_text("sender,receiver\nembed,logits\n")

    return {
        "check": {},
        "evaluate": prompts,
        "route": prompts,
        "intervene": prompts | {"heads": heads, "controls": 19},
        "rescue": prompts | {"heads": heads, "controls": 4},
        "signatures": {"shots": given.shots, "pairs": given.pairs // 4, "prompts": 20, "method": "screen"},
        "locate": task_pairs | {"pairs": given.pairs // 4, "method": "screen"},
        "relations": prompts,
        "smoothing": prompts,
        "probe": prompts | {"pairs": given.pairs},
        "mediate": pairs | {"positions": "final"},
        "patch": pairs | {"positions": "-3,-2,-1"},
        "paths": pairs,
        "interactions": pairs | {"heads": ",".join(f"{depth}.{head}" for depth in (1, layer) for head in range(6))},
        "sweep": pairs | {"file": folder / "sweep.toml"},
        "fit": pairs | {"file": folder / "fit.toml", "steps": 30},
        "subspace": pairs | {"at": f"{residual}@final", "steps": 30},
        "circuit": pairs,
        "faithfulness": pairs | {"edges": folder / "edges.csv"},
        "activations": prompts | {"at": At("resid_post", positions="final")},
        "generate": {"prompt": sentence, "edits": Zero(At("z", layer, 0))},
        "lens": {"prompt": sentence},
        "explore": {"text": sentence},
        "top_examples": {"at": f"post:{layer}", "text": text, "k": 3},
        "harvest": {"at": At("resid_post"), "text": text, "length": 64},
        "train_features": {"at": At("resid_post", layer), "text": text, "steps": 20},
        "train_lens": {"text": text, "steps": 2},
        "retrofit": {"text": longer_text, "steps": 5, "length": 64, "windows": 4},
        "study": task_pairs | {"prompts": given.prompts // 2, "pairs": given.pairs // 4, "method": "screen"},
    }


def python_call(name: str, model: HookedModel, arguments: Arguments) -> Callable[[], Any]:
    """Return a call of the analysis, on a model that is already loaded."""
    analysis = getattr(interp, name)
    parameters = signature(analysis).parameters

    def call() -> None:
        with tempfile.TemporaryDirectory() as out:
            options: Arguments = {"progress": False} if "progress" in parameters else {}
            if name == "harvest":
                options["out"] = out
            analysis(model=model, **arguments, **options)

    return call


def run_command(name: str, model: str, arguments: Arguments) -> None:
    """Run the analysis as a new process, which also imports torch, loads the model and saves the run."""
    words = [sys.executable, "-m", "interp", name.replace("_", "-"), "--model", model]
    for option, value in arguments.items():
        if option == "file":
            words.append(str(value))
        else:
            words += [f"--{option}"] if value is True else [f"--{option}={value}"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(words, cwd=folder, check=True, capture_output=True)


def cache_rows(model: HookedModel, pairs: int) -> Iterator[Row]:
    from transformer_lens import TransformerBridge

    bridge = TransformerBridge.boot_transformers(model.origin.name, device=model.device)
    tokens = torch.randint(model.cfg.d_vocab, (1, 1024), device=model.device)

    def last_pattern(runner: Any) -> torch.Tensor:
        _, cache = runner.run_with_cache(tokens)
        return cache["pattern", model.cfg.n_layers - 1]

    ours, theirs = timed_in_turns([partial(last_pattern, model), partial(last_pattern, bridge)], 3)
    forward = timed(partial(model, tokens))
    difference = largest_difference(ours.result, theirs.result)
    remark = f"{ours.seconds / forward.seconds:.1f}× our forward pass"
    yield Row(
        "`run_with_cache`, 1,024 tokens", "TransformerLens", ours.seconds, theirs.seconds, None, difference, remark
    )


def wait_lines(device: torch.device, inputs: Sequence[str], analyses: Sequence[str]) -> Iterator[str]:
    """Yield the lines of a Markdown table. With no `analyses`, it has them all."""
    commands = {command.name.replace("-", "_") for command in app.registered_commands}
    yield "| Analysis | Input | Products, s | Python, s | Python ÷ products | Command, s |"
    yield "|---|---|--:|--:|--:|--:|"
    for size in inputs:
        given = INPUTS[size]
        model = interp.load(given.model, device=device)
        with tempfile.TemporaryDirectory() as folder:
            for name, arguments in arguments_by_analysis(given, model, Path(folder)).items():
                if analyses and name not in analyses:
                    continue
                call = python_call(name, model, arguments)
                try:
                    flops = count_flops(call)  # this first call also imports what the analysis needs
                except interp.NotApplicableError:
                    continue
                rate_before = matmul_rate(device)
                seconds = timed(call, 1).seconds
                # A shared machine's rate drifts, and a slow spell while it is measured would flatter interp.
                floor = flops / max(rate_before, matmul_rate(device))
                command = ""
                if name in commands:
                    command = f"{timed(partial(run_command, name, given.model, arguments), 1).seconds:.1f}"
                yield f"| `{name}` | {size} | {floor:.2f} | {seconds:.2f} | {seconds / floor:.1f} | {command} |"
