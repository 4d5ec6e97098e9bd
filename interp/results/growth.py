"""Drawing more prompts from a task, where those that were asked for give a leading estimate no interval."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from interp.data.prompts import POOLED
from interp.data.sources import Draws
from interp.engine.experiment import Experiment
from interp.errors import InterpError
from interp.plots.estimates import estimated_column
from interp.results.tables import Tables
from interp.stats.intervals import ABSENT, NO_INTERVAL

_STEP = 4  # twice as many seldom changes which prompts carry an effect
_LEADING = 0.25  # of the largest estimate. Some small one always lacks an interval, and is not worth the time


def with_enough_prompts(experiment: Experiment, analyse: Callable[[Experiment], Tables]) -> Tables:
    """The tables are just those that asking for the larger number would give."""
    earlier, draws = list(experiment.notes), Draws()
    tables = analyse(replace(experiment, draws=draws))
    most = experiment.options.max_growth or (1 if draws.are_costly else _STEP)
    while draws.were_made and not draws.are_fixed and draws.growth < most and _lacks(tables):
        draws, noted = Draws(min(_STEP * draws.growth, most)), list(experiment.notes)
        experiment.notes[:] = earlier
        try:
            tables = analyse(replace(experiment, draws=draws))
        except InterpError as error:  # such as a limit that the larger number passes
            experiment.notes[:] = noted
            experiment.note(f"no more prompts could be drawn for the estimates that lack an interval. {error}")
            return tables
    if draws.growth > 1:
        experiment.note(
            f"{draws.growth} times as many prompts were drawn as were asked for, since those gave a leading estimate "
            "no interval. max_growth sets the most, and 1 keeps to the number asked for."
        )
    return tables


def _lacks(tables: Tables) -> bool:
    table = next(iter(tables.values()))
    if (column := estimated_column(table)) is None or (reasons := f"{column}_{NO_INTERVAL}") not in table:
        return False
    rows = table[table.rule == POOLED] if "rule" in table else table
    sizes = rows[column].abs()
    largest = sizes.groupby([pd.Series(0, rows.index), *(rows[key] for key in rows.filter(["metric", "stage"]))])
    return bool((~rows[reasons].isin(["", ABSENT]) & (sizes >= _LEADING * largest.transform("max"))).any())
