"""Figures of oversmoothing."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from interp.plots.behaviour import counts, styles_of
from interp.plots.figure import Figure
from interp.plots.panels import Plot, Series


def smoothing(tables: Mapping[str, pd.DataFrame]) -> Figure:
    layers, styles = tables["smoothing"], styles_of(tables["smoothing"].model)

    def lines(table: pd.DataFrame, x: str, y: str) -> list[Series]:
        return [
            Series(name, rows[x], rows[y], styles[name][0], rows[f"{y}_low"], rows[f"{y}_high"], "none", "solid", True)
            if len(rows) > 1
            else Series(name, rows[x], rows[y], styles[name][0], rows[f"{y}_low"], rows[f"{y}_high"])
            for name, rows in table.groupby("model", sort=False)
        ]

    response, spectrum = (
        table[table.layer == table.groupby("model").layer.transform("max")]
        for table in (tables["smoothing_response"], tables["smoothing_spectrum"])
    )
    ticks = np.unique(np.linspace(0, layers.layer.max(), 5).round()).tolist()
    panels = [
        Plot(x_label="layer", y_label="token similarity", series=lines(layers, "layer", "similarity"), x_ticks=ticks),
        Plot(title="last layer", x_label="cycles a token", y_label="gain", series=lines(response, "frequency", "gain")),
        Plot(title="last layer", x_label="rank", y_label="singular value", series=lines(spectrum, "rank", "value")),
    ]
    caption = (
        "Oversmoothing shows as high cosines between tokens, attention that damps all but frequency zero, and singular "
        f"values that fall steeply from the largest. Bands are 95% intervals; n = {counts(layers.n)} prompts."
    )
    return Figure("Oversmoothing", caption, panels, 3)
