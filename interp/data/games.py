"""Relational games, after Shanahan et al. (arXiv 1905.10307): shapes on a 3×3 grid, and a yes-or-no relation."""

import colorsys
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from interp.arguments import Seed, checked
from interp.errors import require_choice, require_count

CELL, SIDE = 12, 36  # pixels
CLASSES = ("no", "yes")
COLOURS = np.array(
    [colorsys.hsv_to_rgb(hue / 12, saturation, 1) for saturation in (1, 0.5) for hue in range(12)], dtype=np.float32
)
_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
_PATTERNS = ("AAA", "AAB", "ABA", "ABB", "ABC")


def _polyominoes(size: int) -> list[NDArray[np.bool_]]:
    """All that fit in 3×3 squares, in every orientation, pushed to the top left."""
    grids = (np.isin(np.arange(9), cells).reshape(3, 3) for cells in itertools.combinations(range(9), size))
    return [grid for grid in grids if grid[0].any() and grid[:, 0].any() and ndimage.label(grid)[1] == 1]


SHAPES = _polyominoes(5) + _polyominoes(6)
# Models train on the pentominoes, and are tested on the hexominoes.
SEEN, HELD_OUT = ([index for index, shape in enumerate(SHAPES) if shape.sum() == size] for size in (5, 6))
_MASKS = np.pad(np.kron(np.array(SHAPES), np.ones((3, 3), dtype=np.float32)), ((0, 0), (1, 2), (1, 2)))


class Thing(NamedTuple):
    shape: int
    colour: int


Scene = dict[int, Thing]  # by cell, row by row


class _Dealer:
    def __init__(self, rng: np.random.Generator, shapes: list[int]) -> None:
        self.rng, self._shapes = rng, shapes

    def thing(self) -> Thing:
        return Thing(self._shapes[self.rng.integers(len(self._shapes))], int(self.rng.integers(len(COLOURS))))

    def other(self, like: Thing, *unlike: Thing) -> Thing:
        """Equally often it shares the shape of `like`, its colour or neither, so that no one feature decides."""
        shared = [(True, False), (False, True), (False, False)][self.rng.integers(3)]
        while True:
            drawn = self.thing()
            thing = Thing(*(old if keep else new for keep, old, new in zip(shared, like, drawn, strict=True)))
            if (thing.shape == like.shape, thing.colour == like.colour) == shared and thing not in unlike:
                return thing

    def row(self, start: int) -> Callable[[str], Scene]:
        first = self.thing()
        second = self.other(first)
        things = dict(zip("ABC", (first, second, self.other(first, second)), strict=True))
        return lambda pattern: {start + column: things[letter] for column, letter in enumerate(pattern)}


def _same(deal: _Dealer) -> tuple[Scene, Scene]:
    (first, second), thing = deal.rng.choice(9, 2, replace=False).tolist(), deal.thing()
    return {first: thing, second: deal.other(thing)}, {first: thing, second: thing}


def _between(deal: _Dealer) -> tuple[Scene, Scene]:
    """Three in a line: are the outer two the same?"""
    start, middle, end = _LINES[deal.rng.integers(len(_LINES))][:: deal.rng.choice([-1, 1])]
    outer = deal.thing()
    yes = {start: outer, middle: deal.other(outer), end: outer}
    return yes | {end: deal.other(outer, yes[middle])}, yes


def _occurs(deal: _Dealer, exactly: bool = False) -> tuple[Scene, Scene]:
    """Is the thing in the top row among the bottom row's? With `exactly`: once, and do the other two differ?"""
    thing, (match, first, second) = deal.thing(), (6 + deal.rng.permutation(3)).tolist()
    yes = {int(deal.rng.integers(3)): thing, match: thing, first: deal.other(thing)}
    yes[second] = deal.other(thing, yes[first])
    changes = [{match: deal.other(thing, yes[first], yes[second])}, {first: thing}, {first: yes[second]}]
    return yes | changes[deal.rng.integers(3) if exactly else 0], yes


def _match_pattern(deal: _Dealer) -> tuple[Scene, Scene]:
    """Do the top and bottom rows repeat in the same way?"""
    pattern, other = deal.rng.choice(_PATTERNS, 2, replace=False)
    top, bottom = deal.row(0)(pattern), deal.row(6)
    return top | bottom(other), top | bottom(pattern)


GAMES: dict[str, Callable[[_Dealer], tuple[Scene, Scene]]] = {
    "same": _same,
    "occurs": _occurs,
    "xoccurs": lambda deal: _occurs(deal, exactly=True),
    "between": _between,
    "match-pattern": _match_pattern,
}


def draw_pair(game: str, rng: np.random.Generator, held_out: bool) -> tuple[Scene, Scene]:
    """A scene whose answer is no, and one whose answer is yes, which differ in one thing or, for patterns, one row."""
    return GAMES[game](_Dealer(rng, HELD_OUT if held_out else SEEN))


def render(scene: Scene) -> NDArray[np.float32]:
    """[channel, height, width], from 0 to 1, on black."""
    cells = np.zeros((9, 3, CELL, CELL), dtype=np.float32)
    for cell, thing in scene.items():
        cells[cell] = COLOURS[thing.colour][:, None, None] * _MASKS[thing.shape]
    return cells.reshape(3, 3, 3, CELL, CELL).transpose(2, 0, 3, 1, 4).reshape(3, SIDE, SIDE)


def describe(scene: Scene) -> str:
    """Row by row: `s` is the shape's number, and `c` the colour's."""
    words = [f"s{scene[cell].shape}c{scene[cell].colour}" if cell in scene else "." for cell in range(9)]
    return " / ".join(" ".join(words[start : start + 3]) for start in (0, 3, 6))


@checked
def game_pairs(
    game: str, pairs: int = 1, *, held_out: bool = True, seed: Seed = 0
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Images [pair, channel, height, width] whose answer is no, and their nearest likenesses whose answer is yes.

    Args:
        game: `same`, `occurs`, `xoccurs`, `between` or `match-pattern`.
        pairs: How many.
        held_out: Use the shapes that training never shows.
        seed: The same seed gives the same images.

    Returns:
        The images whose answer is no, and those whose answer is yes.

    Example:
        >>> import interp
        >>> no, yes = interp.game_pairs("same", pairs=2)
        >>> yes.shape
        (2, 3, 36, 36)
    """
    require_choice("game", game, GAMES)
    require_count("pairs", pairs, most=100_000)
    rng = np.random.default_rng(seed)
    no, yes = zip(*(map(render, draw_pair(game, rng, held_out)) for _ in range(pairs)), strict=True)
    return np.stack(no), np.stack(yes)
