"""Where the truth is known: how often intervals miss, the family-wise test fires, and each claim is supported.

    python -m benchmarks.calibration [intervals] [tests] [claims]

The pools take about 10 minutes to measure, and are kept in runs/calibration.
"""

import pickle
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import pools
from calibration import cases, error_and_power, interval_rates
from real_worlds import real_worlds
from simulated import CASES, support_rate

from interp.stats import tests

KEPT = Path("runs/calibration")
SIZES, STUDIES = (16, 32, 100), 200
BUNDLED = ("dat-tiny", "transformer-tiny", "dat-abstract", "transformer-abstract")
POOLS = [
    *(
        (pools.of_heads, name, edit, 1000)
        for name in BUNDLED
        for edit in ("abstraction", "induction", "retrieval", "zero")
    ),
    (pools.of_heads, "openai-community/gpt2", "induction", 300, 2),
    *((pools.of_shared_donors, name, 100) for name in ("dat-tiny", "dat-abstract")),
    (pools.of_circuits, "dat-tiny", 1000, (10, 20, 40, 80, 160, 320)),
    (pools.of_circuits, "dat-abstract", 500, (20, 40, 80, 160, 320, 640)),
]
tests.FLIPS = 500  # enough to place a p on either side of 0.05


def every_case(number):
    file, (measure, *arguments) = KEPT / f"{number}.pickle", POOLS[number]
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pickle.dumps(measure(*arguments)))
    for pool in pickle.loads(file.read_bytes()):
        yield from (({"pool": pool.name, "kind": c.kind, "size": size}, c) for c in cases(pool) for size in SIZES)


def repeats(key, case):
    """Fewer where each takes longer, and no rate is near its limit."""
    return 100 if case.crossed and key["size"] > 16 else 500 if key["size"] == 16 else 250


def of_intervals(number):
    return [key | interval_rates(case, key["size"], repeats(key, case)) for key, case in every_case(number)]


def of_tests(number):
    return [
        key | {"test": name} | error_and_power(case, key["size"], repeats(key, case), by_t, two_sided=by_t)
        for key, case in every_case(number)
        if case.kind in ("effect", "effect, one row a cluster", "shared donors", "change in accuracy")
        for name, by_t in (("t, two-sided", True), ("mean, one-sided", False))
    ]


def over_pools(function):
    with ProcessPoolExecutor(2) as workers:
        return pd.DataFrame([row for rows in workers.map(function, range(len(POOLS))) for row in rows])


def report_intervals():
    table = over_pools(of_intervals)

    def joined(summary):
        return lambda parts: summary(np.concatenate(list(parts)))

    summaries = {"misses, 19 in 20": "max", "misses, worst": "max", "given, well-behaved": joined(np.mean)}
    grouped = table.groupby(["kind", "size"], sort=False)
    summary = grouped.agg(summaries | {"width": joined(np.median), "given": "mean", "missed": "mean"})
    summary["width, 3 in 4"] = grouped.width.agg(joined(lambda widths: np.quantile(widths, 0.75)))
    print(summary.assign(**{"missed, if given": summary.pop("missed") / summary.given}).round(3).to_string())
    effects = table[table.kind == "effect"]
    effects = effects.assign(gpt2=effects.pool.str.contains("gpt2"), metric=effects.pool.str.split().str[-1])
    print(effects.pivot_table("given", ["gpt2", "metric"], "size").round(2).to_string())
    over = table[(table["misses, 19 in 20"] > 0.1) | (table["misses, worst"] > 0.2)]
    print(f"Over a limit, {len(over)} of {len(table)}:", over.iloc[:, :5].to_string(), sep="\n")


def report_tests():
    table = over_pools(of_tests)
    summary = table.groupby(["kind", "test", "size"], sort=False).agg(worst=("error", "max"), mean=("error", "mean"))
    margins = table[table.pool.str.endswith("margin")].groupby(["kind", "test", "size"], sort=False)
    print(summary.join(margins[["power", "power of plain flips"]].mean()).round(3).to_string())
    print(f"Over the limit, of {len(table)}:", table[table.error > 0.08].to_string(), sep="\n")


def report_claims():
    for (claim, true, world), draw in (CASES | real_worlds(1000)).items():
        print(f"Claim {claim} is {str(true).lower()} ({world}): supported {support_rate(draw, STUDIES):.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ("intervals", "tests", "claims"):
        {"intervals": report_intervals, "tests": report_tests, "claims": report_claims}[part]()
