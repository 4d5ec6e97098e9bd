"""The record of where a model came from."""

from dataclasses import dataclass, field
from typing import Any

from interp.models.similar import SimilarItems


@dataclass(frozen=True)
class Origin:
    """Where a model came from, and what happened to each stored tensor."""

    name: str
    family: str = "interp"
    source: str | None = None  # what another process can give `load` to get these very weights, if anything
    revision: str | None = None  # the commit on the hub, which `load` takes as `revision`
    loaded: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # stored tensors that are not weights of this model, such as causal masks
    training: dict[str, Any] = field(default_factory=dict)  # the record that `interp train` leaves
    step: int | None = None  # the training step, where the record, the revision or the folder's name gives it
    end_tokens: frozenset[int] = frozenset()  # those that the checkpoint names
    similar_items: SimilarItems | None = None  # what was done to its embeddings after loading `source`
    bos_change: str | None = None  # says how a dictionary changed the start of its texts, if one did
