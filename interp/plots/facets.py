"""Figures that have a panel, or several, for each model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from interp.plots.figure import Figure
from interp.plots.panels import Panel


def grid_columns(n_panels: int) -> int:
    return 2 if n_panels == 4 else min(3, n_panels)


def joined_notes(*notes: str) -> str:
    """Make one note of several, which says nothing twice."""
    clauses = [clause for note in notes for clause in note.split("; ") if clause]
    return "; ".join(dict.fromkeys(clauses))


def by_model(title: str, caption: str, panels: Sequence[Panel], columns: int | None = None, note: str = "") -> Figure:
    """Make a figure of panels whose titles have a model's name and, on a second line, what else tells them apart.

    Unless `columns` is given, each model has a row of its own if it has two or three panels. A second line that all
    panels share goes into the figure's note.
    """
    split_titles = [panel.title.partition("\n") for panel in panels]
    models, _, details = zip(*split_titles, strict=True)
    most_per_model = max(Counter(models).values())
    share_one_detail = len(panels) > 1 and len(set(details)) == 1 and details[0] != ""
    if most_per_model == 1 and share_one_detail:  # which then tells nothing apart
        note = joined_notes(details[0], note)
        panels = [replace(panel, title=model) for panel, model in zip(panels, models, strict=True)]
    if not columns:
        columns = most_per_model if most_per_model in (2, 3) else grid_columns(len(panels))
    return Figure(title, caption, panels, columns, note)
