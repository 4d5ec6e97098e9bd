"""Prompts that are templates, such as CounterFact's `The capital of {} is`. They are filled in from their row."""

import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from interp.data.wording import Wording, masked
from interp.errors import InterpError
from interp.io.records import Record
from interp.io.rows import column_name

_NAME = r"[^\W\d]\w*(?:\.\w+)*"
# {subject}, {{ subject }} and ${subject} say their field. The others stand for the subject: {}, {0}, %s and LAMA's [X].
_SLOT = re.compile(
    rf"(?<![\w\\^{{}}$%])(?:\{{\{{ ?({_NAME}) ?\}}\}}|\$?\{{({_NAME})\}}|\{{0?\}}|%s\b|\[X\]|\[Y\]|<(subject)>)"
)
# Indirect-object templates have these beside [A] and [B], which cannot be told from the labels of choices.
_OTHER_SLOT = re.compile(r"(?<![\w\])])\[(?:PLACE|OBJECT|SUBJECT)\]")
_SUBJECTS = ("subject", "sub_label")
_OBJECT = "[Y]"  # in LAMA, where the answer goes
# Signs that a text is code, JSON or LaTeX, in which braces are meant as they stand. Each slot is a ¤ here.
_CODE = re.compile(
    r"""
      [{}`] | \w\( | \\[A-Za-z] | </ | ["'] \s* : \s* ¤ | \[ ¤ [],]      # other braces, a call, a command, a value
    | ; [ ]* $ | ^ (?: \t | [ ]{2} ) | \) [ ]* ¤ | => [ ]* ¤ | [|][|]    # the layout of a program
    | [A-Za-z_\]] [ ]* [:=!]?= [ ]* (?: ¤ | f?["'\[(] )                  # an assignment
    | \bf["'] | ["'] [ ] % [ ] | ^ [ ]* (?: def | class | return | import | struct | const | let | var | echo ) [ ]
    """,
    re.VERBOSE | re.MULTILINE,
)
_AS_IT_STANDS = "To run the text as it stands, put it in a table whose column verbatim is yes."

Tidy = Callable[[str, str], str]  # takes a heading and its cell


def fill_template(wording: Wording, column: str, heading: str, record: Record, tidy: Tidy) -> Wording:
    """Fill in the wording's slots, and note their places. `heading` is the table's name for `column`."""
    fields = _Fields(column, heading, record, tidy)
    filled = wording.changed(partial(_filled, fields=fields))
    if not fields.used:
        return wording
    slots = {}
    for name in fields.used:
        # Filling it in again with this field masked shows where the field stands, even after a chat template.
        hidden = wording.changed(partial(_filled, fields=fields, hidden=name))
        end = filled.masked_places(hidden)[-1] + 1
        slots[name] = (end - len(fields.used[name]), end)
    return replace(filled, slots=slots)


def unfilled_slot(text: str) -> str | None:
    """Return the first slot for which this text would be refused in a table that has nothing to fill it with."""
    unknown = _OTHER_SLOT.search(text)
    if unknown:
        return unknown[0]
    slots = list(_SLOT.finditer(text))
    if not slots or _is_box_or_key(slots, has_subject=False) or _is_code(text):
        return None
    return slots[0][0]


class _Fields:
    """The cells of a row that can fill the slots of its prompt, or of its donor."""

    def __init__(self, column: str, heading: str, record: Record, tidy: Tidy) -> None:
        self.column = column
        self.used: dict[str, str] = {}  # each slot's name, with its text
        self._heading = heading
        self._cells = record.cells
        self._tidy = tidy

    def heading_for(self, name: str) -> str | None:
        """Return the heading that fills this slot. A donor's own field comes first, then one beside the template."""
        names = _SUBJECTS if name == "subject" else (name,)
        parent = self._heading.rpartition(".")[0]
        prefixes = [f"{parent}.", ""]
        if self.column == "donor":
            prefixes = ["donor_", f"{self._heading}_", *prefixes]
        for prefix, name_of_field in itertools.product(prefixes, names):
            heading = prefix + name_of_field
            if heading in self._cells and heading not in (self.column, self._heading):
                return heading
        nested = [heading for heading in self._cells if heading.rpartition(".")[2] in names and "." in heading]
        return nested[0] if len(nested) == 1 else None

    def text_for(self, name: str, slot: str) -> str:
        """Return the text that fills a slot, and note that it was used."""
        heading = self.heading_for(name)
        text = self._tidy(heading, self._cells[heading]).strip() if heading else ""
        if not text:
            raise InterpError(
                f"{self.column} is a template, and the row has no {name} to fill in its {slot}. "
                f"Add a column {name}, or write the {self.column} out. {_AS_IT_STANDS}"
            )
        self.used[name] = text
        return text


def _filled(text: str, fields: _Fields, hidden: str | None = None) -> str:
    """Return the text with its slots filled in, and with the field `hidden` masked."""
    unknown = _OTHER_SLOT.search(text)
    if unknown:
        raise InterpError(f"{fields.column} is a template, with the slot {unknown[0]}. Write it out. {_AS_IT_STANDS}")
    slots = list(_SLOT.finditer(text))
    if not slots or not _is_template(text, slots, fields):
        return text

    def fill(slot: re.Match[str]) -> str:
        name = _name_of(slot)
        value = fields.text_for(name, slot[0])
        return masked(value) if name == hidden else value

    return _SLOT.sub(fill, text)


def _is_template(text: str, slots: Collection[re.Match[str]], fields: _Fields) -> bool:
    """Return whether the slots are to be filled in. Refuse a text of which that is unclear."""
    if _is_box_or_key(slots, has_subject=fields.heading_for("subject") is not None):
        return False
    if _is_code(text):
        for slot in slots:
            heading = fields.heading_for(_name_of(slot)) if _is_named(slot) else None
            if heading:
                raise InterpError(
                    f"{slot[0]} in the {fields.column} could be code, or a slot for the column {heading}. "
                    f"For a slot, write the {fields.column} out. {_AS_IT_STANDS}"
                )
        return False
    unnamed = [slot[0] for slot in slots if not _is_named(slot)]
    if len(unnamed) > 1 or _OBJECT in unnamed:
        raise InterpError(
            f"{fields.column} is a template, and only one slot can stand for the subject, not {' and '.join(unnamed)}. "
            f"Name each after its column, as in {{subject}}, and end the text before the answer. {_AS_IT_STANDS}"
        )
    return True


def _is_box_or_key(slots: Collection[re.Match[str]], has_subject: bool) -> bool:
    """Return whether the slots are only a ticked box, `[X]`, or the key for yes, `[Y]`."""
    spellings = {slot[0] for slot in slots}
    return spellings == {_OBJECT} or (spellings == {"[X]"} and not has_subject)


def _is_code(text: str) -> bool:
    return _CODE.search(_SLOT.sub("¤", text)) is not None


def _is_named(slot: re.Match[str]) -> bool:
    """Return whether the slot says its field, which is all that the groups of `_SLOT` capture."""
    return slot.lastindex is not None


def _name_of(slot: re.Match[str]) -> str:
    return column_name(slot[slot.lastindex]) if slot.lastindex else "subject"
