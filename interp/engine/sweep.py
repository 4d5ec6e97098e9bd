"""The one way to intervene: variants of a model, measured on a dataset. Every analysis calls `sweep`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import limits
from interp.data.dataset import Dataset
from interp.data.prompts import Prompt
from interp.edits import Add, Apply, Edit, Noise, Patch, Restore, Set, Variant
from interp.engine import metrics as scoring
from interp.engine.attribution import attribute, compatible
from interp.engine.core import Engine
from interp.engine.edges import Circuits, Edges, with_differing
from interp.engine.experiment import Experiment
from interp.engine.means import with_means
from interp.engine.metrics import ACCURACY, LOGPROB, MARGIN, Metric
from interp.engine.paths import Receivers
from interp.engine.screen import leading, screen
from interp.engine.shards import split
from interp.engine.variants import Steps, Target, Z, bind, in_running_order, require_donors
from interp.errors import InterpError
from interp.stats import Array

Method = Literal["exact", "gradient", "integrated", "screen"]
# A shard is the unit of progress and of resuming, so a sweep of thousands of variants is split along them too.
_VARIANTS_PER_SHARD = 512
_MANY_VARIANTS, _TOO_FEW_TO_SCREEN = 5000, 16


@dataclass(frozen=True)
class Swept:
    """What a sweep measured."""

    dataset: Dataset
    metrics: Sequence[Metric]
    values: Array  # of the baseline and then of each variant, [prompt, 1 + variant, metric]
    methods: np.ndarray  # which gave each variant's
    estimates: Array | None = None  # of a screen: the effects [prompt, variant, metric] that it went by
    reads_donors: bool = False

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each prompt, which says which are independent."""
        return self.dataset.paired_trials if self.reads_donors else self.dataset.trials

    def of(self, metric: Metric) -> np.ndarray:
        """[prompt, 1 + variant]. Accuracy is true or false."""
        values = self.values[..., list(self.metrics).index(metric)]
        return values > 0 if metric == ACCURACY else values

    @property
    def baseline(self) -> Array:
        """In the first metric, as are `effects` and `noise`."""
        return self.values[:, 0, 0]

    @property
    def effects(self) -> Array:
        """Each variant less the baseline, [prompt, variant]."""
        return self.metrics[0].as_changes(self.values[:, 1:, 0] - self.values[:, :1, 0])

    @property
    def noise(self) -> float:
        return self.metrics[0].noise(self.baseline)


def sweep(
    experiment: Experiment,
    dataset: Dataset,
    variants: Sequence[Variant] | Edges | Circuits,
    metrics: Sequence[Metric] = (MARGIN,),
    method: str = "exact",
    *,
    base: Sequence[Edit] = (),
    reference: Sequence[Prompt] | None = None,
    receivers: Receivers | None = None,
    leaders: Callable[[Array], Iterable[int]] | None = None,
) -> Swept:
    """Measure each variant on each prompt. Whatever cannot be done is refused before any of it is.

    Args:
        variants: Edits or lists of them, or else edges or circuits.
        base: Edits that come first in every variant, and that make the baseline.
        reference: What a `Mean` averages over if it names nothing, in place of the donors or the prompts.
        receivers: Let edits of z act only along their direct paths to these.
        leaders: For a screen: picks the variants that it starts by making exact, from its estimates.
    """
    require_method(metrics, method)
    require_room(len(dataset), len(variants), len(metrics))
    prompts, first, bound = prepare(experiment, dataset, variants, metrics, base, reference)
    edges = bound if isinstance(bound, Edges) else None
    contrast = partial(_contrast, len(dataset))
    edits = [] if isinstance(bound, Edges | Circuits) else [step.edit for steps in (first, *bound) for step in steps]
    reads_donors = isinstance(bound, Edges | Circuits) or any(type(edit) is Patch for edit in edits)
    swept = partial(Swept, dataset, metrics, reads_donors=reads_donors)
    experiment.draws.are_fixed |= any(each.function for each in metrics) or any(map(_goes_by_row, edits))
    experiment.draws.are_costly |= len(bound) > _MANY_VARIANTS

    def exact(some: Sequence[Steps]) -> Array:
        return contrast(_exact(experiment, prompts, some, first, metrics, receivers))

    if method == "exact" or (method == "screen" and len(bound) <= _TOO_FEW_TO_SCREEN):
        return swept(exact(bound), np.full(len(bound), "exact"))

    if method == "screen":  # the plain gradient ranks edges poorly
        kind = "gradient" if all(each.has_slope for each in metrics) and not edges else "integrated"
    else:
        kind = method
    work = partial(attribute, variants=edges.links if edges else bound, base=first, integrated=kind == "integrated")
    # Accuracy is ranked by log-probability.
    found = [
        experiment.rows(partial(work, metric=LOGPROB if each == ACCURACY else each), prompts, "gradients")
        for each in metrics
    ]
    values = torch.stack(found, dim=-1).numpy()
    values[:, 1:] += values[:, :1]
    values = contrast(values)
    if method != "screen":
        return swept(values, np.full(len(bound), kind))

    def together(groups: list[list[int]]) -> Array:
        def merged(group: list[int]) -> Steps:
            if edges and len(group) > 1:
                return edges.graph.circuit(edges.links[group], inside=False)
            return tuple(step for number in group for step in bound[number])

        measured = exact(list(map(merged, groups)))
        values[:, 0] = measured[:, 0]
        return measured[:, 1:] - measured[:, :1]

    estimates = values[:, 1:] - values[:, :1]
    effects = estimates * [each != ACCURACY for each in metrics]  # whose own slope is zero
    chosen = leaders(estimates) if leaders else np.concatenate([leading(each) for each in estimates.mean(0).T])
    noise = np.array([each.noise(values[:, 0, index]) for index, each in enumerate(metrics)])
    layers = [min((step.target.layer for step in bound[number]), default=0) for number in range(len(bound))]
    is_exact = screen(effects, chosen, [range(len(bound))] if edges else compatible(bound), together, noise, layers)
    values[:, 1:] = values[:, :1] + effects
    return swept(values, np.where(is_exact, "exact", kind), estimates)


def full_effects(experiment: Experiment, swept: Swept) -> Array:
    """For each pair, the change in the metric when the whole prompt becomes one that the target answers."""
    if swept.metrics[0].whole_text:
        require_donors(experiment.model, Target(Z, 0, None, ("all",)), swept.dataset, swept.metrics[0].name)
    ends = experiment.rows(partial(_both_ends, metric=swept.metrics[0]), swept.dataset.prompts, "full effects").numpy()
    return ends[:, 1] - ends[:, 0]


def require_method(metrics: Sequence[Metric], method: str) -> None:
    for metric in metrics:
        if (method == "gradient" and not metric.has_slope) or (method == "integrated" and metric == ACCURACY):
            others = "exact, or screen" if metric == ACCURACY else "exact, integrated, or screen"
            raise InterpError(f"{metric.name} has no slope for the method {method} to estimate. Use {others}.")


def require_room(n_prompts: int, n_variants: int, n_metrics: int = 1) -> None:
    if (count := n_prompts * n_variants * n_metrics) > limits.VALUES:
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
    """The prompts to run, the base and the variants, checked against each other and with all that they need."""
    model = experiment.model
    for metric in (each for each in metrics if each.whole_text):
        model.require_text(f"The metric {metric.name}")
        for prompt in (each for each in dataset if len(each.tokens) < 2 and metric.name == "loss"):
            raise InterpError(
                f"A loss needs at least two tokens, and row {prompt.row} has one. Lengthen it, or add bos."
            )
    if isinstance(variants, Edges | Circuits):
        require_donors(model, Target(Z, 0, None, ("all",)), dataset, "An edge")
        return list(map(with_differing, dataset)), (), variants

    (first,) = bind(model, [base], dataset) if base else [()]
    bound = bind(model, variants, dataset, first)
    for steps in (each for each in bound if not first and all(type(step.edit) is Restore for step in each)):
        raise InterpError(f"{steps[0].edit} has nothing to undo. Give a base, such as Noise, or use Patch with donors.")
    first, *bound = with_means(experiment, [first, *bound], dataset, reference)
    if any(type(step.edit) in (Noise, Apply) for steps in (first, *bound) for step in steps):
        dataset = dataset.seeded(experiment.options.seed)
    controls = [replace(each, donor=donor) for each, donor in zip(dataset, dataset.control_donors, strict=False)]
    return [*dataset, *controls], first, bound


def _goes_by_row(edit: Edit) -> bool:
    """Whether it may hold something for each of these prompts, and so for no others."""
    value = edit.value if isinstance(edit, Set | Add) else None
    return isinstance(edit, Apply) or (isinstance(value, Tensor) and value.ndim > 1 and len(value) > 1)


def _contrast(n_prompts: int, values: Array) -> Array:
    """Any further rows are the same prompts with their control donors, whose effects are taken off."""
    own, control = values[:n_prompts], values[n_prompts:]
    return own - (control - control[:, :1]) if len(control) else own


def _exact(
    experiment: Experiment,
    prompts: Sequence[Prompt],
    variants: Sequence[Steps],
    base: Steps,
    metrics: Sequence[Metric],
    receivers: Receivers | None,
) -> Array:
    variants = list(variants)
    by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row].tokens))  # only one length shares a batch
    parts = split(in_running_order(variants), _VARIANTS_PER_SHARD) or [[]]
    blocks = [(rows, numbers) for rows in split(by_length, experiment.shard_size) for numbers in parts]
    shards = [([prompts[row] for row in rows], [variants[each] for each in numbers]) for rows, numbers in blocks]
    work = partial(_score, metrics=metrics, base=base, receivers=receivers)
    values = np.empty((len(prompts), 1 + len(variants), len(metrics)))
    for (rows, numbers), scored in zip(
        blocks, experiment.map(work, shards, f"{len(variants):,} variants"), strict=True
    ):
        values[np.ix_(np.array(rows), np.add([-1, *numbers], 1))] = scored.numpy()
    return values


def _score(
    engine: Engine,
    shard: tuple[Sequence[Prompt], Sequence[Steps]],
    metrics: Sequence[Metric],
    base: Steps,
    receivers: Receivers | None,
) -> Tensor:
    prompts, variants = shard
    return scoring.score(
        engine, prompts, metrics, partial(engine.sweep, variants=variants, base=base, receivers=receivers)
    )


def _both_ends(engine: Engine, pairs: Sequence[Prompt], metric: Metric) -> Tensor:
    return scoring.score(engine, pairs, [metric], engine.with_counterfactuals)[..., 0]
