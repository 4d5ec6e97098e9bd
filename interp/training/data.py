"""What the training loop asks of its data."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.models.model import HookedModel
from interp.models.text import Tokenizer

Measures = dict[str, float]


class Data(ABC):
    """The batches, the validation and the final test of one task.

    Batches depend on the seed alone, so every architecture sees the same ones in the same order.
    """

    task: str
    tokenizer: Tokenizer | None = None
    cycle = 1  # this many batches in a row hold every kind and size of batch

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # All that changes during training, and so all that resuming needs.
        self.generator = torch.Generator().manual_seed(seed)
        self.counts: Counter[str] = Counter()

    @abstractmethod
    def complete(self, model: dict[str, Any]) -> dict[str, Any]:
        """Return a recipe's `[model]`, with the sizes that the data decides."""

    def apart(self, purpose: str) -> torch.Generator:
        """Return a separate random stream, for draws that must neither advance nor repeat the stream of batches."""
        # Adding a large number to the seed would not do: torch's CPU generator reads only the lowest 32 bits.
        mixed = np.random.SeedSequence([self.seed, *purpose.encode()]).generate_state(1)
        return torch.Generator().manual_seed(int(mixed[0]))

    def begin_step(self, model: HookedModel, step: int) -> None:  # noqa: B027
        """Prepare for a step of training. Steps are counted from 1."""

    @abstractmethod
    def loss(self, model: HookedModel) -> Tensor:
        """Return the loss on the next batch, and add its size to `counts["tokens"]`."""

    @abstractmethod
    def validate(self, model: HookedModel) -> Measures:
        """Measure the model during training, always on the same held-out data."""

    @abstractmethod
    def test(self, model: HookedModel) -> Measures:
        """Measure the model after training."""

    @abstractmethod
    def require_fit(self, model: HookedModel) -> None:
        """Refuse a model whose context is too short, before it is trained."""

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint says of its data."""
        return {"task": self.task}
