"""Does ablating or amplifying some heads matter more than doing so to others like them?"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd

from interp import stats
from interp.analyses.routing import discover
from interp.arguments import Controls, Count, Shots
from interp.data.columns import ANSWERS, Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import Positions, PositionsLike, format_positions, parse_positions
from interp.edits import At, Edit, Mean, Patch, Scale
from interp.engine.controls import Control, equalising_shares, matched_controls, output_norms
from interp.engine.experiment import Experiment
from interp.engine.means import with_random_donors
from interp.engine.sweep import sweep
from interp.engine.variants import positions_in
from interp.errors import InterpError, NotApplicableError
from interp.metrics import ACCURACY, MARGIN, Metric, MetricLike
from interp.models.heads import Head, HeadNames, all_heads, format_heads, parse_heads
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.panels import SKY, VERMILION, Bars, Plot, Series
from interp.plots.series import UNIT_RANGE, bars, counts, curve, rule_styles, spread
from interp.results.catalogue import chart
from interp.results.compact import narrowed
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list
from interp.results.summaries import Measure, by_rule, clusters_of, per_prompt, summarise_by_rule
from interp.results.tables import Tables, labelled

Mode = Literal["zero", "mean", "resample", "scale"]
SCALES = (0.0, 0.5, 1.5, 2.0, 4.0)
_LABELS = "shots selection positions"


@dataclass(frozen=True)
class Condition:
    """One thing that is done to a set of heads."""

    mode: str
    scale: float | None = None  # None where z is replaced

    def variant(self, heads: Sequence[Head], positions: Positions, shares: Sequence[float] = ()) -> list[Edit]:
        """`shares` say how far each head's edit goes."""
        where = [At("z", head.layer, head.index, positions) for head in heads]
        replaced = Mean if self.mode == "mean" else Patch
        edits = [replaced(at) if self.scale is None else Scale(at, self.scale) for at in where]
        return [edit.partly(share) for edit, share in zip(edits, shares or [1] * len(edits), strict=True)]

    def norms(self, experiment: Experiment, prompts: Dataset, positions: Positions) -> dict[Head, float]:
        """For each head, a multiple of how large a change this makes."""
        return output_norms(experiment, prompts, positions, centred=self.scale is None)


@analysis(
    tables={
        "interventions": f"{_LABELS} rule condition control mode scale",
        "interventions_tests": f"{_LABELS} rule mode scale measure",
        "interventions_prompts": f"{_LABELS} trial condition control mode scale",
    },
    printed=Printed(
        "model rule condition mode scale n clusters accuracy forced_choice margin value", "condition != 'control'"
    ),
)
def intervene(
    model: Models,
    *,
    heads: HeadNames | None = None,
    stream: Literal["sensory", "relational"] | None = None,
    mode: Mode | Sequence[Mode] | None = None,
    scale: float | Sequence[float] | None = None,
    positions: PositionsLike = "final",
    metric: MetricLike = "margin",
    controls: Controls = 199,
    shots: Shots = 4,
    prompts: Count = 200,
    data: Data | None = None,
    columns: Renaming | None = None,
    top: Count | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Ablate or amplify a set of heads, beside control sets of the same layers and streams, changed by as much.

    Args:
        heads: Such as `9.6,9.9`. By default the positive-routing heads, chosen as by `interp.route`.
        stream: `sensory` or `relational`, for every head of that stream.
        mode: What the heads' outputs become: `zero`; their `mean` over the donors, or else over other prompts; a
            `resample` from one of those; or a multiple (`scale`). May be several. By default `mean` and `scale`.
        scale: The multiple. May be several, and by default is 0, 0.5, 1.5, 2 and 4. Given alone, it selects the mode
            `scale`.
        positions: Where: indices, `final`, `all`, or a name from the task or from the data.
        metric: A further thing to measure, in the column `value`: `probability`, `logprob`, `kl` or a function, as for
            `interp.sweep`.
        controls: How many control sets, if so many exist.
        prompts: How many for each rule. As many again are drawn to choose heads, and to give means and resamples.

    Returns:
        `interventions`: `accuracy`, `forced_choice` and `margin` at baseline, and for the target and each control set
        under each condition. `interventions_tests`: the target's `change`, how far that is `beyond_controls`, and its
        rank among them. `interventions_prompts`: each prompt's values.

    Example:
        >>> import interp
        >>> result = interp.intervene("dat-tiny", heads="1.1", mode="mean", positions="query", controls=3, prompts=20)
        >>> result.table.condition.unique().tolist()
        ['baseline', 'target', 'control']
    """
    conditions, measured, where = parse_conditions(mode, scale), Metric.of(metric), parse_positions(positions)

    def analyse(experiment: Experiment) -> Tables:
        named = _named_heads(experiment, heads, stream)
        if not named and not experiment.model.reads_text:
            raise NotApplicableError(f"{experiment.name} has no tokens to route. Name the heads, or a stream.")
        uses = ["donor"] * any(each.scale is None for each in conditions)
        dataset = experiment.dataset(
            shots, prompts, measured.reads if named else ANSWERS, uses, single_tokens=not named
        )
        for prompt in dataset:
            prompt.resolve(where)
        # Where nothing is chosen, no row of a table need be held out.
        discovery, test = (dataset, dataset) if named and not dataset.drawn else experiment.split(dataset)[:2]
        target = named or discover(experiment, discovery, top).heads
        if not target:
            raise NotApplicableError(
                f"No head of {experiment.name} routes significantly above zero. Use more prompts, or name the heads."
            )
        selection = stream or ("named" if named else "positive_routing")
        return intervention_tables(
            experiment, discovery, test, target, selection, conditions, controls, where, measured
        )

    return run_analysis(analyse)


def parse_conditions(mode: str | Sequence[str] | None, scale: float | Sequence[float] | None) -> list[Condition]:
    modes = as_list(mode or (("mean", "scale") if scale is None else "scale"))
    scales = as_list(SCALES if scale is None else scale)
    if not scales:
        raise InterpError("scale is empty. Give one or more finite numbers.")
    if scale is not None and "scale" not in modes:
        raise InterpError(f"A scale has no effect in the mode {modes[0]}. Add the mode scale, or leave the scale out.")
    factors: dict[str, list[float | None]] = {"scale": [float(each) for each in scales], "zero": [0.0]}
    return list(dict.fromkeys(Condition(each, factor) for each in modes for factor in factors.get(each, [None])))


def _named_heads(experiment: Experiment, heads: HeadNames | None, stream: str | None) -> tuple[Head, ...]:
    cfg = experiment.model.cfg
    if stream is None:
        return () if heads is None else parse_heads(heads, cfg)
    found = tuple(head for head in all_heads(cfg) if head.stream(cfg) == stream)
    if not found:
        raise NotApplicableError(
            f"{experiment.name} has no {stream} heads. Choose the other stream, or name the heads."
        )
    return found


def intervention_tables(
    experiment: Experiment,
    discovery: Dataset,
    prompts: Dataset,
    target: tuple[Head, ...],
    selection: str,
    conditions: Sequence[Condition],
    n_controls: int,
    positions: Positions = ("final",),
    metric: Metric = MARGIN,
) -> Tables:
    """Measured on `prompts`. The discovery prompts match the controls, and they or their donors give the means."""
    where = positions_in(experiment.model, positions)
    norms = output_norms(experiment, discovery, where) if n_controls else {}
    controls = matched_controls(target, norms, experiment.model.cfg, n_controls)
    if len(controls) < n_controls:
        experiment.note(
            f"{len(controls)} matched control sets exist, of {n_controls} asked for, "
            f"so no rank can give a p below {1 / (len(controls) + 1):.2g}."
        )
    if any(condition.mode == "resample" for condition in conditions):
        prompts = with_random_donors(experiment, prompts, discovery, where)
    replacing = next((each for each in conditions if each.scale is None and controls), None)
    centred, variants = replacing.norms(experiment, discovery, where) if replacing else {}, []
    for condition in conditions:  # damage grows with the size of a change, so a control's is made the target's
        shares = [
            equalising_shares(each.heads, target, centred if condition.scale is None else norms) for each in controls
        ]
        variants.append(condition.variant(target, where))
        variants += [condition.variant(each.heads, where, own) for each, own in zip(controls, shares, strict=True)]
    usual = [each for each in (ACCURACY, MARGIN) if all(getattr(p, name) for p in prompts for name in each.reads)]
    metrics = usual if metric in usual else [*usual, metric]
    swept = sweep(experiment, prompts, variants, metrics, reference=discovery.reference)
    measured, trials, reads_donors = swept.values, swept.trials, swept.reads_donors

    # One column for each run: the baseline once, then every set under every condition.
    found = {each.name if each in usual else "value": measured[..., index] for index, each in enumerate(metrics)}
    values = {"accuracy": found["accuracy"] > 0} if "accuracy" in found else {}
    values |= {"forced_choice": found["margin"] > 0} if "margin" in found else {}
    values |= {name: narrowed(each) for name, each in found.items() if name != "accuracy"}
    del swept, measured, found  # they take several times the room of `values`
    runs = _describe_runs(target, controls, conditions)
    saved = {
        "correct" if name == "accuracy" else name: each for name, each in values.items() if name != "forced_choice"
    }
    measures = {name: Measure(of_runs, reads_donors=reads_donors) for name, of_runs in values.items()}
    if "value" in measures:
        measures["value"] = replace(measures["value"], bounds=metric.bounds)
    summary = summarise_by_rule(trials, runs, measures)
    tables = {
        "interventions": summary.assign(metric=metric.name) if "value" in values else summary,
        "interventions_tests": _against_controls(conditions, trials, values, metric).assign(heads=format_heads(target)),
        "interventions_prompts": per_prompt(trials, runs[["condition", "control", "mode", "scale"]], saved),
    }
    label = "all" if where == ("all",) else format_positions(positions)
    return labelled(tables, shots=prompts.shots, selection=selection, positions=label)


def _describe_runs(target: tuple[Head, ...], controls: list[Control], conditions: Sequence[Condition]) -> pd.DataFrame:
    sets: list[dict[str, Any]] = [{"condition": "target", "heads": format_heads(target)}]
    sets += [
        {"condition": "control", "control": number, **asdict(control), "heads": format_heads(control.heads)}
        for number, control in enumerate(controls)
    ]
    rows = [{"condition": "baseline", "heads": "", "mode": "none", "scale": 1.0}]
    rows += [each | asdict(condition) for condition in conditions for each in sets]
    names = ["condition", "control", "heads", "mode", "scale", "same_layer", "same_stream", "norm_ratio"]
    return pd.DataFrame(rows, columns=names).astype({"control": "Int64", "scale": float})


def _against_controls(
    conditions: Sequence[Condition], trials: pd.DataFrame, values: Mapping[str, np.ndarray], metric: Metric
) -> pd.DataFrame:
    """Compare the target with the baseline and with the controls, paired by prompt, and rank it among the controls."""
    rows = []
    for rule, prompts in by_rule(trials.rule):
        for index, condition in enumerate(conditions):
            reads_donors = condition.mode == "resample"
            clusters = (clusters_of(trials) if reads_donors else trials["set"].to_numpy())[prompts]
            for measure, of_runs in values.items():
                baseline = of_runs[prompts, 0]
                runs = np.split(of_runs[:, 1:], len(conditions), axis=1)[index][prompts]
                target = runs[:, 0]
                change = stats.average(target, clusters) - stats.average(baseline, clusters)
                if measure == "value":
                    change = replace(change, bounds=metric.effect_bounds)
                rows.append(
                    {"rule": rule, **asdict(condition), "measure": measure, "n": len(clusters)}
                    | change.columns("change")
                    | stats.against_controls(target, runs[:, 1:], clusters)
                )
    return pd.DataFrame(rows).astype({"scale": float})


@chart("dose-response", "interventions", when=lambda table: "margin" in table and "scale" in set(table["mode"]))
def draw_dose_response(table: pd.DataFrame) -> Figure:
    """For a table that has the mode `scale`."""
    rules, panels = list(rule_styles(table.rule)), []
    scaled = table[table["mode"] == "scale"]
    for (model, selection), rows in scaled.groupby(["model", "selection"], sort=False):
        baselines = table[(table.model == model) & (table.selection == selection) & (table.condition == "baseline")]
        for rule in dict.fromkeys([*rules, "all"]):
            part, baseline = rows[rows.rule == rule], baselines[baselines.rule == rule]
            target, controls = (
                pd.concat([part[part.condition == condition], baseline]).sort_values("scale")
                for condition in ("target", "control")
            )
            series = (
                spread("controls: mean and range", controls, "scale", "forced_choice") if part.control.nunique() else []
            )
            series.append(curve("target heads", target, "scale", "forced_choice", VERMILION))
            title, axis = f"{model}\n{'all rules' if rule == 'all' else rule}", "scale of the heads' output"
            panels.append(Plot(title=title, x_label=axis, y_label="forced choice", series=series, y_range=UNIT_RANGE))
    sets = scaled.groupby(["model", "selection"]).control.nunique()
    caption = (
        "The share of prompts in which the correct token beats the wrong one, as the heads' outputs are scaled; 1 "
        f"leaves the model as it is. Bars are 95% intervals; n = {counts(scaled[scaled.rule.isin(rules)].n)} a rule, "
        f"and there are {counts(sets)} control sets."
    )
    return Figure("Dose and response", caption, panels, min(3, len({*rules, "all"})))


@chart("ablation", "interventions", when=lambda table: "margin" in table and set(table["mode"]) - {"scale", "none"})
def draw_ablation(table: pd.DataFrame) -> Figure:
    """For a table that has any of the modes that ablate."""
    panels = []
    ablated = table[~table["mode"].isin(["scale", "none"])]
    for (model, selection, mode), rows in ablated.groupby(["model", "selection", "mode"], sort=False):
        baseline = table[(table.model == model) & (table.selection == selection) & (table.condition == "baseline")]
        target, controls = rows[rows.condition == "target"], rows[rows.condition == "control"]
        x = np.arange(len(target))
        series = [bars("baseline", baseline, "margin", SKY), bars("target ablated", target, "margin", VERMILION)]
        if len(controls):
            over = controls.groupby("rule", sort=False).margin.agg(["mean", "min", "max"])
            series.append(Series("controls ablated", x, over["mean"], "#BBBBBB", over["min"], over["max"], "none"))
        title = f"{model}\n{selection.replace('_', '-')} heads, {mode}"
        panels.append(Bars(title=title, y_label="margin (logits)", series=series, categories=list(target.rule)))
    caption = (
        "The mean of logit(correct) − logit(wrong). Whiskers are 95% intervals, and for the controls the range over "
        f"their sets. n = {counts(ablated[ablated.rule == 'all'].n)} prompts in all."
    )
    return by_model("Ablation", caption, panels)
