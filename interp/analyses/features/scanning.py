"""Scanning a text for the tokens, or the pairs of tokens, at which each unit of a site is largest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from interp.data.corpus import Passage, Window, text_windows
from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.engine.variants import Target
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.nn.keys import Keys, Mask
from interp.models.nn.sites import Site

# While a text is scanned, the leading candidates are a tensor [unit, candidate, 4]. The last axis holds a candidate's
# value times the ranking's sign, its query's position, its key's position, and the number of its window.
_VALUE = 0
_WINDOW = 3


@dataclass(frozen=True)
class Ranking:
    """What a scan ranks, and how many examples it keeps for each unit."""

    target: Target
    k: int
    sign: int  # 1 for the largest values, and -1 for the smallest
    skip_first: bool


class Example(NamedTuple):
    """One of a unit's leading values, with its place. Positions are counted within the window."""

    value: float
    window: Window
    query: int
    key: int  # 0, unless the site has a value for each key


def scan(experiment: Experiment, ranking: Ranking, files: Sequence[Path], length: int) -> list[list[Example]]:
    """Return each unit's examples, the strongest first. Only the best so far, and their windows, stay in memory."""
    model = experiment.model
    work = partial(_leaders_of_shard, ranking=ranking)
    n_pieces = sum(1 for file in files for _ in Passage(file).pieces())
    pieces = text_windows(model, files, length, experiment.options.bos, ranking.skip_first)

    leaders = None
    kept_windows: dict[int, Window] = {}
    n_windows = 0
    for windows in experiment.progress.track(pieces, n_pieces, f"{experiment.name}: scanning"):
        prompts = [window.prompt for window in windows]
        by_shard = experiment.executor.map(model, work, split(prompts))
        for shard, candidates in zip(split(windows), by_shard, strict=True):
            candidates[..., _WINDOW] += n_windows
            kept_windows.update(enumerate(shard, n_windows))
            n_windows += len(shard)
            if leaders is not None:
                candidates = torch.cat([leaders, candidates], dim=1)
            leaders = _largest(candidates, ranking.k)
            still_needed = leaders[..., _WINDOW].long().unique().tolist()
            kept_windows = {number: kept_windows[number] for number in still_needed}
    if leaders is None:
        raise InterpError(f"There is no text to scan in {', '.join(map(str, files))}.")
    return [_as_examples(of_unit, kept_windows, ranking.sign) for of_unit in leaders.tolist()]


def _as_examples(candidates: list[list[float]], windows: Mapping[int, Window], sign: int) -> list[Example]:
    examples = []
    for value, query, key, number in candidates:
        if value > -torch.inf:  # a hidden place leads only if the text has fewer than k others
            examples.append(Example(sign * value, windows[int(number)], int(query), int(key)))
    return examples


def _leaders_of_shard(engine: Engine, prompts: Sequence[Prompt], ranking: Ranking) -> Tensor:
    """Return each unit's leading candidates in some windows, which are numbered from 0."""
    site = ranking.target.site(engine.model)

    def leaders_of_batch(activations: Mapping[Site, Tensor], indices: Tensor) -> Tensor:
        values = ranking.sign * _ranked_values(engine.model, activations[site], ranking.target)
        engine.require_finite(values)
        is_hidden = _hidden_places(engine.model, activations[site], ranking)
        by_unit = values.masked_fill(is_hidden, -torch.inf).transpose(0, 1).flatten(1)
        top_values, places = by_unit.topk(min(ranking.k, by_unit.shape[1]))
        rows, queries, keys = torch.unravel_index(places, (len(indices), *values.shape[2:]))
        columns = top_values, queries, keys, indices[rows]
        return torch.stack([column.cpu().double() for column in columns], dim=-1)

    batches = engine.read_batches(prompts, [site], ("all",), leaders_of_batch)
    candidates = torch.cat([leaders for _, leaders in batches], dim=1)
    return _largest(candidates, ranking.k)


def _ranked_values(model: HookedModel, activations: Tensor, target: Target) -> Tensor:
    """Turn activations [prompt, position, unit, width] into what is ranked, [prompt, unit, position, key or 1]."""
    if target.units:
        activations = activations[:, :, list(target.units)]
    by_unit = activations.transpose(1, 2)
    if "key" in target.site(model).axes or by_unit.shape[-1] == 1:
        return by_unit
    return by_unit.norm(dim=-1, keepdim=True)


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


def _largest(candidates: Tensor, k: int) -> Tensor:
    """Keep each unit's k largest candidates, in falling order. Of equal ones, the earlier comes first."""
    order = candidates[..., _VALUE].argsort(dim=1, descending=True, stable=True)[:, :k]
    return candidates.gather(1, order[..., None].expand(-1, -1, candidates.shape[-1]))


def values_in_windows(
    experiment: Experiment, target: Target, unit_index: int, examples: Sequence[Example]
) -> list[Tensor]:
    """Return one unit's values in each example's window, [position, key or 1]. The index counts the target's units."""
    work = partial(_read_unit, target=target, unit_index=unit_index)
    shards = split([example.window.prompt for example in examples])
    return [values for of_shard in experiment.map(work, shards, "contexts") for values in of_shard]


def _read_unit(engine: Engine, prompts: Sequence[Prompt], target: Target, unit_index: int) -> list[Tensor]:
    site = target.site(engine.model)

    def values_of_unit(activations: Mapping[Site, Tensor], _: Tensor) -> Tensor:
        return _ranked_values(engine.model, activations[site], target)[:, unit_index]

    return [engine.read([prompt], [site], ("all",), values_of_unit)[0] for prompt in prompts]
