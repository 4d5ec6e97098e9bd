"""What reports share: one HTML file that needs no network."""

import json
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from interp.plots.figure import Figure
from interp.plots.interactive import draw
from interp.plots.pages import templates
from interp.plots.panels import Panel
from interp.plots.wording import number, words
from interp.results.catalogue import catalogue
from interp.results.entries import Entry
from interp.results.figure_options import FigureOptions
from interp.results.result import Result

_PHONE = 358  # pixels, within a page's margins
_MOST_STACKED = 4  # panels, on a phone
_NAME_COLUMNS = ("measure", "component", "place")  # whose values are names from the code, and not a user's text


@dataclass(frozen=True)
class Summary:
    """A summary is a small table at the end of a report."""

    heading: str
    rows: pd.DataFrame
    source: str  # the name of the saved table that holds its numbers


def render_page(template: str, result: Result, figures: Sequence[str], **values: Any) -> str:
    """Fill in a template with a result's manifest, these of its figures, and any further `values`."""
    environment = templates(Path(__file__).parent)
    environment.filters |= {"words": words, "cell": _cell}
    entries = catalogue(result.tables, result.manifest)
    return environment.get_template(template).render(
        figures={name: _describe(name, entries[name]) for name in figures},
        run=result.manifest,
        tables=list(result.tables),
        arguments=json.dumps(result.manifest["arguments"], ensure_ascii=False),
        plotly=Markup(get_plotlyjs()),
        **values,
    )


def _describe(name: str, entry: Entry) -> dict[str, Any]:
    """Give a figure's words, which the page sets itself, and its drawings for a desk and for a phone."""
    figure = entry.figure(FigureOptions())
    bare = replace(figure, title="", caption="", note="")
    # On a phone each panel is a drawing of its own, so that its labels and its legend are on the screen with it.
    narrow = [
        {"option": group, "drawings": [_drawing(replace(bare, panels=[panel], columns=1), _PHONE) for panel in panels]}
        for group, panels in _groups(figure.panels).items()
    ]
    is_of_one_model = name != entry.chart.name
    return {
        "id": f"{name}-figure" if name.startswith("claim-") else name,  # a claim's section has the plain name
        "title": f"{figure.title} ({entry.rows.model.iloc[0]})" if is_of_one_model else figure.title,
        "caption": figure.caption,
        "note": figure.note,
        "table": entry.table,
        "forms": {"wide": [{"option": "", "drawings": [_drawing(bare)]}], "narrow": narrow},
    }


def _groups(panels: Sequence[Panel]) -> dict[str, list[Panel]]:
    """Divide panels that are too many to stack by the first line of their titles. A phone shows one group at a time."""
    groups: dict[str, list[Panel]] = {}
    for panel in panels:
        name = panel.title.partition("\n")[0] if len(panels) > _MOST_STACKED else ""
        groups.setdefault(name, []).append(panel)
    return groups


def _drawing(figure: Figure, width: int | None = None) -> dict[str, Any]:
    return json.loads(draw(figure, width).to_json())


def _cell(value: Any, column: str) -> str:
    """Write one value of a table as text."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if pd.isna(value) or isinstance(value, numbers.Real):
        return number(value)
    return words(value) if column in _NAME_COLUMNS else str(value)
