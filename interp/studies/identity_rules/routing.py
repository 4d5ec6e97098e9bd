"""Where does each head look from the final position, and what does it add to the margin?"""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from interp import stats
from interp.analyses.routing import discover, measure_routing
from interp.arguments import Count, Shots
from interp.data.columns import ANSWERS, Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import POOLED, Prompt
from interp.engine.experiment import Experiment
from interp.models.heads import STREAMS, Head, format_heads
from interp.plots.facets import by_model
from interp.plots.figure import Figure
from interp.plots.heads import by_stream, head_labels, head_names, one_column
from interp.plots.panels import BLACK, Plot, Series
from interp.plots.series import counts, points
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import Measure, by_rule, head_columns, per_prompt, summarise_by_rule, with_unit_columns
from interp.results.tables import Tables, labelled
from interp.studies.identity_rules.behaviour import describe_trials
from interp.studies.identity_rules.head_sets import in_prose

_BOUNDS = {"attention_correct": (0, 1), "attention_wrong": (0, 1), "routing": (-1, 1), "position_bias": (-1, 1)}


@analysis(
    tables={
        "routing": "shots rule layer head",
        "routing_streams": "shots rule component",
        "routing_mlps": "shots rule layer",
        "routing_errors": "shots rule outcome",
        "routing_trials": "shots trial",
        "routing_prompts": "shots trial layer head",
    },
    printed=Printed(
        "model layer head stream routing position_bias contribution positive_routing",
        "rule == 'all'",
        largest="routing",
    ),
)
def route(
    model: Models,
    *,
    shots: Shots = 4,
    prompts: Count = 200,
    data: Data | None = None,
    columns: Renaming | None = None,
    top: Count | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Measure where each head attends from the final position, and what it adds directly to the margin.

    A head's routing is its attention to the correct answer's tokens in the prompt, less that to the wrong answer's.

    Args:
        prompts: How many for each rule. As many again are drawn to choose the positive-routing heads. With data,
            a random half of it chooses them.

    Returns:
        `routing`: for each rule and head, `routing`, `contribution`, `copying_strength` (the contribution for each unit
        of routing), and whether it is `positive_routing`.
        `routing_streams`: the margin divided among the streams, the MLPs, the embedding and the biases.
        `routing_mlps`: each MLP's `contribution` apart.
        `routing_errors`: how often attention favours the right token when the answer is wrong: that of all heads,
        weighted by copying strength (`attends_right_weighted`), and that of the chosen heads (`attends_right`).
        `routing_trials`: each prompt. `routing_prompts`: each prompt and head.

    Example:
        >>> import interp
        >>> heads = interp.route("dat-tiny", prompts=20).table.query("rule == 'all'")
        >>> int(heads.positive_routing.sum())
        3
    """

    def analyse(experiment: Experiment) -> Tables:
        experiment.model.require_text("Routing")
        dataset = experiment.dataset(shots, prompts, ANSWERS, single_tokens=True)
        tables, _ = routing_tables(experiment, dataset, top)
        return tables

    return run_analysis(analyse)


def routing_tables(experiment: Experiment, prompts: Dataset, top: int | None) -> tuple[Tables, tuple[Head, ...]]:
    """Measure every head's routing and contribution. Return the tables, and the positive-routing heads."""
    split = experiment.split(prompts)
    heads = head_columns(experiment.model.cfg)
    _note_limits(experiment, prompts)
    per_head, rest_of_model, predicted = measure_routing(experiment, prompts)
    discovery = discover(experiment, split.discovery, top)
    routing = per_head["routing"]  # [prompt, head]
    per_mlp = rest_of_model.pop("mlp_layers")  # [prompt, layer]
    components = _stream_contributions(per_head, heads) | rest_of_model

    rows = describe_trials(experiment, prompts, predicted)
    rows["split"] = np.where(split.is_test, "test", "discovery")
    rows["summed_routing"] = routing[:, discovery.table.positive_routing].sum(1) if discovery.heads else np.nan
    rows["weighted_routing"] = routing @ discovery.table.copying_strength.to_numpy()
    rows = rows.assign(**{f"from_{name}": values for name, values in components.items()})

    # Position bias is attention to the later source minus the earlier, whichever is correct.
    signs = np.array([_sign_of_later_source(prompt) for prompt in prompts])
    summarised = per_head | {"position_bias": routing * signs[:, None]}
    measures = {name: Measure(values, _BOUNDS.get(name, stats.UNBOUNDED)) for name, values in summarised.items()}
    layers = pd.DataFrame({"layer": range(per_mlp.shape[1])})
    tables = {
        "routing": with_unit_columns(summarise_by_rule(rows, heads, measures), **discovery.table),
        "routing_streams": _by_component(rows, list(components)),
        "routing_mlps": summarise_by_rule(rows, layers, {"contribution": per_mlp}),
        "routing_errors": _attention_by_outcome(rows[rows.split == "test"], discovery.heads),
        "routing_trials": prompts.with_carried(rows),
        "routing_prompts": per_prompt(prompts.trials, heads, per_head),
    }
    return labelled(tables, shots=prompts.shots), discovery.heads


def _note_limits(experiment: Experiment, prompts: Dataset) -> None:
    absent = sum(prompt.correct_id not in prompt.ids or prompt.wrong_id not in prompt.ids for prompt in prompts)
    if absent:
        experiment.note(
            f"in {absent} of {len(prompts)} prompts an answer's token does not occur, so attention to it is zero."
        )
    if experiment.model.cfg.logit_cap:
        experiment.note("this model caps its logits, and contributions sum to the margin before that cap.")


def _stream_contributions(per_head: dict[str, stats.Array], heads: pd.DataFrame) -> dict[str, stats.Array]:
    """Sum the contributions [prompt, head] over each stream and relational term that the model has."""
    terms = {stream: per_head["contribution"][:, heads.stream == stream] for stream in STREAMS}
    for term in ("relation", "symbol"):
        terms[term] = per_head[f"contribution_{term}"][:, heads.stream == "relational"]
    return {name: values.sum(1) for name, values in terms.items() if values.size and not np.isnan(values).all()}


def _sign_of_later_source(prompt: Prompt) -> int:
    """Give 1 if the correct answer occurs last in the prompt, −1 if the wrong one does, and otherwise 0."""
    return np.sign(_last_index(prompt.ids, prompt.correct_id) - _last_index(prompt.ids, prompt.wrong_id))


def _last_index(tokens: Sequence[int], wanted: int) -> int:
    return max((index for index, token in enumerate(tokens) if token == wanted), default=-1)


def _by_component(rows: pd.DataFrame, components: list[str]) -> pd.DataFrame:
    """Summarise what each component adds to the margin.

    All but `relation` and `symbol`, which divide `relational`, sum to the margin.
    """
    values = rows[[f"from_{name}" for name in components]].to_numpy()
    share = Measure(values, denominator=rows.margin.abs().to_numpy())
    return summarise_by_rule(rows, pd.DataFrame({"component": components}), {"contribution": values, "share": share})


def attends_right(rows: pd.DataFrame, outcome: str, routing: str) -> stats.Proportion:
    """Estimate the share of the trials with this outcome in which the column `routing` is positive."""
    chosen = rows[(rows.outcome == outcome) & rows[routing].notna()]
    return stats.proportion(chosen[routing] > 0, chosen["set"])


def _attention_by_outcome(trials: pd.DataFrame, heads: tuple[Head, ...]) -> pd.DataFrame:
    """Say how often attention favours the correct item, in wrong copies and in correct answers."""
    rows = []
    for rule, mask in by_rule(trials.rule):
        of_rule = trials[mask]
        for outcome in ("wrong_copy", "correct"):
            count = int((of_rule.outcome == outcome).sum())
            row = {"rule": rule, "outcome": outcome, "heads": format_heads(heads), "n": count}
            row |= attends_right(of_rule, outcome, "summed_routing").columns("attends_right")
            row |= attends_right(of_rule, outcome, "weighted_routing").columns("attends_right_weighted")
            rows.append(row)
    return pd.DataFrame(rows)


@chart("routing", "routing", of_column=lambda table, column: one_column(table[table.rule == POOLED], column))
def draw_routing(table: pd.DataFrame) -> Figure:
    pooled = table[table.rule == "all"]
    panels = []
    for model, rows in pooled.groupby("model", sort=False):
        series = [
            points(name, part, "routing", "contribution", colour, marker, labels=head_labels(part))
            for name, part, colour, marker in by_stream(rows, pooled)
        ]
        chosen = rows[rows.positive_routing].sort_values("routing", ascending=False)
        if len(chosen):
            labels = head_labels(chosen)
            series.append(
                Series("positive-routing", chosen.routing, chosen.contribution, BLACK, marker="ring", labels=labels)
            )
        title = f"{model}\nringed: {in_prose(','.join(head_names(chosen))) or 'none'}"
        panels.append(
            Plot(title=title, x_label="routing", y_label="contribution (logits)", series=series, zero_lines=True)
        )
    # A file has no number of shots, and no prompts besides its own.
    chosen_on = "half of these prompts, which flatters them" if table.shots.isna().any() else "separate prompts"
    caption = (
        "Routing is a head's attention from the final position to the correct source, minus that to the wrong one. "
        "Contribution is its direct effect on the margin, with its 95% interval. L1H4 is head 4 of layer 1. Ringed "
        f"heads, in order of routing, were chosen on {chosen_on}. n = {counts(pooled.n)} prompts."
    )
    return by_model("Routing against contribution", caption, panels)
