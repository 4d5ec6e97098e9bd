"""Dictionaries, transcoders and top examples from a harvest."""

import numpy as np
import oracles
import pandas as pd
import pytest
import sae_lens
import torch
import torch.nn.functional as F
from hook_loop import TOKENIZER, text_of
from test_features import Mine
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.analyses.features.autoencoders import Trainer
from interp.analyses.harvests.store import Harvest
from interp.edits import At
from interp.engine.core import Engine

WORDS = np.random.default_rng(0).choice(["la", "li", "bo", "bu", "ka", "mi", "di"], (12, 9))
RULES = pd.DataFrame({"text": ["^".join(words[: 4 + row % 5]) for row, words in enumerate(WORDS)]})
SMALL = {"size": 32, "k": 4, "steps": 2}
TRANSCODERS = {"at": At("mlp_out"), "reads": At("mlp_normed")}


@pytest.fixture(scope="module")
def store(dat, tmp_path_factory):
    places = [At("mlp_out"), At("mlp_normed"), At("relations", 0), At("z", 0, [4, 5])]
    return interp.harvest(dat, places, text=RULES, out=tmp_path_factory.mktemp("acts"))


def test_top_examples_of_a_harvest_are_those_of_its_text_and_run_no_model(dat, store, monkeypatch):
    model = dat.with_features(Mine(), At("mlp_out", 1)).with_features(Mine(), At("z", 0, [4, 5]), name="of_heads")
    places = [At("relations", 0), At("mlp_out", [0, 2]), At("features", 1, [70, 3]), At("of_heads", 0), At("z", 0, 5)]
    expected = interp.top_examples(model, places, text=RULES, k=1)
    monkeypatch.setattr(Engine, "read_batches", lambda *_: pytest.fail("The model was run."))
    result = interp.top_examples(model, places, text=str(store.folder), k=1)

    assert result.table.groupby("site", sort=False).size().tolist() == [4, 2, 2, 32, 1]
    assert result.table.value.tolist() == pytest.approx(expected.table.value.tolist(), abs=1e-4)
    untied = "site in ['mlp_out', 'features'] and layer > 0"
    for name in result.tables:
        ours, theirs = (run.tables[name].query(untied).reset_index(drop=True) for run in (result, expected))
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)
    assert len(result.figures["top-examples"].panels) == 4

    best = result.table.query("site == 'features' and unit == 3").iloc[0]
    context = result.tables["top_examples_tokens"].query("site == 'features' and unit == 3")
    stream = dat.run_with_cache(RULES.text[best.document])[1]["mlp_out", 1][0, :, 3]
    assert context.value.tolist() == pytest.approx(stream.relu()[context.position.tolist()].tolist(), abs=1e-4)


def test_a_harvest_is_refused_where_it_is_not_what_is_asked_for(dat, early, store):
    for analyse in (interp.top_examples, interp.train_features):
        with pytest.raises(InterpError, match="came from dat-tiny, and this model, dat-tiny-early, has other weights"):
            analyse(early, "mlp_out:0", text=store)
        for missing in ("resid_post:0", "z:0"):
            with pytest.raises(InterpError, match="does not hold"):
                analyse(dat, missing, text=store)
        with pytest.raises(InterpError, match="bos=False"):
            analyse(dat, "mlp_out:0", text=store, bos=True)
    with pytest.raises(InterpError, match="its own windows"):
        interp.top_examples(dat, "mlp_out:0", text=store, length=5)


def test_a_saved_run_knows_what_a_folder_or_a_table_held(dat, tmp_path):
    (tmp_path / "texts").mkdir()
    for analyse, options in ((interp.top_examples, {}), (interp.train_features, SMALL)):
        call = {"text": tmp_path / "texts", "out": tmp_path / analyse.__name__, **options}
        RULES.to_csv(tmp_path / "texts" / "a.csv")
        analyse(dat, "mlp_out:0", **call)
        RULES[1:].to_csv(tmp_path / "texts" / "a.csv")
        with pytest.raises(InterpError, match="differs in the corpus"):
            analyse(dat, "mlp_out:0", **call)


def test_transcoders_learn_their_mlps_and_are_scored_on_text_that_they_never_read(tmp_path, monkeypatch):
    module = oracles.build("gpt2", n_layer=2)
    model = interp.load(oracles.build("gpt2", n_layer=2), tokenizer=TOKENIZER)
    ids = oracles.random_tokens(40, 16, vocab=35)
    texts = pd.DataFrame({"text": map(text_of, ids.tolist())})
    store = interp.harvest(model, list(TRANSCODERS.values()), text=texts, out=tmp_path)
    documents_read = set()
    read = Harvest.read

    def recorded(self, at, rows):
        documents_read.update(self.documents[rows].tolist())
        assert self.positions[rows].min() > 0
        return read(self, at, rows)

    monkeypatch.setattr(Harvest, "read", recorded)
    transcoders = interp.train_features(model, **TRANSCODERS, text=store, size=128, k=16, steps=100)
    held_out = ids[sorted(set(range(40)) - documents_read)]
    assert len(held_out) == 2

    @torch.no_grad()
    def loss_with(mlp, replacement):
        def replace(_, inputs, output):
            output[:, 1:] = replacement(inputs[0][:, 1:], output[:, 1:])

        with mlp.register_forward_hook(replace):
            return float(F.cross_entropy(module(held_out[:, :-1]).logits.mT, held_out[:, 1:]))

    for row in transcoders.table.itertuples():
        transcoder = transcoders[row.layer]
        replacements = (lambda x, y: y, lambda x, y: transcoder(x), lambda x, y: 0)  # noqa: B023
        expected = [loss_with(module.transformer.h[row.layer].mlp, function) for function in replacements]
        assert [row.loss, row.loss_rebuilt, row.loss_zeroed] == pytest.approx(expected, abs=1e-4)
        assert row.explained_variance > 0.5
        assert row.active <= 16
        assert (row.tokens, row.held_out_tokens) == (38 * 15, 2 * 15)
        assert_close(transcoder.W_dec.norm(dim=1), torch.ones(128))


def test_transcoders_are_kept_as_they_finish_and_saved_for_sae_lens(dat, tmp_path, monkeypatch):
    call = TRANSCODERS | SMALL | {"prompts": 4, "shots": 1, "out": tmp_path}
    layers_trained = []
    train = Trainer.transcoder

    def stopping_once(self, inputs, *more):
        layers_trained.append(inputs.at.layer)
        if layers_trained == [0, 1]:
            raise KeyboardInterrupt
        return train(self, inputs, *more)

    monkeypatch.setattr(Trainer, "transcoder", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        interp.train_features(dat, **call)
    transcoders = interp.train_features(dat, **call)
    opened = interp.train_features(dat, **call)
    assert layers_trained == [0, 1, 1, 2]

    table = transcoders.table
    assert opened.table.equals(table)
    assert interp.open_run(tmp_path).table.loss.tolist() == pytest.approx(table.loss.tolist())
    first = table.iloc[0]
    assert first.loss_recovered == pytest.approx(
        1 - (first.loss_rebuilt - first.loss) / (first.loss_zeroed - first.loss)
    )
    assert sae_lens.SAE.load_from_disk(tmp_path / "layer-2").W_enc.equal(transcoders[2].W_enc)
    for source in (transcoders, tmp_path):
        _, cache = dat.with_features(source).run_with_cache("la^li^la")
        assert_close(cache["features", 2][0, 1:], transcoders[2].encode(cache["mlp_normed", 2][0, 1:]))


@pytest.mark.parametrize(
    ("at", "reads", "message"),
    [
        ("resid_post", "mlp_normed", "reads an MLP's input"),
        ("mlp_out", "post", "reads an MLP's input"),
        ("mlp_out:1", "mlp_normed:0", "reads the layer that it writes"),
        ("mlp_out", "mlp_normed@final", "leave the positions out"),
    ],
)
def test_what_is_no_transcoder_is_refused(dat, at, reads, message):
    with pytest.raises(InterpError, match=message):
        interp.train_features(dat, at, reads=reads)


def test_a_lone_window_is_trained_on_and_says_that_it_is_not_measured(dat):
    with pytest.warns(interp.InterpWarning, match="too little text"):
        sae = interp.train_features(dat, "resid_post:0", text=RULES[:1], **SMALL)
    assert sae.cfg.metadata.interp_training["loss_recovered"] is None
