"""`Generated`, the metric of what a model says, and `generate` on a table."""

import re
from pathlib import Path

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from hook_loop import LETTERS, text_of
from pandas.testing import assert_frame_equal

import interp
from interp import InterpError
from interp.analyses.generation_scores import has_any
from interp.edits import Add, At, Block, Patch, Scale, Zero, each
from interp.engine import generation
from interp.engine.experiment import Experiment
from interp.metrics import Generated
from interp.models.loading.tokenizer import word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

ROWS = pd.DataFrame(
    {
        "prompt": ["la^li^la\nbo^bu^", "ka^mi^mi\nlo^lu^", "bo^la^bo\nli^ka^ka\nmi^lo^"],
        "donor": ["li^la^la\nbo^bu^", "mi^ka^mi\nlo^lu^", "bo^la^la\nli^ka^ka\nmi^lo^"],
        "correct": ["bo", "lu", "lo"],
        "wrong": ["bu", "lo", "mi"],
    }
)
PLAIN = ROWS.drop(columns="donor")
BROKEN = {"broken": Zero(At("z"))}
MANUAL = (Path(__file__).parents[1] / "docs" / "generation.md").read_text(encoding="utf-8")


def length(texts, rows):
    return [len(text) for text in texts]


def sweep(model, variants=BROKEN, metric=None, data=PLAIN, **options):
    return interp.sweep(model, variants, data=data, metric=metric or Generated(length, 4), progress=False, **options)


def test_a_prompts_value_is_the_mean_score_of_its_samples_and_prompts_are_the_clusters(dat):
    def score(texts, rows):
        return np.array([text.count("a") for text in texts]) + 10 * rows

    result = sweep(dat, metric=Generated(score, 6, samples=5, temperature=5))
    texts = result.tables["sweep_texts"]
    assert list(texts)[:5] == ["model", "variant", "trial", "sample", "text"]
    assert len(texts) == 2 * 3 * 5
    assert texts.text.nunique() > 20
    scores = texts.text.str.count("a") + 10 * texts.trial
    assert texts["generated score"].tolist() == scores.tolist()
    means = scores.groupby([texts.variant, texts.trial]).mean()
    assert result.tables["sweep_prompts"].value.tolist() == pytest.approx(means.tolist())
    expected = interp.summarise((means["broken"] - means["baseline"]).to_frame("effect"), "effect").iloc[0]
    row = result.table.iloc[1]
    columns = ["n", "clusters", "effect", "effect_low", "effect_high", "p"]
    assert row[columns].tolist() == pytest.approx(expected[columns].tolist())


def test_a_row_has_the_same_random_numbers_in_every_variant_and_in_generate(dat):
    variants = {"nothing": Scale("0.4", 1), "a little": Scale("0.4", 1.01)} | BROKEN
    metric = Generated(length, 6, samples=10, temperature=5)

    def texts(**options):
        table = sweep(dat, variants, metric, **options).tables["sweep_texts"]
        return table.pivot(index=["trial", "sample"], columns="variant", values="text")

    first = texts()
    agreement = first.eq(first.baseline, axis=0).mean()
    assert agreement["nothing"] == 1
    assert agreement["a little"] > 0.8
    assert agreement["broken"] < 0.2
    assert_frame_equal(texts(data=PLAIN[1:]).loc[0], first.loc[1])
    assert (texts(seed=1).baseline != first.baseline).mean() > 0.5
    assert interp.generate(dat, data=PLAIN, max_new_tokens=6, temperature=5) == first.baseline[:, 0].tolist()


def test_one_greedy_token_with_the_correct_answer_is_the_accuracy(dat):
    variants = each(Patch(At("z", positions="third_items")), "layer")
    metrics = ["accuracy", Generated("correct", 1)]
    table = interp.sweep(dat, variants, stage="abstraction", pairs=12, metric=metrics, progress=False).table
    accuracy, correct = (rows.drop(columns="metric").reset_index(drop=True) for _, rows in table.groupby("metric"))
    assert correct.effect.min() < -0.5
    assert correct.effect_normalised.max() > 0.5
    assert_frame_equal(correct, accuracy, check_dtype=False)


def test_the_loss_is_the_unedited_models_on_the_text_and_its_end():
    module = oracles.build("llama")
    model = interp.load(module, tokenizer=word_tokenizer(LETTERS), device="cpu")
    prompts = [[1, 5, 9], [4, 4, 8, 6, 3]]
    to_the_end = {"ends": Add(At("resid_post", -1), 100 * module.lm_head.weight[40])}
    metric = Generated("loss", 5, samples=2, temperature=1)
    texts = sweep(model, BROKEN | to_the_end, metric, list(map(text_of, prompts))).tables["sweep_texts"]
    assert model.end_tokens == {2}, "so the tokenizer's end token, 40, is another one"
    assert texts.query("variant == 'ends'").text.tolist() == [""] * 4
    for _, row in texts[~texts.ended | (texts.variant == "ends")].iterrows():
        new = [LETTERS.index(letter) for letter in row.text] or [40]
        ids = torch.tensor([prompts[row.trial] + new])
        labels = torch.tensor([[-100] * len(prompts[row.trial]) + new])
        assert row["generated loss"] == pytest.approx(module(ids, labels=labels).loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "phrase", "is_there"),
    [
        ("A Wedding!", "wedding", True),
        ("weddings", "wedding", False),
        ("heart of art", "art", True),
        ("a cat", "A", False),
        ("in New York.", "New York", True),
        ("It is 4.", "4", True),
        ("4.5, 1,400, 14, 0.4 or -4", "4", False),
        ("-4", "-4", True),
        ("c++ or c", "c++", True),
        ("cat", ".", False),
        ("答案是北京。", "北京", True),
        ("", "a", False),
    ],
)
def test_a_phrase_must_stand_whole(text, phrase, is_there):
    assert has_any(text, ["zebra", phrase]) == is_there


SWEEP_FILE = """
format_version = 2
model = "dat-tiny"
data = ["la^li^la\\nbo^bu^", "ka^mi^mi\\nlo^lu^"]
metric = [
  { metric = "generated", score = "words", words = ["bo", "ka"], max_new_tokens = 2 },
  { metric = "generated", score = "loss", max_new_tokens = 2 },
]
variants.broken = { edit = "zero", site = "z" }
"""


def test_ready_made_scores_work_from_a_file_and_from_the_command_line(command, tmp_path):
    (tmp_path / "sweep.toml").write_text(SWEEP_FILE)
    status, printed = command("sweep", "sweep.toml", "--out", "run")
    assert status == 0
    assert "baseline  'bo\\n'" in printed.out
    assert "has any of 'bo' and 'ka'" in printed.out
    table = interp.open_run("run").table.set_index(["metric", "variant"])
    assert table.value["generated words", "baseline"] == 0.5
    assert table.effect["generated loss", "broken"] > 1
    flag = '{metric = "generated", score = "words", words = "lu", max_new_tokens = 1}'
    assert command("sweep", "sweep.toml", "--metric", flag, "--out", "other")[0] == 0
    assert interp.open_run("other").table.value[0] == 0.5


def test_generated_text_stays_text(tmp_path):
    awkward = ["=", "<", "\x1b", "\r", "\0", '"', ",", "'", " ", "$"]
    module = oracles.build("llama")
    model = interp.load(module, tokenizer=word_tokenizer([*LETTERS[:30], *awkward]), device="cpu")
    variants = {token: Add(At("resid_post", -1), 100 * module.lm_head.weight[token]) for token in range(30, 41)}
    result = sweep(model, variants, data=[text_of([1, 3]), text_of([4])], out=tmp_path)
    texts = result.tables["sweep_texts"].text
    assert texts[2::2].tolist() == [4 * character for character in awkward] + [""]
    assert interp.open_run(tmp_path).tables["sweep_texts"].text.tolist() == texts.tolist()
    assert ",'====," in (tmp_path / "sweep_texts.csv").read_text()

    shown = sweep(model, {token: variants[token] for token in (31, 32)}, data=[text_of([1, 3])])
    assert "&lt;&lt;&lt;&lt;" in shown._repr_html_()
    assert "\\x1b" in repr(shown)
    assert "\x1b" not in repr(shown)


def fails(texts, rows):
    raise ConnectionError("the judge is away")


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda texts, rows: [1.0], r"was given \d texts, and returned the shape \[1\]"),
        (lambda texts, rows: np.where(rows == 1, np.nan, 0), "returned nan for the text .* of row 1"),
        (lambda texts, rows: texts, "must return a list with one number"),
        (lambda texts, rows: None, "returned None"),
        (fails, r"raised ConnectionError \(the judge is away\)"),
    ],
)
def test_a_score_that_fails_loses_no_text(dat, score, message, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(interp.ScoreError, match=message) as failure:
        sweep(dat, metric=Generated(score, 4), out=tmp_path / "run")
    monkeypatch.setattr(generation, "decode", None)  # so the second attempt must find the texts
    texts = sweep(dat, out=tmp_path / "run").tables["sweep_texts"].text.tolist()
    assert failure.value.texts.text.tolist() == texts
    (file,) = re.findall(r"in the file (.*)\.$", str(failure.value))
    assert pd.read_csv(file).text.tolist() == texts


def test_a_sweep_with_a_function_goes_on_after_a_stop_and_is_never_reused_once_finished(dat, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_RUNS_PER_SHARD", 2)
    expected = sweep(dat)
    decode = generation.decode
    shards = []

    def stopping(*arguments):
        shards.append(arguments)
        if len(shards) == 3:
            raise KeyboardInterrupt
        return decode(*arguments)

    monkeypatch.setattr(generation, "decode", stopping)
    with pytest.raises(KeyboardInterrupt):
        sweep(dat, out=tmp_path)
    assert_frame_equal(sweep(dat, out=tmp_path).tables["sweep_texts"], expected.tables["sweep_texts"])
    assert len(shards) == 4
    with pytest.raises(InterpError, match="a function that scores texts"):
        sweep(dat, out=tmp_path)


def test_mistakes_are_refused_before_any_work(dat, monkeypatch):
    monkeypatch.setattr(generation, "decode", None)
    room = dat.cfg.max_length - 16 + 1
    fixed_source = Patch(At("resid_post", 0), source=At("resid_post", 1, positions="prompt"))
    for call, message in (
        (lambda: sweep(dat, metric=Generated("loss", room + 1)), f"row 2 has 16 tokens.* to {room} or fewer"),
        (lambda: interp.generate(dat, "la^", max_new_tokens=10**6), "would pass the context"),
        (lambda: sweep(dat, metric=Generated("loss", 1000, 10**6, 1)), "above the limit"),
        (lambda: sweep(dat, method="gradient"), "Generated text has no gradient"),
        (lambda: sweep(dat, method="screen"), "Generated text has no gradient"),
        (lambda: sweep(dat, metric=[Generated("loss", 2), Generated("correct", 3)]), "the same max_new_tokens"),
        (lambda: sweep(dat, metric=Generated("correct"), data=PLAIN[["prompt"]]), "correct"),
        (lambda: sweep(dat, [Block(At("pattern", 0, positions="continuation", keys="all"))]), "every key blocked"),
        (lambda: sweep(dat, [fixed_source]), "only one of the place and its source"),
        (lambda: sweep(dat, metric={"metric": "generated", "score": "loss", "sample": 2}), "mean 'samples'"),
        (lambda: interp.mediate(dat, metric=Generated("correct")), "interp.sweep"),
        (lambda: interp.sweep("dat-vision-tiny", BROKEN, metric=Generated("loss")), "needs a language model"),
        (lambda: Generated("fluency"), "score must be one of"),
        (lambda: Generated(len), r"function of \(texts, rows\)"),
        (lambda: Generated("words"), "needs some"),
        (lambda: Generated("loss", words=["a"]), "words has no effect"),
        (lambda: Generated("loss", samples=2), "every sample is the same"),
        (lambda: Generated("loss", 0), "max_new_tokens must be"),
        (lambda: Generated("loss", temperature=float("nan")), "temperature must be"),
        (lambda: interp.generate(dat), "either a prompt or data"),
        (lambda: interp.generate(dat, "la^", data=ROWS), "either a prompt or data"),
        (lambda: interp.generate(dat, data=ROWS, donor="la^", edits=Patch("0.4")), "donor has no effect"),
        (lambda: interp.generate(dat, "la^", columns={"prompt": "text"}), "columns has no effect"),
    ):
        with pytest.raises(InterpError, match=message):
            call()


def test_generate_takes_a_table_with_donors_and_named_positions(dat):
    rows = ROWS[:2].rename(columns={"prompt": "text"}).assign(at_example=[[0, 1, 2, 3, 4, 5]] * 2)
    options = {"data": rows, "columns": {"prompt": "text"}, "max_new_tokens": 1}
    assert interp.generate(dat, **options) == ["bo", "lu"]
    assert interp.generate(dat, edits=Patch(At("resid_pre", 1, positions="example")), **options) == ["bu", "lo"]


def test_a_chats_reply_is_its_last_message_of_the_assistant():
    tokenizer = word_tokenizer(LETTERS)
    tokenizer.chat_template = "{% for m in messages %}" + LETTERS[0] + "{{ m.content }}" + LETTERS[1] + "{% endfor %}"
    model = interp.load(oracles.build("llama"), tokenizer=tokenizer, device="cpu")

    def chat(*contents):
        roles = ["user", "assistant"] * 2
        return [{"role": role, "content": text_of(ids)} for role, ids in zip(roles, contents, strict=False)]

    chats = [chat([5, 6], [7], [5, 6], [5, 6]), chat([8], [9, 8], [9, 8])]
    at_reply = interp.activations(model, At("embed", positions="reply"), data=[{"prompt": c} for c in chats])
    assert torch.equal(at_reply[:, :, 0], model.W_E[torch.tensor([[5, 6], [9, 8]])])
    zeroed = [Zero(At("embed", positions=positions)) for positions in ("reply", [12, 13], [8, 9])]
    values = sweep(model, zeroed, "kl", [{"prompt": chats[0]}]).table.value
    assert values[1] == pytest.approx(values[2])
    assert values[1] != pytest.approx(values[3])
    assert interp.generate(model, data=[{"prompt": c} for c in chats]) == interp.generate(model, chats)
    with pytest.raises(InterpError, match="reply"):
        sweep(model, zeroed, "kl", [{"prompt": chat([5])}])


def recipe(heading):
    """Give the blocks of code under a heading of the manual: the data, the recipe, and any more."""
    section = MANUAL.split(f"## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall("^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    assert len(blocks[1].splitlines()) <= 6
    return blocks


@pytest.mark.slow
def test_the_recipe_for_a_dat_writes_what_plain_hooks_make_it_write(capsys):
    assert recipe("Steering a chat model, and its cost")
    names = {"interp": interp, "Generated": Generated} | vars(interp.edits)
    exec("".join(recipe("What a DAT writes when its rule is patched")), names)
    assert "".join(line.rstrip() + "\n" for line in capsys.readouterr().out.splitlines()) in MANUAL
    dat = names["dat"]
    result = names["result"]
    rows = result.tables["sweep_data"]
    _, donated = dat.run_with_cache(rows.donor.tolist())
    third_items = [4, 10, 16, 22]
    heads = list(zip(names["top"].layer, names["top"]["head"], strict=True))[:2]

    def patch(z, layer, head):
        return donated["z", layer][:, third_items, head]

    logits = oracles.edited_logits(dat, rows.prompt.tolist(), heads, third_items, patch)
    texts = result.tables["sweep_texts"].query("variant == 'heads 2'").text
    assert texts.tolist() == dat.to_string(logits[:, -1:].argmax(-1))
    oracles.assert_legible(result.figure(), "single")


def test_a_grid_gives_each_cell_its_own_texts():
    options = {"prompts": 4, "metric": [Generated("correct", 1), Generated("loss", 1)], "progress": False}
    models = ["dat-tiny", "transformer-tiny"]
    grid = interp.sweep(models, BROKEN, vary={"seed": [0, 1]}, **options)
    cell = grid.tables["sweep_texts"].query("model == 'transformer-tiny' and seed == 1")
    one_seed = interp.sweep(models[::-1], BROKEN, seed=1, **options)
    alone = one_seed.tables["sweep_texts"].query("model == 'transformer-tiny'")
    assert_frame_equal(cell[list(alone)].reset_index(drop=True), alone)
    assert "Texts of transformer-tiny after prompt 0" in repr(one_seed)


def test_with_similar_items_each_prompt_is_continued_by_its_own_draws_model(dat):
    alike = Experiment.alone(dat).with_similar_items(0.9, draws=3)
    table = interp.sweep(alike, [Zero("0.4")], prompts=6, metric=["accuracy", Generated("correct", 1)]).table
    accuracy, correct = (rows.value.tolist() for _, rows in table.groupby("metric"))
    assert correct == accuracy
    assert accuracy[-2] < 1, "the items must be hard to tell apart"
