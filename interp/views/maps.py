"""What does a model relate, and where does it look? Maps from a cache."""

import numpy as np

from interp.arguments import checked
from interp.errors import InterpError
from interp.models.heads import in_range
from interp.models.model import Cache
from interp.plots.figure import Figure
from interp.plots.maps import Array, coloured_text, overlay, picture, small_multiples, token_map, visible
from interp.plots.panels import ColourScale, Heatmap
from interp.views.layers import TRANSFORMS, Layer

_ROWS = "Rows are queries and columns are keys, labelled by token or, where those do not fit, by position."
_MASKED = " Later keys, which the causal mask hides, are blank."


@checked
def relation_map(
    cache: Cache,
    layer: int,
    relation: int | None = None,
    *,
    transform: str = "raw",
    masked: bool = True,
    head: int | None = None,
    prompt: int = 0,
    stack: str | None = None,
) -> Figure:
    """One of a layer's relations as a token-by-token map or, by default, all of them on one colour scale.

    Args:
        cache: From `model.run_with_cache`.
        layer: Counted from 0.
        relation: Which one.
        transform: `raw`, `sign`, `sigmoid`, or `softmax` over the keys that are shown.
        masked: Leave out the keys that a causal mask hides.
        head: Weight each value by the attention of this relational head of the layer.
        prompt: Which prompt of the batch.
        stack: Of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-tiny").run_with_cache("la^li^la")
        >>> interp.relation_map(cache, layer=0)
        Figure('Relations in layer 0 of dat-tiny')
    """
    seen = Layer(cache, layer, prompt, stack)
    values, label, signed = seen.relations(transform, masked, head)
    chosen = range(len(values)) if relation is None else [in_range("relation", relation, len(values))]
    scale = ColourScale.fitted(label, [values[chosen]], signed)
    panels = [_map(seen, label.replace("relation", f"relation {index}"), values[index], scale) for index in chosen]
    return small_multiples(_title("relations", seen, transform, head), _caption(seen, masked), panels)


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
    """The text, with each token coloured by one token's relation to it.

    Args:
        cache: From `model.run_with_cache`.
        layer: Counted from 0.
        relation: Which of the layer's relations.
        token: The position of the token whose relations are shown. By default the last.
        transform: `raw`, `sign`, `sigmoid`, or `softmax` over the keys that are shown.
        masked: Leave out the keys that a causal mask hides.
        head: Weight each value by the attention of this relational head of the layer.
        prompt: Which prompt of the batch.
        stack: Of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-tiny").run_with_cache("la^li^la")
        >>> interp.relation_text(cache, layer=0, relation=1)
        Figure('Relation 1 in layer 0 of dat-tiny')
    """
    seen = Layer(cache, layer, prompt, stack)
    values, label, signed = seen.relations(transform, masked, head)
    relation, query = in_range("relation", relation, len(values)), in_range("token", token, len(seen.queries))
    row = values[relation, query]
    caption = f"The query is the outlined token, “{visible(seen.queries[query])}” at position {query}."
    caption += _MASKED * (masked and seen.cfg.masked)
    scale = ColourScale.fitted(label, [row], signed)
    return coloured_text(_title(f"relation {relation}", seen, transform, head), caption, row, seen.keys, query, scale)


@checked
def attention_map(
    cache: Cache,
    layer: int,
    head: int | None = None,
    *,
    scores: bool = False,
    prompt: int = 0,
    stack: str | None = None,
) -> Figure:
    """One head's attention pattern or, by default, those of the whole layer.

    Args:
        cache: From `model.run_with_cache`.
        layer: Counted from 0.
        head: Its number in the layer.
        scores: Show the scores, before the softmax.
        prompt: Which prompt of the batch.
        stack: Of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-tiny").run_with_cache("la^li^la")
        >>> interp.attention_map(cache, layer=0, head=4)
        Figure('Attention patterns in layer 0 of dat-tiny')
    """
    seen = Layer(cache, layer, prompt, stack)
    values = seen.attention(scores)
    heads = range(len(values)) if head is None else [seen.head(head).index]
    scale = ColourScale.fitted("score", [values[heads]], signed=True) if scores else _attention_scale(values[heads])
    kind = "scores" if scores else "filters" if seen.cfg.graph_filter else "patterns"
    panels = [_map(seen, seen.name(index), values[index], scale) for index in heads]
    return small_multiples(f"Attention {kind} in {seen.place}", _caption(seen), panels)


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
    """A sensory head's attention, a relational head's and a relation, side by side: selection, and what is sent.

    Args:
        cache: From `model.run_with_cache`.
        layer: Counted from 0.
        sensory: Which sensory head.
        relational: Which relational head, by its number in the layer, after the sensory ones. By default the first.
        relation: Which of the layer's relations.
        prompt: Which prompt of the batch.
        stack: Of an encoder-decoder: `encoder` (the default), `decoder` or `cross`.

    Returns:
        A figure, which shows itself in a notebook, and has `save`.

    Example:
        >>> import interp
        >>> _, cache = interp.load("dat-tiny").run_with_cache("la^li^la")
        >>> interp.stream_map(cache, layer=0)
        Figure('Selection and relation in layer 0 of dat-tiny')
    """
    seen = Layer(cache, layer, prompt, stack)
    relations, label, _ = seen.relations("raw", True, None)
    relation, n_sensory = in_range("relation", relation, len(relations)), seen.cfg.sensory.n_heads
    heads = [seen.head(sensory, "sensory").index] if n_sensory else []
    heads.append(seen.head(n_sensory if relational is None else relational, "relational").index)
    patterns, sent = seen.attention(), relations[relation]
    panels = [_map(seen, seen.name(head), patterns[head], _attention_scale(patterns[heads])) for head in heads]
    panels.append(_map(seen, f"relation {relation}", sent, ColourScale.fitted(label, [sent], signed=True)))
    caption = f"Attention selects the keys; a relational head then sends their relations and symbols. {_caption(seen)}"
    return Figure(f"Selection and relation in {seen.place}", caption, panels, len(panels))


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
    """From one patch of an image to every other: each head's attention and each relation, laid over the image.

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
    seen = Layer(cache, layer, prompt)
    if seen.cfg.image is None:
        raise InterpError(f"{seen.model.origin.name} is {seen.model.form}, so it has no image. Use relation_map.")
    image = picture(seen.inputs[0][0].float().numpy(force=True))
    grid = image.shape[0] // seen.cfg.image.patch_height, image.shape[1] // seen.cfg.image.patch_width
    focus = _source(patch, grid)
    query = 1 + focus[0] * grid[1] + focus[1] if focus else 0

    def panel(title: str, row: Array, scale: ColourScale) -> Heatmap:
        return overlay(title, row[1:].reshape(grid), image, focus, scale)

    attention = seen.attention()[:, query]
    heads = range(len(attention)) if head is None else [seen.head(head).index]
    scale = ColourScale.fitted("attention", [attention[heads, 1:]], signed=bool((attention < 0).any()))
    panels = [panel(seen.name(index), attention[index], scale) for index in heads]
    if seen.cfg.n_relations or relation is not None:
        values, label, signed = seen.relations(transform, True, None)
        chosen = range(len(values)) if relation is None else [in_range("relation", relation, len(values))]
        scale = ColourScale.fitted(label, [values[chosen, query, 1:]], signed)
        panels += [
            panel(label.replace("relation", f"relation {index}"), values[index, query], scale) for index in chosen
        ]
    source = f"the outlined patch, at row {focus[0]} and column {focus[1]}" if focus else "the class token"
    caption = f"The colour around each patch is the value from {source}, to that patch. The class token is not drawn."
    columns = min(len(panels), 3 if len(panels) in (5, 6, 9) else 4)
    return Figure(f"An image in {seen.place}", caption, panels, columns)


def _source(patch: object, grid: tuple[int, int]) -> tuple[int, int] | None:
    if isinstance(patch, tuple | list) and len(patch) == 2:
        return in_range("row", patch[0], grid[0]), in_range("column", patch[1], grid[1])
    if str(patch) != "class":
        raise InterpError(f"patch must be a row and a column, such as (0, 2), or 'class', not {patch!r}.")
    return None


def _title(shown: str, seen: Layer, transform: str, head: int | None) -> str:
    weighted = "" if head is None else f", weighted by the attention of head {seen.head(head)}"
    return f"{(TRANSFORMS[transform] + shown).capitalize()} in {seen.place}{weighted}"


def _map(seen: Layer, title: str, values: Array, scale: ColourScale) -> Heatmap:
    return token_map(title, values, seen.queries, seen.keys, scale)


def _caption(seen: Layer, masked: bool = True) -> str:
    return _ROWS + _MASKED * (masked and seen.cfg.masked)


def _attention_scale(patterns: Array) -> ColourScale:
    # Only a graph filter, rca without a softmax, or a hook takes attention outside 0 to 1.
    low, high = np.nanmin(patterns), np.nanmax(patterns)
    if low >= 0 and high <= 1.001:
        return ColourScale("attention", 0, 1)
    return ColourScale.fitted("attention", [patterns], bool(low < 0))
