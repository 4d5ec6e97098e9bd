"""Each analysis's rows can be recomputed from its own prompts with ordinary hooks."""

import itertools
import json

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import identity

import interp
from interp import Head, InterpError, InterpWarning
from interp.engine.controls import matched_controls
from interp.models.heads import all_heads, format_heads, parse_heads

pytestmark = pytest.mark.filterwarnings("ignore:.*matched control sets exist")


def ids(model, texts):
    return model.to_tokens(list(texts)).squeeze(1)


def random_model(name, dat):
    return interp.load(oracles.build(name, vocab_size=67), device="cpu", tokenizer=dat.tokenizer)


def write_prompts(path, rows):
    records = [{"prompt": prompt, "correct": correct, "wrong": wrong} for prompt, correct, wrong in rows]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


MIXED = [
    ("la^li^la\nbo^bu^", "bo", "bu"),
    ("la^li^li\nka^ki^ki\nbo^bu^", "bu", "bo"),
    ("da^di^di\nbo^mu^", "mu", "bo"),
    ("fa^fi^fa\nfo^fu^fo\nfa^ho^", "fa", "ho"),
]


@torch.no_grad()
def test_behaviour_matches_the_plain_model(gpt2):
    result = interp.evaluate(gpt2, shots=1, prompts=20)
    rows = result.tables["behaviour_prompts"]
    logits = gpt2(list(rows.prompt + rows.correct))
    top = [gpt2.tokenizer.decode([token]) for token in logits[:, -2].argmax(-1)]
    following = [gpt2.tokenizer.decode([token]) for token in logits[:, -1].argmax(-1)]
    assert list(rows.predicted) == top
    margins = oracles.margins(logits[:, :-1], ids(gpt2, rows.correct), ids(gpt2, rows.wrong))
    assert rows.margin.to_numpy() == pytest.approx(margins, abs=1e-3)
    for row, after in zip(rows.itertuples(), following, strict=True):
        example_items = row.prompt.split("\n")[0].split("^")
        outcomes = dict.fromkeys(example_items, "context_copy") | {row.correct: "correct", row.wrong: "wrong_copy"}
        assert row.outcome == outcomes.get(row.predicted, "other")
        assert row.generated == (row.outcome == "correct" and after.startswith(("\n", "<|endoftext|>")))
    assert rows.outcome.nunique() >= 3
    table = result.table.set_index("rule")
    assert table.n.to_dict() == {"ABA": 20, "ABB": 20, "all": 40}
    assert table.accuracy["ABB"] == (rows[rows.rule == "ABB"].outcome == "correct").mean()
    assert table.forced_choice["all"] == (rows.margin > 0).mean()
    assert table[["accuracy", "wrong_copy", "context_copy", "other"]].sum(axis=1).to_numpy() == pytest.approx(1)


def test_prompts_of_mixed_lengths_give_what_each_gives_alone(early, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", MIXED)
    alone = [oracles.margins(early(prompt), *ids(early, answers)).item() for prompt, *answers in MIXED]
    result = interp.evaluate(early, data=file)
    assert list(result.table.rule) == ["all"]
    assert list(result.tables["behaviour_prompts"].margin) == pytest.approx(alone, abs=1e-4)
    routed = interp.route(early, data=file).tables
    assert list(routed["routing_trials"].margin) == pytest.approx(alone, abs=1e-4)
    repeated = routed["routing_prompts"].query("trial == 3 and layer == 2").attention_correct
    _, cache = early.run_with_cache(MIXED[3][0])
    pattern = cache["pattern", 2][0, :, -1]
    assert repeated.to_numpy() == pytest.approx(pattern[:, [0, 4, 12]].sum(1), abs=1e-5)


@pytest.mark.parametrize(("stage", "positions"), [("abstraction", [5, 11]), ("induction", [-1]), ("retrieval", [-1])])
@torch.no_grad()
def test_mediation_matches_a_hook_loop_on_pairs_the_model_gets_right(early, stage, positions):
    result = interp.mediate(early, stage=stage, shots=2, pairs=16, bos=True)
    pairs = result.tables["mediation_pairs"]
    table = result.table
    donor = ids(early, pairs["donor"])
    recipient = ids(early, pairs["recipient"])
    target = ids(early, pairs["target"])
    answer = ids(early, pairs["answer"])
    assert pairs.rule.value_counts().to_dict() == {"ABA": 8, "ABB": 8}
    assert torch.equal(early(recipient)[:, -1].argmax(-1), answer)
    assert torch.equal(early(donor)[:, -1].argmax(-1), target if stage == "retrieval" else answer)
    assert result.manifest["arguments"]["bos"] is True

    effects = oracles.patch_by_loop(early, donor, recipient, positions, target, answer).flatten(1)
    replaced = donor if stage == "retrieval" else torch.cat([donor[:, :-4], recipient[:, -4:]], dim=1)
    replaced_margins = oracles.margins(early(replaced), target, answer)
    recipient_margins = oracles.margins(early(recipient), target, answer)
    swing = (replaced_margins - recipient_margins).mean()
    assert result.tables["mediation_prompts"].effect.to_numpy() == pytest.approx(effects.flatten(), abs=1e-3)
    assert table.effect.to_numpy() == pytest.approx(effects.mean(0), abs=1e-3)
    assert table.effect_normalised.to_numpy() == pytest.approx(effects.mean(0) / swing, abs=1e-3)
    by_rule = result.tables["mediation_rules"].query("rule == 'ABB'")
    assert by_rule.effect.to_numpy() == pytest.approx(effects[list(pairs.rule == "ABB")].mean(0), abs=1e-3)
    streams = result.tables["mediation_streams"].query("rule == 'all'").set_index("stream")
    assert streams.effect["relational"] == pytest.approx(table[table["head"] >= 4].effect.sum())
    search = result.tables["mediation_search"]
    assert search.sets_accepted.sum() == 8
    assert search.sets_tried.max() == pairs["set"].max() // len(search) + 1


def test_each_row_says_whether_it_is_exact(dat):
    exact = interp.mediate(dat, stage="retrieval", pairs=8, method="exact").table
    screened = interp.mediate(dat, stage="retrieval", pairs=8, method="screen").table
    estimated = interp.mediate(dat, stage="retrieval", pairs=8, method="gradient").table
    assert set(exact.method) == {"exact"}
    assert set(estimated.method) == {"gradient"}
    assert set(screened.method) == {"exact", "gradient"}
    largest = exact.effect.abs().nlargest(10).index
    assert (screened.method[largest] == "exact").all()
    expected = np.where(screened.method == "exact", exact.effect, estimated.effect)
    assert screened.effect.to_numpy() == pytest.approx(expected, abs=1e-4)


def test_too_few_pairs_says_what_to_do(dat):
    untrained = random_model("plain", dat)
    with pytest.raises(InterpError, match=r"Too few usable pairs.*of 12.*--unfiltered"):
        interp.mediate(untrained, stage="induction", shots=2, pairs=12)
    with pytest.warns(InterpWarning, match="not normalised"):
        table = interp.mediate(untrained, stage="induction", shots=2, pairs=12, unfiltered=True).table
    assert set(table.n) == {12}
    assert table.effect_normalised.isna().all()


def test_a_data_is_used_whole(early, tmp_path):
    pairs = interp.mediate(early, stage="retrieval", pairs=12, unfiltered=True, positions=[24, 26])
    pairs.tables["mediation_pairs"][["donor", "recipient", "target", "answer"]].to_csv(tmp_path / "pairs.csv")
    table = interp.mediate(early, data=tmp_path / "pairs.csv", positions="24,26").table
    assert set(table.stage) == {"custom"}
    columns = ["n", "effect", "effect_low", "effect_normalised"]
    assert table[columns].to_numpy() == pytest.approx(pairs.table[columns].to_numpy(), abs=1e-4, nan_ok=True)


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "plain",
        "post-norm",
        "post-rmsnorm",
        "no norm",
        "rca",
        "disrca",
        "softmax relations",
        "relative symbols",
        "baseline",
        "llama, wide heads, biases, tied",
        "neox",
    ],
)
def test_direct_contributions_sum_to_the_margin(name, dat):
    model = random_model(name, dat)
    tables = interp.route(model, shots=1, prompts=3).tables
    trials = tables["routing_trials"]
    heads = tables["routing_prompts"]
    total = heads.groupby("trial").contribution.sum() + trials.from_embedding + trials.from_mlps + trials.from_biases
    assert total.to_numpy() == pytest.approx(trials.margin.to_numpy(), abs=1e-4)
    split = heads.dropna(subset="contribution_relation")
    assert len(split) == (len(heads) // 2 if model.cfg.splits_relations else 0)
    both_terms = split.contribution_relation + split.contribution_symbol
    assert both_terms.to_numpy() == pytest.approx(split.contribution.to_numpy(), abs=1e-5)


@torch.no_grad()
def test_routing_matches_the_cache(early):
    tables = interp.route(early, prompts=60).tables
    trials = tables["routing_trials"]
    rows = tables["routing_prompts"]
    _, cache = early.run_with_cache(list(trials.prompt))
    attention = torch.cat([cache["pattern", layer][:, :, -1] for layer in range(3)], dim=1)
    bias = attention[:, :, -2] - attention[:, :, -4]
    signs = torch.tensor([1 if rule == "ABB" else -1 for rule in trials.rule])
    routing = bias * signs[:, None]
    assert rows.routing.to_numpy() == pytest.approx(routing.flatten(), abs=1e-5)
    pooled = tables["routing"].query("rule == 'all'")
    assert pooled.position_bias.to_numpy() == pytest.approx(bias.mean(0), abs=1e-5)

    # Head 1.6's symbol term, by hand: its slice of the output matrix, then the final norm at its actual scale.
    symbol_term = cache["blocks.1.attn.hook_z_symbol"][:, -1, 2]
    written = symbol_term @ early.blocks[1].attn.relational.out.weight[:, 16:24].T
    written = torch.cat([torch.zeros_like(written), written], dim=1)
    variance = cache["resid_post", 2][:, -1].var(-1, correction=0, keepdim=True)
    scale = (variance + 1e-5).sqrt()
    centred = written - written.mean(-1, keepdim=True)
    logits = centred / scale * early.ln_final.weight @ early.unembed.weight.T
    expected = oracles.margins(logits[:, None], ids(early, trials.correct), ids(early, trials.wrong))
    assert rows.query("layer == 1 and head == 6").contribution_symbol.to_numpy() == pytest.approx(expected, abs=1e-4)

    chosen = list(pooled.positive_routing)
    errors = list(trials.outcome == "wrong_copy")
    assert any(chosen)
    assert (pooled[chosen].p_fwer_discovery <= 0.05).all()
    share = tables["routing_errors"].query("rule == 'all' and outcome == 'wrong_copy'").iloc[0]
    assert share.n == sum(errors) > 0
    attends_right = routing[errors][:, chosen].sum(1) > 0
    assert share.attends_right == pytest.approx(attends_right.double().mean())


def test_a_head_that_always_looks_at_the_last_item_is_not_positive_routing(dat):
    def stare(pattern, hook):
        pattern[:, 0, -1] = torch.eye(pattern.shape[-1])[-2]

    with dat.hooks(fwd_hooks=[("blocks.0.attn.hook_pattern", stare)]):
        table = interp.route(dat, prompts=20, top=24).table
    head = table.query("layer == 0 and head == 0").set_index("rule")
    assert head.routing.to_dict() == {"ABA": -1, "ABB": 1, "all": 0}
    assert head.position_bias["all"] == 1
    assert not head.positive_routing.any()


@pytest.mark.parametrize("positions", ["final", "all"])
@torch.no_grad()
def test_interventions_match_hooks(early, positions):
    result = interp.intervene(
        early,
        heads="1.5,2.1",
        mode=["zero", "mean", "scale"],
        scale=3,
        positions=positions,
        controls=2,
        shots=2,
        prompts=10,
    )
    task = identity(early.tokenizer, 2, seed=0)
    where = [-1] if positions == "final" else slice(None)
    prompts = task.prompts(10)
    _, discovery = early.run_with_cache([prompt.tokens for prompt in task.prompts(10, "discovery")])
    edits = {
        "none": lambda z, layer, head: z,
        "zero": lambda z, layer, head: 0 * z,
        "scale": lambda z, layer, head: 3 * z,
        "mean": lambda z, layer, head: discovery["z", layer][:, where, head].mean(0),
    }
    correct = torch.tensor([prompt.correct_id for prompt in prompts])
    wrong = torch.tensor([prompt.wrong_id for prompt in prompts])
    pooled = result.table.query("rule == 'all'")
    assert pooled.condition.value_counts().to_dict() == {"control": 6, "target": 3, "baseline": 1}
    for row in pooled.query("condition != 'control'").itertuples():  # test_specialisation has the controls
        heads = parse_heads(row.heads, early.cfg) if row.heads else ()
        logits = oracles.edited_logits(early, [prompt.tokens for prompt in prompts], heads, where, edits[row.mode])
        margins = oracles.margins(logits, correct, wrong)
        forced_choice = (margins > 0).double().mean()
        accuracy = (logits[:, -1].argmax(-1) == correct).double().mean()
        expected = np.array([margins.mean(), forced_choice, accuracy])
        assert (row.margin, row.forced_choice, row.accuracy) == pytest.approx(expected, abs=1e-4)

    zeroed = pooled[pooled["mode"] == "zero"].margin.to_numpy()
    tests = result.tables["interventions_tests"]
    test = tests.query("rule == 'all' and mode == 'zero' and measure == 'margin'").iloc[0]
    assert test.change == pytest.approx(zeroed[0] - pooled.margin.iloc[0])
    assert test.beyond_controls == pytest.approx(zeroed[0] - zeroed[1:].mean())
    assert test.p_rank_lowest == (zeroed <= zeroed[0]).sum() / 3
    assert test.p_smallest == 1 / 3


@torch.no_grad()
def test_a_resample_comes_from_another_prompt_of_the_file(early, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", MIXED[:2])
    result = interp.intervene(early, heads=["2.0", (2, 1)], mode="resample", controls=0, data=file)
    margins = result.tables["interventions_prompts"].query("condition == 'target'").margin
    donors = [MIXED[1][0], MIXED[0][0]]
    for (prompt, *answers), donor, margin in zip(MIXED[:2], donors, margins, strict=True):
        donor_z = early.run_with_cache(donor)[1]["z", 2]

        def resample(_, layer, head, donor_z=donor_z):
            return donor_z[:, [-1], head]

        logits = oracles.edited_logits(early, prompt, [(2, 0), (2, 1)], [-1], resample)
        assert margin == pytest.approx(oracles.margins(logits, *ids(early, answers)).item(), abs=1e-4)
    with pytest.raises(InterpError, match="No other prompt can give a mean"):
        interp.intervene(early, heads="2.0", mode="mean", positions="all", data=file)


def test_output_norms_are_the_lengths_of_what_heads_write(dat):
    attention = dat.blocks[1].attn
    z = torch.randn(5, 8, 8, generator=torch.Generator().manual_seed(0))
    written_alone = [attention.write(z * torch.eye(8)[head, :, None]) for head in range(8)]
    expected = torch.stack([written.norm(dim=-1) for written in written_alone], dim=1)
    torch.testing.assert_close(attention.output_norms(z), expected)


CFG = interp.load(oracles.build("grouped"), device="cpu").cfg
HEADS = all_heads(CFG)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(target=st.sets(st.sampled_from(HEADS), min_size=1, max_size=4), count=st.integers(1, 40), seed=st.integers(0, 9))
def test_controls_are_distinct_matched_and_the_nearest_in_norm(target, count, seed):
    target = sorted(target)
    norms = dict(zip(HEADS, np.random.default_rng(seed).uniform(0.5, 2, len(HEADS)), strict=True))
    controls = matched_controls(target, norms, CFG, count)
    assert len({control.heads for control in controls}) == len(controls) > 0
    for control in controls:
        assert len(control.heads) == len(target)
        assert set(control.heads).isdisjoint(target)

    def layer_and_stream(head):
        return head.layer, head.index // 4

    free_heads = [head for head in HEADS if head not in target]
    pools = []
    for head in target:
        pools.append([other for other in free_heads if layer_and_stream(other) == layer_and_stream(head)])
    distances = {}
    for choice in itertools.product(*pools):
        if len(set(choice)) == len(target):
            ratios = [norms[head] / norms[control] for head, control in zip(target, choice, strict=True)]
            distance = np.mean([abs(np.log(ratio)) for ratio in ratios])
            distances[frozenset(choice)] = min(distance, distances.get(frozenset(choice), np.inf))
    if distances:
        nearest = sorted(distances.values())[:count]
        assert [control.norm_ratio for control in controls] == pytest.approx(np.exp(nearest))
    assert (controls[0].same_layer == controls[0].same_stream == 1) == bool(distances)


def test_a_whole_stream_has_the_other_as_its_one_control(dat):
    with pytest.warns(InterpWarning, match="1 matched control sets exist, of 199.*below 0.5"):
        table = interp.intervene(dat, stream="relational", mode="zero", prompts=4).table
    control = table.query("rule == 'all' and condition == 'control'").iloc[0]
    assert control.heads == format_heads(head for head in all_heads(dat.cfg) if head.index < 4)
    assert (control.same_layer, control.same_stream) == (1, 0)


@given(st.lists(st.sampled_from(HEADS), min_size=1, unique=True))
@settings(derandomize=True)
def test_heads_round_trip_through_their_names(heads):
    assert parse_heads(format_heads(heads), CFG) == tuple(heads)
    assert str(Head(2, 7)) == "2.7"
    assert Head(2, 7).stream(CFG) == "relational"


def test_several_models_get_the_same_prompts_and_distinct_names(dat):
    rows = interp.evaluate([dat, "transformer-tiny", dat], shots=1, prompts=3).tables["behaviour_prompts"]
    prompts = rows.groupby("model", sort=False).prompt.agg(tuple)
    assert list(prompts.index) == ["dat-tiny", "transformer-tiny", "dat-tiny (2)"]
    assert prompts.nunique() == 1


def test_tables_do_not_depend_on_the_memory_budget(early):
    roomy = interp.mediate(early, pairs=12, memory="1GB").table
    cramped = interp.mediate(early, pairs=12, memory="1MB").table
    pd.testing.assert_frame_equal(roomy.filter(regex="effect|^n$"), cramped.filter(regex="effect|^n$"), atol=1e-4)
