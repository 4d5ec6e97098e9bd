"""Prompts of any patterns, as token ids, with the places that training scores and that a test asks about."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.data.patterns import Patterns, is_ruleless
from interp.models.model import HookedModel

_SEPARATOR, _NEWLINE = "^", "\n"
_PROMPTS_AT_ONCE = 512


@dataclass(frozen=True)
class Question:
    """The prompts of one pattern, cut before the item that is asked for."""

    tokens: Tensor
    correct: Tensor
    wrong: Tensor
    candidates: Tensor  # [prompt, item]: the query's own items


@dataclass(frozen=True)
class Drawn:
    """Completed prompts that take the patterns in turn. Those of shorter patterns are padded at the end."""

    patterns: tuple[str, ...]
    shots: int
    tokens: Tensor
    scored: Tensor  # the places that count in the loss
    unpredictable: Tensor  # those of them that hold a new item

    def question(self, index: int) -> Question:
        """A rule is asked for its last repeat, and a ruleless pattern for its last item."""
        pattern, tokens = self.patterns[index], self.tokens[index :: len(self.patterns)]
        items = tokens[:, : 2 * len(pattern) * (self.shots + 1) : 2].unflatten(1, (-1, len(pattern)))
        asked, (line, slot) = len(pattern) - 1, (-1, 0)
        if not is_ruleless(pattern):
            rules = Patterns([each for each in self.patterns if not is_ruleless(each)])
            asked = rules.asked[pattern]
            wrong = rules.wrong({each: each for each in pattern}, pattern, {each: each.lower() for each in pattern})
            line, slot = -2 if wrong.islower() else -1, pattern.index(wrong.upper())
        firsts = [pattern.index(letter) for letter in dict.fromkeys(pattern[:asked])]
        end = 2 * (len(pattern) * self.shots + asked)
        return Question(tokens[:, :end], items[:, -1, asked], items[:, line, slot], items[:, -1, firsts])


def items_in_a_line(patterns: tuple[str, ...]) -> int:
    return max(len(set(pattern)) for pattern in patterns)


def length(patterns: tuple[str, ...], shots: int) -> int:
    """The tokens in a completed prompt of the longest pattern."""
    return 2 * max(map(len, patterns)) * (shots + 1)


def choose(items: Tensor, prompts: int, count: int, generator: torch.Generator) -> Tensor:
    """[prompt, count], with no item twice in a prompt."""
    return items[torch.rand(prompts, len(items), generator=generator).argsort()[:, :count]]


def fill(patterns: tuple[str, ...], chosen: Tensor, separator: int, newline: int) -> Drawn:
    """`chosen` has `items_in_a_line` items for each line of each prompt, the query's last."""
    shots, rows = chosen.shape[1] // items_in_a_line(patterns) - 1, torch.arange(len(chosen)) % len(patterns)
    places, scored, unpredictable = (part[rows] for part in _layout(patterns, shots))
    sources = torch.cat([torch.tensor([newline, separator]).expand(len(chosen), 2), chosen], dim=1)
    return Drawn(patterns, shots, sources.gather(1, places), scored, unpredictable)


def score_all(model: HookedModel, drawn: Drawn) -> Tensor:
    return torch.cat([score(model, drawn.question(index)) for index in range(len(drawn.patterns))], dim=1)


def score(model: HookedModel, question: Question) -> Tensor:
    """For each prompt: whether it is right, whether the margin is above zero, P(a query's item), and a wrong copy."""
    scores = []
    for rows in torch.arange(len(question.tokens)).split(_PROMPTS_AT_ONCE):
        logits = model.unembed(model.ln_final(model.residual(question.tokens[rows].to(model.device))[:, -1])).cpu()
        correct = question.correct[rows]
        margin = logits.gather(1, correct[:, None]) - logits.gather(1, question.wrong[rows, None])
        on_query = logits.float().softmax(-1).gather(1, question.candidates[rows]).sum(1)
        top = logits.argmax(-1)
        scores.append(torch.stack([top == correct, margin[:, 0] > 0, on_query, top == question.wrong[rows]]))
    return torch.cat(scores, dim=1).double()


@functools.cache
@torch.inference_mode(False)
def _layout(patterns: tuple[str, ...], shots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [pattern, position]. The first says what stands there: 0 a newline, 1 a separator, or else 2 + an item.

    A line is scored wherever any of the patterns has a repeat or ends, so that a model must also learn when not to
    expect one. The first line is not, since nothing has shown its pattern yet.
    """
    repeats = {2 * at for pattern in patterns for at, letter in enumerate(pattern) if letter in pattern[:at]}
    telling = repeats | {2 * len(pattern) - 1 for pattern in patterns}
    width = items_in_a_line(patterns)
    table = []
    for pattern in patterns:
        letters = sorted(set(pattern))
        text = _SEPARATOR.join(pattern) + _NEWLINE
        cells = []
        for line in range(shots + 1):
            items = {letter: 2 + width * line + at for at, letter in enumerate(letters)}
            source = {_NEWLINE: 0, _SEPARATOR: 1} | items
            for at, piece in enumerate(text):
                is_scored = line > 0 and at in telling
                cells.append((source[piece], is_scored, is_scored and piece in letters and piece not in text[:at]))
        table.append(cells + [(0, False, False)] * (length(patterns, shots) - len(cells)))
    places, scored, unpredictable = torch.tensor(table, dtype=torch.long).unbind(-1)
    return places, scored.bool(), unpredictable.bool()
