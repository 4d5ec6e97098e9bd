"""Why is a prompt answered wrongly? Repair it by force, and see what it takes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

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
from interp.plots.figure import Figure
from interp.plots.panels import BLUE, VERMILION, Bars, Panel, Plot, Series
from interp.plots.series import UNIT_RANGE, counts, curve, layer_ticks, spread, styles_of
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import by_rule, per_prompt, summarise_by_rule
from interp.results.tables import Tables
from interp.studies.identity_rules.behaviour import describe_trials
from interp.studies.identity_rules.error_kinds import KINDS, kinds_of, kinds_table, rule_is_decoded

_DIAGNOSES = ("looked in the wrong place", "looked too weakly", "sent nothing usable")
Attempt = tuple[dict[str, Any], np.ndarray]  # what was done, and which errors it repaired


@analysis(
    tables={
        "rescue": "rule method condition heads layer control",
        "rescue_tests": "rule method layer",
        "rescue_kinds": "rule",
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
    split = experiment.split(dataset)
    tested = dataset if named else split.test  # with no heads to choose, no row of a table is held out
    trials = describe_trials(experiment, tested, experiment.rows(scoring.predictions, tested, "predictions"))
    errs, in_test = (trials.outcome != "correct").to_numpy(), split.is_test if named else np.ones(len(tested), bool)
    rows, errors = trials[errs], tested.take(np.flatnonzero(errs))
    if not errors:
        raise NotApplicableError(f"{experiment.name} makes no errors to repair. Use more prompts, or fewer shots.")
    target = named or discover(experiment, split.discovery, top).heads
    attempts, kinds = list[Attempt](), {}
    if target and all(error.correct_id in error.ids and error.wrong_id in error.ids for error in errors):
        attempts += _forced(experiment, errors, split.discovery, target, controls)
        rows = _diagnose(experiment, rows, errors, target, repaired=attempts[0][1])
        if (decoded := _decoded(experiment, tested, split, in_test, target)) is not None:
            rows = rows.assign(kind=kinds_of(decoded[errs], attempts[0][1]))
            by_controls = np.array([own for each, own in attempts if each["condition"] == "control"], dtype=bool)
            when_right = decoded[~errs].mean() if (~errs).any() else np.nan
            kinds["rescue_kinds"] = kinds_table(rows, by_controls.reshape(-1, len(rows)).T, when_right)
    else:
        experiment.note("attention is not forced: that needs routing heads, and both answers to stand in each prompt.")
    attempts += _steered(experiment, errors, split, in_test[errs].tolist(), controls) if steers else []
    if not attempts:
        raise NotApplicableError(
            f"Nothing can be tried on {experiment.name}. Name heads, or give prompts of two rules."
        )
    return _tables(rows, attempts) | kinds


def _decoded(
    experiment: Experiment, prompts: Dataset, split: Split, in_test: np.ndarray, heads: Sequence[Head]
) -> np.ndarray | None:
    """Each prompt's rule is decoded by a fit on the part of the prompts that it is not in."""
    decoded = np.zeros(len(prompts), dtype=bool)
    for own, fitting in ((in_test, split.discovery), (~in_test, split.test)):
        if own.any():
            if (found := rule_is_decoded(experiment, fitting, prompts.take(np.flatnonzero(own)), heads)) is None:
                return None
            decoded[own] = found
    return decoded


def _repairs(experiment: Experiment, errors: Dataset, variants: Sequence[Variant]) -> np.ndarray:
    """Whether each variant makes the correct token the top one, [error, variant]."""
    return sweep(experiment, errors, variants, [ACCURACY]).of(ACCURACY)[:, 1:]


def _forced(
    experiment: Experiment, errors: Dataset, discovery: Dataset, target: tuple[Head, ...], controls: int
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
        repaired[rows] = _repairs(experiment, errors.take(rows), variants)
    return [
        ({"method": "attention", "condition": condition, "heads": format_heads(heads)}, column)
        for (condition, heads), column in zip(sets, repaired.T, strict=True)
    ]


def _evenly_on(cases: Sequence[tuple[Ids, int]]) -> np.ndarray:
    """For each prompt and token: attention that is spread evenly over that token's occurrences."""
    there = np.array([np.equal(tokens, token) for tokens, token in cases])
    return there / there.sum(1, keepdims=True)


def _diagnose(
    experiment: Experiment, rows: pd.DataFrame, errors: Dataset, target: tuple[Head, ...], repaired: np.ndarray
) -> pd.DataFrame:
    by_head = measure_routing(experiment, errors)[0]["routing"]
    routing = by_head[:, [head in target for head in all_heads(experiment.model.cfg)]].sum(1)
    looked = np.where(routing > 0, "looked too weakly", "looked in the wrong place")
    return rows.assign(summed_routing=routing, diagnosis=np.where(repaired, looked, "sent nothing usable"))


def _steered(experiment: Experiment, errors: Dataset, split: Split, sides: list[bool], controls: int) -> list[Attempt]:
    """Each error is steered by a direction from the part of the prompts that it is not in. That needs two rules.

    `sides` says of each whether it is in the test part.
    """
    parts = {True: split.discovery, False: split.test}
    rules = sorted({prompt.rule for part in parts.values() for prompt in part})
    if len(rules) != 2 or any(len({prompt.rule for prompt in parts[side]}) != 2 for side in set(sides)):
        return []
    first = split.discovery[0].rule
    grid = list(np.ndindex(1 + controls, experiment.model.cfg.n_layers))
    repaired = np.empty((len(errors), len(grid)), dtype=bool)
    for side in sorted(set(sides)):
        directions = _directions(experiment, parts[side], first, controls)
        for rule in rules:
            # The directions point toward the first rule, so errors under the other get their opposites.
            sign = 1 if rule == first else -1
            variants = [Add(At("resid_post", at, positions="final"), sign * directions[each, at]) for each, at in grid]
            if rows := [row for row, error in enumerate(errors) if (error.rule, sides[row]) == (rule, side)]:
                repaired[rows] = _repairs(experiment, errors.take(rows), variants)
    return [
        ({"method": "steering", "condition": "control" if number else "target", "layer": layer}, column)
        for (number, layer), column in zip(grid, repaired.T, strict=True)
    ]


def _directions(experiment: Experiment, prompts: Dataset, rule: str, controls: int) -> torch.Tensor:
    """The mean residual under `rule` less that under the other, then random ones as long. [direction, layer, width]."""
    read = partial(Engine.outputs, positions=(-1,), hook="hook_resid_post")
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
    summary = summarise_by_rule(errors, described, {"repaired": repaired})
    return {
        "rescue": summary.assign(count=(summary.repaired * summary.n).round().astype(int)),
        "rescue_tests": pd.DataFrame(tests).astype({"layer": "Int64"}),
        "rescue_errors": errors.reset_index(drop=True),
        "rescue_prompts": per_prompt(errors[["trial", "set", "rule"]], described, {"repaired": repaired}),
    }


@chart("rescue", "rescue")
def draw_rescue(tables: Mapping[str, pd.DataFrame]) -> Figure:
    pooled, errors = tables["rescue"].query("rule == 'all'"), tables["rescue_errors"]
    panels: list[Panel] = []
    for model, rows in pooled.groupby("model", sort=False):
        forced, steered = (rows[rows.method == method] for method in ("attention", "steering"))
        if len(forced):
            panels += [_forced_bars(model, forced), _diagnoses(model, errors[errors.model == model])]
        if len(steered):
            series = spread("random directions", steered[steered.condition == "control"], "layer", "repaired")
            series.append(curve("rule direction", steered[steered.condition == "target"], "layer", "repaired", BLUE))
            title = f"{model}\nsteering"
            panels.append(
                Plot(
                    title=title,
                    x_label="after layer",
                    y_label="share repaired",
                    series=series,
                    y_range=UNIT_RANGE,
                    x_ticks=layer_ticks(steered),
                )
            )
    caption = (
        f"Of the prompts that the model gets wrong (n = {counts(pooled.n)}), the share that become right when heads "
        "are made to attend to the correct source, or when the rule's mean direction is added. Whiskers are 95% "
        "intervals, and for controls their range."
    )
    return Figure("Rescue", caption, panels, min(3, len(panels)))


def _forced_bars(model: str, rows: pd.DataFrame) -> Bars:
    bars = {}
    for label, condition in (("target\nheads", "target"), ("wrong\nsource", "wrong_source")):
        bars[label] = rows[rows.condition == condition][["repaired", "repaired_low", "repaired_high"]].iloc[0].tolist()
    if len(controls := rows[rows.condition == "control"].repaired):
        bars["control\nheads"] = [controls.mean(), controls.min(), controls.max()]
    share, low, high = zip(*bars.values(), strict=True)
    series = Series("forced attention", list(range(len(bars))), share, VERMILION, low, high, "none")
    title = f"{model}\nforcing {rows.heads.iloc[0].replace(',', ', ')}"
    return Bars(title=title, y_label="share repaired", series=[series], categories=list(bars), y_range=(0, 1.03))


def _diagnoses(model: str, errors: pd.DataFrame) -> Bars:
    series = Series("errors", list(range(3)), [int((errors.diagnosis == each).sum()) for each in _DIAGNOSES], "#555555")
    categories = ["looked in\nthe wrong\nplace", "looked\ntoo\nweakly", "sent\nnothing\nusable"]
    return Bars(title=f"{model}\nwhy those heads failed", y_label="errors", series=[series], categories=categories)


@chart("error-kinds", "rescue_kinds")
def draw_kinds(table: pd.DataFrame) -> Figure:
    table, columns = table[table.rule == "all"], [*KINDS, "routing_by_controls"]
    styles, series = styles_of(table.model), []
    for _, row in table.iterrows():
        share, low, high = ([row[f"{name}{end}"] for name in columns] for end in ("", "_low", "_high"))
        series.append(Series(row.model, list(range(len(columns))), share, styles[row.model][0], low, high, "none"))
    names = ["represen-\ntation", "routing", "read-out", "routing, by\ncontrols"]
    caption = (
        "An error is of representation if the rule cannot be decoded at the final position. Otherwise it is of routing "
        "if pointing the retrieval heads at the right token mends it, and of read-out if not. The last bar points "
        f"matched control heads instead. Whiskers are 95% intervals; n = {counts(table.n)} errors."
    )
    return Figure("Errors by kind", caption, [Bars(y_label="share of errors", series=series, categories=names)], 1)
