"""The places where activations can be read and written."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint, LensHandle

from interp.errors import InterpError

_RESIDUAL = ("batch", "pos", "d_model")
_PER_HEAD = ("batch", "pos", "head", "d_head")
_PER_KEY = ("batch", "head", "query", "key")

AXES = {
    "hook_resid_pre": _RESIDUAL,
    "hook_symbols": _RESIDUAL,
    "hook_q": _PER_HEAD,
    "hook_k": _PER_HEAD,
    "hook_v": _PER_HEAD,
    "hook_attn_scores": _PER_KEY,
    "hook_pattern": _PER_KEY,
    "hook_relations": ("batch", "query", "key", "relation"),
    "hook_z_relation": _PER_HEAD,
    "hook_z_symbol": _PER_HEAD,
    "hook_z": _PER_HEAD,
    "hook_attn_out": _RESIDUAL,
    "hook_resid_mid": _RESIDUAL,
    "hook_mlp_out": _RESIDUAL,
    "hook_resid_post": _RESIDUAL,
}
RELATIVE_SYMBOL_AXES = ("query", "key", "d_model")


def has_hooks(module: nn.Module) -> bool:
    """Whether anything is attached to `module`, through TransformerLens or through torch."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


class Site(HookPoint):
    """A hook point that knows its axes, and refuses a replacement of another shape."""

    def __init__(self, axes: tuple[str, ...]) -> None:
        super().__init__()
        self.axes = axes
        self.pos_dim = axes.index("pos" if "pos" in axes else "query")

    def layer(self) -> int:
        parts = str(self.name).split(".")
        return int(parts[parts.index("blocks") + 1])

    def add_hook(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> LensHandle:
        function = hook
        by_keyword = "hook" in inspect.signature(function).parameters

        def checked(tensor: Tensor, *, hook: HookPoint) -> Any:
            result = function(tensor, hook=hook) if by_keyword else function(tensor, hook)
            returned = result[0] if isinstance(result, tuple) and len(result) == 1 else result  # backward hooks
            if returned is not None and getattr(returned, "shape", None) != tensor.shape:
                found = f"shape {tuple(returned.shape)}" if isinstance(returned, Tensor) else type(returned).__name__
                raise InterpError(
                    f"A hook on {self.name} returned {found}. "
                    f"Return None, or a tensor of shape {tuple(tensor.shape)} ({', '.join(self.axes)})."
                )
            return result

        handle = super().add_hook(checked, *args, **kwargs)
        handle.user_hook = function
        return handle


class Tap:
    """What happens at the sites during one pass: users' hooks first, then the engine's edits.

    The edits are an argument of the pass and are never attached, so nothing can be left behind.
    """

    def __init__(self, edits: Mapping[Site, Callable[[Tensor], Tensor]] | None = None) -> None:
        self._edits = edits or {}

    def wants(self, site: Site | None) -> bool:
        return site is not None and (site in self._edits or has_hooks(site))

    def __call__(self, site: Site | None, x: Tensor) -> Tensor:
        if site is None:
            return x
        if has_hooks(site):
            x = site(x.clone())  # a hook may write in place, and x may also be an earlier site's tensor
        return self._edits[site](x) if site in self._edits else x


NO_EDITS = Tap()
