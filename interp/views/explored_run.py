"""The forward pass behind the explorer, and the arrays that the page takes from it."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from interp.errors import InterpError
from interp.models.model import Cache, HookedModel

_MAP_HOOKS = ("hook_pattern", "hook_filter", "hook_relations", "hook_symbols")
_SHORTEST_WITH_SINK = 4  # tokens. In a shorter text, even a head that attends evenly gives much to the first


@dataclass(frozen=True)
class ExploredRun:
    """The explorer keeps this much of running a model on one text or image, and on its donor."""

    cache: Cache
    donor_cache: Cache | None
    rivals: Tensor  # [position, 2]: the ids of the answer there, and of what it is compared with
    contributions: dict[str, Tensor]  # [layer, head, position], to the answer over its rival: the total, and its terms

    def output_contributions(self, model: HookedModel) -> Tensor:
        """Give each head's direct contribution to the model's output, as [layer, head]."""
        return self.contributions["total"][:, :, _output_positions(model)].sum(-1)

    def share_of_first_token(self, layers: Iterable[int]) -> float:
        """Give the mean attention that these layers' heads pay to the first token, from the later half of the text."""
        model = self.cache.owner
        shares = []
        for layer in layers:
            patterns = self.cache[model.hook_name(layer, model.mixing)][0]  # [head, query, key]
            n_queries = patterns.shape[1]
            if n_queries < _SHORTEST_WITH_SINK:
                return 0.0
            shares.append(patterns[:, n_queries // 2 :, 0].float().mean())
        return float(torch.stack(shares).mean())

    def arrays(self, layer: int) -> dict[str, NDArray[np.floating]]:
        """Give all that the page holds of one layer, by name."""
        tensors = _maps(self.cache, layer)
        for name, values in self.contributions.items():
            tensors[name] = values[layer]
        if self.donor_cache is not None:
            for name, values in _maps(self.donor_cache, layer).items():
                if name != "symbols":
                    tensors[f"donor_{name}"] = values
        return {name: values.float().cpu().numpy() for name, values in tensors.items()}


def run_for_explorer(
    model: HookedModel,
    inputs: Tensor,
    donor_ids: Tensor | None,
    answers: tuple[int, int] | None,
    layers: Container[int],
    n_positions: int,
) -> ExploredRun:
    """Run the model, and keep the maps of these layers.

    `inputs` are [1, position] or [1, channel, height, width], and `donor_ids` are [1, position]. Without `answers`,
    the answer is the model's first choice. Its rival is the donor's first choice if that differs, or else the second.
    """
    model.require_analysable()
    if model.is_hooked:
        model.final([inputs])  # refuses a hook on the output, which the direct contributions would leave out
    direct_names = {site.name for site in model.direct_sites()}

    def is_wanted(name: str) -> bool:
        if name.endswith(_MAP_HOOKS):
            layer = int(name.split(".")[1])
            return layer in layers
        return name in direct_names

    logits, cache = model.run_with_cache(inputs, names_filter=is_wanted)
    if not logits.isfinite().all():
        raise InterpError(f"{model.origin.name} gave non-finite logits. Check its weights and any attached hooks.")
    rivals = logits[0].topk(2).indices.expand(n_positions, 2).clone()

    donor_cache = None
    if donor_ids is not None:
        donor_logits, donor_cache = model.run_with_cache(donor_ids, names_filter=is_wanted)
        donor_choice = donor_logits[0, -1].argmax()
        if donor_choice != rivals[-1, 0]:
            rivals[-1, 1] = donor_choice
    if answers is not None:
        rivals[_output_positions(model)] = rivals.new_tensor(answers)
    return ExploredRun(cache, donor_cache, rivals, _contributions(model, cache, rivals))


def _output_positions(model: HookedModel) -> slice:
    """Select the positions that make the output: a text's last, or all of an image's."""
    return slice(-1, None) if model.reads_text else slice(None)


def _contributions(model: HookedModel, cache: Cache, rivals: Tensor) -> dict[str, Tensor]:
    """Give the direct contributions, whole and by term, as [layer, head, position]. `rivals` are [position, 2]."""
    activations = {site: cache[site.name][0].float() for site in model.direct_sites()}
    n_positions = len(rivals)
    shares = torch.ones(n_positions, device=rivals.device)  # of each position in the output
    if model.cfg.image:  # there is one output, from the mean of all positions or from the class token
        if model.read_positions is None:
            shares = shares / n_positions
        else:
            shares[1:] = 0
        last_site = model.blocks[-1].hook_resid_post
        pooled = shares @ activations[last_site]
        activations[last_site] = pooled.expand_as(activations[last_site])
    attribution = model.attribute(activations, rivals[:, 0], rivals[:, 1])
    terms = {"total": attribution.heads}
    if model.cfg.splits_relations:
        terms |= {"relation_term": attribution.relation_terms, "symbol_term": attribution.symbol_terms}
    return {name: shares * values.permute(1, 2, 0) for name, values in terms.items()}


def _maps(cache: Cache, layer: int) -> dict[str, Tensor]:
    """Give a layer's `patterns` and `relations`, as [head or relation, query, key], and its `symbols`' cosines."""
    model = cache.owner
    maps = {"patterns": cache[model.hook_name(layer, model.mixing)][0]}
    relations = cache.cache_dict.get(f"blocks.{layer}.attn.hook_relations")
    if relations is not None:
        maps["relations"] = relations[0].permute(2, 0, 1)
    symbols = cache.cache_dict.get(f"blocks.{layer}.hook_symbols")
    if symbols is not None:
        directions = F.normalize(symbols.float(), dim=-1)
        if model.cfg.relative_symbols:
            maps["symbols"] = directions @ directions[0, 0]  # with the symbol of offset 0
        else:
            maps["symbols"] = directions[0] @ directions[0].T
    return maps
