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


class TextData(Data):
    task = "text"

    def __init__(self, source: Text, check: Validation, seed: int, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(seed)
        self._source, self._check, self._corpus = source, check, open_corpus(source, tokenizer)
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
        tokens, length = self._corpus.training, self._source.length
        starts = torch.randint(len(tokens) - length, (self._source.sequences,), generator=self.generator)
        self.counts["tokens"] += len(starts) * length
        return _next_token_loss(model, tokens, starts.numpy(), length, "mean")

    def validate(self, model: HookedModel) -> Measures:
        return {"perplexity": self._perplexity(model, self._validation, self._check.prompts)[0]}

    def test(self, model: HookedModel) -> Measures:
        return dict(zip(("perplexity", "held_out_tokens"), self._perplexity(model, self._test), strict=True))

    def window_losses(
        self, model: HookedModel, windows: int | None = None, tokens: NDArray | None = None
    ) -> NDArray[np.float64]:
        """Over windows that do not overlap, evenly spread through `tokens`: by default, all the held-out text."""
        tokens = self._corpus.held_out if tokens is None else tokens
        length = self._window(tokens)
        available = (len(tokens) - 1) // length
        count = min(available, windows or max(1, _TEST_TOKENS // length))
        starts = np.arange(count) * available // count * length
        batches = np.array_split(starts, -(-count // self._source.sequences))
        losses = [_next_token_loss(model, tokens, batch, length, "none").view(len(batch), -1) for batch in batches]
        return torch.cat(losses).cpu().double().mean(1).numpy(force=True)

    def _perplexity(self, model: HookedModel, tokens: NDArray, windows: int | None = None) -> tuple[float, int]:
        """Also how many tokens were scored."""
        losses = self.window_losses(model, windows, tokens)
        return math.exp(min(700, losses.mean())), len(losses) * self._window(tokens)

    def _window(self, tokens: NDArray) -> int:
        return min(self._source.length, len(tokens) - 1)


class TextAlone(TextData):
    """Text with no identity rules. Its batches are those of a `Mixture` whose share of rules is 0."""

    def __init__(self, source: Text, plan: Schedule) -> None:
        super().__init__(source, plan.validation, plan.seed)
        # A mixture first draws its held-out prompts from the same generator.
        for _ in range(len(plan.validation.shots) * len(source.patterns)):
            torch.rand(plan.validation.prompts, source.items, generator=self.generator)


class Mixture(TextData):
    """A batch is of rules whenever they have had less than their share of the tokens. They are measured even at 0."""

    def __init__(self, source: Text, plan: Schedule) -> None:
        super().__init__(source, plan.validation, plan.seed)
        self.rules = RuleData(source, plan, self.tokenizer)
        self.generator, self.counts = self.rules.generator, self.rules.counts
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
        due = share == 1 or self.counts["rule_tokens"] < share * self.counts["tokens"]
        return self.rules.loss(model) if due else super().loss(model)

    def validate(self, model: HookedModel) -> Measures:
        return super().validate(model) | self.rules.validate(model)

    def test(self, model: HookedModel) -> Measures:
        share = self.counts["rule_tokens"] / self.counts["tokens"]
        return super().test(model) | {"rule_share_seen": share} | self.rules.test(model)


def text_model(source: Text, model: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """A recipe's `[model]`, with the sizes that the text decides."""
    return {"n_ctx": source.length} | model | {"d_vocab": vocabulary}


def _next_token_loss(model: HookedModel, tokens: NDArray, starts: NDArray, length: int, reduction: str) -> Tensor:
    windows = torch.from_numpy(tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64))
    logits = model(windows[:, :-1]).flatten(0, 1)
    return F.cross_entropy(logits, windows[:, 1:].flatten().to(model.device), reduction=reduction)
