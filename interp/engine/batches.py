"""Which prompts share a batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.models.inputs import shape_of

T = TypeVar("T")
_STEPS_AN_OCTAVE = 4  # of how many positions are run again. So sharing a batch adds at most a fifth to a prompt's work
_FREE_PADDING = 16  # tokens. Beyond these, the longest prompt of a batch is at most twice the shortest


def alike(prompts: Sequence[Prompt], positions: Sequence[Positions], pads: bool) -> list[list[int]]:
    """Group the indices of prompts that have equally many `positions`, and one shape unless the engine `pads` them."""
    # An index always means one position. Only a name can stand for more in one prompt than in another.
    named = [places for places in positions if any(isinstance(place, str) for place in places)]

    def shape_and_counts(index: int) -> Hashable:
        return shape_of(prompts[index].tokens), _position_counts(prompts[index], named)

    groups = grouped(range(len(prompts)), shape_and_counts)
    if not pads or len(groups) == 1:
        return groups
    return _merge_lengths(prompts, positions, groups)


def _merge_lengths(
    prompts: Sequence[Prompt], positions: Sequence[Positions], groups: list[list[int]]
) -> list[list[int]]:
    """Merge groups of one length each, where the padding would cost little. A merged group has its longest last.

    Padded prompts end together, so their first edited positions must lie about equally far from their ends.
    """

    def length_of(group: list[int]) -> int:
        return len(prompts[group[0]].sequence)

    merged: dict[Hashable, list[int]] = defaultdict(list)
    shortest: dict[Hashable, int] = {}  # for each kind of prompt, the shortest length in the group that is being filled
    for group in sorted(groups, key=length_of):
        length = length_of(group)
        resolved = (prompts[index].resolve(places) for index in group for places in positions)
        first_edited = min(chain.from_iterable(resolved), default=length - 1)
        distance_from_end = round(_STEPS_AN_OCTAVE * math.log2(length - first_edited))
        kind = _position_counts(prompts[group[0]], positions), distance_from_end
        if kind not in shortest or length > 2 * shortest[kind] + _FREE_PADDING:
            shortest[kind] = length
        merged[kind, shortest[kind]] += group
    return list(merged.values())


def _position_counts(prompt: Prompt, positions: Sequence[Positions]) -> tuple[int, ...]:
    """Count the tokens that follow the prompt, and then the tokens that each set of positions stands for."""
    counts = [len(prompt.resolve(places)) for places in positions]
    return len(prompt.continuation), *counts


def grouped(members: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the members that have equal keys, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return list(groups.values())


def in_order(parts: list[Tensor], groups: list[list[int]]) -> Tensor:
    """Join the rows of `parts`, and put them back in the order of the indices that `groups` has for them."""
    order = list(chain.from_iterable(groups))
    if len(parts) == 1 and order == sorted(order):
        return parts[0]
    return torch.cat(parts)[torch.tensor(order).argsort()]


def even_parts(indices: list[int], most: int) -> Iterator[list[int]]:
    """Split the indices into parts of nearly one size, since a small last part would multiply slowly."""
    n_parts = math.ceil(len(indices) / most)
    for part in range(n_parts):
        start = len(indices) * part // n_parts
        stop = len(indices) * (part + 1) // n_parts
        yield indices[start:stop]
