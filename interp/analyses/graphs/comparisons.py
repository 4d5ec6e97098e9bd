"""Choosing the relations and attention scores that a graph explains, and tabulating their pairs of nodes."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import limits
from interp.analyses.graphs.tables import token_text
from interp.data.prompts import in_prompt
from interp.edits import Variant
from interp.engine.attribution_graph import Answers
from interp.engine.attribution_graph_pairs import (
    BIAS,
    POSITION,
    RELATION,
    SCORE,
    Comparison,
    Split,
    leading_comparisons,
    split_all,
    why_not_split,
)
from interp.engine.frozen import FrozenRun
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.results.tables import Tables

Chosen: TypeAlias = int | Sequence[tuple[int, int, int, int]]
REST = "rest"  # stands for all the pairs that are not listed
UNITS = {RELATION: "relation", SCORE: "head"}

_DEFAULT_COUNTS = {RELATION: 8, SCORE: 4}
_CANDIDATES = 4  # for each comparison that is wanted, so many of the leaders by gradient are measured exactly
_LISTED_PAIRS = 8
_PAIR_COLUMNS = {
    "layer": int,
    "unit": int,
    "query": int,
    "key": int,
    "query_token": str,
    "key_token": str,
    "value": float,
    "effect": float,
    "rank": int,
    "query_node": str,
    "key_node": str,
    "weight": float,
}


@dataclass(frozen=True)
class Choices:
    """What the user asked to have split: so many of the leading comparisons of each kind, and some by name."""

    counts: dict[str, int]
    named: list[Comparison]


@dataclass(frozen=True)
class Explained:
    """Some comparisons, each with its split and with the exact effect of removing it."""

    comparisons: list[Comparison]
    splits: list[Split]
    effects: np.ndarray

    @property
    def nodes(self) -> Tensor:
        """The numbers of the nodes in the listed pairs."""
        terms = {term for split in self.splits for term in (*split.query_terms, *split.key_terms)}
        return torch.tensor(sorted(terms - {BIAS, POSITION}), dtype=torch.long)


def read_choices(model: HookedModel, length: int, arguments: Mapping[str, Any]) -> Choices:
    """Check the arguments `relations` and `scores`, which are given by their kind, for a prompt of this length."""
    choices = Choices({}, [])
    for kind, chosen in arguments.items():
        obstacle = why_not_split(model, kind)
        if chosen is None:
            chosen = 0 if obstacle else _DEFAULT_COUNTS[kind]
        count = len(chosen) if isinstance(chosen, list | tuple) else chosen
        if not _is_whole(count) or not 0 <= count <= limits.GRAPH_SPLITS:
            raise InterpError(
                f"{kind}s must be a number from 0 to {limits.GRAPH_SPLITS}, or a list of at most so many "
                f"(layer, {UNITS[kind]}, query, key), not {chosen!r:.80}."
            )
        if count and obstacle:
            raise InterpError(f"No {kind} can be split into pairs of nodes, since {obstacle}. Leave {kind}s out.")
        if isinstance(chosen, list | tuple):
            choices.named.extend(dict.fromkeys(_read_comparison(model, length, kind, cell) for cell in chosen))
        elif chosen:
            choices.counts[kind] = int(chosen)
    return choices


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _read_comparison(model: HookedModel, length: int, kind: str, cell: Any) -> Comparison:
    unit_name = UNITS[kind]
    if not isinstance(cell, list | tuple) or len(cell) != 4 or not all(map(_is_whole, cell)):
        raise InterpError(f"Give {kind}s as a list of (layer, {unit_name}, query, key), and not with {cell!r:.80}.")
    layer, unit, query, key = map(int, cell)
    cfg = model.cfg
    n_units = cfg.n_relations if kind == RELATION else cfg.n_heads
    if not -cfg.n_layers <= layer < cfg.n_layers or not 0 <= unit < n_units:
        raise InterpError(
            f"The {kind} {tuple(cell)} is out of range: {model.origin.name} has layers 0 to {cfg.n_layers - 1}, and "
            f"{unit_name}s 0 to {n_units - 1}."
        )
    comparison = Comparison(kind, layer % cfg.n_layers, unit, in_prompt(query, length), in_prompt(key, length))
    if comparison.key > comparison.query:
        raise InterpError(f"In the {kind} {tuple(cell)}, the key comes after the query, which cannot see it.")
    return comparison


def explain(
    run: FrozenRun, answers: Answers, choices: Choices, measure: Callable[[Sequence[Variant]], np.ndarray] | None
) -> Explained:
    """Split the chosen comparisons. `measure` gives exact effects, and without it the gradients alone choose."""
    surplus = _CANDIDATES if measure else 1
    counts = {kind: surplus * count for kind, count in choices.counts.items()}
    candidates = [*choices.named, *leading_comparisons(run, answers.leading_direction, counts)]
    effects = np.full(len(candidates), np.nan)
    if measure and candidates:
        effects = measure([candidate.removal for candidate in candidates])

    kept = list(range(len(choices.named)))
    by_effect = np.argsort(-np.abs(effects), kind="stable")
    for kind, count in choices.counts.items():
        kept += [index for index in by_effect if candidates[index].kind == kind][:count]
    comparisons = [candidates[index] for index in kept]
    return Explained(comparisons, split_all(run, comparisons, _LISTED_PAIRS), effects[kept])


def pair_tables(run: FrozenRun, explained: Explained, node_names: pd.Series) -> Tables:
    """Tabulate the pairs. Each comparison's last row holds the rest of them, so that its rows sum to its value."""
    names = {BIAS: "bias", POSITION: "position", **node_names.to_dict()}
    rows: dict[str, list[tuple[Any, ...]]] = {RELATION: [], SCORE: []}
    for comparison, split, effect in zip(explained.comparisons, explained.splits, explained.effects, strict=True):
        kind, *cell = comparison
        tokens = [token_text(run.model, run.ids[position]) for position in (comparison.query, comparison.key)]
        pairs = [
            (names[query], names[key], weight)
            for query, key, weight in zip(split.query_terms, split.key_terms, split.weights, strict=True)
        ]
        pairs.append((REST, REST, split.total - sum(split.weights)))
        rows[kind] += [(*cell, *tokens, split.value, effect, rank, *pair) for rank, pair in enumerate(pairs, 1)]

    tables = {}
    for kind, of_kind in rows.items():
        if of_kind or (kind == RELATION and run.model.cfg.relational.n_heads):
            table = pd.DataFrame(of_kind, columns=list(_PAIR_COLUMNS)).astype(_PAIR_COLUMNS)
            tables[f"{kind}_pairs"] = table.rename(columns={"unit": UNITS[kind]})
    return tables
