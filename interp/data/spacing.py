"""Whether an answer that was typed without a leading space is a new word, or goes on where the prompt stops.

The rules here see a prompt in two parts. Its `stem` is its last word, or its last run of marks, and `earlier` is all
that comes before. A mark is any character but a letter, a digit or a space.
"""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from interp.errors import InterpError
from interp.models.text import Tokenizer, encode

# `given` is an answer that says so itself, or of which the question does not arise.
Spacing = Literal["apart", "joined", "unclear", "given"]
_UNSPACED_SCRIPTS = "\u0e00"  # from Thai on, words are mostly written without spaces
_OPENING = "([{$#@“‘„«£€¥¿¡"
_CLOSING = ",.:;?!)]}%”’»…°—–™®"
_QUOTES = "\"'`"
_BRACKET = r"[()\[\]{}]"
_OPERATOR = r"[-+*/=<>^|&~\\×÷−]"
_SIGNED = r"[-+−±]\.?\d"
_CONTRACTION = r"['’](s|t|d|m|re|ve|ll)(?![\w'])"
_OPEN_SINGLE_QUOTE = r"(?<!\w)'\w[^']*$"  # a quotation that is still open where the text ends
_WORD_START = rf"[-+−±{re.escape(_OPENING + _QUOTES)}]*[^\W_]"  # a word, with any marks that open it


def spacing(prompt: str, answer: str, tokenizer: Tokenizer) -> Spacing:
    """Decide by the prompt's own habits first, and then by those of running text, whatever the answer starts with."""
    if not _may_lack_a_space(prompt, answer, tokenizer):
        return "given"
    last = prompt[-1]
    first = answer[0]
    stem = re.findall(r"[^\W_]+$|[^\w\s]+$|_+$", prompt[-100:])[-1]
    earlier = prompt[: -len(stem)]
    if not first.isalnum():
        return _of_mark(earlier, stem, answer)
    if last.isdigit() and first.isdigit():
        return _of_digits(earlier, stem, answer)
    if last.isalnum():
        return _after_word(earlier, stem, answer, tokenizer)
    return _after_mark(earlier, stem, answer)


def usual_spacing(cases: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> Spacing:
    """Return what a table's clear words agree on. If some answers have a space, its lack in others may be meant."""
    if any(answer.startswith(" ") for _, answer in cases):
        return "unclear"
    verdicts = {spacing(prompt, answer, tokenizer) for prompt, answer in cases if answer[:1].isalnum()}
    verdicts -= {"unclear", "given"}
    return verdicts.pop() if len(verdicts) == 1 else "unclear"


def _may_lack_a_space(prompt: str, answer: str, tokenizer: Tokenizer) -> bool:
    """Return whether a space could belong between the prompt and the answer, and is not there."""
    last = prompt[-1:]
    first = answer[:1]
    if not last.strip() or not first.strip() or not _has_spaces(tokenizer):
        return False
    if any(character.isalpha() and character >= _UNSPACED_SCRIPTS for character in (last, first)):
        return False
    category = unicodedata.category(first)
    is_wide_punctuation = category.startswith("P") and unicodedata.east_asian_width(first) in ("W", "F")
    is_accent_or_control = category.startswith(("M", "C"))
    return not (is_wide_punctuation or is_accent_or_control or answer.startswith(_added_tokens(tokenizer)))


def _habit(text: str, before: str, after: str) -> Spacing | None:
    """Return how the text spaces these two patterns where they meet, or None if they never do."""
    gaps = set(re.findall(rf"(?:{before})( ?)(?={after})", text))
    if not gaps:
        return None
    return _verdict(apart=" " in gaps, joined="" in gaps)


def _verdict(apart: bool, joined: bool) -> Spacing:
    """Return the spacing that has evidence for it, unless both have, or neither has."""
    if apart == joined:
        return "unclear"
    return "apart" if apart else "joined"


def _of_mark(earlier: str, stem: str, answer: str) -> Spacing:
    """Decide for an answer that starts with a mark, such as `-4`, `(A)` or a comma."""
    prompt = earlier + stem
    habit_here = _habit(prompt, *_same_place(earlier, stem, answer))
    if habit_here in ("apart", "joined"):
        return habit_here
    ends_with_mark = not stem[-1].isalnum() and stem[-1] not in ")]"
    if _opens_a_word(prompt, answer) and ends_with_mark:
        return _after_mark(earlier, stem, answer)

    # Where the custom of running text and the prompt's habit after other words disagree, neither decides.
    custom = _custom(earlier, stem, answer)
    habit = _habit(prompt, r"[^\W_]|[)\]]", _marks_like(answer))
    return _verdict(apart="apart" in (custom, habit), joined="joined" in (custom, habit))


def _same_place(earlier: str, stem: str, answer: str) -> tuple[str, str]:
    """Return patterns for the prompt's end and for what follows it, to find where the prompt has been here before."""
    if stem.endswith((":", "=", "->", "=>", "→")):  # a cue, such as `Answer:`, is spaced alike whatever follows it
        cue = re.findall(r"\w*$", earlier[-100:])[0] + stem
        return r"(?<!\w)" + re.escape(cue), r"\S"
    return r"(?<![^\W_])" + re.escape(stem), _shape_of(answer)


def _shape_of(answer: str) -> str:
    """Return a pattern for the answer's first mark. The dash of `-4` is not that of `well-known`."""
    mark = re.escape(answer[0])
    following = answer[1:2]
    if following.isdigit():
        return mark + r"\d"
    if following.isalnum():
        return mark + r"[^\W\d_]"  # a letter
    if answer[0] in _CLOSING:
        return mark + r"(?![^\W_])"  # neither a letter nor a digit
    return mark


def _marks_like(answer: str) -> str:
    """Return a pattern for the marks that a text spaces as it does the answer's first one."""
    if answer[0] in _QUOTES or answer.startswith("**"):
        return "(?!)"  # none, since the same mark opens and closes
    return _OPERATOR if re.fullmatch(f"{_OPERATOR}+", answer) else _shape_of(answer)


def _opens_a_word(prompt: str, answer: str) -> bool:
    """Return whether the answer's first mark belongs to what follows it, as a sign or an opening bracket does."""
    first = answer[0]
    if re.match(_CONTRACTION, answer):
        return False
    if first == "'":
        closes_a_quote = re.search(_OPEN_SINGLE_QUOTE, prompt)
        ends_a_word = answer.count("'") == 1 and prompt[-1].isalnum()
        return not closes_a_quote and not ends_a_word
    if first in _QUOTES:
        return prompt.count(first) % 2 == 0
    if re.match(r"\*+\w", answer):
        return not _has_unpaired_stars(prompt, answer) and answer.endswith("*")
    if re.match(r"\.\d", answer):
        return not prompt[-1].isalnum()
    is_picture = unicodedata.category(first) in ("So", "Sc") and first not in _CLOSING
    return first in _OPENING or is_picture or bool(re.match(rf"{_SIGNED}|[-+−]$", answer))


def _has_unpaired_stars(prompt: str, answer: str) -> bool:
    """Return whether the stars that the answer starts with occur an odd number of times in the prompt."""
    stars = re.findall(r"\*+", answer)[0]
    return prompt.count(stars) % 2 == 1


def _custom(earlier: str, stem: str, answer: str) -> Spacing:
    """Return how running text and code space a mark after this stem."""
    prompt = earlier + stem
    first = answer[0]
    if re.search(f"{_BRACKET} {_BRACKET}$", prompt) and re.match(_BRACKET, first):
        return "apart"  # a row of brackets, each on its own
    if _opens_a_word(prompt, answer):
        return _opening_after_word(earlier, stem, answer)
    if first in _CLOSING + _QUOTES or stem[-1] in _OPENING or answer.startswith("</"):
        return "joined"
    if stem[-1].isalnum() and re.match(r"[-_][^\W\d_]|_$", answer):
        return "joined"  # as in well-known and snake_case
    if first == "*" and _has_unpaired_stars(prompt, answer) and re.search(r"(?<![\w*])\*+\w", prompt):
        return "joined"  # the end of an emphasis
    return "unclear"


def _opening_after_word(earlier: str, stem: str, answer: str) -> Spacing:
    """Decide for an answer that starts with an opening mark.

    `The answer is` goes on with a new word `(A)` or `-4`, but `print` with `(`, and `GPT` with `-2`.
    """
    if stem.isdigit():
        in_a_row = re.search(r"\d $", earlier)
        return "apart" if in_a_row and re.match(_SIGNED, answer) else "unclear"
    in_a_sentence = stem.isalpha() and re.search(r"[^\W\d_],? $", earlier)
    is_plain_word = in_a_sentence and stem.islower() and len(stem) > 1
    if answer[0] in "([":
        is_label = re.match(r".[A-Z1-9][)\]]", answer)
        is_in_code = re.search(r"\b(def|in|return) $", earlier)
        if is_label and is_plain_word and not is_in_code:
            return "apart"
        if is_label or in_a_sentence or not stem[-1].isalnum():
            return "unclear"
        return "joined"
    if re.match(_SIGNED, answer):
        return "apart" if is_plain_word else "unclear"
    may_open_a_string = len(stem) == 1 and answer[0] in _QUOTES  # as in f"
    if answer[0] in "-+−{#@" or not stem[-1].isalnum() or may_open_a_string:
        return "unclear"  # as in C#
    return "apart"


def _of_digits(earlier: str, stem: str, answer: str) -> Spacing:
    """Decide for digits after digits. `1 2 3` goes on with a new number, and `1732 to 17` with the rest of one."""
    in_a_row = re.search(r"\d $", earlier)
    has_number_like_it = re.search(rf"(?<!\d){stem}\d{{{len(answer)}}}(?!\d)", earlier)
    has_leading_zero = re.match(r"0\d", answer)
    return _verdict(apart=bool(in_a_row), joined=bool(has_number_like_it or has_leading_zero))


def _after_word(earlier: str, stem: str, answer: str, tokenizer: Tokenizer) -> Spacing:
    """Decide for a word after a word. It is a new one, unless something suggests that the two are one."""
    joined = stem + answer
    apart = f"{stem} {answer}"
    seen_joined = bool(re.search(rf"(?<![^\W_]){re.escape(joined)}", earlier))
    seen_apart = bool(re.search(rf"(?<![^\W_]){re.escape(apart)}", earlier))
    if seen_joined or seen_apart:
        return _verdict(apart=seen_apart, joined=seen_joined)

    is_shorter_joined = len(encode(tokenizer, f" {joined}")) < len(encode(tokenizer, f" {apart}"))
    is_numbered = re.search(rf"(?<![^\W_]){re.escape(stem)}\d", earlier) and answer[0].isdigit()  # as in A1 A2 A
    is_ending = stem[-1].isdigit() and len(answer) <= 2  # as in 5th
    return "unclear" if is_shorter_joined or is_numbered or is_ending else "apart"


def _after_quote(earlier: str, marks: str) -> Spacing | None:
    """Decide for a word after a quote or a star, which can open or close. Return None for a star that is neither."""
    last = marks[-1]
    before = earlier[-1:]
    if marks == "'" and before.isalpha() and not re.search(_OPEN_SINGLE_QUOTE, earlier):
        return "unclear"  # an apostrophe
    if last == "*" and before == " " and f"{marks} " in earlier:
        return None  # a bullet, or a product
    opens = not before.strip() or marks[-2:-1] in ("(", "[", "{", "=")
    return "joined" if opens else "apart"


def _after_mark(earlier: str, marks: str, answer: str) -> Spacing:
    """Decide for a word after the marks that end the prompt."""
    last = marks[-1]
    before = earlier[-1:]
    if last in _QUOTES or last == "*":
        verdict = _after_quote(earlier, marks)
        if verdict is not None:
            return verdict
    habit = _habit(earlier, re.escape(marks), _WORD_START)
    if habit in ("apart", "joined"):
        return habit
    if last in ".,:" and before.isdigit() and answer[0].isdigit():
        return "unclear"  # as in 3.14
    if last in ",.:;?!)]}%”’…":
        return "apart"
    if last in _OPENING:
        return "joined"
    if before == " ":
        return "apart"  # a sign is spaced alike on both sides
    return habit or "joined"


@functools.lru_cache(maxsize=8)
def _added_tokens(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Return the tokens such as `<|endoftext|>`, which take no space."""
    return tuple(token for token in tokenizer.get_added_vocab() if not token[:1].isalnum())


@functools.lru_cache(maxsize=8)
def _has_spaces(tokenizer: Tokenizer) -> bool:
    try:
        return bool(encode(tokenizer, "a b"))
    except InterpError:
        return False
