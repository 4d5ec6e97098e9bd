"""On which text is a neuron, a relation or a head's attention largest?"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Unpack, cast

import numpy as np
import pandas as pd
from annotated_types import Interval
from torch import Tensor

from interp.analyses.features.scanning import Example, Ranking, scan, values_in_windows
from interp.arguments import Count
from interp.data.options import Shared
from interp.edits import At, AtLike
from interp.engine.experiment import Experiment
from interp.engine.variants import Target
from interp.errors import InterpError
from interp.io.files import PathLike, as_path
from interp.models.model import HookedModel
from interp.models.text import Ids
from interp.plots.figure import Figure
from interp.plots.maps import visible
from interp.plots.panels import ColourScale, Text
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list
from interp.results.tables import Tables, labelled

# Tokens of context that an example shows
_BEFORE = 10
_AFTER = 2
_AROUND_A_KEY = 2

_DRAWN_UNITS = 4


@analysis(
    tables={"top_examples": "unit rank", "top_examples_tokens": "unit rank position"},
    printed=Printed("model unit rank value token key_token context"),
)
def top_examples(
    model: Models,
    at: AtLike,
    *,
    text: PathLike | Sequence[PathLike],
    k: Annotated[int, Interval(ge=1, le=1000)] = 20,
    length: Count = 128,
    smallest: bool = False,
    skip_first: bool = True,
    **options: Unpack[Shared],
) -> Result:
    """Scan a text of any size for the contexts in which a neuron, a feature, a relation or a pattern is largest.

    For the last two, an example is a pair of tokens. At a site that holds a vector, such as `z`, its length is ranked.
    The text is read in pieces, and run in windows.

    Args:
        at: An `interp.edits.At` with all positions, or as text, `site:layer:unit`: `post:2:17`. Each unit has its own
            list.
        text: A text file, or several.
        k: How many examples for each unit.
        length: Tokens in a window, or the model's context if that is shorter.
        smallest: List the smallest values, and not the largest.
        skip_first: Leave out each window's first token, where activations are huge whatever the token, and where many
            heads rest their attention. Windows then share one token, so that only a file's first goes unscanned.

    Returns:
        `top_examples`: for each unit and `rank`, the `value`, the `token` with its `position` in the `file` and its
        `context`, and for a pair of tokens, `key_token` and `key_position`. `top_examples_tokens`: for the first four
        units, the value at each token of those contexts, which the figure draws.

    Example:
        >>> import interp, pathlib
        >>> from interp.edits import At
        >>> _ = pathlib.Path("rules.txt").write_text("la^li^la\\nbo^bu^bu\\n" * 50)
        >>> len(interp.top_examples("dat-tiny", At("relations", 0, 1), text="rules.txt", k=5).table)
        5
    """
    place = At.of(at)
    files = [as_path(file) for file in as_list(text)]
    if place.positions != ("all",):
        raise InterpError(f"top_examples scans every position, so leave the positions out of {place}.")

    def analyse(experiment: Experiment) -> Tables:
        experiment.model.require_text("Scanning a text")
        target = Target.of(place, experiment.model)
        ranking = Ranking(target, k, sign=-1 if smallest else 1, skip_first=skip_first)
        examples = scan(experiment, ranking, files, length)
        units = cast(Ids, place.units) or _all_units(experiment.model, target, len(examples))
        tables = _tables(experiment, target, dict(zip(units, examples, strict=True)))
        return labelled(tables, site=place.site, layer=target.layer)

    return run_analysis(analyse)


def _all_units(model: HookedModel, target: Target, n_units: int) -> range:
    """Return the numbers of a site's units. A site that only some heads have belongs to the last ones of the layer."""
    first = model.cfg.n_heads - n_units if "head" in target.site(model).axes else 0
    return range(first, first + n_units)


def _tables(experiment: Experiment, target: Target, examples_of_unit: Mapping[int, list[Example]]) -> Tables:
    model = experiment.model
    has_keys = "key" in target.site(model).axes
    example_rows = []
    token_rows = []
    for unit_index, (unit, examples) in enumerate(examples_of_unit.items()):
        for rank, example in enumerate(examples, 1):
            example_rows.append({"unit": unit, "rank": rank, **_describe(model, example, has_keys)})
        if unit_index >= _DRAWN_UNITS:
            continue
        values_by_window = values_in_windows(experiment, target, unit_index, examples)
        for rank, (example, values) in enumerate(zip(examples, values_by_window, strict=True), 1):
            for token in _context_tokens(model, example, values, has_keys):
                token_rows.append({"unit": unit, "rank": rank, **token})
    if not example_rows:
        raise InterpError("The text has no token but the first, which skip_first leaves out.")
    return {"top_examples": pd.DataFrame(example_rows), "top_examples_tokens": pd.DataFrame(token_rows)}


def _describe(model: HookedModel, example: Example, has_keys: bool) -> dict[str, Any]:
    """Return an example's columns in the table `top_examples`."""
    window = example.window
    ids = window.prompt.ids
    context_start = max(0, example.query - _BEFORE)
    columns = {
        "value": example.value,
        "file": window.file,
        "position": window.start + example.query,
        "token": model.answer_label(ids[example.query]),
        "context": model.describe(ids[context_start : example.query + 1]),
    }
    if has_keys:
        columns["key_position"] = window.start + example.key
        columns["key_token"] = model.answer_label(ids[example.key])
    return columns


def _context_tokens(model: HookedModel, example: Example, values: Tensor, has_keys: bool) -> list[dict[str, Any]]:
    """Return a row for each token around an example, from the unit's values in its window, [position, key or 1]."""
    ids = example.window.prompt.ids
    shown = set(range(example.query - _BEFORE, example.query + _AFTER + 1))
    if has_keys:
        shown.update(range(example.key - _AROUND_A_KEY, example.key + _AROUND_A_KEY + 1))
    by_position = values[example.query] if has_keys else values[:, 0]

    rows = []
    for position in sorted(shown):
        if not 0 <= position < len(ids):
            continue
        is_masked = has_keys and model.cfg.masked and position > example.query
        row = {
            "position": example.window.start + position,
            "token": model.answer_label(ids[position]),
            "value": np.nan if is_masked else float(by_position[position]),
            "chosen": position == example.query,
        }
        rows.append(row)
    return rows


@chart("top-examples", "top_examples_tokens")
def draw_contexts(table: pd.DataFrame) -> Figure:
    values = table.value.to_numpy(dtype=float)
    scale = ColourScale.fitted("value", [values], signed=bool((values < 0).any()))
    panels = []
    for (model, site, layer, unit), rows in table.groupby(["model", "site", "layer", "unit"], sort=False):
        # Where a key is far from its query, the tokens between them are left out.
        follows_gap = rows.groupby("rank").position.diff() > 1
        ellipses = rows[follows_gap].assign(token="…", value=np.nan, chosen=False)
        shown = pd.concat([ellipses, rows]).sort_index(kind="stable")
        panels.append(
            Text(
                title=f"{model}\n{site}, layer {layer}, unit {unit}",
                tokens=list(map(visible, shown.token)),
                values=shown.value.to_numpy(dtype=float),
                breaks=np.flatnonzero(np.diff(shown["rank"])).tolist(),
                focus=np.flatnonzero(shown.chosen).tolist(),
                scale=scale,
            )
        )
    caption = (
        "One example a line, the strongest first, with its token outlined. For a relation or a pattern, that is the "
        "query, and the colours are its values for each key."
    )
    return Figure("Top examples", caption, panels, 1)
