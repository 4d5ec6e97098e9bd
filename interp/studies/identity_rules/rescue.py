"""Why is a prompt answered wrongly? Repair it by force, and see what it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from interp import stats
from interp.analyses.routing import discover, measure_routing
from interp.arguments import Controls, Count, Shots
from interp.data.columns import ANSWERS, Data, Renaming
from interp.data.dataset import Dataset, Split
from interp.data.options import Shared
from interp.edits import Add, At, Set, Variant
from interp.engine import scoring
from interp.engine.controls import matched_controls, output_norms
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.errors import NotApplicableError
from interp.metrics import ACCURACY
from interp.models.heads import Head, HeadNames, all_heads, format_heads, parse_heads
from interp.models.text import Ids
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import by_rule, per_prompt, summarise_by_rule
from interp.results.tables import Tables
from interp.studies.identity_rules import rescue_figures as rescue_figures  # which declares them
from interp.studies.identity_rules.behaviour import describe_trials
from interp.studies.identity_rules.error_kinds import (
    NOTHING_USABLE,
    TOO_WEAKLY,
    WRONG_PLACE,
    follows_rule,
    kinds_of,
    kinds_table,
    rule_is_decoded,
)


@dataclass(frozen=True)
class Attempt:
    """One intervention that was tried on every error."""

    method: str  # attention or steering
    condition: str
    repaired: np.ndarray  # [error]
    heads: str | None = None  # whose attention was forced
    layer: int | None = None  # after which a direction was added


@analysis(
    tables={
        "rescue": "rule method condition heads layer control",
        "rescue_tests": "rule method layer",
        "rescue_kinds": "rule",
        "rescue_errors": "trial",
        "rescue_prompts": "trial method condition heads layer control",
    },
    printed=Printed(
        "model method condition heads layer n clusters count repaired", "rule == 'all' and condition != 'control'"
    ),
)
def rescue(
    model: Models,
    *,
    heads: HeadNames | None = None,
    controls: Controls = 19,
    shots: Shots = 4,
    prompts: Count = 200,
    data: Data | None = None,
    columns: Renaming | None = None,
    top: Count | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Count the errors that an intervention at the final position repairs, against controls.

    One intervention forces heads to attend to the correct source. The other adds the mean direction of the prompt's
    rule, after each layer in turn. The errors are also divided by kind: of `representation` if the rule cannot be
    decoded at the final position; or else of `routing` if forcing repairs them, and of `read_out` if it does not.

    Args:
        heads: Whose attention to force, together and one by one. By default the positive-routing heads.
        controls: How many matched sets of heads, and how many random directions of the same length.
        prompts: How many for each rule. Only those that the model gets wrong are repaired. With data and no
            heads, a random half of it chooses the heads, and only the other half's errors are repaired.

    Returns:
        `rescue`: the share `repaired` by each attempt. `rescue_tests`: the target against its controls.
        `rescue_kinds`: each kind's share of the errors, and the share that would count as routing if control heads
        were forced. `rescue_errors`: each error, with its `kind` and a `diagnosis` of the forced heads.
        `rescue_prompts`: each error under each attempt.

    Example:
        >>> import interp
        >>> interp.rescue("dat-tiny-early", heads="2.0", controls=2, prompts=20).table.method.unique().tolist()
        ['attention', 'steering']
    """

    def analyse(experiment: Experiment) -> Tables:
        experiment.model.require_text("Rescue")
        named = None if heads is None else parse_heads(heads, experiment.model.cfg)
        dataset = experiment.dataset(shots, prompts, ANSWERS, single_tokens=True)
        return rescue_tables(experiment, dataset, named, top, controls)

    return run_analysis(analyse)


def rescue_tables(
    experiment: Experiment,
    dataset: Dataset,
    named: tuple[Head, ...] | None,
    top: int | None,
    controls: int,
    steers: bool = True,
) -> Tables:
    """Try to repair the model's errors, by forcing the `named` or the positive-routing heads, and by steering."""
    split = experiment.split(dataset)
    if named:  # with no heads to choose, no row of a table is held out
        tested = dataset
        in_test = split.is_test
    else:
        tested = split.test
        in_test = np.ones(len(tested), dtype=bool)
    trials = describe_trials(experiment, tested, experiment.rows(scoring.predictions, tested, "predictions"))
    is_error = (trials.outcome != "correct").to_numpy()
    error_rows = trials[is_error]
    errors = tested.take(np.flatnonzero(is_error))
    if not errors:
        raise NotApplicableError(f"{experiment.name} makes no errors to repair. Use more prompts, or fewer shots.")

    target = named or discover(experiment, split.discovery, top).heads
    attempts: list[Attempt] = []
    kinds = {}
    if target and all(error.correct_id in error.ids and error.wrong_id in error.ids for error in errors):
        attempts += _force_attention(experiment, errors, split.discovery, target, controls)
        repaired_by_target = attempts[0].repaired
        error_rows = _diagnose(experiment, error_rows, errors, target, repaired_by_target)
        decoded = _decoded(experiment, tested, split, in_test, target)
        if decoded is not None:
            error_rows = error_rows.assign(kind=kinds_of(decoded[is_error], repaired_by_target))
            kinds["rescue_kinds"] = _summarise_kinds(error_rows, attempts, decoded[~is_error])
    else:
        experiment.note("attention is not forced: that needs routing heads, and both answers to stand in each prompt.")
    if steers:
        attempts += _steer(experiment, errors, split, in_test[is_error].tolist(), controls)
    if not attempts:
        raise NotApplicableError(
            f"Nothing can be tried on {experiment.name}. Name heads, or give prompts of two rules."
        )
    return _tables(error_rows, attempts) | kinds


def _summarise_kinds(errors: pd.DataFrame, forced: Sequence[Attempt], decoded_when_right: np.ndarray) -> pd.DataFrame:
    """Make `rescue_kinds`. `decoded_when_right` says whether the rule was decoded in each rightly answered prompt."""
    repairs = [attempt.repaired for attempt in forced if attempt.condition == "control"]
    by_controls = np.array(repairs, dtype=bool).reshape(-1, len(errors)).T  # [error, control]
    share_decoded = decoded_when_right.mean() if len(decoded_when_right) else np.nan
    return kinds_table(errors, by_controls, share_decoded)


def _decoded(
    experiment: Experiment, prompts: Dataset, split: Split, in_test: np.ndarray, heads: Sequence[Head]
) -> np.ndarray | None:
    """Say whether each prompt's rule is decoded, by a fit on the part of the split that the prompt is not in."""
    decoded = np.zeros(len(prompts), dtype=bool)
    for in_part, other_part in ((in_test, split.discovery), (~in_test, split.test)):
        if not in_part.any():
            continue
        of_part = rule_is_decoded(experiment, other_part, prompts.take(np.flatnonzero(in_part)), heads)
        if of_part is None:
            return None
        decoded[in_part] = of_part
    return decoded


def _repairs(experiment: Experiment, errors: Dataset, variants: Sequence[Variant]) -> np.ndarray:
    """Say whether each variant makes the correct token the top one, as [error, variant]."""
    return sweep(experiment, errors, variants, [ACCURACY]).of(ACCURACY)[:, 1:]


def _force_attention(
    experiment: Experiment, errors: Dataset, discovery: Dataset, target: tuple[Head, ...], controls: int
) -> list[Attempt]:
    """Point the target, its single heads and its controls at the correct source, and then the target at the wrong."""
    norms = output_norms(experiment, discovery, (-1,))
    matched = matched_controls(target, norms, experiment.model.cfg, controls)
    head_sets = [("target", target)]
    if len(target) > 1:
        head_sets += [("single", (head,)) for head in target]
    head_sets += [("control", control.heads) for control in matched]
    head_sets.append(("wrong_source", target))

    repaired = np.empty((len(errors), len(head_sets)), dtype=bool)
    for length in sorted({len(error.tokens) for error in errors}):  # a pattern has a weight for each token
        rows = [row for row, error in enumerate(errors) if len(error.tokens) == length]
        of_length = errors.take(rows)
        on_correct = np.array([_evenly_on(error.correct_id, error.ids) for error in of_length])
        on_wrong = np.array([_evenly_on(error.wrong_id, error.ids) for error in of_length])
        variants = []
        for condition, heads in head_sets:
            patterns = on_wrong if condition == "wrong_source" else on_correct
            variants.append([Set(At(experiment.model.mixing, *head, "final"), patterns) for head in heads])
        repaired[rows] = _repairs(experiment, of_length, variants)
    return [
        Attempt("attention", condition, column, heads=format_heads(heads))
        for (condition, heads), column in zip(head_sets, repaired.T, strict=True)
    ]


def _evenly_on(token: int, tokens: Ids) -> np.ndarray:
    """Make a row of attention that is spread evenly over a token's occurrences."""
    is_token = np.equal(tokens, token)
    return is_token / is_token.sum()


def _diagnose(
    experiment: Experiment, rows: pd.DataFrame, errors: Dataset, target: tuple[Head, ...], repaired: np.ndarray
) -> pd.DataFrame:
    """Add to each error's row the target's summed routing, and why those heads failed."""
    per_head, _, _ = measure_routing(experiment, errors)
    is_target = [head in target for head in all_heads(experiment.model.cfg)]
    routing = per_head["routing"][:, is_target].sum(1)
    if_repaired = np.where(routing > 0, TOO_WEAKLY, WRONG_PLACE)
    return rows.assign(summed_routing=routing, diagnosis=np.where(repaired, if_repaired, NOTHING_USABLE))


def _steer(experiment: Experiment, errors: Dataset, split: Split, in_test: list[bool], controls: int) -> list[Attempt]:
    """Steer each error by a direction from the part of the split that it is not in. That needs two rules.

    `in_test` says of each error whether it is in the test part.
    """
    other_part = {True: split.discovery, False: split.test}
    sides = sorted(set(in_test))
    rules = sorted(_rules_in(split.discovery) | _rules_in(split.test))
    if len(rules) != 2 or any(len(_rules_in(other_part[side])) != 2 for side in sides):
        return []

    first_rule = split.discovery[0].rule
    grid = list(np.ndindex(1 + controls, experiment.model.cfg.n_layers))  # direction 0 is the rule's, and not random
    repaired = np.empty((len(errors), len(grid)), dtype=bool)
    for side in sides:
        directions = _directions(experiment, other_part[side], first_rule, controls)
        for rule in rules:
            rows = [row for row, error in enumerate(errors) if error.rule == rule and in_test[row] == side]
            if not rows:
                continue
            # The directions point toward the first rule, so errors under the other get their opposites.
            sign = 1 if rule == first_rule else -1
            variants = [
                Add(At("resid_post", layer, positions="final"), sign * directions[number, layer])
                for number, layer in grid
            ]
            repaired[rows] = _repairs(experiment, errors.take(rows), variants)
    return [
        Attempt("steering", "control" if number else "target", column, layer=layer)
        for (number, layer), column in zip(grid, repaired.T, strict=True)
    ]


def _rules_in(prompts: Dataset) -> set[str]:
    return {prompt.rule for prompt in prompts}


def _directions(experiment: Experiment, prompts: Dataset, rule: str, controls: int) -> torch.Tensor:
    """Give the rule's direction, and then random ones of the same length, as [direction, layer, width].

    The rule's direction is the mean residual under `rule` minus the mean under the other rule.
    """
    read = partial(Engine.outputs, positions=(-1,), hook="hook_resid_post")
    residuals = experiment.rows(read, prompts, "residuals")[:, :, 0, 0]  # [prompt, layer, width]
    follows = torch.from_numpy(follows_rule(prompts, rule))
    direction = residuals[follows].mean(0) - residuals[~follows].mean(0)
    generator = torch.Generator().manual_seed(experiment.options.seed)
    noise = torch.randn(controls, *direction.shape, generator=generator)
    random_directions = noise * direction.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
    return torch.cat([direction[None], random_directions])


def _tables(errors: pd.DataFrame, attempts: list[Attempt]) -> Tables:
    described = _describe_attempts(attempts)
    repaired = np.stack([attempt.repaired for attempt in attempts], axis=1)
    summary = summarise_by_rule(errors, described, {"repaired": repaired})
    return {
        "rescue": summary.assign(count=(summary.repaired * summary.n).round().astype(int)),
        "rescue_tests": _against_controls(errors, described, repaired),
        "rescue_errors": errors.reset_index(drop=True),
        "rescue_prompts": per_prompt(errors[["trial", "set", "rule"]], described, {"repaired": repaired}),
    }


def _describe_attempts(attempts: list[Attempt]) -> pd.DataFrame:
    """Make a row for each attempt, and number the controls within each method and layer."""
    rows = [(attempt.method, attempt.condition, attempt.heads or np.nan, attempt.layer) for attempt in attempts]
    described = pd.DataFrame(rows, columns=["method", "condition", "heads", "layer"]).astype({"layer": float})
    controls = described[described.condition == "control"]
    numbers = controls.groupby(["method", "layer"], dropna=False).cumcount()
    return described.assign(control=numbers).astype({"layer": "Int64", "control": "Int64"})


def _against_controls(errors: pd.DataFrame, attempts: pd.DataFrame, repaired: np.ndarray) -> pd.DataFrame:
    """Test the target against its controls, for each rule, method and layer. `repaired` is [error, attempt]."""
    tests = []
    for rule, mask in by_rule(errors.rule):
        clusters = errors["set"].to_numpy()[mask]
        of_rule = repaired[mask]
        for (method, layer), group in attempts.groupby(["method", "layer"], dropna=False):
            target = group.index[group.condition == "target"][0]
            controls = group.index[group.condition == "control"]
            key = {"rule": rule, "method": method, "layer": layer, "n": len(clusters)}
            tests.append(key | stats.against_controls(of_rule[:, target], of_rule[:, controls], clusters))
    return pd.DataFrame(tests).astype({"layer": "Int64"})
