"""Saying in words what a user's own sweep edits, and where the new activations come from."""

from collections.abc import Iterable, Sequence
from typing import cast

from interp.analyses.wording import (
    NO_DONOR,
    describe_donors,
    describe_mean,
    describe_part,
    describe_positions,
    describe_scores,
    describe_site,
)
from interp.data.dataset import Dataset
from interp.data.prompts import Positions
from interp.edits import Add, Apply, At, Each, Edit, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.metrics import Metric
from interp.models.model import HookedModel
from interp.results.statements import listed, setup_table
from interp.results.tables import Tables

_MOST_NAMED = 3  # actions or places. The table `sweep_variants` lists them all
_ACTIONS = {
    Zero: "set {} to zero",
    Scale: "scale {}",
    Mean: "replace {} with the mean",
    Patch: "patch {}",
    Project: "remove a subspace from {}",
    Set: "set {} to a given value",
    Add: "add a given value to {}",
    Apply: "pass {} through a function",
    Noise: "add noise to {}",
    Restore: "restore {}",
}


def sweep_setup(
    model: HookedModel,
    dataset: Dataset,
    base: Sequence[Edit],
    edits: Sequence[Edit | Each],
    metrics: Sequence[Metric],
    toward_donor: bool,
) -> Tables:
    """Make the setup of `interp.sweep`. `edits` are those of all its variants together."""
    edited = f"the edits {_describe_edits(model, dataset, edits)}" if edits else "the variants edit nothing"
    if base:
        edited += f", after base edits that {_describe_edits(model, dataset, base)}"
    sources = _describe_sources(dataset, [*base, *map(edit_of, edits)], toward_donor)
    return setup_table("sweep", edit=edited, donor=sources, score=describe_scores(metrics, toward_donor))


def edit_of(edit: Edit | Each) -> Edit:
    """Give the edit itself, or the one that `each` repeats."""
    return edit.edit if isinstance(edit, Each) else edit


def _describe_sources(dataset: Dataset, edits: Sequence[Edit], toward_donor: bool) -> str:
    """Say what the donors are, if a patch or the score depends on them, and what any mean is over."""
    means = [edit for edit in edits if isinstance(edit, Mean)]
    clauses = []
    if any(mean.reference is None for mean in means):
        clauses.append(describe_mean(dataset))  # which describes the donors too
    elif toward_donor or any(isinstance(edit, Patch) for edit in edits):
        clauses.append(describe_donors(dataset))
    if any(mean.reference is not None for mean in means):
        clauses.append("a mean with a reference is over that reference's prompts")
    return "; ".join(clauses) or NO_DONOR


def _describe_edits(model: HookedModel, dataset: Dataset, edits: Sequence[Edit | Each]) -> str:
    """Describe edits in words that can follow "the edits". Many edits of one kind are described together."""
    places_by_kind: dict[tuple[str, str, tuple[str, ...]], dict[At, None]] = {}
    for entry in edits:
        edit = edit_of(entry)
        at = cast(At, edit.at)
        axes = entry.axes if isinstance(entry, Each) else ()
        places_by_kind.setdefault((_action(edit), at.site, axes), {})[at] = None

    phrases = []
    for (action, site, axes), places in places_by_kind.items():
        in_turn = f" (each {listed(axes)} in turn)" if axes else ""
        if len(places) <= _MOST_NAMED:
            parts_by_positions: dict[Positions, list[str]] = {}
            for at in places:
                parts_by_positions.setdefault(cast(Positions, at.positions), []).append(describe_part(at))
            for positions, parts in parts_by_positions.items():
                where = describe_positions(model, dataset, positions)
                phrases.append(f"{action.format(listed(parts))} at {where}{in_turn}")
        else:
            where = _describe_many_positions(model, dataset, places)
            phrases.append(f"{action.format(f'parts of {describe_site(site)}')} at {where}{in_turn}")
    if len(phrases) > _MOST_NAMED:
        phrases = [*phrases[:_MOST_NAMED], "do more that the table sweep_variants lists"]
    return ", and ".join(phrases)


def _action(edit: Edit) -> str:
    """Give the words for what an edit does, with a gap for the activation's name."""
    action = _ACTIONS.get(type(edit), "change {}")
    if isinstance(edit, Patch) and edit.basis is not None:
        action = "patch a subspace of {}"
    return action if edit.share == 1 else f"{action}, with the change rescaled,"


def _describe_many_positions(model: HookedModel, dataset: Dataset, places: Iterable[At]) -> str:
    distinct = dict.fromkeys(cast(Positions, at.positions) for at in places)
    if len(distinct) > _MOST_NAMED:
        return "the positions that the table sweep_variants lists"
    return " or ".join(describe_positions(model, dataset, positions) for positions in distinct)
