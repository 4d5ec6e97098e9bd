"""Ordinary words as a pattern's items, with spaces or commas between them, are the tokens of running text."""

import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import interp
from interp import InterpError
from interp.data.patterns import Patterns
from interp.data.sampler import Sampler, roles_of

WORDS = ["cat", "dog", "fish", "bird", "horse", "tree", "house", "water", "book", "hand", "road", "stone"]
REAL = [pytest.param(name, marks=pytest.mark.slow) for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")]


def trained_tokenizer(kind):
    """Train a small tokenizer that makes a space part of the next word, as GPT-2's or Llama 2's does."""
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        apart = [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Punctuation()]
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(prepend_scheme="first"), *apart])
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    lines = [f"\n{word} {word}, {word} and {word}^ 7\n" for word in WORDS]
    backend.train_from_iterator(lines, trainers.BpeTrainer(show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module", params=["bytes", "pieces", *REAL])
def tokenizer(request):
    if "/" not in request.param:
        return trained_tokenizer(request.param)
    try:
        return AutoTokenizer.from_pretrained(request.param)
    except OSError as error:
        pytest.skip(str(error))


def sampler(tokenizer, separator, items=WORDS, rules=("ABA", "ABB")):
    return Sampler(Patterns(rules, separator, items), tokenizer, shots=2, seed=0)


def words_of(tokenizer, prompt):
    return re.findall("[A-Za-z]+", " ".join(tokenizer.decode([token]) for token in prompt.tokens))


@pytest.mark.parametrize("separator", [" ", ", "])
@pytest.mark.parametrize("items", [WORDS, [f" {word}" for word in WORDS], None], ids=["bare", "spaced", "any"])
def test_a_prompt_is_the_tokenizers_own_encoding_of_the_running_text(tokenizer, separator, items):
    for prompt in sampler(tokenizer, separator, items).prompts(10):
        a, b, _, c, d, _, e, f = words_of(tokenizer, prompt)
        repeated = 0 if prompt.rule == "ABA" else 1
        lines = [(*pair, pair[repeated]) for pair in ((a, b), (c, d), (e, f))]
        text = "\n".join(" " + separator.join(line) for line in lines)
        whole = tokenizer(text, add_special_tokens=False).input_ids

        assert [*prompt.tokens, prompt.correct_id] == whole
        assert len(whole) == (11 if separator == " " else 17)
        assert prompt.correct_id in prompt.tokens[-4:]  # the repeat is the very token that it repeats
        assert prompt.wrong_id in prompt.tokens[-4:]
        assert [tokenizer.decode([whole[place]]).strip() for place in prompt.third_items] == [lines[0][2], lines[1][2]]


@pytest.mark.parametrize(
    ("separator", "roles"),
    [
        (" ", ["item 1", "item 2", "item 3", "newline"]),
        (", ", ["item 1", "separator 1", "item 2", "separator 2", "item 3", "newline"]),
    ],
)
def test_roles_name_the_tokens_of_a_line(tokenizer, separator, roles):
    prompt = sampler(tokenizer, separator).twins(0)[0]["ABA", False]
    assert list(roles_of(prompt, "examples")) == roles
    for place, role in enumerate(roles):
        assert prompt.resolve((f"examples/{role}",)) == [place, place + len(roles)]


def test_the_items_that_are_made_alike_are_the_spaced_ones(tokenizer):
    spaced = tokenizer("\n " + " ".join(WORDS), add_special_tokens=False).input_ids[-len(WORDS) :]
    assert list(sampler(tokenizer, " ").item_ids) == spaced


def test_an_item_that_is_several_tokens_after_a_space_is_refused(tokenizer):
    with pytest.raises(InterpError, match="'catdogcat' is not one token of this model after a space"):
        sampler(tokenizer, " ", [*WORDS, "catdogcat"])


@pytest.mark.parametrize("separator", ["", " ", ", "])
def test_a_vocabulary_without_spaces_refuses_them(dat, separator):
    with pytest.raises(InterpError, match=f"The separator {separator!r} is not one token"):
        interp.evaluate(dat, separator=separator)


@pytest.mark.parametrize("tokenizer", REAL[1:], indirect=True)
def test_a_space_stays_a_token_before_items_that_the_tokenizer_keeps_apart_from_it(tokenizer):
    for prompt in sampler(tokenizer, " ", list("0123456789")).prompts(3):
        assert re.fullmatch(r"(\d \d \d\n){2}\d \d ", tokenizer.decode(prompt.tokens))
