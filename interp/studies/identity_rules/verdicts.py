"""From the evidence for each claim to a verdict, with Holm's correction over the whole study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from interp import stats
from interp.plots.wording import number

# Saved in a manifest as `verdict_rules`, and raised whenever a rule changes. A run without it was judged by version 1.
RULES_VERSION = 5
SMALLEST_STAGE = 0.10  # claim 2: the share of the full effect that one model's heads must carry
FLOOR = 0.10  # claim 4: the least share of errors that counts
LITTLE = 0.10  # claim 5: the largest share of the margin that is little
PAIR_CLAIMS = (1, 2, 3)  # these compare a DAT with a baseline, and the others are about one model
FEWEST_ERRORS = 10
FEWEST_CONTROLS = 19  # first place among 20 sets has a chance of 0.05

_KEYS = ["claim", "model", "part"]
_ESTIMATE = ["statistic", "estimate", "estimate_low", "estimate_high", f"estimate_{stats.NO_INTERVAL}"]
_EXPLANATION = ["p", "p_holm", "reason", "threshold", "supported_if", "decided_by", "applies"]


@dataclass(frozen=True)
class Claim:
    """One of the seven claims, with its rule in words."""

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
        """Give the one-sided p for "the statistic lies within these bounds"."""
        p_values = []
        if self.above is not None:
            p_values.append(estimate.p_above(self.above))
        if self.below is not None:
            p_values.append(estimate.p_below(self.below))
        return all_of(*p_values)

    def __str__(self) -> str:
        sides = (("above", self.above), ("below", self.below))
        phrases = [f"{side} {bound:g}" for side, bound in sides if bound is not None]
        return " and ".join(phrases).replace("-", "−")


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
        """The one-sided p of each judged statistic against its threshold."""
        return {name: threshold.p(self.statistics[name]) for name, threshold in self.needs.items()}

    @property
    def p_for(self) -> float:
        """The one-sided p for "every threshold is cleared"."""
        return all_of(*self.p_values.values())


def all_of(*p_values: float) -> float:
    """Combine p values into the p for "every one of these holds"."""
    return max(p_values)


def any_of(*p_values: float) -> float:
    """Combine p values into the p for "at least one of these holds", by Bonferroni's correction."""
    return min(1.0, len(p_values) * min(p_values))


def judge(findings: Sequence[Finding]) -> dict[str, pd.DataFrame]:
    """Give every finding a verdict, and return the tables `verdicts` and `verdicts_evidence`."""
    findings = sorted(findings, key=lambda finding: finding.claim)
    p_values = np.array([_two_sided_p(finding) for finding in findings])
    is_tested = ~np.isnan(p_values)
    corrected = np.full_like(p_values, np.nan)
    corrected[is_tested] = stats.holm(p_values[is_tested])

    verdicts = []
    evidence = []
    for finding, p, p_holm in zip(findings, p_values, corrected, strict=True):
        key = {"claim": finding.claim, "model": finding.subject, "part": finding.part}
        statistics = _describe_statistics(finding)
        evidence += [key | statistic for statistic in statistics]
        headline = statistics[0] if statistics else {}
        verdict, decided_by = _decide(finding, p, p_holm, int(is_tested.sum()))
        decision = {
            "statement": CLAIMS[finding.claim].statement,
            "supported_if": CLAIMS[finding.claim].supported_if,
            "reason": finding.note,
            "verdict": verdict,
            "decided_by": decided_by,
            "p": p,
            "p_holm": p_holm,
            "applies": finding.applies,
        }
        verdicts.append(key | decision | headline)
    return {
        "verdicts": pd.DataFrame(verdicts, columns=[*_KEYS, "statement", "verdict", *_ESTIMATE, *_EXPLANATION]),
        "verdicts_evidence": pd.DataFrame(evidence, columns=[*_KEYS, *_ESTIMATE, "threshold"]),
    }


def _two_sided_p(finding: Finding) -> float:
    """Double the smaller one-sided p, so that before correction a verdict agrees with the 95% intervals."""
    if not finding.statistics or finding.undecidable:
        return np.nan
    return min(1.0, 2 * min(finding.p_for, finding.p_against))


def _describe_statistics(finding: Finding) -> list[dict[str, Any]]:
    return [
        {"statistic": name, "threshold": str(finding.needs.get(name, ""))} | estimate.columns("estimate")
        for name, estimate in finding.statistics.items()
    ]


def _decide(finding: Finding, p: float, p_holm: float, tests: int) -> tuple[str, str]:
    """Give the verdict, and a sentence on what decided it."""
    if not finding.statistics:
        return "not testable", finding.note
    if finding.undecidable:
        return "inconclusive", finding.undecidable
    if p > stats.ALPHA:
        p_values = finding.p_values
        weakest = max(p_values, key=lambda name: p_values[name])
        if reason := finding.statistics[weakest].no_interval:
            return "inconclusive", f"“{weakest}” has no interval: {reason}."
        return "inconclusive", f"“{weakest}” is not clearly {finding.needs[weakest]}, and the opposite is not shown."

    is_against = finding.p_against < finding.p_for
    if finding.unmet and not is_against:
        return "inconclusive", finding.unmet
    correction = f"Holm's correction for {tests} {'tests' if tests > 1 else 'test'}"
    if p_holm > stats.ALPHA:
        alone = f"Alone, this would {'contradict' if is_against else 'support'} the claim (p = {number(p)})"
        return "inconclusive", f"{alone}, but not after {correction}."
    if is_against:
        return "contradicted", f"The opposite holds, even after {correction}: {CLAIMS[finding.claim].contradicted_if}."
    return "supported", f"Every threshold is cleared, even after {correction}."
