"""Studies in which a claim is false, put together from the real effects of the two early bundled models.

Each claim lies exactly on its boundary, where a rule is easiest to fool, and keeps the skew of what was measured.
"""

import numpy as np
import pandas as pd
from simulated import PAIRS, TRIALS, N, intervention, judged_on_5, measured

import interp
from interp.edits import At, Mean, Scale
from interp.engine.controls import output_norms
from interp.engine.experiment import Experiment
from interp.engine.scoring import predictions
from interp.engine.sweep import sweep
from interp.models.heads import all_heads
from interp.studies.identity_rules import claims
from interp.studies.identity_rules.behaviour import describe_outcomes
from interp.studies.identity_rules.plan import Plan
from interp.studies.identity_rules.specialisation import held_out_pairs, measure_stage

_MODELS = "transformer-abstract-early", "dat-abstract-early"


def real_worlds(clusters):
    """Give worlds in the form of `simulated.CASES`. `clusters` is the size of the pools."""
    experiments = [Experiment.alone(interp.load(name, device="cpu")) for name in _MODELS]
    trials = [_routing_trials(experiment, clusters) for experiment in experiments]
    plan = Plan(models=_MODELS, shots=4, prompts=clusters, pairs=16, controls=0, unfiltered=True)
    stages = [_abstraction(experiment, plan) for experiment in experiments]
    swapped = "each prompt's two outcomes are dealt to the models at random"
    dealt = "the heads are drawn at random, with their real effects"
    return {
        (1, False, swapped): lambda rng: claims.accuracy_gap("", *_dealt(rng, trials)),
        (1, False, "each real draw of similar items is dealt to the models at random"): _dealt_draws(clusters // 5),
        (2, False, "the two models' real effects, scaled to one share"): _equally_specialised(stages),
        (3, False, swapped): lambda rng: claims.more_wrong_copies("", *_dealt(rng, trials)),
        (4, False, "real routing, moved so that it is positive in just 10% of the errors"): _seldom_right(trials[0]),
        (5, False, "real contributions, scaled to just 10% under ABA"): _just_little(trials[1]),
        (6, False, dealt): _any_heads(experiments[0], clusters, "mean"),
        (7, False, dealt): _any_heads(experiments[0], clusters, "scale"),
    }


def _routing_trials(experiment, clusters):
    return interp.route(experiment.model, prompts=clusters, progress=False).tables["routing_trials"]


def _abstraction(experiment, plan):
    pairs = held_out_pairs(experiment, "abstraction", plan)
    return measure_stage(experiment, "abstraction", plan, pairs)


def _rows(rng, n_rows, count=N):
    """Draw the row numbers of whole clusters, with replacement. A cluster is two neighbouring rows."""
    first_rows = 2 * rng.integers(n_rows // 2, size=count // 2)
    return (first_rows[:, None] + [0, 1]).ravel()


def _as_study(trials, rows):
    return trials.iloc[rows].reset_index(drop=True).assign(**TRIALS)


def _drawn(rng, trials):
    return _as_study(trials, _rows(rng, len(trials)))


def _dealt(rng, trials):
    """Draw a study from two models' trials, and swap the models in half of its clusters."""
    n_rows = len(trials[0])
    rows = _rows(rng, n_rows)
    is_swapped = np.repeat(rng.random(N // 2) < 0.5, 2)
    both = pd.concat(trials)
    return [_as_study(both, np.where(from_second, rows + n_rows, rows)) for from_second in (is_swapped, ~is_swapped)]


def _dealt_draws(draws, prompts_a_draw=10):
    """Give a world made of the two trained models' outcomes with similar items.

    The real lead of one model differs much from one draw to the next.
    """
    outcomes = []
    for name in ("transformer-abstract", "dat-abstract"):
        experiment = Experiment.alone(interp.load(name, device="cpu")).with_similar_items(0.7, draws)
        prompts = experiment.dataset(4, draws * prompts_a_draw)
        outcomes.append(describe_outcomes(prompts, experiment.rows(predictions, prompts, "predictions")))
    by_draw = [[rows for _, rows in table.groupby("set")] for table in outcomes]

    def dealt(drawn, models):
        parts = []
        for cluster, (draw, model) in enumerate(zip(drawn, models, strict=True)):
            parts.append(by_draw[model][draw].assign(set=cluster))
        return pd.concat(parts)

    def world(rng):
        drawn = rng.integers(draws, size=20)
        swapped = rng.integers(2, size=20)
        return claims.accuracy_gap("", dealt(drawn, swapped), dealt(drawn, 1 - swapped))

    return world


def _equally_specialised(stages):
    effects = [(stage.patched.effect / stage.share("effect").value / 2).to_numpy() for stage in stages]
    swings = [stage.patched.swing.to_numpy() for stage in stages]

    def world(rng):
        rows = _rows(rng, len(effects[0]), PAIRS)
        both = [measured(effect[rows], swing[rows]) for effect, swing in zip(effects, swings, strict=True)]
        return claims.more_specialised("", "abstraction", *both)

    return world


def _seldom_right(trials):
    erred = trials.outcome != "correct"
    routing = trials.weighted_routing
    moved = routing.mask(erred, routing - routing[erred].quantile(0.9))
    trials = trials.assign(weighted_routing=moved, outcome=np.where(erred, "wrong_copy", "correct"))
    return lambda rng: claims.attends_right_predicts_wrong("", _drawn(rng, trials))


def _just_little(trials):
    totals = trials.groupby("rule")[["from_relational", "margin"]].transform("sum")
    shares = np.where(trials.rule == "ABA", 0.1, 0.02) * totals.margin / totals.from_relational
    trials = trials.assign(from_relational=trials.from_relational * shares)
    return lambda rng: claims.little_direct_contribution("", *judged_on_5(_drawn(rng, trials)))


def _any_heads(experiment, clusters, mode):
    cfg = experiment.model.cfg
    prompts = experiment.dataset(4, clusters)
    places = [At("z", *head, "final") for head in all_heads(cfg)]
    swept = sweep(experiment, prompts, [Mean(at) if mode == "mean" else Scale(at, 2) for at in places])
    norm_by_head = output_norms(experiment, prompts, ("final",), centred=mode == "mean")
    norms = np.array(list(norm_by_head.values()))
    last_heads = [head for head in all_heads(cfg) if head.layer == cfg.n_layers - 1]

    def world(rng):
        rows = _rows(rng, len(prompts))
        target = tuple(last_heads[index] for index in rng.choice(len(last_heads), 5, replace=False))
        tables = intervention(cfg, target, swept.baseline[rows], swept.effects[rows] / norms, norms, mode)
        if mode == "mean":
            return claims.ablation_hurts("", *tables)
        return claims.amplification_helps("", *tables, 2.0)

    return world
