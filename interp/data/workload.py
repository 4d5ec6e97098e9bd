"""Keeping the prompts that choose heads apart from those that judge them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from interp.data.prompts import Prompt
from interp.errors import InterpError


@dataclass(frozen=True)
class Workload:
    """Prompts in two parts, so that heads are chosen on `discovery` and judged on `test`."""

    everything: list[Prompt]  # for measures that choose nothing, such as accuracy: the test prompts, or a whole file
    test: list[Prompt]
    discovery: list[Prompt]
    shots: int | None  # None for a file

    @classmethod
    def of_table(cls, prompts: list[Prompt], seed: int) -> "Workload":
        """A random half of the sets is for discovery. Which half does not depend on the order of the rows."""
        ordered = [prompts[row] for row in settled_order(prompts, seed)]
        sets = list(dict.fromkeys(prompt.cluster for prompt in ordered))
        chosen = set(sets[: len(sets) // 2])
        test = [each for each in prompts if each.cluster not in chosen]
        return cls(prompts, test, [each for each in ordered if each.cluster in chosen], None)

    def require_discovery(self) -> None:
        if not self.discovery:
            raise InterpError("Choosing heads needs at least two distinct prompts. Add prompts, or name the heads.")


def settled_order(prompts: Sequence[Prompt], seed: int) -> list[int]:
    """The prompts' indices in an order that the seed decides: as a task drew them, or else by a hash of each one."""

    def key(row: int) -> bytes:
        prompt = prompts[row]
        content = seed, getattr(prompt.tokens, "checksum", prompt.tokens), prompt.correct, prompt.wrong, prompt.rule
        return b"" if prompt.drawn else hashlib.sha256(repr(content).encode()).digest()

    return sorted(range(len(prompts)), key=key)
