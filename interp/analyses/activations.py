"""What are the activations at a place, over many prompts?"""

from typing import Literal, Unpack

from torch import Tensor

from interp.analyses.pairs import PAIRS_OR_PROMPTS, donor_columns, pairs_or_prompts
from interp.arguments import Count, Pairs, Shots
from interp.data.columns import Data, Renaming
from interp.data.dataset import Dataset
from interp.data.options import Unsaved
from interp.data.sampler import Stage
from interp.edits import At, AtLike, Variant, as_edits
from interp.engine.reading import read_activations, require_readable
from interp.engine.variants import bind
from interp.errors import InterpError
from interp.models.loading.load import ModelSource
from interp.results.declaration import analysis, open_session
from interp.results.session import as_sources


@analysis(excludes=PAIRS_OR_PROMPTS)
def activations(
    model: ModelSource,
    at: AtLike,
    *,
    edits: Variant | str | None = None,
    pool: Literal["mean"] | None = None,
    data: Data | None = None,
    columns: Renaming | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    prompts: Count = 200,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    donors: bool = False,
    **options: Unpack[Unsaved],
) -> Tensor | dict[int, Tensor]:
    """Read a place in the model on many prompts, in batches that fit the memory budget.

    With the same data and options, the prompts are those of `interp.sweep`, in the same order.

    Args:
        model: What `interp.load` takes.
        at: An `interp.edits.At`, or a head such as `"9.6"`.
        edits: An edit from `interp.edits`, or a list, to make in the run that is read.
        pool: With `mean`, average over the positions, and over any `keys`. The spans may then differ in length.
        stage: Use the task's pairs for `abstraction`, `induction` or `retrieval`, which have donors.
        donors: Read each prompt's donor in its place.

    Returns:
        [prompt, position, unit, width], on the CPU. Positions and units are in the order that `at` gives them.
        If `at` has several layers, a dictionary of such tensors by layer, all from one pass.

    Example:
        >>> import interp
        >>> from interp.edits import At
        >>> interp.activations("dat-tiny", At("z", 1, [1, 4], positions="final"), prompts=10).shape
        torch.Size([20, 1, 2, 8])
    """
    place = At.of(at)
    if len(as_sources(model)) > 1:
        raise InterpError("activations reads one model at a time.")
    variant = [] if edits is None else as_edits(edits)
    if donors and variant:
        raise InterpError("edits are made in the prompts, so they have no effect on the donors. Leave one out.")
    with open_session().experiments() as (experiment,):

        def check(dataset: Dataset) -> None:
            require_readable(experiment.model, dataset.reference if donors else dataset, [place], bool(pool))
            bind(experiment.model, variant, dataset)

        needed_columns = ["donor"] if donors else []
        uses = needed_columns or donor_columns(variant)
        dataset = pairs_or_prompts(experiment, stage, shots, prompts, pairs, unfiltered, needed_columns, check, uses)
        (by_layer,) = read_activations(experiment, dataset, [place], variant, bool(pool), donors)
    return by_layer if len(by_layer) > 1 else next(iter(by_layer.values()))
