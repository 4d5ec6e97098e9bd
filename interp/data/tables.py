"""A user's table as a `Dataset`, with answers tokenized in context, and positions found in each row."""

import functools
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.cluster.hierarchy import DisjointSet

from interp.data.answers import as_listed, read_answers
from interp.data.chats import read_chat
from interp.data.columns import ANSWERS, Renaming, columns_to_read, require_clear_columns
from interp.data.dataset import Dataset
from interp.data.positions import PositionColumns
from interp.data.prompts import POOLED, Answers, Prompt
from interp.data.spacing import usual_spacing
from interp.data.templates import fill_template
from interp.data.wording import Wording
from interp.errors import InterpError
from interp.io.files import as_path
from interp.io.records import Record, Table, preview_rows, read_records
from interp.io.rows import Columns, Listed
from interp.models.model import HookedModel
from interp.models.text import bos_prefix

AnyTable = Table | tuple[Any, ...]  # as `as_table` gives it
_UNSEEN = {
    "a no-break space, which is not the same token as a space": re.compile("\xa0(?!$)"),
    "a control character, such as a terminal's colour code": re.compile("[\0-\x08\x0e-\x1f]"),
}


def read_table(
    table: AnyTable,
    model: HookedModel,
    bos: bool | None = None,
    columns: Renaming | None = None,
    needs: Sequence[str] = (),
    uses: Collection[str] = (),
    single_tokens: bool = False,
) -> Dataset:
    """Every analysis reads a table here, and so reads it alike.

    Args:
        needs: The columns that every row must have, among `donor`, `correct` and `wrong`.
        uses: Further ones that change the analysis if they are there, so that a slip in their name must not pass.
        single_tokens: Refuse an answer that is not one token.
    """
    if isinstance(table, tuple) and needs:
        raise InterpError(
            f"This needs the column {' and '.join(needs)}, and a list of texts has none. Give a DataFrame or, in a "
            "sweep, use the metric kl, loss or kl_text."
        )
    wanted = columns_to_read(needs, columns)
    records = read_records(_as_rows(table), wanted)
    require_clear_columns(records, wanted, uses)
    if "donor" in uses and "donor" not in needs:
        _require_all_donors_or_none(records)
    reader = _Reader(_with_answer_pairs(records, "wrong" in needs), wanted, table, model, bos, single_tokens)
    prompts = [reader.prompt(row) for row in range(len(records))]
    if model.reads_text and "_idx" in str(records[0].headings) and not reader.is_verbatim(records[0]):
        _require_own_ids(model, prompts[:8], records[0])

    clusters = _clusters([record.label("set") for record in records], prompts)
    clustered = [replace(prompt, cluster=cluster) for prompt, cluster in zip(prompts, clusters, strict=True)]
    return Dataset(clustered, carried=_further_columns(records, wanted, clusters))


def _require_all_donors_or_none(records: Sequence[Record]) -> None:
    """Means and resamples draw on the donors or else on the prompts, and a mixture of the two is neither."""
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
    """A repeated prompt is no new evidence, and neither is a pair in its other direction.

    Prompts that have several donors stay apart, or all would end up as one. `Dataset.paired_trials` relates those.
    """
    donors: dict[Hashable, set[Hashable]] = {}
    for each in prompts:
        donors.setdefault(each.tokens, set()).add(each.donor and each.donor.tokens)
    keys: list[Hashable] = [label or each.tokens for label, each in zip(labels, prompts, strict=True)]
    groups, numbers = DisjointSet(keys), dict[Hashable, int]()
    for label, each in zip(labels, prompts, strict=True):
        other = each.donor and each.donor.tokens
        if not label and other in groups and donors[each.tokens] == {other} and donors[other] == {each.tokens}:
            groups.merge(each.tokens, other)
    return [numbers.setdefault(groups[key], len(numbers)) for key in keys]


def preview_table(table: AnyTable, columns: Renaming | None, n_first: int) -> tuple[AnyTable, int]:
    """Return a table of the first rows, and the number of all rows, without tokenizing any."""
    if isinstance(table, tuple):
        return table[:n_first], len(table)
    return preview_rows(table, columns_to_read((), columns), n_first)


def images_in(table: AnyTable, columns: Renaming | None) -> list[Path]:
    """The files that a vision model's table names as its prompts and donors."""
    records = read_records(_as_rows(table), columns_to_read((), columns))
    names = dict.fromkeys(record.label(column) for record in records for column in ("prompt", "donor"))
    return [as_path(name, _folder_of(table)) for name in names if name]


def first_row(model: HookedModel, dataset: Dataset) -> str:
    """How it was read, in one line: each answer's tokens, and those at each named position."""
    first = dataset[0]
    labels = model.position_labels(first.tokens)
    parts = []
    for name in ANSWERS:
        answers = [str(list(map(model.answer_label, answer))) for answer in getattr(first, name)]
        shown = answers if len(answers) <= 3 else [*answers[:3], f"{len(answers) - 3} more"]
        if shown:
            parts.append(f"{name} {' or '.join(shown)}")
    for name, indices in (*first.named, ("final", (len(labels) - 1,))):
        parts.append(f"{name} {_first_labels(labels, indices)}")
    if first.donor:
        donor_labels = model.position_labels(first.donor.tokens)
        for name, indices in first.donor.named:
            if indices:
                parts.append(f"the donor's {name} {_first_labels(donor_labels, indices)}")
    return f"Row 0 has {len(labels)} tokens from {labels[0]!r} on; {'; '.join(parts)}."


def _first_labels(labels: Sequence[str], indices: Sequence[int]) -> str:
    shown = str([labels[index] for index in indices[:6]])
    return f"{shown}…" if len(indices) > 6 else shown


def _as_rows(table: AnyTable) -> Table:
    return pd.DataFrame({"prompt": list(table)}) if isinstance(table, tuple) else table


def _folder_of(table: AnyTable) -> Path:
    return Path() if isinstance(table, pd.DataFrame | tuple) else as_path(table).parent


@contextmanager
def _located(record: Record) -> Iterator[None]:
    try:
        yield
    except InterpError as error:
        raise InterpError(f"{record.place}: {error}") from None


def _with_answer_pairs(records: list[Record], needs_wrong: bool) -> list[Record]:
    """With no column of wrong answers, `answers: [right, wrong]` is the field's way to write both."""
    alone = [each for each in records if each.headings.get("correct") == "answers" and "wrong" not in each.values]
    pairs = {}
    for record in alone:
        with _located(record):
            pairs[record.place] = as_listed(record.values["correct"])
    odd = next((record for record in alone if len(pairs[record.place]) != 2), None)
    if odd and (needs_wrong or 2 in map(len, pairs.values())):
        raise InterpError(
            f"{odd.place}: wrong is missing, and answers is not the two answers [right, wrong]. Add a column wrong or, "
            "if all are right answers and the metric needs no other, columns={'correct': 'answers'}."
        )
    for record in () if odd else alone:
        record.values.update(zip(ANSWERS, pairs[record.place], strict=True))
        record.headings["wrong"] = "answers"
    return records


class _Reader:
    """Turns one table's rows into prompts. What a row leaves unclear, the others may settle."""

    def __init__(
        self,
        records: list[Record],
        columns: Columns,
        table: AnyTable,
        model: HookedModel,
        bos: bool | None,
        single: bool,
    ) -> None:
        self._records = records
        self._columns = columns
        self._model = model
        self._single = single
        self._folder = _folder_of(table)
        self._of_texts = isinstance(table, tuple)
        self._bos_of_chats = bool(bos)  # a chat template adds its own, if the model takes one
        self._start = bos_prefix(model.tokenizer, bos) if model.reads_text else ()
        self._bos = bool(self._start) if model.reads_text else bos
        self._max_length = model.cfg.max_length
        self._wordings = [self._wordings_of(record) for record in records]
        self._positions = PositionColumns(model, records, self._wordings)
        self._usual = functools.cache(lambda: usual_spacing(self._all_answers(), model.tokenizer))

    def is_verbatim(self, record: Record) -> bool:
        label = record.label("verbatim").casefold()
        if label not in ("", "yes", "true", "1", "no", "false", "0"):
            raise InterpError(f"verbatim must be yes or no, not {label!r}.")
        return self._of_texts or label in ("yes", "true", "1")

    def prompt(self, row: int) -> Prompt:
        with _located(self._records[row]):
            return self._prompt(row)

    def _prompt(self, row: int) -> Prompt:
        record, wordings = self._records[row], self._wordings[row]
        tokens = {}
        for column, wording in wordings.items():
            bos = self._bos_of_chats if wording.is_chat else self._bos
            tokens[column] = self._model.parse_prompt(wording.text, self._folder, bos)
        correct, wrong = (self._answers(record, column, wordings["prompt"].text) for column in ANSWERS)
        if any(first[: len(second)] == second[: len(first)] for first in correct for second in wrong):
            names = " and ".join(record.headings[column] for column in ANSWERS)
            raise InterpError(f"{names} are the same token, or share an answer, so they are no rivals. Change one.")
        longest_answer = max(map(len, (*correct, *wrong)), default=1)
        for column, ids in tokens.items():
            if (length := len(ids) + longest_answer - 1) > self._max_length:
                name, most = record.headings[column], self._max_length
                raise InterpError(f"the {name} is too long: {length} tokens, where the model takes {most}. Shorten it.")

        ids = tokens["prompt"]
        context = ids[len(self._start) :] if isinstance(ids, tuple) else ()
        prompt = Prompt(ids, correct, wrong, record.label("rule") or POOLED, context=context, row=row)
        if "donor" in tokens:
            prompt = replace(prompt, donor=Prompt(tokens["donor"]))
        cells = {column: self._position_cell(record, column) for column in self._positions.columns}
        return self._positions.named(prompt, wordings, cells)

    def _wordings_of(self, record: Record) -> dict[str, Wording]:
        """Return what is run for the row's prompt, and for its donor if it has one."""
        with _located(record):
            wordings: dict[str, Wording] = {
                column: self._wording(record, column) for column in ("prompt", "donor") if column in record.values
            }
            donor = wordings.get("donor")
            if donor and donor.slots and donor.text == wordings["prompt"].text:
                field = next(iter(donor.slots))
                raise InterpError(
                    f"the donor is a template that is filled in just as the prompt is. Add a column donor_{field}."
                )
        return wordings

    def _wording(self, record: Record, column: str) -> Wording:
        text = record.values[column]
        if not isinstance(text, str):
            raise InterpError(f"{column} must be text, not a list.")
        # A list of texts is not tidied, but nothing in it says that a template or a broken chat is meant.
        as_it_stands = self.is_verbatim(record) and not self._of_texts
        wording = read_chat(self._model.tokenizer, column, text, as_it_stands) if self._model.reads_text else None
        if wording is None:
            if not self.is_verbatim(record) and re.fullmatch(r" .*\S ", text, re.DOTALL):
                raise InterpError(
                    f"{column} has a space at both ends. Remove them or, to keep them, set the column verbatim."
                )
            wording = Wording(self._tidied(record, column, text))
        if as_it_stands or not self._model.reads_text:
            return wording
        heading = self._columns.mapping.get(column) or record.headings[column]
        return fill_template(wording, column, heading, record, functools.partial(self._tidied, record))

    def _tidied(self, record: Record, column: str, text: str) -> str:
        """Some systems store an accent apart from its letter, which gives other tokens than the model has learned."""
        if self.is_verbatim(record) or not self._model.reads_text:
            return text
        for what in (what for what, pattern in _UNSEEN.items() if pattern.search(text + "." * (column not in ANSWERS))):
            raise InterpError(f"{column} has {what}. Replace it or, to keep it, add the column verbatim, with yes.")
        return unicodedata.normalize("NFC", text)

    def _answers(self, record: Record, column: str, prompt: str) -> Answers:
        if column not in record.values:
            return ()
        given = tuple(self._tidied(record, column, each) for each in as_listed(record.values[column]))
        heading, verbatim = record.headings[column], self.is_verbatim(record)
        return read_answers(self._model, prompt, heading, given, verbatim, self._single, self._usual)

    def _all_answers(self) -> list[tuple[str, str]]:
        """Return every answer in the table, each after its prompt's text."""
        cases = []
        for record, wordings in zip(self._records, self._wordings, strict=True):
            for column in ANSWERS:
                cases += [(wordings["prompt"].text, answer) for answer in as_listed(record.values.get(column, ()))]
        return cases

    def _position_cell(self, record: Record, column: str) -> str | Listed:
        cell = record.values.get(column, "")
        return self._tidied(record, column, cell) if isinstance(cell, str) else cell


@torch.no_grad()
def _require_own_ids(model: HookedModel, prompts: Sequence[Prompt], record: Record) -> None:
    """Ids from another tokenizer stand for unrelated tokens, which a model finds less likely than a blind guess."""
    guess = 1 / model.n_outputs
    answers = [[each[0] for each in (*prompt.correct, *prompt.wrong)] for prompt in prompts]
    unseen = [(each, ids) for each, ids in zip(prompts, answers, strict=True) if ids and not set(ids) & set(each.ids)]
    if guess > 1e-3 or len(unseen) <= len(prompts) / 2:  # with few tokens, a guess is no bad score
        return
    chances = [(model([each.ids])[0, -1].softmax(-1), ids) for each, ids in unseen]
    if sum(bool(each[ids].max() < guess < each.max() / 100) for each, ids in chances) > len(prompts) / 2:
        raise InterpError(
            f"{record.place}: the ids {answers[0][:6]} are {list(map(model.answer_label, answers[0][:6]))} to "
            f"{model.origin.name}, which never expects such answers here. They seem to be another tokenizer's. "
            "Give the answers as text or, if they are meant, add the column verbatim, with the value yes."
        )
