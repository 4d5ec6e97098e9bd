"""The identity rules ABA and ABB, after Yang et al. (arXiv 2502.20332)."""

import functools
import re
from dataclasses import dataclass

import numpy as np

from interp.errors import InterpError, require_count
from interp.tasks.prompts import RULES, Pair, Prompt
from interp.text import Ids, Tokenizer, bos_id, decode, encode

STAGES = {"abstraction": "third_items", "induction": "final", "retrieval": "final"}  # and where each is patched
TOKEN_POOLS = ("all", "common", "rare")
SPLITS = ("test", "discovery", "held_out")
_ATTEMPTS = 100


@dataclass(frozen=True)
class _TokenSet:
    """The four prompts that one draw of items gives: two rules' examples, each with the query in both orders."""

    examples: dict[str, Ids]
    queries: tuple[Ids, Ids]
    context: Ids
    number: int

    def prompt(self, rule: str, swapped: bool = False) -> Prompt:
        query = self.queries[swapped]
        correct, wrong = (query[0], query[2]) if rule == "ABA" else (query[2], query[0])
        return Prompt(self.examples[rule] + query, correct, wrong, rule, self.number, self.context)


class IdentityTask:
    """`a^b^a` or `a^b^b` on each of `shots` lines, then the query `x^y^`.

    A token set depends only on the tokenizer, these options and its number, so models that share a tokenizer get
    the same prompts, and a larger run begins with a smaller one's.
    """

    def __init__(
        self, tokenizer: Tokenizer, shots: int, seed: int, bos: bool = False, separator: str = "^", tokens: str = "all"
    ) -> None:
        require_count("shots", shots)
        self.shots, self._tokenizer, self._seed = shots, tokenizer, seed
        self._start: Ids = (bos_id(tokenizer),) if bos else ()
        self._separator, self._newline = _single_token(tokenizer, separator), _single_token(tokenizer, "\n")
        items = [item for item in letter_tokens(tokenizer) if item != self._separator]
        # Byte-pair vocabularies are in order of merging, which follows frequency.
        third = len(items) // 3
        self._items = np.array({"all": items, "common": items[:third], "rare": items[len(items) - third :]}[tokens])
        if len(self._items) < 2 * shots + 2:
            raise InterpError(
                f"{shots} shots need {2 * shots + 2} distinct items, and the vocabulary offers {len(self._items)}. "
                "Use fewer shots."
            )

    @property
    def positions(self) -> dict[str, Ids]:
        thirds = tuple(len(self._start) + 6 * line + 4 for line in range(self.shots))
        return {"final": (-1,), "third_items": thirds, "newlines": tuple(position + 1 for position in thirds)}

    def prompts(self, per_rule: int, split: str = "test") -> list[Prompt]:
        """Each query under both rules."""
        require_count("prompts", per_rule)
        drawn = (self._token_set(number, split) for number in range(per_rule))
        return [token_set.prompt(rule) for token_set in drawn for rule in RULES]

    def pairs(self, stage: str, number: int, split: str, rule: str = "ABA") -> tuple[Pair, Pair]:
        """One token set's pair, in both directions. The first recipient follows `rule`."""
        token_set = self._token_set(number, split)

        def pair(rule: str, swapped: bool) -> Pair:
            donor_rule = rule if stage == "retrieval" else RULES[1 - RULES.index(rule)]
            recipient, donor = token_set.prompt(rule, swapped), token_set.prompt(donor_rule, not swapped)
            swing = donor if stage == "retrieval" else token_set.prompt(donor_rule, swapped)
            return Pair(
                donor.tokens,
                recipient.tokens,
                recipient.wrong,
                recipient.correct,
                donor.correct,
                swing.tokens,
                rule,
                number,
            )

        return pair(rule, False), pair(rule if stage == "retrieval" else RULES[1 - RULES.index(rule)], True)

    def _token_set(self, number: int, split: str) -> _TokenSet:
        rng = np.random.default_rng([self._seed, SPLITS.index(split), self.shots, number])
        for _ in range(_ATTEMPTS):
            x, y, *context = rng.choice(self._items, 2 * self.shots + 2, replace=False).tolist()
            lines = list(zip(context[0::2], context[1::2], strict=True))
            # Swapping the first two items turns a^b^a into b^a^a: the other rule, with the same third items.
            examples = {
                "ABA": self._start + sum((self._line(a, b, a) for a, b in lines), ()),
                "ABB": self._start + sum((self._line(b, a, a) for a, b in lines), ()),
            }
            token_set = _TokenSet(examples, (self._line(x, y, x)[:4], self._line(y, x, y)[:4]), tuple(context), number)
            prompts = (token_set.prompt(rule, swapped) for rule in RULES for swapped in (False, True))
            if all(self._round_trips((*prompt.tokens[len(self._start) :], prompt.correct)) for prompt in prompts):
                return token_set
        raise InterpError(
            f"With the separator {decode(self._tokenizer, [self._separator])!r}, prompts do not tokenize back to "
            "their items, because it merges with them. Choose another separator."
        )

    def _line(self, first: int, second: int, third: int) -> Ids:
        return first, self._separator, second, self._separator, third, self._newline

    def _round_trips(self, ids: Ids) -> bool:
        try:
            return encode(self._tokenizer, decode(self._tokenizer, ids)) == ids
        except InterpError:
            return False


@functools.lru_cache(maxsize=8)
def letter_tokens(tokenizer: Tokenizer) -> list[int]:
    """The ids of tokens made of ASCII letters alone, with no leading space."""
    return sorted(index for token, index in tokenizer.get_vocab().items() if re.fullmatch("[A-Za-z]+", token))


def _single_token(tokenizer: Tokenizer, text: str) -> int:
    ids = encode(tokenizer, text)
    if len(ids) != 1:
        raise InterpError(
            f"The separator {text!r} is {len(ids)} tokens for this model. Choose one that is a single token."
        )
    return ids[0]
