"""Along which direct paths does a head's effect travel?"""

from collections.abc import Sequence
from typing import Literal, Unpack

import pandas as pd

from interp.analyses.pairs import pairs_to_patch, patch_of
from interp.analyses.patching.effects import draw_patching, effect_keys, effect_tables
from interp.analyses.wording import patching_setup
from interp.arguments import Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.options import Shared
from interp.data.prompts import PositionsLike
from interp.data.sampler import Stage
from interp.edits import At
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.errors import InterpError, NotApplicableError
from interp.metrics import Metric, MetricLike
from interp.models.heads import Head, HeadNames, format_heads, parse_heads
from interp.plots.figure import Figure
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import head_columns, heads_of
from interp.results.tables import Tables


@analysis(
    tables=effect_keys("paths", "to", "layer head") | {"paths_setup": "stage"},
    printed=Printed(
        "model to layer head stream metric n clusters baseline effect effect_normalised p_fwer", largest="effect"
    ),
    excludes={"no receivers": "site"},
)
def paths(
    model: Models,
    *,
    receivers: HeadNames | None = None,
    site: Literal["q", "k", "v"] | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    data: Data | None = None,
    columns: Renaming | None = None,
    positions: PositionsLike | None = None,
    metric: MetricLike = "margin",
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Patch the direct paths from every head to some later heads, or to the logits.

    A direct path runs through the residual stream and MLPs, and through no other head. This is a sweep of
    `Patch(..., to=receivers)`, which also takes other senders, and MLPs as receivers.

    Args:
        receivers: The later heads, such as `9.6,9.9,10.0`. By default, the logits.
        site: Which of the receivers' inputs: `q` (the default), `k` or `v`.
        positions: Where the sending head is patched: indices, `final`, `all`, or a name from the task or the file.
            The default is `all` for `k` and `v`, and otherwise the stage's own.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`, with the
            target as the correct answer. So a patch that moves the model toward the target has a positive effect.

    Returns:
        `paths`: for each sending head, `effect`, `effect_normalised` and `p_fwer`. `paths_rules`: the same for each
        rule. `paths_prompts`: each pair's effects. `paths_pairs`: the pairs. `paths_search`: how many were tried to
        find them. `paths_setup`: what was patched and scored, in words.

    Example:
        >>> import interp
        >>> interp.paths("dat-tiny", receivers="2.0,2.1", site="q", pairs=12).table.layer.unique().tolist()
        [0, 1]
    """
    measured = Metric.of(metric)
    if positions is None and site in ("k", "v"):
        positions = "all"
    receiving_site = site or "q"

    def analyse(experiment: Experiment) -> Tables:
        model = experiment.model
        if model.stack:
            raise NotApplicableError(f"Direct paths are defined within one stack, and {experiment.name} has two.")
        ends = () if receivers is None else parse_heads(receivers, model.cfg)
        last_layer = max((head.layer for head in ends), default=model.cfg.n_layers)
        heads = head_columns(model.cfg)
        senders = heads[heads.layer < last_layer]
        if senders.empty:
            raise InterpError("No head comes before layer 0. Choose later receivers.")

        dataset, where = pairs_to_patch(experiment, stage, shots, pairs, unfiltered, positions, measured)
        to = _inputs_of(ends, receiving_site) or "logits"
        swept = sweep(experiment, dataset, [patch_of([head], where, to) for head in heads_of(senders)], [measured])
        destination = f"{receiving_site} of {format_heads(ends)}" if ends else "logits"
        tables = effect_tables(experiment, "paths", swept, where, senders, to=destination)
        patched = f"each head's output is patched in turn, along only its direct paths to the {destination}"
        return tables | patching_setup("paths", model, dataset, patched, where, measured)

    return run_analysis(analyse)


def _inputs_of(heads: Sequence[Head], site: str) -> list[At]:
    """Give a place for each layer that has any of the heads."""
    layers = sorted({head.layer for head in heads})
    return [At(site, layer, [head.index for head in heads if head.layer == layer]) for layer in layers]


@chart("paths", "paths")
def draw_paths(table: pd.DataFrame, column: str | None = None) -> Figure:
    what = "one head's output, along its direct paths alone,"
    return draw_patching(table, column, "Path patching", what, "to the " + table.to.astype(str))
