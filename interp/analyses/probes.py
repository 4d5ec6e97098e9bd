"""Represented, or used? What a linear probe reads from each stream, beside the logit lens and the causal effect."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Unpack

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
from interp.arguments import CountOrZero, Shots
from interp.data.options import Shared
from interp.data.prompts import Positions, PositionsLike, Prompt, parse_positions
from interp.engine.core import Engine
from interp.engine.experiment import Experiment
from interp.engine.pairs import PairChoice, Patching, prepare_patching
from interp.engine.patching import patch_of
from interp.engine.sweep import effects_of, run_variants
from interp.engine.variants import Z
from interp.errors import InterpError, NotApplicableError
from interp.models import readout
from interp.models.heads import STREAMS, Head, all_heads
from interp.models.nn.sites import Site
from interp.results.declaration import Printed, analysis
from interp.results.effects import effect_keys, effect_tables
from interp.results.result import Result
from interp.results.session import Models, run_analysis
from interp.results.summaries import identify, per_prompt, summarise
from interp.results.tables import Tables, join_tables

FOLDS = 5
_PENALTIES = np.logspace(-1, 5, 7)
_STAGES = {"rule": "induction", "answer": "retrieval"}  # whose donors differ in just that


@analysis(
    keys={"probes": "rule layer stream variable measure", "probes_prompts": "trial layer stream variable measure"}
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
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        shots: How many solved examples come before the query.
        prompts: How many for each rule, for the probes and the logit lens.
        pairs: How many pairs of prompts for the causal effects. 0 leaves those out.
        positions: Where a stream's outputs are read and averaged, and where they are patched. See `interp.mediate`.
        **options: The options of every analysis.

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
        test, where = sampler.prompts(prompts), parse_positions(positions)
        if where not in (("final",), (-1,)):
            sampler.require_aligned(test)
        parts = [_probes(experiment, test, where)]
        for variable, stage in _STAGES.items() if pairs else ():
            try:
                patching = prepare_patching(experiment, PairChoice(stage, shots, pairs, False), where)
                parts.append(_causal(experiment, patching, variable))
            except NotApplicableError as error:
                experiment.note(f"the causal effect of the {variable} is left out. {error}")
        return join_tables(parts)

    arguments = {"shots": shots, "prompts": prompts, "pairs": pairs, "positions": positions}
    return run_analysis("probe", model, arguments, options, analyse)


def _groups(experiment: Experiment) -> dict[tuple[int, str], tuple[Head, ...]]:
    cfg = experiment.model.cfg
    groups = {
        (layer, stream): tuple(head for head in all_heads(cfg) if (head.layer, head.stream(cfg)) == (layer, stream))
        for layer in range(cfg.n_layers)
        for stream in STREAMS
    }
    return {key: heads for key, heads in groups.items() if heads}


def _probes(experiment: Experiment, prompts: list[Prompt], positions: Positions) -> Tables:
    outputs = experiment.rows(partial(_mean_outputs, positions=positions), prompts, "head outputs").double().numpy()
    lens = experiment.rows(_logit_lens, prompts, "logit lens").numpy() > 0
    trials, rng = identify(prompts), np.random.default_rng(experiment.options.seed)
    sets, unembedding = trials["set"].to_numpy(), experiment.model.unembed.weight.detach()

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
        "probes": summarise(trials, described, {"accuracy": matrix}),
        "probes_prompts": per_prompt(trials, described, {"correct": matrix}),
    }


def _cross_validate(features: stats.Array, right: stats.Array, other: stats.Array, sets: stats.Array) -> stats.Array:
    """Whether a ridge regression, fitted on other token sets, puts each prompt nearer its right code than the other."""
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
        return readout.margin(model, torch.cat([seen[site][:, 0] for site in sites], dim=1), *answers[rows].T)

    return engine.read(prompts, sites, (-1,), reader)


def _causal(experiment: Experiment, patching: Patching, variable: str) -> Tables:
    groups = _groups(experiment)
    values = run_variants(
        experiment, patching.pairs, [patch_of(heads, patching.positions) for heads in groups.values()]
    )
    streams = pd.DataFrame(list(groups), columns=["layer", "stream"])
    return effect_tables(experiment, patching, "probes_causal", streams, effects_of(values), variable=variable)
