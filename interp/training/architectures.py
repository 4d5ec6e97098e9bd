"""Architectures by name, and the MLP widths that make them equal in parameters."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from interp.errors import InterpError, suggest
from interp.io.schemas import Schema
from interp.models.model import HookedModel
from interp.training.data import Data

TOLERANCE = 0.02  # of the number of parameters
_DEFAULT_SYMBOLS = 16
_OPTIONS = {
    "transformer": ("sensory_heads",),
    "tied-query-key": (),
    "identity-terms": (),
    "dat": (
        "sensory_heads",
        "relational_share",
        "relations",
        "symbols",
        "n_symbols",
        "symbol_heads",
        "symmetric",
        "attention",
    ),
    "gfsa": ("order", "layers"),
    "role-filler": ("roles", "learned_roles", "temperature"),
}
_DECIDED_HERE = ("sensory", "relational", "symbols", "graph_filter", "role_filler", "tie_query_key", "identity_terms")


class Architecture(Schema):
    """One architecture of a comparison. `_OPTIONS` says which of the options apply to which kind."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}$")  # also a folder's
    kind: str
    d_mlp: PositiveInt | None = None  # by default, the width that matches the first architecture's parameters
    sensory_heads: PositiveInt | None = None  # by default, those of n_heads that are not relational
    relational_share: float = Field(0.5, gt=0, le=1)
    relations: PositiveInt | None = None
    symbols: Literal["symbolic_attention", "positional_symbols", "position_relative"] = "symbolic_attention"
    n_symbols: PositiveInt | None = None
    symbol_heads: PositiveInt | None = None
    symmetric: bool = False
    attention: Literal["relational_attention", "rca", "disrca"] = "relational_attention"
    order: int = 3
    layers: Literal["all", "even"] = "all"
    roles: PositiveInt = 2
    learned_roles: bool = False
    temperature: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _kind_from_name(cls, values: Any) -> Any:
        if isinstance(values, str):
            values = {"name": values}
        if not isinstance(values, dict):
            return values
        return {"kind": values.get("name"), **values}

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.kind not in _OPTIONS:
            nearest = suggest(self.kind, _OPTIONS)
            raise ValueError(f"Unknown architecture {self.kind!r}.{nearest} Give a kind among {', '.join(_OPTIONS)}")
        misplaced = self.model_fields_set - {"name", "kind", "d_mlp", *_OPTIONS[self.kind]}
        if misplaced:
            raise ValueError(f"{min(misplaced)} does not apply to a {self.kind}")
        return self

    def model(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Make a recipe's `[model]` from a comparison's, which gives `n_heads` in place of the streams."""
        values = dict(shared)
        heads = values.pop("n_heads", None)
        if not isinstance(heads, int) or heads < 1 or values.keys() & _DECIDED_HERE:
            raise InterpError(
                f"A comparison's [model] needs n_heads, and leaves {', '.join(_DECIDED_HERE)} to its architectures."
            )
        values["sensory"] = {"n_heads": heads}
        if self.kind == "tied-query-key":
            values["tie_query_key"] = True
        elif self.kind == "identity-terms":
            values["identity_terms"] = True
        elif self.kind == "gfsa":
            values["graph_filter"] = {"order": self.order, "layers": self.layers}
        elif self.kind == "role-filler":
            values["role_filler"] = {
                "roles": self.roles,
                "learned": self.learned_roles,
                "temperature": self.temperature,
            }
        elif self.kind == "dat":
            values |= self._dual(heads, values.get("n_ctx"))
        if self.sensory_heads:
            values |= self._resized(values, heads, self.sensory_heads)
        if self.d_mlp:
            values["d_mlp"] = self.d_mlp
        return values

    def _resized(self, values: Mapping[str, Any], heads: int, sensory_heads: int) -> dict[str, Any]:
        """Return streams with this many sensory heads. Each head still writes one part in `heads` of the width."""
        d_model = values.get("d_model")
        if not isinstance(d_model, int) or d_model % heads or sensory_heads > heads:
            raise InterpError(
                f"{self.name}: sensory_heads can be at most model.n_heads, which must divide model.d_model."
            )
        width_of_a_head = d_model // heads
        resized = {
            "head_width": values.get("head_width", width_of_a_head),
            "sensory": {"n_heads": sensory_heads, "writes": sensory_heads * width_of_a_head},
        }
        if relational := values.get("relational"):
            resized["relational"] = relational | {"writes": relational["n_heads"] * width_of_a_head}
        return resized

    def _dual(self, heads: int, context: int | None) -> dict[str, Any]:
        """Return the two streams and the symbols of a DAT that has `heads` heads in all."""
        unrounded = heads * self.relational_share
        relational = round(unrounded)
        if abs(relational - unrounded) > 0.01 or not relational:
            raise InterpError(f"{self.name}: a share of {self.relational_share:g} of {heads} heads is not whole.")
        default_size = context if self.symbols == "positional_symbols" and context else _DEFAULT_SYMBOLS
        size = self.n_symbols or default_size
        default_symbol_heads = relational if heads % relational == 0 else 1
        symbol_heads = self.symbol_heads or default_symbol_heads
        return {
            "sensory": {"n_heads": heads - relational},
            "relational": {
                "n_heads": relational,
                "kind": self.attention,
                "n_relations": self.relations,
                "symmetric": self.symmetric,
            },
            "symbols": {"kind": self.symbols, "size": size, "n_heads": symbol_heads},
        }


def match_mlp_width(name: str, wanted: int, count: Callable[[int], int]) -> int:
    """Return the MLP width that brings the parameters nearest to `wanted`. `count` counts them for any width."""
    at_width_one = count(1)
    per_neuron = count(2) - at_width_one
    width = max(1, 1 + round((wanted - at_width_one) / per_neuron))
    if abs(count(width) - wanted) > TOLERANCE * wanted:
        raise InterpError(
            f"No MLP width brings {name} within {TOLERANCE:.0%} of the first architecture's {wanted:,} parameters: "
            f"the nearest is {count(width):,}, at a width of {width}. Raise model.d_mlp, or make {name} smaller."
        )
    return width


@torch.enable_grad()
def flops_per_token(model: HookedModel, data: Data) -> float:
    """Count the FLOPs of training's matrix products, forward and backward, with attention over its whole square."""
    before = data.counts["tokens"]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for _ in range(data.cycle):
            data.loss(model).backward()
    tokens = data.counts["tokens"] - before
    return float(counter.get_total_flops() / tokens)
