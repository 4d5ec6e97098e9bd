"""From the evidence for each claim to a verdict, with Holm's correction over the whole study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from interp import stats
from interp.studies.identity_rules.thresholds import Threshold, beside_threshold

# Saved in a manifest as `verdict_rules`, and raised whenever a rule changes. A run without it was judged by version 1.
RULES_VERSION = 5
SMALLEST_STAGE = 0.10  # claim 2: the share of the full effect that one model's heads must carry
FLOOR = 0.10  # claim 4: the least share of errors that counts
LITTLE = 0.10  # claim 5: the largest share of the margin that is little
PAIR_CLAIMS = (1, 2, 3)  # these compare a DAT with a baseline, and the others are about one model
FEWEST_ERRORS = 10
FEWEST_CONTROLS = 19  # first place among 20 sets has a chance of 0.05

AT_MOST_ALPHA = f"at most {stats.ALPHA:g}"
CORRECTED_P = "corrected p"  # the name of that row of the evidence begins so

_KEYS = ["claim", "model", "part"]
_ESTIMATE = ["statistic", "estimate", "estimate_low", "estimate_high", f"estimate_{stats.NO_INTERVAL}"]
_EXPLANATION = ["p", "p_holm", "reason", "threshold", "supported_if", "decided_by", "applies"]
_SAMPLE = ["n", "clusters"]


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
        "the baseline's accuracy is lower",
    ),
    2: Claim(
        "The DAT has more specialised abstraction, induction and retrieval heads than the baseline.",
        "the strongest tenth of the DAT's heads carry a larger share of the full effect, on new prompts",
        "the DAT's strongest heads carry a smaller share",
    ),
    3: Claim(
        "The DAT makes more wrong-copy errors than the baseline.",
        "a larger share of all the DAT's answers are wrong copies",
        "a smaller share of the DAT's answers are wrong copies",
    ),
    4: Claim(
        "A model can attend to the correct source and still predict the wrong token.",
        f"weighted routing favours the correct item in more than {FLOOR:.0%} of the wrong copies",
        f"it favours the correct item in less than {FLOOR:.0%} of the wrong copies",
    ),
    5: Claim(
        "Relational attention adds little, directly, to the margin.",
        f"what the relational heads add directly is within ±{LITTLE:.0%} of the mean margin, under each rule too",
        f"what they add is outside ±{LITTLE:.0%}, in all or under one rule",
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
class Requirement:
    """A requirement is a further condition for support, which adds nothing to the claim's p."""

    statistic: str  # one of its finding's `statistics` or `facts`
    threshold: str  # in words
    failure: str  # a sentence that says how it is not met, or else empty text
    is_essential: bool = False  # if so, no result can decide the claim without it


@dataclass(frozen=True)
class Finding:
    """The evidence on one claim for one model or pair. With no statistics, `note` says why it cannot be tested."""

    claim: int
    subject: str
    note: str = ""
    part: str = ""
    statistics: Mapping[str, stats.Estimate] = field(default_factory=dict)  # the first is the headline
    facts: Mapping[str, float] = field(default_factory=dict)  # numbers that have no interval
    needs: Mapping[str, Threshold] = field(default_factory=dict)  # of the statistics that are judged
    against: Mapping[str, float] = field(default_factory=dict)  # the one-sided p of each that can contradict it
    requirements: Sequence[Requirement] = ()
    n: int | None = None  # prompts
    subsets: Mapping[str, int] = field(default_factory=dict)  # the prompts of each statistic that has other than `n`
    applies: bool = True  # or else the claim is not about such a model, whatever it does

    @property
    def p_values(self) -> dict[str, float]:
        """The one-sided p of each judged statistic against its threshold."""
        return {name: threshold.p(self.statistics[name]) for name, threshold in self.needs.items()}

    @property
    def p_for(self) -> float:
        """The one-sided p for "every threshold is cleared"."""
        return max(self.p_values.values())

    @property
    def p_against(self) -> float:
        """The one-sided p for "at least one statistic contradicts the claim", by Bonferroni's correction."""
        return min(1.0, len(self.against) * min(self.against.values())) if self.against else 1.0

    @property
    def leans_against(self) -> bool:
        return self.p_against < self.p_for

    @property
    def failures(self) -> list[Requirement]:
        """The requirements that are not met, with any essential one first."""
        unmet = [requirement for requirement in self.requirements if requirement.failure]
        return sorted(unmet, key=lambda requirement: not requirement.is_essential)

    @property
    def is_decidable(self) -> bool:
        return bool(self.statistics) and not any(requirement.is_essential for requirement in self.failures)


@dataclass(frozen=True)
class _Decision:
    verdict: str
    sentence: str  # on what decided it
    rows: Sequence[str] = ()  # the names of the evidence that decided it


def judge(findings: Sequence[Finding]) -> dict[str, pd.DataFrame]:
    """Give every finding a verdict, and return the tables `verdicts` and `verdicts_evidence`."""
    findings = sorted(findings, key=lambda finding: finding.claim)
    p_values = np.array([_two_sided_p(finding) for finding in findings])
    is_tested = ~np.isnan(p_values)
    corrected = np.full_like(p_values, np.nan)
    corrected[is_tested] = stats.holm(p_values[is_tested])

    tests = int(is_tested.sum())
    verdicts = []
    evidence = []
    for finding, p, p_holm in zip(findings, p_values, corrected, strict=True):
        key = {"claim": finding.claim, "model": finding.subject, "part": finding.part}
        decision = _decide(finding, p, p_holm, tests)
        rows = _describe_evidence(finding, p_holm)
        evidence += [key | row | {"decides": row["statistic"] in decision.rows} for row in rows]
        headline = rows[0] if rows else {"n": finding.n}
        explanation = {
            "statement": CLAIMS[finding.claim].statement,
            "supported_if": CLAIMS[finding.claim].supported_if,
            "reason": finding.note,
            "verdict": decision.verdict,
            "decided_by": decision.sentence,
            "p": p,
            "p_holm": p_holm,
            "applies": finding.applies,
        }
        verdicts.append(key | explanation | headline)
    verdict_columns = [*_KEYS, "statement", "verdict", *_ESTIMATE, *_SAMPLE, *_EXPLANATION]
    evidence_columns = [*_KEYS, *_ESTIMATE, *_SAMPLE, "threshold", "met", "decides"]
    counts = dict.fromkeys(_SAMPLE, "Int64")
    evidence_types = counts | {"claim": "int64", "met": "boolean", "decides": "bool"}
    return {
        "verdicts": pd.DataFrame(verdicts, columns=verdict_columns).astype(counts),
        "verdicts_evidence": pd.DataFrame(evidence, columns=evidence_columns).astype(evidence_types),
    }


def _two_sided_p(finding: Finding) -> float:
    """Double the smaller one-sided p, so that before correction a verdict agrees with the 95% intervals."""
    if not finding.is_decidable:
        return np.nan
    return min(1.0, 2 * min(finding.p_for, finding.p_against))


def _describe_evidence(finding: Finding, p_holm: float) -> list[dict[str, Any]]:
    """Make a row for each statistic and fact, and one for the corrected p. A condition's row says if it is met."""
    rows = {
        name: estimate.columns("estimate") | {"clusters": estimate.clusters.count}
        for name, estimate in finding.statistics.items()
    }
    rows |= {name: {"estimate": value} for name, value in finding.facts.items()}
    for name, p in finding.p_values.items():
        rows[name] |= {"threshold": str(finding.needs[name]), "met": 2 * p <= stats.ALPHA}
    for requirement in finding.requirements:
        rows[requirement.statistic] |= {"threshold": requirement.threshold, "met": not requirement.failure}
    if finding.is_decidable:
        rows[_name_of_p(finding)] = {"estimate": p_holm, "threshold": AT_MOST_ALPHA, "met": p_holm <= stats.ALPHA}
    return [
        {"statistic": name, "threshold": "", "n": finding.subsets.get(name, finding.n)} | row
        for name, row in rows.items()
    ]


def _name_of_p(finding: Finding) -> str:
    return f"{CORRECTED_P}, {'against' if finding.leans_against else 'for'} the claim"


def _decide(finding: Finding, p: float, p_holm: float, tests: int) -> _Decision:
    """Give the verdict, and say what decided it."""
    if not finding.statistics:
        return _Decision("not testable", finding.note)
    if finding.is_decidable and p > stats.ALPHA:
        return _too_weak(finding)
    headline = next(iter(finding.statistics))
    would_contradict = finding.is_decidable and finding.leans_against
    if finding.failures and not would_contradict:
        unmet = finding.failures[0]
        return _Decision("inconclusive", unmet.failure, [headline, unmet.statistic])

    correction = f"Holm's correction for {tests} {'tests' if tests > 1 else 'test'}"
    if p_holm > stats.ALPHA:
        tested = _most_against(finding) if would_contradict else _weakest(finding)
        written_p = beside_threshold(p, [stats.ALPHA])
        alone = f"Alone, this would {'contradict' if would_contradict else 'support'} the claim (p = {written_p})"
        return _Decision("inconclusive", f"{alone}, but not after {correction}.", [tested, _name_of_p(finding)])
    if would_contradict:
        sentence = f"The opposite holds, even after {correction}: {CLAIMS[finding.claim].contradicted_if}."
        return _Decision("contradicted", sentence, [_most_against(finding)])
    return _Decision("supported", f"Every threshold is cleared, even after {correction}.", [headline])


def _too_weak(finding: Finding) -> _Decision:
    """Explain a verdict whose p is too large even before Holm's correction."""
    if 2 * min(finding.against.values(), default=1) <= stats.ALPHA:
        opposed = _most_against(finding)
        ways = f"the {len(finding.against)} statistics that could do so"
        sentence = f"Alone, “{opposed}” would contradict the claim, but not after a correction for {ways}."
        return _Decision("inconclusive", sentence, [opposed])
    weakest = _weakest(finding)
    sentence = f"“{weakest}” is not clearly {finding.needs[weakest]}, and the opposite is not shown."
    if reason := finding.statistics[weakest].no_interval:
        sentence = f"“{weakest}” has no interval: {reason}."
    return _Decision("inconclusive", sentence, [weakest])


def _weakest(finding: Finding) -> str:
    p_values = finding.p_values
    return max(p_values, key=lambda name: p_values[name])


def _most_against(finding: Finding) -> str:
    return min(finding.against, key=lambda name: finding.against[name])
