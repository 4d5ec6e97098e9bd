"""Which runs decode in one batch. A step is bound by reading the weights, so further rows are nearly free."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from interp.data.prompts import Positions, Prompt
from interp.edits import Apply
from interp.engine.batches import even_parts, grouped
from interp.engine.decoding.latest import followed_by
from interp.engine.decoding.runs import Job, Run
from interp.engine.memory import MIB, Footprint
from interp.engine.restart import can_restart
from interp.engine.resumed import can_resume
from interp.engine.steps import Step
from interp.models.bridged.model import BridgedModel
from interp.models.model import HookedModel

_KEY_AND_VALUE_HOOKS = ("attn.hook_k", "attn.hook_rot_k", "attn.hook_v")
_OVERHEAD = 32 * MIB  # a step of the smallest model takes about as long as reading so much memory


@dataclass(frozen=True)
class Batch:
    """A batch has runs that decode side by side."""

    runs: Sequence[Run]
    is_cached: bool = True  # or else each step runs the whole texts again
    n_unshared: int = 0  # the runs of one prompt may differ in so many of its last positions


def plan_batches(model: HookedModel, job: Job, runs: Sequence[Run], budget: int) -> Iterator[Batch]:
    """Divide the runs among batches that each need at most `budget` bytes, or have a single run."""
    planner = _Planner(model, job, budget)
    for alike in grouped(runs, planner.kind_of):
        if not planner.can_cache(alike[0].variant):
            yield Batch(alike, is_cached=False)
            continue
        for n_unshared, sharing in planner.by_shared_positions(alike):
            for part in planner.within_budget(sharing, n_unshared):
                yield Batch(part, n_unshared=n_unshared)


def heads_per_key(model: HookedModel, steps: Sequence[Step]) -> int:
    """Count the neighbouring heads whose keys and values are the same. An edit may set one head's apart."""
    if not model.native or any((step.target.host or step.target.hook) in _KEY_AND_VALUE_HOOKS for step in steps):
        return 1
    streams = [stream for stream in (model.whole_cfg.sensory, model.whole_cfg.relational) if stream.n_heads]
    return math.gcd(*(stream.n_heads // (stream.n_kv_heads or stream.n_heads) for stream in streams))


def _keeps_keys(model: HookedModel) -> bool:
    if isinstance(model, BridgedModel):
        return can_resume(model) and model.shortcuts.decodes
    # A graph filter attends twice, and so needs more of earlier positions than their keys and values.
    return can_restart(model) and not model.whole_cfg.graph_filter


def _pads(model: HookedModel) -> bool:
    return not isinstance(model, BridgedModel) or model.shortcuts.decodes_padded


class _Planner:
    def __init__(self, model: HookedModel, job: Job, budget: int) -> None:
        self._model = model
        self._job = job
        self._budget = budget
        self._keeps_keys = functools.cache(_keeps_keys)
        self.can_cache = functools.cache(self._can_cache)
        self._can_pad = functools.cache(self._find_whether_it_pads)

    def kind_of(self, run: Run) -> Hashable:
        """Give a key that is equal for runs that may share a batch."""
        if not self.can_cache(run.variant):
            return "rerun"
        if self._can_pad(run.variant):
            return "padded"
        prompt = self._job.prompts[run.prompt]
        return len(prompt.ids), len((prompt.donor or prompt).ids)

    def _models_of(self, steps: Sequence[Step]) -> list[HookedModel]:
        """List the model, and then that of each unedited run which must follow a text for these steps to read it."""
        return [self._model, *(other.model if other else self._model for _, other in followed_by(steps))]

    def _can_cache(self, variant: int) -> bool:
        steps = self._job.steps(variant)
        has_paths = any(step.senders for step in steps)
        return not has_paths and all(map(self._keeps_keys, self._models_of(steps)))

    def _find_whether_it_pads(self, variant: int) -> bool:
        """Padding would shift the keys of a site that has a value for each."""
        steps = self._job.steps_in_continuation(variant)
        edits_keys = any("key" in step.target.site(self._model).axes for step in steps)
        reads_keys = any(step.elsewhere and step.elsewhere.target.keys for step in steps)
        return not edits_keys and not reads_keys and all(map(_pads, self._models_of(steps)))

    def by_shared_positions(self, runs: Sequence[Run]) -> Iterator[tuple[int, list[Run]]]:
        """Group the runs by how many of their prompts' last positions they edit, and yield each group's most.

        Runs that edit fewer join a group, for as long as their copies take less time to read than the weights do.
        """
        prompts = [self._job.prompts[index] for index in dict.fromkeys(run.prompt for run in runs)]
        if not self._model.native:  # the module's own attention takes one tensor of keys
            yield max(len(prompt.ids) for prompt in prompts), list(runs)
            return
        reach = functools.cache(functools.partial(_reach, prompts))
        n_edited = functools.cache(lambda variant: max(map(reach, self._own_positions(variant)), default=0))
        weight_bytes = max(_OVERHEAD, self._model.n_parameters * self._model.dtype.itemsize)
        affordable_copies = weight_bytes // _bytes_of_a_token(self._model, list(self._job.all_steps(runs)))

        group: list[Run] = []
        n_copies = 0
        farthest_first = sorted(runs, key=lambda run: -n_edited(run.variant))
        for joining in grouped(farthest_first, lambda run: n_edited(run.variant)):
            if group:
                n_copies += len(joining) * (n_edited(group[0].variant) - n_edited(joining[0].variant))
            if n_copies > affordable_copies:
                yield n_edited(group[0].variant), group
                group = []
                n_copies = 0
            group += joining
        yield n_edited(group[0].variant), group

    def _own_positions(self, variant: int) -> list[Positions]:
        """List where a variant may differ from the baseline. A function in the base may carry a difference anywhere."""
        steps = self._job.variants[variant]
        if steps:
            steps += tuple(step for step in self._job.base if type(step.edit) is Apply)
        return [step.target.positions for step in steps]

    def within_budget(self, runs: Sequence[Run], n_unshared: int) -> Iterator[list[Run]]:
        """Split the runs into batches of whole prompts or, if one prompt's runs are too many, of parts of those."""
        prompts = self._job.prompts
        by_prompt = grouped(sorted(runs, key=lambda run: (len(prompts[run.prompt].ids), run)), lambda run: run.prompt)
        length = max(_longest_text(prompts[of_prompt[0].prompt]) for of_prompt in by_prompt)
        of_prompt, of_run = self._bytes_needed(list(self._job.all_steps(runs)), length, n_unshared)
        useful_rows = Footprint.of(self._model).useful_rows
        most_runs = max(map(len, by_prompt))
        n_prompts = min(self._budget // (of_prompt + most_runs * of_run), useful_rows // most_runs)
        if n_prompts:
            for indices in even_parts(list(range(len(by_prompt))), n_prompts):
                yield list(chain.from_iterable(by_prompt[index] for index in indices))
            return
        n_runs = max(1, min((self._budget - of_prompt) // of_run, useful_rows))
        for of_one_prompt in by_prompt:
            for indices in even_parts(list(range(len(of_one_prompt))), n_runs):
                yield [of_one_prompt[index] for index in indices]

    def _bytes_needed(self, steps: Sequence[Step], length: int, n_unshared: int) -> tuple[int, int]:
        """Estimate the bytes that a batch takes for each of its prompts, and for each of its runs."""
        of_prompt = 0
        of_run = 0
        for model in self._models_of(steps):
            footprint = Footprint.of(model)
            n_shared = length - n_unshared if model.native else 0
            n_keys = length + self._job.n_steps
            of_token = _bytes_of_a_token(model, steps)
            of_prompt += n_shared * of_token
            of_run += (n_keys - n_shared) * of_token + n_keys * footprint.per_key + footprint.working
        return of_prompt, of_run


def _reach(prompts: Sequence[Prompt], positions: Positions) -> int:
    """Count the positions from the first of these to the prompt's end, in the prompt where those are most."""
    return max(len(prompt.ids) - min(prompt.resolve(positions), default=len(prompt.ids)) for prompt in prompts)


def _longest_text(prompt: Prompt) -> int:
    return max(len(prompt.ids), len((prompt.donor or prompt).ids))


def _bytes_of_a_token(model: HookedModel, steps: Sequence[Step]) -> int:
    """Estimate what is kept of one position in all layers: its keys, its values, and a DAT's relation keys."""
    cfg = model.whole_cfg
    key_width = max(cfg.d_head, cfg.sensory.key_dim or 0, cfg.relational.key_dim or 0)
    n_distinct_heads = cfg.n_heads // heads_per_key(model, steps)
    numbers = n_distinct_heads * (key_width + cfg.d_head) + cfg.relational.n_heads * cfg.d_head
    return cfg.n_layers * numbers * max(4, model.activation_dtype.itemsize)
