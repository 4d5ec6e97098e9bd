"""A user's own sweep: edits, metrics, positions and data, against plain hooks and hand calculation."""

import functools
import json

import hook_loop
import numpy as np
import oracles
import package_forms
import pandas as pd
import pytest
import scipy.stats
import test_attention_kinds
import torch
from conftest import slow_except
from hook_loop import TOKENIZER, text_of
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt, single
from interp.edits import Add, Apply, At, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.shards import LocalExecutor
from interp.engine.sweep import sweep

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

# One model for each way of attending or of arranging a block.
KINDS = [
    "plain",
    "post-norm",
    "softmax relations",
    "tanh relations",
    "relative symbols",
    "positional symbols",
    "rca",
    "disrca",
    "key widths",
    "no sensory heads",
    "gpt2",
    "llama",
    "neox",
    "gemma2",
    "olmo2",
    *test_attention_kinds.KINDS,
]
RULES = pd.DataFrame(
    {
        "prompt": ["la^li^la\nbo^bu^", "ka^mi^mi\nlo^lu^", "di^do^di\nka^ku^ka\nfa^fi^", "bi^ba^ba\nlu^la^"],
        "donor": ["li^la^la\nbu^bo^", "mi^ka^mi\nlu^lo^", "do^di^di\nku^ka^ka\nfi^fa^", "ba^bi^ba\nla^lu^"],
        "correct": ["bo", "lu", "fa", "la"],
        "wrong": ["bu", "lo", "fi", "lu"],
    }
)


@functools.cache
def hooked(kind):
    built = test_attention_kinds.build(kind) if kind in test_attention_kinds.KINDS else oracles.build(kind)
    model = interp.load(built, device="cpu")
    model.tokenizer = TOKENIZER
    return model


def values(result):
    """Return a sweep's values as [variant, trial], with the baseline first."""
    rows = result.tables["sweep_prompts"]
    return torch.tensor(rows.value.to_numpy()).view(rows.variant.nunique(), -1).float()


def random_pairs(rng, lengths):
    """Return random prompts, their donors, their named positions, and the table that holds all three."""
    prompts = [rng.integers(3, size=length).tolist() for length in lengths]
    donors = [rng.integers(3, size=length).tolist() for length in lengths]
    at_s2 = [int(rng.integers(1, length)) for length in lengths]
    data = pd.DataFrame({"prompt": map(text_of, prompts), "donor": map(text_of, donors)})
    data = data.assign(correct_idx=5, incorrect_idx=range(6, 6 + len(data)), at_S2=at_s2)
    data = data.assign(donor_at_S2=data.at_S2)  # since the donors are unrelated
    named = [{"S2": [position]} for position in at_s2]
    return prompts, donors, named, data


def random_base_and_variants(rng, model, sites, lengths, with_base):
    places = ["all", "final", 0, [3, 1], -2, "S2", ["S2", 0]]
    one_length = len(set(lengths)) == 1
    drawn_base, *drawn_variants = (
        hook_loop.random_variant(rng, model, sites, places, len(lengths), one_length, with_base) for _ in range(9)
    )
    base = [Noise(At("embed", positions=["S2", 0]), 0.2), *drawn_base] if with_base else []
    base = hook_loop.one_noise_a_site(base)

    variants = []
    for drawn in drawn_variants:
        after_base = hook_loop.one_noise_a_site(base + drawn)[len(base) :]
        variants.append(after_base or [Zero("0.0")])

    # Each site is also tried by itself, as the first edit of a variant.
    edit_type = Restore if with_base else Patch
    for site in sites:
        layer = None if site == "embed" else int(rng.integers(model.cfg.n_layers))
        variants.append([edit_type(At(site, layer, positions="S2"))])
    return base, variants


def check_a_random_sweep(rng, model, sites, lengths, memory, with_base):
    """Hold a sweep of random variants to the hook loop, and return the share of its variants that had an effect."""
    prompts, donors, named, data = random_pairs(rng, lengths)
    base, variants = random_base_and_variants(rng, model, sites, lengths, with_base)
    swept = values(interp.sweep(model, dict(enumerate(variants)), base=base or None, data=data, memory=memory))
    noise = functools.cache(functools.partial(hook_loop.noise_of, model, data=data))

    @functools.cache
    def donated(row, at):
        return hook_loop.read(model, [donors[row]], at, len(donors[row]), named[row])

    def averaged(at):
        return hook_loop.mean_of(donated(row, at) for row in range(len(data)))

    for number, variant in enumerate([[], *variants]):
        for row, prompt in enumerate(prompts):
            sources = functools.partial(donated, row), averaged, noise
            logits = hook_loop.edited_logits(model, [prompt], base + variant, row, len(prompt), named[row], *sources)
            margin = logits[-1, 5] - logits[-1, 6 + row]
            assert_close(swept[number, row], margin, atol=2e-4, rtol=1e-4, msg=str(variant))
    largest_effects = (swept[1:] - swept[0]).abs().amax(1)
    return (largest_effects > 1e-3).float().mean()


@pytest.mark.parametrize("kind", slow_except(KINDS, "plain", "relative symbols", "gpt2", "llama"))
def test_random_variants_equal_a_plain_hook_loop(kind):
    model = hooked(kind)
    rng = hook_loop.generator(kind)
    sites = hook_loop.sites_of(model, [[1, 2, 3]]) | {"embed": (1, model.cfg.d_model)}
    acting = [
        check_a_random_sweep(rng, model, sites, [7, 7, 7], memory="1MB", with_base=False),
        check_a_random_sweep(rng, model, sites, [5, 8, 5, 8], memory=None, with_base=False),
        check_a_random_sweep(rng, model, sites, [6, 8, 6, 8], memory="1MB", with_base=True),
    ]
    assert np.median(acting) > 0.5, "most variants must do something, though a base can wipe out all that follows it"


@pytest.mark.parametrize(
    ("form", "stack"), [("vision", None), ("seq2seq", "encoder"), ("seq2seq", "decoder"), ("seq2seq", "cross")]
)
def test_the_other_forms_of_model_equal_a_hook_loop_too(form, stack):
    model = interp.load(package_forms.build(form), device="cpu").within(stack)
    rng = hook_loop.generator(str(stack))
    inputs = package_forms.inputs(form, seed=0)
    donor_inputs = package_forms.inputs(form, seed=1)
    pairs = zip(model.split(inputs), model.split(donor_inputs), strict=True)
    prompts = [Prompt(recipient, single(1), single(2), donor=Prompt(donor)) for recipient, donor in pairs]
    sites = hook_loop.sites_of(model, [tensor[:1] for tensor in inputs])
    length = len(prompts[0].tokens)
    variants = [hook_loop.random_variant(rng, model, sites, ["all", "final", [2, 0]], 3, True) for _ in range(10)]
    swept = sweep(Experiment.alone(model), Dataset(prompts), variants)
    margins = torch.tensor(swept.values[:, 1:, 0]).float()

    def donated(row, at):
        return hook_loop.read(model, [tensor[row, None] for tensor in donor_inputs], at, length, {})

    def averaged(at):
        return hook_loop.mean_of(donated(row, at) for row in range(3))

    for number, variant in enumerate(variants):
        for row in range(3):
            row_inputs = [tensor[row, None] for tensor in inputs]
            sources = functools.partial(donated, row), averaged
            logits = hook_loop.edited_logits(model, row_inputs, variant, row, length, {}, *sources)
            final = logits if form == "vision" else logits[-1]
            assert_close(margins[row, number], final[1] - final[2], atol=2e-4, rtol=1e-4, msg=str(variant))


def test_a_vision_model_is_swept_on_its_game():
    table = interp.sweep("dat-vision-tiny", {"blind": Zero(At("resid_pre", 0))}, prompts=8, metric="accuracy").table
    assert table.query("rule == 'all'").value.tolist() == [pytest.approx(0.95, abs=0.1), 0.5]


@pytest.mark.parametrize("kind", ["gpt2", "softmax relations"])
@pytest.mark.parametrize(
    "edit", [Zero("0.1"), Scale(At("post", 1, positions="final"), 3), Patch("1.2"), Patch(At("pattern", 0))], ids=repr
)
@torch.no_grad()
def test_metrics_of_long_answers_and_of_sets_equal_their_definitions(kind, edit):
    model = hooked(kind)
    prompts = [[1, 2, 3, 4], [4, 2, 2, 1, 7]]
    donors = [[9, 2, 3, 8], [4, 5, 6, 1, 7]]

    def log_probabilities(row, more, variant):
        def donated(at):
            return hook_loop.read(model, [donors[row] + more], at, len(prompts[row]), {})

        logits = hook_loop.edited_logits(
            model, [prompts[row] + more], variant, row, len(prompts[row]), {}, donated, None
        )
        return logits[-1].log_softmax(-1)

    greedy = []
    for _ in range(3):
        greedy.append(int(log_probabilities(0, greedy, [edit])[:40].argmax()))
    correct = [[greedy, [30]], [[31, 32], [31, 33], [34]]]
    wrong = [[[35, 36]], [[37], [38]]]
    data = pd.DataFrame({"clean": map(text_of, prompts), "corrupted": map(text_of, donors)})
    data["answers"] = [list(map(text_of, answers)) for answers in correct]
    data["wrong_answers"] = [list(map(text_of, answers)) for answers in wrong]

    def is_greedy(row, answer):
        return all(log_probabilities(row, answer[:at], [edit]).argmax() == token for at, token in enumerate(answer))

    def probability(row, answer):
        by_token = [log_probabilities(row, answer[:at], [edit])[token] for at, token in enumerate(answer)]
        return sum(by_token).exp()

    for row in range(2):
        right = sum(probability(row, answer) for answer in correct[row])
        other = sum(probability(row, answer) for answer in wrong[row])
        before = log_probabilities(row, [], [])
        after = log_probabilities(row, [], [edit])
        expected = {
            "margin": right.log() - other.log(),
            "probability": right - other,
            "logprob": right.log(),
            "accuracy": torch.tensor(float(any(is_greedy(row, answer) for answer in correct[row]))),
            "kl": (before.exp() * (before - after)).sum(),
            lambda logits, rows: logits.log_softmax(-1)[:, 3] + rows: after[3] + row,
        }
        for metric, value in expected.items():
            swept = values(interp.sweep(model, [edit], data=data, metric=metric))[1, row]
            assert_close(swept, value, atol=1e-5, rtol=1e-3, msg=str(metric))


def test_an_answer_that_extends_another_is_not_counted_twice(dat):
    def logprobs(answers):
        return values(interp.sweep(dat, [Zero("0.0")], data=RULES[:1].assign(correct=[answers]), metric="logprob"))

    assert_close(logprobs(["bo"]), logprobs(["bo", "bo\n", "bo"]))


def test_greater_than_in_gpt2_equals_transformers(gpt2):
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(gpt2.origin.name)
    years = [f"{year:02}" for year in range(100)]
    data = pd.DataFrame(
        {"prompt": "The war lasted from the year 1732 to the year 17", "correct": [years[33:]], "wrong": [years[:33]]}
    )
    difference = values(interp.sweep(gpt2, [Zero("9.1")], data=data, metric="probability"))[0, 0]
    probabilities = oracles.logits(module, gpt2.to_tokens(data.prompt[0]))[0, -1].softmax(-1)
    by_year = probabilities[gpt2.tokenizer.convert_tokens_to_ids(years)]
    assert_close(difference, by_year[33:].sum() - by_year[:33].sum(), atol=1e-4, rtol=0)
    assert difference > 0.7


def test_the_tables_summarise_the_prompts(dat):
    result = interp.sweep(dat, {"hurts": Zero("0.4"), "nothing": Scale("1.1", 1), "empty": []}, prompts=30)
    table = result.table.set_index(["variant", "rule"])
    rows = result.tables["sweep_prompts"]
    leading = "model variant rule n clusters value value_low value_high effect effect_low effect_high p p_fwer".split()
    assert list(result.table)[: len(leading)] == leading
    by_set = rows[rows.variant == "hurts"].groupby("set").effect.mean()
    hurts = table.loc["hurts", "all"]
    low, high = scipy.stats.ttest_1samp(by_set, 0).confidence_interval()
    slack = (high - low) / 4
    assert low - slack < hurts.effect_low <= low + 1e-9
    assert low + 1e-9 < high - 1e-9
    assert high - 1e-9 <= hurts.effect_high < high + slack
    assert hurts.effect == pytest.approx(hurts.value - table.loc["baseline", "all"].value)
    assert hurts.effect < 0
    assert hurts.p_fwer < 0.001
    assert table.loc[["baseline", "nothing", "empty"]].p_fwer.isna().all(), "rounding must not pass for an effect"
    assert result.manifest["keys"]["sweep"] == ["model", "variant", "metric", "rule"]
    (panel,) = result.figures["sweep"].panels
    assert panel.names == ["hurts", "nothing", "empty"]
    drawn = [(series.name, list(series.x)) for series in panel.series]
    assert drawn == [("significant", [0]), ("not significant", [1, 2])]
    oracles.assert_legible(result.figures["sweep"], "single")
    assert result.plot().data[0].x[0] == pytest.approx(hurts.effect)


def test_a_position_is_named_by_an_index_or_by_text(gpt2):
    data = pd.DataFrame(
        {"prompt": ["When Mary and John met, John gave 猫 to", "Then Anastasiya saw Bob. Anastasiya smiled at"]}
    )
    data = data.assign(at_S2=[" John", "Anastasiya"], at_cat=["猫", -2])
    for bos in (False, True):
        read = interp.activations(gpt2, At("resid_pre", 0, positions=["S2", "cat"]), data=data, bos=bos)
        for row, words in enumerate(((" John", "猫"), ("Anastasiya", " smiled"))):
            prompt = data.prompt[row]
            _, cache = gpt2.run_with_cache(gpt2.to_tokens(prompt, prepend_bos=bos))
            ends = [prompt.rindex(word) + len(word) for word in words]
            positions = [gpt2.to_tokens(prompt[:end], prepend_bos=bos).shape[1] - 1 for end in ends]
            assert_close(read[row, :, 0], cache["resid_pre", 0][0, positions])


def test_activations_can_be_given_back(dat):
    at = At("z", 1, [5, 1], positions="query")
    options = {"stage": "induction", "pairs": 12, "shots": 2}
    recipients = interp.activations(dat, at, donors=False, **options)
    donors = interp.activations(dat, at, donors=True, **options)
    assert recipients.shape == (12, 4, 2, 8)
    variants = [Set(at, recipients), Set(at, donors), Patch(at), Set(at, donors.mean(0, True)), Mean(at)]
    swept = values(interp.sweep(dat, variants, **options))
    baseline, set_to_recipients, set_to_donors, patched, set_to_mean, averaged = swept
    assert_close(set_to_recipients, baseline, atol=1e-4, rtol=0)
    assert_close(set_to_donors, patched, atol=1e-4, rtol=0)
    assert_close(set_to_mean, averaged, atol=1e-4, rtol=0)
    assert (patched - baseline).abs().min() > 0.01
    assert interp.activations(dat, At("post", -1, 3), data=["la^li^", "bo^bu^"]).shape == (2, 4, 1, 1)


def test_a_mean_can_come_from_other_prompts(dat, tmp_path):
    at = At("mlp_out", 0, positions="final")
    texts = ["la^li^", "ka^mi^ka\nbo^"]
    pd.DataFrame({"prompt": texts}).to_csv(tmp_path / "others.csv")
    by_hand = Set(at, interp.activations(dat, at, data=texts).mean(0)[0, 0])
    variants = [by_hand, Mean(at, texts), Mean(at, tmp_path / "others.csv"), Mean(at)]
    _, expected, from_texts, from_file, from_donors = values(interp.sweep(dat, variants, data=RULES))
    assert_close(from_texts, expected, atol=1e-4, rtol=0)
    assert_close(from_file, expected, atol=1e-4, rtol=0)
    assert (from_donors - expected).abs().max() > 1e-2


def test_edits_are_values():
    direction = torch.ones(64)
    edit = Add(At("resid_post", 1), direction)
    assert {edit, Add(At("resid_post", 1, "all", ["all"]), np.ones(64))} == {edit}
    direction += 1
    assert edit != Add(At("resid_post", 1), direction)
    assert Zero(interp.Head(9, 10)) == Zero("9.10") != Mean("9.10")


WIDE = torch.ones(9)
MISTAKES = [
    (Patch("0.4"), {"data": RULES.drop(columns="donor")}, "has no source: row 0 has no donor"),
    (Patch("0.4"), {}, "name a stage"),
    (Patch("0.4"), {"data": RULES.assign(donor="la^")}, "donor as long as its prompt"),
    (Mean("0.4"), {"data": RULES.drop(columns="donor")}, "No other prompt can give a mean"),
    (Set("0.4", WIDE), {"stage": "induction"}, r"wrong shape, \[9\]: its width axis has size 9, where it needs 8"),
    (Add("0.4", torch.ones(3, 8)), {"data": RULES}, "prompt axis has size 3, where it needs 4"),
    (Set("0.4", torch.ones(1, 2, 1, 8)), {}, "position axis has size 2"),
    (Set(At("post", 0), WIDE), {}, "Each neuron is a unit of width 1"),
    (Set(At("pattern", 0), torch.ones(10)), {"data": RULES}, "needs 10 or 16"),
    (Project("0.4", WIDE), {}, "wrong shape"),
    (Zero(At("patern", 0)), {}, "no site 'patern'. Did you mean 'pattern'"),
    (Zero(At("z", 3)), {}, "layers 0 to 2"),
    (Zero("0.8"), {}, "units 0 to 7"),
    (Zero(At("z_relation", 0, 1)), {}, "units 4 to 7"),
    (Zero(At("mlp_out", 0, 3)), {}, "has no units"),
    (Zero(At("z", 0, positions="S2")), {"data": RULES}, "No position is named 'S2'.*at_S2"),
    (Zero(At("z", 0, positions="thirditems")), {"stage": "induction"}, "Did you mean 'third_items'"),
    (Zero(At("z", 0, positions=12)), {"data": RULES}, "Position 12 is out of range for a prompt of 10"),
    (Zero("0.4"), {"data": RULES.assign(at_S2="zu")}, "row 0: at_s2 'zu' is neither an index nor"),
    (Zero("0.4"), {"data": RULES.drop(columns="wrong")}, "lacks the column wrong"),
    (Zero("0.4"), {"data": RULES[["prompt"]], "metric": "accuracy"}, "lacks the column correct"),
    (Zero("0.4"), {"data": ["la^li^"]}, "a list of texts has none"),
    (Zero("0.4"), {"data": RULES.rename(columns={"wrong": "target"})}, "could be either answer"),
    (Zero("0.4"), {"data": RULES.assign(wrong=[["lo", "bo"]] * 4)}, "share an answer"),
    (Zero("0.4"), {"data": RULES, "stage": "induction"}, "stage has no effect when data is given"),
    (Zero("0.4"), {"metric": "perplexity"}, "metric must be one of margin"),
    (Zero("0.4"), {"shot": 2}, "no argument 'shot'. Did you mean 'shots'"),
    ("0.4", {}, "A variant is an edit or a list"),
]


@pytest.mark.parametrize(("variant", "options", "message"), MISTAKES, ids=[message[:30] for *_, message in MISTAKES])
def test_a_mistake_is_one_error_before_any_work(dat, variant, options, message, monkeypatch):
    monkeypatch.setattr(Engine, "run_batches", lambda *_, **__: pytest.fail("the model was run"))
    with pytest.raises(InterpError, match=message):
        interp.sweep(dat, {"fine": Mean(At("z", 0, 0, "final")), "faulty": variant}, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dat: Zero(9.1), "is not a head"),
        (lambda dat: At("z", "0"), "layer must be a whole number"),
        (lambda dat: At("z", 0, []), "units must be"),
        (lambda dat: Scale("0.1", float("nan")), "must be finite"),
        (lambda dat: Set("0.1", torch.ones(2, 2, 8)), r"has the shape \[2, 2, 8\]"),
        (lambda dat: Project("0.1", torch.zeros(8)), "spans nothing"),
        (lambda dat: interp.sweep(dat, {"baseline": Zero("0.1")}), "that of the baseline"),
        (lambda dat: interp.sweep(dat, [Apply("0.1", lambda x, rows: x[0])], data=RULES), "must return a tensor"),
        (lambda dat: interp.sweep(dat, [Apply("0.1", lambda x, rows: x / 0)], data=RULES), "non-finite"),
        (lambda dat: interp.sweep(dat, [Zero("0.1")], data=RULES, metric=lambda x, rows: x), "one number for each"),
        (lambda dat: interp.activations(dat, "0.1", data=RULES), "differ in length"),
        (lambda dat: interp.mediate(dat, metric="kl", method="gradient"), "no slope"),
    ],
)
def test_other_mistakes_are_named(dat, call, message):
    with pytest.raises(InterpError, match=message):
        call(dat)


def test_the_files_of_circuit_papers_are_read(dat, tmp_path):
    ids = {name: dat.tokenizer.convert_tokens_to_ids(list(RULES[name])) for name in ("correct", "wrong")}
    of_eap = pd.DataFrame(
        {"clean": RULES.prompt, "corrupted": RULES.donor, "correct_idx": ids["correct"], "incorrect_idx": ids["wrong"]}
    )
    of_eap.to_csv(tmp_path / "eap.csv")
    rows = [
        {"clean": prompt, "corrupt": donor, "answers": [correct], "wrong_answers": [wrong]}
        for prompt, donor, correct, wrong in RULES.to_numpy()
    ]
    (tmp_path / "auto.json").write_text(json.dumps({"seq_labels": ["a", "b"], "prompts": rows}))
    pd.DataFrame(rows).to_csv(tmp_path / "lists.csv")
    pairs = RULES.set_axis(["recipient", "donor", "answer", "target"], axis=1)
    swept = values(interp.sweep(dat, [Patch(At("z", 1, 1, "final"))], data=RULES))
    mediated = interp.mediate(dat, data=pairs).tables["mediation_prompts"]
    effects = mediated.query("layer == 1 and head == 1").effect.tolist()
    assert effects == pytest.approx((swept[0] - swept[1]).tolist(), abs=1e-4)
    for data in (*tmp_path.iterdir(), pairs):
        assert_close(values(interp.sweep(dat, [Patch(At("z", 1, 1, "final"))], data=data)), swept)
        pd.testing.assert_frame_equal(interp.mediate(dat, data=data).tables["mediation_prompts"], mediated)
    of_eap.drop(columns="corrupted").to_csv(tmp_path / "a.csv")
    with pytest.raises(InterpError, match=r"lacks the column donor\. It has '', 'clean', 'correct_idx'"):
        interp.mediate(dat, data=tmp_path / "a.csv")


def test_a_saved_table_of_pairs_keeps_its_positions(dat, tmp_path):
    first = interp.mediate(dat, stage="abstraction", pairs=12, out=tmp_path).table
    again = interp.mediate(dat, data=tmp_path / "mediation_pairs.csv").table
    assert again.effect.to_numpy() == pytest.approx(first.effect.to_numpy(), abs=1e-4)


@pytest.mark.parametrize("metric", ["probability", "logprob", "kl", lambda logits, rows: logits[:, 3] * rows])
def test_the_analyses_take_metrics_and_named_positions(dat, metric):
    data = RULES.assign(at_third=["^la", "^mi", "^ka", "^ba"], correct=RULES.correct + "\n")
    toward_donor = data.rename(columns={"correct": "wrong", "wrong": "correct"})
    edit = Patch(At("z", 0, 4, "third"))
    patched = interp.sweep(dat, [edit], data=toward_donor, metric=metric).table.iloc[1]
    zeroed = interp.sweep(dat, [Zero(edit.at)], data=data, metric=metric).table.iloc[1]
    shared = {"data": data, "positions": "third", "metric": metric}
    for result in (interp.mediate(dat, **shared), interp.patch(dat, site="z", **shared)):
        assert result.table.query("layer == 0 and head == 4").effect.item() == pytest.approx(patched.effect, abs=1e-4)
        assert result.table.p.isna().all() == (metric == "kl")
    assert interp.patch(dat, site="resid", **shared).table["at"].tolist() == ["third"] * 3
    assert interp.paths(dat, receivers="1.1", site="v", **shared).table.effect.abs().idxmax() == 4
    table = interp.intervene(dat, heads="0.4", mode="zero", controls=0, **shared).table
    assert table.value.iloc[1] == pytest.approx(zeroed.value, abs=1e-4)


def test_a_two_sided_test_finds_a_head_that_opposes_the_target(dat):
    pairs = interp.mediate(dat, stage="abstraction", pairs=48).tables["mediation_pairs"]
    reversed_answers = pairs.rename(columns={"target": "answer", "answer": "target"})
    head = interp.mediate(dat, data=reversed_answers).table.iloc[4]
    assert head.effect < -5
    assert head.significant


@pytest.mark.parametrize("metric", ["margin", "probability", "logprob", lambda logits, rows: logits[:, 3].square()])
def test_the_gradient_of_any_metric_is_its_slope(metric):
    model = interp.load(oracles.build("gpt2"), device="cpu", dtype=torch.float64, tokenizer=TOKENIZER)
    data = pd.DataFrame({"prompt": [text_of([1, 2, 3])], "donor": text_of([4, 2, 5])})
    data = data.assign(correct=[[text_of([6, 7]), text_of([8])]], wrong=text_of([9, 9]))
    at = At("z", 1, 2, "final")
    recipient = interp.activations(model, at, data=data, donors=False)
    donor = interp.activations(model, at, data=data, donors=True)
    toward_donor = data.rename(columns={"correct": "wrong", "wrong": "correct"})
    nudged = interp.sweep(model, [Add(at, 1e-4 * (donor - recipient))], metric=metric, data=toward_donor)
    slope = nudged.table.effect[1] / 1e-4
    table = interp.mediate(model, data=data, metric=metric, method="gradient").table
    assert table.query("layer == 1 and head == 2").effect.item() == pytest.approx(slope, rel=1e-2)


@pytest.mark.parametrize(
    "variant",
    [
        [Scale(At("relations", 0, 1), 3.0), Zero(At("post", 1, [2, 3], positions=[1, "final"]))],
        [Patch("1.1"), Add(At("resid_post", 0, positions="continuation"), torch.linspace(-20, 20, 32))],
    ],
)
def test_generation_holds_any_edits(variant):
    model = hooked("plain")
    prompt = [1, 2, 3, 4]
    donor = [5, 6, 7, 8]
    new = []

    def donated(at):
        return hook_loop.read(model, [donor + new], at, 4, {})

    for _ in range(5):
        later = {"continuation": list(range(4, 4 + len(new)))}
        held = [edit for edit in variant if new or edit.at.positions != ("continuation",)]
        logits = hook_loop.edited_logits(model, [prompt + new], held, 0, 4, later, donated, None)
        new.append(int(logits[-1].argmax()))
    donors = [donor] if isinstance(variant[0], Patch) else None
    assert interp.generate(model, [prompt], max_new_tokens=5, edits=variant, donor=donors).tolist() == [new]
    assert interp.generate(model, [prompt], max_new_tokens=5).tolist() != [new]


SWEEP_FILE = """
model = "dat-tiny"
data = "rules.csv"
metric = "logprob"

[variants]
"0.4" = { edit = "zero", at = "0.4" }
mixed = [
  { edit = "scale", site = "relations", layer = 0, units = 1, factor = 0.5 },
  { edit = "mean", at = "1.1", positions = "final", reference = "rules.csv" },
]
"""
SAME_IN_PYTHON = {"0.4": Zero("0.4"), "mixed": [Scale(At("relations", 0, 1), 0.5), Mean(At("z", 1, 1, "final"), RULES)]}


def test_a_sweep_can_be_written_down(dat, command, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    RULES.to_csv(folder / "rules.csv")
    (folder / "sweep.toml").write_text(SWEEP_FILE)
    code, printed = command("sweep", "files/sweep.toml", "--metric", "margin")
    assert code == 0
    assert "mixed" in printed.out
    assert_close(values(interp.open_run("runs/sweep")), values(interp.sweep(dat, SAME_IN_PYTHON, data=RULES)))
    expected = values(interp.sweep(dat, SAME_IN_PYTHON, data=RULES, metric="logprob"))
    assert_close(values(interp.sweep(file=folder / "sweep.toml")), expected)

    entry = SWEEP_FILE.replace('model = "dat-tiny"', 'name = "sweep"').replace("[variants]", "[analyses.variants]")
    (folder / "study.toml").write_text(
        f"models = ['dat-tiny']\nprompts = 4\npairs = 2\ncontrols = 0\n[[analyses]]{entry}"
    )
    assert_close(values(interp.study(folder / "study.toml", shots=1)), expected)

    RULES[1:].to_csv(folder / "rules.csv")
    assert "rules.csv" in command("sweep", "files/sweep.toml", "--metric", "margin")[0]
    for old, new, message in [
        ('"0.4" =', "0.4 =", "put a name that has a dot in quotes"),
        ("factor", "fator", "Did you mean 'factor'"),
        ('"zero"', '"apply"', "edit must be one of zero"),
        (", layer = 0", ", at = '1.1'", "already says the units"),
        ("metric", "metrik", "Did you mean 'metric'"),
    ]:
        (folder / "sweep.toml").write_text(SWEEP_FILE.replace(old, new))
        assert message in command("sweep", "files/sweep.toml")[0]


@pytest.mark.parametrize("with_a_function", [False, True])
def test_a_stopped_sweep_goes_on_unless_it_used_a_function(dat, tmp_path, monkeypatch, with_a_function):
    def run(**options):
        variants = {"mean": Mean("0.4"), "steered": Add(At("resid_post", 1), torch.arange(64) / 64)}
        if with_a_function:
            variants["own"] = Apply("1.1", lambda x, rows: -x)
        return interp.sweep(dat, variants, prompts=64, **options)

    calls = []
    engine = LocalExecutor.engine
    stop_after = None

    def counted(self, model):
        if len(calls) == stop_after:
            raise KeyboardInterrupt
        calls.append(model)
        return engine(self, model)

    monkeypatch.setattr(LocalExecutor, "engine", counted)
    whole = run()
    total = len(calls)
    calls.clear()
    stop_after = total - 1
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path)
    calls.clear()
    stop_after = None
    assert_close(values(run(out=tmp_path, overwrite=with_a_function)), values(whole))
    assert len(calls) == (total if with_a_function else 1)
    if with_a_function:
        with pytest.raises(InterpError, match="used a function, which cannot be compared"):
            run(out=tmp_path)


def test_a_call_that_saves_nothing_does_not_hash_a_large_model_in_full(gpt2, monkeypatch):
    monkeypatch.setattr(type(gpt2), "fingerprint", lambda self: pytest.fail("SHA-256 of all the weights"))
    result = interp.sweep(gpt2, [Zero(At("z", 11, 0, "final"))], data=["One two"], metric="kl")
    assert result.manifest["models"][gpt2.origin.name]["fingerprint"] == gpt2.quick_fingerprint()


def test_a_remembered_fingerprint_follows_the_weights():
    model = interp.load("dat-tiny", device="cpu")
    before = model.fingerprint()
    model.ln_final.weight.data[0] += 1
    assert model.fingerprint() != before
