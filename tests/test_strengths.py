"""The numbers by which a comparison sets a model's mechanism against its performance."""

import pandas as pd
import pytest

import interp
from interp.data.options import Options
from interp.models.loading.weights import initialised
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.study import run_plan, study_session
from interp.studies.matched.strengths import copying, strengths

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def test_copying_counts_the_heads_that_route_by_the_side_that_they_favour():
    heads = pd.DataFrame(
        [
            ("sensory", 0.9, 2.0),  # copies the right answer
            ("sensory", -0.5, -1.0),  # suppresses the wrong one
            ("sensory", 0.05, 40.0),  # hardly routes
            ("relational", 0.8, -0.5),  # suppresses the right one
        ],
        columns=["stream", "routing", "copying_strength"],
    )
    assert copying(heads.assign(rule="all")) == {"copying": 2.5, "copying_sensory": 3.0, "copying_relational": -0.5}


def test_a_trained_model_has_every_stage_and_an_untrained_one_has_none():
    trained = interp.load("dat-tiny", device="cpu")
    untrained = initialised(trained.cfg, 0, 0.2)
    untrained.tokenizer = trained.tokenizer
    plan = Plan(models=("trained", "untrained"), shots=2, prompts=40, pairs=16, controls=0, unfiltered=True)
    session = study_session(plan, Options(progress=False))
    for name, model in zip(plan.models, (trained, untrained), strict=True):
        session.add(model, name)
    with session.experiments() as experiments:
        tables = run_plan(experiments, plan, [])
        learned, null = (pd.Series(strengths(experiment, plan, tables)) for experiment in experiments)
    stages = ["abstraction", "induction", "retrieval"]
    assert learned[stages].between(0.4, 1.2).all()
    assert learned.copying == pytest.approx(learned.contribution_sensory + learned.contribution_relational, rel=0.3)
    assert null[stages].isna().all()
    assert null.copying == 0
