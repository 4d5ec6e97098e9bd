"""The prompts of one experiment, wherever they came from."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from interp.data.answers import describe_answers
from interp.data.prompts import Prompt
from interp.models.model import HookedModel

CUSTOM = "custom"  # the stage of a user's own pairs
Mask = NDArray[np.bool_]
# Columns that are added to finished tables, or by which the code that reads a table knows what it holds.
_OF_ANY_RESULT = "model stack step run entry trial pair set donor_set stage shots place same_rule_donor".split()


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Prompt]):
    """Prompts, each with its donor, answers, named positions and cluster. A cluster is one piece of evidence."""

    prompts: Sequence[Prompt]
    shots: int | None = None
    stage: str = CUSTOM  # which kind of pair they are
    search: pd.DataFrame | None = None  # how many clusters were tried, to find pairs that the model gets right
    control_donors: Sequence[Prompt] = ()  # one a prompt, or none. A sweep subtracts the effect that these give
    carried: pd.DataFrame | None = None  # a table's further columns, as text
    draws: int | None = None  # of similar items. The prompts' clusters are dealt among them, and they are the evidence

    def __post_init__(self) -> None:
        # Users' values and functions know a prompt by its row.
        numbered = [each if each.row == row else replace(each, row=row) for row, each in enumerate(self.prompts)]
        vars(self)["prompts"] = numbered

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, row: Any) -> Any:
        return self.prompts[row]

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self.prompts)

    @property
    def drawn(self) -> bool:
        """Whether a task made it, so that more prompts can be drawn."""
        return self.prompts[0].drawn

    @property
    def clusters(self) -> NDArray[np.int64]:
        numbers = np.array([prompt.cluster for prompt in self])
        return numbers % self.draws if self.draws else numbers

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each prompt: its number, its cluster and its rule."""
        return pd.DataFrame({"trial": range(len(self)), "set": self.clusters, "rule": [each.rule for each in self]})

    @property
    def paired_trials(self) -> pd.DataFrame:
        """For effects that depend on the donor. If clusters share donors, `donor_set` numbers those as clusters too."""
        served: dict[object, set[int]] = {}
        for pair in self if not self.drawn else ():
            served.setdefault(pair.donor.tokens if pair.donor else pair.row, set()).add(pair.cluster)
        if all(len(clusters) == 1 for clusters in served.values()):
            return self.trials
        numbers: dict[object, int] = {each.tokens: each.cluster for each in self}
        for number, (donor, clusters) in enumerate(served.items(), self.clusters.max() + 1):
            numbers.setdefault(donor, number if len(clusters) > 1 else min(clusters))
        return self.trials.assign(donor_set=[numbers[pair.donor.tokens if pair.donor else pair.row] for pair in self])

    @property
    def reference(self) -> list[Prompt]:
        """What a mean or a resample draws on: the donors, or the prompts where there are none."""
        return [prompt.donor or prompt for prompt in self]

    def with_prompts(self, prompts: Iterable[Prompt]) -> "Dataset":
        """The same rows, changed."""
        return replace(self, prompts=list(prompts))

    def take(self, rows: Iterable[int]) -> "Dataset":
        rows = list(rows)
        return replace(
            self,
            prompts=[self.prompts[row] for row in rows],
            search=None,
            control_donors=[self.control_donors[row] for row in rows] if self.control_donors else (),
            carried=None if self.carried is None else self.carried.iloc[rows].reset_index(drop=True),
        )

    def toward_donor(self) -> "Dataset":
        """With the answers exchanged, so that a metric rises as a patch moves the model to its target."""
        return self.with_prompts(replace(pair, correct=pair.wrong, wrong=pair.correct) for pair in self)

    def with_counterfactual_donors(self) -> "Dataset":
        """A task's donor under the other rule keeps the answer. Here it is the same query under that rule."""
        return self.with_prompts(replace(pair, donor=pair.counterfactual or pair.donor) for pair in self)

    def seeded(self, seed: int) -> "Dataset":
        """Each prompt's own seed follows from its tokens, and not from its row. A repeat gets another."""
        seen, seeds = Counter[object](), []
        for prompt in self:
            seeds.append(int.from_bytes(_digest(seed, prompt.tokens, seen[prompt.tokens])[:7]))
            seen[prompt.tokens] += 1
        return self.with_prompts(replace(prompt, seed=own) for prompt, own in zip(self, seeds, strict=True))

    def shuffled_clusters(self, seed: int) -> NDArray[np.int64]:
        """For each prompt, its cluster's place in a random order that follows from the contents, not from the rows."""
        contents: dict[int, list[str]] = {}
        for pair in self:
            contents.setdefault(pair.cluster, []).append(repr((pair.tokens, pair.donor and pair.donor.tokens)))
        order = sorted(contents, key=lambda cluster: _digest(seed, sorted(contents[cluster])))
        place = {cluster: index for index, cluster in enumerate(order)}
        return np.array([place[pair.cluster] for pair in self])

    def settled_order(self, seed: int) -> list[int]:
        """The rows in an order that the seed decides: as a task drew them, or else by `shuffled_clusters`."""
        if self.drawn:
            return list(range(len(self)))
        places = self.shuffled_clusters(seed)
        keys = [
            (place, repr((p.tokens, p.donor, p.correct, p.wrong, p.rule)))
            for place, p in zip(places, self, strict=True)
        ]
        return sorted(range(len(self)), key=keys.__getitem__)

    def halves(self, seed: int) -> "Split":
        """A random half of the clusters is for discovery. Which half does not depend on the order of the rows."""
        order, clusters = self.settled_order(seed), self.clusters
        in_order = pd.unique(clusters[order])
        is_test = ~np.isin(clusters, in_order[: len(in_order) // 2])
        return Split(self.take(row for row in order if not is_test[row]), self.take(np.flatnonzero(is_test)), is_test)

    def describe(self, model: HookedModel) -> pd.DataFrame:
        """As a table that can be given back as data."""
        columns = {
            "prompt": [model.describe(each.tokens) for each in self],
            "donor": [model.describe(each.donor.tokens) if each.donor else "" for each in self],
            **{name: [describe_answers(model, getattr(each, name)) for each in self] for name in ("correct", "wrong")},
        }
        return self.with_carried(
            self.trials.assign(**{name: values for name, values in columns.items() if any(values)})
        )

    def with_carried(self, rows: pd.DataFrame, labels: Collection[str] = ()) -> pd.DataFrame:
        """Add the user's further columns to a table that has a row for each prompt.

        A column whose name interp uses gains the prefix `data_`. `labels` are names that this table will gain later.
        """
        if self.carried is None:
            return rows
        ours = {*rows, *labels, *_OF_ANY_RESULT}
        new_names: dict[str, str] = {}
        for name in ours.intersection(self.carried):
            new_names[name] = f"data_{name}"
            while new_names[name] in self.carried:
                new_names[name] = f"data_{new_names[name]}"
        return rows.join(self.carried.rename(columns=new_names))


class Split(NamedTuple):
    """Prompts in two parts, so that a choice is made on `discovery` and judged on `test`."""

    discovery: Dataset
    test: Dataset
    is_test: Mask  # over the dataset that was split


def _digest(*contents: object) -> bytes:
    return hashlib.sha256(repr(contents).encode()).digest()
