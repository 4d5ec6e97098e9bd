"""Fresh sequences to sort, for an encoder-decoder."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.data.counterfactuals import draw_unsorted, sorting_target
from interp.models.model import HookedModel
from interp.training.data import Data, Measures
from interp.training.recipe import Sorting, Validation

_TEST_SEQUENCES = 2000
_SEQUENCES_AT_ONCE = 512


class SortData(Data):
    task = "sort"

    def __init__(self, source: Sorting, check: Validation, seed: int) -> None:
        super().__init__(seed)
        self._source = source
        self._held_out = self._draw(2 * check.prompts, self.generator)

    def complete(self, model: dict[str, Any]) -> dict[str, Any]:
        return sorting_model(self._source, model)

    def record(self) -> dict[str, Any]:
        return {"task": self.task, "length": self._source.sort, "items": self._source.items}

    def require_fit(self, model: HookedModel) -> None:
        sources, targets = self._held_out
        model.prepare(sources, targets[:, :-1])

    def loss(self, model: HookedModel) -> Tensor:
        sources, targets = self._draw(self._source.sequences, self.generator)
        self.counts["tokens"] += 2 * sources.numel()
        logits = model(sources, targets[:, :-1])
        next_tokens = targets[:, 1:].flatten().to(model.device)
        return F.cross_entropy(logits.flatten(0, 1), next_tokens)

    def validate(self, model: HookedModel) -> Measures:
        accuracy = _accuracy(model, *self._held_out)
        return {"accuracy": accuracy, "lowest_accuracy": accuracy}

    def test(self, model: HookedModel) -> Measures:
        fresh = self._draw(_TEST_SEQUENCES, self.apart("test"))
        return {"accuracy": _accuracy(model, *fresh)}

    def _draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw sources [sequence, position], and targets that have one more position, for the start token."""
        seed = int(torch.randint(2**62, (), generator=generator))
        rng = np.random.default_rng(seed)
        sources = draw_unsorted(rng, count, self._source.sort, self._source.items)
        return torch.from_numpy(sources), torch.from_numpy(sorting_target(sources))


def sorting_model(source: Sorting, model: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe's `[model]`, with the sizes that sorting decides.

    Both stacks are as `[model]` says, but for what `[model.encoder]` changes.
    """
    length = source.sort
    both = {"n_ctx": length} | {key: value for key, value in model.items() if key not in ("encoder", "cross")}
    both["tie_embeddings"] = False
    encoder = both | model.get("encoder", {}) | {"d_vocab": source.items, "masked": False}
    heads = sum(model.get(stream, {}).get("n_heads", 0) for stream in ("sensory", "relational"))
    cross = model.get("cross", {"n_heads": heads})
    return both | {"d_vocab": length + 1, "d_out": length, "encoder": encoder, "cross": cross, "masked": True}


def _accuracy(model: HookedModel, sources: Tensor, targets: Tensor) -> float:
    """Return the share of whole sequences that are right, which is also what greedy decoding would get.

    `sources` and `targets` are [sequence, position].
    """
    batches = zip(sources.split(_SEQUENCES_AT_ONCE), targets.split(_SEQUENCES_AT_ONCE), strict=True)
    predicted = torch.cat([model(source, target[:, :-1]).argmax(-1).cpu() for source, target in batches])
    is_right = (predicted == targets[:, 1:]).all(-1)
    return float(is_right.double().mean())
