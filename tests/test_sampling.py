"""`generate` samples at any temperature above zero."""

import numpy as np
import pytest
import scipy.stats
import torch

import interp

PROMPT = "la^li^la\nbo^"


@pytest.mark.parametrize("temperature", [1e-30, 1e-40, 1e-60, 5e-324])
def test_a_tiny_temperature_gives_the_top_tokens(dat, temperature):
    ids = dat.to_tokens(PROMPT)
    for _ in range(3):
        ids = torch.cat([ids, dat(ids)[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(interp.generate(dat, ids[:, :-3], max_new_tokens=3, temperature=temperature), ids[:, -3:])


@pytest.mark.parametrize("temperature", [2.5, 1e300])
def test_samples_are_those_of_the_tempered_softmax(dat, temperature):
    ids = dat.to_tokens(PROMPT)
    probabilities = (dat(ids)[0, -1].double() / temperature).softmax(-1).detach().numpy()
    tokens = interp.generate(dat, ids.expand(3000, -1), max_new_tokens=1, temperature=temperature, seed=3)
    counts = np.bincount(tokens.flatten(), minlength=len(probabilities))

    def p_value(shares):
        return scipy.stats.chisquare(counts, len(tokens) * shares / shares.sum()).pvalue

    assert p_value(probabilities) > 0.01
    assert p_value(probabilities**0.5 * np.linspace(1, 2, len(counts))) < 1e-6, "the test must be able to fail"
