"""Figures of patches, paths, signatures and relations: a value for each unit of each layer."""

import numpy as np
import pandas as pd

from interp.plots.behaviour import counts
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import (
    effect_scale,
    how_it_is_tested,
    layer_map,
    significance_marks,
    stage_title,
    what_is_measured,
    what_is_shown,
)
from interp.plots.maps import visible
from interp.plots.panels import ColourScale, Heatmap
from interp.plots.wording import words

_SITES = {"resid": "layer input", "attn": "attention output", "mlp": "MLP output"}
_SIGNATURES = ("attention_abstraction", "attention_induction", "attention_retrieval", "prefix_matching")
_RELATIONS = ("symmetry", "same_different", "attention_correlation")
_MOST_TOKENS = 20


def patching(table: pd.DataFrame, column: str | None = None) -> Figure:
    """For patches at any site, or along paths."""
    column, scale = effect_scale(table, column)
    by, panels = "to" if "to" in table else "site", []
    for (model, _, where), rows in table.groupby(["model", "stage", by], sort=False):
        unit = _unit(rows)
        title = f"{model}\n{'to the ' if by == 'to' else ''}{_SITES.get(where, where)}; {stage_title(rows, table)}"
        panels.append(layer_map(rows, column, title, scale, unit, significance_marks(rows, unit)))
    what = "one head's output, along its direct paths alone," if by == "to" else "one cell's activations"
    caption = (
        f"The effect is the mean change in {what_is_measured(table)} with {what} from the donor prompt "
        f"(n = {counts(table.n)} pairs). {what_is_shown(column)}{how_it_is_tested(table)}"
    )
    columns = 1 if "position" in table else None
    return by_model("Path patching" if by == "to" else "Patching", caption, panels, columns)


def one_column(table: pd.DataFrame, column: str) -> Figure:
    """Any column of a table that has a row for each head or relation."""
    _, scale = effect_scale(table, column)
    panels = [
        layer_map(rows, column, "\n".join(names), scale, _unit(rows))
        for names, rows in table.groupby(list(table.filter(["model", "site"])), sort=False)
    ]
    name = words(column)
    return by_model(name[0].upper() + name[1:], f"n = {counts(table.n)} prompts.", panels)


def _unit(rows: pd.DataFrame) -> str:
    return next(name for name in ("position", "relation", "head") if name in rows and rows[name].notna().all())


def signatures(table: pd.DataFrame) -> Figure:
    scale = ColourScale("attention", 0, 1)
    panels = [
        layer_map(rows, column, f"{model}\n{words(column)}", scale)
        for model, rows in table.groupby("model", sort=False)
        for column in _SIGNATURES
    ]
    caption = (
        "The first three are the marks of abstraction, induction and retrieval heads. Prefix matching is attention, "
        "in a repeated random sequence, to the token after the current one's earlier copy. Means over "
        f"{counts(table.n)} prompts."
    )
    return Figure("Attention signatures", caption, panels, 4)


def similarity(table: pd.DataFrame) -> Figure:
    scale, panels = ColourScale("correlation", -1, 1), []
    for model, of_model in table.groupby("model", sort=False):
        for column, text in (("rsa_variable", "same variable"), ("rsa_token", "same token")):
            for site, rows in of_model.groupby("site", sort=False):
                unit = "relation" if site == "relations" else "head"
                panels.append(layer_map(rows, column, f"{model}: {text}\n{site}", scale, unit))
    sites = table.groupby("model").site.nunique()
    caption = (
        "How the cosine between two prompts' activations correlates with their having the same rule, or the same "
        f"answer token, over {counts(table.n)} prompts. Blank cells do not vary between prompts."
    )
    return Figure("Representational similarity", caption, panels, int(sites.max()) if sites.nunique() == 1 else 4)


def relations(table: pd.DataFrame) -> Figure:
    scale = ColourScale("score", -1, 1)
    panels = [
        layer_map(rows, column, f"{model}\n{words(column)}", scale, "relation")
        for model, rows in table.groupby("model", sort=False)
        for column in _RELATIONS
    ]
    caption = (
        "Symmetry is the correlation of r(i, j) with r(j, i). Same above different is 1 if every pair of equal "
        "words scores above every pair of unequal ones, and −1 if below. Likeness is the correlation with the "
        "scores of the most similar relational head, on the prompts that did not choose it. "
        f"n = {counts(table.n)} prompts in all."
    )
    return Figure("Relations", caption, panels, 3 if table.relation.max() < 16 else 1)


def shared_symbols(table: pd.DataFrame) -> Figure:
    panels = []
    for model, rows in table.groupby("model", sort=False):
        frequent = rows.groupby(["token_id", "token"]).n.sum().nlargest(_MOST_TOKENS).reset_index()
        labels = list(map(visible, frequent.token))
        for layer in dict.fromkeys(np.linspace(0, rows.layer.max(), 3).round().astype(int)):
            shares = rows[rows.layer == layer].pivot_table("share", "token_id", ["symbol_head", "symbol"], fill_value=0)
            chosen = shares.loc[frequent.token_id].to_numpy()
            agreement = chosen @ chosen.T / rows.symbol_head.nunique()
            title, scale = f"{model}\nlayer {layer}", ColourScale("chance of the same symbol", 0, 1)
            panels.append(
                Heatmap(title=title, values=agreement, x_ticks=labels, y_ticks=labels, scale=scale, named="xy")
            )
    caption = (
        "For the most frequent tokens: the chance that an occurrence of each has the same top symbol, averaged over "
        "the retriever's heads."
    )
    return by_model("Shared symbols", caption, panels)
