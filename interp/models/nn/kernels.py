"""The matrix product that takes most of a sweep's time, and the choices among kernels.

On some CPUs oneDNN multiplies float32 matrices more than twice as fast as the BLAS behind `F.linear`.
"""

import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.errors import require_choice
from interp.models.nn.sixteen_bits import at_least_float32, product_of_differences

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "gelu_exact": F.gelu,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": functools.partial(torch.softmax, dim=-1),
}

_SMALLEST_WEIGHT = 2**16  # below this, oneDNN's overhead per call outweighs its speed
_SMALLEST_TRAINED_PRODUCT = 2**23  # multiplications: with this many, a smaller weight repays it too
_FEWEST_ROWS = 256  # to repay transposing the other matrix
_MOST_ROWS_SWAPPED = {"blas": 5, "onednn": 32}  # see `_swapped_linear`
_CLEAR_WIN = 1.4  # the kernels round differently, so a near tie must not flip between runs
_CACHED_VALUES = 2**16  # float32 values that one core can pass over several times without leaving its cache


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "identity") -> Tensor:
    """Compute `activation(x @ weight.T + bias)` by the faster kernel, for `x` [..., in] and `weight` [out, in]."""
    product = product_of_differences(x, weight, bias) if weight.dtype == torch.bfloat16 else None
    if product is None:
        weight = at_least_float32(weight)
        kernel = _kernel_for(x, weight.numel(), is_trained=weight.requires_grad and torch.is_grad_enabled())
        if kernel and 1 < x.shape[:-1].numel() <= _MOST_ROWS_SWAPPED[kernel] and not torch.is_grad_enabled():
            product = _swapped_linear(x, weight, bias, kernel)
        elif kernel == "onednn":
            return _onednn_linear(x, weight, bias, activation)
        else:
            product = F.linear(x, weight, bias)
    if activation == "gelu" and _is_large(product) and not product.requires_grad:
        return _gelu_in_place(product.contiguous())
    return ACTIVATIONS[activation](product)


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """Multiply equal batches of matrices. Large ones go one at a time, since oneDNN's kernel takes no batch."""
    if x.shape[-2] < _FEWEST_ROWS or not _suits_onednn(x, y.shape[-2:].numel()):
        return x @ y
    pairs = zip(x.flatten(0, -3), y.flatten(0, -3), strict=True)
    products = [linear(left, right.T.contiguous()) for left, right in pairs]
    del pairs  # flattening may have made copies
    stacked = products[0] if len(products) == 1 else torch.stack(products)
    return stacked.view(*x.shape[:-1], -1)


def lookup(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """Attend, with no mask, over one table of keys and values. All are [row, head, width]."""
    if not _suits_onednn(queries, keys[:, 0].numel()):
        q, k, v = (part[None].transpose(1, 2) for part in (queries, keys, values))
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)[0]
    if scale is None:
        scale = queries.shape[-1] ** -0.5
    scaled = queries * scale
    heads = zip(scaled.unbind(1), keys.unbind(1), values.unbind(1), strict=True)
    return torch.stack([_look_up_one_head(q, k, v) for q, k, v in heads], dim=1)


def _look_up_one_head(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    pattern = linear(queries, keys.contiguous(), activation="softmax")
    return linear(pattern, values.T.contiguous())


def softmax_reusing(scores: Tensor) -> Tensor:
    """Take the softmax of scores that are not needed again. On a CPU, new memory costs more than the softmax does."""
    can_overwrite = _is_large(scores) and scores.is_contiguous() and not scores.requires_grad
    return torch.softmax(scores, -1, out=scores) if can_overwrite else scores.softmax(-1)


def cpu_kernel() -> str:
    """Choose `onednn` or `blas`, by the value of INTERP_KERNEL or else by a short race."""
    choice = os.environ.get("INTERP_KERNEL", "auto")
    require_choice("INTERP_KERNEL", choice, ("auto", "blas", "onednn"))
    return _race() if choice == "auto" else choice


def fuses_relational_heads(device: torch.device) -> bool:
    """Fused attention launches far fewer operators, which suits a GPU. On a CPU it is slower than blocks of queries."""
    return device.type == "cuda"


def _is_large(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > _CACHED_VALUES


def _gelu_in_place(x: Tensor) -> Tensor:
    """Apply GELU's tanh form as `x * sigmoid(a*x + b*x³)`. On a CPU, torch's sigmoid is much faster than its tanh."""
    a = x.new_tensor(2 * math.sqrt(2 / math.pi))
    b = 0.044715 * float(a)
    for piece in x.view(-1).split(_CACHED_VALUES * torch.get_num_threads()):
        piece.mul_(torch.addcmul(a, piece, piece, value=b).mul_(piece).sigmoid_())
    return x


def _kernel_for(x: Tensor, n_weights: int, is_trained: bool = False) -> str | None:
    """Name the kernel for a product with so many weights, or give None where the choice is left to torch."""
    is_large = n_weights >= _SMALLEST_WEIGHT
    if is_trained and not is_large:
        is_large = x.shape[:-1].numel() * n_weights >= _SMALLEST_TRAINED_PRODUCT
    is_eligible = is_large and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0
    return cpu_kernel() if is_eligible and not torch.is_autocast_enabled("cpu") else None


def _suits_onednn(x: Tensor, n_weights: int) -> bool:
    return _kernel_for(x, n_weights) == "onednn"


def _swapped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, kernel: str) -> Tensor:
    """Multiply the few rows of a decoding step. Both kernels are faster with the small matrix second."""
    rows = x.flatten(0, -2)
    if kernel == "onednn":
        product = _onednn_linear(weight, rows.contiguous(), None, "identity").t()
    else:
        product = F.linear(weight, rows).t()
    product = product.contiguous().view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (x, weight, bias)):
        stand_in = _WeightGradient.apply(weight, [x])
        product = _DifferentiableProduct.apply(x, weight, stand_in)
        return ACTIVATIONS[activation](product if bias is None else product + bias)
    has_gaps = not (weight.is_contiguous() or weight.T.is_contiguous())
    if has_gaps:  # oneDNN multiplies a slice of a larger matrix hundreds of times more slowly
        weight = weight.contiguous()
    fused = torch.ops.mkldnn._linear_pointwise
    if activation == "gelu":
        return fused(x.contiguous(), weight, bias, "gelu", [], "tanh")
    return ACTIVATIONS[activation](fused(x.contiguous(), weight, bias, "none", [], ""))


class _DifferentiableProduct(torch.autograd.Function):
    """Compute `x @ weight.T` and the gradient of `x` by oneDNN's operator, for which torch has no derivative."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stand_in: Tensor) -> Tensor:
        context.save_for_backward(weight)
        if x.shape[:-1].numel() <= _MOST_ROWS_SWAPPED["onednn"]:
            return _swapped_linear(x, weight, None, "onednn").clone()  # autograd forbids writing to a view from here
        return _onednn_linear(x, weight, None, "identity")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor]:
        (weight,) = context.saved_tensors
        of_x = _onednn_linear(gradient, weight.T, None, "identity") if context.needs_input_grad[0] else None
        return of_x, None, gradient


class _WeightGradient(torch.autograd.Function):
    """Stand in for a product, receive its gradient, and compute the weight's gradient from that.

    This is a node of its own so that autograd skips it in the analyses, which ask only for activations' gradients.
    For the same reason `x` comes in a list, where autograd does not count it as an input.
    """

    @staticmethod
    def forward(context: Any, weight: Tensor, listed: list[Tensor]) -> Tensor:
        (x,) = listed
        context.save_for_backward(x)
        return x.new_zeros(()).expand(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        inputs = x.reshape(-1, x.shape[-1]).T
        outputs = gradient.reshape(-1, gradient.shape[-1]).T
        if len(outputs) <= len(inputs):  # the operator copies its first matrix, so that should be the smaller
            return _onednn_linear(outputs, inputs, None, "identity"), None
        return _onednn_linear(inputs, outputs, None, "identity").T, None


@functools.cache
@torch.no_grad()
def _race() -> str:
    """Time both kernels on one product, and name the one to use."""
    x = torch.ones(512, 768, device="cpu")
    weight = torch.ones(1536, 768, device="cpu")
    kernels = {"blas": lambda: F.linear(x, weight), "onednn": lambda: _onednn_linear(x, weight, None, "identity")}
    best_seconds = dict.fromkeys(kernels, float("inf"))
    try:
        for _ in range(12):
            for name, kernel in kernels.items():
                start = time.perf_counter()
                kernel()
                best_seconds[name] = min(best_seconds[name], time.perf_counter() - start)
    except (AttributeError, RuntimeError):  # this build of torch has no oneDNN
        return "blas"
    return "onednn" if best_seconds["blas"] > _CLEAR_WIN * best_seconds["onednn"] else "blas"
