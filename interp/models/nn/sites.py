"""The places where activations can be read and written."""

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint, LensHandle

from interp.errors import InterpError, NotApplicableError

Shared = TypeVar("Shared")

_RESIDUAL = ("batch", "pos", "d_model")
_PER_HEAD = ("batch", "pos", "head", "d_head")
_PER_ROLE = ("batch", "pos", "head", "role")
_PER_RELATION = ("batch", "pos", "relation", "d_relation")
_PER_KEY = ("batch", "head", "query", "key")
_PER_NEURON = ("batch", "pos", "neuron")

EMBED = "hook_embed"  # the one site outside the blocks that an edit can name. It counts as part of layer 0
AXES = {
    EMBED: _RESIDUAL,
    "hook_pos_embed": _RESIDUAL,
    "hook_scale": ("batch", "pos", "one"),
    "hook_normalized": _RESIDUAL,
    "hook_resid_pre": _RESIDUAL,
    "hook_symbols": _RESIDUAL,
    "hook_role_match": _PER_ROLE,
    "hook_role_target": _PER_ROLE,
    "hook_role_output": _PER_ROLE,
    "hook_q": _PER_HEAD,
    "hook_k": _PER_HEAD,
    "hook_v": _PER_HEAD,
    "hook_k_group": _PER_HEAD,  # a bridged model's, where a group of heads shares its keys and values
    "hook_v_group": _PER_HEAD,
    "hook_rot_q": _PER_HEAD,
    "hook_rot_k": _PER_HEAD,
    "hook_relation_q": _PER_RELATION,
    "hook_relation_k": _PER_RELATION,
    "hook_attn_scores": _PER_KEY,
    "hook_pattern": _PER_KEY,
    "hook_filter": _PER_KEY,
    "hook_relations": ("batch", "query", "key", "relation"),
    "hook_z_relation": _PER_HEAD,
    "hook_z_symbol": _PER_HEAD,
    "hook_filler": ("batch", "pos", "head", "filler"),
    "hook_z": _PER_HEAD,
    "hook_result": ("batch", "pos", "head", "d_model"),
    "hook_attn_out": _RESIDUAL,
    "hook_mixer_out": _RESIDUAL,  # of a recurrent layer
    "hook_resid_mid": _RESIDUAL,
    "hook_cross_out": _RESIDUAL,
    "hook_resid_cross": _RESIDUAL,
    "hook_mlp_in": _RESIDUAL,
    "hook_mlp_normed": _RESIDUAL,
    "hook_pre": _PER_NEURON,
    "hook_pre_linear": _PER_NEURON,
    "hook_post": _PER_NEURON,
    "hook_router": ("batch", "pos", "expert"),
    "hook_mlp_out": _RESIDUAL,
    "hook_resid_post": _RESIDUAL,
}
RELATIVE_SYMBOL_AXES = ("query", "key", "d_model")
_OF_TORCH = (nn.Embedding, nn.LayerNorm, nn.ModuleList)


def short_name(hook: str) -> str:
    """Shorten a hook's name to the one that an `At` takes: `attn.hook_z` becomes `z`."""
    return re.sub(r"^(attn.|cross.|mlp.)?hook_", "", hook)


def has_hooks(module: nn.Module) -> bool:
    """Say whether anything is attached to `module`, through TransformerLens or through torch."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return isinstance(module, Site) and bool(module.gradient_hooks)


def is_foreign(module: nn.Module) -> bool:
    """Say whether a module runs a user's code: it has a new `forward`, or a class that no model is built from."""
    if "forward" in vars(module):
        return True
    module_class = type(module)
    return not module_class.__module__.startswith("interp.") and module_class not in _OF_TORCH


def is_altered(module: nn.Module) -> bool:
    """Say whether `module` must be called just as it is, where its weights would otherwise do."""
    return has_hooks(module) or is_foreign(module)


class Splice(Protocol):
    """A splice, such as a dictionary, computes further sites from a site's activation. Their edits change it."""

    @property
    def sites(self) -> "tuple[Site, Site]": ...

    def __call__(self, site: "Site", x: Tensor, tap: "Tap") -> Tensor: ...


class Reading(partial[None]):
    """A hook that never writes to its activation, and so needs no copy of it."""


class Site(HookPoint):
    """A hook point that knows its axes, and refuses a replacement of another shape.

    Args:
        sizes: How many units it has, and how wide they are, where the model's configuration does not say.
        acts: False if it can be read, but the model would go on with the unedited values.
    """

    def __init__(self, axes: tuple[str, ...], sizes: tuple[int, int] | None = None, acts: bool = True) -> None:
        super().__init__()
        self.axes = axes
        self.sizes = sizes
        self.acts = acts
        self.splices: tuple[Splice, ...] = ()
        self.pos_dim = axes.index("pos" if "pos" in axes else "query")
        self.gradient_hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()

    def layer(self) -> int:
        parts = str(self.name).split(".")
        if "blocks" not in parts:
            raise InterpError(f"{self.name} lies outside the blocks, so it has no layer.")
        return int(parts[parts.index("blocks") + 1])

    def refuse_edit(self, model: str) -> InterpError:
        return NotApplicableError(
            f"In {model}, {self.name} can be read, but editing it would do nothing. Edit z, or q."
        )

    def to_units(self, x: Tensor) -> Tensor:
        """View this site's activation as [batch, position, unit, width].

        A unit is a head or a relation, or a neuron, expert or feature, of width 1. Any other site is one unit.
        """
        if len(self.axes) == 3:
            return x.unsqueeze(self._absent_dim)
        return x.movedim((self.pos_dim or 1, self._unit_dim), (1, 2))

    def from_units(self, x: Tensor) -> Tensor:
        """View [batch, position, unit, width] in this site's own axes again."""
        if len(self.axes) == 3:
            return x.squeeze(self._absent_dim)
        return x.movedim((1, 2), (self.pos_dim or 1, self._unit_dim))

    @property
    def _absent_dim(self) -> int:
        return 3 if self.axes[-1] in ("neuron", "expert", "feature") else 2

    @property
    def _unit_dim(self) -> int:
        return self.axes.index("head" if "head" in self.axes else "relation")

    def add_hook(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> LensHandle:
        function = hook
        by_keyword = _takes_hook_by_keyword(function)

        def checked(tensor: Tensor, *, hook: HookPoint) -> Any:
            result = function(tensor, hook=hook) if by_keyword else function(tensor, hook)
            self._require_same_shape(result, tensor)
            return result

        handle = super().add_hook(checked, *args, **kwargs)
        handle.user_hook = function
        return handle

    def _require_same_shape(self, returned: Any, activation: Tensor) -> None:
        if isinstance(returned, tuple) and len(returned) == 1:  # as a backward hook returns it
            (returned,) = returned
        if returned is None or getattr(returned, "shape", None) == activation.shape:
            return
        description = f"shape {tuple(returned.shape)}" if isinstance(returned, Tensor) else type(returned).__name__
        raise InterpError(
            f"A hook on {self.name} returned {description}. "
            f"Return None, or a tensor of shape {tuple(activation.shape)} ({', '.join(self.axes)})."
        )

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Keep a backward hook, for `run_hooks` to put on the activation itself.

        Torch would put it on the module, where it forbids edits in place, and misses an activation that was patched
        in or that depends on frozen weights alone.
        """
        handle = RemovableHandle(self.gradient_hooks)
        self.gradient_hooks[handle.id] = hook
        self.gradient_hooks.move_to_end(handle.id, last=not prepend)
        return handle

    def run_hooks(self, x: Tensor) -> Tensor:
        """Pass an activation through the forward hooks, and leave the backward hooks waiting for its gradient."""
        if not (self._is_made_for_hooks and self._only_reads):
            x = x.clone()  # a hook may write in place, and x may also be an earlier site's tensor
        x = self(x)
        if self.gradient_hooks and torch.is_grad_enabled():
            x = x.clone().requires_grad_()  # a copy, because a forward hook may have returned a tensor that it keeps
            for hook in self.gradient_hooks.values():
                x.register_hook(partial(self._pass_gradient, hook))
        return x

    @property
    def _is_made_for_hooks(self) -> bool:
        """Whether this is one of the largest activations, which no other site holds and nothing later overwrites."""
        return str(self.name).endswith(("hook_attn_scores", "hook_pattern", "hook_result"))

    @property
    def _only_reads(self) -> bool:
        """Whether every forward hook here is a `Reading`."""
        n_readings = sum(isinstance(handle.user_hook, Reading) for handle in self.fwd_hooks)
        return n_readings == len(self._forward_hooks) + len(self._forward_pre_hooks)

    def _pass_gradient(self, hook: Callable[..., Any], gradient: Tensor) -> Tensor:
        gradient = gradient.clone()  # autograd shares one tensor among the terms of a sum
        replaced = hook(self, (gradient,), (gradient,))
        return gradient if replaced is None else replaced[0]


def _takes_hook_by_keyword(function: Callable[..., Any]) -> bool:
    """TransformerLens calls `function(x, hook=site)`. A second argument of any other name is accepted too."""
    try:
        inspect.signature(function).bind(None, hook=None)
    except TypeError:
        return False
    return True


class Tap:
    """A tap holds what happens at the sites during one pass: users' hooks first, then the engine's edits.

    The edits are an argument of the pass and are never attached, so nothing can be left behind. `positions` are those
    that the pass runs, unless that is all.
    """

    def __init__(
        self, edits: Mapping[Site, Callable[[Tensor], Tensor]] | None = None, positions: Tensor | None = None
    ) -> None:
        self.edits = edits or {}
        self.positions = positions
        self.waiting: dict[Splice, Tensor] = {}  # what a transcoder has read, until it writes

    def once(self, key: Hashable, compute: Callable[[], Shared]) -> Shared:
        """Compute something that depends only on the key and the positions, which a `StepTap` does only once."""
        return compute()

    def wants(self, site: Site | None) -> bool:
        """Say whether anything reads or edits this site, so that its activation must be computed."""
        if site is None:
            return False
        return site in self.edits or has_hooks(site) or any(map(self._needs, site.splices))

    def _needs(self, splice: Splice) -> bool:
        return any(map(self.wants, splice.sites))

    def __call__(self, site: Site | None, x: Tensor) -> Tensor:
        if site is None:
            return x
        if has_hooks(site):
            x = site.run_hooks(x)
        if site in self.edits:
            x = self.edits[site](x)
        for splice in filter(self._needs, site.splices):
            x = splice(site, x, self)
        return x

    def pieces(self, sites: Sequence[Site], n_rows: int, most: int) -> "Iterator[tuple[Tensor | None, Tap]]":
        """Yield the batch's rows in which something happens at these sites, about `most` at a time, with their tap.

        None stands for all rows.
        """
        yield None, self


class Recorder(Tap):
    """A recorder keeps the sites' activations at some positions, as [batch, position, unit, width]."""

    def __init__(self, sites: Sequence[Site], positions: Tensor) -> None:
        self.seen: dict[Site, Tensor] = {}
        seen = self.seen  # not through `self`, whose cycle would keep the tensors until a collection

        def record(site: Site, x: Tensor) -> Tensor:
            seen[site] = site.to_units(x).index_select(1, positions)
            return x

        super().__init__({site: partial(record, site) for site in sites})


class StepTap(Tap):
    """This tap makes another's edits in a step of decoding, where much of the time goes on small operations.

    The model has no hooks, and all its layers run the same one position.
    """

    def __init__(self, tap: Tap) -> None:
        super().__init__(tap.edits, tap.positions)
        self._shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], Shared]) -> Shared:
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def wants(self, site: Site | None) -> bool:
        return site is not None and (site in self.edits or bool(site.splices)) and super().wants(site)

    def __call__(self, site: Site | None, x: Tensor) -> Tensor:
        return super().__call__(site, x) if site is not None and (site in self.edits or site.splices) else x


class _NoHooks(Tap):
    """This tap passes every site by, for arithmetic on tensors that are not the activations that a hook expects."""

    def wants(self, site: Site | None) -> bool:
        return False

    def __call__(self, site: Site | None, x: Tensor) -> Tensor:
        return x


NO_EDITS = Tap()
NO_HOOKS = _NoHooks()
