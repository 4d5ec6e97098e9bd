"""The labelled rows that a probe is trained or tested on, with their clusters, folds and shuffled control."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from interp.analyses.harvests.store import Harvest
from interp.analyses.readouts.labels import LabelColumn, Labels
from interp.analyses.readouts.ridge import FOLDS, Indices
from interp.data.columns import ANSWERS, Renaming, columns_to_read
from interp.data.dataset import Dataset, Mask
from interp.data.holdout import ClusterOrder
from interp.data.prompts import POOLED, Prompt
from interp.data.tables import AnyTable
from interp.engine.experiment import Experiment
from interp.engine.targets import Target
from interp.errors import InterpError
from interp.io.rows import column_name
from interp.models.model import HookedModel


@dataclass(frozen=True)
class Rows:
    """A table's prompts, with their labels as they were written, and any store that holds their activations."""

    dataset: Dataset
    column: LabelColumn
    store: Harvest | None = None

    @classmethod
    def of_task(cls, experiment: Experiment, shots: int, prompts: int) -> "Rows":
        """Draw the task's prompts, and label each with its rule."""
        dataset = experiment.dataset(shots, prompts)
        rules = [prompt.rule for prompt in dataset]
        places = [f"Prompt {prompt.row}" for prompt in dataset]
        return cls(_pooled(dataset), LabelColumn("rule", rules, places, sets=[""] * len(rules)))

    @classmethod
    def read(cls, experiment: Experiment, table: AnyTable | Harvest, label: str) -> "Rows":
        store = None
        if isinstance(table, Harvest):
            store = table
            store.require_model(experiment.model, experiment.options.bos)
            experiment = replace(experiment, options=experiment.options.model_copy(update={"bos": store.bos}))
            table = _table_of(store)
        column = LabelColumn.read(table, experiment.columns, label)
        columns = _not_as_answers(experiment.columns, column.name)
        dataset = replace(experiment, table=table, columns=columns).dataset(shots=0, prompts=0)
        return cls(_pooled(dataset) if column.name == "rule" else dataset, column, store)


def _pooled(dataset: Dataset) -> Dataset:
    """Drop the rules where they are the labels, since one class alone has no accuracy to speak of."""
    return dataset.with_prompts(replace(prompt, rule=POOLED) for prompt in dataset)


def _table_of(store: Harvest) -> pd.DataFrame:
    """Give a store's documents as a table of prompts, each as it was harvested."""
    table = store.table.rename(columns=column_name)
    text = next((name for name in ("text", "prompt") if name in table), None)
    if text is None:
        raise InterpError(
            f"The harvest in {store.folder} is of text files, which have no labels. Harvest a table that has the "
            "columns text and label."
        )
    return table.assign(prompt=table[text], verbatim="yes")


def _not_as_answers(renaming: Renaming | None, label: str) -> Renaming | None:
    """Keep a column of labels that is named like one of answers, such as `target`, from being read as tokens."""
    columns = columns_to_read((), renaming)
    meaning = columns.named(label)
    return {meaning: "", **columns.mapping} if meaning in ANSWERS else renaming


@dataclass(frozen=True)
class Examples:
    """Rows with their labels. Rows that are not independent have been joined into clusters."""

    dataset: Dataset
    labels: Labels
    ties: list[list[Hashable]]  # for each row, what it may have in common with another: its set, or what the model saw

    @classmethod
    def of(cls, rows: Rows, labels: Labels, model: HookedModel, targets: Sequence[Target]) -> "Examples":
        is_causal = model.reads_text and model.cfg.causal
        ties = []
        for prompt, name_of_set in zip(rows.dataset, rows.column.sets, strict=True):
            of_row: list[Hashable] = [_input_at(target, prompt) for target in targets] if is_causal else []
            of_row.append(("prompt", prompt.tokens))
            if name_of_set:
                of_row.append(("set", name_of_set))
            ties.append(of_row)
        return cls(_with_ties_joined(rows.dataset, ties), labels, ties)

    def folds(self, seed: int) -> Indices:
        """Give each row its fold. Clusters are dealt in order of their labels, so the folds have like labels.

        Otherwise a fold that has more of one class would be predicted from rows that have less, and score below chance.
        """
        places = ClusterOrder.shuffled(self.dataset, seed).places
        mean_labels = np.bincount(places, self.labels.values) / np.bincount(places)
        ranks = np.argsort(mean_labels, kind="stable").argsort()
        masks = ClusterOrder(ranks[places]).folds(FOLDS)
        return np.argmax(masks, axis=0)

    def folds_of_ties(self, training: "Examples", training_folds: Indices) -> Mask:
        """Mark for each of these test rows the folds of `training` that it is tied to, [row, fold]."""
        fold_of_tie = {}
        for ties, fold in zip(training.ties, training_folds, strict=True):
            fold_of_tie.update(dict.fromkeys(ties, fold))
        is_tied = np.zeros((len(self.ties), FOLDS), dtype=bool)
        for row, ties in enumerate(self.ties):
            is_tied[row, [fold_of_tie[tie] for tie in ties if tie in fold_of_tie]] = True
        if (is_tied.sum(1) > FOLDS - 2).any():
            raise InterpError(
                f"Row {is_tied.sum(1).argmax()} of the test shares its set or its tokens with rows of most folds of "
                "the training table, so no probe could be fitted without them. Probe fewer places at once."
            )
        return is_tied

    def shuffled(self, folds: Indices, seed: int) -> Labels:
        """Shuffle the labels among the rows of each fold, in a way that does not depend on the order of the table."""
        rng = np.random.default_rng(seed)
        order = np.array(self.dataset.settled_order(seed))
        values = self.labels.values.copy()
        for fold in np.unique(folds):
            rows = order[folds[order] == fold]
            values[rows] = values[rng.permutation(rows)]
        return replace(self.labels, values=values)


def _input_at(target: Target, prompt: Prompt) -> Hashable:
    """Identify all that a causal model's activations at the target depend on."""
    last = max(prompt.resolve(target.positions))
    return "tokens up to", prompt.ids[: last + 1]


def _with_ties_joined(dataset: Dataset, ties: Sequence[Sequence[Hashable]]) -> Dataset:
    """Join the clusters that have a tie in common, and number them in the order in which they first appear."""
    clusters = dataset.clusters.tolist()
    joined = DisjointSet(clusters)
    first_with_tie: dict[Hashable, int] = {}
    for cluster, of_row in zip(clusters, ties, strict=True):
        for tie in of_row:
            joined.merge(cluster, first_with_tie.setdefault(tie, cluster))
    numbers, _ = pd.factorize(np.array([joined[cluster] for cluster in clusters]))
    pairs = zip(dataset, numbers.tolist(), strict=True)
    return dataset.with_prompts(replace(prompt, cluster=number) for prompt, number in pairs)
