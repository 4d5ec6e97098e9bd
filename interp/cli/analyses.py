"""The commands that analyse a model, or draw what was found."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import interp
from interp.cli import options as o
from interp.cli.app import app
from interp.cli.options import given, with_shared_options
from interp.cli.output import largest, open_in_browser, print_table


@app.command()
@with_shared_options
def study(
    file: Annotated[Path | None, Argument(help="A study file in TOML.")] = None,
    model: Annotated[list[str] | None, Option(help=o.MODEL)] = None,
    preset: Annotated[str | None, Option(help="quick, or paper (10 shots, 200 pairs). [default: quick]")] = None,
    shots: o.Shots = None,
    prompts: o.Prompts = None,
    pairs: o.Pairs = None,
    controls: o.Controls = None,
    method: o.Method = None,
    unfiltered: o.Unfiltered = None,
    show: Annotated[bool, Option("--open", help="Open the report in a browser.")] = False,
    **shared: Any,
) -> None:
    """Run the identity-rule study, and write a report on its seven claims."""
    arguments = given("study", locals())
    del arguments["show"]
    print_table(interp.study(**arguments).table, "claim model part verdict")
    report = (arguments["out"] / "report.html").resolve()
    print(f"\nReport: {report}")
    if show:
        open_in_browser(report)


@app.command()
def check(model: o.Models, seed: o.Seed = None, device: o.Device = None) -> None:
    """Account for a model's tensors, and measure its perplexity."""
    options: dict[str, Any] = {name: value for name, value in (("seed", seed), ("device", device)) if value is not None}
    for each in model:
        print(interp.check(each, **options), end="\n\n")


@app.command()
@with_shared_options
def evaluate(
    model: o.Models,
    shots: Annotated[
        list[int] | None, Option(help="Examples before the query. May repeat. [default: 1 2 4 10]")
    ] = None,
    prompts: o.Prompts = None,
    prompts_file: o.PromptsFile = None,
    **shared: Any,
) -> None:
    """Measure accuracy, outcomes and margins."""
    arguments = given("evaluate", locals())
    columns = "model rule shots n accuracy generation_accuracy forced_choice wrong_copy margin"
    print_table(interp.evaluate(**arguments).table, columns, arguments["out"])


@app.command()
@with_shared_options
def mediate(
    model: o.Models,
    stage: Annotated[
        list[str] | None, Option(help="abstraction, induction or retrieval. May repeat. [default: all]")
    ] = None,
    shots: o.Shots = None,
    pairs: o.Pairs = None,
    pairs_file: o.PairsFile = None,
    positions: o.Positions = None,
    method: o.Method = None,
    unfiltered: o.Unfiltered = None,
    **shared: Any,
) -> None:
    """Patch every head, and test its causal effect."""
    arguments = given("mediate", locals())
    rows = largest(interp.mediate(**arguments).table, "effect", ["model", "stage"])
    print_table(rows, "model stage layer head stream n effect effect_normalised p_fwer method", arguments["out"])


@app.command()
@with_shared_options
def route(
    model: o.Models,
    shots: o.Shots = None,
    prompts: o.Prompts = None,
    prompts_file: o.PromptsFile = None,
    top: o.Top = None,
    **shared: Any,
) -> None:
    """Measure where heads attend, and what they add to the margin."""
    arguments = given("route", locals())
    rows = largest(interp.route(**arguments).table.query("rule == 'all'"), "routing", ["model"])
    print_table(rows, "model layer head stream routing position_bias contribution positive_routing", arguments["out"])


@app.command()
@with_shared_options
def intervene(
    model: o.Models,
    heads: o.Heads = None,
    stream: Annotated[str | None, Option(help="sensory or relational: every head of that stream.")] = None,
    mode: Annotated[
        list[str] | None, Option(help="zero, mean, resample or scale. May repeat. [default: mean scale]")
    ] = None,
    scale: Annotated[
        list[float] | None, Option(help="What z is multiplied by. May repeat. [default: 0 0.5 1.5 2 4]")
    ] = None,
    positions: Annotated[str | None, Option(help="final or all. [default: final]")] = None,
    controls: o.Controls = None,
    shots: o.Shots = None,
    prompts: o.Prompts = None,
    prompts_file: o.PromptsFile = None,
    top: o.Top = None,
    **shared: Any,
) -> None:
    """Ablate or amplify heads, against matched controls."""
    arguments = given("intervene", locals())
    rows = interp.intervene(**arguments).table.query("condition != 'control'")
    print_table(rows, "model rule condition mode scale n accuracy forced_choice margin", arguments["out"])


@app.command()
@with_shared_options
def signatures(
    model: o.Models,
    shots: o.Shots = None,
    prompts: Annotated[int | None, Option(help="Prompts for each rule. [default: 40]")] = None,
    pairs: Annotated[
        int | None, Option(help="For mediation and cumulative ablation; 0 skips both. [default: 32]")
    ] = None,
    at: Annotated[
        str | None, Option(help="Where similarity is measured: final or third_item. [default: final]")
    ] = None,
    **shared: Any,
) -> None:
    """Score what each head attends to and represents."""
    arguments = given("signatures", locals())
    rows = largest(interp.signatures(**arguments).table, "rsa_variable", ["model"])
    print_table(
        rows, "model layer head stream rsa_variable rsa_token prefix_matching function_vector", arguments["out"]
    )


@app.command()
@with_shared_options
def patch(
    model: o.Models,
    site: Annotated[
        str | None,
        Option(help="resid (default), attn, mlp, symbols, or an attention hook: q, k, v, pattern, z, relations, ..."),
    ] = None,
    stage: o.Stage = None,
    shots: o.Shots = None,
    pairs: o.Pairs = None,
    pairs_file: o.PairsFile = None,
    positions: o.Positions = None,
    unfiltered: o.Unfiltered = None,
    **shared: Any,
) -> None:
    """Patch any site, in every layer."""
    arguments = given("patch", locals())
    rows = largest(interp.patch(**arguments).table, "effect", ["model"])
    print_table(rows, "model site layer head relation position n effect effect_normalised p_fwer", arguments["out"])


@app.command()
@with_shared_options
def paths(
    model: o.Models,
    receivers: Annotated[str | None, Option(help="Such as 9.6,9.9,10.0. [default: the logits]")] = None,
    site: Annotated[str | None, Option(help="Their q, k or v. [default: q]")] = None,
    stage: o.Stage = None,
    shots: o.Shots = None,
    pairs: o.Pairs = None,
    pairs_file: o.PairsFile = None,
    positions: o.Positions = None,
    unfiltered: o.Unfiltered = None,
    **shared: Any,
) -> None:
    """Patch the direct paths from every head to later heads, or to the logits."""
    arguments = given("paths", locals())
    rows = largest(interp.paths(**arguments).table, "effect", ["model"])
    print_table(rows, "model to layer head stream n effect effect_normalised p_fwer", arguments["out"])


@app.command()
@with_shared_options
def probe(
    model: o.Models,
    shots: o.Shots = None,
    prompts: o.Prompts = None,
    pairs: o.Pairs = None,
    positions: o.Positions = None,
    **shared: Any,
) -> None:
    """Compare what a probe reads from each stream with what the model uses."""
    arguments = given("probe", locals())
    rows = interp.probe(**arguments).table.query("rule == 'all' and measure == 'probe'")
    print_table(
        largest(rows, "accuracy", ["model", "variable"]), "model variable layer stream n accuracy", arguments["out"]
    )


@app.command()
@with_shared_options
def rescue(
    model: o.Models,
    heads: o.Heads = None,
    controls: Annotated[int | None, Option(help="Matched sets of heads, and random directions. [default: 19]")] = None,
    shots: o.Shots = None,
    prompts: o.Prompts = None,
    prompts_file: o.PromptsFile = None,
    top: o.Top = None,
    **shared: Any,
) -> None:
    """Repair errors by forcing attention or by steering, against controls."""
    arguments = given("rescue", locals())
    rows = interp.rescue(**arguments).table.query("rule == 'all' and condition != 'control'")
    print_table(rows, "model method condition heads layer n count repaired", arguments["out"])


@app.command()
@with_shared_options
def relations(
    model: o.Models,
    text: o.Texts = None,
    shots: o.Shots = None,
    prompts: o.FewPrompts = None,
    prompts_file: o.PromptsFile = None,
    **shared: Any,
) -> None:
    """Characterise a DAT's relations and symbols."""
    arguments = given("relations", locals())
    columns = "model layer relation symmetry same_different attention_correlation symbol_head symbol token"
    print_table(interp.relations(**arguments).table.head(20), columns, arguments["out"])


@app.command()
@with_shared_options
def smoothing(
    model: o.Models,
    text: o.Texts = None,
    shots: o.Shots = None,
    prompts: o.FewPrompts = None,
    prompts_file: o.PromptsFile = None,
    **shared: Any,
) -> None:
    """Measure oversmoothing: token similarity, frequency response and singular values."""
    arguments = given("smoothing", locals())
    print_table(interp.smoothing(**arguments).table, "model layer n similarity", arguments["out"])


@app.command()
def explore(
    model: o.Model,
    text: Annotated[str | None, Option(help="Taken as it is. For a newline, bash has $'one\\ntwo'.")] = None,
    image: Annotated[Path | None, Option(help="A PNG or JPEG file, for a vision model.")] = None,
    out: Annotated[Path, Option(help="The HTML file.")] = Path("explorer.html"),
    run: Annotated[Path | None, Option(help="A saved run, whose mediation and routing colour the heads.")] = None,
    layers: Annotated[str | None, Option(help="Such as 0,5,10-12. [default: all]")] = None,
    correct: Annotated[str | None, Option(help="With --wrong: the margin that heads contribute to.")] = None,
    wrong: Annotated[str | None, Option(help="The token that --correct is compared with.")] = None,
    bos: o.Bos = None,
    seed: Annotated[int | None, Option(help="Has no effect: nothing here is random.")] = None,
    device: o.Device = None,
) -> None:
    """Write a page for exploring every head on one text or image."""
    arguments = given("explore", locals() | {"seed": None})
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
