"""The command line. Each command only passes its arguments to the function of the same name."""

import sys
import warnings
import webbrowser
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import interp
from interp.errors import InterpError, InterpWarning

app = typer.Typer(
    help="Mechanistic interpretability for Dual Attention Transformers and GPT-2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# None means "not given", so that every default is stated once, in the function.
_MODEL = "A bundled model's name, a hub id, a folder or a .pt file. May repeat."
Models = Annotated[list[str], Option(help=_MODEL)]
Out = Annotated[Path | None, Option(help="The folder for the results. [default: runs/COMMAND]")]
Overwrite = Annotated[bool | None, Option("--overwrite", help="Replace a different run in that folder.")]
Shots = Annotated[int | None, Option(help="Examples before the query. [default: 4]")]
Prompts = Annotated[int | None, Option(help="Prompts for each rule. [default: 200]")]
PromptsFile = Annotated[Path | None, Option(help="CSV, TSV or JSON Lines with the columns prompt, correct, wrong.")]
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


@app.command()
def study(
    file: Annotated[Path | None, Argument(help="A study file in TOML.")] = None,
    model: Annotated[list[str] | None, Option(help=_MODEL)] = None,
    preset: Annotated[str | None, Option(help="quick, or paper (10 shots, 200 pairs). [default: quick]")] = None,
    shots: Shots = None,
    prompts: Prompts = None,
    pairs: Pairs = None,
    controls: Controls = None,
    method: Method = None,
    unfiltered: Unfiltered = None,
    show: Annotated[bool, Option("--open", help="Open the report in a browser.")] = False,
    out: Out = None,
    overwrite: Overwrite = None,
    seed: Seed = None,
    bos: Bos = None,
    separator: Separator = None,
    tokens: Tokens = None,
    device: Device = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Run the identity-rule study, and write a report on its seven claims."""
    arguments = _given("study", locals())
    del arguments["show"]
    _print(interp.study(**arguments).table, "claim model part verdict")
    report = (arguments["out"] / "report.html").resolve()
    print(f"\nReport: {report}")
    if show:
        _open_in_browser(report)


@app.command()
def check(model: Models, seed: Seed = None, device: Device = None) -> None:
    """Account for a model's tensors, and measure its perplexity."""
    options: dict[str, Any] = {name: value for name, value in (("seed", seed), ("device", device)) if value is not None}
    for each in model:
        print(interp.check(each, **options), end="\n\n")


@app.command()
def evaluate(
    model: Models,
    shots: Annotated[
        list[int] | None, Option(help="Examples before the query. May repeat. [default: 1 2 4 10]")
    ] = None,
    prompts: Prompts = None,
    prompts_file: PromptsFile = None,
    out: Out = None,
    overwrite: Overwrite = None,
    seed: Seed = None,
    bos: Bos = None,
    separator: Separator = None,
    tokens: Tokens = None,
    device: Device = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Measure accuracy, outcomes and margins."""
    arguments = _given("evaluate", locals())
    columns = "model rule shots n accuracy generation_accuracy forced_choice wrong_copy margin"
    _print(interp.evaluate(**arguments).table, columns, arguments["out"])


@app.command()
def mediate(
    model: Models,
    stage: Annotated[
        list[str] | None, Option(help="abstraction, induction or retrieval. May repeat. [default: all]")
    ] = None,
    shots: Shots = None,
    pairs: Pairs = None,
    pairs_file: Annotated[
        Path | None, Option(help="A table with the columns donor, recipient, target, answer.")
    ] = None,
    positions: Annotated[str | None, Option(help="Where to patch: 4,10 or final, third_items, newlines.")] = None,
    method: Method = None,
    unfiltered: Unfiltered = None,
    out: Out = None,
    overwrite: Overwrite = None,
    seed: Seed = None,
    bos: Bos = None,
    separator: Separator = None,
    tokens: Tokens = None,
    device: Device = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Patch every head, and test its causal effect."""
    arguments = _given("mediate", locals())
    largest = _largest(interp.mediate(**arguments).table, "effect", ["model", "stage"])
    _print(largest, "model stage layer head stream n effect effect_normalised p_fwer method", arguments["out"])


@app.command()
def route(
    model: Models,
    shots: Shots = None,
    prompts: Prompts = None,
    prompts_file: PromptsFile = None,
    top: Top = None,
    out: Out = None,
    overwrite: Overwrite = None,
    seed: Seed = None,
    bos: Bos = None,
    separator: Separator = None,
    tokens: Tokens = None,
    device: Device = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Measure where heads attend, and what they add to the margin."""
    arguments = _given("route", locals())
    largest = _largest(interp.route(**arguments).table.query("rule == 'all'"), "routing", ["model"])
    _print(largest, "model layer head stream routing position_bias contribution positive_routing", arguments["out"])


@app.command()
def intervene(
    model: Models,
    heads: Annotated[str | None, Option(help="Such as 9.6,9.9. [default: the positive-routing heads]")] = None,
    stream: Annotated[str | None, Option(help="sensory or relational: every head of that stream.")] = None,
    mode: Annotated[
        list[str] | None, Option(help="zero, mean, resample or scale. May repeat. [default: mean scale]")
    ] = None,
    scale: Annotated[
        list[float] | None, Option(help="What z is multiplied by. May repeat. [default: 0 0.5 1.5 2 4]")
    ] = None,
    positions: Annotated[str | None, Option(help="final or all. [default: final]")] = None,
    controls: Controls = None,
    shots: Shots = None,
    prompts: Prompts = None,
    prompts_file: PromptsFile = None,
    top: Top = None,
    out: Out = None,
    overwrite: Overwrite = None,
    seed: Seed = None,
    bos: Bos = None,
    separator: Separator = None,
    tokens: Tokens = None,
    device: Device = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
) -> None:
    """Ablate or amplify heads, against matched controls."""
    arguments = _given("intervene", locals())
    rows = interp.intervene(**arguments).table.query("condition != 'control'")
    _print(rows, "model rule condition mode scale n accuracy forced_choice margin", arguments["out"])


@app.command()
def explore(
    model: Annotated[str, Option(help="A bundled model's name, a hub id, a folder or a .pt file.")],
    text: Annotated[str, Option(help="Taken as it is. For a newline, bash has $'one\\ntwo'.")],
    out: Annotated[Path, Option(help="The HTML file.")] = Path("explorer.html"),
    run: Annotated[Path | None, Option(help="A saved run, whose mediation and routing colour the heads.")] = None,
    layers: Annotated[str | None, Option(help="Such as 0,5,10-12. [default: all]")] = None,
    correct: Annotated[str | None, Option(help="With --wrong: the margin that heads contribute to.")] = None,
    wrong: Annotated[str | None, Option(help="The token that --correct is compared with.")] = None,
    bos: Bos = None,
    seed: Annotated[int | None, Option(help="Has no effect: nothing here is random.")] = None,
    device: Device = None,
) -> None:
    """Write a page for exploring every head on one text."""
    arguments = _given("explore", locals() | {"seed": None})
    print(f"Wrote {out} ({len(interp.explore(**arguments).html) / 1e6:.1f} MB)")


@app.command()
def figures(
    run: Annotated[list[Path], Argument(help="A saved run. Several share their figures and colour scales.")],
    format: Annotated[str, Option(help="pdf, svg or png.")] = "pdf",
    width: Annotated[str, Option(help="single or double column, or inches.")] = "double",
    captions: Annotated[bool, Option(help="Print each figure's title and caption.")] = True,
    out: Annotated[Path | None, Option(help="The folder for the figures. [default: RUN/figures]")] = None,
) -> None:
    """Redraw a saved run's figures for print."""
    print(*interp.figures(run, format=format, width=width, captions=captions, out=out), sep="\n")


@app.command()
def train(
    recipe: Annotated[Path, Argument(help="A recipe in TOML.")],
    steps: Annotated[int | None, Option(help="In place of the recipe's.")] = None,
    out: Out = None,
    overwrite: Overwrite = None,
    seed: Annotated[int | None, Option(help="In place of the recipe's.")] = None,
    device: Device = None,
) -> None:
    """Train a small model on the identity rules."""
    arguments = _given("train", locals())
    print(f"Saved a model of {interp.train(**arguments).n_parameters:,} parameters in {arguments['out']}")


def main() -> None:
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **rest: Any) -> None:
        from tqdm import tqdm

        if issubclass(category, InterpWarning):
            tqdm.write(f"Warning: {message}", file=sys.stderr)
        else:
            show_other(message, category, *where, **rest)

    warnings.showwarning = show
    try:
        app()
    except InterpError as error:
        sys.exit(f"Error: {error}")


def _given(command: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"out": Path("runs") / command} | {name: value for name, value in arguments.items() if value is not None}


def _largest(table: Any, column: str, groups: list[str]) -> Any:
    rank = table.groupby(groups, sort=False)[column].rank(method="first", ascending=False)
    return table.assign(group=table.groupby(groups, sort=False).ngroup(), rank=rank)[rank <= 5].sort_values(
        ["group", "rank"]
    )


def _print(table: Any, columns: str, folder: Path | None = None) -> None:
    print(table[columns.split()].to_string(index=False, float_format="{:.3f}".format, na_rep=""))
    if folder:
        print(f"\nAll tables: {folder}")


def _open_in_browser(page: Path) -> None:
    try:
        browser = webbrowser.get()
    except webbrowser.Error:
        return
    if type(browser) is not webbrowser.GenericBrowser:  # a text browser would hold the terminal, and draw no figure
        browser.open(page.as_uri())
