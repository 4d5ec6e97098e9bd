"""Token-by-token maps, and text coloured by a value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from interp.plots.figure import Figure
from interp.plots.panels import ColourScale, Heatmap, Overlay, Text

Array = NDArray[np.float64]
_VISIBLE = {" ": "␣", "\n": "↵", "\t": "⇥"}


def visible(token: str) -> str:
    """Show a token's white space and control characters."""
    return "".join(map(_visible_character, token))


def _visible_character(character: str) -> str:
    if character in _VISIBLE:
        return _VISIBLE[character]
    if character.isprintable():
        return character
    return ascii(character)[1:-1]  # its escape, without the quotes


def token_map(title: str, values: Array, queries: Sequence[str], keys: Sequence[str], scale: ColourScale) -> Heatmap:
    """Make a map of `values`, which are [query, key]."""
    return Heatmap(
        title=title,
        x_label="key",
        y_label="query",
        values=values,
        x_ticks=list(map(visible, keys)),
        y_ticks=list(map(visible, queries)),
        scale=scale,
        tokens="xy",
    )


def small_multiples(title: str, caption: str, panels: Sequence[Heatmap]) -> Figure:
    most_columns = 4 if len(panels) <= 16 else 8
    columns = 2 if len(panels) == 4 else min(len(panels), most_columns)
    return Figure(title, caption, panels, columns)


def picture(pixels: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Turn a model's pixels, which are [channel, height, width], into a picture that is [height, width, RGB]."""
    shown = pixels[:3] if len(pixels) >= 3 else pixels[:1].repeat(3, 0)
    if shown.min() < 0 or shown.max() > 1:  # they were normalised, so they are stretched to fit
        shown = (shown - shown.min()) / (np.ptp(shown) or 1)
    return (255 * shown).round().astype(np.uint8).transpose(1, 2, 0)


def overlay(
    title: str, values: Array, image: NDArray[np.uint8], focus: tuple[int, int] | None, scale: ColourScale
) -> Overlay:
    """Lay `values`, which are [row, column] of patches, over an image."""
    rows = [str(row) for row in range(values.shape[0])]
    columns = [str(column) for column in range(values.shape[1])]
    return Overlay(title=title, values=values, x_ticks=columns, y_ticks=rows, scale=scale, image=image, focus=focus)


def coloured_text(
    title: str, caption: str, values: Array, tokens: Sequence[str], focus: int, scale: ColourScale
) -> Figure:
    breaks = [index for index, token in enumerate(tokens) if token.endswith("\n")]
    panel = Text(tokens=list(map(visible, tokens)), values=values, breaks=breaks, focus=[focus], scale=scale)
    return Figure(title, caption, [panel], 1)
