"""Scoring: which sequences a metric must run, and how their readouts become one number for each prompt and variant."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol, cast

import torch
from torch import Tensor

from interp.data.prompts import Answers, Prompt
from interp.edits import At
from interp.engine import readouts
from interp.engine.core import Engine, Readout
from interp.engine.steps import Steps
from interp.engine.targets import Target
from interp.metrics import MARGIN, OF_TEXTS, Metric
from interp.models.text import Ids


class RunSequences(Protocol):
    """Runs sequences, in whatever variants, and gives their readout: [sequence, variant, ...]."""

    def __call__(
        self, prompts: Sequence[Prompt], readout: Readout, whole_text: bool, *, outcome: Target | None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Scorer:
    """How one metric is taken on some prompts."""

    sequences: Sequence[Prompt]  # what must be run: the prompts, and each with the start of any longer answer
    read: Readout  # gives [sequence, variant, width]
    width: int = 1
    combine: Callable[[Tensor], Tensor] = lambda raw: raw[..., 0]  # from what `read` gives to [prompt, variant]
    owners: Sequence[int] = ()  # the prompt that each sequence continues, unless they are the prompts
    whole_text: bool = False
    outcome: Target | None = None  # the activation that `read` takes in place of the last residual

    def can_share_a_run(self, other: "Scorer") -> bool:
        return self.outcome == other.outcome and self.sequences == other.sequences


def score(engine: Engine, prompts: Sequence[Prompt], metrics: Sequence[Metric], run: RunSequences) -> Tensor:
    """Return the metrics' values, [prompt, variant, metric]. Metrics that need the same sequences share one run."""
    scorers = scorers_of(engine, prompts, metrics)
    values: dict[int, Tensor] = {}
    for first, scorer in enumerate(scorers):
        if first in values:
            continue
        sharing = [number for number, other in enumerate(scorers) if scorer.can_share_a_run(other)]
        shared_values = _score_in_one_run([scorers[number] for number in sharing], run)
        values.update(zip(sharing, shared_values, strict=True))
    return torch.stack([values[number] for number in range(len(scorers))], dim=-1)


def _score_in_one_run(scorers: Sequence[Scorer], run: RunSequences) -> list[Tensor]:
    """Return the values [prompt, variant] of each of some scorers that have the same sequences."""
    whole_text = any(scorer.whole_text for scorer in scorers)
    by_readout = {scorer.read: scorer for scorer in scorers}  # a readout that two scorers share is taken once
    reads = []
    for read, scorer in by_readout.items():
        reads.append(read if scorer.whole_text == whole_text else readouts.at_final(read))
    first = scorers[0]
    joined = run(first.sequences, readouts.together(reads), whole_text, outcome=first.outcome).double()
    widths = [scorer.width for scorer in by_readout.values()]
    raw = dict(zip(by_readout, joined.split(widths, -1), strict=True))
    return [scorer.combine(raw[scorer.read]) for scorer in scorers]


def scorers_of(engine: Engine, prompts: Sequence[Prompt], metrics: Sequence[Metric]) -> list[Scorer]:
    """Return a scorer for each metric."""
    # One set of logits serves both metrics of a whole text.
    loss_and_kl = readouts.loss_and_kl(engine, prompts, with_kl=Metric("kl_text") in metrics)

    def scorer_of(metric: Metric) -> Scorer:
        if metric.function:
            return Scorer(prompts, readouts.of_function(engine, prompts, metric.function))
        if metric.activation:
            target = Target.of(cast(At, metric.activation.at), engine.model)
            direction = cast(Tensor | None, metric.activation.direction)
            return Scorer(prompts, readouts.of_activation(engine.model, prompts, target, direction), outcome=target)
        if metric.whole_text:
            column = OF_TEXTS.index(metric.name)
            return Scorer(prompts, loss_and_kl, width=2, combine=lambda raw: raw[..., column], whole_text=True)
        if metric.name == "kl":
            return Scorer(prompts, readouts.kl(engine))
        answers = [[getattr(prompt, side) for side in metric.reads] for prompt in prompts]
        if metric == MARGIN and all(map(_is_one_token, chain.from_iterable(answers))):
            return Scorer(prompts, readouts.margin(engine.model, prompts))
        return _of_answers(engine, prompts, answers, metric.name)

    return [scorer_of(metric) for metric in metrics]


def _is_one_token(alternatives: Answers) -> bool:
    return len(alternatives) == 1 and len(alternatives[0]) == 1


@dataclass(frozen=True)
class Objective:
    """A metric in a form that can be differentiated one batch of its sequences at a time."""

    scorer: Scorer
    _weights: Tensor | None  # [sequence, 1, width], where a prompt has several sequences

    @classmethod
    def of(cls, engine: Engine, prompts: Sequence[Prompt], metric: Metric, steps: Steps = ()) -> "Objective":
        """Make the objective for a run that has these steps."""
        (scorer,) = scorers_of(engine, prompts, [metric])
        if len(scorer.sequences) == len(prompts):
            return cls(scorer, None)
        # A longer answer's tokens are read in different batches. By the chain rule, each token's log-probability is
        # weighted by how much the metric depends on it in that run.
        raw = engine.sweep(scorer.sequences, scorer.read, base=steps).double().requires_grad_()
        with torch.enable_grad():
            (weights,) = torch.autograd.grad(scorer.combine(raw).sum(), raw)
        return cls(scorer, weights.to(engine.model.activation_dtype).to(engine.model.device))

    def __call__(self, raw: Tensor, indices: list[int]) -> Tensor:
        """Return a number whose gradient is that of the metric, summed over the sequences with these indices.

        `raw` is what the scorer read of those sequences, [sequence, 1, width].
        """
        rows = torch.tensor(indices, device=raw.device)
        if self._weights is not None:
            return (raw * self._weights[rows]).sum()
        of_all_sequences = raw.new_zeros(len(self.scorer.sequences), *raw.shape[1:]).index_copy(0, rows, raw)
        values = self.scorer.combine(of_all_sequences.cpu().double())
        return values[indices].sum()

    def by_prompt(self, slopes: Tensor) -> Tensor:
        """Add up the slopes [sequence, ...] of each prompt's sequences, which gives [prompt, ...]."""
        if self._weights is None:
            return slopes.double()
        owners = torch.tensor(self.scorer.owners)
        n_prompts = int(owners.max()) + 1
        totals = slopes.new_zeros(n_prompts, *slopes.shape[1:]).index_add(0, owners, slopes)
        return totals.double()


def top_token(engine: Engine) -> Readout:
    """Read the id of the top token, as a float."""
    return readouts.OfLogits(engine, lambda logits, *_: readouts.top_id(logits))


def predictions(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """Return the margin and the top token of each unedited run, [prompt, 2]. The answers must be single tokens."""
    readout = readouts.together([readouts.margin(engine.model, prompts), top_token(engine)])
    return engine.measure(prompts, readout)


def _of_answers(engine: Engine, prompts: Sequence[Prompt], answers: list[list[Answers]], metric_name: str) -> Scorer:
    """Return the scorer of a metric that reads answers, which may have several tokens and several alternatives.

    `answers` has, for each prompt, the alternatives of each side that the metric reads: correct, wrong, or both.

    An answer's log-probability is the sum over its tokens, each read after the prompt and the tokens before it.
    Accuracy goes the same way, with a token's probability taken as 1 if it is the top one and 0 if not.
    """
    tokens = _AnswerTokens(answers)
    next_ids = tokens.next_ids(engine.model.device)
    cells = tokens.cells()

    def read(logits: Tensor, sequences: Tensor, _: None) -> Tensor:
        if metric_name == "accuracy":
            top = readouts.top_id(logits)
            return top * 0 + (top == next_ids[sequences])  # the first term passes on a non-finite logit
        return logits.gather(1, next_ids[sequences]) - logits.logsumexp(-1, keepdim=True)

    def combine(raw: Tensor) -> Tensor:
        logprobs = raw.log() if metric_name == "accuracy" else raw
        logprobs = logprobs.transpose(0, 1).flatten(1)  # [variant, cell]
        certain_and_impossible = logprobs.new_tensor([0, -math.inf]).expand(len(logprobs), -1)
        logprobs = torch.cat([logprobs, certain_and_impossible], dim=1)
        of_answers = logprobs[:, cells].sum(-1)  # [variant, prompt, side, alternative]
        sides = of_answers.logsumexp(-1).permute(2, 1, 0)  # [side, prompt, variant]
        if metric_name in ("probability", "accuracy"):
            sides = sides.exp()
        return sides[0] - sides[1] if len(sides) == 2 else sides[0]

    sequences = [prompts[owner].continued(start) for owner, start in tokens.columns]
    owners = [owner for owner, _ in tokens.columns]
    readout = readouts.OfLogits(engine, read, winners=next_ids if metric_name == "accuracy" else None)
    return Scorer(sequences, readout, tokens.width, combine, owners)


class _AnswerTokens:
    """A table of the tokens that some answers need scored.

    It has a row for each sequence that must be run, which is a prompt followed by the start of an answer, and a column
    for each token that may come next. Its cells are numbered row by row. Two more cells follow them, for filling up:
    a token that is certain, and one that is impossible.
    """

    def __init__(self, answers: list[list[Answers]]) -> None:
        self._answers = answers
        # For each sequence, as its prompt's index and the answer's start: the column of each next token.
        self.columns: dict[tuple[int, Ids], dict[int, int]] = {}
        for owner, sides in enumerate(answers):
            for answer in chain.from_iterable(sides):
                for end, token in enumerate(answer):
                    columns = self.columns.setdefault((owner, answer[:end]), {})
                    columns.setdefault(token, len(columns))
        self.width = max(map(len, self.columns.values()))
        self._rows = {sequence: row for row, sequence in enumerate(self.columns)}
        self._certain = len(self.columns) * self.width
        self._impossible = self._certain + 1

    def next_ids(self, device: torch.device) -> Tensor:
        """Return the token in each cell, [sequence, column]. Unused cells hold token 0."""
        rows = [list(columns) + [0] * (self.width - len(columns)) for columns in self.columns.values()]
        return torch.tensor(rows, device=device)

    def cells(self) -> Tensor:
        """Return the cell of each token of each answer, [prompt, side, alternative, token].

        A short answer is filled up with the certain token, and a short list of alternatives with impossible answers.
        """
        every_side = list(chain.from_iterable(self._answers))
        n_alternatives = max(map(len, every_side))
        n_tokens = max(map(len, chain.from_iterable(every_side)))
        by_prompt = []
        for owner, sides in enumerate(self._answers):
            by_side = []
            for alternatives in sides:
                filled = list(alternatives) + [()] * (n_alternatives - len(alternatives))
                by_side.append([self._cells_of(owner, answer, n_tokens) for answer in filled])
            by_prompt.append(by_side)
        return torch.tensor(by_prompt)

    def _cells_of(self, owner: int, answer: Ids, n_tokens: int) -> list[int]:
        cells = []
        for end, token in enumerate(answer):
            sequence = owner, answer[:end]
            cells.append(self._rows[sequence] * self.width + self.columns[sequence][token])
        if not answer:
            cells.append(self._impossible)
        return cells + [self._certain] * (n_tokens - len(cells))
