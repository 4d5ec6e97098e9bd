"""Scanning a text, against the caches of all its windows."""

import numpy as np
import oracles
import pytest
import torch

import interp
from interp import InterpError
from interp.edits import At


@pytest.fixture
def file(tmp_path, dat, monkeypatch):
    monkeypatch.setattr("interp.io.files._PIECE", 100)  # so that windows span pieces
    words = np.random.default_rng(0).choice(["la", "li", "bo", "bu", "ka", "mi", "di"], (120, 3))
    (tmp_path / "a.txt").write_text("\n".join(map("^".join, words)), encoding="utf-16")
    return tmp_path / "a.txt"


@pytest.mark.parametrize("smallest", [False, True])
@pytest.mark.parametrize(("site", "unit"), [("post", 7), ("relations", 1), ("pattern", 5), ("z", 2)])
def test_the_top_examples_are_the_largest_of_all_windows(dat, file, site, unit, smallest):
    result = interp.top_examples(dat, At(site, 1, unit), text=file, k=6, length=17, smallest=smallest, memory="1MB")
    ids = dat.tokenizer(file.read_text("utf-16")).input_ids
    unit_axis = {"pattern": 0, "relations": 2}.get(site, 1)
    cells = {}
    for start in range(0, len(ids) - 1, 16):
        _, cache = dat.run_with_cache(ids[start : start + 17])
        activation = cache[site, 1][0].select(unit_axis, unit)
        if site == "z":
            activation = activation.norm(dim=-1)
        for index in np.ndindex(activation.shape):
            if 0 < index[-1] <= index[0]:
                cells[tuple(start + position for position in index)] = float(activation[index])
    table = result.table
    assert table.value.tolist() == pytest.approx(sorted(cells.values(), reverse=not smallest)[:6], abs=1e-4)
    for row, where in zip(table.itertuples(), table.filter(["position", "key_position"]).to_numpy(), strict=True):
        assert cells[tuple(where)] == pytest.approx(row.value, abs=1e-4)
        assert row.token == dat.to_string(torch.tensor(ids[row.position]))
        assert row.context.endswith(row.token)
    (panel,) = result.figures["top-examples"].panels
    assert [panel.tokens[index] for index in panel.focus] == [token.replace("\n", "↵") for token in table.token]


def test_each_unit_has_its_list_and_the_command_draws_them(command, file):
    flags = ["--model", "dat-tiny", "--at", "relations:0", "--text", file, "--k", 3, "--out", "run"]
    code, _ = command("top-examples", *flags)
    assert code == 0
    result = interp.open_run("run")
    assert result.table.groupby("unit").size().to_dict() == dict.fromkeys(range(4), 3)
    oracles.assert_legible(result.figures["top-examples"], "double")


def test_a_missing_or_empty_text_is_named(dat, tmp_path):
    with pytest.raises(InterpError, match="Cannot read"):
        interp.top_examples(dat, "post:0:1", text=tmp_path / "a.txt")
    (tmp_path / "a.txt").touch()
    with pytest.raises(InterpError, match="There is no text"):
        interp.top_examples(dat, "post:0:1", text=tmp_path / "a.txt")


def test_the_huge_activations_of_a_windows_first_token_are_left_out(gpt2, tmp_path):
    (tmp_path / "a.txt").write_text("The river runs south, past two old mills. " * 8)

    def largest(**options):
        result = interp.top_examples(gpt2, "resid_post:5", text=tmp_path / "a.txt", length=16, **options)
        return result.table.value.max()

    assert largest() < 200
    assert largest(skip_first=False) > 2000
