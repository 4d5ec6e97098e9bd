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
from interp.data.dataset import Dataset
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
        given = experiment.dataset(shots, prompts)
        tables = _relation_tables(experiment, given) if experiment.model.cfg.n_relations else {}
        tables |= symbol_tables(experiment, given)
        if not tables:
            raise NotApplicableError(f"{experiment.name} has no relations, and its symbols depend on position alone.")
        return tables

    return run_analysis(analyse)


def _relation_tables(experiment: Experiment, prompts: Dataset) -> Tables:
    model, cfg, sets = experiment.model, experiment.model.cfg, prompts.clusters
    words = frozenset(token for token in {t for each in prompts for t in each.ids} if is_word(model.tokenizer, token))
    measured = experiment.rows(partial(_measure, words=words), prompts, "relations").double().numpy()
    measured[measured == _UNDEFINED] = np.nan

    # The largest of several correlations is overstated, so half of the sets choose a head and the rest measure it.
    chooses = ~prompts.halves(experiment.options.seed).is_test

    def estimate(values: stats.Array, name: str, among: np.ndarray | bool = True) -> dict[str, float]:
        defined = ~np.isnan(values) & among
        return stats.mean(values[defined], sets[defined], (-1, 1)).columns(name)

    rows, pairs = [], []
    for layer, relation in np.ndindex(cfg.n_layers, cfg.n_relations):
        symmetry, same, *with_heads = measured[:, layer, relation].T
        key = {"layer": layer, "relation": relation, "n": len(prompts)}
        heads = [
            key | {"head": cfg.sensory.n_heads + index} | estimate(each, "correlation")
            for index, each in enumerate(with_heads)
        ]
        # A single text must do both, and gets no interval.
        sizes = [estimate(each, "r", chooses if chooses.any() else True)["r"] for each in with_heads]
        nearest = int(np.argmax(np.nan_to_num(np.abs(sizes))))
        rows.append(
            key
            | {"weight_symmetry": _weight_symmetry(model.blocks[layer].attn.relations, relation)}
            | estimate(symmetry, "symmetry")
            | estimate(same, "same_different")
            | {"nearest_head": heads[nearest]["head"]}
            | estimate(with_heads[nearest], "attention_correlation", ~chooses)
        )
        pairs += heads
    index = pd.DataFrame(np.ndindex(measured.shape[:3]), columns=["trial", "layer", "relation"])
    of_prompts = index.assign(
        set=sets[index.trial], symmetry=measured[..., 0].ravel(), same_different=measured[..., 1].ravel()
    )
    return {
        "relations": pd.DataFrame(rows),
        "relations_attention": pd.DataFrame(pairs),
        "relations_prompts": of_prompts,
    }


def _weight_symmetry(weights: Any, relation: int) -> float:
    """The cosine between the relation's bilinear form and its transpose: 1 if symmetric, −1 if antisymmetric."""
    rows = slice(relation * weights.width, (relation + 1) * weights.width)
    q, k = (matrix.weight.detach()[rows].cpu().double() for matrix in (weights.q, weights.k))
    return float(((q @ k.T) @ (q @ k.T)).trace() / ((q @ q.T) @ (k @ k.T)).trace())


def _measure(engine: Engine, prompts: Sequence[Prompt], words: frozenset[int]) -> Tensor:
    """[prompt, layer, relation, measure]: symmetry, same-different, and the correlation with each relational head."""
    model = engine.model
    layers = list(zip(model.sites("attn.hook_relations"), model.sites("attn.hook_attn_scores"), strict=True))

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        return torch.stack(
            [
                torch.stack(
                    [
                        _of_layer(
                            seen[r][index], seen[s][index, :, model.cfg.sensory.n_heads :], prompts[row].ids, words
                        )
                        for r, s in layers
                    ]
                )
                for index, row in enumerate(rows.tolist())
            ]
        )

    return engine.read(prompts, [site for layer in layers for site in layer], ("all",), reader)


def _of_layer(relation: Tensor, scores: Tensor, tokens: Ids, words: frozenset[int]) -> Tensor:
    """`relation` is [query, relation, key], and `scores` [query, head, key]."""
    relation = relation.transpose(0, 1).cpu().double()
    scores = scores.transpose(0, 1).cpu().double()
    ids = torch.tensor(tokens)
    query, key = torch.tril_indices(len(ids), len(ids), -1)
    forward = relation[:, query, key]
    symmetry = (_standardise(forward) * _standardise(relation[:, key, query])).sum(-1)

    # Among pairs of words: the chance that a same pair scores above a different one, less the chance of the reverse.
    among_words = torch.tensor([token in words for token in tokens])
    both = among_words[query] & among_words[key]
    same = (ids[query] == ids[key])[both]
    ranks = torch.from_numpy(rankdata(forward[:, both].numpy(), axis=-1))
    same_different = 2 * (ranks[:, same].mean(-1) - ranks[:, ~same].mean(-1)) / len(same)

    # Softmax ignores a constant added to a query's scores, so both are centred within each query first.
    causal = torch.ones(len(ids), len(ids)).tril()
    centred = [
        ((x - (x * causal).sum(-1, keepdim=True) / causal.sum(-1, keepdim=True)) * causal).flatten(1)
        for x in (relation, scores)
    ]
    similarity = _standardise(centred[0]) @ _standardise(centred[1]).T
    return torch.column_stack([symmetry, same_different, similarity]).nan_to_num(_UNDEFINED).float()


def _standardise(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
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
    return Figure("Relations", caption, panels, 3 if table.relation.max() < 16 else 1)
