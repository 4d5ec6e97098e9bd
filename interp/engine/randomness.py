"""The edits that may draw random numbers: `Noise`, and a user's function. Each prompt has numbers of its own."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.edits import Apply
from interp.engine.targets import Target
from interp.errors import InterpError


def _seed_of(prompt: Prompt, target: Target) -> list[int]:
    """Return the seed of the prompt's own random numbers at this site, which is the same however the work is split."""
    return [prompt.seed, zlib.crc32(target.hook.encode()), target.layer]


def draw_noise(prompts: Sequence[Prompt], target: Target, width: int, n_units: int, draw: int) -> Tensor:
    """Draw standard normal noise, [prompt, position, unit, width].

    Each position has its own stream, so its noise does not depend on which other positions get any.
    """
    noise = []
    for prompt in prompts:
        for position in prompt.resolve(target.positions):
            stream = np.random.default_rng([*_seed_of(prompt, target), draw, position])
            noise.append(stream.standard_normal((width, n_units), np.float32).T)
    return torch.from_numpy(np.array(noise)).view(len(prompts), -1, n_units, width)


def apply_function(edit: Apply, activations: Tensor, prompts: Sequence[Prompt], target: Target) -> Tensor:
    """Apply a user's function to activations [prompt, variant, position, unit, width]."""
    n_variants = activations.shape[1]
    runs = activations.flatten(0, 1)
    prompt_of_run = [prompt for prompt in prompts for _ in range(n_variants)]
    with _keeping_generators(activations.device) as has_drawn:
        edited = _call(edit, runs.clone(), prompt_of_run)
        if has_drawn():  # then each run is done alone, so that its numbers do not depend on what shares its batch
            one_by_one = []
            for run, prompt in zip(runs, prompt_of_run, strict=True):
                _seed_generators(prompt, target)
                one_by_one.append(_call(edit, run[None], [prompt]))
            edited = torch.cat(one_by_one)
    return edited.reshape(activations.shape)


def _call(edit: Apply, runs: Tensor, prompts: Sequence[Prompt]) -> Tensor:
    """Call the user's function on activations [run, position, unit, width], and check what it returns."""
    edited = edit.function(runs, torch.tensor([prompt.row for prompt in prompts]))
    if not isinstance(edited, Tensor) or edited.shape != runs.shape:
        returned = f"the shape {list(edited.shape)}" if isinstance(edited, Tensor) else type(edited).__name__
        raise InterpError(
            f"The function of {edit} returned {returned}. It must return a tensor of the shape that it is given, "
            f"{list(runs.shape)} (n, position, unit, width)."
        )
    return edited.to(runs.device)


def _seed_generators(prompt: Prompt, target: Target) -> None:
    entropy = _seed_of(prompt, target)
    first = min(prompt.resolve(target.positions), default=0)
    if first >= len(prompt.tokens):  # or every step of decoding would draw the same numbers
        entropy.append(first)
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def _keeping_generators(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Restore the global generators afterwards. Meanwhile, give a function that tells whether any has been used."""
    accelerators = [] if device.type == "cpu" else [device]

    def states() -> list[Any]:
        of_torch = [torch.get_rng_state()]
        if accelerators:
            of_torch.append(torch.get_device_module(device).get_rng_state(device))
        return [np.random.get_state(), random.getstate(), *(state.numpy() for state in of_torch)]

    before = states()
    numpy_state, python_state, *_ = before
    with torch.random.fork_rng(accelerators, device_type=device.type):
        try:
            yield lambda: pickle.dumps(states()) != pickle.dumps(before)
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
