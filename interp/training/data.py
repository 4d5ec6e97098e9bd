"""Identity-rule sequences over a small made-up vocabulary."""

import itertools

import torch
from torch import Tensor

from interp.errors import InterpError
from interp.models.tokenizer import word_tokenizer
from interp.text import bos_id


class RuleData:
    def __init__(self, n_items: int) -> None:
        syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aiou"]
        words = ("".join(parts) for size in itertools.count(1) for parts in itertools.product(syllables, repeat=size))
        self.tokenizer = word_tokenizer([*itertools.islice(words, n_items), "^", "\n"])
        self.n_items = n_items

    def batch(self, shots: int, prompts: int, generator: torch.Generator, bos: bool = False) -> tuple[Tensor, Tensor]:
        """Completed prompts, ABA and ABB in turn, and the positions of every third item after the first."""
        lines = shots + 1
        if 2 * lines > self.n_items:
            raise InterpError(f"{shots} shots need {2 * lines} distinct items. Raise data.items from {self.n_items}.")
        items = torch.rand(prompts, self.n_items, generator=generator).argsort()[:, : 2 * lines]
        first, second = items.view(prompts, lines, 2).unbind(-1)
        third = torch.where(torch.arange(prompts)[:, None] % 2 == 0, first, second)
        separator, newline = torch.full_like(first, self.n_items), torch.full_like(first, self.n_items + 1)
        tokens = torch.stack([first, separator, second, separator, third, newline], dim=-1).flatten(1)
        if bos:
            tokens = torch.cat([torch.full((prompts, 1), bos_id(self.tokenizer)), tokens], dim=1)
        return tokens, 4 + bos + 6 * torch.arange(1, lines)
