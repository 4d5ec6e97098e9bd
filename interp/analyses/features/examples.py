"""On which text is a neuron, a relation or a head's attention largest?"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Unpack, cast

import numpy as np
import pandas as pd
import torch
from annotated_types import Interval
from torch import Tensor

from interp.analyses.features.windows import Window, text_windows
from interp.arguments import Count
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.edits import At, AtLike
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.engine.variants import Target
from interp.errors import InterpError
from interp.io.files import PathLike, as_path, read_pieces
from interp.models.nn.keys import Keys, Mask
from interp.models.nn.sites import Site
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

_BEFORE, _AFTER, _AROUND_A_KEY = 10, 2, 2  # tokens of context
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
    place, files = At.of(at), [as_path(each) for each in as_list(text)]
    if place.positions != ("all",):
        raise InterpError(f"top_examples scans every position, so leave the positions out of {place}.")

    def analyse(experiment: Experiment) -> Tables:
        experiment.model.require_text("Scanning a text")
        target, sign = Target.of(place, experiment.model), -1 if smallest else 1
        work = partial(_best, target=target, k=k, sign=sign, skip_first=skip_first)
        # Only the best so far are kept: [unit, k, 4], as a value, a query, a key and the number of a window.
        best, kept, count = None, dict[int, Window](), 0
        total = sum(1 for file in files for _ in read_pieces(file))
        for windows in experiment.progress.track(
            text_windows(experiment, files, length, skip_first), total, f"{experiment.name}: scanning"
        ):
            shards = split([window.prompt for window in windows])
            for shard, found in zip(
                split(windows), experiment.executor.map(experiment.model, work, shards), strict=True
            ):
                found[..., 3] += count
                kept |= dict(enumerate(shard, count))
                best = _largest(found if best is None else torch.cat([best, found], dim=1), k)
                count = count + len(shard)
                kept = {number: kept[number] for number in best[..., 3].long().unique().tolist()}
        if best is None:
            raise InterpError(f"There is no text to scan in {', '.join(map(str, files))}.")
        first = experiment.model.cfg.n_heads - len(best) if "head" in target.site(experiment.model).axes else 0
        units = cast(Ids, place.units) or range(first, first + len(best))
        tables = _tables(experiment, target, dict(zip(units, best.tolist(), strict=True)), kept, sign)
        return labelled(tables, site=place.site, layer=target.layer)

    return run_analysis(analyse)


def _values(engine: Engine, x: Tensor, target: Target) -> Tensor:
    """From activations [prompt, position, unit, width], what is ranked: [prompt, unit, position, key or 1]."""
    x = (x[:, :, list(target.units)] if target.units else x).transpose(1, 2)
    return x if "key" in target.site(engine.model).axes or x.shape[-1] == 1 else x.norm(dim=-1, keepdim=True)


def _best(engine: Engine, prompts: Sequence[Prompt], target: Target, k: int, sign: int, skip_first: bool) -> Tensor:
    site, found = target.site(engine.model), []

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        values = sign * _values(engine, seen[site], target)
        if not values.isfinite().all():
            return values.flatten(1).sum(1)  # the engine reports it
        hidden = torch.zeros(values.shape[2:], dtype=torch.bool, device=values.device)
        if "key" in site.axes:
            mask = engine.model.attentions[target.layer].mask if engine.model.native else Mask(causal=True)
            hidden = mask.hidden(0, len(hidden), Keys(seen[site]))
            hidden[:, 0] |= skip_first
        hidden[0] |= skip_first
        flat = values.masked_fill(hidden, -torch.inf).transpose(0, 1).flatten(1)
        top, index = flat.topk(min(k, flat.shape[1]))
        row, query, key = torch.unravel_index(index, (len(rows), *hidden.shape))
        found.append(torch.stack([each.cpu().double() for each in (top, query, key, rows[row])], dim=-1))
        return torch.zeros(len(rows))

    engine.read(prompts, [site], ("all",), reader)
    return _largest(torch.cat(found, dim=1), k)


def _largest(found: Tensor, k: int) -> Tensor:
    order = found[..., 0].argsort(dim=1, descending=True, stable=True)[:, :k]
    return found.gather(1, order[..., None].expand(-1, -1, 4))


def _tables(
    experiment: Experiment,
    target: Target,
    best: Mapping[int, list[list[float]]],
    windows: Mapping[int, Window],
    sign: int,
) -> Tables:
    model, of_pairs = experiment.model, "key" in target.site(experiment.model).axes
    rows, tokens = [], []
    for index, (unit, examples) in enumerate(best.items()):
        places = [
            (sign * value, int(query), int(key), int(number))
            for value, query, key, number in examples
            if value > -np.inf
        ]
        drawn = [windows[number].prompt for *_, number in places] if index < _DRAWN_UNITS else []
        around = [
            each
            for part in experiment.map(partial(_read, target=target, unit=index), split(drawn), "contexts")
            for each in part
        ]
        for rank, (value, query, key, number) in enumerate(places, 1):
            window, ids = windows[number], windows[number].prompt.ids
            shown = range(max(0, query - _BEFORE), min(len(ids), query + _AFTER + 1))
            row = {"unit": unit, "rank": rank, "value": value, "file": window.file, "position": window.start + query}
            row |= {"token": model.answer_label(ids[query]), "context": model.describe(ids[shown.start : query + 1])}
            rows.append(
                row
                | ({"key_position": window.start + key, "key_token": model.answer_label(ids[key])} if of_pairs else {})
            )
            near_key = range(max(0, key - _AROUND_A_KEY), min(len(ids), key + _AROUND_A_KEY + 1)) if of_pairs else ()
            for position in sorted({*shown, *near_key}) if drawn else ():
                at = around[rank - 1][query, position] if of_pairs else around[rank - 1][position, 0]
                unseen = of_pairs and model.cfg.masked and position > query
                cell = {
                    "token": model.answer_label(ids[position]),
                    "value": np.nan if unseen else float(at),
                    "chosen": position == query,
                }
                tokens.append({"unit": unit, "rank": rank, "position": window.start + position, **cell})
    if not rows:
        raise InterpError("The text has no token but the first, which skip_first leaves out.")
    return {"top_examples": pd.DataFrame(rows), "top_examples_tokens": pd.DataFrame(tokens)}


def _read(engine: Engine, prompts: Sequence[Prompt], target: Target, unit: int) -> list[Tensor]:
    """One unit's values in each window, [position, key or 1]."""
    site = target.site(engine.model)
    return [
        engine.read([each], [site], ("all",), lambda seen, _: _values(engine, seen[site], target)[:, unit])[0]
        for each in prompts
    ]


@chart("top-examples", "top_examples_tokens")
def draw_contexts(table: pd.DataFrame) -> Figure:
    values = table.value.to_numpy(dtype=float)
    scale, panels = ColourScale.fitted("value", [values], signed=bool((values < 0).any())), []
    for (model, site, layer, unit), rows in table.groupby(["model", "site", "layer", "unit"], sort=False):
        # Where a key is far from its query, the tokens between them are left out.
        gaps = rows[rows.groupby("rank").position.diff() > 1].assign(token="…", value=np.nan, chosen=False)
        shown = pd.concat([gaps, rows]).sort_index(kind="stable")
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
