"""A template is filled in, a chat is read however it was saved, and code is run as it stands."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import interp
from interp import InterpError
from interp.data.tables import read_table
from interp.edits import Zero
from interp.models.loading.tokenizer import trained_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief. It's {'a': 1} {'b': 2}."},
    {"role": "user", "content": " My assistant is in Paris "},
]


@functools.cache
def tiny_model():
    """A random GPT-2 of transformers, and the same as interp loads it. Its tokenizer has a chat template."""
    words = "The capital of France is in the city of Paris and Rome user assistant My we all flew to Rio by night"
    tokenizer = trained_tokenizer([words, f" {words}", "assistant"], 500)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)
    original = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    return original, interp.load(original, tokenizer=tokenizer, device="cpu")


@pytest.fixture(scope="module")
def model():
    return tiny_model()[1]


def read(model, row, **options):
    (prompt,) = read_table(pd.DataFrame([row]), model, **options)
    return prompt


def words_at(model, prompt, name):
    return model.tokenizer.decode([prompt.ids[index] for index in prompt.resolve((name,))])


@pytest.mark.parametrize("slot", ["{}", "{0}", "{subject}", "{Subject}", "{{ subject }}", "${subject}", "%s", "[X]"])
def test_a_template_is_filled_in_and_its_subject_is_a_span(model, slot):
    prompt = read(model, {"prompt": f"The capital of {slot} is not New York", "subject": "New York"})
    assert list(prompt.ids) == model.tokenizer.encode("The capital of New York is not New York")
    assert words_at(model, prompt, "subject") == "New York"
    assert model.describe(prompt.ids[: prompt.resolve(("subject",))[0]]).strip() == "The capital of"


def test_counterfact_is_read_as_it_is_published(model, tmp_path):
    rewrite = {"prompt": "{} is in", "subject": "Paris", "target_true": {"str": "France"}}
    (tmp_path / "a.json").write_text(json.dumps([{"case_id": 0, "requested_rewrite": rewrite}]))
    columns = "prompt=requested_rewrite.prompt,correct=requested_rewrite.target_true.str"
    (prompt,) = read_table(tmp_path / "a.json", model, columns=columns)
    assert model.tokenizer.decode([*prompt.ids, *prompt.correct[0]]) == "Paris is in France"
    assert words_at(model, prompt, "subject") == "Paris"


def test_named_slots_take_their_columns_and_a_donor_its_own(model):
    row = {"prompt": "{a} + {b} =", "donor": "So {a} + {b} =", "a": "12", "donor_a": "7", "metadata": {"b": "3"}}
    prompt = read(model, row)
    assert [model.describe(side.ids) for side in (prompt, prompt.donor)] == ["12 + 3 =", "So 7 + 3 ="]
    assert [words_at(model, side, "a") for side in (prompt, prompt.donor)] == ["12", "7"]


def test_a_chats_message_can_be_a_template(model):
    prompt = read(model, {"prompt": [{"role": "user", "content": "Who is the {}?"}], "subject": "assistant"})
    assert model.describe(prompt.ids) == "user: Who is the assistant?\nassistant:"
    assert words_at(model, prompt, "subject") == " assistant"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "The capital of {} is"}, "has no subject to fill in its {}"),
        ({"prompt": "The capital of {} is", "subject": ""}, "has no subject"),
        ({"prompt": "The capital of {country} is", "subject": "France"}, "has no country"),
        ({"prompt": "{} is in {} and", "subject": "Paris"}, "only one slot"),
        ({"prompt": "[X] was born in [Y] .", "sub_label": "Ada"}, "end the text before the answer"),
        ({"prompt": "When [A] and [B] went to the [PLACE], [B] gave it to"}, "with the slot"),
        ({"prompt": "{} is in", "donor": "{} is in", "subject": "Paris"}, "Add a column donor_subject"),
        ({"prompt": 'print(f"{name}")', "name": "Ada"}, "could be code, or a slot"),
    ],
)
def test_a_template_that_cannot_be_filled_in_is_refused_unless_it_is_meant(model, row, message):
    with pytest.raises(InterpError, match=message.replace("{}", r"\{\}")):
        read(model, row)
    assert model.describe(read(model, row | {"verbatim": "yes"}).ids) == row["prompt"]


def test_a_list_of_texts_holds_no_templates(model):
    with pytest.raises(InterpError, match="is a template"):
        interp.sweep(model, [Zero("0.0")], data=["The capital of {} is"], metric="kl")


@pytest.mark.parametrize(
    "text",
    [
        "counts = {}\nfor word in",
        'print(f"Hello {name}',
        'greeting = f"Hello {name}" +',
        'print("Hello {} and {}".format(',
        '{"a": {}, "b":',
        '{"role": "admin", "content": "x", "id":',
        '[{"name": "Ada"}, {"name":',
        "if (x) {} else",
        "def f():\n    return {}",
        "import {useState} from",
        "const f = () => {}",
        "echo ${HOME} |",
        r"\frac{a}{b} + x^{n} + \mathbb{R}",
        "The set {1, 2, 3} has",
        'printf("%s and',
        "E[X] is",
    ],
)
def test_code_and_json_are_run_as_they_stand(model, text):
    assert model.describe(read(model, {"prompt": text, "subject": "python"}).ids) == text


def test_a_ticked_box_is_no_slot(model):
    assert model.describe(read(model, {"prompt": "- [X] wash and"}).ids) == "- [X] wash and"


def test_a_chat_is_the_same_after_parquet_and_csv(model, tmp_path):
    pd.DataFrame({"prompt": [CHAT]}).to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv", index=False)
    expected = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for file in ("a.parquet", "a.csv"):
        assert list(read_table(tmp_path / file, model)[0].ids) == expected
    for text in (json.dumps(CHAT, indent=2), str(CHAT), str(tuple(CHAT))):
        assert list(read(model, {"prompt": text}).ids) == expected


@pytest.mark.parametrize(
    "text",
    [
        str(CHAT)[:-20],
        str(CHAT[1]),
        repr(np.array(CHAT)),
        json.dumps({"messages": CHAT}),
        json.dumps(json.dumps(CHAT)),
        json.dumps([CHAT]),
        json.dumps([{"from": "human", "value": "Hi"}]),
    ],
)
def test_what_is_nearly_a_chat_is_refused_unless_it_is_meant(model, text):
    with pytest.raises(InterpError, match="looks like a chat"):
        read(model, {"prompt": text})
    assert model.describe(read(model, {"prompt": text[:100], "verbatim": "yes"}).ids) == text[:100]


def test_a_position_in_a_chat_is_the_users_word_and_not_the_templates(model):
    chat = CHAT[1:]
    prompt = read(model, {"prompt": chat, "at_who": "assistant", "span_whose": "My assistant", "at_role": "user"})
    assert dict(prompt.named) == {"who": (3,), "whose": (2, 3), "role": (0,)}
    assert model.to_str_tokens(prompt.ids)[:4] == ["user", ":", " My", " assistant"]
