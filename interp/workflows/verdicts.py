"""From the evidence for each claim to a verdict, with Holm's correction over the whole study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from interp import stats

CLAIMS = {
    1: "GPT-2 beats a DAT of comparable size.",
    2: "The DAT shows stronger abstraction, induction and retrieval heads.",
    3: "The DAT makes more wrong-copy errors.",
    4: "A model can attend to the correct source and still predict the wrong token.",
    5: "Relational attention adds little, directly, to the margin.",
    6: "Ablating positive-routing heads hurts.",
    7: "Amplifying them helps more than amplifying matched controls.",
}


@dataclass(frozen=True)
class Finding:
    """The evidence on one claim for one model or pair. With no statistics, `note` says why it cannot be tested."""

    claim: int
    subject: str
    note: str = ""
    part: str = ""
    statistics: Mapping[str, stats.Estimate] = field(default_factory=dict)  # the first is the headline
    p_for: float = 1.0  # one-sided, as is `p_against`
    p_against: float = 1.0
    vetoed: bool = False  # a further requirement for support, which `note` names, is not met


def all_of(*p_values: float) -> float:
    """The p for "every one of these holds"."""
    return max(p_values)


def any_of(*p_values: float) -> float:
    return min(1.0, len(p_values) * min(p_values))


def judge(findings: Sequence[Finding]) -> dict[str, pd.DataFrame]:
    findings = sorted(findings, key=lambda finding: finding.claim)
    # Two-sided, so that before correction a verdict agrees with the 95% intervals.
    p = np.array([min(1.0, 2 * min(f.p_for, f.p_against)) if f.statistics else np.nan for f in findings])
    adjusted = np.full_like(p, np.nan)
    adjusted[~np.isnan(p)] = stats.holm(p[~np.isnan(p)])

    verdicts, evidence = [], []
    for finding, raw, corrected in zip(findings, p, adjusted, strict=True):
        key = {"claim": finding.claim, "model": finding.subject, "part": finding.part}
        rows = [{"statistic": name} | estimate.columns("estimate") for name, estimate in finding.statistics.items()]
        evidence += [key | row for row in rows]
        verdict = {"statement": CLAIMS[finding.claim], "verdict": _verdict(finding, corrected), "reason": finding.note}
        verdicts.append(key | verdict | (rows[0] if rows else {}) | {"p": raw, "p_holm": corrected})
    key_columns, estimates = ["claim", "model", "part"], ["statistic", "estimate", "estimate_low", "estimate_high"]
    return {
        "verdicts": pd.DataFrame(
            verdicts, columns=[*key_columns, "statement", "verdict", *estimates, "p", "p_holm", "reason"]
        ),
        "verdicts_evidence": pd.DataFrame(evidence, columns=[*key_columns, *estimates]),
    }


def _verdict(finding: Finding, p_holm: float) -> str:
    if not finding.statistics:
        return "not testable"
    if p_holm > stats.ALPHA:
        return "inconclusive"
    if finding.p_against < finding.p_for:
        return "contradicted"
    return "inconclusive" if finding.vetoed else "supported"
