"""Training on items that cannot be memorised, and the tests that tell a rule from a short cut."""

import math

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.engine.controls import matched_controls
from interp.models.config import ModelConfig
from interp.models.heads import all_heads
from interp.training import embeddings, lines, loop
from interp.training.optimisers import Muon
from interp.training.recipe import Recipe, find_recipe
from interp.training.sources import open_data
from interp.training.train import initial_model

SMALL = """
steps = 6
model = {n_layers = 1, d_model = 16, d_mlp = 16, n_ctx = 48, sensory = {n_heads = 2}}
validation = {shots = [1], prompts = 4, every = 2}
[data]
items = 12
batches = [{shots = 2, prompts = 6}]
"""
REDRAWN = SMALL + "patterns = ['ABA', 'ABB', 'ABC']\nredraw = true\nstart = {items = 9, steps = 2, fade = 2}\n"
ABSTRACT = ["dat-abstract", "transformer-abstract"]


def write(folder, text):
    (folder / "recipe.toml").write_text(text)
    return folder / "recipe.toml"


def prepared(folder, text):
    plan = Recipe.read(write(folder, text))
    data = open_data(plan)
    config = ModelConfig.parse(data.complete(plan.model), "here")
    return data, initial_model(config, plan)


def spelled(tokens, marks=None):
    """Spell tokens as letters, with item 0 as "a". Where `marks` is given, the unmarked places become dots."""
    letters = [{98: "^", 99: "/"}.get(token, chr(ord("a") + token)) for token in tokens.tolist()]
    if marks is None:
        return "".join(letters)
    return "".join(letter if marked else "." for letter, marked in zip(letters, marks, strict=True))


def test_prompts_of_any_patterns_are_laid_out_and_scored_as_by_hand():
    drawn = lines.fill(("ABA", "ABC", "ABBA"), torch.arange(6).expand(3, 6), 98, 99)
    assert [spelled(row) for row in drawn.tokens] == ["a^b^a/d^e^d/////", "a^b^c/d^e^f/////", "a^b^b^a/d^e^e^d/"]
    scored = [spelled(row, marks) for row, marks in zip(drawn.tokens, drawn.scored, strict=True)]
    assert scored == ["..........d/....", "..........f/....", "............e^d/"]
    unpredictable = [spelled(row, marks) for row, marks in zip(drawn.tokens, drawn.unpredictable, strict=True)]
    assert [text.strip(".") for text in unpredictable] == ["", "f", ""]
    question = drawn.question(2)
    assert spelled(question.tokens[0]) == "a^b^b^a/d^e^e^"
    assert spelled(question.correct) == "d"
    assert spelled(question.wrong) == "e"


def test_items_are_fixed_then_fade_and_are_then_new_at_each_step(tmp_path):
    data, model = prepared(tmp_path, REDRAWN.replace("d_model = 16", "d_model = 512"))
    tables = []
    for step in range(1, 7):
        data.begin_step(model, step)
        tables.append(model.embed.weight.detach()[:12].clone())
    assert_close(torch.stack(tables).norm(dim=-1), torch.full((6, 12), 2.0))
    likeness = torch.cosine_similarity(torch.stack(tables), tables[0], dim=-1)
    expected = [1, 1, math.cos(math.pi / 6), math.cos(math.pi / 3), 0, 0]
    assert likeness[:, :9].mean(1).tolist() == pytest.approx(expected, abs=0.05)
    assert likeness[1:, 9:].abs().max() < 0.2


@pytest.mark.usefixtures("brief_final_test")
def test_a_stopped_run_with_muon_and_redrawn_items_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    recipe = write(tmp_path, REDRAWN + "[optimiser]\nkind = 'muon'")
    take_step = loop._step
    steps_taken = []

    def fail_from_step_4(model, data, optimisers, plan, step):
        if step >= 4:
            raise ZeroDivisionError
        return take_step(model, data, optimisers, plan, step)

    def record_step(model, data, optimisers, plan, step):
        steps_taken.append(step)
        return take_step(model, data, optimisers, plan, step)

    whole = interp.train(recipe, out=tmp_path / "whole", device="cpu")
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(loop, "_step", fail_from_step_4)
    with pytest.raises(ZeroDivisionError):
        interp.train(recipe, out=tmp_path / "stopped", device="cpu")

    monkeypatch.setattr(loop, "_step", record_step)
    resumed = interp.train(recipe, out=tmp_path / "stopped", device="cpu")
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert steps_taken
    assert 1 not in steps_taken


def test_muon_steps_as_torchs_does():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(shape, generator=generator) for shape in ((8, 24), (24, 8), (8, 24))]
    theirs = [weight.clone() for weight in ours]
    before = [weight.clone() for weight in ours]
    optimisers = [
        Muon(ours, 0.1, 0.9, 0.1),
        torch.optim.Muon(theirs, 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        for our_weight, their_weight in zip(ours, theirs, strict=True):
            our_weight.grad = torch.randn(our_weight.shape, generator=generator)
            their_weight.grad = our_weight.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for our_weight, their_weight, start in zip(ours, theirs, before, strict=True):
        assert (our_weight - their_weight).norm() < 0.03 * (their_weight - start).norm()  # torch's rounds to bfloat16


def test_a_test_does_not_replay_the_prompts_of_validation_or_training(tmp_path, monkeypatch):
    choices = []
    choose = lines.choose

    def record_choice(*arguments):
        items = choose(*arguments)
        choices.append(items)
        return items

    def first_items(choice):
        return {tuple(row[:4]) for row in choice.tolist()}

    monkeypatch.setattr(lines, "choose", record_choice)
    data, model = prepared(tmp_path, SMALL.replace("items = 12", "items = 200"))
    data.loss(model)
    with torch.no_grad():
        data.test(model)
    validation, training, test = map(first_items, choices[:3])
    assert validation
    assert training
    assert test
    assert test.isdisjoint(validation | training)


def test_rows_drawn_like_the_trained_ones_have_their_mean_and_covariance():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(1000, 3, generator=generator) @ torch.tensor([[3.0, 1, 0], [0, 1, 0], [0, 0, 0.1]]) + 5
    new = embeddings.like(rows, generator)
    assert_close(new.mean(0), rows.mean(0), atol=0.3, rtol=0)
    assert_close(new.T.cov(), rows.T.cov(), atol=0.05, rtol=0.15)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("patterns = ['ABC']", "at least one pattern with a repeat"),
        ("patterns = ['aba']", "'aba' is not a pattern"),
        ("start = {steps = 2}", "needs redraw = true"),
        ("redraw = true\nstart = {steps = 2, items = 4}", "2 shots need 6 distinct items. Raise data.start.items"),
        ("redraw = true\nstart = {steps = 2, items = 40}", "cannot be more than items"),
        ("redraw = true\nstart = {steps = 2, fades = 1}", "Did you mean 'fade'"),
        ("redraw = true\ntext = 'a.txt'", "redraw cannot go with text"),
    ],
)
def test_a_mistake_in_the_options_is_named(tmp_path, addition, message):
    with pytest.raises(InterpError, match=message):
        interp.train(write(tmp_path, SMALL + addition), out=tmp_path / "model")


def final_test_of(name, monkeypatch):
    monkeypatch.setattr("interp.training.rules._TEST_PROMPTS", 100)
    model = interp.load(name, device="cpu")
    before = model.embed.weight.clone()
    with torch.no_grad():
        measures = open_data(Recipe.read(find_recipe(name))).test(model)
    assert torch.equal(model.embed.weight, before)
    return measures


def test_the_tests_catch_a_model_that_has_memorised_its_items(monkeypatch):
    measures = final_test_of("dat-tiny", monkeypatch)
    assert min(measures["accuracy"], measures["accuracy_new_in_examples"], measures["query_probability_ruleless"]) > 0.9
    assert measures["accuracy_new_initial"] < 0.3 < measures["accuracy_new_like_trained"] < 0.8


@pytest.mark.usefixtures("no_ruleless_control")
@pytest.mark.parametrize("name", ABSTRACT)
def test_an_abstract_model_follows_the_rule_on_new_items_and_no_rule_where_there_is_none(name, monkeypatch):
    measures = final_test_of(name, monkeypatch)
    assert min(measures["accuracy_new_like_trained"], measures["accuracy_new_in_examples"]) >= 0.97
    assert measures["query_probability_ruleless"] <= 0.2

    # Again by the analysis that users run, on embeddings that this test draws itself.
    model = interp.load(name, device="cpu")
    fresh = torch.randn(64, model.cfg.d_model, generator=torch.Generator().manual_seed(5))
    model.embed.weight.data[:64] = 2 * fresh / fresh.norm(dim=-1, keepdim=True)
    table = interp.evaluate(model, shots=[4, 10], prompts=100).table
    worst = table.groupby("shots").accuracy.min()
    assert (worst >= pd.Series({4: 0.97, 10: 0.9})).all()


def test_the_abstract_models_are_matched_and_any_five_heads_of_a_layer_have_19_control_sets():
    recipes = [Recipe.read(find_recipe(name)).model_dump(exclude={"model"}) for name in ABSTRACT]
    assert recipes[0] == recipes[1]
    for suffix in ("", "-early"):
        dat, transformer = (interp.load(name + suffix) for name in ABSTRACT)
        assert dat.origin.training == transformer.origin.training
        assert not dat.origin.training["picked_by_accuracy"]
        assert dat.n_parameters == pytest.approx(transformer.n_parameters, rel=0.002)
    heads = all_heads(dat.cfg)
    for sensory in range(6):
        target = heads[12 - sensory : 17 - sensory]
        assert len(matched_controls(target, dict.fromkeys(heads, 1.0), dat.cfg, 19)) == 19
