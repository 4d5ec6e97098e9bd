"""Prompts of any patterns, as token ids, with the places that training scores and that a test asks about."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.data.patterns import Patterns, is_ruleless, repeat_places
from interp.models.model import HookedModel

_SEPARATOR = "^"
_NEWLINE = "\n"
_PROMPTS_AT_ONCE = 512

# The rows of what `score` returns.
IS_RIGHT = 0  # the top token is the correct item
BEATS_WRONG = 1  # the correct item's logit is above the wrong item's
QUERY_PROBABILITY = 2  # the probability of all the query's items together
COPIES_WRONG = 3  # the top token is the wrong item
NAMES_NO_ITEM = 4  # the top token is none of the prompt's items


@dataclass(frozen=True)
class Question:
    """The prompts of one pattern, cut before the item that is asked for."""

    tokens: Tensor  # [prompt, position]
    correct: Tensor  # [prompt]
    wrong: Tensor  # [prompt]
    candidates: Tensor  # [prompt, item]: the query's own items


@dataclass(frozen=True)
class Drawn:
    """Completed prompts that take the patterns in turn. Those of shorter patterns are padded at the end."""

    patterns: tuple[str, ...]
    shots: int
    tokens: Tensor  # [prompt, position], as are the two masks
    scored: Tensor  # the places that count in the loss
    unpredictable: Tensor  # the scored places that hold a new item

    def question(self, index: int) -> Question:
        """Cut the prompts of one pattern before a rule's last repeat, or before a ruleless pattern's last item."""
        pattern = self.patterns[index]
        tokens = self.tokens[index :: len(self.patterns)]
        unpadded = tokens[:, : length((pattern,), self.shots)]
        items = unpadded[:, ::2].unflatten(1, (-1, len(pattern)))  # [prompt, line, place in the line]
        query = items[:, -1]

        if is_ruleless(pattern):
            asked = len(pattern) - 1
            wrong = query[:, 0]
        else:
            asked = repeat_places(pattern)[-1]
            line, place = self._place_of_wrong(pattern)
            wrong = items[:, line, place]
        first_places = [pattern.index(letter) for letter in dict.fromkeys(pattern[:asked])]
        end = 2 * (len(pattern) * self.shots + asked)
        return Question(tokens[:, :end], correct=query[:, asked], wrong=wrong, candidates=query[:, first_places])

    def _place_of_wrong(self, rule: str) -> tuple[int, int]:
        """Return the line, from the end, and the place in it of the item that the analyses take as the wrong answer."""
        task = Patterns([pattern for pattern in self.patterns if not is_ruleless(pattern)])
        # The task is asked about stand-ins: capitals for the query's items, and small letters for the last example's.
        query = {letter: letter for letter in rule}
        last_example = {letter: letter.lower() for letter in rule}
        wrong = task.wrong(query, rule, last_example)
        line = -2 if wrong.islower() else -1
        return line, rule.index(wrong.upper())


def items_in_a_line(patterns: tuple[str, ...]) -> int:
    """Return the most distinct items that a line of these patterns has."""
    return max(len(set(pattern)) for pattern in patterns)


def length(patterns: tuple[str, ...], shots: int) -> int:
    """Return the number of tokens in a completed prompt of the longest pattern."""
    return 2 * max(map(len, patterns)) * (shots + 1)


def choose(items: Tensor, prompts: int, count: int, generator: torch.Generator) -> Tensor:
    """Draw from the ids `items` a table [prompt, count], with no item twice in a prompt."""
    orders = torch.rand(prompts, len(items), generator=generator).argsort()
    return items[orders[:, :count]]


def fill(patterns: tuple[str, ...], chosen: Tensor, separator: int, newline: int) -> Drawn:
    """Write prompts with the items `chosen`, [prompt, item]: `items_in_a_line` for each line, and the query's last."""
    prompts, count = chosen.shape
    shots = count // items_in_a_line(patterns) - 1
    columns, scored, unpredictable = _layout(patterns, shots)
    pattern_of = torch.arange(prompts) % len(patterns)
    marks = torch.tensor([newline, separator]).expand(prompts, 2)
    tokens = torch.cat([marks, chosen], dim=1).gather(1, columns[pattern_of])
    return Drawn(patterns, shots, tokens, scored[pattern_of], unpredictable[pattern_of])


def score_all(model: HookedModel, drawn: Drawn) -> Tensor:
    """Score the prompts of every pattern, one pattern after another: [measure, prompt]."""
    scores = [score(model, drawn.question(index)) for index in range(len(drawn.patterns))]
    return torch.cat(scores, dim=1)


def score(model: HookedModel, question: Question) -> Tensor:
    """Return [measure, prompt]. The measures are `IS_RIGHT` and the constants that follow it."""
    scores = []
    for rows in torch.arange(len(question.tokens)).split(_PROMPTS_AT_ONCE):
        logits = _final_logits(model, question.tokens[rows])
        correct = question.correct[rows]
        wrong = question.wrong[rows]
        margin = logits.gather(1, correct[:, None]) - logits.gather(1, wrong[:, None])
        query_probability = logits.float().softmax(-1).gather(1, question.candidates[rows]).sum(1)
        top = logits.argmax(-1)
        items = question.tokens[rows, ::2]
        names_no_item = (items != top[:, None]).all(1)
        scores.append(torch.stack([top == correct, margin[:, 0] > 0, query_probability, top == wrong, names_no_item]))
    return torch.cat(scores, dim=1).double()


def _final_logits(model: HookedModel, tokens: Tensor) -> Tensor:
    """Return the logits [prompt, vocabulary] after `tokens`, [prompt, position], on the CPU."""
    final = model.residual(tokens.to(model.device))[:, -1]
    return model.unembed(model.ln_final(final)).cpu()


@functools.cache
@torch.inference_mode(False)
def _layout(patterns: tuple[str, ...], shots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return what stands at each place, whether it is scored, and whether it is unpredictable: [pattern, position].

    What stands there is 0 for a newline, 1 for a separator, or else 2 plus the index of one of the prompt's items.

    A line is scored wherever any of the patterns has a repeat or ends, so that a model must also learn when not to
    expect one. The first line is not scored, since nothing has shown its pattern yet.
    """
    scored_places: set[int] = set()  # in a line, whose items and separators take turns
    for pattern in patterns:
        scored_places.update(2 * place for place in repeat_places(pattern))
        scored_places.add(2 * len(pattern) - 1)

    width = items_in_a_line(patterns)
    table = []
    for pattern in patterns:
        letters = sorted(set(pattern))
        text = _SEPARATOR.join(pattern) + _NEWLINE
        cells = []
        for line in range(shots + 1):
            column_of = {letter: 2 + width * line + index for index, letter in enumerate(letters)}
            column_of |= {_NEWLINE: 0, _SEPARATOR: 1}
            for place, piece in enumerate(text):
                is_scored = line > 0 and place in scored_places
                is_new_item = piece in letters and piece not in text[:place]
                cells.append((column_of[piece], is_scored, is_scored and is_new_item))
        padding = [(0, False, False)] * (length(patterns, shots) - len(cells))
        table.append(cells + padding)
    columns, scored, unpredictable = torch.tensor(table, dtype=torch.long).unbind(-1)
    return columns, scored.bool(), unpredictable.bool()
