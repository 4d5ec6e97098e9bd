"""Sorting: the source is distinct items, and the target gives each one's place in sorted order."""

import numpy as np
from numpy.typing import NDArray


def draw_sources(rng: np.random.Generator, count: int, length: int, items: int) -> NDArray[np.int64]:
    return rng.random((count, items)).argsort()[:, :length]


def target_of(sources: NDArray[np.int64]) -> NDArray[np.int64]:
    """The answers, after a start token whose id is the length."""
    length = sources.shape[-1]
    return np.concatenate([np.full((*sources.shape[:-1], 1), length), sources.argsort().argsort()], axis=-1)
