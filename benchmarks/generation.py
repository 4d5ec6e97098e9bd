"""Generating under edits, beside batched `transformers.generate` with a hook, and beside `dual-attention`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import interp
from benchmarks.measure import peak_memory, timed, timed_in_turns
from benchmarks.rows import Row
from interp import HookedModel
from interp.edits import Add, At
from interp.metrics import Generated
from tests.oracles import published_config

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "Write a long story about a fox who learns to sail.",
    "Explain in detail how bread is made.",
    "Describe a day in a large city, from the morning to the evening.",
    "List ten things to do on a rainy day.",
)
PEER = "`transformers` with a hook"
_SAMPLED_VARIANTS = 3
_SAMPLED_STEPS = 4


@dataclass(frozen=True)
class _Steering:
    """A vector that is added to a layer's output."""

    layer: int
    vector: Tensor
    positions: str = "all"  # or "continuation"

    @property
    def edit(self) -> Add:
        return Add(At("resid_post", self.layer, positions=self.positions), self.vector)


class _Peer:
    """This peer generates as a researcher would: all the prompts in one padded batch, and one variant at a time."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._module: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")

    def generate(self, prompts: Sequence[str], steering: _Steering, n_tokens: int) -> list[str]:
        batch = self._tokenizer(list(prompts), padding=True, return_tensors="pt").to(self._module.device)

        def steer(_module: Any, _inputs: Any, residual: Tensor) -> Tensor:
            is_prompt = residual.shape[1] > 1
            return residual if is_prompt and steering.positions == "continuation" else residual + steering.vector

        with self._module.model.layers[steering.layer].register_forward_hook(steer):
            ids = self._module.generate(**batch, max_new_tokens=n_tokens, do_sample=False)
        texts = self._tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :])
        return [text.partition(self._tokenizer.eos_token)[0] for text in texts]


def generation_rows(model: HookedModel, pairs: int, name: str = CHAT_MODEL, shrink: int = 1) -> Iterator[Row]:
    """Time each kind of work. Its difference is the share of the compared texts that are not the peer's.

    Only the device is taken from `model`, and `pairs` is not used. `shrink` divides the variants and the tokens.
    """
    yield from _chat_rows(name, model.device, shrink)
    yield _dat_row(model.device, shrink)


def _chat_rows(name: str, device: torch.device, shrink: int) -> Iterator[Row]:
    model = interp.load(name, device=device, dtype="float32")
    peer = _Peer(name, device)
    template = partial(model.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    chats = [template([{"role": "user", "content": question}]) for question in QUESTIONS]
    contrast = interp.activations(model, At("resid_post", positions="final"), data=["I love", "I hate"])
    vectors = {layer: (both[0] - both[1]).flatten().to(device) for layer, both in contrast.items()}

    n_tokens = 96 // shrink
    steering = _Steering(15, vectors[15])
    ours, theirs = timed_in_turns(
        [
            partial(interp.generate, model, chats, max_new_tokens=n_tokens, edits=steering.edit),
            partial(peer.generate, chats, steering, n_tokens),
        ],
        2,
    )
    title = f"Generating: one variant, 4 chats, {n_tokens} tokens"
    yield Row(title, PEER, ours.seconds, theirs.seconds, None, _share_unlike(ours.result, theirs.result))

    grid = [_Steering(layer, size * vectors[layer]) for layer in range(2, 30, 5) for size in (0.25, 0.5, 1, 2)]
    yield _sweep_row("4 chats", model, peer, chats, grid[::shrink], 24)

    long_prompts = [model.to_string(model.to_tokens(" ".join([question] * 40))[0, :200]) for question in QUESTIONS]
    sizes = np.linspace(0.2, 2, 10)
    grid = [_Steering(layer, size * vectors[layer], "continuation") for layer in range(1, 30, 3) for size in sizes]
    yield _sweep_row("4 prompts of 200 tokens that they leave alone", model, peer, long_prompts, grid[::shrink], 16)


def _sweep_row(
    after: str, model: HookedModel, peer: _Peer, prompts: list[Any], grid: Sequence[_Steering], n_tokens: int
) -> Row:
    """Time a whole sweep, with its baseline and its tables. The peer is timed on a few of the variants."""
    variants = {str(number): steering.edit for number, steering in enumerate(grid)}
    metric = Generated("words", n_tokens, words="love")
    sweep = partial(interp.sweep, model, variants, data=prompts, metric=metric, progress=False)
    timings = []
    megabytes = peak_memory(lambda: timings.append(timed(sweep, 1)), model.device) / 2**20
    (ours,) = timings
    texts: Mapping[str, list[str]] = ours.result.tables["sweep_texts"].groupby("variant").text.agg(list)

    sample = np.linspace(0, len(grid) - 1, _SAMPLED_VARIANTS).round().astype(int)
    theirs = [timed(partial(peer.generate, prompts, grid[number], n_tokens), 1) for number in sample]
    seconds = len(grid) * min(run.seconds for run in theirs)
    difference = _share_unlike([texts[str(number)] for number in sample], [run.result for run in theirs])
    title = f"Generating: {len(grid)} variants, {n_tokens} tokens after {after}"
    return Row(title, PEER, ours.seconds, seconds, None, difference, f"a peak of {megabytes:.0f} MB")


def _dat_row(device: torch.device, shrink: int) -> Row:
    """The peer has no cache, so each of its steps stands alone. It is timed at a few lengths, evenly spaced."""
    from dual_attention.language_models import DualAttnTransformerLM

    torch.manual_seed(0)
    module = DualAttnTransformerLM(**published_config()).eval().to(device)
    dat = interp.load(module, device=device)
    n_tokens = 64 // shrink
    prompts = torch.randint(50257, (4, n_tokens), device=device)
    ours = timed(partial(interp.generate, dat, prompts, max_new_tokens=n_tokens), 1)
    whole = torch.cat([prompts, ours.result.to(device)], dim=1)

    lengths = [n_tokens + (2 * part + 1) * n_tokens // (2 * _SAMPLED_STEPS) for part in range(_SAMPLED_STEPS)]
    steps = [timed(partial(module.generate, whole[:, :length], 1, top_k=1), 1) for length in lengths]
    seconds = n_tokens * float(np.mean([step.seconds for step in steps]))
    difference = _share_unlike(whole[:, lengths].T.tolist(), [step.result[:, -1].tolist() for step in steps])
    title = f"343M DAT: generating 4 rows, {n_tokens} tokens after {n_tokens}"
    return Row(title, "`dual-attention`, which has no cache", ours.seconds, seconds, None, difference)


def _share_unlike(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    return float(np.mean(np.array(ours, dtype=object) != np.array(theirs, dtype=object)))
