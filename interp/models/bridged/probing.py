"""Finding out, by trying, which sites of a bridged module act and which shortcuts give its own results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from interp.models.bridged.runner import KeysAndValues, Past, Runner
from interp.models.bridged.wiring import MIDDLE, Wire, at_points, candidates
from interp.models.nn.sites import Site

_LENGTH, _EDITED = 7, 3  # a length that no model's heads number, so that swapped axes show
_TOLERANCE = 1e-4  # of the size of what is compared
_SMALL_CHANGE = 3e-4  # of an activation: far above the rounding of float32, and below that of float16
_LARGEST_ASYMMETRY = 0.1  # of its effect


@dataclass(frozen=True)
class Found:
    """A site that is there."""

    units: int
    width: int
    acts: bool  # or else it can only be read


@dataclass(frozen=True)
class Shortcuts:
    restarts: bool = False  # at a later layer
    reuses_prefix: bool = False  # by its keys and values
    reads_rows: bool = False  # of the output matrix, for a few logits


def sample_tokens(n_ids: int, device: torch.device, count: int, length: int = _LENGTH) -> Tensor:
    return torch.randint(n_ids, (count, length), generator=torch.Generator().manual_seed(0)).to(device)


@torch.no_grad()
def probe_sites(runner: Runner) -> dict[Wire, Found]:
    """Each site is read in every layer, and edited in the first layer of each kind."""
    tokens, wires, seen = (
        sample_tokens(runner.bridge.cfg.d_vocab, runner.device, 1),
        list(candidates(runner)),
        dict[Wire, Tensor](),
    )
    read = {wire.point: partial(_keep, seen, wire) for wire in wires if wire.hook != MIDDLE}
    runner.residual(tokens, read)
    shown = {
        wire: x for wire, raw in seen.items() if (x := _as_units(wire, raw, runner.bridge.cfg.d_model)) is not None
    }
    by_name = {wire.name: x for wire, x in shown.items()}
    shown |= {wire: by_name[f"blocks.{wire.layer}.hook_attn_out"] for wire in wires if _has_middle(wire, by_name)}

    kinds = [
        tuple(type(getattr(each, "original_component", each)) for each in block.modules())
        for block in runner.bridge.blocks
    ]
    tried: dict[tuple[str, object], Wire] = {}
    for wire in shown:
        tried.setdefault((wire.hook, kinds[wire.layer]), wire)
    acting = dict(zip(tried, _act(runner, tokens, list(tried.values())), strict=True))
    found, first = {}, dict[str, torch.Size]()
    for wire, x in shown.items():
        acts = acting[wire.hook, kinds[wire.layer]]
        if (acts or wire.hook == "attn.hook_pattern") and first.setdefault(wire.hook, x.shape) == x.shape:
            found[wire] = Found(x.shape[2], x.shape[3], acts)
    return found


def _keep(seen: dict[Wire, Tensor], wire: Wire, x: Tensor) -> Tensor:
    seen[wire] = x
    return x


def _as_units(wire: Wire, x: Tensor, d_model: int) -> Tensor | None:
    """[1, position, unit, width], unless it cannot be what the site's name says."""
    if "query" in wire.axes:
        fits = x.shape == (1, wire.n_heads, _LENGTH, _LENGTH)
    else:
        fits = _LENGTH in x.shape[:2] and not x.numel() % (_LENGTH * (wire.n_heads if "head" in wire.axes else 1))
    if not fits:
        return None
    kept: list[Tensor] = []
    wire.through(lambda ours: (kept.append(ours), ours)[1], (1, _LENGTH), x)  # type: ignore[func-returns-value]
    return None if "d_model" in wire.axes and kept[0].shape[-1] != d_model else Site(wire.axes).to_units(kept[0])


def _has_middle(wire: Wire, seen: dict[str, Tensor]) -> bool:
    """Whether the block adds attention's output to its input, and its MLP reads that sum and adds to it."""
    hooks = ("resid_pre", "attn_out", "mlp_in", "mlp_out", "resid_post")
    parts = [seen.get(f"blocks.{wire.layer}.hook_{hook}") for hook in hooks]
    if wire.hook != MIDDLE or any(part is None for part in parts):
        return False
    before, attention, read, mlp, after = (part.cpu() for part in parts if part is not None)
    return _agree(before + attention, read) and _agree(read + mlp, after)


def _act(runner: Runner, tokens: Tensor, wires: list[Wire]) -> list[bool]:
    """Whether an edit at one position reaches the output there or later, and not earlier. Each has a row of a batch."""
    generator = torch.Generator().manual_seed(0)

    def disturb(row: int, wire: Wire, x: Tensor) -> Tensor:
        site = Site(wire.axes)
        units = site.to_units(x.clone())
        own = units[row, _EDITED][:, : _EDITED + 1] if "key" in wire.axes else units[row, _EDITED]
        own += torch.randn(own.shape, generator=generator).to(x) * (1 + 3 * own.abs().mean())
        return site.from_units(units)

    tokens = tokens.expand(len(wires), -1)
    edits = {wire: partial(disturb, row, wire) for row, wire in enumerate(wires)}
    plain, edited = (runner.residual(tokens, at_points(each, (len(wires), _LENGTH))).float() for each in ({}, edits))
    changes = (edited - plain).norm(dim=-1) / plain.norm(dim=-1)
    before, after = changes[:, :_EDITED].amax(1), changes[:, _EDITED:].amax(1)
    return (after > 10 * before.clamp(min=1e-6)).tolist()


@torch.no_grad()
def is_causal(runner: Runner) -> bool:
    tokens = sample_tokens(runner.bridge.cfg.d_vocab, runner.device, 2)
    tokens[1, :_EDITED] = tokens[0, :_EDITED]
    first, second = runner.residual(tokens, {})[:, :_EDITED]
    return _agree(first, second, runner)


@torch.no_grad()
def rounds_activations(runner: Runner) -> bool:
    """Say whether the blocks compute in 16 bits or fewer, whatever types their layers declare.

    In float32, two small and opposite changes to the input have opposite effects. Rounding leaves them unrelated.
    """
    tokens = sample_tokens(runner.bridge.cfg.d_vocab, runner.device, 2)
    embedded = runner.residual(tokens, {}, stop=0)
    noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0)).to(embedded)
    change = _SMALL_CHANGE * embedded * noise
    lower, middle, upper = (runner.residual(tokens, {}, (0, embedded + sign * change)).float() for sign in (-1, 0, 1))
    effect = (upper - lower).norm(dim=-1)
    asymmetry = (upper + lower - 2 * middle).norm(dim=-1)
    # A few positions may change experts, so most must disagree. One with no effect at all was rounded away.
    return bool((asymmetry >= _LARGEST_ASYMMETRY * effect).float().mean() > 0.5)


@torch.no_grad()
def probe_shortcuts(runner: Runner) -> Shortcuts:
    """Each must give what a whole pass gives, with an edit, and with two variants of each of two prompts."""
    tokens, layer, inputs = (
        sample_tokens(runner.bridge.cfg.d_vocab, runner.device, 2, 3 * _LENGTH),
        runner.n_layers // 2,
        dict[str, Tensor](),
    )
    point, start, rows = f"blocks.{layer}.hook_in", 2 * _LENGTH, tokens.repeat_interleave(2, 0)
    clean = runner.residual(tokens, {point: partial(inputs.setdefault, "")})
    given = inputs[""].repeat_interleave(2, 0)
    given[::2, start:] = given[::2, start:].roll(1, -1)
    expected = runner.residual(rows, {point: lambda _: given})

    def reusing() -> Tensor:
        kept: KeysAndValues = {}
        runner.residual(tokens, {}, record=kept)
        later = runner.residual(rows[:, start:], {}, (layer, given[:, start:]), past=Past(kept, start))
        return torch.cat([expected[:, :start], later], dim=1)

    restarts = _gives(lambda: runner.residual(rows, {}, (layer, given)), expected, runner)
    ids, last = tokens[:, :2], clean[:, -1]
    reads_rows = runner.has_plain_output and _gives(
        lambda: runner.logits(last, ids), runner.logits(last).gather(1, ids), runner
    )
    return Shortcuts(restarts, restarts and _gives(reusing, expected, runner), reads_rows)


def _gives(attempt: Callable[[], Tensor], expected: Tensor, runner: Runner) -> bool:
    try:
        return _agree(attempt(), expected, runner)
    except Exception:  # a module that keeps other state than keys and values fails in its own way
        return False


def _agree(first: Tensor, second: Tensor, runner: Runner | None = None) -> bool:
    """Position by position. Quantised layers may compute in 16 bits."""
    rounding = 4 * torch.finfo(runner.dtype).eps if runner and runner.is_quantised else 0
    allowed = max(_TOLERANCE, rounding) * second.float().norm(dim=-1)
    return first.shape == second.shape and bool(((first - second).float().norm(dim=-1) <= allowed).all())
