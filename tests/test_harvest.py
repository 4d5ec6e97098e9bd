"""Harvests, against `transformers` on each document alone."""

import functools
import json
import shutil
import types

import families
import oracles
import pandas as pd
import pytest
import safetensors.torch
import torch
from hook_loop import TOKENIZER, text_of
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.analyses.harvests import harvest as harvesting
from interp.analyses.harvests.reading import WindowReader
from interp.edits import At
from interp.io.tensor_files import TensorFile

LENGTHS = [33, 5, 35, 0, 1, 90, 36]  # three of them share a padded batch
DOCUMENTS = [oracles.random_tokens(length, seed=length, vocab=35).tolist() for length in LENGTHS]
TABLE = pd.DataFrame({"text": map(text_of, DOCUMENTS), "label": range(len(LENGTHS))})
RULES = pd.DataFrame({"text": ["la^li^la\nbo^bu^bu\n" * (1 + row % 3) for row in range(12)]})


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("native", [True, False])
def test_each_token_has_what_transformers_gives_it_in_its_own_document(native, tmp_path):
    module = oracles.build("gpt2")
    model = interp.load(oracles.build("gpt2"), tokenizer=TOKENIZER, native=native)
    store = interp.harvest(model, [At("resid_post", [0, 1]), At("embed")], text=TABLE, out=tmp_path, length=64)

    windows = [ids[start : start + 64] for ids in DOCUMENTS for start in range(0, len(ids), 64)]
    with torch.no_grad():
        streams = [module(torch.tensor([ids]), output_hidden_states=True).hidden_states for ids in windows]
    for layer, activations in store[At("resid_post")].items():
        assert_close(activations, torch.cat([states[layer + 1][0] for states in streams]), atol=1e-4, rtol=1e-4)
    assert_close(store["embed"], module.transformer.wte(store.tokens))
    assert store.tokens.tolist() == [token for ids in DOCUMENTS for token in ids]
    assert store.documents.tolist() == [row for row, length in enumerate(LENGTHS) for _ in range(length)]
    assert store.positions.tolist() == [position for length in LENGTHS for position in range(length)]
    assert store.offsets.equal(store.positions % 64)
    assert store.starts.diff().tolist() == LENGTHS
    assert store.table.equals(TABLE)
    assert store.fingerprint == model.fingerprint()
    assert [list(window.prompt.ids) for _, window in store.windows()] == windows


def test_the_files_open_without_interp(dat, tmp_path):
    store = interp.harvest(dat, At("resid_post", -1), text=RULES, out=tmp_path, dtype=torch.bfloat16)
    path = tmp_path / "blocks.2.hook_resid_post.safetensors"
    assert safetensors.torch.load_file(path)["activations"].equal(store[At("resid_post", -1)])
    assert safetensors.torch.load_file(tmp_path / "tokens.safetensors")["positions"].equal(store.positions)
    with safetensors.safe_open(path, "pt") as file:
        assert (file.metadata()["format_version"], file.metadata()["fingerprint"]) == ("1", dat.fingerprint())
    assert set(snapshot(tmp_path)) == {path.name, "tokens.safetensors", "documents.jsonl", "harvest.json"}

    stream = store[At("resid_post", 2)]
    assert stream.dtype == torch.bfloat16
    stream.zero_()
    assert store[At("resid_post", 2)].any(), "a change in memory must reach neither the file nor the next reader"


def test_units_pairs_of_tokens_and_bos_are_stored_as_the_cache_has_them(dat, tmp_path):
    places = [At("z_relation", 0, [7, 5]), At("relations", 1), At("attn_scores", 0, 2), At("post", 1, [3, 4, 9])]
    store = interp.harvest(dat, places, text=RULES[:2], out=tmp_path, bos=True)
    _, cache = dat.run_with_cache(RULES.text[0], prepend_bos=True)
    rows = slice(0, 13)
    assert store.positions[:15].tolist() == [-1, *range(12), -1, 0]
    assert_close(store[At("z_relation", 0, 5)][rows], cache["z_relation", 0][0, :, 1], atol=1e-5, rtol=1e-4)
    assert_close(store[At("post", 1, [9, 3])][rows], cache["post", 1][0][:, [9, 3]], atol=1e-5, rtol=1e-4)
    relations = store[At("relations", 1, 2)][rows]
    assert_close(relations[:, :13], cache["relations", 1][0, :, :, 2], atol=1e-5, rtol=1e-4)
    assert relations.shape[1] == 25
    assert not relations[:, 13:].any()
    assert store[At("post", 1, positions="final")].equal(store["post:1"][[12, 37]])
    assert store[At("post", 1, positions=2)].equal(store["post:1"][[2, 15]])
    for missing in (At("post", 0), At("post", 1, 5), At("post", -5), At("mlp_out")):
        with pytest.raises(InterpError, match=r"does not hold .* It holds At\('z_relation', 0, \[7, 5\]\)"):
            store[missing]
    with pytest.raises(InterpError, match="leave the keys out"):
        store[At("relations", 1, 2, keys=0)]
    with pytest.raises(InterpError, match="Document 0 has 13 tokens"):
        store[At("post", 1, positions=13)]


def test_an_index_counts_the_documents_first_bos_and_no_later_one(dat, tmp_path):
    store = interp.harvest(dat, "embed", text=RULES[:2], out=tmp_path, bos=True, length=5)
    ids = [dat.to_tokens(text, prepend_bos=True)[0] for text in RULES.text[:2]]
    for index in (0, 8, -6):
        assert store[At("embed", positions=index)].equal(dat.W_E[[int(tokens[index]) for tokens in ids]])


@pytest.mark.slow
def test_workers_store_what_one_process_does(dat, tmp_path):
    alone = interp.harvest(dat, "resid_post:1", text=RULES, out=tmp_path / "alone")
    shared = interp.harvest("dat-tiny", "resid_post:1", text=RULES, out=tmp_path / "shared", workers=1)
    assert_close(shared["resid_post:1"], alone["resid_post:1"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_the_pass_stops_after_the_last_layer_that_it_needs(family, tmp_path, monkeypatch):
    layers_run = []

    def counted(layer, run, *args, **kwargs):
        layers_run.append(layer)
        return run(*args, **kwargs)

    if family == "gpt2":
        model = interp.load(oracles.build(family), tokenizer=TOKENIZER)
        text = TABLE[:1]
        steps = [(block, "project") for block in model.blocks]
    else:
        model = interp.load(families.build(family), tokenizer=families.tokenizer())
        text = pd.DataFrame({"text": ["ba^be^bi"]})
        steps = [(block, "forward") for block in model.runner.bridge.blocks]
    for layer, (block, method) in enumerate(steps):
        monkeypatch.setitem(vars(block), method, functools.partial(counted, layer, getattr(block, method)))
    interp.harvest(model, At("resid_post", 1), text=text, out=tmp_path)
    assert layers_run == [0, 1, 0, 1], "one pass finds the widths, and one reads the document"


class TestStops:
    @pytest.fixture
    def harvest(self, dat, tmp_path, monkeypatch):
        monkeypatch.setattr(harvesting, "_FEWEST_TOKENS_SORTED", 100)
        monkeypatch.setattr(harvesting, "_SHARDS_SORTED", 0)
        call = {"model": dat, "at": At("resid_post", [0, 1]), "text": RULES, "out": tmp_path / "acts"}
        return lambda **changes: interp.harvest(**call | changes)

    @pytest.fixture
    def reads(self, monkeypatch):
        """Record the first row of each part that is run. The part that starts at `stop_at` is interrupted."""
        state = types.SimpleNamespace(rows=[], stop_at=None)
        read = WindowReader.read

        def recorded(reader, windows):
            state.rows.append(min(windows))
            for written in read(reader, windows):
                yield written
                if min(windows) == state.stop_at:
                    raise KeyboardInterrupt

        monkeypatch.setattr(WindowReader, "read", recorded)
        return state

    def test_it_goes_on_from_where_it_stopped_and_is_then_only_opened(self, harvest, reads, tmp_path):
        harvest(out=tmp_path / "whole")
        _, _, reads.stop_at = reads.rows
        with pytest.raises(KeyboardInterrupt):
            harvest()
        assert not list((tmp_path / "acts").glob("[!.]*.safetensors"))
        with pytest.raises(InterpError, match="unfinished"):
            interp.open_harvest(tmp_path / "acts")
        with pytest.raises(InterpError, match="an unfinished and different harvest"):
            harvest(text=RULES[1:])

        last_part = reads.stop_at
        reads.rows, reads.stop_at = [], None
        harvest()
        harvest()
        assert reads.rows == [last_part]
        assert snapshot(tmp_path / "acts") == snapshot(tmp_path / "whole")

    def test_another_harvest_is_replaced_only_if_asked(self, harvest, early, dat, tmp_path):
        first = harvest()
        before = snapshot(tmp_path / "acts")
        changes = {
            "the model": {"model": early},
            "the sites": {"at": At("resid_post", 0)},
            "the corpus's tokens": {"max_tokens": 50},
            "the documents' names or columns": {"text": RULES.assign(label=1)},
            "dtype": {"dtype": "float16"},
        }
        for difference, change in changes.items():
            with pytest.raises(InterpError, match=f"differs in {difference}"):
                harvest(**change)
        assert snapshot(tmp_path / "acts") == before

        assert len(harvest(at=At("resid_post", 0), max_tokens=50, overwrite=True)) == 50
        assert "blocks.1.hook_resid_post.safetensors" not in snapshot(tmp_path / "acts")
        with pytest.raises(InterpError, match="has changed since it was harvested"):
            first[At("resid_post", 0)]

    def test_a_model_with_hooks_equals_no_other(self, harvest, dat):
        with dat.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)]):
            store = harvest()
            with pytest.raises(InterpError, match="your own code"):
                harvest()
        with pytest.raises(InterpError, match="other hooks"):
            store.require_model(dat)

    @pytest.mark.parametrize("name", ["harvest.json", "documents.jsonl", "blocks.0.hook_resid_post.safetensors"])
    @pytest.mark.parametrize("was_ours", [False, True])
    def test_a_users_file_is_never_replaced(self, harvest, name, was_ours, tmp_path):
        if was_ours:
            harvest()
        (tmp_path / "acts").mkdir(exist_ok=True)
        (tmp_path / "acts" / name).write_text('{"mine": 1}')
        before = snapshot(tmp_path / "acts")
        for overwrite in (False, True):
            with pytest.raises(InterpError, match=name):
                harvest(overwrite=overwrite)
        assert snapshot(tmp_path / "acts") == before

    def test_too_small_a_disk_is_refused_before_any_work(self, harvest, reads, tmp_path, monkeypatch):
        needed = 288 * (2 * 64 * 4 + 32)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=needed - 1))
        with pytest.raises(InterpError, match=r"288 tokens needs 0.2 MB"):
            harvest()
        monkeypatch.setattr("interp.analyses.harvests.tokenizing._TOKENS_AT_ONCE", 50)
        with pytest.raises(InterpError, match=r"just the corpus's first \d{3} tokens"):
            harvest(text=pd.concat([RULES] * 100))
        assert not reads.rows
        assert not (tmp_path / "acts").exists()
        assert len(harvest(dtype="float16")) == 288

    def test_a_later_format_or_a_cut_file_is_refused(self, harvest, tmp_path):
        folder = harvest().folder
        cut = folder / "blocks.1.hook_resid_post.safetensors"
        cut.write_bytes(cut.read_bytes()[:-4])
        with pytest.raises(InterpError, match="is missing, or has changed"):
            interp.open_harvest(folder)
        manifest = json.loads((folder / "harvest.json").read_text())
        (folder / "harvest.json").write_text(json.dumps(manifest | {"format_version": 2}))
        with pytest.raises(InterpError, match="format version 2"):
            interp.open_harvest(folder)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"at": At("resid_post", 0, positions="final")}, "leave the positions out"),
            ({"at": At("pattern", 0, keys=0)}, "leave the keys out"),
            ({"at": [At("z", 0, 1), At("z", 0, 2)]}, "named twice"),
            ({"dtype": "int8"}, "dtype"),
            ({"text": pd.DataFrame({"text": [""]})}, "no text to harvest"),
            ({"model": "dat-vision-tiny"}, "A harvest"),
        ],
    )
    def test_a_mistake_is_named_and_leaves_nothing(self, harvest, change, message, tmp_path):
        with pytest.raises(InterpError, match=message):
            harvest(**change)
        with pytest.raises(InterpError, match="lies in the corpus"):
            harvest(text=tmp_path)
        assert not list(tmp_path.iterdir())

    def test_what_sixteen_bits_cannot_hold_is_refused(self, harvest, dat):
        huge = ("blocks.1.hook_resid_post", lambda x, hook: 1e6 * x)
        with dat.hooks(fwd_hooks=[huge]), pytest.raises(InterpError, match="Use the dtype bfloat16"):
            harvest(dtype="float16")


def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    layout = TensorFile(("x",), torch.float32, (2**28, 2**8), {})  # 275 GB, of which no block is written
    layout.create(tmp_path / "x")
    try:
        with (tmp_path / "x").open("r+b") as file:
            layout.write_rows(file, "x", 2**28 - 1, torch.ones(1, 2**8))
        assert layout.mapped(tmp_path / "x", "x")[-2:].sum(1).tolist() == [0, 2**8]
    finally:
        (tmp_path / "x").unlink()
