"""A model of the same shape as another, with the weights that training would start from."""

import copy
from dataclasses import replace

import torch

from interp.models.bridged.model import BridgedModel
from interp.models.loading.load import load
from interp.models.loading.weights import initialised
from interp.models.model import HookedModel

_INITIAL_SCALE = 0.02  # as in GPT-2


@torch.inference_mode(False)
def untrained_copy(model: HookedModel, seed: int) -> HookedModel:
    """Make the untrained model. It has none of the model's hooks, dictionaries or adapters."""
    if isinstance(model, BridgedModel):
        fresh = _through_the_bridge(model, seed)
    else:
        fresh = initialised(model.whole_cfg, seed, _INITIAL_SCALE).to(model.device, model.dtype).eval()
    fresh.origin = replace(model.origin, name=f"untrained {model.origin.name}", source=None)
    if model.has_tokenizer:  # for the prompts that a `Mean` names
        fresh.tokenizer = model.tokenizer
    return fresh.within(model.stack)


def _through_the_bridge(model: BridgedModel, seed: int) -> HookedModel:
    module = model.runner.module
    module_class = type(module.get_base_model() if hasattr(module, "get_base_model") else module)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        fresh = module_class(copy.deepcopy(module.config))
    return load(fresh.eval(), device=model.device, dtype=model.dtype, native=False)
