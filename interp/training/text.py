"""Users' text, alone or mixed with identity rules."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from interp.errors import InterpError
from interp.models.model import HookedModel
from interp.models.text import Tokenizer
from interp.training.corpus import open_corpus
from interp.training.data import Data, Measures
from interp.training.recipe import Schedule, Text, Validation
from interp.training.rules import RuleData

_TEST_TOKENS = 2**20
_LARGEST_LOSS = 700  # a little above this, the perplexity would overflow


class TextData(Data):
    """Random windows of a text, on which a model learns to predict the next token."""

    task = "text"

    def __init__(self, source: Text, check: Validation, seed: int, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(seed)
        self._source = source
        self._check = check
        self._corpus = open_corpus(source, tokenizer)
        self.tokenizer = self._corpus.tokenizer
        # A search chooses its settings on the validation text, so the test must be other text.
        self._validation, self._test = np.array_split(self._corpus.held_out, 2)

    def complete(self, model: dict[str, Any]) -> dict[str, Any]:
        return text_model(self._source, model, len(self._corpus.tokenizer))

    def require_fit(self, model: HookedModel) -> None:
        if self._source.length > model.cfg.max_length:
            raise InterpError(
                f"A window of {self._source.length} tokens is too long: the model takes at most "
                f"{model.cfg.max_length}. Lower length."
            )

    def loss(self, model: HookedModel) -> Tensor:
        tokens = self._corpus.training
        length = self._source.length
        starts = torch.randint(len(tokens) - length, (self._source.sequences,), generator=self.generator)
        self.counts["tokens"] += len(starts) * length
        return next_token_losses(model, _windows(tokens, starts.numpy(), length)).mean()

    def validate(self, model: HookedModel) -> Measures:
        perplexity, _ = self._perplexity(model, self._validation, self._check.prompts)
        return {"perplexity": perplexity}

    def test(self, model: HookedModel) -> Measures:
        perplexity, n_tokens = self._perplexity(model, self._test)
        return {"perplexity": perplexity, "held_out_tokens": n_tokens}

    def window_losses(
        self, model: HookedModel, windows: int | None = None, tokens: NDArray | None = None
    ) -> NDArray[np.float64]:
        """Return the mean loss in each of some windows that do not overlap, and are evenly spread through `tokens`.

        By default, `tokens` is all the held-out text.
        """
        if tokens is None:
            tokens = self._corpus.held_out
        length = self._window_length(tokens)
        n_available = (len(tokens) - 1) // length
        n_wanted = windows or max(1, _TEST_TOKENS // length)
        n_windows = min(n_available, n_wanted)
        starts = np.arange(n_windows) * n_available // n_windows * length
        n_batches = math.ceil(n_windows / self._source.sequences)
        batches = np.array_split(starts, n_batches)
        losses = [next_token_losses(model, _windows(tokens, batch_starts, length)) for batch_starts in batches]
        return torch.cat(losses).cpu().double().mean(1).numpy(force=True)

    def _perplexity(self, model: HookedModel, tokens: NDArray, windows: int | None = None) -> tuple[float, int]:
        """Return the perplexity on some windows of `tokens`, and how many tokens were scored."""
        losses = self.window_losses(model, windows, tokens)
        perplexity = math.exp(min(_LARGEST_LOSS, losses.mean()))
        return perplexity, len(losses) * self._window_length(tokens)

    def _window_length(self, tokens: NDArray) -> int:
        return min(self._source.length, len(tokens) - 1)


class TextAlone(TextData):
    """Text with no identity rules. Its batches are those of a `Mixture` whose share of rules is 0."""

    def __init__(self, source: Text, plan: Schedule) -> None:
        super().__init__(source, plan.validation, plan.seed)
        # A mixture first draws its held-out prompts from the same generator.
        for _ in range(len(plan.validation.shots) * len(source.patterns)):
            torch.rand(plan.validation.prompts, source.items, generator=self.generator)


class Mixture(TextData):
    """Text mixed with identity rules, which are measured even if their share is 0.

    A batch is of rules whenever they have had less than their share of the tokens.
    """

    def __init__(self, source: Text, plan: Schedule) -> None:
        super().__init__(source, plan.validation, plan.seed)
        self.rules = RuleData(source, plan, self.tokenizer)
        self.generator = self.rules.generator
        self.counts = self.rules.counts
        self.task = "text and identity rules" if source.rule_share else "text"
        self.cycle = 20 if source.rule_share else 1

    def record(self) -> dict[str, Any]:
        mixed = {"task": self.task, "rule_share": self._source.rule_share, "rule_items": self.rules.words}
        return self.rules.record() | mixed

    def require_fit(self, model: HookedModel) -> None:
        super().require_fit(model)
        self.rules.require_fit(model)

    def loss(self, model: HookedModel) -> Tensor:
        share = self._source.rule_share
        rules_are_due = share == 1 or self.counts["rule_tokens"] < share * self.counts["tokens"]
        return self.rules.loss(model) if rules_are_due else super().loss(model)

    def validate(self, model: HookedModel) -> Measures:
        return super().validate(model) | self.rules.validate(model)

    def test(self, model: HookedModel) -> Measures:
        share = self.counts["rule_tokens"] / self.counts["tokens"]
        return super().test(model) | {"rule_share_seen": share} | self.rules.test(model)


def text_model(source: Text, model: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """Return a recipe's `[model]`, with the sizes that the text decides."""
    return {"n_ctx": source.length} | model | {"d_vocab": vocabulary}


def _windows(tokens: NDArray, starts: NDArray, length: int) -> Tensor:
    """Cut a window of `length` ids, and the id that follows it, from `tokens` at each of `starts` [window]."""
    places = starts[:, None] + np.arange(length + 1)
    return torch.from_numpy(tokens[places].astype(np.int64))


def next_token_losses(model: HookedModel, windows: Tensor) -> Tensor:
    """Return the loss of each prediction, [window, pos], for the ids `windows` [window, pos + 1]."""
    length = windows.shape[1] - 1
    residual = model(windows[:, :-1], stop_at_layer=model.cfg.n_layers)
    next_ids = windows[:, 1:].to(model.device)

    # A CPU is nearly twice as fast on a few windows' logits at a time, which stay in its cache. Each piece has a
    # gradient of the whole unembedding, so a piece has at least twice as many tokens as the model has dimensions.
    windows_at_once = math.ceil(2 * model.cfg.d_model / length) if residual.is_cpu else len(windows)
    losses = []
    for piece, piece_ids in zip(residual.split(windows_at_once), next_ids.split(windows_at_once), strict=True):
        logits = model.to_logits(piece).flatten(0, 1)
        losses.append(F.cross_entropy(logits, piece_ids.flatten(), reduction="none"))
    return torch.cat(losses).view(len(windows), length)
