"""Which tokens share a symbol?"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.models.nn.sites import Site
from interp.models.nn.symbols import SymbolicAttention
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.maps import visible
from interp.plots.panels import ColourScale, Heatmap
from interp.results.catalogue import chart
from interp.results.tables import Tables

_MOST_TOKENS = 20  # in the figure


def symbol_tables(experiment: Experiment, prompts: Sequence[Prompt]) -> Tables:
    """Count, for each layer and head of the retriever, how often each symbol of the library is a token's top one."""
    if not isinstance(getattr(experiment.model.blocks[0], "symbols", None), SymbolicAttention):
        experiment.note("its symbols depend on position alone, so no tokens share one.")
        return {}
    top = torch.cat(list(experiment.map(_top_symbols, split(prompts), "symbols"))).numpy()
    tokens = np.concatenate([prompt.ids for prompt in prompts])
    occurrences = pd.DataFrame(np.ndindex(top.shape[:3]), columns=["occurrence", "layer", "symbol_head"])
    occurrences["token_id"] = tokens[occurrences.occurrence]
    occurrences["symbol"] = top[..., 0].ravel().astype(int)
    occurrences["weight"] = top[..., 1].ravel()

    by_symbol = occurrences.groupby(["layer", "symbol_head", "symbol", "token_id"])
    table = by_symbol.weight.agg(n="size", weight="mean").reset_index()
    names = {token: experiment.model.answer_label(token) for token in set(tokens.tolist())}
    n_of_token = table.groupby(["layer", "symbol_head", "token_id"]).n.transform("sum")
    return {"symbols": table.assign(token=table.token_id.map(names), share=table.n / n_of_token)}


def _top_symbols(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """Give the top symbol and its weight, [token, layer, symbol head, 2], for all the prompts' tokens in order."""
    inputs = engine.model.sites("hook_resid_pre")
    longest = max(len(prompt.ids) for prompt in prompts)

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        layers = []
        for block, site in zip(engine.model.blocks, inputs, strict=True):
            assert isinstance(block.symbols, SymbolicAttention)
            weight, symbol = block.symbols.weights(seen[site][:, :, 0]).float().max(-1)
            layers.append(torch.stack([symbol, weight], dim=-1))
        top = torch.stack(layers, dim=2)
        padding = top.new_zeros(len(rows), longest - top.shape[1], *top.shape[2:])
        return torch.cat([top, padding], dim=1)

    padded = engine.read(prompts, inputs, ("all",), reader)
    return torch.cat([top[: len(prompt.ids)] for top, prompt in zip(padded, prompts, strict=True)])


@chart("symbols", "symbols")
def draw_symbols(table: pd.DataFrame) -> Figure:
    scale = ColourScale("chance of the same symbol", 0, 1)
    panels = []
    for model, rows in table.groupby("model", sort=False):
        frequent = rows.groupby(["token_id", "token"]).n.sum().nlargest(_MOST_TOKENS).reset_index()
        labels = list(map(visible, frequent.token))
        first_middle_and_last = np.linspace(0, rows.layer.max(), 3).round().astype(int)
        for layer in dict.fromkeys(first_middle_and_last):
            of_layer = rows[rows.layer == layer]
            shares = of_layer.pivot_table("share", "token_id", ["symbol_head", "symbol"], fill_value=0)
            of_frequent = shares.loc[frequent.token_id].to_numpy()
            agreement = of_frequent @ of_frequent.T / rows.symbol_head.nunique()
            title = f"{model}\nlayer {layer}"
            panels.append(
                Heatmap(title=title, values=agreement, x_ticks=labels, y_ticks=labels, scale=scale, named="xy")
            )
    caption = (
        "For the most frequent tokens: the chance that an occurrence of each has the same top symbol, averaged over "
        "the retriever's heads."
    )
    return by_model("Shared symbols", caption, panels, note="the most frequent tokens")
