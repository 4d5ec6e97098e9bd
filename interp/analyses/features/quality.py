"""How well does a dictionary reconstruct its site, and how much of the model's loss does it keep?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.data.prompts import Prompt
from interp.models.features.splice import Spliced
from interp.models.model import HookedModel
from interp.models.nn.sites import Site, Tap


@dataclass(frozen=True)
class Fit:
    """How well a dictionary reconstructs its site, on some text. Losses are in nats a token."""

    site: str
    explained_variance: float
    active: float  # features a token
    loss_recovered: float  # of what zeroing the site costs, when its reconstruction stands in for it
    loss: float  # of the model as it is
    loss_rebuilt: float  # with the reconstruction in the site's place
    loss_zeroed: float

    def __str__(self) -> str:
        return (
            f"{self.site}: {self.explained_variance:.1%} of the variance explained, {self.active:.1f} active a token, "
            f"{self.loss_recovered:.1%} of the loss recovered"
        )


@dataclass(frozen=True)
class ScoredText:
    """Texts of one length, on which the model predicts each next token, or only the last."""

    tokens: Tensor  # [text, position]
    only_last: bool = False

    @classmethod
    def of_answers(cls, model: HookedModel, prompts: Sequence[Prompt]) -> "ScoredText":
        """Score a task's prompts, which have one length, on the first token of their answers."""
        answered = [(*prompt.ids, prompt.correct[0][0]) for prompt in prompts]
        return cls(torch.tensor(answered, device=model.device), only_last=True)

    @property
    def n_scored(self) -> int:
        return len(self.tokens) if self.only_last else self.tokens[:, 1:].numel()

    @torch.no_grad()
    def total_loss(self, model: HookedModel, tap: Tap) -> float:
        scored = slice(-1, None) if self.only_last else slice(None)
        logits = model.to_logits(model.residual(self.tokens[:, :-1], tap)[:, scored])
        next_tokens = self.tokens[:, 1:][:, scored]
        return float(F.cross_entropy(logits.float().flatten(0, 1), next_tokens.flatten(), reduction="sum"))


def measure_fit(model: HookedModel, spliced: Spliced, texts: Sequence[ScoredText]) -> Fit:
    """Measure one of the model's dictionaries. Tokens that it skips keep their activations throughout."""
    features_site, error_site = spliced.sites
    losses = torch.zeros(3, dtype=torch.float64)
    originals = []
    squared_error = 0.0
    n_active = 0
    for text in texts:
        seen: dict[Site, Tensor] = {}
        recorders = {site: partial(seen.setdefault, site) for site in (features_site, error_site, spliced.host)}
        intact = text.total_loss(model, Tap(recorders))
        original = spliced.flat(spliced.host, seen[spliced.host])  # [text, position, width]
        # The site is its reconstruction plus the error. So an edit of the error can leave the first, or nothing.
        rebuilt = text.total_loss(model, Tap({error_site: torch.zeros_like}))
        zeroed = text.total_loss(model, Tap({error_site: partial(torch.sub, other=original)}))
        losses += losses.new_tensor([intact, rebuilt, zeroed])

        covered = slice(spliced.skips_first, None)
        originals.append(original[:, covered].flatten(0, 1))
        squared_error += float(seen[error_site][:, covered].square().sum())
        n_active += int(seen[features_site][:, covered].count_nonzero())

    intact, rebuilt, zeroed = (losses / sum(text.n_scored for text in texts)).tolist()
    recovered = (zeroed - rebuilt) / (zeroed - intact) if zeroed > intact else math.nan
    activations = torch.cat(originals)
    variance = float((activations - activations.mean(0)).square().sum())
    explained = 1 - squared_error / variance if variance else math.nan
    active = n_active / len(activations) if len(activations) else math.nan
    return Fit(str(features_site.name), explained, active, recovered, intact, rebuilt, zeroed)
