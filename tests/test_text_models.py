"""The two bundled models that know English are a matched pair, and are as good as their cards say."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch

import interp
from interp.models.loading.sources import BUNDLED
from interp.training.recipe import Recipe

ROOT = Path(__file__).parents[1]
NAMES = ("dat-text", "transformer-text")


def held_out_tokens(model):
    passages = pd.read_csv(ROOT / "notebooks" / "english-held-out.csv").text
    return torch.tensor([model.tokenizer.encode(text)[:128] for text in passages])


@torch.no_grad()
def perplexity(model, tokens):
    logits = model(tokens)[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).exp().item()


@pytest.mark.parametrize("name", NAMES)
def test_a_card_gives_the_models_size_and_perplexity(name):
    card = (ROOT / "models" / f"{name}.md").read_text(encoding="utf-8")
    model = interp.load(name)
    assert f"| Parameters | {model.n_parameters:,} |" in card

    stated = float(re.search(rf"\| `{name}` \| ([\d.]+) \|", card)[1])
    recorded = pd.read_csv(ROOT / "models" / "english-runs" / f"{name}-test.csv").perplexity.item()
    assert stated == round(recorded, 1)

    tokens = held_out_tokens(model)
    assert perplexity(model, tokens) == pytest.approx(stated, rel=0.05)  # these are a seventh of the test's tokens
    assert perplexity(model, tokens.flip(1)) > 10 * stated


def test_the_pair_is_matched_and_small():
    dat, transformer = (interp.load(name) for name in NAMES)
    assert dat.n_parameters == pytest.approx(transformer.n_parameters, rel=0.02)
    assert dat.tokenizer.get_vocab() == transformer.tokenizer.get_vocab()

    dat_recipe, transformer_recipe = (Recipe.read(ROOT / "models" / f"{name}.toml") for name in NAMES)
    for shared in ("seed", "steps", "data", "optimiser"):
        assert getattr(dat_recipe, shared) == getattr(transformer_recipe, shared)

    files = [file for name in NAMES for file in (BUNDLED / name).iterdir()]
    assert sum(file.stat().st_size for file in files) < 12_000_000
