"""The prompts of a user's own experiment: their table or texts, the task's prompts, or a stage's pairs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.data.prompts import Prompt
from interp.data.tables import read_prompts
from interp.engine.experiment import Experiment
from interp.engine.pairs import PairChoice, find_pairs
from interp.engine.variants import Variant, bind
from interp.errors import InterpError
from interp.io.records import Table


@dataclass(frozen=True)
class DataChoice:
    data: Table | tuple[str, ...] | None
    pairs: PairChoice | None
    shots: int
    prompts: int

    @classmethod
    def of(
        cls,
        data: Table | Iterable[str] | None,
        stage: str | None,
        shots: int,
        prompts: int,
        pairs: int,
        unfiltered: bool,
    ) -> "DataChoice":
        if data is not None and stage is not None:
            raise InterpError("A stage chooses among the task's pairs. Give a stage or data, but not both.")
        if not isinstance(data, pd.DataFrame | str | os.PathLike | None):
            data = tuple(data) if isinstance(data, Iterable) and not isinstance(data, Mapping) else ()
            if not data or not all(isinstance(text, str) for text in data):
                raise InterpError("data must be a DataFrame, a file or a list of texts.")
        return cls(data, PairChoice(stage, shots, pairs, unfiltered) if stage else None, shots, prompts)

    def arguments(self) -> dict[str, Any]:
        """Those that decide the prompts, for a manifest."""
        if self.data is not None:
            return {"data": pd.DataFrame({"prompt": self.data}) if isinstance(self.data, tuple) else self.data}
        if self.pairs:
            return {name: getattr(self.pairs, name) for name in ("stage", "shots", "pairs", "unfiltered")}
        return {"shots": self.shots, "prompts": self.prompts}

    def prompts_for(
        self, experiment: Experiment, variants: Sequence[Variant], answers: Sequence[str], donors: bool
    ) -> list[Prompt]:
        """`answers` are the columns that must be there. With `donors`, a column of donors is read if there is one."""
        if isinstance(self.data, tuple):
            if answers:
                raise InterpError(
                    f"The metric needs the column {' and '.join(answers)}, and a list of texts has none. "
                    "Give a DataFrame, or use the metric kl."
                )
            return experiment.from_texts(self.data)
        if self.data is not None:
            return read_prompts(self.data, experiment.model, experiment.options.bos, answers, ["donor"] * donors)
        source = experiment.source(self.shots)
        if self.pairs and (choice := self.pairs.suited_to(experiment, stage_was_named=True)).pairs:
            # The search runs the model, so the variants are checked first, on as many pairs that were not searched.
            unsearched, _ = find_pairs([experiment], choice.stage, choice.shots, choice.pairs, filtered=False)
            bind(experiment.model, variants, unsearched)
            return find_pairs([experiment], choice.stage, choice.shots, choice.pairs, filtered=not choice.unfiltered)[0]
        return source.prompts(self.prompts)
