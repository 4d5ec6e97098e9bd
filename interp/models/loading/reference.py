"""The one check of a load: the loaded model must give the logits that the original module gave."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from interp.errors import InterpError, first_line
from interp.models.adapter_layers import adapter_layers, unmerges_when_run
from interp.models.bridged.runner import input_device
from interp.models.loading.live import is_quantised, sharing_weights, turn_training_off
from interp.models.nn.sixteen_bits import SIXTEEN_BITS, InFloat32
from interp.models.text import Ids, Tokenizer, decode, encode

# Both are shares of the logits' spread over the vocabulary. An adapter's whole effect can be less than the first.
_TOLERANCE = 0.01
_TOLERANCE_WITH_ADAPTER = 0.001
_SENTENCE = "The old lighthouse stood at the end of the road, and nobody had lived there for years."

Inputs = Sequence[Tensor]  # the arguments of one forward pass


@dataclass(frozen=True)
class Reference:
    """What a module gave on some test prompts, before anything of it was unwrapped, merged, copied or moved."""

    name: str
    batches: Sequence[Inputs]
    outputs: Sequence[Tensor]  # one for each batch; a language model's are [prompt, position, vocabulary]
    tolerance: float

    @classmethod
    def take(cls, module: nn.Module, name: str, batches: Sequence[Inputs]) -> "Reference":
        """Run a module on the batches, and keep its outputs."""
        tolerance = _TOLERANCE_WITH_ADAPTER if adapter_layers(module) else _TOLERANCE
        return cls(name, batches, _outputs_of(module, name, batches), tolerance)

    def rounded(self, module: nn.Module, dtype: torch.dtype) -> "Reference":
        """Return the reference for a copy of `module` whose matrices are stored in `dtype`."""
        return replace(self, outputs=_outputs_of(module, self.name, self.batches, dtype), tolerance=_TOLERANCE)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Reference":
        """Return the reference with `function` applied to each output."""
        return replace(self, outputs=[function(output) for output in self.outputs])

    @torch.no_grad()
    def require_same(self, run: Callable[..., Tensor], problem: str, advice: str) -> None:
        """Refuse a model whose logits, which `run` computes from a batch, are not the reference's."""
        for inputs, expected in zip(self.batches, self.outputs, strict=True):
            logits = run(*inputs).float().cpu()
            if logits.ndim == 3 and expected.ndim == 3 and expected.shape[1] == 1:
                logits = logits[:, -1:]  # some modules give only the last position
            if not (expected.isfinite().all() and logits.isfinite().all()):
                raise InterpError(f"{problem}: its logits are not finite. Use another checkpoint.")
            difference = torch.inf
            if logits.shape == expected.shape:
                difference = float((logits - expected).abs().max())
            if difference > self._allowance(expected):
                raise InterpError(f"{problem}: its logits differ by {difference:.3g}. {advice}")

    def _allowance(self, logits: Tensor) -> float:
        """Return the largest difference that is allowed from these logits, which are [..., vocabulary]."""
        # The spread is taken between quartiles, since the unused ids of a padded vocabulary lie far from the rest.
        ordered = logits.sort(-1).values
        d_vocab = logits.shape[-1]
        spread = (ordered[..., 3 * d_vocab // 4] - ordered[..., d_vocab // 4]).mean()
        # Logits with a large offset, such as Pythia's, are rounded at that size.
        rounding = 256 * torch.finfo(torch.float32).eps * logits.abs().max()
        return float(self.tolerance * spread + rounding)


def text_tokens(tokenizer: Tokenizer, name: str) -> Ids:
    """Return a test text as the tokenizer itself encodes it, and refuse a tokenizer that we would read otherwise."""
    text = _SENTENCE
    try:
        encode(tokenizer, text)
    except InterpError:  # a closed vocabulary can at least spell its own first token
        text = decode(tokenizer, [0])
    expected = tuple(tokenizer(text, verbose=False).input_ids)
    ids = encode(tokenizer, text, bos=None)
    # A prompt is to be continued, so it rightly lacks any end token that the tokenizer appends.
    if ids != expected[: len(ids)]:
        raise InterpError(
            f"The tokenizer of {name} begins a text with the ids {list(expected[:4])}, where interp would begin it "
            f"with {list(ids[:4])}. Pass another tokenizer: interp.load(model, tokenizer=...)."
        )
    return ids


@torch.no_grad()
def output_of(module: nn.Module, *inputs: Tensor, stored: torch.dtype | None = None) -> Tensor:
    """Run a module without dropout and in float32, and leave it as it was. `stored` is as for `InFloat32`."""
    device = input_device(module) if hasattr(module, "get_input_embeddings") else next(module.parameters()).device
    with ExitStack() as stack:
        if hasattr(module, "_orig_mod"):  # compiling it for these shapes would be slow, and would stay in its cache
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_without_training(module))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(_arithmetic(module, stored))
        output = module(*(tensor.to(device) for tensor in inputs))
    if not isinstance(output, Tensor):
        output = output[0]
    return output.float().cpu()


def _outputs_of(
    module: nn.Module, name: str, batches: Sequence[Inputs], stored: torch.dtype | None = None
) -> list[Tensor]:
    try:
        runnable = _runnable(module)
        return [output_of(runnable, *inputs, stored=stored) for inputs in batches]
    except Exception as error:  # noqa: BLE001 - a user's module can fail in any way
        raise InterpError(f"{name} failed on a test prompt ({first_line(error)}), so no copy can be checked.") from None


def _runnable(module: Any) -> nn.Module:
    """Return the module itself, or a copy where running it would change it or would round its attention."""
    config = getattr(module, "config", None)
    attention = getattr(config, "_attn_implementation", None) or ""
    quantised = is_quantised(module)
    # Flash attention has no float32, and a quantised module may compute in 16 bits, where kernels disagree.
    needs_eager = "flash" in attention or (attention == "sdpa" and quantised)
    changes_when_run = quantised or any(map(unmerges_when_run, adapter_layers(module)))
    if not needs_eager and not changes_when_run:
        return module
    duplicate = sharing_weights(module)
    if needs_eager:
        duplicate.set_attn_implementation("eager")
    return duplicate


def _arithmetic(module: nn.Module, stored: torch.dtype | None) -> AbstractContextManager[Any]:
    """Return a context in which the module computes in float32, unless it is quantised or already does."""
    has_sixteen_bits = any(parameter.dtype in SIXTEEN_BITS for parameter in module.parameters())
    if stored is not None or (has_sixteen_bits and not is_quantised(module)):
        return InFloat32(stored)
    return nullcontext()


@contextmanager
def _without_training(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    turn_training_off(module)
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
