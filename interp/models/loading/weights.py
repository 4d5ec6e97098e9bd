"""Putting stored tensors into a model, so that every one is accounted for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from interp.errors import InterpError
from interp.models.config import ModelConfig
from interp.models.encoder_decoder import EncoderDecoder
from interp.models.loading.checkpoint import weights_mismatch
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
    locate: Callable[[str], Stored]  # from the name of one of our parameters
    skipped: tuple[str, ...] = ()  # stored tensors that are not weights of the model
    training: dict[str, Any] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()


class _WithoutDraws(TorchFunctionMode):
    """Skips the drawing of initial weights. On the meta device, that makes torch spend seconds on imports."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.init.normal_:
            return kwargs["tensor"]
        if function is torch.Tensor.mul and isinstance(args[1], float):  # which scales a draw
            return args[0]
        if function is torch.randn:
            function = torch.empty
        return function(*args, **(kwargs or {}))


@contextmanager
def without_numbers() -> Iterator[None]:
    """Build modules whose weights have shapes and no numbers, and so take no memory."""
    with torch.device("meta"), _WithoutDraws():
        yield


def assemble(blueprint: Blueprint, source: str, dtype: torch.dtype) -> HookedModel:
    """Build a model with its own copy of the tensors. A missing, surplus, misshapen or non-finite one is an error."""
    with without_numbers():
        model = build(blueprint.cfg)
    names_of: dict[nn.Parameter, list[str]] = defaultdict(list)  # a tied parameter has several names
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    places_of = {parameter: list(map(blueprint.locate, names)) for parameter, names in names_of.items()}
    _require_same_names(places_of.values(), blueprint, source)

    for parameter, names in names_of.items():
        places = [place for place in places_of[parameter] if place.name in blueprint.tensors]
        value = _read_tied(places, blueprint.tensors, parameter.shape, source)
        # Vectors, such as biases and gains, keep at least the precision of float32.
        kept_dtype = dtype if value.ndim > 1 else torch.promote_types(dtype, torch.float32)
        copy = value.detach().to("cpu", kept_dtype, copy=True, memory_format=torch.contiguous_format)
        loaded = nn.Parameter(copy, requires_grad=parameter.requires_grad)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, loaded)
    return model.with_precise_vectors().eval()


def _require_same_names(places: Iterable[list[Stored]], blueprint: Blueprint, source: str) -> None:
    """Refuse a checkpoint that lacks a parameter, or has a tensor too many. `places` has a list for each parameter."""
    missing = []
    expected = set(blueprint.skipped)
    for aliases in places:
        expected.update(place.name for place in aliases)
        if not any(place.name in blueprint.tensors for place in aliases):
            missing.append(aliases[0].name)
    missing = list(dict.fromkeys(missing))  # several parameters may be cut from one tensor
    surplus = [name for name in blueprint.tensors if name not in expected]

    problems = []
    if missing:
        problems.append(f"missing tensors: {_first_few(missing)}")
    if surplus:
        problems.append(f"unexpected tensors: {_first_few(surplus)}")
    if problems:
        raise weights_mismatch(source, "; ".join(problems))


def _first_few(names: list[str], most: int = 4) -> str:
    listed = ", ".join(names[:most])
    if len(names) > most:
        listed += f" and {len(names) - most} more"
    return listed


def _read_tied(places: list[Stored], tensors: dict[str, Tensor], shape: torch.Size, source: str) -> Tensor:
    """Cut a parameter out of the first of its `places`, and check that the other places hold the same tensor."""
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
        raise weights_mismatch(
            source, f"{first.name} has shape {list(stored.shape)}, which does not give {list(shape)}"
        )
    if not stored.is_floating_point() or not all(bound.isfinite() for bound in stored.aminmax()):
        raise InterpError(f"{source} is corrupt: {first.name} is not all finite floats. Use another checkpoint.")
    for alias in aliases:
        if tensors[alias.name] is not stored and not torch.equal(tensors[alias.name], stored):
            raise weights_mismatch(source, f"{first.name} and {alias.name} should be tied, but differ")
    return value


def build(cfg: ModelConfig) -> HookedModel:
    """Build a model with fresh weights, in whichever of the three forms the configuration describes."""
    if cfg.image:
        return VisionModel(cfg)
    if cfg.encoder:
        return EncoderDecoder(cfg)
    return HookedModel(cfg)


def initialised(
    cfg: ModelConfig, seed: int, scale: float, make: Callable[[ModelConfig], HookedModel] = build
) -> HookedModel:
    """Build an untrained model, whose matrices are drawn with the standard deviation `scale`."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = make(cfg)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            elif parameter.ndim > 1 and not name.endswith(("library", "templates")):  # symbols keep unit scale
                parameter.normal_(std=scale)
    return model
