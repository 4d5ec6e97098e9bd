"""What each command does around its function: mostly, what it prints. A declared analysis needs nothing here."""

import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import interp

_MOST_ROWS = 60


def analysis(name: str, **arguments: Any) -> None:
    from interp.results.overview import Overview

    result = getattr(interp, name)(**arguments)
    print(Overview.of(result, _MOST_ROWS))
    for line in result.remarks:
        print(f"\n{line}")
    print(f"\nAll tables: {arguments['out']}")


def study(open: bool = False, **arguments: Any) -> None:
    if "comparable" in arguments:
        arguments["comparable"] = [_pair(text) for text in arguments["comparable"]]
    analysis("study", **arguments)
    report = _announce_report(arguments["out"])
    try:
        # A text browser would hold the terminal, and draw no figure.
        if open and type(browser := webbrowser.get()) is not webbrowser.GenericBrowser:
            browser.open(report.as_uri())
    except webbrowser.Error:  # there is none
        pass


def check(model: list[str], **arguments: Any) -> None:
    for each in model:
        print(interp.check(each, **arguments), end="\n\n")


def explore(**arguments: Any) -> None:
    print(f"Wrote {arguments['out']} ({len(interp.explore(**arguments).html) / 1e6:.1f} MB)")


def figures(**arguments: Any) -> None:
    print(*interp.figures(**arguments), sep="\n")


def train(**arguments: Any) -> None:
    parameters = interp.train(**arguments).n_parameters
    _print_table(interp.open_run(arguments["out"]).tables["training_test"])
    print(f"\nThe model, of {parameters:,} parameters, is in {arguments['out']}")


def compare(**arguments: Any) -> None:
    table = interp.compare(**arguments).tables["comparison_differences"]
    _print_table(table[table.measure == table.measure.iloc[0]].drop(columns="p"))
    _announce_report(arguments["out"])


def retrofit(**arguments: Any) -> None:
    _print_table(interp.retrofit(**arguments).table)
    print(f"\nAll tables: {arguments['out']}")


def binding(**arguments: Any) -> None:
    tables = interp.binding(**arguments).tables
    print(tables["binding_retrieval"].filter(regex="(error|filler|dense)$").iloc[0].map("{:.3g}".format).to_string())
    print()
    _print_table(
        tables["binding"], ["prediction", "against", "difference", "difference_low", "difference_high", "outcome"]
    )
    print(f"\nAll tables: {arguments['out']}")


OTHERS: dict[str, Callable[..., None]] = {
    each.__name__: each for each in (study, check, explore, figures, train, compare, retrofit, binding)
}


def _pair(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) != 2 or not all(names):
        raise interp.InterpError(f"--comparable takes two models with a comma between them, not {text!r}.")
    return names


def _print_table(table: Any, columns: list[str] | None = None) -> None:
    shown = table[[column for column in columns or table if column in table]]
    print(shown.to_string(index=False, float_format="{:.3f}".format, na_rep=""))


def _announce_report(folder: str) -> Path:
    report = (Path(folder).expanduser() / "report.html").resolve()
    print(f"\nReport: {report}")
    return report
