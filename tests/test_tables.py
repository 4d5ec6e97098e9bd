"""A user's table is read as it was meant, or else refused. The margins are GPT-2's."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import transformers
from conftest import GPT2
from test_sweep import RULES
from tokenizers import processors

import interp
from interp import InterpError
from interp.data.tables import read_table
from interp.edits import At, Mean, Patch, Zero

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

PROMPT = "When Mary and John went to the store, John gave a drink to"
ROW = {"prompt": PROMPT, "correct": " Mary", "wrong": " John"}
NOTHING = [Zero(At("post", 0, 0, 0))]


def baseline(model, data, **options):
    return interp.sweep(model, NOTHING, data=data, **options).table.value[0]


@torch.no_grad()
def logprob(model, prompt, *answers):
    """Return the log-probability that the next token is any one of these answers, each a single token."""
    ids = [model.tokenizer.convert_tokens_to_ids(answer.replace(" ", "Ġ")) for answer in answers]
    return float(model(prompt)[0, -1].log_softmax(-1)[ids].logsumexp(0))


def margin(model, prompt, correct, wrong):
    return logprob(model, prompt, correct) - logprob(model, prompt, wrong)


@pytest.mark.parametrize(
    ("prompt", "answer", "meant"),
    [
        ("1 2 3 4 5 6", "7", " 7"),
        ("3 + 4 =", "7", " 7"),
        ("1+1=2, 3+4=", "7", "7"),
        ("cat -> cats, dog ->", "dogs", " dogs"),
        ('He said "yes"', "and", " and"),
        ('He said "', "yes", "yes"),
        ("The capital of France is", "Paris", " Paris"),
        ("The war lasted from the year 1732 to the year 17", "45", "45"),
        ("Mr Dursley met Mr D", "urs", "urs"),
        (PROMPT, " John ", " John"),
    ],
)
def test_an_answer_is_the_token_that_was_meant(gpt2, prompt, answer, meant):
    (row,) = read_table(pd.DataFrame([{"prompt": prompt, "correct": answer}]), gpt2)
    assert row.correct == (tuple(gpt2.tokenizer.encode(meant)),)


def test_counting_scores_1_from_a_workbook_of_numbers(gpt2, tmp_path):
    pd.DataFrame({"prompt": ["1 2 3 4 5 6"], "correct": 7, "wrong": 8}).to_excel(tmp_path / "a.xlsx", index=False)
    result = interp.evaluate(gpt2, data=tmp_path / "a.xlsx")
    assert result.table.accuracy[0] == 1
    assert "correct [' 7']; wrong [' 8']; final [' 6']" in result.reading[0]


@pytest.mark.parametrize(
    "text",
    [
        f'prompt, correct, wrong\n"{PROMPT}", " Mary", " John"\n',
        f'prompt, correct, wrong\n"{PROMPT}", Mary, John\n',
        f'prompt,correct,wrong\n"{PROMPT}", Mary, John \n',
        f"prompt,answers\n\"{PROMPT}\",[' Mary' ' John']\n",
        f"prompt,answers\n\"{PROMPT}\",\"(' Mary', ' John')\"\n",
    ],
)
def test_a_csv_file_as_people_write_it(gpt2, tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert baseline(gpt2, tmp_path / "a.csv") == pytest.approx(margin(gpt2, *ROW.values()), abs=1e-3)


def test_an_array_that_pandas_wrote_is_a_list(gpt2, tmp_path):
    pd.DataFrame([ROW | {"correct": np.array([" Mary", " Ann"])}]).to_csv(tmp_path / "a.csv")
    expected = logprob(gpt2, PROMPT, " Mary", " Ann") - logprob(gpt2, PROMPT, " John")
    assert baseline(gpt2, tmp_path / "a.csv") == pytest.approx(expected, abs=1e-3)


def test_two_answers_are_the_right_one_and_the_wrong_one(gpt2):
    data = [{"prompt": PROMPT, "answers": [" Mary", " John"]}]
    assert baseline(gpt2, data, metric="logprob") == pytest.approx(logprob(gpt2, PROMPT, " Mary"), abs=1e-3)
    both = baseline(gpt2, data, metric="logprob", columns={"correct": "answers"})
    assert both == pytest.approx(logprob(gpt2, PROMPT, " Mary", " John"), abs=1e-3)


def test_ids_of_another_tokenizer_are_refused(gpt2):
    with pytest.raises(InterpError, match=r"the ids \[10244, 3842\] are \[.*another tokenizer"):
        baseline(gpt2, [{"prompt": PROMPT, "correct_idx": 10244, "incorrect_idx": 3842}])
    ours = [{"prompt": "The capital of France is", "correct_idx": 6342, "incorrect_idx": 3576}]
    assert baseline(gpt2, ours) == pytest.approx(margin(gpt2, ours[0]["prompt"], " Paris", " London"), abs=1e-3)


def test_positions_are_whole_words_and_spans(gpt2):
    data = [{"prompt": "Dan saw the Eiffel Tower with Danny", "at_who": "Dan", "span_what": "Eiffel Tower"}]
    (line,) = interp.sweep(gpt2, NOTHING, data=data, metric="kl").reading
    assert "who ['Dan']; what [' E', 'iff', 'el', ' Tower']; final [' Danny']" in line
    (row,) = read_table(pd.DataFrame([{"prompt": "1 2 3 4 5", "at_n": "[3]", "span_m": [1, -1]}]), gpt2)
    assert dict(row.named) == {"n": (3,), "m": (1, 4)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt": "Take 3 of the 5 and give them to", "at_n": "3"}, "could be an index, or that number"),
        ({"prompt": "It was for", "correct": "ever"}, "could be a new word"),
        ({"prompt": PROMPT + " "}, "starts with a space, and the prompt ends with one"),
        ({"prompt": PROMPT.replace(" to", "\xa0to")}, "no-break space"),
        ({"prompt": f"\x1b[1m{PROMPT}"}, "control character"),
        ({"prompt": f" {PROMPT} "}, "a space at both ends"),
        ({"donors": PROMPT}, "no column donor, and 'donors' may be meant"),
        ({"corrupted_prompt": PROMPT}, "'corrupted_prompt' may be meant"),
        ({"rules": "a"}, "no column rule"),
        ({"set": "train"}, "holds splits"),
        ({"clean": PROMPT + " the"}, "clean"),
    ],
)
def test_what_could_mean_two_things_is_refused(gpt2, changes, message):
    with pytest.raises(InterpError, match=message):
        interp.sweep(gpt2, [Mean(At("z", 0, 0, "final"))], data=[ROW | changes] * 2)


def test_a_heading_may_have_spaces_or_hyphens_for_underscores(dat):
    table = pd.DataFrame([{"Prompt": "la^li^la\nbo^bu^", "At First": "bo", "span-last": "bu"}])
    assert dict(read_table(table, dat)[0].named) == {"first": (6,), "last": (8,)}
    edges = pd.DataFrame({"Sender": ["embed", "0.0"], "Receiver": "logits", "In Circuit": [True, False]})
    assert set(interp.faithfulness(dat, edges=edges, pairs=12).table.edges) == {1}


def test_relations_that_differ_only_in_case_are_refused(dat):
    words = pd.DataFrame({"first": ["la", "li"], "second": ["bo", "bu"], "relation": ["Capital", "capital"]})
    with pytest.raises(InterpError, match="the relation 'capital' is nearly 'Capital'"):
        interp.evaluate(dat, task="words", items=words)


def test_an_accent_is_one_with_its_letter(gpt2):
    apart, joined = (read_table(pd.DataFrame({"prompt": [text]}), gpt2)[0] for text in ("cafe\u0301", "café"))
    assert apart.tokens == joined.tokens


@pytest.mark.parametrize(("rules", "message"), [(["ABA", "aba."], "is nearly 'ABA'"), (["ABA", ""], "rule is empty")])
def test_rules_that_would_split_a_group_by_accident_are_refused(dat, rules, message):
    with pytest.raises(InterpError, match=message):
        interp.evaluate(dat, data=RULES.assign(rule=rules * 2))


def test_an_array_of_positions_is_refused():
    for positions in (np.array([3, 5]), torch.tensor([3, 5]), pd.Series([3, 5])):
        with pytest.raises(InterpError, match="at_"):
            At("z", 0, positions=positions)


def test_messages_name_what_is_missing(dat, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "la^", "correct": "li", "note": "x"}]))
    with pytest.raises(InterpError, match=r"wrong.*'prompt', 'correct', 'note'"):
        interp.evaluate(dat, data=tmp_path / "a.json")
    with pytest.raises(InterpError, match="Row 2 has no position mid: its cell is empty"):
        interp.sweep(dat, [Zero(At("z", 0, 0, "mid"))], data=RULES.assign(at_mid=["[1]", "[1]", "", "[1]"]))
    with pytest.raises(InterpError, match=r"function of \(x, rows\)"):
        interp.edits.Apply("0.4", lambda x: x)


def test_merged_cells_keep_their_rule(dat, tmp_path):
    RULES.assign(rule=["a", "", "b", ""]).to_excel(tmp_path / "a.xlsx", index=False)
    book = openpyxl.load_workbook(tmp_path / "a.xlsx")
    book.active.merge_cells("E2:E3")
    book.active.merge_cells("E4:E5")
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx", dat).trials.rule.tolist() == ["a", "a", "b", "b"]


def test_our_own_table_gives_the_same_prompts_even_away_from_its_run(gpt2, tmp_path):
    data = [ROW | {"prompt": f"- {PROMPT}"}, ROW | {"prompt": f"'{PROMPT}"}]
    expected = baseline(gpt2, data, out=tmp_path / "run")
    assert baseline(gpt2, tmp_path / "run" / "sweep_data.csv") == pytest.approx(expected, abs=1e-5)
    copy = (tmp_path / "run" / "sweep_data.csv").rename(tmp_path / "copy.csv")
    assert baseline(gpt2, copy) == pytest.approx(expected, abs=1e-5)


# Made-up rows, in the shapes of published files.
BLIMP = {
    "sentence_good": "The dogs bark.",
    "sentence_bad": "The dogs barks.",
    "one_prefix_prefix": "The dogs",
    "one_prefix_word_good": "are",
    "one_prefix_word_bad": "is",
    "field": "morphology",
    "UID": "made_up",
    "simple_LM_method": True,
    "one_prefix_method": True,
    "pairID": "0",
}
AGREEMENT = {
    "clean_prefix": "The dogs",
    "patch_prefix": "The dog",
    "clean_answer": " are",
    "patch_answer": " is",
    "case": "plural",
}
MIB = {
    "template": "When {name_A} and {name_B} went to the {place}, {name_C} gave a {object} to",
    "metadata": {"indirect_object": "Mary", "subject": "John", "place": "store", "object": "drink"},
    "prompt": PROMPT,
    "choices": ["Mary", "John"],
    "answerKey": 0,
    "abc_counterfactual": {"prompt": PROMPT.replace(", John", ", Tom"), "choices": ["Mary", "John"], "answerKey": -1},
    "s2_io_flip_counterfactual": {"prompt": PROMPT.replace(", John", ", Mary"), "choices": ["Mary"], "answerKey": 1},
}


@pytest.mark.parametrize(
    ("row", "file", "columns", "meant"),
    [
        (
            BLIMP,
            "a.jsonl",
            "prompt=one_prefix_prefix,correct=one_prefix_word_good,wrong=one_prefix_word_bad",
            ("The dogs", None, " are", " is"),
        ),
        (
            AGREEMENT,
            "a.json",
            "prompt=clean_prefix,donor=patch_prefix,correct=clean_answer,wrong=patch_answer",
            ("The dogs", "The dog", " are", " is"),
        ),
        (
            MIB,
            "a.parquet",
            "donor=s2_io_flip_counterfactual.prompt,correct=metadata.indirect_object,wrong=metadata.subject",
            (PROMPT, MIB["s2_io_flip_counterfactual"]["prompt"], " Mary", " John"),
        ),
    ],
)
def test_published_files_are_used_as_they_are(gpt2, tmp_path, row, file, columns, meant):
    table = pd.DataFrame([row] * 2)
    prompt, donor, *answers = meant
    path = tmp_path / file
    if path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_json(path, orient="records", lines=True)
    variants = [Patch(At("embed"))] if donor else NOTHING
    for data in (path, table):
        values = interp.sweep(gpt2, variants, data=data, columns=columns).table.value
        assert values[0] == pytest.approx(margin(gpt2, prompt, *answers), abs=1e-3)
        if donor:
            assert values[1] == pytest.approx(margin(gpt2, donor, *answers), abs=1e-3)


@pytest.fixture(scope="module")
def chatty(gpt2):
    """A small Llama, and a tokenizer that adds BOS and has a chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    start = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    original = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    return original, tokenizer, interp.load(original, tokenizer=tokenizer, device="cpu")


def test_bos_and_chats_are_as_the_tokenizer_has_them(chatty):
    original, tokenizer, model = chatty
    chat = [{"role": "user", "content": "Who is there?"}]

    def expected(ids):
        logits = original(torch.tensor([ids])).logits[0, -1]
        mary, john = logits[[5335, 1757]]
        return pytest.approx(float(mary - john), abs=1e-4)

    with_bos = tokenizer(PROMPT).input_ids
    assert with_bos[0] == tokenizer.bos_token_id
    assert model.to_tokens(PROMPT)[0].tolist() == with_bos
    assert baseline(model, [ROW]) == expected(with_bos)
    assert baseline(model, [ROW], bos=False) == expected(with_bos[1:]) != baseline(model, [ROW])
    templated = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert baseline(model, [ROW | {"prompt": chat}]) == expected(templated)
    prompts = ["Who", PROMPT]
    continued = [
        original.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=3)[0, -3:] for text in prompts
    ]
    assert interp.generate(model, prompts, max_new_tokens=3) == [tokenizer.decode(ids) for ids in continued]
