"""Where a patch reads its activations, and whether those correspond to the ones that it replaces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from interp.data.prompts import Positions, Prompt, format_positions
from interp.edits import At, Edit, Patch
from interp.engine.steps import OtherModel, Source, Step
from interp.engine.targets import Finder, Target, count_units, widths
from interp.errors import InterpError
from interp.models.inputs import shape_of
from interp.models.loading.load import load
from interp.models.model import HookedModel
from interp.models.nn.sites import EMBED

_MOST_ROWS_LISTED = 30  # in an error


class SourceFinder:
    """This finder gives the sources of one model's patches. It loads and checks each other model once."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._open: Callable[[Any], tuple[Finder, OtherModel | None]] = functools.cache(self._open_other)

    def finder_for(self, patch: Patch) -> Finder:
        """Give the finder of the model that the patch reads."""
        finder, _ = self._open(patch.model)
        return finder

    def source(self, patch: Patch, target: Target) -> Source:
        """Find where the patch reads what it writes at one of its targets."""
        finder, other = self._open(patch.model)
        at = cast(At, patch.at)
        place = cast(At | None, patch.source) or at.narrowed(layer=None, units=None)
        hook, _ = finder.find(place.site)
        if place.layer is None and hook != EMBED:
            place = place.narrowed(layer=target.layer)
        if place.keys is None and "key" in finder.model.sites(hook)[0].axes:
            place = place.narrowed(keys=at.keys)
        read_at, *more = finder.targets(place)
        if more:
            raise InterpError(
                f"The source of {patch} names several layers. Name one or, to try them all, "
                'use each(..., "source_layer").'
            )
        return Source(read_at, other=other)

    def _open_other(self, name_or_model: Any) -> tuple[Finder, OtherModel | None]:
        model = self._finder.model
        if name_or_model is None or name_or_model is model:
            return self._finder, None
        other = name_or_model if isinstance(name_or_model, HookedModel) else load(name_or_model, device=model.device)
        other = other.within(model.stack)
        _require_comparable(model, other)
        return Finder(other), OtherModel.of(other)


def _require_comparable(model: HookedModel, other: HookedModel) -> None:
    """Refuse another model unless its activations are as wide, and a token's id means the same to it."""
    other.require_analysable()
    refusal = f"Nothing can be patched from {other.origin.name} into {model.origin.name}"
    if other.form != model.form:
        raise InterpError(f"{refusal}, since one is {other.form} and the other {model.form}.")
    if other.cfg.d_model != model.cfg.d_model:
        raise InterpError(f"{refusal}, since their widths differ: {other.cfg.d_model} and {model.cfg.d_model}.")
    if not _have_same_tokens(model, other):
        raise InterpError(f"{refusal}, since their tokenizers differ, and a prompt would not be the same to both.")


def _have_same_tokens(model: HookedModel, other: HookedModel) -> bool:
    """Fine-tuning often adds a few tokens to the vocabulary, and that changes no other token."""
    if not (model.has_tokenizer and other.has_tokenizer):
        return model.cfg.d_vocab == other.cfg.d_vocab
    smaller, larger = sorted([model.tokenizer.get_vocab(), other.tokenizer.get_vocab()], key=len)
    return smaller.items() <= larger.items()


def require_source(model: HookedModel, step: Step, prompts: Sequence[Prompt]) -> None:
    """Refuse a patch unless, in every row, what it reads has the shape of what it replaces."""
    source = step.elsewhere
    if source is None:
        require_donors(model, step.target, prompts, str(step.edit))
        return
    source_model = source.other.model if source.other else model
    _require_same_units(model, step, source_model, source.target)
    has_keys = "key" in step.target.site(model).axes or "key" in source.target.site(source_model).axes
    for prompt in prompts:
        read_in = source.prompt_of(prompt)
        _require_same_counts(step.target, prompt, source.target, read_in, step.edit)
        if source.other and source_model.reads_text:
            source_model.require_fit(len(read_in.ids), min(read_in.ids), max(read_in.ids))
        if has_keys or prompt is prompts[0]:  # only a number of keys differs from row to row
            _require_same_width(
                step, widths(model, step.target, [prompt]), widths(source_model, source.target, [read_in])
            )


def _require_same_width(step: Step, replaced: set[int], read: set[int]) -> None:
    if replaced != read:
        raise InterpError(
            f"{step.edit} reads {read.pop()} numbers for each unit, and replaces {replaced.pop()}. Their widths, or "
            "their numbers of keys, must be equal."
        )


def _require_same_units(model: HookedModel, step: Step, source_model: HookedModel, read_at: Target) -> None:
    """A source that names no units is read at the step's own, so then the two sites must have equally many."""
    n_read = count_units(source_model, read_at)
    n_replaced = count_units(model, step.target) if read_at.units else model.n_units(step.target.hook)
    if n_read != n_replaced:
        raise InterpError(
            f"The source of {step.edit} has {n_read} units, where {n_replaced} are needed. "
            "Name equally many units in the place and in its source."
        )


def _require_same_counts(target: Target, prompt: Prompt, read_at: Target, read_in: Prompt, edit: Edit) -> None:
    n_read = len(read_in.resolve(read_at.positions))
    n_replaced = len(prompt.resolve(target.positions))
    if n_read == n_replaced:
        return
    raise InterpError(
        f"In row {prompt.row}, {edit} reads {n_read} positions and replaces {n_replaced}. Name equally many in the "
        "place and in its source: a column at_NAME gives one token, however long its words are."
    )


def require_donors(model: HookedModel, target: Target, prompts: Sequence[Prompt], what: str) -> None:
    """Every prompt needs a donor whose activations at the target correspond to its own. `what` is who needs them."""
    needs_one_length = target.needs_one_length(model)
    is_by_name = any(isinstance(place, str) for place in (*target.positions, *target.keys))
    unequal = []
    for prompt in prompts:
        if prompt.donor is None:
            raise InterpError(
                f"{what} has no source: row {prompt.row} has no donor. Give the data a column donor or, "
                "with a task, name a stage, such as stage='induction'."
            )
        must_be_as_long = needs_one_length or (is_by_name and not prompt.donor.named)
        if must_be_as_long and shape_of(prompt.donor.tokens) != shape_of(prompt.tokens):
            unequal.append(f"row {prompt.row} ({len(prompt.tokens)} and {len(prompt.donor.tokens)} tokens)")
            continue
        _require_equally_many(prompt, prompt.donor, target.positions)
        if target.keys:
            _require_equally_many(prompt, prompt.donor, target.keys)
    if unequal:
        listed = ", ".join(unequal[:_MOST_ROWS_LISTED])
        if len(unequal) > _MOST_ROWS_LISTED:
            listed += ", …"
        raise InterpError(
            f"{what} needs a donor as long as its prompt, and {len(unequal)} of {len(prompts)} rows have none: "
            f"{listed}. Reword them, or leave them out."
        )


def _require_equally_many(prompt: Prompt, donor: Prompt, positions: Positions) -> None:
    if len(donor.resolve(positions)) != len(prompt.resolve(positions)):
        raise InterpError(
            f"In row {prompt.row}, the prompt and its donor have unequal numbers of positions at "
            f"{format_positions(positions)}, so nothing can be patched there. Choose other positions."
        )
