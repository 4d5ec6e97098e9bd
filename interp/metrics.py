"""Metrics that are more than a name, for the argument `metric` of `interp.sweep`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from interp.arguments import require_two_arguments
from interp.edits import At, AtLike
from interp.edits.settings import as_array, keep, summary
from interp.errors import InterpError
from interp.generated import Generated
from interp.stats import UNBOUNDED, Bounds

__all__ = ["Activation", "Generated"]


@dataclass(frozen=True, eq=False, repr=False)
class Activation:
    """Measure an activation, and not the model's output.

    A prompt's value is the mean over the positions, units and keys that `at` names.

    Args:
        at: An `At` of one layer. Without a direction, it names features or neurons, or else a pattern or relations
            with their `keys`.
        direction: A vector [width]. The value is then the activation's dot product with it.

    Example:
        >>> from interp.edits import At
        >>> from interp.metrics import Activation
        >>> Activation(At("relations", 1, 2, positions="final", keys="third_items"))
        Activation(At('relations', 1, 2, positions='final', keys='third_items'))
    """

    at: AtLike
    direction: ArrayLike | None = None

    def __post_init__(self) -> None:
        keep(self, at=At.of(self.at))
        if self.direction is None:
            return
        direction = as_array(self.direction, "A direction", "[width]", dimensions=(1, 2, 4))
        if direction.numel() != direction.shape[-1]:
            raise InterpError(f"A direction must be one vector, and this one has the shape {list(direction.shape)}.")
        keep(self, direction=direction.flatten())

    def __repr__(self) -> str:
        if self.direction is None:
            return f"Activation({self.at})"
        return f"Activation({self.at}, direction={summary(self.direction)})"


MetricName = Literal["margin", "probability", "logprob", "accuracy", "kl", "loss", "kl_text"]
MetricLike: TypeAlias = MetricName | Activation | Generated | Mapping[str, Any] | Callable[[Tensor, Tensor], Tensor]

_READS = {
    "margin": ("correct", "wrong"),
    "probability": ("correct", "wrong"),
    "logprob": ("correct",),
    "accuracy": ("correct",),
}
OF_TEXTS = ("loss", "kl_text")
_BOUNDS = {
    "probability": (-1, 1),
    "logprob": (-math.inf, 0),
    "accuracy": (0, 1),
    "kl": (0, math.inf),
    "loss": (0, math.inf),
    "kl_text": (0, math.inf),
}


@dataclass(frozen=True)
class Metric:
    """A metric that has been checked: a name, an activation, or a user's function. `engine/scoring.py` computes it."""

    name: str
    function: Callable[[Tensor, Tensor], Tensor] | None = None
    activation: Activation | None = None

    @classmethod
    def of(cls, metric: MetricLike) -> "Metric":
        if Generated.of(metric):
            raise InterpError("Only interp.sweep takes a metric of generated text. Give it the same edits there.")
        if isinstance(metric, Mapping):
            metric = _from_table(metric)
        if isinstance(metric, Activation):
            return cls("activation", activation=metric)
        if callable(metric):
            require_two_arguments(metric, "A metric is a function of (logits, rows)")
            return cls(f"function {getattr(metric, '__name__', type(metric).__name__)}", metric)
        if not isinstance(metric, str) or metric not in get_args(MetricName):
            names = ", ".join(get_args(MetricName))
            raise InterpError(f"metric must be one of {names}, or a function of (logits, rows), not {metric!r}.")
        return cls(metric)

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns of answers that the metric needs."""
        return _READS.get(self.name, ())

    @property
    def whole_text(self) -> bool:
        """Whether the metric reads every position of a prompt, and not only the last."""
        return self.name in OF_TEXTS

    @property
    def has_slope(self) -> bool:
        """Whether the metric has a gradient at the baseline. KL is smallest there, and accuracy is flat everywhere."""
        return self.name not in ("accuracy", "kl", "kl_text")

    @property
    def is_a_cost(self) -> bool:
        """Whether more means worse, as for KL and the loss."""
        return self.name in ("kl", *OF_TEXTS)

    def as_harm(self, effects: Any) -> Any:
        """Turn the sign of effects where need be, so that more means a worse answer."""
        return effects if self.is_a_cost else -effects

    @property
    def bounds(self) -> Bounds:
        """The lowest and the highest value that the metric can have."""
        return _BOUNDS.get(self.name, UNBOUNDED)

    @property
    def is_proportion(self) -> bool:
        """Whether a prompt's value is a hit or a miss, or a mean of those."""
        return self.name == "accuracy"

    @property
    def effect_bounds(self) -> Bounds:
        """The lowest and the highest change from the baseline that is possible."""
        low, high = self.bounds
        return self.bounds if self.is_divergence else (low - high, high - low)

    @property
    def has_test(self) -> bool:
        """Whether effects are tested. Any change at all makes KL positive, so a test of KL would say nothing."""
        return not self.is_divergence

    @property
    def is_divergence(self) -> bool:
        """Whether the metric compares a variant's predictions with the baseline's."""
        return self.name in ("kl", "kl_text")

    def rounding(self, baseline: ArrayLike) -> float:
        """Estimate how far float32 rounding can move the metric, given its values at the baseline."""
        if self.name in ("margin", "logprob"):
            return 1e-4
        if self.is_a_cost:
            return 1e-5
        return 1e-5 * float(np.abs(np.asarray(baseline)).max())


def _from_table(table: Mapping[str, Any]) -> Activation:
    """Read a metric as TOML holds it."""
    settings = dict(table)
    if settings.pop("metric", None) != "activation":
        raise InterpError(f'Write a metric as {{ metric = "activation", at = "post:2:17" }}, not {dict(table)!r:.80}.')
    direction = settings.pop("direction", None)
    return Activation(At.of(settings.pop("at", {}), **settings), direction)


MARGIN = Metric("margin")
ACCURACY = Metric("accuracy")
LOGPROB = Metric("logprob")
KL = Metric("kl")
