"""The open questions of the DAT's authors: what do its relations and symbols do?"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import Tensor

from interp import stats
from interp.analyses.relational.symbols import symbol_tables
from interp.arguments import Count, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset, Mask
from interp.data.holdout import ClusterOrder
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.errors import NotApplicableError
from interp.models.nn.sites import Site
from interp.models.text import Ids, is_word
from interp.plots.figure import Figure
from interp.plots.heads import layer_map, one_column
from interp.plots.panels import ColourScale
from interp.plots.series import counts
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.tables import Tables

_DRAWN = ("symmetry", "same_different", "attention_correlation")
_UNDEFINED = 2.0  # outside every measure's range; the engine refuses NaN


@analysis(
    tables={
        "relations": "layer relation",
        "relations_attention": "layer relation head",
        "relations_prompts": "trial layer relation",
        "symbols": "layer symbol_head symbol token_id",
    },
    printed=Printed(
        "model layer relation symmetry same_different attention_correlation symbol_head symbol token", "index < 20"
    ),
)
def relations(
    model: Models,
    *,
    text: str | Sequence[str] | None = None,
    shots: Shots = 4,
    prompts: Count = 50,
    data: Data | None = None,
    columns: Renaming | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Characterise a DAT's relations, and find the tokens that share a symbol.

    Args:
        model: A DAT, as `interp.load` takes it, or several.
        text: Texts to measure on, in place of the task's prompts. Intervals need several.

    Returns:
        `relations`: each relation's `symmetry`, how well it tells equal words from unequal ones (`same_different`), and
        its correlation with the most similar head's attention scores. Half of the prompts choose that head, and the
        others measure it. `relations_attention`: the correlation with every head, on all prompts.
        `relations_prompts`: each prompt. `symbols`: how often each token has each symbol as its top one.

    Example:
        >>> import interp
        >>> list(interp.relations("dat-tiny", text=["la^li^la", "bo^bu^bu"]).tables)
        ['relations', 'relations_attention', 'relations_prompts', 'symbols']
    """

    def analyse(experiment: Experiment) -> Tables:
        experiment.model.require_text("Scoring relations on tokens")
        if not experiment.model.cfg.relational.n_heads:
            raise NotApplicableError(f"{experiment.name} has no relational heads. Give a DAT.")
        dataset = experiment.dataset(shots, prompts)
        tables = _relation_tables(experiment, dataset) if experiment.model.cfg.n_relations else {}
        tables |= symbol_tables(experiment, dataset)
        if not tables:
            raise NotApplicableError(f"{experiment.name} has no relations, and its symbols depend on position alone.")
        return tables

    return run_analysis(analyse)


def _relation_tables(experiment: Experiment, prompts: Dataset) -> Tables:
    model = experiment.model
    cfg = model.cfg
    clusters = prompts.clusters
    tokens = {token for prompt in prompts for token in prompt.ids}
    word_ids = frozenset(token for token in tokens if is_word(model.tokenizer, token))
    measured = experiment.rows(partial(_measure, word_ids=word_ids), prompts, "relations").double().numpy()
    measured[measured == _UNDEFINED] = np.nan

    # The largest of several correlations is overstated, so half of the clusters choose a head and the rest measure it.
    is_choosing = ClusterOrder.settled(prompts, experiment.options.seed).first_half()
    relation_rows = []
    head_rows = []
    for layer, relation in np.ndindex(cfg.n_layers, cfg.n_relations):
        symmetry, same_different, *correlations = measured[:, layer, relation].T
        key = {"layer": layer, "relation": relation, "n": len(prompts)}
        for head, with_head in enumerate(correlations, cfg.sensory.n_heads):
            head_rows.append(key | {"head": head} | _mean(with_head, clusters).columns("correlation"))
        nearest = _nearest_head(correlations, clusters, is_choosing)
        relation_rows.append(
            {
                **key,
                "weight_symmetry": _weight_symmetry(model.blocks[layer].attn.relations, relation),
                **_mean(symmetry, clusters).columns("symmetry"),
                **_mean(same_different, clusters).columns("same_different"),
                "nearest_head": cfg.sensory.n_heads + nearest,
                **_mean(correlations[nearest], clusters, among=~is_choosing).columns("attention_correlation"),
            }
        )

    index = pd.DataFrame(np.ndindex(measured.shape[:3]), columns=["trial", "layer", "relation"])
    of_prompts = index.assign(
        set=clusters[index.trial], symmetry=measured[..., 0].ravel(), same_different=measured[..., 1].ravel()
    )
    return {
        "relations": pd.DataFrame(relation_rows),
        "relations_attention": pd.DataFrame(head_rows),
        "relations_prompts": of_prompts,
    }


def _mean(scores: stats.Array, clusters: np.ndarray, among: Mask | None = None) -> stats.Estimate:
    """Average the scores [prompt] that are defined, of all prompts or only `among` some. Each is from −1 to 1."""
    is_counted = ~np.isnan(scores)
    if among is not None:
        is_counted &= among
    return stats.mean(scores[is_counted], clusters[is_counted], (-1, 1))


def _nearest_head(correlations: Sequence[stats.Array], clusters: np.ndarray, is_choosing: Mask) -> int:
    """Give the index of the relational head whose mean correlation is largest in size, on the choosing prompts."""
    # A single text must both choose and measure, and gets no interval.
    among = is_choosing if is_choosing.any() else None
    means = [_mean(with_head, clusters, among).value for with_head in correlations]
    return int(np.argmax(np.nan_to_num(np.abs(means))))


def _weight_symmetry(weights: Any, relation: int) -> float:
    """Give the cosine between the relation's bilinear form and its transpose: 1 if symmetric, −1 if antisymmetric."""
    rows = slice(relation * weights.width, (relation + 1) * weights.width)
    query = weights.q.weight.detach()[rows].cpu().double()
    key = weights.k.weight.detach()[rows].cpu().double()
    # The form is query.T @ key. These traces give its products without making a matrix as wide as the model.
    with_transpose = ((query @ key.T) @ (query @ key.T)).trace()
    with_itself = ((query @ query.T) @ (key @ key.T)).trace()
    return float(with_transpose / with_itself)


def _measure(engine: Engine, prompts: Sequence[Prompt], word_ids: frozenset[int]) -> Tensor:
    """Give [prompt, layer, relation, measure]: symmetry, same-different, and a correlation for each relational head."""
    model = engine.model
    n_sensory = model.cfg.sensory.n_heads
    layers = list(zip(model.sites("attn.hook_relations"), model.sites("attn.hook_attn_scores"), strict=True))

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        by_prompt = []
        for index, row in enumerate(rows.tolist()):
            by_layer = [
                _of_layer(
                    seen[relation_site][index], seen[score_site][index, :, n_sensory:], prompts[row].ids, word_ids
                )
                for relation_site, score_site in layers
            ]
            by_prompt.append(torch.stack(by_layer))
        return torch.stack(by_prompt)

    return engine.read(prompts, [site for layer in layers for site in layer], ("all",), reader)


def _of_layer(relation: Tensor, scores: Tensor, tokens: Ids, word_ids: frozenset[int]) -> Tensor:
    """Measure one prompt in one layer, from `relation` [query, relation, key] and `scores` [query, head, key]."""
    relation = relation.transpose(0, 1).cpu().double()
    scores = scores.transpose(0, 1).cpu().double()
    query, key = torch.tril_indices(len(tokens), len(tokens), -1)
    forward = relation[:, query, key]
    symmetry = (_standardise(forward) * _standardise(relation[:, key, query])).sum(-1)

    # Among pairs of words: the chance that a same pair scores above a different one, less the chance of the reverse.
    ids = torch.tensor(tokens)
    is_a_word = torch.tensor([token in word_ids for token in tokens])
    are_words = is_a_word[query] & is_a_word[key]
    are_same = (ids[query] == ids[key])[are_words]
    ranks = torch.from_numpy(rankdata(forward[:, are_words].numpy(), axis=-1))
    same_different = 2 * (ranks[:, are_same].mean(-1) - ranks[:, ~are_same].mean(-1)) / len(are_same)

    # Softmax ignores a constant added to a query's scores, so both are centred within each query first.
    correlations = _standardise(_centred_by_query(relation)) @ _standardise(_centred_by_query(scores)).T
    return torch.column_stack([symmetry, same_different, correlations]).nan_to_num(_UNDEFINED).float()


def _centred_by_query(scores: Tensor) -> Tensor:
    """Centre `scores` [unit, query, key] over the keys that each query sees, zero the rest, and flatten each unit's."""
    is_seen = torch.ones(scores.shape[1:]).tril()
    means = (scores * is_seen).sum(-1, keepdim=True) / is_seen.sum(-1, keepdim=True)
    return ((scores - means) * is_seen).flatten(1)


def _standardise(values: Tensor) -> Tensor:
    """Give the last axis mean 0 and length 1, so that the dot product of two is their correlation."""
    centred = values - values.mean(-1, keepdim=True)
    return centred / centred.norm(dim=-1, keepdim=True)


@chart("relations", "relations", of_column=one_column)
def draw_relations(table: pd.DataFrame) -> Figure:
    scale = ColourScale("score", -1, 1)
    panels = [
        layer_map(rows, column, f"{model}\n{words(column)}", scale, "relation")
        for model, rows in table.groupby("model", sort=False)
        for column in _DRAWN
    ]
    caption = (
        "Symmetry is the correlation of r(i, j) with r(j, i). Same above different is 1 if every pair of equal "
        "words scores above every pair of unequal ones, and −1 if below. Similarity to attention is the "
        "correlation with the scores of the most similar relational head, on the prompts that did not choose it. "
        f"n = {counts(table.n)} prompts in all."
    )
    n_columns = 3 if table.relation.max() < 16 else 1
    return Figure("Relations", caption, panels, n_columns)
