"""The memory that a recipe needs, from its numbers alone.

Each estimate counts only what must be held at one time, so a recipe that is refused could not have run.
"""

from dataclasses import dataclass

import torch

from interp.data import games
from interp.engine.memory import require_memory
from interp.models.config import ModelConfig
from interp.models.model import HookedModel
from interp.training import lines
from interp.training.recipe import Game, Recipe, Rules, Sorting, Text

FLOAT = 4  # bytes
_CPU = torch.device("cpu")
_SORTED_DRAW = 12  # bytes for each item that a row chooses from: a random number, and its rank
_IMAGE = 3 * games.SIDE**2 * FLOAT
_SMALLER_BATCHES = "Use smaller batches, with optimiser.accumulate to make up for them"


@dataclass(frozen=True)
class BatchShape:
    rows: int
    length: int


def require_memory_for_data(plan: Recipe, with_rules: bool) -> None:
    """Refuse data that cannot be drawn. `with_rules` says whether prompts of identity rules are drawn at all."""
    source = plan.data
    held_out = plan.validation.prompts
    needs: dict[str, int] = {}  # by the keys that decide them
    if isinstance(source, Game):
        needs["data.examples or validation.prompts"] = (source.examples + 2 * held_out) * _IMAGE
        needs["data.images"] = source.images * _IMAGE
    elif isinstance(source, Sorting):
        needs["data.items or validation.prompts"] = 2 * held_out * source.items * _SORTED_DRAW
        needs["data.items or data.sequences"] = source.sequences * source.items * _SORTED_DRAW
    elif with_rules:
        most_prompts = max(batch.prompts for batch in source.batches)
        needs["data.items or validation.prompts"] = held_out * source.items * _SORTED_DRAW
        needs["data.items or the prompts of data.batches"] = most_prompts * source.items * _SORTED_DRAW
        if not source.redraw:  # the final test mixes every item's embedding with every other's
            needs["data.items"] = 2 * source.items**2 * FLOAT
    if isinstance(source, Text):
        needs["data.sequences or data.length"] = source.sequences * source.length * torch.long.itemsize
    for keys, needed in needs.items():
        require_memory(needed, _CPU, "The training data", f"Lower {keys}")


def require_memory_for_training(model: HookedModel, plan: Recipe, device: torch.device) -> None:
    """Refuse a model or a batch that cannot be trained on `device`. The model need only have its shapes."""
    weights = model.n_parameters * FLOAT
    what = f"Training {model.n_parameters:,} parameters"
    # Beside each weight lie its gradient, and AdamW's two moments or Muon's one.
    moments = weights * (2 if plan.optimiser.kind == "adamw" else 1)
    require_memory(2 * weights + moments, device, what, "Make the model smaller")
    require_memory(weights, _CPU, what, "Make the model smaller")  # where it is initialised
    value_size = FLOAT if plan.optimiser.precision == "float32" else torch.bfloat16.itemsize
    # A rule's loss reads only some tokens, and a CPU takes the logits of a text a few windows at a time.
    scores_all = isinstance(plan.data, Text) and not plan.data.rule_share and device.type != "cpu"
    for batch in batch_shapes(plan, model.whole_cfg):
        values = values_kept(model.whole_cfg, batch)
        if scores_all:  # the backward pass starts with the gradients of the log-probabilities and of the logits
            values += 2 * _logits(model.whole_cfg, batch)
        needed = weights + moments + values * value_size
        require_memory(needed, device, f"{what} on {batch.rows:,} × {batch.length:,} tokens", _SMALLER_BATCHES)


def require_memory_for_logits(model: HookedModel, source: Text) -> None:
    """Refuse a batch whose logits do not fit. Of a model that is mostly frozen, little else is certain to be kept."""
    needed = source.sequences * source.length * model.cfg.d_vocab * model.dtype.itemsize
    what = f"A step on {source.sequences:,} × {source.length:,} tokens"
    require_memory(needed, model.device, what, "Lower sequences or length")


def batch_shapes(plan: Recipe, cfg: ModelConfig) -> list[BatchShape]:
    """Return the shape of each kind of batch that the recipe trains on."""
    source = plan.data
    if isinstance(source, Game):
        return [BatchShape(source.images, cfg.image.n_patches if cfg.image else 1)]
    if isinstance(source, Sorting):
        return [BatchShape(source.sequences, source.sort)]
    if not isinstance(source, Text):
        return _rule_batches(source)
    shapes = _rule_batches(source) if source.rule_share else []
    if source.rule_share < 1:
        shapes.append(BatchShape(source.sequences, source.length))
    return shapes


def _rule_batches(source: Rules) -> list[BatchShape]:
    shapes = []
    for batch in source.all_batches:
        length = lines.length(source.patterns, batch.shots) - 1  # the last token is only predicted
        shapes.append(BatchShape(batch.prompts, length))
    return shapes


def values_kept(cfg: ModelConfig, batch: BatchShape) -> int:
    """Return how many numbers a forward pass on one batch keeps for the backward pass."""
    per_token = _values_in_blocks(cfg)
    if cfg.encoder:
        per_token += _values_in_blocks(cfg.encoder)
    return batch.rows * batch.length * per_token + _logits(cfg, batch)


def _logits(cfg: ModelConfig, batch: BatchShape) -> int:
    outputs = 1 if cfg.image else batch.length
    return batch.rows * outputs * (cfg.d_out or cfg.d_vocab)


def _values_in_blocks(cfg: ModelConfig) -> int:
    """Count one token's inputs, queries, keys, values and neurons in all layers. Attention can be computed again."""
    neurons = cfg.d_mlp * (1 if cfg.activation == "relu" else 2)
    return cfg.n_layers * (4 * cfg.d_model + 3 * cfg.n_heads * cfg.d_head + neurons)
