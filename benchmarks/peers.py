"""The same work, done the usual way with other tools. Each peer runs a whole batch of pairs at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from interp import Head


@dataclass(frozen=True)
class Batch:
    """A batch holds the tokens of its donors and recipients, [pair, pos], and the ids of two answers, [pair]."""

    donor: Tensor
    recipient: Tensor
    target: Tensor
    answer: Tensor

    def margin(self, logits: Tensor) -> Tensor:
        """Give the target's final logit minus the answer's, [pair], from logits [pair, pos, token]."""
        final = logits[:, -1]
        return (final.gather(1, self.target[:, None]) - final.gather(1, self.answer[:, None]))[:, 0]


# Preparing runs the clean prompts, once. It returns the step that is repeated: from heads to their joint effect.
Step = Callable[[Sequence[Head]], Tensor]


def _z(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_z"


def _patch_hooks(heads: Sequence[Head], positions: list[int], source: Any) -> list[tuple[str, Any]]:
    def hook_for(head: Head) -> Any:
        def write(z: Tensor, hook: Any) -> Tensor:
            z[:, positions, head.index] = source[_z(head.layer)][:, positions, head.index]
            return z

        return write

    return [(_z(head.layer), hook_for(head)) for head in heads]


def hook_loop(bridge: Any, batch: Batch, positions: list[int]) -> Step:
    """Patch from the donor in TransformerLens, with a forward pass with hooks for each step."""
    _, source = bridge.run_with_cache(batch.donor, names_filter=lambda name: name.endswith("hook_z"))
    clean = batch.margin(bridge(batch.recipient))

    def effect(heads: Sequence[Head]) -> Tensor:
        logits = bridge.run_with_hooks(batch.recipient, fwd_hooks=_patch_hooks(heads, positions, source))
        return batch.margin(logits) - clean

    return effect


def cached_hook_loop(bridge: Any, batch: Batch) -> Step:
    """Patch in TransformerLens on the final token alone, after a key-value cache of the rest."""
    trunk = bridge.original_model.transformer  # it leaves out the unembedding, which neither clean run needs
    length = batch.recipient.shape[1]
    source: dict[str, Tensor] = {}

    def keeper(name: str) -> tuple[str, Any]:
        def keep(z: Tensor, hook: Any) -> None:
            source[name] = z[:, -1:]

        return name, keep

    with bridge.hooks(fwd_hooks=[keeper(_z(layer)) for layer in range(bridge.cfg.n_layers)]):
        trunk(batch.donor)
    past = trunk(batch.recipient[:, :-1], use_cache=True).past_key_values

    def margin(heads: Sequence[Head]) -> Tensor:
        with bridge.hooks(fwd_hooks=_patch_hooks(heads, [-1], source)):
            logits = bridge.original_model(batch.recipient[:, -1:], past_key_values=past, use_cache=True).logits
        past.crop(length - 1 - past.get_seq_length())
        return batch.margin(logits)

    clean = margin([])
    return lambda heads: margin(heads) - clean


def nnsight_loop(module: Any, batch: Batch) -> Step:
    """Patch the final position in nnsight, with a trace for each step."""
    from nnsight import NNsight

    model = NNsight(module)
    width = module.config.n_embd // module.config.n_head
    source = []
    with model.trace(batch.donor):
        for block in model.transformer.h:
            source.append(block.attn.c_proj.input[:, -1].save())

    def margin(heads: Sequence[Head]) -> Tensor:
        with model.trace(batch.recipient):
            for layer, index in heads:
                columns = slice(index * width, (index + 1) * width)
                model.transformer.h[layer].attn.c_proj.input[:, -1, columns] = source[layer][:, columns]
            result = batch.margin(model.lm_head.output).save()
        return result

    clean = margin([])
    return lambda heads: margin(heads) - clean


def dual_attention_loop(module: Any, batch: Batch) -> Step:
    """Patch the final position in `dual-attention`, with torch's own hooks on the output matrices."""
    matrices = [
        (block.dual_attn.self_attention.wo, block.dual_attn.relational_attention.wo) for block in module.layers.blocks
    ]
    source: dict[Any, Tensor] = {}

    def keep(matrix: Any, z: tuple[Tensor]) -> None:
        source[matrix] = z[0][:, -1]

    handles = [matrix.register_forward_pre_hook(keep) for of_layer in matrices for matrix in of_layer]
    module(batch.donor)
    for handle in handles:
        handle.remove()
    clean = batch.margin(module(batch.recipient)[0])
    width = module.d_model // module.n_heads

    def effect(heads: Sequence[Head]) -> Tensor:
        ((layer, index),) = heads
        stream, index = divmod(index, module.n_heads_sa)
        columns = slice(index * width, (index + 1) * width)

        def write(matrix: Any, z: tuple[Tensor]) -> None:
            z[0][:, -1, columns] = source[matrix][:, columns]

        with matrices[layer][stream].register_forward_pre_hook(write):
            return batch.margin(module(batch.recipient)[0]) - clean

    return effect


@torch.enable_grad()
def attribution_patching(bridge: Any, batch: Batch, positions: list[int]) -> Tensor:
    """Compute (donor − recipient) · gradient in TransformerLens, as [pair, layer, head].

    This is a check on `gradient`, and is not timed.
    """
    names = [_z(layer) for layer in range(bridge.cfg.n_layers)]
    with torch.no_grad():
        _, source = bridge.run_with_cache(batch.donor, names_filter=names)
    outputs: list[Tensor] = []

    def keep(z: Tensor, hook: Any) -> Tensor:
        outputs.append(z.clone())
        return outputs[-1]

    margin = batch.margin(bridge.run_with_hooks(batch.recipient, fwd_hooks=[(name, keep) for name in names]))
    gradients = torch.autograd.grad(margin.sum(), outputs)
    by_layer = []
    for name, z, gradient in zip(names, outputs, gradients, strict=True):
        products = (source[name] - z.detach()) * gradient  # [pair, pos, head, width]
        by_layer.append(products[:, positions].sum((1, 3)))
    return torch.stack(by_layer, dim=1)


def variant_loop(bridge: Any, batch: Batch) -> Callable[[Sequence[tuple[str, Any]]], Tensor]:
    """Run a forward pass of TransformerLens for each list of hooks."""
    clean = batch.margin(bridge(batch.recipient))

    def effect(hooks: Sequence[tuple[str, Any]]) -> Tensor:
        logits = bridge.run_with_hooks(batch.recipient, fwd_hooks=list(hooks))
        return batch.margin(logits) - clean

    return effect


def module_loop(module: Any, readers: Sequence[Any], batch: Batch, positions: list[int]) -> Step:
    """Patch in `transformers`, with torch's own hooks on each layer's output matrix.

    Only the last logits are computed.
    """
    source: dict[Any, Tensor] = {}

    def keep(matrix: Any, z: tuple[Tensor]) -> None:
        source[matrix] = z[0]

    handles = [matrix.register_forward_pre_hook(keep) for matrix in readers]
    module(batch.donor, logits_to_keep=1)
    for handle in handles:
        handle.remove()

    def margin() -> Tensor:
        return batch.margin(module(batch.recipient, logits_to_keep=1).logits).float()

    clean = margin()

    def effect(heads: Sequence[Head]) -> Tensor:
        ((layer, index),) = heads
        width = source[readers[layer]].shape[-1] // module.config.num_attention_heads
        columns = slice(index * width, (index + 1) * width)

        def write(matrix: Any, z: tuple[Tensor]) -> None:
            z[0][:, positions, columns] = source[matrix][:, positions, columns]

        with readers[layer].register_forward_pre_hook(write):
            return margin() - clean

    return effect
