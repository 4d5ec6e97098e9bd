"""Figures that have a panel, or several, for each model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from interp.plots.figure import Figure
from interp.plots.panels import Panel


def grid_columns(n_panels: int) -> int:
    return 2 if n_panels == 4 else min(3, n_panels)


def by_model(title: str, caption: str, panels: Sequence[Panel], columns: int | None = None) -> Figure:
    """A panel's title is its model's name and, on a second line, what else tells it apart.

    Unless `columns` is given, each model has a row of its own if it has two or three panels.
    """
    models, _, details = zip(*(panel.title.partition("\n") for panel in panels), strict=True)
    most = max(Counter(models).values())
    if most == 1 < len(panels) and len(set(details)) == 1 and details[0]:  # which then tells nothing apart
        title = f"{title}: {details[0]}"
        panels = [replace(panel, title=model) for panel, model in zip(panels, models, strict=True)]
    return Figure(title, caption, panels, columns or (most if most in (2, 3) else grid_columns(len(panels))))
