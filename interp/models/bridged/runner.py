"""One pass of a bridged module's own forward, over some of its layers, with functions at some of its hook points."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from interp.models.adapter_layers import MergeWatch
from interp.models.bridged.modes import RouterLogits
from interp.models.nn.kept import Kept
from interp.models.nn.sixteen_bits import SIXTEEN_BITS, InFloat32
from interp.models.nn.stack import last_positions, padded_positions

Edit = Callable[[Tensor], Tensor]
KeysAndValues = dict[int, tuple[Tensor, ...]]  # by layer, each [prompt, head, position, width]
ROUTER = "router"  # after the name of an MLP's hook point: the logits inside it


class Past(NamedTuple):
    """The unedited keys and values of the first `length` positions, once for each prompt."""

    kept: KeysAndValues
    length: int


def as_state(keys_and_values: tuple[Tensor, ...]) -> dict[str, Tensor]:
    """Lay one layer's keys and values out as our own block does, [batch, position, head, width], and name them."""
    keys, values = keys_and_values
    return {"k": keys.transpose(1, 2), "v": values.transpose(1, 2)}


class _Cache(DynamicCache):
    """The caches here leave it to the module's mask to hide the keys that lie outside a window."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def get_mask_sizes(self, n_queries: int, *_: Any, **__: Any) -> tuple[int, int]:  # type: ignore[override]
        return self._length + n_queries, 0


class _Replaying(_Cache):
    """This cache gives each variant its prompt's past, if there is one, and stores the pass's own part in `record`.

    It keeps no copy of the past, so one layer's copies exist at a time.
    """

    def __init__(self, past: Past | None, record: KeysAndValues | None) -> None:
        super().__init__(past.length if past else 0)
        self._past = past
        self._record = record

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if self._record is not None:
            self._record[layer] = keys, values
        if self._past is None:
            return keys, values
        past_keys, past_values = self._past.kept[layer]
        return self._joined(past_keys, keys), self._joined(past_values, values)

    def _joined(self, past: Tensor, later: Tensor) -> Tensor:
        """Put `past` [prompt, head, position, width] before `later` [prompt × variant, head, position, width]."""
        later = later.unflatten(0, (len(past), -1))
        n_variants = later.shape[1]
        past = past[:, None, :, : self._length].expand(-1, n_variants, -1, -1, -1)
        return torch.cat([past, later], dim=-2).flatten(0, 1)


class _Growing(_Cache):
    """This cache adds a decoding step's keys and values to those that are kept, of which the rows share none."""

    def __init__(self, kept: Kept) -> None:
        super().__init__(kept.length)
        self._kept = kept

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        state = self._kept.extend(layer, as_state((keys, values)))
        return state["k"].later.transpose(1, 2), state["v"].later.transpose(1, 2)


class _Stop(Exception):
    """Raising this ends the module's forward early, and carries the residual stream out."""

    def __init__(self, residual: Tensor) -> None:
        self.residual = residual


class Runner:
    """A runner owns a bridge. The module's loop over its blocks always runs, so masks and positions are its own."""

    def __init__(self, bridge: Any, is_quantised: bool) -> None:
        self.bridge = bridge
        self.module = bridge.original_model
        self.points = dict(bridge.hook_dict)
        self.n_layers = len(bridge.blocks)
        self.is_quantised = is_quantised
        self.device = input_device(self.module)
        # Read once, since offloading leaves a weight that was used in the type that it was used in.
        self.dtype = self.module.dtype
        self.raises_precision = self.dtype in SIXTEEN_BITS and not is_quantised  # a quantiser's kernel decides its own
        self.rounds = False  # whether its quantised layers were found to compute in 16 bits or fewer
        self.merges: MergeWatch | None = None  # of the user's module, if this one shares its weights
        self._output_forms: dict[int, Any] = {}  # by layer: the type and length of the sequence that a block returns

        # The range of the present pass.
        self._start_layer = 0
        self._start_residual: Tensor | None = None
        self._stop_layer: int | None = None

        for layer, block in enumerate(bridge.blocks):
            object.__setattr__(block, "forward", functools.partial(self._block, layer, block.forward))

    def residual(
        self,
        tokens: Tensor,
        edits: Mapping[str, Edit],
        start: tuple[int, Tensor] | None = None,
        stop: int | None = None,
        past: Past | None = None,
        record: KeysAndValues | None = None,
        padding: Tensor | None = None,
    ) -> Tensor:
        """Compute the residual stream before the block `stop`, or after the last, for tokens [batch, pos].

        Args:
            edits: By the name of a hook point.
            start: A layer to start from, and the residual stream before it.
            record: Gains this pass's keys and values.
        """
        options: dict[str, Any] = {}
        if padding is not None:
            options = {"attention_mask": (~padding).long(), "position_ids": padded_positions(padding)}
        elif past is not None or record is not None:
            options = {"past_key_values": _Replaying(past, record), "use_cache": True}
        return self._residual(tokens, edits, start, self.n_layers if stop is None else stop, options)

    def step(self, tokens: Tensor, padding: Tensor | None, kept: Kept, edits: Mapping[str, Edit]) -> Tensor:
        """Run the last of `tokens` [row, pos] after those that are `kept`, and give its residual [row, d_model]."""
        options: dict[str, Any] = {"past_key_values": _Growing(kept), "use_cache": True}
        if padding is not None:
            options |= {"attention_mask": (~padding).long(), "position_ids": last_positions(tokens, padding)}
        residual = self._residual(tokens[:, -1:], edits, None, self.n_layers, options)
        kept.advance()
        return residual[:, 0]

    def _residual(
        self,
        tokens: Tensor,
        edits: Mapping[str, Edit],
        start: tuple[int, Tensor] | None,
        stop: int,
        options: dict[str, Any],
    ) -> Tensor:
        try:
            self._run(tokens, edits, start, stop, options)
        except _Stop as stopped:
            return stopped.residual.to(tokens.device)
        raise RuntimeError("The module's forward does not call its last block.")

    def logits(self, residual: Tensor, among: Tensor | None = None) -> Tensor:
        """Compute logits from the last residual stream [row, d_model], by the module's own final norm, scale and cap.

        With `among`, ids [row, k], only those logits are computed.
        """
        tokens = torch.zeros(len(residual), 1, dtype=torch.long, device=residual.device)
        head = self.output_layer
        after_last_block = self.n_layers, residual[:, None]
        with ExitStack() as undo:
            if among is not None:
                undo.callback(vars(head).pop, "forward")
                vars(head)["forward"] = functools.partial(_chosen_logits, head, among)
            output = self._run(tokens, edits={}, start=after_last_block, stop=None, options={})
        return output.logits[:, 0].to(residual.device)

    @property
    def output_layer(self) -> Any:
        head = self.module.get_output_embeddings()
        return getattr(head, "original_component", head)

    @property
    def has_plain_output(self) -> bool:
        """Whether the module's last layer is no more than a matrix in memory, whose rows can be read one by one."""
        head = self.output_layer
        return type(head) is nn.Linear and type(head.weight) is nn.Parameter and "forward" not in vars(head)

    def precise(self) -> ExitStack:
        """Open a context in which a module whose weights have 16 bits computes in float32."""
        stack = ExitStack()
        if self.raises_precision:
            stack.enter_context(InFloat32())
        return stack

    def _run(
        self,
        tokens: Tensor,
        edits: Mapping[str, Edit],
        start: tuple[int, Tensor] | None,
        stop: int | None,
        options: dict[str, Any],
    ) -> Any:
        if self.merges is not None:
            self.merges.require_unchanged()
        self._start_layer, self._start_residual = start or (0, None)
        self._stop_layer = stop
        options = {"use_cache": False} | options
        with self.precise() as undo:
            undo.callback(setattr, self, "_start_residual", None)
            for name, edit in edits.items():
                self._attach(name, edit, undo)
            return self.module(input_ids=tokens, **options)

    def _attach(self, name: str, edit: Edit, undo: ExitStack) -> None:
        """Put an edit at a hook point, until `undo` closes."""
        if name.endswith(ROUTER):
            self._attach_to_router(name.removesuffix(ROUTER), edit, undo)
        else:
            self.points[name].add_hook(lambda x, hook: edit(x))
            undo.callback(self.points[name].remove_hooks)

    def _attach_to_router(self, mlp: str, edit: Edit, undo: ExitStack) -> None:
        """Edit a router's logits, which have no hook point that acts, by a mode that lasts while its MLP runs."""
        inside_mlp = ExitStack()
        undo.push(inside_mlp)

        def enter(x: Tensor) -> Tensor:
            inside_mlp.enter_context(RouterLogits(self.bridge.cfg.num_experts, edit))
            return x

        def leave(x: Tensor) -> Tensor:
            inside_mlp.close()
            return x

        self._attach(f"{mlp}hook_in", enter, undo)
        self._attach(f"{mlp}hook_out", leave, undo)

    def _block(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for a block's `forward`, so that a pass can start or stop at any layer."""
        residual = args[0] if args else kwargs["hidden_states"]
        # A pass that starts after the last block puts its residual stream in at that block, which is then skipped.
        entry_layer = min(self._start_layer, self.n_layers - 1)
        if self._start_residual is not None and layer == entry_layer:
            residual = self._start_residual.to(residual.device)
            if args:
                args = (residual, *args[1:])
            else:
                kwargs["hidden_states"] = residual
        if layer == self._stop_layer:
            raise _Stop(residual)

        if layer < self._start_layer:
            output = self._as_output_of(layer, residual)
        else:
            output = forward(*args, **kwargs)
            self._output_forms[layer] = (None, 0) if isinstance(output, Tensor) else (type(output), len(output))
        is_last = layer == self.n_layers - 1
        if is_last and self._stop_layer == self.n_layers:
            raise _Stop(output if isinstance(output, Tensor) else output[0])
        return output

    def _as_output_of(self, layer: int, residual: Tensor) -> Any:
        """Hand a skipped block's input on, in the form that the module's loop expects of that block."""
        sequence_type, length = self._output_forms[layer]
        if not length:
            return residual
        placeholders = [None] * (length - 1)
        return sequence_type([residual, *placeholders])


def _chosen_logits(head: nn.Linear, ids: Tensor, x: Tensor) -> Tensor:
    """Apply the output layer to `x` [row, 1, d_model], for only the ids [row, k]."""
    ids = ids.to(x.device)
    logits = x @ F.embedding(ids, head.weight).mT
    if head.bias is None:
        return logits
    return logits + head.bias[ids][:, None]


def accelerate_hook(module: nn.Module) -> Any:
    """Return the hook by which `accelerate` offloads or places a module's weights, or None."""
    return getattr(module, "_hf_hook", None)


def input_device(module: Any) -> torch.device:
    """Find the device on which a module embeds its tokens. An offloaded weight is on no device until it is used."""
    embedding = module.get_input_embeddings()
    for part in embedding.modules():
        device = getattr(accelerate_hook(part), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(embedding.parameters()).device
