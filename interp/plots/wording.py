"""How numbers and the names of columns are written for a reader, in reports, captions and hover text alike."""

import numbers
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

# The columns whose names, with spaces for underscores, would still be code.
_WORDS = {
    "abstraction_d_prime": "d′ of abstraction",
    "abstraction_layer": "abstraction, whole layer",
    "induction_d_prime": "d′ of induction",
    "induction_layer": "induction, whole layer",
    "retrieval_layer": "retrieval, whole layer",
    "accepted": "share accepted",
    "accuracy_held_out": "accuracy, held-out combinations",
    "accuracy_new_items": "accuracy, new items",
    "accuracy_new_length": "accuracy, longer prompts",
    "accuracy_seen": "accuracy, seen combinations",
    "accuracy_seen_shapes": "accuracy, seen shapes",
    "accuracy_training_set": "accuracy, training set",
    "attention_abstraction": "attention: answer to its match",
    "attention_correct": "attention to the correct source",
    "attention_correlation": "similarity to attention",
    "attention_induction": "attention: final to earlier answers",
    "attention_retrieval": "attention: final to the answer",
    "attention_wrong": "attention to the wrong source",
    "bos": "BOS token",
    "copying_relational": "relational copying",
    "copying_sensory": "sensory copying",
    "d_mlp": "MLP width",
    "effect_normalised": "share of the full effect",
    "entropy_gap": "entropy gap (nats)",
    "examples": "training examples",
    "flops": "FLOPs",
    "flops_per_token": "FLOPs per token",
    "forced_choice_new_items": "forced choice, new items",
    "forced_choice_new_length": "forced choice, longer prompts",
    "half_from": "clusters that hold half of the effect",
    "init_std": "standard deviation of initial weights",
    "mlps": "MLPs",
    "n": "sample size",
    "no_interval": "why an interval is missing",
    "norm_ratio": "ratio of output sizes",
    "p": "p-value",
    "p_fwer": "family-wise p-value",
    "p_holm": "corrected p-value",
    "query_probability": "probability of the query's items",
    "accuracy_similar": "accuracy, similar items",
    "wrong_copy_similar": "wrong copies, similar items",
    "wrong_copy_new_length": "wrong copies, longer prompts",
    "errors_read_out": "errors of read-out",
    "errors_representation": "errors of representation",
    "errors_routing": "errors of routing",
    "errors_routing_by_controls": "errors that control heads mend",
    "routing_surplus": "errors that routing mends, less half of all errors",
    "reached_target": "reached the target",
    "rsa_token": "correlation with the same token",
    "rsa_variable": "correlation with the same variable",
    "rule_share": "share of rule tokens",
    "same_different": "same above different",
    "same_layer": "share in the same layer",
    "same_stream": "share in the same stream",
    "steps_to_target": "steps to the target",
}


def words(column: str) -> str:
    """Put a column's name in words. A name that is not one of code, such as `rule my_rule`, stays as it is."""
    return _WORDS.get(column, column.removeprefix("vary_").replace("_", " ")) if column.isidentifier() else column


def number(value: float, tiny: bool = False) -> str:
    """Write three decimals, and none for a count or from 100 up. A `tiny` number has three digits and an exponent."""
    return _written(value, _form([value], tiny))


def estimate(value: float, low: float, high: float, tiny: bool = False) -> str:
    """Write an estimate as `0.400 [0.350, 0.450]`, or its value alone where it has no interval."""
    if pd.isna(low) or pd.isna(high):
        return number(value, tiny)
    form = _form([value, low, high], tiny)
    return f"{_written(value, form)} [{_written(low, form)}, {_written(high, form)}]"


def are_tiny(values: ArrayLike) -> bool:
    """Say whether three decimals would show next to nothing of any of these values."""
    sizes = np.abs(np.asarray(values, dtype=float))
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    return bool(0 < largest < 0.01)


def _form(values: Sequence[float], tiny: bool) -> str:
    """Choose one format for a value and the ends of its interval."""
    is_count = isinstance(values[0], numbers.Integral)
    if is_count or any(abs(value) >= 99.9995 for value in values if pd.notna(value)):
        return "z,.0f"
    return "z.2e" if tiny else "z.3f"


def _written(value: float, form: str) -> str:
    return "–" if pd.isna(value) else format(value, form).replace("-", "−")


def with_interval(rows: pd.DataFrame, column: str, tiny: bool = False) -> list[str]:
    """Write each row's value in this column, with its interval if the table has one."""
    values_and_ends = rows.reindex(columns=[column, f"{column}_low", f"{column}_high"]).to_numpy(float)
    return [estimate(value, low, high, tiny) for value, low, high in values_and_ends]


def is_p_value(column: str) -> bool:
    return column == "p" or column.startswith("p_")


def p_value(p: float) -> str:
    if pd.isna(p):
        return ""
    return "< 0.001" if p < 0.001 else number(p)
