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
_FEWEST_OF_A_RULE = 4  # prompts, to fit a discriminant on


def rule_discriminant(residuals: np.ndarray, follows: np.ndarray) -> LinearDiscriminantAnalysis:
    """From residuals [prompt, width] to whether a prompt follows the first rule."""
    return LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(residuals, follows)


def rule_is_decoded(
    experiment: Experiment, fitting: Dataset, prompts: Dataset, heads: Sequence[Head]
) -> np.ndarray | None:
    """For each prompt, whether its rule can be read at the final position, where most of these heads read.

    That is before they have written an answer, which could give the rule away. It is None without two rules to fit.
    """
    counts, layer = fitting.trials.rule.value_counts(), median_low(head.layer for head in heads)
    if (counts > 0).sum() != 2 or counts[counts > 0].min() < _FEWEST_OF_A_RULE:
        return None
    read = partial(Engine.outputs, positions=(-1,), hook="hook_resid_pre")
    known, new = (
        experiment.rows(read, each, "residuals")[:, layer, 0, 0].double().numpy() for each in (fitting, prompts)
    )
    follows, truth = (np.array([prompt.rule == fitting[0].rule for prompt in each]) for each in (fitting, prompts))
    return rule_discriminant(known, follows).predict(new) == truth


def kinds_of(decoded: np.ndarray, mended: np.ndarray) -> np.ndarray:
    return np.where(decoded, np.where(mended, "routing", "read_out"), "representation")


def kinds_table(errors: pd.DataFrame, by_controls: np.ndarray, decoded_when_right: float) -> pd.DataFrame:
    """Each kind's share of the errors. `by_controls` [error, control] is whether each control set mends each."""
    by_chance = (errors.kind != "representation").to_numpy()[:, None] & by_controls
    shares = by_chance.mean(1, keepdims=True) if by_chance.size else np.full((len(errors), 1), np.nan)
    measures = {kind: Measure((errors.kind == kind).to_numpy()[:, None]) for kind in KINDS}
    measures["routing_by_controls"] = Measure(shares, are_hits=True)
    return summarise_by_rule(errors, pd.DataFrame({"decoded_when_right": [decoded_when_right]}), measures)
