"""A user says where a dictionary goes in the same way as where an edit goes."""

import pytest
from torch import nn

from interp import InterpError
from interp.edits import At


class Identity(nn.Module):
    def encode(self, activations):
        return activations

    def decode(self, features):
        return features


def test_a_dictionary_is_placed_by_an_at_and_not_by_a_hooks_name(dat):
    model = dat.with_features(Identity(), At.of("resid_post:1"))
    assert "blocks.1.hook_features" in model.hook_dict
    with pytest.raises(InterpError, match=r"such as At\('resid_post', 3\)"):
        dat.with_features(Identity(), "blocks.1.hook_resid_post")
