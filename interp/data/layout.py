"""Laying a task's problems out as the lines of one prompt, and finding each part of a line among its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp.data.patterns import Patterns
from interp.data.prompts import Prompt, single
from interp.data.task import Task
from interp.data.vocabulary import Vocabulary
from interp.models.text import Ids, Tokenizer, bos_prefix, encode_with_ends, is_word


class UnusableDrawError(Exception):
    """These problems do not tokenize as intended, and another draw may."""


@dataclass(frozen=True)
class _Piece:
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
        self._is_word_by_token: dict[int, bool] = {}

    def prompt(self, examples: Sequence[Any], query: Any, rule: str, cluster: int, with_roles: bool) -> Prompt:
        """Write the solved examples and then the query. `with_roles` also names the positions of each role."""
        pieces: list[_Piece] = []
        answer_pieces = []  # the index of each example's answer
        for example in examples:
            pieces += self._line_to_answer(example, rule)
            answer_pieces.append(len(pieces) - 1)
            pieces += self._rest_of_line(example, rule)
        query_piece = len(pieces)  # the index of the query's first piece
        pieces += self._line_to_answer(query, rule)

        ids, starts = self._encode(pieces)
        tokens, correct = ids[:-1], ids[-1]
        wrong_answer = _Piece(self._task.wrong(query, rule, examples[-1]), one_token=True)
        wrong_line, _ = self._encode([*pieces[query_piece:-1], wrong_answer])
        wrong = wrong_line[-1]
        if wrong == correct:
            raise UnusableDrawError("the correct and the wrong answer are the same token.")

        positions = [len(self._bos) + start for start in starts]
        named = _named_positions(positions, answer_pieces, query_piece)
        if with_roles:
            named |= _role_positions(pieces[:-1], positions, query_piece)
        example_tokens = tokens[: starts[query_piece]]
        after_answer = "".join(piece.text for piece in _pieces(self._task.rest(query, rule)))
        return Prompt(
            self._bos + tokens,
            correct=single(correct),
            wrong=single(wrong),
            rule=rule,
            cluster=cluster,
            named=tuple(named.items()),
            context=tuple(token for token in example_tokens if self._is_word(token)),
            following=after_answer[:1],
            drawn=True,
        )

    def _line_to_answer(self, problem: Any, rule: str) -> list[_Piece]:
        """Return the pieces of a line's question, and then its answer."""
        pieces = _pieces(self._task.question(problem, rule))
        pieces.append(_Piece(self._task.answer(problem, rule), one_token=True))
        if isinstance(self._task, Patterns):
            roles = [self._task.role(index) for index in range(len(pieces))]
        else:
            roles = ["question"] * (len(pieces) - 1) + ["answer"]
        return [_Piece(piece.text, piece.one_token, role) for piece, role in zip(pieces, roles, strict=True)]

    def _rest_of_line(self, problem: Any, rule: str) -> list[_Piece]:
        pieces = _pieces(self._task.rest(problem, rule))
        return [_Piece(piece.text, piece.one_token, "newline" if piece.text == "\n" else "rest") for piece in pieces]

    def _encode(self, pieces: list[_Piece]) -> tuple[Ids, list[int]]:
        """Tokenize the joined text, as a user would.

        Returns:
            Its ids, and the index among them at which each piece starts, followed by the end of the last piece.
        """
        pieces = [*self._lead, *pieces]
        text = ""
        piece_ends = []  # in characters
        for piece in pieces:
            text += self._vocabulary.as_typed(piece.text, after=text)
            piece_ends.append(len(text))
        ids, token_ends = encode_with_ends(self._tokenizer, text)
        tokens_up_to = {end: count for count, end in enumerate(token_ends, 1)}

        starts = [0]
        first_ids: dict[str, int] = {}  # the token that each text became where it first stood
        for piece, end in zip(pieces, piece_ends, strict=True):
            start = starts[-1]
            stop = tokens_up_to.get(end)
            if stop is None or (piece.one_token and stop != start + 1):
                raise UnusableDrawError(f"{piece.text!r} merges with its neighbours, or is not a single token.")
            if piece.one_token and first_ids.setdefault(piece.text, ids[start]) != ids[start]:
                raise UnusableDrawError(f"{piece.text!r} becomes different tokens in different places.")
            starts.append(stop)
        return ids, starts[len(self._lead) :]

    def _is_word(self, token: int) -> bool:
        if token not in self._is_word_by_token:
            self._is_word_by_token[token] = is_word(self._tokenizer, token)
        return self._is_word_by_token[token]


def _pieces(text: str | Sequence[str]) -> list[_Piece]:
    """Return a text as one piece of any length, or a list as pieces of one token each."""
    if isinstance(text, str):
        return [_Piece(text, one_token=False)]
    return [_Piece(token, one_token=True) for token in text]


def _named_positions(starts: list[int], answer_pieces: list[int], query_piece: int) -> dict[str, Ids]:
    """Return the positions that every task's prompt names. `starts` has each piece's first position, and the end."""
    third_items = tuple(starts[index] for index in answer_pieces)
    prompt_end = starts[-2]  # where the query's answer would stand
    return {
        "third_items": third_items,
        "newlines": tuple(position + 1 for position in third_items),
        "examples": tuple(range(starts[0], starts[query_piece])),
        "query": tuple(range(starts[query_piece], prompt_end)),
    }


def _role_positions(pieces: list[_Piece], starts: list[int], query_piece: int) -> dict[str, Ids]:
    """Return the positions of each role, under names such as `examples/item 1` and `query/separator 2`."""
    named: dict[str, Ids] = {}
    for index, piece in enumerate(pieces):
        place = "examples" if index < query_piece else "query"
        name = f"{place}/{piece.role}"
        named[name] = named.get(name, ()) + tuple(range(starts[index], starts[index + 1]))
    return named
