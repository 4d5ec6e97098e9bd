"""Choosing a figure's colours: one for each overlaid figure, or those that a user gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from interp.errors import InterpError, NotApplicableError, suggest
from interp.plots.figure import Figure
from interp.plots.panels import Bars, Coloured, Intervals, Network, Panel, Plot, Series
from interp.plots.series import COLOURS


def distinct_colours(count: int) -> Sequence[str]:
    """Give the usual colours or, if there are too few of those, evenly spaced ones."""
    from matplotlib import colormaps, colors

    if count <= len(COLOURS):
        return COLOURS[:count]
    return [colors.to_hex(shade) for shade in colormaps["viridis"](np.linspace(0, 0.9, count))]


def painted(series: Series, colour: str) -> Series:
    """Give a series this colour, made lighter by the series's tint."""
    from matplotlib import colors

    if not series.tint:
        return replace(series, colour=colour)
    red, green, blue = (part + series.tint * (1 - part) for part in colors.to_rgb(colour))
    return replace(series, colour=colors.to_hex((red, green, blue)))


def checked_colours(colours: object) -> str | dict[str, str]:
    """Check a colour map's name, or colours by name. Those are given back in a form that both renderers read."""
    from matplotlib import colormaps, colors

    if isinstance(colours, str) and colours in colormaps:
        return colours
    if not isinstance(colours, Mapping):
        raise InterpError(
            "colours must be a dictionary such as {'DAT': 'C1'} or, for a map, the name of a Matplotlib colour map "
            f"such as 'viridis', not {colours!r}."
        )
    for name, colour in colours.items():
        if not colors.is_color_like(colour):
            raise InterpError(f"The colour of {name!r} must be one such as 'red', 'C1' or '#0072B2', not {colour!r}.")
    return {str(name): colors.to_hex(colour) for name, colour in colours.items()}


def with_palette(figure: Figure, palette: str) -> Figure:
    """Draw a figure's maps in another of Matplotlib's colour maps."""
    if not figure.scales:
        raise NotApplicableError("This figure has no colour scale. Give colours by name, such as {'DAT': 'C1'}.")
    panels = [
        replace(panel, scale=replace(panel.scale, palette=palette)) if isinstance(panel, Coloured) else panel
        for panel in figure.panels
    ]
    return replace(figure, panels=panels)


def with_colours(figure: Figure, colours: Mapping[str, str], rename: Callable[[str], str]) -> tuple[Figure, set[str]]:
    """Colour what the legend names, by its name before or after `rename`. Give the keys that were used too."""
    used: set[str] = set()
    offered: dict[str, None] = {}

    def colour_of(*names: str) -> str | None:
        known_as = [form for name in names if name for form in (name, rename(name))]
        offered.update(dict.fromkeys(known_as[-1:]))
        keys = [name for name in known_as if name in colours]
        used.update(keys)
        return colours[keys[0]] if keys else None

    panels = [_recoloured(panel, colour_of) for panel in figure.panels]
    if used or not colours:
        return replace(figure, panels=panels), used
    if figure.scales:
        raise NotApplicableError("This figure is a map, so colours must name a colour map, such as 'viridis'.")
    first_key = next(iter(colours))
    raise NotApplicableError(
        f"colours names {first_key!r}, but this figure's colours stand for: {', '.join(offered) or 'nothing'}."
        + (suggest(first_key, offered) or " To give each model a colour, add overlay='model'.")
    )


def _recoloured(panel: Panel, colour_of: Callable[..., str | None]) -> Panel:
    def series_of(all_series: Sequence[Series]) -> list[Series]:
        colours = [colour_of(series.name, series.group) for series in all_series]
        return [painted(series, new) if new else series for series, new in zip(all_series, colours, strict=True)]

    def parts_of(parts: Sequence[Any]) -> list[Any]:
        return [replace(part, colour=colour_of(part.kind) or part.colour) for part in parts]

    if isinstance(panel, Plot | Bars | Intervals):
        return replace(panel, series=series_of(panel.series))
    if isinstance(panel, Network):
        return replace(panel, nodes=parts_of(panel.nodes), links=parts_of(panel.links))
    return panel
