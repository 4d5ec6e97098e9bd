"""What can a linear probe read from a model's activations?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Unpack

import pandas as pd
from annotated_types import Interval

from interp import limits
from interp.analyses.harvests.store import Harvest, as_harvest
from interp.analyses.patching.effects import effect_keys
from interp.analyses.readouts.examples import Rows
from interp.analyses.readouts.label_probes import probe_labels
from interp.analyses.readouts.labels import Kind
from interp.analyses.readouts.places import parse_places
from interp.analyses.readouts.ridge import FOLDS
from interp.analyses.readouts.rule_probes import probe_rules
from interp.arguments import CountOrZero, Shots
from interp.data.columns import Data, Renaming, as_table
from interp.data.options import Shared
from interp.data.prompts import PositionsLike, parse_positions
from interp.edits import AtLike
from interp.engine.experiment import Experiment
from interp.errors import InterpError
from interp.plots.facets import grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import GREY, Marker, Plot, Threshold
from interp.plots.series import counts, curve, layer_ticks, points, styles_of
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.directions import DIRECTIONS
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.tables import Tables

_TABLES = {
    "probe": "rule probed layer",
    "probe_prompts": "trial probed layer",
    DIRECTIONS: "probed layer towards position unit dimension",
    "probe_setup": "",
    "probes": "rule layer stream variable measure",
    "probes_prompts": "trial layer stream variable measure",
} | effect_keys("probes_causal", "variable", "layer stream")
_PRINTED = {
    "probe": Printed("model probed layer n clusters accuracy majority r2 shuffled", "rule == 'all'"),
    "probes": Printed(
        "model variable layer stream n accuracy", "rule == 'all' and measure == 'probe'", "accuracy", "model variable"
    ),
}
_SPREAD = 0.3  # of the points of one layer, in a figure
_EXCLUDES = {"at": "pairs positions", "no at": "data", "no data": "columns label test kind"}


@analysis(tables=_TABLES, printed=_PRINTED, excludes=_EXCLUDES)
def probe(
    model: Models,
    at: AtLike | Sequence[AtLike] | None = None,
    *,
    data: Data | Harvest | None = None,
    label: str = "label",
    kind: Kind | None = None,
    test: Data | Harvest | None = None,
    columns: Renaming | None = None,
    shots: Shots = 4,
    prompts: Annotated[int, Interval(ge=2 * FOLDS, le=limits.ROWS)] = 200,
    pairs: CountOrZero = 32,
    positions: PositionsLike = "final",
    **options: Unpack[Shared],
) -> Result:
    """Train a linear probe to read your labels from each layer, and score it on rows that it never saw.

    Without `at`, it compares what each stream of heads holds of the task's rule and answer with what the model uses.

    Args:
        at: Where to read: an `interp.edits.At`, text such as `resid_post@final`, or several to compare. Each layer gets
            its own probe. Units and listed positions are read side by side, and the tokens of a span are averaged.
        data: A file or a DataFrame with the columns `prompt` and `label`; `set`, for rows that are not independent; and
            `at_NAME` or `span_NAME`, for the position NAME. Or a harvest of such a table, and then the model is not
            run. By default the task's prompts, with their rules as labels.
        label: The column that holds the labels.
        kind: `classes` or `numbers`. By default the labels are classes if they are text, have two values, or are at
            most ten different whole numbers.
        test: Another table or harvest, on which to score the probe. By default it is cross-validated on `data`.
        prompts: How many of the task's prompts, for each rule.
        pairs: Without `at`: how many pairs of prompts for the causal effects. 0 leaves those out.
        positions: Without `at`: where a stream's outputs are read and averaged, and where they are patched.

    Returns:
        `probe`: a row a layer, with the `accuracy`, the `majority` class's share, and the accuracy on `shuffled`
        labels. Numbers have `r2` in place of the first two. `probe_prompts`: each row's prediction. `probe_setup`: what
        was probed, in words. `probe_directions`: the numbers behind the result's `directions` and `mean_differences`,
        which are tensors by layer, for `Add` and `Project`.

        Without `at`, `probes`: the accuracy for the rule and for the answer, beside shuffled labels and the logit lens.
        `probes_prompts`: each prompt. `probes_causal`: the effect of patching each layer's stream, with
        `probes_causal_rules`, `probes_causal_prompts`, `probes_causal_pairs` and `probes_causal_search` as for
        `interp.mediate`.

    Example:
        >>> import interp
        >>> from interp.edits import At
        >>> probed = interp.probe("dat-tiny", At("resid_post", positions="final"), prompts=20)
        >>> probed.table.layer.tolist(), probed.directions[1].shape
        ([0, 1, 2], torch.Size([64]))
        >>> interp.probe("dat-tiny", prompts=10, pairs=0).table.measure.unique().tolist()
        ['probe', 'shuffled', 'logit_lens']
    """
    if at is None:
        if pairs == 1:
            raise InterpError("pairs must be 0, or at least 2.")
        where = parse_positions(positions)
        return run_analysis(partial(probe_rules, shots=shots, prompts=prompts, pairs=pairs, positions=where))

    ats = parse_places(at)
    sources = {name: _as_source(table) for name, table in (("data", data), ("test", test)) if table is not None}

    def analyse(experiment: Experiment) -> Tables:
        rows = {name: Rows.read(experiment, source, label) for name, source in sources.items()}
        training = rows.get("data") or Rows.of_task(experiment, shots, prompts)
        return probe_labels(experiment, ats, training, rows.get("test"), kind)

    stores = {name: source for name, source in sources.items() if isinstance(source, Harvest)}
    return run_analysis(analyse, {f"the harvest of {name}": store.checksum() for name, store in stores.items()})


def _as_source(table: Any) -> Any:
    """Give the harvest that an argument is or names, or else the argument as a table."""
    store = as_harvest(table)
    return as_table(table) if store is None else store


@chart("probe", "probe", shows=["accuracy", "r2"])
def draw_probe(table: pd.DataFrame, column: str | None = None) -> Figure:
    table = table[table.rule == "all"]
    styles = styles_of(table.probed)
    lowest = table.filter(regex="^(accuracy|r2|shuffled)(_low)?$").min().min()
    panels = []
    for model, of_model in table.groupby("model", sort=False):
        rows = _side_by_side(of_model)
        score = "accuracy" if "accuracy" in rows and rows.accuracy.notna().any() else "r2"
        panel = _panel(str(model), rows, column or score, styles)
        panels.append(_with_controls(panel, rows, lowest) if column in (None, score) else panel)
    caption = f"Each point is a linear probe of one layer (n = {counts(table.n)}). Bars are 95% intervals."
    return Figure("What a probe reads, by layer", caption, panels, grid_columns(len(panels)))


def _side_by_side(rows: pd.DataFrame) -> pd.DataFrame:
    """Give each row an `x` near its layer, so that the intervals of several places do not hide each other."""
    numbers, places = pd.factorize(rows.probed)
    offsets = (numbers - (len(places) - 1) / 2) * _SPREAD / len(places)
    return rows.assign(x=rows.layer + offsets)


def _panel(model: str, rows: pd.DataFrame, column: str, styles: Mapping[str, tuple[str, Marker]]) -> Plot:
    by_place = rows.groupby("probed", sort=False)
    series = [curve(place, of_place, "x", column, *styles[place]) for place, of_place in by_place]
    ticks = [tick for tick in layer_ticks(rows) if tick >= rows.layer.min()] or [rows.layer.min()]
    y_label = "R²" if column == "r2" else words(column)
    return Plot(title=model, x_label="layer", y_label=y_label, series=series, x_ticks=ticks)


def _with_controls(panel: Plot, rows: pd.DataFrame, lowest: float) -> Plot:
    """Add the shuffled labels and the majority's share to a panel of scores, on a scale that starts at `lowest`."""
    series = [*panel.series, points("shuffled labels", rows, "x", "shuffled", GREY, "ring")]
    shares = rows.get("majority", pd.Series()).dropna().unique()
    thresholds = [Threshold(share, "majority class") for share in shares]
    return replace(panel, series=series, thresholds=thresholds, y_range=(lowest - 0.03, 1.03))
