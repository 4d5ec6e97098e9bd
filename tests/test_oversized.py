"""Training that cannot fit is refused before anything is made, and text alone is trained without identity rules."""

import shutil
from pathlib import Path

import pytest
import torch

import interp
from interp import InterpError
from interp.engine import memory
from interp.models.config import ModelConfig
from interp.training import sizes
from interp.training.recipe import Recipe
from interp.training.sources import open_data
from interp.training.train import initial_model

pytestmark = [pytest.mark.filterwarnings("ignore::interp.InterpWarning"), pytest.mark.usefixtures("brief_final_test")]
MODEL = {"n_layers": 2, "d_model": 16, "d_mlp": 32, "sensory": "{n_heads = 2}"}
RULES = "{items = 32, batches = [{shots = 2, prompts = 8}]}"
TEXT = '{text = "text.txt", vocabulary = 600, length = 64, sequences = 2}'
DUAL = {"relational": "{n_heads = 2, n_relations = 4}", "symbols": "{size = 8}"}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path / "cache"))
    shutil.copy(Path(__file__).parents[1] / "docs/methods.md", tmp_path / "text.txt")

    def write(data, more="", **model):
        keys = ", ".join(f"{key} = {value}" for key, value in (MODEL | model).items())
        (tmp_path / "recipe.toml").write_text(f"steps = 2\nmodel = {{{keys}}}\ndata = {data}\n{more}")
        return tmp_path / "recipe.toml"

    return write


@pytest.fixture
def four_gigabytes(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 4 * memory.GIB)


def forbid(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(name, lambda *_, name=name, **__: pytest.fail(f"{name} was reached."))


@pytest.mark.usefixtures("four_gigabytes")
@pytest.mark.parametrize(
    ("data", "more", "model", "advice"),
    [
        (RULES, "", {"d_model": 16384, "n_ctx": 99}, "Make the model smaller"),
        (TEXT, "", {"d_model": 16384}, "Make the model smaller"),
        (RULES.replace("prompts = 8", "prompts = 1000000"), "", {"n_ctx": 99}, "smaller batches"),
        (TEXT.replace("sequences = 2", "sequences = 1000000"), "", {}, "smaller batches"),
        (TEXT.replace("length = 64", "length = 1000000"), "", DUAL | {"n_layers": 8}, "smaller batches"),
        (RULES.replace("32", "100000"), "", {"n_ctx": 99}, "Lower data.items"),
        ("{game = 'same'}", "validation = {prompts = 1000000}", {}, "validation.prompts"),
        ("{sort = 3, items = 1000000, sequences = 1000}", "", {}, "Lower data.items"),
    ],
)
def test_an_oversized_recipe_is_refused_before_its_data_or_model_is_made(
    data, more, model, advice, recipe, tmp_path, monkeypatch
):
    made = ("RuleData", "Mixture", "TextAlone", "GameData", "SortData")
    forbid(monkeypatch, "interp.training.train.initialised", *(f"interp.training.sources.{name}" for name in made))
    with pytest.raises(InterpError, match=f"needs at least .* GB of memory, and 4.0 GB is free.*{advice}"):
        interp.train(recipe(data, more, **model), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("data", "model"),
    [
        (RULES, {"n_ctx": 99}),
        (TEXT, {}),
        (TEXT.replace("64", "512"), DUAL),
        ("{game = 'same', examples = 4}", {}),
        ("{sort = 4}", {}),
    ],
)
def test_the_estimate_is_a_close_lower_bound_of_what_torch_keeps(data, model, recipe):
    plan = Recipe.read(recipe(data, "validation = {prompts = 2}", **model))
    batches = open_data(plan, plan.mentions_rules)
    cfg = ModelConfig.parse(batches.complete(plan.model), "test")
    trained = initial_model(cfg, plan)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = batches.loss(trained)
    assert loss.requires_grad
    for parameter in trained.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    (batch,) = sizes.batch_shapes(plan, cfg)
    assert 0.2 < sizes.values_kept(cfg, batch) * sizes.FLOAT / sum(kept.values()) <= 1


def test_a_model_that_the_disk_cannot_hold_is_refused_before_training(recipe, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    forbid(monkeypatch, "interp.training.train.open_data")
    with pytest.raises(InterpError, match="MB free"):
        interp.train(recipe(RULES, n_ctx=99), out=tmp_path / "out")


def test_an_allocation_that_fails_all_the_same_is_explained(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.training.train.initialised", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InterpError, match="Training ran out of memory"):
        interp.train(recipe(RULES, n_ctx=99), out=tmp_path / "out")


@pytest.mark.usefixtures("four_gigabytes")
def test_an_oversized_dictionary_is_refused_before_any_prompt_is_drawn(dat, monkeypatch):
    pytest.importorskip("sae_lens")
    forbid(monkeypatch, "interp.engine.experiment.Experiment.dataset")
    with pytest.raises(InterpError, match=r"1,000,000 features of width 64 needs at least .* Lower size"):
        interp.train_features(dat, "resid_post:1", size=10**6)
    with pytest.raises(InterpError, match="of width 16 needs"):
        interp.train_features(dat, interp.edits.At("z", 1, [1, 4]), size=10**6)


def test_a_dictionarys_batches_are_drawn_as_they_are_needed(dat, monkeypatch):
    pytest.importorskip("sae_lens")
    drawn = []
    randint = torch.randint

    def counted(high, shape, **options):
        drawn.append(torch.Size(shape).numel())
        assert drawn[-1] <= 512
        if len(drawn) >= 3:
            raise ZeroDivisionError  # ends the training, which would take a million steps
        return randint(high, shape, **options)

    monkeypatch.setattr(torch, "randint", counted)
    with pytest.raises(ZeroDivisionError):
        interp.train_features(dat, "resid_post:1", prompts=2, size=32, steps=10**6)


def test_text_alone_needs_no_room_for_rules_and_reports_none(recipe, command, tmp_path):
    code, printed = command("train", recipe(TEXT), "--out", "out")
    assert code == 0
    assert printed.out.splitlines()[0].split() == ["steps", "tokens", "perplexity", "held_out_tokens"]
    assert list(interp.open_run(tmp_path / "out").table) == ["step", "tokens", "loss", "perplexity"]


def test_measuring_the_rules_changes_no_weight(recipe, tmp_path):
    alone = interp.train(recipe(TEXT, n_ctx=99), out=tmp_path / "alone")
    measured = recipe(TEXT, "validation = {shots = [4, 10]}", n_ctx=99)
    with pytest.raises(InterpError, match="differs in the measures"):
        interp.train(measured, out=tmp_path / "alone")
    assert interp.train(measured, out=tmp_path / "measured").fingerprint() == alone.fingerprint()
    assert "accuracy" in interp.open_run(tmp_path / "measured").table


def test_rules_that_do_not_fit_the_context_name_the_keys(recipe, tmp_path):
    with pytest.raises(InterpError, match=r"Raise model\.n_ctx, or use fewer shots in validation\.shots"):
        interp.train(recipe(TEXT.replace("}", ", rule_share = 0.1}")), out=tmp_path / "out")
