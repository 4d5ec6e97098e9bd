"""Relational games, after Shanahan et al. (arXiv 1905.10307): shapes on a 3×3 grid, and a yes-or-no relation."""

import colorsys
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # which imports each of its parts on first use
from numpy.typing import NDArray

from interp.arguments import Seed, checked
from interp.errors import require_choice, require_count

CELL = 12  # pixels
SIDE = 3 * CELL
CLASSES = ("no", "yes")
COLOURS = np.array(
    [colorsys.hsv_to_rgb(hue / 12, saturation, 1) for saturation in (1, 0.5) for hue in range(12)], dtype=np.float32
)
_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
_PATTERNS = ("AAA", "AAB", "ABA", "ABB", "ABC")
_BOTTOM_ROW = 6  # its first cell
_SHARED_FEATURES = ((True, False), (False, True), (False, False))  # whether two things share a shape, and a colour


def _polyominoes(size: int) -> list[NDArray[np.bool_]]:
    """Return every connected shape of `size` squares that fits in 3×3, in every orientation, pushed to the top left."""
    shapes = []
    for squares in itertools.combinations(range(9), size):
        grid = np.isin(np.arange(9), squares).reshape(3, 3)
        is_at_top_left = grid[0].any() and grid[:, 0].any()
        if is_at_top_left and scipy.ndimage.label(grid)[1] == 1:  # which counts its connected parts
            shapes.append(grid)
    return shapes


SHAPES = _polyominoes(5) + _polyominoes(6)
# Models train on the pentominoes, and are tested on the hexominoes.
SEEN = [index for index, shape in enumerate(SHAPES) if shape.sum() == 5]
HELD_OUT = [index for index, shape in enumerate(SHAPES) if shape.sum() == 6]
_ENLARGED = np.kron(np.array(SHAPES), np.ones((3, 3), dtype=np.float32))  # a square is 3×3 pixels
_MASKS = np.pad(_ENLARGED, ((0, 0), (1, 2), (1, 2)))  # [shape, CELL, CELL]


class Thing(NamedTuple):
    shape: int
    colour: int


Scene = dict[int, Thing]  # by cell, row by row


class _Dealer:
    """Draws the things of a scene. Each game takes one, and returns a scene whose answer is no and one for yes."""

    def __init__(self, rng: np.random.Generator, shapes: list[int]) -> None:
        self.rng = rng
        self._shapes = shapes

    def thing(self) -> Thing:
        shape = self._shapes[self.rng.integers(len(self._shapes))]
        colour = int(self.rng.integers(len(COLOURS)))
        return Thing(shape, colour)

    def other(self, like: Thing, *unlike: Thing) -> Thing:
        """Draw a thing that differs from all of these.

        Equally often it shares the shape of `like`, its colour or neither, so that no one feature decides the answer.
        """
        same_shape, same_colour = _SHARED_FEATURES[self.rng.integers(3)]
        while True:
            drawn = self.thing()
            shape = like.shape if same_shape else drawn.shape
            colour = like.colour if same_colour else drawn.colour
            thing = Thing(shape, colour)
            shares_as_meant = (shape == like.shape) == same_shape and (colour == like.colour) == same_colour
            if shares_as_meant and thing not in unlike:
                return thing

    def things_by_letter(self) -> dict[str, Thing]:
        """Draw a different thing for each letter of a pattern."""
        first = self.thing()
        second = self.other(first)
        third = self.other(first, second)
        return {"A": first, "B": second, "C": third}


def _same(deal: _Dealer) -> tuple[Scene, Scene]:
    """Ask whether two things are the same."""
    first_cell, second_cell = deal.rng.choice(9, 2, replace=False).tolist()
    thing = deal.thing()
    no = {first_cell: thing, second_cell: deal.other(thing)}
    yes = {first_cell: thing, second_cell: thing}
    return no, yes


def _between(deal: _Dealer) -> tuple[Scene, Scene]:
    """Ask whether the outer two of three things in a line are the same."""
    line = _LINES[deal.rng.integers(len(_LINES))]
    direction = deal.rng.choice([-1, 1])
    start, middle, end = line[::direction]
    outer = deal.thing()
    inner = deal.other(outer)
    yes = {start: outer, middle: inner, end: outer}
    no = yes | {end: deal.other(outer, inner)}
    return no, yes


def _occurs(deal: _Dealer, exactly: bool = False) -> tuple[Scene, Scene]:
    """Ask whether the thing in the top row is in the bottom row too.

    With `exactly`, it must be there just once, and the other two must differ.
    """
    thing = deal.thing()
    match_cell, first_cell, second_cell = (_BOTTOM_ROW + deal.rng.permutation(3)).tolist()
    top_cell = int(deal.rng.integers(3))
    first_other = deal.other(thing)
    second_other = deal.other(thing, first_other)
    yes = {top_cell: thing, match_cell: thing, first_cell: first_other, second_cell: second_other}

    absent = {match_cell: deal.other(thing, first_other, second_other)}
    twice = {first_cell: thing}
    others_alike = {first_cell: second_other}
    change = (absent, twice, others_alike)[deal.rng.integers(3)] if exactly else absent
    return yes | change, yes


def _match_pattern(deal: _Dealer) -> tuple[Scene, Scene]:
    """Ask whether the top and bottom rows repeat in the same way."""
    pattern, other_pattern = deal.rng.choice(_PATTERNS, 2, replace=False)
    top = _row(0, pattern, deal.things_by_letter())
    bottom_things = deal.things_by_letter()
    no = top | _row(_BOTTOM_ROW, other_pattern, bottom_things)
    yes = top | _row(_BOTTOM_ROW, pattern, bottom_things)
    return no, yes


def _row(first_cell: int, pattern: str, things: dict[str, Thing]) -> Scene:
    return {first_cell + column: things[letter] for column, letter in enumerate(pattern)}


GAMES: dict[str, Callable[[_Dealer], tuple[Scene, Scene]]] = {
    "same": _same,
    "occurs": _occurs,
    "xoccurs": lambda deal: _occurs(deal, exactly=True),
    "between": _between,
    "match-pattern": _match_pattern,
}


def draw_pair(game: str, rng: np.random.Generator, held_out: bool) -> tuple[Scene, Scene]:
    """Draw a scene whose answer is no and one whose answer is yes. They differ in one thing, or in one row."""
    dealer = _Dealer(rng, HELD_OUT if held_out else SEEN)
    return GAMES[game](dealer)


def render(scene: Scene) -> NDArray[np.float32]:
    """Return the scene as an image [channel, height, width], with values from 0 to 1, on black."""
    cells = np.zeros((9, 3, CELL, CELL), dtype=np.float32)
    for cell, thing in scene.items():
        cells[cell] = COLOURS[thing.colour][:, None, None] * _MASKS[thing.shape]
    grid = cells.reshape(3, 3, 3, CELL, CELL)  # [row, column, channel, y, x]
    return grid.transpose(2, 0, 3, 1, 4).reshape(3, SIDE, SIDE)


def describe(scene: Scene) -> str:
    """Write the scene row by row, with the shape's number after `s` and the colour's after `c`."""
    words = [f"s{scene[cell].shape}c{scene[cell].colour}" if cell in scene else "." for cell in range(9)]
    return " / ".join(" ".join(words[start : start + 3]) for start in (0, 3, 6))


@checked
def game_pairs(
    game: str, pairs: int = 1, *, held_out: bool = True, seed: Seed = 0
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Draw pairs of images for a relational game, which differ little and have opposite answers.

    Args:
        game: `same`, `occurs`, `xoccurs`, `between` or `match-pattern`.
        pairs: How many pairs to draw.
        held_out: Use the shapes that training never shows.
        seed: The same seed gives the same images.

    Returns:
        The images whose answer is no, and those whose answer is yes. Both are [pair, channel, height, width].

    Example:
        >>> import interp
        >>> no, yes = interp.game_pairs("same", pairs=2)
        >>> yes.shape
        (2, 3, 36, 36)
    """
    require_choice("game", game, GAMES)
    require_count("pairs", pairs, most=100_000)
    rng = np.random.default_rng(seed)
    no_images = []
    yes_images = []
    for _ in range(pairs):
        no, yes = draw_pair(game, rng, held_out)
        no_images.append(render(no))
        yes_images.append(render(yes))
    return np.stack(no_images), np.stack(yes_images)
