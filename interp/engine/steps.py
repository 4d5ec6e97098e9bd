"""Edits that are bound to a model, and the order in which the variants that they make are run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from torch import Tensor

from interp.data.prompts import Prompt
from interp.edits import Edit, Patch, Restore
from interp.engine.targets import Target
from interp.models.model import HookedModel


@dataclass(frozen=True)
class OtherModel:
    """A patch reads its activations in this model, which is not the one that is edited."""

    model: HookedModel = field(compare=False)
    fingerprint: str

    @classmethod
    def of(cls, model: HookedModel) -> "OtherModel":
        fingerprint = model.quick_fingerprint()
        if model.is_hooked:  # no checksum covers what a hook does
            fingerprint += f" with the hooks of {id(model)}"
        return cls(model, fingerprint)


@dataclass(frozen=True)
class Source:
    """A source is the place, in an unedited run, of the activations that a step writes."""

    target: Target  # its units are None unless they differ from the step's
    prefers_donor: bool = True
    other: OtherModel | None = None

    def prompt_of(self, row: Prompt) -> Prompt:
        """Give the prompt that is run for a row of the data."""
        return (row.donor or row) if self.prefers_donor else row


@dataclass(frozen=True, eq=False, repr=False)
class Arrive(Edit):
    """A receiver takes what reaches it along the direct paths from its step's `senders`. It is not public."""


@dataclass(frozen=True)
class Step:
    """A step is one edit of a variant, with its place in the model."""

    target: Target
    edit: Edit
    draw: int = 0  # of a `Noise`: how many earlier ones of its variant it overlaps, whose numbers it must not repeat
    means: Mapping[object, Tensor] | None = None  # what a `Mean` writes, once that is known: see `means.py`
    elsewhere: Source | None = None  # of a `Patch` that reads another place or another model
    senders: "Steps" = ()  # of an `Arrive`: see `paths.py`

    @property
    def source(self) -> Source | None:
        """Where a `Patch` or a `Restore` reads. No other edit has a source."""
        if self.elsewhere or type(self.edit) not in (Patch, Restore):
            return self.elsewhere
        return Source(replace(self.target, units=None), prefers_donor=type(self.edit) is Patch)

    @property
    def entry(self) -> tuple[int, bool]:
        return self.target.layer, self.target.after_attention


Steps: TypeAlias = tuple[Step, ...]


def with_senders(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield the steps, and after each receiver of a path, the patches that are sent to it."""
    for step in steps:
        yield step
        yield from step.senders


def entry(steps: Steps) -> tuple[int, bool]:
    """Say where a variant first departs from the unedited run: a layer, and whether that is after its attention."""
    return min(step.entry for step in steps)


def prefix(steps: Steps) -> tuple[object, ...]:
    """Identify the edits that come before a variant's last point of entry. Variants that agree in it can share it."""
    last = max(step.entry for step in steps)
    earlier = [step for step in steps if step.entry < last]
    return tuple((step.target, step.edit.action, step.edit.share, step.senders) for step in earlier)


def in_running_order(variants: Sequence[Steps]) -> list[int]:
    """Sort the variants' numbers by entry, which keeps products large, and put those that begin alike together."""
    prefix_numbers: dict[object, int] = {}
    keys = []
    for steps in variants:
        prefix_number = prefix_numbers.setdefault(prefix(steps), len(prefix_numbers))
        keys.append((entry(steps), prefix_number))
    return sorted(range(len(variants)), key=keys.__getitem__)


@dataclass(frozen=True)
class Forks:
    """These variants are in the order in which they join a batch. A shared prefix is run once, as another variant.

    A variant with a parent joins as a copy of it, and keeps only its later steps. So in a sweep of pairs of heads, a
    pair is computed only from its later head on.
    """

    variants: list[Steps]
    parents: list[int | None]
    asked: list[int]  # where each of the original variants now is

    @classmethod
    def of(cls, variants: Sequence[Steps], share: bool = False) -> "Forks":
        prefixes = [prefix(steps) if share else () for steps in variants]
        counts = Counter(prefixes)
        to_run = list(variants)  # the shared prefixes are added after these
        parent_of_prefix: dict[object, int] = {}
        parents: dict[int, int] = {}
        for number, (steps, shared) in enumerate(zip(variants, prefixes, strict=True)):
            if not shared or counts[shared] == 1:
                continue
            last = max(step.entry for step in steps)
            if shared not in parent_of_prefix:
                parent_of_prefix[shared] = len(to_run)
                to_run.append(tuple(step for step in steps if step.entry < last))
            to_run[number] = tuple(step for step in steps if step.entry == last)
            parents[number] = parent_of_prefix[shared]

        order = sorted(range(len(to_run)), key=lambda number: entry(to_run[number]))
        place = {number: index for index, number in enumerate(order)}
        return cls(
            variants=[to_run[number] for number in order],
            parents=[place[parents[number]] if number in parents else None for number in order],
            asked=[place[number] for number in range(len(variants))],
        )
