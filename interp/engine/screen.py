"""From estimates of every variant's effect, finding those that must be measured exactly."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from interp.stats import Array

# A screen distrusts its estimates if they misjudge a group by more than this share of the largest exact effect.
_TOLERATED_MISS = 0.25
_LARGEST_GROUP = 256  # the most variants that are checked together
_PARTS = 4  # into how many a failing group is split
ALWAYS_EXACT = 10
_MOST_LEADERS = 24
_UNDERESTIMATE = 2  # how many times its estimate an effect is allowed to be, short of the check in groups


def leading(sizes: Array) -> np.ndarray:
    """Choose the estimates that a screen makes exact: the ten largest, and those that may be among them in truth."""
    order = largest(sizes, _MOST_LEADERS)
    always_exact = order[:ALWAYS_EXACT]
    cut = abs(sizes[always_exact[-1]]) / _UNDERESTIMATE
    if not cut:
        return always_exact
    return order[np.abs(sizes[order]) >= cut]


def largest(sizes: Array, count: int) -> np.ndarray:
    """Give the indices of the `count` values that are furthest from zero, in order. Ties go to the earlier."""
    sizes = np.abs(sizes)
    cut = np.partition(sizes, -count)[-count] if 0 < count < len(sizes) else -np.inf
    candidates = np.flatnonzero(sizes >= cut)
    order = np.argsort(-sizes[candidates], kind="stable")
    return candidates[order[:count]]


def screen(
    effects: Array,
    leaders: Iterable[int],
    compatible: Sequence[Sequence[int]],
    exact: Callable[[list[list[int]]], Array],
    noise: Array,
    layers: Sequence[int],
) -> np.ndarray:
    """Replace some of the estimates [prompt, variant, metric] with exact effects, and return which.

    A variant on which the model is saturated has no gradient, so the other estimates are checked too. They are run in
    groups, and a group that does not do what its estimates add up to is split, until the culprit is measured alone.
    Within a group, a later layer's edits can hide an earlier one's. So if the estimates prove poor where they can be
    checked, each layer is run apart.

    Args:
        leaders: The variants that are measured alone from the start.
        compatible: The variants, in groups whose edits can be made together.
        exact: Gives the effects [prompt, group, metric] of groups of variants, each made together.
        noise: For each metric, the size of rounding.
        layers: For each variant, the first that it edits.
    """
    is_exact = np.zeros(effects.shape[1], dtype=bool)
    groups = _first_groups(set(map(int, leaders)), compatible)
    estimated_means = effects.mean(0)
    while groups:
        measured = exact(groups)
        alone = [index for index, group in enumerate(groups) if len(group) == 1]
        numbers = [groups[index][0] for index in alone]
        effects[:, numbers] = measured[:, alone]
        is_exact[numbers] = True

        means = effects.mean(0)
        tolerated = np.maximum(_TOLERATED_MISS * np.abs(means[is_exact]).max(0), noise)
        estimates_are_poor = (np.abs(means - estimated_means) > tolerated).any()
        new_leaders = _unmeasured_leaders(means, is_exact)
        next_groups = [[number] for number in sorted(new_leaders)]
        for group, joint_effect in zip(groups, measured.mean(0), strict=True):
            miss = np.abs(joint_effect - means[group].sum(0))
            may_hide_a_layer = estimates_are_poor and len(_by_layer(group, layers)) > 1
            if (miss > tolerated).any() or may_hide_a_layer:
                unmeasured = [number for number in group if number not in new_leaders and not is_exact[number]]
                next_groups += _smaller_groups(unmeasured, layers)
        groups = next_groups
    return is_exact


def _first_groups(leaders: set[int], compatible: Sequence[Sequence[int]]) -> list[list[int]]:
    """Put each leader in a group of its own, and the other variants in as few groups as can hold them."""
    groups = [[number] for number in sorted(leaders)]
    for numbers in compatible:
        others = [number for number in numbers if number not in leaders]
        groups += _split(others, math.ceil(len(others) / _LARGEST_GROUP))
    return groups


def _unmeasured_leaders(means: Array, is_exact: np.ndarray) -> set[int]:
    """Find the variants that lead in `means` [variant, metric] now that estimates which were too large are exact."""
    leaders: set[int] = set()
    for sizes in means.T:
        leaders.update(int(number) for number in largest(sizes, ALWAYS_EXACT) if sizes[number] and not is_exact[number])
    return leaders


def _smaller_groups(numbers: list[int], layers: Sequence[int]) -> list[list[int]]:
    """Split a group by layer if it has several, and otherwise into even parts."""
    by_layer = _by_layer(numbers, layers)
    return by_layer if len(by_layer) > 1 else _split(numbers, _PARTS)


def _by_layer(numbers: list[int], layers: Sequence[int]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for number in numbers:
        groups.setdefault(layers[number], []).append(number)
    return [groups[layer] for layer in sorted(groups)]


def _split(numbers: list[int], count: int) -> list[list[int]]:
    if not numbers:
        return []
    return [part.tolist() for part in np.array_split(numbers, min(count, len(numbers)))]
