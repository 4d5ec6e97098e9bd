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
from interp.engine.variants import Target
from interp.errors import InterpError


def _key(prompt: Prompt, target: Target) -> list[int]:
    """Seeds random numbers that are the prompt's own at this site, however the work is split."""
    return [prompt.seed, zlib.crc32(target.hook.encode()), target.layer]


def draw_noise(prompts: Sequence[Prompt], target: Target, width: int, n_units: int, draw: int) -> Tensor:
    """[prompt, position, unit, width]. Each position has its own stream, so it gets the same whichever others do."""
    streams = [
        np.random.default_rng([*_key(prompt, target), draw, position]).standard_normal((width, n_units), np.float32).T
        for prompt in prompts
        for position in prompt.resolve(target.positions)
    ]
    return torch.from_numpy(np.array(streams)).view(len(prompts), -1, n_units, width)


def apply_function(edit: Apply, x: Tensor, prompts: Sequence[Prompt], target: Target) -> Tensor:
    """To x [prompt, variant, position, unit, width]."""

    def call(lines: Tensor, own: Sequence[Prompt]) -> Tensor:
        result = edit.function(lines, torch.tensor([prompt.row for prompt in own]))
        if not isinstance(result, Tensor) or result.shape != lines.shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InterpError(
                f"The function of {edit} returned {found}. It must return a tensor of the shape that it is given, "
                f"{list(lines.shape)} (n, position, unit, width)."
            )
        return result.to(x.device)

    lines, owners = x.flatten(0, 1), [prompt for prompt in prompts for _ in range(x.shape[1])]
    with _own_randomness(x.device) as drew:
        result = call(lines.clone(), owners)
        if drew():  # then each line is done alone, so that its numbers do not depend on what shares its batch
            parts = []
            for line, prompt in zip(lines, owners, strict=True):
                seed = int(np.random.SeedSequence(_key(prompt, target)).generate_state(1)[0])
                for reseed in (torch.manual_seed, np.random.seed, random.seed):
                    reseed(seed)
                parts.append(call(line[None], [prompt]))
            result = torch.cat(parts)
    return result.reshape(x.shape)


@contextmanager
def _own_randomness(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Leaves the global generators as they were. Gives a function that tells whether any has been used."""

    def states() -> list[Any]:
        of_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
        return [
            np.random.get_state(),
            random.getstate(),
            *(each.numpy() for each in (torch.get_rng_state(), *of_device)),
        ]

    before = states()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            yield lambda: pickle.dumps(states()) != pickle.dumps(before)
        finally:
            np.random.set_state(before[0])
            random.setstate(before[1])
