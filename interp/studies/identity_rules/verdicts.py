"""From the evidence for each claim to a verdict, with Holm's correction over the whole study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from interp import stats
from interp.plots.wording import number

# Saved in a manifest as `verdict_rules`, and raised whenever a rule changes. A run without it was judged by version 1.
RULES_VERSION = 5
SMALLEST_STAGE = 0.10  # claim 2: the share of the full effect that one model's heads must carry
FLOOR = 0.10  # claim 4: the least share of errors that counts
LITTLE = 0.10  # claim 5: the largest share of the margin that is little
FEWEST_ERRORS = 10
FEWEST_CONTROLS = 19  # first place among 20 sets has a chance of 0.05


@dataclass(frozen=True)
class Claim:
    statement: str
    supported_if: str
    contradicted_if: str


_STAND_OUT = f"the heads stand out among at least {FEWEST_CONTROLS} control sets"
CLAIMS = {
    1: Claim(
        "The baseline beats the DAT.",
        "the baseline's accuracy is higher than the DAT's",
        "it is lower",
    ),
    2: Claim(
        "The DAT has more specialised abstraction, induction and retrieval heads than the baseline.",
        "the strongest tenth of the DAT's heads carry a larger share of the full effect, on new prompts",
        "they carry a smaller share",
    ),
    3: Claim(
        "The DAT makes more wrong-copy errors than the baseline.",
        "a larger share of all the DAT's answers are wrong copies",
        "a smaller share are",
    ),
    4: Claim(
        "A model can attend to the correct source and still predict the wrong token.",
        f"weighted routing favours the correct item in more than {FLOOR:.0%} of the wrong copies",
        f"it does so in less than {FLOOR:.0%} of them",
    ),
    5: Claim(
        "Relational attention adds little, directly, to the margin.",
        f"what the relational heads add directly is within ±{LITTLE:.0%} of the mean margin, under each rule too",
        f"it is outside ±{LITTLE:.0%}, in all or under one rule",
    ),
    6: Claim(
        "Ablating positive-routing heads hurts.",
        f"the margin falls, it falls by more than for the controls, and {_STAND_OUT}",
        "the margin rises",
    ),
    7: Claim(
        "Amplifying them helps more than amplifying matched controls.",
        "accuracy and forced choice both rise, forced choice rises by more than for the controls, neither rule is "
        f"harmed, and {_STAND_OUT}",
        "accuracy falls, forced choice gains less than for the controls, or one rule is harmed",
    ),
}


@dataclass(frozen=True)
class Threshold:
    """Where a statistic must lie for its claim to be supported."""

    above: float | None = None
    below: float | None = None

    def p(self, estimate: stats.Estimate) -> float:
        """One-sided, for "it lies there"."""
        sides = ((estimate.p_above, self.above), (estimate.p_below, self.below))
        return all_of(*(test(bound) for test, bound in sides if bound is not None))

    def __str__(self) -> str:
        sides = (("above", self.above), ("below", self.below))
        return " and ".join(f"{side} {bound:g}" for side, bound in sides if bound is not None).replace("-", "−")


@dataclass(frozen=True)
class Finding:
    """The evidence on one claim for one model or pair. With no statistics, `note` says why it cannot be tested."""

    claim: int
    subject: str
    note: str = ""
    part: str = ""
    statistics: Mapping[str, stats.Estimate] = field(default_factory=dict)  # the first is the headline
    needs: Mapping[str, Threshold] = field(default_factory=dict)  # of the statistics that are judged
    p_against: float = 1.0  # one-sided
    unmet: str = ""  # a further requirement for support that is not met, as a sentence
    undecidable: str = ""  # why no result could have decided it, as a sentence
    applies: bool = True  # or else the claim is not about such a model, whatever it does

    @property
    def p_values(self) -> dict[str, float]:
        return {name: threshold.p(self.statistics[name]) for name, threshold in self.needs.items()}

    @property
    def p_for(self) -> float:
        return all_of(*self.p_values.values())


def all_of(*p_values: float) -> float:
    """The p for "every one of these holds"."""
    return max(p_values)


def any_of(*p_values: float) -> float:
    return min(1.0, len(p_values) * min(p_values))


def judge(findings: Sequence[Finding]) -> dict[str, pd.DataFrame]:
    findings = sorted(findings, key=lambda finding: finding.claim)
    # Two-sided, so that before correction a verdict agrees with the 95% intervals.
    p = np.array(
        [min(1.0, 2 * min(f.p_for, f.p_against)) if f.statistics and not f.undecidable else np.nan for f in findings]
    )
    adjusted, tested = np.full_like(p, np.nan), ~np.isnan(p)
    adjusted[tested] = stats.holm(p[tested])

    verdicts, evidence = [], []
    for finding, raw, corrected in zip(findings, p, adjusted, strict=True):
        key, claim = {"claim": finding.claim, "model": finding.subject, "part": finding.part}, CLAIMS[finding.claim]
        rows = [
            {"statistic": name, "threshold": str(finding.needs.get(name, ""))} | estimate.columns("estimate")
            for name, estimate in finding.statistics.items()
        ]
        evidence += [key | row for row in rows]
        verdict, why = _decide(finding, raw, corrected, int(tested.sum()))
        words = {"statement": claim.statement, "supported_if": claim.supported_if, "reason": finding.note}
        decision = {"verdict": verdict, "decided_by": why, "p": raw, "p_holm": corrected, "applies": finding.applies}
        verdicts.append(key | words | decision | (rows[0] if rows else {}))
    keys, estimates = ["claim", "model", "part"], ["statistic", "estimate", "estimate_low", "estimate_high"]
    estimates.append(f"estimate_{stats.NO_INTERVAL}")
    explained = ["p", "p_holm", "reason", "threshold", "supported_if", "decided_by", "applies"]
    return {
        "verdicts": pd.DataFrame(verdicts, columns=[*keys, "statement", "verdict", *estimates, *explained]),
        "verdicts_evidence": pd.DataFrame(evidence, columns=[*keys, *estimates, "threshold"]),
    }


def _decide(finding: Finding, p: float, p_holm: float, tests: int) -> tuple[str, str]:
    """The verdict, and a sentence on what decided it."""
    if not finding.statistics:
        return "not testable", finding.note
    if finding.undecidable:
        return "inconclusive", finding.undecidable
    against, correction = finding.p_against < finding.p_for, f"Holm's correction for {tests} test{'s' * (tests > 1)}"
    if p > stats.ALPHA:
        weakest = max(finding.p_values, key=finding.p_values.__getitem__)
        if reason := finding.statistics[weakest].no_interval:
            return "inconclusive", f"“{weakest}” has no interval: {reason}."
        return "inconclusive", f"“{weakest}” is not clearly {finding.needs[weakest]}, and the opposite is not shown."
    if finding.unmet and not against:
        return "inconclusive", finding.unmet
    if p_holm > stats.ALPHA:
        alone = f"Alone, this would {'contradict' if against else 'support'} the claim (p = {number(p)})"
        return "inconclusive", f"{alone}, but not after {correction}."
    if against:
        return "contradicted", f"The opposite holds, even after {correction}: {CLAIMS[finding.claim].contradicted_if}."
    return "supported", f"Every threshold is cleared, even after {correction}."
