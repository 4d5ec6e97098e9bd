"""Path patching, after Wang et al. (arXiv 2211.00593)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from interp.engine.interventions import Edits, Intervention, Sources
from interp.engine.restart import Restart
from interp.engine.whole import Whole
from interp.models.heads import Head
from interp.models.model import HookedModel


@dataclass(frozen=True)
class Receivers:
    """Where paths end: one input of some heads, such as `attn.hook_q`, or with no heads, the logits."""

    heads: tuple[Head, ...] = ()
    site: str = ""

    def reach(
        self, model: HookedModel, batch: Restart | Whole, edits: Edits, positions: list[int], sources: Sources
    ) -> Tensor:
        """Send the edits past all other heads, then give the receivers what arrived, in an otherwise free run."""
        if not self.heads:
            return batch.send(edits, positions, sources, [])[0]
        sites = [model.sites(self.site)[layer] for layer in {head.layer for head in self.heads}]
        _, received = batch.send(edits, positions, sources, sites)
        # At every other position the receivers are held clean, or one receiver's change would reach the next.
        held = list(range(positions[0] if model.cfg.causal else 0, batch.length))
        changed = torch.tensor(positions, device=model.device) - held[0]
        n_variants, inputs = len(edits.first_layers), {}
        for site, clean in batch.read(sites, held).items():
            inputs[site.layer()] = (
                clean[:, None].expand(-1, n_variants, -1, -1, -1).index_copy(2, changed, received[site])
            )
        return batch.vary(Edits.of([Intervention(self.heads)] * n_variants, model, self.site), held, inputs)
