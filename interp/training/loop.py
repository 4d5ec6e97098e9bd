"""`interp train`: a small model that learns the identity rules."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from interp import runs
from interp.errors import InterpError, warn
from interp.models.config import ModelConfig
from interp.models.devices import place
from interp.models.families import native
from interp.models.loading import load
from interp.models.model import HookedModel
from interp.progress import Progress
from interp.training.data import RuleData
from interp.training.recipe import Recipe, read_recipe


def train(
    recipe: runs.PathLike,
    *,
    out: runs.PathLike,
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> HookedModel:
    """Train a model from a recipe, into the folder `out`, which `interp.load` opens.

    `steps` and `seed` replace the recipe's. If the recipe asks for an early checkpoint, it is saved in `out/early`.
    """
    plan, folder = read_recipe(Path(recipe), steps=steps, seed=seed), Path(out)
    data = RuleData(plan.data.items)
    cfg = ModelConfig.parse({**plan.model, "d_vocab": len(data.tokenizer)}, f"{recipe}, [model]")
    manifest = runs.new_manifest("train", plan.model_dump())
    if (folder / "config.json").exists() and not (folder / runs.MANIFEST).exists() and not overwrite:
        raise InterpError(f"{folder} holds another model. Choose another folder, or pass --overwrite to replace it.")
    runs.check_folder(folder, manifest, overwrite)

    model = place(_initial_model(cfg, plan), device)
    model.tokenizer = data.tokenizer
    model.require_fit(6 * max(*plan.validation.shots, *(batch.shots for batch in plan.data.batches)) + 7)
    with closing(Progress(progress)) as bar, torch.enable_grad():
        log, early = _fit(model, data, plan, bar)

    files = native.write(model, folder, _record(plan, log[-1], picked_by_accuracy=False))
    if early:
        weights, row = early
        model.load_state_dict(weights)
        files += native.write(model, folder / "early", _record(plan, row, picked_by_accuracy=True))
    elif plan.validation.early:
        warn("No early checkpoint was saved: the accuracies never all lay in the range of validation.early.")
    runs.write_run(folder, manifest | {"threads": torch.get_num_threads()}, {"training": pd.DataFrame(log)}, files)
    return load(folder, device=device)


def _initial_model(cfg: ModelConfig, plan: Recipe) -> HookedModel:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(plan.seed)
        model = HookedModel(cfg)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            elif parameter.ndim > 1 and not name.endswith(("library", "templates")):  # symbols keep unit scale
                parameter.normal_(std=plan.init_std)
    return model


def _fit(
    model: HookedModel, data: RuleData, plan: Recipe, bar: Progress
) -> tuple[list[dict[str, Any]], tuple[dict[str, Tensor], dict[str, Any]] | None]:
    """Train in place. Returns a row for each validation, and the early checkpoint's weights and row."""
    settings, check = plan.optimiser, plan.validation
    optimiser = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, settings.betas, weight_decay=settings.weight_decay, fused=True
    )
    decay_steps = max(1.0, settings.decay_share * plan.steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: min(1.0, (plan.steps - done) / decay_steps))
    # The data has its own generator, so every architecture sees the same batches in the same order.
    generator = torch.Generator().manual_seed(plan.seed)
    held_out = {shots: data.batch(shots, 2 * check.prompts, generator)[0] for shots in check.shots}
    log, early, most_room, seen = [], None, 0.0, 0

    for step in bar.track(range(1, plan.steps + 1), plan.steps):
        size = plan.data.batches[(step - 1) % len(plan.data.batches)]
        bos = bool(torch.rand((), generator=generator) < plan.data.bos_share)
        tokens, thirds = (part.to(model.device) for part in data.batch(size.shots, size.prompts, generator, bos))
        scored = torch.cat([thirds, thirds + 1])  # the newline too, which generation accuracy asks for
        loss = F.cross_entropy(model(tokens[:, :-1])[:, scored - 1].flatten(0, 1), tokens[:, scored].flatten())
        if not math.isfinite(loss.item()):
            raise InterpError(f"The loss became non-finite at step {step}. Lower optimiser.learning_rate.")
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip, foreach=True)
        optimiser.step()
        schedule.step()
        seen += tokens.numel()

        if step % check.every == 0 or step == plan.steps:
            accuracies = _accuracies(model, held_out)
            log.append({"step": step, "tokens": seen, "loss": loss.item(), **accuracies})
            if check.early and (room := _room(accuracies, *check.early)) >= most_room:
                most_room, early = room, ({name: each.clone() for name, each in model.state_dict().items()}, log[-1])
    return log, early


@torch.no_grad()
def _accuracies(model: HookedModel, held_out: dict[int, Tensor]) -> dict[str, float]:
    accuracies: dict[str, float] = {}
    for shots, tokens in held_out.items():
        right = (model(tokens[:, :-2])[:, -1].argmax(-1).cpu() == tokens[:, -2]).float()
        accuracies |= {f"aba_{shots}_shots": float(right[0::2].mean()), f"abb_{shots}_shots": float(right[1::2].mean())}
    return accuracies


def _room(accuracies: dict[str, float], low: float, high: float) -> float:
    """How far inside the range the worst-placed accuracy lies."""
    return min(min(accuracy - low, high - accuracy) for accuracy in accuracies.values())


def _record(plan: Recipe, row: dict[str, Any], picked_by_accuracy: bool) -> dict[str, Any]:
    return {
        "task": "identity rules",
        "seed": plan.seed,
        "steps": row["step"],
        "tokens": row["tokens"],
        "picked_by_accuracy": picked_by_accuracy,
    }
