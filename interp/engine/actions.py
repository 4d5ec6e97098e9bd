"""What each kind of edit does to a batch's activations."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.data.prompts import Prompt
from interp.edits import Add, Apply, Block, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.engine.edges import Edge, Graph, input_site
from interp.engine.keys import SCORES
from interp.engine.randomness import apply_function, draw_noise
from interp.engine.steps import Arrive, Source, Step
from interp.engine.where import alignment, in_batch
from interp.models.model import HookedModel
from interp.models.nn.sites import Site

# Takes activations [prompt, variant, position, unit, width], and which of its change's variants those are.
Act = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class Sources:
    """What a batch's edits read. Activations are [prompt, position, unit, width], with all units."""

    taken: Mapping[Source, Tensor]  # for `Patch` and `Restore`. Only here may a source have named its units
    arrivals: Callable[[Sequence[Step]], Mapping[Step, Tensor]] | None = None  # finds what `Arrive` steps write
    graph: Graph | None = None  # this and the rest are for edges
    clean: Mapping[Site, Tensor] = field(default_factory=dict)  # at the senders, and at the sums that receivers read
    donated: Mapping[Site, Tensor] = field(default_factory=dict)
    differences: Mapping[Site, Tensor] = field(default_factory=dict)  # the donors' less the prompts', at the senders


class LikeEdits:
    """The steps of one `Change`, one for each of its variants. They differ only in their units, shares or senders."""

    def __init__(
        self,
        model: HookedModel,
        steps: Sequence[Step],
        prompts: Sequence[Prompt],
        sources: Sources,
        arrived: Mapping[Step, Tensor],
        units: Tensor,
    ) -> None:
        self._model = model
        self._steps = steps
        self._target = steps[0].target
        self._prompts = prompts
        self._sources = sources
        self._arrived = arrived
        self._units = units  # [variant, unit]

    def act(self) -> Act:
        """Return the function that does to activations what these edits say."""
        edit = self._steps[0].edit
        match edit:
            case Zero():
                return lambda activations, _: torch.zeros_like(activations)
            case Scale():
                return lambda activations, _: activations * edit.factor
            case Set() | Add():
                return self._set_or_add(edit)
            case Noise():
                return self._add_noise(edit)
            case Block():
                return self._block()
            case Project():
                project = _projection(cast(Tensor, edit.basis), self._model)
                return lambda activations, _: activations - project(activations)
            case Apply():
                return lambda activations, _: apply_function(edit, activations, self._prompts, self._target)
        return self._from_another_run()

    def _from_another_run(self) -> Act:
        edit = self._steps[0].edit
        match edit:
            case Mean():
                return self._set_to_mean()
            case Patch() | Restore():
                return self._patch(edit)
            case Arrive():
                return lambda _, among: torch.stack([self._arrived[step] for step in self._steps[among]], dim=1)
        assert isinstance(edit, Edge)
        return self._patch_edges

    def _block(self) -> Act:
        longest = max(len(prompt.sequence) for prompt in self._prompts)
        is_blocked = torch.zeros(len(self._prompts), longest, dtype=torch.bool)
        for row, keys in enumerate(in_batch(self._prompts, self._target.keys)):
            is_blocked[row, keys] = True
        is_blocked = is_blocked.to(self._model.device)[:, None, None, None]

        def at_scores(scores: Tensor, _: slice) -> Tensor:
            return scores.masked_fill(_as_wide_as(is_blocked, scores), -torch.inf)

        def at_pattern(pattern: Tensor, _: slice) -> Tensor:
            rest = pattern.masked_fill(_as_wide_as(is_blocked, pattern), 0)
            total = rest.sum(-1, keepdim=True)
            return rest / torch.where(total == 0, 1, total)  # a row that has no attention left keeps none

        return at_scores if self._target.hook.endswith(SCORES) else at_pattern

    def _set_or_add(self, edit: Set | Add) -> Act:
        value = cast(Tensor, edit.value)
        is_number = value.ndim == 0
        if value.ndim != 4:
            value = torch.atleast_2d(value)[:, None, None]
        if len(value) > 1:  # a value for each row of the data
            value = value[[prompt.row for prompt in self._prompts]]
        value = self._as_operand(value)[:, None]

        def act(activations: Tensor, _: slice) -> Tensor:
            fitted = value if is_number else _as_wide_as(value, activations)
            return fitted + activations if isinstance(edit, Add) else fitted.expand_as(activations)

        return act

    def _set_to_mean(self) -> Act:
        means_by_alignment = self._steps[0].means
        assert means_by_alignment is not None
        prompt = self._prompts[0]
        means = means_by_alignment[alignment(self._model, self._target, prompt)]
        if not prompt.continuation:
            means = means[:, :-1]  # the last is the mean at the final position, for tokens that follow the prompt
        means = self._as_operand(means)

        def act(activations: Tensor, among: slice) -> Tensor:
            return _as_wide_as(self._of_units(means, among), activations).expand_as(activations)

        return act

    def _add_noise(self, edit: Noise) -> Act:
        n_units = self._model.n_units(self._target.hook)

        @functools.cache
        def noise_of(width: int) -> Tensor:
            noise = draw_noise(self._prompts, self._target, width, n_units, self._steps[0].draw)
            return noise.to(self._model.device)

        def act(activations: Tensor, among: slice) -> Tensor:
            return activations + edit.std * self._of_units(noise_of(activations.shape[-1]), among)

        return act

    def _patch(self, edit: Patch | Restore) -> Act:
        source = cast(Source, self._steps[0].source)
        taken = self._sources.taken[source]

        def new_values(among: slice) -> Tensor:
            return taken[:, None] if source.target.units else self._of_units(taken, among)

        if isinstance(edit, Restore) or edit.basis is None:
            return lambda activations, among: new_values(among).expand_as(activations)
        project = _projection(cast(Tensor, edit.basis), self._model)
        return lambda activations, among: activations + project(new_values(among) - activations)

    def _patch_edges(self, _: Tensor, among: slice) -> Tensor:
        """Return the receiver's activations when, in each variant, one sender's output comes from the donor."""
        target = self._target
        graph = cast(Graph, self._sources.graph)
        senders = [cast(Edge, step.edit).sender for step in self._steps[among]]
        clean_input = self._sources.clean[input_site(self._model, target.hook, target.layer)]
        inputs = clean_input + graph.written(self._sources.differences, senders)  # [prompt, position, variant, d_model]
        by_run = inputs.transpose(1, 2).flatten(0, 1)[:, :, None]
        received = graph.receive(target.hook, target.layer, target.units or (), by_run)
        return received.unflatten(0, (len(inputs), -1))

    def _of_units(self, values: Tensor, among: slice) -> Tensor:
        """Take each variant's units from `values` [prompt, position, all units, width], with variants as axis 1."""
        if not self._units.shape[1]:
            return values[:, None]
        return values[:, :, self._units[among]].transpose(1, 2)

    def _as_operand(self, values: Tensor) -> Tensor:
        """Move `values` [prompt, position, unit, width] to the device, and stretch them over any continuation.

        The tokens that follow the prompt take the last position's value.
        """
        prompt = self._prompts[0]
        if values.shape[1] > 1 and prompt.continuation:
            is_in_prompt = torch.tensor(prompt.resolve(self._target.positions)) < len(prompt.tokens)
            values = values[:, torch.where(is_in_prompt, is_in_prompt.cumsum(0) - 1, -1)]
        return values.to(self._model.activation_dtype).to(self._model.device)


def _as_wide_as(value: Tensor, activations: Tensor) -> Tensor:
    """Pad a value that was given for the prompt's keys with zeros, for the keys that later tokens add to a pattern."""
    n_missing = activations.shape[-1] - value.shape[-1]
    return F.pad(value, (0, n_missing)) if n_missing else value


def _projection(basis: Tensor, model: HookedModel) -> Callable[[Tensor], Tensor]:
    """Return the orthogonal projection onto the span of `basis`, [rank, width] or [rank, position, unit, width]."""
    orthonormal = _orthonormal(basis.flatten(1)).to(model.activation_dtype).to(model.device)
    first_axis = -1  # of those of the activations that a direction runs across
    if basis.ndim == 4 and basis.shape[1:3] != (1, 1):
        first_axis = -3 if basis.shape[1] > 1 else -2

    def project(activations: Tensor) -> Tensor:
        flat = activations.flatten(first_axis)
        padded = _as_wide_as(orthonormal, flat) if first_axis == -1 else orthonormal
        return (flat @ padded.T @ padded).view_as(activations)

    return project


def _orthonormal(basis: Tensor) -> Tensor:
    if basis.requires_grad:  # it is being learned, and an SVD has no gradient where singular values are equal
        return torch.linalg.qr(basis.T).Q.T
    _, singular_values, directions = torch.linalg.svd(F.normalize(basis, dim=-1), full_matrices=False)
    # A direction that only float32 rounding sets apart from the others adds nothing to their span.
    is_independent = singular_values > 1e-6 * singular_values[0]
    return directions[is_independent]
