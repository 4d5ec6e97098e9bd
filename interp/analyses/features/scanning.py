"""Scanning a corpus or a harvest for the tokens, or the pairs of tokens, at which each unit of a site is largest."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from interp.analyses.harvests.store import Harvest
from interp.data.corpus import Corpus, Window, text_windows
from interp.data.prompts import Prompt
from interp.edits import At
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.engine.targets import Target
from interp.errors import InterpError
from interp.models.features.splice import Spliced
from interp.models.model import HookedModel
from interp.models.nn.keys import Keys, Mask
from interp.models.nn.sites import Site, short_name

# The tokens that an example shows, counted from its query and from its key.
AROUND_QUERY = range(-10, 3)
_AROUND_KEY = range(-2, 3)
_SHARDS_AT_ONCE = 8  # for each worker

# While a text is scanned, the leading candidates are a tensor [unit, candidate, column]. The columns are a candidate's
# value times the ranking's sign, its query's position, its key's position, the number of its window, and then any
# values at the tokens that it shows.
_VALUE = 0
_WINDOW = 3

_Candidates = tuple[
    Sequence[Window], list[Tensor]
]  # some windows, numbered from 0, and each ranking's candidates in them


@dataclass(frozen=True)
class Ranking:
    """What a scan ranks in one layer of one site, and how many examples it keeps for each unit."""

    at: At  # with its units listed
    target: Target
    k: int
    sign: int  # 1 for the largest values, and -1 for the smallest
    skip_first: bool
    keeps_contexts: bool


class Example(NamedTuple):
    """One of a unit's leading values, with its place. Positions are counted within the window."""

    value: float
    window: Window
    query: int
    key: int  # 0, unless the site has a value for each key
    context: dict[int, float]  # by position: the unit's value there or, at a site with keys, the query's value for it


def scan(
    experiment: Experiment, rankings: Sequence[Ranking], text: Corpus | Harvest, length: int
) -> list[list[list[Example]]]:
    """Return each ranking's examples by unit, the strongest first. Only the best so far stay in memory."""
    if isinstance(text, Harvest):
        parts = _scan_harvest(experiment, rankings, text)
    else:
        parts = _scan_corpus(experiment, rankings, text, length)
    leaders: list[Tensor] = []
    kept_windows: dict[int, Window] = {}
    n_windows = 0
    for windows, by_ranking in parts:
        for candidates in by_ranking:
            candidates[..., _WINDOW] += n_windows
        kept_windows.update(enumerate(windows, n_windows))
        n_windows += len(windows)
        leaders = _merged(rankings, leaders, by_ranking)
        numbers = torch.cat([candidates[..., _WINDOW].flatten() for candidates in leaders])
        kept_windows = {number: kept_windows[number] for number in numbers.long().unique().tolist()}
    if not leaders:
        raise InterpError("There is no text to scan: the corpus has no document, or only empty ones.")
    return [
        [_as_examples(of_unit, kept_windows, ranking.sign) for of_unit in candidates.tolist()]
        for ranking, candidates in zip(rankings, leaders, strict=True)
    ]


def _as_examples(candidates: list[list[float]], windows: Mapping[int, Window], sign: int) -> list[Example]:
    examples = []
    for value, query, key, number, *shown_values in candidates:
        if value == -math.inf:  # a hidden place leads only if the text has fewer than k others
            continue
        window = windows[int(number)]
        shown = [int(query) + offset for offset in AROUND_QUERY] + [int(key) + offset for offset in _AROUND_KEY]
        by_position = sorted(zip(shown, shown_values, strict=False))
        context = {position: there for position, there in by_position if 0 <= position < len(window.prompt.ids)}
        examples.append(Example(sign * value, window, int(query), int(key), context))
    return examples


def _scan_corpus(
    experiment: Experiment, rankings: Sequence[Ranking], corpus: Corpus, length: int
) -> Iterator[_Candidates]:
    model = experiment.model
    all_windows = partial(text_windows, model, corpus, length, experiment.options.bos, rankings[0].skip_first)
    n_windows = sum(1 for _ in all_windows())
    work = partial(_leaders_of_shard, rankings=rankings)
    remaining = experiment.progress.track(all_windows(), n_windows, f"{experiment.name}: scanning")
    n_at_once = _SHARDS_AT_ONCE * experiment.executor.width * experiment.shard_size
    while windows := list(itertools.islice(remaining, n_at_once)):
        shards = split([window.prompt for window in windows])
        yield from zip(split(windows), experiment.executor.map(model, work, shards), strict=True)


def _leaders_of_shard(engine: Engine, prompts: Sequence[Prompt], rankings: Sequence[Ranking]) -> list[Tensor]:
    """Return each ranking's leading candidates in some windows, which are numbered from 0."""
    model = engine.model
    sites = [ranking.target.site(model) for ranking in rankings]

    def leaders_of_batch(activations: Mapping[Site, Tensor], indices: Tensor) -> list[Tensor]:
        return [
            _leaders(engine, ranking, _units_of(ranking, activations[site]), indices)
            for ranking, site in zip(rankings, sites, strict=True)
        ]

    leaders: list[Tensor] = []
    for _, of_batch in engine.read_batches(prompts, list(dict.fromkeys(sites)), ("all",), leaders_of_batch):
        leaders = _merged(rankings, leaders, of_batch)
    return leaders


def _units_of(ranking: Ranking, activations: Tensor) -> Tensor:
    return activations[:, :, list(ranking.target.units or ())]


def _scan_harvest(experiment: Experiment, rankings: Sequence[Ranking], store: Harvest) -> Iterator[_Candidates]:
    """Rank what is stored, a window at a time. The model is not run, though its dictionaries may be."""
    model = experiment.model
    engine = Engine(model)
    n_windows = int((store.offsets == 0).sum())
    only_window = torch.zeros(1, dtype=torch.long)
    for first_row, window in experiment.progress.track(store.windows(), n_windows, f"{experiment.name}: scanning"):
        rows = slice(first_row, first_row + len(window.prompt.ids))
        features_of = functools.cache(partial(_features, model, store, rows))
        activations = (_stored_activations(model, store, ranking, rows, features_of) for ranking in rankings)
        pairs = zip(rankings, activations, strict=True)
        yield [window], [_leaders(engine, ranking, values, only_window) for ranking, values in pairs]


def _stored_activations(
    model: HookedModel, store: Harvest, ranking: Ranking, rows: slice, features_of: Callable[[Spliced], Tensor]
) -> Tensor:
    """Return the ranked units in one window, [1, position, unit, width]."""
    site = ranking.target.site(model)
    if "feature" in site.axes and not store.holds(ranking.at):
        return _units_of(ranking, features_of(model.dictionaries[site]))
    activations = store.read(ranking.at, rows)[None]
    return activations[..., : activations.shape[1]] if "key" in site.axes else activations


@torch.no_grad()
def _features(model: HookedModel, store: Harvest, rows: slice, spliced: Spliced) -> Tensor:
    """Compute a dictionary's features in one window, [1, position, feature, 1], from the site that it reads."""
    source = spliced.source
    hook = str(source.name).split(".", 2)[-1]
    _, unit_numbers = model.find_site(hook)
    indices = list(spliced.units or range(len(unit_numbers)))
    at = At(short_name(hook), spliced.sites[0].layer(), [unit_numbers[index] for index in indices])
    stored = store.read(at, rows)
    whole = stored.new_zeros(1, len(stored), len(unit_numbers), stored.shape[-1])
    whole[0, :, indices] = stored
    features = spliced.dictionary.encode(spliced.flat(source, source.from_units(whole))[0])
    features[: spliced.skips_first] = 0
    return features[None, :, :, None]


def _leaders(engine: Engine, ranking: Ranking, activations: Tensor, window_numbers: Tensor) -> Tensor:
    """Return each unit's leading candidates in a batch of its activations, [prompt, position, unit, width]."""
    has_keys = "key" in ranking.target.site(engine.model).axes
    values = activations.transpose(1, 2)  # [prompt, unit, position, key or 1] from here on
    if not has_keys and values.shape[-1] > 1:
        values = values.norm(dim=-1, keepdim=True)
    is_hidden = _hidden_places(engine.model, activations, ranking)
    engine.require_finite(values.masked_fill(is_hidden, 0))

    by_unit = (ranking.sign * values).masked_fill(is_hidden, -torch.inf).transpose(0, 1).flatten(1)
    top_values, places = by_unit.topk(min(ranking.k, by_unit.shape[1]))
    prompts, queries, keys = torch.unravel_index(places, (len(values), *values.shape[2:]))
    columns = [column[..., None] for column in (top_values, queries, keys, window_numbers[prompts])]
    if ranking.keeps_contexts:
        columns += _contexts(values, prompts, queries, keys if has_keys else None)
    return torch.cat([column.cpu().double() for column in columns], dim=-1)


def _contexts(values: Tensor, prompts: Tensor, queries: Tensor, keys: Tensor | None) -> list[Tensor]:
    """Return the values at the tokens that some candidates show, as tensors [unit, candidate, token].

    `values` is [prompt, unit, position, key or 1], and the other tensors are [unit, candidate].
    """
    _, n_units, length, _ = values.shape
    units = torch.arange(n_units, device=values.device)[:, None, None]

    def around(positions: Tensor, offsets: Iterable[int]) -> Tensor:
        return (positions[..., None] + positions.new_tensor(list(offsets))).clamp(0, length - 1)

    if keys is None:
        return [values[prompts[..., None], units, around(queries, AROUND_QUERY), 0]]
    shown_keys = around(queries, AROUND_QUERY), around(keys, _AROUND_KEY)
    return [values[prompts[..., None], units, queries[..., None], shown] for shown in shown_keys]


def _hidden_places(model: HookedModel, activations: Tensor, ranking: Ranking) -> Tensor:
    """Mark what is not ranked, [position, key or 1], in a batch of activations [prompt, position, unit, width]."""
    length = activations.shape[1]
    if "key" in ranking.target.site(model).axes:
        mask = model.attentions[ranking.target.layer].mask if model.native else Mask(causal=True)
        is_hidden = mask.hidden(0, length, Keys(activations))
        is_hidden[:, 0] |= ranking.skip_first
    else:
        is_hidden = torch.zeros(length, 1, dtype=torch.bool, device=activations.device)
    is_hidden[0] |= ranking.skip_first
    return is_hidden


def _merged(rankings: Sequence[Ranking], earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
    """Keep each unit's k largest candidates, in falling order. Of equal ones, the earlier comes first."""
    if not earlier:
        return list(later)
    merged = []
    for ranking, *parts in zip(rankings, earlier, later, strict=True):
        candidates = torch.cat(parts, dim=1)
        order = candidates[..., _VALUE].argsort(dim=1, descending=True, stable=True)[:, : ranking.k]
        merged.append(candidates.gather(1, order[..., None].expand(-1, -1, candidates.shape[-1])))
    return merged
