"""Reading activations batch by batch, and reading a text file piece by piece."""

import pytest
import torch
from torch.testing import assert_close

import interp
from interp import InterpError
from interp.data.corpus import Passage
from interp.data.prompts import Prompt
from interp.engine.core import Engine

PROMPTS = [Prompt(ids) for ids in [(1, 2, 3), (4, 5), (6, 7, 8), (9, 10, 11)]]


def test_batches_of_different_lengths_hold_each_prompts_activations(dat):
    site = dat.blocks[1].hook_resid_post
    batches = list(Engine(dat).read_batches(PROMPTS, [site], ("all",), lambda activations, _: activations[site]))

    assert [indices for indices, _ in batches] == [[0, 2, 3], [1]]
    for indices, activations in batches:
        _, cache = dat.run_with_cache(torch.tensor([PROMPTS[index].ids for index in indices]))
        assert_close(activations[:, :, 0], cache[site.name], atol=1e-4, rtol=0)


def test_a_batch_whose_reader_runs_out_of_memory_is_split_and_yielded_once(dat):
    def cramped(_, indices):
        if len(indices) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return indices.item()

    batches = Engine(dat).read_batches(PROMPTS, dat.sites("hook_resid_post"), ("all",), cramped)
    assert sorted(batches) == [([index], index) for index in range(len(PROMPTS))]


def test_gradients_are_off_in_a_reader_and_as_they_were_between_batches(dat):
    sites = dat.sites("hook_resid_post")
    with torch.enable_grad():
        batches = Engine(dat).read_batches(PROMPTS, sites, ("all",), lambda *_: torch.is_grad_enabled())
        modes = [(in_reader, torch.is_grad_enabled()) for _, in_reader in batches]
    assert modes == [(False, True), (False, True)]


def test_no_dictionary_is_trained_on_non_finite_activations():
    pytest.importorskip("sae_lens")
    model = interp.load("dat-tiny", device="cpu")
    overflow = ("blocks.1.hook_resid_post", lambda activations, hook: activations * torch.inf)
    with model.hooks(fwd_hooks=[overflow]), pytest.raises(InterpError, match="non-finite"):
        interp.train_features(model, "resid_post:1", prompts=4, size=16, k=2, steps=1)


@pytest.mark.parametrize("cut", [0, 4, 9, 31, 90])
def test_two_passages_share_a_file_at_any_cut(cut, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.io.files._PIECE", 5)
    text = "la^li^la\n" * 10
    path = tmp_path / "text.txt"
    path.write_text(text)

    assert "".join(Passage(path, stop=cut).pieces()) == text[:cut]
    assert "".join(Passage(path, start=cut).pieces()) == text[cut:]
