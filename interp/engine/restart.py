"""The fast way to run variants: restart from the clean run, at the first layer and position that an edit changes."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp.engine.changes import Changes, chained, edited_positions
from interp.engine.clean import CleanRuns, left_padded, segments_of
from interp.engine.targets import Target, is_after_attention, layer_of
from interp.engine.where import Where
from interp.models.model import HookedModel
from interp.models.nn.attention import PerPosition
from interp.models.nn.block import Block
from interp.models.nn.sites import EMBED, Recorder, Site, Tap
from interp.models.nn.sixteen_bits import by_differences
from interp.models.text import Ids

_FEWEST_FOR_DIFFERENCES = 4  # variants, to repay the unedited row that runs beside them


def can_restart(model: HookedModel) -> bool:
    return model.native and model.reads_text and model.cfg.causal and not model.is_hooked


class _Attended(NamedTuple):
    """Some variants in the middle of a block: attention is done, and the MLP is still to come."""

    variants: range
    positions: frozenset[int]  # those at which the rest of the block must be run
    residual: Tensor  # the block's input, [prompt, variant, position, d_model]
    z: Tensor  # [prompt, variant, position, head, d_head]


class Restart:
    """A `Runner` for a model that `can_restart`. Tensors of variants are [prompt, variant, position, ...].

    In a causal model an edit cannot affect earlier layers or earlier positions, so those come from the clean run.
    With `differences`, variants are multiplied as `by_differences` says.
    """

    def __init__(
        self, model: HookedModel, clean: CleanRuns, prompts: Sequence[Ids], whole_text: bool, differences: bool
    ) -> None:
        self._model = model
        self._clean = clean
        self._whole_text = whole_text
        self._differences = differences
        self._embed = Target(EMBED, 0, None, ()).site(model)
        self._last_layer = len(model.blocks) - 1
        self._nodes = clean.run(prompts)  # [prompt, position]
        self._tokens = left_padded(prompts)
        self.length: int = self._tokens.shape[1]
        self._positions = torch.arange(self.length, device=model.device)
        padding = (self._tokens < 0).sum(1, keepdims=True)
        self._padding = torch.from_numpy(padding).to(model.device) if padding.any() else None
        self._segments = segments_of(model, self._tokens)
        self._as_tensor = functools.cache(functools.partial(torch.tensor, device=model.device))
        self.on_state: Callable[[range, int, PerPosition], None] | None = None  # see `KeepingRunner`

    def clean_states(self) -> Iterator[tuple[int, PerPosition]]:
        for layer in range(self._last_layer + 1):
            yield layer, self._past(layer, self.length) or {}

    def final(self) -> Tensor:
        return self._clean_output if self._whole_text else self._clean_output[:, 0]

    @functools.cached_property
    def _clean_output(self) -> Tensor:
        """The clean run's last residual at the positions that are read, [prompt, position, d_model]."""
        nodes = self._nodes if self._whole_text else self._nodes[:, -1:]
        residual = self._clean.residual(self._last_layer, nodes)
        z = self._clean.z(self._last_layer, nodes)
        return self._model.blocks[-1].finish(residual, z)

    def read(self, sites: Sequence[Site], where: Where) -> dict[Site, Tensor]:
        """Return each site's clean activations, [prompt, position, unit, width].

        The clean runs keep z and the residual stream. For any other site, its block is run again.
        """
        nodes = where.pick(self._nodes)
        activations = {}
        for site in sites:
            stored = self._stored(site, nodes)
            if stored is not None:
                activations[site] = stored
        missing = [site for site in sites if site not in activations]
        start = min(where.anywhere, default=self.length - 1)
        recorder = Recorder(missing, self._positions[: self.length - start])
        recorder.positions = self._positions[start:]

        if recorder.wants(self._embed):
            self._embedded(start, 1, recorder)
            for site in list(recorder.seen):
                activations[site] = where.pick(recorder.seen.pop(site), start)
            missing = [site for site in missing if site not in activations]
        for layer in sorted({site.layer() for site in missing}):
            self._record_block(layer, start, [site for site in missing if site.layer() == layer], recorder)
            for site in reversed(list(recorder.seen)):
                activations[site] = where.pick(recorder.seen.pop(site), start)
        return activations

    def _stored(self, site: Site, nodes: Tensor) -> Tensor | None:
        """Return a site's activations at the nodes [prompt, position], if they follow from what the clean runs keep."""
        layer = layer_of(site)
        block = self._model.blocks[layer]
        if site is block.attn.hook_z:
            return self._clean.z(layer, nodes)
        if site is block.hook_resid_pre:
            return site.to_units(self._clean.residual(layer, nodes))
        if site is block.hook_resid_post and layer < self._last_layer:
            return site.to_units(self._clean.residual(layer + 1, nodes))
        return None

    def _record_block(self, layer: int, start: int, sites: Sequence[Site], recorder: Recorder) -> None:
        """Run one block on its clean input from the position `start` on, as far as it takes to record the sites."""
        block = self._model.blocks[layer]
        residual = self._clean.residual(layer, self._nodes[:, start:])
        if all(is_after_attention(site) for site in sites):
            z = self._clean.z(layer, self._nodes[:, start:])
        else:
            queries, state = block.project(recorder(block.hook_resid_pre, residual), self._in_prompts(start), recorder)
            z = block.attend(queries, state, self._past(layer, start), recorder, self._segments)
            del queries, state  # to make room for the MLP
        if any(site not in recorder.seen for site in sites):  # most of a block's arithmetic comes after attention
            block.finish(residual, z, recorder)

    def rerun(self, tap: Tap, n_positions: int, first_layer: int = 0) -> Tensor:
        start = self.length - n_positions
        tap.positions = self._positions[start:]
        nodes = self._nodes[:, start:]
        first_block = self._model.blocks[first_layer]
        if tap.wants(self._embed):
            residual = self._embedded(start, 1, tap)
        elif first_layer < self._last_layer and _wanted(first_block, tap) <= {first_block.hook_resid_post}:
            first_layer += 1
            residual = tap(first_block.hook_resid_post, self._clean.residual(first_layer, nodes))
        else:
            residual = self._clean.residual(first_layer, nodes)

        positions = self._in_prompts(start)
        for layer in range(first_layer, self._last_layer + 1):
            block = self._model.blocks[layer]
            past = self._past(layer, start)
            if layer < self._last_layer or self._whole_text or _wanted(block, tap):
                residual = block(residual, positions, past, tap, segments=self._segments)
            else:  # nothing needs this block's output before the final position
                queries, state = block.project(residual, positions, asking=slice(-1, None))
                residual = block.finish(residual[:, -1:], block.attend(queries, state, past, segments=self._segments))
        return self._output(residual[:, None])[:, 0]

    def vary(self, changes: Changes) -> Tensor:
        """Return the output of each variant, [prompt, variant, ...].

        A variant joins the batch where its first edit is, and each layer then multiplies all that have joined at once.
        """
        start = min(changes.positions(), default=self.length - 1)
        first_layer, _ = changes.entries[0]
        residual = self._clean_input(0, self._nodes[:, start:], n_variants=0)
        for layer in range(first_layer, self._last_layer + 1):
            residual = self._layer(layer, residual, changes, start)
        return self._output(residual)

    def observe(self, changes: Changes, sites: Sequence[Site], positions: Sequence[int]) -> dict[Site, Tensor]:
        start = min([*changes.positions(), *positions], default=self.length - 1)
        nodes = self._nodes[:, start:]
        layers = [layer_of(site) for site in sites]
        residual = self._clean_input(0, nodes, n_variants=0)
        for layer in range(changes.entries[0][0], min(layers)):
            residual = self._layer(layer, residual, changes, start)

        # From the first layer that is observed, every variant runs whole blocks.
        variants = range(len(changes))
        residual = self._with_joined(min(layers), residual, nodes, len(variants)).flatten(0, 1)
        in_prompts = self._in_prompts(start, len(variants))
        recorder = Recorder(sites, self._index(positions) - start)
        for layer in range(min(layers), max(layers) + 1):
            editing = changes.tap(changes.select(variants, layer), variants, self._positions[start:])
            tap = chained([editing, recorder], editing.positions)
            if layer == 0 and tap.wants(self._embed):
                residual = self._embedded(start, len(variants), tap)
            residual = self._model.blocks[layer](
                residual, in_prompts, self._past(layer, start), tap, None, self._segments
            )
        return {site: seen.unflatten(0, (-1, len(variants))) for site, seen in recorder.seen.items()}

    def send(self, changes: Changes, receivers: Sequence[Site]) -> dict[Site, Tensor]:
        edited = sorted(changes.positions())
        positions = self._index(edited)
        nodes = self._nodes[:, positions]
        layers = [site.layer() for site in receivers]
        recorder = Recorder(receivers, self._positions[: len(edited)])

        residual = self._clean_input(0, nodes, n_variants=0)
        for layer in range(min(changes.entries[0][0], *layers), max(layers) + 1):
            block = self._model.blocks[layer]
            variants = range(len(changes) if layer >= min(layers) else bisect_right(changes.entries, (layer, True)))
            inputs = self._with_joined(layer, residual, nodes, len(variants)).flatten(0, 1)
            tap = chained([changes.tap(changes.select(variants, layer), variants, positions), recorder], positions)
            if layer == 0 and tap.wants(self._embed):
                inputs = self._embeddings(self._tokens[:, edited], len(variants), positions, tap)
            inputs = tap(block.hook_resid_pre, inputs)
            if any(site.layer() == layer and not is_after_attention(site) for site in receivers):
                block.project(inputs, positions, recorder)
            if len(recorder.seen) < len(receivers):
                z = tap(block.attn.hook_z, self._clean_z(layer, nodes, len(variants)).flatten(0, 1))
                residual = block.finish(inputs, z, tap).unflatten(0, (len(nodes), -1))
        return {site: seen.unflatten(0, (len(nodes), -1)) for site, seen in recorder.seen.items()}

    def _with_joined(self, layer: int, residual: Tensor, nodes: Tensor, n_variants: int) -> Tensor:
        """Add clean inputs to a layer's `residual` [prompt, variant, position, d_model], until it has `n_variants`."""
        n_joining = n_variants - residual.shape[1]
        return torch.cat([residual, self._clean_input(layer, nodes, n_joining)], dim=1) if n_joining else residual

    def _layer(self, layer: int, residual: Tensor, changes: Changes, start: int) -> Tensor:
        """Run one layer from the position `start` on.

        `residual` is the layer's input for the variants that have joined so far, [prompt, variant, position, d_model].
        Returns its output for those variants, and for the ones that join in this layer.
        """
        nodes = self._nodes[:, start:]
        attending = range(bisect_left(changes.entries, (layer, True)))
        # These first differ after attention, so the z of the clean run, or of their parent, will do for them.
        joining = range(attending.stop, bisect_right(changes.entries, (layer, True)))
        entering = range(residual.shape[1], attending.stop)  # these first differ in this layer's attention
        if entering:
            inputs = self._clean_input(layer, nodes, len(entering))
            if changes.forks(entering):
                inputs = changes.inherit(entering, inputs, residual)
            residual = torch.cat([residual, inputs], dim=1)
            del inputs

        finished: list[Tensor] = []
        for part in self._through_attention(layer, residual, changes, start, attending, joining):
            output = self._finish(layer, part, changes)
            if layer == self._last_layer:
                output = output[:, :, -len(self._positions_read(layer, start)) :]
            elif len(part.positions) < self.length - start:
                # A variant that joins here keeps the output of the run that it copies, wherever it edits nothing.
                unchanged = self._clean_input(layer + 1, nodes, len(part.variants))
                if changes.forks(joining):
                    unchanged = changes.inherit(part.variants, unchanged, finished[0])
                output = unchanged.index_copy(2, self._index(part.positions) - start, output)
            finished.append(output)
        return finished[0] if len(finished) == 1 else torch.cat(finished, dim=1)

    def _positions_read(self, layer: int, start: int) -> frozenset[int]:
        """Return the positions from `start` on at which the readout takes this layer's output."""
        if layer != self._last_layer:
            return frozenset()
        if self._whole_text:
            return frozenset(range(start, self.length))
        return frozenset([self.length - 1])

    def _through_attention(
        self, layer: int, residual: Tensor, changes: Changes, start: int, attending: range, joining: range
    ) -> list[_Attended]:
        """Bring the attending variants, and then the joining ones, to the point after this layer's attention.

        Few positions need the MLP. The last layer's output is needed only where it is read, and a variant that joins
        after attention differs only where it edits.
        """
        everywhere = frozenset(range(start, self.length))
        read = self._positions_read(layer, start)
        joining_positions = (read | edited_positions(changes.select(joining, layer))) or everywhere
        attending_positions = everywhere
        if layer == self._last_layer:
            attending_positions = read | edited_positions(changes.select(attending, layer))
            if changes.forks(joining):  # a parent must have every position that its children copy
                attending_positions |= joining_positions

        parts = []
        if attending:
            parts.append(self._attend(layer, residual, changes, start, attending_positions))
        if joining:
            parents = parts[0] if changes.forks(joining) else None
            parts.append(self._join(layer, changes, joining, joining_positions, parents))
        if len(parts) == 2 and attending_positions == joining_positions:  # one larger product is faster than two
            both_residuals = torch.cat([part.residual for part in parts], dim=1)
            both_z = torch.cat([part.z for part in parts], dim=1)
            return [_Attended(range(joining.stop), joining_positions, both_residuals, both_z)]
        return parts

    def _join(
        self, layer: int, changes: Changes, variants: range, positions: frozenset[int], parents: _Attended | None
    ) -> _Attended:
        """Start variants after attention, each as a copy of its parent or, if it has none, of the clean run."""
        nodes = self._nodes[:, self._index(positions)]
        residual = self._clean_input(layer, nodes, len(variants))
        z = self._clean_z(layer, nodes, len(variants))
        if parents is not None:
            columns = torch.searchsorted(self._index(parents.positions), self._index(positions))
            residual = changes.inherit(variants, residual, parents.residual[:, :, columns])
            z = changes.inherit(variants, z, parents.z[:, :, columns])
        return _Attended(variants, positions, residual, z)

    def _attend(self, layer: int, inputs: Tensor, changes: Changes, start: int, needed: frozenset[int]) -> _Attended:
        """Run attention on `inputs` [prompt, variant, position, d_model], and keep the `needed` positions.

        Every position from `start` on gives its key and value.
        """
        block = self._model.blocks[layer]
        variants = range(inputs.shape[1])
        positions = self._positions[start:]
        early_changes = [change for change in changes.select(variants, layer) if not change.target.after_attention]
        first_query = start if early_changes else min(needed)
        n_unedited = self._n_unedited(variants)
        if n_unedited:
            inputs = torch.cat([self._clean_input(layer, self._nodes[:, start:], 1), inputs], dim=1)
        n_prompts, side_by_side = inputs.shape[:2]

        tap = changes.tap(early_changes, variants, positions, n_unedited)
        residual = self._embedded(start, side_by_side, tap) if tap.wants(self._embed) else inputs.flatten(0, 1)
        residual = tap(block.hook_resid_pre, residual)
        query_positions = slice(first_query - start, None)
        with by_differences(side_by_side if n_unedited else 0):
            queries, state = block.project(residual, self._in_prompts(start, side_by_side), tap, query_positions)
        if self.on_state:
            self.on_state(variants, layer, state)
        z = block.attend(queries, state, self._past(layer, start), tap, self._segments)

        if len(needed) < len(positions):
            residual = residual[:, self._index(needed) - start]
            z = z[:, self._index(needed) - first_query]
        residual = residual.unflatten(0, (n_prompts, side_by_side))
        z = z.unflatten(0, (n_prompts, side_by_side))
        return _Attended(variants, needed, residual[:, n_unedited:], z[:, n_unedited:])

    def _finish(self, layer: int, part: _Attended, changes: Changes) -> Tensor:
        """Run the rest of a block after attention, and return its output, [prompt, variant, position, d_model]."""
        block = self._model.blocks[layer]
        positions = self._index(part.positions)
        residual = part.residual
        z = part.z
        n_unedited = self._n_unedited(part.variants)
        if n_unedited:
            nodes = self._nodes[:, positions]
            residual = torch.cat([self._clean_input(layer, nodes, 1), residual], dim=1)
            z = torch.cat([self._clean_z(layer, nodes, 1), z], dim=1)
        n_prompts, side_by_side = residual.shape[:2]

        tap = changes.tap(changes.select(part.variants, layer), part.variants, positions, n_unedited)
        with by_differences(side_by_side if n_unedited else 0):
            output = block.finish(residual.flatten(0, 1), tap(block.attn.hook_z, z.flatten(0, 1)), tap)
        return output.unflatten(0, (n_prompts, side_by_side))[:, n_unedited:]

    def _n_unedited(self, variants: range) -> int:
        """Return how many unedited rows run before each prompt's variants: one to multiply by differences, or none."""
        return 1 if self._differences and len(variants) >= _FEWEST_FOR_DIFFERENCES else 0

    def _in_prompts(self, start: int, n_variants: int = 1) -> Tensor:
        """Return the batch's positions from `start` on, as each prompt itself counts them."""
        if self._padding is None:
            return self._positions[start:]
        unpadded = (self._positions[start:] - self._padding).clamp(min=0)
        return unpadded.repeat_interleave(n_variants, 0)

    def _embedded(self, start: int, n_variants: int, tap: Tap) -> Tensor:
        """Make the first residual stream again from the tokens, since the clean runs keep only that sum."""
        return self._embeddings(self._tokens[:, start:], n_variants, self._in_prompts(start, n_variants), tap)

    def _embeddings(self, tokens: np.ndarray, n_variants: int, positions: Tensor, tap: Tap) -> Tensor:
        ids = tokens.clip(0).repeat(n_variants, 0)
        embeddings = self._model.embed(torch.from_numpy(ids).to(self._model.device))
        return self._model.add_positions(embeddings, positions, tap)

    def _output(self, residual: Tensor) -> Tensor:
        """Make the output from the last residual at the last few positions, [prompt, variant, position, d_model]."""
        if not self._whole_text:
            return residual[:, :, -1]
        _, n_variants, n_positions, _ = residual.shape
        prefix = self.final()[:, None, : self.length - n_positions].expand(-1, n_variants, -1, -1)
        return torch.cat([prefix, residual], dim=2)

    def _past(self, layer: int, start: int) -> dict[str, Tensor] | None:
        return self._clean.state(layer, self._nodes[:, :start])

    def _clean_input(self, layer: int, nodes: Tensor, n_variants: int) -> Tensor:
        return self._clean.residual(layer, nodes)[:, None].expand(-1, n_variants, -1, -1)

    def _clean_z(self, layer: int, nodes: Tensor, n_variants: int) -> Tensor:
        return self._clean.z(layer, nodes)[:, None].expand(-1, n_variants, -1, -1, -1)

    def _index(self, positions: Iterable[int]) -> Tensor:
        """Return the positions in rising order, on the device. Each set of them is sent there only once."""
        return self._as_tensor(tuple(sorted(positions)))


def _wanted(block: Block, tap: Tap) -> set[Site]:
    """Find the sites of a block at which the tap does anything."""
    return {module for module in block.modules() if isinstance(module, Site) and tap.wants(module)}
