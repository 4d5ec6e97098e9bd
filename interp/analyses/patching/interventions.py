"""Does ablating or amplifying some heads matter more than doing so to others like them?"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd

from interp import stats
from interp.analyses.patching import intervention_figures  # noqa: F401  (it declares the figures of these tables)
from interp.analyses.routing import discover
from interp.analyses.wording import NO_DONOR, describe_positions, describe_scores
from interp.arguments import Controls, Count, Shots
from interp.data.columns import ANSWERS, Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import Positions, PositionsLike, format_positions, parse_positions
from interp.edits import At, Edit, Mean, Patch, Scale
from interp.engine.controls import Control, equalising_shares, matched_controls, output_norms
from interp.engine.experiment import Experiment
from interp.engine.means import with_random_donors
from interp.engine.sweep import Swept, sweep
from interp.engine.targets import positions_in
from interp.errors import InterpError, NotApplicableError
from interp.metrics import ACCURACY, MARGIN, Metric, MetricLike
from interp.models.heads import Head, HeadNames, all_heads, format_heads, parse_heads
from interp.models.model import HookedModel
from interp.results.compact import narrowed
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list
from interp.results.statements import listed, setup_table
from interp.results.summaries import Measure, by_rule, clusters_of, per_prompt, summarise_by_rule
from interp.results.tables import Tables, labelled

Mode = Literal["zero", "mean", "resample", "scale"]
SCALES = (0.0, 0.5, 1.5, 2.0, 4.0)
_LABELS = "shots selection positions"
_DONE_TO_HEADS = {"zero": "set to zero", "mean": "replaced with its mean", "resample": "resampled", "scale": "scaled"}


@dataclass(frozen=True)
class Condition:
    """One thing that is done to a set of heads."""

    mode: str
    scale: float | None = None  # None where z is replaced

    @property
    def replaces(self) -> bool:
        """Whether the heads' outputs are replaced with those of other prompts, and not scaled."""
        return self.scale is None

    def variant(self, heads: Sequence[Head], positions: Positions, shares: Sequence[float] = ()) -> list[Edit]:
        """Make the edits that do this to the heads. `shares` say how far each head's edit goes."""
        edits = [self._edit(At("z", head.layer, head.index, positions)) for head in heads]
        shares = shares or [1] * len(edits)
        return [edit.partly(share) for edit, share in zip(edits, shares, strict=True)]

    def _edit(self, at: At) -> Edit:
        if self.scale is not None:
            return Scale(at, self.scale)
        return Mean(at) if self.mode == "mean" else Patch(at)

    def norms(self, experiment: Experiment, prompts: Dataset, positions: Positions) -> dict[Head, float]:
        """Give for each head a number that is proportional to the size of the change that this condition makes."""
        return output_norms(experiment, prompts, positions, centred=self.replaces)


@analysis(
    tables={
        "interventions": f"{_LABELS} rule condition control mode scale",
        "interventions_tests": f"{_LABELS} rule mode scale measure",
        "interventions_prompts": f"{_LABELS} trial condition control mode scale",
        "interventions_setup": "selection",
        "interventions_data": "trial",
        "interventions_reference": "trial",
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
        rank among them. `interventions_prompts`: each prompt's values. `interventions_setup`: what was edited and
        scored, in words. `interventions_data`: the prompts; in the mode `resample`, each has the donor that it drew.
        `interventions_reference`: in the mode `mean`, the prompts that were averaged.

    Example:
        >>> import interp
        >>> result = interp.intervene("dat-tiny", heads="1.1", mode="mean", positions="query", controls=3, prompts=20)
        >>> result.table.condition.unique().tolist()
        ['baseline', 'target', 'control']
    """
    conditions = parse_conditions(mode, scale)
    measured = Metric.of(metric)
    where = parse_positions(positions)
    modes = {condition.mode for condition in conditions}
    uses = ["donor"] if any(condition.replaces for condition in conditions) else []

    def analyse(experiment: Experiment) -> Tables:
        named = _named_heads(experiment, heads, stream)
        if not named and not experiment.model.reads_text:
            raise NotApplicableError(f"{experiment.name} has no tokens to route. Name the heads, or a stream.")
        needs = measured.reads if named else ANSWERS
        dataset = experiment.dataset(shots, prompts, needs, uses, single_tokens=not named)
        for prompt in dataset:
            prompt.resolve(where)  # which refuses positions that the prompt lacks
        if named and not dataset.drawn:  # where nothing is chosen, no row of a table need be held out
            discovery = test = dataset
        else:
            discovery, test, _ = experiment.split(dataset)
        target = named or _routing_heads(experiment, discovery, top)
        if "resample" in modes:
            test = with_random_donors(experiment, test, discovery, positions_in(experiment.model, where))

        selection = stream or ("named" if named else "positive_routing")
        tables = intervention_tables(
            experiment, discovery, test, target, selection, conditions, controls, where, measured
        )
        tables["interventions_data"] = test.describe(experiment.model)
        if "mean" in modes:
            texts = [experiment.model.describe(prompt.tokens) for prompt in discovery.reference]
            tables["interventions_reference"] = pd.DataFrame({"trial": range(len(texts)), "prompt": texts})
        return tables

    return run_analysis(analyse)


def parse_conditions(mode: str | Sequence[str] | None, scale: float | Sequence[float] | None) -> list[Condition]:
    """Turn the arguments `mode` and `scale` into a list of distinct conditions."""
    default_modes = ["mean", "scale"] if scale is None else ["scale"]
    modes = as_list(mode or default_modes)
    scales = as_list(SCALES if scale is None else scale)
    if not scales:
        raise InterpError("scale is empty. Give one or more finite numbers.")
    if scale is not None and "scale" not in modes:
        raise InterpError(f"A scale has no effect in the mode {modes[0]}. Add the mode scale, or leave the scale out.")
    conditions = []
    for name in modes:
        if name == "scale":
            conditions += [Condition(name, float(factor)) for factor in scales]
        else:
            conditions.append(Condition(name, 0.0 if name == "zero" else None))
    return list(dict.fromkeys(conditions))


def _named_heads(experiment: Experiment, heads: HeadNames | None, stream: str | None) -> tuple[Head, ...]:
    """Give the heads that the user named, one by one or by their stream. There may be none."""
    cfg = experiment.model.cfg
    if stream is None:
        return () if heads is None else parse_heads(heads, cfg)
    of_stream = tuple(head for head in all_heads(cfg) if head.stream(cfg) == stream)
    if not of_stream:
        raise NotApplicableError(
            f"{experiment.name} has no {stream} heads. Choose the other stream, or name the heads."
        )
    return of_stream


def _routing_heads(experiment: Experiment, discovery: Dataset, top: int | None) -> tuple[Head, ...]:
    heads = discover(experiment, discovery, top).heads
    if not heads:
        raise NotApplicableError(
            f"No head of {experiment.name} routes significantly above zero. Use more prompts, or name the heads."
        )
    return heads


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
    """Edit the target heads and their controls under each condition, and measure that on `prompts`.

    The discovery prompts match the controls, and they or their donors give the means. For the mode `resample`, the
    prompts must already have their random donors.
    """
    where = positions_in(experiment.model, positions)
    controls, variants = _controls_and_variants(experiment, discovery, target, conditions, n_controls, where)
    usual_metrics = [usual for usual in (ACCURACY, MARGIN) if _have_answers_for(prompts, usual)]
    metrics = usual_metrics if metric in usual_metrics else [*usual_metrics, metric]
    swept = sweep(experiment, prompts, variants, metrics, reference=discovery.reference)
    trials = swept.trials
    reads_donors = swept.reads_donors
    values = _values_by_measure(swept, usual_metrics)
    del swept  # it takes several times the room of `values`

    runs = _describe_runs(target, controls, conditions)
    measures = {name: Measure(of_runs, reads_donors=reads_donors) for name, of_runs in values.items()}
    if "value" in measures:
        measures["value"] = replace(measures["value"], bounds=metric.bounds)
    summary = summarise_by_rule(trials, runs, measures)
    tables = {
        "interventions": summary.assign(metric=metric.name) if "value" in values else summary,
        "interventions_tests": _against_controls(conditions, trials, values, metric).assign(heads=format_heads(target)),
        "interventions_prompts": _by_prompt(trials, runs, values),
    }
    label = "all" if where == ("all",) else format_positions(positions)
    tables = labelled(tables, shots=prompts.shots, selection=selection, positions=label)
    return tables | setup_table(
        "interventions",
        selection=selection,
        edit=_describe_edits(experiment.model, prompts, target, selection, conditions, positions),
        donor=_describe_sources(discovery, selection, conditions),
        score=describe_scores(metrics),
    )


def _controls_and_variants(
    experiment: Experiment,
    discovery: Dataset,
    target: tuple[Head, ...],
    conditions: Sequence[Condition],
    n_controls: int,
    positions: Positions,
) -> tuple[list[Control], list[list[Edit]]]:
    """Match control sets to the target. For each condition, the variants are the target's and then each control's."""
    norms = output_norms(experiment, discovery, positions) if n_controls else {}
    controls = matched_controls(target, norms, experiment.model.cfg, n_controls)
    if len(controls) < n_controls:
        experiment.note(
            f"{len(controls)} matched control sets exist, of {n_controls} asked for, "
            f"so no rank can give a p below {1 / (len(controls) + 1):.2g}."
        )
    centred_norms = {}
    if controls and any(condition.replaces for condition in conditions):
        centred_norms = output_norms(experiment, discovery, positions, centred=True)

    variants = []
    for condition in conditions:
        variants.append(condition.variant(target, positions))
        sizes = centred_norms if condition.replaces else norms
        for control in controls:  # damage grows with the size of a change, so a control's is made the target's
            shares = equalising_shares(control.heads, target, sizes)
            variants.append(condition.variant(control.heads, positions, shares))
    return controls, variants


def _have_answers_for(prompts: Dataset, metric: Metric) -> bool:
    return all(getattr(prompt, column) for prompt in prompts for column in metric.reads)


def _values_by_measure(swept: Swept, usual_metrics: Sequence[Metric]) -> dict[str, np.ndarray]:
    """Give each measure's values [prompt, run]. The runs are the baseline, and then every set under every condition."""
    values = {}
    if ACCURACY in usual_metrics:
        values["accuracy"] = swept.of(ACCURACY)
    if MARGIN in usual_metrics:
        values["forced_choice"] = swept.of(MARGIN) > 0
        values["margin"] = narrowed(swept.of(MARGIN))
    if len(swept.metrics) > len(usual_metrics):
        values["value"] = narrowed(swept.values[..., -1])
    return values


def _by_prompt(trials: pd.DataFrame, runs: pd.DataFrame, values: Mapping[str, np.ndarray]) -> pd.DataFrame:
    columns = {"accuracy": "correct", "margin": "margin", "value": "value"}  # a forced choice is the margin's sign
    kept = {column: values[measure] for measure, column in columns.items() if measure in values}
    return per_prompt(trials, runs[["condition", "control", "mode", "scale"]], kept)


def _describe_runs(target: tuple[Head, ...], controls: list[Control], conditions: Sequence[Condition]) -> pd.DataFrame:
    """Make a row for the baseline, and then for every set of heads under every condition."""
    head_sets: list[dict[str, Any]] = [{"condition": "target", "heads": format_heads(target)}]
    head_sets += [
        {"condition": "control", "control": number, **asdict(control), "heads": format_heads(control.heads)}
        for number, control in enumerate(controls)
    ]
    rows = [{"condition": "baseline", "heads": "", "mode": "none", "scale": 1.0}]
    for condition in conditions:
        rows += [head_set | asdict(condition) for head_set in head_sets]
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
            all_clusters = clusters_of(trials) if reads_donors else trials["set"].to_numpy()
            clusters = all_clusters[prompts]
            for measure, of_runs in values.items():
                baseline = of_runs[prompts, 0]
                by_condition = np.split(of_runs[:, 1:], len(conditions), axis=1)
                of_sets = by_condition[index][prompts]  # [prompt, the target and then each control]
                target = of_sets[:, 0]
                change = stats.average(target, clusters) - stats.average(baseline, clusters)
                if measure == "value":
                    change = replace(change, bounds=metric.effect_bounds)
                rows.append(
                    {"rule": rule, **asdict(condition), "measure": measure, "n": len(clusters)}
                    | change.columns("change")
                    | stats.against_controls(target, of_sets[:, 1:], clusters)
                )
    return pd.DataFrame(rows).astype({"scale": float})


def _describe_edits(
    model: HookedModel,
    prompts: Dataset,
    target: Sequence[Head],
    selection: str,
    conditions: Sequence[Condition],
    positions: Positions,
) -> str:
    if selection != "named":
        heads = f"the {selection.replace('_', '-')} heads"
    elif len(target) == 1:
        heads = f"head {target[0]}"
    else:
        heads = f"heads {listed([str(head) for head in target])}"
    actions = dict.fromkeys(_DONE_TO_HEADS[condition.mode] for condition in conditions)
    return f"the output of {heads} is {' or '.join(actions)} at {describe_positions(model, prompts, positions)}"


def _describe_sources(discovery: Dataset, selection: str, conditions: Sequence[Condition]) -> str:
    """Say where the means and the resampled outputs come from."""
    if discovery.drawn:
        pool = "a separate draw of the task's prompts"
    else:
        pool = "the data's prompts" if discovery[0].donor is None else "the data's donors"
        if selection == "positive_routing":
            pool += ", in the half of the rows that chose the heads"
    modes = {condition.mode for condition in conditions}
    clauses = []
    if "mean" in modes:
        clauses.append(f"the mean is over {pool}")
    if "resample" in modes:
        clauses.append(f"a resample's donor is chosen at random from {pool}")
    return "; ".join(clauses) or NO_DONOR
