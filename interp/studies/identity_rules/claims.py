"""The statistics behind each of the seven claims, from the analyses' tables alone."""

import pandas as pd

from interp import stats
from interp.plots.wording import number
from interp.studies.identity_rules import head_sets
from interp.studies.identity_rules.routing import attends_right
from interp.studies.identity_rules.specialisation import StageMeasures
from interp.studies.identity_rules.verdicts import (
    FEWEST_ERRORS,
    FLOOR,
    LITTLE,
    SMALLEST_STAGE,
    Finding,
    Threshold,
    any_of,
)

_POSITIVE = Threshold(above=0)
_NEGATIVE = Threshold(below=0)


def accuracy_gap(name: str, baseline: pd.DataFrame, dat: pd.DataFrame) -> Finding:
    """Test claim 1, that the baseline is more accurate, on each model's rows of `behaviour_prompts`."""
    if all((rows.outcome == "correct").all() for rows in (baseline, dat)):
        return Finding(1, name, "Both models get every prompt right, so neither can be ahead.")
    gap = _outcome_rate(baseline, "correct") - _outcome_rate(dat, "correct")
    forced_choice_gap = _forced_choice(baseline) - _forced_choice(dat)
    judged = "accuracy, baseline − DAT"
    statistics = {judged: gap, "forced choice, baseline − DAT": forced_choice_gap}
    return Finding(1, name, statistics=statistics, needs={judged: _POSITIVE}, p_against=gap.p_below(0))


def _outcome_rate(prompts: pd.DataFrame, outcome: str) -> stats.Estimate:
    return stats.proportion(prompts.outcome == outcome, prompts["set"])


def _forced_choice(prompts: pd.DataFrame) -> stats.Estimate:
    return stats.proportion(prompts.margin > 0, prompts["set"])


def more_specialised(name: str, stage: str, baseline: StageMeasures, dat: StageMeasures) -> Finding:
    """Test claim 2 for one stage. Only specialisation is judged, and the stage's strength is reported beside it."""
    baseline_share = baseline.share("effect")
    dat_share = dat.share("effect")
    gap = dat_share - baseline_share
    if pd.isna(gap.value):
        note = "A model's full effect is not clearly above zero, so effects cannot be compared."
        return Finding(2, name, note, stage)
    if max(dat_share.value, baseline_share.value) < SMALLEST_STAGE:
        shares = f"{dat_share.value:z.2f} of the full effect in the DAT and {baseline_share.value:z.2f} in the baseline"
        note = f"Neither model shows this stage: the top heads carry {shares}, where {SMALLEST_STAGE} is needed."
        return Finding(2, name, note, stage)

    judged = "specialisation, DAT − baseline"
    statistics = {judged: gap} | _stage_statistics("DAT", dat) | _stage_statistics("baseline", baseline)
    in_dat = dat.patched.iloc[0]
    in_baseline = baseline.patched.iloc[0]
    note = (
        f"The strongest tenth of the heads: {head_sets.spaced(in_dat.heads)} of the DAT, and "
        f"{head_sets.spaced(in_baseline.heads)} of the baseline. "
        f"The stage's layer: {in_dat.layer} and {in_baseline.layer}. On {len(dat.patched)} held-out prompts."
    )
    return Finding(2, name, note, stage, statistics, needs={judged: _POSITIVE}, p_against=gap.p_below(0))


def _stage_statistics(model: str, measures: StageMeasures) -> dict[str, stats.Estimate]:
    statistics = {
        f"specialisation, {model}": measures.share("effect"),
        f"share of the whole layer, {model}": measures.share("of_layer"),
    }
    if d_prime := measures.d_prime:
        statistics[f"d′, {model}"] = d_prime
        statistics[f"share of one direction, {model}"] = measures.share("of_direction")
    return statistics


def more_wrong_copies(name: str, baseline: pd.DataFrame, dat: pd.DataFrame) -> Finding:
    """Test claim 3, that the DAT makes more wrong copies, on each model's rows of `behaviour_prompts`."""
    baseline_errors = baseline[baseline.outcome != "correct"]
    dat_errors = dat[dat.outcome != "correct"]
    counts = f"Errors: {len(baseline_errors)} by the baseline and {len(dat_errors)} by the DAT"
    if max(len(baseline_errors), len(dat_errors)) < FEWEST_ERRORS:
        return Finding(3, name, f"{counts}; at least {FEWEST_ERRORS} are needed.")

    judged = "wrong-copy rate, DAT − baseline"
    gap = _wrong_copy_gap(baseline, dat)
    statistics = {judged: gap}
    if len(baseline_errors) and len(dat_errors):
        statistics["among errors, DAT − baseline"] = _wrong_copy_gap(baseline_errors, dat_errors)
    return Finding(3, name, f"{counts}.", statistics=statistics, needs={judged: _POSITIVE}, p_against=gap.p_below(0))


def _wrong_copy_gap(baseline: pd.DataFrame, dat: pd.DataFrame) -> stats.Estimate:
    return _outcome_rate(dat, "wrong_copy") - _outcome_rate(baseline, "wrong_copy")


def attends_right_predicts_wrong(name: str, trials: pd.DataFrame) -> Finding:
    """Test claim 4, that a model can attend to the right item and still answer wrongly, on `routing_trials`."""
    in_errors = attends_right(trials, "wrong_copy", "weighted_routing")
    if in_errors.trials < FEWEST_ERRORS:
        return Finding(4, name, f"Too few wrong-copy errors: {in_errors.trials}, where {FEWEST_ERRORS} are needed.")
    if not stats.mean(trials.weighted_routing, trials["set"]).is_above_zero:
        # Attention that is blind to the answer favours the correct item in half of the errors, by chance.
        return Finding(4, name, "Its weighted routing is not clearly above zero, so it does not seek the correct item.")
    judged = "wrong copies with positive weighted routing"
    shares = {
        judged: in_errors,
        "correct answers with it": attends_right(trials, "correct", "weighted_routing"),
        "wrong copies, by the positive-routing heads alone": attends_right(trials, "wrong_copy", "summed_routing"),
    }
    return Finding(
        4,
        name,
        f"{in_errors.trials} wrong-copy errors.",
        statistics={label: share for label, share in shares.items() if share.trials},
        needs={judged: Threshold(above=FLOOR)},
        p_against=in_errors.p_below(FLOOR),
    )


def little_direct_contribution(name: str, trials: pd.DataFrame, ablated: pd.DataFrame) -> Finding:
    """Test claim 5, that relational heads add little to the margin directly.

    `trials` is the model's `routing_trials`, and `ablated` is the `interventions_prompts` of its relational stream.
    """
    if ablated.empty:
        return Finding(5, name, "It has no relational heads.", applies=False)
    margin = stats.mean(trials.margin, trials["set"])
    if not margin.is_above_zero:
        note = f"The mean margin, {margin.value:z.2f}, is not clearly above zero, so it has no shares."
        return Finding(5, name, note)

    by_stream = {}
    for stream in ("relational", "sensory"):
        if f"from_{stream}" in trials and trials[f"from_{stream}"].notna().all():
            by_stream[f"{stream} heads' share of the margin"] = _share_of_margin(trials, stream)
    headline = next(iter(by_stream))
    judged = {headline: by_stream[headline]}
    # Opposite contributions under the two rules would cancel in the pooled share.
    for rule, of_rule in trials.groupby("rule", observed=True):
        judged[f"relational heads' share under {rule}"] = _share_of_margin(of_rule, "relational")

    margins = head_sets.by_prompt(ablated, ablated.margin, "mean")
    total_effect = stats.ratio(margins.target - margins.baseline, margins.baseline, margins["set"])
    statistics = judged | by_stream
    statistics["change in it, as a share, when relational heads are ablated at every token"] = total_effect
    p_outside = [min(share.p_below(-LITTLE), share.p_above(LITTLE)) for share in judged.values()]
    return Finding(
        5,
        name,
        f"The mean margin is {number(margin.value)}.",
        statistics=statistics,
        needs=dict.fromkeys(judged, Threshold(-LITTLE, LITTLE)),
        p_against=any_of(*p_outside),
    )


def _share_of_margin(trials: pd.DataFrame, stream: str) -> stats.Estimate:
    return stats.ratio(trials[f"from_{stream}"], trials.margin, trials["set"])


def ablation_hurts(name: str, rows: pd.DataFrame, summary: pd.DataFrame, peers: pd.DataFrame) -> Finding:
    """Test claim 6, that ablating the positive-routing heads lowers the margin.

    The three tables are those heads' `interventions_prompts`, `interventions` and `peers`.
    """
    if obstacle := head_sets.why_untestable(rows):
        return Finding(6, name, obstacle)
    margins = head_sets.by_prompt(rows, rows.margin, "mean")
    change = _margin_change(margins, "baseline")
    judged = {"margin, ablated − intact": change, "margin, ablated − controls": _margin_change(margins, "control")}
    changes_by_rule = {rule: _margin_change(of_rule, "baseline") for rule, of_rule in margins.groupby("rule")}

    sets = head_sets.target_and_controls(summary, "mean")
    peers = peers[head_sets.is_under(peers, "mean")]
    note, unmet = head_sets.rank_among_controls(sets.heads, -sets.margin, peers, -peers.margin_change)
    helped = [rule for rule, estimate in changes_by_rule.items() if _is_clear_rise(estimate)]
    if helped:
        note += f" Ablation helps {' and '.join(helped)}, so these heads also carry a bias between the rules."
    return Finding(
        6,
        name,
        note,
        statistics=judged | {f"{rule}, ablated − intact": estimate for rule, estimate in changes_by_rule.items()},
        needs=dict.fromkeys(judged, _NEGATIVE),
        p_against=change.p_above(0),
        unmet=unmet,
        undecidable=head_sets.too_few_controls(len(sets) - 1),
    )


def _margin_change(margins: pd.DataFrame, compared_with: str) -> stats.Estimate:
    return stats.mean(margins.target - margins[compared_with], margins["set"])


def amplification_helps(
    name: str, rows: pd.DataFrame, summary: pd.DataFrame, peers: pd.DataFrame, scale: float | None
) -> Finding:
    """Test claim 7, that amplifying the positive-routing heads helps more than amplifying their controls.

    The tables are the same as for claim 6. `scale` is the one that was chosen on the discovery prompts.
    """
    if obstacle := head_sets.why_untestable(rows):
        return Finding(7, name, obstacle)
    if scale is None:
        return Finding(7, name, "The study has no scale above 1.")
    forced_choice = head_sets.by_prompt(rows, rows.margin > 0, "scale", scale)
    errors = int((forced_choice.baseline == 0).sum())
    if errors < FEWEST_ERRORS:
        return Finding(7, name, f"Too few forced-choice errors to repair: {errors}, where {FEWEST_ERRORS} are needed.")

    beyond_controls = _gain(forced_choice, "control")
    accuracy_gain = _gain(head_sets.by_prompt(rows, rows.correct, "scale", scale), "baseline")
    judged = {
        "forced choice, amplified − controls": beyond_controls,
        # A lead over the controls is no help if it only shows that amplifying them does harm.
        "forced choice, amplified − intact": _gain(forced_choice, "baseline"),
        # Neither is a lead over the wrong answer, if some third token overtakes both.
        "accuracy, amplified − intact": accuracy_gain,
    }
    gains_by_rule = {rule: _gain(of_rule, "baseline") for rule, of_rule in forced_choice.groupby("rule")}

    sets = head_sets.target_and_controls(summary, "scale", scale)
    peers = peers[head_sets.is_under(peers, "scale", scale)]
    note, unmet = head_sets.rank_among_controls(sets.heads, sets.forced_choice, peers, peers.forced_choice_change)
    harmed = [rule for rule, gain in gains_by_rule.items() if _is_clear_fall(gain)]
    if harmed:
        unmet = f"It harms {' and '.join(harmed)}."
        note += f" {unmet}"
    if _is_clear_fall(accuracy_gain):
        note += " Accuracy falls."
    p_harm = [gain.p_below(0) for gain in (beyond_controls, accuracy_gain, *gains_by_rule.values())]
    return Finding(
        7,
        name,
        f"Scale {scale:g}. {note}",
        statistics=judged | {f"{rule}, amplified − intact": gain for rule, gain in gains_by_rule.items()},
        needs=dict.fromkeys(judged, _POSITIVE),
        p_against=any_of(*p_harm),
        unmet=unmet,
        undecidable=head_sets.too_few_controls(len(sets) - 1),
    )


def _gain(hits: pd.DataFrame, compared_with: str) -> stats.Estimate:
    return stats.proportion(hits.target, hits["set"]) - stats.proportion(hits[compared_with], hits["set"])


def _is_clear_rise(change: stats.Estimate) -> bool:
    low, _ = change.interval()
    return low > 0


def _is_clear_fall(change: stats.Estimate) -> bool:
    _, high = change.interval()
    return high < 0
