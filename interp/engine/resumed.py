"""The fast way to run variants of a bridged model: from the first edited layer, after the prefix's keys and values."""

import functools
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from interp.engine.changes import Changes, edited_positions
from interp.engine.whole import Whole
from interp.models.bridged.model import BridgedModel
from interp.models.bridged.runner import KeysAndValues, Past
from interp.models.inputs import AnyPrompt
from interp.models.nn.sites import NO_EDITS, Recorder, Tap


class Resumed(Whole):
    """The variants that enter at one layer make one pass of the module. Gradients still take whole sequences."""

    def __init__(self, model: BridgedModel, prompts: Sequence[AnyPrompt], whole_text: bool = False) -> None:
        super().__init__(model, prompts, whole_text)
        self._bridged, self._kept = model, KeysAndValues()

    @functools.cached_property
    def _clean(self) -> tuple[list[Tensor], Tensor]:
        """Each layer's input, and the last one's output."""
        model, sites = self._bridged, self._bridged.sites("hook_resid_pre")
        recorder, record = Recorder(sites, self._positions), self._kept if model.shortcuts.reuses_prefix else None
        output = model.residual(self._inputs[0], recorder, record=record)
        return [recorder.seen[site][:, :, 0] for site in sites], output

    def final(self, tap: Tap = NO_EDITS) -> Tensor:
        if tap.edits:
            return super().final(tap)
        return self._clean[1] if self._whole_text else self._clean[1][:, -1]

    def vary(self, changes: Changes) -> Tensor:
        (inputs, clean), outputs = self._clean, []
        for layer, group in groupby(range(len(changes)), lambda variant: changes.entries[variant][0]):
            first, *others = group
            variants = range(first, first + 1 + len(others))
            own = changes.select(variants)
            start = min(edited_positions(own), default=self.length - 1) if self._kept else 0
            tokens, x = (
                each[:, start:].repeat_interleave(len(variants), 0) for each in (self._inputs[0], inputs[layer])
            )
            found = self._bridged.residual(
                tokens,
                changes.tap(own, variants, self._positions[start:]),
                start=(layer, x) if layer else None,  # layer 0 may have an edit of the embedding
                past=Past(self._kept, start) if start else None,
            ).unflatten(0, (-1, len(variants)))
            before = clean[:, None, :start].expand(-1, len(variants), -1, -1)
            outputs.append(torch.cat([before, found], dim=2) if self._whole_text else found[:, :, -1])
        return torch.cat(outputs, dim=1)
