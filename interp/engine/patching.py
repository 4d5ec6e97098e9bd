"""The effect of patching every head: exactly, by a gradient, or by screening."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor

from interp.arguments import checked
from interp.data.prompts import Positions, PositionsLike, Prompt, is_array, is_progression, parse_positions, single
from interp.edits import At, Patch
from interp.engine import metrics
from interp.engine.changes import Where
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.memory import parse_memory
from interp.engine.metrics import ACCURACY, LOGPROB, MARGIN, Measure
from interp.engine.sweep import effects_of, numbered, run_variants
from interp.engine.variants import Z, bind, positions_in
from interp.engine.whole import Whole
from interp.errors import InterpError, warn
from interp.models.heads import Head, all_heads
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel, Tokens
from interp.models.nn.sites import Site, Tap
from interp.models.tokens import as_ids

Method = Literal["exact", "gradient", "integrated", "screen"]
# Where an estimate takes its gradients, on the line from the prompt's embedding (0) to the donor's (1).
POINTS = {"gradient": (0.0,), "integrated": (0.1, 0.3, 0.5, 0.7, 0.9)}
# A screen distrusts its estimates if they misjudge the other heads by more than this share of the largest exact effect.
_TOLERATED_MISS = 0.25


@checked
@torch.inference_mode(False)
def patch_heads(
    model: ModelSource,
    donor: Any,
    recipient: Any,
    positions: PositionsLike = "final",
    *,
    target: Tokens | int,
    answer: Tokens | int,
    method: Method = "exact",
    memory: int | str | None = None,
    stack: str | None = None,
) -> Tensor:
    """The change in logit(target) − logit(answer) when one head's output comes from the donor, for every head.

    This is `interp.mediate` for tensors, without its tables and tests.

    Args:
        model: What `interp.load` takes.
        donor: Token ids [pair, pos]; images; or for an encoder-decoder, `(source, target)`.
        recipient: The prompts that are patched, in the same form and shape.
        positions: Where the output `z` is patched, in every pair alike: indices, which count from the end if negative;
            `all`; or `final`, where the model's output is read. A tensor [pair, k] gives each pair its own.
        target: For each pair, the token id or class that the patch should favour.
        answer: For each pair, the recipient's own.
        method: `exact`; `gradient`, a first-order estimate; `integrated`, a slower estimate that also holds where the
            model is saturated; or `screen`, which makes the largest estimates exact (a sixth of them, and at least 16).
        memory: A budget for activations, such as `"2GB"`. By default, half of what is free.
        stack: Of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        The effects, [pair, layer, head], on the CPU.

    Example:
        >>> import interp
        >>> model = interp.load("dat-tiny")
        >>> donor, recipient = model.to_tokens("li^la^la\\nbu^bo^"), model.to_tokens("la^li^la\\nbo^bu^")
        >>> interp.patch_heads(model, donor, recipient, [4], target=recipient[:, -2], answer=recipient[:, -4]).shape
        torch.Size([1, 3, 8])
    """
    hooked = load(model).within(stack)
    donors, recipients = hooked.prepare(donor), hooked.prepare(recipient)
    for given, taking in zip(donors, recipients, strict=True):
        if given.shape != taking.shape:
            raise InterpError(
                f"donor has shape {list(given.shape)} and recipient {list(taking.shape)}. Both must be [pair, pos]."
            )
    targets, answers = (
        _one_each(hooked, name, ids, len(donors[0])) for name, ids in (("target", target), ("answer", answer))
    )
    rows = zip(hooked.split(recipients), targets, answers, hooked.split(donors), strict=True)
    pairs = [Prompt(own, single(toward), single(away), donor=Prompt(other)) for own, toward, away, other in rows]
    pairs, places = _with_positions(pairs, positions)
    experiment = Experiment.alone(hooked, None if memory is None else parse_memory(memory))
    return head_effects(experiment, pairs, positions_in(hooked, places), method)[0].float()


def patch_of(heads: Iterable[Head], positions: Positions) -> list[Patch]:
    """The variant that patches these heads together."""
    return [Patch(At("z", head.layer, head.index, positions)) for head in heads]


def head_effects(
    experiment: Experiment, pairs: Sequence[Prompt], positions: Positions, method: str, measure: Measure = MARGIN
) -> tuple[Tensor, list[str]]:
    """The effect of patching each head alone, [pair, layer, head], and how each head's was found."""
    cfg = experiment.model.cfg
    patches, exact = patch_of(all_heads(cfg), positions), dict[int, Tensor]()
    bind(experiment.model, patches[:1], pairs)  # an estimate gets the checks that a sweep would make

    def estimated(kind: str) -> Tensor:
        work = partial(
            _slopes, positions=positions, measure=LOGPROB if measure == ACCURACY else measure, points=POINTS[kind]
        )
        return experiment.rows(work, numbered(pairs), "gradients").flatten(1)

    def make_exact(numbers: Iterable[int], together: Sequence[int] = ()) -> Tensor:
        """In the same sweep, the heads `together` are patched at once. Returns the effect of that."""
        new = sorted(set(numbers) - exact.keys())
        variants = [[patches[each] for each in group] for group in (*zip(new), together) if group]
        found = effects_of(run_variants(experiment, pairs, variants, [measure]))
        exact.update(zip(new, found.T, strict=False))
        return found[:, len(new) :].sum(1)

    # A head on which the model is saturated has no gradient, so a screen checks its estimate: it patches all the other
    # heads at once, and goes on to a slower method if that does not do what the estimates add up to.
    effects = torch.zeros(len(pairs), len(patches), dtype=torch.float64)
    ladder = ["gradient"] * (measure.name not in ("kl", "accuracy")) + ["integrated", "exact"]
    for kind in ladder if method == "screen" else [method]:
        if kind == "exact":
            make_exact(range(len(patches)))
            break
        estimates = estimated(kind)
        effects = estimates * (measure != ACCURACY)  # that is ranked by log-probability, and its own slope is zero
        if method == "screen":
            largest, others = screened(estimates)
            leaders, rest = {*largest, *exact}, [number for number in others if number not in exact]
            missed = (make_exact(leaders, together=rest) - effects[:, rest].sum(1)).mean().abs()
            if missed <= _TOLERATED_MISS * max(each.mean().abs() for each in exact.values()):
                break
    for number, column in exact.items():
        effects[:, number] = column
    return effects.view(-1, cfg.n_layers, cfg.n_heads), [
        "exact" if each in exact else kind for each in range(len(patches))
    ]


def screened(estimates: Tensor) -> tuple[list[int], list[int]]:
    """From estimates [pair, head]: the heads that a screen makes exact, and the others. Both are largest first."""
    by_size = estimates.mean(0).abs().argsort(descending=True, stable=True).tolist()
    count = max(16, len(by_size) // 6)
    return by_size[:count], by_size[count:]


def _slopes(
    engine: Engine, pairs: Sequence[Prompt], positions: Positions, measure: Measure, points: Sequence[float]
) -> Tensor:
    """The first-order estimate of each head's effect, [pair, layer, head], with the gradient averaged over `points`."""
    model, sites, objective = engine.model, engine.model.sites(Z), metrics.objective(engine, pairs, measure)

    def run(indices: list[int]) -> Tensor:
        chosen = [objective.sequences[index] for index in indices]
        where, donated = Where.of(chosen, positions, model.device), engine.from_donors(chosen, sites, positions)
        cells = torch.arange(len(chosen), device=model.device)[:, None], where.indices
        batch, differences = Whole(model, [each.sequence for each in chosen]), dict[Site, Tensor]()
        steps = donated[sites[0]].new_zeros(len(sites), len(chosen), 1, model.cfg.n_heads, 1).requires_grad_()

        def move(site: Site, z: Tensor) -> Tensor:
            """By no step at all, but the step's gradient is the estimate. The first pass is the unedited one."""
            if site not in differences:
                differences[site] = z.detach().index_put(cells, donated[site]) - z.detach()
            return z + steps[site.layer()] * differences[site]

        moves = {site: partial(move, site) for site in sites}
        unedited = batch.final(Tap(moves)) if any(points) else None
        ends = _embedding_ends(model, chosen, where) if any(points) else {}
        total = torch.zeros_like(steps)
        for point in points:
            with torch.enable_grad():
                final = batch.final(Tap(moves | {site: partial(end, point=point) for site, end in ends.items()}))
                total += torch.autograd.grad(objective(final, final if unedited is None else unedited, indices), steps)[
                    0
                ]
        return total[:, :, 0, :, 0].transpose(0, 1) / len(points)

    return objective.by_prompt(engine.in_batches(objective.sequences, [positions], run, every_layer=True))


def _embedding_ends(model: HookedModel, pairs: Sequence[Prompt], where: Where) -> dict[Site, Callable[..., Tensor]]:
    """For each stack's first residual stream, a function that moves it part of the way to the other prompt's.

    That is a prompt whose answer is the target. A task's donor may also swap the query, and then the slopes near the
    two ends would cancel. For the same reason, tokens after the last patched one stay as they are.
    """
    sites = [cast(Site, site) for name, site in model.hook_dict.items() if name.endswith("blocks.0.hook_resid_pre")]
    ends: dict[Site, Tensor] = {}
    others = Whole(model, [cast(Prompt, pair.swing or pair.donor).sequence for pair in pairs])
    others.final(Tap({site: partial(ends.setdefault, site) for site in sites}))

    def toward(site: Site, x: Tensor, point: float) -> Tensor:
        moved = torch.lerp(x, ends[site], point)
        if not (model.reads_text and model.cfg.causal):
            return moved
        later = torch.arange(x.shape[1], device=x.device) > where.indices.amax(1, keepdim=True)
        return torch.where(later[..., None], x, moved)

    return {site: partial(toward, site) for site in sites}


def _with_positions(pairs: list[Prompt], positions: Any) -> tuple[list[Prompt], Positions]:
    """A tensor [pair, k] becomes a position that each pair names for itself."""
    if getattr(positions, "ndim", 0) == 2 and len(positions) == len(pairs):
        own = [tuple(pair.resolve(parse_positions(row))) for pair, row in zip(pairs, positions.tolist(), strict=True)]
        return [pair.naming("own", each) for pair, each in zip(pairs, own, strict=True)], ("own",)
    if not is_array(positions):
        return pairs, parse_positions(positions)
    indices = positions.tolist()
    if len(indices) == len(pairs):
        advice = "For one in each pair, give positions[:, None]. For the same set in all, give positions.tolist()."
        if not is_progression(indices):
            raise InterpError(f"There are as many positions as pairs, which can be read in two ways. {advice}")
        warn(f"There are as many positions as pairs, and all are patched in every pair. {advice}")
    return pairs, parse_positions(indices)


def _one_each(model: HookedModel, name: str, ids: Tokens | int, n_pairs: int) -> list[int]:
    try:
        column = torch.as_tensor(ids).reshape(-1, 1)
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"{name} must be token ids, one for each pair.") from None
    if len(column) != n_pairs:
        raise InterpError(f"{name} has {len(column)} ids for {n_pairs} pairs. Give one for each pair.")
    ids, count = as_ids(column, model.origin.name).flatten().tolist(), model.unembed.out_features
    for index in (min(ids), max(ids)):
        if not 0 <= index < count:
            raise InterpError(f"{name} {index} is out of range: {model.origin.name} has ids 0 to {count - 1}.")
    return ids
