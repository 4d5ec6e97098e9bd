"""A model as a graph. Senders write to the residual stream, receivers read their sum, and an edge joins one of each."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.edits import Edit
from interp.engine.variants import Step, Steps, Target
from interp.errors import InterpError, NotApplicableError, suggest
from interp.models.model import HookedModel
from interp.models.nn.block import Block
from interp.models.nn.sites import NO_EDITS, NO_HOOKS, Recorder, Site
from interp.models.nn.symbols import SymbolicAttention

DIFFERING = "differing"  # the name of a pair's positions from the first at which its two prompts differ
Link = tuple[int, int]  # an edge, as the numbers of its sender and its receiver


@dataclass(frozen=True)
class Receiver:
    name: str
    hook: str  # the site that holds what it makes of its input
    layer: int
    head: int | None
    n_senders: int  # it reads the first so many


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
        cfg, self._name, self._model, self._is_hooked = model.cfg, model.origin.name, model, model.is_hooked
        # Before a pair's prompts differ, their activations agree, so a causal model need not be run there again.
        self.positions: Positions = (
            (DIFFERING, "continuation") if model.reads_text and cfg.causal and not self._is_hooked else ("all",)
        )
        self._n_heads, self._n_sensory = cfg.n_heads, cfg.sensory.n_heads
        self.senders, self.receivers = ["embed"], list[Receiver]()
        for layer, block in enumerate(model.blocks):
            before = len(self.senders)
            inputs: list[tuple[str, str, int | None]] = [
                (f"{layer}.{head}.{part}", f"attn.hook_{part}", head)
                for part in "qkv"
                for head in range(
                    cfg.sensory.n_heads if part == "v" else cfg.n_heads
                )  # a relational head sends symbols
            ]
            if cfg.n_relations:
                inputs += [(f"relations{layer}.{part}", f"attn.hook_relation_{part}", None) for part in "qk"]
            if cfg.relational.n_heads and isinstance(block.symbols, SymbolicAttention):  # other symbols read nothing
                inputs.append((f"symbols{layer}", "hook_symbols", None))
            self.receivers += [Receiver(name, hook, layer, head, before) for name, hook, head in inputs]
            self.senders += [f"{layer}.{head}" for head in range(cfg.n_heads)]
            readable = before if cfg.parallel else len(self.senders)
            self.receivers.append(Receiver(f"mlp{layer}", "hook_mlp_in", layer, None, readable))
            self.senders.append(f"mlp{layer}")
        self.receivers.append(Receiver("logits", "hook_resid_post", cfg.n_layers - 1, None, len(self.senders)))
        self.shape = len(self.receivers), len(self.senders)

    @functools.cached_property
    def links(self) -> list[Link]:
        """Every edge, receiver by receiver."""
        return [(sender, number) for number, each in enumerate(self.receivers) for sender in range(each.n_senders)]

    @functools.cached_property
    def feeding(self) -> list[list[int]]:
        """For each sender, the receivers on which its output depends."""
        feeding: list[list[int]] = [[] for _ in self.senders]
        for number, each in enumerate(self.receivers[:-1]):
            shared = [self._n_heads] if each.hook == "hook_mlp_in" else range(self._n_sensory, self._n_heads)
            for index in shared if each.head is None else [each.head]:
                feeding[1 + each.layer * (self._n_heads + 1) + index].append(number)
        return feeding

    def find(self, edges: Iterable[tuple[str, str]]) -> list[Link]:
        senders = {name: number for number, name in enumerate(self.senders)}
        receivers = {each.name: number for number, each in enumerate(self.receivers)}
        links = []
        for sender, receiver in edges:
            for name, known, kind in ((sender, senders, "sender"), (receiver, receivers, "receiver")):
                if name not in known:
                    examples = ", ".join(list(known)[:: max(1, len(known) // 3)])
                    raise InterpError(
                        f"{self._name} has no {kind} {name!r}.{suggest(name, known)} Some are {examples}."
                    )
            if senders[sender] >= self.receivers[receivers[receiver]].n_senders:
                raise InterpError(f"There is no edge from {sender} to {receiver}, which does not come after it.")
            links.append((senders[sender], receivers[receiver]))
        return list(dict.fromkeys(links))

    def circuit(self, links: Sequence[Link] | NDArray[np.int64], inside: bool = True) -> Steps:
        """The variant in which only these edges carry the prompt's own outputs or, unless `inside`, all but these."""
        kept, (senders, receivers) = np.full(self.shape, not inside), np.reshape(links, (-1, 2)).astype(int).T
        kept[receivers, senders] = inside
        return (Step(Target("hook_resid_pre", 0, None, self.positions), Circuit("embed", torch.from_numpy(kept))),)

    def difference(self, site: Site, first: Tensor, second: Tensor) -> Tensor:
        """Of two runs' activations at one of the `sender_sites`.

        Where a norm follows the heads' joint output, each head's output is divided by that norm's scale in its own
        run. Then the residual stream is their sum again.
        """
        block = self._model.blocks[site.layer()]
        if site is not block.attn.hook_z or (norm := block.ln1_post) is None:
            return first - second
        first, second = (z / norm.scale(block.attn.write(z, NO_HOOKS))[..., None] for z in (first, second))
        return first - second

    def written(self, seen: Mapping[Site, Tensor], senders: Iterable[int]) -> Tensor:
        """What some senders write, [prompt, position, sender, d_model], from the activations at `sender_sites`.

        It is linear in those and leaves out the biases, so it turns a difference of activations into one of outputs.
        """
        per_layer, parts = self._n_heads + 1, []
        for (layer, is_mlp), group in itertools.groupby(
            senders, lambda each: ((each - 1) // per_layer, each % per_layer == 0)
        ):
            heads, block = [(each - 1) % per_layer for each in group], self._model.blocks[max(layer, 0)]
            gain = 1 if block.ln1_post is None or block.ln1_post.weight is None else block.ln1_post.weight.detach()
            if is_mlp:  # the embedding counts as the MLP of layer -1
                parts.append(
                    seen[block.hook_mlp_out if layer >= 0 else block.hook_resid_pre].expand(-1, -1, len(heads), -1)
                )
            elif self._is_hooked:
                z = seen[block.attn.hook_z]
                nothing, *each = (
                    NO_EDITS(
                        block.hook_attn_out,
                        block.attn.write(z * (torch.arange(z.shape[2]) == head).to(z)[:, None], NO_EDITS) * gain,
                    )
                    for head in (-1, *heads)
                )
                parts.append(torch.stack(each, dim=2) - nothing[:, :, None])
            else:
                weights = _rows(block.attn.output_weights()[0].detach(), heads)
                written = torch.einsum("pthw,hwd->pthd", seen[block.attn.hook_z][:, :, heads], weights)
                parts.append(written * gain if block.ln1_post else written)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)

    def receive(self, hook: str, layer: int, heads: Sequence[int], inputs: Tensor) -> Tensor:
        """What receivers of one kind make of their own inputs [prompt, position, receiver, d_model].

        Returns the activations of their site, [prompt, position, unit, width]. The receivers are `heads` for a query,
        key or value, and otherwise there is one.
        """
        block, site = self._model.blocks[layer], Target(hook, layer, None, ()).site(self._model)
        if hook in ("hook_mlp_in", "hook_resid_post"):
            return inputs
        if heads and not self._is_hooked:
            return _project_heads(block, hook[-1], heads, block.ln1(inputs, NO_HOOKS))
        positions, received = torch.arange(inputs.shape[1], device=inputs.device), []
        for x, head in zip_longest(inputs.unbind(2), heads or []):
            block.project(x, positions, recorder := Recorder([site], positions))
            received.append(recorder.seen[site] if head is None else recorder.seen[site][:, :, head, None])
        return torch.cat(received, dim=2)

    def require_sums(self, own: Mapping[Site, Tensor], donated: Mapping[Site, Tensor]) -> None:
        """Under hooks, the senders must still account for all that differs between a prompt and its donor."""
        if not self._is_hooked:
            return
        differences = {site: self.difference(site, donated[site], own[site]) for site in own}
        sums = self.written(differences, range(len(self.senders))).cumsum(2)
        for site, count in {input_site(self._model, r.hook, r.layer): r.n_senders for r in self.receivers}.items():
            rounding = 1e-4 * own[site].norm(dim=-1)
            if ((sums[:, :, count - 1, None] - differences[site]).norm(dim=-1) > rounding).any():
                raise NotApplicableError(
                    f"With its hooks or replaced modules, {self._name} has at {site.name} something other than the sum "
                    "of its heads and MLPs, so it has no edges. Remove them, or use interp.sweep."
                )


class Circuits(list[Steps]):
    """Variants that `Graph.circuit` made."""


class Edges(Sequence[Steps]):
    """A variant for each of these edges. There are tens of thousands, so each is made only when it is run."""

    def __init__(self, graph: Graph, links: Sequence[Link] | NDArray[np.int64]) -> None:
        self.graph, self.links = graph, np.reshape(links, (-1, 2))
        self._targets = [
            Target(r.hook, r.layer, None if r.head is None else (r.head,), graph.positions) for r in graph.receivers
        ]
        self._edits = [Edge("embed", sender) for sender in range(len(graph.senders))]

    def __len__(self) -> int:
        return len(self.links)

    def __getitem__(self, number: Any) -> Any:
        sender, receiver = self.links[number]
        return (Step(self._targets[receiver], self._edits[sender]),)


def sender_sites(model: HookedModel) -> list[Site]:
    """The sites from which every sender's output follows."""
    return [model.blocks[0].hook_resid_pre, *model.sites("attn.hook_z"), *model.sites("hook_mlp_out")]


def input_sites(model: HookedModel) -> list[Site]:
    """The sums that receivers read."""
    return [*model.sites("hook_resid_pre"), *model.sites("hook_mlp_in"), model.blocks[-1].hook_resid_post]


def input_site(model: HookedModel, hook: str, layer: int) -> Site:
    block = model.blocks[layer]
    return {"hook_mlp_in": block.hook_mlp_in, "hook_resid_post": block.hook_resid_post}.get(hook, block.hook_resid_pre)


def _project_heads(block: Block, part: str, heads: Sequence[int], normed: Tensor) -> Tensor:
    """Each head's query, key or value from its own input, which costs as little as all of them from one input."""
    first, projected = 0, []
    for stream in block.attn.streams:
        own = [(index, head - first) for index, head in enumerate(heads) if 0 <= head - first < stream.n_heads]
        first += stream.n_heads
        if own:
            linear, width = getattr(stream, part), stream.d_head if part == "v" else stream.key_dim
            # Grouped heads share their keys' and values' weights.
            rows = [head * (linear.out_features // width) // stream.n_heads for _, head in own]
            weight, bias = (
                _rows(each.detach().unflatten(0, (-1, width)), rows) for each in (linear.weight, linear.bias_or_zeros())
            )
            values = torch.einsum("pthd,hwd->pthw", normed[:, :, own[0][0] : own[-1][0] + 1], weight.to(normed)) + bias
            widest = width if part == "v" else max(each.key_dim for each in block.attn.streams)
            projected.append(F.pad(values, (0, widest - width)))
    return projected[0] if len(projected) == 1 else torch.cat(projected, dim=2)


def _rows(table: Tensor, rows: Sequence[int]) -> Tensor:
    """Without a copy, where that is all of them."""
    return table if list(rows) == list(range(len(table))) else table[list(rows)]


def _require_a_sum(model: HookedModel) -> None:
    cfg = model.cfg
    obstacles = {
        "is an encoder-decoder, with two residual streams": model.stack,
        "is post-norm, so its residual stream is not a sum of outputs": not cfg.norm_first,
        "normalises a bias with its heads' output, so that no part is constant": cfg.norm_outputs
        and cfg.sensory.out_bias,
        "has role-filler heads, which have no separate query, key and value": cfg.role_filler,
    }
    for obstacle in (text for text, holds in obstacles.items() if holds):
        raise NotApplicableError(f"{model.origin.name} {obstacle}. It has no edges: use interp.paths or interp.sweep.")


def with_differing(pair: Prompt) -> Prompt:
    """With the positions that `Graph.positions` names."""
    if not isinstance(pair.tokens, tuple) or pair.donor is None:
        return pair
    first = next(
        (at for at, both in enumerate(zip(pair.ids, pair.donor.ids, strict=True)) if both[0] != both[1]),
        len(pair.ids) - 1,
    )
    return pair.naming(DIFFERING, tuple(range(first, len(pair.ids))))
