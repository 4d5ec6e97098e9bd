"""`locate` and the ruleless control agree with plain forward passes, and choices never see the data that judge them."""

import re

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from oracles import identity

import interp
from interp import InterpError
from interp.studies.identity_rules import cumulative
from interp.training.recipe import Text, Validation
from interp.training.text import TextData

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.fixture(scope="module")
def located(dat):
    return interp.locate(dat, shots=2, pairs=12)


@pytest.fixture(scope="module")
def prompts(early):
    rows = interp.evaluate(early, shots=2, prompts=30).tables["behaviour_prompts"]
    return rows[["prompt", "correct", "wrong", "rule", "outcome"]]


def test_both_donors_have_new_items_and_differ_in_the_rule(located):
    def rule(text):
        examples = re.findall(r"(\w+)\^\w+\^(\w+)\n", text)
        (only_rule,) = {"ABA" if first == third else "ABB" for first, third in examples}
        return only_rule

    def items(text):
        return set(re.findall(r"\w+", text))

    pairs = located.tables["stages_pairs"].query("stage != 'retrieval'")
    assert not pairs.empty
    for row in pairs.itertuples():
        assert items(row.donor) == items(row.same_rule_donor)
        assert not items(row.recipient) & items(row.donor)
        assert rule(row.recipient) == rule(row.same_rule_donor) == row.rule != rule(row.donor)


@pytest.mark.parametrize(
    ("table", "where", "layer", "heads", "positions"),
    [
        ("stages_rules", "stage == 'abstraction' and head == 4", 0, [4], range(12)),
        ("stages_rules", "stage == 'induction' and head == 1", 1, [1], range(12, 16)),
        (
            "stages_roles",
            "stage == 'abstraction' and role == 'item 3' and stream == 'relational'",
            0,
            range(4, 8),
            [4, 10],
        ),
        ("stages_roles", "stage == 'induction' and role == 'item 2' and stream == 'sensory'", 0, range(4), [14]),
    ],
)
@torch.no_grad()
def test_effects_match_a_hook_loop(dat, located, table, where, layer, heads, positions):
    row = located.tables[table].query(f"{where} and rule == 'all' and layer == {layer}").iloc[0]
    pairs = located.tables["stages_pairs"].query("stage == @row.stage")
    name = f"blocks.{layer}.attn.hook_z"
    cells = slice(None), torch.tensor(positions)[:, None], torch.tensor(heads)

    def margins(donors):
        donated = dat.run_with_cache(list(donors), names_filter=name)[1][name]

        def patch(z, hook):
            z[cells] = donated[cells]

        logits = dat.run_with_hooks(list(pairs.recipient), fwd_hooks=[(name, patch)])
        targets = dat.to_tokens(list(pairs.target))[:, 0]
        answers = dat.to_tokens(list(pairs.answer))[:, 0]
        return oracles.margins(logits, targets, answers)

    assert row.effect == pytest.approx((margins(pairs.donor) - margins(pairs.same_rule_donor)).mean().item(), abs=1e-3)


def test_screening_makes_the_largest_effects_exact(dat, located):
    screened = interp.locate(dat, shots=2, pairs=12, method="screen", roles=False)
    exact = screened.table.method == "exact"
    assert 3 * 10 <= exact.sum() < len(exact)
    assert "stages_roles" not in screened.tables
    assert screened.table.effect[exact].to_numpy() == pytest.approx(located.table.effect[exact], abs=1e-3)
    is_large = located.table.effect_normalised.abs() > 0.1
    assert is_large.any()
    assert exact[is_large].all()


def test_the_figures_show_roles_for_each_stream(located):
    assert list(located.figures) == ["stages", "stage-heads"]
    panels = located.figures["stages"].panels
    assert len(panels) == 6
    assert panels[1].x_ticks == ["item 1", "separator 1", "item 2", "separator 2", "all"]
    for figure in located.figures.values():
        oracles.assert_legible(figure, "double")


def test_what_cannot_be_located_is_said(dat):
    for options, why in (
        ({"task": "ABA"}, "needs two rules"),
        ({"items": ["la", "li", "bo", "bu", "ka"]}, "other items"),
    ):
        result = interp.locate(dat, shots=1, pairs=4, unfiltered=True, roles=False, **options)
        assert set(result.table.stage) == {"retrieval"}
        assert why in " ".join(result.manifest["notes"])
    with pytest.raises(InterpError, match="Locating stages"):
        interp.locate("dat-vision-tiny")


@torch.no_grad()
def test_the_ruleless_control_shows_a_default_answer(dat):
    table = interp.evaluate(dat, shots=4, prompts=30).tables["behaviour_ruleless"].set_index("rule")
    tokens = torch.tensor([prompt.tokens for prompt in identity(dat.tokenizer, 4, 0).ruleless(30)[::2]])
    probabilities = dat(tokens)[:, -1].softmax(-1)
    for rule, answer in (("ABA", tokens[:, -4]), ("ABB", tokens[:, -2])):
        assert table.probability[rule] == pytest.approx(probabilities[range(30), answer].mean().item(), abs=1e-4)
        assert table.top_token[rule] == pytest.approx((probabilities.argmax(-1) == answer).double().mean().item())
    assert table.top_token["ABA"] > 0.85


def test_the_order_of_a_files_rows_changes_no_choice(early, prompts):
    def run(rows):
        routed = interp.route(early, data=rows)
        ablated = interp.intervene(early, data=rows, mode=["mean", "resample"], controls=2).table
        assert "separate prompts" not in routed.figures["routing"].caption
        return routed.table[["positive_routing", "p_fwer_discovery"]], ablated[["heads", "margin"]]

    for before, after in zip(run(prompts), run(prompts.sample(frac=1, random_state=0)), strict=True):
        pd.testing.assert_frame_equal(before, after, atol=1e-3)


def test_rescue_with_named_heads_sees_every_error_of_a_file(early, prompts):
    tables = interp.rescue(early, heads="2.0,2.1", controls=1, data=prompts).tables
    assert list(tables["rescue_errors"].trial) == list(np.flatnonzero(prompts.outcome != "correct"))
    assert set(tables["rescue"].method) == {"attention", "steering"}


def test_cumulative_ablation_is_measured_on_prompts_that_did_not_rank_the_heads(dat, monkeypatch):
    seen = set()
    run = cumulative.sweep

    def recording(experiment, prompts, *more, **options):
        seen.update(dat.describe(prompt.tokens) for prompt in prompts)
        return run(experiment, prompts, *more, **options)

    monkeypatch.setattr(cumulative, "sweep", recording)
    ranking = interp.signatures(dat, shots=1, prompts=4, pairs=12).tables["mediation_pairs"]
    assert len(seen) == 8
    assert not seen & {*ranking.recipient, *ranking.donor}


def test_a_relations_nearest_head_is_chosen_on_one_text_and_measured_on_the_other(dat):
    texts = ["la^li^la\nbo^bu^bo", "ka^mi^mi\ndi^do^do\nlo^"]
    table = interp.relations(dat, text=texts).table
    alone = [interp.relations(dat, text=text).tables for text in texts]
    (chose,) = (index for index in (0, 1) if alone[index]["relations"].nearest_head.equals(table.nearest_head))
    nearest = table.assign(head=table.nearest_head)[["layer", "relation", "head"]]
    measured = nearest.merge(alone[1 - chose]["relations_attention"])
    assert table.attention_correlation.to_numpy() == pytest.approx(measured.correlation, abs=1e-5)


@torch.no_grad()
def test_validation_and_test_read_different_text(dat, tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path))
    (tmp_path / "text.txt").write_text("ka^" * 100 + "la^" * 50 + "bo^" * 50)
    source = Text(text=[tmp_path / "text.txt"], length=8, held_out=0.5)
    data = TextData(source, Validation(), 0, dat.tokenizer)

    def tokens_read_by(measure):
        read = set()
        with dat.embed.register_forward_pre_hook(lambda _, inputs: read.update(inputs[0].flatten().tolist())):
            measure(dat)
        return read

    la, bo = dat.tokenizer.convert_tokens_to_ids(["la", "bo"])
    assert tokens_read_by(data.validate) & {la, bo} == {la}
    assert tokens_read_by(data.test) & {la, bo} == {bo}
