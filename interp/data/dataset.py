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
    """A dataset holds prompts with their donors, answers and named positions. Each cluster is one piece of evidence."""

    prompts: Sequence[Prompt]
    shots: int | None = None
    stage: str = CUSTOM  # which kind of pair they are
    search: pd.DataFrame | None = None  # how many clusters were tried, to find pairs that the model gets right
    control_donors: Sequence[Prompt] = ()  # one a prompt, or none. A sweep subtracts the effect that these give
    carried: pd.DataFrame | None = None  # a table's further columns, as text
    draws: int | None = None  # of similar items. The prompts' clusters are dealt among them, and they are the evidence
    whole_size: int | None = None  # of the dataset that this is a `part` of

    def __post_init__(self) -> None:
        # Users' values and functions know a prompt by its row.
        if self.whole_size is not None:
            return
        numbered = [prompt if prompt.row == row else replace(prompt, row=row) for row, prompt in enumerate(self)]
        object.__setattr__(self, "prompts", numbered)

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, row: Any) -> Any:
        return self.prompts[row]

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self.prompts)

    @property
    def drawn(self) -> bool:
        """Say whether a task made the prompts, so that more can be drawn."""
        return self.prompts[0].drawn

    @property
    def clusters(self) -> NDArray[np.int64]:
        numbers = np.array([prompt.cluster for prompt in self])
        return numbers % self.draws if self.draws else numbers

    @property
    def trials(self) -> pd.DataFrame:
        """Give a table with a row for each prompt: its number, its cluster and its rule."""
        rules = [prompt.rule for prompt in self]
        rows = [prompt.row for prompt in self]
        return pd.DataFrame({"trial": rows, "set": self.clusters, "rule": rules})

    @property
    def paired_trials(self) -> pd.DataFrame:
        """Give the `trials` for effects that depend on the donor.

        If clusters share donors, the column `donor_set` numbers the donors as clusters too.
        """
        if self.drawn:
            return self.trials
        donors: list[object] = [pair.donor.tokens if pair.donor else pair.row for pair in self]
        clusters_served: dict[object, set[int]] = {}
        for donor, pair in zip(donors, self, strict=True):
            clusters_served.setdefault(donor, set()).add(pair.cluster)
        if all(len(clusters) == 1 for clusters in clusters_served.values()):
            return self.trials

        # A donor that is also a prompt has that prompt's cluster, and one that serves a single cluster belongs to it.
        cluster_of: dict[object, int] = {prompt.tokens: prompt.cluster for prompt in self}
        for new_cluster, (donor, clusters) in enumerate(clusters_served.items(), self.clusters.max() + 1):
            cluster_of.setdefault(donor, new_cluster if len(clusters) > 1 else min(clusters))
        return self.trials.assign(donor_set=[cluster_of[donor] for donor in donors])

    @property
    def reference(self) -> list[Prompt]:
        """List what a mean or a resample draws on: the donors, or the prompts where there are none."""
        return [prompt.donor or prompt for prompt in self]

    def with_prompts(self, prompts: Iterable[Prompt]) -> "Dataset":
        """Put other prompts in the same rows."""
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

    def where(self, mask: Mask) -> "Dataset":
        """Keep the rows at which the mask is true."""
        return self.take(np.flatnonzero(mask))

    def part(self, mask: Mask) -> "Dataset":
        """Keep the rows at which the mask is true, without numbering them again."""
        return replace(self, whole_size=self.whole_size or len(self)).where(mask)

    def toward_donor(self) -> "Dataset":
        """Exchange the answers, so that a metric rises as a patch moves the model to its target."""
        return self.with_prompts(replace(pair, correct=pair.wrong, wrong=pair.correct) for pair in self)

    def with_counterfactual_donors(self) -> "Dataset":
        """Make each donor the same query under the other rule. A task's usual donor under it keeps the answer."""
        return self.with_prompts(replace(pair, donor=pair.counterfactual or pair.donor) for pair in self)

    def seeded(self, seed: int) -> "Dataset":
        """Each prompt's own seed follows from its tokens, and not from its row. A repeat gets another."""
        repeats: Counter[object] = Counter()
        seeded = []
        for prompt in self:
            digest = _digest(seed, prompt.tokens, repeats[prompt.tokens])
            seeded.append(replace(prompt, seed=int.from_bytes(digest[:7])))
            repeats[prompt.tokens] += 1
        return self.with_prompts(seeded)

    def shuffled_clusters(self, seed: int) -> NDArray[np.int64]:
        """Give each prompt its cluster's place in a random order that follows from the contents, not from the rows."""
        contents: dict[int, list[str]] = {}
        for pair in self:
            donor_tokens = pair.donor.tokens if pair.donor else None
            contents.setdefault(pair.cluster, []).append(repr((pair.tokens, donor_tokens)))
        order = sorted(contents, key=lambda cluster: _digest(seed, sorted(contents[cluster])))
        place = {cluster: index for index, cluster in enumerate(order)}
        return np.array([place[pair.cluster] for pair in self])

    def settled_order(self, seed: int) -> list[int]:
        """List the rows in an order that the seed decides: as a task drew them, or else by `shuffled_clusters`."""
        if self.drawn:
            return list(range(len(self)))
        places = self.shuffled_clusters(seed)
        contents = [repr((pair.tokens, pair.donor, pair.correct, pair.wrong, pair.rule)) for pair in self]
        return sorted(range(len(self)), key=lambda row: (places[row], contents[row]))

    def describe(self, model: HookedModel) -> pd.DataFrame:
        """Write the prompts as a table that can be given back as data."""
        columns = {
            "prompt": [model.describe(prompt.tokens) for prompt in self],
            "donor": [model.describe(prompt.donor.tokens) if prompt.donor else "" for prompt in self],
            "correct": [describe_answers(model, prompt.correct) for prompt in self],
            "wrong": [describe_answers(model, prompt.wrong) for prompt in self],
        }
        filled = {name: texts for name, texts in columns.items() if any(texts)}
        return self.with_carried(self.trials.assign(**filled))

    def with_carried(self, rows: pd.DataFrame, labels: Collection[str] = ()) -> pd.DataFrame:
        """Add the user's further columns to a table that has a row for each prompt.

        A column whose name interp uses gains the prefix `data_`. `labels` are names that this table will gain later.
        """
        if self.carried is None:
            return rows
        reserved = {*rows, *labels, *_OF_ANY_RESULT}
        new_names: dict[str, str] = {}
        for name in reserved.intersection(self.carried):
            new_names[name] = f"data_{name}"
            while new_names[name] in self.carried:
                new_names[name] = f"data_{new_names[name]}"
        return rows.join(self.carried.rename(columns=new_names))


class Split(NamedTuple):
    """A split has prompts in two parts, so that a choice is made on `discovery` and judged on `test`."""

    discovery: Dataset
    test: Dataset
    is_test: Mask  # over the dataset that was split


def _digest(*contents: object) -> bytes:
    return hashlib.sha256(repr(contents).encode()).digest()
