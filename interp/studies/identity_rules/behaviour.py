"""How well does a model follow the rules, and how does it fail?"""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.arguments import Count, Shots, Similarity
from interp.data.columns import ANSWERS, Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.patterns import Patterns
from interp.data.prompts import POOLED, Prompt
from interp.engine import scoring
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.errors import InterpError, NotApplicableError
from interp.metrics import ACCURACY, LOGPROB, MARGIN
from interp.plots.facets import by_model, grid_columns
from interp.plots.figure import Figure
from interp.plots.panels import Bars, Plot, Series
from interp.plots.series import UNIT_RANGE, counts, curve, rule_styles, styles_of
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list
from interp.results.summaries import Measure, summarise_by_rule
from interp.results.tables import Tables, join_tables, labelled

OUTCOMES = ("correct", "wrong_copy", "context_copy", "other")
_DRAWS = 10
_BARS = {"accuracy": "correct", "wrong_copy": "wrong\ncopy", "context_copy": "context\ncopy", "other": "other"}


@analysis(
    tables={
        "behaviour": "rule shots",
        "behaviour_prompts": "shots trial",
        "behaviour_ruleless": "shots rule",
        "similarity": "rule shots similarity",
    },
    printed=Printed(
        "model rule shots similarity n clusters accuracy generation_accuracy forced_choice wrong_copy margin"
    ),
)
def evaluate(
    model: Models,
    *,
    shots: Shots | Sequence[Shots] = (1, 2, 4, 10),
    prompts: Count = 200,
    similarity: Similarity | Sequence[Similarity] | None = None,
    data: Data | None = None,
    columns: Renaming | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Measure accuracy, the kinds of error and the margin, for each rule and number of shots.

    Args:
        shots: How many solved examples come before the query. May be several.
        similarity: Make the task harder, by giving its items' embeddings this cosine with each other, from 0 to
            below 1. May be several. The prompts are divided among ten draws of the direction that items share.

    Returns:
        `behaviour`: for each rule and number of shots, `accuracy` (the top token is correct), `generation_accuracy`
        (the line then ends, too), `forced_choice` (the correct token beats the wrong one), the share of each kind of
        error, and `margin`, which is logit(correct) − logit(wrong). `behaviour_prompts`: each prompt's outcome.
        `behaviour_ruleless`: for patterns, how often the model gives each rule's answer after examples that follow no
        rule (`a^b^c`). A high share means that it gives that answer by default, and has not inferred it. With
        `similarity`, there is one table of that name, with the same measures for each of its values.

    Example:
        >>> import interp
        >>> interp.evaluate("dat-tiny", shots=4, prompts=20).table.accuracy.tolist()
        [1.0, 1.0, 1.0]
    """
    numbers = list(dict.fromkeys(as_list(shots)))
    levels = None if similarity is None else list(dict.fromkeys(as_list(similarity)))
    for name in (name for name, values in (("shots", numbers), ("similarity", levels)) if values == []):
        raise InterpError(f"{name} is empty. Give at least one number.")

    def analyse(experiment: Experiment) -> Tables:
        if levels:
            return join_tables(behaviour_by_similarity(experiment, count, prompts, levels) for count in numbers)
        if data is not None or not experiment.model.reads_text:
            return _behaviour(experiment, experiment.dataset(numbers[0], prompts, ANSWERS, single_tokens=True))
        tables = behaviour_by_shots(experiment, numbers, prompts)
        return tables | join_tables(ruleless_control(experiment, count, prompts) for count in numbers)

    return run_analysis(analyse)


def behaviour_by_shots(experiment: Experiment, shots: Sequence[int], prompts: int) -> Tables:
    datasets = [experiment.dataset(count, prompts) for count in shots]  # all first, so that one too long fails at once
    return join_tables(_behaviour(experiment, dataset) for dataset in datasets)


def behaviour_by_similarity(
    experiment: Experiment, shots: int, prompts: int, levels: Sequence[float], draws: int = _DRAWS
) -> Tables:
    """Measure behaviour at each similarity. The clusters are the draws of the direction that the items share."""
    summaries = []
    for level in levels:
        alike = experiment.with_similar_items(level, draws)
        dataset = alike.dataset(shots, prompts)
        rows = describe_outcomes(dataset, alike.rows(scoring.predictions, dataset, "similar items"))
        summaries.append({"similarity": _summary(rows, shots=shots, similarity=float(level))})
    return join_tables(summaries)


def ruleless_control(experiment: Experiment, shots: int, prompts: int) -> Tables:
    """For each rule, how readily its answer follows examples that support neither. Only rival patterns have such."""
    sampler = experiment.sampler(shots)
    if not isinstance(sampler.task, Patterns) or not sampler.has_rivals:
        return {}
    try:
        drawn = experiment.clustered(Dataset(sampler.ruleless(prompts)))
    except NotApplicableError as error:  # nobody asked for it by name, so it is recorded without a warning
        experiment.notes.append(f"{experiment.name}: the ruleless control is left out at {shots} shots. {error}")
        return {}
    top, logprob, margin = sweep(experiment, drawn, [], [ACCURACY, LOGPROB, MARGIN]).values.transpose(2, 0, 1)
    probability = Measure(np.exp(logprob), (0, 1))
    measures = {"top_token": top > 0, "probability": probability, "forced_choice": margin > 0, "margin": margin}
    table = summarise_by_rule(drawn.trials, pd.DataFrame({"shots": [shots]}), measures)
    return {"behaviour_ruleless": table[table.rule != POOLED].reset_index(drop=True)}


def describe_trials(experiment: Experiment, prompts: Dataset, predicted: Tensor) -> pd.DataFrame:
    """Make a row for each prompt, with its text, its answers and its outcome."""
    model = experiment.model
    texts = {
        "prompt": [model.describe(prompt.tokens) for prompt in prompts],
        "correct": [model.answer_label(prompt.correct_id) for prompt in prompts],
        "wrong": [model.answer_label(prompt.wrong_id) for prompt in prompts],
        "predicted": [model.answer_label(top) for top in predicted[:, 1].long().tolist()],
    }
    outcomes = describe_outcomes(prompts, predicted)
    return prompts.trials.assign(**texts, outcome=outcomes.outcome, margin=outcomes.margin)


def describe_outcomes(prompts: Dataset, predicted: Tensor) -> pd.DataFrame:
    """Make a row for each prompt, from its margin and its top token as `scoring.predictions` gives them."""
    tops = predicted[:, 1].long().tolist()
    return prompts.trials.assign(outcome=list(map(_outcome, prompts, tops)), margin=predicted[:, 0].double().numpy())


def _outcome(prompt: Prompt, top: int) -> str:
    matches = (top == prompt.correct_id, top == prompt.wrong_id, top in prompt.context, True)
    return OUTCOMES[matches.index(True)]


def _behaviour(experiment: Experiment, prompts: Dataset) -> Tables:
    model, shots = experiment.model, prompts.shots
    measured = experiment.rows(_predict_two_tokens if model.reads_text else scoring.predictions, prompts, "predictions")
    rows = describe_trials(experiment, prompts, measured).assign(generated=float("nan"))
    if model.reads_text:
        rows["generated"] = [
            following in model.end_tokens
            or (following >= 0 and model.answer_label(following).startswith(prompt.following))
            for prompt, following in zip(prompts, measured[:, 2].long().tolist(), strict=True)
        ]
    by_prompt = labelled({"behaviour_prompts": prompts.with_carried(rows)}, shots=shots)
    return {"behaviour": _summary(rows, shots=shots), **by_prompt}


def _summary(rows: pd.DataFrame, **labels: object) -> pd.DataFrame:
    measures = {"accuracy": rows.outcome == "correct"}
    measures |= {"generation_accuracy": rows.generated} if "generated" in rows else {}
    measures |= {"forced_choice": rows.margin > 0, **{each: rows.outcome == each for each in OUTCOMES[1:]}}
    columns = {name: values.to_numpy()[:, None] for name, values in (measures | {"margin": rows.margin}).items()}
    return summarise_by_rule(rows, pd.DataFrame([labels]), columns)


def _predict_two_tokens(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """The margin, the top token, and the token that follows a correct answer (else -1)."""
    first = scoring.predictions(engine, prompts)
    room = engine.model.cfg.max_length
    right = [row for row, p in enumerate(prompts) if first[row, 1] == p.correct_id and len(p.tokens) < room]
    following = first.new_full((len(prompts), 1), -1)
    if right:
        continued = [prompts[row].continued((prompts[row].correct_id,)) for row in right]
        following[right] = engine.measure(continued, scoring.top_token(engine))
    return torch.cat([first, following], dim=1)


@chart("accuracy", "behaviour", when=lambda table: table.groupby("model").shots.nunique().max() > 1)
def draw_accuracy(table: pd.DataFrame, column: str = "accuracy") -> Figure:
    table = table.dropna(subset="shots")
    styles, panels = rule_styles(table.rule), []
    span = UNIT_RANGE if table[column].between(0, 1).all() else None
    for model, rows in table.groupby("model", sort=False):
        in_order = rows.sort_values("shots")
        series = [curve(rule, in_order[in_order.rule == rule], "shots", column, *styles[rule]) for rule in styles]
        ticks = sorted(rows.shots.unique())
        panels.append(
            Plot(title=model, x_label="shots", y_label=words(column), series=series, x_ticks=ticks, y_range=span)
        )
    caption = "The share of prompts whose top token is correct. " * (column == "accuracy")
    caption += "Bars are 95% intervals; " * (f"{column}_low" in table)
    caption += f"n = {counts(table[table.rule.isin(styles)].n)} a point."
    return Figure(f"{words(column).capitalize()} by shots", caption, panels, grid_columns(len(panels)))


@chart("outcomes", "behaviour")
def draw_outcomes(table: pd.DataFrame) -> Figure:
    table = table[table.shots.isna() | (table.shots == table.groupby("model").shots.transform("max"))]
    styles, panels = rule_styles(table.rule), []
    for model, rows in table.groupby("model", sort=False):
        title = model if rows.shots.isna().all() else f"{model}\n{rows.shots.max():g}-shot"
        series = []
        for row in (row for _, row in rows.iterrows() if row.rule in styles):
            share, low, high = ([row[f"{outcome}{end}"] for outcome in _BARS] for end in ("", "_low", "_high"))
            series.append(Series(row.rule, list(range(len(_BARS))), share, styles[row.rule][0], low, high, "none"))
        names = list(_BARS.values())
        panels.append(Bars(title=title, y_label="share of prompts", series=series, categories=names, y_range=(0, 1.03)))
    caption = (
        "What the top token is. A wrong copy is the other candidate; a context copy is an earlier item of the prompt. "
        f"Bars are 95% intervals; n = {counts(table[table.rule.isin(styles)].n)} a rule."
    )
    return by_model("Outcomes", caption, panels)


@chart("by-similarity", "similarity")
def draw_similarity(table: pd.DataFrame) -> Figure:
    table, panels = table[table.rule == POOLED].sort_values("similarity", kind="stable"), []
    styles = styles_of(pd.Series(list(_BARS)))
    for (model, shots), rows in table.groupby(["model", "shots"], sort=False):
        series = [curve(" ".join(_BARS[each].split()), rows, "similarity", each, *styles[each]) for each in _BARS]
        labels = {"title": f"{model}\n{shots}-shot", "x_label": "similarity of items", "y_label": "share of prompts"}
        panels.append(Plot(**labels, series=series, y_range=UNIT_RANGE))  # type: ignore[arg-type]
    caption = (
        "What the top token is, as the items' embeddings are made alike. A wrong copy is the other candidate; a "
        f"context copy is an earlier item of the prompt. Bars are 95% intervals; n = {counts(table.n)} a point."
    )
    return by_model("Answers by similarity", caption, panels)
