"""Choosing the rows that a figure shows, and naming them.

Every chart gives each model its own panels or lines. So whatever else must never be pooled, such as a grid's cell or a
study's entry, is written into the model's name before the chart sees it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from interp.data.prompts import POOLED
from interp.errors import InterpError, first_line
from interp.plots.figure import Figure
from interp.plots.renaming import is_shown
from interp.plots.wording import words
from interp.results.statements import listed

_MOST_LISTED = 4  # values of a column, in a figure's note


def select(rows: pd.DataFrame, where: str) -> pd.DataFrame:
    """Keep the rows for which a user's query holds."""
    try:
        chosen = rows.eval(where)
        if not pd.api.types.is_bool_dtype(chosen):  # `query` would take numbers for the labels of rows
            raise ValueError("it is not true or false of each row")
        return rows[chosen]
    except Exception as error:  # noqa: BLE001  pandas has many ways to refuse an expression
        raise InterpError(
            f"where={where!r} does not select rows ({first_line(error)}). "
            f"Write a condition such as \"rule == 'all'\", on the columns {', '.join(map(str, rows))}."
        ) from None


def columns_in(where: str, table: pd.DataFrame) -> list[str]:
    """List the table's columns that a query names."""
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", where)
    names = [name.strip("`") for name in re.findall(r"`[^`]+`|\w+", unquoted)]
    return [name for name in dict.fromkeys(names) if name in table]


def grid_axes(manifest: Mapping[str, Any]) -> list[str]:
    """Name the columns that `vary` added, to this result or to any that was combined into it."""
    axes = list(manifest.get("vary") or ())
    for run in manifest.get("runs", {}).values():
        axes += grid_axes(run)
    return list(dict.fromkeys(axes))


def phrase(column: str, *values: object) -> str:
    """Name some values of a column, as in `seed 0` or `shots 2 and 4`. A model, a run or a rule needs no more."""
    texts = [_written(value) for value in values]
    if column == "rule":
        texts = ["all rules" if text == POOLED else text for text in texts]
    return listed(texts) if column in ("model", "run", "rule") else f"{words(column)} {listed(texts)}"


def _written(value: object) -> str:
    if pd.isna(value):
        return "none"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True, eq=False)
class Selection(Mapping[str, pd.DataFrame]):
    """A selection is a result's tables as one chart sees them: cut down to some rows, with their models renamed."""

    tables: Mapping[str, pd.DataFrame]
    manifest: Mapping[str, Any]
    main: str  # the chart's own table
    rows: pd.DataFrame  # those of its rows that are shown
    chosen_by: Sequence[str] = ()  # the columns that chose them, by which the other tables follow
    in_names: Sequence[str] = ()  # the columns whose values are written after the model's name
    overlaid: Sequence[str] = ()  # the columns that the legend names, and that names therefore leave out
    as_pooled: bool = False  # whether single rules stand in for the pooled rows, which are all that the chart draws
    hidden: Sequence[str] = ()  # the columns that the chart is not given

    def __getitem__(self, name: str) -> pd.DataFrame:
        table = self.rows if name == self.main else self._following(self.tables[name])
        if "model" in table and len(table):
            table = self._renamed(table)
        if self.hidden:
            table = table.drop(columns=list(self.hidden), errors="ignore")
        return table.assign(rule=POOLED) if self.as_pooled and "rule" in table else table

    def __contains__(self, name: object) -> bool:
        return name in self.tables

    def __iter__(self) -> Iterator[str]:
        return iter(self.tables)

    def __len__(self) -> int:
        return len(self.tables)

    @property
    def row_keys(self) -> list[str]:
        """The columns that tell the main table's rows apart."""
        return [*self.manifest.get("keys", {}).get(self.main, ()), *grid_axes(self.manifest)]

    def with_facts(self, *facts: str) -> pd.DataFrame:
        """Give the main table, with a column for each of these facts about its models, such as `sensory_heads`."""
        described = self.manifest.get("models", {})
        models = self.rows.model.astype(object)
        columns = {fact: models.map({name: model.get(fact) for name, model in described.items()}) for fact in facts}
        return replace(self, rows=self.rows.assign(**columns))[self.main]

    def narrowed(self, rows: pd.DataFrame, columns: Sequence[str]) -> "Selection":
        """Keep only these rows, which were chosen by these columns."""
        identifying = ["run", "model", "entry", *grid_axes(self.manifest)]
        # A number such as `n` or `effect` means something else in each table.
        labelling = [name for name in columns if name in self.row_keys or not _is_numeric(rows[name])]
        return replace(self, rows=rows, chosen_by=list(dict.fromkeys([*self.chosen_by, *identifying, *labelling])))

    def _following(self, table: pd.DataFrame) -> pd.DataFrame:
        shared = [name for name in self.chosen_by if name in table and name in self.rows]
        if not shared:
            return table
        chosen = self.rows[shared].drop_duplicates().astype(object)
        matches = table[shared].astype(object).merge(chosen, how="left", indicator="is_chosen")
        return table[(matches.is_chosen == "both").to_numpy()]

    def _renamed(self, table: pd.DataFrame) -> pd.DataFrame:
        """Write each row's full name in its column `model`. The cells of a grid are put in order, model by model."""
        in_names = [name for name in self.in_names if name in table and name not in self.overlaid]
        if not (in_names or self.overlaid or self.manifest.get("titles") or "entry" in table):
            return table
        naming = [*table.filter(["run", "model", "entry"]), *in_names]
        group_numbers = table.groupby(naming, sort=False, observed=True, dropna=False).ngroup().to_numpy()
        _, first_rows = np.unique(group_numbers, return_index=True)
        names = []
        for row in table[naming].iloc[first_rows].to_dict("records"):
            parts = [self._model_in_titles(row), *(phrase(name, row[name]) for name in in_names)]
            names.append(", ".join(filter(None, parts)))
        renamed = table.assign(model=np.array(names, dtype=object)[group_numbers])
        if not in_names:
            return renamed
        orders = [pd.factorize(table[name], use_na_sentinel=False)[0] for name in reversed(naming)]
        return renamed.iloc[np.lexsort(orders)]

    def _model_in_titles(self, row: Mapping[str, Any]) -> str:
        if "model" in self.overlaid:
            name = ""
        elif "run" in self.overlaid:
            name = row["model"].removesuffix(f" ({row['run']})")
        else:
            name = self.title_of_model(row)
        if "entry" in row and "entry" not in self.overlaid:
            name = f"{name} (entry {row['entry']})".strip()
        return name

    def title_of_model(self, row: Mapping[str, Any]) -> str:
        """Give the name of a row's model or, in a combined result, the title that the user gave it."""
        titles = self.manifest.get("titles", {}).get(row.get("run"), {})
        return str(titles.get(row["model"], row["model"]))


def _is_numeric(values: pd.Series) -> bool:
    return bool(pd.api.types.is_numeric_dtype(values))


def what_was_chosen(where: str, table: pd.DataFrame, chosen: Selection, figure: Figure) -> list[str]:
    """Put a query in words, where it chose a few values of some keys. Otherwise it is quoted.

    The model and the rule are left out, since a figure names those in any case. So is what this figure names.
    """
    rows = chosen.rows
    values = {name: rows[name].unique() for name in columns_in(where, table)}
    has_those_values = pd.Series(True, table.index)
    for name, kept in values.items():
        has_those_values &= table[name].isin(kept)
    unnamed = {name: kept for name, kept in values.items() if name not in ("model", "run", "rule")}
    are_labels = all(name in chosen.row_keys or not _is_numeric(rows[name]) for name in unnamed)
    are_few = all(len(kept) <= _MOST_LISTED for kept in unnamed.values())
    if are_labels and are_few and has_those_values.sum() == len(rows):
        return [phrase(name, *kept) for name, kept in unnamed.items() if not all(is_shown(one, figure) for one in kept)]
    return [f"only where {where}"]


def what_was_pooled(table: pd.DataFrame) -> str:
    """Name the rules that a table's pooled rows are of. The text is empty if there is only one."""
    rules = [str(rule) for rule in table.rule.dropna().unique() if rule != POOLED]
    if len(rules) < 2:
        return ""
    return f"{listed(rules)} pooled" if len(rules) <= _MOST_LISTED else f"all {len(rules)} rules pooled"
