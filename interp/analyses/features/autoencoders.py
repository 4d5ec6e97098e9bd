"""Fitting a top-k sparse autoencoder with `sae-lens`, and turning it into files and back.

That package is optional and slow to import, so each function imports what it needs of it.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from interp.engine.experiment import Experiment
from interp.models.features.dictionary import SETTINGS, WEIGHTS

TOKENS_PER_STEP = 512
_TOKENS_FOR_THE_SCALE = 4096  # at most so many, evenly spread, give the typical length of a vector


@torch.enable_grad()
def fit_autoencoder(
    experiment: Experiment, vectors: Tensor, size: int, k: int, steps: int, metadata: Mapping[str, Any]
) -> Any:
    """Return a `sae_lens.TopKTrainingSAE` of `size` features, trained on the vectors [token, width]."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(experiment.options.seed)
        config = TopKTrainingSAEConfig(d_in=vectors.shape[1], d_sae=size, k=k, metadata=SAEMetadata(**metadata))
        sae = TopKTrainingSAE(config)
        generator = torch.default_generator.clone_state()
    centre = vectors.mean(0)
    scale = _normalising_scale(vectors, centre)
    sae.b_dec.data = scale * centre

    def draw_batch() -> Tensor:
        rows = torch.randint(len(vectors), (TOKENS_PER_STEP,), generator=generator)
        return scale * vectors[rows]

    batches = experiment.progress.track((draw_batch() for _ in range(steps)), steps, "training the dictionary")
    _train(sae, batches, steps, str(experiment.model.device))
    sae.fold_activation_norm_scaling_factor(scale)
    return sae


def _normalising_scale(vectors: Tensor, centre: Tensor) -> float:
    """Return the factor that makes the mean distance of the vectors from their centre the root of their width."""
    n_tokens, width = vectors.shape
    sample = vectors[:: n_tokens // _TOKENS_FOR_THE_SCALE + 1]
    mean_distance = float((sample - centre).norm(dim=1).mean())
    return width**0.5 / max(mean_distance, 1e-12)


def _train(sae: Any, batches: Iterator[Tensor], steps: int, device: str) -> None:
    """Take a step of Adam on each batch [token, width]."""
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


def files_of(trained: Any) -> dict[str, bytes]:
    """Return the files that `save_inference_model` of `sae-lens` would write, without a disk that could be full."""
    weights = trained.state_dict()
    trained.process_state_dict_for_saving_inference(weights)
    settings = trained.cfg.get_inference_sae_cfg_dict()
    return {WEIGHTS: safetensors.torch.save(weights), SETTINGS: json.dumps(settings).encode()}


def dictionary_from(files: Mapping[str, bytes], device: torch.device) -> Any:
    """Return the `sae_lens.SAE` that these files hold."""
    from sae_lens import SAE

    def read(*_: object, **__: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings = json.loads(files[SETTINGS]) | {"device": str(device)}
        return settings, safetensors.torch.load(files[WEIGHTS])

    return SAE.load_from_disk("", device=str(device), converter=read)
