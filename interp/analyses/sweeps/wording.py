"""Saying in words what a user's own sweep edits, and where the new activations come from."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from interp.analyses.generation_sweep import describe_decoding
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
from interp.edits import Add, Apply, At, Block, Each, Edit, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.metrics import Metric
from interp.models.model import HookedModel
from interp.results.session import name_of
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
    Block: "block {}",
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
    score = describe_scores(metrics, toward_donor) + describe_decoding(metrics)
    return setup_table("sweep", edit=edited, donor=sources, score=score)


def edit_of(edit: Edit | Each) -> Edit:
    """Give the edit itself, or the one that `each` repeats."""
    return edit.edit if isinstance(edit, Each) else edit


def _describe_sources(dataset: Dataset, edits: Sequence[Edit], toward_donor: bool) -> str:
    """Say what the donors are, if a patch or the score depends on them, and what any mean is over."""
    means = [edit for edit in edits if isinstance(edit, Mean)]
    patches = [edit for edit in edits if isinstance(edit, Patch)]
    has_donors = any(prompt.donor for prompt in dataset)
    clauses = []
    if any(mean.reference is None for mean in means):
        clauses.append(describe_mean(dataset))  # which describes the donors too
    elif toward_donor or any(patch.needs_donor for patch in patches) or (patches and has_donors):
        clauses.append(describe_donors(dataset))
    if any(not patch.needs_donor for patch in patches) and not all(prompt.donor for prompt in dataset):
        clauses.append("a row that has no donor is patched from its own prompt")
    if any(mean.reference is not None for mean in means):
        clauses.append("a mean with a reference is over that reference's prompts")
    return "; ".join(clauses) or NO_DONOR


def _describe_edits(model: HookedModel, dataset: Dataset, edits: Sequence[Edit | Each]) -> str:
    """Describe edits in words that can follow "the edits". Many edits of one kind are described together."""
    places_by_kind: dict[tuple[_Action, str, tuple[str, ...]], dict[At, None]] = {}
    for entry in edits:
        edit = edit_of(entry)
        at = cast(At, edit.at)
        axes = entry.axes if isinstance(entry, Each) else ()
        places_by_kind.setdefault((_action(model, dataset, edit), at.site, axes), {})[at] = None

    phrases = []
    for (action, site, axes), places in places_by_kind.items():
        in_turn = f" (each {listed(axes).replace('_', ' ')} in turn)" if axes else ""
        if len(places) <= _MOST_NAMED:
            parts_by_positions: dict[Positions, list[str]] = {}
            for at in places:
                parts_by_positions.setdefault(cast(Positions, at.positions), []).append(describe_part(at))
            for positions, parts in parts_by_positions.items():
                where = describe_positions(model, dataset, positions)
                phrases.append(f"{action.fill(listed(parts), where)}{in_turn}")
        else:
            where = _describe_many_positions(model, dataset, places)
            phrases.append(f"{action.fill(f'parts of {describe_site(site)}', where)}{in_turn}")
    if len(phrases) > _MOST_NAMED:
        phrases = [*phrases[:_MOST_NAMED], "do more that the table sweep_variants lists"]
    return ", and ".join(phrases)


class _Action(NamedTuple):
    """The words for what an edit does."""

    verb: str  # with a gap for the activation's name
    ending: str  # which follows the positions

    def fill(self, part: str, where: str) -> str:
        return f"{self.verb.format(part)} at {where}{self.ending}"


def _action(model: HookedModel, dataset: Dataset, edit: Edit) -> _Action:
    verb = _ACTIONS.get(type(edit), "change {}")
    if isinstance(edit, Patch) and edit.basis is not None:
        verb = "patch a subspace of {}"
    if edit.learned_part == "value":
        verb = verb.replace("given", "learned")
    elif edit.learned_part:
        verb = verb.replace("a subspace", "a learned subspace")
    if edit.share != 1:
        verb += ", with the change rescaled,"
    keys = cast(Positions | None, cast(At, edit.at).keys)
    ending = f", for the keys at {describe_positions(model, dataset, keys)}" if keys else ""
    if isinstance(edit, Patch):
        ending += _describe_route(model, dataset, edit)
    return _Action(verb, ending)


def _describe_route(model: HookedModel, dataset: Dataset, patch: Patch) -> str:
    """Say where a patch is read and where it is sent, unless those are the usual."""
    words = ""
    if isinstance(patch.source, At):
        where = describe_positions(model, dataset, cast(Positions, patch.source.positions))
        words += f", from {describe_site(patch.source.site)} at {where}"
    if patch.model is not None:
        words += f", as the model {name_of(patch.model)} has it"
    if isinstance(patch.to, tuple):
        words += f", along only the direct paths to {listed([describe_part(at) for at in patch.to])}"
    elif patch.to:
        words += ", along only the direct paths to the logits"
    return words


def _describe_many_positions(model: HookedModel, dataset: Dataset, places: Iterable[At]) -> str:
    distinct = dict.fromkeys(cast(Positions, at.positions) for at in places)
    if len(distinct) > _MOST_NAMED:
        return "the positions that the table sweep_variants lists"
    return " or ".join(describe_positions(model, dataset, positions) for positions in distinct)
