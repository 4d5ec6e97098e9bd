"""`interp train`: from a recipe to a folder that `interp.load` opens."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch

from interp import limits
from interp.arguments import Seed, checked
from interp.engine.memory import memory_errors
from interp.engine.progress import Progress
from interp.errors import InterpError, warn
from interp.io.files import PathLike, as_path
from interp.io.outputs import require_disk_space
from interp.io.ownership import MODEL_FILES
from interp.models.config import ModelConfig
from interp.models.devices import accelerators, parse_device, place
from interp.models.loading.load import load
from interp.models.loading.weights import build as build_model
from interp.models.loading.weights import initialised, without_numbers
from interp.models.model import HookedModel
from interp.results.run import Run
from interp.training.data import Data
from interp.training.loop import Row, fit
from interp.training.recipe import Recipe, Schedule, Text, find_recipe
from interp.training.sizes import FLOAT, require_memory_for_training
from interp.training.sources import open_data, smallest_model

Builder = Callable[[ModelConfig], HookedModel]


@checked
def train(
    recipe: PathLike,
    *,
    out: PathLike,
    steps: int | None = None,
    seed: Seed | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> HookedModel:
    """Train a model on identity rules, text, a relational game or sorting.

    Args:
        recipe: A TOML file, or a bundled recipe's name, such as `dat-tiny`.
        out: The folder for the model, which `interp.load` opens. After a stop, the same call goes on there.
        steps: The number of steps, in place of the recipe's.
        seed: The seed, in place of the recipe's.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        overwrite: Train again, and replace what that folder holds. Otherwise a finished model is only opened.
        progress: Show a progress bar, with the time left.

    Returns:
        The trained model. `interp.open_run(out)` has the tables `training` (a row for each validation) and
        `training_test`.

    Example:
        >>> import interp
        >>> interp.train("dat-tiny", steps=2, out="my-dat").cfg.n_layers
        3
    """
    plan = Recipe.read(find_recipe(recipe), steps=steps, seed=seed)
    run = training_run(plan, as_path(out), overwrite)
    if isinstance(plan.data, Text):  # a key that is set to its default asks for the rules too, and changes no argument
        run.manifest["inputs"]["the measures"] = "text and rules" if plan.mentions_rules else "text"
    if run.stored() is None:
        train_recipe(plan, run, f"{recipe}, [model]", device, progress, plan.mentions_rules)
    return load(as_path(out), device=device)


def training_run(plan: Recipe, out: PathLike, overwrite: bool) -> Run:
    writes = [*MODEL_FILES, "training.csv", "training_test.csv"]
    return Run("train", plan.model_dump(), out, overwrite, plan.files, writes)


@torch.inference_mode(False)
def train_recipe(
    plan: Recipe, run: Run, source: str, device: str | torch.device, progress: bool, with_rules: bool = True
) -> None:
    """Check that the recipe can run, open its data, and train a new model into `run`.

    `source` names the recipe's model in messages, and `with_rules` is as for `open_data`.
    """
    # Room is checked before a corpus is tokenized, which can take hours, and again once its vocabulary is known.
    _require_room(ModelConfig.parse(smallest_model(plan), source), plan, run, device)
    with memory_errors("Training", "Make the model, its batches or validation.prompts smaller"):
        data = open_data(plan, with_rules)
        cfg = ModelConfig.parse(data.complete(plan.model), source)
        _require_room(cfg, plan, run, device)
        model = place(initialised(cfg, plan.seed, plan.init_std), device)
        if data.tokenizer is not None:
            model.tokenizer = data.tokenizer
        data.require_fit(model)
        folders = _model_folders(plan)
        run.check_folder(f"{folder}{name}" for name in model.files({}) for folder in folders)
        with run:
            train_into(run, model, data, plan, progress)


def _require_room(cfg: ModelConfig, plan: Recipe, run: Run, device: str | torch.device) -> None:
    """Refuse a model that cannot be trained in the memory that is free, or saved on the disk."""
    model = outline(cfg)
    if device == "auto":
        device = next(iter(accelerators()), "cpu")  # the one that training is likely to get
    require_memory_for_training(model, plan, parse_device(device))
    if run.folder:
        copies = 1
        if plan.validation.stop_at is None:  # otherwise training may end before any checkpoint
            copies += len(_checkpoint_steps(plan))
        require_disk_space(run.folder.path, copies * model.n_parameters * FLOAT, "The trained model")


def _checkpoint_steps(plan: Recipe) -> set[int]:
    return {step for step in plan.checkpoints if step < plan.steps}


def _model_folders(plan: Recipe) -> list[str]:
    """Return the prefix of each copy of the model that training may save, beginning with the final one's."""
    folders = [""]
    folders += [f"step-{step}/" for step in _checkpoint_steps(plan)]
    if plan.validation.early:
        folders.append("early/")
    return folders


def train_into(run: Run, model: HookedModel, data: Data, plan: Recipe, progress: bool) -> None:
    """Train, test, and write the model, its checkpoints and its log."""

    def model_files(row: Row, prefix: str = "", picked: bool = False) -> dict[str, bytes]:
        """Return the files of the model as it is now, at this row of the log."""
        record = {"seed": plan.seed, "steps": row["step"], "tokens": row["tokens"], "picked_by_accuracy": picked}
        contents = model.files(data.record() | record)
        return {f"{prefix}{name}": content for name, content in contents.items()}

    def save_checkpoint(row: Row) -> None:
        for name, content in model_files(row, f"step-{row['step']}/").items():
            run.save(name, content)

    history = fit(model, data, plan, Progress(progress), run, save_checkpoint)
    with torch.no_grad():
        tested = {"steps": history.step, "tokens": data.counts["tokens"], **data.test(model)}
    files: dict[str, bytes | Path] = dict(model_files(history.log[-1]))
    for name in sorted(run.scratch.names):
        if name.startswith("step-"):
            files[name] = run.scratch.path / name
    if history.early:
        _, row, weights = history.early
        model.load_state_dict(weights)
        files |= model_files(row, "early/", picked=True)
    elif plan.validation.early:
        warn("No early checkpoint was saved: the accuracies never all lay in the range of validation.early.")
    tables = {"training": pd.DataFrame(history.log), "training_test": pd.DataFrame([tested])}
    run.finish(tables, {"threads": torch.get_num_threads(), "device": str(model.device)}, files)


def outline(cfg: ModelConfig, build: Builder = build_model) -> HookedModel:
    """Build a model with shapes and no numbers, which takes no memory."""
    with without_numbers():
        model = build(cfg).to("meta")
    if model.n_parameters > limits.TRAINED_PARAMETERS:
        raise InterpError(
            f"The model would have {model.n_parameters:,} parameters, above the limit of {limits.TRAINED_PARAMETERS:,}."
        )
    return model


def initial_model(cfg: ModelConfig, plan: Schedule, build: Builder = build_model) -> HookedModel:
    """Build a model with the initial weights that the plan's seed decides."""
    outline(cfg, build)  # which refuses one that is too large, before it takes any memory
    return initialised(cfg, plan.seed, plan.init_std, build)
