"""What are the activations at one place, over many prompts?"""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from torch import Tensor

from interp.analyses.pairs import PAIRS_OR_PROMPTS, pairs_or_prompts
from interp.arguments import Count, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.options import Unsaved
from interp.data.prompts import Prompt
from interp.data.sampler import Stage
from interp.edits import At, AtLike, Patch, Scale
from interp.engine.changes import alignment
from interp.engine.core import Engine
from interp.engine.sweep import prepare
from interp.engine.variants import Target
from interp.errors import InterpError
from interp.models.loading.load import ModelSource
from interp.results.declaration import analysis, open_session
from interp.results.session import as_sources


@analysis(excludes=PAIRS_OR_PROMPTS)
def activations(
    model: ModelSource,
    at: AtLike,
    *,
    data: Data | None = None,
    columns: Renaming | None = None,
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
        at: An `interp.edits.At`, or a head such as `"9.6"`. It names one layer.
        stage: Use the task's pairs for `abstraction`, `induction` or `retrieval`, which have donors.
        donors: Read each prompt's donor in its place.

    Returns:
        [prompt, position, unit, width], on the CPU. Positions and units are in the order that `at` gives them.

    Example:
        >>> import interp
        >>> from interp.edits import At
        >>> interp.activations("dat-tiny", At("z", 1, [1, 4], positions="final"), prompts=10).shape
        torch.Size([20, 1, 2, 8])
    """
    place = At.of(at)
    if len(as_sources(model)) > 1:
        raise InterpError("activations reads one model at a time.")
    with open_session().experiments() as (experiment,):
        target = Target.of(place, experiment.model)
        # A sweep's checks serve here, on an edit of the place that is read.
        edit = Patch(place) if donors else Scale(place, 1)
        check = partial(prepare, experiment, variants=[edit])
        needed_columns = ["donor"] if donors else []
        dataset = pairs_or_prompts(experiment, stage, shots, prompts, pairs, unfiltered, needed_columns, check, donors)
        check(dataset)
        rows = dataset.reference if donors else dataset.prompts
        alignments = {alignment(experiment.model, target, row) for row in rows}
        if len(alignments) > 1:
            raise InterpError(
                f"The prompts differ in length, so their activations at {place} do not fit in one tensor. "
                "Choose positions such as 'final', or read each length on its own."
            )
        return experiment.rows(partial(_read, target=target), rows, "activations")


def _read(engine: Engine, prompts: Sequence[Prompt], target: Target) -> Tensor:
    site = target.site(engine.model)
    units = list(target.units) if target.units else slice(None)
    return engine.read(prompts, [site], target.positions, lambda by_site, _: by_site[site][:, :, units])
