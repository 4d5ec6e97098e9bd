"""The edits that `interp.fit` learned. They are kept as tables, so they are saved and reopened like any other."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.edits import Edit, as_edits
from interp.edits.parsing import edit_as_table
from interp.engine.fitting import Open, array_name
from interp.errors import InterpError
from interp.results.selection import grid_axes
from interp.results.tables import Tables

EDITS = "sweep_edits"
WEIGHTS = "sweep_weights"


def describe_edits(names: Sequence[str], variants: Sequence[Open]) -> pd.DataFrame:
    """Make a row for each edit of each variant, with all that is not learned of it as JSON."""
    rows = []
    for name, variant in zip(names, variants, strict=True):
        for number, edit in enumerate(variant.edits):
            settings = edit_as_table(edit)
            if number in variant.learned:
                settings[array_name(edit)] = None
            rows.append({"variant": name, "edit": number, "share": edit.share, "settings": json.dumps(settings)})
    return pd.DataFrame(rows)


def weights_table(names: Sequence[str], variants: Sequence[Open], arrays: Sequence[Sequence[Tensor]]) -> pd.DataFrame:
    """Make a row for each number that was learned. Its `row` is a direction of a basis, or a unit of a vector."""
    parts = []
    for name, variant, of_variant in zip(names, variants, arrays, strict=True):
        for number, array in zip(variant.learned, of_variant, strict=True):
            rows, dimensions = np.indices(array.shape[-2:]).reshape(2, -1)
            weights = array.flatten().double().numpy()
            columns = {"variant": name, "edit": number, "row": rows, "dimension": dimensions, "weight": weights}
            parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def learned_edits(tables: Tables, manifest: Mapping[str, Any]) -> dict[str, list[Edit]]:
    """Turn those two tables back into edits, by their variant's name."""
    if EDITS not in tables:
        raise InterpError("This result has no learned edits. They come from interp.fit.")
    described = tables[EDITS]
    labels = [key for key in ("run", "entry", "model", *grid_axes(manifest)) if key in described]
    varying = [key for key in dict.fromkeys(labels) if described[key].nunique() > 1]
    weights = dict(list(tables[WEIGHTS].groupby([*varying, "variant", "edit"], sort=False, observed=True)))

    edits: dict[str, list[Edit]] = {}
    for row in described.to_dict("records"):
        settings = json.loads(row["settings"])
        learned = weights.get(tuple(row[key] for key in (*varying, "variant", "edit")))
        if learned is not None:
            name = "value" if "value" in settings else "basis"
            settings[name] = _as_array(learned, name)
        (edit,) = as_edits(settings)
        parts = [row[key] if key in ("run", "model") else f"{key} {row[key]}" for key in varying]
        variant = ", ".join([*parts, str(row["variant"])])
        edits.setdefault(variant, []).append(edit if row["share"] == 1 else edit.partly(row["share"]))
    return edits


def _as_array(weights: pd.DataFrame, name: str) -> Tensor:
    """Give a basis [rank, width], a vector [width], or a vector for each of several units, [1, 1, unit, width]."""
    by_row = weights.pivot(index="row", columns="dimension", values="weight")
    array = torch.tensor(by_row.to_numpy(), dtype=torch.float32)  # as it was learned, whatever a file rounded
    if name == "basis":
        return array
    return array[0] if len(array) == 1 else array[None, None]
