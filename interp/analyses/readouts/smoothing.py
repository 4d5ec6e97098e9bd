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
from interp.plots.wording import words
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
        dataset = experiment.dataset(shots, prompts)
        shortest = min(len(prompt.tokens) for prompt in dataset)
        ranks = min(_MOST_RANKS, experiment.model.cfg.d_model, shortest)
        if ranks < 2 or experiment.model.stack == "cross":
            raise NotApplicableError("Smoothing needs prompts of two positions or more, and attention among them.")
        measured = experiment.rows(partial(_measure, ranks=ranks), dataset, "smoothing").double().numpy()
        gains, similarity, singular_values = np.split(measured, [len(_FREQUENCIES), -ranks], axis=2)
        summarise = partial(_summarise, dataset.clusters)
        return {
            "smoothing": summarise("similarity", similarity, (-1, 1)),
            "smoothing_response": summarise("gain", gains, (0, np.inf), frequency=_FREQUENCIES.tolist()),
            "smoothing_spectrum": summarise("value", singular_values, (0, np.inf), rank=range(1, ranks + 1)),
        }

    return run_analysis(analyse)


def _summarise(
    clusters: np.ndarray, name: str, values: stats.Array, bounds: stats.Bounds, **last_axis: Sequence[float]
) -> pd.DataFrame:
    """Average `values` [prompt, layer, index] over the prompts. `last_axis` names that axis, and labels each index."""
    rows = []
    for layer, index in np.ndindex(values.shape[1:]):
        labels = {column: ticks[index] for column, ticks in last_axis.items()}
        mean = stats.mean(values[:, layer, index], clusters, bounds)
        rows.append({"layer": layer, **labels, "n": len(clusters), **mean.columns(name)})
    return pd.DataFrame(rows)


def _measure(engine: Engine, prompts: Sequence[Prompt], ranks: int) -> Tensor:
    """Measure the gains, the similarity and the singular values, side by side in [prompt, layer, measure]."""
    model = engine.model
    layers = list(zip(model.sites(model.mixing), model.sites("hook_resid_post"), strict=True))

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        by_layer = []
        for mixing, residual in layers:
            gains = _gains(seen[mixing])
            likeness = _similarity_and_spectrum(seen[residual][:, :, 0], ranks)
            by_layer.append(torch.cat([gains, likeness], dim=1))
        return torch.stack(by_layer, dim=1)

    return engine.read(prompts, [site for layer in layers for site in layer], ("all",), reader)


def _similarity_and_spectrum(residual: Tensor, ranks: int) -> Tensor:
    """From `residual` [prompt, position, d_model], give the tokens' mean cosine and then their singular values.

    Tokens are given unit length, or GPT-2's very long first one would decide the singular values alone.
    """
    tokens = F.normalize(residual.cpu().double(), dim=-1)
    length = residual.shape[1]
    sum_of_all_cosines = tokens.sum(1).square().sum(-1)
    sum_with_themselves = tokens.square().sum((1, 2))
    similarity = (sum_of_all_cosines - sum_with_themselves) / (length * (length - 1))
    # The decomposition would raise on NaN. The similarity keeps it, for the engine to report.
    values = torch.linalg.svdvals(tokens.nan_to_num())[:, :ranks]
    return torch.column_stack([similarity, values / values[:, :1]])


def _gains(mixing: Tensor) -> Tensor:
    """Give the amplitude at each frequency that the heads [prompt, query, head, key] make of white noise.

    Attention that is the identity gives 1.
    """
    power = torch.fft.rfft(mixing.cpu(), dim=1, norm="ortho").abs().square().sum(-1)  # [prompt, frequency, head]
    gains = power.sqrt().mean(-1).double().numpy()
    frequencies = np.fft.rfftfreq(mixing.shape[1])
    resampled = []
    for of_prompt in gains:
        # Frequency zero is kept apart, so that its peak does not leak into the others.
        above_zero = np.interp(_FREQUENCIES[1:], frequencies[1:], of_prompt[1:])
        resampled.append([of_prompt[0], *above_zero])
    return torch.tensor(resampled)


@chart("smoothing", "smoothing")
def draw_smoothing(tables: Mapping[str, pd.DataFrame], column: str | None = None) -> Figure:
    layers = tables["smoothing"]
    styles = styles_of(layers.model)

    def lines(table: pd.DataFrame, x_column: str, y_column: str) -> list[Series]:
        series = []
        for model, rows in table.groupby("model", sort=False):
            colour, _ = styles[model]
            if len(rows) > 1:
                series.append(curve(model, rows, x_column, y_column, colour, "none", band=True))
            else:
                series.append(curve(model, rows, x_column, y_column, colour, "circle", band=False))
        return series

    response = _last_layer(tables["smoothing_response"])
    spectrum = _last_layer(tables["smoothing_spectrum"])
    ticks = np.unique(np.linspace(0, layers.layer.max(), 5).round()).tolist()
    if column:
        panel = Plot(x_label="layer", y_label=words(column), series=lines(layers, "layer", column), x_ticks=ticks)
        return Figure("Oversmoothing", f"n = {counts(layers.n)} prompts.", [panel], 1)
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


def _last_layer(table: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows of each model's last layer."""
    return table[table.layer == table.groupby("model").layer.transform("max")]
