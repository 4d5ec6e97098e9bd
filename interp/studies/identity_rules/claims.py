"""The statistics behind each of the seven claims, from the analyses' tables alone."""

import pandas as pd

from interp import stats
from interp.plots.wording import number
from interp.studies.identity_rules import head_sets
from interp.studies.identity_rules.routing import attends_right
from interp.studies.identity_rules.specialisation import StageMeasures
from interp.studies.identity_rules.thresholds import Threshold
from interp.studies.identity_rules.verdicts import FEWEST_ERRORS, FLOOR, LITTLE, SMALLEST_STAGE, Finding, Requirement

_POSITIVE = Threshold(above=0)
_NEGATIVE = Threshold(below=0)
_BEYOND_CONTROLS = "forced choice, amplified − controls"
_ACCURACY_GAIN = "accuracy, amplified − intact"


def accuracy_gap(name: str, baseline: pd.DataFrame, dat: pd.DataFrame) -> Finding:
    """Test claim 1, that the baseline is more accurate, on each model's rows of `behaviour_prompts`."""
    if all((rows.outcome == "correct").all() for rows in (baseline, dat)):
        return Finding(1, name, "Both models get every prompt right, so neither can be ahead.")
    of_models = {"accuracy, DAT": dat, "accuracy, baseline": baseline}
    gap = _outcome_rate(baseline, "correct") - _outcome_rate(dat, "correct")
    judged = "accuracy, baseline − DAT"
    statistics = {judged: gap} | {label: _outcome_rate(rows, "correct") for label, rows in of_models.items()}
    statistics["forced choice, baseline − DAT"] = _forced_choice(baseline) - _forced_choice(dat)
    return Finding(
        1,
        name,
        statistics=statistics,
        needs={judged: _POSITIVE},
        against={judged: gap.p_below(0)},
        n=min(len(baseline), len(dat)),
        subsets={label: len(rows) for label, rows in of_models.items()},
    )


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
        return Finding(2, name, note, stage, n=len(dat.patched))

    judged = "specialisation, DAT − baseline"
    statistics = {judged: gap} | _stage_statistics("DAT", dat) | _stage_statistics("baseline", baseline)
    in_dat = dat.patched.iloc[0]
    in_baseline = baseline.patched.iloc[0]
    note = (
        f"The strongest tenth of the heads: {head_sets.in_prose(in_dat.heads)} of the DAT, and "
        f"{head_sets.in_prose(in_baseline.heads)} of the baseline. "
        f"The stage's layer: {in_dat.layer} and {in_baseline.layer}. On {len(dat.patched)} held-out prompts."
    )
    separations = {"d′, DAT": dat.separated, "d′, baseline": baseline.separated}
    return Finding(
        2,
        name,
        note,
        stage,
        statistics,
        needs={judged: _POSITIVE},
        against={judged: gap.p_below(0)},
        n=len(dat.patched),
        subsets={label: len(rows) for label, rows in separations.items() if rows is not None},
    )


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
    n = min(len(baseline), len(dat))
    if max(len(baseline_errors), len(dat_errors)) < FEWEST_ERRORS:
        return Finding(3, name, f"{counts}; at least {FEWEST_ERRORS} are needed.", n=n)

    of_models = {"wrong-copy rate, DAT": dat, "wrong-copy rate, baseline": baseline}
    judged = "wrong-copy rate, DAT − baseline"
    gap = _wrong_copy_gap(baseline, dat)
    statistics = {judged: gap} | {label: _outcome_rate(rows, "wrong_copy") for label, rows in of_models.items()}
    subsets = {label: len(rows) for label, rows in of_models.items()}
    if len(baseline_errors) and len(dat_errors):
        among_errors = "among errors, DAT − baseline"
        statistics[among_errors] = _wrong_copy_gap(baseline_errors, dat_errors)
        subsets[among_errors] = min(len(baseline_errors), len(dat_errors))
    return Finding(
        3,
        name,
        f"{counts}.",
        statistics=statistics,
        needs={judged: _POSITIVE},
        against={judged: gap.p_below(0)},
        n=n,
        subsets=subsets,
    )


def _wrong_copy_gap(baseline: pd.DataFrame, dat: pd.DataFrame) -> stats.Estimate:
    return _outcome_rate(dat, "wrong_copy") - _outcome_rate(baseline, "wrong_copy")


def attends_right_predicts_wrong(name: str, trials: pd.DataFrame) -> Finding:
    """Test claim 4, that a model can attend to the right item and still answer wrongly, on `routing_trials`."""
    in_errors = attends_right(trials, "wrong_copy", "weighted_routing")
    if in_errors.trials < FEWEST_ERRORS:
        note = f"Too few wrong-copy errors: {in_errors.trials}, where {FEWEST_ERRORS} are needed."
        return Finding(4, name, note, n=len(trials))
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
        f"{in_errors.trials} of the {len(trials):,} answers are wrong copies.",
        statistics={label: share for label, share in shares.items() if share.trials},
        needs={judged: Threshold(above=FLOOR)},
        against={judged: in_errors.p_below(FLOOR)},
        n=in_errors.trials,
        subsets={label: share.trials for label, share in shares.items()},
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
        return Finding(5, name, note, n=len(trials))

    by_stream = {}
    for stream in ("relational", "sensory"):
        if f"from_{stream}" in trials and trials[f"from_{stream}"].notna().all():
            by_stream[f"{stream} heads' share of the margin"] = _share_of_margin(trials, stream)
    headline = next(iter(by_stream))
    judged = {headline: by_stream[headline]}
    # Opposite contributions under the two rules would cancel in the pooled share.
    of_rules = _by_rule(trials, "relational heads' share under {}")
    judged |= {label: _share_of_margin(rows, "relational") for label, rows in of_rules.items()}

    margins = head_sets.by_prompt(ablated, ablated.margin, "mean")
    total_effect = stats.ratio(margins.target - margins.baseline, margins.baseline, margins["set"])
    statistics = judged | by_stream
    statistics["change in it, as a share, when relational heads are ablated at every token"] = total_effect
    return Finding(
        5,
        name,
        f"The mean margin is {number(margin.value)}.",
        statistics=statistics,
        needs=dict.fromkeys(judged, Threshold(-LITTLE, LITTLE)),
        against={label: min(share.p_below(-LITTLE), share.p_above(LITTLE)) for label, share in judged.items()},
        n=len(trials),
        subsets={label: len(rows) for label, rows in of_rules.items()},
    )


def _by_rule(prompts: pd.DataFrame, label: str) -> dict[str, pd.DataFrame]:
    """Split prompts by their rule. Each part is under the name of its statistic, which is `label` with the rule."""
    return {label.format(rule): rows for rule, rows in prompts.groupby("rule", observed=True)}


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
    headline = "margin, ablated − intact"
    judged = {headline: change, "margin, ablated − controls": _margin_change(margins, "control")}
    of_rules = _by_rule(margins, "margin under {}, ablated − intact")
    changes_by_rule = {label: _margin_change(of_rule, "baseline") for label, of_rule in of_rules.items()}

    sets = head_sets.target_and_controls(summary, "mean")
    peers = peers[head_sets.is_under(peers, "mean")]
    standing = head_sets.standing_out(sets.heads, -sets.margin, peers, -peers.margin_change)
    note = standing.note
    helped = [of_rules[label].rule.iloc[0] for label, of_rule in changes_by_rule.items() if _is_clear_rise(of_rule)]
    if helped:
        note += f" Ablation helps {' and '.join(helped)}, so these heads also carry a bias between the rules."
    return Finding(
        6,
        name,
        note,
        statistics=judged | changes_by_rule,
        facts=standing.facts,
        needs=dict.fromkeys(judged, _NEGATIVE),
        against={headline: change.p_above(0)},
        requirements=standing.requirements,
        n=len(margins),
        subsets={label: len(of_rule) for label, of_rule in of_rules.items()},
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
        note = f"Too few forced-choice errors to repair: {errors}, where {FEWEST_ERRORS} are needed."
        return Finding(7, name, note, n=len(forced_choice))

    judged = {
        _BEYOND_CONTROLS: _gain(forced_choice, "control"),
        # A lead over the controls is no help if it only shows that amplifying them does harm.
        "forced choice, amplified − intact": _gain(forced_choice, "baseline"),
        # Neither is a lead over the wrong answer, if some third token overtakes both.
        _ACCURACY_GAIN: _gain(head_sets.by_prompt(rows, rows.correct, "scale", scale), "baseline"),
    }
    of_rules = _by_rule(forced_choice, "forced choice under {}, amplified − intact")
    gains_by_rule = {label: _gain(of_rule, "baseline") for label, of_rule in of_rules.items()}
    no_harm = [_no_harm(label, of_rules[label].rule.iloc[0], gain) for label, gain in gains_by_rule.items()]
    statistics = judged | gains_by_rule | _margin_gains(rows, scale)

    sets = head_sets.target_and_controls(summary, "scale", scale)
    peers = peers[head_sets.is_under(peers, "scale", scale)]
    standing = head_sets.standing_out(sets.heads, sets.forced_choice, peers, peers.forced_choice_change)
    sentences = [f"Scale {scale:g}.", standing.note, *(requirement.failure for requirement in no_harm)]
    if _is_clear_fall(judged[_ACCURACY_GAIN]):
        sentences.append("Accuracy falls.")
    return Finding(
        7,
        name,
        " ".join(filter(None, sentences)),
        statistics=statistics,
        facts=standing.facts,
        needs=dict.fromkeys(judged, _POSITIVE),
        against={label: statistics[label].p_below(0) for label in (_BEYOND_CONTROLS, _ACCURACY_GAIN, *of_rules)},
        requirements=[*no_harm, *standing.requirements],
        n=len(forced_choice),
        subsets={label: len(of_rule) for label, of_rule in of_rules.items()},
    )


def _no_harm(statistic: str, rule: str, gain: stats.Estimate) -> Requirement:
    return Requirement(statistic, "not clearly below 0", f"It harms {rule}." if _is_clear_fall(gain) else "")


def _margin_gains(rows: pd.DataFrame, scale: float) -> dict[str, stats.Estimate]:
    """Estimate what amplification does to the margin, which is reported and not judged."""
    margins = head_sets.by_prompt(rows, rows.margin, "scale", scale)
    return {
        "margin, amplified − intact": _margin_change(margins, "baseline"),
        "margin, amplified − controls": _margin_change(margins, "control"),
    }


def _gain(hits: pd.DataFrame, compared_with: str) -> stats.Estimate:
    return stats.proportion(hits.target, hits["set"]) - stats.proportion(hits[compared_with], hits["set"])


def _is_clear_rise(change: stats.Estimate) -> bool:
    low, _ = change.interval()
    return low > 0


def _is_clear_fall(change: stats.Estimate) -> bool:
    _, high = change.interval()
    return high < 0
