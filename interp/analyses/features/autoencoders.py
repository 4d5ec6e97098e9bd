"""Fitting a top-k sparse autoencoder or transcoder with `sae-lens`, and turning it into files and back.

That package is optional and slow to import, so each function imports what it needs of it.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from interp.analyses.harvests.store import Harvest
from interp.edits import At
from interp.engine.experiment import Experiment
from interp.models.features.dictionary import SETTINGS, WEIGHTS

TOKENS_PER_STEP = 512
_TOKENS_FOR_THE_CENTRE = 2**17  # at most so many, evenly spread
_TOKENS_FOR_THE_SCALE = 4096  # and so many give the typical length of a vector


@dataclass(frozen=True)
class Vectors:
    """Some rows of one site in a harvest, with its units side by side. They stay on the disk until they are read."""

    store: Harvest
    at: At
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Read the vectors [token, width] that have these indices [token] among the rows."""
        return self.store.read(self.at, self.rows[indices]).flatten(1)

    def centre_and_scale(self) -> tuple[Tensor, float]:
        """Return the mean [width], and the factor that makes the mean distance from it the root of the width."""
        spread = self._evenly_spread(_TOKENS_FOR_THE_CENTRE)
        sums = [self[indices].double().sum(0) for indices in spread.split(_TOKENS_FOR_THE_SCALE)]
        centre = (torch.stack(sums).sum(0) / len(spread)).float()
        sample = self[self._evenly_spread(_TOKENS_FOR_THE_SCALE)]
        mean_distance = float((sample - centre).norm(dim=1).mean())
        return centre, len(centre) ** 0.5 / max(mean_distance, 1e-12)

    def _evenly_spread(self, most: int) -> Tensor:
        return torch.arange(0, len(self), len(self) // most + 1)


@dataclass(frozen=True)
class Trainer:
    """Trains dictionaries of `size` features, `k` of them active at a token, and gives each as its files."""

    experiment: Experiment
    size: int
    k: int
    steps: int

    @torch.enable_grad()
    def autoencoder(self, vectors: Vectors, metadata: Mapping[str, Any]) -> dict[str, bytes]:
        from sae_lens import TopKTrainingSAE

        centre, scale = vectors.centre_and_scale()
        sae, generator = self._initialised(TopKTrainingSAE, len(centre), metadata)
        sae.b_dec.data = scale * centre
        self._fit(sae, (scale * vectors[indices] for indices in self._draws(vectors, generator)), vectors.at)
        sae.fold_activation_norm_scaling_factor(scale)
        return _as_files(_inference_weights(sae), sae.cfg.get_inference_sae_cfg_dict())

    @torch.enable_grad()
    def transcoder(self, inputs: Vectors, outputs: Vectors, metadata: Mapping[str, Any]) -> dict[str, bytes]:
        from sae_lens import TopKTranscoderConfig

        from interp.analyses.features.transcoder import TrainingTranscoder

        input_centre, input_scale = inputs.centre_and_scale()
        output_centre, output_scale = outputs.centre_and_scale()
        width = len(input_centre)
        sae, generator = self._initialised(TrainingTranscoder, width, metadata, apply_b_dec_to_input=False)

        def standardised(indices: Tensor) -> Tensor:
            read = input_scale * (inputs[indices] - input_centre)
            written = output_scale * (outputs[indices] - output_centre)
            return torch.stack([read, written], dim=1)

        self._fit(sae, map(standardised, self._draws(inputs, generator)), outputs.at)
        # Scaling every feature alike keeps the same k largest, and leaves the decoder's rows at length 1.
        trained = {name: weight.cpu() for name, weight in _inference_weights(sae).items()}
        encoder = input_scale * trained["W_enc"]
        weights = {
            "W_enc": encoder / output_scale,
            "b_enc": (trained["b_enc"] - input_centre @ encoder) / output_scale,
            "W_dec": trained["W_dec"],
            "b_dec": trained["b_dec"] / output_scale + output_centre,
        }
        sizes = {"d_in": width, "d_out": width, "d_sae": self.size, "k": self.k}
        config = TopKTranscoderConfig(**sizes, apply_b_dec_to_input=False, metadata=sae.cfg.metadata)
        return _as_files(weights, config.to_dict())

    def _initialised(
        self, kind: Any, width: int, metadata: Mapping[str, Any], **settings: Any
    ) -> tuple[Any, torch.Generator]:
        """Return a new dictionary of a class of `sae-lens`, and the generator that draws its batches."""
        from sae_lens import TopKTrainingSAEConfig
        from sae_lens.saes.sae import SAEMetadata

        sizes = {"d_in": width, "d_sae": self.size, "k": self.k}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.experiment.options.seed)
            sae = kind(TopKTrainingSAEConfig(**sizes, **settings, metadata=SAEMetadata(**metadata)))
            return sae, torch.default_generator.clone_state()

    def _draws(self, vectors: Vectors, generator: torch.Generator) -> Iterator[Tensor]:
        """Yield the indices of each step's vectors."""
        for _ in range(self.steps):
            yield torch.randint(len(vectors), (TOKENS_PER_STEP,), generator=generator)

    def _fit(self, sae: Any, batches: Iterator[Tensor], at: At) -> None:
        tracked = self.experiment.progress.track(batches, self.steps, f"training the dictionary of layer {at.layer}")
        _train(sae, tracked, self.steps, str(self.experiment.model.device))


def _train(sae: Any, batches: Iterator[Tensor], steps: int, device: str) -> None:
    """Take a step of Adam on each batch [token, ...]."""
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    rate = 2e-4 * (2**14 / sae.cfg.d_sae) ** 0.5  # Gao et al., arXiv 2406.04093
    settings = SAETrainerConfig(
        total_training_samples=steps * TOKENS_PER_STEP,
        train_batch_size_samples=TOKENS_PER_STEP,
        lr=rate,
        lr_end=rate / 10,
        lr_decay_steps=steps // 5,
        device=device,
        dead_feature_window=200,
    )
    trainer = SAETrainer(settings, sae.to(device), batches)
    # The trainer's `fit` draws a progress bar that has no switch, so the steps are taken here.
    for batch in batches:
        trainer.maybe_reset_sparsity()
        trainer.step(batch)
        trainer.n_training_steps += 1
    trainer.set_final_sae_metadata()


def _inference_weights(trained: Any) -> dict[str, Tensor]:
    """Return the weights that `save_inference_model` of `sae-lens` would write, without a disk that could be full."""
    weights = trained.state_dict()
    trained.process_state_dict_for_saving_inference(weights)
    return dict(weights)


def _as_files(weights: dict[str, Tensor], settings: Mapping[str, Any]) -> dict[str, bytes]:
    return {WEIGHTS: safetensors.torch.save(weights), SETTINGS: json.dumps(settings).encode()}


def with_metadata(files: Mapping[str, bytes], metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Return a dictionary's files with more metadata."""
    settings = json.loads(files[SETTINGS])
    settings["metadata"] |= metadata
    return {**files, SETTINGS: json.dumps(settings).encode()}


def dictionary_from(files: Mapping[str, bytes], device: torch.device) -> Any:
    """Return the `sae_lens.SAE` that these files hold."""
    from sae_lens import SAE

    def read(*_: object, **__: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings = json.loads(files[SETTINGS]) | {"device": str(device)}
        return settings, safetensors.torch.load(files[WEIGHTS])

    return SAE.load_from_disk("", device=str(device), converter=read)
