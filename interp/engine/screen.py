"""From estimates of every variant's effect, finding those that must be measured exactly."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from interp.stats import Array

# A screen distrusts its estimates if they misjudge a group by more than this share of the largest exact effect.
_TOLERATED_MISS = 0.25
_GROUP, _PARTS = 256, 4  # the most variants that are checked together, and into how many a failing group is split
ALWAYS_EXACT, _MOST_NEAR = 10, 24
_UNDERESTIMATE = 2  # how many times its estimate an effect is allowed to be, short of the check in groups


def leading(sizes: Array) -> np.ndarray:
    """The estimates that a screen makes exact: the ten largest, and those near enough to be among them in truth."""
    order = largest(sizes, _MOST_NEAR)
    cut = abs(sizes[order[:ALWAYS_EXACT][-1]]) / _UNDERESTIMATE
    return order[np.abs(sizes[order]) >= cut] if cut else order[:ALWAYS_EXACT]


def largest(sizes: Array, count: int) -> np.ndarray:
    """The indices of the `count` values that are furthest from zero, in order. Ties go to the earlier."""
    sizes = np.abs(sizes)
    cut = np.partition(sizes, -count)[-count] if 0 < count < len(sizes) else -np.inf
    reaching = np.flatnonzero(sizes >= cut)
    return reaching[np.argsort(-sizes[reaching], kind="stable")[:count]]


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
        compatible: The variants, in groups whose edits can be made together.
        exact: Gives the effects [prompt, group, metric] of groups of variants, each made together.
        noise: For each metric, the size of rounding.
        layers: For each variant, the first that it edits.
    """
    is_exact, first = np.zeros(effects.shape[1], dtype=bool), set(map(int, leaders))
    rests = [[number for number in group if number not in first] for group in compatible]
    groups = [[number] for number in sorted(first)] + [
        part for rest in rests for part in _split(rest, -(-len(rest) // _GROUP))
    ]
    estimated = effects.mean(0)
    while groups:
        found = exact(groups)
        alone = [index for index, group in enumerate(groups) if len(group) == 1]
        numbers = [groups[index][0] for index in alone]
        effects[:, numbers], is_exact[numbers] = found[:, alone], True
        means = effects.mean(0)
        tolerated = np.maximum(_TOLERATED_MISS * np.abs(means[is_exact]).max(0), noise)
        misses = (np.abs(together - means[group].sum(0)) for together, group in zip(found.mean(0), groups, strict=True))
        poor = (np.abs(means - estimated) > tolerated).any()
        failed = [
            group
            for group, miss in zip(groups, misses, strict=True)
            if (miss > tolerated).any() or (poor and len(_by_layer(group, layers)) > 1)
        ]
        # Estimates that were too large leave others in the lead.
        late = {int(n) for sizes in means.T for n in largest(sizes, ALWAYS_EXACT) if sizes[n] and not is_exact[n]}
        rests = [[number for number in group if number not in late and not is_exact[number]] for group in failed]
        groups = [[number] for number in sorted(late)]
        for rest in rests:
            groups += apart if len(apart := _by_layer(rest, layers)) > 1 else _split(rest, _PARTS)
    return is_exact


def _by_layer(numbers: list[int], layers: Sequence[int]) -> list[list[int]]:
    return [[each for each in numbers if layers[each] == layer] for layer in sorted({layers[each] for each in numbers})]


def _split(numbers: list[int], count: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(numbers, min(count, len(numbers)))] if numbers else []
