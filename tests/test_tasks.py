"""Prompts say what they are meant to, and users' files are read as written."""

import json
import re

import pytest

from interp import InterpError
from interp.tasks.files import read_pairs, read_prompts
from interp.tasks.identity import IdentityTask, letter_tokens
from interp.tasks.records import read_records
from interp.text import decode

COLUMNS = ("prompt", "correct", "wrong")


def lines(tokenizer, ids):
    return [line.split("^") for line in decode(tokenizer, ids).split("\n")]


def test_gpt2_has_the_known_number_of_items(gpt2):
    assert len(letter_tokens(gpt2.tokenizer)) == 14_829


@pytest.mark.parametrize("bos", [False, True])
def test_prompts_follow_their_rule_and_positions_decode_to_their_names(gpt2, bos):
    tokenizer = gpt2.tokenizer
    task = IdentityTask(tokenizer, shots=3, seed=0, bos=bos)
    for prompt in task.prompts(10):
        assert (prompt.tokens[0] == 50256) == bos
        body = prompt.tokens[bos:]
        assert tokenizer(decode(tokenizer, body)).input_ids == list(body)
        assert len(body) == 22
        *examples, query = lines(tokenizer, body)
        repeated = 0 if prompt.rule == "ABA" else 1
        assert all(line[2] == line[repeated] for line in examples)
        assert len({item for line in (*examples, query) for item in line[:2]}) == 8
        assert [decode(tokenizer, [each]) for each in (prompt.correct, prompt.wrong)] == [
            query[repeated],
            query[1 - repeated],
        ]
        at = {
            name: [decode(tokenizer, [prompt.tokens[index]]) for index in where]
            for name, where in task.positions.items()
        }
        assert at == {"third_items": [line[2] for line in examples], "newlines": ["\n"] * 3, "final": ["^"]}


@pytest.mark.parametrize("stage", ["abstraction", "induction", "retrieval"])
@pytest.mark.parametrize("rule", ["ABA", "ABB"])
def test_pairs_are_the_stated_counterfactuals(dat, stage, rule):
    tokenizer = dat.tokenizer

    def solve(ids):
        first, *_, query = lines(tokenizer, ids)
        return tokenizer.convert_tokens_to_ids(query[first.index(first[2])])

    forward, backward = IdentityTask(tokenizer, 2, seed=0).pairs(stage, 5, "test", rule)
    assert (forward.donor, forward.recipient, forward.token_set) == (
        backward.recipient,
        backward.donor,
        backward.token_set,
    )
    for pair in (forward, backward):
        recipient = lines(tokenizer, pair.recipient)
        swapped = [[line[1], line[0], line[2]] for line in recipient]
        assert lines(tokenizer, pair.donor) == ([*recipient[:-1], swapped[-1]] if stage == "retrieval" else swapped)
        assert [solve(ids) for ids in (pair.recipient, pair.donor, pair.swing)] == [
            pair.answer,
            pair.donor_answer,
            pair.target,
        ]
        assert pair.target != pair.answer
        assert pair.rule == ("ABA" if recipient[0][0] == recipient[0][2] else "ABB")


def test_prompts_depend_on_the_seed_and_split_but_not_on_their_number(dat):
    def draw(count, seed=0, split="test"):
        return [prompt.tokens for prompt in IdentityTask(dat.tokenizer, 4, seed).prompts(count, split)]

    assert draw(20)[:10] == draw(5)
    assert not set(draw(20)) & {*draw(20, seed=1), *draw(20, split="discovery")}


def test_common_tokens_come_before_rare_ones(gpt2):
    common, rare = (
        [p.correct for p in IdentityTask(gpt2.tokenizer, 1, 0, tokens=pool).prompts(20)] for pool in ("common", "rare")
    )
    assert max(common) < min(rare)


@pytest.mark.parametrize(("separator", "message"), [(" ", "merges"), ("^|^", "3 tokens")])
def test_a_separator_that_does_not_stay_one_token_is_refused(gpt2, separator, message):
    with pytest.raises(InterpError, match=message):
        IdentityTask(gpt2.tokenizer, 10, 0, separator=separator).prompts(1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'prompt,correct,wrong\n"x,\ny", NA,007\n'),
        ("a.csv", b'\xef\xbb\xbfMy prompts\r\n\r\n Prompt ;id;WRONG;Correct\r\n"x,\r\ny";1;007; NA\r\n;;;\r\n'),
        ("a.tsv", 'prompt\tcorrect\twrong\n"x,\ny"\t NA\t007'.encode("utf-16")),
        ("a.jsonl", b'\n{"Prompt": "x,\\ny", "correct": " NA", "wrong": "007", "more": [1]}\n'),
    ],
)
def test_values_stay_text_however_the_file_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [record.values for record in read_records(tmp_path / name, COLUMNS)] == [
        {"prompt": "x,\ny", "correct": " NA", "wrong": "007"}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"prompt,correct\na,b\n", "lacks the column wrong"),
        (b"prompt,correct,wrong\n", "has no rows"),
        (b"prompt,correct,wrong\na,b,c\nx, y,b,c\n", "line 3: 4 values under 3 columns"),
        (b"prompt,correct,wrong\na,,c\n", "line 2: correct is missing"),
        (b'prompt,correct,wrong\n"a,b,c\n', "line 2: unexpected end"),
        (b"prompt,correct,wrong,wrong\na,b,c,d\n", "appears twice"),
        (b'{"prompt": "a", "correct": true, "wrong": "c"}', "correct must be text"),
        (b'{"prompt": "a",\n', "line 1.*one whole object a line"),
        (b"prompt,correct,wrong\ncaf\xe9,b,c\n", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "file.txt").write_bytes(content)
    with pytest.raises(InterpError, match=message):
        read_records(tmp_path / "file.txt", COLUMNS)


@pytest.mark.parametrize(
    ("prompt", "correct", "message"),
    [
        ("Ask", " Zbigniewski", "' Zbigniewski' is not a single token"),
        ("Mary gave it to ", "Mary", "'Mary' merges with the end of the prompt"),
        ("Then Mary gave it to", "Mary", "Write it as ' Mary'"),
        ("Ask", " John", "the same token"),
        ("word " * 1100 + "end", " Mary", "too long"),
    ],
)
def test_answers_are_tokenized_in_context(gpt2, tmp_path, prompt, correct, message):
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": prompt, "correct": correct, "wrong": " John"}))
    with pytest.raises(InterpError, match=f"line 1: .*{re.escape(message)}"):
        read_prompts(tmp_path / "p.jsonl", gpt2.tokenizer, False, 1024)


def test_both_directions_of_a_pair_are_one_set_and_lengths_must_agree(dat, tmp_path):
    file = tmp_path / "pairs.csv"
    file.write_text("donor,recipient,target,answer\nla^,li^,la,li\nlo^,lu^,lo,lu\nli^,la^,li,la\n")
    assert [pair.token_set for pair in read_pairs(file, dat.tokenizer, False, 128)] == [0, 1, 0]
    file.write_text("donor,recipient,target,answer\nla^,li^lo^,la,li\n")
    with pytest.raises(InterpError, match="line 2: the donor has 2 tokens and the recipient 4"):
        read_pairs(file, dat.tokenizer, False, 128)
