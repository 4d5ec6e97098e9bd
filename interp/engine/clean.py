"""Clean runs, each prefix computed once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp.models.model import HookedModel
from interp.models.nn.attention import PerPosition
from interp.models.nn.block import Block
from interp.models.text import Ids

_ROOT = -1  # the parent of a prompt's first node
_PADDING = -1


class _NewNodes(NamedTuple):
    """The nodes that a batch adds to the tree, and where they lie in its prompts.

    Attention takes a rectangle of queries: every prompt, from the position `start` on. Known nodes fall inside it too,
    and their queries were not kept. Any query will do for them (here the first new node's), since one query's output
    affects no other, and theirs are dropped.
    """

    tokens: Tensor  # [1, new node]
    positions: Tensor  # [new node], as its prompt counts them
    all_nodes: Tensor  # [prompt, position], new or known
    segments: Tensor | None
    start: int  # the first position of the batch that has a new node
    query_sources: Tensor  # [prompt, position from `start` on]: the new node whose query stands there
    in_rectangle: Tensor  # [new node]: its place in the flattened rectangle


class CleanRuns:
    """The activations of the unedited prompts that have been run so far, in every layer.

    In a causal model, the activations at a position depend only on the tokens up to it. So prompts are kept as a tree
    of prefixes (a trie): a node is one token after one prefix, and serves every prompt that starts that way. Nodes are
    numbered as they are made, and a node's number is its row in the tables of activations.

    The first `keep` nodes stay for later calls, and `spare` more hold the latest batches. Keeping the oldest, and not
    the newest, suits analyses that walk through the same prompts in the same order.

    With a `depth`, only so many layers are run, and the residual stream after them is the last thing that is kept.
    """

    def __init__(self, model: HookedModel, keep: int, spare: int, depth: int | None = None) -> None:
        self._depth = len(model.blocks) if depth is None else depth
        self._model = model
        self._keep = keep
        self.spare = spare
        self._nodes: dict[tuple[int, int], int] = {}  # (parent, token) to node, in order of creation
        self._tables: dict[tuple[int, str], Tensor] = {}  # for a layer and an activation's name, [node, ...]
        self._state_names: dict[int, list[str]] = {}  # for a layer, what its attention keeps of each position

    def run(self, prompts: Sequence[Ids]) -> Tensor:
        """Run whatever is new in these prompts, and return their nodes, [prompt, position].

        The nodes are valid until the next call. A shorter prompt has arbitrary nodes before its start.
        """
        n_known = len(self._nodes)
        try:
            nodes = left_padded([self._insert(prompt) for prompt in prompts])
            if len(self._nodes) > self._keep + self.spare:
                n_known = min(n_known, self._keep)
                self._truncate(n_known)
                nodes = left_padded([self._insert(prompt) for prompt in prompts])
            if len(self._nodes) > n_known:
                self._compute(self._new_nodes(left_padded(prompts), nodes, n_known), n_known)
        except BaseException:
            self._truncate(n_known)  # a node without its activations must never be found
            raise
        return self._on_device(nodes.clip(0))

    def residual(self, layer: int, nodes: Tensor) -> Tensor:
        """Return the layer's input at the nodes [prompt, position]."""
        return _rows(self._tables[layer, "residual"], nodes)

    def z(self, layer: int, nodes: Tensor) -> Tensor:
        """Return the outputs of the layer's heads at the nodes [prompt, position]."""
        return _rows(self._tables[layer, "z"], nodes)

    def state(self, layer: int, nodes: Tensor) -> PerPosition | None:
        """Return what later positions attend to, such as keys and values, at the nodes [prompt, position]."""
        if not nodes.numel():
            return None
        return {name: _rows(self._tables[layer, name], nodes) for name in self._state_names[layer]}

    def _insert(self, prompt: Ids) -> list[int]:
        """Add a prompt to the tree, and return the node of each of its tokens."""
        tree = self._nodes
        node = _ROOT
        path = []
        for token in prompt:
            node = tree.setdefault((node, token), len(tree))
            path.append(node)
        return path

    def _truncate(self, size: int) -> None:
        while len(self._nodes) > size:
            self._nodes.popitem()

    def _new_nodes(self, tokens: np.ndarray, nodes: np.ndarray, n_known: int) -> _NewNodes:
        """Find the nodes numbered from `n_known` on, in a batch whose tokens and nodes are [prompt, position]."""
        has_new_nodes = nodes[:, -1] >= n_known
        tokens = tokens[has_new_nodes]
        nodes = nodes[has_new_nodes]
        numbers, first_seen = np.unique(nodes, return_index=True)
        prompt_of, position_of = np.unravel_index(first_seen[numbers >= n_known], nodes.shape)
        start = int(position_of.min())
        n_queries = nodes.shape[1] - start
        padding = (nodes == _PADDING).sum(1)
        return _NewNodes(
            tokens=self._on_device(tokens[prompt_of, position_of])[None],
            positions=self._on_device(position_of - padding[prompt_of]),
            all_nodes=self._on_device(nodes.clip(0)),
            segments=segments_of(self._model, tokens),
            start=start,
            query_sources=self._on_device(np.maximum(nodes[:, start:] - n_known, 0)),
            in_rectangle=self._on_device(prompt_of * n_queries + position_of - start),
        )

    def _compute(self, new: _NewNodes, n_known: int) -> None:
        """Fill in the activations of the new nodes.

        Steps that treat each position alone run once for each new node. Only attention is laid out prompt by prompt.
        """
        residual = self._model.embed(new.tokens)
        residual = self._model.add_positions(residual, new.positions)
        is_all_new = len(new.positions) == new.all_nodes.numel()
        for layer, block in enumerate(list(self._model.blocks)[: self._depth]):
            queries, state = block.project(residual, new.positions)
            self._state_names[layer] = list(state)
            self._store(layer, n_known, {"residual": residual, **state})
            if is_all_new:  # then the new nodes already lie prompt by prompt
                queries = _by_prompt(queries, new.all_nodes.shape)
                state = _by_prompt(state, new.all_nodes.shape)
                z = block.attend(queries, state, segments=new.segments).flatten(0, 1)[None]
            else:
                queries = {name: _rows(values[0], new.query_sources) for name, values in queries.items()}
                z = self._attend_among_known(layer, block, queries, new)
            self._store(layer, n_known, {"z": z})
            if block is not self._model.blocks[-1]:  # the last block is finished on demand, at final positions only
                residual = block.finish(residual, z)
        if self._depth < len(self._model.blocks):
            self._store(self._depth, n_known, {"residual": residual})

    def _attend_among_known(self, layer: int, block: Block, queries: PerPosition, new: _NewNodes) -> Tensor:
        """Return z at the new nodes, [1, new node, head, d_head], from the rectangle of queries that holds them."""
        state = self.state(layer, new.all_nodes) or {}
        if "q" in state:
            # A graph filter attends twice, so there one query's output does reach others. It keeps the true ones.
            queries["q"] = state["q"][:, new.start :]
        z = block.attend(queries, state, segments=new.segments)
        return _rows(z.flatten(0, 1), new.in_rectangle)[None]

    def _store(self, layer: int, first_node: int, activations: PerPosition) -> None:
        """Write activations [1, node, ...] into the layer's tables, from the row `first_node` on."""
        for name, values in activations.items():
            if (layer, name) not in self._tables:
                self._tables[layer, name] = _reserve((self._keep + self.spare, *values.shape[2:]), values)
            self._tables[layer, name][first_node : first_node + values.shape[1]] = values[0]

    def _on_device(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(self._model.device, torch.long)


def left_padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the rows as an array [row, position] in which they end together, with −1 before the shorter ones."""
    length = max(map(len, rows))
    return np.array([[_PADDING] * (length - len(row)) + list(row) for row in rows])


def segments_of(model: HookedModel, tokens: np.ndarray) -> Tensor | None:
    """Return the segments that keep attention within a document, and off the padding of `left_padded` tokens."""
    if model.document_start is None and tokens.min() > _PADDING:
        return None
    ids = torch.from_numpy(tokens).to(model.device)
    return model.segments(ids, ids == _PADDING)


def _by_prompt(activations: PerPosition, shape: torch.Size) -> PerPosition:
    """Reshape activations from [1, node, ...] to [prompt, position, ...]."""
    return {name: values[0].unflatten(0, shape) for name, values in activations.items()}


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _reserve(shape: tuple[int, ...], like: Tensor) -> Tensor:
    if not like.is_cpu:
        return like.new_empty(shape)
    # NumPy asks Linux for huge pages, which makes the first write several times cheaper.
    raw_bytes = np.empty(math.prod(shape) * like.itemsize, np.uint8)
    return torch.from_numpy(raw_bytes).view(like.dtype).view(shape)
