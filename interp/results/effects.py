"""From a sweep to its table of effects. Every analysis that edits a model gets that table here."""

from dataclasses import replace

import pandas as pd

from interp import stats
from interp.engine.sweep import Swept
from interp.metrics import Metric
from interp.results.summaries import Measure, mean_by_rule, summarise_by_rule


def effect_measure(swept: Swept, metric: Metric) -> Measure:
    """Describe each variant's effect on one metric, for `summarise_by_rule`."""
    measure = Measure(
        swept.effects_on(metric),
        metric.effect_bounds,
        is_measured=swept.is_measured,
        reads_donors=swept.reads_donors[1:],
        has_test=metric.has_test,
        rounding=swept.rounding_of(metric),
    )
    if not metric.is_proportion:
        return measure
    hits = swept.of(metric)
    return replace(measure, values=hits[:, 1:], baseline_hits=hits[:, 0], rounding=0)


def share_measure(effect: Measure, full_effects: stats.Array) -> Measure:
    """Describe the same effects as shares of each pair's full effect."""
    changes = effect.values
    if effect.baseline_hits is not None:
        changes = changes - effect.baseline_hits[:, None].astype(float)
    return Measure(changes, denominator=full_effects, is_measured=effect.is_measured, rounding=effect.rounding)


def effects_table(
    swept: Swept, units: pd.DataFrame, full_effects: stats.Array | None = None, metric: Metric | None = None
) -> pd.DataFrame:
    """Make a row for each rule and variant, with the variant's effect, its interval and its test.

    Args:
        swept: What the sweep measured.
        units: A row that describes each variant.
        full_effects: Each pair's change when its whole prompt is replaced. With them, effects are given as shares too.
        metric: Which of the sweep's metrics. By default the first.
    """
    metric = metric or swept.metrics[0]
    measures = {"effect": effect_measure(swept, metric)}
    if full_effects is not None:
        measures["effect_normalised"] = share_measure(measures["effect"], full_effects)
    table = summarise_by_rule(swept.dataset.paired_trials, units, measures, tested="effect")
    return with_baseline(table, swept, metric)


def with_baseline(table: pd.DataFrame, swept: Swept, metric: Metric) -> pd.DataFrame:
    """Add the mean that the effects are changes from, and the name of its metric."""
    baselines = mean_by_rule(swept.trials, swept.of(metric)[:, 0])
    return table.assign(baseline=table.rule.map(baselines).astype(float), metric=metric.name)
