"""One rule gives an answer its space, whatever the answer starts with."""

import pandas as pd
import pytest
import torch
import transformers
from conftest import GPT2
from test_wording import tiny_model

import interp
from interp import InterpError
from interp.data.tables import read_table

SUMS = "5 - 7 = -2\n1 - 4 = -3\n2 - 6 ="
CHOICES = "Which is a fruit?\n(A) pear\n(B) rock\n"
APART = [
    (SUMS, "-4"),
    (SUMS, "4"),
    (SUMS, "-"),
    ("2 - 6 =", "−4"),
    ("1 / 2 =", ".5"),
    ("It fell to", "-4"),
    ("5 3 1", "-1"),
    (CHOICES + "Answer:", "(A)"),
    (CHOICES + "Answer:", "("),
    (CHOICES + "The answer is", "(A)"),
    ("Answer:", "[A]"),
    ("The price is", "$5"),
    ("The price is", "€"),
    ("He said", '"yes"'),
    ("He said,", '"'),
    ("He said", "“"),
    ("x =", "'a'"),
    ("It is", "**bold**"),
    ("Ella dijo", "¿"),
    ("I love you", "❤"),
    ("a + b - c", "+"),
    ("good: +\nbad: -\nfine:", "+"),
    ("sad -> :(\nglad ->", ":)"),
    ("the cat , the dog and the cat", ","),
    ("( [ ]", ")"),
    ("[i j] [i k]\n[a b]", "["),
]
JOINED = [
    ("5-7=-2\n1-4=-3\n2-6=", "-4"),
    ("5-7=-2\n1-4=-3\n2-6=", "4"),
    ("Q: x\nA:(B)\nQ: y\nA:", "(A)"),
    ("f(", "-4"),
    ("print", "("),
    ("print(", '"'),
    ("y = f(a) + g(b)", ";"),
    ("def f(a: int): return x[1:", "]"),
    ("Hello", ","),
    ("He left", "."),
    ("It rose by 50", "%"),
    ("It is 20", "°C"),
    ("That is John", "'s"),
    ("the boys", "'"),
    ('He said "yes', '"'),
    ('He said "Hello.', '"'),
    ("It is **bold", "**"),
    ("He is well", "-known"),
    ("my", "_name"),
    ("a+b-c", "+"),
    ("x[0]", "["),
    ("GPT-2 and then GPT", "-3"),
    ("<b>bold", "</b>"),
    ("The end.", "<|endoftext|>"),
    ("The end.", "\n"),
    ("OK", "。"),
]
UNCLEAR = [
    ("for i in range", "("),
    ("It was made by GPT", "-2"),
    ("COVID-19 cases fell to", "-4"),
    ("From 1990", "-1995"),
    ("The path is", "/usr"),
    ("f(x)", "["),
    ("P", "(A)"),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model()[1]


def answer_as_read(model, prompt, answer):
    (row,) = read_table(pd.DataFrame([{"prompt": prompt, "correct": answer}]), model)
    return model.tokenizer.decode(row.correct[0])


@pytest.mark.parametrize(("prompt", "answer"), APART)
def test_a_new_word_gets_its_space(model, prompt, answer):
    assert answer_as_read(model, prompt, answer) == f" {answer}"


@pytest.mark.parametrize(("prompt", "answer"), JOINED)
def test_what_goes_on_from_the_prompt_gets_none(model, prompt, answer):
    assert answer_as_read(model, prompt, answer) == answer


@pytest.mark.parametrize(("prompt", "answer"), UNCLEAR)
def test_what_could_be_either_is_refused_however_the_tables_words_are_spaced(model, prompt, answer):
    rows = pd.DataFrame({"prompt": ["The capital of France is", prompt], "correct": ["Paris", answer]})
    with pytest.raises(InterpError, match=r"row 1: .* could be a new word"):
        read_table(rows, model)


@torch.no_grad()
def test_a_negative_answer_has_the_margin_that_transformers_gives(gpt2):
    original = transformers.AutoModelForCausalLM.from_pretrained(GPT2)

    def logprob(answer):
        ids = torch.tensor(gpt2.tokenizer.encode(SUMS + answer))
        by_token = original(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return float(by_token.sum())

    rows = [{"prompt": SUMS, "correct": "-4", "wrong": "4"}]
    table = interp.sweep(gpt2, [interp.edits.Scale("0.0", 1)], data=rows).table
    assert table.value[0] == pytest.approx(logprob(" -4") - logprob(" 4"), abs=1e-3)
