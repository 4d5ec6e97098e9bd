"""A probe's directions. They are kept as a table, so that they are saved, reopened and combined like any other."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.errors import InterpError
from interp.results.tables import Tables

DIRECTIONS = "probe_directions"
_AXES = ["towards", "position", "unit", "dimension"]
_OF_ONE_PROBE = (*_AXES, "layer", "step", "direction", "mean_difference")


def directions_table(towards: list[str], **directions: np.ndarray) -> pd.DataFrame:
    """Make a row for each number of some `directions`, which are [towards, position, unit, width]."""
    _, *sizes = next(iter(directions.values())).shape
    cells = pd.MultiIndex.from_product([towards, *map(range, sizes)], names=_AXES).to_frame(index=False)
    return cells.assign(**{name: values.ravel() for name, values in directions.items()})


def directions_of(tables: Tables, column: str) -> dict[Any, Tensor]:
    """Turn a column of that table back into a tensor for each layer, in a shape that `Add` and `Project` take."""
    if DIRECTIONS not in tables:
        raise InterpError("This result has no directions. They come from interp.probe, when it is given a place.")
    table = tables[DIRECTIONS]
    # Such as `model`, `probed`, `run`, or a key of a grid.
    varying = [name for name in table if name not in _OF_ONE_PROBE and table[name].nunique() > 1]
    tensors = {}
    for (*labels, layer), rows in table.groupby([*varying, "layer"], sort=False, observed=True, dropna=False):
        shape = [rows[axis].nunique() for axis in _AXES]
        values = torch.tensor(rows[column].to_numpy(), dtype=torch.float32).view(shape)
        is_one_vector = shape[1:3] == [1, 1]
        key = (*labels, int(layer)) if labels else int(layer)
        tensors[key] = values[:, 0, 0].squeeze(0) if is_one_vector else values
    return tensors
