"""Refusing a sweep that is too large from counts, since tokenizing its prompts can take minutes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from interp import limits
from interp.analyses.pairs import find_pairs
from interp.analyses.sweeps.axes import Entry, count_variants, is_over_all_features, with_active_features
from interp.data.columns import Data, Renaming, as_table
from interp.data.dataset import Dataset
from interp.data.tables import preview_table
from interp.edits import At, Each
from interp.engine.experiment import Experiment
from interp.engine.sweep import require_room
from interp.errors import InterpError
from interp.models.model import HookedModel

_FIRST_ROWS = 16


def require_size(n_variants: int, n_rows: int = 1, n_metrics: int = 1) -> None:
    """Refuse a sweep with more variants, or more values, than the limits allow."""
    if n_variants > limits.VARIANTS:
        raise InterpError(
            f"There are {n_variants:,} variants, above the limit of {limits.VARIANTS:,}. Run them in parts."
        )
    require_room(n_rows, n_variants, n_metrics)


def require_size_of_list(
    n_variants: int, n_metrics: int, data: Data | None, columns: Renaming | None, count: int
) -> None:
    """Refuse a long list of variants before they are named. Without `data`, there are at least `count` rows."""
    require_size(n_variants)
    if _might_be_too_many(n_variants * n_metrics):
        n_rows = count if data is None else preview_table(as_table(data), columns, 0)[1]
        require_size(n_variants, n_rows, n_metrics)


def require_size_early(
    experiment: Experiment, entries: Sequence[Entry], n_metrics: int, stage: str | None, shots: int, count: int
) -> None:
    """Refuse by the first rows, which say how many positions there are and how many features at least are active.

    `count` is the number of pairs of the `stage` or, without one, the number of prompts for each rule.
    """
    model = experiment.model
    n_variants = count_variants(model, entries)
    require_size(n_variants)
    grids = [entry.edits for entry in entries if isinstance(entry.edits, Each)]
    has_position_axis = any("position" in grid.axes for grid in grids)
    most_features = max((_count_features(model, grid) for grid in grids), default=1)
    if not has_position_axis and not _might_be_too_many(n_variants * most_features * n_metrics):
        return

    # It keeps nothing and shows no progress, so that the run itself is the same with this check as without.
    pilot = replace(Experiment.alone(model), options=experiment.options, samplers=experiment.samplers)
    first_rows, n_rows = _preview(experiment, pilot, stage, shots, count)
    if first_rows is not None:
        n_variants = count_variants(model, entries, first_rows)
        if most_features > 1 and n_variants * most_features * n_metrics * n_rows > limits.VALUES:
            with suppress(InterpError):  # later rows may have active features where these have none
                n_variants = count_variants(model, with_active_features(pilot, entries, first_rows), first_rows)
    require_size(n_variants, n_rows, n_metrics)


def _might_be_too_many(values_a_row: int) -> bool:
    return values_a_row * limits.ROWS > limits.VALUES


def _count_features(model: HookedModel, grid: Each) -> int:
    """Return the most that choosing the active features can multiply this grid's variants by."""
    if not is_over_all_features(model, grid):
        return 1
    _, features = model.find_site(cast(At, grid.edit.at).site)
    return len(features)


def _preview(
    experiment: Experiment, pilot: Experiment, stage: str | None, shots: int, count: int
) -> tuple[Dataset | None, int]:
    """Return the first rows of the sweep's data, if they can be read alone, and the number of all its rows."""
    if experiment.table is not None:
        first_rows, n_rows = preview_table(experiment.table, experiment.columns, _FIRST_ROWS)
        try:
            return replace(pilot, table=first_rows, columns=experiment.columns).dataset(shots, count), n_rows
        except InterpError:  # the other rows may settle what these leave unclear. If not, reading them says so
            return None, n_rows
    n_drawn = min(count, _FIRST_ROWS)
    if stage is not None:
        return find_pairs(pilot, stage, shots, n_drawn, unfiltered=True), count
    prompts = pilot.dataset(shots, n_drawn)
    return prompts, count * len(prompts) // n_drawn
