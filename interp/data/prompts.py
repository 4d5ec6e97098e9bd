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
    """One row of a dataset.

    A prompt that has a donor is also called a pair. Its `wrong` answer is then the target of a patch.
    """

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
        """The input that the model is run on: the prompt, and any continuation."""
        return self.ids + self.continuation if self.continuation else self.tokens

    @property
    def correct_id(self) -> int:
        """The correct token, in an analysis whose answers are single tokens."""
        ((token,),) = self.correct
        return token

    @property
    def wrong_id(self) -> int:
        """The wrong token, in an analysis whose answers are single tokens."""
        ((token,),) = self.wrong
        return token

    @property
    def third_items(self) -> Ids:
        """The positions of the examples' answers, in a prompt that a task drew."""
        return dict(self.named)["third_items"]

    def continued(self, tokens: Ids) -> "Prompt":
        """Return this prompt with more tokens after it, and after its donor and its counterfactual."""
        if not tokens:
            return self
        donor = self.donor.continued(tokens) if self.donor else None
        counterfactual = self.counterfactual.continued(tokens) if self.counterfactual else None
        return replace(self, continuation=tokens, donor=donor, counterfactual=counterfactual)

    def naming(self, name: str, indices: Ids) -> "Prompt":
        """Return this prompt with a further named position, which its donor gets too."""
        donor = self.donor.naming(name, indices) if self.donor else None
        return replace(self, named=(*self.named, (name, indices)), donor=donor)

    def resolve(self, positions: Positions) -> list[int]:
        """Return the positions as indices from 0, in their order. Negative ones count from the prompt's own end."""
        length = len(self.tokens)
        if positions == ("final",):  # by far the commonest, and asked for each prompt of each batch
            return [length - 1]
        end = length + len(self.continuation)
        built_in = {"all": range(end), "final": (length - 1,), "prompt": range(length)}
        names = {**built_in, "continuation": range(length, end), **dict(self.named)}
        indices: list[int] = []
        for place in positions:
            if isinstance(place, int):
                indices.append(in_prompt(place, length))
                continue
            name = place.casefold()
            refusals = dict(self.refusals)
            if name in refusals:
                raise InterpError(refusals[name])
            if name not in names:
                known = [known_name for known_name in names if known_name not in ("prompt", "continuation")]
                raise InterpError(
                    f"No position is named {place!r}.{suggest(name, known)} Give indices, such as 4,10, "
                    f"or {' or '.join(known)}. In your own data, a column at_{place} or span_{place} would name it."
                )
            indices += names[name]
        return indices


def single(token: int) -> Answers:
    """Return one token as the only answer."""
    return ((token,),)


def in_prompt(position: int, length: int) -> int:
    """Return the position as an index from 0, and refuse one that lies outside the prompt."""
    if not -length <= position < length:
        raise InterpError(
            f"Position {position} is out of range for a prompt of {length} tokens. "
            f"Use 0 to {length - 1}, or -1 for the last."
        )
    return position % length


def parse_positions(positions: PositionsLike) -> Positions:
    """Read an index, a name, a list of those, or text such as `4,10`. Each prompt then resolves them for itself."""
    if is_array(positions):
        raise InterpError(
            "An array of positions could be one for each prompt, or one set for all. For the first, give your data a "
            "column at_NAME. For the second, give a list: positions.tolist()."
        )
    places: Any = positions.tolist() if hasattr(positions, "tolist") else positions
    if isinstance(places, str):
        places = places.split(",")
    elif not isinstance(places, Iterable):
        places = [places]
    parsed = [_parse_place(place) for place in places]
    if not parsed or None in parsed:
        raise InterpError(f"{positions!r} names no positions. Give indices, such as 4,10, or final, all or a name.")
    return tuple(place for place in dict.fromkeys(parsed) if place is not None)


def is_array(positions: Any) -> bool:
    """Return whether these are several positions in one row, from torch, NumPy or pandas."""
    return getattr(positions, "ndim", 0) == 1 and len(positions) > 1


def format_positions(positions: Iterable[int | str]) -> str:
    return ",".join(map(str, positions))


def _parse_place(place: object) -> int | str | None:
    """Return an index or a name, or None for what is neither."""
    if isinstance(place, numbers.Integral) and not isinstance(place, bool):
        return int(place)
    if not isinstance(place, str):
        return None
    if re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", place):
        return int(place)
    has_a_letter = re.search(r"[^\W\d]", place)
    return place.strip() if has_a_letter else None
