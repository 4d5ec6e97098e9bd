"""Path patching, after Wang et al. (arXiv 2211.00593)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from interp.engine.changes import Change, Changes, Where
from interp.engine.runner import Runner
from interp.engine.variants import Target
from interp.models.heads import Head
from interp.models.model import HookedModel


@dataclass(frozen=True)
class Receivers:
    """Where paths end: one input of some heads, such as `attn.hook_q`, or with no heads, the logits."""

    heads: tuple[Head, ...] = ()
    hook: str = ""

    def reach(self, model: HookedModel, batch: Runner, changes: Changes) -> Tensor:
        """Send edits of z past all other heads, then give the receivers what arrived, in an otherwise free run.

        Returns the output of each variant, [prompt, variant, ...].
        """
        targets = self._targets()
        outputs, received = batch.send(changes, [target.site(model) for target in targets])
        if not targets:
            return outputs

        # At every other position the receivers are held clean, or one receiver's change would reach the next.
        edited = sorted(changes.positions())
        held = range(edited[0] if model.cfg.causal else 0, batch.length)
        edited_among_held = [position - held.start for position in edited]
        held_indices = torch.tensor(held, device=model.device).repeat(len(outputs), 1)
        where = Where(held_indices, frozenset(held))
        clean = batch.read(list(received), where)
        variants = list(range(len(changes)))

        def receive(target: Target) -> Change:
            site = target.site(model)
            heads = list(target.units or ())
            inputs = clean[site][:, None, :, heads].repeat(1, len(variants), 1, 1, 1)
            inputs[:, :, edited_among_held] = received[site][:, :, :, heads]
            cells = torch.tensor([(variant, *heads) for variant in variants], device=model.device)
            return Change(target, where, variants, cells, lambda _, among: inputs[:, among])

        entries = [(targets[0].layer, False)] * len(variants)  # every variant enters before that layer's attention
        return batch.vary(Changes(model, entries, [receive(target) for target in targets]))

    def _targets(self) -> list[Target]:
        """Return a target for each layer that has receivers, from the lowest layer up."""
        targets = []
        for layer in sorted({head.layer for head in self.heads}):
            heads = tuple(head.index for head in self.heads if head.layer == layer)
            targets.append(Target(self.hook, layer, heads, ("all",)))
        return targets
