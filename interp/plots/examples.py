"""The contexts that `top_examples` found, as coloured text."""

import numpy as np
import pandas as pd

from interp.plots.figure import Figure
from interp.plots.maps import visible
from interp.plots.panels import ColourScale, Text


def contexts(table: pd.DataFrame) -> Figure:
    values = table.value.to_numpy(dtype=float)
    scale, panels = ColourScale.fitted("value", [values], signed=bool((values < 0).any())), []
    for (model, site, layer, unit), rows in table.groupby(["model", "site", "layer", "unit"], sort=False):
        # Where a key is far from its query, the tokens between them are left out.
        gaps = rows[rows.groupby("rank").position.diff() > 1].assign(token="…", value=np.nan, chosen=False)
        shown = pd.concat([gaps, rows]).sort_index(kind="stable")
        panels.append(
            Text(
                title=f"{model}\n{site}, layer {layer}, unit {unit}",
                tokens=list(map(visible, shown.token)),
                values=shown.value.to_numpy(dtype=float),
                breaks=np.flatnonzero(np.diff(shown["rank"])).tolist(),
                focus=np.flatnonzero(shown.chosen).tolist(),
                scale=scale,
            )
        )
    caption = (
        "One example a line, the strongest first, with its token outlined. For a relation or a pattern, that is the "
        "query, and the colours are its values for each key."
    )
    return Figure("Top examples", caption, panels, 1)
