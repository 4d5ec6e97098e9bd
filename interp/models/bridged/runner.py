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
from interp.models.nn.sixteen_bits import SIXTEEN_BITS, InFloat32

Edit = Callable[[Tensor], Tensor]
KeysAndValues = dict[int, tuple[Tensor, ...]]  # by layer, each [prompt, head, position, width]
ROUTER = "router"  # after the name of an MLP's hook point: the logits inside it


class Past(NamedTuple):
    """The unedited keys and values of the first `length` positions, once for each prompt."""

    kept: KeysAndValues
    length: int


class _Recording(DynamicCache):
    def __init__(self, kept: KeysAndValues) -> None:
        super().__init__()
        self._kept = kept

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self._kept[layer] = keys, values
        return keys, values


class _Replaying(DynamicCache):
    """Gives each variant its prompt's past, and keeps nothing, so only one layer's copies exist at a time."""

    def __init__(self, past: Past) -> None:
        super().__init__()
        self._past = past

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._past.length

    def get_mask_sizes(self, n_queries: int, *_: Any, **__: Any) -> tuple[int, int]:  # type: ignore[override]
        return self._past.length + n_queries, 0

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        def joined(past: Tensor, own: Tensor) -> Tensor:
            own = own.unflatten(0, (len(past), -1))
            past = past[:, None, :, : self._past.length].expand(-1, own.shape[1], -1, -1, -1)
            return torch.cat([past, own], dim=-2).flatten(0, 1)

        return tuple(map(joined, self._past.kept[layer], (keys, values)))


class _Stop(Exception):
    def __init__(self, residual: Tensor) -> None:
        self.residual = residual


class Runner:
    """Owns a bridge. The module's loop over its blocks always runs, so that its masks and positions are its own."""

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
        self._given: Tensor | None = None
        self._skipped = 0
        self._shapes: dict[int, Any] = {}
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
        """The residual stream before the block `stop`, or after the last.

        Args:
            edits: By the name of a hook point.
            start: A layer to start from, and the residual stream before it.
            record: Gains this pass's keys and values.
        """
        cache = _Replaying(past) if past else None if record is None else _Recording(record)
        options: dict[str, Any] = {"past_key_values": cache, "use_cache": True} if cache is not None else {}
        if padding is not None:
            options = {"attention_mask": (~padding).long(), "position_ids": ((~padding).cumsum(-1) - 1).clamp(min=0)}
        try:
            self._run(tokens, edits, start, self.n_layers if stop is None else stop, options)
        except _Stop as stopped:
            return stopped.residual.to(tokens.device)
        raise RuntimeError("The module's forward does not call its last block.")

    def logits(self, residual: Tensor, among: Tensor | None = None) -> Tensor:
        """From the last residual [row, d_model], by the module's own final norm, scaling and cap.

        With `among`, ids [row, k], only those logits are computed.
        """
        tokens, head = torch.zeros(len(residual), 1, dtype=torch.long, device=residual.device), self.output_layer

        def some(x: Tensor) -> Tensor:
            assert among is not None
            ids, weight = among.to(x.device), F.embedding(among.to(x.device), head.weight)
            return x @ weight.mT + (0 if head.bias is None else head.bias[ids][:, None])

        with ExitStack() as undo:
            if among is not None:
                undo.callback(vars(head).pop, "forward")
                vars(head)["forward"] = some
            found = self._run(tokens, {}, (self.n_layers, residual[:, None]), None, {})
        return found.logits[:, 0].to(residual.device)

    @property
    def output_layer(self) -> Any:
        head = self.module.get_output_embeddings()
        return getattr(head, "original_component", head)

    @property
    def has_plain_output(self) -> bool:
        """Whether its last layer is no more than a matrix in memory, whose rows can be read one by one."""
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
        self._skipped, self._given = start or (0, None)
        self._stop = stop
        with self.precise() as undo:
            undo.callback(setattr, self, "_given", None)
            for name, edit in edits.items():
                self._attach(name, edit, undo)
            return self.module(input_ids=tokens, **{"use_cache": False} | options)

    def _attach(self, name: str, edit: Edit, undo: ExitStack) -> None:
        if name.endswith(ROUTER):
            inside, mlp = ExitStack(), name.removesuffix(ROUTER)
            undo.push(inside)

            def enter(x: Tensor) -> Tensor:
                inside.enter_context(RouterLogits(self.bridge.cfg.num_experts, edit))
                return x

            self._attach(f"{mlp}hook_in", enter, undo)
            self._attach(f"{mlp}hook_out", lambda x: (inside.close(), x)[1], undo)  # type: ignore[func-returns-value]
        else:
            self.points[name].add_hook(lambda x, hook: edit(x))
            undo.callback(self.points[name].remove_hooks)

    def _block(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["hidden_states"]
        if self._given is not None and layer == min(self._skipped, self.n_layers - 1):
            x = self._given.to(x.device)
            args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})
        if layer == self._stop:
            raise _Stop(x)
        if layer < self._skipped:  # it hands its input on, in the form that the loop expects of it
            kind, length = self._shapes[layer]
            output = kind([x, *[None] * (length - 1)]) if length else x
        else:
            output = forward(*args, **kwargs)
            self._shapes[layer] = (None, 0) if isinstance(output, Tensor) else (type(output), len(output))
        if layer + 1 == self._stop == self.n_layers:
            raise _Stop(output if isinstance(output, Tensor) else output[0])
        return output


def input_device(module: Any) -> torch.device:
    """An offloaded weight is on no device until it is used."""
    embedding = module.get_input_embeddings()
    places = (getattr(getattr(each, "_hf_hook", None), "execution_device", None) for each in embedding.modules())
    return torch.device(next((each for each in places if each is not None), next(embedding.parameters()).device))
