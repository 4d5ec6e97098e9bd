"""What each step of decoding takes from the logits: the top token, a sample, or the loss of a token that is given."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.engine.decoding.runs import Run
from interp.models.text import Ids

_FLOAT32_RANGE = 1e-30, 1e30  # a temperature beyond it gives the same tokens


class Choice(Protocol):
    """A choice reads one number for each run at each step, and decides how the run goes on."""

    def read(self, logits: Tensor, runs: Sequence[Run], step: int) -> Tensor:
        """Return [run], from logits [run, vocab]."""

    def next_token(self, run: Run, step: int, number: float) -> int | None:
        """Return the token that is run next, given the number that was read, or None if the run has ended."""


@dataclass(frozen=True)
class Sampling:
    """This choice reads the id of a token. A prompt's random numbers are the same in every variant and every batch."""

    temperature: float  # 0 takes the top token
    end_tokens: frozenset[int]
    seeds: Sequence[int]  # of the job's prompts

    def read(self, logits: Tensor, runs: Sequence[Run], step: int) -> Tensor:
        # Choosing a block of the vocabulary first, and then a token in it, is faster and needs few random numbers.
        width = math.ceil(math.sqrt(logits.shape[1]))
        blocks = F.pad(logits, (0, width**2 - logits.shape[1]), value=-torch.inf).view(-1, width, width)
        largest_in_block = blocks.amax(-1)
        largest = largest_in_block.amax(-1)
        rows = torch.arange(len(runs), device=logits.device)
        if self.temperature:
            lowest, highest = _FLOAT32_RANGE
            weights = blocks.sub_(largest[:, None, None]).div_(min(max(self.temperature, lowest), highest)).exp_()
            for_blocks, for_tokens = self._waiting_times(runs, step, width).to(logits.dtype).to(logits.device)
            block = (weights.sum(-1) / for_blocks).argmax(-1)
            token = (weights[rows, block] / for_tokens).argmax(-1)
        else:
            block = largest_in_block.argmax(-1)
            token = blocks[rows, block].argmax(-1)
        return block * width + token + 0 * largest  # a non-finite logit must not pass as an id

    def _waiting_times(self, runs: Sequence[Run], step: int, width: int) -> Tensor:
        """Draw standard exponential numbers, [2, run, width].

        The largest of weight / time is a sample by the weights. With the same times, two variants that have similar
        weights nearly always take the same token, which one uniform number along the vocabulary would not give.
        """
        drawn: dict[tuple[int, int], np.ndarray] = {}
        for prompt, _, sample in runs:
            if (prompt, sample) not in drawn:
                stream = np.random.default_rng([self.seeds[prompt], sample, step])
                drawn[prompt, sample] = stream.standard_exponential((2, width))
        return torch.from_numpy(np.stack([drawn[run.prompt, run.sample] for run in runs], axis=1))

    def next_token(self, run: Run, step: int, number: float) -> int | None:
        return None if int(number) in self.end_tokens else int(number)


@dataclass(frozen=True)
class Dictation:
    """This choice follows texts that are given, and reads the loss of each of their tokens."""

    texts: Mapping[Run, Ids]

    def read(self, logits: Tensor, runs: Sequence[Run], step: int) -> Tensor:
        tokens = torch.tensor([self.texts[run][step] for run in runs], device=logits.device)
        return F.cross_entropy(logits, tokens, reduction="none")

    def next_token(self, run: Run, step: int, number: float) -> int | None:
        text = self.texts[run]
        return text[step] if step + 1 < len(text) else None
