"""Scoring generated texts: by a ready-made score, or by a user's function."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.data.answers import answer_text
from interp.data.prompts import Prompt
from interp.engine.experiment import Experiment
from interp.engine.generation import losses_of
from interp.errors import InterpError, first_line
from interp.generated import Generated, Score
from interp.metrics import Metric
from interp.models.model import HookedModel
from interp.models.text import Ids
from interp.results.statements import listed
from interp.stats import UNBOUNDED, Bounds

_MOST_WORDS_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class TextMetric(Metric):
    """A `Generated`, as the tables of a sweep need to know it."""

    generated: Generated
    is_yes_or_no: bool = False  # which is known once the texts are scored

    @property
    def reads(self) -> tuple[str, ...]:
        return ("correct",) if self.generated.score == "correct" else ()

    @property
    def is_proportion(self) -> bool:
        return self.is_yes_or_no

    @property
    def bounds(self) -> Bounds:
        if self.is_yes_or_no:
            return 0, 1
        return (0, math.inf) if self.generated.score == "loss" else UNBOUNDED

    def rounding(self, baseline: ArrayLike) -> float:
        """Equal texts are scored once, so their scores do not differ by rounding."""
        return 0

    def describe(self, toward_donor: bool) -> str:
        """Say what is scored, and what the sign of an effect means."""
        generated = self.generated
        if generated.score == "loss":
            return "the unedited model's loss on the generated text, so broken text counts as positive"
        if generated.score == "correct":
            answer = "the target (the wrong answer, which the donor implies)" if toward_donor else "the correct answer"
            return f"how often the generated text has {answer}"
        if generated.score == "words":
            words = [repr(word) for word in generated.words[:_MOST_WORDS_SHOWN]]
            if len(generated.words) > _MOST_WORDS_SHOWN:
                words.append(f"{len(generated.words) - _MOST_WORDS_SHOWN:,} more")
            return f"how often the generated text has any of {listed(words)}"
        return f"your function {generated.score_name} of the generated text, so a rise in it counts as positive"


class Text(NamedTuple):
    """One continuation, with the indices of the prompt that it follows and of the row of the data that it answers."""

    prompt: int
    row: int
    ids: Ids  # with the end token, if it reached one
    words: str  # without it


def score_texts(
    experiment: Experiment, metric: TextMetric, prompts: Sequence[Prompt], texts: Sequence[Text]
) -> NDArray[Any]:
    """Give each text's score, as floats or as booleans. The data's own prompts come first among `prompts`."""
    score = metric.generated.score
    if score == "loss":
        bare = [Prompt(prompt.ids, cluster=prompt.cluster) for prompt in prompts]
        return losses_of(experiment, [bare[text.prompt].continued(text.ids) for text in texts])
    if score == "words":
        return np.array([has_any(text.words, metric.generated.words) for text in texts])
    if score == "correct":
        answers = {row: _answers_of(experiment.model, prompts[row]) for row in {text.row for text in texts}}
        return np.array([has_any(text.words, answers[text.row]) for text in texts])
    assert callable(score)
    return _users_scores(score, metric.generated.score_name, texts)


def _answers_of(model: HookedModel, prompt: Prompt) -> list[str]:
    answers = [answer_text(model, answer) for answer in prompt.correct]
    return [answer.strip() or answer for answer in answers]


def has_any(text: str, phrases: Sequence[str]) -> bool:
    """Say whether any of the phrases stands whole in the text. A small letter matches its capital too."""
    for phrase in phrases:
        letters = (f"(?i:{re.escape(letter)})" if letter.islower() else re.escape(letter) for letter in phrase)
        for match in re.finditer(f"(?=({''.join(letters)}))", text):
            if not any(_is_inside_word(text, edge) for edge in match.span(1)):
                return True
    return False


def _is_inside_word(text: str, edge: int) -> bool:
    """Say whether a cut before this character would split a word, or a number such as 4.5 or -4."""
    before = text[max(0, edge - 2) : edge]
    after = text[edge : edge + 2]
    if re.search(r"\d[.,]?\0\d|\d\0[.,]\d|(?<!\w)[-−]\0\d", f"{before}\0{after}"):
        return True
    return _is_spaced_letter(before[-1:]) and _is_spaced_letter(after[:1])


def _is_spaced_letter(character: str) -> bool:
    """Chinese and Japanese put no spaces between words, so there any character may begin one."""
    return character.isalnum() and unicodedata.east_asian_width(character) not in ("W", "F")


def _users_scores(function: Score, name: str, texts: Sequence[Text]) -> NDArray[Any]:
    """Call a user's function once, with each distinct text of each row, and check what it returns."""
    distinct = list(dict.fromkeys((text.row, text.words) for text in texts))
    try:
        returned = function([words for _, words in distinct], np.array([row for row, _ in distinct]))
    except Exception as error:  # a user's function can fail in any way
        raise InterpError(f"The score {name} raised {type(error).__name__} ({first_line(error)}).") from error
    scores = _as_numbers(returned, name)
    if scores.shape != (len(distinct),):
        raise InterpError(
            f"The score {name} was given {len(distinct):,} texts, and returned the shape {list(scores.shape)}. "
            "It must return one number for each text."
        )
    if not np.isfinite(scores).all():
        first = int(np.flatnonzero(~np.isfinite(scores))[0])
        row, words = distinct[first]
        raise InterpError(
            f"The score {name} returned {scores[first]} for the text {words[:60]!r} of row {row}. It must return a "
            "finite number for every text, an empty one too, and never NaN."
        )
    numbers = {key: number for number, key in enumerate(distinct)}
    return scores[[numbers[text.row, text.words] for text in texts]]


def _as_numbers(returned: Any, name: str) -> NDArray[Any]:
    try:
        scores = np.asarray(returned.tolist() if hasattr(returned, "tolist") else returned)
    except (ValueError, TypeError, RuntimeError):
        scores = np.array(None)
    if scores.dtype.kind not in "biuf":
        raise InterpError(
            f"The score {name} returned {returned!r:.60}. It must return a list with one number for each text."
        )
    return scores if scores.dtype == bool else scores.astype(float)
