"""The activations of one run, and TransformerLens's ways of dividing the residual stream among its writers."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, get_act_name

from interp.errors import InterpError, NotApplicableError, first_line, suggest
from interp.models.nn.block import Block
from interp.models.nn.layers import Norm, soft_cap
from interp.models.nn.sites import Site


class MissingActivationError(InterpError, KeyError):
    """The cache has no such entry."""

    __str__ = InterpError.__str__  # a KeyError would put the message in quotes


def _on_lens_model(method: Callable[..., Any], needs_sum: bool = True) -> Any:
    """One of TransformerLens's methods, run against a description of our model in the terms that it expects.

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
        self.tokens = self.input_ids = inputs[0]
        self.owner = model  # `model` again, under a name that TransformerLens has not given another type
        self.sliced, self.padded = sliced, padded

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
            self.cache_dict, self.has_batch_dim = self.apply_slice_to_batch_dim(0).cache_dict, False
        return self

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "Cache":
        """A cache of the prompts that `batch_slice` picks: an index, a list, a `(start, stop)` pair or a `Slice`."""
        chosen = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
        if not self.has_batch_dim and chosen.mode != "identity":
            raise InterpError("This cache has no batch axis to slice.")
        activations = {name: chosen.apply(x, dim=0) if self._is_batched(name) else x for name, x in self.items()}
        inputs = [chosen.apply(each, dim=0).reshape(-1, *each.shape[1:]) for each in self.inputs]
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
        """Refused, since no model here has a state-space layer."""
        raise NotApplicableError(f"{self.owner.origin.name} has no state-space layer. Read cache['pattern', layer].")

    compute_ssm_effective_attention = compute_ssm_state

    def _full_name(self, key: Any) -> str:
        if isinstance(key, str):
            return key if key in self.cache_dict else get_act_name(key)
        short, (layer, sublayer) = key[0], (*key[1:], None, None)[:2]
        if layer is None:
            return get_act_name(short, None, sublayer)
        layer += self.owner.cfg.n_layers if layer < 0 else 0
        inside = get_act_name(short, layer, sublayer).split(".", 2)[2]
        # TransformerLens knows which sublayer holds its own hooks, but not the others, such as `relations`.
        names = [self.owner.hook_name(layer, f"{prefix}{inside}") for prefix in ("", "attn.", "mlp.")]
        return next((name for name in names if name.removesuffix("_grad") in self.owner.hook_dict), names[0])

    def _is_batched(self, name: str) -> bool:
        """Position-relative symbols are the same for every prompt, so they have no batch axis."""
        site = self.owner.hook_dict.get(name.removesuffix("_grad"))
        return site is None or cast(Site, site).axes[0] == "batch"


class _LensCache(ActivationCache):
    """The same activations, for TransformerLens's methods to work on."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.cache_dict, _LensModel(cache.owner), cache.has_batch_dim)
        self._cache = cache
        # Left to itself it looks in the cache, and returns a sum without the embedding if that was filtered out.
        self.has_embed, self.has_pos_embed = True, cache.owner.hook_pos_embed is not None

    def __getitem__(self, key: Any) -> Tensor:
        try:
            return self._cache[key]
        except MissingActivationError as error:  # TransformerLens would replace a KeyError's message with its own
            raise InterpError(first_line(error)) from None


class _LensModel(nn.Module):
    """What those methods ask of a model, under their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        cfg = model.cfg
        sizes = {name: getattr(cfg, name) for name in ("n_layers", "n_heads", "d_model", "d_mlp", "device")}
        kind = {"layernorm": "LN", "rmsnorm": "RMS", "none": None}[cfg.norm]
        self.cfg = SimpleNamespace(**sizes, attn_only=False, normalization_type=kind)
        self.blocks = [_lens_block(block) for block in model.blocks]
        self.unembed, self.W_U, self.b_U = model.unembed.forward, model.W_U, model.b_U
        self.to_single_token, self.to_string = model.to_single_token, model.to_string
        self.ln_final = Norm(cfg, present=cfg.final_norm, hooked=False)  # hooks that are still attached must not run
        self.ln_final.weight, self.ln_final.bias = model.ln_final.weight, model.ln_final.bias
        self.adapter = SimpleNamespace(apply_output_logits_transform=functools.partial(soft_cap, cap=cfg.logit_cap))
        self.eval()

    def tokens_to_residual_directions(self, tokens: Any) -> Tensor:
        """With the final norm's gain, which TransformerLens takes to be folded into `W_U` already."""
        ids = self.to_single_token(tokens) if isinstance(tokens, str) else tokens
        directions, gain = self.W_U.T[ids], self.ln_final.weight
        return directions if gain is None else directions * gain.detach()

    def accumulated_bias(self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True) -> Tensor:
        biases = [block.attn.b_O for block in self.blocks[:layer]]
        if include_mlp_biases:
            biases += [block.mlp.b_out for block in self.blocks[:layer]]
        if mlp_input and self.blocks[layer].mlp_input_includes_attn:
            biases.append(self.blocks[layer].attn.b_O)
        return sum(biases, torch.zeros_like(self.blocks[0].attn.b_O))

    def _get_block_variant_bias(self, block: SimpleNamespace) -> Tensor:
        return block.attn.b_O


def _lens_block(block: Block) -> SimpleNamespace:
    weights, bias = (each.detach() for each in block.attn.output_weights())
    down = block.mlp.down
    parts = {
        "attn": SimpleNamespace(W_O=weights, b_O=bias),
        "mlp": SimpleNamespace(W_out=down.weight.detach().to(bias).T, b_out=down.bias_or_zeros().detach()),
        "ln1_post": _lens_output_norm(block.ln1_post),
        "ln2_post": _lens_output_norm(block.ln2_post),
    }
    in_series = block.hook_resid_mid is not None
    return SimpleNamespace(**parts, _modules=parts, ln1=block.ln1, ln2=block.ln2, mlp_input_includes_attn=in_series)


def _lens_output_norm(norm: Norm | None) -> SimpleNamespace | None:
    if norm is None or norm.weight is None:
        return None
    return SimpleNamespace(weight=norm.weight.detach(), uses_rms_norm=True, _modules=norm._modules)
