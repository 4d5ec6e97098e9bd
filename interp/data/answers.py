"""The answers in a user's table, as the tokens that would follow the prompt."""

import ast
import re
from collections.abc import Callable

from interp.data.prompts import Answers
from interp.data.spacing import Spacing, spacing
from interp.errors import InterpError
from interp.io.rows import Listed
from interp.models.model import HookedModel
from interp.models.text import Ids, Tokenizer, decode, encode, encode_unfinished, label

_ITEM = r"""(?:np\.\w+\()?('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[0-9]++(?![.0-9]))\)?"""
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
    """One answer, or a list of alternatives.

    Args:
        single: Refuse anything but one token.
        usual: Gives the spacing of the other answers in its table, which decides where the prompt does not.
    """
    alternatives = as_listed(given)
    if not alternatives or "" in alternatives:
        raise InterpError(f"{column} holds an empty answer.")
    answers: list[Ids]
    if column.endswith("_idx") or not model.reads_text:
        answers = [(_output(model, column, each, by_name=not column.endswith("_idx")),) for each in alternatives]
    else:
        texts = [each if verbatim else _as_meant(prompt, column, each, model.tokenizer, usual) for each in alternatives]
        before = encode(model.tokenizer, prompt)
        answers = [_tokens_after(prompt, before, column, each, model.tokenizer) for each in texts]
    # An answer that only extends another one would have its probability counted twice.
    distinct = dict.fromkeys(answers)
    answers = [each for each in distinct if not any(each[:end] in distinct for end in range(1, len(each)))]
    if single and (len(answers) > 1 or len(answers[0]) > 1):
        pieces = [model.answer_label(token) for answer in answers for token in answer]
        raise InterpError(
            f"{column} {', '.join(map(repr, alternatives))} is not a single token after the prompt: it becomes "
            f"{pieces[:10]}. Choose another, or use interp.sweep, which takes longer answers and lists of them."
        )
    return tuple(answers)


def describe_answers(model: HookedModel, answers: Answers) -> str:
    """As text that `read_answers` reads back."""
    texts = [_answer_text(model, answer) for answer in answers]
    return repr(texts) if len(texts) > 1 else "".join(texts)


def _answer_text(model: HookedModel, answer: Ids) -> str:
    first = model.answer_label(answer[0])
    if len(answer) == 1:
        return first
    text = model.describe(answer)
    lost_its_space = first.startswith(" ") and not text.startswith(" ")  # as some decoders drop it
    return f" {text}" if lost_its_space else text


def as_listed(given: str | Listed) -> Listed:
    """A format without lists, such as CSV, holds one as text: as Python, JSON or NumPy writes it."""
    if isinstance(given, tuple):
        return given
    if not (match := re.fullmatch(r"""\s*(?:\[\s*((?:["'0-9-]|np\.).*)\]|\((["'].*["'],?)\))\s*""", given, re.DOTALL)):
        return (given,)
    inside = match[1] or match[2]
    try:
        if re.fullmatch(r"[\s,]*", re.sub(_ITEM, "", inside)):
            return tuple(
                str(ast.literal_eval(each)) if each[0] in "'\"" else each for each in re.findall(_ITEM, inside)
            )
    except (ValueError, SyntaxError):
        pass
    raise InterpError(f'{given[:60]!r} is not a whole list. Write one like [" Mary", " Ann"].')


def _output(model: HookedModel, column: str, answer: str, by_name: bool) -> int:
    count = model.n_outputs
    names = list(model.origin.training.get("classes") or ()) if by_name else []
    if answer.strip() in names:
        return names.index(answer.strip())
    number = answer.strip().removesuffix(".0")  # as pandas writes a whole number in a column of floats
    if not re.fullmatch("[0-9]{1,9}", number) or int(number) >= count:
        raise InterpError(f"{column} {answer!r} is not an output. Give {' or '.join([*names, f'0 to {count - 1}'])}.")
    return int(number)


def _as_meant(prompt: str, column: str, answer: str, tokenizer: Tokenizer, usual: Callable[[], Spacing]) -> str:
    """With a space too few or too many, an answer is often still one token, but not the one that was meant."""
    text = answer.rstrip(" \t\xa0") or answer
    if text.strip() and (prompt[-1:] + text).find("  ") in (0, 1):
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


def _tokens_after(prompt: str, before: Ids, column: str, answer: str, tokenizer: Tokenizer) -> Ids:
    together = encode_unfinished(tokenizer, prompt + answer)
    if together[: len(before)] == before and len(together) > len(before):
        return together[len(before) :]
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
