"""How a sweep hands out attention's state, such as its keys and values, for decoding to go on from.

A state is [prompt × variant, position, head, width], and its positions are the prompts' last ones.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, cast

from interp.engine.runner import Runner
from interp.engine.steps import Forks
from interp.models.nn.attention import PerPosition

# Takes the indices of some prompts, the numbers of some variants, a layer, and their state in that layer.
Keeper = Callable[[Sequence[int], Sequence[int], int, PerPosition], None]
UNEDITED = -1  # the number by which a `Keeper` knows the unedited run


class KeepingRunner(Runner, Protocol):
    """`Restart` and `Resumed` are runners that can hand their state out."""

    # During `vary`, it is called with the variants that run a layer's attention again, that layer, and their state.
    on_state: Callable[[range, int, PerPosition], None] | None

    def clean_states(self) -> Iterator[tuple[int, PerPosition]]:
        """Yield each layer with its state in the unedited run."""


class Keeping:
    """This class shows a keeper one batch's states: the unedited run's at once, and then the variants' as they run."""

    def __init__(self, runner: Runner, keeper: Keeper, prompts: Sequence[int]) -> None:
        self._runner = cast(KeepingRunner, runner)
        self._keeper = keeper
        self._prompts = prompts
        for layer, state in self._runner.clean_states():
            keeper(prompts, [UNEDITED], layer, state)

    def expect(self, forks: Forks, numbers: Sequence[int]) -> None:
        """Prepare for a pass of the variants with these numbers, which `forks` has put in another order."""
        in_batch_order = [number for _, number in sorted(zip(forks.asked, numbers, strict=True))]
        keeper = self._keeper
        prompts = self._prompts  # not through `self`, whose cycle with the runner would keep its tensors

        def on_state(variants: range, layer: int, state: PerPosition) -> None:
            keeper(prompts, in_batch_order[variants.start : variants.stop], layer, state)

        self._runner.on_state = on_state
