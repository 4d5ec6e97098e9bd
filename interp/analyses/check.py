"""Can this load be trusted?"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.arguments import Seed, checked
from interp.data.patterns import Patterns
from interp.data.sampler import Sampler
from interp.errors import InterpError, warn
from interp.models.bridged.model import BridgedModel
from interp.models.features.splice import Spliced
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, Site, Tap, short_name
from interp.models.text import encode

PASSAGE = (
    "Water moves around the planet in a cycle that never stops. The sun warms the surface of the ocean, and some of "
    "the water turns into vapor and rises into the air. As the air rises it cools, and the vapor condenses into tiny "
    "drops that form clouds. When the drops grow too heavy, they fall to the ground as rain or snow. Some of this "
    "water soaks into the soil, where plants take it up through their roots. The rest flows into streams and rivers, "
    "which carry it back to the sea, and the cycle begins again."
)
# Far above what a trained model gives, and far below chance, which is the size of the vocabulary.
_HIGHEST_PLAUSIBLE = {"English passage": 150.0, "identity-rule answers": 5.0}


@dataclass(frozen=True)
class Fit:
    """How well a dictionary reconstructs its site, on the text that gave the perplexity."""

    site: str
    explained_variance: float
    active: float  # features a token
    loss_recovered: float  # of what zeroing the site costs, when its reconstruction stands in for it

    def __str__(self) -> str:
        return (
            f"{self.site}: {self.explained_variance:.1%} of the variance explained, {self.active:.1f} active a token, "
            f"{self.loss_recovered:.1%} of the loss recovered"
        )


@dataclass(frozen=True, repr=False)
class Check:
    model: str
    family: str
    shape: str
    parameters: int
    tensors_loaded: int
    tensors_skipped: int
    measured_on: str  # or why there is no perplexity
    perplexity: float | None
    plausible: bool | None
    runs: str  # on our own block, or through the bridge with these shortcuts
    sites: tuple[str, ...]  # that an edit can name
    read_only: tuple[str, ...] = ()
    features: tuple[Fit, ...] = ()
    bos_change: str | None = None  # says how a dictionary changed the start of the text, if one did

    def __repr__(self) -> str:
        skipped = f", {self.tensors_skipped} stored masks or frequencies skipped" if self.tensors_skipped else ""
        verdict = "plausible" if self.plausible else "IMPLAUSIBLE"
        lines = {
            "model": f"{self.model} ({self.family}; {self.shape})",
            "keys": f"{self.tensors_loaded} tensors loaded{skipped}; none missing, none left over",
            "runs": self.runs,
            "sites": ", ".join(self.sites) + f"; only to be read: {', '.join(self.read_only)}" * bool(self.read_only),
            "parameters": f"{self.parameters:,}",
            "perplexity": f"not measured. {self.measured_on}"
            if self.perplexity is None
            else f"{self.perplexity:.2f} on the built-in {self.measured_on}: {verdict}",
        }
        rows = [*lines.items(), *(("features", str(each)) for each in self.features)]
        if self.bos_change:
            rows.append(("bos", self.bos_change))
        return "\n".join(f"{label:<12}{text}" for label, text in rows)


@checked
def check(model: ModelSource, *, device: str | torch.device = "auto", bos: bool | None = None, seed: Seed = 0) -> Check:
    """Load a model, account for its tensors, and measure a perplexity. Warns if that is implausibly high.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        bos: Whether the text starts with the beginning-of-sequence token. By default, if the tokenizer adds one.
        seed: Draws the identity-rule prompts that score a model whose vocabulary cannot spell English.

    Returns:
        A report that prints itself, with fields such as `parameters`, `perplexity` and `plausible`. For
        each dictionary of `with_features`, `features` says how well it fits on that same short text.

    Example:
        >>> import interp
        >>> interp.check("dat-tiny").plausible
        True
    """
    hooked = load(model, device=device)
    cfg, origin = hooked.cfg, hooked.origin
    perplexity = plausible = None
    fits: list[Fit] = []
    try:
        measured_on, loss_under = _loss(hooked, bos, seed)
        loss = loss_under(NO_EDITS)
    except InterpError as error:
        measured_on = str(error)
        if hooked.reads_text:
            warn(f"The load of {origin.name} could not be checked by perplexity. {error}")
    else:
        fits = [_fit(each, loss_under) for each in dict.fromkeys(hooked.dictionaries.values())]
        perplexity = math.exp(min(loss, 700))
        plausible = perplexity <= _HIGHEST_PLAUSIBLE[measured_on]
        if not plausible:
            warn(
                f"A perplexity of {perplexity:.1f} is implausible for a trained model, which stays below "
                f"{_HIGHEST_PLAUSIBLE[measured_on]:.0f}. Check that the configuration and tokenizer belong to these "
                "weights."
            )
    acts = {hook: hooked.sites(hook)[0].acts for hook in hooked.block_hooks}
    return Check(
        model=origin.name,
        family=origin.family,
        shape=f"{cfg.n_layers} layers of {cfg.sensory.n_heads} sensory and {cfg.relational.n_heads} relational heads",
        parameters=hooked.n_parameters,
        tensors_loaded=len(origin.loaded),
        tensors_skipped=len(origin.skipped),
        measured_on=measured_on,
        perplexity=perplexity,
        plausible=plausible,
        runs=_how_it_runs(hooked),
        sites=tuple(short_name(hook) for hook, works in acts.items() if works),
        read_only=tuple(short_name(hook) for hook, works in acts.items() if not works),
        features=tuple(fits),
        bos_change=origin.bos_change if bos is None else None,
    )


def _how_it_runs(model: HookedModel) -> str:
    if not isinstance(model, BridgedModel):
        return "on interp's own block"
    shortcuts = model.shortcuts
    start = "from the first edited layer" if shortcuts.restarts else "through every layer"
    span = "after the prefix's keys and values" if shortcuts.reuses_prefix else "on whole sequences"
    return f"through TransformerLens's bridge; variants run {start}, {span}"


def _loss(model: HookedModel, bos: bool | None, seed: int) -> tuple[str, Callable[[Tap], float]]:
    """What it is measured on, and the loss there under some edits."""
    model.require_text("It")
    try:
        ids = encode(model.tokenizer, PASSAGE, bos)
    except InterpError:  # a closed vocabulary
        prompts = Sampler(Patterns(["ABA", "ABB"]), model.tokenizer, shots=4, seed=seed, bos=bos).prompts(32)
        name, tokens = "identity-rule answers", model.to_tokens([(*p.ids, p.correct_id) for p in prompts])
        scored = slice(-1, None)
    else:
        name, tokens, scored = "English passage", model.to_tokens(ids[: model.cfg.max_length]), slice(None)

    @torch.no_grad()
    def loss_under(tap: Tap) -> float:
        logits = model.to_logits(model.residual(tokens[:, :-1], tap)[:, scored])
        return float(F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:][:, scored].flatten()))

    return name, loss_under


def _fit(spliced: Spliced, loss_under: Callable[[Tap], float]) -> Fit:
    (features, error), seen = spliced.sites, dict[Site, Tensor]()
    intact = loss_under(Tap({site: partial(seen.setdefault, site) for site in (features, error, spliced.host)}))
    whole, later = spliced.flat(spliced.host, seen[spliced.host]), slice(spliced.skips_first, None)
    rebuilt, removed = (loss_under(Tap({error: edit})) for edit in (torch.zeros_like, lambda x: x - whole))
    whole, left, active = (x[:, later].flatten(0, 1) for x in (whole, seen[error], seen[features] != 0))
    explained = 1 - left.square().sum() / (whole - whole.mean(0)).square().sum()
    recovered = (removed - rebuilt) / (removed - intact) if removed > intact else math.nan
    return Fit(str(features.name), float(explained), float(active.sum() / len(active)), recovered)
