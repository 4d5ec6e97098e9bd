"""Prompts from users' tables, with answers tokenized in context, and positions found in each row."""

import bisect
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd

from interp.data.answers import read_answers
from interp.data.prompts import POOLED, Answers, Prompt, in_prompt
from interp.errors import InterpError, warn
from interp.io.files import as_path
from interp.io.records import Record, Table, read_records
from interp.io.rows import Columns
from interp.models.inputs import shape_of
from interp.models.model import HookedModel
from interp.models.text import Ids, encode_with_ends

SAVED_POSITIONS = "positions"  # the column in which a saved table of pairs says where they were patched
ANSWERS = ("correct", "wrong")

_LABELS = ("rule", "set", "verbatim")
# Each column's headings, in order of preference. The later ones are those of circuit papers.
_HEADINGS = {
    "prompt": ("prompt", "clean", "recipient"),
    "donor": ("donor", "corrupted", "corrupt"),
    "correct": ("correct", "answers", "correct_idx", "answer"),
    "wrong": ("wrong", "wrong_answers", "incorrect_idx", "target"),
}
_OF_PAIRS = {"prompt": "recipient", "correct": "answer", "wrong": "target"}
_INDICES = re.compile(r"-?(0|[1-9][0-9]{0,8})(,-?[0-9]{1,9})*")


def read_prompts(
    table: Table,
    model: HookedModel,
    bos: bool = False,
    needs: Sequence[str] = ANSWERS,
    optional: Sequence[str] = (),
    single_tokens: bool = False,
    positions: bool = True,
) -> list[Prompt]:
    """`needs` and `optional` are the columns to read besides `prompt`: `donor`, `correct` and `wrong`."""
    prefix = "at_" if positions else None
    columns = Columns(("prompt", *needs), tuple(optional), _LABELS, _HEADINGS, ANSWERS, prefix)
    prompts: list[Prompt] = []
    sets: dict[Hashable, int] = {}
    count = 0
    for record in read_records(table, columns):
        with _located(record):
            if record.headings.get("wrong") == "target" and record.headings["prompt"] != "recipient":
                raise InterpError("a column named target could be either answer. Name them correct and wrong.")
            prompt = _prompt(record, table, model, bos, single_tokens)
        # A repeated prompt is no new evidence, and neither is a pair in its other direction.
        own = record.label("set") or prompt.tokens
        pair = frozenset((prompt.tokens, prompt.donor.tokens)) if prompt.donor and own is prompt.tokens else own
        sets[own] = sets[pair] = number = sets.get(own, sets.get(pair, count))
        count = max(count, number + 1)
        prompts.append(replace(prompt, cluster=number))
    _warn_of_pooled_rows(prompts)
    return prompts


def read_pairs(table: Table, model: HookedModel, bos: bool = False, needs: Sequence[str] = ANSWERS) -> list[Prompt]:
    """Prompts with donors of the same length. `needs` are the answers that must be there."""
    headings = {name: tuple(dict.fromkeys((_OF_PAIRS.get(name, name), *each))) for name, each in _HEADINGS.items()}
    columns = Columns(("donor", "prompt", *needs), ANSWERS, (*_LABELS, SAVED_POSITIONS), headings, ANSWERS, "at_")
    pairs: list[Prompt] = []
    sets: dict[Hashable, int] = {}
    for record in read_records(table, columns):
        with _located(record):
            pair = _prompt(record, table, model, bos, single_tokens=False)
            assert pair.donor is not None
            if shape_of(pair.donor.tokens) != shape_of(pair.tokens):
                raise InterpError(
                    f"the donor has {shape_of(pair.donor.tokens)} tokens and the recipient {shape_of(pair.tokens)}. "
                    "Reword them to one length, so that positions correspond."
                )
        # The two directions of a pair are one piece of evidence.
        key = record.label("set") or frozenset((pair.donor.tokens, pair.tokens))
        pairs.append(replace(pair, cluster=sets.setdefault(key, len(sets))))
    _warn_of_pooled_rows(pairs)
    return pairs


def _warn_of_pooled_rows(prompts: Sequence[Prompt]) -> None:
    count = sum(prompt.rule == POOLED for prompt in prompts)
    if 0 < count < len(prompts):
        warn(
            f"In {count} of {len(prompts)} rows the rule is empty or {POOLED!r}, the name of all rows together. "
            "They count there, and get no summary of their own. To have one, give them another rule."
        )


def images_in(table: Table) -> list[Path]:
    """The files that a vision model's table names as its prompts and donors."""
    records = read_records(table, Columns(("prompt",), ("donor",), headings=_HEADINGS))
    names = dict.fromkeys(record.label(column) for record in records for column in record.values)
    return [as_path(name, _folder_of(table)) for name in names]


def _folder_of(table: Table) -> Path:
    return Path() if isinstance(table, pd.DataFrame) else as_path(table).parent


@contextmanager
def _located(record: Record) -> Iterator[None]:
    try:
        yield
    except InterpError as error:
        raise InterpError(f"{record.place}: {error}") from None


def _prompt(record: Record, table: Table, model: HookedModel, bos: bool, single_tokens: bool) -> Prompt:
    texts = {column: record.text(column) for column in ("prompt", "donor") if column in record.values}
    tokens = {column: model.parse_prompt(text, _folder_of(table), bos) for column, text in texts.items()}
    correct, wrong = (_answers(record, column, model, single_tokens) for column in ANSWERS)
    if any(first[: len(second)] == second[: len(first)] for first in correct for second in wrong):
        names = " and ".join(record.headings[column] for column in ANSWERS)
        raise InterpError(f"{names} are the same token, or share an answer, so they are no rivals. Change one.")
    for column, ids in tokens.items():
        length, most = len(ids) + max(map(len, (*correct, *wrong)), default=1) - 1, model.cfg.max_length
        if length > most:
            name = record.headings[column]
            raise InterpError(f"the {name} is too long: {length} tokens, where the model takes {most}. Shorten it.")

    own = tokens["prompt"]
    named = tuple(
        (column.removeprefix("at_"), _positions(record, column, model, len(own), bos))
        for column in record.values
        if column.startswith("at_") or column == SAVED_POSITIONS
    )
    donor = None
    if "donor" in tokens:  # it may lack the word that names a position, so it takes the prompt's indices
        donor = Prompt(tokens["donor"], named=named if len(tokens["donor"]) == len(own) else ())
    context = own[bos:] if isinstance(own, tuple) else ()
    return Prompt(own, correct, wrong, record.label("rule") or POOLED, named=named, context=context, donor=donor)


def _answers(record: Record, column: str, model: HookedModel, single_tokens: bool) -> Answers:
    if column not in record.values:
        return ()
    verbatim = record.label("verbatim").casefold() in ("yes", "true", "1")
    heading, given = record.headings[column], record.values[column]
    return read_answers(model, record.text("prompt"), heading, given, verbatim, single_tokens)


def _positions(record: Record, column: str, model: HookedModel, length: int, bos: bool) -> Ids:
    given, prompt = record.text(column), record.text("prompt")
    if column in ("at_all", "at_final", "at_continuation"):
        raise InterpError(
            f"{column.removeprefix('at_')} already names positions. Give the column {column} another name."
        )
    if given not in prompt and _INDICES.fullmatch(tidied := given.strip().replace(", ", ",").removesuffix(".0")):
        given = tidied
    if _INDICES.fullmatch(given):
        if model.reads_text and given in prompt and column != SAVED_POSITIONS:
            warn(f"Numbers in {column} are read as indices. To find a number in the prompt, add the text before it.")
        return tuple(in_prompt(int(index), length) for index in given.split(","))
    if not model.reads_text or given not in prompt:
        raise InterpError(f"{column} {given!r} is neither an index nor a part of the prompt's text.")
    _, ends = encode_with_ends(model.tokenizer, prompt)
    last = min(bisect.bisect_left(ends, prompt.rindex(given) + len(given)), len(ends) - 1)
    # One character can take several tokens, which then all end at the same place.
    return (length - len(ends) + bisect.bisect_right(ends, ends[last]) - 1,)
