"""The one reader of corpora: files, folders, tables and data sets."""

import copy
import json

import numpy as np
import oracles
import pandas as pd
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.data.corpus import Corpus, text_windows
from interp.training.corpus import open_corpus
from interp.training.recipe import Text
from interp.training.text import next_token_losses

TEXTS = ["la^li^la\nbo^bu^bu", "ka^mi", "di^di^di^di\n"]


def texts_of(corpus):
    return ["".join(document.pieces()) for document in corpus.documents()]


def write_folder(folder):
    (folder / "b").mkdir(parents=True)
    (folder / "a.txt").write_text(TEXTS[0], encoding="utf-16")
    (folder / "b" / "inner.md").write_text(TEXTS[1])
    (folder / "c.train").write_text(TEXTS[2])
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    return folder


def test_every_form_gives_the_same_documents(tmp_path):
    frame = pd.DataFrame({"Text": TEXTS, "label": [1, 0, 1]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in TEXTS))
    folder = write_folder(tmp_path / "folder")
    forms = [folder, frame, [folder / "a.txt", frame[1:]], *tmp_path.glob("a.*")]
    for form in forms:
        assert texts_of(Corpus.of(form)) == TEXTS
    assert [file.name for file in Corpus.of(folder).files] == ["a.txt", "inner.md", "c.train"]


def test_a_data_set_is_read_in_memory_as_a_stream_and_from_its_folder(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": TEXTS, "label": [1, 0, 1]})
    rows.save_to_disk(tmp_path)
    for form in (rows, rows.with_format("torch"), rows.to_iterable_dataset(), tmp_path):
        assert texts_of(Corpus.of(form)) == TEXTS
    assert Corpus.of(rows).checksum() == Corpus.of(tmp_path).checksum() != Corpus.of(rows.select([1, 0, 2])).checksum()
    with pytest.raises(InterpError, match="the splits 'train'"):
        Corpus.of(datasets.DatasetDict(train=rows))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (["The cat sat."], "No such file or directory. Texts that are in memory"),
        (pd.DataFrame({"sentence": TEXTS}), "is named 'text'. It has 'sentence'"),
        (pd.DataFrame({"text": ["la", None]}), "row 1, the column 'text' must be text"),
        (3, "not int"),
    ],
)
def test_what_is_no_corpus_is_named(text, message):
    with pytest.raises(InterpError, match=message):
        texts_of(Corpus.of(text))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=4), st.integers(2, 9), st.booleans())
def test_windows_hold_each_token_once_and_never_span_documents(dat, lengths, length, bos):
    texts = ["".join(np.resize(["la", "^", "bo", "^"], n_tokens)) for n_tokens in lengths]
    ids_of = [[] for _ in texts]
    for window in text_windows(dat, Corpus.of(pd.DataFrame({"text": texts})), length, bos):
        assert len(window.prompt.ids) <= length
        assert window.start + bos == len(ids_of[window.document])
        ids_of[window.document] += window.prompt.ids[bos:]
    assert ids_of == [dat.tokenizer(text).input_ids for text in texts]


def test_training_reads_a_folder_as_its_files_and_holds_out_a_tables_last_rows(dat, tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "folder").mkdir()
    files = [tmp_path / "folder" / name for name in ("a.txt", "b.txt")]
    for file, word in zip(files, ("la", "bo"), strict=True):
        file.write_text(f"{word}^" * 100)
    pd.DataFrame({"text": ["la^" * 10] * 9 + ["bo^" * 10]}).to_csv(tmp_path / "rows.csv")

    def tokenized(text):
        corpus = open_corpus(Text.parse({"text": text, "length": 8, "held_out": 0.1}, "test"), dat.tokenizer)
        parts = corpus.training, corpus.held_out
        return [dat.tokenizer.decode(ids.tolist(), skip_special_tokens=True) for ids in parts]

    assert tokenized(files) == tokenized(tmp_path / "folder") == ["la^" * 90 + "bo^" * 90, "la^" * 10 + "bo^" * 10]
    assert tokenized(tmp_path / "rows.csv") == ["la^" * 90, "bo^" * 10]


@pytest.mark.parametrize("length", [7, 40, 128])  # so a piece of the logits is all the windows, some of them, or one
def test_the_training_loss_and_its_gradients_are_those_of_dual_attention(length):
    module = oracles.build("plain")
    model = interp.load(copy.deepcopy(module), device="cpu")
    windows = oracles.random_tokens(5, length + 1)
    logits = module(windows[:, :-1], windows[:, 1:].contiguous())[0]
    expected = F.cross_entropy(logits.transpose(1, 2), windows[:, 1:], reduction="none")
    losses = next_token_losses(model, windows)
    assert_close(losses, expected, atol=1e-4, rtol=1e-4)

    expected.mean().backward()
    losses.mean().backward()
    assert_close(model.embed.weight.grad, module.layers.final_out.weight.grad, atol=1e-5, rtol=1e-3)
    theirs = module.layers.blocks[0].dual_attn.relational_attention
    assert_close(model.blocks[0].attn.relational.k.weight.grad, theirs.wk_attn.weight.grad, atol=1e-6, rtol=1e-3)
