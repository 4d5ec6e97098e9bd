"""Dividing errors into those of representation, of routing and of read-out."""

from collections.abc import Sequence
from functools import partial
from statistics import median_low

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from interp.data.dataset import Dataset
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.models.heads import Head
from interp.results.summaries import Measure, summarise_by_rule

KINDS = ("representation", "routing", "read_out")
# Why the forced heads failed on an error.
WRONG_PLACE = "looked in the wrong place"
TOO_WEAKLY = "looked too weakly"
NOTHING_USABLE = "sent nothing usable"
_FEWEST_OF_A_RULE = 4  # prompts, to fit a discriminant on


def rule_discriminant(residuals: np.ndarray, follows: np.ndarray) -> LinearDiscriminantAnalysis:
    """Fit a discriminant that tells from residuals [prompt, width] whether a prompt `follows` the first rule."""
    return LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(residuals, follows)


def rule_is_decoded(
    experiment: Experiment, fitting: Dataset, prompts: Dataset, heads: Sequence[Head]
) -> np.ndarray | None:
    """Say for each prompt whether its rule can be read at the final position, before the median layer of these heads.

    There they have not yet written an answer, which could give the rule away. The result is None unless `fitting` has
    enough prompts of two rules.
    """
    counts = fitting.trials.rule.value_counts()
    counts = counts[counts > 0]
    if len(counts) != 2 or counts.min() < _FEWEST_OF_A_RULE:
        return None
    layer = median_low(head.layer for head in heads)
    first_rule = fitting[0].rule
    discriminant = rule_discriminant(_final_residuals(experiment, fitting, layer), follows_rule(fitting, first_rule))
    decoded = discriminant.predict(_final_residuals(experiment, prompts, layer))
    return decoded == follows_rule(prompts, first_rule)


def follows_rule(prompts: Dataset, rule: str) -> np.ndarray:
    return np.array([prompt.rule == rule for prompt in prompts])


def _final_residuals(experiment: Experiment, prompts: Dataset, layer: int) -> np.ndarray:
    """Read the residual stream that enters a layer at the final position, as [prompt, width]."""
    read = partial(Engine.outputs, positions=(-1,), hook="hook_resid_pre")
    return experiment.rows(read, prompts, "residuals")[:, layer, 0, 0].double().numpy()


def kinds_of(decoded: np.ndarray, mended: np.ndarray) -> np.ndarray:
    """Name each error's kind, from whether its rule was decoded and whether forcing attention mended it."""
    kind_if_decoded = np.where(mended, "routing", "read_out")
    return np.where(decoded, kind_if_decoded, "representation")


def kinds_table(errors: pd.DataFrame, by_controls: np.ndarray, decoded_when_right: float) -> pd.DataFrame:
    """Give each kind's share of the errors. `by_controls` [error, control] says which control sets mend which."""
    is_decoded = (errors.kind != "representation").to_numpy()
    counts_as_routing = is_decoded[:, None] & by_controls
    if counts_as_routing.size:
        share_of_controls = counts_as_routing.mean(1, keepdims=True)
    else:
        share_of_controls = np.full((len(errors), 1), np.nan)
    measures = {kind: Measure((errors.kind == kind).to_numpy()[:, None]) for kind in KINDS}
    measures["routing_by_controls"] = Measure(share_of_controls, are_hits=True)
    return summarise_by_rule(errors, pd.DataFrame({"decoded_when_right": [decoded_when_right]}), measures)
