"""Finding the positions that a table names, by its columns `at_NAME` and `span_NAME` or by a template's slots."""

import bisect
import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from interp.data.answers import as_listed
from interp.data.prompts import Prompt, in_prompt
from interp.data.wording import Span, Wording
from interp.errors import InterpError
from interp.io.records import Record
from interp.io.rows import Listed
from interp.models.inputs import AnyPrompt, shape_of
from interp.models.model import HookedModel
from interp.models.text import Ids, encode_with_ends

OF_THE_DONOR = "donor_"
PREFIXES = ("at_", "span_", "donor_at_", "donor_span_")
SAVED_POSITIONS = "positions"  # the column in which a saved table of pairs says where they were patched
_BUILT_IN = ("all", "final", "continuation")
_LIKENESS_OF_A_SLIP = 0.8  # subject and object are 0.77 alike
_INDICES = re.compile(r"-?(0|[1-9][0-9]{0,8})(,-?[0-9]{1,9})*")

Cells = Mapping[str, str | Listed]  # of one row, by column
Wordings = Mapping[str, Wording]  # of one row's `prompt` and `donor`


class PositionColumns:
    """A table's columns of positions. Whether a number in one is an index may depend on its other rows."""

    def __init__(self, model: HookedModel, records: Sequence[Record], wordings: Sequence[Wordings]) -> None:
        self._model = model
        headings = dict.fromkeys(heading for record in records for heading in record.cells)
        self.columns = [heading for heading in headings if heading.startswith(PREFIXES) or _is_saved(heading)]
        self._by_name: dict[str, dict[str, str]] = {"prompt": {}, "donor": {}}  # for each side, each name's column
        for column in self.columns:
            name = _name_of(column)
            columns_of_side = self._by_name[_side_of(column)]
            if name in _BUILT_IN or name in columns_of_side:
                raise InterpError(f"{name} already names positions. Give the column {column} another name.")
            columns_of_side[name] = column
        self._refuse_misspelt_names(wordings)
        self._of_indices = {column for column in self.columns if _holds_indices(column, records, wordings)}

    def _refuse_misspelt_names(self, wordings: Sequence[Wordings]) -> None:
        """Refuse a name that only the donor has, if it looks like a slip for a name that only the prompt has.

        Otherwise the donor would silently get the prompt's indices for that name.
        """
        of_prompt = {*self._by_name["prompt"], *(name for row in wordings for name in row["prompt"].slots)}
        of_donor = self._by_name["donor"]
        for name, column in of_donor.items():
            near_misses = difflib.get_close_matches(name, of_prompt - set(of_donor), cutoff=_LIKENESS_OF_A_SLIP)
            if name not in of_prompt and near_misses:
                raise InterpError(
                    f"{column} says where {name} is in the donor, and nothing says where it is in the prompt. "
                    f"Did you mean {near_misses[0]!r}? If not, give the position a name that is less like that one."
                )

    def named(self, prompt: Prompt, wordings: Wordings, cells: Cells) -> Prompt:
        """Return the prompt with its named positions, and its donor with its own."""
        places = self._places("prompt", wordings, len(prompt.tokens), cells)
        refusals = {}
        for name, indices in places.items():
            if not indices:
                refusals[name] = (
                    f"Row {prompt.row} has no position {name}: its cell is empty. Fill it in, or drop the row."
                )
        prompt = replace(prompt, named=tuple(places.items()), refusals=tuple(refusals.items()))
        if prompt.donor is None:
            return prompt
        donor_places = self._places("donor", wordings, len(prompt.donor.tokens), cells)
        donor = self._named_donor(prompt, prompt.donor, donor_places)
        for name in donor_places.keys() - places.keys():
            refusals[name] = (
                f"Row {prompt.row} says where {name} is in its donor, and nothing says where it is in the prompt. "
                f"Add the column at_{name} or span_{name}."
            )
        return replace(prompt, donor=donor, refusals=tuple(refusals.items()))

    def _named_donor(self, prompt: Prompt, donor: Prompt, stated: Mapping[str, Ids]) -> Prompt:
        """Return the donor with the positions that its row has `stated`, or else with the prompt's indices.

        A donor is never searched for its prompt's words.
        """
        places = {}
        refusals = dict(prompt.refusals)
        for name, indices in prompt.named:
            mismatch = _mismatch(prompt.tokens, donor.tokens, must_agree=name != SAVED_POSITIONS)
            if stated.get(name):
                places[name] = stated[name]
                refusals.pop(name, None)
            elif mismatch and indices:
                places[name] = ()
                column = OF_THE_DONOR + self._by_name["prompt"].get(name, f"span_{name}")
                refusals[name] = (
                    f"Row {prompt.row} does not say where {name} is in its donor, and the prompt's indices may be "
                    f"another place there, since {mismatch}. Give the donor's words or indices in a column {column}."
                )
            else:
                places[name] = indices
        for name, indices in stated.items():  # the source of a patch may have a name that the prompt lacks
            if name not in places:
                places[name] = indices
                if not indices:
                    refusals[name] = f"Row {prompt.row} has no position {name} in its donor: its cell is empty."
        return replace(donor, named=tuple(places.items()), refusals=tuple(refusals.items()))

    def _places(self, side: str, wordings: Wordings, length: int, cells: Cells) -> dict[str, Ids]:
        """Return each name's indices in a prompt or donor of `length` tokens. An empty cell gives none."""
        wording = wordings[side]
        places = {}
        reply = wording.reply
        spans = {"reply": reply, **wording.slots} if reply else wording.slots
        for name, span in spans.items():
            if name not in _BUILT_IN and name not in self._by_name["prompt"]:  # a column may mean a part of the slot
                places[name] = _tokens_of(self._model, wording.text, length, span)
        for name, column in self._by_name[side].items():
            if cells[column]:
                places[name] = self._find(wording, length, column, cells[column])
            elif name not in places:
                places[name] = ()
        return places

    def _find(self, wording: Wording, length: int, column: str, cell: str | Listed) -> Ids:
        """Return the indices that a cell gives, as numbers or as words of the text, whose last occurrence counts."""
        numbers = self._indices_in(wording, column, cell)
        if numbers:
            return tuple(in_prompt(index, length) for index in numbers)
        assert isinstance(cell, str)
        side = _side_of(column)
        if not self._model.reads_text or cell not in wording.text:
            raise InterpError(f"{column} {cell!r} is neither an index nor a part of the {side}'s text.")
        spans = wording.matches(_whole_word(cell))
        if not spans:
            _, token_ends = encode_with_ends(self._model.tokenizer, wording.text)
            spans = [(start, end) for start, end in wording.matches(re.escape(cell)) if end in token_ends]
        if not spans:
            raise InterpError(f"{column} {cell!r} is in the {side} only as a part of a token. Give the whole word.")
        indices = _tokens_of(self._model, wording.text, length, spans[-1])
        is_span = column.removeprefix(OF_THE_DONOR).startswith("span_")
        return indices if is_span else indices[-1:]

    def _indices_in(self, wording: Wording, column: str, cell: str | Listed) -> list[int]:
        """Return the cell's indices, or none if it holds text."""
        if not isinstance(cell, str) or re.fullmatch(r"\s*\[[-0-9,\s]+\]\s*", cell):
            numbers = _numbers(",".join(as_listed(cell)))
            if not numbers:
                raise InterpError(f"{column} holds a list, which must be of indices, not {cell!r}.")
            return numbers
        numbers = _numbers(cell)
        as_text = wording.matches(_whole_word(cell)) if numbers and self._model.reads_text else []
        if as_text and cell != cell.strip():  # with a space beside it, the number is a piece of the text
            return []
        if as_text and column not in self._of_indices:
            start, end = as_text[-1]
            raise InterpError(
                f"{column} {cell!r} could be an index, or that number in the {_side_of(column)}. For the index, write "
                f"[{cell}]. For the number, add the text before it, as in {wording.text[max(0, start - 1) : end]!r}."
            )
        return numbers


def _is_saved(column: str) -> bool:
    return column.removeprefix(OF_THE_DONOR) == SAVED_POSITIONS


def _side_of(column: str) -> str:
    return "donor" if column.startswith(OF_THE_DONOR) else "prompt"


def _name_of(column: str) -> str:
    return column.removeprefix(OF_THE_DONOR).split("_", 1)[-1]


def _holds_indices(column: str, records: Sequence[Record], wordings: Sequence[Wordings]) -> bool:
    """Return whether a column's numbers must be indices, since one of them is not in its row's text."""
    if _is_saved(column):
        return True
    for record, row in zip(records, wordings, strict=True):
        cell = record.values.get(column)
        wording = row.get(_side_of(column))
        if not wording or not isinstance(cell, str):
            continue
        if _numbers(cell) and not wording.matches(_whole_word(cell.strip())):
            return True
    return False


def _mismatch(prompt: AnyPrompt, donor: AnyPrompt, must_agree: bool) -> str:
    """Return why an index may mean different places in the two, or nothing if it means the same."""
    if shape_of(prompt) != shape_of(donor):
        return f"the prompt has {len(prompt)} tokens and the donor {len(donor)}"
    if must_agree and isinstance(prompt, tuple) and isinstance(donor, tuple):
        agreeing = sum(token == donors_token for token, donors_token in zip(prompt, donor, strict=True))
        if 2 * agreeing < len(prompt):
            return f"only {agreeing} of their {len(prompt)} tokens agree"
    return ""


def _tokens_of(model: HookedModel, text: str, length: int, span: Span) -> Ids:
    """Return the indices of the tokens that hold these characters, in a prompt of `length` tokens, with any BOS."""
    start, end = span
    _, ends = encode_with_ends(model.tokenizer, text)
    last = min(bisect.bisect_left(ends, end), len(ends) - 1)
    last = bisect.bisect_right(ends, ends[last]) - 1  # one character can take several tokens, which all end with it
    first = min(bisect.bisect_right(ends, start), last)
    tokens_before_text = length - len(ends)
    return tuple(tokens_before_text + index for index in range(first, last + 1))


def _numbers(cell: str) -> list[int]:
    """Return the whole numbers in a text such as `4, 10`, or none if it holds anything else."""
    tidied = cell.strip().replace(", ", ",").removesuffix(".0")
    if not _INDICES.fullmatch(tidied):
        return []
    return [int(number) for number in tidied.split(",")]


def _whole_word(text: str) -> str:
    """Return a pattern for the text, other than inside a longer word."""
    before = r"(?<![^\W_])" if text[:1].isalnum() else ""
    after = r"(?![^\W_])" if text[-1:].isalnum() else ""
    return before + re.escape(text) + after
