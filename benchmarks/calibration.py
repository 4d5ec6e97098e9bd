"""Where the truth is known: how often intervals cover it, how often tests err, and how often each claim is supported.

    python -m benchmarks.calibration [intervals] [claims]

The pools take about 10 minutes to measure, and are kept in runs/calibration.
"""

import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import pools
from calibration import cases, familywise_error, is_tested, rates
from real_worlds import real_worlds
from simulated import CASES, support_rate

from analyses.pairs import indirect_objects

KEPT = Path("runs/calibration")
SIZES = (16, 32, 100)  # clusters in a study
STUDIES = 400
STUDIES_WITH_SHARED_DONORS = 100  # each has the square of its size in rows
STUDIES_OF_A_CLAIM = 200
GPT2 = "openai-community/gpt2"
BUNDLED = ("dat-tiny", "transformer-tiny", "dat-abstract", "transformer-abstract")
EDITS = ("abstraction", "induction", "retrieval", "zero")
POOLS = [
    *((pools.of_heads, name, edit, 1000) for name in BUNDLED for edit in EDITS),
    (pools.of_heads, GPT2, "induction", 300, 2),
    (pools.of_table, GPT2, indirect_objects(400, pools.SEED)),
    *((pools.of_shared_donors, name, 100) for name in ("dat-tiny", "dat-abstract")),
    (pools.of_circuits, "dat-tiny", 1000, (10, 20, 40, 80, 160, 320)),
    (pools.of_circuits, "dat-abstract", 500, (20, 40, 80, 160, 320, 640)),
]


def every_case():
    for number, (measure, *arguments) in enumerate(POOLS):
        file = KEPT / f"{number}.pickle"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(measure(*arguments)))
        for pool in pickle.loads(file.read_bytes()):
            for case in cases(pool):
                yield pool.name, case


def report_intervals():
    by_head = []
    by_pool = []
    for pool, case in every_case():
        studies = STUDIES_WITH_SHARED_DONORS if case.crossed else STUDIES
        for size in SIZES:
            labels = {"kind": case.kind, "size": size, "pool": pool}
            measured = rates(case, size, studies)
            errors = {"wrong sign": measured.pop("wrong sign", np.nan)}
            if is_tested(case) and case.measure.baseline_hits is None:  # a change in hits cannot be moved to zero
                errors["centred"] = familywise_error(case, size, studies)
            by_head.append(pd.DataFrame(labels | measured))
            by_pool.append(labels | errors)
    table = summary(pd.concat(by_head), pd.DataFrame(by_pool))
    print(table.round(3).to_string())


def summary(heads, errors):
    keys = ["kind", "size"]
    of_all = heads.groupby(keys, sort=False)
    of_top = heads[heads.is_top].groupby(keys, sort=False)
    of_pools = errors.groupby(keys, sort=False)
    columns = {
        "heads": of_all.size(),
        "coverage, median": of_all.coverage.median(),
        "5th percentile": of_all.coverage.quantile(0.05),
        "top tenth": of_top.coverage.mean(),
        "power, top tenth": of_top.power.mean(),
        "overstated": of_all.overstated.mean(),
        "no interval": of_all["no interval"].mean(),
        "wrong sign, worst pool": of_pools["wrong sign"].max(),
        "centred, mean": of_pools.centred.mean(),
        "centred, worst pool": of_pools.centred.max(),
    }
    return pd.DataFrame(columns)


def report_claims():
    worlds = CASES | real_worlds(1000)
    for (claim, is_true, description), world in worlds.items():
        rate = support_rate(world, STUDIES_OF_A_CLAIM)
        print(f"Claim {claim} is {str(is_true).lower()} ({description}): supported {rate:.1%}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    reports = {"intervals": report_intervals, "claims": report_claims}
    for part in sys.argv[1:] or reports:
        reports[part]()
