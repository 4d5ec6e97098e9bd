"""Your own question: what do these edits do to the model's answers?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from interp.analyses.pairs import PAIRS_OR_PROMPTS, columns_for_target, pairs_or_prompts, reads_donors
from interp.analyses.sweeps import figures as sweep_figures  # noqa: F401  (it declares the figures of these tables)
from interp.analyses.sweeps.axes import (
    Entry,
    Variants,
    count_variants,
    edits_of,
    first_variants,
    lay_out,
    name_variants,
    with_active_features,
)
from interp.analyses.sweeps.size import require_size, require_size_early, require_size_of_list
from interp.analyses.sweeps.tables import sweep_tables
from interp.analyses.sweeps.wording import edit_of, sweep_setup
from interp.arguments import Count, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.sampler import Stage
from interp.edits import Edit, Variant, as_edits
from interp.engine import sweep as engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import Method, require_method
from interp.engine.variants import bind
from interp.errors import InterpError
from interp.io.files import PathLike, read_toml
from interp.io.schemas import require_format
from interp.metrics import Metric, MetricLike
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
    return arguments


@analysis(
    tables={
        "sweep": "variant metric rule",
        "sweep_prompts": "variant metric trial",
        "sweep_variants": "variant",
        "sweep_data": "trial",
        "sweep_setup": "",
    },
    printed=Printed(
        "model variant metric n clusters baseline value effect effect_normalised p_fwer method",
        "rule == 'all' and variant != 'baseline'",
    ),
    excludes=PAIRS_OR_PROMPTS | {"no stage": "pairs unfiltered same_query"},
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
            after their edits. `interp.edits.each` makes one for each layer, unit or position. As text, an edit is a
            table in TOML: `{edit = "zero", at = "9.6"}`.
        file: A TOML file that holds the variants, and any other arguments. Those of the call take precedence.
        axes: Names for the parts of the variants' keys, which are then tuples. They become columns, and choose the
            figure.
        base: An edit or a list of them, to apply first in every variant and in the baseline.
        metric: `margin` is log P(correct) − log P(wrong); `probability` is P(correct) − P(wrong); `logprob` is
            log P(correct); `accuracy` is whether greedy decoding gives a correct answer; `kl` is KL(baseline ‖ variant)
            of the next token. Over all of a prompt's positions, `loss` is the mean next-token loss, and `kl_text` the
            mean KL. In Python, also `function(logits [n, vocab], rows [n]) -> [n]`, where `rows` are the lines' places
            in the data. May be several.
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
    if same_query and stage == "retrieval":
        raise InterpError("same_query has no effect in the stage retrieval, whose donors ask another query.")
    metrics = _parse_metrics(metric)
    base_edits = [] if base is None else as_edits(base)
    require_method(metrics, method)

    count = pairs if stage else prompts
    if isinstance(variants, Mapping | list):
        require_size_of_list(len(variants), len(metrics), data, columns, count)
    entries = name_variants(variants, axes)
    variant_edits = edits_of(entries)
    edits = [*base_edits, *map(edit_of, variant_edits)]
    uses_donors = any(map(reads_donors, edits))
    needs = _needed_columns(metrics, toward_donor)

    def analyse(experiment: Experiment) -> Tables:
        def check(dataset: Dataset) -> None:
            bind(experiment.model, [*base_edits, *first_variants(experiment.model, entries, dataset)], dataset)

        require_size_early(experiment, entries, len(metrics), stage, shots, count)
        dataset = pairs_or_prompts(experiment, stage, shots, prompts, pairs, unfiltered, needs, check, uses_donors)
        if same_query:
            dataset = dataset.with_counterfactual_donors()
        scored = _toward_donor(dataset) if toward_donor else dataset
        return {
            **_measure(experiment, scored, entries, base_edits, metrics, method),
            "sweep_data": dataset.describe(experiment.model),
            **sweep_setup(experiment.model, dataset, base_edits, variant_edits, metrics, toward_donor),
        }

    return run_analysis(analyse)


def _measure(
    experiment: Experiment,
    dataset: Dataset,
    entries: Sequence[Entry],
    base: Sequence[Edit],
    metrics: Sequence[Metric],
    method: str,
) -> Tables:
    """Run the variants, and make the tables that describe them and their effects."""
    entries = with_active_features(experiment, entries, dataset, metrics, base)
    require_size(count_variants(experiment.model, entries, dataset), len(dataset), len(metrics))
    described, variants = lay_out(experiment.model, entries, dataset)
    swept = engine.sweep(experiment, dataset, variants, metrics, method, base=base)
    described.loc[0, "edits"] = ", ".join(map(repr, base))  # the first row is the baseline
    names = described.drop(columns="edits")
    tables = join_tables(sweep_tables(experiment, swept, metric, names) for metric in metrics)
    return tables | {"sweep_variants": described}


def _needed_columns(metrics: Sequence[Metric], toward_donor: bool) -> list[str]:
    """List the columns that a user's table must have, besides its prompts."""
    columns: list[str] = []
    for metric in metrics:
        columns += columns_for_target(metric) if toward_donor else metric.reads
    return list(dict.fromkeys(columns))


def _toward_donor(dataset: Dataset) -> Dataset:
    if dataset[0].donor is None:
        raise InterpError("toward_donor needs donors. Name a stage, such as stage='induction', or give data with them.")
    return dataset.toward_donor()


def _parse_metrics(argument: MetricLike | Sequence[MetricLike]) -> list[Metric]:
    metrics = list(
        map(Metric.of, [argument] if callable(argument) or isinstance(argument, Mapping) else as_list(argument))
    )
    if not metrics or len(set(metrics)) < len(metrics):
        raise InterpError("metric must name one or more metrics, each once.")
    names = [metric.name for metric in metrics]
    for index, metric in enumerate(metrics):
        if names.count(metric.name) > 1:  # functions may share a name
            metrics[index] = replace(metric, name=f"{metric.name} {index + 1}")
    return metrics
