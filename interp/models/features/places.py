"""A place in a model at which a dictionary can read or write."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp.errors import InterpError
from interp.models.nn.sites import EMBED, Site, Tap


class Place(NamedTuple):
    """A place is one site of one layer, or some of its units. Its `repr` is part of a model's fingerprint."""

    hook: str  # its name within a block
    layer: int
    units: tuple[int, ...] | None = None  # counted from 0

    def site(self, model: Any) -> Site:
        return model.hook_dict[model.hook_name(self.layer, self.hook)]

    def __str__(self) -> str:
        name = self.hook if self.hook == EMBED else f"blocks.{self.layer}.{self.hook}"
        return f"{name}, units {list(self.units)}" if self.units else name


def require_readable(model: Any, site: Site) -> None:
    if site.axes[:2] != ("batch", "pos") or site in model.dictionaries or not site.acts:
        raise InterpError(f"A dictionary needs a vector of the model's own for each token, which {site.name} is not.")


@torch.no_grad()
def sample_activation(model: Any, place: Place) -> Tensor:
    """Return the activation at a place on a fixed input, as [1, position, unit, width]."""
    site = place.site(model)
    seen = []

    def keep(x: Tensor) -> Tensor:
        seen.append(site.to_units(x))
        return x

    model.residual(sample_input(model), Tap({site: keep}))
    activation = seen[0]
    return activation[:, :, list(place.units)] if place.units else activation


def sample_input(model: Any) -> Tensor:
    image = model.cfg.image
    if image is None:
        return torch.arange(2, device=model.device)[None]
    return torch.zeros(1, image.channels, image.height, image.width, dtype=model.activation_dtype, device=model.device)


def no_site(model: Any, name: object) -> InterpError:
    return InterpError(
        f"{model.origin.name} has no site that holds what {name} does, so the dictionary has no place in it. "
        "interp.check lists its sites. Use a dictionary of one of those."
    )


def checked_place(model: Any, place: Place) -> Place:
    """Return the place, or refuse it if the model lacks it or no dictionary could read it."""
    if model.hook_name(place.layer, place.hook) not in model.hook_dict:
        raise no_site(model, place)
    require_readable(model, place.site(model))
    if not all(0 <= unit < model.n_units(place.hook) for unit in place.units or ()):
        raise no_site(model, place)
    return place
