"""Can this load be trusted?"""

import math
from dataclasses import dataclass

import torch

from interp.analyses.features.quality import Fit, ScoredText, measure_fit
from interp.arguments import Seed, checked
from interp.data.patterns import Patterns
from interp.data.sampler import Sampler
from interp.errors import InterpError, warn
from interp.models.bridged.model import BridgedModel
from interp.models.loading.load import ModelSource, load
from interp.models.model import HookedModel
from interp.models.nn.sites import NO_EDITS, short_name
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
_LARGEST_EXPONENT = 700  # a little more would overflow a float


@dataclass(frozen=True, repr=False)
class Check:
    """What `interp.check` found about a model. It prints as a short report."""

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
        sites = ", ".join(self.sites)
        if self.read_only:
            sites += f"; only to be read: {', '.join(self.read_only)}"
        rows = [
            ("model", f"{self.model} ({self.family}; {self.shape})"),
            ("keys", f"{self.tensors_loaded} tensors loaded{skipped}; none missing, none left over"),
            ("runs", self.runs),
            ("sites", sites),
            ("parameters", f"{self.parameters:,}"),
            ("perplexity", self._describe_perplexity()),
        ]
        rows += [("features", str(fit)) for fit in self.features]
        if self.bos_change:
            rows.append(("bos", self.bos_change))
        return "\n".join(f"{label:<12}{text}" for label, text in rows)

    def _describe_perplexity(self) -> str:
        if self.perplexity is None:
            return f"not measured. {self.measured_on}"
        verdict = "plausible" if self.plausible else "IMPLAUSIBLE"
        return f"{self.perplexity:.2f} on the built-in {self.measured_on}: {verdict}"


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
    cfg = hooked.cfg
    origin = hooked.origin
    perplexity = plausible = None
    fits: list[Fit] = []
    try:
        measured_on, text = _scored_text(hooked, bos, seed)
        loss = text.total_loss(hooked, NO_EDITS) / text.n_scored
    except InterpError as error:
        measured_on = str(error)
        if hooked.reads_text:
            warn(f"The load of {origin.name} could not be checked by perplexity. {error}")
    else:
        fits = [measure_fit(hooked, spliced, [text]) for spliced in dict.fromkeys(hooked.dictionaries.values())]
        perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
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


def _scored_text(model: HookedModel, bos: bool | None, seed: int) -> tuple[str, ScoredText]:
    """Return the name of the text that the model is scored on, and that text."""
    model.require_text("It")
    try:
        ids = encode(model.tokenizer, PASSAGE, bos)
    except InterpError:  # a closed vocabulary
        prompts = Sampler(Patterns(["ABA", "ABB"]), model.tokenizer, shots=4, seed=seed, bos=bos).prompts(32)
        return "identity-rule answers", ScoredText.of_answers(model, prompts)
    return "English passage", ScoredText(model.to_tokens(ids[: model.cfg.max_length]))
