"""Your own question: what do these edits do to the model's answers?"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from interp.arguments import Count, Pairs, Shots
from interp.data.answers import describe_answers
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.data.sampler import Stage
from interp.data.tables import ANSWERS
from interp.edits import Apply, Edit, Mean, Patch
from interp.engine.data import DataChoice
from interp.engine.experiment import Experiment
from interp.engine.metrics import ACCURACY, Measure, Metric
from interp.engine.sweep import run_variants
from interp.engine.variants import Variant, as_edits
from interp.engine.written import read_sweep
from interp.errors import InterpError
from interp.io.files import PathLike
from interp.io.records import Table
from interp.results.declaration import Printed, analysis
from interp.results.result import Result
from interp.results.session import Models, as_list, run_analysis
from interp.results.summaries import identify, per_prompt, summarise, two_sided_test
from interp.results.tables import Tables

BASELINE = "baseline"


@analysis(
    keys={
        "sweep": "variant rule",
        "sweep_prompts": "variant trial",
        "sweep_variants": "variant",
        "sweep_data": "trial",
    },
    printed=Printed("model variant n value effect effect_low effect_high p_fwer", "rule == 'all'"),
    read_file=read_sweep,
)
def sweep(
    model: Models | None = None,
    variants: Mapping[Any, Variant] | Sequence[Variant] | None = None,
    *,
    file: PathLike | None = None,
    metric: Metric = "margin",
    data: Table | Iterable[str] | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    prompts: Count = 200,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Measure the effect of your own edits: ablations, patches, steering, or any mix of them.

    Each variant is run on every prompt, exactly, and compared with the unedited model.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        variants: For each name, an edit from `interp.edits` or a list of them. Those of one variant are applied in
            the model's order, and then in the list's. Given as a list, the variants are named after their edits.
        file: A TOML file that holds the variants, and any other arguments. Those of the call take precedence.
        metric: `margin` is log P(correct) − log P(wrong); `probability` is P(correct) − P(wrong); `logprob` is
            log P(correct); `accuracy` is whether greedy decoding gives a correct answer; `kl` is KL(unedited ‖ edited)
            of the next token. In Python, also `function(logits [n, vocab], rows [n]) -> [n]`, where `rows` are the
            lines' places in the data.
        data: Your own prompts, in place of the task's: a DataFrame, a file, or a list of texts. Its columns: `prompt`;
            `correct` and `wrong`, if the metric reads them; `donor`, for `Patch`; `at_NAME`, for the position NAME;
            `rule`, to summarise groups apart; and `set`, for rows that are not independent. The names that circuit
            papers use are read too, such as `clean`, `corrupted`, `answers` and `correct_idx`.
        stage: Use the task's pairs for `abstraction`, `induction` or `retrieval`, which have donors. See
            `interp.mediate`.
        shots: How many solved examples come before the query.
        prompts: How many of the task's prompts, for each rule.
        pairs: With a stage: how many pairs, both directions together.
        unfiltered: With a stage: also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `sweep`: for each variant and rule, the metric's mean `value`, and its `effect`, which is the value less that of
        the variant `baseline`. Both have 95% intervals. `p_fwer` is a two-sided test of the effect, corrected for the
        number of variants. `sweep_prompts`: each variant on each prompt, whose place in the data is `trial`.
        `sweep_variants`: each variant's edits. `sweep_data`: the prompts.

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
    named, measure = _by_name(variants), Measure.of(metric)
    edits = [edit for variant in named.values() for edit in variant]
    choice = DataChoice.of(data, stage, shots, prompts, pairs, unfiltered)
    described = pd.DataFrame({"variant": [BASELINE, *named], "edits": ["", *map(_describe, named.values())]})
    needs_donors = any(type(edit) is Patch or (type(edit) is Mean and edit.reference is None) for edit in edits)

    def analyse(experiment: Experiment) -> Tables:
        rows = choice.prompts_for(experiment, list(named.values()), measure.reads, needs_donors)
        measured = run_variants(experiment, rows, list(named.values()), [measure])[..., 0]
        values = measured.numpy() > 0 if measure == ACCURACY else measured.numpy()
        effects, noise = (measured - measured[:, :1]).numpy(), measure.noise(measured[:, 0])

        test = two_sided_test(effects, experiment.options.seed, noise)
        trials, names = identify(rows), described[["variant"]]
        table = summarise(trials, names, {"value": values, "effect": effects}, test).assign(metric=measure.name)
        by_prompt = per_prompt(names, trials, {"value": measured.numpy().T, "effect": effects.T})
        return {
            "sweep": table[["variant", *table.columns.drop("variant")]],
            "sweep_prompts": by_prompt,
            "sweep_variants": described,
            "sweep_data": _describe_data(experiment, rows),
        }

    references = [edit.reference for edit in edits if isinstance(edit, Mean) and isinstance(edit.reference, str | Path)]
    arguments = {"variants": described, "metric": measure.name, **choice.arguments()}
    arguments |= {"reference": list(dict.fromkeys(references))} if references else {}
    functions = callable(metric) or any(isinstance(edit, Apply) for edit in edits)
    return run_analysis("sweep", model, arguments, options, analyse, functions)


def _by_name(variants: Mapping[Any, Variant] | Sequence[Variant]) -> dict[str, list[Edit]]:
    if isinstance(variants, Mapping):
        named = [(str(name), as_edits(variant)) for name, variant in variants.items()]
    else:
        named = [(_describe(edits), edits) for edits in map(as_edits, as_list(variants))]
    if not named:
        raise InterpError("There are no variants. Give some, such as {'without 9.6': Zero('9.6')}.")
    for name, count in Counter([BASELINE, *(name for name, _ in named)]).items():
        if count > 1:
            taken = "is that of the unedited run" if name == BASELINE else "is given twice"
            raise InterpError(f"The variant's name {name!r} {taken}. Choose another.")
    return dict(named)


def _describe(edits: Sequence[Edit]) -> str:
    return ", ".join(map(repr, edits))


def _describe_data(experiment: Experiment, prompts: Sequence[Prompt]) -> pd.DataFrame:
    model = experiment.model
    columns = {
        "prompt": [model.describe(each.tokens) for each in prompts],
        "donor": [model.describe(each.donor.tokens) if each.donor else "" for each in prompts],
        **{name: [describe_answers(model, getattr(each, name)) for each in prompts] for name in ANSWERS},
    }
    return identify(prompts).assign(**{name: values for name, values in columns.items() if any(values)})
