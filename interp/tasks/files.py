"""Prompts and pairs from users' files, with answers tokenized in context."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from interp.errors import InterpError
from interp.tasks.prompts import POOLED, Pair, Prompt
from interp.tasks.records import Record, read_records
from interp.text import Ids, Tokenizer, decode, encode

_OPTIONAL = ("rule", "set")


def read_prompts(path: Path, tokenizer: Tokenizer, bos: bool, max_length: int) -> list[Prompt]:
    prompts: list[Prompt] = []
    sets: dict[Hashable, int] = {}
    for record in read_records(path, ("prompt", "correct", "wrong"), _OPTIONAL):
        with _located(record):
            tokens = _prompt(record, "prompt", tokenizer, bos, max_length)
            correct, wrong = _answers(record, "prompt", ("correct", "wrong"), tokenizer)
        token_set = sets.setdefault(record.values.get("set") or tokens, len(sets))
        prompts.append(Prompt(tokens, correct, wrong, _rule(record), token_set, context=tokens[bos:]))
    return prompts


def read_pairs(path: Path, tokenizer: Tokenizer, bos: bool, max_length: int) -> list[Pair]:
    pairs: list[Pair] = []
    sets: dict[Hashable, int] = {}
    for record in read_records(path, ("donor", "recipient", "target", "answer"), _OPTIONAL):
        with _located(record):
            donor, recipient = (
                _prompt(record, column, tokenizer, bos, max_length) for column in ("donor", "recipient")
            )
            if len(donor) != len(recipient):
                raise InterpError(
                    f"the donor has {len(donor)} tokens and the recipient {len(recipient)}. "
                    "Reword them to one length, so that positions correspond."
                )
            target, answer = _answers(record, "recipient", ("target", "answer"), tokenizer)
        # The two directions of a pair are one piece of evidence.
        token_set = sets.setdefault(record.values.get("set") or frozenset((donor, recipient)), len(sets))
        pairs.append(Pair(donor, recipient, target, answer, target, donor, _rule(record), token_set))
    return pairs


@contextmanager
def _located(record: Record) -> Iterator[None]:
    try:
        yield
    except InterpError as error:
        raise InterpError(f"{record.place}: {error}") from None


def _rule(record: Record) -> str:
    return record.values.get("rule", "").strip() or POOLED


def _prompt(record: Record, column: str, tokenizer: Tokenizer, bos: bool, max_length: int) -> Ids:
    tokens = encode(tokenizer, record.values[column], bos)
    if len(tokens) > max_length:
        raise InterpError(
            f"the {column} is too long: {len(tokens)} tokens, where the model takes {max_length}. Shorten it."
        )
    return tokens


def _answers(record: Record, prompt_column: str, columns: tuple[str, str], tokenizer: Tokenizer) -> tuple[int, int]:
    first, second = (
        answer_token(record.values[prompt_column], column, record.values[column], tokenizer) for column in columns
    )
    if first == second:
        raise InterpError(f"{' and '.join(columns)} are the same token, so their margin is zero. Change one.")
    return first, second


def answer_token(prompt: str, column: str, answer: str, tokenizer: Tokenizer) -> int:
    before, together = encode(tokenizer, prompt), encode(tokenizer, prompt + answer)
    if together[: len(before)] != before:
        raise InterpError(
            f"{column} {answer!r} merges with the end of the prompt, so it is not a single token after it. "
            "A space between them belongs at the start of the answer."
        )
    added = together[len(before) :]
    if len(added) != 1:
        pieces = [decode(tokenizer, [index]) for index in added]
        raise InterpError(
            f"{column} {answer!r} is not a single token after the prompt: it becomes {pieces}. Choose another."
        )
    if prompt[-1].isalpha() and answer[0].isalpha() and answer.isascii() and f" {answer}" in prompt:
        raise InterpError(
            f"{column} {answer!r} would be joined to the prompt's last word. Write it as {' ' + answer!r}."
        )
    return added[0]
