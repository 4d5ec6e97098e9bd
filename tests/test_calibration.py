"""Intervals and tests hold on real effects. `benchmarks/calibration.py` measures the same on larger pools."""

import numpy as np
import pools
import pytest
from calibration import cases, rates

from interp.stats import estimates

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.fixture(scope="module")
def real():
    by_kind = {}
    for pool in pools.of_heads("dat-tiny", "retrieval", 300):
        by_kind |= {case.kind: case for case in cases(pool)}
    return by_kind


@pytest.mark.parametrize("kind", ["margin", "share of the full effect", "accuracy", "change in accuracy"])
def test_the_largest_effects_are_covered_and_seldom_have_the_wrong_sign(real, kind):
    measured = rates(real[kind], 32, 200)
    assert measured["coverage"][measured["is_top"]].mean() >= 0.92
    assert measured.get("wrong sign", 0) <= 0.03


def test_students_interval_alone_would_cover_skewed_effects_less_often(real, monkeypatch):
    with_hall = rates(real["kl"], 32, 200)["coverage"]
    monkeypatch.setattr(estimates, "hall_inverse", lambda critical, skewness: critical)
    without = rates(real["kl"], 32, 200)["coverage"]
    assert np.mean(with_hall - without) > 0.03
