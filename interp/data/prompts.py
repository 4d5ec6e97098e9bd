"""A prompt, with its answers, its donor and its named positions. A `Dataset` is a list of these."""

import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from interp.errors import InterpError, suggest
from interp.models.inputs import AnyPrompt
from interp.models.text import Ids

POOLED = "all"  # the rule under which all prompts are summarised together

PositionsLike: TypeAlias = str | int | Iterable[str | int]  # as users write them
Positions: TypeAlias = tuple[int | str, ...]  # the same, parsed: indices and names
Answers: TypeAlias = tuple[Ids, ...]  # alternatives, each of one token or several in a row


@dataclass(frozen=True)
class Prompt:
    """A prompt that has a donor is also called a pair. Its `wrong` answer is then the target of a patch."""

    tokens: AnyPrompt
    correct: Answers = ()
    wrong: Answers = ()
    rule: str = POOLED
    cluster: int = 0  # prompts with the same number are not independent evidence
    named: tuple[tuple[str, Ids], ...] = ()  # positions by name
    context: Ids = ()  # the tokens whose prediction counts as copying from the context
    following: str = "\n"  # the text that follows a complete answer
    donor: "Prompt | None" = None  # whose activations a patch takes
    counterfactual: "Prompt | None" = None  # a whole prompt whose answer is the target, where the donor is not one
    row: int = 0  # its place in its dataset
    seed: int = 0  # of the random numbers that edits draw for it
    continuation: Ids = ()  # tokens that are run after the prompt: an answer's first ones, or generated ones
    drawn: bool = False  # by a task, in an order that the seed decides; a user's rows may come in any order
    # For each name that has no positions in this row: the message that refuses it, if it is ever used.
    refusals: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)

    @property
    def ids(self) -> Ids:
        """The tokens, in an analysis that takes language models only."""
        assert isinstance(self.tokens, tuple)
        return self.tokens

    @property
    def sequence(self) -> AnyPrompt:
        """What the model is run on."""
        return self.ids + self.continuation if self.continuation else self.tokens

    @property
    def correct_id(self) -> int:
        """In an analysis whose answers are single tokens, as is `wrong_id`."""
        ((token,),) = self.correct
        return token

    @property
    def wrong_id(self) -> int:
        ((token,),) = self.wrong
        return token

    @property
    def third_items(self) -> Ids:
        """The positions of the examples' answers, in a prompt that a task drew."""
        return dict(self.named)["third_items"]

    def continued(self, tokens: Ids) -> "Prompt":
        """With more tokens after it, and after the prompts that are run beside it."""
        if not tokens:
            return self
        donor, counterfactual = (each and each.continued(tokens) for each in (self.donor, self.counterfactual))
        return replace(self, continuation=tokens, donor=donor, counterfactual=counterfactual)

    def naming(self, name: str, indices: Ids) -> "Prompt":
        """With a further named position, in its donor too."""
        donor = self.donor and self.donor.naming(name, indices)
        return replace(self, named=(*self.named, (name, indices)), donor=donor)

    def resolve(self, positions: Positions) -> list[int]:
        """Indices from 0, in the order given. Negative ones count from the end of the prompt itself."""
        length = len(self.tokens)
        end = length + len(self.continuation)
        names = {"all": range(end), "final": (length - 1,), "continuation": range(length, end), **dict(self.named)}
        indices: list[int] = []
        for place in positions:
            if isinstance(place, int):
                indices.append(in_prompt(place, length))
            elif place.casefold() in dict(self.refusals):
                raise InterpError(dict(self.refusals)[place.casefold()])
            elif place.casefold() in names:
                indices += names[place.casefold()]
            else:
                known = [name for name in names if name != "continuation"]
                raise InterpError(
                    f"No position is named {place!r}.{suggest(place.casefold(), known)} Give indices, such as 4,10, "
                    f"or {' or '.join(known)}. In your own data, a column at_{place} or span_{place} would name it."
                )
        return indices


def single(token: int) -> Answers:
    return ((token,),)


def in_prompt(position: int, length: int) -> int:
    if not -length <= position < length:
        raise InterpError(
            f"Position {position} is out of range for a prompt of {length} tokens. "
            f"Use 0 to {length - 1}, or -1 for the last."
        )
    return position % length


def parse_positions(positions: PositionsLike) -> Positions:
    """From an index, a name, a list of those, or text such as `4,10`. Each prompt then resolves them for itself."""
    given: Any = positions.tolist() if hasattr(positions, "tolist") else positions
    if is_array(positions):
        raise InterpError(
            "An array of positions could be one for each prompt, or one set for all. For the first, give your data a "
            "column at_NAME. For the second, give a list: positions.tolist()."
        )
    if isinstance(given, str):
        given = given.split(",")
    parsed = [_place(each) for each in (given if isinstance(given, Iterable) else [given])]
    if not parsed or None in parsed:
        raise InterpError(f"{positions!r} names no positions. Give indices, such as 4,10, or final, all or a name.")
    return tuple(place for place in dict.fromkeys(parsed) if place is not None)


def is_array(positions: Any) -> bool:
    """Whether these are several positions in one row, from torch, NumPy or pandas."""
    return getattr(positions, "ndim", 0) == 1 and len(positions) > 1


def format_positions(positions: Iterable[int | str]) -> str:
    return ",".join(map(str, positions))


def _place(given: object) -> int | str | None:
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        return int(given)
    if isinstance(given, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", given):
        return int(given)
    return given.strip() if isinstance(given, str) and re.search(r"[^\W\d]", given) else None
