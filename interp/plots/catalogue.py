"""Which figures a set of tables gives."""

import re
from collections.abc import Mapping

import pandas as pd

from interp.plots import behaviour, heads, interventions
from interp.plots.figure import Figure


def figures_of(tables: Mapping[str, pd.DataFrame]) -> dict[str, Figure]:
    """Figures by a name that can serve as a file's, the main one first."""
    figures = {}
    if (table := tables.get("behaviour")) is not None:
        if table.groupby("model").shots.nunique().max() > 1:
            figures["accuracy"] = behaviour.accuracy_by_shots(table.dropna(subset="shots"))
        figures["outcomes"] = behaviour.outcomes(table)
    if (table := tables.get("mediation")) is not None and len(table):
        figures["mediation"] = heads.mediation(table)
        if table.model.nunique() > 1:  # and each on a colour scale of its own
            for model, rows in table.groupby("model", sort=False):
                name = f"mediation-{re.sub(r'[^A-Za-z0-9]+', '-', model).strip('-')[-60:]}"
                while name in figures:
                    name += "_"
                figures[name] = heads.mediation(rows)
    if (table := tables.get("routing")) is not None:
        figures["routing"] = heads.routing_against_contribution(table)
    if (table := tables.get("interventions")) is not None:
        modes = set(table["mode"])
        if "scale" in modes:
            figures["dose-response"] = interventions.dose_response(table)
        if modes - {"scale", "none"}:
            figures["ablation"] = interventions.ablation(table)
    return figures
