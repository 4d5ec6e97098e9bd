"""What does a model relate, and where does it look? Maps from a cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from interp.arguments import checked
from interp.errors import InterpError
from interp.models.heads import in_range
from interp.models.model import Cache
from interp.plots.figure import Figure
from interp.plots.maps import Array, coloured_text, overlay, picture, token_map, visible
from interp.plots.panels import ColourScale, Heatmap
from interp.plots.scales import checked_limits, with_limits
from interp.views.compared import Caches, Comparison
from interp.views.layers import TRANSFORMS, Layer

_ROWS = "Rows are queries and columns are keys, labelled by token or, where those do not fit, by position."
_MASKED = " Later keys, which the causal mask hides, are blank."


@checked
def relation_map(
    cache: Caches,
    layer: int,
    relation: int | None = None,
    *,
    transform: str = "raw",
    masked: bool = True,
    head: int | None = None,
    prompt: int | Literal["mean"] = 0,
    difference: bool = False,
    limits: Sequence[float] | None = None,
    stack: str | None = None,
) -> Figure:
    """Draw one of a layer's relations as a token-by-token map or, by default, all of them on one colour scale.

    Args:
        cache: From `model.run_with_cache`. To compare prompts, give a dictionary of caches by name. For a mean, a name
            can also have a list of caches.
        layer: Counted from 0.
        relation: Which of the layer's relations. By default all.
        transform: `raw`, `sign`, `sigmoid`, or `softmax` over the keys that are shown.
        masked: Leave out the keys that a causal mask hides.
        head: Weight each value by the attention of this relational head of the layer.
        prompt: Which prompt of each batch, or `mean` for the mean of all. Each is transformed before the mean is taken.
        difference: For a dictionary of two, also draw the first minus the second.
        limits: The colour scale's lowest and highest value. By default it holds every value.
        stack: Which stack of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> model = interp.load("dat-tiny")
        >>> _, aba = model.run_with_cache("la^li^la")
        >>> _, abb = model.run_with_cache("la^li^li")
        >>> interp.relation_map({"ABA": aba, "ABB": abb}, layer=0, relation=1, difference=True)
        Figure('Relations in layer 0 of dat-tiny')
    """
    compared = Comparison(cache, layer, prompt, stack)
    values, label, signed = compared.first.relations(transform, masked, head)
    titles = {index: _relation_title(label, index) for index in _chosen_relations(relation, len(values))}
    sides = compared.sides(lambda view: view.relations(transform, masked, head)[0], difference)
    scale = ColourScale.fitted(label, [side.values[list(titles)] for side in sides], signed or difference)
    title = _title("relations", compared.first, transform, head).replace(compared.first.place, compared.place)
    return _within(compared.figure(title, _caption(compared.first, masked), sides, titles, scale), limits)


@checked
def relation_text(
    cache: Cache,
    layer: int,
    relation: int,
    token: int = -1,
    *,
    transform: str = "raw",
    masked: bool = True,
    head: int | None = None,
    prompt: int = 0,
    stack: str | None = None,
) -> Figure:
    """Draw the text, with each token coloured by one token's relation to it.

    Args:
        cache: From `model.run_with_cache`.
        layer: Counted from 0.
        relation: Which of the layer's relations.
        token: The position of the token whose relations are shown. By default the last.
        transform: `raw`, `sign`, `sigmoid`, or `softmax` over the keys that are shown.
        masked: Leave out the keys that a causal mask hides.
        head: Weight each value by the attention of this relational head of the layer.
        prompt: Which prompt of the batch.
        stack: Which stack of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-tiny").run_with_cache("la^li^la")
        >>> interp.relation_text(cache, layer=0, relation=1)
        Figure('Relation 1 in layer 0 of dat-tiny')
    """
    view = Layer(cache, layer, prompt, stack)
    values, label, signed = view.relations(transform, masked, head)
    relation = in_range("relation", relation, len(values))
    query = in_range("token", token, len(view.queries))
    row = values[relation, query]
    caption = f"The query is the outlined token, “{visible(view.queries[query])}” at position {query}."
    caption += _mask_note(view, masked)
    scale = ColourScale.fitted(label, [row], signed)
    title = _title(f"relation {relation}", view, transform, head)
    figure = coloured_text(title, caption, row, view.keys, query, scale)
    return replace(figure, note=f"relation {relation} in {view.place}")


@checked
def attention_map(
    cache: Caches,
    layer: int,
    head: int | None = None,
    *,
    scores: bool = False,
    prompt: int | Literal["mean"] = 0,
    difference: bool = False,
    limits: Sequence[float] | None = None,
    stack: str | None = None,
) -> Figure:
    """Draw one head's attention pattern or, by default, those of the whole layer.

    Args:
        cache: From `model.run_with_cache`, or a dictionary of caches to compare, as for `relation_map`.
        layer: Counted from 0.
        head: Its number in the layer.
        scores: Show the scores, before the softmax.
        prompt: Which prompt of each batch, or `mean` for the mean of all.
        difference: For a dictionary of two, also draw the first minus the second.
        limits: The colour scale's lowest and highest value.
        stack: Which stack of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-tiny").run_with_cache("la^li^la")
        >>> interp.attention_map(cache, layer=0, head=4)
        Figure('Attention patterns in layer 0 of dat-tiny')
    """
    compared = Comparison(cache, layer, prompt, stack)
    view = compared.first
    sides = compared.sides(lambda view: view.attention(scores), difference)
    heads = list(range(len(sides[0].values))) if head is None else [view.head(head).index]
    shown = np.concatenate([side.values[heads].ravel() for side in sides])
    if scores:
        kind = "scores"
        scale = ColourScale.fitted("score", [shown], signed=True)
    else:
        kind = "filters" if view.cfg.graph_filter else "patterns"
        scale = _attention_scale(shown)
    titles = {index: view.name(index) for index in heads}
    figure = compared.figure(f"Attention {kind} in {compared.place}", _caption(view), sides, titles, scale)
    return _within(figure, limits)


@checked
def stream_map(
    cache: Cache,
    layer: int,
    *,
    sensory: int = 0,
    relational: int | None = None,
    relation: int = 0,
    prompt: int = 0,
    stack: str | None = None,
) -> Figure:
    """Draw a sensory head's attention, a relational head's and a relation side by side: selection, and what is sent.

    Args:
        cache: From `model.run_with_cache`.
        layer: Counted from 0.
        sensory: Which sensory head.
        relational: Which relational head, by its number in the layer, after the sensory ones. By default the first.
        relation: Which of the layer's relations.
        prompt: Which prompt of the batch.
        stack: Which stack of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-tiny").run_with_cache("la^li^la")
        >>> interp.stream_map(cache, layer=0)
        Figure('Selection and relation in layer 0 of dat-tiny')
    """
    view = Layer(cache, layer, prompt, stack)
    relations, label, _ = view.relations("raw", masked=True, head=None)
    relation = in_range("relation", relation, len(relations))
    n_sensory = view.cfg.sensory.n_heads
    if relational is None:
        relational = n_sensory
    heads = [view.head(sensory, "sensory").index] if n_sensory else []
    heads.append(view.head(relational, "relational").index)

    patterns = view.attention()
    attention_scale = _attention_scale(patterns[heads])
    panels = [_map(view, view.name(head), patterns[head], attention_scale) for head in heads]
    relation_scale = ColourScale.fitted(label, [relations[relation]], signed=True)
    panels.append(_map(view, f"relation {relation}", relations[relation], relation_scale))
    caption = f"Attention selects the keys; a relational head then sends their relations and symbols. {_caption(view)}"
    return Figure(f"Selection and relation in {view.place}", caption, panels, len(panels), view.place)


@checked
def image_map(
    cache: Cache,
    layer: int,
    patch: tuple[int, int] | str,
    *,
    relation: int | None = None,
    head: int | None = None,
    transform: str = "raw",
    prompt: int = 0,
) -> Figure:
    """Draw each head's attention and each relation, from one patch of an image to every other, over the image.

    Args:
        cache: From a vision model's `run_with_cache`.
        layer: Counted from 0.
        patch: The source's row and column, counted from 0, or `class` for the class token.
        relation: Show only this relation.
        head: Show only this head's attention.
        transform: `raw`, `sign`, `sigmoid`, or `softmax` over the keys that are shown.
        prompt: Which prompt of the batch.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-vision-tiny").run_with_cache(interp.game_pairs("same")[1])
        >>> interp.image_map(cache, layer=0, patch=(0, 1))
        Figure('An image in layer 0 of dat-vision-tiny')
    """
    view = Layer(cache, layer, prompt)
    if view.cfg.image is None:
        raise InterpError(f"{view.model.origin.name} is {view.model.form}, so it has no image. Use relation_map.")
    image = picture(view.inputs[0][0].float().numpy(force=True))
    rows = image.shape[0] // view.cfg.image.patch_height
    columns = image.shape[1] // view.cfg.image.patch_width
    focus = _source_patch(patch, rows, columns)
    if focus is None:
        query = 0
        source = "the class token"
    else:
        row, column = focus
        query = 1 + row * columns + column  # the class token comes first
        source = f"the outlined patch, at row {row} and column {column}"

    def panel(title: str, by_key: Array, scale: ColourScale) -> Heatmap:
        return overlay(title, by_key[1:].reshape(rows, columns), image, focus, scale)

    attention = view.attention()[:, query]
    heads = range(len(attention)) if head is None else [view.head(head).index]
    scale = ColourScale.fitted("attention", [attention[heads, 1:]], signed=bool((attention < 0).any()))
    panels = [panel(view.name(index), attention[index], scale) for index in heads]
    if view.cfg.n_relations or relation is not None:
        values, label, signed = view.relations(transform, masked=True, head=None)
        chosen = _chosen_relations(relation, len(values))
        scale = ColourScale.fitted(label, [values[chosen, query, 1:]], signed)
        panels += [panel(_relation_title(label, index), values[index, query], scale) for index in chosen]
    caption = f"The colour around each patch is the value from {source}, to that patch. The class token is not drawn."
    most_across = 3 if len(panels) in (5, 6, 9) else 4
    return Figure(f"An image in {view.place}", caption, panels, min(len(panels), most_across), view.place)


def _within(figure: Figure, limits: Sequence[float] | None) -> Figure:
    return figure if limits is None else with_limits(figure, checked_limits(limits))


def _source_patch(patch: object, rows: int, columns: int) -> tuple[int, int] | None:
    """Give the row and the column of the source, or None for the class token."""
    if isinstance(patch, tuple | list) and len(patch) == 2:
        return in_range("row", patch[0], rows), in_range("column", patch[1], columns)
    if str(patch) != "class":
        raise InterpError(f"patch must be a row and a column, such as (0, 2), or 'class', not {patch!r}.")
    return None


def _chosen_relations(relation: int | None, count: int) -> list[int]:
    if relation is None:
        return list(range(count))
    return [in_range("relation", relation, count)]


def _relation_title(label: str, index: int) -> str:
    """Put a relation's number into a label such as `sign of relation`."""
    return label.replace("relation", f"relation {index}")


def _title(shown: str, view: Layer, transform: str, head: int | None) -> str:
    weighted = "" if head is None else f", weighted by the attention of head {view.head(head)}"
    return f"{(TRANSFORMS[transform] + shown).capitalize()} in {view.place}{weighted}"


def _map(view: Layer, title: str, values: Array, scale: ColourScale) -> Heatmap:
    return token_map(title, values, view.queries, view.keys, scale)


def _caption(view: Layer, masked: bool = True) -> str:
    return _ROWS + _mask_note(view, masked)


def _mask_note(view: Layer, masked: bool) -> str:
    return _MASKED if masked and view.cfg.masked else ""


def _attention_scale(patterns: Array) -> ColourScale:
    # Only a graph filter, rca without a softmax, a hook or a difference takes attention outside 0 to 1.
    low = np.nanmin(patterns)
    high = np.nanmax(patterns)
    if low >= 0 and high <= 1.001:
        return ColourScale("attention", 0, 1)
    return ColourScale.fitted("attention", [patterns], bool(low < 0))
