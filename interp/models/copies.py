"""Copies of a model that take no more memory."""

import copy
import itertools
from collections.abc import Container, Iterable
from typing import Any


def sharing_weights(model: Any, but: Container[int] = (), shared: Iterable[object] = ()) -> Any:
    """Copy a model, so that its parameters are the same objects, except for those with the ids in `but`.

    The copy also has the very same `shared` parts, such as its blocks, which saves most of the time.
    """
    helpers = [vars(model).get(name) for name in ("runner", "tokenizer", "find_tokenizer")]
    signatures = [spliced.signature for spliced in model.dictionaries.values()]
    parts = itertools.chain(helpers, signatures, model.parameters(), shared)
    # `deepcopy` takes whatever is in its memo to have been copied already.
    memo = {id(part): part for part in parts if id(part) not in but}
    return copy.deepcopy(model, memo)
