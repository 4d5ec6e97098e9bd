"""One layer of one prompt of a cache, as the maps read it."""

import torch
from torch import Tensor

from interp.errors import InterpError, require_choice
from interp.models.cache import Cache
from interp.models.heads import Head, in_range, parse_heads
from interp.models.model import HookedModel
from interp.plots.maps import Array

TRANSFORMS = {"raw": "", "sign": "sign of ", "sigmoid": "sigmoid of ", "softmax": "softmax of "}


class Layer:
    """A layer gives the values and the labels of its maps, for one prompt of a cache."""

    def __init__(self, cache: Cache, layer: int, prompt: int, stack: str | None = None) -> None:
        if not isinstance(cache, Cache):
            raise InterpError("A map needs a cache. Get one with: logits, cache = model.run_with_cache(text)")
        if cache.sliced:
            raise InterpError("A map needs every position. Run again without pos_slice.")
        if cache.padded:
            raise InterpError("A map would show padding as tokens. Run the prompt alone, without attention_mask.")
        self._cache = cache
        self.model = cache.owner.within(stack)
        self.cfg = self.model.cfg
        self._layer = in_range("layer", layer, self.cfg.n_layers)
        self._prompt = in_range("prompt", prompt, len(cache.tokens))
        self.inputs = [batch[self._prompt, None] for batch in cache.inputs]
        key_stack = self.model.within("encoder") if self.model.stack == "cross" else self.model
        self.queries = self._labels(self.model)
        self.keys = self._labels(key_stack)
        self.place = f"{self.model.stack} layer {self._layer} of {self.model.origin.name}".strip()

    def _labels(self, stack: HookedModel) -> list[str]:
        tokens = stack.split(self.inputs)[0]
        return stack.position_labels(tokens)

    def attention(self, scores: bool = False) -> Array:
        """Give the attention, as [head, query, key]. Through a graph filter, attention is the filter's matrix."""
        values = self._read("attn.hook_attn_scores" if scores else self.model.mixing)
        window = self.cfg.window_of(self._layer)
        if window and (scores or not self.cfg.graph_filter):  # a filter's second step reaches past the window
            is_outside_window = torch.ones(values.shape[-2:], dtype=torch.bool).tril(-window.size)
            values = values.masked_fill(is_outside_window, torch.nan)
        return self._blank(values, masked=True)

    def _blank(self, values: Tensor, masked: bool) -> Array:
        """Put NaN in the hidden cells of `values`, which are [head or relation, query, key]."""
        return values.masked_fill(self._hidden(values, masked), torch.nan).numpy()

    def _hidden(self, values: Tensor, masked: bool) -> Tensor:
        """Say, as [query, key], which cells the causal mask hides. It hides none unless `masked`."""
        hides_later_keys = masked and self.cfg.masked
        return torch.full(values.shape[-2:], hides_later_keys).triu(1)

    def _read(self, site: str) -> Tensor:
        name = self.model.hook_name(self._layer, site)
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
        """Give the relations as [relation, query, key], a label for their values, and whether they can be negative."""
        require_choice("transform", transform, TRANSFORMS)
        if not self.cfg.n_relations:
            raise InterpError(f"The {self.place} has no relations. Use interp.attention_map for its heads.")
        values = self._read("attn.hook_relations").permute(2, 0, 1)
        label = f"{TRANSFORMS[transform]}relation"
        if transform == "softmax":
            values = values.masked_fill(self._hidden(values, masked), -torch.inf).softmax(-1)
        elif transform == "sigmoid":
            values = values.sigmoid()
        elif transform == "sign":
            values = values.sign()
        if head is not None:
            weighting = self.head(head, "relational")
            values = values * self._read("attn.hook_pattern")[weighting.index]
            label = f"{label} × attention of {weighting}"
        return self._blank(values, masked), label, transform in ("raw", "sign")
