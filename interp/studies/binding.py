"""`interp binding`: does role-filler attention retrieve by role, and does that help with new combinations?"""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F

from interp import stats
from interp.arguments import Count, Seed, checked
from interp.engine.progress import Progress
from interp.io.files import PathLike
from interp.models.config import ModelConfig
from interp.models.loading.weights import build as build_model
from interp.models.nn.roles import bind, unbind
from interp.plots.figure import Figure
from interp.results.catalogue import chart
from interp.results.result import Result
from interp.results.run import Run
from interp.studies.identity_rules.verdicts import RULES_VERSION
from interp.studies.matched.differences import means, paired, score_predictions
from interp.studies.matched.figures import by_seed
from interp.training.architectures import flops_per_token, match_mlp_width
from interp.training.loop import fit
from interp.training.recipe import Schedule
from interp.training.scenes import ROLES, PooledMLP, SceneData
from interp.training.train import Builder, initial_model, outline

_SHAPE = {"n_layers": 1, "d_model": 48, "d_mlp": 96, "sensory": {"n_heads": 1}}
_ARMS: dict[str, tuple[dict[str, Any], Builder]] = {
    "dense": ({}, build_model),
    "role-filler": ({"role_filler": {"roles": ROLES}}, build_model),
    "mlp": ({}, PooledMLP),
}
# As registered: the measure, its statement, and the range in which it must lie.
_PREDICTIONS = {
    "accuracy_held_out": ("Held-out combinations gain at least 10 points", 0.10, float("inf")),
    "accuracy_seen": ("Seen combinations stay within 3 points", -0.03, 0.03),
    "entropy_gap": ("Exact-role queries have at least 0.2 nats less entropy", 0.2, float("inf")),
}


@checked
@torch.inference_mode(False)
def binding(
    *,
    seeds: Count = 8,
    steps: int = 1500,
    out: PathLike | None = None,
    seed: Seed = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Result:
    """Test role-filler attention on retrieval, and on new combinations of colour and shape. It runs on the CPU.

    Args:
        seeds: How many paired seeds to train.
        steps: Of training, for each model.
        out: A folder in which to save the tables.
        seed: The first seed.
        overwrite: Do the work again, and replace the run in that folder. Otherwise a finished run is only opened.
        progress: Show a progress bar, with the time left.

    Returns:
        The tables `binding` (each prediction and its `outcome`), `binding_summary` (means over seeds),
        `binding_models` (each model) and `binding_retrieval` (the check that needs no training).

    Example:
        >>> import interp
        >>> len(interp.binding(seeds=1, steps=2).tables["binding_models"])
        3
    """
    schedule = Schedule.parse({"seed": seed, "steps": steps, "optimiser": {"decay_share": 0.2}}, "binding")
    schedules = [schedule.model_copy(update={"seed": seed + index}) for index in range(seeds)]
    cases = [(arm, of_seed) for of_seed in schedules for arm in _ARMS]
    writes = ["binding.csv", "binding_summary.csv", "binding_models.csv", "binding_retrieval.csv"]
    run = Run("binding", {"seeds": seeds, "steps": steps, "seed": seed}, out, overwrite, writes=writes)
    stored = run.stored()
    if stored is not None:
        return stored
    with run:
        tracked = Progress(progress).track(cases, len(cases), "training")
        models = pd.DataFrame(_train(arm, of_seed) for arm, of_seed in tracked)
        tables = {
            "binding": _score(models),
            "binding_summary": means(models, ["architecture"], list(_PREDICTIONS)),
            "binding_models": models,
            "binding_retrieval": pd.DataFrame([retrieval_check(seed)]),
        }
        return run.finish(tables, {"verdict_rules": RULES_VERSION})


def retrieval_check(seed: int, scenes: int = 4000, objects: int = 8, fillers: int = 16) -> dict[str, float]:
    """Find, with no training, the object that has a noisy filler in a given role, when other roles may have it too.

    The dense control compares the filler with the whole flattened object, and so cannot tell the roles apart.
    """
    random: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    roles = torch.linalg.qr(torch.randn(ROLES, ROLES, **random)).Q
    codes = F.normalize(torch.randn(fillers, fillers, **random), dim=-1)
    # Within a scene and a role, no two objects have the same filler.
    filler_ids = torch.rand(scenes, fillers, ROLES, **random).argsort(1)[:, :objects]
    contents = codes[filler_ids]  # [scene, object, role, width]
    bound_objects = bind(roles, contents).sum(2)
    contraction_error = (unbind(bound_objects[:, :, None], roles) - contents).abs().max()

    scene_ids = torch.arange(scenes)
    asked_roles = scene_ids % ROLES
    asked_objects = scene_ids % objects
    noise = 0.1 * torch.randn(scenes, fillers, **random)
    noisy_fillers = contents[scene_ids, asked_objects, asked_roles] + noise
    queries = {"role_filler": bind(roles[asked_roles], noisy_fillers), "dense": bind(roles.sum(0), noisy_fillers)}

    row = {"n": scenes, "contraction_error": float(contraction_error)}
    for name, query in queries.items():
        matches = (bound_objects * query[:, None]).sum(-1)  # [scene, object]
        is_retrieved = matches.argmax(-1) == asked_objects
        row |= stats.proportion(is_retrieved.numpy(), range(scenes)).columns(f"accuracy_{name}")
    return row


def _train(arm: str, schedule: Schedule) -> dict[str, Any]:
    """Train one arm, with as many parameters as the dense one, and return its row of `binding_models`."""
    data = SceneData(schedule.seed)
    settings, build = _ARMS[arm]

    def config_with(d_mlp: int) -> ModelConfig:
        return ModelConfig(**data.complete(_SHAPE | settings | {"d_mlp": d_mlp}))

    def parameters_with(d_mlp: int) -> int:
        return outline(config_with(d_mlp), build).n_parameters

    dense = outline(ModelConfig(**data.complete(dict(_SHAPE))))
    cfg = config_with(match_mlp_width(arm, dense.n_parameters, parameters_with))
    model = initial_model(cfg, schedule, build)
    fit(model, data, schedule, Progress(False))
    row = {"architecture": arm, "seed": schedule.seed, "parameters": model.n_parameters, "steps": schedule.steps}
    row["flops_per_token"] = flops_per_token(outline(cfg, build), data)
    with torch.no_grad():
        return row | data.test(model)


def _score(models: pd.DataFrame) -> pd.DataFrame:
    """Score the registered predictions, by the same rule as a comparison's."""
    labels = []
    cases = []
    for measure, (statement, low, high) in _PREDICTIONS.items():
        if measure == "entropy_gap":  # a gap within the role-filler model, so it has no rival
            by_rival = {"": models[measure][models.architecture == "role-filler"]}
        else:
            by_rival = {rival: paired(models, measure, "role-filler", rival) for rival in ("dense", "mlp")}
        for rival, differences in by_rival.items():
            labels.append({"prediction": statement, "against": rival})
            cases.append((differences, low, high))
    scores = score_predictions(cases)
    return pd.DataFrame(labels).assign(met=scores.outcome == "met").join(scores)


@chart("binding", "binding_summary")
def draw_binding(tables: Mapping[str, pd.DataFrame]) -> Figure:
    return by_seed("The coloured-shape test", tables["binding_models"], tables["binding_summary"])
