"""Naming heads, and other numbered parts of a model."""

import numbers
import re
from collections.abc import Iterable
from typing import NamedTuple

from interp.errors import InterpError, NotApplicableError
from interp.models.config import ModelConfig

STREAMS = ("sensory", "relational")


class Head(NamedTuple):
    """An attention head, written `9.6`. A DAT's heads are numbered sensory first, then relational."""

    layer: int
    index: int  # type: ignore[assignment]  # shadows tuple.index

    def __str__(self) -> str:
        return f"{self.layer}.{self.index}"

    def stream(self, cfg: ModelConfig) -> str:
        return "sensory" if self.index < cfg.sensory.n_heads else "relational"


HeadNames = str | Head | Iterable[str | tuple[int, int]]


def all_heads(cfg: ModelConfig) -> list[Head]:
    if not cfg.attention_layers:
        raise NotApplicableError("This model has no attention heads. Use interp.sweep on the sites that it has.")
    return [Head(layer, index) for layer in cfg.attention_layers for index in range(cfg.n_heads)]


def format_heads(heads: Iterable[Head]) -> str:
    return ",".join(map(str, heads))


def parse_heads(names: HeadNames, cfg: ModelConfig) -> tuple[Head, ...]:
    """Read heads from `"9.6,9.9"`, or from a list of such names or of (layer, index) pairs."""
    if isinstance(names, str):
        names = names.split(",")
    elif isinstance(names, Head) or not isinstance(names, Iterable):
        names = [names]
    heads = [_in_model(parse_head(name), cfg) for name in names]
    if not heads:
        raise InterpError("No heads were named. Write them as layer.head, such as '9.6,9.9'.")
    return tuple(dict.fromkeys(heads))


def parse_head(name: object) -> Head:
    text = ".".join(map(str, name)) if isinstance(name, tuple | list) else name
    # A float is refused because 9.10 would be read as 9.1.
    match = re.fullmatch(r"\s*(\d{1,9})\.(\d{1,9})\s*", text) if isinstance(text, str) else None
    if not match:
        raise InterpError(f"{name!r} is not a head. Write it as the text layer.head, such as '9.6'.")
    return Head(int(match[1]), int(match[2]))


def _in_model(head: Head, cfg: ModelConfig) -> Head:
    if head.layer >= cfg.n_layers or head.index >= cfg.n_heads:
        raise InterpError(
            f"Head {head} is out of range. Choose from layers 0 to {cfg.n_layers - 1} and heads 0 to {cfg.n_heads - 1}."
        )
    if head.layer in cfg.headless:
        raise InterpError(f"Layer {head.layer} has no heads. Those that have are {cfg.attention_layers}.")
    return head


def in_range(name: str, index: int, size: int) -> int:
    """Check an index among `size` layers, relations or the like, and return it. A negative one counts from the end."""
    if not isinstance(index, numbers.Integral) or not -size <= index < size:
        raise InterpError(f"{name} {index!r} is out of range. Choose from 0 to {size - 1}.")
    return int(index) % size
