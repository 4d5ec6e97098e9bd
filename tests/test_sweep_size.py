"""A sweep that is too large is refused from its first rows, before the others are read or drawn."""

import pandas as pd
import pytest
from test_features import Mine

import interp
from interp import InterpError, limits
from interp.data.dataset import Dataset
from interp.edits import At, Zero, each

PROMPT = "la^li^la\n" * 10 + "bo^bu^"  # 64 tokens
ROWS = pd.DataFrame({"prompt": [PROMPT] * 20_000, "correct": "bo", "wrong": "bu"})
NEURONS = each(Zero(At("post")), "layer", "unit", "position")


@pytest.fixture
def only_small_datasets(monkeypatch):
    make = Dataset.__post_init__

    def make_small(dataset):
        assert len(dataset.prompts) <= 100
        make(dataset)

    monkeypatch.setattr(Dataset, "__post_init__", make_small)


@pytest.mark.usefixtures("only_small_datasets")
@pytest.mark.parametrize("form", ["frame", "texts", "csv", "jsonl"])
def test_positions_are_counted_in_the_first_rows_of_a_table(dat, form, tmp_path):
    data = tmp_path / f"rows.{form}"
    if form == "frame":
        data = ROWS
    elif form == "texts":
        data = list(ROWS.prompt)
    elif form == "csv":
        ROWS.to_csv(data, index=False)
    else:
        ROWS.to_json(data, orient="records", lines=True)
    n_variants = dat.cfg.n_layers * dat.cfg.d_mlp * 64
    with pytest.raises(InterpError, match=f"{n_variants:,} variants on 20,000 prompts"):
        interp.sweep(dat, NEURONS, data=data, metric="kl")


@pytest.mark.usefixtures("only_small_datasets")
@pytest.mark.parametrize("options", [{"prompts": 50_000}, {"stage": "induction", "pairs": 100_000}])
def test_positions_are_counted_in_the_first_prompts_of_a_task(dat, options):
    with pytest.raises(InterpError, match="variants on 100,000 prompts"):
        interp.sweep(dat, NEURONS, **options)


@pytest.mark.usefixtures("only_small_datasets")
def test_every_rule_has_its_own_prompts(dat):
    prompts = limits.VALUES // (dat.cfg.n_layers * dat.cfg.d_mlp)  # which would fit, for a single rule
    with pytest.raises(InterpError, match=f"on {2 * prompts:,} prompts"):
        interp.sweep(dat, each(Zero(At("post")), "layer", "unit"), prompts=prompts)


@pytest.mark.usefixtures("only_small_datasets")
def test_the_features_of_the_first_rows_count(dat):
    model = dat.with_features(Mine(), At("resid_post", 1))
    with pytest.raises(InterpError, match="above the limit"):
        interp.sweep(model, each(Zero(At("features", 1)), "unit", "position"), prompts=100_000)


def test_a_sweep_that_just_fits_is_run(dat, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 20 * 4)
    variants = each(Zero(At("resid_post", 1)), "position")
    assert len(interp.sweep(dat, variants, data=["la^li^"] * 20, metric="kl").table) == 1 + 4
    with pytest.raises(InterpError, match="4 variants on 21 prompts"):
        interp.sweep(dat, variants, data=["la^li^"] * 21, metric="kl")


@pytest.mark.parametrize("axis", ["layer", "units", "positions"])
def test_a_huge_range_is_not_spelled_out(axis):
    with pytest.raises(InterpError, match="more than the limit"):
        At("post", **{axis: range(2**24 + 1)})
