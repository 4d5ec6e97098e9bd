"""A user's table as a `Dataset`, with answers tokenized in context, and positions found in each row."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.cluster.hierarchy import DisjointSet

from interp.data.answers import as_listed
from interp.data.columns import ANSWERS, Renaming, columns_to_read, require_clear_columns
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.data.row_reader import RowReader, located
from interp.errors import InterpError
from interp.io.files import as_path
from interp.io.records import Record, Table, preview_rows, read_records
from interp.io.rows import Columns
from interp.models.model import HookedModel

AnyTable = Table | tuple[Any, ...]  # as `as_table` gives it
_ROWS_TO_CHECK_IDS = 8
_MOST_ANSWERS_SHOWN = 3
_MOST_LABELS_SHOWN = 6
ANY_DONORS = "any donors"  # see `read_table`


def read_table(
    table: AnyTable,
    model: HookedModel,
    bos: bool | None = None,
    columns: Renaming | None = None,
    needs: Sequence[str] = (),
    uses: Collection[str] = (),
    single_tokens: bool = False,
) -> Dataset:
    """Read a table as a dataset. Every analysis reads its table here, and so reads it alike.

    Args:
        needs: The columns that every row must have, among `donor`, `correct` and `wrong`.
        uses: Further columns that change the analysis if they are there, so that a slip in their name must not pass.
            With `donor`, every row or none must have one, and with `ANY_DONORS` some may.
        single_tokens: Refuse an answer that is not one token.
    """
    if isinstance(table, tuple) and needs:
        raise InterpError(
            f"This needs the column {' and '.join(needs)}, and a list of texts has none. Give a DataFrame or, in a "
            "sweep, use the metric kl, loss or kl_text."
        )
    wanted = columns_to_read(needs, columns)
    records = read_records(_as_rows(table), wanted)
    require_clear_columns(records, wanted, ["donor" if column == ANY_DONORS else column for column in uses])
    if "donor" in uses and "donor" not in needs:
        _require_all_donors_or_none(records)
    _split_answer_pairs(records, needs_wrong="wrong" in needs)
    reader = RowReader(
        records,
        wanted,
        model,
        folder=_folder_of(table),
        of_texts=isinstance(table, tuple),
        bos=bos,
        single_tokens=single_tokens,
    )
    prompts = [reader.prompt(row) for row in range(len(records))]
    answers_are_ids = "_idx" in str(records[0].headings)
    if model.reads_text and answers_are_ids and not reader.is_verbatim(records[0]):
        _require_own_ids(model, prompts[:_ROWS_TO_CHECK_IDS], records[0])

    clusters = _clusters([record.label("set") for record in records], prompts)
    clustered = [replace(prompt, cluster=cluster) for prompt, cluster in zip(prompts, clusters, strict=True)]
    return Dataset(clustered, carried=_further_columns(records, wanted, clusters))


def _require_all_donors_or_none(records: Sequence[Record]) -> None:
    """Refuse a table in which only some rows have a donor.

    Means and resamples draw on the donors or else on the prompts, and a mixture of the two is neither.
    """
    lacking = [record for record in records if "donor" not in record.values]
    if 0 < len(lacking) < len(records):
        raise InterpError(
            f"{lacking[0].place} has no donor, where {len(records) - len(lacking)} of {len(records)} rows have one. "
            "Give every row a donor. Or, for means and resamples of the prompts themselves, add "
            "columns={'donor': None}, or --columns donor=."
        )


def _further_columns(records: Sequence[Record], wanted: Columns, clusters: Sequence[int]) -> pd.DataFrame:
    """Return, as text, the columns that a result's table of prompts does not already show."""
    cells = pd.DataFrame(record.cells for record in records).fillna("")
    shown = {"prompt", "donor", *ANSWERS, "rule"}
    if [record.label("set") for record in records] == list(map(str, clusters)):  # results give sets as numbers
        shown.add("set")
    return cells[[name for name in cells if name and wanted.named(name) not in shown]]


def _clusters(labels: Sequence[str], prompts: Sequence[Prompt]) -> list[int]:
    """Number each row's cluster, which is its set if it has a label.

    A repeated prompt is no new evidence, and neither is a pair in its other direction, so those share a cluster.
    Prompts that have several donors stay apart, or all would end up as one. `Dataset.paired_trials` relates those.
    """
    donors_of: dict[Hashable, set[Hashable]] = {}
    for prompt in prompts:
        donors_of.setdefault(prompt.tokens, set()).add(_donor_tokens(prompt))

    keys: list[Hashable] = [label or prompt.tokens for label, prompt in zip(labels, prompts, strict=True)]
    groups = DisjointSet(keys)
    for label, prompt in zip(labels, prompts, strict=True):
        donor = _donor_tokens(prompt)
        if label or donor not in groups:
            continue
        if donors_of[prompt.tokens] == {donor} and donors_of[donor] == {prompt.tokens}:
            groups.merge(prompt.tokens, donor)

    numbers: dict[Hashable, int] = {}  # in the order of first appearance
    return [numbers.setdefault(groups[key], len(numbers)) for key in keys]


def _donor_tokens(prompt: Prompt) -> Hashable:
    return prompt.donor.tokens if prompt.donor else None


def preview_table(table: AnyTable, columns: Renaming | None, n_first: int) -> tuple[AnyTable, int]:
    """Return a table of the first rows, and the number of all rows, without tokenizing any."""
    if isinstance(table, tuple):
        return table[:n_first], len(table)
    return preview_rows(table, columns_to_read((), columns), n_first)


def images_in(table: AnyTable, columns: Renaming | None) -> list[Path]:
    """Return the files that a vision model's table names as its prompts and donors."""
    records = read_records(_as_rows(table), columns_to_read((), columns))
    names = dict.fromkeys(record.label(column) for record in records for column in ("prompt", "donor"))
    return [as_path(name, _folder_of(table)) for name in names if name]


def first_row(model: HookedModel, dataset: Dataset) -> str:
    """Say in one line how the first row was read: each answer's tokens, and those at each named position."""
    first = dataset[0]
    labels = model.position_labels(first.tokens)
    parts = []
    for name in ANSWERS:
        answers = [str(_answer_labels(model, answer)) for answer in getattr(first, name)]
        if len(answers) > _MOST_ANSWERS_SHOWN:
            answers = [*answers[:_MOST_ANSWERS_SHOWN], f"{len(answers) - _MOST_ANSWERS_SHOWN} more"]
        if answers:
            parts.append(f"{name} {' or '.join(answers)}")
    for name, indices in first.named:
        parts.append(f"{name} {_first_labels(labels, indices)}")
    parts.append(f"final {[labels[-1]]}")
    if first.donor:
        donor_labels = model.position_labels(first.donor.tokens)
        for name, indices in first.donor.named:
            if indices:
                parts.append(f"the donor's {name} {_first_labels(donor_labels, indices)}")
    return f"Row 0 has {len(labels)} tokens from {labels[0]!r} on; {'; '.join(parts)}."


def _answer_labels(model: HookedModel, ids: Sequence[int]) -> list[str]:
    return [model.answer_label(token) for token in ids]


def _first_labels(labels: Sequence[str], indices: Sequence[int]) -> str:
    shown = str([labels[index] for index in indices[:_MOST_LABELS_SHOWN]])
    return f"{shown}…" if len(indices) > _MOST_LABELS_SHOWN else shown


def _as_rows(table: AnyTable) -> Table:
    return pd.DataFrame({"prompt": list(table)}) if isinstance(table, tuple) else table


def _folder_of(table: AnyTable) -> Path:
    return Path() if isinstance(table, pd.DataFrame | tuple) else as_path(table).parent


def _split_answer_pairs(records: list[Record], needs_wrong: bool) -> None:
    """Give each record that has `answers: [right, wrong]` a correct and a wrong answer, in place.

    With no column of wrong answers, that is the field's way to write both.
    """
    candidates = []
    pairs = {}
    for record in records:
        if record.headings.get("correct") == "answers" and "wrong" not in record.values:
            candidates.append(record)
            with located(record):
                pairs[record.place] = as_listed(record.values["correct"])
    not_pairs = [record for record in candidates if len(pairs[record.place]) != 2]
    if not not_pairs:
        for record in candidates:
            record.values["correct"], record.values["wrong"] = pairs[record.place]
            record.headings["wrong"] = "answers"
    elif needs_wrong or len(not_pairs) < len(candidates):
        raise InterpError(
            f"{not_pairs[0].place}: wrong is missing, and answers is not the two answers [right, wrong]. Add a column "
            "wrong or, if all are right answers and the metric needs no other, columns={'correct': 'answers'}."
        )


@torch.no_grad()
def _require_own_ids(model: HookedModel, prompts: Sequence[Prompt], record: Record) -> None:
    """Refuse answers whose ids seem to come from another tokenizer.

    Such ids stand for unrelated tokens, which a model finds less likely than a blind guess.
    """
    guess = 1 / model.n_outputs
    if guess > 1e-3:  # with few tokens, a guess is no bad score
        return
    suspects = []  # the prompts that hold none of their answers
    for prompt in prompts:
        ids = _first_tokens_of_answers(prompt)
        if ids and set(ids).isdisjoint(prompt.ids):
            suspects.append(prompt)
    if len(suspects) <= len(prompts) / 2:
        return

    unexpected = 0
    for prompt in suspects:
        probabilities = model([prompt.ids])[0, -1].softmax(-1)
        likeliest_answer = probabilities[_first_tokens_of_answers(prompt)].max()
        is_confident = guess < probabilities.max() / 100
        if is_confident and likeliest_answer < guess:
            unexpected += 1
    if unexpected > len(prompts) / 2:
        shown = _first_tokens_of_answers(prompts[0])[:_MOST_LABELS_SHOWN]
        raise InterpError(
            f"{record.place}: the ids {shown} are {_answer_labels(model, shown)} to "
            f"{model.origin.name}, which never expects such answers here. They seem to be another tokenizer's. "
            "Give the answers as text or, if they are meant, add the column verbatim, with the value yes."
        )


def _first_tokens_of_answers(prompt: Prompt) -> list[int]:
    return [answer[0] for answer in prompt.correct + prompt.wrong]
