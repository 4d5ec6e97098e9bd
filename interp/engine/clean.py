"""Clean runs, each prefix computed once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from interp.models.model import HookedModel
from interp.models.nn.attention import PerPosition
from interp.models.text import Ids

_ROOT = _PADDING = -1


class CleanRuns:
    """The activations of the unedited prompts that have been run so far, in every layer.

    In a causal model, the activations at a position depend only on the tokens up to it. So prompts are kept as a tree
    of prefixes (a trie): a node is one token after one prefix, and serves every prompt that starts that way. Nodes are
    numbered as they are made, and a node's number is its row in the tables of activations.

    The first `keep` nodes stay for later calls, and `spare` more hold the latest batches. Keeping the oldest, and not
    the newest, suits analyses that walk through the same prompts in the same order.
    """

    def __init__(self, model: HookedModel, keep: int, spare: int) -> None:
        self._model, self._keep, self.spare = model, keep, spare
        self._nodes: dict[tuple[int, int], int] = {}  # (parent, token) to node, in order of creation
        self._tables: dict[tuple[int, str], Tensor] = {}
        self._state_names: dict[int, list[str]] = {}

    def run(self, prompts: Sequence[Ids]) -> Tensor:
        """The nodes [prompt, pos], valid until the next call. Shorter prompts have any node before their start."""
        known = len(self._nodes)
        try:
            nodes = left_padded([self._insert(prompt) for prompt in prompts])
            if len(self._nodes) > self._keep + self.spare:
                known = min(known, self._keep)
                self._truncate(known)
                nodes = left_padded([self._insert(prompt) for prompt in prompts])
            if len(self._nodes) > known:
                self._compute(left_padded(prompts), nodes, known)
        except BaseException:
            self._truncate(known)  # a node without its activations must never be found
            raise
        return self._on_device(nodes.clip(0))

    def residual(self, layer: int, nodes: Tensor) -> Tensor:
        """The input of `layer`."""
        return _rows(self._tables[layer, "residual"], nodes)

    def z(self, layer: int, nodes: Tensor) -> Tensor:
        return _rows(self._tables[layer, "z"], nodes)

    def state(self, layer: int, nodes: Tensor) -> PerPosition | None:
        if not nodes.numel():
            return None
        return {name: _rows(self._tables[layer, name], nodes) for name in self._state_names[layer]}

    def _insert(self, prompt: Ids) -> list[int]:
        node, nodes = _ROOT, self._nodes
        return [node := nodes.setdefault((node, token), len(nodes)) for token in prompt]

    def _truncate(self, size: int) -> None:
        while len(self._nodes) > size:
            self._nodes.popitem()

    def _compute(self, tokens: np.ndarray, nodes: np.ndarray, known: int) -> None:
        """Fill in the nodes numbered from `known` on.

        Steps that treat each position alone run once for each new node. Only attention is laid out prompt by prompt.
        """
        unfinished = nodes[:, -1] >= known
        tokens, nodes = tokens[unfinished], nodes[unfinished]
        numbers, first_seen = np.unique(nodes, return_index=True)
        prompt_of, position_of = np.unravel_index(first_seen[numbers >= known], nodes.shape)
        start = position_of.min()
        # Attention takes a rectangle of queries: every prompt, from `start` on. Known nodes fall inside it too, and
        # their queries were not kept. Any query will do for them (here the first new node's), since one query's
        # output affects no other, and theirs are dropped.
        asking = self._on_device(np.maximum(nodes[:, start:] - known, 0))
        new_outputs = self._on_device(prompt_of * (nodes.shape[1] - start) + position_of - start)
        padding = (nodes == _PADDING).sum(1)
        positions, all_nodes = self._on_device(position_of - padding[prompt_of]), self._on_device(nodes.clip(0))
        distinct = len(position_of) == nodes.size  # then the new nodes already lie prompt by prompt

        x = self._model.embed(self._on_device(tokens[prompt_of, position_of])[None])
        x = self._model.add_positions(x, positions)
        segments = segments_of(self._model, tokens)
        for layer, block in enumerate(self._model.blocks):
            queries, state = block.project(x, positions)
            self._state_names[layer] = list(state)
            self._store(layer, known, {"residual": x, **state})
            if distinct:
                queries, state = (
                    {name: part[0].unflatten(0, nodes.shape) for name, part in each.items()}
                    for each in (queries, state)
                )
                z = block.attend(queries, state, segments=segments).flatten(0, 1)[None]
            else:
                of_all = self.state(layer, all_nodes) or {}
                queries = {name: _rows(part[0], asking) for name, part in queries.items()}
                # A graph filter attends twice, so there one query's output does reach others. It keeps the true ones.
                queries |= {"q": of_all["q"][:, start:]} if "q" in of_all else {}
                z = _rows(block.attend(queries, of_all, segments=segments).flatten(0, 1), new_outputs)[None]
            self._store(layer, known, {"z": z})
            if block is not self._model.blocks[-1]:  # the last block is finished on demand, at final positions only
                x = block.finish(x, z)

    def _store(self, layer: int, start: int, parts: PerPosition) -> None:
        for name, part in parts.items():
            if (layer, name) not in self._tables:
                self._tables[layer, name] = _reserve((self._keep + self.spare, *part.shape[2:]), part)
            self._tables[layer, name][start : start + part.shape[1]] = part[0]

    def _on_device(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(self._model.device, torch.long)


def left_padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """[row, pos], with all rows ending together, and −1 before the shorter ones."""
    length = max(map(len, rows))
    return np.array([(*[_PADDING] * (length - len(row)), *row) for row in rows])


def segments_of(model: HookedModel, tokens: np.ndarray) -> Tensor | None:
    """What keeps attention within a document, and off the padding of `left_padded` tokens."""
    if model.document_start is None and tokens.min() > _PADDING:
        return None
    ids = torch.from_numpy(tokens).to(model.device)
    return model.segments(ids, ids == _PADDING)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _reserve(shape: tuple[int, ...], like: Tensor) -> Tensor:
    if not like.is_cpu:
        return like.new_empty(shape)
    # NumPy asks Linux for huge pages, which makes the first write several times cheaper.
    return torch.from_numpy(np.empty(int(np.prod(shape)) * like.itemsize, np.uint8)).view(like.dtype).view(shape)
