"""Drawing a task's prompts and counterfactual pairs, as token ids."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

import numpy as np

from interp import limits
from interp.data.layout import Layout, UnusableDrawError
from interp.data.patterns import Patterns
from interp.data.prompts import POOLED, Prompt
from interp.data.task import Task
from interp.data.vocabulary import Vocabulary
from interp.errors import InterpError, NotApplicableError, require_count
from interp.models.text import Ids, Tokenizer, encode

Stage = Literal["abstraction", "induction", "retrieval"]
STAGES = {"abstraction": "third_items", "induction": "final", "retrieval": "final"}  # and where each is patched
TWINNED = "rule"  # the pairs whose clusters have a twin with other items, which gives fresh donors
SPLITS = ("test", "discovery", "held_out")
_ATTEMPTS = 100
_REMEMBERED = 2048  # draws; a study asks for the same ones in several analyses, and for each of its models

Drawn = TypeVar("Drawn")
# A cluster's prompts, by rule and by whether the query is mirrored.
# If the task has mirrors, the second rule's examples are those of the first rule, mirrored.
Cluster = dict[tuple[str, bool], Prompt]


class Sampler:
    """Draws a task's prompts in clusters. A cluster is the prompts that are made from one draw of items.

    A cluster depends only on the tokenizer, the task, the options and its number. So models that share a tokenizer get
    the same prompts, and a larger run begins with a smaller one's.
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
        self.task = task
        self.shots = shots
        self.rules = tuple(task.rules)
        if not self.rules or POOLED in self.rules:
            raise InterpError(f"A task needs at least one rule, and none named {POOLED!r}.")
        self._tokenizer = tokenizer
        self._seed = seed
        self._vocabulary = Vocabulary(tokenizer, tokens, words)
        if isinstance(task, Patterns) and task.needs_spaced_words(self._vocabulary):
            self.task = task.for_spaced_words()
            self._vocabulary = Vocabulary(tokenizer, tokens, words, spaced=True)
        self._layout = Layout(self.task, tokenizer, self._vocabulary, bos)
        self._drawn: dict[tuple[int, ...], Any] = {}
        self._first = self.cluster(0)

    @property
    def longest(self) -> int:
        """The number of tokens in the first cluster's longest prompt."""
        return max(len(prompt.tokens) for prompt in self._first.values())

    @property
    def has_rivals(self) -> bool:
        """Whether two rules answer the same questions, so that only the examples tell them apart."""
        if len(self.rules) != 2:
            return False
        first, second = (self._first[rule, False] for rule in self.rules)
        return first.correct == second.wrong and len(first.tokens) == len(second.tokens)

    def require_rivals(self, what: str) -> None:
        if not self.has_rivals:
            raise NotApplicableError(
                f"{what} needs two rules that answer the same questions, such as ABBA,ABBB, and the task has "
                f"{', '.join(self.rules)}."
            )

    @property
    def third_items(self) -> Ids:
        """The positions of the examples' answers, in the first prompt."""
        return self._first[self.rules[0], False].third_items

    @cached_property
    def item_ids(self) -> Ids:
        """Return the id of every token that can be an item."""
        if not isinstance(self.task, Patterns):
            raise NotApplicableError("similarity needs a task of patterns, such as ABA,ABB. Only those have items.")
        known = self._tokenizer.get_vocab()
        ids = []
        for word in self.task.pool(self._vocabulary):
            ids.append(known[word] if word in known else encode(self._tokenizer, f"\n{word}")[-1])
        return tuple(ids)

    def require_aligned(self, prompts: Sequence[Prompt]) -> None:
        if any(prompt.third_items != self.third_items for prompt in prompts):
            raise NotApplicableError(
                "The examples' answers stand at different positions in different prompts, so they cannot be named. "
                "Use problems of one length in tokens, or the final position."
            )

    def prompts(self, per_rule: int, split: str = "test") -> list[Prompt]:
        """Return the query of each of the first `per_rule` clusters, under every rule."""
        require_count("prompts", per_rule)
        clusters = (self.cluster(number, split) for number in range(per_rule))
        return [cluster[rule, False] for cluster in clusters for rule in self.rules]

    def pairs(self, stage: str, number: int, split: str, rule: str | None = None) -> tuple[Prompt, Prompt]:
        """Return one cluster's pair, in both directions. The first recipient follows `rule`, by default the first."""
        if stage != "retrieval":
            self.require_rivals(f"The stage {stage}")
        cluster = self.twins(number, split)[0] if stage == TWINNED else self.cluster(number, split)
        first_rule = rule or self.rules[0]
        second_rule = first_rule if stage == "retrieval" else self._rival_of(first_rule)

        def pair(recipient_rule: str, donor_rule: str, mirrored: bool) -> Prompt:
            recipient = cluster[recipient_rule, mirrored]
            donor = cluster[donor_rule, not mirrored]
            counterfactual = donor if stage == "retrieval" else cluster[donor_rule, mirrored]
            return replace(recipient, wrong=counterfactual.correct, donor=donor, counterfactual=counterfactual)

        return pair(first_rule, second_rule, mirrored=False), pair(second_rule, first_rule, mirrored=True)

    def fresh_donors(self, pair: Prompt, split: str) -> tuple[Prompt, Prompt]:
        """Return two donors that share no item with a `TWINNED` pair: one under the other rule, and one under its own.

        The two have the same items and the same answers, so they differ in the rule alone.
        """
        _, twin = self.twins(pair.cluster, split)
        mirrored = pair.rule != self.rules[0]
        return twin[self._rival_of(pair.rule), not mirrored], twin[pair.rule, mirrored]

    def ruleless(self, per_rule: int) -> list[Prompt]:
        """Return prompts whose examples end in an item that stands nowhere else, once with each rule's answer."""
        first_rule = self.rules[0]
        prompts = []
        for number in range(per_rule):
            cluster, twin = self.twins(number)
            tokens = _with_answers_of(cluster[first_rule, False], twin[first_rule, False]).tokens
            prompts += [replace(cluster[rule, False], tokens=tokens) for rule in self.rules]
        return prompts

    def without_rule(self, prompt: Prompt) -> Prompt:
        """Return the prompt with another cluster's answers in its examples."""
        other_cluster = self.cluster(prompt.cluster, "held_out")
        return _with_answers_of(prompt, other_cluster[prompt.rule, False])

    def cluster(self, number: int, split: str = "test") -> Cluster:
        key = (SPLITS.index(split), self.shots, number)
        return self._first_usable(key, lambda rng: self._draw(rng, number)[0])

    def twins(self, number: int, split: str = "test") -> list[Cluster]:
        """Return two clusters of one layout that share no problem. Their prompts also name each role in a line."""

        def draw(rng: np.random.Generator) -> list[Cluster]:
            clusters = self._draw(rng, number, copies=2)
            layouts = {prompt.named for cluster in clusters for prompt in cluster.values()}
            if len(layouts) > 1:
                raise UnusableDrawError("its problems must have one length in tokens.")
            return clusters

        key = (SPLITS.index(split), self.shots, number, 1)
        try:
            return self._first_usable(key, draw)
        except InterpError as error:
            raise NotApplicableError(f"It needs a second prompt with other items for each prompt. {error}") from None

    def _rival_of(self, rule: str) -> str:
        return self.rules[1 - self.rules.index(rule)]

    def _first_usable(self, key: tuple[int, ...], draw: Callable[[np.random.Generator], Drawn]) -> Drawn:
        """Draw until the problems tokenize as intended, from the random stream that the seed and `key` decide."""
        if key in self._drawn:
            return cast(Drawn, self._drawn[key])
        rng = np.random.default_rng([self._seed, *key])
        for _ in range(_ATTEMPTS):
            try:
                drawn = draw(rng)
            except UnusableDrawError as error:
                last_error = error
                continue
            if len(self._drawn) < _REMEMBERED:
                self._drawn[key] = drawn
            return drawn
        raise InterpError(f"No prompt of {self.task!r} suits this tokenizer in {_ATTEMPTS} draws: {last_error}")

    def _draw(self, rng: np.random.Generator, number: int, copies: int = 1) -> list[Cluster]:
        """Draw `copies` clusters. All their problems come from one draw, so that no two are the same."""
        per_cluster = self.shots + 1
        problems = list(self.task.draw(rng, copies * per_cluster, self._vocabulary))
        if problems and self.task.mirror(problems[0]) is None:  # then a second query must be drawn
            per_cluster += 1
            problems = list(self.task.draw(rng, copies * per_cluster, self._vocabulary))
        if len(problems) != copies * per_cluster:
            raise InterpError(f"{self.task!r} drew another number of problems than it was asked for.")
        groups = [problems[start : start + per_cluster] for start in range(0, len(problems), per_cluster)]
        return [self._cluster_of(group, number, with_roles=copies > 1) for group in groups]

    def _cluster_of(self, problems: list[Any], number: int, with_roles: bool) -> Cluster:
        """Make a cluster from a query, then a second query if the task has no mirrors, and then the examples."""
        queries = problems[: -self.shots]
        examples = problems[-self.shots :]
        if len(queries) == 1:
            queries.append(self.task.mirror(queries[0]))
            mirrored_examples = [self.task.mirror(example) for example in examples]
        else:
            mirrored_examples = examples

        cluster = {}
        for index, rule in enumerate(self.rules):
            shown = mirrored_examples if index == 1 else examples
            cluster[rule, False], cluster[rule, True] = self._layout.prompts(shown, queries, rule, number, with_roles)
        for rule in self.rules:
            plain, mirrored = cluster[rule, False], cluster[rule, True]
            if len(plain.tokens) != len(mirrored.tokens) or plain.correct == mirrored.correct:
                raise UnusableDrawError("two queries must have one length and different answers.")
        return cluster


def roles_of(prompt: Prompt, place: str) -> dict[str, str]:
    """Return the name of each role's positions in the `examples` or the `query` of a prompt from `Sampler.twins`."""
    names = [name for name, positions in prompt.named if name.startswith(f"{place}/") and positions]
    return {name.removeprefix(f"{place}/"): name for name in names}


def _with_answers_of(prompt: Prompt, other: Prompt) -> Prompt:
    """Return the prompt with the other's answers in its examples."""
    tokens = list(prompt.ids)
    for here, there in zip(prompt.third_items, other.third_items, strict=True):
        tokens[here] = other.ids[there]
    return replace(prompt, tokens=tuple(tokens))
