"""From a recipe's `[data]` to its batches."""

from collections.abc import Callable
from typing import Any

from interp.training.data import Data
from interp.training.games import GameData
from interp.training.recipe import Game, Recipe, Rules, Sorting, Text, Validation
from interp.training.rules import RuleData
from interp.training.sorting import SortData
from interp.training.text import Mixture

_KINDS: dict[type, Callable[[Any, Validation, int], Data]] = {
    Rules: RuleData,
    Text: Mixture,
    Game: GameData,
    Sorting: SortData,
}


def open_data(plan: Recipe) -> Data:
    return _KINDS[type(plan.data)](plan.data, plan.validation, plan.seed)
