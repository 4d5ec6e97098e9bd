"""Made-up studies of the default size, in which each claim is known to be false or true."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from interp import Head
from interp.analyses.routing import copying_strength
from interp.engine.controls import equalising_shares, matched_controls
from interp.models.config import ModelConfig
from interp.models.heads import all_heads, format_heads
from interp.results.summaries import heads_of
from interp.studies.identity_rules import claims
from interp.studies.identity_rules.evidence import peers_of
from interp.studies.identity_rules.specialisation import StageMeasures
from interp.studies.identity_rules.verdicts import judge

N = 400  # prompts
PAIRS = 200
CONTROLS = 39
TRIALS = pd.DataFrame({"trial": range(N), "set": np.arange(N) // 2, "rule": ["ABA", "ABB"] * (N // 2)})
_GPT2 = ModelConfig(d_vocab=2, d_model=12, d_mlp=1, n_layers=12, n_ctx=1, sensory={"n_heads": 12})
_TARGET = (Head(8, 1), Head(9, 2), Head(9, 6), Head(10, 0), Head(10, 3))


def verdict(finding):
    return judge([finding])["verdicts"].verdict.item()


def noise(rng, rows=N):
    """Draw standard normal noise, with the two prompts of a token set correlated at 0.5."""
    of_set = rng.normal(size=rows // 2).repeat(2)
    of_prompt = rng.normal(size=rows)
    return (of_set + of_prompt) / np.sqrt(2)


def behaviours(rng, *models, forced=(0, 0)):
    """Yield trials for each model, which is a pair: its error rate, and the share of its errors that are wrong copies.

    Hard prompts are hard for all models.
    `forced` is added to each model's margin alone, which moves its forced choice and not its accuracy.
    """
    shared = noise(rng)
    for (errors, copies), shift in zip(models, forced, strict=True):
        margin = (shared + noise(rng)) / np.sqrt(2) - norm.ppf(errors)
        kind_of_error = np.where(rng.random(N) < copies, "wrong_copy", "other")
        outcome = np.where(margin > 0, "correct", kind_of_error)
        yield TRIALS.assign(outcome=outcome, margin=margin + shift)


def over_draws(rng, errors, draws):
    """Yield trials for two models that have these error rates over all draws of similar items.

    Each draw suits one model, and not the other.
    With one draw, the prompts are taken for the clusters, which is the mistake that many draws mend.
    """
    draw_of_prompt = TRIALS["set"].to_numpy() % draws
    trials = TRIALS if draws == 1 else TRIALS.assign(set=draw_of_prompt)
    for rate in errors:
        ease_of_draw = rng.normal(size=draws)
        margin = (ease_of_draw[draw_of_prompt] + 3 * noise(rng)) / np.sqrt(10) - norm.ppf(rate)
        yield trials.assign(outcome=np.where(margin > 0, "correct", "wrong_copy"), margin=margin)


def measured(effect, swing):
    rows = TRIALS[: len(effect)].assign(effect=effect, of_layer=effect, swing=swing, heads="", layer=0)
    return StageMeasures(rows, None)


def joint(rng, *shares, spread=0.2):
    for share in shares:
        swing = 10 + 2 * noise(rng, PAIRS)
        effect = swing * (share + spread * noise(rng, PAIRS))
        yield measured(effect, swing)


def routed(rng, lost=0.0, uneven=0.0, aim=0.03):
    """Make up the trials of 24 heads, some of which suppress what they see.

    The margin is the sum of the heads' routing, each times its strength.
    In the share `lost` of the prompts, something else then overturns the answer. With `uneven`, a head's strength
    differs from prompt to prompt by that much of itself. `aim` is a head's typical routing.
    """
    strengths = rng.normal(1, 1, 24)
    typical = aim * rng.normal(1, 1, 24)
    discovery, routing = rng.normal(typical, 0.15, (2, N, 24))
    sent = discovery * strengths * rng.normal(1, uneven, discovery.shape)
    contributions = routing * strengths * rng.normal(1, uneven, routing.shape)
    margin = np.where(rng.random(N) < lost, -1, contributions.sum(1))
    best_aimed = np.argsort(-typical)[:3]
    return TRIALS.assign(
        outcome=np.where(margin > 0, "correct", "wrong_copy"),
        weighted_routing=routing @ copying_strength(discovery, sent),
        summed_routing=routing[:, best_aimed].sum(1),
    )


def intervened(mode, scale, **margins):
    """Make rows of `interventions_prompts`.

    No third token competes, so an answer is correct if its margin is positive.
    """
    parts = [
        TRIALS.assign(
            condition=name,
            mode="none" if name == "baseline" else mode,
            scale=1 if name == "baseline" else scale,
            margin=margin,
            correct=np.asarray(margin) > 0,
        )
        for name, margin in margins.items()
    ]
    return pd.concat(parts, ignore_index=True)


def relational(rng, share, mean_margin=2.0, bias=0.0, opposed=0.0):
    """Make up a study in which the relational heads give `share` of the margin.

    They give `opposed` more under ABA, and as much less under ABB.
    A bias to the last item moves some of the margin from ABA to ABB.
    """
    is_abb = (TRIALS.rule == "ABB").to_numpy()
    share = share + np.where(is_abb, -opposed, opposed)
    from_relational = mean_margin * share + 0.5 * noise(rng)
    from_the_rest = mean_margin * (1 - share) + 0.5 * noise(rng)
    margin = from_relational + from_the_rest + np.where(is_abb, bias, -bias)
    return judged_on_5(TRIALS.assign(margin=margin, from_relational=from_relational))


def judged_on_5(trials):
    ablated = intervened("mean", np.nan, baseline=trials.margin, target=trials.margin - trials.from_relational)
    return trials, ablated


def head_sets(rng, mode, typical, lead, controls=CONTROLS, inert=False, skewed=False, by_norm=False):
    """Make up the tables of an intervention on five of GPT-2's heads, and on real matched sets, which share heads.

    At one size of change, every head moves the margin by `typical`: give or take 0.1 or, if `skewed`, times a lognormal
    number. The target's heads each move it by `lead` more, or not at all if they are `inert`. With `by_norm`, their
    outputs are twice as long as the others', and damage goes by that length.
    """
    heads = all_heads(_GPT2)
    is_target = np.array([head in _TARGET for head in heads])
    means = typical * rng.lognormal(0, 1.5, len(heads)) if skewed else rng.normal(typical, 0.1, len(heads))
    if inert:
        means[is_target] = 0
    else:
        means[is_target] += lead
    effects = means + 0.09 * rng.normal(size=(N, len(heads)))
    norms = rng.lognormal(0, 0.1, len(heads))
    if by_norm:
        norms[is_target] *= 2
    baseline = 1 + 2 * noise(rng)
    return intervention(_GPT2, _TARGET, baseline, effects, norms, mode, controls)


def intervention(cfg, target, baseline, effects, norms, mode, controls=CONTROLS):
    """Make an intervention's tables: by prompt, by set of heads, and by single head.

    `effects` [prompt, head] are for a change of unit length, and they add. `baseline` is [prompt], and `norms` [head].
    """
    heads = all_heads(cfg)
    scale = 2.0 if mode == "scale" else np.nan
    norm_of = dict(zip(heads, norms, strict=True))
    effect_of = dict(zip(heads, effects.T, strict=True))

    def changes(edited_heads, shares):
        return [share * norm_of[head] * effect_of[head] for head, share in zip(edited_heads, shares, strict=True)]

    def margin(head_set):
        shares = equalising_shares(head_set, target, norm_of)
        return baseline + sum(changes(head_set, shares))

    control_sets = [control.heads for control in matched_controls(target, norm_of, cfg, controls)]
    sets = [target, *control_sets]
    margins = np.array([margin(head_set) for head_set in sets])  # [set, prompt]

    rows = intervened(mode, scale, baseline=baseline, target=margins[0])
    target_rows = rows[rows.condition == "target"]
    control_rows = pd.concat([target_rows] * len(control_sets))
    control_rows = control_rows.assign(condition="control", margin=margins[1:].ravel())
    by_prompt = pd.concat([rows, control_rows], ignore_index=True)

    by_set = pd.DataFrame({"heads": map(format_heads, sets), "margin": margins.mean(1)})
    by_set = by_set.assign(rule="all", mode=mode, scale=scale, forced_choice=(margins > 0).mean(1))

    peers = peers_of(cfg, target, norm_of)
    alone = np.array(changes(heads_of(peers), peers.share))  # [peer, prompt]
    gains = (baseline + alone > 0).mean(1) - (baseline > 0).mean()
    by_head = peers.assign(mode=mode, scale=scale, margin_change=alone.mean(1), forced_choice_change=gains)
    return by_prompt, by_set, by_head


def overtaken(rng, fall):
    """Amplifying the chosen heads raises the margin, but a third token then wins so often that accuracy falls."""
    rows, summary, peers = head_sets(rng, "scale", 0, 0.3)
    is_target = rows.condition == "target"
    intact_accuracy = (rows.margin[rows.condition == "baseline"] > 0).mean()
    forced_choice = (rows.margin[is_target] > 0).mean()
    share_kept = (intact_accuracy - fall) / forced_choice
    is_overtaken = is_target & (rng.random(len(rows)) > share_kept)
    return rows.assign(correct=rows.correct & ~is_overtaken), summary, peers


def _claim_1(*models, **options):
    return lambda rng: claims.accuracy_gap("", *behaviours(rng, *models, **options))


def judged_over_draws(claim, errors, draws):
    return lambda rng: claim("", *over_draws(rng, errors, draws))


def _claim_2(*shares, **options):
    return lambda rng: claims.more_specialised("", "induction", *joint(rng, *shares, **options))


def _claim_3(*models):
    return lambda rng: claims.more_wrong_copies("", *behaviours(rng, *models))


def _claim_4(**options):
    return lambda rng: claims.attends_right_predicts_wrong("", routed(rng, **options))


def _claim_5(*arguments, **options):
    return lambda rng: claims.little_direct_contribution("", *relational(rng, *arguments, **options))


def _claim_6(*arguments, **options):
    return lambda rng: claims.ablation_hurts("", *head_sets(rng, "mean", *arguments, **options))


def _claim_7(*arguments, **options):
    return lambda rng: claims.amplification_helps("", *head_sets(rng, "scale", *arguments, **options), 2.0)


def _claim_7_overtaken(fall):
    return lambda rng: claims.amplification_helps("", *overtaken(rng, fall), 2.0)


_LEVEL = "the models are level over the draws of similar items, though each draw favours one"
# By claim, whether it is true, and what the made-up models are like.
CASES = {
    (1, False, "both are 70% accurate"): _claim_1((0.3, 0.5), (0.3, 0.5)),
    (1, False, "both are 99% accurate"): _claim_1((0.01, 0.5), (0.01, 0.5)),
    (1, False, _LEVEL): judged_over_draws(claims.accuracy_gap, (0.35, 0.35), 20),
    (1, True, "85% against 55%, over draws"): judged_over_draws(claims.accuracy_gap, (0.15, 0.45), 20),
    (1, True, "80% against 65%"): _claim_1((0.2, 0.5), (0.35, 0.5)),
    (1, True, "the same, and the DAT has the higher forced choice"): _claim_1((0.2, 0.5), (0.35, 0.5), forced=(0, 1)),
    (2, False, "both carry 0.5"): _claim_2(0.5, 0.5),
    (2, False, "neither has the stage: 0.02 against 0.00"): _claim_2(0.0, 0.02, spread=0.01),
    (2, True, "0.7 against 0.4"): _claim_2(0.4, 0.7),
    (3, False, "10% wrong copies each, among 12% and 40% errors"): _claim_3((0.12, 10 / 12), (0.4, 0.25)),
    (3, False, _LEVEL): judged_over_draws(claims.more_wrong_copies, (0.35, 0.35), 20),
    (3, True, "80 errors against 10, half of them wrong copies"): _claim_3((0.025, 0.5), (0.2, 0.5)),
    (4, False, "every error is looking in the wrong place"): _claim_4(),
    (4, False, "the same, and copying varies by 10% among prompts"): _claim_4(uneven=0.1),
    (4, False, "attention is blind to the answer, and 30% are overturned"): _claim_4(lost=0.3, aim=0),
    (4, True, "15% of answers are overturned after attention"): _claim_4(lost=0.15),
    (5, False, "they give all of the margin, under a strong bias"): _claim_5(1.0, mean_margin=0.3, bias=8),
    (5, False, "the model is at chance, under a strong bias"): _claim_5(1.0, mean_margin=0, bias=8),
    (5, False, "they give just 10%"): _claim_5(0.1),
    (5, False, "they give +100% under ABA and −100% under ABB"): _claim_5(0, opposed=1),
    (5, True, "they give 2%"): _claim_5(0.02),
    (6, False, "ablating any head hurts alike"): _claim_6(-0.1, 0),
    (6, False, "the same, with 6 control sets"): _claim_6(-0.1, 0, controls=6),
    (6, False, "damage goes by norm, and the chosen heads' is double"): _claim_6(-0.2, 0, by_norm=True),
    (6, False, "heads are exchangeable, with lognormal effects"): _claim_6(-0.1, 0, skewed=True),
    (6, True, "the chosen heads hurt by 3 standard deviations more"): _claim_6(-0.1, -0.3),
    (7, False, "amplifying any head helps alike"): _claim_7(0.05, 0),
    (7, False, "the chosen heads do nothing, and any other hurts"): _claim_7(-0.3, 0, inert=True),
    (7, False, "help goes by norm, and the chosen heads' is double"): _claim_7(0.2, 0, by_norm=True),
    (7, False, "heads are exchangeable, with lognormal effects"): _claim_7(0.05, 0, skewed=True),
    (7, False, "forced choice rises, and accuracy falls by 0.05"): _claim_7_overtaken(0.05),
    (7, False, "forced choice rises, and accuracy stays as it is"): _claim_7_overtaken(0),
    (7, True, "the chosen heads help by 3 standard deviations more"): _claim_7(0, 0.3),
}


def support_rate(world, repeats):
    """Give the share of a world's studies that support its claim.

    Each study is judged alone, with no other test for Holm's correction to count.
    """
    findings = (world(np.random.default_rng(seed)) for seed in range(repeats))
    return np.mean([verdict(finding) == "supported" for finding in findings])
