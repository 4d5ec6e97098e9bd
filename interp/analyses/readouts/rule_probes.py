"""Represented, or used? What a linear probe reads from each stream, beside the logit lens and the causal effect."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from interp import stats
from interp.analyses.pairs import pairs_to_patch, patch_of
from interp.analyses.patching.effects import effect_tables
from interp.analyses.readouts.ridge import FOLDS, cross_validate
from interp.data.dataset import Dataset, Mask
from interp.data.holdout import ClusterOrder
from interp.data.prompts import Positions, Prompt
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.sweep import sweep
from interp.engine.targets import Z
from interp.errors import NotApplicableError
from interp.models.heads import STREAMS, Head, all_heads
from interp.models.nn.sites import Site
from interp.plots.figure import Figure
from interp.plots.heads import by_stream, has_streams
from interp.plots.panels import GREEN, Plot
from interp.plots.series import counts, curve, layer_ticks, spread
from interp.plots.wording import words
from interp.results.catalogue import chart
from interp.results.summaries import per_prompt, summarise_by_rule
from interp.results.tables import Tables, join_tables

_STAGES = {"rule": "induction", "answer": "retrieval"}  # whose donors differ in just that

# A probe chooses between two codes, each [prompt, width]: the right one, and the other.
Codes = tuple[stats.Array, stats.Array]


def probe_rules(experiment: Experiment, shots: int, prompts: int, pairs: int, positions: Positions) -> Tables:
    """Probe each layer's streams of heads for the task's rule and answer, and patch them."""
    # Few items, so that each recurs. From all of GPT-2's, no probe learns the answer in a few hundred prompts.
    sampler = experiment.sampler(shots, words=max(32, 4 * (shots + 2)))
    sampler.require_rivals("Probing for the rule")
    dataset = Dataset(sampler.prompts(prompts))
    dataset[0].resolve(positions)  # which refuses, before any work, positions that the prompts lack
    if positions not in (("final",), (-1,)):
        sampler.require_aligned(dataset)
    parts = [_probes(experiment, dataset, positions)]
    if pairs:
        parts += _causal_effects(experiment, shots, pairs, positions)
    return join_tables(parts)


def _heads_by_stream(experiment: Experiment) -> dict[tuple[int, str], tuple[Head, ...]]:
    """Give the heads of each layer and stream that has any."""
    cfg = experiment.model.cfg
    groups = {}
    for layer in cfg.attention_layers:
        for stream in STREAMS:
            heads = tuple(head for head in all_heads(cfg) if head.layer == layer and head.stream(cfg) == stream)
            if heads:
                groups[layer, stream] = heads
    return groups


def _probes(experiment: Experiment, prompts: Dataset, positions: Positions) -> Tables:
    outputs = experiment.rows(partial(_mean_outputs, positions=positions), prompts, "head outputs").double().numpy()
    lens_hits = experiment.rows(_logit_lens, prompts, "logit lens").numpy() > 0
    codes = _codes(experiment, prompts)
    folds = ClusterOrder.last_first(prompts).folds(FOLDS)

    groups = _heads_by_stream(experiment)
    hits: dict[tuple[int, str, str, str], np.ndarray] = {}
    for (layer, stream), heads in experiment.progress.track(groups.items(), len(groups), f"{experiment.name}: probes"):
        features = outputs[:, layer, [head.index for head in heads]].reshape(len(prompts), -1)
        for (variable, measure), is_right in zip(codes, _choices(features, list(codes.values()), folds), strict=True):
            hits[layer, stream, variable, measure] = is_right
    for layer, of_layer in enumerate(lens_hits.T):
        hits[layer, "residual", "answer", "logit_lens"] = of_layer

    trials = prompts.trials
    readouts = pd.DataFrame(list(hits), columns=["layer", "stream", "variable", "measure"])
    is_correct = np.stack(list(hits.values()), axis=1)
    return {
        "probes": summarise_by_rule(trials, readouts, {"accuracy": is_correct}),
        "probes_prompts": per_prompt(trials, readouts, {"correct": is_correct}),
    }


def _codes(experiment: Experiment, prompts: Dataset) -> dict[tuple[str, str], Codes]:
    """Give each variable's codes as they are, for the `probe`, and `shuffled`, with a random half exchanged.

    The rule's codes are ±1. The answer's are the two candidates' output embeddings, so that the probe is one linear
    map for all tokens.
    """
    unembedding = experiment.model.W_U.T

    def embeddings(ids: list[int]) -> stats.Array:
        return F.normalize(unembedding[ids].cpu().double(), dim=-1).numpy()

    rule = np.where(prompts.trials.rule == prompts[0].rule, 1.0, -1.0)[:, None]
    correct = embeddings([prompt.correct_id for prompt in prompts])
    wrong = embeddings([prompt.wrong_id for prompt in prompts])
    is_swapped = np.random.default_rng(experiment.options.seed).random((len(prompts), 1)) < 0.5
    codes = {}
    for variable, right, other in (("rule", rule, -rule), ("answer", correct, wrong)):
        codes[variable, "probe"] = (right, other)
        codes[variable, "shuffled"] = (np.where(is_swapped, other, right), np.where(is_swapped, right, other))
    return codes


def _choices(features: stats.Array, codes: Sequence[Codes], folds: Sequence[Mask]) -> list[Mask]:
    """Say for each pair of codes whether a probe, fitted on the other folds, puts each prompt nearer its right one.

    `features` are [prompt, feature]. The penalty is chosen by leaving out one training prompt at a time.
    """
    targets = [right for right, _ in codes]
    predictions = cross_validate(features, targets, np.arange(len(features)), folds)
    pairs = zip(predictions, codes, strict=True)
    return [(predicted * (right - other)).sum(1) > 0 for predicted, (right, other) in pairs]


def _mean_outputs(engine: Engine, prompts: Sequence[Prompt], positions: Positions) -> Tensor:
    """Average the heads' outputs over the positions, to [prompt, layer, head, width]."""
    return engine.outputs(prompts, positions, Z).mean(2)


def _logit_lens(engine: Engine, prompts: Sequence[Prompt]) -> Tensor:
    """Give the margin that the model would have if it stopped after each layer, [prompt, layer]."""
    model = engine.model
    sites = model.sites("hook_resid_post")
    answers = torch.tensor([(prompt.correct_id, prompt.wrong_id) for prompt in prompts], device=model.device)

    def reader(seen: Mapping[Site, Tensor], rows: Tensor) -> Tensor:
        residuals = torch.cat([seen[site][:, 0] for site in sites], dim=1)
        correct, wrong = answers[rows].T
        return model.read_margin(residuals, correct, wrong)

    return engine.read(prompts, sites, (-1,), reader)


def _causal_effects(experiment: Experiment, shots: int, n_pairs: int, positions: Positions) -> list[Tables]:
    """Give the tables of patching for each variable, but leave out a variable for which there are no pairs."""
    parts = []
    for variable, stage in _STAGES.items():
        try:
            pairs, patched_positions = pairs_to_patch(experiment, stage, shots, n_pairs, False, positions)
            parts.append(_patch_streams(experiment, pairs, patched_positions, variable))
        except NotApplicableError as error:
            experiment.note(f"the causal effect of the {variable} is left out. {error}")
    return parts


def _patch_streams(experiment: Experiment, pairs: Dataset, positions: Positions, variable: str) -> Tables:
    groups = _heads_by_stream(experiment)
    swept = sweep(experiment, pairs, [patch_of(heads, positions) for heads in groups.values()])
    streams = pd.DataFrame(list(groups), columns=["layer", "stream"])
    return effect_tables(experiment, "probes_causal", swept, positions, streams, variable=variable)


@chart("probes", "probes")
def draw_probes(tables: Mapping[str, pd.DataFrame], column: str = "accuracy") -> Figure:
    probes = tables["probes"].query("rule == 'all'")
    causal = tables.get("probes_causal")
    panels = []
    for model, of_model in probes.groupby("model", sort=False):
        for variable, rows in of_model.groupby("variable", sort=False):
            panels.append(_represented_panel(model, variable, rows, probes, column))
            if causal is not None:
                panels.append(_used_panel(model, variable, rows, probes, causal))
    source = "a stream's outputs" if has_streams(probes) else "the heads' outputs"
    n_pairs = "" if causal is None else f" ({counts(causal.n)} pairs)"
    caption = (
        f"Represented: a linear probe's cross-validated choice between two, from {source} in one layer (n = "
        f"{counts(probes.n)}); the logit lens reads the residual stream. Used: the effect of patching those outputs "
        f"together{n_pairs}. Bars are 95% intervals."
    )
    return Figure("Represented, or used?", caption, panels, 2)


def _represented_panel(model: str, variable: str, rows: pd.DataFrame, probes: pd.DataFrame, column: str) -> Plot:
    """Plot a column of one model and variable, which are the `rows`, on a scale that suits all the `probes`."""
    series = spread("shuffled labels", rows[rows.measure == "shuffled"], "layer", column)
    for stream, of_stream, colour, marker in by_stream(rows[rows.measure == "probe"], probes):
        series.append(curve(f"{stream}s", of_stream, "layer", column, colour, marker))
    lens = rows[rows.measure == "logit_lens"]
    if len(lens):
        series.append(curve("logit lens", lens, "layer", column, GREEN, "square"))
    lowest = min(0.33, probes.accuracy_low.min())
    return Plot(
        title=f"{model}\nis the {variable} represented?",
        x_label="layer",
        y_label=words(column),
        series=series,
        x_ticks=layer_ticks(rows),
        y_range=(lowest - 0.03, 1.03) if column == "accuracy" else None,
    )


def _used_panel(model: str, variable: str, rows: pd.DataFrame, probes: pd.DataFrame, causal: pd.DataFrame) -> Plot:
    """Plot the causal effects of one model and variable, over the same layers as the `rows` of its probes."""
    of_model = causal[causal.model == model]
    series = [
        curve(f"{stream}s", of_stream, "layer", "effect_normalised", colour, marker)
        for stream, of_stream, colour, marker in by_stream(of_model[of_model.variable == variable], probes)
    ]
    with_intervals = of_model.filter(like="effect_normalised")
    bottom = min(-0.05, with_intervals.min().min() - 0.05)
    top = max(1.05, with_intervals.max().max() + 0.05)
    return Plot(
        title=f"{model}\nis the {variable} used?" if series else f"{model}\n{variable}: too few pairs",
        x_label="layer",
        y_label="share of the full effect",
        series=series,
        x_ticks=layer_ticks(rows),
        y_range=(bottom, top),
    )
