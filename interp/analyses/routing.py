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
from interp.engine.targets import Target
from interp.models.config import ModelConfig
from interp.models.heads import Head, all_heads
from interp.models.nn.sites import Site
from interp.results.summaries import head_columns

_PER_HEAD = ("attention_correct", "attention_wrong", "contribution", "contribution_relation", "contribution_symbol")
_REST = ("embedding", "mlps", "biases")
_ROUNDING = 1e-6  # of an attention weight in float32


def default_top(cfg: ModelConfig) -> int:
    """Give the usual number of heads to choose. It is small enough that other heads remain as controls."""
    return max(1, min(5, len(all_heads(cfg)) // 8))


@dataclass(frozen=True)
class Discovery:
    """The heads that `discover` chose, and the measurements by which it chose them."""

    heads: tuple[Head, ...]  # the positive-routing heads, strongest first
    table: pd.DataFrame  # a row for every head


def discover(experiment: Experiment, prompts: Dataset, top: int | None) -> Discovery:
    """Choose the top heads by routing, among those that route significantly above zero and copy what they see."""
    cfg = experiment.model.cfg
    per_head, _, _ = measure_routing(experiment.for_choosing(), prompts)
    routing = per_head["routing"]
    copying = copying_strength(routing, per_head["contribution"])
    estimate = stats.mean(routing, prompts.clusters)
    strength = estimate.value
    is_above_rounding = np.abs(routing).max(0) > _ROUNDING
    p = stats.holm(np.where(is_above_rounding, estimate.p, np.nan))
    is_eligible = (p <= stats.ALPHA) & (strength > 0) & (copying > 0)
    ranked = [index for index in np.argsort(-strength, kind="stable") if is_eligible[index]]
    chosen = ranked[: top or default_top(cfg)]
    table = pd.DataFrame({"routing_discovery": strength, "p_fwer_discovery": p, "positive_routing": False})
    table.loc[chosen, "positive_routing"] = True
    heads = all_heads(cfg)
    return Discovery(tuple(heads[index] for index in chosen), table.assign(copying_strength=copying))


def copying_strength(routing: stats.Array, contribution: stats.Array) -> stats.Array:
    """Give each head's slope of contribution on routing. Both are [prompt, head].

    The line passes through zero, as a head that attends equally to both answers copies neither. With a free intercept,
    a head that routes equally well in every prompt would have no slope to estimate.
    """
    squares = np.square(routing).sum(0)
    return np.divide((routing * contribution).sum(0), squares, out=np.zeros_like(squares), where=squares > 1e-12)


def measure_routing(
    experiment: Experiment, prompts: Sequence[Prompt]
) -> tuple[dict[str, stats.Array], dict[str, stats.Array], Tensor]:
    """Measure every head's attention and direct contribution at the final position.

    Returns:
        The heads' measures by name, each [prompt, head]; the contributions of the rest of the model by name; and each
        prompt's margin and top token, [prompt, 2].
    """
    cfg = experiment.model.cfg
    heads = all_heads(cfg)
    Target.of(At("pattern", heads[0].layer), experiment.model)  # which refuses a model that has no patterns
    measured = experiment.rows(_read_heads, prompts, "routing")
    sizes = [len(_PER_HEAD) * len(heads), len(_REST), cfg.n_layers, 2]
    of_heads, of_rest, of_mlps, predictions = measured.double().split(sizes, dim=1)

    by_measure = of_heads.unflatten(1, (len(_PER_HEAD), -1)).transpose(0, 1)  # [measure, prompt, head]
    per_head = dict(zip(_PER_HEAD, by_measure.numpy(), strict=True))
    per_head["routing"] = per_head["attention_correct"] - per_head["attention_wrong"]
    is_undivided = (head_columns(cfg).stream != "relational") | (not cfg.splits_relations)
    per_head["contribution_relation"][:, is_undivided] = np.nan
    per_head["contribution_symbol"][:, is_undivided] = np.nan

    rest = dict(zip(_REST, of_rest.T.numpy(), strict=True))
    rest["mlp_layers"] = of_mlps.numpy()
    return per_head, rest, predictions


def _read_heads(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """Give each prompt one row: `_PER_HEAD` for every head, `_REST`, each MLP, the margin and the top token."""
    model = engine.model
    pattern_sites = model.sites(model.mixing)
    sites = [*model.direct_sites(), *pattern_sites]
    longest = max(len(prompt.tokens) for prompt in prompts)
    padded = [prompt.ids + (-1,) * (longest - len(prompt.tokens)) for prompt in prompts]
    tokens = torch.tensor(padded, device=model.device)
    answers = torch.tensor([(prompt.correct_id, prompt.wrong_id) for prompt in prompts], device=model.device)

    def reader(activations: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        """Measure a batch, from each site's activations [row, 1, unit, width] and the prompts' numbers [row]."""
        at_final = {site: site.from_units(units).squeeze(site.pos_dim or 1) for site, units in activations.items()}
        patterns = torch.stack([at_final[site] for site in pattern_sites], dim=1)  # [row, layer, head, key]
        holds_answer = tokens[rows, None, : patterns.shape[-1]] == answers[rows, :, None]  # [row, answer, key]
        on_correct, on_wrong = torch.einsum("blhk,bsk->sblh", patterns, holds_answer.to(patterns.dtype))
        attribution = model.attribute(at_final, *answers[rows].T)
        per_head = [on_correct, on_wrong, attribution.heads, attribution.relation_terms, attribution.symbol_terms]
        rest = torch.stack([attribution.embedding, attribution.mlps, attribution.biases], dim=1)
        return torch.cat([torch.stack(per_head, dim=1).flatten(1), rest, attribution.mlp_layers], dim=1)

    measures = engine.read(prompts, sites, (-1,), reader)
    return torch.cat([measures, scoring.predictions(engine, prompts)], dim=1)
