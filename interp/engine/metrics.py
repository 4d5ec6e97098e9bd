"""Metrics: from the last residual to one number for each prompt and variant. Only what a metric needs is unembedded."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from interp.data.prompts import Prompt
from interp.engine.core import Engine, Readout
from interp.errors import InterpError
from interp.models import readout
from interp.models.model import HookedModel
from interp.models.text import Ids

MetricName = Literal["margin", "probability", "logprob", "accuracy", "kl"]
Metric: TypeAlias = MetricName | Callable[[Tensor, Tensor], Tensor]
# Runs sequences, in whatever variants, and gives their readout: [sequence, variant, ...].
Runner = Callable[[Sequence[Prompt], Readout], Tensor]

_READS = {"margin": ("correct", "wrong"), "probability": ("correct", "wrong"), "logprob": ("correct",)}
_READS |= {"accuracy": ("correct",), "kl": ()}
_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Measure:
    """A metric that has been checked: a name, or a user's function."""

    name: str
    function: Callable[[Tensor, Tensor], Tensor] | None = None

    @classmethod
    def of(cls, metric: Metric) -> "Measure":
        if callable(metric):
            return cls(f"function {getattr(metric, '__name__', type(metric).__name__)}", metric)
        if not isinstance(metric, str) or metric not in _READS:
            names = ", ".join(get_args(MetricName))
            raise InterpError(f"metric must be one of {names}, or a function of (logits, rows), not {metric!r}.")
        return cls(metric)

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns of answers that it needs."""
        return _READS.get(self.name, ())

    def noise(self, unedited: Tensor) -> float:
        """About how far float32 rounding can move it, given its values in the unedited runs."""
        if self.name in ("margin", "logprob"):
            return 1e-4
        return 1e-5 if self.name == "kl" else 1e-5 * float(unedited.abs().max())


MARGIN, ACCURACY, LOGPROB = Measure("margin"), Measure("accuracy"), Measure("logprob")


@dataclass(frozen=True)
class _Scorer:
    """How one measure is taken on some prompts."""

    sequences: Sequence[Prompt]  # what must be run: the prompts, and each with the start of any longer answer
    read: Readout  # gives [sequence, variant, width]
    width: int = 1
    combine: Callable[[Tensor], Tensor] | None = None  # from that to [prompt, variant], unless it is that already
    owners: Sequence[int] = ()  # the prompt that each sequence continues

    def finish(self, raw: Tensor) -> Tensor:
        return self.combine(raw.double()) if self.combine else raw[..., 0].double()


def score(model: HookedModel, prompts: Sequence[Prompt], measures: Sequence[Measure], run: Runner) -> Tensor:
    """[prompt, variant, measure]. Measures that need the same sequences share one run."""
    scorers = [_scorer(model, prompts, measure) for measure in measures]
    values: dict[int, Tensor] = {}
    for number, first in enumerate(scorers):
        if number not in values:
            sharing = {index: each for index, each in enumerate(scorers) if each.sequences == first.sequences}
            raw = run(first.sequences, _together([each.read for each in sharing.values()]))
            parts = raw.split([each.width for each in sharing.values()], dim=-1)
            values |= {index: each.finish(part) for (index, each), part in zip(sharing.items(), parts, strict=True)}
    return torch.stack([values[number] for number in range(len(scorers))], dim=-1)


def require_slope(measure: Measure, method: str) -> None:
    """KL is smallest at the unedited run, so its gradient there is zero. Accuracy is flat everywhere."""
    if (measure.name, method) in (("accuracy", "gradient"), ("accuracy", "integrated"), ("kl", "gradient")):
        raise InterpError(f"{measure.name} has no slope for the method {method} to estimate. Use exact, or screen.")


@dataclass(frozen=True)
class Objective:
    """A measure in a form that can be differentiated one batch at a time."""

    sequences: Sequence[Prompt]
    _scorer: _Scorer
    _weights: Tensor | None

    def __call__(self, residual: Tensor, unedited: Tensor, indices: list[int]) -> Tensor:
        """A number whose gradient is that of these sequences' measures, from their last residuals."""
        at = torch.tensor(indices, device=residual.device)
        raw = self._scorer.read(residual[:, None], unedited, at)
        if self._weights is not None:
            return (raw * self._weights[at]).sum()
        everyone = raw.new_zeros(len(self.sequences), *raw.shape[1:]).index_copy(0, at, raw)
        return self._scorer.finish(everyone.cpu())[indices].sum()

    def by_prompt(self, slopes: Tensor) -> Tensor:
        """Add up what was found for each prompt's sequences."""
        if self._weights is None:
            return slopes.double()
        owners = torch.tensor(self._scorer.owners)
        return slopes.new_zeros(int(owners.max()) + 1, *slopes.shape[1:]).index_add(0, owners, slopes).double()


def objective(engine: Engine, prompts: Sequence[Prompt], measure: Measure) -> Objective:
    scorer = _scorer(engine.model, prompts, measure)
    if len(scorer.sequences) == len(prompts):
        return Objective(scorer.sequences, scorer, None)
    # A longer answer's tokens are read in different batches. By the chain rule, each token's log-probability is
    # weighted by how much the measure depends on it in the unedited run.
    raw = engine.sweep(scorer.sequences, (), scorer.read).requires_grad_()
    with torch.enable_grad():
        weights = torch.autograd.grad(scorer.finish(raw).sum(), raw)[0]
    return Objective(scorer.sequences, scorer, weights.to(engine.model.device))


def top_token(model: HookedModel) -> Readout:
    """As a float, which holds every id below 2**24 exactly."""
    return _from_logits(model, lambda logits, _: _top(logits))


def predictions(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """The margin and the top token of each unedited run, [prompt, 2]. The answers are single tokens."""
    return engine.measure(prompts, _together([_margin(engine.model, prompts), top_token(engine.model)]))


def _scorer(model: HookedModel, prompts: Sequence[Prompt], measure: Measure) -> _Scorer:
    if measure.function:
        return _Scorer(prompts, _of_function(model, prompts, measure.function))
    if measure.name == "kl":
        return _Scorer(prompts, _kl(model))
    answers = [[getattr(prompt, column) for column in measure.reads] for prompt in prompts]
    if measure == MARGIN and all(len(side) == len(side[0]) == 1 for sides in answers for side in sides):
        return _Scorer(prompts, _margin(model, prompts))
    return _of_answers(model, prompts, answers, measure.name)


def _margin(model: HookedModel, prompts: Sequence[Prompt]) -> Readout:
    """Between two single tokens it is a difference of logits, which needs none of the others."""
    ids = torch.tensor([(prompt.correct_id, prompt.wrong_id) for prompt in prompts], device=model.device)
    return lambda residual, _, at: readout.margin(model, residual, *ids[at].T)[..., None]


def _of_answers(
    model: HookedModel, prompts: Sequence[Prompt], answers: list[list[tuple[Ids, ...]]], name: str
) -> _Scorer:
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
    ids = torch.tensor([[*each, *[0] * (width - len(each))] for each in wanted.values()], device=model.device)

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

    def read(logits: Tensor, at: Tensor) -> Tensor:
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
    return _Scorer(sequences, _from_logits(model, read), width, combine, [owner for owner, _ in wanted])


def _kl(model: HookedModel) -> Readout:
    def read(residual: Tensor, unedited: Tensor, _: Tensor) -> Tensor:
        values = []
        for some in torch.arange(len(residual), device=residual.device).split(_rows_at_once(model)):
            before = readout.logits(model, unedited[some]).log_softmax(-1)
            weights = before.exp()

            def divergence(logits: Tensor, at: Tensor, before: Tensor = before, weights: Tensor = weights) -> Tensor:
                return (weights[at] * (before[at] - logits.log_softmax(-1))).sum(-1, keepdim=True)

            values.append(_from_logits(model, divergence)(residual[some], unedited, some - some[:1]))
        return torch.cat(values).clamp(min=0)  # rounding can take it just below

    return read


def _of_function(
    model: HookedModel, prompts: Sequence[Prompt], function: Callable[[Tensor, Tensor], Tensor]
) -> Readout:
    rows = torch.tensor([prompt.row for prompt in prompts])

    def read(logits: Tensor, at: Tensor) -> Tensor:
        values = function(logits, rows[at.cpu()])
        if getattr(values, "shape", None) != (len(logits),):
            found = f"the shape {list(values.shape)}" if hasattr(values, "shape") else type(values).__name__
            raise InterpError(
                f"The metric returned {found} for logits of the shape {list(logits.shape)}. "
                "It must return one number for each row of them."
            )
        if logits.requires_grad and not getattr(values, "requires_grad", False):
            raise InterpError("The metric has no gradient, so it needs the method exact.")
        return torch.as_tensor(values).to(logits.dtype).to(logits.device)[:, None]

    return _from_logits(model, read)


def _from_logits(model: HookedModel, read: Callable[[Tensor, Tensor], Tensor]) -> Readout:
    """`read` takes logits [n, vocab] and each line's prompt [n], and gives [n, width]. Few logits exist at a time."""

    def parts(residual: Tensor, at: Tensor) -> Iterator[Tensor]:
        lines, owners = residual.flatten(0, 1), at.repeat_interleave(residual.shape[1])
        count = -(-len(lines) // _rows_at_once(model))
        for some, of_some in zip(lines.tensor_split(count), owners.tensor_split(count), strict=True):
            yield read(readout.logits(model, some), of_some)

    return lambda residual, _, at: torch.cat(list(parts(residual, at))).unflatten(0, residual.shape[:2])


def _together(readouts: Sequence[Readout]) -> Readout:
    return lambda *given: torch.cat([each(*given) for each in readouts], dim=-1)


def _top(logits: Tensor) -> Tensor:
    largest, top = logits.max(-1, keepdim=True)
    return top + 0 * largest  # a non-finite logit must not pass as an id


def _rows_at_once(model: HookedModel) -> int:
    return max(1, _LOGITS_AT_ONCE // model.unembed.out_features)
