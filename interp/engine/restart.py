"""The fast way to run variants: restart from the clean run, at the first layer and position that an edit changes."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from interp.engine.changes import Changes, Where, edited_positions
from interp.engine.clean import CleanRuns, left_padded, segments_of
from interp.engine.variants import Target, Z
from interp.models.model import HookedModel
from interp.models.nn.sites import EMBED, Recorder, Site, Tap
from interp.models.nn.sixteen_bits import by_differences
from interp.models.text import Ids

_FEWEST_FOR_DIFFERENCES = 4  # variants, to repay the unedited row that runs beside them


def can_restart(model: HookedModel) -> bool:
    return model.native and model.reads_text and model.cfg.causal and not model.is_hooked


class Restart:
    """One batch of prompts, which end together. Tensors of variants are [prompt, variant, position, ...].

    In a causal model an edit cannot affect earlier layers or earlier positions, so those come from the clean run.
    A run's output is its last residual at the final position, [d_model], or with `whole_text`, [position, d_model].
    With `differences`, variants are multiplied as `by_differences` says.
    """

    def __init__(
        self, model: HookedModel, clean: CleanRuns, prompts: Sequence[Ids], whole_text: bool, differences: bool
    ) -> None:
        self._model, self._clean, self._whole_text, self._differences = model, clean, whole_text, differences
        self._embed = Target(EMBED, 0, None, ()).site(model)
        self._nodes, self._tokens = clean.run(prompts), left_padded(prompts)
        self.length, padding = self._tokens.shape[1], (self._tokens < 0).sum(1, keepdims=True)
        self._positions = torch.arange(self.length, device=model.device)
        self._padding = torch.from_numpy(padding).to(model.device) if padding.any() else None
        self._segments = segments_of(model, self._tokens)
        self._last = len(model.blocks) - 1
        self._as_tensor = functools.cache(functools.partial(torch.tensor, device=model.device))

    def final(self) -> Tensor:
        """The unedited run's output, [prompt, ...]."""
        return self._clean_output if self._whole_text else self._clean_output[:, 0]

    @functools.cached_property
    def _clean_output(self) -> Tensor:
        nodes, block = self._nodes if self._whole_text else self._nodes[:, -1:], self._model.blocks[-1]
        return block.finish(self._clean.residual(self._last, nodes), self._clean.z(self._last, nodes))

    def read(self, sites: Sequence[Site], where: Where) -> dict[Site, Tensor]:
        """Clean activations, [prompt, position, unit, width].

        The clean runs keep z. For any other site, its block is run again from the first position that is asked for.
        """
        stored = set(self._model.sites(Z))
        seen = {site: self._clean.z(site.layer(), where.pick(self._nodes)) for site in sites if site in stored}
        others, start = [site for site in sites if site not in stored], min(where.anywhere, default=self.length - 1)
        recorder = Recorder(others, self._positions[: self.length - start])
        recorder.positions = self._positions[start:]
        if recorder.wants(self._embed):
            self._embedded(start, 1, recorder)
            seen |= {site: where.pick(recorder.seen.pop(site), start) for site in list(recorder.seen)}
            others = [site for site in others if site not in seen]
        for layer in sorted({site.layer() for site in others}):
            x, past = self._clean.residual(layer, self._nodes[:, start:]), self._past(layer, start)
            block, own = self._model.blocks[layer], [site for site in others if site.layer() == layer]
            z = block.attend(
                *block.project(recorder(block.hook_resid_pre, x), self._in_prompts(start), recorder),
                past,
                recorder,
                self._segments,
            )
            if any(site not in recorder.seen for site in own):  # most of a block's arithmetic comes after attention
                block.finish(x, z, recorder)
            while recorder.seen:
                site, x = recorder.seen.popitem()
                seen[site] = where.pick(x, start)
        return seen

    def rerun(self, tap: Tap, n_positions: int, first_layer: int = 0) -> Tensor:
        """The output when the last positions are run again through `tap`. Gradients can flow through it."""
        start = self.length - n_positions
        tap.positions = self._positions[start:]
        x = self._clean.residual(first_layer, self._nodes[:, start:])
        x = self._embedded(start, 1, tap) if tap.wants(self._embed) else x
        for layer in range(first_layer, self._last + 1):
            x = self._model.blocks[layer](
                x, self._in_prompts(start), self._past(layer, start), tap, segments=self._segments
            )
        return self._output(x[:, None])[:, 0]

    def vary(self, changes: Changes) -> Tensor:
        """The output of each variant, [prompt, variant, ...].

        A variant joins the batch where its first edit is, and each layer then multiplies all that have joined at once.
        """
        start = min(edited_positions(changes.select(range(len(changes)))), default=self.length - 1)
        x = self._clean_input(0, self._nodes[:, start:], 0)
        for layer in range(changes.entries[0][0], self._last + 1):
            x = self._layer(layer, x, changes, start)
        return self._output(x)

    def send(self, changes: Changes, receivers: Sequence[Site]) -> tuple[Tensor, dict[Site, Tensor]]:
        """Edit z and hold every other head's z clean, so that the change travels by the residual and MLPs alone.

        Returns the output, and what reaches the `receivers` at the edited positions, in
        rising order. Both are by prompt and variant.
        """
        everyone = range(len(changes))
        edited = edited_positions(changes.select(everyone))
        positions = self._index(edited)
        nodes, first = self._nodes[:, positions], changes.entries[0][0]
        recorder = Recorder(receivers, self._positions[: len(edited)])
        x = self._clean_input(0, nodes, 0)
        for layer, block in enumerate(self._model.blocks):
            if layer <= first:
                x = self._clean_input(layer, nodes, len(changes))
            if any(site.layer() == layer for site in receivers):
                block.project(x.flatten(0, 1), positions, recorder)
            if layer >= first:
                x = self._finish(layer, x, self._clean_z(layer, nodes, len(changes)), changes, everyone, positions)
        received = {site: seen.unflatten(0, x.shape[:2]) for site, seen in recorder.seen.items()}
        clean = self._clean_output[:, None].expand(-1, len(changes), -1, -1)
        if self._whole_text:
            return clean.index_copy(2, positions, x), received
        return (x if self.length - 1 in edited else clean)[:, :, -1], received

    def _layer(self, layer: int, x: Tensor, changes: Changes, start: int) -> Tensor:
        """From the layer's input for the variants that have joined, its output for them and those that join in it."""
        entries, nodes = changes.entries, self._nodes[:, start:]
        attending = range(bisect_left(entries, (layer, True)))
        # These first differ after attention, so the z of the clean run, or of their parent, will do for them.
        joining = range(attending.stop, bisect_right(entries, (layer, True)))
        if len(attending) > x.shape[1]:
            early = range(x.shape[1], len(attending))
            inputs = self._clean_input(layer, nodes, len(early))
            x = torch.cat([x, changes.inherit(early, inputs, x) if changes.forks(early) else inputs], dim=1)

        # The last layer's output is needed only where it is read. In an earlier layer, a variant that joins keeps
        # that run's output wherever it edits nothing. Only the other positions go through the MLP.
        everywhere, last = frozenset(range(start, self.length)), layer == self._last
        read = everywhere if last and self._whole_text else frozenset([self.length - 1] * last)
        of_attending, of_joining = (
            read | edited_positions(changes.select(each, layer)) for each in (attending, joining)
        )
        of_joining, forks = of_joining or everywhere, changes.forks(joining)
        of_attending = (of_attending | of_joining if forks else of_attending) if last else everywhere
        parts = [(attending, of_attending, *self._attend(layer, x, changes, start, of_attending))] if attending else []
        if joining:
            at = self._nodes[:, self._index(of_joining)]
            residual, z = self._clean_input(layer, at, len(joining)), self._clean_z(layer, at, len(joining))
            if forks:
                columns = torch.searchsorted(self._index(of_attending), self._index(of_joining))
                residual = changes.inherit(joining, residual, parts[0][2][:, :, columns])
                z = changes.inherit(joining, z, parts[0][3][:, :, columns])
            parts.append((joining, of_joining, residual, z))
        if len(parts) == 2 and parts[0][1] == parts[1][1]:  # one larger product is faster than two
            _, _, residuals, outputs = zip(*parts, strict=True)
            parts = [(range(joining.stop), of_joining, torch.cat(residuals, dim=1), torch.cat(outputs, dim=1))]

        finished: list[Tensor] = []
        for variants, needed, residual, z in parts:
            output = self._finish(layer, residual, z, changes, variants, self._index(needed))
            if last:
                output = output[:, :, -len(read) :]
            elif needed != everywhere:
                clean = self._clean_input(layer + 1, nodes, len(variants))
                unchanged = changes.inherit(variants, clean, finished[0]) if forks else clean
                output = unchanged.index_copy(2, self._index(needed) - start, output)
            finished.append(output)
        return finished[0] if len(finished) == 1 else torch.cat(finished, dim=1)

    def _attend(
        self, layer: int, x: Tensor, changes: Changes, start: int, needed: frozenset[int]
    ) -> tuple[Tensor, Tensor]:
        """The residual and z at the `needed` positions. Every position from `start` on gives its key and value."""
        block, variants, positions = self._model.blocks[layer], range(x.shape[1]), self._positions[start:]
        before = [change for change in changes.select(variants, layer) if not change.target.after_attention]
        first_query = start if before else min(needed)
        if unedited := self._runs_unedited(variants):
            x = torch.cat([self._clean_input(layer, self._nodes[:, start:], 1), x], dim=1)
        tap = changes.tap(before, variants, positions, unedited)
        inputs = self._embedded(start, x.shape[1], tap) if tap.wants(self._embed) else x.flatten(0, 1)
        residual, asking = tap(block.hook_resid_pre, inputs), slice(first_query - start, None)
        with by_differences(unedited * x.shape[1]):
            queries, state = block.project(residual, self._in_prompts(start, x.shape[1]), tap, asking)
        z = block.attend(queries, state, self._past(layer, start), tap, self._segments)
        if len(needed) < len(positions):
            residual, z = residual[:, self._index(needed) - start], z[:, self._index(needed) - first_query]
        return residual.unflatten(0, x.shape[:2])[:, unedited:], z.unflatten(0, x.shape[:2])[:, unedited:]

    def _finish(self, layer: int, x: Tensor, z: Tensor, changes: Changes, variants: range, positions: Tensor) -> Tensor:
        block = self._model.blocks[layer]
        if unedited := self._runs_unedited(variants):
            x = torch.cat([self._clean_input(layer, self._nodes[:, positions], 1), x], dim=1)
            z = torch.cat([self._clean_z(layer, self._nodes[:, positions], 1), z], dim=1)
        tap = changes.tap(changes.select(variants, layer), variants, positions, unedited)
        with by_differences(unedited * x.shape[1]):
            output = block.finish(x.flatten(0, 1), tap(block.attn.hook_z, z.flatten(0, 1)), tap)
        return output.unflatten(0, x.shape[:2])[:, unedited:]

    def _runs_unedited(self, variants: range) -> int:
        return int(self._differences and len(variants) >= _FEWEST_FOR_DIFFERENCES)

    def _in_prompts(self, start: int, n_variants: int = 1) -> Tensor:
        """The batch's positions from `start` on, as each prompt itself counts them."""
        if self._padding is None:
            return self._positions[start:]
        return (self._positions[start:] - self._padding).clamp(min=0).repeat_interleave(n_variants, 0)

    def _embedded(self, start: int, n_variants: int, tap: Tap) -> Tensor:
        """The first residual stream, made again from the tokens, since the clean runs keep only that sum."""
        tokens = torch.from_numpy(self._tokens[:, start:].clip(0).repeat(n_variants, 0)).to(self._model.device)
        return self._model.add_positions(self._model.embed(tokens), self._in_prompts(start, n_variants), tap)

    def _output(self, x: Tensor) -> Tensor:
        """From the last residual [prompt, variant, position, d_model] at the last positions."""
        if not self._whole_text:
            return x[:, :, -1]
        return torch.cat([self.final()[:, None, : self.length - x.shape[2]].expand(-1, x.shape[1], -1, -1), x], dim=2)

    def _past(self, layer: int, start: int) -> dict[str, Tensor] | None:
        return self._clean.state(layer, self._nodes[:, :start])

    def _clean_input(self, layer: int, nodes: Tensor, n_variants: int) -> Tensor:
        return self._clean.residual(layer, nodes)[:, None].expand(-1, n_variants, -1, -1)

    def _clean_z(self, layer: int, nodes: Tensor, n_variants: int) -> Tensor:
        return self._clean.z(layer, nodes)[:, None].expand(-1, n_variants, -1, -1, -1)

    def _index(self, positions: Iterable[int]) -> Tensor:
        return self._as_tensor(tuple(sorted(positions)))
