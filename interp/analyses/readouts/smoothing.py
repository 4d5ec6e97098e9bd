"""Do a model's tokens grow alike with depth? Diagnostics of oversmoothing, after Wang et al. (arXiv 2203.05962)."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from interp import stats
from interp.arguments import Count, Shots
from interp.data.columns import Data, Renaming
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.errors import NotApplicableError
from interp.models.nn.sites import Site
from interp.plots.figure import Figure
from interp.plots.panels import Plot, Series
from interp.plots.series import counts, curve, styles_of
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.tables import Tables

_FREQUENCIES = np.arange(9) / 16  # cycles a token
_MOST_RANKS = 32


@analysis(
    tables={"smoothing": "layer", "smoothing_response": "layer frequency", "smoothing_spectrum": "layer rank"},
    printed=Printed("model layer n similarity"),
)
def smoothing(
    model: Models,
    *,
    text: str | Sequence[str] | None = None,
    shots: Shots = 4,
    prompts: Count = 50,
    data: Data | None = None,
    columns: Renaming | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Measure oversmoothing in each layer: how alike the tokens are, and how attention filters them.

    Args:
        text: Texts to measure on, in place of the task's prompts. Intervals need several.

    Returns:
        `smoothing`: the mean cosine `similarity` between tokens. `smoothing_response`: the `gain` of attention at each
        frequency. `smoothing_spectrum`: the features' singular values, as shares of the largest.

    Example:
        >>> import interp
        >>> interp.smoothing("transformer-tiny", prompts=4).table.layer.tolist()
        [0, 1, 2]
    """

    def analyse(experiment: Experiment) -> Tables:
        given = experiment.dataset(shots, prompts)
        sets = given.clusters
        ranks = min(_MOST_RANKS, experiment.model.cfg.d_model, *(len(prompt.tokens) for prompt in given))
        if ranks < 2 or experiment.model.stack == "cross":
            raise NotApplicableError("Smoothing needs prompts of two positions or more, and attention among them.")
        measured = experiment.rows(partial(_measure, ranks=ranks), given, "smoothing").double().numpy()
        gains, similarity, values = np.split(measured, [len(_FREQUENCIES), -ranks], axis=2)

        def table(name: str, numbers: stats.Array, bounds: stats.Bounds, **axis: Sequence[float]) -> pd.DataFrame:
            return pd.DataFrame(
                {"layer": layer, **{key: ticks[index] for key, ticks in axis.items()}, "n": len(sets)}
                | stats.mean(numbers[:, layer, index], sets, bounds).columns(name)
                for layer, index in np.ndindex(numbers.shape[1:])
            )

        return {
            "smoothing": table("similarity", similarity, (-1, 1)),
            "smoothing_response": table("gain", gains, (0, np.inf), frequency=_FREQUENCIES.tolist()),
            "smoothing_spectrum": table("value", values, (0, np.inf), rank=range(1, ranks + 1)),
        }

    return run_analysis(analyse)


def _measure(engine: Engine, prompts: Sequence[Prompt], ranks: int) -> Tensor:
    """[prompt, layer, measure]: the gains, the similarity, and the singular values."""
    model = engine.model
    layers = list(zip(model.sites(model.mixing), model.sites("hook_resid_post"), strict=True))

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        parts = [(_gains(seen[mixing]), _features(seen[out][:, :, 0], ranks)) for mixing, out in layers]
        return torch.stack([torch.cat(each, dim=1) for each in parts], dim=1)

    return engine.read(prompts, [site for layer in layers for site in layer], ("all",), reader)


def _features(residual: Tensor, ranks: int) -> Tensor:
    """Tokens are given unit length, or GPT-2's very long first one would decide the singular values alone."""
    unit, length = F.normalize(residual.cpu().double(), dim=-1), residual.shape[1]
    similarity = (unit.sum(1).square().sum(-1) - unit.square().sum((1, 2))) / (length * (length - 1))
    # The decomposition would raise on NaN. The similarity keeps it, for the engine to report.
    values = torch.linalg.svdvals(unit.nan_to_num())[:, :ranks]
    return torch.column_stack([similarity, values / values[:, :1]])


def _gains(mixing: Tensor) -> Tensor:
    """The amplitude at each frequency that the heads [prompt, query, head, key] give white noise. Identity gives 1."""
    gains = torch.fft.rfft(mixing.cpu(), dim=1, norm="ortho").abs().square().sum(-1).sqrt().mean(-1).double().numpy()
    own = np.fft.rfftfreq(mixing.shape[1])
    # Frequency zero is kept apart, so that its peak does not leak into the others.
    return torch.tensor([[each[0], *np.interp(_FREQUENCIES[1:], own[1:], each[1:])] for each in gains])


@chart("smoothing", "smoothing")
def draw_smoothing(tables: Mapping[str, pd.DataFrame]) -> Figure:
    layers, styles = tables["smoothing"], styles_of(tables["smoothing"].model)

    def lines(table: pd.DataFrame, x: str, y: str) -> list[Series]:
        return [
            curve(name, rows, x, y, styles[name][0], "none" if len(rows) > 1 else "circle", band=len(rows) > 1)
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
