"""The fast way to run variants of a bridged model: from the first edited layer, after the prefix's keys and values."""

import functools
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor

from interp.engine.changes import Changes, edited_positions
from interp.engine.whole import Whole
from interp.models.bridged.model import BridgedModel
from interp.models.bridged.runner import KeysAndValues, Past
from interp.models.inputs import AnyPrompt
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, Recorder, Tap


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
        self._keys_and_values = KeysAndValues()  # the clean run fills these in, if the model can reuse them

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
        outputs = []
        for layer, group in groupby(range(len(changes)), lambda variant: changes.entries[variant][0]):
            numbers = list(group)
            outputs.append(self._resume(layer, changes, range(numbers[0], numbers[-1] + 1)))
        return torch.cat(outputs, dim=1)

    def _resume(self, layer: int, changes: Changes, variants: range) -> Tensor:
        """Return the output of the variants that enter at this layer, [prompt, variant, ...]."""
        clean = self._clean  # this comes first, since it records the keys and values
        selected = changes.select(variants)
        start = min(edited_positions(selected), default=self.length - 1) if self._keys_and_values else 0
        tokens = self._inputs[0][:, start:].repeat_interleave(len(variants), 0)
        residual = clean.layer_inputs[layer][:, start:].repeat_interleave(len(variants), 0)
        output = self._bridged.residual(
            tokens,
            changes.tap(selected, variants, self._positions[start:]),
            start=(layer, residual) if layer else None,  # layer 0 may have an edit of the embedding
            past=Past(self._keys_and_values, start) if start else None,
        )
        output = output.unflatten(0, (-1, len(variants)))
        if not self._whole_text:
            return output[:, :, -1]
        prefix = clean.output[:, None, :start].expand(-1, len(variants), -1, -1)
        return torch.cat([prefix, output], dim=2)
