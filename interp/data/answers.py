"""The answers in a user's table, as the tokens that would follow the prompt."""

import ast
import re

from interp.data.prompts import Answers
from interp.errors import InterpError, warn
from interp.io.rows import Listed
from interp.models.model import HookedModel
from interp.models.text import Ids, Tokenizer, decode, encode

_UNSPACED_SCRIPTS = "\u0e00"  # from Thai on, words are mostly written without spaces


def read_answers(
    model: HookedModel, prompt: str, column: str, given: str | Listed, verbatim: bool = False, single: bool = False
) -> Answers:
    """One answer, or a list of alternatives. With `single`, anything but one token is refused."""
    alternatives = _alternatives(given)
    if not alternatives or "" in alternatives:
        raise InterpError(f"{column} holds an empty answer.")
    answers: list[Ids]
    if column.endswith("_idx") or not model.reads_text:
        answers = [(_output(model, column, each, by_name=not column.endswith("_idx")),) for each in alternatives]
    else:
        answers = [_tokens_after(prompt, column, each, model.tokenizer, verbatim) for each in alternatives]
    # An answer that only extends another one would have its probability counted twice.
    distinct = dict.fromkeys(answers)
    answers = [each for each in distinct if not any(each[:end] in distinct for end in range(1, len(each)))]
    if single and (len(answers) > 1 or len(answers[0]) > 1):
        pieces = [model.answer_label(token) for answer in answers for token in answer]
        raise InterpError(
            f"{column} {given!r} is not a single token after the prompt: it becomes {pieces[:10]}. "
            "Choose another, or use interp.sweep, which takes longer answers and lists of them."
        )
    return tuple(answers)


def answer_id(model: HookedModel, prompt: str, column: str, answer: str) -> int:
    """The one token that follows the prompt or, for a model that reads no text, a class by its name or number."""
    return read_answers(model, prompt, column, (answer,), single=True)[0][0]


def describe_answers(model: HookedModel, answers: Answers) -> str:
    """As text that `read_answers` reads back."""
    texts = ["".join(map(model.answer_label, each)) if len(each) == 1 else model.describe(each) for each in answers]
    return repr(texts) if len(texts) > 1 else "".join(texts)


def _alternatives(given: str | Listed) -> Listed:
    """A format without lists, such as CSV, holds one as text: `[" Mary", " Ann"]`, or as pandas writes it."""
    if isinstance(given, tuple):
        return given
    if re.fullmatch(r"""\[\s*(["']|[0-9]).*\]""", given, re.DOTALL):
        try:
            listed = ast.literal_eval(given)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            raise InterpError(f'{given[:60]!r} is not a list of answers. Write one like [" Mary", " Ann"].') from None
        if isinstance(listed, list) and all(type(each) in (str, int) for each in listed):
            return tuple(map(str, listed))
    return (given,)


def _output(model: HookedModel, column: str, answer: str, by_name: bool) -> int:
    count = model.unembed.out_features
    names = list(model.origin.training.get("classes") or ()) if by_name else []
    if answer.strip() in names:
        return names.index(answer.strip())
    number = answer.strip().removesuffix(".0")  # as pandas writes a whole number in a column of floats
    if not re.fullmatch("[0-9]{1,9}", number) or int(number) >= count:
        raise InterpError(f"{column} {answer!r} is not an output. Give {' or '.join([*names, f'0 to {count - 1}'])}.")
    return int(number)


def _tokens_after(prompt: str, column: str, answer: str, tokenizer: Tokenizer, verbatim: bool) -> Ids:
    if not verbatim:
        _require_spacing(prompt, column, answer, tokenizer)
    before, together = encode(tokenizer, prompt), encode(tokenizer, prompt + answer)
    if together[: len(before)] == before and len(together) > len(before):
        return together[len(before) :]
    # Digits merge freely: GPT-2 reads " 17" and "00" as " 1700", and yet can predict "00" after " 17".
    if (prompt[-1:] + answer).isdigit() and decode(tokenizer, alone := encode(tokenizer, answer)) == answer:
        return alone
    raise InterpError(
        f"{column} {answer!r} merges with the end of the prompt, so it is not a single token after it. "
        "A space between them belongs at the start of the answer."
    )


def _require_spacing(prompt: str, column: str, answer: str, tokenizer: Tokenizer) -> None:
    """With a space too few or too many, an answer is often still one token, but not the one that was meant."""
    last, first, unless = prompt[-1:], answer[:1], "If that is meant, add the column verbatim, with the value yes."
    if last == first == " ":
        raise InterpError(f"{column} {answer!r} starts with a space, and the prompt ends with one. {unless}")
    if not first.isalnum() or first >= _UNSPACED_SCRIPTS or (last + first).isdigit() or not _has_spaces(tokenizer):
        return
    after_mark = last in ",.:;?!" and not re.search(rf"{re.escape(last)}\w", prompt)
    if last.isalnum() or (after_mark and f" {answer}" in prompt):
        raise InterpError(
            f"{column} {answer!r} lacks a space, so it would be joined to the prompt's last word. "
            f"Write it as {' ' + answer!r}. {unless}"
        )
    if after_mark:
        warn(f"An answer follows {last!r} with no space, unlike in running text. Check that this is meant.")


def _has_spaces(tokenizer: Tokenizer) -> bool:
    try:
        return bool(encode(tokenizer, "a b"))
    except InterpError:
        return False
