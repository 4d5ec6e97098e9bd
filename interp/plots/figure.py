"""A figure, described once and drawn by either library."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from interp.plots.panels import ColourScale, Panel
from interp.runs import PathLike

if TYPE_CHECKING:
    import matplotlib.figure
    import plotly.graph_objects


@dataclass(frozen=True, repr=False, eq=False)
class Figure:
    title: str
    caption: str
    panels: Sequence[Panel]  # row by row
    columns: int
    scale: ColourScale | None = None

    @property
    def rows(self) -> int:
        return -(-len(self.panels) // self.columns)

    def plotly(self) -> "plotly.graph_objects.Figure":
        """The interactive form."""
        from interp.plots.interactive import draw

        return draw(self)

    def matplotlib(self, width: str | float = "double") -> "matplotlib.figure.Figure":
        """The print form, one or two columns wide (`single`, `double`), or a number of inches."""
        from interp.plots.printed import draw

        return draw(self, width)

    def save(self, path: PathLike, width: str | float = "double") -> Path:
        """Write the print form as PDF, SVG or PNG, by the file's ending."""
        from interp.plots.printed import save

        return save(self, Path(path), width)

    def __repr__(self) -> str:
        return f"Figure({self.title!r})"
