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
    plan = Schedule.parse({"seed": seed, "steps": steps, "optimiser": {"decay_share": 0.2}}, "binding")
    cases = [(name, plan.model_copy(update={"seed": seed + index})) for index in range(seeds) for name in _ARMS]
    writes = [f"binding{part}.csv" for part in ("", "_summary", "_models", "_retrieval")]
    run = Run("binding", {"seeds": seeds, "steps": steps, "seed": seed}, out, overwrite, writes=writes)
    if (stored := run.stored()) is not None:
        return stored
    with run:
        models = pd.DataFrame(_train(*case) for case in Progress(progress).track(cases, len(cases), "training"))
        tables = {
            "binding": _score(models),
            "binding_summary": means(models, ["architecture"], list(_PREDICTIONS)),
            "binding_models": models,
            "binding_retrieval": pd.DataFrame([retrieval_check(seed)]),
        }
        return run.finish(tables, {"verdict_rules": RULES_VERSION})


def retrieval_check(seed: int, scenes: int = 4000, objects: int = 8, fillers: int = 16) -> dict[str, float]:
    """With no training: find the object that has a noisy filler in a given role, when other roles may have it too.

    The dense control compares the filler with the whole flattened object, and so cannot tell the roles apart.
    """
    random: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    roles = torch.linalg.qr(torch.randn(ROLES, ROLES, **random)).Q
    codes = F.normalize(torch.randn(fillers, fillers, **random), dim=-1)
    held = codes[torch.rand(scenes, fillers, ROLES, **random).argsort(1)[:, :objects]]  # [scene, object, role, width]
    bound = bind(roles, held).sum(2)
    role, asked = torch.arange(scenes) % ROLES, torch.arange(scenes) % objects
    wanted = held[torch.arange(scenes), asked, role] + 0.1 * torch.randn(scenes, fillers, **random)
    row = {"n": scenes, "contraction_error": float((unbind(bound[:, :, None], roles) - held).abs().max())}
    for name, query in (("role_filler", bind(roles[role], wanted)), ("dense", bind(roles.sum(0), wanted))):
        found = (bound * query[:, None]).sum(-1).argmax(-1).numpy()
        row |= stats.proportion(found == asked.numpy(), range(scenes)).columns(f"accuracy_{name}")
    return row


def _train(name: str, plan: Schedule) -> dict[str, Any]:
    data = SceneData(plan.seed)

    def configure(arm: str, width: object) -> ModelConfig:
        return ModelConfig(**data.complete(_SHAPE | _ARMS[arm][0] | {"d_mlp": width}))

    build, wanted = _ARMS[name][1], outline(configure("dense", _SHAPE["d_mlp"])).n_parameters
    cfg = configure(
        name, match_mlp_width(name, wanted, lambda each: outline(configure(name, each), build).n_parameters)
    )
    model = initial_model(cfg, plan, build)
    fit(model, data, plan, Progress(False))
    row = {"architecture": name, "seed": plan.seed, "parameters": model.n_parameters, "steps": plan.steps}
    row["flops_per_token"] = flops_per_token(outline(cfg, build), data)
    with torch.no_grad():
        return row | data.test(model)


def _score(models: pd.DataFrame) -> pd.DataFrame:
    """By the same rule as a comparison's predictions."""
    labels, cases = [], []
    for measure, (statement, low, high) in _PREDICTIONS.items():
        own = {"": models[measure][models.architecture == "role-filler"]}
        rivals = {name: paired(models, measure, "role-filler", name) for name in ("dense", "mlp")}
        for against, values in (own if measure == "entropy_gap" else rivals).items():
            labels.append({"prediction": statement, "against": against})
            cases.append((values, low, high))
    scores = score_predictions(cases)
    return pd.DataFrame(labels).assign(met=scores.outcome == "met").join(scores)


@chart("binding", "binding_summary")
def draw_binding(tables: Mapping[str, pd.DataFrame]) -> Figure:
    return by_seed("The coloured-shape test", tables["binding_models"], tables["binding_summary"])
