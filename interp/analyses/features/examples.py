"""On which text is a neuron, a relation or a head's attention largest?"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Unpack, cast

import numpy as np
import pandas as pd
from annotated_types import Interval

from interp.analyses.features.scanning import AROUND_QUERY, Example, Ranking, scan
from interp.analyses.harvests.harvest import as_places
from interp.analyses.harvests.store import Harvest, as_harvest
from interp.arguments import Count
from interp.data.corpus import Corpus, CorpusLike
from interp.data.options import Shared
from interp.edits import At, AtLike
from interp.engine.experiment import Experiment
from interp.engine.targets import Target, targets_of
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.text import Ids
from interp.plots.figure import Figure
from interp.plots.maps import visible
from interp.plots.panels import ColourScale, Text
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.tables import Tables

_DEFAULT_LENGTH = 128
_DRAWN_UNITS = 4


@analysis(
    tables={"top_examples": "site layer unit rank", "top_examples_tokens": "site layer unit rank position"},
    printed=Printed("model layer unit rank value token key_token context"),
)
def top_examples(
    model: Models,
    at: AtLike | Sequence[AtLike],
    *,
    text: CorpusLike | Harvest | Sequence[CorpusLike],
    k: Annotated[int, Interval(ge=1, le=1000)] = 20,
    length: Count = 128,
    smallest: bool = False,
    skip_first: bool = True,
    **options: Unpack[Shared],
) -> Result:
    """Scan a corpus of any size for the contexts in which a neuron, a feature, a relation or a pattern is largest.

    For the last two, an example is a pair of tokens. At a site that holds a vector, such as `z`, its length is ranked.
    All units are scanned in one pass.

    Args:
        at: An `interp.edits.At` with all positions, or as text, `site:layer:unit`: `post:2:17`; or a list of those.
            Each unit of each layer has its own list.
        text: A text file, a table, a folder of those, or several. In Python, also a DataFrame or a data set. Or a
            harvest that holds the site or, for features, the site that their dictionary reads.
        k: How many examples for each unit.
        length: Tokens in a window, or the model's context if that is shorter. A harvest has its own windows.
        smallest: List the smallest values, and not the largest.
        skip_first: Leave out each window's first token, where activations are huge whatever the token, and where many
            heads rest their attention. A text's windows then share one token, so that only a document's first is lost.

    Returns:
        `top_examples`: for each unit and `rank`, the `value`, the `token` with its `position` in the `document` of
        the `file`, and its `context`; and for a pair of tokens, `key_token` and `key_position`. `top_examples_tokens`:
        the value at each token of those contexts, for the units that `at` lists, or else for each layer's first four.

    Example:
        >>> import interp, pathlib
        >>> from interp.edits import At
        >>> _ = pathlib.Path("rules.txt").write_text("la^li^la\\nbo^bu^bu\\n" * 50)
        >>> len(interp.top_examples("dat-tiny", At("relations", 0, 1), text="rules.txt", k=5).table)
        5
    """
    places = as_places(at, "top_examples scans")
    source = as_harvest(text) or Corpus.of(cast(CorpusLike, text))
    if isinstance(source, Harvest) and length not in (_DEFAULT_LENGTH, source.manifest.settings.length):
        raise InterpError("length has no effect on a harvest, which has its own windows. Leave it out.")

    def analyse(experiment: Experiment) -> Tables:
        model = experiment.model
        model.require_text("Scanning a text")
        if isinstance(source, Harvest):
            source.require_model(model, experiment.options.bos)
        sign = -1 if smallest else 1
        rankings = [
            Ranking(place, Target.of(place, model), k, sign, skip_first, keeps_contexts)
            for place, keeps_contexts in _by_layer(model, places)
        ]
        return _tables(model, rankings, scan(experiment, rankings, source, length))

    return run_analysis(analyse, {"the corpus": source.checksum()} if options.get("out") else None)


def _by_layer(model: HookedModel, places: Sequence[At]) -> Iterator[tuple[At, bool]]:
    """Yield each layer of the places with its units listed, and whether their contexts are wanted. None comes twice."""
    seen: set[tuple[str, int, int]] = set()
    for place in places:
        hook, all_units = model.find_site(place.site)
        parts = [(all_units[:_DRAWN_UNITS], True), (all_units[_DRAWN_UNITS:], False)]
        if place.units:
            parts = [(cast(range, place.units), True)]
        for target, (units, keeps_contexts) in itertools.product(targets_of(model, place), parts):
            new_units = [unit for unit in dict.fromkeys(units) if (hook, target.layer, unit) not in seen]
            seen.update((hook, target.layer, unit) for unit in new_units)
            if new_units:
                yield At(place.site, target.layer, new_units), keeps_contexts


def _tables(model: HookedModel, rankings: Sequence[Ranking], examples: Sequence[list[list[Example]]]) -> Tables:
    label = functools.cache(model.answer_label)
    example_rows = []
    token_rows = []
    for ranking, by_unit in zip(rankings, examples, strict=True):
        at = ranking.at
        has_keys = "key" in ranking.target.site(model).axes
        hides_later_keys = has_keys and model.cfg.masked
        for unit, of_unit in zip(cast(Ids, at.units), by_unit, strict=True):
            for rank, example in enumerate(of_unit, 1):
                keys = {"site": at.site, "layer": at.layer, "unit": unit, "rank": rank}
                example_rows.append(keys | _describe(model, example, has_keys))
                token_rows += [keys | token for token in _context_tokens(example, label, hides_later_keys)]
    if not example_rows:
        raise InterpError("The text has no token but the first, which skip_first leaves out.")
    return {"top_examples": pd.DataFrame(example_rows), "top_examples_tokens": pd.DataFrame(token_rows)}


def _describe(model: HookedModel, example: Example, has_keys: bool) -> dict[str, Any]:
    """Return an example's columns in the table `top_examples`."""
    window = example.window
    ids = window.prompt.ids
    context_start = max(0, example.query + AROUND_QUERY.start)
    columns = {
        "value": example.value,
        "file": window.name,
        "document": window.document,
        "position": window.start + example.query,
        "token": model.answer_label(ids[example.query]),
        "context": model.describe(ids[context_start : example.query + 1]),
    }
    if has_keys:
        columns["key_position"] = window.start + example.key
        columns["key_token"] = model.answer_label(ids[example.key])
    return columns


def _context_tokens(example: Example, label: Callable[[int], str], hides_later_keys: bool) -> Iterator[dict[str, Any]]:
    """Yield the columns of each token around an example, in the table `top_examples_tokens`."""
    window = example.window
    for position, value in example.context.items():
        is_masked = hides_later_keys and position > example.query
        yield {
            "position": window.start + position,
            "token": label(window.prompt.ids[position]),
            "value": np.nan if is_masked else value,
            "chosen": position == example.query,
        }


@chart("top-examples", "top_examples_tokens")
def draw_contexts(table: pd.DataFrame) -> Figure:
    table = table[table.groupby(["site", "layer", "unit"], sort=False).ngroup() < _DRAWN_UNITS]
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
