"""Which figures a set of tables gives."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from interp.errors import InterpError, require_choice
from interp.plots import (
    behaviour,
    circuits,
    comparison,
    estimates,
    examples,
    heads,
    interventions,
    mechanisms,
    smoothing,
    stages,
    use,
)
from interp.plots.figure import Figure

_OF_ONE_TABLE: dict[str, tuple[str, Callable[[pd.DataFrame], Figure]]] = {
    "routing": ("routing", heads.routing_against_contribution),
    "patching": ("patching", mechanisms.patching),
    "paths": ("paths", mechanisms.patching),
    "signatures": ("signatures", mechanisms.signatures),
    "signatures_similarity": ("similarity", mechanisms.similarity),
    "cumulative": ("cumulative", use.cumulative),
    "relations": ("relations", mechanisms.relations),
    "interactions": ("interactions", circuits.interactions),
    "subspace": ("subspace", circuits.subspace),
    "top_examples_tokens": ("top-examples", examples.contexts),
    "symbols": ("symbols", mechanisms.shared_symbols),
    "comparison_curves": ("learning-curves", comparison.learning_curves),
    "comparison_strengths_summary": ("strengths", comparison.strengths),
    "comparison_mechanisms": ("onsets", comparison.mechanisms),
}
# How a chosen column of these tables is drawn. That of any other is drawn row by row.
_OF_A_COLUMN: dict[str, Callable[[pd.DataFrame, str], Figure]] = {
    "routing": lambda table, column: mechanisms.one_column(table[table.rule == "all"], column),
    **dict.fromkeys(("patching", "paths"), mechanisms.patching),
    **dict.fromkeys(("signatures", "signatures_similarity", "relations"), mechanisms.one_column),
}
_OF_SEVERAL_TABLES = {
    "signatures_rivals": ("rivals", use.rivals),
    "circuit": ("circuit", circuits.circuit),
    "circuit_faithfulness": ("faithfulness", circuits.faithfulness),
    "probes": ("probes", use.represented_or_used),
    "rescue": ("rescue", use.rescue),
    "smoothing": ("smoothing", smoothing.smoothing),
    "comparison_summary": ("measures", comparison.measures),
    "comparison_strengths": ("thesis", comparison.thesis),
    "binding_summary": ("binding", comparison.binding),
}


@dataclass(frozen=True)
class Entry:
    """A figure that has yet to be made, and the rows that it shows."""

    rows: pd.DataFrame
    usual: Callable[[], Figure]
    of_column: Callable[[str], Figure] | None

    def with_column(self, column: str) -> Figure:
        if self.of_column is None:
            raise InterpError("This figure has no choice of column. To draw other numbers, see interp.heatmap.")
        numbers = self.rows.select_dtypes(["number", "bool"]).dropna(axis=1, how="all")
        require_choice(
            "column", column, [name for name in numbers if name not in ("layer", "head", "relation", "position")]
        )
        return self.of_column(column)


def catalogue(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> dict[str, Entry]:
    """Figures by a name that can serve as a file's, in the order of their tables."""
    keys, titles = manifest.get("keys", {}), manifest.get("titles", {})
    tables = {name: _entries_apart(_titled(table, titles)) for name, table in tables.items()}
    entries: dict[str, Entry] = {}
    main = next(iter(tables), "")
    over_steps = main in keys and _are_checkpoints(tables[main], manifest.get("models", {}))
    if over_steps and (column := estimates.estimated_column(tables[main])):
        draw = partial(estimates.over_training, tables[main], keys[main])
        entries["over-training"] = Entry(tables[main], partial(draw, column), draw)
    for name, table in tables.items():
        if len(table):
            by_row = partial(estimates.estimates, name, table, keys[name]) if "model" in keys.get(name, ()) else None
            own = dict(_entries(name, table, tables, by_row))
            # A table named like `sweep_prompts` belongs to a main table, and needs no figure.
            is_main = not any(name.startswith(f"{other}_") for other in tables)
            if not own and is_main and by_row and (column := estimates.estimated_column(table)):
                own = {name: Entry(table, partial(by_row, column), by_row)}
            entries |= own
    return entries


def _titled(table: pd.DataFrame, titles: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """The table with each model under its title. `titles` are by run, and then by model."""
    if not titles or not {"run", "model"} <= set(table):
        return table
    groups = table.groupby(["run", "model"], sort=False, observed=True, dropna=False)
    names = pd.Series([titles.get(run, {}).get(model, model) for run, model in groups.size().index])
    return table.assign(model=names.to_numpy()[groups.ngroup()])


def _are_checkpoints(table: pd.DataFrame, models: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether the table is of one shape of model, at several steps of training."""
    shapes = {(each.get("family"), each.get("parameters"), each.get("relational_heads")) for each in models.values()}
    return "step" in table and len(shapes) == 1 and 1 < table.step.nunique() == table.model.nunique()


def _entries_apart(table: pd.DataFrame) -> pd.DataFrame:
    """A study can name an analysis twice. Each entry then gets its own panels, as a model would."""
    if "entry" not in table:
        return table
    return table.assign(model=table.model.astype(str) + " (entry " + table.entry.astype(str) + ")")


def _entries(
    name: str, table: pd.DataFrame, tables: Mapping[str, pd.DataFrame], by_row: Callable[[str], Figure] | None
) -> Iterator[tuple[str, Entry]]:
    def fixed(draw: Callable[[Any], Figure], source: Any = table) -> Entry:
        return Entry(
            table, partial(draw, source), partial(_OF_A_COLUMN[name], table) if name in _OF_A_COLUMN else by_row
        )

    def choosing(draw: Callable[..., Figure], rows: pd.DataFrame = table) -> Entry:
        return Entry(rows, partial(draw, rows), partial(draw, rows))

    if name in _OF_ONE_TABLE:
        yield _OF_ONE_TABLE[name][0], fixed(_OF_ONE_TABLE[name][1])
    elif name in _OF_SEVERAL_TABLES:
        yield _OF_SEVERAL_TABLES[name][0], fixed(_OF_SEVERAL_TABLES[name][1], tables)
    elif name == "behaviour":
        if table.groupby("model").shots.nunique().max() > 1:
            yield "accuracy", choosing(behaviour.accuracy_by_shots)
        yield "outcomes", fixed(behaviour.outcomes)
    elif name == "stages":
        if "stages_roles" in tables:
            yield "stages", choosing(stages.by_role, tables["stages_roles"])
        yield "stage-heads", choosing(stages.by_head)
    elif name == "mediation":
        yield "mediation", choosing(heads.mediation)
        taken = set()
        for model, rows in table.groupby("model", sort=False) if table.model.nunique() > 1 else ():
            title = f"mediation-{re.sub(r'[^A-Za-z0-9]+', '-', model).strip('-')[-60:]}"  # on a colour scale of its own
            while title in taken:
                title += "_"
            taken.add(title)
            yield title, choosing(heads.mediation, rows)
    elif name == "interventions" and "margin" in table:
        modes = set(table["mode"])
        if "scale" in modes:
            yield "dose-response", fixed(interventions.dose_response)
        if modes - {"scale", "none"}:
            yield "ablation", fixed(interventions.ablation)
