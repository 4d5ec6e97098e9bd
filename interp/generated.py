"""The metric of what a model says. `interp.metrics` is where users import it from."""

import math
import numbers
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.arguments import require_two_arguments
from interp.errors import InterpError, first_line, require_count, suggest

ReadyMade = Literal["correct", "words", "loss"]
Score: TypeAlias = Callable[[list[str], NDArray[np.int64]], ArrayLike]


@dataclass(frozen=True, repr=False)
class Generated:
    """Continue each prompt under each variant, and score the text. This is a metric for `interp.sweep`.

    Args:
        score: `"correct"` is whether the text has its row's correct answer. `"words"` is whether it has any of `words`.
            `"loss"` is the unedited model's mean loss on it, in nats a token, which rises when an edit breaks the text.
            Or a function `score(texts, rows)` that returns a number, or True or False, for each text. `texts` is a list
            of continuations, and `rows` is an array of their prompts' places in the data.
        max_new_tokens: The most tokens to add. A text stops earlier at an end token.
        samples: How many texts to draw for each prompt. The prompt's value is their mean score.
        temperature: 0 takes the top token. Above that, tokens are sampled, by the same random numbers in every variant.
        words: For the score `"words"`: words or phrases. Each must stand whole. A small letter matches its capital too.

    Example:
        >>> import interp
        >>> from interp.edits import Zero
        >>> from interp.metrics import Generated
        >>> result = interp.sweep("dat-tiny", [Zero("0.4")], prompts=2, metric=Generated("correct", max_new_tokens=1))
        >>> len(result.tables["sweep_texts"])
        8
    """

    score: ReadyMade | Score
    max_new_tokens: int = 32
    samples: int = 1
    temperature: float = 0
    words: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if callable(self.score):
            require_two_arguments(self.score, "A score is a function of (texts, rows)")
        elif not isinstance(self.score, str) or self.score not in get_args(ReadyMade):
            names = ", ".join(get_args(ReadyMade))
            raise InterpError(f"score must be one of {names}, or a function of (texts, rows), not {self.score!r:.80}.")
        require_count("max_new_tokens", self.max_new_tokens)
        require_count("samples", self.samples)
        _require_temperature(self.temperature)
        if self.samples > 1 and not self.temperature:
            raise InterpError("At a temperature of 0, every sample is the same text. Give a temperature, such as 1.")
        vars(self).update(
            max_new_tokens=int(self.max_new_tokens),
            samples=int(self.samples),
            temperature=float(self.temperature),
            words=_checked_words(self.words, are_needed=self.score == "words"),
        )

    @classmethod
    def of(cls, metric: object) -> "Generated | None":
        """Read a `Generated`, its table in TOML, or that table as text. Give None for any other metric."""
        if isinstance(metric, str) and metric.lstrip().startswith("{"):
            metric = _parse_toml(metric)
        if not isinstance(metric, Mapping) or metric.get("metric") != "generated":
            return metric if isinstance(metric, Generated) else None
        settings = {key: value for key, value in metric.items() if key != "metric"}
        known = [field.name for field in fields(cls)]
        for key in settings:
            if key not in known:
                raise InterpError(f"A generated metric has no key {key!r}.{suggest(str(key), known)}")
        if "score" not in settings:
            raise InterpError('A generated metric needs a score, as in { metric = "generated", score = "correct" }.')
        return cls(**settings)

    @property
    def score_name(self) -> str:
        """The name of the ready-made score, or of the function."""
        if isinstance(self.score, str):
            return self.score
        return str(getattr(self.score, "__name__", type(self.score).__name__))

    def __repr__(self) -> str:
        arguments = [self.score_name if callable(self.score) else repr(self.score)]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if value != field.default:
                arguments.append(f"{field.name}={value!r}")
        return f"Generated({', '.join(arguments)})"


def _require_temperature(temperature: Any) -> None:
    is_number = isinstance(temperature, numbers.Real) and not isinstance(temperature, bool)
    if not is_number or not 0 <= temperature < math.inf:
        raise InterpError(f"temperature must be a finite number of at least 0, not {temperature!r:.80}.")


def _checked_words(words: Any, are_needed: bool) -> tuple[str, ...]:
    try:
        listed = (words,) if isinstance(words, str) else tuple(words)
    except TypeError:
        listed = (words,)
    if listed and not are_needed:
        raise InterpError('words has no effect unless the score is "words". Leave it out.')
    if are_needed and not (listed and all(isinstance(word, str) and word.strip() for word in listed)):
        raise InterpError(f'The score "words" needs some, as in words=["wedding", "bride"], not {words!r:.80}.')
    distinct = dict.fromkeys(str(word).strip() for word in listed)
    return tuple(sorted(distinct) if isinstance(words, set | frozenset) else distinct)


def _parse_toml(text: str) -> object:
    try:
        return tomllib.loads(f"metric = {text}")["metric"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InterpError(f"{text[:80]!r} is not a metric in TOML ({first_line(error)}).") from None
