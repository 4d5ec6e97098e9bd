"""A model frozen on one prompt, which is linear between the nodes of an attribution graph.

The nodes are numbered: first the tokens, and then each layer's symbols, errors and active features.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.engine.frozen_layer import Columns, FrozenLayer
from interp.engine.memory import MIB
from interp.errors import InterpError, NotApplicableError
from interp.models.features.linear import LinearFeatures
from interp.models.features.splice import Spliced
from interp.models.model import HookedModel
from interp.models.nn.block import Block
from interp.models.nn.sites import NO_HOOKS, Site, Tap, short_name
from interp.models.text import Ids

# The kinds of node
TOKEN = "token"
SYMBOL = "symbol"
ERROR = "error"
FEATURE = "feature"
LOGIT = "logit"

_Edits = dict[Site, Callable[[Tensor], Tensor]]
_NONE = -1  # in place of the layer or the unit of a node that has none
_USEFUL_TOKENS = {"cpu": 512}  # of all rows of one pass together. More are no faster
_USEFUL_TOKENS_ON_ACCELERATORS = 2**15
_USEFUL_ROWS = 32  # even of a long prompt, since each pass looks up every feature's decoder again
_SLOPES_AT_ONCE = 16  # tensors as wide as the stream that a pass holds, with those that are freed and not yet returned


def require_freezable(model: HookedModel) -> None:
    """Refuse a model that would not be linear once it is frozen."""
    what = "An attribution graph"
    name = model.origin.name
    model.require_text(what)
    model.require_native(what)
    if model.cfg.role_filler or not model.cfg.masked:
        kind = "role-filler attention" if model.cfg.role_filler else "attention that sees later tokens"
        raise NotApplicableError(f"{what} cannot follow {kind}, which {name} has.")
    if model.alterations:
        raise InterpError(
            f"{what} is read from a model's weights, and {name} also has {model.alterations[0]}. Undo that first: "
            "model.reset_hooks() removes hooks."
        )


def transcoders_of(model: HookedModel) -> list[Spliced]:
    """Return each layer's transcoder, and refuse a model that does not have exactly one in every layer."""
    name = model.origin.name
    advice = (
        "Train them with interp.train_features(model, At('mlp_out'), reads=At('mlp_normed')), and attach them with "
        "model.with_features."
    )
    attached = list(dict.fromkeys(model.dictionaries.values()))
    by_layer: list[list[Spliced]] = [[] for _ in model.blocks]
    for spliced in attached:
        if spliced.source is not spliced.host:
            by_layer[spliced.host.layer()].append(spliced)
    missing = [layer for layer, transcoders in enumerate(by_layer) if not transcoders]
    for spliced in attached:
        if spliced.sites[0].layer() in missing:
            raise InterpError(
                f"The dictionary at {spliced.host.name} is not a transcoder: it rebuilds what it reads. An attribution "
                f"graph needs one that predicts the MLP's output from its input, in every layer. {advice}"
            )
    if missing:
        lacking = f"none in layer {', '.join(map(str, missing))}" if attached else "none"
        raise InterpError(f"An attribution graph needs a transcoder in every layer, and {name} has {lacking}. {advice}")
    for layer, (transcoder, *others) in enumerate(by_layer):
        if others:
            raise InterpError(f"Layer {layer} has several transcoders, and a graph takes one. Attach only that one.")
        if transcoder.dictionary.normalisation:
            raise InterpError(
                f"The transcoder of layer {layer} normalises each input ({transcoder.dictionary.normalisation}), so a "
                "feature is not a sum of edges. Use transcoders that read the MLP's input as it is."
            )
    return [transcoders[0] for transcoders in by_layer]


def follows_relations(model: HookedModel) -> bool:
    """Say whether the relations are linear in their keys. If they are not, they are frozen whole, as attention is."""
    return model.cfg.splits_relations and model.cfg.relational.relation_activation == "identity"


class FrozenRun:
    """One prompt's run, with every attention pattern and every norm's scale held at the value that it had.

    Its methods return edges, [row, node]: how much each node adds directly to each of the things that are read.
    """

    def __init__(self, model: HookedModel, ids: Ids, budget: int) -> None:
        self.model = model
        self.ids = ids
        self.budget = budget
        self.tokens = model.to_tokens(list(ids))
        self._transcoders = transcoders_of(model)
        self._frozen_sites = _sites_to_freeze(model)
        self._require_room()

        recorded_sites = [model.hook_embed, *self._frozen_sites]
        for block, spliced in zip(model.blocks, self._transcoders, strict=True):
            recorded_sites += filter(None, [block.hook_resid_pre, self._symbol_site(block), spliced.source])
            recorded_sites += [spliced.host, *spliced.sites]
        self._seen: dict[Site, Tensor] = {}
        self.last_stream = model.residual(self.tokens, _recording(recorded_sites, self._seen))[0]
        self.embeddings = self._seen[model.hook_embed][0]
        self.layers: list[FrozenLayer] = []
        self.n_nodes = len(ids)
        for block, spliced in zip(model.blocks, self._transcoders, strict=True):
            self.layers.append(self._freeze(block, spliced))
            self.n_nodes = self.layers[-1].columns.features.stop

    def _require_room(self) -> None:
        cfg = self.model.cfg
        length = len(self.ids)
        n_maps = cfg.n_heads if follows_relations(self.model) else cfg.n_heads + cfg.n_relations
        needed = 4 * cfg.n_layers * length * (length * n_maps + 6 * cfg.d_model)
        if needed > self.budget // 2:
            raise InterpError(
                f"A graph of {length} tokens needs {2 * needed / MIB:,.0f} MB of memory, and the budget is "
                f"{self.budget / MIB:,.0f} MB. Shorten the prompt, or raise memory."
            )

    def _symbol_site(self, block: Block) -> Site | None:
        return None if self.model.cfg.relative_symbols else block.hook_symbols

    def _freeze(self, block: Block, spliced: Spliced) -> FrozenLayer:
        """Gather what one block computed, and number its nodes after those that there are so far."""
        seen = self._seen
        length = len(self.ids)
        feature_site, error_site = spliced.sites
        features = seen.pop(feature_site)
        _, positions, units = features.indices().to(self.model.device)
        inputs = spliced.flat(spliced.source, seen.pop(spliced.source))[0]
        errors = seen.pop(error_site)[0].clone()
        mlp_outputs = seen.pop(spliced.host)[0]
        errors[: spliced.skips_first] = mlp_outputs[: spliced.skips_first]
        if self._starts_with_bos and spliced.skips_first:  # what the MLP writes there is the same in every prompt
            seen[spliced.host] = errors[:1].clone()
            errors[0] = 0

        symbol_site = self._symbol_site(block)
        symbols = range(self.n_nodes, self.n_nodes + (length if symbol_site else 0))
        error_columns = range(symbols.stop, symbols.stop + length)
        feature_columns = range(error_columns.stop, error_columns.stop + len(units))
        queries_site = block.attn.hook_relation_q
        return FrozenLayer(
            block,
            spliced,
            Columns(symbols, error_columns, feature_columns),
            scales={site: seen[site][0] for site in _scale_sites(block)},
            mixing=self._mixing(block),
            relation_queries=seen[queries_site][0] if queries_site in seen else None,
            symbols=seen[symbol_site][0] if symbol_site else None,
            errors=errors,
            positions=positions,
            units=units,
            activations=features.values().to(self.model.device),
            directions=LinearFeatures.of(spliced.dictionary, inputs, positions, units),
        )

    @cached_property
    def _starts_with_bos(self) -> bool:
        return self.model.has_tokenizer and self.ids[0] == self.model.tokenizer.bos_token_id

    def _mixing(self, block: Block) -> Tensor:
        """Return the weights of a block's values, [head, query, key]."""
        attention = block.attn
        mixing = self._seen[attention.hook_filter or attention.hook_pattern][0]
        if attention.hook_relations is None or self.model.cfg.splits_relations:
            return mixing
        relations = self._seen[attention.hook_relations][0].permute(2, 0, 1)  # disrca weights each symbol by one
        n_sensory = self.model.cfg.sensory.n_heads
        return torch.cat([mixing[:n_sensory], mixing[n_sensory:] * relations])

    def stream_before(self, layer: int) -> Tensor:
        """Return a block's input, [1, position, d_model]."""
        return self._seen[self.model.blocks[layer].hook_resid_pre]

    @cached_property
    def nodes(self) -> pd.DataFrame:
        """A row for each node, by its number. An edit reaches it at `site`. A vector's activation is its length."""
        every_position = torch.arange(len(self.ids))
        lengths = self.embeddings.norm(dim=-1)
        groups = [_Nodes(TOKEN, self.model.hook_embed, _NONE, every_position, lengths, torch.tensor(self.ids))]
        for index, layer in enumerate(self.layers):
            feature_site, error_site = layer.spliced.sites
            if layer.symbols is not None and layer.block.hook_symbols:
                lengths = layer.symbols.norm(dim=-1)
                groups.append(_Nodes(SYMBOL, layer.block.hook_symbols, index, every_position, lengths))
            lengths = layer.errors.norm(dim=-1)
            first = layer.spliced.skips_first  # before this position, the MLP's whole output is error
            groups.append(_Nodes(ERROR, layer.spliced.host, index, every_position[:first], lengths[:first]))
            groups.append(_Nodes(ERROR, error_site, index, every_position[first:], lengths[first:]))
            groups.append(_Nodes(FEATURE, feature_site, index, layer.positions, layer.activations, layer.units))
        return _as_table(groups)

    # Edges

    def into_output(self, directions: Tensor, through_features: bool = False) -> Tensor:
        """Return the edges into directions [row, d_model] of the last token's stream, after the final norm.

        With `through_features`, each is instead the sum of all the paths from its node, and not only the direct one.
        """
        stream_slopes, _ = self.model.ln_final.pull_back(directions, self.last_stream[-1])
        parts = []
        for some_slopes in stream_slopes.split(self.rows_at_once(len(self.ids))):
            slopes = _at_positions(some_slopes, len(self.ids) - 1)
            edges = self._no_edges(slopes)
            parts.append(self._descend(len(self.layers), slopes, edges, through_features))
        return torch.cat(parts)

    def into_features(self, layer: int, active: Tensor) -> Tensor:
        """Return the edges into some of one layer's active features, which are given by their indices in it."""
        frozen = self.layers[layer]
        read_slopes = _at_positions(frozen.directions.encoders(active), frozen.positions[active])
        edges = self._no_edges(read_slopes)
        slopes = frozen.from_mlp_input(read_slopes, torch.zeros_like(read_slopes), edges)
        return self._descend(layer, slopes, edges)

    def into_attention(self, layer: int, position: int, directions: Tensor) -> Tensor:
        """Return the edges into directions [row, d_model] of what one layer's heads read at one position."""
        parts = []
        for some_directions in directions.split(self.rows_at_once(position + 1)):
            slopes = self.layers[layer].from_attention_input(_at_positions(some_directions, position))
            parts.append(self._descend(layer, slopes, self._no_edges(slopes)))
        return torch.cat(parts)

    def _no_edges(self, slopes: Tensor) -> Tensor:
        return slopes.new_zeros(len(slopes), self.n_nodes)

    def _descend(self, layer: int, slopes: Tensor, edges: Tensor, through_features: bool = False) -> Tensor:
        """Carry slopes on a layer's input down to the tokens, and fill in the edges on the way."""
        for frozen in reversed(self.layers[:layer]):
            slopes = frozen.pull_back(slopes, edges, through_features)
        length = slopes.shape[1]
        edges[:, :length] = (slopes * self.embeddings[:length]).sum(-1)
        return edges

    def rows_at_once(self, length: int) -> int:
        """Return how many rows one pass should carry, if they read no position after the first `length`."""
        cfg = self.model.cfg
        mixed_keys = cfg.relational.n_heads**2 * cfg.d_head
        token_width = _SLOPES_AT_ONCE * max(cfg.d_model, cfg.n_heads * cfg.d_head) + 2 * mixed_keys
        bytes_per_row = 4 * (length * token_width + 4 * self.n_nodes)
        useful_tokens = _USEFUL_TOKENS.get(self.model.device.type, _USEFUL_TOKENS_ON_ACCELERATORS)
        narrowness = max(1, 512 // cfg.d_model)
        useful_rows = max(_USEFUL_ROWS, useful_tokens * narrowness // length)
        return max(1, min(useful_rows, self.budget // 4 // bytes_per_row))

    # What no node accounts for

    def without_nodes(self, sites: Iterable[Site]) -> dict[Site, Tensor]:
        """Run the frozen model with every node at zero, and return the activations at some sites.

        Each has a batch of two: what the biases give, and what they give together with the position embeddings. This
        runs the model's own code forwards, so it is an independent check of the edges.
        """
        model = self.model
        edits: _Edits = {site: partial(_replaced, self._seen[site]) for site in self._frozen_sites}
        edits[model.hook_embed] = torch.zeros_like
        if model.hook_pos_embed:
            edits[model.hook_pos_embed] = _only_in_second
        constants: dict[Site, Tensor] = {}
        for layer in self.layers:
            if layer.symbols is not None and layer.block.hook_symbols:
                edits[layer.block.hook_symbols] = torch.zeros_like
            edits[layer.spliced.host] = partial(self._written_without_nodes, layer, constants)
        sources = [layer.spliced.source for layer in self.layers]
        model.residual(self.tokens.expand(2, -1), _recording([*sources, *sites], constants, then=edits))
        return constants

    def _written_without_nodes(self, layer: FrozenLayer, constants: Mapping[Site, Tensor], output: Tensor) -> Tensor:
        """Return what a transcoder writes in place of the MLP's `output`, when it has no features and no error."""
        spliced = layer.spliced
        written = layer.directions.offset.expand_as(output).clone()
        if layer.directions.skip is not None:
            written += spliced.flat(spliced.source, constants[spliced.source]) @ layer.directions.skip.T
        written[:, : spliced.skips_first] = 0
        if spliced.host in self._seen:
            written[:, :1] = self._seen[spliced.host]
        return written

    @cached_property
    def _constants(self) -> dict[Site, Tensor]:
        constants = self.without_nodes([self.model.blocks[-1].hook_resid_post])
        return {site: activation[1:].clone() for site, activation in constants.items()}

    def biases_of_features(self, layer: int, active: Tensor) -> Tensor:
        """Return the part of some features' values that comes from no node: from biases and position embeddings."""
        frozen = self.layers[layer]
        source = frozen.spliced.source
        inputs = frozen.spliced.flat(source, self._constants[source])[0, frozen.positions[active]]
        return (frozen.directions.encoders(active) * inputs).sum(-1) + frozen.directions.biases(active)

    def biases_of_output(self, directions: Tensor) -> Tensor:
        """Return the part of the final norm's output along directions [row, d_model] that comes from no node."""
        slopes, from_norm = self.model.ln_final.pull_back(directions, self.last_stream[-1])
        return slopes @ self._constants[self.model.blocks[-1].hook_resid_post][0, -1] + from_norm

    def output_along(self, directions: Tensor) -> Tensor:
        """Return the final norm's output at the last token, along directions [row, d_model]."""
        return directions @ self.model.ln_final.forward(self.last_stream[-1], NO_HOOKS)

    def record(self, sites: Iterable[Site]) -> dict[Site, Tensor]:
        """Run the model as it is, and return the activations at some sites, each with a batch of one."""
        seen: dict[Site, Tensor] = {}
        self.model.residual(self.tokens, _recording(sites, seen))
        return seen


class _Nodes(NamedTuple):
    """Some nodes of one kind, at one site."""

    kind: str
    site: Site
    layer: int
    positions: Tensor
    activations: Tensor
    units: Tensor | None = None


def _as_table(groups: Sequence[_Nodes]) -> pd.DataFrame:
    counts = [len(group.positions) for group in groups]
    site_names = [short_name(str(group.site.name).rpartition(".")[2]) for group in groups]
    layers = np.repeat([group.layer for group in groups], counts)
    by_group = [torch.full_like(group.positions, _NONE) if group.units is None else group.units for group in groups]
    units = torch.cat([of_group.cpu() for of_group in by_group]).numpy()
    columns = {
        "kind": np.repeat([group.kind for group in groups], counts),
        "site": np.repeat(site_names, counts),
        "layer": pd.arrays.IntegerArray(layers, mask=layers == _NONE),
        "position": torch.cat([group.positions.cpu() for group in groups]).numpy(),
        "unit": pd.arrays.IntegerArray(units, mask=units == _NONE),
        "activation": torch.cat([group.activations.float().cpu() for group in groups]).numpy(),
    }
    return pd.DataFrame(columns)


def _sites_to_freeze(model: HookedModel) -> list[Site]:
    sites: list[Site] = []
    for block in model.blocks:
        attention = block.attn
        relations = attention.hook_relation_q if follows_relations(model) else attention.hook_relations
        sites += filter(None, [*_scale_sites(block), attention.hook_filter or attention.hook_pattern, relations])
    return sites


def _scale_sites(block: Block) -> list[Site]:
    """List the scales of the norms that paths pass through. The transcoder also stands in for a norm after the MLP."""
    norms = filter(None, [block.ln1, block.ln1_post, block.ln2])
    return [norm.hook_scale for norm in norms if norm.hook_scale]


def _recording(sites: Iterable[Site], seen: dict[Site, Tensor], then: _Edits | None = None) -> Tap:
    """Return a tap that puts these sites' activations in `seen`, before it makes the edits `then`."""
    edits = then or {}

    def record(site: Site, x: Tensor) -> Tensor:
        seen[site] = x.cpu().to_sparse() if "feature" in site.axes else x  # not every device has sparse tensors
        return edits[site](x) if site in edits else x

    return Tap(edits | {site: partial(record, site) for site in sites})


def _replaced(frozen: Tensor, x: Tensor) -> Tensor:
    return frozen.expand_as(x)


def _only_in_second(x: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(x[0]), x[1]])


def _at_positions(vectors: Tensor, positions: Tensor | int) -> Tensor:
    """Make slopes [row, position, d_model] that are `vectors` [row, d_model] at each row's position, and else zero."""
    length = int(torch.as_tensor(positions).max()) + 1
    slopes = vectors.new_zeros(len(vectors), length, vectors.shape[1])
    slopes[torch.arange(len(vectors)), positions] = vectors
    return slopes
