"""The description of a model. Every family is one of these, plus a map of its weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from interp import limits
from interp.io.schemas import Schema

Activation = Literal["identity", "relu", "gelu", "gelu_exact", "silu", "sigmoid", "tanh", "softmax"]
Width = Annotated[int, Field(gt=0, le=limits.WIDTH)]
VocabularySize = Annotated[int, Field(gt=0, le=limits.VOCABULARY)]


class StreamConfig(Schema):
    """One stream of a layer's heads."""

    n_heads: int = Field(0, ge=0, le=limits.HEADS)
    n_kv_heads: PositiveInt | None = None
    key_dim: Width | None = None
    query_bias: bool = False
    kv_bias: bool = False
    out_bias: bool = False
    writes: Width | None = None  # how many dimensions of the residual stream; by default, its share of the heads

    @model_validator(mode="after")
    def _groups_are_equal(self) -> Self:
        if self.n_kv_heads and self.n_heads % self.n_kv_heads:
            raise ValueError(f"{self.n_heads} heads cannot share {self.n_kv_heads} key-value heads")
        return self

    @model_validator(mode="after")
    def _has_heads_to_write(self) -> Self:
        if self.writes and not self.n_heads:
            raise ValueError("A stream without heads writes nothing, so leave out writes")
        return self


class RelationalConfig(StreamConfig):
    kind: Literal["relational_attention", "rca", "disrca"] = "relational_attention"
    n_relations: PositiveInt | None = None
    symmetric: bool = False
    relation_activation: Activation = "identity"
    score_activation: Activation = "softmax"


class SymbolConfig(Schema):
    kind: Literal["symbolic_attention", "positional_symbols", "position_relative"] = "symbolic_attention"
    size: int = Field(gt=0, le=limits.CONTEXT)  # symbols in the library, positions, or the largest offset, by kind
    n_heads: PositiveInt = 1
    scale: float | None = None
    trainable: bool = True
    shared: Literal["retriever", "library", "nothing"] = "retriever"


class GraphFilterConfig(Schema):
    order: int = Field(3, ge=2)  # K
    layers: Literal["all", "even"] = "all"  # counted from 0
    learned: Literal["all", "wK"] = "all"


class RoleFillerConfig(Schema):
    roles: PositiveInt = 2
    learned: bool = False
    temperature: PositiveFloat | None = None  # by default, the square root of the filler's width


class RotaryConfig(Schema):
    """Rotation is as in `transformers`: dimension i turns with i + len(frequencies), and any others stay."""

    frequencies: tuple[float, ...] = Field(min_length=1)
    gain: PositiveFloat = 1.0


class WindowConfig(Schema):
    """Sliding-window attention: in these layers a query sees only the last `size` keys, its own among them."""

    size: int = Field(gt=0, le=limits.CONTEXT)
    layers: tuple[int, ...] = Field(min_length=1)
    rotary: RotaryConfig | None = None  # where these layers rotate otherwise than the rest, as in Gemma 3


class ImageConfig(Schema):
    channels: Width = 3
    height: Width
    width: Width
    patch_height: Width
    patch_width: Width
    pool: Literal["cls", "mean"] = "cls"

    @property
    def n_patches(self) -> int:
        return (self.height // self.patch_height) * (self.width // self.patch_width)

    @model_validator(mode="after")
    def _patches_tile(self) -> Self:
        if self.height % self.patch_height or self.width % self.patch_width:
            raise ValueError(
                f"Patches of {self.patch_height}×{self.patch_width} do not tile {self.height}×{self.width}"
            )
        return self


class ModelConfig(Schema):
    d_vocab: VocabularySize  # for images, the classes
    d_model: Width
    d_mlp: Width
    n_layers: int = Field(gt=0, le=limits.LAYERS)
    n_ctx: int = Field(gt=0, le=limits.CONTEXT)
    head_width: Width | None = None  # by default, the heads divide d_model
    sensory: StreamConfig = StreamConfig()
    relational: RelationalConfig = RelationalConfig()
    symbols: SymbolConfig | None = None
    graph_filter: GraphFilterConfig | None = None
    role_filler: RoleFillerConfig | None = None
    share_attention: bool = False
    scale_by_width: bool = True
    scale_by_depth: bool = False
    positions: Literal["learned", "rotary", "sinusoidal"] = "learned"
    rotary: RotaryConfig | None = None  # by default, adjacent pairs with base 10000, as in a DAT
    activation: Activation = "gelu"
    gated_mlp: bool = False
    mlp_bias: bool = True
    norm: Literal["layernorm", "rmsnorm", "none"] = "layernorm"
    norm_first: bool = True
    parallel: bool = False  # the MLP reads the block's input, beside attention
    eps: PositiveFloat = 1e-5
    tie_embeddings: bool = True
    masked: bool = True  # attention sees no later position
    final_norm: bool = True
    unembed_bias: bool = False
    image: ImageConfig | None = None
    encoder: "ModelConfig | None" = None  # with one, the rest describes the decoder
    cross: StreamConfig | None = None
    d_input: Width | None = None  # a stack of an encoder-decoder may read vectors in place of ids
    d_out: VocabularySize | None = None  # by default, d_vocab
    window: WindowConfig | None = None
    score_scale: PositiveFloat | None = None  # multiplies attention scores, in place of 1 / sqrt(d_head)
    score_cap: PositiveFloat | None = None  # a soft cap turns x into cap * tanh(x / cap)
    logit_cap: PositiveFloat | None = None
    scale_embedding: bool | PositiveFloat = False  # by a number or sqrt(d_model), as under any sinusoidal positions
    query_key_norm: Literal["each_head", "all_heads"] | None = None  # what one norm of the queries or keys spans
    norm_inputs: bool = True  # with norm_first: whether attention and the MLP read through a norm
    norm_outputs: bool = False  # whether they write through one
    tie_query_key: bool = False  # one matrix makes a head's queries and its keys
    identity_terms: bool = False  # each head adds a learned multiple of the identity to its QK, and another to its OV
    document_start: int | None = None  # the id that begins a document. Attention stays within one
    headless: tuple[int, ...] = ()  # the layers of a bridged model that have no attention, such as recurrent ones
    device: str = Field("cpu", exclude=True)  # TransformerLens's helpers look for it here

    @property
    def n_heads(self) -> int:
        return self.sensory.n_heads + self.relational.n_heads

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.n_layers) if layer not in self.headless]

    @property
    def d_head(self) -> int:
        """A head's width at its hooks. Identity terms pass the residual stream through beside the learned part."""
        if self.identity_terms:
            return self.learned_head_width + self.d_model
        return self.learned_head_width

    @property
    def learned_head_width(self) -> int:
        return self.head_width or self.d_model // self.n_heads

    @property
    def n_key_value_heads(self) -> int:
        """The number of keys and values at the hooks, where grouped ones are expanded to one for each query head."""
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
        """Whether no later token reaches an earlier one. A softmax over relations normalises over future keys too."""
        has_softmax_relations = self.n_relations > 0 and self.relational.relation_activation == "softmax"
        return self.masked and not has_softmax_relations

    @property
    def embedding_scale(self) -> float:
        if isinstance(self.scale_embedding, float):
            return self.scale_embedding
        if self.scale_embedding or self.positions == "sinusoidal":
            return self.d_model**0.5
        return 1.0

    def written_by(self, stream: StreamConfig) -> slice:
        """Give the dimensions that a stream writes. Sensory heads write the first, and relational heads the last."""
        width = stream.writes or self.d_model * stream.n_heads // self.n_heads
        if isinstance(stream, RelationalConfig):
            return slice(self.d_model - width, self.d_model)
        return slice(0, width)

    def window_of(self, layer: int) -> WindowConfig | None:
        return self.window if self.window and layer in self.window.layers else None

    @property
    def max_length(self) -> int:
        if self.symbols and self.symbols.kind == "positional_symbols":
            return min(self.n_ctx, self.symbols.size)
        return self.n_ctx

    def of_cross_attention(self) -> "ModelConfig":
        sizes = {name: getattr(self, name) for name in ("d_vocab", "d_model", "d_mlp", "n_layers", "n_ctx")}
        return ModelConfig(**sizes, sensory=self.cross or StreamConfig(), masked=False)

    @model_validator(mode="after")
    def _form_is_whole(self) -> Self:
        has_encoder = self.encoder is not None
        has_cross_attention = self.cross is not None
        if has_encoder != has_cross_attention or (has_encoder and (self.image or self.parallel)):
            raise ValueError("An encoder and cross-attention go together, without images or parallel blocks")
        if self.encoder and (self.encoder.d_model != self.d_model or self.encoder.encoder or self.encoder.image):
            raise ValueError("The encoder must be one stack, as wide as the decoder")
        if self.cross and (not self.cross.n_heads or self.d_model % self.cross.n_heads):
            raise ValueError(f"A width of {self.d_model} cannot be divided among {self.cross.n_heads} cross heads")
        if self.tie_embeddings and (self.image or self.encoder or self.d_input or self.d_out):
            raise ValueError("Only a language model can have tie_embeddings")
        if self.image and self.max_length <= self.image.n_patches:
            raise ValueError(
                f"{self.image.n_patches} patches and a class token need more than {self.max_length} positions"
            )
        if self.positions == "sinusoidal" and self.d_model % 2:
            raise ValueError("Sinusoidal positions need an even width")
        return self

    @model_validator(mode="after")
    def _extras_fit(self) -> Self:
        if self.window:
            has_those_layers = all(0 <= layer < self.n_layers for layer in self.window.layers)
            if not self.masked or not has_those_layers:
                raise ValueError(f"A window needs masked attention, and layers from 0 to {self.n_layers - 1}")
        moves_norms = self.norm_outputs or not self.norm_inputs
        if moves_norms and (not self.norm_first or self.cross):
            raise ValueError("norm_inputs and norm_outputs need norm_first, and no cross-attention")
        if self.norm_outputs and self.norm != "rmsnorm":
            raise ValueError("norm_outputs needs rmsnorm")
        if self.query_key_norm and (self.role_filler or self.share_attention):
            raise ValueError("query_key_norm cannot go with role_filler or share_attention")
        return self

    @model_validator(mode="after")
    def _baselines_are_plain(self) -> Self:
        if not self.identity_terms and not self.tie_query_key:
            return self
        baseline = "identity_terms" if self.identity_terms else "tie_query_key"
        stream = self.sensory
        obstacles = {
            "relational heads": self.relational.n_heads,
            "role_filler": self.role_filler,
            "n_kv_heads": stream.n_kv_heads,
            "biases of queries, keys or values": stream.query_bias or stream.kv_bias,
            "query_key_norm": self.query_key_norm,
            "key_dim": self.identity_terms and stream.key_dim,
            "writes": self.identity_terms and stream.writes,
            "tie_query_key": self.identity_terms and self.tie_query_key,
        }
        for obstacle, holds in obstacles.items():
            if holds:
                raise ValueError(f"{baseline} cannot go with {obstacle}")
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if not self.n_heads or (self.d_model % self.n_heads and not self.head_width):
            raise ValueError(f"A width of {self.d_model} cannot be divided among {self.n_heads} heads")
        if self.parallel and not self.norm_first:
            raise ValueError("Parallel blocks need norm_first")
        window_rotary = self.window.rotary if self.window else None
        for rotary in (self.rotary, window_rotary):
            if rotary and 2 * len(rotary.frequencies) > self.learned_head_width:
                raise ValueError("There are more rotary frequencies than pairs of dimensions in a head")
        return self

    @model_validator(mode="after")
    def _written_dimensions_fit(self) -> Self:
        for stream in (self.sensory, self.relational, self.cross):
            if stream and stream.writes and stream.writes > self.d_model:
                raise ValueError(f"A stream cannot write {stream.writes} dimensions of a width of {self.d_model}")
        leaves_writes_open = any(stream.n_heads and not stream.writes for stream in (self.sensory, self.relational))
        if self.head_width and self.relational.n_heads and leaves_writes_open:
            raise ValueError(
                "A DAT's streams divide the residual stream, so its heads cannot have a width of their own, "
                "unless each stream says how many dimensions it writes"
            )
        return self

    @model_validator(mode="after")
    def _relational_stream_fits(self) -> Self:
        relational = self.relational
        if relational.n_heads and not self.symbols:
            raise ValueError("Relational heads need symbols")
        if self.symbols and self.d_model % self.symbols.n_heads:
            raise ValueError(f"A width of {self.d_model} cannot be divided among {self.symbols.n_heads} symbol heads")
        if self.n_relations and relational.n_heads * self.d_head % self.n_relations:
            raise ValueError(f"{self.n_relations} relations do not divide the relational stream's width")
        if relational.kind == "disrca" and self.n_relations not in (0, relational.n_heads):
            raise ValueError("disrca has one relation a head")
        if self.share_attention and self.sensory.n_heads != relational.n_heads:
            raise ValueError("Streams that share queries and keys need the same number of heads")
        return self

    @model_validator(mode="after")
    def _kind_of_attention_fits(self) -> Self:
        sensory, relational = self.sensory, self.relational
        kinds = [kind for kind in (relational.n_heads, self.graph_filter, self.role_filler) if kind]
        if len(kinds) > 1:
            raise ValueError("Choose one of relational heads, graph_filter and role_filler")
        if self.role_filler and (self.d_head % self.role_filler.roles or sensory.key_dim not in (None, self.d_head)):
            raise ValueError(f"{self.role_filler.roles} roles must divide keys and heads of width {self.d_head}")
        key_dims = {stream.key_dim or self.d_head for stream in (sensory, relational) if stream.n_heads}
        if self.positions == "rotary" and (key_dims != {self.d_head} or self.learned_head_width % 2):
            raise ValueError("Rotary positions need keys as wide as the heads, and an even width")
        return self
