"""Finding the positions that a table's columns `at_NAME` and `span_NAME` name."""

import bisect
import re
from collections.abc import Sequence

from interp.data.answers import as_listed
from interp.data.prompts import in_prompt
from interp.errors import InterpError
from interp.io.rows import Listed
from interp.models.model import HookedModel
from interp.models.text import Ids, encode_with_ends

PREFIXES = ("at_", "span_")
SAVED_POSITIONS = "positions"  # the column in which a saved table of pairs says where they were patched
_INDICES = re.compile(r"-?(0|[1-9][0-9]{0,8})(,-?[0-9]{1,9})*")


def holds_indices(cells: Sequence[tuple[str, str | Listed]]) -> bool:
    """Whether a column's numbers must be indices, since one of them is not in its prompt. Each cell has its prompt."""
    return any(isinstance(cell, str) and _numbers(cell) and not _words(prompt, cell.strip()) for prompt, cell in cells)


def find_positions(model: HookedModel, prompt: str, length: int, column: str, cell: str | Listed, indices: bool) -> Ids:
    """In a prompt of `length` tokens. With `indices`, a number is an index even if the prompt has it too."""
    if not isinstance(cell, str) or re.fullmatch(r"\s*\[[-0-9,\s]+\]\s*", cell):
        if not (numbers := _numbers(",".join(as_listed(cell)))):
            raise InterpError(f"{column} holds a list, which must be of indices, not {cell!r}.")
        return tuple(in_prompt(index, length) for index in numbers)
    found = _words(prompt, cell) if model.reads_text else []
    if (numbers := _numbers(cell)) and not (found and cell != cell.strip()):
        if found and not indices:
            raise InterpError(
                f"{column} {cell!r} could be an index, or that number in the prompt. For the index, write [{cell}]. "
                f"For the number, add the text before it, as in {prompt[max(0, found[-1] - 1) : found[-1]] + cell!r}."
            )
        return tuple(in_prompt(index, length) for index in numbers)
    if not model.reads_text or cell not in prompt:
        raise InterpError(f"{column} {cell!r} is neither an index nor a part of the prompt's text.")

    _, ends = encode_with_ends(model.tokenizer, prompt)
    parts = [each.start() for each in re.finditer(re.escape(cell), prompt) if each.end() in ends]
    if not (starts := found or parts):
        raise InterpError(f"{column} {cell!r} is in the prompt only as a part of a token. Give the whole word.")
    last = min(bisect.bisect_left(ends, starts[-1] + len(cell)), len(ends) - 1)
    last = bisect.bisect_right(ends, ends[last]) - 1  # one character can take several tokens, which all end with it
    first = bisect.bisect_right(ends, starts[-1]) if column.startswith("span_") else last
    return tuple(length - len(ends) + index for index in range(first, last + 1))


def _numbers(cell: str) -> list[int]:
    tidied = cell.strip().replace(", ", ",").removesuffix(".0")
    return list(map(int, tidied.split(","))) if _INDICES.fullmatch(tidied) else []


def _words(prompt: str, text: str) -> list[int]:
    """Where the text stands in the prompt, other than inside a longer word."""
    before, after = r"(?<![^\W_])" * text[:1].isalnum(), r"(?![^\W_])" * text[-1:].isalnum()
    return [each.start() for each in re.finditer(f"{before}{re.escape(text)}{after}", prompt)]
