"""Your own question: what do these edits do to the model's answers?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from interp import limits
from interp.analyses.pairs import PAIRS_OR_PROMPTS, pairs_or_prompts
from interp.analyses.variant_axes import (
    BASELINE,
    Variants,
    axes_of,
    count_variants,
    lay_out,
    name_variants,
    with_active_features,
)
from interp.arguments import Count, Pairs, Shots
from interp.data.columns import Data, Renaming, as_table
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import POOLED
from interp.data.sampler import Stage
from interp.data.tables import count_rows
from interp.edits import Each, Mean, Patch, Variant, as_edits
from interp.engine import sweep as engine
from interp.engine.experiment import Experiment
from interp.engine.metrics import Metric, MetricLike
from interp.engine.sweep import Method, Swept, require_method, require_room
from interp.engine.variants import bind
from interp.errors import InterpError
from interp.io.files import PathLike, read_toml
from interp.io.schemas import require_format
from interp.models.loading.sources import beside
from interp.plots.estimates import estimates, metric_label
from interp.plots.facets import by_model, grid_columns
from interp.plots.figure import Figure
from interp.plots.heads import describe_cells, estimates_note
from interp.plots.maps import visible
from interp.plots.panels import BLACK, BLUE, GREY, Bars, ColourScale, Heatmap, Panel, Plot, Series
from interp.plots.series import bars, counts, points
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.identity import with_paths_in
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list
from interp.results.summaries import per_prompt, summarise, two_sided_test
from interp.results.tables import Tables, join_tables, with_labels
from interp.stats import NO_INTERVAL

FORMAT_VERSION = 1
_MOST_CELLS = 200  # along one axis of a map; beyond that, a cell would be too thin to see
_MOST_POINTS = 2000


def read_sweep(file: Path) -> dict[str, Any]:
    """The arguments of `interp.sweep` in a TOML file. The paths among them are relative to it."""
    arguments = with_paths_in(file.parent, read_toml(file))
    require_format(arguments.pop("format_version", 1), FORMAT_VERSION, file)
    if "models" in arguments and "model" not in arguments:  # as a study file calls them
        arguments["model"] = arguments.pop("models")
    if "model" in arguments:
        arguments["model"] = [beside(file, str(name)) for name in as_list(arguments["model"])]
    return arguments


@analysis(
    tables={
        "sweep": "variant metric rule",
        "sweep_prompts": "variant metric trial",
        "sweep_variants": "variant",
        "sweep_data": "trial",
    },
    printed=Printed("model variant metric n value effect p_fwer method", "rule == 'all'"),
    excludes=PAIRS_OR_PROMPTS,
    read_file=read_sweep,
)
def sweep(
    model: Models | None = None,
    variants: Variants | None = None,
    *,
    file: PathLike | None = None,
    axes: str | Sequence[str] | None = None,
    base: Variant | str | None = None,
    metric: MetricLike | Sequence[MetricLike] = "margin",
    method: Method = "exact",
    data: Data | None = None,
    columns: Renaming | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    prompts: Count = 200,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Measure the effect of your own edits: ablations, patches, steering, or any mix of them.

    Each variant is run on every prompt, and compared with the baseline, which is the model with only `base` applied.

    Args:
        variants: For each name, an edit from `interp.edits` or a list of them; or a list of variants, which are named
            after their edits. `interp.edits.each` makes one for each layer, unit or position. As text, an edit is a
            table in TOML: `{edit = "zero", at = "9.6"}`.
        file: A TOML file that holds the variants, and any other arguments. Those of the call take precedence.
        axes: Names for the parts of the variants' keys, which are then tuples. They become columns, and choose the
            figure.
        base: An edit or a list of them, to apply first in every variant and in the baseline.
        metric: `margin` is log P(correct) − log P(wrong); `probability` is P(correct) − P(wrong); `logprob` is
            log P(correct); `accuracy` is whether greedy decoding gives a correct answer; `kl` is KL(baseline ‖ variant)
            of the next token. Over all of a prompt's positions, `loss` is the mean next-token loss, and `kl_text` the
            mean KL. In Python, also `function(logits [n, vocab], rows [n]) -> [n]`, where `rows` are the lines' places
            in the data. May be several.
        stage: Use the task's pairs for `abstraction`, `induction` or `retrieval`, which have donors. See
            `interp.mediate`.

    Returns:
        `sweep`: for each variant, metric and rule, the mean `value`, and its `effect`, which is the value less that of
        the variant `baseline`. Both have 95% intervals, or else `no_interval` says why. `p_fwer` is a two-sided test of
        the effect, corrected for the number of variants, and `method` says how the row was found. `sweep_prompts`: each
        variant on each prompt, whose place in the data is `trial`. `sweep_variants`: each variant's edits.
        `sweep_data`: the prompts.

    Example:
        >>> import interp
        >>> from interp.edits import At, Scale, Zero
        >>> variants = {"without 0.4": Zero("0.4"), "mixed": [Zero(At("relations", 0, 1)), Scale("2.4", 2.0)]}
        >>> table = interp.sweep("dat-tiny", variants, prompts=20).table.query("rule == 'all'")
        >>> table.variant.tolist()
        ['baseline', 'without 0.4', 'mixed']
    """
    if model is None or variants is None:
        raise InterpError("A sweep needs a model and variants. Give both, or a TOML file that holds them.")
    metrics, first = _metrics(metric), [] if base is None else as_edits(base)
    require_method(metrics, method)

    def require_size(n_variants: int) -> None:
        """From counts alone, since making the variants and tokenizing the prompts can take a minute."""
        if n_variants > limits.VARIANTS:
            raise InterpError(
                f"There are {n_variants:,} variants, above the limit of {limits.VARIANTS:,}. Run them in parts."
            )
        if n_variants * len(metrics) > limits.VALUES / limits.ROWS:
            rows = count_rows(as_table(data), columns) if data is not None else pairs if stage else prompts
            require_room(rows, n_variants, len(metrics))

    require_size(len(variants) if isinstance(variants, Mapping | list) else 1)
    entries = name_variants(variants, axes)
    edits = [*first, *(edit for *_, each in entries for edit in ([each.edit] if isinstance(each, Each) else each))]
    uses_donors = any(type(edit) is Patch or (type(edit) is Mean and edit.reference is None) for edit in edits)
    needs = list(dict.fromkeys(column for each in metrics for column in each.reads))

    def analyse(experiment: Experiment) -> Tables:
        def check(dataset: Dataset) -> None:
            bind(experiment.model, edits, dataset)

        require_size(count_variants(experiment.model, entries))
        dataset = pairs_or_prompts(experiment, stage, shots, prompts, pairs, unfiltered, needs, check, uses_donors)
        own = with_active_features(experiment, entries, dataset)
        require_size(count_variants(experiment.model, own, dataset))
        described, listed = lay_out(experiment.model, own, dataset)
        swept = engine.sweep(experiment, dataset, listed, metrics, method, base=first)
        described.loc[0, "edits"], names = ", ".join(map(repr, first)), described.drop(columns="edits")
        tables = join_tables(_summarise(swept, index, names, experiment.options.seed) for index in range(len(metrics)))
        return tables | {"sweep_variants": described, "sweep_data": dataset.describe(experiment.model)}

    return run_analysis(analyse)


def _metrics(given: MetricLike | Sequence[MetricLike]) -> list[Metric]:
    metrics = [Metric.of(each) for each in ([given] if callable(given) else as_list(given))]
    if not metrics or len(set(metrics)) < len(metrics):
        raise InterpError("metric must name one or more metrics, each once.")
    names = [each.name for each in metrics]  # functions may share one
    return [
        replace(each, name=f"{each.name} {number}") if names.count(each.name) > 1 else each
        for number, each in enumerate(metrics, 1)
    ]


def _summarise(swept: Swept, index: int, names: pd.DataFrame, seed: int) -> Tables:
    metric, values, trials = swept.metrics[index], swept.values[..., index], swept.trials
    effects, noise = metric.as_changes(values - values[:, :1]), metric.noise(values[:, 0])
    test, methods = two_sided_test(effects, seed, noise), {"metric": metric.name, "method": ["exact", *swept.methods]}
    table = summarise(
        trials, names, {"value": swept.of(metric), "effect": effects}, lambda *rule: {**test(*rule), **methods}, noise
    )
    table.loc[table.variant == BASELINE, ["effect_low", "effect_high", f"effect_{NO_INTERVAL}"]] = 0.0, 0.0, ""
    return {
        "sweep": table[[*names, *table.columns.drop(list(names))]],
        "sweep_prompts": with_labels(
            per_prompt(names, trials, {"value": values.T, "effect": (values - values[:, :1]).T}), metric=metric.name
        ),
    }


@chart("sweep", "sweep", when=axes_of)
def draw_axes(table: pd.DataFrame, column: str = "effect") -> Figure:
    """One axis is a curve or bars, and two are a map. Any before those two give a panel for each of their values."""
    table, panels = table[(table.rule == POOLED) & (table.variant != BASELINE)], list[Panel]()
    for metric, of_metric in table.groupby("metric", sort=False):
        values = of_metric[column].to_numpy(dtype=float)
        signed = column == "effect" and not metric.startswith("kl")
        scale = ColourScale.fitted(metric_label(of_metric, column), [values], signed or bool((values < 0).any()))
        for model, of_model in of_metric.groupby("model", sort=False):
            axes = axes_of(of_model)
            for key, rows in of_model.groupby(axes[:-2], sort=False) if axes[:-2] else [((), of_model)] * bool(axes):
                which = [*[metric] * (table.metric.nunique() > 1), *map(_tick, axes[:-2], key)]
                title = "\n".join(filter(None, [model, ", ".join(which)]))
                rows = rows.dropna(subset=axes)
                many = max(rows[axis].nunique() for axis in axes[-2:]) > _MOST_CELLS
                draw = _points if many else _curve if len(axes) == 1 else _map
                panels.append(replace(draw(rows, axes[-2:], column, scale), title=title))
    caption = "Each variant's mean, less the baseline's. " * (column == "effect") + f"n = {counts(table.n)} prompts."
    if any(series.low is not None for panel in panels for series in getattr(panel, "series", ())):
        caption += " Bars are 95% intervals."
    if any(getattr(panel, "marks", ()) for panel in panels):
        caption += " Squares mark a two-sided sign-flip test, family-wise at 0.05."
    return by_model("Sweep", caption + estimates_note(table), panels, grid_columns(len(panels)))


@chart("sweep-largest", "sweep", when=axes_of)
def draw_largest(table: pd.DataFrame, column: str = "effect") -> Figure:
    return estimates("sweep", table, ["model", "variant", "metric", "rule"], column)


def _tick(axis: str, value: object) -> str:
    return value if isinstance(value, str) else f"{axis} {value:g}".strip()


def _curve(rows: pd.DataFrame, axes: Sequence[str], column: str, scale: ColourScale) -> Panel:
    (axis,) = axes
    if not pd.api.types.is_numeric_dtype(rows[axis]):
        series = [bars("", rows, column, BLUE)]
        return Bars(x_label=axis, y_label=scale.label, series=series, categories=list(rows[axis]))
    rows = rows.sort_values(axis)
    line, ticks = "solid", _ticks(rows[axis])
    if axis == "unit":  # neighbours have nothing in common, so there is no curve, and the leaders are worth naming
        line, ticks = (
            "none",
            ticks if len(rows) <= 24 else _apart(rows.unit[rows[column].abs().nlargest(6).index], rows.unit),
        )
    series = [points("", rows, axis, column, BLUE, line=line, labels=list(rows.variant))]
    return Plot(x_label=_label(rows, axis), y_label=scale.label, series=series, x_ticks=ticks, zero_lines=True)


def _apart(wanted: pd.Series, among: pd.Series) -> list[float]:
    """As many of them, from the first on, as have room for their labels."""
    ticks: list[float] = []
    for each in wanted:
        ticks += [each] * all(abs(each - tick) > 0.1 * (among.max() - among.min()) for tick in ticks)
    return sorted(ticks)


def _label(rows: pd.DataFrame, axis: str) -> str:
    return rows.unit_is.iloc[0] if axis == "unit" and "unit_is" in rows else axis


def _ticks(values: Any) -> list[float]:
    distinct = np.unique(np.asarray(values, dtype=float))
    return distinct[:: -(-len(distinct) // 12)].tolist()


def _map(rows: pd.DataFrame, axes: Sequence[str], column: str, scale: ColourScale) -> Panel:
    """Positions run down the page, as in causal tracing. Otherwise layers do, as in a map of heads."""
    down, across = sorted(axes, key=lambda axis: (axis != "position", axis != "layer"))
    (y, y_values), (x, x_values) = (pd.factorize(rows[axis]) for axis in (down, across))
    values, texts = np.full((len(y_values), len(x_values)), np.nan), np.full((len(y_values), len(x_values)), "", object)
    values[y, x], texts[y, x] = rows[column], describe_cells(rows, list(rows.variant), column, scale)
    y_ticks = [_tick("", each) for each in y_values]
    if down == "position" and "token" in rows:
        tokens = rows.groupby(y).token.first().fillna("")
        y_ticks = [f"{visible(token)} {tick}".strip() for token, tick in zip(tokens, y_ticks, strict=True)]
    # KL is never negative, so that any change at all is significant.
    marked = rows.significant.to_numpy(dtype=bool) & (column == "effect" and scale.low < 0)
    return Heatmap(
        x_label=_label(rows, across),
        y_label=_label(rows, down),
        values=values,
        x_ticks=[_tick("", each) for each in x_values],
        y_ticks=y_ticks,
        scale=scale,
        marks=[Series("significant (two-sided)", x[marked], y[marked], BLACK, marker="square")] if marked.any() else (),
        named="x" * (across not in ("layer", "unit")) + "y" * (down not in ("layer", "unit")),
        descriptions=texts,
    )


def _points(rows: pd.DataFrame, axes: Sequence[str], column: str, scale: ColourScale) -> Panel:
    """For thousands of units: a point each, spread along the first axis by the second. Only the largest are drawn."""
    *outer, inner = sorted(axes, key=lambda axis: rows[axis].nunique())
    within = pd.factorize(rows[inner])[0] / rows[inner].nunique()
    along = rows[(outer or [inner])[0]]
    x = along.to_numpy(dtype=float) if pd.api.types.is_numeric_dtype(along) else pd.factorize(along)[0]
    rows = rows.assign(x=x + (0.7 * (within - 0.5) if outer else 0))
    rows = rows.loc[rows[column].abs().nlargest(_MOST_POINTS).index]
    kinds = (("estimate", rows[rows.method != "exact"], GREY), ("exact", rows[rows.method == "exact"], BLUE))
    series = [
        Series(name, own.x, own[column], colour, labels=list(own.variant)) for name, own, colour in kinds if len(own)
    ]
    ticks = _ticks(x) if outer else ()
    return Plot(
        x_label=_label(rows, str(along.name)), y_label=scale.label, series=series, x_ticks=ticks, zero_lines=True
    )
