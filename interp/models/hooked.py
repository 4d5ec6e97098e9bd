"""TransformerLens's root module, made strict: a name that matches nothing is an error."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

from torch import Tensor
from transformer_lens import HookedRootModule
from transformer_lens.utilities import Slice

from interp.errors import InterpError, suggest
from interp.models import alterations as altering
from interp.models.nn.sites import Reading, Site

Names = str | Sequence[str] | Callable[[str], bool] | None
Hooks = Sequence[tuple[Names, Callable[..., Any]]]


class StrictRootModule(HookedRootModule):
    _built_with: altering.Settings

    @property
    def alterations(self) -> list[str]:
        """The changes to the model that its weights do not show, such as `attached hooks`."""
        return list(altering.alterations(self, self.hook_dict, self._built_with))

    @property
    def is_hooked(self) -> bool:
        """Whether the model has hooks, or any other alteration."""
        return bool(self.alterations)

    def match(self, names: Names) -> list[str]:
        """List the hooks that a name, a list of names or a filter selects. None selects all."""
        if names is None:
            return [name for name, site in self.hook_dict.items() if altering.is_in_place(self, name, site)]
        if callable(names):
            matched = list(filter(names, self.hook_dict))
        elif isinstance(names, str):
            matched = [names]
        else:
            matched = list(names)
        if not matched:
            first_layer = ", ".join(name for name in self.hook_dict if "blocks.0." in name)
            raise InterpError(f"The filter matched no hook. The hooks of layer 0 are {first_layer}.")
        for name in matched:
            if name not in self.hook_dict:
                nearest = suggest(name, self.hook_dict) or " model.hook_dict lists them all."
                raise InterpError(f"This model has no hook named {name!r}.{nearest}")
            if not altering.is_in_place(self, name, self.hook_dict[name]):
                raise altering.refuse_displaced(name)
        return matched

    def add_hook(self, name: Names, hook: Any, *args: Any, **kwargs: Any) -> None:
        """Attach a hook until `reset_hooks` is called.

        Args:
            name: A hook's name, a list of them, or a function that picks names.
            hook: `hook(activation, hook)`, which returns a replacement of the same shape, or None.
            *args: TransformerLens's further arguments, in its order.
            **kwargs: The same by name: `dir="bwd"` for the gradient, `is_permanent` and `prepend`.
        """
        for matched in self.match(name):
            super().add_hook(matched, hook, *args, **kwargs)

    def hooks(  # type: ignore[override]
        self, fwd_hooks: Hooks = (), bwd_hooks: Hooks = (), reset_hooks_end: bool = True, clear_contexts: bool = False
    ) -> AbstractContextManager[Any]:
        """Attach hooks for the length of a `with` block.

        Args:
            fwd_hooks: Pairs of a name and a function, each as `add_hook` takes it.
            bwd_hooks: The same kind of pairs, for gradients.
            reset_hooks_end: False leaves them attached after the block.
            clear_contexts: Also empty each hook's `ctx` at the end.
        """

        def by_name(hooks: Hooks) -> list[Any]:
            return [(name, function) for names, function in hooks for name in self.match(names)]

        return super().hooks(by_name(fwd_hooks), by_name(bwd_hooks), reset_hooks_end, clear_contexts)

    def add_caching_hooks(self, names_filter: Names = None, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Attach the hooks of `get_caching_hooks`, which takes the same arguments, and return what they fill."""
        store, forward, backward = self.get_caching_hooks(names_filter, *args, **kwargs)
        for direction, hooks in (("fwd", forward), ("bwd", backward)):
            for name, hook in hooks:
                self.add_hook(name, hook, dir=direction)
        self.is_caching = True
        return store

    def get_caching_hooks(
        self,
        names_filter: Names = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Any = None,
    ) -> tuple[dict[str, Tensor], list[Any], list[Any]]:
        """Make caching hooks as TransformerLens does, but find each site's batch and positions by its declared axes."""
        store = {} if cache is None else cache
        positions = Slice.unwrap(pos_slice)

        def save(tensor: Tensor, hook: Site, suffix: str = "") -> None:
            tensor = tensor.detach().to(device)
            tensor = positions.apply(tensor, dim=cast(int, hook.pos_dim))
            if remove_batch_dim and hook.axes[0] == "batch":
                if len(tensor) != 1:
                    raise InterpError(f"remove_batch_dim needs one prompt, not {len(tensor)}.")
                tensor = tensor[0]
            store[f"{hook.name}{suffix}"] = tensor

        names = self.match(names_filter)
        forward = [(name, Reading(save)) for name in names]
        backward = [(name, partial(save, suffix="_grad")) for name in names] if incl_bwd else []
        return store, forward, backward
