"""What the engine asks of a runner, which is one way to run a batch of prompts and its variants.

There are three: `Restart` for a causal model on our own block, `Resumed` for a bridged model, and `Whole` for any
model. They give the same numbers, and differ in how much of the unedited run they reuse.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from interp.engine.changes import Changes
from interp.engine.where import Where
from interp.models.nn.sites import Site, Tap


class Runner(Protocol):
    """A runner holds one batch of prompts, which end together.

    The output of a run is its last residual at the final position, [d_model]. For a runner that was made with
    `whole_text`, it is the last residual at every position, [position, d_model].
    """

    length: int  # of the longest prompt

    def final(self) -> Tensor:
        """Return the output of the unedited run, [prompt, ...]."""

    def read(self, sites: Sequence[Site], where: Where) -> dict[Site, Tensor]:
        """Return each site's activations in the unedited run, [prompt, position, unit, width]."""

    def rerun(self, tap: Tap, n_positions: int, first_layer: int = 0) -> Tensor:
        """Run the last `n_positions` again through `tap`, and return the output, [prompt, ...].

        Gradients can flow through this run. The tap edits nothing before `first_layer`. Only `Restart` can leave
        positions out: for the other runners, `n_positions` must be `length`.
        """

    def vary(self, changes: Changes) -> Tensor:
        """Return the output of each variant, [prompt, variant, ...]."""

    def observe(self, changes: Changes, sites: Sequence[Site], positions: Sequence[int]) -> dict[Site, Tensor]:
        """Return each site's activations in each variant, [prompt, variant, position, unit, width].

        The `positions` are in rising order. No variant may be a fork of another.
        """

    def send(self, changes: Changes, receivers: Sequence[Site]) -> dict[Site, Tensor]:
        """Make the edits while every head's z is held clean, so that they travel by the residual and MLPs alone.

        Returns:
            What reaches each receiver, [prompt, variant, position, unit, width]. Those positions are the edited ones,
            in rising order.
        """
