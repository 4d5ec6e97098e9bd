"""A model as a graph. Senders write to the residual stream, receivers read their sum, and an edge joins one of each."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.edits import Edit
from interp.engine.steps import Step, Steps
from interp.engine.targets import Target
from interp.errors import InterpError, NotApplicableError, suggest
from interp.models.config import ModelConfig
from interp.models.model import HookedModel
from interp.models.nn.block import Block
from interp.models.nn.sites import NO_EDITS, NO_HOOKS, Recorder, Site
from interp.models.nn.symbols import SymbolicAttention

DIFFERING = "differing"  # the name of a pair's positions from the first at which its two prompts differ
Link = tuple[int, int]  # an edge, as the numbers of its sender and its receiver


@dataclass(frozen=True)
class Receiver:
    """A receiver reads the residual stream: it is a query, a key or a value, an MLP, or the logits."""

    name: str
    hook: str  # the site that holds what it makes of its input
    layer: int
    head: int | None
    n_senders: int  # it reads the senders whose numbers are below this


@dataclass(frozen=True, eq=False, repr=False)
class Edge(Edit):
    """The receiver that its step targets reads one sender's output from the donor.

    Its other inputs are taken from the unedited run, so this must be its variant's only edit. It is not public.
    """

    sender: int


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Edit):
    """Every edge outside the circuit reads the donor's output. Like an `Edge`, it is a variant's only edit."""

    kept: Tensor  # [receiver, sender]


class Graph:
    """Senders are numbered in the order in which they write: the embedding, then each layer's heads and its MLP."""

    def __init__(self, model: HookedModel) -> None:
        model.require_native("A circuit of edges")
        _require_a_sum(model)
        if model.dictionaries:
            raise NotApplicableError(
                f"A circuit's edges join heads and MLPs, so it would leave out the dictionary of {model.origin.name}. "
                "Give the model without the dictionary or, to rank features, use interp.sweep."
            )
        cfg = model.cfg
        self._model = model
        self._name = model.origin.name
        self._is_hooked = model.is_hooked
        self._n_heads = cfg.n_heads
        self._n_sensory = cfg.sensory.n_heads
        self._senders_per_layer = cfg.n_heads + 1

        self.positions: Positions = ("all",)
        if model.reads_text and cfg.causal and not self._is_hooked:
            # Before a pair's prompts differ, their activations agree, so a causal model need not be run there again.
            self.positions = (DIFFERING, "continuation")

        self.senders = ["embed"]
        self.receivers: list[Receiver] = []
        for layer, block in enumerate(model.blocks):
            before_heads = len(self.senders)
            self.receivers += _attention_receivers(cfg, block, layer, before_heads)
            self.senders += [f"{layer}.{head}" for head in range(cfg.n_heads)]
            before_mlp = before_heads if cfg.parallel else len(self.senders)
            self.receivers.append(Receiver(f"mlp{layer}", "hook_mlp_in", layer, None, before_mlp))
            self.senders.append(f"mlp{layer}")
        self.receivers.append(Receiver("logits", "hook_resid_post", cfg.n_layers - 1, None, len(self.senders)))
        self.shape = (len(self.receivers), len(self.senders))

    @functools.cached_property
    def links(self) -> list[Link]:
        """List every edge, receiver by receiver."""
        return [
            (sender, number) for number, receiver in enumerate(self.receivers) for sender in range(receiver.n_senders)
        ]

    @functools.cached_property
    def feeding(self) -> list[list[int]]:
        """List, for each sender, the receivers on which its output depends."""
        feeding: list[list[int]] = [[] for _ in self.senders]
        for number, receiver in enumerate(self.receivers[:-1]):
            for sender in self._senders_fed_by(receiver):
                feeding[sender].append(number)
        return feeding

    def _senders_fed_by(self, receiver: Receiver) -> Sequence[int]:
        first_head = 1 + receiver.layer * self._senders_per_layer
        mlp = first_head + self._n_heads
        if receiver.head is not None:
            return [first_head + receiver.head]
        if receiver.hook == "hook_mlp_in":
            return [mlp]
        return range(first_head + self._n_sensory, mlp)  # relations and symbols serve every relational head

    def find(self, edges: Iterable[tuple[str, str]]) -> list[Link]:
        """Turn the names of senders and receivers into links, without repeats."""
        senders = {name: number for number, name in enumerate(self.senders)}
        receivers = {receiver.name: number for number, receiver in enumerate(self.receivers)}
        links = []
        for sender_name, receiver_name in edges:
            sender = self._number_of("sender", sender_name, senders)
            receiver = self._number_of("receiver", receiver_name, receivers)
            if sender >= self.receivers[receiver].n_senders:
                raise InterpError(
                    f"There is no edge from {sender_name} to {receiver_name}, which does not come after it."
                )
            links.append((sender, receiver))
        return list(dict.fromkeys(links))

    def _number_of(self, kind: str, name: str, numbers: dict[str, int]) -> int:
        if name not in numbers:
            stride = max(1, len(numbers) // 3)
            examples = ", ".join(list(numbers)[::stride])
            raise InterpError(f"{self._name} has no {kind} {name!r}.{suggest(name, numbers)} Some are {examples}.")
        return numbers[name]

    def circuit(self, links: Sequence[Link] | NDArray[np.int64], inside: bool = True) -> Steps:
        """Make the variant in which only these edges carry the prompt's outputs or, unless `inside`, all but these."""
        senders, receivers = np.reshape(links, (-1, 2)).astype(int).T
        kept = np.full(self.shape, not inside)
        kept[receivers, senders] = inside
        target = Target("hook_resid_pre", 0, None, self.positions)
        return (Step(target, Circuit("embed", torch.from_numpy(kept))),)

    def difference(self, site: Site, first: Tensor, second: Tensor) -> Tensor:
        """Subtract two runs' activations [prompt, position, unit, width] at one of the `sender_sites`.

        Where a norm follows the heads' joint output, each head's output is divided by that norm's scale in its own
        run. Then the residual stream is their sum again.
        """
        block = self._model.blocks[site.layer()]
        norm = block.ln1_post if site is block.attn.hook_z else None
        if norm is None:
            return first - second

        def scaled(z: Tensor) -> Tensor:
            return z / norm.scale(block.attn.write(z, NO_HOOKS))[..., None]

        return scaled(first) - scaled(second)

    def written(self, seen: Mapping[Site, Tensor], senders: Iterable[int]) -> Tensor:
        """Give what some senders write, [prompt, position, sender, d_model], from the activations at `sender_sites`.

        It is linear in those and leaves out the biases, so it turns a difference of activations into one of outputs.
        """
        parts = []
        for (layer, is_mlp), group in itertools.groupby(senders, self._sublayer_of):
            in_layer = [(sender - 1) % self._senders_per_layer for sender in group]
            block = self._model.blocks[max(layer, 0)]
            if is_mlp:
                site = block.hook_mlp_out if layer >= 0 else block.hook_resid_pre
                parts.append(seen[site].expand(-1, -1, len(in_layer), -1))
            elif self._is_hooked:
                parts.append(_written_through_hooks(block, seen[block.attn.hook_z], in_layer))
            else:
                parts.append(_written_by_weights(block, seen[block.attn.hook_z], in_layer))
        return _side_by_side(parts)

    def _sublayer_of(self, sender: int) -> tuple[int, bool]:
        """Give a sender's layer, and whether it is an MLP. The embedding counts as the MLP of layer -1."""
        layer, in_layer = divmod(sender - 1, self._senders_per_layer)
        return layer, in_layer == self._n_heads

    def receive(self, hook: str, layer: int, heads: Sequence[int], inputs: Tensor) -> Tensor:
        """Compute what receivers of one kind make of their own inputs [prompt, position, receiver, d_model].

        Returns the activations of their site, [prompt, position, unit, width]. The receivers are `heads` for a query,
        key or value, and otherwise there is one.
        """
        if hook in ("hook_mlp_in", "hook_resid_post"):
            return inputs
        block = self._model.blocks[layer]
        if heads and not self._is_hooked:
            part = hook.removeprefix("attn.hook_")
            return _project_heads(block, part, heads, block.ln1(inputs, NO_HOOKS))

        site = Target(hook, layer, None, ()).site(self._model)
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        received = []
        for residual, head in itertools.zip_longest(inputs.unbind(2), heads or []):
            recorder = Recorder([site], positions)
            block.project(residual, positions, recorder)
            received.append(recorder.seen[site] if head is None else recorder.seen[site][:, :, head, None])
        return torch.cat(received, dim=2)

    def require_sums(self, unedited: Mapping[Site, Tensor], donated: Mapping[Site, Tensor]) -> None:
        """Under hooks, the senders must still account for all that differs between a prompt and its donor."""
        if not self._is_hooked:
            return
        differences = {site: self.difference(site, donated[site], unedited[site]) for site in unedited}
        sums = self.written(differences, range(len(self.senders))).cumsum(2)
        senders_of_input = {
            input_site(self._model, receiver.hook, receiver.layer): receiver.n_senders for receiver in self.receivers
        }
        for site, n_senders in senders_of_input.items():
            unexplained = (sums[:, :, n_senders - 1, None] - differences[site]).norm(dim=-1)
            rounding = 1e-4 * unedited[site].norm(dim=-1)
            if (unexplained > rounding).any():
                raise NotApplicableError(
                    f"With its hooks or replaced modules, {self._name} has at {site.name} something other than the sum "
                    "of its heads and MLPs, so it has no edges. Remove them, or use interp.sweep."
                )


class Circuits(list[Steps]):
    """This list holds variants that `Graph.circuit` made, which a sweep runs without checking them again."""


class Edges(Sequence[Steps]):
    """Each of these edges is a variant. There are tens of thousands, so each is made only when it is run."""

    def __init__(self, graph: Graph, links: Sequence[Link] | NDArray[np.int64]) -> None:
        self.graph = graph
        self.links = np.reshape(links, (-1, 2))
        self._targets = []
        for receiver in graph.receivers:
            units = None if receiver.head is None else (receiver.head,)
            self._targets.append(Target(receiver.hook, receiver.layer, units, graph.positions))
        self._edits = [Edge("embed", sender) for sender in range(len(graph.senders))]

    def __len__(self) -> int:
        return len(self.links)

    def __getitem__(self, number: Any) -> Any:
        sender, receiver = self.links[number]
        return (Step(self._targets[receiver], self._edits[sender]),)


def sender_sites(model: HookedModel) -> list[Site]:
    """List the sites from which every sender's output follows."""
    return [model.blocks[0].hook_resid_pre, *model.sites("attn.hook_z"), *model.sites("hook_mlp_out")]


def input_sites(model: HookedModel) -> list[Site]:
    """List the sites of the sums that receivers read."""
    return [*model.sites("hook_resid_pre"), *model.sites("hook_mlp_in"), model.blocks[-1].hook_resid_post]


def input_site(model: HookedModel, hook: str, layer: int) -> Site:
    """Give the site of the sum that the receiver with this hook reads."""
    block = model.blocks[layer]
    if hook == "hook_mlp_in":
        return block.hook_mlp_in
    if hook == "hook_resid_post":
        return block.hook_resid_post
    return block.hook_resid_pre


def with_differing(pair: Prompt) -> Prompt:
    """Give a pair the name of the positions that `Graph.positions` refers to."""
    if not isinstance(pair.tokens, tuple) or pair.donor is None:
        return pair
    length = len(pair.ids)
    side_by_side = enumerate(zip(pair.ids, pair.donor.ids, strict=True))
    differing = (position for position, (token, donor_token) in side_by_side if token != donor_token)
    first = next(differing, length - 1)
    return pair.naming(DIFFERING, tuple(range(first, length)))


def _require_a_sum(model: HookedModel) -> None:
    cfg = model.cfg
    if model.stack:
        obstacle = "is an encoder-decoder, with two residual streams"
    elif not cfg.norm_first:
        obstacle = "is post-norm, so its residual stream is not a sum of outputs"
    elif cfg.norm_outputs and cfg.sensory.out_bias:
        obstacle = "normalises a bias with its heads' output, so that no part is constant"
    elif cfg.role_filler:
        obstacle = "has role-filler heads, which have no separate query, key and value"
    else:
        return
    raise NotApplicableError(f"{model.origin.name} {obstacle}. It has no edges: use interp.paths or interp.sweep.")


def _attention_receivers(cfg: ModelConfig, block: Block, layer: int, n_senders: int) -> Iterator[Receiver]:
    for part in "qkv":
        n_heads = cfg.sensory.n_heads if part == "v" else cfg.n_heads  # a relational head sends symbols
        for head in range(n_heads):
            yield Receiver(f"{layer}.{head}.{part}", f"attn.hook_{part}", layer, head, n_senders)
    if cfg.n_relations:
        for part in "qk":
            yield Receiver(f"relations{layer}.{part}", f"attn.hook_relation_{part}", layer, None, n_senders)
    if cfg.relational.n_heads and isinstance(block.symbols, SymbolicAttention):  # other symbols read nothing
        yield Receiver(f"symbols{layer}", "hook_symbols", layer, None, n_senders)


def _written_by_weights(block: Block, z: Tensor, heads: list[int]) -> Tensor:
    """From z [prompt, position, head, width], give what each of these heads writes."""
    weights = _rows(block.attn.output_weights()[0].detach(), heads)
    written = torch.einsum("pthw,hwd->pthd", z[:, :, heads], weights)
    return written * _output_gain(block) if block.ln1_post else written


def _written_through_hooks(block: Block, z: Tensor, heads: list[int]) -> Tensor:
    """From z [prompt, position, head, width], give what each of these heads writes, once users' hooks have acted."""
    gain = _output_gain(block)

    def with_only(head: int) -> Tensor:
        is_kept = (torch.arange(z.shape[2]) == head).to(z)
        return NO_EDITS(block.hook_attn_out, block.attn.write(z * is_kept[:, None], NO_EDITS) * gain)

    with_no_head = with_only(-1)
    return torch.stack([with_only(head) for head in heads], dim=2) - with_no_head[:, :, None]


def _output_gain(block: Block) -> Tensor | int:
    """Give the weight of the norm that follows the heads' joint output, or 1 if there is none."""
    if block.ln1_post is None or block.ln1_post.weight is None:
        return 1
    return block.ln1_post.weight.detach()


def _project_heads(block: Block, part: str, heads: Sequence[int], normed: Tensor) -> Tensor:
    """Compute each head's query, key or value from its own input, in `normed` [prompt, position, head, d_model].

    That costs as little as all of them from one input.
    """
    projected = []
    stop = 0
    for stream in block.attn.streams:
        start = stop
        stop += stream.n_heads
        columns = [column for column, head in enumerate(heads) if start <= head < stop]
        if not columns:
            continue
        linear = getattr(stream, part)
        width = stream.d_head if part == "v" else stream.key_dim
        # Grouped heads share their keys' and values' weights.
        n_groups = linear.out_features // width
        groups = [(heads[column] - start) * n_groups // stream.n_heads for column in columns]
        weight = _rows(linear.weight.detach().unflatten(0, (-1, width)), groups)
        bias = _rows(linear.bias_or_zeros().detach().unflatten(0, (-1, width)), groups)
        inputs = normed[:, :, columns[0] : columns[-1] + 1]
        values = torch.einsum("pthd,hwd->pthw", inputs, weight.to(normed)) + bias
        widest = width if part == "v" else max(other.key_dim for other in block.attn.streams)
        projected.append(F.pad(values, (0, widest - width)))
    return _side_by_side(projected)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    """Join tensors [prompt, position, unit, ...] along their units. A single one is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _rows(table: Tensor, rows: Sequence[int]) -> Tensor:
    """Take some rows of a table. If that is all of them, the table is not copied."""
    return table if list(rows) == list(range(len(table))) else table[list(rows)]
