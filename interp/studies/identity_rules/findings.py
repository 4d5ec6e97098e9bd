"""What a study found, in sentences that are made from its own tables."""

import textwrap
from collections.abc import Iterable

import pandas as pd

from interp.data.sampler import STAGES
from interp.plots.heads import head_names
from interp.results.result import Result
from interp.results.tables import Tables
from interp.studies.identity_rules.verdicts import CLAIMS

VERDICTS = ("supported", "contradicted", "inconclusive", "not testable")
_WIDTH = 110  # characters of a terminal's line
# For a claim on a pair: what it means if it is supported, if it is contradicted, and otherwise.
_OF_A_PAIR = {
    1: ("is less accurate", "is more accurate", "is not clearly more or less accurate"),
    3: ("makes more wrong copies", "makes fewer wrong copies", "makes neither clearly more wrong copies nor fewer"),
}


def findings(result: Result) -> list[str]:
    tables, verdicts = result.tables, applicable(result.tables["verdicts"])
    pairs = verdicts[(verdicts.claim <= 3) & (verdicts.verdict != "not testable")].groupby("model", sort=False)
    return [_accuracy(tables), *_stages(tables), *(_pair(str(name), rows) for name, rows in pairs), *_similar(tables)]


def conclusions(result: Result) -> list[str]:
    """The findings and a line for each claim, for a terminal."""
    lines, verdicts = ["What was found", *(f"- {each}" for each in findings(result))], result.tables["verdicts"]
    lines += ["", "The claims"]
    for number, claim in CLAIMS.items():
        rows = applicable(verdicts).query("claim == @number")
        judged = " ".join(_judged(verdict, rows) for verdict in VERDICTS if verdict in set(rows.verdict))
        why = " ".join(verdicts.reason[verdicts.claim == number].unique())
        lines.append(f"{number}. {claim.statement} {judged or f'Not tested. {why}'}")
    unbroken = (line.replace(" (ρ = ", "\0(ρ\0=\0") for line in lines)
    return [
        textwrap.fill(x, _WIDTH, subsequent_indent="   ", break_on_hyphens=False).replace("\0", " ") for x in unbroken
    ]


def applicable(verdicts: pd.DataFrame) -> pd.DataFrame:
    return verdicts[verdicts.applies] if "applies" in verdicts else verdicts


def _judged(verdict: str, rows: pd.DataFrame) -> str:
    own = rows[rows.verdict == verdict]
    if rows.model.nunique() == 1 and rows.claim.iloc[0] <= 3:  # the findings have named the one pair
        return verdict.capitalize() + f" for {_listed(own.part)}" * bool(own.part.any()) + "."
    names = (f"{row.model} ({row.part})" if row.part else row.model for row in own.itertuples())
    return f"{verdict.capitalize()} for {_listed(names)}."


def _accuracy(tables: Tables) -> str:
    rows = tables["behaviour"].query("rule == 'all'")
    rows = rows[rows.shots == rows.shots.max()]
    each = (f"{row.model} {_estimate(row.accuracy, row.accuracy_low, row.accuracy_high)}" for row in rows.itertuples())
    shots = int(rows.shots.iloc[0])
    return f"The share of right answers after {shots} example{'s' * (shots > 1)}: {_listed(each)}."


def _stages(tables: Tables) -> list[str]:
    if "stages" not in tables:
        return []
    return [_stages_of(str(model), rows) for model, rows in tables["stages"].groupby("model", sort=False)]


def _stages_of(model: str, rows: pd.DataFrame) -> str:
    """Name the largest significant head of each stage. How many are significant says more of the sample's size."""
    toward_target = rows[rows.significant & (rows.effect > 0)].sort_values("effect")
    largest = toward_target.groupby("stage", observed=True)[["layer", "head"]].last()
    found = largest.loc[[stage for stage in STAGES if stage in largest.index]]
    missing = [stage for stage in STAGES if stage not in found.index]
    if found.empty:
        return f"In {model}, no single head is significant for any stage."
    heads = (f"{name} for {stage}" for stage, name in zip(found.index, head_names(found), strict=True))
    sentence = f"In {model}, the heads with the largest effects are {_listed(heads)}."
    if missing:
        return f"{sentence} No single head is significant for {_listed(missing, 'or')}."
    is_in_order = (found.layer.diff().dropna() > 0).all()
    return f"{sentence} {'Each is deeper than the last' if is_in_order else 'They are not in order of depth'}."


def _pair(name: str, rows: pd.DataFrame) -> str:
    (dat, _, baseline), parts = name.partition(" against "), []
    for row in rows[rows.claim != 2].itertuples():
        meaning = _OF_A_PAIR[row.claim][min(VERDICTS.index(row.verdict), 2)]
        sign = -1 if row.claim == 1 else 1  # whose statistic is the baseline's less the DAT's
        low, high = sorted((sign * row.estimate_low, sign * row.estimate_high))
        parts.append(f"{meaning} ({_estimate(sign * row.estimate, low, high, '+')})")
    for verdict, word in (("supported", "more"), ("contradicted", "less")):
        if len(stages := rows.part[(rows.claim == 2) & (rows.verdict == verdict)]):
            parts.append(f"has {word} specialised heads for {_listed(stages)}")
    return f"Beside {baseline}, {dat} {_listed(parts) or 'shows no clear difference'}."


def _similar(tables: Tables) -> list[str]:
    if "similarity" not in tables:
        return []
    plain = tables["similarity"].query("rule == 'all' and similarity == 0").accuracy
    return [
        "ρ is how alike the items were made, so that a model errs. With items as they are, the share of right answers "
        f"is {_listed(f'{each:.2f}' for each in plain)}."
    ]


def _estimate(value: float, low: float, high: float, sign: str = "") -> str:
    interval = "" if pd.isna(low) else f" [{low:z.2f}, {high:z.2f}]"
    return f"{value:{sign}z.2f}{interval}".replace("-", "−")


def _listed(words: Iterable[str], joined_by: str = "and") -> str:
    *first, last = list(words) or [""]
    return f"{', '.join(first)} {joined_by} {last}" if first else last
