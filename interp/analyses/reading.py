"""What are the activations at one place, over many prompts?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

from torch import Tensor

from interp.arguments import Count, Pairs, Shots
from interp.data.options import Options, Unsaved
from interp.data.prompts import Prompt
from interp.data.sampler import Stage
from interp.edits import At, AtLike, Patch, Zero
from interp.engine.changes import likeness
from interp.engine.core import Engine
from interp.engine.data import DataChoice
from interp.engine.sweep import numbered
from interp.engine.variants import Target, bind
from interp.errors import InterpError
from interp.io.records import Table
from interp.models.loading.load import ModelSource
from interp.results.declaration import analysis
from interp.results.session import Session


@analysis()
def activations(
    model: ModelSource,
    at: AtLike,
    *,
    data: Table | Iterable[str] | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    prompts: Count = 200,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    donors: bool = False,
    **options: Unpack[Unsaved],
) -> Tensor:
    """Read one place in the model on many prompts, in batches that fit the memory budget.

    With the same data and options, the prompts are those of `interp.sweep`, in the same order.

    Args:
        model: What `interp.load` takes.
        at: An `interp.edits.At`, or a head such as `"9.6"`.
        data: Your own prompts, in place of the task's: a DataFrame, a file or a list of texts, as for `interp.sweep`.
        stage: Use the task's pairs for `abstraction`, `induction` or `retrieval`, which have donors. See
            `interp.mediate`.
        shots: How many solved examples come before the query.
        prompts: How many of the task's prompts, for each rule.
        pairs: With a stage: how many pairs, both directions together.
        unfiltered: With a stage: also keep the pairs that the model gets wrong.
        donors: Read each prompt's donor in its place.
        **options: The options of every analysis.

    Returns:
        [prompt, position, unit, width], on the CPU. Positions and units are in the order that `at` gives them.

    Example:
        >>> import interp
        >>> from interp.edits import At
        >>> interp.activations("dat-tiny", At("z", 1, [1, 4], positions="final"), prompts=10).shape
        torch.Size([20, 1, 2, 8])
    """
    choice, place = DataChoice.of(data, stage, shots, prompts, pairs, unfiltered), At.of(at)
    session = Session("activations", {}, Options.parse(options, "activations"))
    session.add(model)
    with session.experiments() as (experiment,):
        probe = (Patch if donors else Zero)(place)  # a sweep's checks serve here too
        rows = numbered(choice.prompts_for(experiment, [probe], (), donors))
        ((step,),) = bind(experiment.model, [probe], rows)
        rows = [row.donor for row in rows if row.donor] if donors else rows
        if len({likeness(experiment.model, step.target, row) for row in rows}) > 1:
            raise InterpError(
                f"The prompts differ in length, so their activations at {place} do not fit in one tensor. "
                "Choose positions such as 'final', or read each length on its own."
            )
        return experiment.rows(partial(_read, target=step.target), rows, "activations")


def _read(engine: Engine, prompts: Sequence[Prompt], target: Target) -> Tensor:
    site, units = target.site(engine.model), list(target.units) if target.units else slice(None)
    return engine.read(prompts, [site], target.positions, lambda seen, _: seen[site][:, :, units])
