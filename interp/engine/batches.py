"""Which prompts share a batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.models.inputs import shape_of

T = TypeVar("T")
_STEPS_AN_OCTAVE = 4  # of how many positions are run again. So sharing a batch adds at most a fifth to a prompt's work
_FREE_PADDING = 16  # tokens. Beyond these, the longest prompt of a batch is at most twice the shortest


def alike(prompts: Sequence[Prompt], positions: Sequence[Positions], pads: bool) -> list[list[int]]:
    """The indices of prompts that have equally many `positions`, and one shape unless the engine `pads` them.

    Padded prompts end together, so their first edited positions must lie about equally far from their ends.
    """
    named = [each for each in positions if any(isinstance(place, str) for place in each)]

    def kind(prompt: Prompt, counted: Sequence[Positions]) -> Hashable:
        return len(prompt.continuation), *(len(prompt.resolve(each)) for each in counted)

    groups = grouped(range(len(prompts)), lambda index: (shape_of(prompts[index].tokens), kind(prompts[index], named)))
    if not pads or len(groups) == 1:
        return groups
    merged, shortest = defaultdict[Hashable, list[int]](list), dict[Hashable, int]()
    for group in sorted(groups, key=lambda group: len(prompts[group[0]].sequence)):
        length = len(prompts[group[0]].sequence)
        first = min(
            (at for index in group for each in positions for at in prompts[index].resolve(each)), default=length - 1
        )
        key = kind(prompts[group[0]], positions), round(_STEPS_AN_OCTAVE * math.log2(length - first))
        if length > 2 * shortest.setdefault(key, length) + _FREE_PADDING:
            shortest[key] = length
        merged[key, shortest[key]] += group
    return list(merged.values())


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def in_order(parts: list[Tensor], groups: list[list[int]]) -> Tensor:
    """The rows of `parts`, put back in the order of the indices that `groups` has for them."""
    order = [index for group in groups for index in group]
    if len(parts) == 1 and order == sorted(order):
        return parts[0]
    return torch.cat(parts)[torch.tensor(order).argsort()]


def even_parts(items: list[int], most: int) -> Iterator[list[int]]:
    """Parts of nearly one size, since a small last part would multiply slowly."""
    count = -(-len(items) // most)
    return (items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count))
