"""How well does a model follow the rules, and how does it fail?"""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.arguments import Count, Shots
from interp.data.options import Shared
from interp.data.patterns import Patterns
from interp.data.prompts import POOLED, Prompt
from interp.engine import metrics
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.errors import InterpError, NotApplicableError
from interp.io.records import Table
from interp.results.declaration import Printed, analysis
from interp.results.result import Result
from interp.results.session import Models, as_list, run_analysis
from interp.results.summaries import identify, summarise
from interp.results.tables import Tables, join_tables, labelled

OUTCOMES = ("correct", "wrong_copy", "context_copy", "other")


@analysis(
    keys={"behaviour": "rule shots", "behaviour_prompts": "shots trial", "behaviour_ruleless": "shots rule"},
    printed=Printed("model rule shots n accuracy generation_accuracy forced_choice wrong_copy margin"),
)
def evaluate(
    model: Models,
    *,
    shots: Shots | Sequence[Shots] = (1, 2, 4, 10),
    prompts: Count = 200,
    prompts_file: Table | None = None,
    **options: Unpack[Shared],
) -> Result:
    """Measure accuracy, the kinds of error and the margin, for each rule and number of shots.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        shots: How many solved examples come before the query. May be several.
        prompts: How many for each rule.
        prompts_file: Your own prompts, in place of the task's: a table with the columns prompt, correct and wrong.
        **options: The options of every analysis.

    Returns:
        `behaviour`: for each rule and number of shots, `accuracy` (the top token is correct), `generation_accuracy`
        (the line then ends, too), `forced_choice` (the correct token beats the wrong one), the share of each kind of
        error, and `margin`, which is logit(correct) − logit(wrong). `behaviour_prompts`: each prompt's outcome.
        `behaviour_ruleless`: for patterns, how often the model gives each rule's answer after examples that follow no
        rule (`a^b^c`). A high share means that it gives that answer by default, and has not inferred it.

    Example:
        >>> import interp
        >>> interp.evaluate("dat-tiny", shots=4, prompts=20).table.accuracy.tolist()
        [1.0, 1.0, 1.0]
    """
    counts = list(dict.fromkeys(as_list(shots)))
    if not counts:
        raise InterpError("shots is empty. Give at least one number.")

    def analyse(experiment: Experiment) -> Tables:
        if prompts_file is not None:
            return _behaviour(experiment, experiment.workload(0, prompts, prompts_file).everything, None)
        if not experiment.model.reads_text:
            return _behaviour(experiment, experiment.source(None).prompts(prompts), None)
        tables = behaviour_by_shots(experiment, counts, prompts)
        return tables | join_tables(ruleless_control(experiment, count, prompts) for count in counts)

    arguments = {"shots": counts, "prompts": prompts} if prompts_file is None else {"prompts_file": prompts_file}
    return run_analysis("evaluate", model, arguments, options, analyse)


def behaviour_by_shots(experiment: Experiment, shots: Sequence[int], prompts: int) -> Tables:
    samplers = [experiment.sampler(count) for count in shots]  # all first, so that one that is too long fails at once
    return join_tables(_behaviour(experiment, sampler.prompts(prompts), sampler.shots) for sampler in samplers)


def ruleless_control(experiment: Experiment, shots: int, prompts: int) -> Tables:
    """For each rule, how readily its answer follows examples that support neither. Only rival patterns have such."""
    sampler = experiment.sampler(shots)
    if not isinstance(sampler.task, Patterns) or not sampler.has_rivals:
        return {}
    try:
        drawn = sampler.ruleless(prompts)
    except NotApplicableError as error:  # nobody asked for it by name, so it is recorded without a warning
        experiment.notes.append(f"{experiment.name}: the ruleless control is left out at {shots} shots. {error}")
        return {}
    top, logprob, margin = experiment.rows(_answer_scores, drawn, "ruleless prompts").numpy().T[..., None]
    measures = {"top_token": top > 0, "probability": np.exp(logprob), "forced_choice": margin > 0, "margin": margin}
    table = summarise(identify(drawn), pd.DataFrame({"shots": [shots]}), measures)
    return {"behaviour_ruleless": table[table.rule != POOLED].reset_index(drop=True)}


def _answer_scores(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    measures = [metrics.ACCURACY, metrics.LOGPROB, metrics.MARGIN]
    return metrics.score(engine.model, prompts, measures, lambda runs, readout: engine.sweep(runs, (), readout))[:, 0]


def describe_trials(experiment: Experiment, prompts: Sequence[Prompt], predicted: Tensor) -> pd.DataFrame:
    """A row for each prompt, from its margin and top token as `metrics.predictions` gives them."""
    model, tops = experiment.model, predicted[:, 1].long().tolist()
    return identify(prompts).assign(
        prompt=[model.describe(prompt.tokens) for prompt in prompts],
        correct=[model.answer_label(prompt.correct_id) for prompt in prompts],
        wrong=[model.answer_label(prompt.wrong_id) for prompt in prompts],
        predicted=[model.answer_label(top) for top in tops],
        outcome=list(map(_outcome, prompts, tops)),
        margin=predicted[:, 0].double().numpy(),
    )


def _outcome(prompt: Prompt, top: int) -> str:
    matches = (top == prompt.correct_id, top == prompt.wrong_id, top in prompt.context, True)
    return OUTCOMES[matches.index(True)]


def _behaviour(experiment: Experiment, prompts: list[Prompt], shots: int | None) -> Tables:
    model = experiment.model
    measured = experiment.rows(_predict_two_tokens if model.reads_text else metrics.predictions, prompts, "predictions")
    rows = describe_trials(experiment, prompts, measured).assign(generated=float("nan"))
    if model.reads_text:
        rows["generated"] = [
            following in model.end_tokens
            or (following >= 0 and model.answer_label(following).startswith(prompt.following))
            for prompt, following in zip(prompts, measured[:, 2].long().tolist(), strict=True)
        ]
    measures = {"accuracy": rows.outcome == "correct", "generation_accuracy": rows.generated}
    measures |= {"forced_choice": rows.margin > 0, **{each: rows.outcome == each for each in OUTCOMES[1:]}}
    columns = {name: values.to_numpy()[:, None] for name, values in (measures | {"margin": rows.margin}).items()}
    summary = summarise(rows, pd.DataFrame({"shots": [shots]}), columns)
    return {"behaviour": summary, **labelled({"behaviour_prompts": rows}, shots=shots)}


def _predict_two_tokens(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """The margin, the top token, and the token that follows a correct answer (else -1)."""
    first = metrics.predictions(engine, prompts)
    room = engine.model.cfg.max_length
    right = [row for row, p in enumerate(prompts) if first[row, 1] == p.correct_id and len(p.tokens) < room]
    following = first.new_full((len(prompts), 1), -1)
    if right:
        continued = [prompts[row].continued((prompts[row].correct_id,)) for row in right]
        following[right] = engine.measure(continued, metrics.top_token(engine.model))
    return torch.cat([first, following], dim=1)
