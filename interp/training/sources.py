"""From a recipe's `[data]` to its batches."""

from typing import Any

from interp.training.data import Data
from interp.training.games import GameData, game_model
from interp.training.recipe import Game, Recipe, Sorting, Text
from interp.training.rules import RuleData
from interp.training.sizes import require_memory_for_data
from interp.training.sorting import SortData, sorting_model
from interp.training.text import Mixture, TextAlone, text_model


def open_data(plan: Recipe, with_rules: bool = True) -> Data:
    """Open the data that a recipe trains on.

    `with_rules` says whether a model of text is measured on identity rules too, as a comparison's always is.
    """
    require_memory_for_data(plan, with_rules)
    source = plan.data
    if isinstance(source, Game):
        return GameData(source, plan.validation, plan.seed)
    if isinstance(source, Sorting):
        return SortData(source, plan.validation, plan.seed)
    if isinstance(source, Text):
        return Mixture(source, plan) if with_rules else TextAlone(source, plan)
    return RuleData(source, plan)


def smallest_model(plan: Recipe) -> dict[str, Any]:
    """Return the recipe's `[model]` with the least vocabulary that its data could give it, without opening the data."""
    source = plan.data
    if isinstance(source, Game):
        return game_model(plan.model)
    if isinstance(source, Sorting):
        return sorting_model(source, plan.model)
    if isinstance(source, Text):
        return text_model(source, plan.model, vocabulary=2)
    return plan.model | {"d_vocab": source.items + source.new_items + 2}
