"""The cells of a study's robustness grid, when the items are made alike."""

import pandas as pd
import pytest

import interp
from interp.engine.experiment import Experiment
from interp.studies.identity_rules import study
from interp.studies.identity_rules.plan import Plan


@pytest.mark.parametrize("main_tokens", ["all", "common"])
def test_a_cell_with_other_tokens_still_has_similar_items(monkeypatch, main_tokens):
    model = interp.load("dat-abstract", device="cpu")
    main = Experiment.alone(model).varied(tokens=main_tokens).with_similar_items(0.7, 3)
    plan = Plan(models=(main.name,), shots=1, prompts=4, pairs=4, controls=0)
    studied = []

    def record(experiments, *_):
        studied.extend(experiments)
        return {name: pd.DataFrame() for name in ("verdicts", "behaviour", "mediation")}

    monkeypatch.setattr(study, "run_plan", record)
    study._run_cell([main], plan, [], {"tokens": "rare"}, {})

    (cell,) = studied
    assert set(cell.sampler(1).item_ids) <= set(cell.similar.ids)
    assert (cell.similar.similarity, cell.similar.count) == (0.7, 3)
