"""Analyses of several models: labels, training steps, and a checkpoint that cannot be analysed."""

import oracles
import pytest
import torch

import interp
from interp.edits import Zero
from interp.models.config import ModelConfig
from interp.training.recipe import Recipe, find_recipe
from interp.training.train import initial_model

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.fixture
def untrained(tmp_path, brief_final_test):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f"checkpoints = [0, 1]\n{find_recipe('dat-tiny').read_text()}")
    interp.train(recipe, steps=2, out=tmp_path / "run", device="cpu")
    return tmp_path / "run" / "step-0"


def test_step_zero_holds_the_initial_weights(untrained):
    saved = interp.load(untrained, device="cpu")
    later = interp.load(untrained.with_name("step-1"), device="cpu")
    config = ModelConfig(**saved.whole_cfg.model_dump())
    fresh = initial_model(config, Recipe.read(find_recipe("dat-tiny")))
    assert saved.origin.step == 0
    assert saved.fingerprint() == fresh.fingerprint() != later.fingerprint()


def test_a_checkpoint_without_usable_pairs_is_noted_and_the_figure_runs_over_the_rest(untrained, dat, early):
    result = interp.mediate({"start": untrained, "early": early, "end": dat}, stage="retrieval", shots=2, pairs=12)
    steps = {"early": early.origin.step, "end": dat.origin.step}
    assert result.table.groupby("model").step.first().to_dict() == steps
    (note,) = result.manifest["notes"]
    assert note.startswith("start: this model is left out. Too few usable pairs f")
    name, figure = next(iter(result.figures.items()))
    strongest = result.table.loc[result.table.effect.idxmax()]
    (line,) = (series for series in figure.panels[0].series if series.name == f"{strongest.layer}.{strongest['head']}")
    assert name == "over-training"
    assert list(line.x) == list(steps.values())
    assert max(line.y) == strongest.effect
    oracles.assert_legible(figure, "single")


def test_different_models_are_not_drawn_as_one_training_run(dat):
    result = interp.sweep({"DAT": dat, "Transformer": "transformer-tiny"}, [Zero("0.4")], prompts=2)
    assert list(result.figures) == ["sweep"]
    assert [panel.title for panel in result.figures["sweep"].panels] == ["DAT", "Transformer"]


def test_each_mlps_contribution_is_its_output_on_the_margin(dat):
    tables = interp.route(dat, shots=1, prompts=3).tables
    trials = tables["routing_trials"]
    by_layer = tables["routing_mlps"].query("rule == 'all'")
    _, cache = dat.run_with_cache(list(trials.prompt))
    right = dat.W_U[:, [dat.to_single_token(answer) for answer in trials["correct"]]]
    wrong = dat.W_U[:, [dat.to_single_token(answer) for answer in trials["wrong"]]]
    assert len(by_layer) == dat.cfg.n_layers
    for layer, contribution in enumerate(by_layer.contribution):
        written = cache["mlp_out", layer][:, -1]
        centred = written - written.mean(-1, keepdim=True)
        normed = centred / cache["ln_final.hook_scale"][:, -1] * dat.ln_final.weight
        expected = torch.einsum("pd,dp->p", normed, right - wrong).mean().item()
        assert contribution == pytest.approx(expected, abs=1e-3)
