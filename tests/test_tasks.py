"""Prompts say what they are meant to."""

import re
import string

import pytest
from oracles import identity
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import interp
from interp import InterpError
from interp.data.analogies import Letters
from interp.data.sampler import Sampler
from interp.data.vocabulary import letter_tokens
from interp.models.text import decode


def lines(tokenizer, ids):
    return [line.split("^") for line in decode(tokenizer, ids).split("\n")]


def test_gpt2_has_the_known_number_of_items(gpt2):
    assert len(letter_tokens(gpt2.tokenizer)) == 14_829


@pytest.mark.parametrize("bos", [False, True])
def test_prompts_follow_their_rule_and_positions_decode_to_their_names(gpt2, bos):
    tokenizer = gpt2.tokenizer
    task = identity(tokenizer, shots=3, seed=0, bos=bos)
    prompts = task.prompts(10)
    assert len(prompts) == 20
    for prompt in prompts:
        assert (prompt.tokens[0] == 50256) == bos
        body = prompt.tokens[1:] if bos else prompt.tokens
        assert tokenizer(decode(tokenizer, body)).input_ids == list(body)
        assert len(body) == 22
        *examples, query = lines(tokenizer, body)
        repeated = 0 if prompt.rule == "ABA" else 1
        assert all(line[2] == line[repeated] for line in examples)
        assert len({item for line in (*examples, query) for item in line[:2]}) == 8
        assert decode(tokenizer, [prompt.correct_id]) == query[repeated]
        assert decode(tokenizer, [prompt.wrong_id]) == query[1 - repeated]
        at = {}
        for name, positions in (("final", (-1,)), *prompt.named[:2]):
            at[name] = [decode(tokenizer, [prompt.tokens[position]]) for position in positions]
        assert at == {"third_items": [line[2] for line in examples], "newlines": ["\n"] * 3, "final": ["^"]}


@pytest.mark.parametrize("stage", ["abstraction", "induction", "retrieval"])
@pytest.mark.parametrize("rule", ["ABA", "ABB"])
def test_pairs_are_the_stated_counterfactuals(dat, stage, rule):
    tokenizer = dat.tokenizer

    def solve(ids):
        first, *_, query = lines(tokenizer, ids)
        return tokenizer.convert_tokens_to_ids(query[first.index(first[2])])

    forward, backward = identity(tokenizer, 2, seed=0).pairs(stage, 5, "test", rule)
    assert forward.donor.tokens == backward.tokens
    assert forward.tokens == backward.donor.tokens
    assert forward.cluster == backward.cluster
    for pair in (forward, backward):
        recipient = lines(tokenizer, pair.tokens)
        swapped = [[line[1], line[0], line[2]] for line in recipient]
        expected_donor = [*recipient[:-1], swapped[-1]] if stage == "retrieval" else swapped
        assert lines(tokenizer, pair.donor.tokens) == expected_donor
        assert solve(pair.tokens) == pair.correct_id
        assert solve(pair.donor.tokens) == pair.donor.correct_id
        assert solve(pair.counterfactual.tokens) == pair.wrong_id
        assert pair.wrong_id != pair.correct_id
        assert pair.rule == ("ABA" if recipient[0][0] == recipient[0][2] else "ABB")


def test_prompts_depend_on_the_seed_and_split_but_not_on_their_number(dat):
    def draw(count, seed=0, split="test"):
        return [prompt.tokens for prompt in identity(dat.tokenizer, 4, seed).prompts(count, split)]

    assert len(draw(5)) == 10
    assert draw(20)[:10] == draw(5)
    assert not set(draw(20)) & {*draw(20, seed=1), *draw(20, split="discovery")}


def test_common_tokens_come_before_rare_ones(gpt2):
    def answer_ids(pool):
        return [prompt.correct_id for prompt in identity(gpt2.tokenizer, 1, 0, tokens=pool).prompts(20)]

    assert max(answer_ids("common")) < min(answer_ids("rare"))


@pytest.mark.parametrize(("separator", "message"), [("e", "merges"), ("^|^", "not one token")])
def test_a_separator_that_does_not_stay_one_token_is_refused(gpt2, separator, message):
    with pytest.raises(InterpError, match=message):
        identity(gpt2.tokenizer, 10, 0, separator=separator).prompts(1)


def texts(model, **options):
    return interp.evaluate(model, shots=2, prompts=6, **options).tables["behaviour_prompts"]


@pytest.mark.parametrize(
    ("task", "rule", "prompt", "answers"),
    [
        ("ABBA", "ABBA", r"(?:(\w+)-(\w+)-\2-\1\n){2}(\w+)-(\w+)-\4-", r"\3 \4"),
        ("ABCA,ABCC", "ABCC", r"(?:\w+-\w+-(\w+)-\1\n){2}(\w+)-\w+-(\w+)-", r"\3 \2"),
        ("AAB,ABA,ABB", "AAB", r"(?:(\w+)-\1-(\w+)\n){2}(\w+)-", r"\3 \2"),
    ],
)
def test_a_pattern_asks_for_its_last_repeat(gpt2, task, rule, prompt, answers):
    rows = texts(gpt2, task=task, separator="-").query("rule == @rule")
    assert len(rows) == 6
    assert [re.fullmatch(prompt, text).expand(answers) for text in rows.prompt] == list(rows.correct + " " + rows.wrong)


def test_stages_that_need_a_rival_rule_say_so(dat):
    with pytest.raises(InterpError, match=r"needs two rules.*such as ABBA,ABBB"):
        interp.mediate(dat, task="ABA", stage="induction")
    with pytest.warns(interp.InterpWarning, match="only retrieval"):
        assert set(interp.mediate(dat, task="ABA", pairs=12).table.stage) == {"retrieval"}


def test_the_users_own_items(gpt2, tmp_path):
    items = ["cat", "dog", "fish", "bird", "horse", "007"]
    (tmp_path / "items.csv").write_text("\n".join(["Item", *items]))
    for source in (items, tmp_path / "items.csv", str(tmp_path / "items.csv")):
        prompts = texts(gpt2, items=source).prompt
        assert set(re.findall(r"\w+", " ".join(prompts))) == set(items)
    with pytest.raises(InterpError, match="'hippopotamus' is not one token"):
        texts(gpt2, items=[*items, "hippopotamus"])


def test_letter_strings(gpt2):
    rows = texts(gpt2, task="letters")
    assert not rows.empty
    for row in rows.itertuples():
        step = 1 if row.rule == "successor" else -1
        solved = f"{row.prompt}{row.correct}]".split("\n")
        matches = [re.fullmatch(r"\[(. .) (.)\] \[\1 (.)\]", line) for line in solved]
        assert [ord(match[3]) - ord(match[2]) for match in matches] == [step] * 3
        assert ord(row.correct[1]) - ord(row.wrong[1]) == 2 * step
    forward, _ = Sampler(Letters(), gpt2.tokenizer, 2, seed=0).pairs("induction", 0, "test")
    assert forward.donor.correct_id == forward.correct_id != forward.wrong_id


@pytest.mark.parametrize("relations", [("opposite",), ("opposite", "alike")])
def test_word_analogies(gpt2, tmp_path, relations):
    words = {
        "big": ("small", "large"),
        "fast": ("slow", "quick"),
        "happy": ("sad", "glad"),
        "rich": ("poor", "wealthy"),
        "start": ("stop", "begin"),
        "wise": ("unperspicacious", "sagacious"),
    }
    csv_lines = ["first,second,relation"]
    for word, partners in words.items():
        csv_lines += [f"{word},{partners[index]},{relation}" for index, relation in enumerate(relations)]
    (tmp_path / "words.csv").write_text("\n".join(csv_lines))
    rows = texts(gpt2, task="words", items=tmp_path / "words.csv")
    assert set(rows.rule) == {"opposite", "alike" if len(relations) == 2 else "repeat"}
    for row in rows.itertuples():
        solved = [line.strip().split(": ") for line in (row.prompt + row.correct).split("\n")]
        for first, second in solved:
            partner_by_rule = {"opposite": words[first][0], "alike": words[first][1], "repeat": first}
            assert second == partner_by_rule[row.rule]
        assert "wise" not in row.prompt
    result = interp.mediate(
        gpt2, task="words", items=tmp_path / "words.csv", stage="induction", shots=2, pairs=8, unfiltered=True
    )
    pairs = result.tables["mediation_pairs"]
    assert not pairs.empty
    assert (pairs.target != pairs.answer).all()


def sentencepiece(merged):
    """Return a tokenizer that puts a space before a text, which joins the first letter if that is among `merged`."""
    vocabulary = ["▁", "^", "\n", *string.ascii_lowercase, *(f"▁{letter}" for letter in merged)]
    ids = {token: index for index, token in enumerate(vocabulary)}
    merges = [("▁", letter) for letter in merged]
    backend = Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("kind", ["merged", "apart", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_equal_items_have_equal_ids_when_a_tokenizer_marks_the_start_of_a_text(kind, request):
    if kind == "gpt2":
        backend = Tokenizer.from_str(request.getfixturevalue("gpt2").tokenizer.backend_tokenizer.to_str())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    else:
        tokenizer = sentencepiece(string.ascii_lowercase if kind == "merged" else "")
    prompts = identity(tokenizer, 2, seed=0).prompts(5)
    assert len(prompts) == 10
    for prompt in prompts:
        ids = prompt.tokens
        examples = dict(prompt.named)["examples"]
        back = 4 if prompt.rule == "ABA" else 2
        assert [ids[at - back] for at in prompt.third_items] == [ids[at] for at in prompt.third_items]
        assert (prompt.correct_id, prompt.wrong_id) == (ids[-back], ids[back - 6])
        assert len(examples) == 12
        assert examples[0] + 4 == prompt.third_items[0]
        assert tokenizer(decode(tokenizer, ids).lstrip(" ")).input_ids == list(ids)


def test_an_item_with_two_spellings_is_refused(monkeypatch):
    monkeypatch.setattr(interp.Vocabulary, "marks_start", False)
    with pytest.raises(InterpError, match="becomes different tokens"):
        identity(sentencepiece(string.ascii_lowercase), 2, seed=0)


def test_ruleless_examples_repeat_nothing(dat):
    prompts = identity(dat.tokenizer, 4, seed=0).ruleless(20)
    assert len(prompts) == 40
    for prompt in prompts:
        rows = lines(dat.tokenizer, prompt.tokens)
        assert len({item for line in rows for item in line if item}) == 14
        repeated = 1 if prompt.rule == "ABB" else 0
        assert decode(dat.tokenizer, [prompt.correct_id]) == rows[-1][repeated]
