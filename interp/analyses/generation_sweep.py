"""The part of `interp.sweep` that generates texts and scores them."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from interp.analyses.generation import TextReader
from interp.analyses.generation_scores import Text, TextMetric, score_texts
from interp.data.dataset import Dataset
from interp.data.prompts import POOLED, Positions, Prompt
from interp.edits import At, Each, Edit, Variant
from interp.engine.decoding.runs import covers_continuation
from interp.engine.experiment import Experiment
from interp.engine.generation import Continuations, Decoding, continue_prompts, end_tokens_of, room_after
from interp.engine.sweep import Swept
from interp.errors import InterpError, ScoreError
from interp.generated import Generated
from interp.metrics import Metric
from interp.results.result import Result
from interp.results.storage import table_files
from interp.stats import Array

TABLE = "sweep_texts"
_PREFIX = "generated "  # of the names of these metrics
_VARIANTS_SHOWN = 3
_CHARACTERS_SHOWN = 100


def parse_metric(metric: Any) -> Metric:
    """Check one of a sweep's metrics, which may be of generated text."""
    generated = Generated.of(metric)
    if generated is None:
        return Metric.of(metric)
    return TextMetric(_PREFIX + generated.score_name, generated=generated)


def text_metrics(metrics: Iterable[Metric]) -> list[TextMetric]:
    return [metric for metric in metrics if isinstance(metric, TextMetric)]


def require_generating(metrics: Sequence[Metric], method: str) -> None:
    """Refuse a method, or a mix of metrics, that does not go with generating."""
    settings = [metric.generated for metric in text_metrics(metrics)]
    if settings and method != "exact":
        raise InterpError(
            f"Generated text has no gradient, so the method {method} cannot estimate its score. Use the method exact."
        )
    if len({(metric.max_new_tokens, metric.samples, metric.temperature) for metric in settings}) > 1:
        raise InterpError(
            "The Generated metrics of one sweep score the same texts. Give them the same max_new_tokens, samples and "
            "temperature, or run two sweeps."
        )


def require_within_prompt(grid: Each) -> None:
    """Refuse a grid over the active features if it covers generated tokens, at which others may become active."""
    at = cast(At, grid.edit.at)
    if covers_continuation(cast(Positions, at.positions)):
        raise InterpError(
            f"Which features of {at} are active in a text is not known until it is generated. Name the features, "
            'or give positions="prompt".'
        )


def describe_decoding(metrics: Sequence[Metric]) -> str:
    """Say how the texts were generated, in words that can follow the sentence on the scores."""
    if not text_metrics(metrics):
        return ""
    generated = text_metrics(metrics)[0].generated
    length = "one token" if generated.max_new_tokens == 1 else f"up to {generated.max_new_tokens:,} tokens"
    if not generated.temperature:
        return f". Each prompt was continued greedily, by {length}"
    times = "once" if generated.samples == 1 else f"{generated.samples:,} times"
    return f". Each prompt was continued {times} at a temperature of {generated.temperature:g}, by {length}"


@dataclass(frozen=True)
class SweptTexts:
    """The scores of a sweep's texts, and the texts themselves."""

    swept: Swept  # a prompt's value is the mean over its samples
    full_effects: list[Array | None]  # by metric
    table: pd.DataFrame


def sweep_texts(
    experiment: Experiment,
    dataset: Dataset,
    variants: Sequence[Variant],
    base: Sequence[Edit],
    metrics: Sequence[TextMetric],
    names: Sequence[str],
) -> SweptTexts:
    """Generate under the baseline and each variant, which have these `names`, and score the texts by each metric."""
    model = experiment.model
    model.require_text("Generating")
    settings = metrics[0].generated
    decoding = Decoding(settings.max_new_tokens, settings.samples, settings.temperature, end_tokens_of(model))
    continuations = continue_prompts(experiment, dataset, variants, base, decoding)
    others = _counterfactuals(experiment, dataset, decoding)
    prompts = [*dataset, *others]
    reader = TextReader(model, prompts)

    def texts_of(generated: Continuations, first_prompt: int = 0) -> list[Text]:
        return [Text(first_prompt + row, row, ids, reader.read(first_prompt + row, ids)) for row, ids in generated]

    texts = texts_of(continuations)
    table = _table_of(texts, names, len(dataset), decoding)
    if others:  # a full effect is the change from a prompt's unedited text to its counterfactual's
        unedited = texts[: len(dataset) * decoding.samples]
        texts += texts_of(continue_prompts(experiment, dataset, [], [], decoding)) if base else unedited
        texts += texts_of(continue_prompts(experiment, dataset.with_prompts(others), [], [], decoding), len(dataset))

    scores = _scores(experiment, metrics, prompts, texts, table)
    by_prompt = np.stack(scores, axis=-1).reshape(-1, len(dataset), decoding.samples, len(metrics)).mean(2)
    values = by_prompt[: len(names)].transpose(1, 0, 2)  # [prompt, 1 + variant, metric]
    full_effects = list((by_prompt[-1] - by_prompt[-2]).T) if others else [None] * len(metrics)
    scored = []
    for metric, of_metric in zip(metrics, scores, strict=True):
        scored.append(replace(metric, is_yes_or_no=of_metric.dtype == bool))
        table[metric.name] = of_metric[: len(table)].astype(float)
    swept = Swept(dataset, scored, values, np.full(len(variants), "exact"), continuations.reads_donors)
    return SweptTexts(swept, full_effects, table)


def _counterfactuals(experiment: Experiment, dataset: Dataset, decoding: Decoding) -> list[Prompt]:
    """List the whole prompts that stand in for the data's own in a full effect, or none unless every row has one."""
    others = []
    for pair in dataset:
        other = (pair.counterfactual or pair.donor) if pair.donor else None
        if other is None or room_after(experiment.model, other) < decoding.max_new_tokens:
            return []
        others.append(Prompt(other.ids, cluster=pair.cluster))
    return others


def _table_of(texts: Sequence[Text], names: Sequence[str], n_prompts: int, decoding: Decoding) -> pd.DataFrame:
    axes = {"variant": names, "trial": range(n_prompts), "sample": range(decoding.samples)}
    table = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    ended = [text.ids[-1] in decoding.end_tokens for text in texts]
    return table.assign(text=[text.words for text in texts], ended=ended)


def _scores(
    experiment: Experiment,
    metrics: Sequence[TextMetric],
    prompts: Sequence[Prompt],
    texts: Sequence[Text],
    table: pd.DataFrame,
) -> list[NDArray[Any]]:
    """Score each distinct text once by each metric. If a score fails, the error carries the `table` of the texts."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    repeats = [numbers[text] for text in texts]
    try:
        return [score_texts(experiment, metric, prompts, list(numbers))[repeats] for metric in metrics]
    except InterpError as error:
        raise ScoreError(f"{error} {_keep(table)}", table) from error.__cause__


def _keep(table: pd.DataFrame) -> str:
    """Save the texts, since a script ends with its error, and say where they are."""
    in_error = "The texts are in this error's attribute texts"
    try:
        with tempfile.NamedTemporaryFile("wb", prefix=f"{TABLE}-", suffix=".csv", delete=False) as file:
            (pieces,) = table_files({TABLE: table}).values()
            file.writelines(piece.encode() for piece in pieces)
    except OSError:
        return f"{in_error}."
    return f"{in_error}, and in the file {file.name}."


def example_texts(result: Result) -> str:
    """Show one prompt's text under the baseline, and under the variants with the largest effects on the first score."""
    texts = result.tables.get(TABLE)
    if texts is None or texts.empty:
        return ""
    # The columns before `variant` tell the models apart. The first is shown.
    labels = texts.iloc[0, : list(texts).index("variant")].dropna()
    texts = _with_labels(texts, labels).query("sample == 0")
    baseline = texts.variant.iloc[0]
    effects = _with_labels(result.table, labels)
    effects = effects[(effects.rule == POOLED) & (effects.variant != baseline)]
    effects = effects[effects.metric.astype(str).str.startswith(_PREFIX)]
    if effects.empty:
        return ""
    effects = effects[effects.metric == effects.metric.iloc[0]]
    shown = [baseline, *effects.variant[effects.effect.abs().nlargest(_VARIANTS_SHOWN).index]]

    by_trial = texts[texts.variant.isin(shown)].pivot(index="trial", columns="variant", values="text")
    trial = by_trial.nunique(axis=1).gt(1).idxmax()  # the first whose text any of them changed
    prompt = _with_labels(result.tables["sweep_data"], labels).set_index("trial").prompt[trial]
    ending = f"…{prompt[-_CHARACTERS_SHOWN:]}" if len(prompt) > _CHARACTERS_SHOWN else prompt
    whose = f" of {labels.model}" if result.table.model.nunique() > 1 else ""
    lines = [f"Texts{whose} after prompt {trial}, {ending!r}, under the baseline and the largest effects:"]
    width = max(map(len, shown))
    for variant in shown:
        text = by_trial.loc[trial, variant]
        start = f"{text[:_CHARACTERS_SHOWN]}…" if len(text) > _CHARACTERS_SHOWN else text
        lines.append(f"  {variant:<{width}}  {start!r}")  # quoted, so that no character can act on a terminal
    return "\n".join(lines)


def _with_labels(table: pd.DataFrame, labels: pd.Series) -> pd.DataFrame:
    for column, value in labels.items():
        if column in table:
            table = table[table[column] == value]
    return table
