"""Token-by-token maps of several prompts: side by side, as their mean, or as a difference."""

import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from interp.errors import InterpError
from interp.models.cache import Cache
from interp.plots.facets import joined_notes
from interp.plots.figure import Figure
from interp.plots.maps import Array, small_multiples, token_map
from interp.plots.panels import ColourScale
from interp.views.layers import Layer

Caches = Cache | Mapping[str, Cache | Sequence[Cache]]
_MOST_PANELS = 144
_PLACEHOLDERS = " A letter in brackets stands for a token that varies, and is repeated where that token always is."


@dataclass(frozen=True)
class Side:
    """A side is what one name of a comparison shows: one prompt's maps, the mean of several, or a difference."""

    name: str
    values: Array  # [head or relation, query, key]
    queries: Sequence[str]
    keys: Sequence[str]


class Comparison:
    """A comparison holds one layer of each prompt that is drawn, under the names that a user gave their caches."""

    def __init__(self, caches: Caches, layer: int, prompt: int | str, stack: str | None) -> None:
        self._is_named = isinstance(caches, Mapping)
        named = caches if isinstance(caches, Mapping) else {"": caches}
        if not named:
            raise InterpError("The dictionary of caches is empty. Give one such as {'ABA': cache, 'ABB': other}.")
        self._views = {str(name): _layers(str(name), of_name, layer, prompt, stack) for name, of_name in named.items()}
        self.first = next(iter(self._views.values()))[0]
        self.place = " and ".join(dict.fromkeys(view.place for views in self._views.values() for view in views))
        self._is_one_of_several = prompt != "mean" and any(_count_prompts(part) > 1 for part in named.values())
        self._prompt = prompt

    def sides(self, read: Callable[[Layer], Array], difference: bool) -> list[Side]:
        """Read each name's maps, as [head or relation, query, key], and take the mean over its prompts."""
        sides = []
        for name, views in self._views.items():
            total = read(views[0])
            for view in views[1:]:
                total = total + read(view)
            queries = _common_tokens([view.queries for view in views])
            keys = _common_tokens([view.keys for view in views])
            sides.append(Side(name, total / len(views), queries, keys))
        if len({len(side.values) for side in sides}) > 1:
            raise InterpError("The caches are of models that differ in this layer's size. Draw each by itself.")
        return [*sides, _difference(sides)] if difference else sides

    def figure(
        self, title: str, caption: str, sides: Sequence[Side], titles: Mapping[int, str], scale: ColourScale
    ) -> Figure:
        """Draw a row for each head or relation, which `titles` names by its index, and a column for each side."""
        if self._is_named and len(titles) * len(sides) > _MOST_PANELS:
            raise InterpError(f"A figure holds at most {_MOST_PANELS} panels. Choose one relation or one head.")
        panels = []
        for index, name in titles.items():
            for side in sides:
                panel_title = f"{name}\n{side.name}" if self._is_named else name
                panels.append(token_map(panel_title, side.values[index], side.queries, side.keys, scale))
        if any(len(views) > 1 for views in self._views.values()):
            caption += _PLACEHOLDERS
        columns = len(sides) if len(sides) > 1 else small_multiples(title, caption, panels).columns
        return Figure(title, caption, panels, columns, joined_notes(self.place, self._which_prompts()))

    def _which_prompts(self) -> str:
        if self._is_one_of_several:
            return f"prompt {self._prompt} of the batch"
        sizes = {name: len(views) for name, views in self._views.items()}
        if max(sizes.values()) == 1:
            return ""
        if len(set(sizes.values())) == 1:
            return f"mean of {max(sizes.values())} prompts{' each' if len(sizes) > 1 else ''}"
        return "mean of " + ", ".join(f"{size} for {name}" for name, size in sizes.items())


def _as_list(caches: Cache | Sequence[Cache]) -> Sequence[Cache]:
    return caches if isinstance(caches, list | tuple) and caches else [caches]  # type: ignore[list-item]


def _count_prompts(caches: Cache | Sequence[Cache]) -> int:
    return sum(len(cache.tokens) for cache in _as_list(caches))


def _layers(
    name: str, caches: Cache | Sequence[Cache], layer: int, prompt: int | str, stack: str | None
) -> list[Layer]:
    """Give one layer of the chosen prompt of some caches or, for their mean, of every prompt."""
    caches = _as_list(caches)
    if not isinstance(prompt, str):
        if len(caches) > 1:
            raise InterpError("A list of caches is drawn as its mean. Give prompt='mean', or give one cache.")
        return [Layer(caches[0], layer, prompt, stack)]
    views = []
    for cache in caches:
        views.append(Layer(cache, layer, 0, stack))  # which refuses anything but a cache
        views += [Layer(cache, layer, index, stack) for index in range(1, len(cache.tokens))]
    whose = f" of {name}" if name else ""
    if len({view.place for view in views}) > 1:
        raise InterpError(f"A mean is of one model, but the caches{whose} are of several.")
    lengths = sorted({(len(view.queries), len(view.keys)) for view in views})
    if len(lengths) > 1:
        raise InterpError(
            f"A mean needs prompts of one length, but those{whose} have {lengths[0][0]} to {lengths[-1][0]} tokens."
        )
    return views


def _common_tokens(prompts: Sequence[Sequence[str]]) -> list[str]:
    """Label each position by its token or, if that varies, by a letter. Positions that always agree share one."""
    letters: dict[tuple[str, ...], str] = {}
    labels = []
    for tokens in zip(*prompts, strict=True):
        if len(set(tokens)) == 1:
            labels.append(tokens[0])
        else:
            round_number, place = divmod(len(letters), len(string.ascii_uppercase))
            labels.append(letters.setdefault(tokens, f"[{string.ascii_uppercase[place]}{round_number or ''}]"))
    return labels


def _difference(sides: Sequence[Side]) -> Side:
    if len(sides) != 2:
        raise InterpError("difference needs a dictionary of two caches, such as {'ABA': cache, 'ABB': other}.")
    first, second = sides
    if first.values.shape != second.values.shape:
        raise InterpError(
            f"difference needs prompts of one length, but {first.name} has {len(first.queries)} tokens, and "
            f"{second.name} has {len(second.queries)}."
        )
    queries = _either_token(first.queries, second.queries)
    keys = _either_token(first.keys, second.keys)
    return Side(f"{first.name} − {second.name}", np.subtract(first.values, second.values), queries, keys)


def _either_token(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return ["/".join(dict.fromkeys(tokens)) for tokens in zip(first, second, strict=True)]
