"""The description of a model. Every family is one of these, plus a map of its weights."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from interp.schemas import Schema

Activation = Literal["identity", "relu", "gelu", "gelu_exact", "silu", "sigmoid", "tanh", "softmax"]


class StreamConfig(Schema):
    """One stream of a layer's heads."""

    n_heads: NonNegativeInt = 0
    n_kv_heads: PositiveInt | None = None
    key_dim: PositiveInt | None = None
    query_bias: bool = False
    kv_bias: bool = False
    out_bias: bool = False

    @model_validator(mode="after")
    def _groups_are_equal(self) -> Self:
        if self.n_kv_heads and self.n_heads % self.n_kv_heads:
            raise ValueError(f"{self.n_heads} heads cannot share {self.n_kv_heads} key-value heads")
        return self


class RelationalConfig(StreamConfig):
    kind: Literal["relational_attention", "rca", "disrca"] = "relational_attention"
    n_relations: PositiveInt | None = None
    symmetric: bool = False
    relation_activation: Activation = "identity"
    score_activation: Activation = "softmax"


class SymbolConfig(Schema):
    kind: Literal["symbolic_attention", "positional_symbols", "position_relative"] = "symbolic_attention"
    size: PositiveInt  # symbols in the library, positions, or the largest offset, by kind
    n_heads: PositiveInt = 1
    scale: float | None = None
    trainable: bool = True
    shared: Literal["retriever", "library", "nothing"] = "retriever"


class RotaryConfig(Schema):
    """Rotation as `transformers` does it: dimension i turns with i + len(frequencies), and any others stay."""

    frequencies: tuple[float, ...] = Field(min_length=1)
    gain: PositiveFloat = 1.0


class ModelConfig(Schema):
    d_vocab: PositiveInt
    d_model: PositiveInt
    d_mlp: PositiveInt
    n_layers: PositiveInt
    n_ctx: PositiveInt
    head_width: PositiveInt | None = None  # by default, the heads divide d_model
    sensory: StreamConfig = StreamConfig()
    relational: RelationalConfig = RelationalConfig()
    symbols: SymbolConfig | None = None
    share_attention: bool = False
    scale_by_width: bool = True
    scale_by_depth: bool = False
    positions: Literal["learned", "rotary"] = "learned"
    rotary: RotaryConfig | None = None  # by default, adjacent pairs with base 10000, as in a DAT
    activation: Activation = "gelu"
    gated_mlp: bool = False
    mlp_bias: bool = True
    norm: Literal["layernorm", "rmsnorm", "none"] = "layernorm"
    norm_first: bool = True
    parallel: bool = False  # the MLP reads the block's input, beside attention
    eps: PositiveFloat = 1e-5
    tie_embeddings: bool = True
    device: str = Field("cpu", exclude=True)  # TransformerLens's helpers look for it here

    @property
    def n_heads(self) -> int:
        return self.sensory.n_heads + self.relational.n_heads

    @property
    def d_head(self) -> int:
        return self.head_width or self.d_model // self.n_heads

    @property
    def n_key_value_heads(self) -> int:
        """As the hooks show them: grouped keys and values are expanded to one per query head."""
        return self.n_heads

    @property
    def n_relations(self) -> int:
        if not self.relational.n_heads or self.relational.kind == "rca":
            return 0
        return self.relational.n_relations or self.relational.n_heads

    @property
    def splits_relations(self) -> bool:
        """Whether a relational head's output is a relation term plus a symbol term."""
        return self.relational.n_heads > 0 and self.relational.kind == "relational_attention"

    @property
    def relative_symbols(self) -> bool:
        return self.symbols is not None and self.symbols.kind == "position_relative"

    @property
    def causal(self) -> bool:
        """A softmax over relations normalises over future keys too, so later tokens reach earlier ones."""
        return not (self.n_relations and self.relational.relation_activation == "softmax")

    @property
    def max_length(self) -> int:
        if self.symbols and self.symbols.kind == "positional_symbols":
            return min(self.n_ctx, self.symbols.size)
        return self.n_ctx

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        sensory, relational = self.sensory, self.relational
        if not self.n_heads or (self.d_model % self.n_heads and not self.head_width):
            raise ValueError(f"A width of {self.d_model} cannot be divided among {self.n_heads} heads")
        if self.head_width and relational.n_heads:
            raise ValueError(
                "A DAT's streams divide the residual stream, so its heads cannot have a width of their own"
            )
        if self.parallel and not self.norm_first:
            raise ValueError("Parallel blocks need norm_first")
        if self.rotary and 2 * len(self.rotary.frequencies) > self.d_head:
            raise ValueError("There are more rotary frequencies than pairs of dimensions in a head")
        if relational.n_heads and not self.symbols:
            raise ValueError("Relational heads need symbols")
        if self.symbols and self.d_model % self.symbols.n_heads:
            raise ValueError(f"A width of {self.d_model} cannot be divided among {self.symbols.n_heads} symbol heads")
        if self.n_relations and relational.n_heads * self.d_head % self.n_relations:
            raise ValueError(f"{self.n_relations} relations do not divide the relational stream's width")
        if relational.kind == "disrca" and self.n_relations not in (0, relational.n_heads):
            raise ValueError("disrca has one relation a head")
        if self.share_attention and sensory.n_heads != relational.n_heads:
            raise ValueError("Streams that share queries and keys need the same number of heads")
        key_dims = {stream.key_dim or self.d_head for stream in (sensory, relational) if stream.n_heads}
        if self.positions == "rotary" and (key_dims != {self.d_head} or self.d_head % 2):
            raise ValueError("Rotary positions need keys as wide as the heads, and an even width")
        return self
