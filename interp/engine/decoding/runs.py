"""What is decoded: prompts, variants, and the runs that they make."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from interp.data.prompts import Positions, Prompt
from interp.engine.steps import Step, Steps
from interp.models.text import Ids


class Run(NamedTuple):
    """A run is one text: a prompt's continuation under one variant. The first two fields are indices into a `Job`."""

    prompt: int
    variant: int
    sample: int


@dataclass(frozen=True)
class Job:
    """A job has the prompts and the variants that its runs refer to."""

    prompts: Sequence[Prompt]
    n_steps: int  # the most tokens that a run adds
    variants: Sequence[Steps] = ((),)
    base: Steps = ()  # comes first in every variant

    def steps(self, variant: int) -> Steps:
        return self.base + self.variants[variant]

    def steps_in_prompt(self, variant: int) -> Steps:
        return tuple(step for step in self.steps(variant) if not _is_only_continuation(step.target.positions))

    def steps_in_continuation(self, variant: int) -> Steps:
        return tuple(step for step in self.steps(variant) if covers_continuation(step.target.positions))

    def all_steps(self, runs: Sequence[Run]) -> Iterator[Step]:
        for variant in dict.fromkeys(run.variant for run in runs):
            yield from self.steps(variant)


class Decoder(Protocol):
    """A decoder holds one batch of runs. Its outputs are last residuals [row, d_model], in the order of `runs`."""

    runs: list[Run]  # those that have not ended

    def start(self) -> Tensor:
        """Run the prompts, and return the output at their last tokens."""

    def advance(self, continuations: Mapping[Run, Ids]) -> Tensor:
        """Go on with only these runs, each of which has gained one token, and return the output at that token."""


def covers_continuation(positions: Positions) -> bool:
    return any(str(place).casefold() in ("all", "continuation") for place in positions)


def _is_only_continuation(positions: Positions) -> bool:
    return all(str(place).casefold() == "continuation" for place in positions)
