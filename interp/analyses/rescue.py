"""Why is a prompt answered wrongly? Repair it by force, and see what it takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from interp import stats
from interp.analyses.behaviour import describe_trials
from interp.analyses.routing import discover, measure_routing, prompt_arguments
from interp.arguments import Controls, Count, Shots
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.data.workload import Workload
from interp.edits import Add, At, Set
from interp.engine import metrics
from interp.engine.controls import matched_controls, output_norms
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.metrics import ACCURACY
from interp.engine.sweep import run_variants
from interp.engine.variants import Variant
from interp.errors import NotApplicableError
from interp.io.records import Table
from interp.models.heads import Head, HeadNames, all_heads, format_heads, parse_heads
from interp.models.text import Ids
from interp.results.declaration import Printed, analysis
from interp.results.result import Result
from interp.results.session import Models, run_analysis
from interp.results.summaries import by_rule, per_prompt, summarise
from interp.results.tables import Tables

Attempt = tuple[dict[str, Any], np.ndarray]  # what was done, and which errors it repaired


@analysis(
    keys={
        "rescue": "rule method condition heads layer control",
        "rescue_tests": "rule method layer",
        "rescue_errors": "trial",
        "rescue_prompts": "trial method condition heads layer control",
    },
    printed=Printed("model method condition heads layer n count repaired", "rule == 'all' and condition != 'control'"),
)
def rescue(
    model: Models,
    *,
    heads: HeadNames | None = None,
    controls: Controls = 19,
    shots: Shots = 4,
    prompts: Count = 200,
    prompts_file: Table | None = None,
    top: Count | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Count the errors that an intervention at the final position repairs, against controls.

    One intervention forces heads to attend to the correct source. If that repairs an error, they had looked in the
    wrong place; if not, they send nothing usable. The other adds the mean direction of the prompt's rule, after each
    layer in turn.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        heads: Whose attention to force, together and one by one. By default the positive-routing heads.
        controls: How many matched sets of heads, and how many random directions of the same length.
        shots: How many solved examples come before the query.
        prompts: How many for each rule. Only those that the model gets wrong are repaired.
        prompts_file: Your own prompts, in place of the task's: a table with the columns prompt, correct and wrong.
            Unless heads are named, a random half of it chooses them, and only the other half's errors are repaired.
        top: At most this many positive-routing heads. By default 5, or an eighth of a smaller model's heads.
        **options: The options of every analysis.

    Returns:
        `rescue`: the share `repaired` by each attempt. `rescue_tests`: the target against its controls.
        `rescue_errors`: each error, with a `diagnosis`. `rescue_prompts`: each error under each attempt.

    Example:
        >>> import interp
        >>> interp.rescue("dat-tiny-early", heads="2.0", controls=2, prompts=20).table.method.unique().tolist()
        ['attention', 'steering']
    """

    def analyse(experiment: Experiment) -> Tables:
        experiment.model.require_text("Rescue")
        named = None if heads is None else parse_heads(heads, experiment.model.cfg)
        load = experiment.workload(shots, prompts, prompts_file)
        load.require_discovery()
        tested = load.everything if named else load.test  # with no heads to choose, no row of a file is held out
        predicted = experiment.rows(metrics.predictions, tested, "predictions")
        rows = describe_trials(experiment, tested, predicted).query("outcome != 'correct'")
        errors = [tested[trial] for trial in rows.trial]
        if not errors:
            raise NotApplicableError(f"{experiment.name} makes no errors to repair. Use more prompts, or fewer shots.")
        target = named or discover(experiment, load.discovery, top).heads
        attempts: list[Attempt] = []
        if target and all(error.correct_id in error.ids and error.wrong_id in error.ids for error in errors):
            attempts += _forced(experiment, errors, load.discovery, target, controls)
            rows = _diagnose(experiment, rows, errors, target, repaired=attempts[0][1])
        else:
            experiment.note(
                "attention is not forced: that needs routing heads, and both answers to stand in each prompt."
            )
        attempts += _steered(experiment, errors, load, controls)
        if not attempts:
            raise NotApplicableError(
                f"Nothing can be tried on {experiment.name}. Name heads, or give prompts of two rules."
            )
        return _tables(rows, attempts)

    arguments = {"heads": heads, "controls": controls} | prompt_arguments(shots, prompts, prompts_file, top)
    return run_analysis("rescue", model, arguments, options, analyse)


def _repairs(experiment: Experiment, errors: Sequence[Prompt], variants: Sequence[Variant]) -> np.ndarray:
    """Whether each variant makes the correct token the top one, [error, variant]."""
    return run_variants(experiment, errors, variants, [ACCURACY])[:, 1:, 0].numpy() > 0


def _forced(
    experiment: Experiment, errors: list[Prompt], discovery: list[Prompt], target: tuple[Head, ...], controls: int
) -> list[Attempt]:
    matched = matched_controls(target, output_norms(experiment, discovery, (-1,)), experiment.model.cfg, controls)
    sets = [("target", target), *(("single", (head,)) for head in target if len(target) > 1)]
    sets += [*(("control", control.heads) for control in matched), ("wrong_source", target)]
    repaired = np.empty((len(errors), len(sets)), dtype=bool)
    for length in sorted({len(error.tokens) for error in errors}):  # a pattern has a weight for each token
        rows = [row for row, error in enumerate(errors) if len(error.tokens) == length]
        right = _evenly_on([(errors[row].ids, errors[row].correct_id) for row in rows])
        wrong = _evenly_on([(errors[row].ids, errors[row].wrong_id) for row in rows])
        variants = [
            [
                Set(At(experiment.model.mixing, *head, "final"), wrong if name == "wrong_source" else right)
                for head in heads
            ]
            for name, heads in sets
        ]
        repaired[rows] = _repairs(experiment, [errors[row] for row in rows], variants)
    return [
        ({"method": "attention", "condition": condition, "heads": format_heads(heads)}, column)
        for (condition, heads), column in zip(sets, repaired.T, strict=True)
    ]


def _evenly_on(cases: Sequence[tuple[Ids, int]]) -> np.ndarray:
    """For each prompt and token: attention that is spread evenly over that token's occurrences."""
    there = np.array([np.equal(tokens, token) for tokens, token in cases])
    return there / there.sum(1, keepdims=True)


def _diagnose(
    experiment: Experiment, rows: pd.DataFrame, errors: list[Prompt], target: tuple[Head, ...], repaired: np.ndarray
) -> pd.DataFrame:
    by_head = measure_routing(experiment, errors)[0]["routing"]
    routing = by_head[:, [head in target for head in all_heads(experiment.model.cfg)]].sum(1)
    looked = np.where(routing > 0, "looked too weakly", "looked in the wrong place")
    return rows.assign(summed_routing=routing, diagnosis=np.where(repaired, looked, "sent nothing usable"))


def _steered(experiment: Experiment, errors: list[Prompt], load: Workload, controls: int) -> list[Attempt]:
    """Each error is steered by a direction from the part of the prompts that it is not in. That needs two rules."""
    parts, in_test = {True: load.discovery, False: load.test}, set(load.test)
    rules, sides = sorted({prompt.rule for prompt in load.everything}), [error in in_test for error in errors]
    if len(rules) != 2 or any(len({prompt.rule for prompt in parts[side]}) != 2 for side in set(sides)):
        return []
    first = load.discovery[0].rule
    grid = list(np.ndindex(1 + controls, experiment.model.cfg.n_layers))
    repaired = np.empty((len(errors), len(grid)), dtype=bool)
    for side in sorted(set(sides)):
        directions = _directions(experiment, parts[side], first, controls)
        for rule in rules:
            # The directions point toward the first rule, so errors under the other get their opposites.
            sign = 1 if rule == first else -1
            variants = [Add(At("resid_post", at, positions="final"), sign * directions[each, at]) for each, at in grid]
            if rows := [row for row, error in enumerate(errors) if (error.rule, sides[row]) == (rule, side)]:
                repaired[rows] = _repairs(experiment, [errors[row] for row in rows], variants)
    return [
        ({"method": "steering", "condition": "control" if number else "target", "layer": layer}, column)
        for (number, layer), column in zip(grid, repaired.T, strict=True)
    ]


def _directions(experiment: Experiment, prompts: list[Prompt], rule: str, controls: int) -> torch.Tensor:
    """The mean residual under `rule` less that under the other, then random ones as long. [direction, layer, width]."""
    read = partial(Engine.outputs, places=(-1,), hook="hook_resid_post")
    residuals = experiment.rows(read, prompts, "residuals")[:, :, 0, 0]
    follows = torch.tensor([prompt.rule == rule for prompt in prompts])
    direction = residuals[follows].mean(0) - residuals[~follows].mean(0)
    noise = torch.randn(controls, *direction.shape, generator=torch.Generator().manual_seed(experiment.options.seed))
    return torch.cat([direction[None], noise * direction.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)])


def _tables(errors: pd.DataFrame, attempts: list[Attempt]) -> Tables:
    described = pd.DataFrame([each for each, _ in attempts], columns=["method", "condition", "heads", "layer"])
    numbers = described[described.condition == "control"].groupby(["method", "layer"], dropna=False).cumcount()
    described = described.assign(control=numbers).astype({"layer": "Int64", "control": "Int64"})
    repaired, tests = np.stack([column for _, column in attempts], axis=1), []
    for rule, mask in by_rule(errors.rule):
        sets = errors["set"].to_numpy()[mask]
        for (method, layer), group in described.groupby(["method", "layer"], dropna=False):
            target, controls = (
                repaired[mask][:, group.index[group.condition == name]] for name in ("target", "control")
            )
            key = {"rule": rule, "method": method, "layer": layer, "n": len(sets)}
            tests.append(key | stats.against_controls(target[:, 0], controls, sets))
    return {
        "rescue": summarise(
            errors, described, {"repaired": repaired}, lambda mask, _: {"count": repaired[mask].sum(0)}
        ),
        "rescue_tests": pd.DataFrame(tests).astype({"layer": "Int64"}),
        "rescue_errors": errors.reset_index(drop=True),
        "rescue_prompts": per_prompt(errors[["trial", "set", "rule"]], described, {"repaired": repaired}),
    }
