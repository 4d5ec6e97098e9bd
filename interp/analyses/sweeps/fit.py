"""Which vector or subspace does the most? `interp.fit` learns it on some prompts, and scores it on others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Unpack

import pandas as pd
import torch
from annotated_types import Interval
from torch import Tensor

from interp import limits
from interp.analyses.sweeps import fit_figures  # noqa: F401  (it declares the figure of these tables)
from interp.analyses.sweeps.axes import BASELINE, Variants, lay_out
from interp.analyses.sweeps.question import EXCLUDES, TABLES, Question, parse_metrics
from interp.analyses.sweeps.size import require_size
from interp.analyses.sweeps.sweep import read_sweep
from interp.arguments import Count, CountOrZero, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.holdout import fitting_and_test
from interp.data.options import Shared
from interp.data.sampler import Stage
from interp.edits import Edit, Patch, Variant
from interp.engine.experiment import Experiment
from interp.engine.fitting import Open, Schedule, learn, of_untrained_copy, opened
from interp.engine.memory import require_memory
from interp.engine.sweep import prepare, sweep
from interp.errors import InterpError
from interp.io.files import PathLike
from interp.metrics import MetricLike
from interp.results.declaration import analysis, run_analysis
from interp.results.learned import EDITS, WEIGHTS, describe_edits, weights_table
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.tables import Tables, join_tables

Goal = Literal["raise", "lower"]


@analysis(
    tables=TABLES | {EDITS: "variant edit", WEIGHTS: "variant edit row dimension"},
    printed=Printed(
        "model variant metric n clusters baseline value effect p_fwer", "rule == 'all' and fitted != 'baseline'"
    ),
    excludes=EXCLUDES,
    read_file=read_sweep,
)
def fit(
    model: Models | None = None,
    variants: Variants | None = None,
    *,
    file: PathLike | None = None,
    axes: str | Sequence[str] | None = None,
    base: Variant | str | None = None,
    metric: MetricLike | Sequence[MetricLike] = "margin",
    goal: Goal | None = None,
    steps: CountOrZero = 100,
    rate: Annotated[float, Interval(ge=0, le=10)] = 0.1,
    controls: Annotated[int, Interval(ge=0, le=limits.CONTROLS)] = 5,
    untrained: bool = True,
    data: Data | None = None,
    columns: Renaming | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    prompts: Count = 200,
    pairs: Pairs = 128,
    unfiltered: bool = False,
    same_query: bool = False,
    toward_donor: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Learn a steering vector or a subspace with the model frozen, and score it on prompts that it has not seen.

    Half of the clusters fit each variant, and the other half score it, beside two kinds of control.

    Args:
        variants: As for `interp.sweep`, with `interp.edits.Learn()` as an edit's value or basis. Each variant is
            learned by itself, and each layer of an edit gets its own array. As text, write `basis = {learn = 1}`.
        file: A TOML file that holds the variants, and any other arguments. Those of the call take precedence.
        axes: Names for the parts of the variants' keys, as for `interp.sweep`.
        base: An edit or a list of them, to apply first in every variant and in the baseline.
        metric: As for `interp.sweep`. The first is learned from, and all are scored. For accuracy, which has no
            slope, the correct answer's log-probability is learned from.
        goal: What to do to the metric. By default KL and loss are lowered, a `Patch` moves the model toward the
            donor's answer, and any other edit raises the metric.
        steps: Of Adam, each on about 16 prompts.
        rate: About how far one step moves a direction of length 1. A vector moves a quarter as far, as a share of the
            activation's typical length.
        controls: How many random vectors of the learned length, or random subspaces of the same rank, to score.
        untrained: Repeat the fit on the model with untrained weights, which shows what fitting alone can do.
        stage: Use the task's pairs for `abstraction`, `induction` or `retrieval`, which have donors.
        pairs: How many of the task's pairs, in both halves together.
        same_query: As for `interp.sweep`, take as donor the same query under the other rule.
        toward_donor: Score the answer that the donor implies (`wrong`) in place of the prompt's own (`correct`).

    Returns:
        `sweep`, `sweep_prompts`, `sweep_variants`, `sweep_data` and `sweep_setup`, as `interp.sweep` gives them, of the
        held-out prompts. The column `fit` says whether a row is `learned`, `random` or `untrained`, and `fitted` names
        the variant that it belongs to. `sweep_edits` and `sweep_weights` hold what was learned, which the result's
        `edits` gives as ordinary edits.

    Example:
        >>> import interp
        >>> from interp.edits import Add, At, Learn
        >>> vector = Add(At("resid_post", 1), Learn())
        >>> fitted = interp.fit("dat-tiny", {"vector": vector}, prompts=10, steps=5, controls=1)
        >>> fitted.table.query("rule == 'all'").variant.tolist()
        ['baseline', 'vector', 'vector (random 1)', 'baseline (untrained)', 'vector (untrained)']
        >>> result = interp.sweep("dat-tiny", fitted.edits, prompts=10, seed=1)
    """
    if model is None or variants is None:
        raise InterpError("A fit needs a model and variants. Give both, or a TOML file that holds them.")
    question = Question.of(variants, axes, base, parse_metrics(metric), stage, same_query, toward_donor)

    def analyse(experiment: Experiment) -> Tables:
        def with_stand_ins(variant: Sequence[Edit], dataset: Dataset) -> list[Edit]:
            return opened(experiment.model, variant, dataset).edits

        dataset = question.dataset(experiment, shots, prompts, pairs, unfiltered, with_stand_ins)
        schedule = Schedule(question.metrics[0], steps, rate, experiment.options.seed)
        study = _Fit.of(experiment, question, question.scored(dataset), schedule, goal, controls)
        tables = study.run(experiment, untrained and _has_untrained_copy(experiment, question))
        described = dataset.describe(experiment.model)
        held_out = described[described.trial.isin(study.test.trials.trial)].reset_index(drop=True)
        return tables | {"sweep_data": held_out} | question.setup(experiment.model, dataset)

    return run_analysis(analyse, question.other_models(options))


def _has_untrained_copy(experiment: Experiment, question: Question) -> bool:
    model = experiment.model
    if model.dictionaries or any(getattr(edit, "model", None) is not None for edit in question.edits):
        experiment.note("the untrained control is left out, since it has no dictionary, and no other model like it.")
        return False
    needed = model.n_parameters * model.activation_dtype.itemsize
    require_memory(needed, model.device, "The control with untrained weights", "Pass untrained=False")
    return True


@dataclass(frozen=True)
class _Fit:
    """One model's fit, with everything checked."""

    question: Question
    schedule: Schedule
    controls: int
    names: pd.DataFrame  # a row for the baseline, and then one for each variant
    variants: Sequence[Open]
    signs: Sequence[int]
    saved: pd.DataFrame  # the edits, apart from what is learned
    fitting: Dataset
    test: Dataset

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        question: Question,
        dataset: Dataset,
        schedule: Schedule,
        goal: Goal | None,
        controls: int,
    ) -> "_Fit":
        model = experiment.model
        question.require_size(model, dataset)
        described, variants = lay_out(model, question.entries, dataset, question.base)
        require_size(len(variants) * (1 + controls), len(dataset), len(question.metrics))
        open_variants = [opened(model, variant, dataset) for variant in variants]
        saved = describe_edits(list(described.variant[1:]), open_variants)
        fitting, test = fitting_and_test(dataset, schedule.seed)
        prepare(experiment, test, [variant.edits for variant in open_variants], question.metrics, question.base)
        signs = [_sign(question, variant, goal) for variant in open_variants]
        return cls(question, schedule, controls, described, open_variants, signs, saved, fitting, test)

    def run(self, experiment: Experiment, untrained: bool) -> Tables:
        arrays = self._learn(experiment)
        names = self.names.drop(columns="edits")
        names.insert(1, "fitted", names.variant)
        families = [self._score(experiment, names, "learned", [arrays])]
        if self.controls:
            generator = torch.Generator().manual_seed(self.schedule.seed)
            draws = [[_like(learned, generator) for learned in arrays] for _ in range(self.controls)]
            families.append(self._score(experiment, names, "random", draws))
        if untrained:
            control = of_untrained_copy(experiment)
            families.append(self._score(control, names, "untrained", [self._learn(control)]))
        return join_tables(families) | {
            "sweep_variants": self.names,
            EDITS: self.saved,
            WEIGHTS: weights_table(list(names.variant[1:]), self.variants, arrays),
        }

    def _learn(self, experiment: Experiment) -> list[list[Tensor]]:
        return learn(experiment, self.fitting, self.variants, self.signs, self.schedule, self.question.base)

    def _score(
        self, experiment: Experiment, names: pd.DataFrame, kind: str, draws: Sequence[Sequence[Sequence[Tensor]]]
    ) -> Tables:
        """Sweep one family on the held-out prompts. `draws` holds arrays by draw, by variant, and by learned edit."""
        variants = []
        rows = [names[:1].assign(variant=BASELINE if kind == "learned" else f"{BASELINE} ({kind})")]
        for draw, arrays in enumerate(draws, 1):
            variants += [variant.filled(of_variant) for variant, of_variant in zip(self.variants, arrays, strict=True)]
            ending = {"learned": "", "random": f" (random {draw})", "untrained": " (untrained)"}[kind]
            rows.append(names[1:].assign(variant=names.variant[1:] + ending))
        labels = pd.concat(rows, ignore_index=True)
        labels.insert(1, "fit", kind)
        metrics = self.question.metrics
        swept = sweep(experiment, self.test, variants, metrics, base=self.question.base)
        tables = join_tables(self.question.tables(experiment, swept, metric, labels) for metric in metrics)
        if kind == "random":  # its baseline is that of the learned variants
            return {name: table[table.fitted != BASELINE] for name, table in tables.items()}
        return tables


def _sign(question: Question, variant: Open, goal: Goal | None) -> int:
    """Give 1 if the variant is to raise the first metric, and −1 if it is to lower it."""
    if goal is not None:
        return 1 if goal == "raise" else -1
    if question.metrics[0].is_a_cost:
        return -1
    is_patch = isinstance(variant.edits[variant.learned[0]], Patch)
    return -1 if is_patch and not question.toward_donor else 1


def _like(learned: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """Draw, for each array, one of the same shape and length that points in a random direction."""
    drawn = [torch.randn(array.shape, generator=generator) for array in learned]
    return [noise * array.norm() / noise.norm() for noise, array in zip(drawn, learned, strict=True)]
