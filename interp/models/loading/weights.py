"""Putting stored tensors into a model, so that every one is accounted for."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from interp.errors import InterpError
from interp.models.config import ModelConfig
from interp.models.encoder_decoder import EncoderDecoder
from interp.models.model import HookedModel
from interp.models.vision import VisionModel


@dataclass(frozen=True)
class Stored:
    """Where a parameter is in a checkpoint, and how to cut it out."""

    name: str
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor


@dataclass(frozen=True)
class Blueprint:
    """A family's reading of one checkpoint."""

    cfg: ModelConfig
    tensors: dict[str, Tensor]
    locate: Callable[[str], Stored]
    skipped: tuple[str, ...] = ()
    training: dict[str, Any] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()


def assemble(blueprint: Blueprint, source: str, dtype: torch.dtype) -> HookedModel:
    """A model with its own copy of the tensors. A missing, surplus, misshapen or non-finite one is an error."""
    with torch.device("meta"):
        model = build(blueprint.cfg)
    tied: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied[parameter].append(name)
    places = {parameter: [blueprint.locate(name) for name in names] for parameter, names in tied.items()}
    _require_same_names(places.values(), blueprint, source)

    for parameter, names in tied.items():
        present = [place for place in places[parameter] if place.name in blueprint.tensors]
        value = _read_tied(present, blueprint.tensors, parameter.shape, source)
        kept = dtype if value.ndim > 1 else torch.promote_types(dtype, torch.float32)
        copy = value.detach().to("cpu", kept, copy=True, memory_format=torch.contiguous_format)
        loaded = nn.Parameter(copy, requires_grad=parameter.requires_grad)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, loaded)
    return model.with_precise_vectors().eval()


def _require_same_names(places: Iterable[list[Stored]], blueprint: Blueprint, source: str) -> None:
    missing, expected = [], set(blueprint.skipped)
    for aliases in places:
        expected.update(place.name for place in aliases)
        if not any(place.name in blueprint.tensors for place in aliases):
            missing.append(aliases[0].name)
    surplus = [name for name in blueprint.tensors if name not in expected]
    problems = [
        f"{kind}: {', '.join(names[:4])}{f' and {len(names) - 4} more' if len(names) > 4 else ''}"
        for kind, names in (("missing tensors", list(dict.fromkeys(missing))), ("unexpected tensors", surplus))
        if names
    ]
    if problems:
        raise _mismatch(source, "; ".join(problems))


def _read_tied(places: list[Stored], tensors: dict[str, Tensor], shape: torch.Size, source: str) -> Tensor:
    first, *aliases = places
    stored = tensors[first.name]
    if stored.is_meta:
        raise InterpError(
            f"{source} does not hold its weights in memory ({first.name} is offloaded, or was never loaded). "
            "Give interp.load its name or folder, or build it without a device_map."
        )
    if stored.dtype.itemsize == 1:
        raise InterpError(f"{source} is quantised ({first.name} is {stored.dtype}). Use the unquantised checkpoint.")
    try:
        value = first.convert(stored)
    except (RuntimeError, IndexError):  # too misshapen even to cut up
        value = None
    if value is None or value.shape != shape:
        raise _mismatch(source, f"{first.name} has shape {list(stored.shape)}, which does not give {list(shape)}")
    if not stored.is_floating_point() or not all(bound.isfinite() for bound in stored.aminmax()):
        raise InterpError(f"{source} is corrupt: {first.name} is not all finite floats. Use another checkpoint.")
    for alias in aliases:
        if tensors[alias.name] is not stored and not torch.equal(tensors[alias.name], stored):
            raise _mismatch(source, f"{first.name} and {alias.name} should be tied, but differ")
    return value


def _mismatch(source: str, problem: str) -> InterpError:
    return InterpError(
        f"The weights of {source} do not match its configuration ({problem}). Check that both come from one model."
    )


def build(cfg: ModelConfig) -> HookedModel:
    """A model with fresh weights, in whichever of the three forms the configuration describes."""
    return (VisionModel if cfg.image else EncoderDecoder if cfg.encoder else HookedModel)(cfg)


def initialised(
    cfg: ModelConfig, seed: int, scale: float, make: Callable[[ModelConfig], HookedModel] = build
) -> HookedModel:
    """An untrained model, whose matrices are drawn with the deviation `scale`."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = make(cfg)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            elif parameter.ndim > 1 and not name.endswith(("library", "templates")):  # symbols keep unit scale
                parameter.normal_(std=scale)
    return model
