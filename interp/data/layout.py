"""Laying a task's problems out as the lines of one prompt, and finding each part of a line among its tokens."""

import functools
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from interp.data.patterns import Patterns
from interp.data.prompts import Prompt, single
from interp.data.task import Task
from interp.data.vocabulary import Vocabulary
from interp.models.text import Ids, Tokenizer, bos_prefix, encode_with_ends, is_word


class UnusableDrawError(Exception):
    """These problems do not tokenize as intended, and another draw may."""


class _Piece(NamedTuple):
    """A part of a line, which must end where a token ends."""

    text: str
    one_token: bool
    role: str = ""  # in its line


class Layout:
    """Writes one task's prompts for one tokenizer."""

    def __init__(self, task: Task, tokenizer: Tokenizer, vocabulary: Vocabulary, bos: bool | None) -> None:
        self._task = task
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._bos: Ids = bos_prefix(tokenizer, bos)
        # Llama 2 and Mistral put a space before a text, which would make the first item another token than its repeat.
        self._lead = [_Piece("\n", one_token=False)] if vocabulary.marks_start else []
        self._is_word = functools.cache(functools.partial(is_word, tokenizer))
        self._roles_by_length: dict[int, list[str]] = {}

    def prompts(
        self, examples: Sequence[Any], queries: Sequence[Any], rule: str, cluster: int, with_roles: bool
    ) -> list[Prompt]:
        """Write each query after the same solved examples. `with_roles` also names the positions of each role."""
        solved: list[_Piece] = []
        answer_pieces = []  # the index of each example's answer
        for example in examples:
            solved += self._line_to_answer(example, rule)
            answer_pieces.append(len(solved) - 1)
            solved += self._rest_of_line(example, rule)
        query_piece = len(solved)  # the index of a query's first piece

        prompts = []
        for query in queries:
            line = self._line_to_answer(query, rule)
            ids, starts = self._encode([*solved, *line])
            wrong_answer = _Piece(self._task.wrong(query, rule, examples[-1]), one_token=True)
            wrong_ids, _ = self._encode([*line[:-1], wrong_answer])
            if wrong_ids[-1] == ids[-1]:
                raise UnusableDrawError("the correct and the wrong answer are the same token.")
            positions = tuple(len(self._bos) + start for start in starts)
            named = _named_positions(positions, answer_pieces, query_piece)
            if with_roles:
                roles = tuple(piece.role for piece in [*solved, *line[:-1]])
                named |= _role_positions(roles, positions, query_piece)
            after_answer = "".join(self._task.rest(query, rule))
            prompt = Prompt(
                self._bos + ids[:-1],
                correct=single(ids[-1]),
                wrong=single(wrong_ids[-1]),
                rule=rule,
                cluster=cluster,
                named=tuple(named.items()),
                context=tuple(filter(self._is_word, ids[: starts[query_piece]])),
                following=after_answer[:1],
                drawn=True,
            )
            prompts.append(prompt)
        return prompts

    def _line_to_answer(self, problem: Any, rule: str) -> list[_Piece]:
        """Return the pieces of a line's question, and then its answer."""
        texts, one_token = _split(self._task.question(problem, rule))
        *question_roles, answer_role = self._roles(len(texts))
        pieces = [_Piece(text, one_token, role) for text, role in zip(texts, question_roles, strict=True)]
        return [*pieces, _Piece(self._task.answer(problem, rule), True, answer_role)]

    def _roles(self, n_pieces: int) -> list[str]:
        """Name the roles in a question of so many pieces, and then that of its answer."""
        if n_pieces not in self._roles_by_length:
            roles = ["question"] * n_pieces + ["answer"]
            if isinstance(self._task, Patterns):
                roles = [self._task.role(index) for index in range(n_pieces + 1)]
            self._roles_by_length[n_pieces] = roles
        return self._roles_by_length[n_pieces]

    def _rest_of_line(self, problem: Any, rule: str) -> list[_Piece]:
        texts, one_token = _split(self._task.rest(problem, rule))
        return [_Piece(text, one_token, "newline" if text == "\n" else "rest") for text in texts]

    def _encode(self, pieces: list[_Piece]) -> tuple[Ids, list[int]]:
        """Tokenize the joined text, as a user would.

        Returns:
            Its ids, and the index among them at which each piece starts, followed by the end of the last piece.
        """
        pieces = [*self._lead, *pieces]
        typed = self._vocabulary.as_typed_in_turn([piece.text for piece in pieces])
        ids, token_ends = encode_with_ends(self._tokenizer, "".join(typed))
        starts = _starts(pieces, accumulate(map(len, typed)), ids, token_ends)
        return ids, starts[len(self._lead) :]


def _split(text: str | Sequence[str]) -> tuple[Sequence[str], bool]:
    """Return a text as one piece of any length, or a list as pieces of one token each, and say which it was."""
    return ([text], False) if isinstance(text, str) else (text, True)


def _starts(pieces: list[_Piece], piece_ends: Iterable[int], ids: Ids, token_ends: list[int]) -> list[int]:
    """Find each piece's first token, and the end of the last piece. The ends that are given count characters."""
    tokens_up_to = {end: count for count, end in enumerate(token_ends, 1)}
    starts = [0]
    first_ids: dict[str, int] = {}  # the token that each text became where it first stood
    for (text, one_token, _), end in zip(pieces, piece_ends, strict=True):
        start = starts[-1]
        stop = tokens_up_to.get(end)
        if stop is None or (one_token and stop != start + 1):
            raise UnusableDrawError(f"{text!r} merges with its neighbours, or is not a single token.")
        if one_token and first_ids.setdefault(text, ids[start]) != ids[start]:
            raise UnusableDrawError(f"{text!r} becomes different tokens in different places.")
        starts.append(stop)
    return starts


def _named_positions(starts: Ids, answer_pieces: list[int], query_piece: int) -> dict[str, Ids]:
    """Return the positions that every task's prompt names. `starts` has each piece's first position, and the end."""
    third_items = tuple(starts[index] for index in answer_pieces)
    prompt_end = starts[-2]  # where the query's answer would stand
    return {
        "third_items": third_items,
        "newlines": tuple(position + 1 for position in third_items),
        "examples": tuple(range(starts[0], starts[query_piece])),
        "query": tuple(range(starts[query_piece], prompt_end)),
    }


@functools.lru_cache(maxsize=64)  # most tasks have one layout
def _role_positions(roles: tuple[str, ...], starts: Ids, query_piece: int) -> dict[str, Ids]:
    """Return the positions of each role, under names such as `examples/item 1` and `query/separator 2`."""
    named: dict[str, Ids] = {}
    for index, role in enumerate(roles):
        place = "examples" if index < query_piece else "query"
        name = f"{place}/{role}"
        named[name] = named.get(name, ()) + tuple(range(starts[index], starts[index + 1]))
    return named
