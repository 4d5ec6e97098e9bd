"""The keys and values that a batch keeps while it decodes, so that each step runs only one new token a row."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.models.nn.keys import Keys

_OF_HEADS = ("k", "v")  # as against a DAT's relation keys, which all its heads read


@dataclass(frozen=True)
class _Seats:
    """Each row has a seat in a table [prompt, seat], so that one product serves all the rows of a prompt."""

    n_prompts: int
    per_prompt: int
    of_row: Tensor | None  # [row], in the flattened table. None if the rows fill it in order

    @classmethod
    def of(cls, prompt_of_row: Sequence[int], n_prompts: int, device: torch.device) -> "_Seats":
        per_prompt = max(Counter(prompt_of_row).values())
        next_seats = [prompt * per_prompt for prompt in range(n_prompts)]
        seats = []
        for prompt in prompt_of_row:
            seats.append(next_seats[prompt])
            next_seats[prompt] += 1
        is_full = seats == list(range(n_prompts * per_prompt))
        return cls(n_prompts, per_prompt, None if is_full else torch.tensor(seats, device=device))

    def multiply(self, of_rows: Tensor, of_prompts: Tensor) -> Tensor:
        """Multiply each row's matrices [row, head, m, n] by its prompt's [prompt, head, n, p], to [row, head, m, p]."""
        seated = of_rows
        if self.of_row is not None:
            seated = of_rows.new_zeros(self.n_prompts * self.per_prompt, *of_rows.shape[1:])
            seated.index_copy_(0, self.of_row, of_rows)
        stacked = seated.unflatten(0, (self.n_prompts, -1)).transpose(1, 2).flatten(2, 3)
        products = (stacked @ of_prompts).unflatten(2, (self.per_prompt, -1)).transpose(1, 2).flatten(0, 1)
        return products if self.of_row is None else products.index_select(0, self.of_row)


@dataclass(frozen=True)
class KeptKeys(Keys):
    """These keys are those of a decoding step. Heads that share keys share one copy, and rows come in any order.

    `past` has a row for each prompt, and `later` and `segments` have one for each row of the batch.
    """

    seats: _Seats | None = None
    heads_per_key: int = 1

    def map(self, function: Callable[[Tensor], Tensor]) -> "KeptKeys":
        past = None if self.past is None else function(self.past)
        return KeptKeys(function(self.later), past, self.segments, self.seats, self.heads_per_key)

    def heads_before(self, head: int) -> Keys:
        return super().heads_before(head // self.heads_per_key)

    def heads_from(self, head: int) -> Keys:
        return super().heads_from(head // self.heads_per_key)

    def dot(self, queries: Tensor) -> Tensor:
        n_rows, n_queries, n_heads, width = queries.shape
        by_group = queries.transpose(1, 2).reshape(n_rows, self.later.shape[2], -1, width)
        scores = by_group @ self.later.permute(0, 2, 3, 1)
        if self.past is not None and self.seats is not None:
            with_past = self.seats.multiply(by_group, self.past.permute(0, 2, 3, 1))
            scores = torch.cat([with_past, scores], dim=-1)
        return scores.view(n_rows, n_heads, n_queries, -1)

    def mix(self, weights: Tensor) -> Tensor:
        n_rows, n_heads, n_queries, n_keys = weights.shape
        by_group = weights.reshape(n_rows, self.later.shape[2], -1, n_keys)
        mixed = by_group[..., self.n_past :] @ self.later.transpose(1, 2)
        if self.past is not None and self.seats is not None:
            mixed += self.seats.multiply(by_group[..., : self.n_past], self.past.transpose(1, 2))
        return mixed.view(n_rows, n_heads, n_queries, -1).transpose(1, 2)


class Kept:
    """What attention needs of every position so far, in every layer, for a batch of rows that continue some prompts.

    The prompts end together, so a shorter one has padding before it. The positions in which all the rows of a prompt
    agree are kept once, and the later ones for each row.

    Args:
        prompt_of_row: Which prompt each row continues, counted from 0.
        length: That of the longest prompt.
        n_shared: How many of those positions a prompt's rows share.
        n_new: How many tokens will be run after the prompts.
        heads_per_key: So many neighbouring heads have the same keys and values.
    """

    def __init__(
        self,
        prompt_of_row: Sequence[int],
        length: int,
        n_shared: int,
        n_new: int,
        heads_per_key: int,
        device: torch.device,
    ) -> None:
        self.length = length
        self._prompt_of_row = list(prompt_of_row)
        self._n_prompts = max(prompt_of_row) + 1
        self._n_shared = n_shared
        self._room = length - n_shared + n_new
        self._heads_per_key = heads_per_key
        self._device = device
        self._seats = _Seats.of(prompt_of_row, self._n_prompts, device)
        # Both are by layer and name, and hold [prompt or row, position, head, width].
        self._shared: dict[tuple[int, str], Tensor] = {}
        self._later: dict[tuple[int, str], Tensor] = {}

    def write(self, layer: int, state: Mapping[str, Tensor], prompts: Tensor, cells: Tensor) -> None:
        """Store one layer's state of the prompts' last positions, [prompt, variant, position, head, width].

        Args:
            prompts: [prompt]: which of the batch's prompts those are.
            cells: [3, row]: some rows of the batch, and the prompt and the variant in `state` that each takes.
        """
        n_later = self.length - self._n_shared
        for name, values in state.items():
            values = self._without_copies(name, values)
            if (layer, name) not in self._later:
                self._allocate(layer, name, values)
            n_for_shared = max(0, values.shape[2] - n_later)
            n_for_later = values.shape[2] - n_for_shared
            if n_for_shared:
                self._shared[layer, name][prompts, -n_for_shared:] = values[:, 0, :n_for_shared]
            if n_for_later:
                rows, of_prompt, of_variant = cells.to(values.device)
                later = values[of_prompt, of_variant, n_for_shared:]
                self._later[layer, name][rows, n_later - n_for_later : n_later] = later

    def extend(self, layer: int, state: Mapping[str, Tensor], segments: Tensor | None = None) -> dict[str, Keys]:
        """Add one layer's state of a new position, [row, 1, head, width], and return that of all positions.

        Once every layer has it, call `advance`.
        """
        latest = self.length - self._n_shared
        keys: dict[str, Keys] = {}
        for name, values in state.items():
            later = self._later[layer, name].narrow(1, 0, latest + 1)
            later.narrow(1, latest, 1).copy_(self._without_copies(name, values))
            keys[name] = KeptKeys(later, self._shared.get((layer, name)), segments, self._seats, self._heads_per_key)
        return keys

    def advance(self) -> None:
        self.length += 1

    def keep_rows(self, staying: Sequence[bool]) -> list[int]:
        """Drop the other rows, and return the former number of each row that is left.

        The last rows move into the gaps, so that no more is copied than was dropped.
        """
        n_left = sum(staying)
        gaps = [row for row in range(n_left) if not staying[row]]
        moved = [row for row in range(n_left, len(staying)) if staying[row]]
        if gaps:
            targets, sources = torch.tensor([gaps, moved])
            n_filled = self.length - self._n_shared
            for later in self._later.values():
                later[targets, :n_filled] = later[sources, :n_filled]
        self._later = {place: later[:n_left] for place, later in self._later.items()}
        order = list(range(n_left))
        for gap, row in zip(gaps, moved, strict=True):
            order[gap] = row
        self._prompt_of_row = [self._prompt_of_row[row] for row in order]
        self._seats = _Seats.of(self._prompt_of_row, self._n_prompts, self._device)
        return order

    def _without_copies(self, name: str, values: Tensor) -> Tensor:
        """Keep one head of each group in `values` [..., head, width]."""
        return values[..., :: self._heads_per_key, :] if name in _OF_HEADS else values

    def _allocate(self, layer: int, name: str, like: Tensor) -> None:
        later = _empty(name, len(self._prompt_of_row), self._room, like)
        later[:, : self.length - self._n_shared] = 0  # padding has no weight, but zero times NaN would be NaN
        self._later[layer, name] = later
        if self._n_shared:
            self._shared[layer, name] = _empty(name, self._n_prompts, self._n_shared, like).zero_()


def _empty(name: str, n_rows: int, n_positions: int, like: Tensor) -> Tensor:
    """Make a tensor [row, position, head, width] that lies in memory as attention reads it, and so is never copied."""
    n_heads, width = like.shape[-2:]
    if name in _OF_HEADS:
        return like.new_empty(n_rows, n_heads, n_positions, width).transpose(1, 2)
    return like.new_empty(n_rows, n_positions, n_heads, width)
