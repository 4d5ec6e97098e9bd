"""The first part of the engine: splitting prompts into batches that fit in memory, and choosing their runner."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Self, TypeVar, cast

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine.batches import alike, even_parts, in_order
from interp.engine.clean import CleanRuns
from interp.engine.extent import Extent
from interp.engine.memory import Footprint, default_budget, is_out_of_memory
from interp.engine.restart import Restart, can_restart
from interp.engine.resumed import Resumed, can_resume
from interp.engine.runner import Runner
from interp.engine.steps import OtherModel, Source
from interp.engine.targets import Z
from interp.engine.whole import Whole
from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.nn.sites import Site
from interp.models.nn.sixteen_bits import SIXTEEN_BITS, sparing_memory
from interp.models.text import Ids

Output = TypeVar("Output")


class Batching:
    """This part of `Engine` holds the memory budget and the clean runs."""

    def __init__(self, model: HookedModel, memory: int | None = None, reuse: int = 0) -> None:
        model.require_analysable()
        self.model = model
        self.budget = memory or default_budget(model.device)
        self.restarts = can_restart(model)
        self._resumes = can_resume(model)
        self._reuse = min(reuse, self.budget // 2)
        self._reserved = 0  # bytes of the budget, for what decoding keeps
        self._footprint = Footprint.of(model)
        self._halvings = 0  # of the batch size, one for each time that memory ran out
        self._clean: CleanRuns | None = None
        self._depth: int | None = None  # see `shallow`
        self._others: dict[OtherModel, Self] = {}  # for the models that patches read

    def shallow(self, depth: int) -> Self:
        """Give an engine that can only read unedited runs, in the first `depth` layers, and runs no later ones."""
        engine = type(self)(self.model, self.budget - self._reuse)
        engine._depth = depth
        return engine

    def for_other(self, other: OtherModel) -> Self:
        """Give the engine of a model that patches read."""
        if other not in self._others:
            self._others[other] = type(self)(other.model, self.budget, self._reuse // 2)
        return self._others[other]

    def batch(self, prompts: Sequence[Prompt], whole_text: bool = False, differences: bool = False) -> Runner:
        """Return the fastest runner that is right for the model. It is valid until the engine runs other prompts."""
        sequences = [prompt.sequence for prompt in prompts]
        if self._resumes:
            return Resumed(self.model, sequences, whole_text)
        if not self.restarts:
            return Whole(self.model, sequences, whole_text)
        ids = cast(list[Ids], sequences)
        longest = max(map(len, ids))
        lowest_id = min(map(min, ids))
        highest_id = max(map(max, ids))
        self.model.require_fit(longest, lowest_id, highest_id)
        return Restart(self.model, self._clean_runs(sum(map(len, ids))), ids, whole_text, differences)

    def _clean_runs(self, n_tokens: int) -> CleanRuns:
        """Return the store of clean runs, which is made anew if it has no room for a batch of `n_tokens`."""
        if self._clean is None or self._clean.spare < n_tokens:
            keep = self._footprint.kept_tokens(self._reuse) >> self._halvings
            self._clean = CleanRuns(self.model, keep, spare=max(n_tokens, self._tokens_at_once(1)), depth=self._depth)
        return self._clean

    def run_with_donors(self, prompts: Sequence[Prompt]) -> None:
        """Run the prompts and their donors in one pass, so that what they have in common is computed once."""
        if not self.restarts:
            return
        lengths = {len(prompt.sequence) for prompt in prompts}
        together = []
        for prompt in prompts:
            together.append(prompt)
            if prompt.donor and len(prompt.donor.sequence) in lengths:
                together.append(prompt.donor)
        self.batch(together)

    def _as_tensor(self, indices: list[int]) -> Tensor:
        return torch.tensor(indices, device=self.model.device)

    def can_pad_for(self, extent: Extent, prompts: Sequence[Prompt]) -> bool:
        """Say whether prompts of several lengths may share a batch of a run that has this extent."""
        return not extent.has_paths and self.can_pad(extent.sites, extent.positions, prompts)

    def takes_much(self, sources: Iterable[Source], prompt: Prompt) -> bool:
        """Say whether keeping these sources may take more than a batch's ordinary working memory."""
        return any(
            is_large(source.target.hook, source.target.positions, source.prompt_of(prompt)) for source in sources
        )

    def can_pad(self, sites: Collection[Site], positions: Sequence[Positions], prompts: Sequence[Prompt] = ()) -> bool:
        """Say whether prompts of several lengths may share a batch that reads or edits these sites and positions."""
        if not self.restarts or self.model.whole_cfg.graph_filter:
            return False
        if any("key" in site.axes for site in sites) or any("all" in places for places in positions):
            return False
        # A dictionary that skips a prompt's first tokens finds them at the start of the batch.
        dictionaries = self.model.dictionaries
        n_skipped = max((dictionaries[site].skips_first for site in sites if site in dictionaries), default=0)
        if not n_skipped:
            return True
        resolved = (prompt.resolve(places) for prompt in prompts for places in positions)
        return all(index >= n_skipped for index in chain.from_iterable(resolved))

    def in_batches(
        self,
        prompts: Sequence[Prompt],
        positions: Sequence[Positions],
        run: Callable[[list[int]], Tensor],
        every_layer: bool = False,
        runs_each: int = 1,
        pads: bool = False,
        runs_ahead: bool = False,
    ) -> Tensor:
        """Join the batches of `run_batches`, for a `run` that returns [prompt, ...]."""
        return self._join(self.run_batches(prompts, positions, run, every_layer, runs_each, pads, runs_ahead))

    def run_batches(
        self,
        prompts: Sequence[Prompt],
        positions: Sequence[Positions],
        run: Callable[[list[int]], Output],
        every_layer: bool = False,
        runs_each: int = 1,
        pads: bool = False,
        runs_ahead: bool = False,
    ) -> Iterator[tuple[list[int], Output]]:
        """Call `run` on the indices of each batch, whose prompts are `alike`, and yield the indices and its output.

        A batch that runs out of memory is split, and run again.

        Args:
            positions: Those that `run` reads or edits.
            every_layer: Leave room for every block's intermediate results, as a backward pass needs.
            runs_each: How many runs' worth of memory each prompt takes.
            pads: Let prompts of several lengths share a batch. See `can_pad`.
            runs_ahead: Make the clean runs of several small batches in one pass, for a `run` that needs them.
        """
        groups = alike(prompts, positions, pads)
        n_run_ahead = 0  # groups
        for number, group in enumerate(groups):
            if runs_ahead and number >= n_run_ahead:
                n_run_ahead = number + self._run_ahead(prompts, groups[number:])
            length = len(prompts[group[-1]].sequence)
            batch_size = max(1, self._tokens_at_once(length, every_layer, runs_each) // length)
            waiting = deque(even_parts(group, batch_size))
            while waiting:
                try:
                    output = self._run_batch(run, waiting[0])
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._shrink(length)
                    batch_size = max(1, len(waiting[0]) // 2)
                    waiting = deque(even_parts(list(chain.from_iterable(waiting)), batch_size))
                else:
                    yield waiting.popleft(), output

    def _run_ahead(self, prompts: Sequence[Prompt], groups: Sequence[list[int]]) -> int:
        """Make the clean runs of as many of the first groups as fit in one pass, and say how many those are.

        A few short prompts multiply slowly. The clean runs spend no product on padding, so they take any lengths.
        """
        if not self.restarts or self.model.whole_cfg.graph_filter:
            return len(groups)
        together: list[int] = []
        longest = 0
        n_groups = 0
        for group in groups:
            longest = max(longest, len(prompts[group[-1]].sequence))
            if (len(together) + len(group)) * longest > self._tokens_at_once(longest):
                break
            together += group
            n_groups += 1
        if n_groups > 1:
            try:
                self._run_batch(lambda indices: self.batch([prompts[index] for index in indices]), together)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):  # if it is, each batch makes its own clean runs
                    raise
        return n_groups

    @torch.inference_mode(False)
    @torch.no_grad()
    def _run_batch(self, run: Callable[[list[int]], Output], indices: list[int]) -> Output:
        with sparing_memory() if self.model.dtype in SIXTEEN_BITS else nullcontext():
            return run(indices)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _join(self, batches: Iterable[tuple[list[int], Tensor]]) -> Tensor:
        """Put the batches' rows into one tensor, in the order of their prompts."""
        groups = []
        outputs = []
        for indices, output in batches:
            groups.append(indices)
            outputs.append(output)
        joined = in_order(outputs, groups).cpu()  # the only wait for the device
        self.require_finite(joined)
        return joined

    def require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise InterpError(
                f"{self.model.origin.name} gave a non-finite result. Check its weights, any attached hooks, "
                "the edits' values and your own functions."
            )

    @contextmanager
    def reserving_half(self) -> Iterator[int]:
        """Give the caller half of the bytes that batches may take, and keep batches within the rest meanwhile."""
        self._reserved = (self.budget - self._reuse) // 2
        try:
            yield self._reserved
        finally:
            self._reserved = 0

    def _tokens_at_once(self, length: int, every_layer: bool = False, runs_each: int = 1) -> int:
        n_tokens = self._footprint.rows(self.budget - self._reuse - self._reserved, length, every_layer, runs_each)
        return max(1, n_tokens >> self._halvings)

    def _shrink(self, length: int) -> None:
        """Halve all later batches and drop the clean runs, after memory ran out on prompts of this length."""
        if self._tokens_at_once(length) == 1:
            raise InterpError(
                f"Out of memory with one prompt of {length} tokens. Free some memory, or use shorter prompts."
            ) from None
        self._halvings += 1
        self._clean = None


def is_large(hook: str, positions: Positions, prompt: Prompt) -> bool:
    """Say whether keeping this site of every layer may take more than a batch's ordinary working memory."""
    return len(prompt.resolve(positions)) > 1 and not hook.endswith(Z)
