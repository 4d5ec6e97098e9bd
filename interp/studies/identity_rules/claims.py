"""The statistics behind each of the seven claims, from the analyses' tables alone."""

import numpy as np
import pandas as pd

from interp import stats
from interp.data.prompts import POOLED
from interp.plots.wording import number
from interp.studies.identity_rules.routing import attends_right
from interp.studies.identity_rules.specialisation import StageMeasures
from interp.studies.identity_rules.verdicts import (
    FEWEST_CONTROLS,
    FEWEST_ERRORS,
    FLOOR,
    LITTLE,
    SMALLEST_STAGE,
    Finding,
    Threshold,
    any_of,
)

_POSITIVE, _NEGATIVE = Threshold(above=0), Threshold(below=0)
_NO_HEADS = "No head both routes significantly above zero and copies what it attends to."


def accuracy_gap(name: str, baseline: pd.DataFrame, dat: pd.DataFrame) -> Finding:
    """Claim 1, from each model's rows of `behaviour_prompts`."""
    if all((rows.outcome == "correct").all() for rows in (baseline, dat)):
        return Finding(1, name, "Both models get every prompt right, so neither can be ahead.")
    top, forced = (
        stats.proportion(hit(baseline), baseline["set"]) - stats.proportion(hit(dat), dat["set"])
        for hit in (lambda rows: rows.outcome == "correct", lambda rows: rows.margin > 0)
    )
    judged = "accuracy, baseline − DAT"
    gaps = {judged: top, "forced choice, baseline − DAT": forced}
    return Finding(1, name, "", "", gaps, {judged: _POSITIVE}, top.p_below(0))


def more_specialised(name: str, stage: str, baseline: StageMeasures, dat: StageMeasures) -> Finding:
    """Claim 2. Specialisation is judged, and strength stands beside it."""
    of_baseline, of_dat = baseline.share("effect"), dat.share("effect")
    gap, judged = of_dat - of_baseline, "specialisation, DAT − baseline"
    if pd.isna(gap.value):
        return Finding(
            2, name, "A model's full effect is not clearly above zero, so effects cannot be compared.", stage
        )
    if max(of_dat.value, of_baseline.value) < SMALLEST_STAGE:
        shares = f"{of_dat.value:z.2f} of the full effect in the DAT and {of_baseline.value:z.2f} in the baseline"
        note = f"Neither model shows this stage: the top heads carry {shares}, where {SMALLEST_STAGE} is needed."
        return Finding(2, name, note, stage)
    statistics = {judged: gap}
    for model, own in (("DAT", dat), ("baseline", baseline)):
        statistics[f"specialisation, {model}"] = own.share("effect")
        statistics[f"share of the whole layer, {model}"] = own.share("of_layer")
        if d_prime := own.d_prime:
            statistics |= {f"d′, {model}": d_prime, f"share of one direction, {model}": own.share("of_direction")}
    first, second = (each.patched.iloc[0] for each in (dat, baseline))
    note = (
        f"The strongest tenth of the heads: {_spaced(first.heads)} of the DAT, and {_spaced(second.heads)} of the "
        f"baseline. The stage's layer: {first.layer} and {second.layer}. On {len(dat.patched)} held-out prompts."
    )
    return Finding(2, name, note, stage, statistics, {judged: _POSITIVE}, gap.p_below(0))


def more_wrong_copies(name: str, baseline: pd.DataFrame, dat: pd.DataFrame) -> Finding:
    """Claim 3, from each model's rows of `behaviour_prompts`."""
    errors = [rows[rows.outcome != "correct"] for rows in (baseline, dat)]
    counts = f"Errors: {len(errors[0])} by the baseline and {len(errors[1])} by the DAT"
    if max(map(len, errors)) < FEWEST_ERRORS:
        return Finding(3, name, f"{counts}; at least {FEWEST_ERRORS} are needed.")

    def gap(baseline: pd.DataFrame, dat: pd.DataFrame) -> stats.Estimate:
        first, second = (stats.proportion(rows.outcome == "wrong_copy", rows["set"]) for rows in (dat, baseline))
        return first - second

    judged, overall = "wrong-copy rate, DAT − baseline", gap(baseline, dat)
    among_errors = {"among errors, DAT − baseline": gap(*errors)} if min(map(len, errors)) else {}
    return Finding(3, name, f"{counts}.", "", {judged: overall} | among_errors, {judged: _POSITIVE}, overall.p_below(0))


def attends_right_predicts_wrong(name: str, trials: pd.DataFrame) -> Finding:
    """Claim 4, from `routing_trials`."""
    wrong = attends_right(trials, "wrong_copy", "weighted_routing")
    if wrong.trials < FEWEST_ERRORS:
        return Finding(4, name, f"Too few wrong-copy errors: {wrong.trials}, where {FEWEST_ERRORS} are needed.")
    if not stats.mean(trials.weighted_routing, trials["set"]).is_above_zero:
        # Attention that is blind to the answer favours the correct item in half of the errors, by chance.
        return Finding(4, name, "Its weighted routing is not clearly above zero, so it does not seek the correct item.")
    judged = "wrong copies with positive weighted routing"
    shares = {
        judged: wrong,
        "correct answers with it": attends_right(trials, "correct", "weighted_routing"),
        "wrong copies, by the positive-routing heads alone": attends_right(trials, "wrong_copy", "summed_routing"),
    }
    shares = {label: share for label, share in shares.items() if share.trials}
    note = f"{wrong.trials} wrong-copy errors."
    return Finding(4, name, note, "", shares, {judged: Threshold(above=FLOOR)}, wrong.p_below(FLOOR))


def little_direct_contribution(name: str, trials: pd.DataFrame, ablated: pd.DataFrame) -> Finding:
    """Claim 5, from `routing_trials` and the `interventions_prompts` of the relational stream."""
    if ablated.empty:
        return Finding(5, name, "It has no relational heads.", applies=False)
    margin = stats.mean(trials.margin, trials["set"])
    if not margin.is_above_zero:
        return Finding(
            5, name, f"The mean margin, {margin.value:z.2f}, is not clearly above zero, so it has no shares."
        )
    shares = {
        f"{stream} heads' share of the margin": stats.ratio(trials[f"from_{stream}"], trials.margin, trials["set"])
        for stream in ("relational", "sensory")
        if f"from_{stream}" in trials and trials[f"from_{stream}"].notna().all()
    }
    # Opposite contributions under the two rules would cancel in the pooled share.
    by_rule = {
        f"relational heads' share under {rule}": stats.ratio(own.from_relational, own.margin, own["set"])
        for rule, own in trials.groupby("rule", observed=True)
    }
    judged = dict([next(iter(shares.items()))]) | by_rule
    margins = _paired(ablated, ablated.margin, "mean")
    total = stats.ratio(margins.target - margins.baseline, margins.baseline, margins["set"])
    return Finding(
        5,
        name,
        f"The mean margin is {number(margin.value)}.",
        statistics=judged
        | shares
        | {"change in it, as a share, when relational heads are ablated at every token": total},
        needs=dict.fromkeys(judged, Threshold(-LITTLE, LITTLE)),
        p_against=any_of(*(min(each.p_below(-LITTLE), each.p_above(LITTLE)) for each in judged.values())),
    )


def ablation_hurts(name: str, rows: pd.DataFrame, summary: pd.DataFrame, peers: pd.DataFrame) -> Finding:
    """Claim 6, from the `interventions_prompts`, `interventions` and `peers` of the positive-routing heads."""
    if obstacle := _lacks_controls(rows):
        return Finding(6, name, obstacle)
    margins, sets = _paired(rows, rows.margin, "mean"), _sets_of_heads(summary, "mean")
    change, beyond = (stats.mean(margins.target - margins[other], margins["set"]) for other in ("baseline", "control"))
    peers = peers[_under(peers, "mean", None)]
    note, unmet = _among_controls(sets.heads, -sets.margin, peers, -peers.margin_change)
    changes = {rule: stats.mean(own.target - own.baseline, own["set"]) for rule, own in margins.groupby("rule")}
    if helped := [rule for rule, each in changes.items() if each.interval()[0] > 0]:
        note += f" Ablation helps {' and '.join(helped)}, so these heads also carry a bias between the rules."
    judged = {"margin, ablated − intact": change, "margin, ablated − controls": beyond}
    return Finding(
        6,
        name,
        note,
        statistics=judged | {f"{rule}, ablated − intact": each for rule, each in changes.items()},
        needs=dict.fromkeys(judged, _NEGATIVE),
        p_against=change.p_above(0),
        unmet=unmet,
        undecidable=_too_few_controls(len(sets) - 1),
    )


def amplification_helps(
    name: str, rows: pd.DataFrame, summary: pd.DataFrame, peers: pd.DataFrame, scale: float | None
) -> Finding:
    """Claim 7, from the same tables as claim 6, at the scale chosen on the discovery prompts."""
    if obstacle := _lacks_controls(rows):
        return Finding(7, name, obstacle)
    if scale is None:
        return Finding(7, name, "The study has no scale above 1.")
    right, sets = _paired(rows, rows.margin > 0, "scale", scale), _sets_of_heads(summary, "scale", scale)
    if (wrong := int((right.baseline == 0).sum())) < FEWEST_ERRORS:
        return Finding(7, name, f"Too few forced-choice errors to repair: {wrong}, where {FEWEST_ERRORS} are needed.")

    def gain(own: pd.DataFrame, over: str = "baseline") -> stats.Estimate:
        return stats.proportion(own.target, own["set"]) - stats.proportion(own[over], own["set"])

    beyond = gain(right, "control")
    accuracy = gain(_paired(rows, rows.correct, "scale", scale))
    judged = {
        "forced choice, amplified − controls": beyond,
        # A lead over the controls is no help if it only shows that amplifying them does harm.
        "forced choice, amplified − intact": gain(right),
        # Neither is a lead over the wrong answer, if some third token overtakes both.
        "accuracy, amplified − intact": accuracy,
    }
    changes = {rule: gain(own) for rule, own in right.groupby("rule")}
    peers = peers[_under(peers, "scale", scale)]
    note, unmet = _among_controls(sets.heads, sets.forced_choice, peers, peers.forced_choice_change)
    if harmed := [rule for rule, change in changes.items() if change.interval()[1] < 0]:
        unmet = f"It harms {' and '.join(harmed)}."
        note += f" {unmet}"
    if accuracy.interval()[1] < 0:
        note += " Accuracy falls."
    return Finding(
        7,
        name,
        f"Scale {scale:g}. {note}",
        statistics=judged | {f"{rule}, amplified − intact": each for rule, each in changes.items()},
        needs=dict.fromkeys(judged, _POSITIVE),
        p_against=any_of(*(change.p_below(0) for change in (beyond, accuracy, *changes.values()))),
        unmet=unmet,
        undecidable=_too_few_controls(len(sets) - 1),
    )


def _spaced(heads: str) -> str:
    return heads.replace(",", ", ")


def _lacks_controls(rows: pd.DataFrame) -> str | None:
    if rows.empty:
        return _NO_HEADS
    return None if (rows.condition == "control").any() else "There are no control sets."


def _too_few_controls(count: int) -> str:
    if count >= FEWEST_CONTROLS:
        return ""
    return (
        f"Too few control sets: {count}, where {FEWEST_CONTROLS} are needed. "
        f"Any set of heads would come first among these one time in {count + 1}."
    )


def _under(rows: pd.DataFrame, mode: str, scale: float | None) -> pd.Series:
    return (rows["mode"] == mode) & (scale is None or np.isclose(rows.scale, scale))


def _paired(rows: pd.DataFrame, values: pd.Series, mode: str, scale: float | None = None) -> pd.DataFrame:
    """For each prompt: the value at baseline, under the target, and averaged over the controls."""
    table = rows.assign(value=values.astype(float))[(rows.condition == "baseline") | _under(rows, mode, scale)]
    table = table.astype({"rule": str, "condition": str})
    return table.pivot_table("value", ["trial", "set", "rule"], "condition").reset_index()


def _sets_of_heads(summary: pd.DataFrame, mode: str, scale: float | None = None) -> pd.DataFrame:
    """The target's row under one condition, and then each control's."""
    return summary[(summary.rule == POOLED) & _under(summary, mode, scale)]


def _among_controls(heads: pd.Series, values: pd.Series, peers: pd.DataFrame, alone: pd.Series) -> tuple[str, str]:
    """How the first set of heads compares, where a higher value is better; and why it does not stand out, if so.

    Beating the controls' mean is not enough, as half of all sets do. Neither is a rank among them, as they share heads.
    """
    rank = int((values >= values.iloc[0]).sum())
    p = min(1.0, 2 * stats.p_among_peers(alone, peers.chosen, peers.groupby(["layer", "stream"]).ngroup()))
    note = f"Heads {_spaced(heads.iloc[0])} rank {rank} of {len(heads)} sets."
    if rank > stats.ALPHA * len(heads):
        return note, f"The heads rank {rank} of {len(heads)}, which is not in the top {stats.ALPHA:.0%}."
    if p > stats.ALPHA:
        return note, f"One by one, their lead over the other heads of their layers may be chance (p = {number(p)})."
    return note, ""
