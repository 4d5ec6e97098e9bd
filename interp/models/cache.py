"""The activations of one run, and TransformerLens's ways of dividing the residual stream among its writers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, get_act_name

from interp.errors import InterpError, NotApplicableError, first_line, suggest
from interp.models.lens_model import LensModel
from interp.models.nn.sites import Site


class MissingActivationError(InterpError, KeyError):
    """The cache has no such entry."""

    __str__ = InterpError.__str__  # a KeyError would put the message in quotes


def _on_lens_model(method: Callable[..., Any], needs_sum: bool = True) -> Any:
    """Wrap one of TransformerLens's methods, so that it runs against a `LensModel` that describes our model.

    `needs_sum` says that the method takes the residual stream to be the sum of what was written to it.
    """

    @functools.wraps(method)
    def run(cache: "Cache", *args: Any, **kwargs: Any) -> Any:
        model = cache.owner
        model.require_native(method.__name__)
        if model.stack:
            raise NotApplicableError(
                f"{method.__name__} follows one residual stream, and {model.origin.name} has two. "
                "Read the cache by name, or use interp.patch with a stack."
            )
        if model.cfg.image and method.__name__ in ("logit_lens", "logit_attrs"):
            raise NotApplicableError(
                f"{method.__name__} reads logits at each position, and {model.origin.name} has one set for an image. "
                "interp.explore shows what each head adds to it."
            )
        if needs_sum and not model.cfg.norm_first:
            raise NotApplicableError(
                f"{model.origin.name} normalises its residual stream in every block, so the stream is not a sum of "
                f"parts, which {method.__name__} needs. interp.route carries contributions through those norms."
            )
        return method(_LensCache(cache), *args, **kwargs)

    return run


class Cache(ActivationCache):
    """Activations by hook name, or by short name and layer, as in `cache["z", 0]`. Get one from `run_with_cache`.

    Attributes:
        inputs: The tensors that the model was run on, and `tokens` the first of them: −1 after `start_at_layer`.
        sliced: Whether `pos_slice` left positions out.
        padded: Whether `attention_mask` marked any position as padding.
    """

    def __init__(
        self,
        activations: dict[str, Tensor],
        model: Any,
        inputs: Sequence[Tensor],
        batched: bool,
        sliced: bool,
        padded: bool = False,
    ) -> None:
        super().__init__(activations, model, has_batch_dim=batched)
        self.inputs = tuple(inputs)
        self.tokens = inputs[0]
        self.input_ids = inputs[0]
        self.owner = model  # `model` again, under a name that TransformerLens has not given another type
        self.sliced = sliced
        self.padded = padded

    def __getitem__(self, key: Any) -> Tensor:
        name = self._full_name(key)
        if name in self.cache_dict:
            return self.cache_dict[name]
        if name in self.owner.hook_dict:
            raise MissingActivationError(
                f"The cache lacks {name}. Run again with no names_filter or range of layers that leaves it out."
            )
        raise MissingActivationError(f"{self.owner.origin.name} has no hook {name}.{suggest(name, self.cache_dict)}")

    def remove_batch_dim(self, batch_size: int | None = None) -> "Cache":
        """Drop the batch axis of a cache of one prompt, in place. `batch_size` is not needed."""
        if self.has_batch_dim:
            if len(self.tokens) != 1:
                raise InterpError(f"remove_batch_dim needs one prompt, not {len(self.tokens)}.")
            self.cache_dict = self.apply_slice_to_batch_dim(0).cache_dict
            self.has_batch_dim = False
        return self

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "Cache":
        """Make a cache of the prompts that `batch_slice` picks: an index, a list, `(start, stop)` or a `Slice`."""
        chosen = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
        if not self.has_batch_dim and chosen.mode != "identity":
            raise InterpError("This cache has no batch axis to slice.")
        activations = {}
        for name, activation in self.items():
            activations[name] = chosen.apply(activation, dim=0) if self._is_batched(name) else activation
        # The inputs keep their batch axis, even where an index drops that of the activations.
        inputs = [chosen.apply(batch, dim=0).reshape(-1, *batch.shape[1:]) for batch in self.inputs]
        batched = self.has_batch_dim and chosen.mode != "int"
        return Cache(activations, self.owner, inputs, batched, self.sliced, self.padded)

    accumulated_resid = _on_lens_model(ActivationCache.accumulated_resid, needs_sum=False)
    apply_ln_to_stack = _on_lens_model(ActivationCache.apply_ln_to_stack, needs_sum=False)
    compute_head_results = _on_lens_model(ActivationCache.compute_head_results, needs_sum=False)
    get_neuron_results = _on_lens_model(ActivationCache.get_neuron_results, needs_sum=False)
    logit_lens = _on_lens_model(ActivationCache.logit_lens, needs_sum=False)
    decompose_resid = _on_lens_model(ActivationCache.decompose_resid)
    decompose_resid_labels = _on_lens_model(ActivationCache.decompose_resid_labels)
    get_full_resid_decomposition = _on_lens_model(ActivationCache.get_full_resid_decomposition)
    logit_attrs = _on_lens_model(ActivationCache.logit_attrs)
    stack_head_results = _on_lens_model(ActivationCache.stack_head_results)
    stack_neuron_results = _on_lens_model(ActivationCache.stack_neuron_results)

    def compute_ssm_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, since no model here has a state-space layer."""
        raise NotApplicableError(f"{self.owner.origin.name} has no state-space layer. Read cache['pattern', layer].")

    compute_ssm_effective_attention = compute_ssm_state

    def _full_name(self, key: Any) -> str:
        """Find the hook's name for a key, which is a name or a tuple `(short name, layer, sublayer)`."""
        if isinstance(key, str):
            return key if key in self.cache_dict else get_act_name(key)
        short_name = key[0]
        layer = key[1] if len(key) > 1 else None
        sublayer = key[2] if len(key) > 2 else None
        if layer is None:
            return get_act_name(short_name, None, sublayer)
        if layer < 0:
            layer += self.owner.cfg.n_layers
        _, _, within_block = get_act_name(short_name, layer, sublayer).split(".", 2)
        # TransformerLens knows which sublayer holds its own hooks, but not the others, such as `relations`.
        names = [self.owner.hook_name(layer, f"{prefix}{within_block}") for prefix in ("", "attn.", "mlp.")]
        for name in names:
            if name.removesuffix("_grad") in self.owner.hook_dict:
                return name
        return names[0]

    def _is_batched(self, name: str) -> bool:
        """Say whether an entry has a batch axis. Position-relative symbols, the same for every prompt, have none."""
        site = self.owner.hook_dict.get(name.removesuffix("_grad"))
        return site is None or cast(Site, site).axes[0] == "batch"


class _LensCache(ActivationCache):
    """The same activations, for TransformerLens's methods to work on."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.cache_dict, LensModel(cache.owner), cache.has_batch_dim)
        self._cache = cache
        # Left to itself it looks in the cache, and returns a sum without the embedding if that was filtered out.
        self.has_embed = True
        self.has_pos_embed = cache.owner.hook_pos_embed is not None

    def __getitem__(self, key: Any) -> Tensor:
        try:
            return self._cache[key]
        except MissingActivationError as error:  # TransformerLens would replace a KeyError's message with its own
            raise InterpError(first_line(error)) from None
