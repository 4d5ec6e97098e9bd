"""Reading each row of a user's table as a `Prompt`: its text, its donor, its answers and its positions."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from interp.data.answers import as_listed, read_answers
from interp.data.chats import read_chat
from interp.data.columns import ANSWERS
from interp.data.positions import PositionColumns
from interp.data.prompts import POOLED, Answers, Prompt
from interp.data.spacing import usual_spacing
from interp.data.templates import fill_template
from interp.data.wording import Wording
from interp.errors import InterpError
from interp.io.records import Record
from interp.io.rows import Columns, Listed
from interp.models.inputs import AnyPrompt
from interp.models.model import HookedModel
from interp.models.text import bos_prefix

_YES = ("yes", "true", "1")
_NO = ("", "no", "false", "0")
_INVISIBLE = {
    "a no-break space, which is not the same token as a space": re.compile("\xa0(?!$)"),
    "a control character, such as a terminal's colour code": re.compile("[\0-\x08\x0e-\x1f]"),
}


@contextmanager
def located(record: Record) -> Iterator[None]:
    """Put the row's place in its table before the message of any error."""
    try:
        yield
    except InterpError as error:
        raise InterpError(f"{record.place}: {error}") from None


class RowReader:
    """Turns one table's rows into prompts. What a row leaves unclear, the others may settle.

    Args:
        folder: Where the paths of images start from.
        of_texts: Whether the rows came from a list of texts, which are always verbatim.
        single_tokens: Refuse an answer that is not one token.
    """

    def __init__(
        self,
        records: list[Record],
        columns: Columns,
        model: HookedModel,
        *,
        folder: Path,
        of_texts: bool,
        bos: bool | None,
        single_tokens: bool,
    ) -> None:
        self._records = records
        self._columns = columns
        self._model = model
        self._single_tokens = single_tokens
        self._folder = folder
        self._of_texts = of_texts
        self._bos_of_chats = bool(bos)  # a chat template adds its own, if the model takes one
        self._bos_ids = bos_prefix(model.tokenizer, bos) if model.reads_text else ()
        self._bos = bool(self._bos_ids) if model.reads_text else bos
        self._max_length = model.cfg.max_length
        self._wordings = [self._wordings_of(record) for record in records]
        self._positions = PositionColumns(model, records, self._wordings)
        self._usual_spacing = functools.cache(lambda: usual_spacing(self._all_answers(), model.tokenizer))

    def is_verbatim(self, record: Record) -> bool:
        label = record.label("verbatim").casefold()
        if label not in _YES + _NO:
            raise InterpError(f"verbatim must be yes or no, not {label!r}.")
        return self._of_texts or label in _YES

    def prompt(self, row: int) -> Prompt:
        with located(self._records[row]):
            return self._prompt(row)

    def _prompt(self, row: int) -> Prompt:
        record = self._records[row]
        wordings = self._wordings[row]
        tokens = {}  # of the prompt, and of its donor if it has one
        for column, wording in wordings.items():
            bos = self._bos_of_chats if wording.is_chat else self._bos
            tokens[column] = self._model.parse_prompt(wording.text, self._folder, bos)
        correct = self._answers(record, "correct", wordings["prompt"].text)
        wrong = self._answers(record, "wrong", wordings["prompt"].text)
        _require_rivals(record, correct, wrong)
        self._require_fit(record, tokens, correct + wrong)

        ids = tokens["prompt"]
        context = ids[len(self._bos_ids) :] if isinstance(ids, tuple) else ()
        donor = Prompt(tokens["donor"]) if "donor" in tokens else None
        rule = record.label("rule") or POOLED
        prompt = Prompt(ids, correct, wrong, rule, context=context, donor=donor, row=row)
        cells = {column: self._position_cell(record, column) for column in self._positions.columns}
        return self._positions.named(prompt, wordings, cells)

    def _require_fit(self, record: Record, tokens: Mapping[str, AnyPrompt], answers: Answers) -> None:
        """Refuse a prompt or donor that is too long for the model, once all but an answer's last token follow it."""
        longest_answer = max(map(len, answers), default=1)
        for column, ids in tokens.items():
            length = len(ids) + longest_answer - 1
            if length > self._max_length:
                raise InterpError(
                    f"the {record.headings[column]} is too long: {length} tokens, where the model takes "
                    f"{self._max_length}. Shorten it."
                )

    def _wordings_of(self, record: Record) -> dict[str, Wording]:
        """Return what is run for the row's prompt, and for its donor if it has one."""
        with located(record):
            columns = [column for column in ("prompt", "donor") if column in record.values]
            wordings: dict[str, Wording] = {column: self._wording(record, column) for column in columns}
            donor = wordings.get("donor")
            if donor and donor.slots and donor.text == wordings["prompt"].text:
                field = next(iter(donor.slots))
                raise InterpError(
                    f"the donor is a template that is filled in just as the prompt is. Add a column donor_{field}."
                )
        return wordings

    def _wording(self, record: Record, column: str) -> Wording:
        """Read a cell as a chat or as a text, and fill it in if it is a template."""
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
        """Refuse characters that cannot be seen, and join accents to their letters.

        Some systems store an accent apart from its letter, which gives other tokens than the model has learned.
        """
        if self.is_verbatim(record) or not self._model.reads_text:
            return text
        # Only an answer may end with a no-break space, since its trailing spaces are dropped.
        searched = text if column in ANSWERS else text + "."
        for description, pattern in _INVISIBLE.items():
            if pattern.search(searched):
                raise InterpError(
                    f"{column} has {description}. Replace it or, to keep it, add the column verbatim, with yes."
                )
        return unicodedata.normalize("NFC", text)

    def _answers(self, record: Record, column: str, prompt: str) -> Answers:
        if column not in record.values:
            return ()
        texts = tuple(self._tidied(record, column, text) for text in as_listed(record.values[column]))
        heading = record.headings[column]
        verbatim = self.is_verbatim(record)
        return read_answers(self._model, prompt, heading, texts, verbatim, self._single_tokens, self._usual_spacing)

    def _all_answers(self) -> list[tuple[str, str]]:
        """Return every answer in the table, each after its prompt's text."""
        cases = []
        for record, wordings in zip(self._records, self._wordings, strict=True):
            for column in ANSWERS:
                answers = as_listed(record.values.get(column, ()))
                cases += [(wordings["prompt"].text, answer) for answer in answers]
        return cases

    def _position_cell(self, record: Record, column: str) -> str | Listed:
        cell = record.values.get(column, "")
        return self._tidied(record, column, cell) if isinstance(cell, str) else cell


def _require_rivals(record: Record, correct: Answers, wrong: Answers) -> None:
    """Refuse a correct and a wrong answer that are the same, or of which one begins with the other."""
    for correct_ids in correct:
        for wrong_ids in wrong:
            if correct_ids[: len(wrong_ids)] == wrong_ids[: len(correct_ids)]:
                names = " and ".join(record.headings[column] for column in ANSWERS)
                raise InterpError(f"{names} are the same token, or share an answer, so they are no rivals. Change one.")
