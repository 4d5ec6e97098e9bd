"""The one way to intervene: variants of a model, measured on a dataset. Every analysis calls `sweep`."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import limits
from interp.data.dataset import Dataset, Mask
from interp.data.prompts import Prompt
from interp.edits import Apply, At, Edit, Noise, Patch, Restore, Variant
from interp.engine import scoring
from interp.engine.attribution import attribute, compatible
from interp.engine.core import Engine
from interp.engine.edges import Circuits, Edges, with_differing
from interp.engine.experiment import Experiment
from interp.engine.keys import distinct_layouts, require_tokens
from interp.engine.means import with_means
from interp.engine.paths import with_onward_positions
from interp.engine.screen import leading, screen
from interp.engine.shards import split
from interp.engine.sources import require_donors
from interp.engine.steps import Step, Steps, in_running_order, with_senders
from interp.engine.targets import Target, Z, widths
from interp.engine.variants import bind
from interp.errors import InterpError
from interp.metrics import ACCURACY, LOGPROB, MARGIN, Activation, Metric
from interp.models.model import HookedModel
from interp.stats import Array

Method = Literal["exact", "gradient", "integrated", "screen"]
# A shard is the unit of progress and of resuming, so a sweep of thousands of variants is split along them too.
_VARIANTS_PER_SHARD = 512
_TOO_FEW_TO_SCREEN = 16
_EVERYWHERE = Target(Z, 0, None, ("all",))  # a donor that serves here is as long as its prompt


@dataclass(frozen=True)
class Swept:
    """What a sweep measured."""

    dataset: Dataset
    metrics: Sequence[Metric]
    values: Array  # of the baseline and then of each variant, [prompt, 1 + variant, metric]
    methods: np.ndarray  # the method that gave each variant's values
    reads_donors: Mask  # [1 + variant]
    estimates: Array | None = None  # of a screen: the effects [prompt, variant, metric] that it went by

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each prompt, which says which prompts are independent."""
        return self.dataset.paired_trials if self.reads_donors.any() else self.dataset.trials

    @property
    def is_measured(self) -> Mask:
        """For each variant, whether it was run, and not only estimated from gradients."""
        return self.methods == "exact"

    def of(self, metric: Metric) -> np.ndarray:
        """Give one metric's values, [prompt, 1 + variant]. Accuracy is true or false."""
        values = self._values_of(metric)
        return values > 0 if metric == ACCURACY else values

    def effects_on(self, metric: Metric) -> Array:
        """Give each variant's values minus the baseline's, [prompt, variant]."""
        values = self._values_of(metric)
        return values[:, 1:] - values[:, :1]

    def rounding_of(self, metric: Metric) -> float:
        return metric.rounding(self._values_of(metric)[:, 0])

    @property
    def baseline(self) -> Array:
        """The baseline's values of the first metric."""
        return self.values[:, 0, 0]

    @property
    def effects(self) -> Array:
        """The effects on the first metric."""
        return self.effects_on(self.metrics[0])

    def _values_of(self, metric: Metric) -> Array:
        return self.values[..., list(self.metrics).index(metric)]


def sweep(
    experiment: Experiment,
    dataset: Dataset,
    variants: Sequence[Variant] | Edges | Circuits,
    metrics: Sequence[Metric] = (MARGIN,),
    method: str = "exact",
    *,
    base: Sequence[Edit] = (),
    reference: Sequence[Prompt] | None = None,
    leaders: Callable[[Array], Iterable[int]] | None = None,
) -> Swept:
    """Measure each variant on each prompt. Whatever cannot be done is refused before any of it is.

    Args:
        variants: Edits or lists of them, or else edges or circuits.
        base: Edits that come first in every variant, and that make the baseline.
        reference: What a `Mean` averages over if it names nothing, in place of the donors or the prompts.
        leaders: For a screen: picks the variants that it starts by making exact, from its estimates.
    """
    require_method(metrics, method)
    require_room(len(dataset), len(variants), len(metrics))
    parts = [
        Part.of(draw, dataset, rows, variants, metrics, base, reference)
        for draw, rows in experiment.by_draw(dataset.prompts)
    ]
    work = _Work(experiment, parts, metrics)
    reads_donors = parts[0].reads_donors()
    if method == "exact" or (method == "screen" and len(variants) <= _TOO_FEW_TO_SCREEN):
        return Swept(dataset, metrics, work.measure(), np.full(len(variants), "exact"), reads_donors)
    if method != "screen":
        return Swept(dataset, metrics, work.estimate(method), np.full(len(variants), method), reads_donors)

    # The plain gradient ranks edges poorly.
    gradient_serves = all(metric.has_slope for metric in metrics) and not isinstance(variants, Edges)
    estimator = "gradient" if gradient_serves else "integrated"
    values = work.estimate(estimator)
    estimates = values[:, 1:] - values[:, :1]
    is_exact = _screen(work, values, estimates, leaders)
    return Swept(dataset, metrics, values, np.where(is_exact, "exact", estimator), reads_donors, estimates)


@dataclass(frozen=True)
class Part:
    """The rows of a sweep that run on one model. That is all of them, unless the items are made alike in many draws."""

    experiment: Experiment
    rows: Sequence[int]
    prompts: Sequence[Prompt]  # one for each row, and then the same with their control donors, if they have any
    base: Steps
    variants: Sequence[Steps]

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        dataset: Dataset,
        rows: Sequence[int],
        variants: Sequence[Variant] | Edges | Circuits,
        metrics: Sequence[Metric],
        base: Sequence[Edit],
        reference: Sequence[Prompt] | None,
    ) -> "Part":
        if len(rows) < len(dataset):
            dataset = dataset.take(rows)
        if reference is not None:
            reference = experiment.of_this_draw(reference)
        prompts, base_steps, variant_steps = prepare(experiment, dataset, variants, metrics, base, reference)
        return cls(experiment, rows, prompts, base_steps, variant_steps)

    def reads_donors(self) -> Mask:
        """Say for the baseline, and then for each variant, whether it depends on the donor."""
        if isinstance(self.variants, Edges | Circuits):
            return np.ones(1 + len(self.variants), dtype=bool)
        has_patch = np.array([_has_patch(steps) for steps in (self.base, *self.variants)])
        base_has_patch = has_patch[0]
        return has_patch | base_has_patch

    def together(self, group: Sequence[int]) -> Steps:
        """Merge the variants with these numbers into one."""
        if isinstance(self.variants, Edges) and len(group) > 1:
            return self.variants.graph.circuit(self.variants.links[list(group)], inside=False)
        return tuple(step for number in group for step in self.variants[number])

    def less_controls(self, values: Array) -> Array:
        """Take the effects that the control donors give off those of the real donors."""
        of_donors = values[: len(self.rows)]
        of_controls = values[len(self.rows) :]
        if not len(of_controls):
            return of_donors
        return of_donors - (of_controls - of_controls[:, :1])


def _in_progress(n_variants: int) -> str:
    """Name the work for a progress bar."""
    if n_variants == 0:
        return "baseline"
    return "1 variant" if n_variants == 1 else f"{n_variants:,} variants"


def _has_patch(steps: Steps) -> bool:
    return any(type(step.edit) is Patch for step in with_senders(steps))


@dataclass(frozen=True)
class _Work:
    """The two ways to get a sweep's values, [prompt, 1 + variant, metric]."""

    experiment: Experiment
    parts: Sequence[Part]
    metrics: Sequence[Metric]

    def measure(self, groups: Sequence[Sequence[int]] | None = None) -> Array:
        """Run every variant, or else these groups of variants, each group as one."""

        def of_part(part: Part) -> Array:
            variants = part.variants if groups is None else [part.together(group) for group in groups]
            return _exact(part.experiment, part.prompts, variants, part.base, self.metrics)

        return self._over_parts(of_part)

    def estimate(self, method: str) -> Array:
        """Estimate every variant from gradients."""

        def of_part(part: Part) -> Array:
            variants = part.variants.links if isinstance(part.variants, Edges) else part.variants
            work = partial(attribute, variants=variants, base=part.base, integrated=method == "integrated")
            by_metric = []
            for metric in self.metrics:
                ranked_by = LOGPROB if metric == ACCURACY else metric
                by_metric.append(part.experiment.rows(partial(work, metric=ranked_by), part.prompts, "gradients"))
            values = torch.stack(by_metric, dim=-1).numpy()
            values[:, 1:] += values[:, :1]  # the gradients gave changes from the baseline
            return values

        return self._over_parts(of_part)

    def _over_parts(self, values_of: Callable[[Part], Array]) -> Array:
        if len(self.parts) == 1:
            return self.parts[0].less_controls(values_of(self.parts[0]))
        by_part = (part.less_controls(values_of(part)) for part in self.parts)
        what = _in_progress(len(self.parts[0].variants))
        values = np.concatenate(list(self.experiment.track_draws(by_part, len(self.parts), what)))
        rows = np.concatenate([part.rows for part in self.parts])
        return values[np.argsort(rows)]


def _screen(work: _Work, values: Array, estimates: Array, leaders: Callable[[Array], Iterable[int]] | None) -> Mask:
    """Replace the leading estimates in `values` with measurements, and say which variants were measured."""
    variants = work.parts[0].variants

    def effects_of(groups: list[list[int]]) -> Array:
        measured = work.measure(groups)
        values[:, 0] = measured[:, 0]
        return measured[:, 1:] - measured[:, :1]

    effects = estimates.copy()
    effects[..., [metric == ACCURACY for metric in work.metrics]] = 0  # its own slope is zero
    if leaders:
        measured_first = leaders(estimates)
    else:
        measured_first = np.concatenate([leading(of_metric) for of_metric in estimates.mean(0).T])
    groups = [range(len(variants))] if isinstance(variants, Edges) else compatible(variants)
    rounding = np.array([metric.rounding(values[:, 0, index]) for index, metric in enumerate(work.metrics)])
    layers = [_first_layer(variants[number]) for number in range(len(variants))]
    is_exact = screen(effects, measured_first, groups, effects_of, rounding, layers)
    values[:, 1:] = values[:, :1] + effects
    return is_exact


def _first_layer(steps: Steps) -> int:
    return min((step.target.layer for step in with_senders(steps)), default=0)


def full_effects(experiment: Experiment, swept: Swept, metric: Metric | None = None) -> Array:
    """For each pair, give the change in a metric when the whole prompt becomes one that the target answers.

    The metric is by default the sweep's first.
    """
    metric = metric or swept.metrics[0]
    if metric.whole_text:
        require_donors(experiment.model, _EVERYWHERE, swept.dataset, metric.name)
    if metric.activation:
        target = Target.of(cast(At, metric.activation.at), experiment.model)
        require_donors(experiment.model, target, swept.dataset, "The full effect on an activation")
    ends = experiment.rows(partial(_both_ends, metric=metric), swept.dataset.prompts, "full effects").numpy()
    changes = ends[:, 1] - ends[:, 0]
    is_rounding = np.abs(changes).max() <= metric.rounding(ends[:, 0])
    return np.zeros_like(changes) if is_rounding else changes  # a share of rounding would mean nothing


def require_method(metrics: Sequence[Metric], method: str) -> None:
    """Refuse a method that cannot estimate one of the metrics."""
    for metric in metrics:
        if (method == "gradient" and not metric.has_slope) or (method == "integrated" and metric == ACCURACY):
            others = "exact, or screen" if metric == ACCURACY else "exact, integrated, or screen"
            raise InterpError(f"{metric.name} has no slope for the method {method} to estimate. Use {others}.")


def require_room(n_prompts: int, n_variants: int, n_metrics: int = 1) -> None:
    """Refuse a sweep that would give more values than the limit allows."""
    count = n_prompts * n_variants * n_metrics
    if count > limits.VALUES:
        raise InterpError(
            f"{n_variants:,} variants on {n_prompts:,} prompts make {count:,} values, above the limit of "
            f"{limits.VALUES:,}. Use fewer of either, or run them in parts."
        )


def prepare(
    experiment: Experiment,
    dataset: Dataset,
    variants: Sequence[Variant] | Edges | Circuits,
    metrics: Sequence[Metric] = (),
    base: Sequence[Edit] = (),
    reference: Sequence[Prompt] | None = None,
) -> tuple[list[Prompt], Steps, Sequence[Steps]]:
    """Check the base and the variants against the prompts, and give all three with everything that they need to run.

    The prompts are followed by a copy of each with its control donor, if they have those.
    """
    model = experiment.model
    for metric in metrics:
        if metric.whole_text:
            _require_whole_texts(model, dataset, metric)
        if metric.activation:
            _require_one_number(model, dataset, metric.activation)
    if isinstance(variants, Edges | Circuits):
        if any(metric.activation for metric in metrics):
            raise InterpError("A circuit ends at the logits, so its metric cannot be an activation. Use interp.sweep.")
        require_donors(model, _EVERYWHERE, dataset, "An edge")
        return list(map(with_differing, dataset)), (), variants

    base_steps = bind(model, [base], dataset)[0] if base else ()
    variant_steps = bind(model, variants, dataset, base_steps)
    if not base_steps:
        _refuse_lone_restores(variant_steps)
    base_steps, *variant_steps = with_means(experiment, [base_steps, *variant_steps], dataset, reference)
    if any(map(_may_be_random, (base_steps, *variant_steps))):
        dataset = dataset.seeded(experiment.options.seed)
    every_step = [*base_steps, *itertools.chain.from_iterable(variant_steps)]
    if _reads_another_model(every_step) and (experiment.options.workers or experiment.options.scheduler):
        raise InterpError("A patch from another model runs in this process only. Leave out workers and scheduler.")
    if any(step.senders for step in every_step):
        dataset = dataset.with_prompts(with_onward_positions(dataset.prompts, every_step))
    controls = [replace(pair, donor=donor) for pair, donor in zip(dataset, dataset.control_donors, strict=False)]
    return [*dataset, *controls], base_steps, variant_steps


def _require_whole_texts(model: HookedModel, dataset: Dataset, metric: Metric) -> None:
    model.require_text(f"The metric {metric.name}")
    if metric.name != "loss":
        return
    for prompt in dataset:
        if len(prompt.tokens) < 2:
            raise InterpError(
                f"A loss needs at least two tokens, and row {prompt.row} has one. Lengthen it, or add bos."
            )


def _require_one_number(model: HookedModel, dataset: Dataset, activation: Activation) -> None:
    """Refuse an activation that does not give one number for each token and unit."""
    target = Target.of(cast(At, activation.at), model)
    require_tokens(model, target, distinct_layouts(model, dataset), activation)
    if "key" in target.site(model).axes:
        if not target.keys or activation.direction is not None:
            raise InterpError(
                f"{activation} has a value for each key, so it takes keys and no direction, "
                'as in At("pattern", 9, 6, "final", keys="subject").'
            )
        return
    (width,) = widths(model, target, dataset)
    if activation.direction is None and width > 1:
        raise InterpError(f"{activation} has {width} numbers for each token. Give a direction to read along.")
    if activation.direction is not None and len(cast(Tensor, activation.direction)) != width:
        raise InterpError(f"The direction of {activation} must have the activation's width, which is {width}.")


def _reads_another_model(steps: Iterable[Step]) -> bool:
    return any(step.elsewhere and step.elsewhere.other for step in with_senders(steps))


def _refuse_lone_restores(variants: Sequence[Steps]) -> None:
    for steps in variants:
        if all(type(step.edit) is Restore for step in steps):
            raise InterpError(
                f"{steps[0].edit} has nothing to undo. Give a base, such as Noise, or use Patch with donors."
            )


def _may_be_random(steps: Steps) -> bool:
    return any(type(step.edit) in (Noise, Apply) for step in steps)


def _exact(
    experiment: Experiment,
    prompts: Sequence[Prompt],
    variants: Sequence[Steps],
    base: Steps,
    metrics: Sequence[Metric],
) -> Array:
    """Run every variant on every prompt, in shards, and give the values [prompt, 1 + variant, metric]."""
    variants = list(variants)
    by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row].tokens))  # only one length shares a batch
    row_groups = split(by_length, experiment.shard_size)
    # Each shard would run another model again, so then a shard has all the variants.
    reads_another = _reads_another_model(itertools.chain(base, *variants))
    variants_per_shard = limits.VARIANTS if reads_another else _VARIANTS_PER_SHARD
    variant_groups = split(in_running_order(variants), variants_per_shard) or [[]]
    blocks = list(itertools.product(row_groups, variant_groups))
    shards = []
    for rows, numbers in blocks:
        shards.append(([prompts[row] for row in rows], [variants[number] for number in numbers]))

    work = partial(_score, metrics=metrics, base=base)
    values = np.empty((len(prompts), 1 + len(variants), len(metrics)))
    scored_shards = experiment.map(work, shards, _in_progress(len(variants)))
    for (rows, numbers), scored in zip(blocks, scored_shards, strict=True):
        columns = [0, *(1 + number for number in numbers)]  # every shard measures the baseline too
        values[np.ix_(rows, columns)] = scored.numpy()
    return values


def _score(
    engine: Engine,
    shard: tuple[Sequence[Prompt], Sequence[Steps]],
    metrics: Sequence[Metric],
    base: Steps,
) -> Tensor:
    prompts, variants = shard
    run = partial(engine.sweep, variants=variants, base=base)
    return scoring.score(engine, prompts, metrics, run)


def _both_ends(engine: Engine, pairs: Sequence[Prompt], metric: Metric) -> Tensor:
    """Score each prompt as it is, and with its counterfactual run in its place: [pair, 2]."""
    return scoring.score(engine, pairs, [metric], engine.with_counterfactuals)[..., 0]
