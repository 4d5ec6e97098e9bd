"""What commands print."""

import webbrowser
from pathlib import Path
from typing import Any


def print_table(table: Any, columns: str, folder: Path | None = None) -> None:
    shown = table[[column for column in columns.split() if column in table]]
    print(shown.to_string(index=False, float_format="{:.3f}".format, na_rep=""))
    if folder:
        print(f"\nAll tables: {folder}")


def largest(table: Any, column: str, groups: list[str]) -> Any:
    rank = table.groupby(groups, sort=False)[column].rank(method="first", ascending=False)
    return table.assign(group=table.groupby(groups, sort=False).ngroup(), rank=rank)[rank <= 5].sort_values(
        ["group", "rank"]
    )


def open_in_browser(page: Path) -> None:
    try:
        browser = webbrowser.get()
    except webbrowser.Error:
        return
    if type(browser) is not webbrowser.GenericBrowser:  # a text browser would hold the terminal, and draw no figure
        browser.open(page.as_uri())
