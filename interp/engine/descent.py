"""The one loop by which anything inside a frozen model is learned: an edit's vector, a subspace or a circuit."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def descend(
    parameter: Tensor, gradient_at: Callable[[int], Tensor], steps: int, rate: float, decays: bool = False
) -> Iterator[int]:
    """Change `parameter` in place by Adam, and yield each step's number once it is taken.

    Args:
        gradient_at: Gives the gradient of the loss at the parameter's present value, for the step of this number.
        decays: Let the rate fall to zero, along half a cosine.
    """
    optimiser = torch.optim.Adam([parameter], rate)
    for step in range(steps):
        parameter.grad = gradient_at(step)
        if decays:
            optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.step()
        yield step
