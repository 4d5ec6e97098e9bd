"""Edits of a decoding step, in which each row runs only its latest token.

A step of a variant becomes the same step at the position `latest`, and `Changes` makes it as it makes any other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.edits import Add, Mean, Project, Scale, Set, Zero
from interp.engine.actions import Sources
from interp.engine.batches import grouped
from interp.engine.changes import Changes
from interp.engine.decoding.runs import Job, Run, covers_continuation
from interp.engine.steps import Forks, OtherModel, Source, Step, Steps
from interp.engine.targets import Target
from interp.engine.where import alignment, narrow
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap
from interp.models.text import Ids

_LATEST = "latest, of those generated"  # with a comma, it is no name that a user's edit can have
_STEADY = (Zero, Scale, Set, Add, Project, Mean)  # these do the same at every generated token
_ONLY_VARIANT = range(1)

# Gives what a source holds at the latest token of some runs, [run, 1, unit, width], with all its units and keys.
Read = Callable[[Source, Sequence[Run]], Tensor]


class Followed(NamedTuple):
    """An unedited run that is given the generated tokens too, so that a patch can read it there."""

    prefers_donor: bool
    other: OtherModel | None

    @classmethod
    def of(cls, source: Source) -> "Followed":
        return cls(source.prefers_donor, source.other)


def followed_by(steps: Iterable[Step]) -> dict[Followed, list[Source]]:
    """Find the sources that these steps read at generated tokens, by the run that they are in."""
    sources = dict.fromkeys(step.source for step in steps if covers_continuation(step.target.positions))
    by_run = grouped(filter(None, sources), Followed.of)
    return {Followed.of(of_run[0]): of_run for of_run in by_run}


class LatestEdits:
    """This class makes the tap of each step of one batch."""

    def __init__(self, model: HookedModel, job: Job, runs: Sequence[Run]) -> None:
        self._model = model
        self._job = job
        variants = dict.fromkeys(run.variant for run in runs)
        self._steps = {variant: job.steps_in_continuation(variant) for variant in variants}
        # The runs of a group take one set of `Changes`.
        self._groups = grouped((run for run in runs if self._steps[run.variant]), self._kind_of)
        self._steady_taps: dict[int, tuple[int, Tap]] = {}  # by group, with the number of runs that it had left

    def _kind_of(self, run: Run) -> object:
        prompt = self._job.prompts[run.prompt]
        aligned = [step.target for step in self._steps[run.variant] if step.means or step.target.keys]
        return run.variant, *(alignment(self._model, target, prompt) for target in aligned)

    def tap(self, runs: Sequence[Run], continuations: Mapping[Run, Ids], read: Read, positions: Tensor) -> Tap:
        """Return the tap for a batch of these runs. `positions` are those of their latest tokens in their texts."""
        row_of = {run: row for row, run in enumerate(runs)}
        groups = [[run for run in group if run in row_of] for group in self._groups]
        all_rows = torch.tensor([row_of[run] for group in groups for run in group], device=self._model.device)
        edits: dict[Site, list[tuple[Tensor, Tap]]] = defaultdict(list)
        for number, (group, rows) in enumerate(zip(groups, all_rows.split(list(map(len, groups))), strict=False)):
            if group:
                tap = self._tap_of_group(number, group, continuations, read)
                for site in tap.edits:
                    edits[site].append((rows, tap))
        return Tap({site: partial(_edit_rows, site, parts) for site, parts in edits.items()}, positions)

    def _tap_of_group(self, number: int, runs: Sequence[Run], continuations: Mapping[Run, Ids], read: Read) -> Tap:
        n_runs, tap = self._steady_taps.get(number, (0, Tap()))
        if n_runs == len(runs):
            return tap
        steps = self._steps[runs[0].variant]
        prompts = [_with_latest(self._job.prompts[run.prompt], continuations[run]) for run in runs]
        latest_steps = tuple(self._at_latest(step, prompts[0]) for step in steps)
        changes = Changes.of(self._model, Forks.of([latest_steps]), prompts, _sources(steps, prompts, runs, read))
        position = torch.tensor(sorted(changes.positions()), device=self._model.device)
        tap = changes.tap(changes.select(_ONLY_VARIANT), _ONLY_VARIANT, position)
        if _are_steady(steps):
            self._steady_taps[number] = len(runs), tap
        return tap

    def _at_latest(self, step: Step, prompt: Prompt) -> Step:
        """Move a step to the latest token. It keeps its source, under which `_sources` files what was read."""
        target = replace(step.target, positions=(_LATEST,))
        return replace(step, target=target, means=self._means_at(target, step, prompt), elsewhere=step.source)

    def _means_at(self, latest: Target, step: Step, prompt: Prompt) -> dict[object, Tensor] | None:
        """Give a `Mean` the last of its means, which is the one for tokens that follow the prompt."""
        if step.means is None:
            return None
        means = step.means[alignment(self._model, step.target, prompt)]
        return {alignment(self._model, latest, prompt): means[:, -1:]}


def _are_steady(steps: Steps) -> bool:
    return all(type(step.edit) in _STEADY and not step.target.keys for step in steps)


def _with_latest(prompt: Prompt, continuation: Ids) -> Prompt:
    latest = len(prompt.ids) + len(continuation) - 1
    return prompt.continued(continuation).naming(_LATEST, (latest,))


def _sources(steps: Steps, prompts: Sequence[Prompt], runs: Sequence[Run], read: Read) -> Sources:
    taken = {}
    for source in filter(None, (step.source for step in steps)):
        taken[source] = narrow(read(source, runs), source.target, list(map(source.prompt_of, prompts)))
    return Sources(taken)


@torch.inference_mode(False)  # an edit may call a function of the user's
@torch.no_grad()
def _edit_rows(site: Site, parts: Sequence[tuple[Tensor, Tap]], activations: Tensor) -> Tensor:
    """Pass each group's rows of a site's activations through that group's tap."""
    edited = activations.clone()
    for rows, tap in parts:
        rows = rows.to(activations.device)
        edited[rows] = tap.edits[site](activations[rows])
    return edited
