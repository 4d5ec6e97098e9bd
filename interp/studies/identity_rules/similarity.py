"""Does a head represent the abstract variable, or the token? Representational similarity, after Yang et al."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from interp import stats
from interp.data.prompts import Prompt
from interp.data.sampler import Sampler
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import split
from interp.plots.figure import Figure
from interp.plots.heads import layer_map, one_column
from interp.plots.panels import ColourScale
from interp.plots.series import counts
from interp.results.catalogue import chart
from interp.results.summaries import head_columns

TOKEN_SETS = 40


def similarity_table(experiment: Experiment, sampler: Sampler, n_clusters: int, at: str) -> pd.DataFrame:
    """Correlate the cosines between prompts with "same variable" and "same token", at q, k, v, z and each relation.

    Each cluster stands in four contexts: both rules, with the query and with its mirror. A relation's vector is its
    row, over all keys.
    """
    prompts = [prompt for number in range(n_clusters) for prompt in sampler.cluster(number).values()]
    position = -1 if at == "final" else sampler.third_items[-1]
    sampler.require_aligned(prompts)
    tokens = [prompt.correct_id if at == "final" else prompt.ids[position] for prompt in prompts]
    hypotheses = {"rsa_variable": _same([prompt.rule for prompt in prompts]), "rsa_token": _same(tokens)}

    cfg = experiment.model.cfg
    sites = ["z", "q", "k", "v"]
    if cfg.n_relations:
        sites.append("relations")
    by_shard = experiment.map(partial(_vectors, position=position, sites=sites), split(prompts), "similarity")
    by_site = zip(*by_shard, strict=True)
    tables = []
    for site, shards in zip(sites, by_site, strict=True):
        vectors = torch.cat(shards)  # [prompt, unit, width]
        if site == "relations":
            units = pd.DataFrame(np.ndindex(cfg.n_layers, cfg.n_relations), columns=["layer", "relation"])
            if position != -1:
                vectors = vectors[..., : position + 1]  # later keys are masked
        else:
            units = head_columns(cfg)
        rows = [_correlations(of_unit, hypotheses, prompts) for of_unit in vectors.unbind(1)]
        tables.append(pd.concat([units.assign(site=site, at=at, n=len(prompts)), pd.DataFrame(rows)], axis=1))
    table = pd.concat(tables, ignore_index=True)
    return table.astype({name: "Int64" for name in ("head", "relation") if name in table})


def _vectors(engine: Engine, prompts: Sequence[Prompt], position: int, sites: Sequence[str]) -> list[Tensor]:
    """Read each site as [prompt, layer × unit, width]. A shard's prompts are run once, and serve all the sites."""
    return [engine.outputs(prompts, (position,), f"attn.hook_{site}")[:, :, 0].flatten(1, 2) for site in sites]


def _same(labels: Sequence[object]) -> stats.Array:
    """Make a matrix [prompt, prompt] that is 1 where two prompts have the same label, and 0 elsewhere."""
    values = np.array(labels, dtype=object)
    return np.equal.outer(values, values).astype(float)


def _correlations(vectors: Tensor, hypotheses: dict[str, stats.Array], prompts: Sequence[Prompt]) -> dict[str, float]:
    """Correlate the cosines between one unit's vectors [prompt, width] with each hypothesis [prompt, prompt]."""
    directions = F.normalize(vectors.double(), dim=-1)
    cosines = (directions @ directions.T).numpy()
    clusters = np.array([prompt.cluster for prompt in prompts])
    columns: dict[str, float] = {}
    for name, hypothesis in hypotheses.items():
        columns |= stats.matrix_correlation(cosines, hypothesis, clusters).columns(name)
    return columns


@chart("similarity", "signatures_similarity", of_column=one_column)
def draw_similarity(table: pd.DataFrame) -> Figure:
    scale = ColourScale("correlation", -1, 1)
    panels = []
    for model, of_model in table.groupby("model", sort=False):
        for column, text in (("rsa_variable", "same variable"), ("rsa_token", "same token")):
            for site, rows in of_model.groupby("site", sort=False):
                unit = "relation" if site == "relations" else "head"
                panels.append(layer_map(rows, column, f"{model}: {text}\n{site}", scale, unit))
    sites_per_model = table.groupby("model").site.nunique()
    columns = int(sites_per_model.max()) if sites_per_model.nunique() == 1 else 4
    caption = (
        "How the cosine between two prompts' activations correlates with their having the same rule, or the same "
        f"answer token, over {counts(table.n)} prompts. Blank cells do not vary between prompts."
    )
    return Figure("Representational similarity", caption, panels, columns)
