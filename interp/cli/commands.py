"""What each command does around its function: mostly, what it prints. A declared analysis needs nothing here."""

import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import interp

_MOST_ROWS = 60


def analysis(name: str, **arguments: Any) -> None:
    """Run the analysis of this name, and print its main table, its remarks and where it was saved."""
    from interp.results.overview import Overview

    result = getattr(interp, name)(**arguments)
    print(Overview.of(result, _MOST_ROWS))
    for remark in result.remarks:
        print(f"\n{remark}")
    print(f"\nAll tables: {arguments['out']}")


def study(open: bool = False, **arguments: Any) -> None:
    if "comparable" in arguments:
        arguments["comparable"] = [_parse_model_pair(text) for text in arguments["comparable"]]
    analysis("study", **arguments)
    for folder in _folders_of_reports(arguments["out"]):
        report = _announce_report(folder)
        if open:
            _open_in_browser(report)


def check(model: list[str], **arguments: Any) -> None:
    for name in model:
        print(interp.check(name, **arguments), end="\n\n")


def explore(**arguments: Any) -> None:
    explorer = interp.explore(**arguments)
    megabytes = len(explorer.html) / 1e6
    print(f"Wrote {arguments['out']} ({megabytes:.1f} MB)")


def figures(**arguments: Any) -> None:
    print(*interp.figures(**arguments), sep="\n")


def train(**arguments: Any) -> None:
    n_parameters = interp.train(**arguments).n_parameters
    run = interp.open_run(arguments["out"])
    _print_table(run.tables["training_test"])
    print(f"\nThe model, of {n_parameters:,} parameters, is in {arguments['out']}")


def compare(**arguments: Any) -> None:
    tables = interp.compare(**arguments).tables
    if "comparison_progress" in tables:  # a warning has said how many seeds have run
        return
    differences = tables["comparison_differences"]
    is_first_measure = differences.measure == differences.measure.iloc[0]
    _print_table(differences[is_first_measure].drop(columns="p"))
    if "comparison_predictions" in tables:
        print()
        _print_table(tables["comparison_predictions"].drop(columns=["p", "p_holm", "detectable"]))
    _announce_report(arguments["out"])


def retrofit(**arguments: Any) -> None:
    _print_table(interp.retrofit(**arguments).table)
    print(f"\nAll tables: {arguments['out']}")


def binding(**arguments: Any) -> None:
    tables = interp.binding(**arguments).tables
    retrieval = tables["binding_retrieval"].filter(regex="(error|filler|dense)$").iloc[0]
    print(retrieval.map("{:.3g}".format).to_string())
    print()
    columns = ["prediction", "against", "difference", "difference_low", "difference_high", "outcome"]
    _print_table(tables["binding"], columns)
    print(f"\nAll tables: {arguments['out']}")


# The commands that do something else than `analysis` does, by name.
SPECIAL: dict[str, Callable[..., None]] = {
    command.__name__: command for command in (study, check, explore, figures, train, compare, retrofit, binding)
}


def _parse_model_pair(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) != 2 or not all(names):
        raise interp.InterpError(f"--comparable takes two models with a comma between them, not {text!r}.")
    return names


def _print_table(table: Any, columns: list[str] | None = None) -> None:
    """Print those of `columns` that the DataFrame has, or by default all of its columns."""
    if columns:
        table = table[[column for column in columns if column in table]]
    print(table.to_string(index=False, float_format="{:.3f}".format, na_rep=""))


def _open_in_browser(page: Path) -> None:
    with suppress(webbrowser.Error):  # there is no browser
        browser = webbrowser.get()
        # A text browser would hold the terminal, and draw no figure.
        if type(browser) is not webbrowser.GenericBrowser:
            browser.open(page.as_uri())


def _folders_of_reports(out: str) -> list[Path]:
    """List the folders that hold a study's reports. In a grid, each cell has its own."""
    from interp.io.outputs import read_manifest

    folder = Path(out).expanduser()
    manifest = read_manifest(folder) or {}
    return [folder / "cells" / name for name in manifest.get("cells", ())] or [folder]


def _announce_report(folder: str | Path) -> Path:
    report = (Path(folder).expanduser() / "report.html").resolve()
    print(f"\nReport: {report}")
    return report
