"""Drawing a task's prompts and counterfactual pairs, as token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

import numpy as np

from interp import limits
from interp.data.patterns import Patterns
from interp.data.prompts import POOLED, Prompt, single
from interp.data.task import Task
from interp.data.vocabulary import Vocabulary
from interp.errors import InterpError, NotApplicableError, require_count
from interp.models.text import Ids, Tokenizer, bos_prefix, encode, encode_with_ends, is_word

Stage = Literal["abstraction", "induction", "retrieval"]
STAGES = {"abstraction": "third_items", "induction": "final", "retrieval": "final"}  # and where each is patched
TWINNED = "rule"  # the pairs whose clusters have a twin with other items, which gives fresh donors
SPLITS = ("test", "discovery", "held_out")
_ATTEMPTS = 100
_REMEMBERED = 2048  # draws; a study asks for the same ones in several analyses, and for each of its models

Drawn = TypeVar("Drawn")
Cluster = dict[tuple[str, bool], Prompt]  # each rule's examples, with the query and with its mirror


class _UnusableDrawError(Exception):
    """Another draw may tokenize as intended."""


@dataclass(frozen=True)
class _Piece:
    text: str
    one_token: bool
    role: str = ""  # in its line


class Sampler:
    """A cluster, the prompts made from one draw of items, depends only on tokenizer, task, options and its number.

    So models that share a tokenizer get the same prompts, and a larger run begins with a smaller one's.
    """

    def __init__(
        self,
        task: Task,
        tokenizer: Tokenizer,
        shots: int,
        seed: int,
        bos: bool | None = None,
        tokens: str = "all",
        words: int | None = None,
    ) -> None:
        require_count("shots", shots, most=limits.SHOTS)
        self.task, self.shots, self.rules = task, shots, tuple(task.rules)
        if not self.rules or POOLED in self.rules:
            raise InterpError(f"A task needs at least one rule, and none named {POOLED!r}.")
        self._tokenizer, self._seed, self._vocabulary = tokenizer, seed, Vocabulary(tokenizer, tokens, words)
        self._start: Ids = bos_prefix(tokenizer, bos)
        # Llama 2 and Mistral put a space before a text, which would make the first item another token than its repeat.
        self._lead = [_Piece("\n", False)] if self._vocabulary.marks_start else []
        self._words: dict[int, bool] = {}
        self._drawn: dict[tuple[int, ...], Any] = {}
        self._first = self.cluster(0)

    @property
    def longest(self) -> int:
        return max(len(prompt.tokens) for prompt in self._first.values())

    @property
    def has_rivals(self) -> bool:
        """Whether two rules answer the same questions, so that only the examples tell them apart."""
        prompts = [self._first[rule, False] for rule in self.rules]
        return (
            len(prompts) == 2
            and prompts[0].correct == prompts[1].wrong
            and len(prompts[0].tokens) == len(prompts[1].tokens)
        )

    def require_rivals(self, what: str) -> None:
        if not self.has_rivals:
            raise NotApplicableError(
                f"{what} needs two rules that answer the same questions, such as ABBA,ABBB, and the task has "
                f"{', '.join(self.rules)}."
            )

    @property
    def third_items(self) -> Ids:
        """Where the examples' answers stand, in the first prompt."""
        return self._first[self.rules[0], False].third_items

    @cached_property
    def item_ids(self) -> Ids:
        """Return the id of every token that can be an item."""
        if not isinstance(self.task, Patterns):
            raise NotApplicableError("similarity needs a task of patterns, such as ABA,ABB. Only those have items.")
        known = self._tokenizer.get_vocab()
        items = self.task.pool(self._vocabulary)
        return tuple(known[item] if item in known else encode(self._tokenizer, f"\n{item}")[-1] for item in items)

    def require_aligned(self, prompts: Sequence[Prompt]) -> None:
        if any(prompt.third_items != self.third_items for prompt in prompts):
            raise NotApplicableError(
                "The examples' answers stand at different positions in different prompts, so they cannot be named. "
                "Use problems of one length in tokens, or the final position."
            )

    def prompts(self, per_rule: int, split: str = "test") -> list[Prompt]:
        """Each query under every rule."""
        require_count("prompts", per_rule)
        drawn = (self.cluster(number, split) for number in range(per_rule))
        return [cluster[rule, False] for cluster in drawn for rule in self.rules]

    def pairs(self, stage: str, number: int, split: str, rule: str | None = None) -> tuple[Prompt, Prompt]:
        """One cluster's pair, in both directions. The first recipient follows `rule`, by default the first."""
        if stage != "retrieval":
            self.require_rivals(f"The stage {stage}")
        cluster = self.twins(number, split)[0] if stage == TWINNED else self.cluster(number, split)
        first = rule or self.rules[0]
        second = first if stage == "retrieval" else self.rules[1 - self.rules.index(first)]

        def pair(rule: str, donor_rule: str, mirrored: bool) -> Prompt:
            recipient, donor = cluster[rule, mirrored], cluster[donor_rule, not mirrored]
            counterfactual = donor if stage == "retrieval" else cluster[donor_rule, mirrored]
            return replace(recipient, wrong=counterfactual.correct, donor=donor, counterfactual=counterfactual)

        return pair(first, second, False), pair(second, first, True)

    def fresh_donors(self, pair: Prompt, split: str) -> tuple[Prompt, Prompt]:
        """For a `TWINNED` pair, two donors that share no item with it: one under the other rule, and one under its own.

        The two have the same items and the same answers, so they differ in the rule alone.
        """
        twin, index = self.twins(pair.cluster, split)[1], self.rules.index(pair.rule)
        return twin[self.rules[1 - index], not index], twin[pair.rule, bool(index)]

    def ruleless(self, per_rule: int) -> list[Prompt]:
        """Prompts whose examples end in an item that stands nowhere else, each once with either rule's answer."""
        prompts = []
        for own, twin in map(self.twins, range(per_rule)):
            tokens = _with_answers_of(own[self.rules[0], False], twin[self.rules[0], False]).tokens
            prompts += [replace(own[rule, False], tokens=tokens) for rule in self.rules]
        return prompts

    def without_rule(self, prompt: Prompt) -> Prompt:
        """This prompt, with another cluster's answers in its examples."""
        return _with_answers_of(prompt, self.cluster(prompt.cluster, "held_out")[prompt.rule, False])

    def cluster(self, number: int, split: str = "test") -> Cluster:
        return self._first_usable([SPLITS.index(split), self.shots, number], lambda rng: self._draw(rng, number)[0])

    def twins(self, number: int, split: str = "test") -> list[Cluster]:
        """Two clusters of one layout that share no problem. Their prompts also name each role in a line."""

        def draw(rng: np.random.Generator) -> list[Cluster]:
            both = self._draw(rng, number, copies=2)
            if len({prompt.named for each in both for prompt in each.values()}) > 1:
                raise _UnusableDrawError("its problems must have one length in tokens.")
            return both

        try:
            return self._first_usable([SPLITS.index(split), self.shots, number, 1], draw)
        except InterpError as error:
            raise NotApplicableError(f"It needs a second prompt with other items for each prompt. {error}") from None

    def _first_usable(self, key: list[int], draw: Callable[[np.random.Generator], Drawn]) -> Drawn:
        if tuple(key) in self._drawn:
            return cast(Drawn, self._drawn[tuple(key)])
        rng = np.random.default_rng([self._seed, *key])
        for _ in range(_ATTEMPTS):
            try:
                drawn = draw(rng)
            except _UnusableDrawError as error:
                problem = error
            else:
                return self._drawn.setdefault(tuple(key), drawn) if len(self._drawn) < _REMEMBERED else drawn
        raise InterpError(f"No prompt of {self.task!r} suits this tokenizer in {_ATTEMPTS} draws: {problem}")

    def _draw(self, rng: np.random.Generator, number: int, copies: int = 1) -> list[Cluster]:
        """All their problems come from one draw, so that no two are the same."""
        each = self.shots + 1
        problems = list(self.task.draw(rng, copies * each, self._vocabulary))
        if problems and self.task.mirror(problems[0]) is None:  # then a second query must be drawn
            each += 1
            problems = list(self.task.draw(rng, copies * each, self._vocabulary))
        if len(problems) != copies * each:
            raise InterpError(f"{self.task!r} drew another number of problems than it was asked for.")
        return [self._cluster(problems[at : at + each], number, copies > 1) for at in range(0, len(problems), each)]

    def _cluster(self, problems: list[Any], number: int, with_roles: bool) -> Cluster:
        query, *others = problems[: -self.shots]
        examples = problems[-self.shots :]
        other_query = others[0] if others else self.task.mirror(query)
        mirrors = examples if others else [self.task.mirror(example) for example in examples]
        cluster = {
            (rule, mirrored): self._prompt(
                mirrors if index == 1 else examples, other_query if mirrored else query, rule, number, with_roles
            )
            for index, rule in enumerate(self.rules)
            for mirrored in (False, True)
        }
        for rule in self.rules:
            first, second = cluster[rule, False], cluster[rule, True]
            if len(first.tokens) != len(second.tokens) or first.correct == second.correct:
                raise _UnusableDrawError("two queries must have one length and different answers.")
        return cluster

    def _prompt(self, examples: Sequence[Any], query: Any, rule: str, number: int, with_roles: bool) -> Prompt:
        task, pieces, answers = self.task, list[_Piece](), []
        for example in examples:
            pieces += self._asked_and_answered(example, rule)
            answers.append(len(pieces) - 1)
            rest = _pieces(task.rest(example, rule))
            pieces += [replace(each, role="newline" if each.text == "\n" else "rest") for each in rest]
        question = len(pieces)
        pieces += self._asked_and_answered(query, rule)
        (*tokens, correct), starts = self._encode(pieces)
        wrong = self._encode([*pieces[question:-1], _Piece(task.wrong(query, rule, examples[-1]), True)])[0][-1]
        if wrong == correct:
            raise _UnusableDrawError("the correct and the wrong answer are the same token.")
        context = tuple(token for token in tokens[: starts[question]] if self._is_word(token))
        starts = [len(self._start) + each for each in starts]
        third_items = tuple(starts[index] for index in answers)
        named = {
            "third_items": third_items,
            "newlines": tuple(position + 1 for position in third_items),
            "examples": tuple(range(starts[0], starts[question])),
            "query": tuple(range(starts[question], starts[-2])),
        }
        for index, piece in enumerate(pieces[:-1] if with_roles else ()):
            name = f"{'examples' if index < question else 'query'}/{piece.role}"
            named[name] = (*named.get(name, ()), *range(starts[index], starts[index + 1]))
        following = "".join(piece.text for piece in _pieces(task.rest(query, rule)))[:1]
        return Prompt(
            (*self._start, *tokens),
            single(correct),
            single(wrong),
            rule,
            number,
            tuple(named.items()),
            context,
            following,
            drawn=True,
        )

    def _asked_and_answered(self, problem: Any, rule: str) -> list[_Piece]:
        """A line up to its answer."""
        pieces = [*_pieces(self.task.question(problem, rule)), _Piece(self.task.answer(problem, rule), True)]
        if isinstance(self.task, Patterns):  # items and separators take turns
            roles = [f"{'separator' if index % 2 else 'item'} {index // 2 + 1}" for index in range(len(pieces))]
        else:
            roles = [*["question"] * (len(pieces) - 1), "answer"]
        return [_Piece(piece.text, piece.one_token, role) for piece, role in zip(pieces, roles, strict=True)]

    def _encode(self, pieces: list[_Piece]) -> tuple[Ids, list[int]]:
        """The ids of the joined text, as a user would get them; each piece's first position in them; and their end."""
        pieces = [*self._lead, *pieces]
        text, piece_ends = "", []
        for piece in pieces:
            text += self._vocabulary.as_typed(piece.text, after=text)
            piece_ends.append(len(text))
        ids, token_ends = encode_with_ends(self._tokenizer, text)
        after = {end: position + 1 for position, end in enumerate(token_ends)}
        starts = [0]
        spelled: dict[str, int] = {}
        for piece, end in zip(pieces, piece_ends, strict=True):
            if end not in after or (piece.one_token and after[end] != starts[-1] + 1):
                raise _UnusableDrawError(f"{piece.text!r} merges with its neighbours, or is not a single token.")
            if piece.one_token and spelled.setdefault(piece.text, ids[starts[-1]]) != ids[starts[-1]]:
                raise _UnusableDrawError(f"{piece.text!r} becomes different tokens in different places.")
            starts.append(after[end])
        return ids, starts[len(self._lead) :]

    def _is_word(self, token: int) -> bool:
        if token not in self._words:
            self._words[token] = is_word(self._tokenizer, token)
        return self._words[token]


def roles_of(prompt: Prompt, place: str) -> dict[str, str]:
    """For a prompt of `Sampler.twins`: each role in a line at this place, with the name of its positions."""
    names = [name for name, positions in prompt.named if name.startswith(f"{place}/") and positions]
    return {name.removeprefix(f"{place}/"): name for name in names}


def _with_answers_of(prompt: Prompt, other: Prompt) -> Prompt:
    tokens = list(prompt.ids)
    for here, there in zip(prompt.third_items, other.third_items, strict=True):
        tokens[here] = other.ids[there]
    return replace(prompt, tokens=tuple(tokens))


def _pieces(text: str | Sequence[str]) -> list[_Piece]:
    return [_Piece(text, False)] if isinstance(text, str) else [_Piece(each, True) for each in text]
