"""Copies of a model that take no more memory."""

import copy
import itertools
from collections.abc import Container
from typing import Any


def sharing_weights(model: Any, but: Container[int] = ()) -> Any:
    """A copy of a model whose parameters are the same objects, except for those with these ids."""
    owned = [vars(model).get(name) for name in ("runner", "tokenizer", "find_tokenizer")]
    owned += [each.signature for each in model.dictionaries.values()]
    kept = (each for each in itertools.chain(owned, model.parameters()) if id(each) not in but)
    return copy.deepcopy(model, {id(each): each for each in kept})
