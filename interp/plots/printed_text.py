"""Measuring and wrapping the text of a printed figure. Lengths are in inches, and the sizes of fonts in points."""

import functools
import textwrap
from typing import Any

import matplotlib as mpl
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # users' text stays text
POINTS_PER_INCH = 72


def font_size(kind: str = "font.size") -> float:
    """Look up one of Matplotlib's current font sizes."""
    return FontProperties(size=mpl.rcParams[kind]).get_size_in_points()  # type: ignore[index]


def text_width(text: str, size: float) -> float:
    """Measure a text's longest line."""
    line_widths = [sum(map(_character_width, line)) for line in text.split("\n")]
    return max(line_widths) * size / POINTS_PER_INCH


@functools.cache
def _character_width(character: str) -> float:
    """Measure a character, as a share of the font's size. It goes between two bars, since a space alone has no ink."""
    font = FontProperties(family="DejaVu Sans", size=100)
    with_character, _, _ = text_to_path.get_text_width_height_descent(f"|{character}|", font, False)
    bars_alone, _, _ = text_to_path.get_text_width_height_descent("||", font, False)
    return (with_character - bars_alone) / 100


def wrap(text: str, inches: float, size: float) -> str:
    """Break a text into lines that fit."""
    return "\n".join(_wrap_line(line, inches, size) for line in text.split("\n"))


def _wrap_line(line: str, inches: float, size: float) -> str:
    width = text_width(line, size)
    if width <= inches:
        return line
    glued = line.replace(" = ", "\0=\0")  # an equation, such as n = 32, stays on one line
    most_characters = int(1.3 * len(line) * inches / width)
    for characters in range(most_characters, 3, -1):
        wrapped = textwrap.fill(glued, characters).replace("\0", " ")
        if text_width(wrapped, size) <= inches:
            return wrapped
    return line
