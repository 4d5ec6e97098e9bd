"""Direct contributions are the same on our own block and through the bridge."""

import dataclasses

import oracles
import pytest
import torch
from torch.testing import assert_close

import interp

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@torch.no_grad()
def contributions(model):
    _, cache = model.run_with_cache(oracles.random_tokens(2, 7))
    seen = {site: cache[site.name][:, -1] for site in model.direct_sites()}
    attribution = model.attribute(seen, positive=torch.tensor([1, 3]), negative=torch.tensor([2, 4]))
    return dataclasses.asdict(attribution)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_every_part_of_the_margin_is_the_same_through_the_bridge(family):
    module = oracles.build(family)
    native = interp.load(module, device="cpu")
    bridged = interp.load(module, device="cpu", native=False)
    assert native.native
    assert not bridged.native
    assert_close(contributions(bridged), contributions(native), atol=1e-4, rtol=1e-3)
