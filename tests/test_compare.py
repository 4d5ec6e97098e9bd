"""A comparison is controlled, its statistics are right, and its failures lose nothing."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from scipy import stats as scipy_stats

import interp
from interp import stats
from interp.errors import DivergedError
from interp.models.devices import accelerators
from interp.studies.matched.design import Design, match_entries
from interp.studies.matched.differences import judge_models, score_predictions
from interp.studies.matched.jobs import Place
from interp.studies.matched.search import search_jobs, search_table
from interp.training import loop

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
ROOT = Path(__file__).parents[1]
ABSTRACT = ROOT / "analyses" / "abstract.toml"
SMALL = """
architectures = ["transformer", "dat"]
seeds = 2
steps = 4
model = {n_layers = 1, d_model = 16, n_heads = 4, d_mlp = 96, n_ctx = 32}
validation = {shots = [1], prompts = 8, every = 2}
study = {prompts = 4, pairs = 4, controls = 1}
"""
RULES = "data = {items = 12, new_items = 4, batches = [{shots = 1, prompts = 8}, {shots = 2, prompts = 4}]}\n"


def write(folder, text):
    (folder / "compare.toml").write_text(text)
    return folder / "compare.toml"


@pytest.mark.slow
@pytest.mark.usefixtures("brief_final_test")
def test_the_whole_path_runs_for_a_few_steps(command, tmp_path):
    text = (ROOT / "analyses" / "matched.toml").read_text()
    text = text.replace("[500, 1000, 1500, 2000, 3000]", "[2]")
    text = text.replace("[0.1, 0.2, 0.3]", "[0.1]")
    text = text.replace("prompts = 100", "prompts = 6")
    text = text.replace("= 32\nc", "= 4\nc")
    assert command("compare", write(tmp_path, text), "--seeds", 1, "--steps", 3, "--out", "run")[0] == 0
    result = interp.open_run(tmp_path / "run")
    assert "4 of 4 models never reach the target. Steps to it end at 3." in result.manifest["notes"]
    table = result.table
    assert table.architecture.tolist() == ["transformer", "dat", "gfsa", "role-filler"]
    assert (table.parameters / table.parameters[0] - 1).abs().max() <= 0.02
    assert set(table.steps) == {3}
    assert set(table.tokens) == {48 * 12 + 32 * 18 + 24 * 24}
    for row in table.itertuples():
        assert interp.load(tmp_path / "run/models" / row.architecture / "seed-0").n_parameters == row.parameters
    search = result.tables["comparison_search"]
    assert search[search.chosen].learning_rate.tolist() == table.learning_rate.tolist()
    assert set(search.seed).isdisjoint(table.seed)
    assert set(result.tables["comparison_verdicts"].claim) == set(range(1, 8))
    assert set(result.tables["comparison_mechanisms"].step) == {2, 3}
    predicted = [prediction.measure for prediction in Design.read(tmp_path / "compare.toml").predictions]
    assert result.tables["comparison_predictions"].measure.tolist() == predicted
    # In three steps, no model reaches the target.
    seeds = [0 if measure == "steps_to_target" else 1 for measure in predicted]
    assert result.tables["comparison_predictions"].seeds.tolist() == seeds
    assert list(result.figures) == ["measures", "learning-curves", "thesis", "strengths", "onsets"]
    assert result.figures["thesis"].panels[0].series[0].labels == ["seed 0"]
    for figure in result.figures.values():
        oracles.assert_legible(figure, "double")
    assert set(result.tables["comparison_mechanisms"].place) == {"examples", "query", "final", ""}
    assert result.manifest["verdict_rules"] == 5
    assert "<th>inconclusive<th>not testable<th>pooled estimate" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.slow
def test_architectures_see_the_same_batches_and_workers_change_nothing(tmp_path, monkeypatch):
    seen = {}
    forward = interp.HookedModel.forward

    def recording(model, tokens):
        if torch.is_grad_enabled() and model.device.type == "cpu":
            seen.setdefault(model, []).append(tokens.tolist())
        return forward(model, tokens)

    monkeypatch.setattr(interp.HookedModel, "forward", recording)
    file = write(tmp_path, SMALL + RULES)
    alone = interp.compare(file, device="cpu")
    transformer, dat, other_seed, _ = seen.values()
    assert transformer == dat != other_seed
    pd.testing.assert_frame_equal(interp.compare(file, workers=2, device="cpu").table, alone.table, atol=1e-3)


def test_a_dats_ablations_are_matched_too(tmp_path):
    options = ["relational_share = 1", "symbols = 'position_relative'", "symmetric = true", "attention = 'rca'"]
    variants = "".join(f", {{name = 'v{index}', kind = 'dat', {option}}}" for index, option in enumerate(options))
    design = Design.read(write(tmp_path, SMALL.replace(', "dat"', variants) + RULES))
    entries = match_entries(design, {}, "test")
    assert all(abs(entry.parameters / entries[0].parameters - 1) <= 0.02 for entry in entries)
    assert entries[1].recipe.model["sensory"] == {"n_heads": 0}
    # Forward and backward: 6 a weight, and 12 for each key and unit of width. Each prompt's last token is not read.
    weights = 4 * 16 * 16 + 2 * 16 * 96 + 16 * 19
    lengths = {11: 8, 17: 4}
    expected = sum(count * length * (6 * weights + 12 * length * 16) for length, count in lengths.items())
    assert entries[0].flops_per_token == pytest.approx(expected / (8 * 12 + 4 * 18))


@pytest.mark.slow
@pytest.mark.usefixtures("brief_final_test")
def test_mixtures_of_text_and_rules_report_perplexity(tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path))
    (tmp_path / "a.txt").write_text((ROOT / "docs" / "methods.md").read_text(encoding="utf-8"), encoding="utf-16")
    data = "data = {text = 'a.txt', vocabulary = 400, length = 16, sequences = 4, items = 8, "
    data += "batches = [{shots = 1, prompts = 4}]}\nvary = {rule_share = [0.0, 0.5]}"
    result = interp.compare(write(tmp_path, SMALL + data), seeds=1, steps=8)
    assert result.table.rule_share_seen.tolist() == pytest.approx([0, 0, 0.5, 0.5], abs=0.1)
    assert result.table.perplexity.between(100, 600).all()
    assert set(result.tables["comparison_onsets"].rule_share) == {0, 0.5}
    assert result.figures["measures"].panels[0].x_label == "share of rule tokens"


def test_games_are_drawn_against_the_size_of_the_training_set(tmp_path):
    text = SMALL + "data = {game = 'same', images = 4}\nvary = {examples = [8, 64]}"
    result = interp.compare(write(tmp_path, text), seeds=1, steps=2)
    (panel,) = result.figures["measures"].panels
    assert panel.x_label == "training examples"
    assert list(panel.series[1].x) == [8, 64]
    assert list(panel.series[1].y) == result.table.query("architecture == 'dat'").accuracy.tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("brief_final_test")
def test_a_diverged_seed_is_reported_and_the_others_are_kept(tmp_path, monkeypatch):
    step = loop._step

    def spoil(model, data, optimiser, plan, number):
        if plan.seed == 1 and model.cfg.relational.n_heads and number == 3:
            model.embed.weight.data.fill_(torch.nan)
        return step(model, data, optimiser, plan, number)

    file = write(tmp_path, SMALL + RULES)
    monkeypatch.setattr(loop, "_step", spoil)
    with pytest.raises(DivergedError, match=r"dat, seed 1: The loss became non-finite at step 3.*1 of 4 models"):
        interp.compare(file, out=tmp_path / "run")
    kept = interp.open_run(tmp_path / "run")
    assert kept.table.diverged.tolist() == [False, False, False, True]
    assert set(kept.tables["comparison_differences"].query("measure == 'accuracy'").seeds) == {1}

    trained = set()

    def record_model(model, *others):
        trained.add(model)
        return step(model, *others)

    monkeypatch.setattr(loop, "_step", record_model)
    assert not interp.compare(file, out=tmp_path / "run").table.diverged.any()
    assert len(trained) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("brief_final_test")
def test_a_comparison_goes_on_from_its_kept_tables_alone(tmp_path, monkeypatch):
    file = write(tmp_path, f"{SMALL}{RULES}search = {{learning_rate = [1e-3, 1e-2]}}")
    whole = interp.compare(file, out=tmp_path / "whole", device="cpu")
    step = loop._step
    trained = set()

    def record_seed(model, data, optimiser, plan, number):
        trained.add(plan.seed)
        return step(model, data, optimiser, plan, number)

    shutil.copytree(tmp_path / "whole/kept", tmp_path / "moved/kept", ignore=shutil.ignore_patterns("seed-1"))
    monkeypatch.setattr(loop, "_step", record_seed)
    resumed = interp.compare(file, out=tmp_path / "moved", device="cpu")
    assert trained == {1}
    for name, table in whole.tables.items():
        pd.testing.assert_frame_equal(resumed.tables[name], table)

    trained.clear()
    monkeypatch.setattr("interp.studies.matched.kept.RULES_VERSION", 99)
    (tmp_path / "moved/run.json").unlink()
    for path in (*(tmp_path / "moved").glob("*.csv"), tmp_path / "moved/report.html"):
        path.unlink()
    interp.compare(file, out=tmp_path / "moved", device="cpu")
    assert trained == {0}  # its verdicts are out of date, and its models lost; the search has no verdicts

    shutil.copytree(tmp_path / "whole/kept", tmp_path / "other/kept")
    with pytest.raises(interp.InterpError, match=r"holds a different run \(it differs in steps"):
        interp.compare(file, out=tmp_path / "other", steps=6)


def test_the_search_goes_by_the_mean_of_its_seeds_and_drops_a_rate_that_diverges_on_any(tmp_path):
    design = Design.read(write(tmp_path, f"{SMALL}{RULES}search = {{learning_rate = [1, 2, 3], seeds = 2}}"), steps=99)
    jobs = search_jobs(design, match_entries(design, {}, "test")[:1], Place(tmp_path, "cpu", False))
    assert len({job.place for job in jobs}) == 6
    logs = [
        {"training": pd.DataFrame({"step": [step], "lowest_accuracy": 1, "accuracy": 1})}
        for step in (10, 90, 40, 40, 5)
    ]
    assert search_table(design, jobs, [*logs, "diverged"]).query("chosen").learning_rate.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "sedes", "Unknown key 'sedes'. Did you mean 'seeds'"),
        ("n_layers", "n_layer", "Unknown key 'n_layer'. Did you mean 'n_layers'"),
        ('"dat"', '"gfas"', "Did you mean 'gfsa'"),
        ('"dat"', "{name = 'gfsa', roles = 2}", "roles does not apply to a gfsa"),
        ("d_mlp = 96", "d_mlp = 2", "No MLP width brings dat within 2%"),
        ("d_mlp = 96, ", "", "'d_mlp' is missing"),
        ("seeds = 2", "optimiser = {learning_rate = 1e30}", "non-finite at step"),
        ("seeds = 2", "predictions = [{architecture = 'dat', measure = 'x', is = 'lower', than = 'dat'}]", "'x'"),
    ],
)
def test_a_mistake_gets_a_plain_message(command, tmp_path, old, new, message):
    assert message in command("compare", write(tmp_path, (SMALL + RULES).replace(old, new)))[0]


def test_the_paired_test_is_that_of_summarise_and_its_detectable_effect_has_the_stated_power():
    rng = np.random.default_rng(0)
    differences = rng.normal(0.5, 1, 8)
    test = stats.paired_test(differences)
    summary = interp.summarise(pd.DataFrame({"difference": differences}), "difference").iloc[0]
    for column in ("difference_low", "difference_high", "p"):
        assert test[column] == summary[column]
    trials = rng.normal(test["detectable"], differences.std(ddof=1), (20_000, 8))
    assert (scipy_stats.ttest_1samp(trials, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(0.8, abs=0.01)


def test_predictions_are_scored_on_seeds_in_pairs(tmp_path):
    cases = [("accuracy", "higher", 0), ("accuracy", "lower", 0), ("accuracy", "higher", 0.5)]
    cases += [("steps_to_target", "lower", 0), ("accuracy_new_length", "lower", 0)]
    rows = [
        f"{{architecture='dat', than='transformer', measure='{measure}', is='{way}', by={by}}}"
        for measure, way, by in cases
    ]
    design = Design.read(write(tmp_path, f"{SMALL}{RULES}predictions = [{', '.join(rows)}]"))
    rng = np.random.default_rng(0)
    shared = rng.random(12)  # far larger than the gain, so only pairing can find that
    gains = np.linspace(0.005, 0.015, 12)
    models = pd.DataFrame({"architecture": np.repeat(design.names, 12), "seed": [*range(12)] * 2})
    models = models.assign(accuracy=[*shared, *shared + gains], steps_to_target=rng.random(24), reached_target=True)
    tables = judge_models(design, models.sample(frac=1, random_state=0))
    outcomes = ["met", "contradicted", "too small", "inconclusive", "not measured"]
    assert tables["comparison_predictions"].outcome.tolist() == outcomes
    assert tables["comparison_differences"].query("measure == 'accuracy'").difference.item() == pytest.approx(0.01)


def test_a_planted_difference_decides_predictions_once_there_are_seeds_enough(tmp_path, monkeypatch):
    step = loop._step

    def erase_the_dat(model, *others):
        loss = step(model, *others)
        if model.cfg.relational.n_heads:
            for weight in model.parameters():
                weight.data.zero_()
        return loss

    monkeypatch.setattr(loop, "_step", erase_the_dat)
    monkeypatch.setattr("interp.training.sorting._TEST_SEQUENCES", 100)
    rows = [
        f"{{architecture='dat', than='transformer', measure='accuracy', is='{way}'}}" for way in ("lower", "higher")
    ]
    data = "data = {sort = 3, items = 8, sequences = 16}\noptimiser = {learning_rate = 1e-2, warmup_steps = 1}\n"
    file = write(tmp_path, f"{SMALL}{data}predictions = [{', '.join(rows)}]")

    def outcomes(seeds):
        result = interp.compare(file, seeds=seeds, steps=10, out=tmp_path / "run", overwrite=True, device="cpu")
        assert (result.table.accuracy > 0).tolist() == [True, False] * seeds
        return result.tables["comparison_predictions"].outcome.tolist()

    assert outcomes(1) == ["inconclusive", "inconclusive"]
    assert outcomes(6) == ["met", "contradicted"]


def test_a_prediction_is_met_only_if_the_seeds_show_that_its_bound_holds():
    spread = pd.Series(np.linspace(-1, 1, 10))
    cases = [
        (10 + spread, 5, np.inf),
        (5.1 + spread, 5, np.inf),
        (spread, -2, 2),
        (4 * spread, -2, 2),
        (5 + spread, -2, 2),
    ]
    assert score_predictions(cases).outcome.tolist() == ["met", "inconclusive", "met", "inconclusive", "contradicted"]


@pytest.mark.parametrize(
    "path", [*sorted((ROOT / "analyses").glob("matched*.toml")), ABSTRACT], ids=lambda path: path.stem
)
def test_the_comparison_files_are_valid(path):
    assert Design.read(path).seeds >= 3


@pytest.mark.skipif(not accelerators(), reason="no GPU")
def test_a_gpu_trains_as_the_cpu_does(tmp_path):
    file = write(tmp_path, SMALL.replace('"dat"', '"dat", "gfsa", "role-filler"') + RULES)
    on_gpu = interp.compare(file, seeds=1, device=accelerators()[0]).tables["comparison_training"]
    on_cpu = interp.compare(file, seeds=1, device="cpu").tables["comparison_training"]
    assert on_gpu.loss.to_numpy() == pytest.approx(on_cpu.loss.to_numpy(), abs=1e-3)


def test_steps_to_a_target_that_no_model_reaches_are_not_measured():
    design = SimpleNamespace(
        measures=["steps_to_target"], vary={}, conditions=[{}], names=["a", "b", "c"], predictions=()
    )
    models = pd.DataFrame({"architecture": list("aabbcc"), "seed": [0, 1] * 3, "steps_to_target": [50] * 5 + [30]})
    tables = judge_models(design, models.assign(reached_target=models.steps_to_target < 50))
    assert tables["comparison_differences"].difference.tolist() == pytest.approx([np.nan, -10], nan_ok=True)
    assert tables["comparison_summary"]["mean"].tolist() == pytest.approx([np.nan, np.nan, 40], nan_ok=True)
