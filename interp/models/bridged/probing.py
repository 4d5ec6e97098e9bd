"""Finding out, by trying, which sites of a bridged module act and which shortcuts give its own results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interp.models.bridged.runner import KeysAndValues, Past, Runner, as_state
from interp.models.bridged.wiring import MIDDLE, Wire, at_points, candidates
from interp.models.nn.kept import Kept
from interp.models.nn.sites import Site

_LENGTH = 7  # of the prompts. No model has just that many heads, so swapped axes show
_EDITED = 3  # the position
_TOLERANCE = 1e-4  # of the size of what is compared
_SMALL_CHANGE = 3e-4  # of an activation: far above the rounding of float32, and below that of float16
_LARGEST_ASYMMETRY = 0.1  # of its effect


@dataclass(frozen=True)
class Found:
    """What a probe learned of a site that the module really has."""

    units: int
    width: int
    acts: bool  # or else it can only be read


@dataclass(frozen=True)
class Shortcuts:
    """The ways of saving work that were seen to give the module's own results."""

    restarts: bool = False  # at a later layer
    reuses_prefix: bool = False  # by its keys and values
    reads_rows: bool = False  # of the output matrix, for a few logits
    decodes: bool = False  # one token at a time, after the keys and values of the others
    decodes_padded: bool = False  # also where the prompts differ in length


def sample_tokens(n_ids: int, device: torch.device, count: int, length: int = _LENGTH) -> Tensor:
    """Draw random ids [count, length], the same every time."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(n_ids, (count, length), generator=generator).to(device)


@torch.no_grad()
def probe_sites(runner: Runner) -> dict[Wire, Found]:
    """Find a module's sites. Each is read in every layer, and edited in the first layer of each kind."""
    tokens = sample_tokens(runner.bridge.cfg.d_vocab, runner.device, 1)
    activations = _read_candidates(runner, tokens)
    acts = _which_act(runner, tokens, list(activations))

    sites = {}
    first_shapes: dict[str, torch.Size] = {}
    for wire, activation in activations.items():
        if not acts[wire] and wire.hook != "attn.hook_pattern":  # a pattern is worth having only to read
            continue
        first_shape = first_shapes.setdefault(wire.hook, activation.shape)
        if activation.shape == first_shape:
            _, _, n_units, width = activation.shape
            sites[wire] = Found(n_units, width, acts[wire])
    return sites


def _read_candidates(runner: Runner, tokens: Tensor) -> dict[Wire, Tensor]:
    """Return the activation [1, position, unit, width] of each candidate site that holds what its name says."""
    wires = list(candidates(runner))
    seen: dict[Wire, Tensor] = {}
    readers = {wire.point: partial(_keep, seen, wire) for wire in wires if wire.hook != MIDDLE}
    runner.residual(tokens, readers)

    activations = {}
    for wire, raw in seen.items():
        units = _as_units(wire, raw, runner.bridge.cfg.d_model)
        if units is not None:
            activations[wire] = units
    by_name = {wire.name: units for wire, units in activations.items()}
    for wire in wires:
        if wire.hook == MIDDLE and _has_middle(wire.layer, by_name):
            activations[wire] = by_name[f"blocks.{wire.layer}.hook_attn_out"]  # which has the same shape
    return activations


def _which_act(runner: Runner, tokens: Tensor, wires: list[Wire]) -> dict[Wire, bool]:
    """Say of each site whether it acts. Layers that are built alike get the answer of the first of them."""
    layer_kinds = [_kind_of(block) for block in runner.bridge.blocks]
    kinds = {wire: (wire.hook, layer_kinds[wire.layer]) for wire in wires}
    first_of_kind: dict[object, Wire] = {}
    for wire, kind in kinds.items():
        first_of_kind.setdefault(kind, wire)
    outcomes = _try_edits(runner, tokens, list(first_of_kind.values()))
    acts_by_kind = dict(zip(first_of_kind, outcomes, strict=True))
    return {wire: acts_by_kind[kind] for wire, kind in kinds.items()}


def _kind_of(block: nn.Module) -> tuple[type, ...]:
    """List the classes of the modules that a bridge's block wraps."""
    return tuple(type(getattr(module, "original_component", module)) for module in block.modules())


def _keep(seen: dict[Wire, Tensor], wire: Wire, x: Tensor) -> Tensor:
    seen[wire] = x
    return x


def _as_units(wire: Wire, x: Tensor, d_model: int) -> Tensor | None:
    """View an activation as [1, position, unit, width], or return None if it cannot be what the site's name says."""
    if "query" in wire.axes:
        fits = x.shape == (1, wire.n_heads, _LENGTH, _LENGTH)
    else:
        n_heads = wire.n_heads if "head" in wire.axes else 1
        fits = _LENGTH in x.shape[:2] and x.numel() % (_LENGTH * n_heads) == 0
    if not fits:
        return None
    x = wire.in_our_layout(x, (1, _LENGTH))
    if "d_model" in wire.axes and x.shape[-1] != d_model:
        return None
    return Site(wire.axes).to_units(x)


def _has_middle(layer: int, seen: dict[str, Tensor]) -> bool:
    """Say whether a block adds attention's output to its input, and its MLP reads that sum and adds to it."""
    hooks = ("resid_pre", "attn_out", "mlp_in", "mlp_out", "resid_post")
    names = [f"blocks.{layer}.hook_{hook}" for hook in hooks]
    if not all(name in seen for name in names):
        return False
    resid_pre, attn_out, mlp_in, mlp_out, resid_post = (seen[name].cpu() for name in names)
    return _agree(resid_pre + attn_out, mlp_in) and _agree(mlp_in + mlp_out, resid_post)


def _try_edits(runner: Runner, tokens: Tensor, wires: list[Wire]) -> list[bool]:
    """Say of each site whether an edit at one position reaches the output there or later, and not earlier.

    Each site is edited in a row of its own, so one batch tries them all.
    """
    generator = torch.Generator().manual_seed(0)

    def disturb(row: int, wire: Wire, x: Tensor) -> Tensor:
        site = Site(wire.axes)
        units = site.to_units(x.clone())
        target = units[row, _EDITED]
        if "key" in wire.axes:
            target = target[:, : _EDITED + 1]
        noise = torch.randn(target.shape, generator=generator).to(x)
        target += noise * (1 + 3 * target.abs().mean())
        return site.from_units(units)

    tokens = tokens.expand(len(wires), -1)
    edits = {wire: partial(disturb, row, wire) for row, wire in enumerate(wires)}
    plain = runner.residual(tokens, {}).float()
    edited = runner.residual(tokens, at_points(edits, (len(wires), _LENGTH))).float()
    changes = (edited - plain).norm(dim=-1) / plain.norm(dim=-1)  # [site, position]
    change_before = changes[:, :_EDITED].amax(1)
    change_after = changes[:, _EDITED:].amax(1)
    return (change_after > 10 * change_before.clamp(min=1e-6)).tolist()


@torch.no_grad()
def is_causal(runner: Runner) -> bool:
    """Say whether two prompts that begin alike get the same residual stream over that beginning."""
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
    lower = runner.residual(tokens, {}, start=(0, embedded - change)).float()
    middle = runner.residual(tokens, {}, start=(0, embedded.clone())).float()
    upper = runner.residual(tokens, {}, start=(0, embedded + change)).float()
    effect = (upper - lower).norm(dim=-1)
    asymmetry = (upper + lower - 2 * middle).norm(dim=-1)
    # A few positions may change experts, so most must disagree. One with no effect at all was rounded away.
    is_asymmetric = asymmetry >= _LARGEST_ASYMMETRY * effect
    return bool(is_asymmetric.float().mean() > 0.5)


@torch.no_grad()
def probe_shortcuts(runner: Runner) -> Shortcuts:
    """Find the shortcuts that give what a whole pass gives, with an edit, and two variants of each of two prompts."""
    tokens = sample_tokens(runner.bridge.cfg.d_vocab, runner.device, 2, 3 * _LENGTH)
    variant_tokens = tokens.repeat_interleave(2, 0)
    layer = runner.n_layers // 2
    point = f"blocks.{layer}.hook_in"
    n_shared = 2 * _LENGTH  # the positions before the edit

    seen: dict[str, Tensor] = {}
    clean = runner.residual(tokens, {point: partial(seen.setdefault, point)})
    edited = seen[point].repeat_interleave(2, 0)
    edited[::2, n_shared:] = edited[::2, n_shared:].roll(1, -1)
    expected = runner.residual(variant_tokens, {point: lambda _: edited})

    def restart() -> Tensor:
        return runner.residual(variant_tokens, {}, start=(layer, edited))

    def reuse_prefix() -> Tensor:
        kept: KeysAndValues = {}
        runner.residual(tokens, {}, record=kept)
        start = layer, edited[:, n_shared:]
        later = runner.residual(variant_tokens[:, n_shared:], {}, start, past=Past(kept, n_shared))
        return torch.cat([expected[:, :n_shared], later], dim=1)

    restarts = _gives(restart, expected, runner)
    reads_rows = _reads_rows(runner, residual=clean[:, -1], ids=tokens[:, :2])
    reuses_prefix = restarts and _gives(reuse_prefix, expected, runner)
    decodes = reuses_prefix and _gives(partial(_decode_last, runner, tokens, 0), clean[:, -2:], runner)
    decodes_padded = decodes and _gives(partial(_decode_last, runner, tokens, _EDITED), clean[:, -2:], runner)
    return Shortcuts(restarts, reuses_prefix, reads_rows, decodes, decodes_padded)


def _decode_last(runner: Runner, tokens: Tensor, n_padded: int) -> Tensor:
    """Run the last two of `tokens` [row, pos] as two steps of decoding, after so many positions of padding."""
    recorded: KeysAndValues = {}
    runner.residual(tokens[:, :-2], {}, record=recorded)
    padded = F.pad(tokens, (n_padded, 0), value=-1)
    kept = Kept(range(len(tokens)), padded.shape[1] - 2, n_shared=0, n_new=2, heads_per_key=1, device=runner.device)
    rows = torch.arange(len(tokens), device=runner.device)
    cells = torch.stack([rows, rows, torch.zeros_like(rows)])
    for layer, keys_and_values in recorded.items():
        state = {name: values[:, None] for name, values in as_state(keys_and_values).items()}
        kept.write(layer, state, rows, cells)
    residuals = []
    for so_far in (padded[:, :-1], padded):
        padding = so_far < 0 if n_padded else None
        residuals.append(runner.step(so_far.clamp(min=0), padding, kept, {}))
    return torch.stack(residuals, dim=1)


def _reads_rows(runner: Runner, residual: Tensor, ids: Tensor) -> bool:
    """Say whether the logits of some ids [row, k] can be computed alone, from a residual stream [row, d_model]."""
    if not runner.has_plain_output:
        return False
    expected = runner.logits(residual).gather(1, ids)
    return _gives(lambda: runner.logits(residual, ids), expected, runner)


def _gives(attempt: Callable[[], Tensor], expected: Tensor, runner: Runner) -> bool:
    try:
        return _agree(attempt(), expected, runner)
    except Exception:  # noqa: BLE001 - a module that keeps other state than keys and values fails in its own way
        return False


def _agree(first: Tensor, second: Tensor, runner: Runner | None = None) -> bool:
    """Say whether two tensors [..., width] agree at every position. Quantised layers may compute in 16 bits."""
    if first.shape != second.shape:
        return False
    rounding = 4 * torch.finfo(runner.dtype).eps if runner and runner.is_quantised else 0
    allowed = max(_TOLERANCE, rounding) * second.float().norm(dim=-1)
    distance = (first - second).float().norm(dim=-1)
    return bool((distance <= allowed).all())
