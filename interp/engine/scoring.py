"""Scoring: from the last residual to one number for each prompt and variant. Only what a metric needs is unembedded."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine.core import Engine, Readout
from interp.errors import InterpError
from interp.metrics import MARGIN, OF_TEXTS, Metric
from interp.models.model import HookedModel
from interp.models.text import Ids

# Runs sequences, in whatever variants, and gives their readout: [sequence, variant, ...]. The flag is `whole_text`.
Runner = Callable[[Sequence[Prompt], Readout, bool], Tensor]

_LOGITS_AT_ONCE = 2**24
_BYTES_A_LOGIT = 128  # KL holds several arrays of logits at once, and all of them get a part of the budget


@dataclass(frozen=True)
class Scorer:
    """How one metric is taken on some prompts."""

    sequences: Sequence[Prompt]  # what must be run: the prompts, and each with the start of any longer answer
    read: Readout  # gives [sequence, variant, width]
    width: int = 1
    combine: Callable[[Tensor], Tensor] = lambda raw: raw[..., 0]  # from that to [prompt, variant]
    owners: Sequence[int] = ()  # the prompt that each sequence continues, unless they are the prompts
    whole_text: bool = False


def score(engine: Engine, prompts: Sequence[Prompt], metrics: Sequence[Metric], run: Runner) -> Tensor:
    """[prompt, variant, metric]. Metrics that need the same sequences share one run."""
    scorers = scorers_of(engine, prompts, metrics)
    values: dict[int, Tensor] = {}
    for number, first in enumerate(scorers):
        if number not in values:
            sharing = {index: each for index, each in enumerate(scorers) if each.sequences == first.sequences}
            whole_text = any(each.whole_text for each in sharing.values())
            distinct = {s.read: s for s in sharing.values()}
            reads = [read if each.whole_text == whole_text else _at_final(read) for read, each in distinct.items()]
            parts = (
                run(first.sequences, _together(reads), whole_text)
                .double()
                .split([s.width for s in distinct.values()], -1)
            )
            raw = dict(zip(distinct, parts, strict=True))
            values |= {index: each.combine(raw[each.read]) for index, each in sharing.items()}
    return torch.stack([values[number] for number in range(len(scorers))], dim=-1)


def scorers_of(engine: Engine, prompts: Sequence[Prompt], metrics: Sequence[Metric]) -> list[Scorer]:
    of_text = _of_text(engine, prompts, with_kl=Metric("kl_text") in metrics)  # one set of logits serves both

    def scorer(metric: Metric) -> Scorer:
        if metric.function:
            return Scorer(prompts, _of_function(engine, prompts, metric.function))
        if metric.whole_text:
            return Scorer(prompts, of_text, 2, lambda raw: raw[..., OF_TEXTS.index(metric.name)], whole_text=True)
        if metric.name == "kl":
            return Scorer(prompts, _OfLogits(engine, lambda logits, _, before: _kl(logits, before), True))
        answers = [[getattr(prompt, column) for column in metric.reads] for prompt in prompts]
        if metric == MARGIN and all(len(side) == len(side[0]) == 1 for sides in answers for side in sides):
            return Scorer(prompts, _margin(engine.model, prompts))
        return _of_answers(engine, prompts, answers, metric.name)

    return list(map(scorer, metrics))


@dataclass(frozen=True)
class Objective:
    """A metric in a form that can be differentiated one batch of its sequences at a time."""

    scorer: Scorer
    _weights: Tensor | None

    @classmethod
    def of(cls, engine: Engine, prompts: Sequence[Prompt], metric: Metric) -> "Objective":
        (scorer,) = scorers_of(engine, prompts, [metric])
        if len(scorer.sequences) == len(prompts):
            return cls(scorer, None)
        # A longer answer's tokens are read in different batches. By the chain rule, each token's log-probability is
        # weighted by how much the metric depends on it in the unedited run.
        raw = engine.sweep(scorer.sequences, scorer.read).double().requires_grad_()
        with torch.enable_grad():
            weights = torch.autograd.grad(scorer.combine(raw).sum(), raw)[0]
        return cls(scorer, weights.to(engine.model.activation_dtype).to(engine.model.device))

    def __call__(self, raw: Tensor, indices: list[int]) -> Tensor:
        """A number whose gradient is that of these sequences' metrics, from what the scorer read of them."""
        at = torch.tensor(indices, device=raw.device)
        if self._weights is not None:
            return (raw * self._weights[at]).sum()
        everyone = raw.new_zeros(len(self.scorer.sequences), *raw.shape[1:]).index_copy(0, at, raw)
        return self.scorer.combine(everyone.cpu().double())[indices].sum()

    def by_prompt(self, slopes: Tensor) -> Tensor:
        """Add up what was found for each prompt's sequences."""
        if self._weights is None:
            return slopes.double()
        owners = torch.tensor(self.scorer.owners)
        return slopes.new_zeros(int(owners.max()) + 1, *slopes.shape[1:]).index_add(0, owners, slopes).double()


def top_token(engine: Engine) -> Readout:
    """As a float, which holds every id below 2**24 exactly."""
    return _OfLogits(engine, lambda logits, *_: _top(logits))


def predictions(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """The margin and the top token of each unedited run, [prompt, 2]. The answers are single tokens."""
    return engine.measure(prompts, _together([_margin(engine.model, prompts), top_token(engine)]))


def _margin(model: HookedModel, prompts: Sequence[Prompt]) -> Readout:
    """Between two single tokens it is a difference of logits, which needs none of the others."""
    ids = torch.tensor([(prompt.correct_id, prompt.wrong_id) for prompt in prompts], device=model.device)
    return lambda residual, _, at: model.read_margin(residual, *ids[at].T)[..., None]


def _of_answers(engine: Engine, prompts: Sequence[Prompt], answers: list[list[tuple[Ids, ...]]], name: str) -> Scorer:
    """An answer's log-probability is the sum over its tokens, each read after the prompt and the tokens before it.

    Accuracy goes the same way, with a token's probability taken as 1 if it is the top one and 0 if not.
    """
    wanted: dict[tuple[int, Ids], dict[int, int]] = {}  # for a prompt and an answer's start: the next tokens, numbered
    for owner, sides in enumerate(answers):
        for answer in (answer for side in sides for answer in side):
            for end, token in enumerate(answer):
                tokens = wanted.setdefault((owner, answer[:end]), {})
                tokens.setdefault(token, len(tokens))
    width, numbers = max(map(len, wanted.values())), {key: number for number, key in enumerate(wanted)}
    ids = torch.tensor([[*each, *[0] * (width - len(each))] for each in wanted.values()], device=engine.model.device)

    # Where each token's score will be. Short answers are filled up with a certain token, and short lists with an
    # impossible answer.
    certain, impossible = len(wanted) * width, len(wanted) * width + 1
    every_side = [side for sides in answers for side in sides]
    most, longest = max(map(len, every_side)), max(len(answer) for side in every_side for answer in side)

    def cells(owner: int, answer: Ids) -> list[int]:
        own = [
            numbers[owner, answer[:end]] * width + wanted[owner, answer[:end]][each] for end, each in enumerate(answer)
        ]
        return [*(own or [impossible]), *[certain] * longest][:longest]

    index = torch.tensor(
        [
            [[cells(owner, answer) for answer in (*side, *[()] * (most - len(side)))] for side in sides]
            for owner, sides in enumerate(answers)
        ]
    )

    def read(logits: Tensor, at: Tensor, _: None) -> Tensor:
        if name == "accuracy":
            return (top := _top(logits)) * 0 + (top == ids[at])
        return logits.gather(1, ids[at]) - logits.logsumexp(-1, keepdim=True)

    def combine(raw: Tensor) -> Tensor:
        scores = (raw.log() if name == "accuracy" else raw).transpose(0, 1).flatten(1)
        padded = torch.cat([scores, scores.new_tensor([0, -math.inf]).expand(len(scores), -1)], dim=1)
        sides = padded[:, index].sum(-1).logsumexp(-1).permute(2, 1, 0)  # log P, [side, prompt, variant]
        sides = sides.exp() if name in ("probability", "accuracy") else sides
        return sides[0] - sides[1] if len(sides) == 2 else sides[0]

    sequences = [prompts[owner].continued(start) for owner, start in wanted]
    return Scorer(sequences, _OfLogits(engine, read), width, combine, [owner for owner, _ in wanted])


def _kl(logits: Tensor, before: Tensor) -> Tensor:
    """KL(baseline ‖ variant), from the baseline's log-probabilities. Rounding can take it just below zero."""
    return (before.exp() * (before - logits.log_softmax(-1))).sum(-1, keepdim=True).clamp(min=0)


def _of_text(engine: Engine, prompts: Sequence[Prompt], with_kl: bool) -> Readout:
    """The loss and KL, each a mean over a prompt's positions. The last position has no next token, and so no loss."""

    def read(residual: Tensor, baseline: Tensor, at: Tensor) -> Tensor:
        following = torch.tensor([prompts[each].ids for each in at.tolist()], device=residual.device).roll(-1, 1)

        def of_position(logits: Tensor, lines: Tensor, before: Tensor) -> Tensor:
            loss = logits.logsumexp(-1, keepdim=True) - logits.gather(1, following.flatten()[lines, None])
            return torch.cat([loss, _kl(logits, before) if with_kl else 0 * loss], dim=1)

        lines = residual.transpose(1, 2).flatten(0, 1), baseline.flatten(0, 1)
        both = _OfLogits(engine, of_position, with_kl)(*lines, torch.arange(following.numel(), device=at.device))
        loss, kl = both.unflatten(0, following.shape).unbind(-1)
        return torch.stack([loss[:, :-1].sum(1) / max(1, loss.shape[1] - 1), kl.mean(1)], dim=-1)

    return read


def _at_final(read: Readout) -> Readout:
    return lambda residual, baseline, at: read(residual[:, :, -1], baseline[:, -1], at)


def _of_function(engine: Engine, prompts: Sequence[Prompt], function: Callable[[Tensor, Tensor], Tensor]) -> Readout:
    rows = torch.tensor([prompt.row for prompt in prompts])

    def read(logits: Tensor, at: Tensor, _: None) -> Tensor:
        values = function(logits.clone(), rows[at.cpu()])
        if getattr(values, "shape", None) != (len(logits),):
            found = f"the shape {list(values.shape)}" if hasattr(values, "shape") else type(values).__name__
            raise InterpError(
                f"The metric returned {found} for logits of the shape {list(logits.shape)}. "
                "It must return one number for each row of them."
            )
        if logits.requires_grad and not getattr(values, "requires_grad", False):
            raise InterpError("The metric has no gradient, so it needs the method exact.")
        return torch.as_tensor(values).to(logits.dtype).to(logits.device)[:, None]

    return _OfLogits(engine, read)


@dataclass(frozen=True, eq=False)
class _OfLogits:
    """A readout that needs every logit. Few lines' logits exist at a time.

    `read` takes logits [n, vocab], each line's prompt [n] and, if it is `against_baseline`, the log-probabilities of
    each line's baseline. It gives [n, width].
    """

    engine: Engine
    read: Callable[[Tensor, Tensor, Any], Tensor]
    against_baseline: bool = False

    def __call__(self, residual: Tensor, baseline: Tensor, at: Tensor) -> Tensor:
        model, lines, parts = self.engine.model, residual.flatten(0, 1), []
        owners = torch.arange(len(residual), device=at.device).repeat_interleave(residual.shape[1])
        count = -(-len(lines) // _rows_at_once(self.engine))
        for some, own in zip(lines.tensor_split(count), owners.tensor_split(count), strict=True):
            before = None
            if self.against_baseline:
                distinct, index = own.unique_consecutive(return_inverse=True)
                before = model.read_logits(baseline[distinct]).log_softmax(-1)[index]
            parts.append(self.read(model.read_logits(some), at[own], before))
        return torch.cat(parts).unflatten(0, residual.shape[:2])


def _together(readouts: Sequence[Readout]) -> Readout:
    """Neighbours that need the logits share them, since making those can cost as much as the layers do."""
    joined: list[Readout] = []
    for shares, group in itertools.groupby(readouts, lambda each: isinstance(each, _OfLogits)):
        own = cast(list[_OfLogits], list(group))
        if shares and len(own) > 1:
            against = any(each.against_baseline for each in own)
            own = [_OfLogits(own[0].engine, _side_by_side([each.read for each in own]), against)]
        joined += own
    return _side_by_side(joined)


def _side_by_side(functions: Sequence[Callable[..., Tensor]]) -> Callable[..., Tensor]:
    return lambda *given: torch.cat([each(*given) for each in functions], dim=-1)


def _top(logits: Tensor) -> Tensor:
    largest, top = logits.max(-1, keepdim=True)
    return top + 0 * largest  # a non-finite logit must not pass as an id


def _rows_at_once(engine: Engine) -> int:
    return max(1, min(_LOGITS_AT_ONCE, engine.budget // _BYTES_A_LOGIT) // engine.model.n_outputs)
