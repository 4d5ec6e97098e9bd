"""Items that are made alike, and errors divided by kind, on models whose faults are known."""

import handmade
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.edits import At, Mean
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.studies.identity_rules import study as study_module
from interp.studies.identity_rules.plan import read_plan

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.fixture(scope="module")
def abstract():
    return interp.load("dat-abstract", device="cpu")


def test_items_get_that_cosine_and_keep_their_length_and_nothing_else_moves(abstract):
    before = abstract.fingerprint()
    draws = Experiment.alone(abstract).with_similar_items(0.6, 2).similar
    alike = draws.model(0)
    items = alike.W_E[:64]
    rows = F.normalize(items, dim=-1)
    cosines = (rows @ rows.T)[~torch.eye(64, dtype=torch.bool)]
    assert float(cosines.mean()) == pytest.approx(0.6, abs=0.02)
    assert_close(items.norm(dim=-1), abstract.W_E[:64].norm(dim=-1))
    assert_close(alike.W_E[64:], abstract.W_E[64:])
    assert_close(F.normalize(alike.W_U.T[:64], dim=-1), rows)
    assert abstract.fingerprint() == before
    models = (abstract, alike, draws.model(1), draws.others().model(0))
    assert len({model.fingerprint() for model in models}) == 4


def test_accuracy_by_similarity_is_that_of_those_models(abstract, tmp_path):
    options = {"shots": 4, "prompts": 40}
    result = interp.evaluate(abstract, similarity=[0, 0.9], out=tmp_path, **options)
    plain, alike = result.table.query("rule == 'all'").itertuples()
    assert plain.margin == pytest.approx(interp.evaluate(abstract, **options).table.margin.iloc[-1], abs=1e-4)
    experiment = Experiment.alone(abstract)
    models = [experiment.with_similar_items(0.9, 10).similar.model(direction) for direction in range(10)]
    hits = []
    for prompt in experiment.dataset(**options):
        model = models[prompt.cluster % 10]
        top_token = int(model([prompt.ids])[0, -1].argmax())
        hits.append(top_token == prompt.correct_id)
    assert alike.accuracy == pytest.approx(sum(hits) / len(hits))
    assert alike.accuracy_high < plain.accuracy_low
    assert list(result.figures) == ["by-similarity"]


def test_a_sweep_over_draws_runs_each_prompt_on_its_own_draw_and_takes_its_mean_there(abstract):
    experiment = Experiment.alone(abstract).with_similar_items(0.7, 3)
    prompts = experiment.dataset(2, 6)
    others = experiment.split(prompts).discovery
    swept = sweep(experiment, prompts, [Mean(At("z", 2, 5, "final"))], reference=others.prompts)
    assert swept.trials["set"].tolist() == [0, 0, 1, 1, 2, 2] * 2

    name = "blocks.2.attn.hook_z"
    for prompt, value in zip(prompts, swept.values[:, 1, 0], strict=True):
        model = experiment.similar.model(prompt.cluster % 3)
        of_draw = [other.ids for other in others if other.cluster % 3 == prompt.cluster % 3]
        _, cache = model.run_with_cache(of_draw)
        mean = cache[name][:, -1, 5].mean(0)

        def ablate(z, hook, mean=mean):
            z[:, -1, 5] = mean

        logits = model.run_with_hooks([prompt.ids], fwd_hooks=[(name, ablate)])[0, -1]
        assert value == pytest.approx(float(logits[prompt.correct_id] - logits[prompt.wrong_id]), abs=1e-4)


@pytest.mark.slow
def test_every_claim_of_a_study_has_the_draws_as_its_clusters(monkeypatch):
    findings = []
    judge = study_module.judge

    def recording(judged):
        findings.extend(judged)
        return judge(judged)

    monkeypatch.setattr(study_module, "judge", recording)
    models = ["dat-abstract", "transformer-abstract"]
    result = interp.study(model=models, similarity=0.8, draws=4, shots=2, prompts=120, pairs=24, controls=2)

    tested = [finding for finding in findings if finding.statistics]
    assert {finding.claim for finding in tested} == set(range(1, 8))
    assert max(estimate.clusters.count for finding in tested for estimate in finding.statistics.values()) == 4
    cited = result.tables["routing_errors"].query("rule == 'all' and outcome == 'wrong_copy'").set_index("model").n
    for finding in tested:
        if finding.claim == 4:
            assert next(iter(finding.statistics.values())).trials == cited[finding.subject]
    curve = result.tables["similarity"].query("rule == 'all' and similarity == 0.8")
    judged = result.tables["behaviour"].query("rule == 'all' and shots == 2")
    assert curve.accuracy.tolist() == judged.accuracy.tolist()


def test_a_size_that_the_user_gives_replaces_the_presets_for_every_model():
    usual = read_plan(None, None, {}).plan
    assert [usual.sized_for(name).prompts for name in usual.models] == [200, 2000, 2000]
    small = read_plan(None, None, {"prompts": 10}).plan.sized_for("dat-abstract")
    assert (small.prompts, small.judged_pairs, small.draws) == (10, 100, 50)
    assert read_plan(None, None, {"models": ["dat-abstract"]}).plan.sized_for("dat-abstract").prompts == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"similarity": 1}, "and below 1"),
        ({"similarity": 0.5, "data": ["la^"]}, "no effect"),
        ({"similarity": []}, "empty"),
    ],
)
def test_a_similarity_that_means_nothing_is_refused(dat, options, message):
    with pytest.raises(InterpError, match=message):
        interp.evaluate(dat, **options)


@pytest.mark.slow
def test_workers_make_the_same_items_alike():
    options = {"shots": 2, "prompts": 6, "similarity": 0.8}
    here = interp.evaluate("dat-abstract", **options, workers=None)
    there = interp.evaluate("dat-abstract", **options, workers=1)
    assert there.table.margin.tolist() == pytest.approx(here.table.margin.tolist(), abs=1e-4)


@pytest.mark.usefixtures("brief_final_test")
def test_a_models_test_makes_items_alike(abstract):
    from interp.training.recipe import BUNDLED, Recipe
    from interp.training.sources import open_data

    recipe = Recipe.read(BUNDLED["dat-abstract"])
    validation = recipe.validation.model_copy(update={"similarity": (0, 0.95), "shots": (4,)})
    with torch.no_grad():
        measures = open_data(recipe.model_copy(update={"validation": validation})).test(abstract)
    assert measures["accuracy_at_0"] > 0.9 > 0.5 > measures["accuracy_at_0.95"]
    assert measures["wrong_copy_at_0"] < 0.05


@pytest.mark.parametrize(
    ("fault", "kind"), [("distracting", "routing"), ("mute", "read_out"), ("misleading", "representation")]
)
def test_errors_are_of_the_kind_that_was_planted(fault, kind):
    model = handmade.build(**{fault: range(3)})
    if fault == "misleading":  # or the layer's heads of noise would still carry a trace of the rule
        model.blocks[1].attn.sensory.out.weight.data.unflatten(1, (4, -1))[:, [0, 1, 3]] = 0
    result = interp.rescue(model, shots=handmade.SHOTS, prompts=300, controls=3, top=1)
    row = result.tables["rescue_kinds"].iloc[-1]
    assert row.n > 10
    assert row[kind] > 0.9
    assert row.decoded_when_right > 0.95
    assert row.routing_by_controls < 0.1
    assert "error-kinds" in result.figures
