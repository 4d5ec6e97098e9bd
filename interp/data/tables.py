"""A user's table as a `Dataset`, with answers tokenized in context, and positions found in each row."""

import ast
import functools
import json
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.cluster.hierarchy import DisjointSet

from interp.data.answers import as_listed, read_answers
from interp.data.columns import ANSWERS, Renaming, columns_to_read, require_clear_columns
from interp.data.dataset import Dataset
from interp.data.positions import PREFIXES, SAVED_POSITIONS, find_positions, holds_indices
from interp.data.prompts import POOLED, Answers, Prompt
from interp.data.spacing import usual_spacing
from interp.errors import InterpError
from interp.io.files import as_path
from interp.io.records import Record, Table, read_records
from interp.io.rows import is_chat
from interp.models.model import HookedModel
from interp.models.text import Ids, bos_prefix, chat_text

AnyTable = Table | tuple[Any, ...]  # as `as_table` gives it
_UNSEEN = {
    "a no-break space, which is not the same token as a space": re.compile("\xa0(?!$)"),
    "a control character, such as a terminal's colour code": re.compile("[\0-\x08\x0e-\x1f]"),
}
# Columns that a result's tables have of their own.
_OF_A_RESULT = ("model", "stack", "step", "run", "entry", "trial", "pair", "stage", "shots", "place", "donor_set")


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
    reader = _Reader(_with_answer_pairs(records, "wrong" in needs), table, model, bos, single_tokens)
    prompts = list(map(reader.prompt, reader.records))
    if model.reads_text and "_idx" in str(records[0].headings) and not reader.is_verbatim(records[0]):
        _require_own_ids(model, prompts[:8], records[0])

    clusters = _clusters([record.label("set") for record in records], prompts)
    cells = pd.DataFrame(record.cells for record in records).fillna("")
    core = ("prompt", "donor", *ANSWERS, "rule", "set")
    carried = cells[[name for name in cells if name and name not in _OF_A_RESULT and wanted.named(name) not in core]]
    return Dataset([replace(each, cluster=own) for each, own in zip(prompts, clusters, strict=True)], carried=carried)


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


def count_rows(table: AnyTable, columns: Renaming | None) -> int:
    """Without tokenizing any."""
    in_memory = isinstance(table, tuple | pd.DataFrame)
    return len(table if in_memory else read_records(table, columns_to_read((), columns)))  # type: ignore[arg-type]


def images_in(table: AnyTable, columns: Renaming | None) -> list[Path]:
    """The files that a vision model's table names as its prompts and donors."""
    records = read_records(_as_rows(table), columns_to_read((), columns))
    names = dict.fromkeys(record.label(column) for record in records for column in ("prompt", "donor"))
    return [as_path(name, _folder_of(table)) for name in names if name]


def first_row(model: HookedModel, dataset: Dataset) -> str:
    """How it was read, in one line: each answer's tokens, and those at each named position."""
    first, parts = dataset[0], []
    labels = model.position_labels(first.tokens)
    for name in (name for name in ANSWERS if getattr(first, name)):
        answers = [str(list(map(model.answer_label, each))) for each in getattr(first, name)]
        parts.append(f"{name} {' or '.join(answers[:3])}{f' or {len(answers) - 3} more' * (len(answers) > 3)}")
    for name, indices in (*first.named, ("final", (len(labels) - 1,))):
        parts.append(f"{name} {[labels[index] for index in indices[:6]]}{'…' * (len(indices) > 6)}")
    return f"Row 0 has {len(labels)} tokens from {labels[0]!r} on; {'; '.join(parts)}."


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
        self, records: list[Record], table: AnyTable, model: HookedModel, bos: bool | None, single: bool
    ) -> None:
        self.records, self._model, self._single = records, model, single
        self._folder, self._of_texts, self._asked_bos = _folder_of(table), isinstance(table, tuple), bos
        self._bos = bool(bos_prefix(model.tokenizer, bos)) if model.reads_text else bos
        self._max_length = model.cfg.max_length
        headings = dict.fromkeys(name for record in records for name in record.cells)
        self._named = [name for name in headings if name.startswith(PREFIXES) or name == SAVED_POSITIONS]
        names = [name.split("_", 1)[-1] for name in self._named]
        for column, name in zip(self._named, names, strict=True):
            if name in ("all", "final", "continuation") or names.count(name) > 1:
                raise InterpError(f"{name} already names positions. Give the column {column} another name.")
        cells = {
            name: [(r.text("prompt"), r.values[name]) for r in records if name in r.values] for name in self._named
        }
        self._of_indices = {name for name in self._named if name == SAVED_POSITIONS or holds_indices(cells[name])}
        self._usual = functools.cache(lambda: usual_spacing(self._all_answers(), model.tokenizer))

    def is_verbatim(self, record: Record) -> bool:
        label = record.label("verbatim").casefold()
        if label not in ("", "yes", "true", "1", "no", "false", "0"):
            raise InterpError(f"verbatim must be yes or no, not {label!r}.")
        return self._of_texts or label in ("yes", "true", "1")

    def prompt(self, record: Record) -> Prompt:
        with _located(record):
            return self._prompt(record)

    def _prompt(self, record: Record) -> Prompt:
        model, texts, tokens = self._model, {}, {}
        for column in (column for column in ("prompt", "donor") if column in record.values):
            texts[column], bos = self._text(record, column)
            tokens[column] = model.parse_prompt(texts[column], self._folder, bos)
        correct, wrong = (self._answers(record, column, texts["prompt"]) for column in ANSWERS)
        if any(first[: len(second)] == second[: len(first)] for first in correct for second in wrong):
            names = " and ".join(record.headings[column] for column in ANSWERS)
            raise InterpError(f"{names} are the same token, or share an answer, so they are no rivals. Change one.")
        for column, ids in tokens.items():
            if (length := len(ids) + max(map(len, (*correct, *wrong)), default=1) - 1) > self._max_length:
                name, most = record.headings[column], self._max_length
                raise InterpError(f"the {name} is too long: {length} tokens, where the model takes {most}. Shorten it.")

        own, donor = tokens["prompt"], None
        named = tuple(
            (name.split("_", 1)[-1], self._positions(record, name, texts["prompt"], len(own))) for name in self._named
        )
        if "donor" in tokens:  # it may lack the word that names a position, so it takes the prompt's indices
            donor = Prompt(tokens["donor"], named=named if len(tokens["donor"]) == len(own) else ())
        context = own[bool(self._bos) :] if isinstance(own, tuple) else ()
        return Prompt(own, correct, wrong, record.label("rule") or POOLED, named=named, context=context, donor=donor)

    def _text(self, record: Record, column: str) -> tuple[str, bool | None]:
        """The text that is run, and whether it gains BOS. A chat template adds its own, if the model takes one."""
        if not isinstance(text := record.values[column], str):
            raise InterpError(f"{column} must be text, not a list.")
        if self._model.reads_text and (messages := _messages(text)):
            return chat_text(self._model.tokenizer, messages), bool(self._asked_bos)
        if not self.is_verbatim(record) and re.fullmatch(r" .*\S ", text, re.DOTALL):
            raise InterpError(
                f"{column} has a space at both ends. Remove them or, to keep them, set the column verbatim."
            )
        return self._tidied(record, column, text), self._bos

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
        cells = [(each.text("prompt"), each.values.get(column, ())) for each in self.records for column in ANSWERS]
        return [(prompt, answer) for prompt, cell in cells for answer in as_listed(cell)]

    def _positions(self, record: Record, column: str, prompt: str, length: int) -> Ids:
        cell = record.values.get(column, "")
        if isinstance(cell, str) and not (cell := self._tidied(record, column, cell)):
            return ()
        return find_positions(self._model, prompt, length, column, cell, column in self._of_indices)


def _messages(text: str) -> list[dict[str, str]]:
    """Chat messages, from JSON or from the text that pandas writes for a list."""
    for parse in (json.loads, ast.literal_eval) if re.match(r"\s*\[\s*\{", text) else ():
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            if is_chat(messages := parse(text)):
                return list(messages)
    return []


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
