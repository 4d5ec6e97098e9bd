"""Token-by-token maps, and text coloured by a value."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from interp.plots.figure import Figure
from interp.plots.panels import ColourScale, Heatmap, Text

Array = NDArray[np.float64]
_VISIBLE = {" ": "␣", "\n": "↵", "\t": "⇥"}


def visible(token: str) -> str:
    """The token with its white space and control characters shown."""
    return "".join(_VISIBLE.get(each, each if each.isprintable() else ascii(each)[1:-1]) for each in token)


def token_map(title: str, values: Array, tokens: Sequence[str], scale: ColourScale) -> Heatmap:
    """`values` is [query, key]."""
    labels = list(map(visible, tokens))
    return Heatmap(
        title=title,
        x_label="key",
        y_label="query",
        values=values,
        x_ticks=labels,
        y_ticks=labels,
        scale=scale,
        tokens="xy",
    )


def small_multiples(
    title: str, caption: str, maps: Mapping[str, Array], tokens: Sequence[str], scale: ColourScale
) -> Figure:
    panels = [token_map(name, values, tokens, scale) for name, values in maps.items()]
    columns = 2 if len(panels) == 4 else min(len(panels), 4 if len(panels) <= 16 else 8)
    return Figure(title, caption, panels, columns, shared_axes=True)


def coloured_text(
    title: str, caption: str, values: Array, tokens: Sequence[str], focus: int, scale: ColourScale
) -> Figure:
    breaks = [index for index, token in enumerate(tokens) if token.endswith("\n")]
    panel = Text(tokens=list(map(visible, tokens)), values=values, breaks=breaks, focus=focus, scale=scale)
    return Figure(title, caption, [panel], 1)
