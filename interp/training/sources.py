"""From a recipe's `[data]` to its batches."""

from interp.training.data import Data
from interp.training.games import GameData
from interp.training.recipe import Game, Recipe, Rules, Text
from interp.training.rules import RuleData
from interp.training.sorting import SortData
from interp.training.text import Mixture


def open_data(plan: Recipe) -> Data:
    source, check = plan.data, plan.validation
    if isinstance(source, Rules):
        return Mixture(source, plan) if isinstance(source, Text) else RuleData(source, plan)
    return GameData(source, check, plan.seed) if isinstance(source, Game) else SortData(source, check, plan.seed)
