"""The commands that train."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import interp
from interp.cli import options as o
from interp.cli.app import app
from interp.cli.options import given
from interp.cli.output import print_table

_FromFile = Annotated[int | None, Option(help="In place of the file's.")]


@app.command()
def train(
    recipe: Annotated[Path, Argument(help="A recipe in TOML, or a bundled one's name, such as dat-tiny.")],
    steps: _FromFile = None,
    out: o.Out = None,
    overwrite: o.Overwrite = None,
    seed: _FromFile = None,
    device: o.Device = None,
) -> None:
    """Train a model on identity rules, text, a relational game or sorting."""
    arguments = given("train", locals())
    parameters = interp.train(**arguments).n_parameters
    tested = interp.open_run(arguments["out"]).tables["training_test"]
    print_table(tested, " ".join(tested))
    print(f"\nSaved a model of {parameters:,} parameters in {arguments['out']}")


@app.command()
def compare(
    file: Annotated[Path, Argument(help="A comparison file in TOML.")],
    seeds: _FromFile = None,
    steps: _FromFile = None,
    out: o.Out = None,
    overwrite: o.Overwrite = None,
    seed: Annotated[int | None, Option(help="The first seed, in place of the file's.")] = None,
    device: o.Device = None,
    scheduler: o.Scheduler = None,
    workers: o.Workers = None,
) -> None:
    """Train architectures under control, study them, and test their differences."""
    arguments = given("compare", locals())
    table = interp.compare(**arguments).tables["comparison_differences"]
    main = table[table.measure == table.measure.iloc[0]].drop(columns="p")
    print_table(main, " ".join(main))
    print(f"\nReport: {(arguments['out'] / 'report.html').resolve()}")


@app.command()
def retrofit(
    model: o.Model,
    text: Annotated[list[Path], Option(help="A text file. May repeat.")],
    layers: Annotated[str | None, Option(help="all or even. [default: all]")] = None,
    order: Annotated[int | None, Option(help="The filter's K. [default: 3]")] = None,
    steps: Annotated[int | None, Option(help="[default: 50]")] = None,
    learning_rate: Annotated[float | None, Option(help="[default: 0.01]")] = None,
    length: Annotated[int | None, Option(help="Tokens in a window. [default: 128]")] = None,
    sequences: Annotated[int | None, Option(help="Windows in a step. [default: 4]")] = None,
    windows: Annotated[int | None, Option(help="Held-out windows to score. [default: 128]")] = None,
    out: o.Out = None,
    overwrite: o.Overwrite = None,
    seed: o.Seed = None,
    device: o.Device = None,
) -> None:
    """Add graph-filter attention to a trained model, and fit its coefficients to a text."""
    arguments = given("retrofit", locals())
    table = interp.retrofit(**arguments).table
    print_table(table, " ".join(table), arguments["out"])


@app.command()
def binding(
    seeds: Annotated[int | None, Option(help="Paired seeds. [default: 8]")] = None,
    steps: Annotated[int | None, Option(help="[default: 1500]")] = None,
    out: o.Out = None,
    overwrite: o.Overwrite = None,
    seed: o.Seed = None,
) -> None:
    """Test role-filler attention on retrieval, and on new combinations of colour and shape."""
    arguments = given("binding", locals())
    tables = interp.binding(**arguments).tables
    print(tables["binding_retrieval"].filter(regex="(error|filler|dense)$").iloc[0].map("{:.3g}".format).to_string())
    print()
    print_table(tables["binding"], "prediction against difference difference_low difference_high met", arguments["out"])
