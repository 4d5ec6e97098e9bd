"""Your own question: what do these edits do to the model's answers?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from interp.analyses import generation_sweep as generating
from interp.analyses.sweeps import figures as sweep_figures  # noqa: F401  (it declares the figures of these tables)
from interp.analyses.sweeps.axes import (
    Variants,
    is_over_all_features,
    lay_out,
    with_active_features,
)
from interp.analyses.sweeps.question import EXCLUDES, TABLES, Question, parse_metrics
from interp.analyses.sweeps.size import require_size_early, require_size_of_list
from interp.analyses.sweeps.tables import sweep_tables
from interp.arguments import Count, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.sampler import Stage
from interp.edits import Each, Variant
from interp.engine import sweep as engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import Method, require_method
from interp.errors import InterpError
from interp.io.files import PathLike, read_toml
from interp.io.schemas import require_format
from interp.metrics import MetricLike
from interp.models.loading.sources import beside
from interp.results.declaration import analysis, run_analysis
from interp.results.identity import with_paths_in
from interp.results.migration import upgrade_sweep
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models, as_list
from interp.results.tables import Tables, join_tables

FORMAT_VERSION = 2


def read_sweep(file: Path) -> dict[str, Any]:
    """Read the arguments of `interp.sweep` from a TOML file. The paths among them are relative to it."""
    arguments = with_paths_in(file.parent, read_toml(file))
    version = arguments.pop("format_version", 1)
    require_format(version, FORMAT_VERSION, file)
    arguments = upgrade_sweep(arguments, version)
    if "models" in arguments and "model" not in arguments:  # as a study file calls them
        arguments["model"] = arguments.pop("models")
    if "model" in arguments:
        arguments["model"] = [beside(file, str(name)) for name in as_list(arguments["model"])]
    for key in ("variants", "base", "vary"):
        if key in arguments:
            arguments[key] = _with_models_beside(file, arguments[key])
    return arguments


def _with_models_beside(file: Path, value: Any) -> Any:
    """Take the model that any patch names as relative to the file, if there is such a folder."""
    if isinstance(value, list):
        return [_with_models_beside(file, member) for member in value]
    if not isinstance(value, Mapping):
        return value
    if "edit" in value and isinstance(value.get("model"), str):
        return {**value, "model": beside(file, value["model"])}
    return {key: _with_models_beside(file, member) for key, member in value.items()}


@analysis(
    tables=TABLES | {generating.TABLE: "variant trial sample"},
    printed=Printed(
        "model variant metric n clusters baseline value effect effect_normalised p_fwer method",
        "rule == 'all' and variant != 'baseline'",
        examples=generating.example_texts,
    ),
    excludes=EXCLUDES,
    read_file=read_sweep,
)
def sweep(
    model: Models | None = None,
    variants: Variants | None = None,
    *,
    file: PathLike | None = None,
    axes: str | Sequence[str] | None = None,
    base: Variant | str | None = None,
    metric: MetricLike | Sequence[MetricLike] = "margin",
    method: Method = "exact",
    data: Data | None = None,
    columns: Renaming | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    prompts: Count = 200,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    same_query: bool = False,
    toward_donor: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Measure the effect of your own edits: ablations, patches, steering, or any mix of them.

    Each variant is run on every prompt, and compared with the baseline, which is the model with only `base` applied.

    Args:
        variants: For each name, an edit from `interp.edits` or a list of them; or a list of variants, which are named
            after their edits. `interp.edits.each` makes one for each layer, unit, position or key. As text, an edit
            is a table in TOML: `{edit = "zero", at = "9.6"}`.
        file: A TOML file that holds the variants, and any other arguments. Those of the call take precedence.
        axes: Names for the parts of the variants' keys, which are then tuples. They become columns, and choose the
            figure.
        base: An edit or a list of them, to apply first in every variant and in the baseline.
        metric: `margin` is log P(correct) − log P(wrong); `probability` is P(correct) − P(wrong); `logprob` is
            log P(correct); `accuracy` is whether greedy decoding gives a correct answer; `kl` is KL(baseline ‖ variant)
            of the next token. Over all of a prompt's positions, `loss` is the mean next-token loss, and `kl_text` the
            mean KL. Also an `interp.metrics.Activation`, or an `interp.metrics.Generated`, which scores generated text.
            In Python, also `function(logits [n, vocab], rows [n]) -> [n]`, where `rows` are the lines' places in the
            data. May be several.
        stage: Use the task's pairs for `abstraction`, `induction` or `retrieval`, which have donors. See
            `interp.mediate`.
        same_query: For the stages `abstraction` and `induction`, take as donor the same query under the other rule, as
            `interp.circuit` and `interp.interactions` do. Otherwise the donor has the other rule and the same answer.
        toward_donor: Score the answer that the donor implies (`wrong`) in place of the prompt's own (`correct`), as
            `interp.mediate` and `interp.patch` do.

    Returns:
        `sweep`: for each variant, metric and rule, the mean `value`, and its `effect`, which is the value less that of
        the variant `baseline`. Both have 95% intervals, or else `no_interval` says why. `p` is a two-sided test of the
        effect, and `p_fwer` is corrected for the number of variants; see `interp.summarise`. Where the data has donors,
        `effect_normalised` is the effect's share of the change when the whole prompt is replaced by its donor. `method`
        says how the row was found, and a row that gradients estimated has only its effect.
        `sweep_prompts`: each variant on each prompt, whose place in the data is `trial`. `sweep_variants`: each
        variant's edits. `sweep_data`: the prompts. `sweep_setup`: what was edited and scored, in words.
        `sweep_texts`: for a `Generated` metric, every `text`, whether it `ended` by itself, and its scores.

    Example:
        >>> import interp
        >>> from interp.edits import At, Scale, Zero
        >>> variants = {"without 0.4": Zero("0.4"), "mixed": [Zero(At("relations", 0, 1)), Scale("2.4", 2.0)]}
        >>> table = interp.sweep("dat-tiny", variants, prompts=20).table.query("rule == 'all'")
        >>> table.variant.tolist()
        ['baseline', 'without 0.4', 'mixed']
    """
    if model is None or variants is None:
        raise InterpError("A sweep needs a model and variants. Give both, or a TOML file that holds them.")
    metrics = parse_metrics(metric, generating.parse_metric)
    generating.require_generating(metrics, method)
    require_method(metrics, method)
    count = pairs if stage else prompts
    if isinstance(variants, Mapping | list):
        require_size_of_list(len(variants), len(metrics), data, columns, count)
    question = Question.of(variants, axes, base, metrics, stage, same_query, toward_donor)

    def analyse(experiment: Experiment) -> Tables:
        require_size_early(experiment, question.entries, len(metrics), stage, shots, count)
        dataset = question.dataset(experiment, shots, prompts, pairs, unfiltered)
        return {
            **_measure(experiment, question, question.scored(dataset), method),
            "sweep_data": dataset.describe(experiment.model),
            **question.setup(experiment.model, dataset),
        }

    return run_analysis(analyse, question.other_models(options))


def _measure(experiment: Experiment, question: Question, dataset: Dataset, method: str) -> Tables:
    """Run the variants, and make the tables that describe them and their effects."""
    metrics = question.metrics
    of_texts = generating.text_metrics(metrics)
    of_one_pass = [metric for metric in metrics if metric not in of_texts]
    for entry in question.entries:
        if of_texts and isinstance(entry.edits, Each) and is_over_all_features(experiment.model, entry.edits):
            generating.require_within_prompt(entry.edits)
    entries = with_active_features(experiment, question.entries, dataset, of_one_pass, question.base)
    replace(question, entries=entries).require_size(experiment.model, dataset)
    described, variants = lay_out(experiment.model, entries, dataset, question.base)
    names = described.drop(columns="edits")

    by_metric: dict[str, Tables] = {}
    texts: Tables = {}
    if of_texts:  # these come first, since they may refuse a length
        scored = generating.sweep_texts(experiment, dataset, variants, question.base, of_texts, list(names.variant))
        for metric, full_effects in zip(scored.swept.metrics, scored.full_effects, strict=True):
            full = full_effects if question.has_full_effect else None
            by_metric[metric.name] = sweep_tables(experiment.model, scored.swept, metric, names, full)
        texts = {generating.TABLE: scored.table}
    if of_one_pass:
        swept = engine.sweep(experiment, dataset, variants, of_one_pass, method, base=question.base)
        by_metric |= {metric.name: question.tables(experiment, swept, metric, names) for metric in of_one_pass}
    return join_tables(by_metric[metric.name] for metric in metrics) | texts | {"sweep_variants": described}
