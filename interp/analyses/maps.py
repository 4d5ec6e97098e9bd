"""What does a model relate, and where does it look? Maps from a cache."""

import numbers

import numpy as np
import torch
from torch import Tensor

from interp.errors import InterpError, require_choice
from interp.models.heads import Head, parse_heads
from interp.models.model import Cache
from interp.plots.figure import Figure
from interp.plots.maps import Array, coloured_text, small_multiples, token_map, visible
from interp.plots.panels import ColourScale

TRANSFORMS = {"raw": "", "sign": "sign of ", "sigmoid": "sigmoid of ", "softmax": "softmax of "}
_ROWS = "Rows are queries and columns are keys, labelled by token or, where those do not fit, by position."
_MASKED = " Later keys, which the causal mask hides, are blank."


def relation_map(
    cache: Cache,
    layer: int,
    relation: int | None = None,
    *,
    transform: str = "raw",
    masked: bool = True,
    head: int | None = None,
    prompt: int = 0,
) -> Figure:
    """One of a layer's relations as a token-by-token map or, by default, all of them on one colour scale.

    Args:
        cache: From `model.run_with_cache`.
        transform: `raw`, `sign`, `sigmoid`, or `softmax` over the keys that are shown.
        masked: Leave out the keys that come after the query.
        head: Weight each value by the attention of this relational head of the layer.
        prompt: Which prompt of the batch.
    """
    reading = _Reading(cache, layer, prompt)
    values, label, signed = reading.relations(transform, masked, head)
    chosen = range(len(values)) if relation is None else [_index("relation", relation, len(values))]
    maps = {f"relation {index}": values[index] for index in chosen}
    scale = ColourScale.fitted(label, list(maps.values()), signed)
    return small_multiples(f"Relations in {reading.place}", _ROWS + _MASKED * masked, maps, reading.tokens, scale)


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
) -> Figure:
    """The text, coloured by the relation of the token at position `token` to each token. See `relation_map`."""
    reading = _Reading(cache, layer, prompt)
    values, label, signed = reading.relations(transform, masked, head)
    relation, query = _index("relation", relation, len(values)), _index("token", token, len(reading.tokens))
    row = values[relation, query]
    caption = (
        f"The query is the outlined token, “{visible(reading.tokens[query])}” at position {query}.{_MASKED * masked}"
    )
    scale = ColourScale.fitted(label, [row], signed)
    return coloured_text(f"Relation {relation} in {reading.place}", caption, row, reading.tokens, query, scale)


def attention_map(
    cache: Cache, layer: int, head: int | None = None, *, scores: bool = False, prompt: int = 0
) -> Figure:
    """One head's attention pattern or, by default, those of the whole layer. With `scores`, before the softmax."""
    reading = _Reading(cache, layer, prompt)
    values = _blank_future(reading.read("attn.hook_attn_scores" if scores else "attn.hook_pattern"))
    heads = range(len(values)) if head is None else [reading.head(head).index]
    maps = {reading.name(index): values[index] for index in heads}
    scale = (
        ColourScale.fitted("score", list(maps.values()), signed=True) if scores else _attention_scale(*maps.values())
    )
    title = f"Attention {'scores' if scores else 'patterns'} in {reading.place}"
    return small_multiples(title, _ROWS + _MASKED, maps, reading.tokens, scale)


def stream_map(
    cache: Cache, layer: int, *, sensory: int = 0, relational: int | None = None, relation: int = 0, prompt: int = 0
) -> Figure:
    """A sensory head's attention, a relational head's and a relation, side by side: selection, and what is sent.

    Heads are numbered as in the layer, sensory first. By default, the first of each stream.
    """
    reading = _Reading(cache, layer, prompt)
    relations, label, _ = reading.relations("raw", True, None)
    relation, n_sensory = _index("relation", relation, len(relations)), reading.cfg.sensory.n_heads
    heads = [reading.head(sensory, "sensory")] if n_sensory else []
    heads.append(reading.head(n_sensory if relational is None else relational, "relational"))
    patterns = _blank_future(reading.read("attn.hook_pattern"))[[head.index for head in heads]]
    panels = [
        token_map(reading.name(head.index), pattern, reading.tokens, _attention_scale(patterns))
        for head, pattern in zip(heads, patterns, strict=True)
    ]
    sent = relations[relation]
    panels.append(
        token_map(f"relation {relation}", sent, reading.tokens, ColourScale.fitted(label, [sent], signed=True))
    )
    caption = f"Attention selects the keys; a relational head then sends their relations and symbols. {_ROWS}{_MASKED}"
    return Figure(f"Selection and relation in {reading.place}", caption, panels, len(panels), shared_axes=True)


class _Reading:
    """One layer of one prompt of a cache."""

    def __init__(self, cache: Cache, layer: int, prompt: int) -> None:
        if not isinstance(cache, Cache):
            raise InterpError("A map needs a cache. Get one with: logits, cache = model.run_with_cache(text)")
        if cache.sliced:
            raise InterpError("A map needs every position. Run again without pos_slice.")
        self._cache, self.cfg = cache, cache.owner.cfg
        self._layer, self._prompt = (
            _index("layer", layer, self.cfg.n_layers),
            _index("prompt", prompt, len(cache.tokens)),
        )
        try:
            self.tokens = cache.owner.to_str_tokens(cache.tokens[self._prompt])
        except InterpError:  # no tokenizer
            self.tokens = [f"#{index}" for index in cache.tokens[self._prompt].tolist()]
        self.place = f"layer {self._layer} of {cache.owner.origin.name}"

    def read(self, site: str) -> Tensor:
        name = f"blocks.{self._layer}.{site}"
        if name not in self._cache.cache_dict:
            raise InterpError(f"The cache lacks {name}. Run again without a names_filter that leaves it out.")
        values = self._cache[name][self._prompt] if self._cache.has_batch_dim else self._cache[name]
        return values.cpu().double()

    def head(self, index: int, stream: str | None = None) -> Head:
        (head,) = parse_heads([(self._layer, index)], self.cfg)
        if stream and head.stream(self.cfg) != stream:
            raise InterpError(f"Head {head} is not {stream}. The relational heads start at {self.cfg.sensory.n_heads}.")
        return head

    def name(self, index: int) -> str:
        head = Head(self._layer, index)
        return f"{head.stream(self.cfg)} head {head}" if self.cfg.relational.n_heads else f"head {head}"

    def relations(self, transform: str, masked: bool, head: int | None) -> tuple[Array, str, bool]:
        """The values [relation, query, key], what they are, and whether they can be negative."""
        require_choice("transform", transform, TRANSFORMS)
        if not self.cfg.n_relations:
            raise InterpError(
                f"{self._cache.owner.origin.name} has no relations. Use interp.attention_map for its heads."
            )
        values, label = self.read("attn.hook_relations").permute(2, 0, 1), f"{TRANSFORMS[transform]}relation"
        if transform == "softmax":
            values = (values.masked_fill(_future(values), -torch.inf) if masked else values).softmax(-1)
        elif transform != "raw":
            values = getattr(values, transform)()
        if head is not None:
            weighting = self.head(head, "relational")
            values, label = (
                values * self.read("attn.hook_pattern")[weighting.index],
                f"{label} × attention of {weighting}",
            )
        return _blank_future(values) if masked else values.numpy(), label, transform in ("raw", "sign")


def _future(values: Tensor) -> Tensor:
    return torch.ones(values.shape[-2:], dtype=torch.bool).triu(1)


def _blank_future(values: Tensor) -> Array:
    return values.masked_fill(_future(values), torch.nan).numpy()


def _attention_scale(*patterns: Array) -> ColourScale:
    # Only rca without a softmax, or a hook, takes attention outside 0 to 1.
    low, high = np.nanmin(patterns), np.nanmax(patterns)
    return (
        ColourScale("attention", 0, 1)
        if low >= 0 and high <= 1.001
        else ColourScale.fitted("attention", patterns, bool(low < 0))
    )


def _index(name: str, index: int, size: int) -> int:
    if not isinstance(index, numbers.Integral) or not -size <= index < size:
        raise InterpError(f"{name} {index!r} is out of range. Choose from 0 to {size - 1}.")
    return int(index) % size
