"""Edits that name keys: which pairs of a query and a key exist, and where attention is blocked."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from interp.data.prompts import Prompt
from interp.edits import Block, Edit
from interp.engine.steps import Step, Steps
from interp.engine.targets import Target
from interp.errors import InterpError, NotApplicableError
from interp.models.model import HookedModel

PATTERN = "hook_pattern"
SCORES = "hook_attn_scores"


def where_block_acts(model: HookedModel, target: Target, earlier: Iterable[Step]) -> Target:
    """Move a `Block` from the pattern to the scores, unless it must follow an `earlier` edit of that pattern.

    In a sharp head the other keys' attention can round to zero, and then only the scores say where attention goes.
    """
    _require_softmax(model, target)
    at_scores = replace(target, hook=target.hook.replace(PATTERN, SCORES))
    has_scores = model.hook_name(target.layer, at_scores.hook) in model.hook_dict
    follows_an_edit = any((step.target.hook, step.target.layer) == (target.hook, target.layer) for step in earlier)
    return at_scores if has_scores and at_scores.site(model).acts and not follows_an_edit else target


def with_blocks_at_pattern(steps: Steps) -> Steps:
    """Move each `Block` back to the pattern, for an estimate. At the scores, its step would be infinite."""
    moved = []
    for step in steps:
        if type(step.edit) is Block:
            step = replace(step, target=replace(step.target, hook=step.target.hook.replace(SCORES, PATTERN)))
        moved.append(step)
    return tuple(moved)


def _require_softmax(model: HookedModel, target: Target) -> None:
    cfg = model.cfg
    has_relational_head = max(target.units or range(cfg.n_heads)) >= cfg.sensory.n_heads
    if has_relational_head and cfg.relational.score_activation != "softmax":
        raise NotApplicableError(
            f"The relational heads of {model.origin.name} do not normalise their attention, so Block is not defined "
            "for them. Zero, at the same place, removes their attention to those keys."
        )


def distinct_layouts(model: HookedModel, prompts: Sequence[Prompt]) -> list[Prompt]:
    """Keep one of each set of prompts in which the same queries see the same keys. A task has only a few such sets."""
    if model.whole_cfg.document_start is not None:
        return list(prompts)
    by_layout: dict[object, Prompt] = {}
    for prompt in prompts:
        by_layout.setdefault((len(prompt.tokens), prompt.named), prompt)
    return list(by_layout.values())


def has_pair(is_causal: bool, target: Target, prompt: Prompt) -> bool:
    """Say whether any of the target's keys comes no later than one of its queries."""
    if "continuation" in (*target.positions, *target.keys):  # those tokens do not exist yet
        prompt = prompt.continued((0,))
    queries = prompt.resolve(target.positions)
    keys = prompt.resolve(target.keys)
    return bool(queries and keys) and (not is_causal or min(keys) <= max(queries))


def require_pairs(model: HookedModel, target: Target, prompts: Sequence[Prompt], what: object) -> None:
    """Refuse a target that would be empty in some row. `what` is the edit or the metric that has it."""
    is_causal = model.cfg.causal
    for prompt in prompts:
        if not has_pair(is_causal, target, prompt):
            raise InterpError(
                f"In row {prompt.row}, every key of {what} comes after its query, and no token attends to a later "
                "one. positions are the tokens that attend, and keys are the ones that they attend to."
            )


def require_tokens(model: HookedModel, target: Target, prompts: Sequence[Prompt], what: object) -> None:
    """Refuse a target that is to be read, unless every row has something there."""
    for prompt in prompts:
        if not prompt.resolve(target.positions):
            raise InterpError(f"Row {prompt.row} has no token at {what}, so nothing can be read there.")
    if target.keys:
        require_pairs(model, target, prompts, what)


def blind_query(model: HookedModel, targets: Sequence[Target], prompt: Prompt) -> int | None:
    """Find a query that has no key left when one head is blocked at all these targets, which are of one layer."""
    blocked: dict[int, set[int]] = defaultdict(set)
    for target in targets:
        keys = prompt.resolve(target.keys or ("all",))
        for query in prompt.resolve(target.positions):
            blocked[query].update(keys)
    for query, keys_of_query in blocked.items():
        if keys_of_query.issuperset(_visible_keys(model, targets[0].layer, prompt, query)):
            return query
    return None


def _visible_keys(model: HookedModel, layer: int, prompt: Prompt, query: int) -> range:
    cfg = model.whole_cfg
    if not (model.cfg.causal if model.stack else cfg.causal):
        return range(len(prompt.tokens))
    window = cfg.window_of(layer)
    first = max(0, query + 1 - window.size) if window else 0
    if cfg.document_start is not None:
        starts = [index for index, token in enumerate(prompt.ids[: query + 1]) if token == cfg.document_start]
        first = max([first, *starts])
    return range(first, query + 1)


def require_keys_left(model: HookedModel, variants: Iterable[Steps], prompts: Sequence[Prompt]) -> None:
    """Refuse a variant whose blocks, alone or together, would leave some query with nothing to attend to."""
    cfg = model.cfg
    cases: dict[object, tuple[list[Target], Edit]] = {}
    for steps in variants:
        blocks_of_head: dict[tuple[int, int], list[Step]] = defaultdict(list)
        for step in steps:
            if type(step.edit) is Block:
                for head in step.target.units or range(cfg.n_heads):
                    blocks_of_head[step.target.layer, head].append(step)
        for (layer, _), blocks in blocks_of_head.items():
            places = tuple((step.target.positions, step.target.keys) for step in blocks)
            cases.setdefault((cfg.window_of(layer), places), ([step.target for step in blocks], blocks[-1].edit))

    for targets, edit in cases.values():
        for prompt in prompts:
            query = blind_query(model, targets, prompt)
            if query is not None:
                raise InterpError(
                    f"In row {prompt.row}, {edit} leaves the token at position {query} with every key blocked, and "
                    "its attention must go somewhere. Block fewer keys, or leave that token out of positions."
                )
