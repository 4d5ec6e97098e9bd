"""The answers in a user's table, as the tokens that would follow the prompt."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress

from interp.data.prompts import Answers
from interp.data.spacing import Spacing, spacing
from interp.errors import InterpError
from interp.io.rows import Listed
from interp.models.model import HookedModel
from interp.models.text import Ids, Tokenizer, decode, encode, encode_unfinished, label

# One entry of a list that is written as text: a quoted string or a whole number, perhaps inside NumPy's np.str_(...).
_LIST_ENTRY = r"""(?:np\.\w+\()?('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[0-9]++(?![.0-9]))\)?"""
_LIST = re.compile(r"""\s*(?:\[\s*((?:["'0-9-]|np\.).*)\]|\((["'].*["'],?)\))\s*""", re.DOTALL)
_AS_IT_STANDS = "To have it read as it stands, set verbatim: in a table, that is a column with the value yes."


def read_answers(
    model: HookedModel,
    prompt: str,
    column: str,
    given: str | Listed,
    verbatim: bool = False,
    single: bool = False,
    usual: Callable[[], Spacing] = lambda: "unclear",
) -> Answers:
    """Return the tokens of the `given` answer, or of each alternative if it is a list.

    Args:
        single: Refuse anything but one token.
        usual: Gives the spacing of the other answers in its table, which decides where the prompt does not.
    """
    alternatives = as_listed(given)
    if not alternatives or "" in alternatives:
        raise InterpError(f"{column} holds an empty answer.")

    answers: list[Ids]
    holds_ids = column.endswith("_idx")
    if holds_ids or not model.reads_text:
        answers = [(_output_index(model, column, text, by_name=not holds_ids),) for text in alternatives]
    else:
        texts = list(alternatives)
        if not verbatim:
            texts = [_as_meant(prompt, column, text, model.tokenizer, usual) for text in texts]
        prompt_ids = encode(model.tokenizer, prompt)
        answers = [_tokens_after(prompt, prompt_ids, column, text, model.tokenizer) for text in texts]

    answers = _without_extensions(answers)
    if single and (len(answers) > 1 or len(answers[0]) > 1):
        pieces = [model.answer_label(token) for answer in answers for token in answer]
        raise InterpError(
            f"{column} {', '.join(map(repr, alternatives))} is not a single token after the prompt: it becomes "
            f"{pieces[:10]}. Choose another, or use interp.sweep, which takes longer answers and lists of them."
        )
    return tuple(answers)


def _without_extensions(answers: list[Ids]) -> list[Ids]:
    """Drop repeats, and any answer that only extends another, since its probability would be counted twice."""
    distinct = dict.fromkeys(answers)
    kept = []
    for answer in distinct:
        beginnings = (answer[:end] for end in range(1, len(answer)))
        if not any(beginning in distinct for beginning in beginnings):
            kept.append(answer)
    return kept


def describe_answers(model: HookedModel, answers: Answers) -> str:
    """Write the answers as text that `read_answers` reads back."""
    texts = [answer_text(model, answer) for answer in answers]
    return repr(texts) if len(texts) > 1 else "".join(texts)


def answer_text(model: HookedModel, answer: Ids) -> str:
    first = model.answer_label(answer[0])
    if len(answer) == 1:
        return first
    text = model.describe(answer)
    lost_its_space = first.startswith(" ") and not text.startswith(" ")  # as some decoders drop it
    return f" {text}" if lost_its_space else text


def as_listed(cell: str | Listed) -> Listed:
    """Return a cell's entries. A format such as CSV holds a list as the text that Python, JSON or NumPy writes."""
    if isinstance(cell, tuple):
        return cell
    match = _LIST.fullmatch(cell)
    if not match:
        return (cell,)
    inside = match[1] or match[2]
    between_entries = re.sub(_LIST_ENTRY, "", inside)
    if re.fullmatch(r"[\s,]*", between_entries):
        with suppress(ValueError, SyntaxError):
            return tuple(_unquoted(entry) for entry in re.findall(_LIST_ENTRY, inside))
    raise InterpError(f'{cell[:60]!r} is not a whole list. Write one like [" Mary", " Ann"].')


def _unquoted(entry: str) -> str:
    return str(ast.literal_eval(entry)) if entry[0] in "'\"" else entry


def _output_index(model: HookedModel, column: str, answer: str, by_name: bool) -> int:
    """Return the output that the answer gives by its number or, with `by_name`, by its class's name."""
    count = model.n_outputs
    names = list(model.origin.training.get("classes") or ()) if by_name else []
    if answer.strip() in names:
        return names.index(answer.strip())
    number = answer.strip().removesuffix(".0")  # as pandas writes a whole number in a column of floats
    if not re.fullmatch("[0-9]{1,9}", number) or int(number) >= count:
        choices = " or ".join([*names, f"0 to {count - 1}"])
        raise InterpError(f"{column} {answer!r} is not an output. Give {choices}.")
    return int(number)


def _as_meant(prompt: str, column: str, answer: str, tokenizer: Tokenizer, usual: Callable[[], Spacing]) -> str:
    """Return the answer with a leading space if it is a new word, and with no trailing one.

    With a space too few or too many, an answer is often still one token, but not the one that was meant.
    """
    text = answer.rstrip(" \t\xa0") or answer
    has_double_space = (prompt[-1:] + text).find("  ") in (0, 1)
    if text.strip() and has_double_space:
        where = "a space, and the prompt ends with one" if text[1] != " " else "two spaces"
        raise InterpError(f"{column} {answer!r} starts with {where}. Remove one. {_AS_IT_STANDS}")
    verdict = spacing(prompt, text, tokenizer)
    if verdict == "unclear" and text[0].isalnum():  # how a table spaces its words says nothing about a bracket
        verdict = usual()
    if verdict == "unclear":
        raise InterpError(
            f"{column} {answer!r} could be a new word, or the rest of the prompt's last one. For a new word, write "
            f"{' ' + text!r}. {_AS_IT_STANDS}"
        )
    return f" {text}" if verdict == "apart" else text


def _tokens_after(prompt: str, prompt_ids: Ids, column: str, answer: str, tokenizer: Tokenizer) -> Ids:
    """Return the tokens that the answer has when it follows the prompt."""
    together = encode_unfinished(tokenizer, prompt + answer)
    length = len(prompt_ids)
    if together[:length] == prompt_ids and len(together) > length:
        return together[length:]
    # The parts of a word merge freely: GPT-2 reads " 17" and "00" as " 1700", and yet can predict "00" after " 17".
    alone = encode(tokenizer, answer)
    if prompt[-1:].isalnum() and decode(tokenizer, alone) == answer:
        gained_a_space = label(tokenizer, alone[0]).startswith(" ") and not answer.startswith(" ")
        if not gained_a_space:
            return alone
    raise InterpError(
        f"{column} {answer!r} merges with the end of the prompt, so it is not a single token after it. "
        "A space between them belongs at the start of the answer."
    )
