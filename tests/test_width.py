"""The two-by-two comparison: its models, its verdicts on simulated worlds, and running it a few seeds at a time."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from test_compare import RULES, SMALL, write

import interp
from interp import InterpError, stats
from interp.studies.matched.design import Design, match_entries
from interp.studies.matched.differences import _predictions
from interp.training import lines, loop

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
ANALYSES = Path(__file__).parents[1] / "analyses"
WIDTH = Design.read(ANALYSES / "width.toml")
IS_WIDE = np.array([1, 0, 0, 1])  # in the order of the file's architectures
IS_RELATIONAL = np.array([0, 0, 1, 1])
TWO_BY_TWO = """
architectures = [
    "transformer",
    {name = "narrow", kind = "transformer", sensory_heads = 2, d_mlp = 8},
    {name = "wide", kind = "dat", sensory_heads = 4, d_mlp = 8},
]
seeds = 3
steps = 2
study = false
model = {n_layers = 1, d_model = 16, n_heads = 4, d_mlp = 8, n_ctx = 32}
validation = {shots = [1], prompts = 4, similarity = [0.7], draws = 2}
data = {items = 12, redraw = true, batches = [{shots = 1, prompts = 4}]}
predictions = [
    {architecture = ["transformer", "wide"], measure = "other_at_0.7", is = "same", than = "narrow", within = 0.1},
    {architecture = "wide", measure = "accuracy_new_length_at_0.7", is = "higher", than = "narrow", family = "long"},
]
"""


def test_the_four_models_differ_only_in_their_streams_and_train_as_the_thesis_did():
    thesis = Design.read(ANALYSES / "thesis.toml")
    shared = {"model", "data", "optimiser", "steps", "init_std"}
    assert WIDTH.model_dump(include=shared) == thesis.model_dump(include=shared)
    assert len(set(WIDTH.seed_list) - {*thesis.seed_list, 900, 901}) == 48

    entries = match_entries(WIDTH, {}, "test")
    transformer, narrow, dat, wide = (entry.parameters for entry in entries)
    assert {entry.recipe.model["d_mlp"] for entry in entries} == {128}
    # In each of 3 layers, queries, keys and values gain 32 rows, and the output grows from 32 × 32 to 64 × 64.
    assert transformer - narrow == wide - dat == 3 * (3 * 32 * 64 + 64 * 64 - 32 * 32)
    assert transformer == 104_064  # as in results/thesis


def world(rng, means, deviation=0.085):
    """Simulate 48 seeds of models with these mean accuracies. By default, a paired difference has a spread of 0.12."""
    noise = rng.normal(size=(48, 4))
    accuracies = 0.6 + rng.normal(0, 0.1, (48, 1)) + means + deviation * noise
    table = pd.DataFrame(accuracies, columns=WIDTH.names).rename_axis(index="seed", columns="architecture")
    return table.stack().rename("accuracy_at_0.7").reset_index()


@pytest.mark.parametrize(
    ("means", "primary", "second"),
    [
        (0.1 * IS_WIDE, "met", "met"),
        (-0.1 * IS_RELATIONAL, "no effect", "contradicted"),
        (-0.1 * IS_WIDE, "contradicted", "met"),
        (0.1 * (IS_WIDE == IS_RELATIONAL), "no effect", "met"),  # an interaction, with no main effect
    ],
)
def test_a_clear_world_gets_its_verdicts(means, primary, second):
    models = world(np.random.default_rng(0), means, deviation=0.02)
    table = _predictions(WIDTH, models.sample(frac=1, random_state=0))
    assert table.outcome[:2].tolist() == [primary, second]
    effects = [means @ (2 * factor - 1) / 2 for factor in (IS_WIDE, IS_RELATIONAL)]
    assert table.difference[:2].tolist() == pytest.approx(effects, abs=0.01)
    assert table.outcome[2] == "not measured"


def test_the_main_effects_verdicts_are_those_of_their_intervals():
    design = WIDTH.model_copy(update={"predictions": WIDTH.predictions[:2]})
    rng = np.random.default_rng(0)
    seen = set()
    for effect in np.linspace(0, 0.1, 20):
        primary, second = _predictions(design, world(rng, effect * (IS_WIDE - IS_RELATIONAL))).itertuples()
        verdicts = (primary.outcome == "met", primary.outcome == "no effect", second.outcome == "met")
        are_inside = [row.difference_low > -0.04 and row.difference_high < 0.04 for row in (primary, second)]
        assert verdicts == (primary.difference_low > 0.04, *are_inside)
        seen.update(enumerate(verdicts))
    assert len(seen) == 6  # each verdict was both given and withheld


@pytest.mark.parametrize("skewed", [False, True])
def test_an_effect_at_the_bound_is_seldom_shown_to_be_on_either_side(skewed):
    rng = np.random.default_rng(0)
    shape = (48, 4000)  # [seed, world]
    noise = 1 - rng.exponential(size=shape) if skewed else rng.normal(size=shape)
    low, high = stats.mean(0.04 + 0.085 * noise, np.arange(48)).interval()
    assert (low > 0.04).mean() < 0.04
    assert (high < 0.04).mean() < 0.04


def test_noise_is_not_taken_for_no_effect_and_a_seed_that_lacks_a_model_is_left_out():
    models = world(np.random.default_rng(0), np.zeros(4), deviation=0.5)
    models.loc[0, "accuracy_at_0.7"] = np.nan
    table = _predictions(WIDTH, models)
    assert table.outcome[:2].tolist() == ["inconclusive", "inconclusive"]
    assert table.seeds[:2].tolist() == [47, 47]


def test_holms_correction_stays_within_a_family():
    primary = WIDTH.predictions[0]
    twin = primary.model_copy(update={"family": None})
    design = WIDTH.model_copy(update={"predictions": (twin, primary, twin)})
    table = _predictions(design, world(np.random.default_rng(0), 0.03 * IS_WIDE))
    assert (table.p_holm / table.p).tolist() == pytest.approx([2, 1, 2])
    assert table.family.tolist() == ["", "primary", ""]


def test_an_answer_names_no_item_unless_it_is_one_of_the_prompts(monkeypatch):
    separator, newline = 8, 9
    drawn = lines.fill(("ABA",), torch.tensor([[0, 1, 2, 3]] * 5), separator, newline)
    answers = torch.tensor([2, 3, 0, 5, separator])  # right, the wrong copy, an example's item, and two others
    monkeypatch.setattr(lines, "_final_logits", lambda *_: torch.eye(10)[answers])
    assert lines.score_all(None, drawn)[lines.NAMES_NO_ITEM].tolist() == [0, 0, 0, 1, 1]


@pytest.mark.usefixtures("brief_final_test")
def test_seeds_run_a_few_at_a_time_on_any_machine_and_only_the_last_gives_a_result(tmp_path, monkeypatch):
    file = write(tmp_path, TWO_BY_TWO)
    whole = interp.compare(file, device="cpu")
    with pytest.warns(interp.InterpWarning, match="2 of 3 seeds have run, so there is no result"):
        partial = interp.compare(file, out=tmp_path / "first", stop_after=2, device="cpu")
    assert list(partial.tables) == ["comparison_progress"]
    assert partial.table.has_run.tolist() == [True, True, False]
    assert {path.name for path in (tmp_path / "first").glob("[!.]*")} == {"kept", "models"}

    step = loop._step
    trained = set()

    def record_seed(model, data, optimiser, plan, number):
        trained.add(plan.seed)
        return step(model, data, optimiser, plan, number)

    monkeypatch.setattr(loop, "_step", record_seed)
    shutil.copytree(tmp_path / "first/kept", tmp_path / "second/kept", ignore=shutil.ignore_patterns(".*"))
    resumed = interp.compare(file, out=tmp_path / "second", stop_after=2, device="cpu")
    assert trained == {2}
    assert resumed.manifest["notes"] == whole.manifest["notes"]
    for name, table in whole.tables.items():
        pd.testing.assert_frame_equal(resumed.tables[name], table)
    assert whole.tables["comparison_predictions"].seeds.tolist() == [3, 3]
    assert "comparison_strengths" not in whole.tables
    report = (tmp_path / "second/report.html").read_text("utf-8")
    assert "the mean of transformer and wide is the same as narrow" in report

    with pytest.warns(interp.InterpWarning, match="differs from its file in seeds, so it does not test"):
        interp.compare(file, seeds=1, steps=2, device="cpu")
    with pytest.raises(InterpError, match="stop_after needs out"):
        interp.compare(file, stop_after=1)


def predicting(keys):
    return f"predictions = [{{measure = 'accuracy', than = 'transformer', {keys}}}]"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds = 2", predicting("architecture = 'dat', is = 'same'"), "takes within"),
        ("seeds = 2", predicting("architecture = 'dat', is = 'lower', within = 0.1"), "within can be at most by"),
        ("seeds = 2", predicting("architecture = ['dat', 'transformer'], is = 'lower'"), "transformer with itself"),
        ("seeds = 2", predicting("architecture = ['dat', 'rat'], is = 'lower'"), "names 'rat'"),
        ("seeds = 2", predicting("architecture = [], is = 'lower'"), "at least 1 item"),
        ('"dat"', "{name = 'dat', sensory_heads = 5}", "sensory_heads can be at most model.n_heads"),
        ('"dat"', "{name = 'gfsa', sensory_heads = 2}", "sensory_heads does not apply"),
        ("every = 2", "draws = 5", "draws has no effect without similarity"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, old, new, message):
    with pytest.raises(InterpError, match=message):
        interp.compare(write(tmp_path, (SMALL + RULES).replace(old, new)))
