"""A long table is kept in few bytes, and says what the ordinary one says."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import interp
from interp.engine.sweep import Swept
from interp.results import compact

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def assert_same_values(tables, expected, tolerance=0):
    assert tables.keys() == expected.keys()
    for name, table in expected.items():
        assert_frame_equal(tables[name].astype(table.dtypes), table, atol=tolerance, rtol=tolerance, obj=name)


def test_a_compact_table_has_the_same_values_in_memory_saved_and_combined(dat, early, tmp_path, monkeypatch):
    prompts = pd.DataFrame({"prompt": ["la^li^", "bo^bu^"], "correct": ["la", "bo"], "wrong": ["li", "bu"]})

    def run(folder):
        options = {"heads": "1.1", "controls": 2, "scale": [0.1, 2], "metric": "probability"}
        result = interp.intervene([dat, early], data=prompts.assign(rule=["=1", "NA"]), out=folder, **options)
        return result.tables, interp.open_run(folder).tables, interp.combine([folder, result]).tables

    ordinary = run(tmp_path / "ordinary" / "run")
    monkeypatch.setattr(compact, "COMPACT_FROM", 0)
    monkeypatch.setattr("interp.results.storage.ROWS_AT_ONCE", 5)
    small = run(tmp_path / "compact" / "run")
    for tables, expected, tolerance in zip(small, ordinary, (0, 1e-6, 1e-6), strict=True):
        rows = tables["interventions_prompts"]
        assert [str(rows[name].dtype) for name in ("model", "rule", "trial")] == ["category", "category", "int32"]
        assert set(rows.scale) == {0.1, 1, 2}
        assert_same_values(tables, expected, tolerance)
    files = list((tmp_path / "ordinary" / "run").glob("*.csv"))
    assert files
    for file in files:
        assert file.read_bytes() == (tmp_path / "compact" / "run" / file.name).read_bytes()


def test_a_study_judges_compact_tables_as_it_does_ordinary_ones(early, monkeypatch):
    options = {"model": early, "shots": 2, "prompts": 30, "pairs": 2, "controls": 2, "unfiltered": True}
    ordinary = interp.study(**options)
    monkeypatch.setattr(compact, "COMPACT_FROM", 500)
    small = interp.study(**options)
    assert small.tables["interventions_prompts"].condition.dtype == "category"
    assert_same_values(small.tables, ordinary.tables)


def test_the_tables_of_an_intervention_take_under_60_bytes_a_row_at_their_peak(dat, monkeypatch):
    def measured(experiment, prompts, variants, measures, **_):
        values = torch.randn(len(prompts), 1 + len(variants), len(measures), generator=torch.Generator().manual_seed(0))
        tracemalloc.start()  # which sees NumPy's memory, and not the engine's
        reads_donors = np.zeros(1 + len(variants), dtype=bool)
        return Swept(prompts, measures, values.double().numpy(), np.full(len(variants), "exact"), reads_donors)

    monkeypatch.setattr("interp.analyses.patching.interventions.sweep", measured)
    monkeypatch.setattr("interp.results.tables.ROWS_AT_ONCE", 10_000)  # as small a part as of a table of full size
    try:
        result = interp.intervene(dat, heads="0.1,0.5,1.1,1.5,2.4", prompts=500, shots=1)
        n_rows = len(result.tables["interventions_prompts"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert n_rows >= compact.COMPACT_FROM
    assert peak < 60 * n_rows
