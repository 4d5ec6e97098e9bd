"""What zeroing or patching each head, and each relation, does to the answer on one prompt."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, cast

from interp.data.options import Options
from interp.data.prompts import Prompt
from interp.edits import At, Patch, Zero
from interp.engine.experiment import Experiment
from interp.engine.outcomes import Outcome, sweep_outcomes
from interp.engine.progress import Progress
from interp.engine.shards import LocalExecutor
from interp.models.heads import all_heads
from interp.models.model import HookedModel
from interp.models.text import Ids
from interp.plots.maps import visible

Effects = Literal["all", "heads", "none"]

BYTES_PER_OUTCOME = 250  # in the page, with room for long tokens
_TOP_OUTPUTS = 5


def editable(model: HookedModel, effects: Effects, layers: Sequence[int]) -> list[At]:
    """Return the places to edit: every head, so that the grid is whole, and the relations of `layers`."""
    heads = [At.of(head) for head in all_heads(model.cfg)]
    relations = [At("relations", layer, index) for layer in layers for index in range(model.cfg.n_relations)]
    return {"all": heads + relations, "heads": heads, "none": []}[effects]


def measure_outcomes(
    model: HookedModel, prompt: Prompt, edit: type[Zero | Patch], places: Sequence[At], progress: bool
) -> dict[str, Any]:
    """Return the outcome of the `intact` model, and of an edit of each of the `heads` and `relations` among `places`.

    An outcome has the `margin`, its change from the intact model's (`effect`), and [label, probability] for the `top`
    outputs and for the two `answers`. Those of `heads` and `relations` are keyed by `layer.index`.
    """
    experiment = Experiment(model, Options(), model.origin.name, LocalExecutor(None, 0), Progress(progress))
    intact, *edited = sweep_outcomes(experiment, prompt, [edit(place) for place in places], _TOP_OUTPUTS)

    @cache
    def label(output_id: int) -> str:
        return visible(model.answer_label(output_id))

    def labelled(outputs: Sequence[tuple[int, float]]) -> list[list[Any]]:
        return [[label(output_id), _rounded(probability, 4)] for output_id, probability in outputs]

    def for_page(outcome: Outcome) -> dict[str, Any]:
        return {
            "margin": _rounded(outcome.margin, 6),
            "effect": _rounded(outcome.effect, 6),
            "answers": labelled(outcome.answers),
            "top": labelled(outcome.top),
        }

    page: dict[str, Any] = {"intact": for_page(intact), "heads": {}, "relations": {}}
    for place, outcome in zip(places, edited, strict=True):
        kind = "heads" if place.site == "z" else "relations"
        unit = cast(Ids, place.units)[0]
        page[kind][f"{place.layer}.{unit}"] = for_page(outcome)
    return page


def _rounded(value: float, significant_digits: int) -> float:
    return float(f"{value:.{significant_digits}g}")
