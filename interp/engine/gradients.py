"""The one way to run a variant so that gradients flow through its edits.

The estimates in `attribution.py`, the learned circuits in `learning.py` and the edits in `fitting.py` differ
only in three things: a parameter, the edits that it makes, and the number that is differentiated. Each gives those to
`DifferentiableRun.differentiate`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine.changes import Change, Changes, chained
from interp.engine.core import Engine
from interp.engine.edges import Graph
from interp.engine.extent import Extent, Reads
from interp.engine.keys import with_blocks_at_pattern
from interp.engine.scoring import Objective
from interp.engine.steps import Forks, Step, Steps
from interp.engine.targets import Target
from interp.engine.where import Where, in_batch, narrow
from interp.engine.whole import Whole
from interp.models.model import HookedModel
from interp.models.nn.sites import Recorder, Site, Tap


@dataclass(frozen=True)
class Scope:
    """A scope says what a run's edits read from unedited runs, and where in the model they act."""

    reads: Reads
    extent: Extent
    first_layer: int
    outcome: Target | None = None  # the activation that is the run's output, if that is not the last residual

    @classmethod
    def of_steps(cls, model: HookedModel, steps: Sequence[Step], outcome: Target | None = None) -> "Scope":
        read = [outcome] if outcome else []
        layers = [target.layer for target in (*(step.target for step in steps), *read)]
        return cls(Reads.of(model, steps), Extent.of(model, steps, read), min(layers, default=0), outcome)

    @classmethod
    def of_graph(cls, graph: Graph, kind: type) -> "Scope":
        """Give the scope of edits to every edge. `kind` is `Circuit` to run a circuit, or `Edges` for their slopes."""
        return cls(Reads([], {kind}), Extent([graph.positions]), first_layer=0)


class Differentiated(NamedTuple):
    """One forward and one backward pass gave these tensors, which are all detached."""

    output: Tensor  # the last residual stream, [prompt, d_model], or for a whole text [prompt, position, d_model]
    value: Tensor  # the number that was differentiated
    gradient: Tensor  # shaped like the parameter


class DifferentiableRun:
    """One batch of prompts is made ready here, to be run any number of times with edits that have gradients.

    It is valid until the engine runs other prompts.
    """

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        indices: list[int],
        scope: Scope,
        whole_text: bool,
        restarts: bool,
    ) -> None:
        self.model = engine.model
        self.indices = indices  # of this batch among `prompts`
        self.rows = torch.tensor(indices, device=self.model.device)  # the same, as a readout takes them
        self.prompts = [prompts[index] for index in indices]
        self.edited_positions = _edited_positions(self.prompts, scope.extent.positions)

        sequences = [prompt.sequence for prompt in self.prompts]
        length = max(map(len, sequences))
        self.start = 0  # the first position that is run again
        if restarts:
            self.start = min(min(edited, default=length - 1) for edited in self.edited_positions)
        if restarts and scope.reads.of_donors:
            engine.run_with_donors(self.prompts)
        self.positions = torch.arange(self.start, length, device=self.model.device)
        self._first_layer = scope.first_layer
        self._outcome = scope.outcome

        # The sources come first, since reading them runs other prompts.
        self.sources = engine.sources(self.prompts, scope.reads)
        self._batch = engine.batch(self.prompts, whole_text) if restarts else Whole(self.model, sequences, whole_text)

    def unedited_output(self) -> Tensor:
        return self._batch.final()

    def output(self, tap: Tap) -> Tensor:
        """Run the batch through the tap, and return the last residual stream, or else the scope's outcome."""
        outcome = self._outcome
        if outcome is None:
            return self._batch.rerun(tap, len(self.positions), self._first_layer)
        site = outcome.site(self.model)
        recorder = Recorder([site], self.positions - self.start)
        self._batch.rerun(chained([tap, recorder]), len(self.positions), self._first_layer)
        where = Where.of(self.prompts, outcome.positions, self.model.device)
        return narrow(where.pick(recorder.seen[site], self.start), outcome, self.prompts)

    def differentiate(
        self, parameter: Tensor, tap_of: Callable[[Tensor], Tap], value_of: Callable[[Tensor], Tensor]
    ) -> Differentiated:
        """Run the batch through `tap_of(parameter)`, and take the gradient of the number `value_of(output)`."""
        # A tensor that was made in inference mode cannot have a gradient, but its copy can.
        leaf = parameter.clone() if parameter.is_inference() else parameter.detach()
        leaf.requires_grad_()
        with torch.enable_grad():
            output = self.output(tap_of(leaf))
            value = value_of(output)
            if value.requires_grad:
                (gradient,) = torch.autograd.grad(value, leaf, materialize_grads=True)
            else:  # the positions are empty, so nothing was edited
                gradient = torch.zeros_like(parameter)
        return Differentiated(output.detach(), value.detach(), gradient)

    def value(self, objective: Objective, output: Tensor, baseline: Tensor) -> Tensor:
        """Give the number whose gradient is the metric's, for a run of the objective's sequences."""
        return objective(objective.scorer.read(output[:, None], baseline, self.rows), self.indices)

    def fixed_tap(self, steps: Steps) -> Tap:
        """Return a tap that makes these steps in full, as a sweep does."""
        if not steps:
            return Tap()
        only_variant = range(1)
        changes = Changes.of(self.model, Forks.of([steps]), self.prompts, self.sources)
        return changes.tap(changes.select(only_variant), only_variant, self.positions)


def in_differentiable_runs(
    engine: Engine,
    prompts: Sequence[Prompt],
    scope: Scope,
    work: Callable[[DifferentiableRun], Tensor],
    *,
    whole_text: bool = False,
    may_restart: bool = True,
    may_pad: bool = True,
    runs_each: int = 1,
) -> Tensor:
    """Call `work` on each batch of the prompts. It returns a row for each of its prompts, and so does this function.

    Args:
        whole_text: Outputs have every position, and not only the final one.
        may_restart: Take what comes before the first edit from a clean run, if the model allows that.
        may_pad: Let prompts of several lengths share a batch, if the model and the edits allow that.
        runs_each: The memory that a prompt takes, as a number of ordinary runs.
    """
    restarts = may_restart and engine.restarts
    pads = restarts and may_pad and not whole_text and engine.can_pad_for(scope.extent, prompts)

    def run_batch(indices: list[int]) -> Tensor:
        return work(DifferentiableRun(engine, prompts, indices, scope, whole_text, restarts))

    counted = scope.extent.counted
    return engine.in_batches(prompts, counted, run_batch, every_layer=True, runs_each=runs_each, pads=pads)


def summed_gradient(
    engine: Engine,
    prompts: Sequence[Prompt],
    scope: Scope,
    work: Callable[[DifferentiableRun], Differentiated],
    whole_text: bool = False,
) -> tuple[Tensor, Tensor]:
    """Add up the values and the gradients of all batches, on the CPU, for a parameter that the prompts share."""
    values: list[Tensor] = []
    gradients: list[Tensor] = []

    def keep(run: DifferentiableRun) -> Tensor:
        _, value, gradient = work(run)
        values.append(value.cpu())
        gradients.append(gradient.cpu())
        return value.expand(len(run.prompts))  # the engine refuses rows that are not finite

    in_differentiable_runs(engine, prompts, scope, keep, whole_text=whole_text)
    return torch.stack(values).sum(), torch.stack(gradients).sum(0)


@dataclass(frozen=True)
class EditedCells:
    """These are the cells that one change edits, in its site's activations [prompt, position, unit, width].

    The indices broadcast together to [prompt, variant, position], and then [unit] and [key] if the change names those.
    """

    change: Change
    prompts: Tensor
    variants: Tensor
    within_prompt: Sequence[Tensor]  # the positions, and then any units and keys

    @property
    def index(self) -> tuple[Tensor, ...]:
        return self.prompts, *self.within_prompt

    def difference(self, activations: Tensor) -> Tensor:
        """Give what the whole edit would add to these cells, [prompt, variant, position, unit, width]."""
        before = activations[self.index]
        difference = self.change.act(before, slice(None)).to(activations.dtype) - before
        for dim, index in enumerate(self.within_prompt, 2):
            # A cell that is named twice is edited once, so its copies share the difference.
            column = index.unsqueeze(-1)
            n_copies = (column == column.transpose(dim, -1)).sum(-1)
            missing_dims = (1,) * (difference.ndim - n_copies.ndim)
            difference = difference / n_copies.view(*n_copies.shape, *missing_dims)
        return difference


# Takes some cells and their site's activations, and gives what is added to those cells in place of their `difference`.
Adjustment = Callable[[EditedCells, Tensor], Tensor]


class AdjustableEdits:
    """The edits of some variants are all made in one row of the batch, each as far as an `Adjustment` says.

    An estimate scales an edit's difference. What the edit itself does is in `actions.py`.
    """

    def __init__(self, run: DifferentiableRun, variants: Sequence[Steps]) -> None:
        self._positions = run.positions
        self._variants = range(len(variants))
        in_given_order = Forks(list(map(with_blocks_at_pattern, variants)), parents=[], asked=[])
        changes = Changes.of(run.model, in_given_order, run.prompts, run.sources)
        self._by_site: dict[Site, list[Change]] = {}
        for change in changes.select(self._variants):
            self._by_site.setdefault(change.target.site(run.model), []).append(change)

    def tap(self, adjustment: Adjustment) -> Tap:
        return Tap({site: partial(self._edit, site, adjustment) for site in self._by_site})

    def _edit(self, site: Site, adjustment: Adjustment, activations: Tensor) -> Tensor:
        unedited = site.to_units(activations)
        edited = unedited
        for change in self._by_site[site]:
            prompts, variants, *within_prompt = change.index(unedited, self._variants, self._positions)
            cells = EditedCells(change, prompts.expand(-1, *variants.shape[1:]), variants, within_prompt)
            edited = edited.index_put(cells.index, adjustment(cells, unedited), accumulate=True)
        return site.from_units(edited)


def _edited_positions(prompts: Sequence[Prompt], positions: Sequence[Positions]) -> list[list[int]]:
    """List, for each prompt, all of these positions as its batch counts them."""
    edited: list[list[int]] = [[] for _ in prompts]
    for places in positions:
        for of_prompt, indices in zip(edited, in_batch(prompts, places), strict=True):
            of_prompt.extend(indices)
    return edited
