"""Measuring where each head attends from the final position, and choosing the heads that fetch the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import stats
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import At
from interp.engine import scoring
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.variants import Target
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.models.nn.sites import Site
from interp.results.summaries import head_columns

_PER_HEAD = ("attention_correct", "attention_wrong", "contribution", "contribution_relation", "contribution_symbol")
_REST = ("embedding", "mlps", "biases")
_ROUNDING = 1e-6  # of an attention weight in float32


def default_top(cfg: ModelConfig) -> int:
    """Few enough that other heads remain as controls."""
    return max(1, min(5, len(all_heads(cfg)) // 8))


@dataclass(frozen=True)
class Discovery:
    heads: tuple[Head, ...]  # the positive-routing heads, strongest first
    table: pd.DataFrame  # a row for every head


def discover(experiment: Experiment, prompts: Dataset, top: int | None) -> Discovery:
    """The top heads by routing, among those whose routing is significantly above zero and that copy what they see."""
    cfg = experiment.model.cfg
    per_head, _, _ = measure_routing(experiment.for_choosing(), prompts)
    routing = per_head["routing"]
    copying = copying_strength(routing, per_head["contribution"])
    estimate = stats.mean(routing, prompts.clusters)
    strength = estimate.value
    p = stats.holm(np.where(np.abs(routing).max(0) > _ROUNDING, estimate.p, np.nan))
    is_eligible = (p <= stats.ALPHA) & (strength > 0) & (copying > 0)
    ranked = [index for index in np.argsort(-strength, kind="stable") if is_eligible[index]]
    chosen = ranked[: top or default_top(cfg)]
    table = pd.DataFrame({"routing_discovery": strength, "p_fwer_discovery": p, "positive_routing": False})
    table.loc[chosen, "positive_routing"] = True
    return Discovery(tuple(all_heads(cfg)[index] for index in chosen), table.assign(copying_strength=copying))


def copying_strength(routing: stats.Array, contribution: stats.Array) -> stats.Array:
    """For each head, the slope of its contribution on its routing, from both as [prompt, head].

    The line passes through zero, as a head that attends equally to both answers copies neither. With a free intercept,
    a head that routes equally well in every prompt would have no slope to estimate.
    """
    squares = np.square(routing).sum(0)
    return np.divide((routing * contribution).sum(0), squares, out=np.zeros_like(squares), where=squares > 1e-12)


def measure_routing(
    experiment: Experiment, prompts: Sequence[Prompt]
) -> tuple[dict[str, stats.Array], dict[str, stats.Array], Tensor]:
    """By name, the measures of heads [prompt, head] and of the rest of the model; and the predictions."""
    cfg = experiment.model.cfg
    Target.of(At("pattern", all_heads(cfg)[0].layer), experiment.model)
    measured = experiment.rows(_read_heads, prompts, "routing")
    sizes = [len(_PER_HEAD) * len(all_heads(cfg)), len(_REST), cfg.n_layers, 2]
    of_heads, rest, mlps, predicted = measured.double().split(sizes, dim=1)
    per_head = dict(zip(_PER_HEAD, of_heads.unflatten(1, (len(_PER_HEAD), -1)).transpose(0, 1).numpy(), strict=True))
    per_head["routing"] = per_head["attention_correct"] - per_head["attention_wrong"]
    undivided = (head_columns(cfg).stream != "relational") | (not cfg.splits_relations)
    per_head["contribution_relation"][:, undivided] = per_head["contribution_symbol"][:, undivided] = np.nan
    return per_head, dict(zip(_REST, rest.T.numpy(), strict=True), mlp_layers=mlps.numpy()), predicted


def _read_heads(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """For each prompt, in one row: `_PER_HEAD` for every head, `_REST`, each MLP, the margin and the top token."""
    model = engine.model
    mixing = model.sites(model.mixing)
    sites = [*model.direct_sites(), *mixing]
    longest = max(len(prompt.tokens) for prompt in prompts)
    tokens = torch.tensor(
        [prompt.ids + (-1,) * (longest - len(prompt.tokens)) for prompt in prompts], device=model.device
    )
    answers = torch.tensor([(prompt.correct_id, prompt.wrong_id) for prompt in prompts], device=model.device)

    def reader(units: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        seen = {site: site.from_units(x).squeeze(site.pos_dim or 1) for site, x in units.items()}
        patterns = torch.stack([seen[site] for site in mixing], dim=1)
        sources = tokens[rows, None, : patterns.shape[-1]] == answers[rows, :, None]
        columns = list(torch.einsum("blhk,bsk->sblh", patterns, sources.to(patterns.dtype)))
        attribution = model.attribute(seen, *answers[rows].T)
        columns += [attribution.heads, attribution.relation_terms, attribution.symbol_terms]
        rest = torch.stack([attribution.embedding, attribution.mlps, attribution.biases], dim=1)
        return torch.cat([torch.stack(columns, dim=1).flatten(1), rest, attribution.mlp_layers], dim=1)

    return torch.cat([engine.read(prompts, sites, (-1,), reader), scoring.predictions(engine, prompts)], dim=1)
