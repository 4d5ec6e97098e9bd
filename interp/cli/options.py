"""The options that commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

# None means "not given", so that every default is stated once, in the function.
MODEL = "A bundled model's name, a hub id, a folder or a .pt file. May repeat."
Models = Annotated[list[str], Option(help=MODEL)]
Model = Annotated[str, Option(help="A bundled model's name, a hub id, a folder or a .pt file.")]
Texts = Annotated[list[str] | None, Option(help="Measure on this, in place of the task's prompts. May repeat.")]
FewPrompts = Annotated[int | None, Option(help="Prompts for each rule. [default: 50]")]
Stack = Annotated[str | None, Option(help="Of an encoder-decoder: encoder (default), decoder or cross.")]
Out = Annotated[Path | None, Option(help="The folder for the results. [default: runs/COMMAND]")]
Overwrite = Annotated[bool | None, Option("--overwrite", help="Replace a different run in that folder.")]
Shots = Annotated[int | None, Option(help="Examples before the query. [default: 4]")]
Prompts = Annotated[int | None, Option(help="Prompts for each rule. [default: 200]")]
PromptsFile = Annotated[Path | None, Option(help="CSV, TSV, JSON or xlsx with the columns prompt, correct, wrong.")]
Pairs = Annotated[int | None, Option(help="Pairs for each stage, both directions together. [default: 32]")]
Method = Annotated[str | None, Option(help="exact, gradient (an estimate), or screen (exact for the largest).")]
Unfiltered = Annotated[bool | None, Option("--unfiltered", help="Also keep pairs that the model gets wrong.")]
Top = Annotated[int | None, Option(help="At most this many positive-routing heads. [default: 5; fewer if small]")]
Controls = Annotated[int | None, Option(help="Matched control sets. [default: 199; 39 in a quick study]")]
Seed = Annotated[int | None, Option(help="The same seed gives the same tables. [default: 0]")]
Bos = Annotated[bool | None, Option("--bos/--no-bos", help="Start prompts with BOS. [default: no]")]
Separator = Annotated[str | None, Option(help="The token between items. [default: ^]")]
Tokens = Annotated[str | None, Option(help="Draw items from all, common or rare tokens. [default: all]")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:N or mps. [default: auto]")]
Memory = Annotated[str | None, Option(help="A budget for activations, such as 2GB. [default: half of what is free]")]
Scheduler = Annotated[str | None, Option(help="The address of a Dask scheduler to run on.")]
Workers = Annotated[int | None, Option(help="Run on a local cluster of this many processes.")]
Task = Annotated[str | None, Option(help="Patterns such as ABBA,ABBB; letters; words; or a game. [default: ABA,ABB]")]
Items = Annotated[Path | None, Option(help="A table with the column item; for words, first, second and relation.")]
Stage = Annotated[str | None, Option(help="Whose pairs: abstraction, induction or retrieval. [default: induction]")]
PairsFile = Annotated[Path | None, Option(help="A table with the columns donor, recipient, target, answer.")]
Positions = Annotated[str | None, Option(help="Where to patch: 4,10 or final, third_items, newlines, all.")]
Heads = Annotated[str | None, Option(help="Such as 9.6,9.9. [default: the positive-routing heads]")]

_OF_EVERY_ANALYSIS = {
    "out": Out,
    "overwrite": Overwrite,
    "seed": Seed,
    "bos": Bos,
    "task": Task,
    "separator": Separator,
    "items": Items,
    "tokens": Tokens,
    "stack": Stack,
    "device": Device,
    "memory": Memory,
    "scheduler": Scheduler,
    "workers": Workers,
}


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the options of every analysis in place of the command's `**shared`."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _OF_EVERY_ANALYSIS.items()
    ]
    command.__dict__["__signature__"] = signature.replace(parameters=[*own, *shared])
    return command


def given(command: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """From a command's `locals()`, the arguments that the user gave."""
    flat = {name: value for name, value in arguments.items() if name != "shared"} | arguments.get("shared", {})
    return {"out": Path("runs") / command} | {name: value for name, value in flat.items() if value is not None}
