"""A top-k transcoder for the trainer of `sae-lens`, which has none. Importing this file imports that package."""

from dataclasses import replace
from typing import Any

from sae_lens import TopKTrainingSAE
from torch import Tensor


class TrainingTranscoder(TopKTrainingSAE):
    """A top-k autoencoder that encodes another vector than the one that it must reconstruct, of the same width."""

    def training_forward_pass(self, step_input: Any) -> Any:
        """Compute the losses of a batch [token, 2, width], which holds each token's input and then its output."""
        self._inputs, outputs = step_input.sae_in.unbind(1)
        return super().training_forward_pass(replace(step_input, sae_in=outputs))

    def process_sae_in(self, _: Tensor) -> Tensor:
        return super().process_sae_in(self._inputs)
