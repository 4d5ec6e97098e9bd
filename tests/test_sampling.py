"""`generate` samples at any temperature above zero."""

import pytest
import torch

import interp

PROMPT = "la^li^la\nbo^"


@pytest.mark.parametrize("temperature", [1e-30, 1e-40, 1e-60, 5e-324])
def test_a_tiny_temperature_gives_the_top_tokens(dat, temperature):
    ids = dat.to_tokens(PROMPT)
    for _ in range(3):
        ids = torch.cat([ids, dat(ids)[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(interp.generate(dat, ids[:, :-3], max_new_tokens=3, temperature=temperature), ids[:, -3:])


@pytest.mark.parametrize("temperature", [0.7, 1e300])
def test_samples_are_those_of_the_tempered_softmax(dat, temperature):
    ids = dat.to_tokens(PROMPT).expand(50, -1)
    probabilities = (dat(ids)[:, -1] / temperature).softmax(-1)
    expected = torch.multinomial(probabilities, 1, generator=torch.Generator().manual_seed(3))
    assert torch.equal(interp.generate(dat, ids, max_new_tokens=1, temperature=temperature, seed=3), expected)
