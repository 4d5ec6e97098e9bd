"""A figure, described once and drawn by either library."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.arguments import checked
from interp.errors import require_choice
from interp.io.files import PathLike, as_path
from interp.io.ownership import require_replaceable, save_drawing
from interp.plots.panels import Layout

if TYPE_CHECKING:
    import matplotlib.figure
    import plotly.graph_objects
    from matplotlib.axes import Axes

FORMATS = ("pdf", "svg", "png")


@dataclass(frozen=True, repr=False, eq=False)
class Figure(Layout):
    """A figure that can be explored, with plotly, or printed, with Matplotlib. It shows itself in a notebook.

    You get one from `Result.figure`, from a map such as `attention_map`, or from `heatmap` for your own numbers.

    Attributes:
        title: Printed above the panels.
        caption: Printed below them. It says what is measured, and how it was tested.
        note: Printed below the panels even without the title and the caption. It says what was selected or pooled.
    """

    def plotly(self) -> "plotly.graph_objects.Figure":
        """Draw the interactive form, which is yours to edit."""
        from interp.plots.interactive import draw

        return draw(self)

    def matplotlib(
        self, *, width: str | float = "double", captions: bool = True, ax: "Axes | Iterable[Axes | None] | None" = None
    ) -> "matplotlib.figure.Figure":
        """Draw the print form, as a new Matplotlib figure or in axes of your own.

        Args:
            width: `single` column (3.3 inches), `double` column (6.9), or inches.
            captions: Whether to print the title and the caption.
            ax: Axes to draw into: one for each panel, row by row, with None for a panel to leave out. The panels then
                take your figure's size and fonts, and keep the figure's note, but not its title or its caption.

        Returns:
            The Matplotlib figure that holds the panels. Its `savefig` embeds TrueType fonts, and never Type 3 ones.
        """
        from interp.plots.printed import draw
        from interp.plots.printed_into import draw_into

        return draw(self, width, captions) if ax is None else draw_into(self, ax)

    @checked
    def save(self, path: PathLike, *, width: str | float = "double", captions: bool = True) -> Path:
        """Write the print form. It replaces only an earlier figure that you have not changed.

        Args:
            path: A file that ends in .pdf, .svg or .png.
            width: `single` column (3.3 inches), `double` column (6.9), or inches.
            captions: Whether to print the title and the caption.

        Returns:
            The file's path.
        """
        file = as_path(path)
        require_replaceable(file)
        return save_drawing(file, self.printed(file, width, captions))

    def printed(self, file: Path, width: str | float, captions: bool) -> bytes:
        """Give the print form's bytes, in the format that the ending of `file` names."""
        from interp.plots.printed import export

        kind = file.suffix.lower().lstrip(".")
        require_choice("A figure's file ending", kind, FORMATS)
        return export(self.matplotlib(width=width, captions=captions), kind, dpi=200)

    def show(self) -> None:
        """Open the interactive form, in the notebook or in a browser."""
        self.plotly().show()

    def __repr__(self) -> str:
        return f"Figure({self.title!r})"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """Offer the interactive form, and a picture for where the notebook cannot run plotly, as on GitHub."""
        from interp.plots.printed import export

        interactive = json.loads(self.plotly().to_json())
        picture = export(self.matplotlib(), "png", dpi=110)
        return {"application/vnd.plotly.v1+json": interactive, "image/png": base64.b64encode(picture).decode()}
