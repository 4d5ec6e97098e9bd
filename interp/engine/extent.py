"""What some steps need of a batch: the activations that they read, and the places that they touch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from interp.data.prompts import Positions
from interp.engine.changes import edits_only_its_keys
from interp.engine.edges import Circuit, Edge
from interp.engine.steps import Source, Step, with_senders
from interp.engine.targets import Target
from interp.models.model import HookedModel
from interp.models.nn.sites import Site


class Reads(NamedTuple):
    """What some steps read from unedited runs."""

    taken: list[Source]
    edges: set[type]  # `Edge`, `Circuit`, or for the slopes of all edges, `Edges`

    @classmethod
    def of(cls, model: HookedModel, steps: Iterable[Step]) -> "Reads":
        distinct: dict[object, Step] = {}  # steps that differ only in their units read the same
        for step in with_senders(steps):
            target = step.target
            distinct[type(step.edit), target.hook, target.layer, target.positions, target.keys, step.elsewhere] = step
        sources = (step.source for step in distinct.values())
        taken = list(dict.fromkeys(source for source in sources if source))
        return cls(taken, edges={type(step.edit) for step in distinct.values()} & {Edge, Circuit})

    @property
    def of_donors(self) -> bool:
        """Whether the donors must be run too, in the model that is edited."""
        return bool(self.edges) or any(source.prefers_donor and not source.other for source in self.taken)


@dataclass(frozen=True)
class Extent:
    """An extent lists the places that a run edits or reads, which decide what prompts can share a batch."""

    positions: Sequence[Positions]
    keys: Sequence[Positions] = ()  # those of which a batch's prompts must have equally many
    sites: frozenset[Site] = frozenset()  # all but those at which only named keys are used
    has_paths: bool = False

    @classmethod
    def of(cls, model: HookedModel, steps: Iterable[Step], read: Sequence[Target] = ()) -> "Extent":
        """Give the extent of a run that makes these steps, and reads the targets `read`."""
        steps = list(with_senders(steps))
        targets = [*(step.target for step in steps), *read]
        keys = [step.target.keys for step in steps if edits_only_its_keys(step)]
        keys += [target.keys for target in read if target.keys]
        one_of_each_site = {(target.hook, target.layer, target.keys): target for target in targets}
        sites = [target.site(model) for target in one_of_each_site.values() if not target.keys or "all" in target.keys]
        return cls(
            positions=list(dict.fromkeys(target.positions for target in targets)),
            keys=list(dict.fromkeys(keys)),
            sites=frozenset(sites),
            has_paths=any(step.senders for step in steps),
        )

    @property
    def counted(self) -> list[Positions]:
        """The positions and the keys. The prompts of a batch have equally many of each."""
        return [*self.positions, *self.keys]
