"""The interval of a score that was cross-validated."""

import math
from dataclasses import replace

from interp.stats.estimates import Estimate
from interp.stats.proportions import Proportion


def cross_validated(score: Estimate, folds: int) -> Estimate:
    """Widen the interval of a score whose rows were each predicted from the other folds.

    A row helps to predict the others and is predicted by them, so their errors are correlated. The variance is
    multiplied by 1 + folds / (folds − 1), after Nadeau and Bengio, “Inference for the generalization error” (2003).
    """
    factor = 1 + folds / (folds - 1)
    widened = replace(score, influence=score.influence * math.sqrt(factor))
    if isinstance(widened, Proportion):
        return replace(widened, trials=max(1, round(widened.trials / factor)))
    return widened
