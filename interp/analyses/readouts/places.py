"""The places that a probe reads, and their activations, from the model or from a store."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from interp.analyses.harvests.store import Harvest
from interp.analyses.readouts.examples import Rows
from interp.data.prompts import Positions, Prompt, format_positions
from interp.edits import At, AtLike
from interp.engine.experiment import Experiment
from interp.engine.reading import read_activations, require_readable
from interp.engine.targets import Target, targets_of
from interp.errors import InterpError, NotApplicableError
from interp.models.heads import Head
from interp.models.model import HookedModel
from interp.results.declaration import place_in_grid
from interp.results.workplace import RehearsalOver

# Gives a place's activations in one layer, [row, position, unit, width].
Reader = Callable[["Place", int], Tensor]


@dataclass(frozen=True)
class Place:
    """An `At` as one model has it. Each of its positions, and each of its keys, is averaged over its own tokens."""

    at: At
    layers: tuple[int, ...]

    @property
    def name(self) -> str:
        """The place in words, without its layers."""
        units = f" {format_positions(cast(Positions, self.at.units))}" if self.at.units else ""
        keys = f", keys {format_positions(self._keys)}" if self._keys else ""
        return f"{self.at.site}{units} at {format_positions(self._positions)}{keys}"

    @property
    def parts(self) -> list[At]:
        """The place at each of its positions in turn, and within that at each of its keys."""
        keys: Sequence[Positions | None] = [(key,) for key in self._keys] if self._keys else [None]
        pairs = itertools.product(self._positions, keys)
        return [self.at.narrowed(layer=self.layers, positions=(position,), keys=key) for position, key in pairs]

    def joined(self, by_part: Sequence[Tensor]) -> Tensor:
        """Put the parts' activations, each [row, unit, width], into one tensor [row, position, unit, width]."""
        by_position_and_key = torch.stack(list(by_part), dim=1).unflatten(1, (len(self._positions), -1))
        return by_position_and_key.movedim(2, -1).flatten(-2)

    @property
    def _positions(self) -> Positions:
        return cast(Positions, self.at.positions)

    @property
    def _keys(self) -> Positions:
        return cast(Positions, self.at.keys or ())


def parse_places(at: AtLike | Iterable[AtLike]) -> list[At]:
    is_one = isinstance(at, At | Head | str | Mapping) or not isinstance(at, Iterable)
    ats = [At.of(cast(AtLike, place)) for place in ([at] if is_one else cast(Iterable[AtLike], at))]
    if not ats:
        raise InterpError("at is empty. Give a place, such as At('resid_post', positions='final').")
    return ats


def find_places(experiment: Experiment, ats: Sequence[At], store: Harvest | None) -> list[Place]:
    """Find the places in the experiment's model. Among several, one that this model lacks is noted and left out."""
    places = []
    refusals = []
    for at in ats:
        try:
            places.append(_find_place(experiment.model, at, store))
        except NotApplicableError as error:
            refusals.append((at, error))
    if not places:
        raise refusals[0][1]
    for at, _ in refusals:
        experiment.note(f"it has no {at.site}, so that probe is left out.")

    probes = [(place.name, layer) for place in places for layer in place.layers]
    if len(set(probes)) < len(probes):
        raise InterpError("at names one place twice. Give each once.")
    return places


def _find_place(model: HookedModel, at: At, store: Harvest | None) -> Place:
    targets = targets_of(model, at)
    if not at.keys and targets[0].has_every_key(model):
        raise InterpError(
            f"{at.site} has a value for each pair of tokens, so a probe needs both: the token that attends, and the "
            f"one that it attends to, as in At({at.site!r}, positions='second', keys='first')."
        )
    layers = store.layers(at) if store is not None else [target.layer for target in targets]
    return Place(at, tuple(dict.fromkeys(layers)))


def require_positions(model: HookedModel, rows: Rows, places: Sequence[Place]) -> list[Target]:
    """Refuse a place that some row lacks, or that the rows' store does not hold. Give a target for each place."""
    require_readable(model, rows.dataset, [part for place in places for part in place.parts], pool=True)
    if rows.store is not None:
        _require_same_tokens(rows.store, rows.dataset)
        for place in places:
            for layer in place.layers:
                rows.store.stored(place.at.narrowed(layer=layer))
    return [targets_of(model, place.at)[0] for place in places]


def _require_same_tokens(store: Harvest, prompts: Sequence[Prompt]) -> None:
    """Refuse a store unless each of its documents was run whole, as the prompt that its table gives."""
    starts = store.starts.tolist()
    if len(prompts) != len(starts) - 1:
        raise InterpError(f"The harvest in {store.folder} has empty documents. Harvest its table without those rows.")
    tokens = store.tokens
    offsets = store.offsets
    for prompt, (start, stop) in zip(prompts, itertools.pairwise(starts), strict=True):
        if tuple(tokens[start:stop].tolist()) != prompt.ids or offsets[stop - 1] != stop - start - 1:
            raise InterpError(
                f"Document {prompt.row} of the harvest in {store.folder} was not run as one prompt: it was cut into "
                "windows, or it is a chat. Harvest with a greater length, or give the probe the table itself."
            )


def open_reader(experiment: Experiment, rows: Rows, places: Sequence[Place]) -> Reader:
    """Run the model once for all the places or, with a store, prepare to read a layer at a time."""
    if rows.store is not None:
        in_grid = place_in_grid()
        if in_grid and in_grid.is_rehearsal:  # which would otherwise end at the first run of the model
            raise RehearsalOver
        return partial(_read_store, experiment.model, rows.store, rows.dataset)
    parts = [part for place in places for part in place.parts]
    by_part = dict(zip(parts, read_activations(experiment, rows.dataset, parts, pool=True), strict=True))

    def read(place: Place, layer: int) -> Tensor:
        return place.joined([by_part[part][layer][:, 0] for part in place.parts])

    return read


def _read_store(model: HookedModel, store: Harvest, prompts: Sequence[Prompt], place: Place, layer: int) -> Tensor:
    starts = store.starts.tolist()
    is_causal = model.cfg.causal
    by_part = []
    for part in place.parts:
        of_layer = part.narrowed(layer=layer)
        means = []
        for prompt, start in zip(prompts, starts, strict=False):
            queries = torch.tensor(prompt.resolve(cast(Positions, part.positions)))
            activations = store.read(of_layer, start + queries)
            if part.keys:
                keys = torch.tensor(prompt.resolve(cast(Positions, part.keys)))
                means.append(_mean_over_pairs(activations, queries, keys, is_causal))
            else:
                means.append(activations.mean(0))
        by_part.append(torch.stack(means))
    return place.joined(by_part)


def _mean_over_pairs(activations: Tensor, queries: Tensor, keys: Tensor, is_causal: bool) -> Tensor:
    """Average activations [query, unit, key] to [unit, 1], over the pairs whose key the query can attend to."""
    by_pair = activations[:, :, keys].transpose(1, 2)  # [query, key, unit]
    visible = by_pair[keys <= queries[:, None]] if is_causal else by_pair.flatten(0, 1)
    return visible.mean(0)[:, None]
