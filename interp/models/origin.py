"""Where a model came from, and what happened to each stored tensor."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Origin:
    name: str
    family: str = "interp"
    source: str | None = None  # what another process can load, if anything
    revision: str | None = None
    loaded: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # stored causal masks and rotary frequencies, which are not weights
    unknown_keys: tuple[str, ...] = ()
    training: dict[str, Any] = field(default_factory=dict)  # the record that `interp train` leaves
