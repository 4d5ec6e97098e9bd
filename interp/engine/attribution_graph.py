"""Tracing an attribution graph from the logits down, and pruning it.

A node's influence comes only from later layers. So it is final once those are traced, and a layer's edges can be let go
as soon as they have passed their influence on. No matrix of all the edges is needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from interp.engine.frozen import FrozenRun
from interp.engine.memory import require_memory
from interp.engine.progress import Progress
from interp.errors import InterpError
from interp.models.nn.sixteen_bits import at_least_float32

_MOST_ANSWERS = 10
_PROBABILITY_COVERED = 0.95
_ALWAYS_KEPT = 3  # of each node's strongest edges, in and out
_TOLERANCE = 1e-4  # of a node's sum, relative to the sizes of its terms


@dataclass(frozen=True)
class Answers:
    """The tokens whose logits a graph explains, the leading one first. Each logit is taken less the mean logit."""

    ids: Tensor
    probabilities: Tensor
    directions: Tensor  # [answer, d_model], in the final norm's output
    offsets: Tensor  # what the unembedding's bias adds
    leading_direction: Tensor  # the slope of the leading one, after any cap on the logits

    @classmethod
    def of(cls, run: FrozenRun, chosen: Sequence[int] | None) -> "Answers":
        """Take the `chosen` tokens or, by default, the likeliest ones."""
        model = run.model
        logits = model.read_logits(run.last_stream[-1:])[0]
        if not logits.isfinite().all():
            raise InterpError(f"{model.origin.name} gave a non-finite logit. Check its weights.")
        probabilities = logits.softmax(-1)
        if chosen is None:
            largest, ids = probabilities.topk(min(_MOST_ANSWERS, len(logits)))
            ids = ids[largest.cumsum(0) - largest < _PROBABILITY_COVERED]
        else:
            ids = torch.tensor(chosen, device=logits.device)

        weights = model.unembed.weight
        biases = model.unembed.bias_or_zeros()
        directions = at_least_float32(weights[ids]) - weights.mean(0, dtype=logits.dtype)
        leading_direction = directions[0]
        cap = model.cfg.logit_cap
        if cap is not None:
            slopes = 1 - (logits / cap).square()
            mean_direction = at_least_float32(slopes.to(weights) @ weights) / len(logits)
            leading_direction = slopes[ids[0]] * weights[ids[0]] - mean_direction
        return cls(ids, probabilities[ids], directions, biases[ids] - biases.mean(), leading_direction)


class Received(NamedTuple):
    """Some nodes, with their incoming edges. All tensors are on the CPU."""

    nodes: Tensor
    edges: Tensor  # [node, sender]
    biases: Tensor


@dataclass(frozen=True)
class Pruned:
    """The part of a graph that is shown. Nodes have their numbers in the run, and the logits come after those."""

    nodes: Tensor
    biases: Tensor  # by node; NaN for one that receives nothing
    left_out: Tensor  # by node: the sum of its incoming edges that are not shown
    senders: Tensor
    receivers: Tensor
    weights: Tensor
    influences: Tensor  # by edge


class Trace:
    """The influence of every node on the logits, by way of the features whose inputs are traced.

    A node passes its influence on to its senders, in proportion to the absolute weights of their edges. The logits
    start with shares of 1, in proportion to their probabilities.

    Args:
        most_features: How many features to trace. The layers share them evenly, and each takes its most influential.
        wanted: The numbers of nodes that are traced and shown whatever their influence.
    """

    def __init__(
        self, run: FrozenRun, answers: Answers, most_features: int, wanted: Tensor, progress: Progress
    ) -> None:
        self._run = run
        self._answers = answers
        self._logits = run.n_nodes + torch.arange(len(answers.ids))
        n_numbers = run.n_nodes + len(answers.ids)
        self._is_wanted = torch.zeros(n_numbers, dtype=torch.bool)
        self._is_wanted[wanted] = True
        self._is_wanted[: len(run.ids)] = True
        self._is_wanted[self._logits] = True
        self.is_untraced = torch.zeros(n_numbers, dtype=torch.bool)  # a feature that passes nothing on
        self.influence = torch.zeros(n_numbers, dtype=torch.float64)
        probabilities = answers.probabilities.cpu().double().clamp(min=1e-300)
        self.influence[self._logits] = probabilities / probabilities.sum()
        self.largest_mismatch = 0.0  # between a node's value, and the sum of its edges and biases

        n_active = [len(layer.units) for layer in run.layers]
        n_rows = min(most_features, sum(n_active)) + len(wanted)
        n_inputs = run.n_nodes - sum(n_active)
        what = f"A graph of {n_rows:,} features"
        require_memory(40 * n_rows * (n_rows + n_inputs), torch.device("cpu"), what, "Lower features")
        # Pruning needs the edges again. They are computed twice if they are too many to keep.
        self._kept: list[Received] | None = [] if 4 * n_rows * run.n_nodes <= run.budget // 8 else None

        self._pass_on(self._into_logits())
        remaining = most_features
        downwards = range(len(run.layers))[::-1]
        for layer in progress.track(iter(downwards), len(downwards), f"{run.model.origin.name}: tracing"):
            quota = max(remaining // (layer + 1), remaining - sum(n_active[:layer]))
            remaining -= self._trace_layer(layer, quota)

    def _trace_layer(self, layer: int, quota: int) -> int:
        """Trace a layer's most influential features, and return how much of the quota that took."""
        columns = self._run.layers[layer].columns.features
        influence = self.influence[columns.start : columns.stop]
        leaders = influence.argsort(descending=True, stable=True)[:quota]
        leaders = leaders[influence[leaders] > 0]
        is_traced = self._is_wanted[columns.start : columns.stop].clone()
        is_traced[leaders] = True
        self.is_untraced[columns.start : columns.stop] = ~is_traced
        for received in self._into_features(layer, is_traced.nonzero().flatten()):
            self._pass_on(received)
        return len(leaders)

    def _pass_on(self, received: Received) -> None:
        sizes = received.edges.abs()
        shares = self.influence[received.nodes] / sizes.sum(1).clamp(min=1e-30)
        self.influence[: self._run.n_nodes] += shares.to(sizes) @ sizes
        if self._kept is not None:
            self._kept.append(received)

    @property
    def logit_values(self) -> Tensor:
        """Each answer's logit less the mean logit, before any cap."""
        return self._run.output_along(self._answers.directions) + self._answers.offsets

    def _into_logits(self) -> Received:
        directions = self._answers.directions
        edges = self._run.into_output(directions)
        biases = self._run.biases_of_output(directions) + self._answers.offsets
        self._require_sums(edges, biases, self.logit_values)
        return Received(self._logits, edges.cpu(), biases.cpu())

    def _into_features(self, layer: int, active: Tensor) -> Iterator[Received]:
        """Yield the edges into some of a layer's features. Those of early positions go together, as they cost less."""
        run = self._run
        frozen = run.layers[layer]
        positions = frozen.positions.cpu()[active].tolist()
        end = len(active)
        while end:
            start = max(0, end - run.rows_at_once(positions[end - 1] + 1))
            some = active[start:end].to(run.model.device)
            edges = run.into_features(layer, some)
            biases = run.biases_of_features(layer, some)
            self._require_sums(edges, biases, frozen.activations[some])
            yield Received(frozen.columns.features.start + active[start:end], edges.cpu(), biases.cpu())
            end = start

    def _require_sums(self, edges: Tensor, biases: Tensor, values: Tensor) -> None:
        """Refuse a graph in which a node's value is not the sum of its edges [node, sender] and its biases."""
        rounding = max(layer.directions.rounding for layer in self._run.layers)
        mismatches = (edges.sum(1) + biases - values).abs()
        sizes = edges.abs().sum(1) + biases.abs() + 1
        if not (mismatches <= max(_TOLERANCE, 4 * rounding) * sizes).all():
            raise InterpError(
                f"A node differs by {mismatches.max():.2g} from the sum of its edges and biases, so the graph would be "
                "wrong. A transcoder's decode must be linear, and so must its encode while a feature is active."
            )
        self.largest_mismatch = max(self.largest_mismatch, float(mismatches.max()))

    def prune(self, node_share: float, edge_share: float) -> Pruned:
        """Keep the nodes that hold a share of the traced nodes' influence, and likewise the edges among those."""
        influence = self.influence.masked_fill(self.is_untraced, 0)
        influence[self._logits] = 0
        is_shown = _holding(influence, node_share) | self._is_wanted
        nodes = is_shown.nonzero().flatten()
        senders = nodes[: -len(self._logits)]

        biases = torch.full((len(is_shown),), torch.nan)
        totals = torch.full((len(is_shown),), torch.nan, dtype=torch.float64)
        receiver_parts, weight_parts, influence_parts = [], [], []
        for received in self._received_by(is_shown):
            biases[received.nodes] = received.biases.float()
            totals[received.nodes] = received.edges.sum(1).double()
            weights = received.edges[:, senders]
            shares = self.influence[received.nodes] / received.edges.abs().sum(1).clamp(min=1e-30)
            receiver_parts.append(received.nodes)
            weight_parts.append(weights)
            influence_parts.append(weights.abs() * shares[:, None].to(weights))
        receivers, order = torch.cat(receiver_parts).sort()
        weights = torch.cat(weight_parts)[order]
        influences = torch.cat(influence_parts)[order]

        is_kept = _edges_to_keep(weights, influences, edge_share)
        totals[receivers] -= (weights * is_kept).sum(1, dtype=torch.float64)
        rows, columns = is_kept.nonzero().T
        kept_edges = senders[columns], receivers[rows], weights[is_kept], influences[is_kept]
        return Pruned(nodes, biases[nodes], totals[nodes], *kept_edges)

    def _received_by(self, is_shown: Tensor) -> Iterator[Received]:
        """Yield the edges into each of the marked nodes that has any."""
        if self._kept is not None:
            for received in self._kept:
                yield Received(*(part[is_shown[received.nodes]] for part in received))
            return
        yield self._into_logits()
        for index, layer in enumerate(self._run.layers):
            columns = layer.columns.features
            yield from self._into_features(index, is_shown[columns.start : columns.stop].nonzero().flatten())


def _edges_to_keep(weights: Tensor, influences: Tensor, share: float) -> Tensor:
    """Mark the edges [receiver, sender] that hold a share of the influence, and each node's few strongest."""
    if share == 1:
        return weights != 0
    is_kept = _holding(influences.flatten(), share).view_as(weights)
    for axis in (0, 1):
        _, strongest = weights.abs().topk(min(_ALWAYS_KEPT, weights.shape[axis]), dim=axis)
        is_kept.scatter_(axis, strongest, True)
    return is_kept & (weights != 0)


def _holding(values: Tensor, share: float) -> Tensor:
    """Mark the fewest of some values, none of them negative, that hold a share of their total."""
    is_positive = values > 0
    if share == 1 or not is_positive.any():
        return is_positive
    falling = values[is_positive].sort(descending=True).values
    totals = falling.cumsum(0, dtype=torch.float64)
    last = int(torch.searchsorted(totals, share * totals[-1]))
    return values >= falling[last]
