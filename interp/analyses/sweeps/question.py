"""What a user asks of `interp.sweep` or `interp.fit`: variants, a base, metrics, and which answer is scored."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from interp.analyses.pairs import PAIRS_OR_PROMPTS, columns_for_target, donor_columns, pairs_or_prompts
from interp.analyses.sweeps.axes import Entry, Variants, count_variants, edits_of, first_variants, name_variants
from interp.analyses.sweeps.size import require_size
from interp.analyses.sweeps.tables import full_effects_if_any, sweep_tables
from interp.analyses.sweeps.wording import edit_of, sweep_setup
from interp.data.dataset import Dataset
from interp.edits import Edit, Patch, Variant, as_edits
from interp.engine.experiment import Experiment
from interp.engine.sweep import Swept
from interp.engine.variants import bind
from interp.errors import InterpError
from interp.metrics import Metric, MetricLike
from interp.models.loading.load import load
from interp.models.model import HookedModel
from interp.results.inputs import unrecordable_parts
from interp.results.session import as_list, name_of
from interp.results.tables import Tables

TABLES = {
    "sweep": "variant metric rule",
    "sweep_prompts": "variant metric trial",
    "sweep_variants": "variant",
    "sweep_data": "trial",
    "sweep_setup": "",
}
EXCLUDES = PAIRS_OR_PROMPTS | {"no stage": "pairs unfiltered same_query"}


@dataclass(frozen=True)
class Question:
    """A question holds the arguments that are the same for every model, parsed and checked."""

    entries: Sequence[Entry]
    base: Sequence[Edit]
    metrics: Sequence[Metric]
    stage: str | None
    same_query: bool
    toward_donor: bool

    @classmethod
    def of(
        cls,
        variants: Variants,
        axes: str | Sequence[str] | None,
        base: Variant | str | None,
        metrics: Sequence[Metric],
        stage: str | None,
        same_query: bool,
        toward_donor: bool,
    ) -> "Question":
        if same_query and stage == "retrieval":
            raise InterpError("same_query has no effect in the stage retrieval, whose donors ask another query.")
        base_edits = [] if base is None else as_edits(base)
        return cls(name_variants(variants, axes), base_edits, metrics, stage, same_query, toward_donor)

    @property
    def edits(self) -> list[Edit]:
        """The edits of the base and of every variant. A grid gives the one edit that it repeats."""
        return [*self.base, *map(edit_of, edits_of(self.entries))]

    @property
    def has_full_effect(self) -> bool:
        """Whether a donor can stand in for its prompt. As a patch's source, it may be another kind of text."""
        return not any(isinstance(edit, Patch) and edit.source is not None for edit in self.edits)

    def dataset(
        self,
        experiment: Experiment,
        shots: int,
        prompts: int,
        pairs: int,
        unfiltered: bool,
        runnable: Callable[[Sequence[Edit], Dataset], Sequence[Edit]] = lambda variant, _: variant,
    ) -> Dataset:
        """Give the prompts, with their donors. Before a slow search for pairs, the `runnable` variants are checked."""

        def check(dataset: Dataset) -> None:
            variants = first_variants(experiment.model, self.entries, dataset)
            bind(experiment.model, [*self.base, *(runnable(variant, dataset) for variant in variants)], dataset)

        uses = donor_columns(self.edits)
        needs = self._needed_columns()
        dataset = pairs_or_prompts(experiment, self.stage, shots, prompts, pairs, unfiltered, needs, check, uses)
        return dataset.with_counterfactual_donors() if self.same_query else dataset

    def _needed_columns(self) -> list[str]:
        """List the columns that a user's table must have, besides its prompts."""
        columns: list[str] = []
        for metric in self.metrics:
            columns += columns_for_target(metric) if self.toward_donor else metric.reads
        return list(dict.fromkeys(columns))

    def scored(self, dataset: Dataset) -> Dataset:
        """Give the same prompts, each with the answer that is scored as its correct one."""
        if not self.toward_donor:
            return dataset
        if dataset[0].donor is None:
            raise InterpError(
                "toward_donor needs donors. Name a stage, such as stage='induction', or give data with them."
            )
        return dataset.toward_donor()

    def require_size(self, model: HookedModel, dataset: Dataset) -> None:
        require_size(count_variants(model, self.entries, dataset), len(dataset), len(self.metrics))

    def tables(self, experiment: Experiment, swept: Swept, metric: Metric, names: pd.DataFrame) -> Tables:
        """Make the tables of one metric that a single pass gives. `names` describes the baseline and the variants."""
        full = full_effects_if_any(experiment, swept, metric) if self.has_full_effect else None
        return sweep_tables(experiment.model, swept, metric, names, full)

    def setup(self, model: HookedModel, dataset: Dataset) -> Tables:
        return sweep_setup(model, dataset, self.base, edits_of(self.entries), self.metrics, self.toward_donor)

    def other_models(self, options: Mapping[str, Any]) -> dict[str, str]:
        """Give a checksum of each model that a patch reads, so that a saved run never stands for other weights."""
        if not options.get("out"):
            return {}
        sources = dict.fromkeys(edit.model for edit in self.edits if isinstance(edit, Patch))
        checksums = {}
        for number, source in enumerate(filter(None, sources), 1):
            model = source if isinstance(source, HookedModel) else load(source, device="cpu")
            # No checksum covers a user's hook, so such a model must equal no other.
            checksum = uuid.uuid4().hex if unrecordable_parts(model) else model.fingerprint()
            checksums[f"the weights of {name_of(source)}, which is source {number}"] = checksum
        return checksums


def parse_metrics(
    argument: MetricLike | Sequence[MetricLike], parse: Callable[[Any], Metric] = Metric.of
) -> list[Metric]:
    is_one = callable(argument) or isinstance(argument, Mapping)
    metrics = list(map(parse, [argument] if is_one else as_list(argument)))
    if not metrics or len(set(metrics)) < len(metrics):
        raise InterpError("metric must name one or more metrics, each once.")
    names = [metric.name for metric in metrics]
    for index, metric in enumerate(metrics):
        if names.count(metric.name) > 1:  # functions may share a name, and activations do
            metrics[index] = replace(metric, name=f"{metric.name} {index + 1}")
    return metrics
