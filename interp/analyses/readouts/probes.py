"""Represented, or used? What a linear probe reads from each stream, beside the logit lens and the causal effect."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Unpack

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from annotated_types import Interval
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from interp import limits, stats
from interp.analyses.pairs import pairs_to_patch, patch_of
from interp.analyses.patching.effects import effect_keys, effect_tables
from interp.arguments import CountOrZero, Shots
from interp.data.dataset import Dataset
from interp.data.options import Shared
from interp.data.prompts import Positions, PositionsLike, Prompt, parse_positions
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.engine.variants import Z
from interp.errors import InterpError, NotApplicableError
from interp.models.heads import STREAMS, Head, all_heads
from interp.models.nn.sites import Site
from interp.plots.figure import Figure
from interp.plots.heads import by_stream, has_streams
from interp.plots.panels import GREEN, Plot
from interp.plots.series import counts, curve, layer_ticks, spread
from interp.results.catalogue import chart
from interp.results.declaration import analysis, run_analysis
from interp.results.overview import Printed
from interp.results.result import Result
from interp.results.session import Models
from interp.results.summaries import per_prompt, summarise_by_rule
from interp.results.tables import Tables, join_tables

FOLDS = 5
_PENALTIES = np.logspace(-1, 5, 7)
_STAGES = {"rule": "induction", "answer": "retrieval"}  # whose donors differ in just that


@analysis(
    tables={"probes": "rule layer stream variable measure", "probes_prompts": "trial layer stream variable measure"}
    | effect_keys("probes_causal", "variable", "layer stream"),
    printed=Printed(
        "model variable layer stream n accuracy", "rule == 'all' and measure == 'probe'", "accuracy", "model variable"
    ),
)
def probe(
    model: Models,
    *,
    shots: Shots = 4,
    prompts: Annotated[int, Interval(ge=2 * FOLDS, le=limits.ROWS)] = 200,
    pairs: CountOrZero = 32,
    positions: PositionsLike = "final",
    **options: Unpack[Shared],
) -> Result:
    """Compare what a linear probe reads from each layer and stream with what the model uses.

    Args:
        prompts: How many for each rule, for the probes and the logit lens.
        pairs: How many pairs of prompts for the causal effects. 0 leaves those out.
        positions: Where a stream's outputs are read and averaged, and where they are patched. See `interp.mediate`.

    Returns:
        `probes`: the cross-validated `accuracy` for the rule and for the answer, beside shuffled labels and the logit
        lens. `probes_prompts`: each prompt. `probes_causal`: the effect of patching each layer's stream, with
        `probes_causal_rules`, `probes_causal_prompts`, `probes_causal_pairs` and `probes_causal_search` as for
        `interp.mediate`.

    Example:
        >>> import interp
        >>> interp.probe("dat-tiny", prompts=10, pairs=0).table.measure.unique().tolist()
        ['probe', 'shuffled', 'logit_lens']
    """
    if pairs == 1:
        raise InterpError("pairs must be 0, or at least 2.")

    def analyse(experiment: Experiment) -> Tables:
        # Few items, so that each recurs. From all of GPT-2's, no probe learns the answer in a few hundred prompts.
        sampler = experiment.sampler(shots, words=max(32, 4 * (shots + 2)))
        sampler.require_rivals("Probing for the rule")
        test, where = Dataset(sampler.prompts(prompts)), parse_positions(positions)
        if where not in (("final",), (-1,)):
            sampler.require_aligned(test)
        parts = [_probes(experiment, test, where)]
        for variable, stage in _STAGES.items() if pairs else ():
            try:
                parts.append(
                    _causal(experiment, *pairs_to_patch(experiment, stage, shots, pairs, False, where), variable)
                )
            except NotApplicableError as error:
                experiment.note(f"the causal effect of the {variable} is left out. {error}")
        return join_tables(parts)

    return run_analysis(analyse)


def _groups(experiment: Experiment) -> dict[tuple[int, str], tuple[Head, ...]]:
    cfg = experiment.model.cfg
    groups = {
        (layer, stream): tuple(head for head in all_heads(cfg) if (head.layer, head.stream(cfg)) == (layer, stream))
        for layer in cfg.attention_layers
        for stream in STREAMS
    }
    return {key: heads for key, heads in groups.items() if heads}


def _probes(experiment: Experiment, prompts: Dataset, positions: Positions) -> Tables:
    outputs = experiment.rows(partial(_mean_outputs, positions=positions), prompts, "head outputs").double().numpy()
    lens = experiment.rows(_logit_lens, prompts, "logit lens").numpy() > 0
    trials, rng = prompts.trials, np.random.default_rng(experiment.options.seed)
    sets, unembedding = trials["set"].to_numpy(), experiment.model.W_U.T

    # Each variable is a choice between two codes. The rule's are ±1. The answer's are the two candidates' output
    # embeddings, so that the probe is one linear map for all tokens.
    rule = np.where(trials.rule == prompts[0].rule, 1.0, -1.0)[:, None]
    tokens = ([prompt.correct_id for prompt in prompts], [prompt.wrong_id for prompt in prompts])
    correct, wrong = (F.normalize(unembedding[ids].cpu().double(), dim=-1).numpy() for ids in tokens)
    swapped = rng.random((len(prompts), 1)) < 0.5
    codes = {}
    for variable, (right, other) in {"rule": (rule, -rule), "answer": (correct, wrong)}.items():
        codes[variable, "probe"] = right, other
        codes[variable, "shuffled"] = np.where(swapped, other, right), np.where(swapped, right, other)

    groups = _groups(experiment)
    hits: dict[tuple[int | str, ...], np.ndarray] = {}
    for (layer, stream), heads in experiment.progress.track(groups.items(), len(groups), f"{experiment.name}: probes"):
        features = outputs[:, layer, [head.index for head in heads]].reshape(len(prompts), -1)
        hits |= {(layer, stream, *key): _cross_validate(features, *pair, sets) for key, pair in codes.items()}
    hits |= {(layer, "residual", "answer", "logit_lens"): column for layer, column in enumerate(lens.T)}

    described = pd.DataFrame(list(hits), columns=["layer", "stream", "variable", "measure"])
    matrix = np.stack(list(hits.values()), axis=1)
    return {
        "probes": summarise_by_rule(trials, described, {"accuracy": matrix}),
        "probes_prompts": per_prompt(trials, described, {"correct": matrix}),
    }


def _cross_validate(features: stats.Array, right: stats.Array, other: stats.Array, sets: stats.Array) -> stats.Array:
    """Whether a ridge regression, fitted on other clusters, puts each prompt nearer its right code than the other."""
    # Rounding noise in a constant feature would be scaled up into a signal that leaks how prompts were batched.
    varying = features.std(0) > 1e-5 * np.abs(features).max()
    ridge = make_pipeline(StandardScaler(), RidgeCV(_PENALTIES))
    predicted = cross_val_predict(ridge, features * varying, right, groups=sets, cv=GroupKFold(FOLDS))
    return (predicted.reshape(right.shape) * (right - other)).sum(1) > 0


def _mean_outputs(engine: Engine, prompts: Sequence[Prompt], positions: Positions) -> Tensor:
    return engine.outputs(prompts, positions, Z).mean(2)


def _logit_lens(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """The margin if the model stopped after each layer, [prompt, layer]."""
    model, sites = engine.model, engine.model.sites("hook_resid_post")
    answers = torch.tensor([(prompt.correct_id, prompt.wrong_id) for prompt in prompts], device=model.device)

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        return model.read_margin(torch.cat([seen[site][:, 0] for site in sites], dim=1), *answers[rows].T)

    return engine.read(prompts, sites, (-1,), reader)


def _causal(experiment: Experiment, pairs: Dataset, positions: Positions, variable: str) -> Tables:
    groups = _groups(experiment)
    swept = sweep(experiment, pairs, [patch_of(heads, positions) for heads in groups.values()])
    streams = pd.DataFrame(list(groups), columns=["layer", "stream"])
    return effect_tables(experiment, "probes_causal", swept, positions, streams, variable=variable)


@chart("probes", "probes")
def draw_probes(tables: Mapping[str, pd.DataFrame]) -> Figure:
    probes, causal, panels = tables["probes"].query("rule == 'all'"), tables.get("probes_causal"), []
    for model, of_model in probes.groupby("model", sort=False):
        for variable, rows in of_model.groupby("variable", sort=False):
            series = spread("shuffled labels", rows[rows.measure == "shuffled"], "layer", "accuracy")
            for name, part, colour, marker in by_stream(rows[rows.measure == "probe"], probes):
                series.append(curve(f"{name}s", part, "layer", "accuracy", colour, marker))
            if len(lens := rows[rows.measure == "logit_lens"]):
                series.append(curve("logit lens", lens, "layer", "accuracy", GREEN, "square"))
            shared: dict[str, Any] = {"x_label": "layer", "x_ticks": layer_ticks(rows)}
            panels.append(
                Plot(
                    title=f"{model}\nis the {variable} represented?",
                    y_label="accuracy",
                    series=series,
                    y_range=(min(0.33, probes.accuracy_low.min()) - 0.03, 1.03),
                    **shared,
                )
            )
            if causal is not None:
                own = causal[(causal.model == model) & (causal.variable == variable)]
                effects = [
                    curve(f"{name}s", part, "layer", "effect_normalised", colour, marker)
                    for name, part, colour, marker in by_stream(own, probes)
                ]
                reach = causal[causal.model == model].filter(like="effect_normalised")
                span = min(-0.05, reach.min().min() - 0.05), max(1.05, reach.max().max() + 0.05)
                title = f"{model}\nis the {variable} used?" if effects else f"{model}\n{variable}: too few pairs"
                panels.append(
                    Plot(title=title, y_label="share of the full effect", series=effects, y_range=span, **shared)
                )
    source = "a stream's outputs" if has_streams(probes) else "the heads' outputs"
    caption = (
        f"Represented: a linear probe's cross-validated choice between two, from {source} in one layer (n = "
        f"{counts(probes.n)}); the logit lens reads the residual stream. Used: the effect of patching those outputs "
        f"together{f' ({counts(causal.n)} pairs)' if causal is not None else ''}. Bars are 95% intervals."
    )
    return Figure("Represented, or used?", caption, panels, 2)
