"""A text begins with whatever its tokenizer puts before it."""

import families
import pandas as pd
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close

import interp

TEXT = "ba^be^"
# For each template, the number of tokens that it puts before a text and after it.
TEMPLATES = {
    "</s> $A": (1, 0),
    "<s> <lang> $A": (2, 0),
    "<lang> $A </s>": (1, 1),
    "</s> $A </s>": (1, 1),
    "$A <s>": (0, 1),
}


def tokenizer_with(template, bos_token="<s>"):
    tokenizer = families.tokenizer()
    marks = ["<s>", "</s>", "<lang>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.bos_token = bos_token
    ids = [(mark, tokenizer.convert_tokens_to_ids(mark)) for mark in marks]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=ids)
    return tokenizer


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@pytest.mark.parametrize("template", TEMPLATES)
def test_calls_and_analyses_start_a_text_as_its_tokenizer_does(template):
    n_before, n_after = TEMPLATES[template]
    tokenizer = tokenizer_with(template)
    module = families.build("llama", vocab_size=len(tokenizer), num_hidden_layers=1, intermediate_size=16)
    model = interp.load(module, tokenizer=tokenizer, device="cpu")
    whole = tokenizer(TEXT).input_ids
    ids = whole[: len(whole) - n_after]
    expected = families.logits(module, torch.tensor([ids]))

    assert_close(model(TEXT), expected, atol=1e-4, rtol=0)
    assert model.to_tokens(tokenizer.decode(ids))[0].tolist() == ids
    assert model.to_tokens(TEXT, prepend_bos=False)[0].tolist() == ids[n_before:]
    with_start = ids if n_before else [tokenizer.bos_token_id, *ids]
    assert model.to_tokens(TEXT, prepend_bos=True)[0].tolist() == with_start
    data = pd.DataFrame({"prompt": [TEXT], "correct": "ba", "wrong": "be"})
    margin = interp.evaluate(model, data=data).table.margin[0]
    assert margin == pytest.approx(float(expected[0, -1, 0] - expected[0, -1, 1]), abs=1e-4)


def test_a_start_needs_no_bos_token():
    tokenizer = tokenizer_with("</s> $A", bos_token=None)
    model = interp.load(families.build("llama", vocab_size=len(tokenizer), intermediate_size=16), tokenizer=tokenizer)
    assert model.to_tokens(TEXT)[0].tolist() == tokenizer(TEXT).input_ids
