"""What `interp.attribution_graph` returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from interp.analyses.graphs import figures as _figures  # noqa: F401 - which declares them
from interp.analyses.graphs.groups import edits_of
from interp.analyses.graphs.page import render_page
from interp.analyses.graphs.wording import checks
from interp.data.prompts import PositionsLike
from interp.edits import At, Edit, Zero
from interp.errors import InterpError, suggest
from interp.io.files import PathLike, as_path
from interp.io.ownership import require_replaceable, save_drawing
from interp.plots.graph import framed
from interp.results.result import Result


@dataclass(frozen=True, repr=False, eq=False)
class AttributionGraph(Result):
    """A `Result` that also has a page, and that turns its nodes into edits. In Jupyter it shows its page."""

    @property
    def html(self) -> str:
        """The page, which needs no network."""
        return render_page(self.tables)

    @property
    def remarks(self) -> list[str]:
        """The lines that are printed under the nodes. They begin with how far the graph can be trusted."""
        (summary,) = self.tables["graph_summary"].itertuples()
        return [" ".join(checks(summary)), *super().remarks]

    def save(self, path: PathLike, **options: Any) -> list[Path]:
        """Write the page, or figures for print.

        Args:
            path: For the page, a file that ends in .html. Otherwise, what `Result.save` takes.
            **options: Those of `Result.save`, for figures.

        Returns:
            The files that were written.
        """
        file = as_path(path)
        if file.suffix.lower() not in (".html", ".htm"):
            return super().save(path, **options)
        if options:
            raise InterpError(f"{next(iter(options))} applies to figures, and not to the page. Leave it out.")
        require_replaceable(file)
        return [save_drawing(file, self.html)]

    def group(
        self,
        nodes: str | Iterable[str] | pd.DataFrame,
        edit: Callable[[At], Edit] = Zero,
        *,
        positions: PositionsLike | None = None,
    ) -> list[Edit]:
        """Turn a group of nodes into one variant, for `interp.sweep` on this prompt or on others.

        Args:
            nodes: Their names, or their rows of `graph_nodes`.
            edit: Makes an edit of a place, as `Zero`, `Mean`, `Patch` and `lambda at: Scale(at, 2)` do.
            positions: Where to edit them, such as `all`, `final` or a name from the data. By default each node is
                edited at its own position in the graph's prompt.

        Returns:
            Ordinary edits.
        """
        if isinstance(nodes, pd.DataFrame):
            nodes = nodes.get("node", ())
        names = [nodes] if isinstance(nodes, str) or not isinstance(nodes, Iterable) else list(nodes)
        rows = {row.node: row for row in self.tables["graph_nodes"].itertuples()}
        if not names:
            raise InterpError("The group has no nodes. Give names from the column node of graph_nodes.")
        for name in names:
            if not isinstance(name, str) or name not in rows:
                raise InterpError(f"The graph shows no node {name!r}.{suggest(str(name), rows)}")
        if not callable(edit):
            raise InterpError(f"edit must make an edit of a place, as the class Zero does, and {edit!r} does not.")
        return edits_of([rows[name] for name in names], edit, positions)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": framed(self.html), "text/plain": repr(self)}, raw=True)
