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
    """For each layer and head of the retriever: how often each token's top symbol is each entry of the library."""
    if not isinstance(getattr(experiment.model.blocks[0], "symbols", None), SymbolicAttention):
        experiment.note("its symbols depend on position alone, so no tokens share one.")
        return {}
    chosen = torch.cat(list(experiment.map(_top_symbols, split(prompts), "symbols"))).numpy()
    tokens = np.concatenate([prompt.ids for prompt in prompts])
    occurrences = pd.DataFrame(np.ndindex(chosen.shape[:3]), columns=["token_id", "layer", "symbol_head"])
    occurrences = occurrences.assign(
        token_id=tokens[occurrences.token_id], symbol=chosen[..., 0].ravel().astype(int), weight=chosen[..., 1].ravel()
    )
    table = (
        occurrences.groupby(["layer", "symbol_head", "symbol", "token_id"])
        .weight.agg(n="size", weight="mean")
        .reset_index()
    )
    names = {token: experiment.model.answer_label(token) for token in set(tokens.tolist())}
    share = table.n / table.groupby(["layer", "symbol_head", "token_id"]).n.transform("sum")
    return {"symbols": table.assign(token=table.token_id.map(names), share=share)}


def _top_symbols(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """The top symbol and its weight, [token, layer, symbol head, 2], for all the prompts' tokens in order."""
    inputs, longest = engine.model.sites("hook_resid_pre"), max(len(prompt.ids) for prompt in prompts)

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        layers = []
        for block, site in zip(engine.model.blocks, inputs, strict=True):
            assert isinstance(block.symbols, SymbolicAttention)
            weight, symbol = block.symbols.weights(seen[site][:, :, 0]).float().max(-1)
            layers.append(torch.stack([symbol, weight], dim=-1))
        stacked = torch.stack(layers, dim=2)
        return torch.cat([stacked, stacked.new_zeros(len(rows), longest - stacked.shape[1], *stacked.shape[2:])], dim=1)

    padded = engine.read(prompts, inputs, ("all",), reader)
    return torch.cat([each[: len(prompt.ids)] for each, prompt in zip(padded, prompts, strict=True)])


@chart("symbols", "symbols")
def draw_symbols(table: pd.DataFrame) -> Figure:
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
