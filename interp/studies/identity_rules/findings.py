"""What a study found, in sentences that are made from its own tables."""

import textwrap
from collections.abc import Iterable

import pandas as pd

from interp.data.sampler import STAGES
from interp.plots.evidence import is_estimated
from interp.plots.heads import head_names
from interp.results.result import Result
from interp.results.tables import Tables
from interp.studies.identity_rules.verdicts import CLAIMS, PAIR_CLAIMS

VERDICTS = ("supported", "contradicted", "inconclusive", "not testable")
_WIDTH = 110  # characters of a terminal's line
_UNBREAKABLE = "\0"  # stands for a space while a line is wrapped
# What a verdict on claim 1 or 3 says of the DAT.
_MEANINGS = {
    1: {"supported": "is less accurate", "contradicted": "is more accurate"},
    3: {"supported": "makes more wrong copies", "contradicted": "makes fewer wrong copies"},
}
_UNDECIDED = {1: "is not clearly more or less accurate", 3: "makes neither clearly more wrong copies nor fewer"}


def findings(result: Result) -> list[str]:
    """Say in sentences how accurate the models are, where their stages lie, and how each pair differs."""
    tables = result.tables
    verdicts = applicable(tables["verdicts"])
    sentences = [_accuracy(tables)]
    if "stages" in tables:
        sentences += [_stages_of(str(model), rows) for model, rows in tables["stages"].groupby("model", sort=False)]
    of_pairs = verdicts[verdicts.claim.isin(PAIR_CLAIMS) & (verdicts.verdict != "not testable")]
    sentences += [_pair(str(name), rows) for name, rows in of_pairs.groupby("model", sort=False)]
    if "similarity" in tables:
        sentences.append(_similarity(tables["similarity"]))
    return sentences


def conclusions(result: Result) -> list[str]:
    """Write the findings, and then a line for each claim, wrapped for a terminal."""
    verdicts = result.tables["verdicts"]
    lines = ["What was found"]
    lines += [f"- {sentence}" for sentence in findings(result)]
    lines += ["", "The claims"]
    for number, claim in CLAIMS.items():
        rows = applicable(verdicts[verdicts.claim == number])
        sentences = [_who_has_verdict(verdict, rows) for verdict in VERDICTS if verdict in set(rows.verdict)]
        outcome = " ".join(sentences) or f"Not tested. {reasons(verdicts, number)}"
        lines.append(f"{number}. {claim.statement} {outcome}")
    return [_wrapped(line) for line in lines]


def _wrapped(line: str) -> str:
    """Wrap a line, without parting a model's name from its similarity."""
    label = " (ρ = "
    line = line.replace(label, label.replace(" ", _UNBREAKABLE))
    wrapped = textwrap.fill(line, _WIDTH, subsequent_indent="   ", break_on_hyphens=False)
    return wrapped.replace(_UNBREAKABLE, " ")


def applicable(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Leave out the rows in which a claim is not about such a model."""
    return verdicts[verdicts.applies] if "applies" in verdicts else verdicts


def reasons(verdicts: pd.DataFrame, claim: int) -> str:
    """Join the distinct reasons that a claim's rows give."""
    return " ".join(verdicts.reason[verdicts.claim == claim].unique())


def _who_has_verdict(verdict: str, of_claim: pd.DataFrame) -> str:
    """Name the models, or the stages, for which a claim has this verdict."""
    rows = of_claim[of_claim.verdict == verdict]
    # Where there is only one pair, the findings have named it.
    if of_claim.model.nunique() == 1 and of_claim.claim.iloc[0] in PAIR_CLAIMS:
        if not rows.part.any():
            return f"{verdict.capitalize()}."
        return f"{verdict.capitalize()} for {_listed(rows.part)}."
    names = [f"{row.model} ({row.part})" if row.part else row.model for row in rows.itertuples()]
    return f"{verdict.capitalize()} for {_listed(names)}."


def _accuracy(tables: Tables) -> str:
    rows = tables["behaviour"].query("rule == 'all'")
    shots = int(rows.shots.max())
    accuracies = [
        f"{row.model} {_estimate(row.accuracy, row.accuracy_low, row.accuracy_high)}"
        for row in rows[rows.shots == shots].itertuples()
    ]
    examples = "examples" if shots > 1 else "example"
    return f"The share of right answers after {shots} {examples}: {_listed(accuracies)}."


def _stages_of(model: str, rows: pd.DataFrame) -> str:
    """Name the largest significant head of each stage. How many are significant says more of the sample's size."""
    if is_estimated(rows).all():
        return f"In {model}, the heads' effects were estimated from gradients, and not tested."
    toward_target = rows[rows.significant & (rows.effect > 0)].sort_values("effect")
    largest = toward_target.groupby("stage", observed=True)[["layer", "head"]].last()
    present = [stage for stage in STAGES if stage in largest.index]
    missing = [stage for stage in STAGES if stage not in largest.index]
    if not present:
        return f"In {model}, no single head is significant for any stage."
    largest = largest.loc[present]
    heads = [f"{name} for {stage}" for stage, name in zip(present, head_names(largest), strict=True)]
    sentence = f"In {model}, the largest significant heads are {_listed(heads)}."
    if missing:
        return f"{sentence} No single head is significant for {_listed(missing, 'or')}."
    steps_in_depth = largest.layer.diff().dropna()
    if (steps_in_depth > 0).all():
        return f"{sentence} Each is deeper than the last."
    return f"{sentence} They are not in order of depth."


def _pair(name: str, rows: pd.DataFrame) -> str:
    """Say how a DAT differs from its baseline, from their verdicts on claims 1 to 3."""
    dat, _, baseline = name.partition(" against ")
    differences = []
    for row in rows[rows.claim != 2].itertuples():
        meaning = _MEANINGS[row.claim].get(row.verdict, _UNDECIDED[row.claim])
        sign = -1 if row.claim == 1 else 1  # claim 1's statistic is the baseline's minus the DAT's
        low, high = sorted((sign * row.estimate_low, sign * row.estimate_high))
        differences.append(f"{meaning} ({_estimate(sign * row.estimate, low, high, '+')})")
    for verdict, word in (("supported", "more"), ("contradicted", "less")):
        stages = rows.part[(rows.claim == 2) & (rows.verdict == verdict)]
        if len(stages):
            differences.append(f"has {word} specialised heads for {_listed(stages)}")
    return f"Beside {baseline}, {dat} {_listed(differences) or 'shows no clear difference'}."


def _similarity(curves: pd.DataFrame) -> str:
    unchanged = curves.query("rule == 'all' and similarity == 0")
    accuracies = [f"{accuracy:.2f}" for accuracy in unchanged.accuracy]
    return (
        "ρ is how alike the items were made, so that a model errs. With items as they are, the share of right answers "
        f"is {_listed(accuracies)}."
    )


def _estimate(value: float, low: float, high: float, sign: str = "") -> str:
    interval = "" if pd.isna(low) else f" [{low:z.2f}, {high:z.2f}]"
    return f"{value:{sign}z.2f}{interval}".replace("-", "−")


def _listed(words: Iterable[str], joined_by: str = "and") -> str:
    """Join words as a sentence does: "a, b and c"."""
    words = list(words)
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {joined_by} {words[-1]}"
