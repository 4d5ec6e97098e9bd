"""How well does a model follow the rules, and how does it fail?"""

from collections.abc import Sequence
from typing import Any, Unpack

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
from interp.models.model import HookedModel
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list
from interp.results.summaries import Measure, summarise_by_rule
from interp.results.tables import Tables, join_tables, labelled
from interp.studies.identity_rules import behaviour_figures as behaviour_figures  # which declares them

OUTCOMES = ("correct", "wrong_copy", "context_copy", "other")
_DRAWS = 10  # of the direction that similar items share
_NO_TOKEN = -1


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
    shot_counts = _distinct("shots", shots)
    levels = None if similarity is None else _distinct("similarity", similarity)

    def analyse(experiment: Experiment) -> Tables:
        if levels:
            return join_tables(behaviour_by_similarity(experiment, count, prompts, levels) for count in shot_counts)
        if data is not None or not experiment.model.reads_text:
            return _behaviour(experiment, experiment.dataset(shot_counts[0], prompts, ANSWERS, single_tokens=True))
        tables = behaviour_by_shots(experiment, shot_counts, prompts)
        return tables | join_tables(ruleless_control(experiment, count, prompts) for count in shot_counts)

    return run_analysis(analyse)


def _distinct(argument: str, values: float | Sequence[float]) -> list[Any]:
    """List an argument's one or several numbers without repeats, and refuse an empty list."""
    numbers = list(dict.fromkeys(as_list(values)))
    if not numbers:
        raise InterpError(f"{argument} is empty. Give at least one number.")
    return numbers


def behaviour_by_shots(experiment: Experiment, shots: Sequence[int], prompts: int) -> Tables:
    """Measure behaviour on the task's prompts, at each number of shots."""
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
    """Measure how readily each rule's answer follows examples that support neither. Only rival patterns have such."""
    sampler = experiment.sampler(shots)
    if not isinstance(sampler.task, Patterns) or not sampler.has_rivals:
        return {}
    try:
        drawn = experiment.clustered(Dataset(sampler.ruleless(prompts)))
    except NotApplicableError as error:  # nobody asked for it by name, so it is recorded without a warning
        experiment.notes.append(f"{experiment.name}: the ruleless control is left out at {shots} shots. {error}")
        return {}
    swept = sweep(experiment, drawn, [], [ACCURACY, LOGPROB, MARGIN])
    measures: dict[str, Measure | np.ndarray] = {
        "top_token": swept.of(ACCURACY),
        "probability": Measure(np.exp(swept.of(LOGPROB)), (0, 1)),
        "forced_choice": swept.of(MARGIN) > 0,
        "margin": swept.of(MARGIN),
    }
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
    top_tokens = predicted[:, 1].long().tolist()
    outcomes = list(map(_outcome, prompts, top_tokens))
    return prompts.trials.assign(outcome=outcomes, margin=predicted[:, 0].double().numpy())


def _outcome(prompt: Prompt, top_token: int) -> str:
    if top_token == prompt.correct_id:
        return "correct"
    if top_token == prompt.wrong_id:
        return "wrong_copy"
    if top_token in prompt.context:
        return "context_copy"
    return "other"


def _behaviour(experiment: Experiment, prompts: Dataset) -> Tables:
    model = experiment.model
    predict = _predict_two_tokens if model.reads_text else scoring.predictions
    predicted = experiment.rows(predict, prompts, "predictions")
    rows = describe_trials(experiment, prompts, predicted).assign(generated=float("nan"))
    if model.reads_text:
        next_tokens = predicted[:, 2].long().tolist()
        rows["generated"] = [
            _ends_line(model, prompt, token) for prompt, token in zip(prompts, next_tokens, strict=True)
        ]
    by_prompt = labelled({"behaviour_prompts": prompts.with_carried(rows)}, shots=prompts.shots)
    return {"behaviour": _summary(rows, shots=prompts.shots), **by_prompt}


def _ends_line(model: HookedModel, prompt: Prompt, next_token: int) -> bool:
    """Say whether the token that the model gives after its answer ends the line."""
    if next_token in model.end_tokens:
        return True
    return next_token != _NO_TOKEN and model.answer_label(next_token).startswith(prompt.following)


def _summary(rows: pd.DataFrame, **labels: object) -> pd.DataFrame:
    measures = {"accuracy": rows.outcome == "correct"}
    if "generated" in rows:
        measures["generation_accuracy"] = rows.generated
    measures["forced_choice"] = rows.margin > 0
    for error in OUTCOMES[1:]:
        measures[error] = rows.outcome == error
    measures["margin"] = rows.margin
    columns = {name: values.to_numpy()[:, None] for name, values in measures.items()}
    return summarise_by_rule(rows, pd.DataFrame([labels]), columns)


def _predict_two_tokens(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """Give the margin, the top token, and the token after a correct answer (or else `_NO_TOKEN`), as [prompt, 3]."""
    predicted = scoring.predictions(engine, prompts)
    max_length = engine.model.cfg.max_length
    rows_to_continue = [
        row
        for row, prompt in enumerate(prompts)
        if predicted[row, 1] == prompt.correct_id and len(prompt.tokens) < max_length
    ]
    next_tokens = predicted.new_full((len(prompts), 1), _NO_TOKEN)
    if rows_to_continue:
        continued = [prompts[row].continued((prompts[row].correct_id,)) for row in rows_to_continue]
        next_tokens[rows_to_continue] = engine.measure(continued, scoring.top_token(engine))
    return torch.cat([predicted, next_tokens], dim=1)
