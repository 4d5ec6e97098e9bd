"""Whether an answer that was typed without a leading space is a new word, or goes on where the prompt stops."""

import functools
import re
from collections.abc import Sequence
from typing import Literal

from interp.errors import InterpError
from interp.models.text import Tokenizer, encode

# `given` is an answer that says so itself, or of which the question does not arise.
Spacing = Literal["apart", "joined", "unclear", "given"]
_UNSPACED_SCRIPTS = "\u0e00"  # from Thai on, words are mostly written without spaces


def spacing(prompt: str, answer: str, tokenizer: Tokenizer) -> Spacing:
    """The prompt's own habits decide first, and then those of running text."""
    last, first = prompt[-1:], answer[:1]
    unspaced = any(each.isalpha() and each >= _UNSPACED_SCRIPTS for each in (last, first))
    if not first.isalnum() or not last.strip() or unspaced or not _has_spaces(tokenizer):
        return "given"
    stem = re.findall(r"[^\W_]+$|[^\w\s]+$|_+$", prompt[-100:])[-1]
    earlier = prompt[: -len(stem)]
    if last.isdigit() and first.isdigit():
        return _of_digits(earlier, stem, answer)
    return _after_word(earlier, stem, answer, tokenizer) if last.isalnum() else _after_mark(earlier, stem, answer)


def usual_spacing(cases: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> Spacing:
    """What a table's clear answers agree on, each after its prompt. Where some have a space, its lack may be meant."""
    found = {spacing(prompt, answer, tokenizer) for prompt, answer in cases} - {"unclear", "given"}
    return found.pop() if len(found) == 1 and not any(answer.startswith(" ") for _, answer in cases) else "unclear"


def _of_digits(earlier: str, stem: str, answer: str) -> Spacing:
    """`1 2 3` goes on with a new number, and `from 1732 to 17` with the rest of one."""
    in_a_row = re.search(r"\d $", earlier)
    begun = re.search(rf"(?<!\d){stem}\d{{{len(answer)}}}(?!\d)", earlier) or re.match(r"0\d", answer)
    return "unclear" if bool(in_a_row) == bool(begun) else "apart" if in_a_row else "joined"


def _after_word(earlier: str, stem: str, answer: str, tokenizer: Tokenizer) -> Spacing:
    joined, apart = (re.search(rf"(?<![^\W_]){re.escape(stem + gap + answer)}", earlier) for gap in ("", " "))
    if joined or apart:
        return "unclear" if joined and apart else "joined" if joined else "apart"
    together, alone = (len(encode(tokenizer, f" {stem}{gap}{answer}")) for gap in ("", " "))
    numbered = re.search(rf"(?<![^\W_]){re.escape(stem)}\d", earlier) and answer[0].isdigit()  # as in A1 A2 A
    ending = stem[-1].isdigit() and len(answer) <= 2  # as in 5th
    return "unclear" if together < alone or numbered or ending else "apart"


def _after_mark(earlier: str, marks: str, answer: str) -> Spacing:
    last, before = marks[-1], earlier[-1:]
    if last in "\"'`*":  # the same mark opens and closes
        if last == "'" and before.isalpha() and marks == last and not re.search(r"(?<!\w)'\w[^']*$", earlier):
            return "unclear"  # an apostrophe
        if last != "*" or before != " " or f"{marks} " not in earlier:
            return "joined" if not before.strip() or marks[-2:-1] in ("(", "[", "{", "=") else "apart"
    followers = set(re.findall(rf"{re.escape(marks)}( ?)[^\W_]", earlier))
    if len(followers) == 1:
        return "apart" if followers == {" "} else "joined"
    if last in ".,:" and before.isdigit() and answer[0].isdigit():
        return "unclear"  # as in 3.14
    if last in ",.:;?!)]}%”’…":
        return "apart"
    if last in "([{$#@“‘£€":
        return "joined"
    return "apart" if before == " " else "unclear" if followers else "joined"  # a sign is spaced alike on both sides


@functools.lru_cache(maxsize=8)
def _has_spaces(tokenizer: Tokenizer) -> bool:
    try:
        return bool(encode(tokenizer, "a b"))
    except InterpError:
        return False
