"""The fast way to run variants of a bridged model: from the first edited layer, after the prefix's keys and values."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor

from interp.engine.changes import Changes, chained, edited_positions
from interp.engine.targets import layer_of
from interp.engine.whole import Whole
from interp.models.bridged.model import BridgedModel
from interp.models.bridged.runner import KeysAndValues, Past, as_state
from interp.models.inputs import AnyPrompt
from interp.models.model import HookedModel
from interp.models.nn.attention import PerPosition
from interp.models.nn.sites import NO_EDITS, Recorder, Site, Tap


def can_resume(model: HookedModel) -> bool:
    return isinstance(model, BridgedModel) and model.shortcuts.restarts and not model.is_hooked


def reruns_prefix(model: HookedModel) -> bool:
    """Say whether this is a bridged model that cannot reuse the keys and values of the positions before an edit."""
    return isinstance(model, BridgedModel) and not model.shortcuts.reuses_prefix


class _CleanRun(NamedTuple):
    layer_inputs: list[Tensor]  # for each layer, [prompt, position, d_model]
    output: Tensor  # of the last layer, [prompt, position, d_model]


class Resumed(Whole):
    """A `Runner` for a model that `can_resume`. The variants that enter at one layer make one pass of the module.

    Gradients still take whole sequences.
    """

    def __init__(self, model: HookedModel, prompts: Sequence[AnyPrompt], whole_text: bool = False) -> None:
        super().__init__(model, prompts, whole_text)
        self._bridged = cast(BridgedModel, model)
        self._n_layers = len(model.blocks)
        self._keys_and_values = KeysAndValues()  # the clean run fills these in, if the model can reuse them
        self.on_state: Callable[[range, int, PerPosition], None] | None = None  # see `KeepingRunner`

    def clean_states(self) -> Iterator[tuple[int, PerPosition]]:
        _ = self._clean  # which records them
        for layer, keys_and_values in self._keys_and_values.items():
            yield layer, as_state(keys_and_values)

    @functools.cached_property
    def _clean(self) -> _CleanRun:
        sites = self._bridged.sites("hook_resid_pre")
        recorder = Recorder(sites, self._positions)
        record = self._keys_and_values if self._bridged.shortcuts.reuses_prefix else None
        output = self._bridged.residual(self._inputs[0], recorder, record=record)
        return _CleanRun([recorder.seen[site][:, :, 0] for site in sites], output)

    def final(self, tap: Tap = NO_EDITS) -> Tensor:
        if tap.edits:
            return super().final(tap)
        return self._clean.output if self._whole_text else self._clean.output[:, -1]

    def vary(self, changes: Changes) -> Tensor:
        outputs = [self._output(layer, changes, variants) for layer, variants in _by_layer(changes, self._n_layers)]
        return torch.cat(outputs, dim=1)

    def observe(self, changes: Changes, sites: Sequence[Site], positions: Sequence[int]) -> dict[Site, Tensor]:
        layers = [layer_of(site) for site in sites]
        by_group = []
        for layer, variants in _by_layer(changes, latest=min(layers)):
            start = min(self._start(changes, variants), *positions)
            recorder = Recorder(sites, self._positions[list(positions)] - start)
            editing = changes.tap(changes.select(variants), variants, self._positions[start:])
            self._resume(layer, start, variants, chained([editing, recorder], editing.positions), max(layers) + 1)
            by_group.append({site: seen.unflatten(0, (-1, len(variants))) for site, seen in recorder.seen.items()})
        return {site: torch.cat([observed[site] for observed in by_group], dim=1) for site in sites}

    def _output(self, layer: int, changes: Changes, variants: range) -> Tensor:
        """Return the output of the variants that enter at this layer, [prompt, variant, ...]."""
        start = self._start(changes, variants)
        tap = changes.tap(changes.select(variants), variants, self._positions[start:])
        output = self._resume(layer, start, variants, tap, self._n_layers)
        if not self._whole_text:
            return output[:, :, -1]
        prefix = self._clean.output[:, None, :start].expand(-1, len(variants), -1, -1)
        return torch.cat([prefix, output], dim=2)

    def _start(self, changes: Changes, variants: range) -> int:
        """Give the first position that these variants must run again."""
        _ = self._clean  # this comes first, since it records the keys and values
        if not self._keys_and_values:
            return 0
        return min(edited_positions(changes.select(variants)), default=self.length - 1)

    def _resume(self, layer: int, start: int, variants: range, tap: Tap, stop_at_layer: int) -> Tensor:
        """Run from a layer and a position on, and give the residual stream [prompt, variant, position, d_model]."""
        n_variants = len(variants)
        tokens = self._inputs[0][:, start:].repeat_interleave(n_variants, 0)
        residual = self._clean.layer_inputs[layer][:, start:].repeat_interleave(n_variants, 0)
        recorded = KeysAndValues()
        output = self._bridged.residual(
            tokens,
            tap,
            stop_at_layer,
            start=(layer, residual) if layer else None,  # layer 0 may have an edit of the embedding
            past=Past(self._keys_and_values, start) if start else None,
            record=recorded if self.on_state else None,
        )
        if self.on_state:
            for recorded_layer, keys_and_values in recorded.items():
                self.on_state(variants, recorded_layer, as_state(keys_and_values))
        return output.unflatten(0, (-1, n_variants))


def _by_layer(changes: Changes, latest: int) -> Iterator[tuple[int, range]]:
    """Yield each layer with the variants that enter at it. Those that could enter after `latest` enter there."""
    for layer, group in groupby(range(len(changes)), lambda variant: min(changes.entries[variant][0], latest)):
        numbers = list(group)
        yield layer, range(numbers[0], numbers[-1] + 1)
