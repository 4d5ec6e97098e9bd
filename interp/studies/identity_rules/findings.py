"""What a study found, in sentences that are made from its own tables."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.data.sampler import STAGES
from interp.plots.evidence import is_estimated
from interp.plots.heads import head_names
from interp.plots.wording import p_value
from interp.results.result import Result
from interp.results.tables import Tables
from interp.studies.identity_rules.head_sets import CONTROL_SETS, in_prose
from interp.studies.identity_rules.thresholds import beside_threshold, bounds_in, interval_beside_threshold
from interp.studies.identity_rules.verdicts import CLAIMS, CORRECTED_P, PAIR_CLAIMS

VERDICTS = ("supported", "contradicted", "inconclusive", "not testable")
_ALIKE = " (ρ = "  # in the name of a model whose items were made alike
_WIDTH = 110  # characters of a terminal's line
_UNBREAKABLE = "\0"  # stands for a space while a line is wrapped
# What a verdict on claim 1 or 3 says of the DAT.
_MEANINGS = {
    1: {"supported": "is less accurate", "contradicted": "is more accurate"},
    3: {"supported": "makes more wrong copies", "contradicted": "makes fewer wrong copies"},
}
_UNDECIDED = {1: "is not clearly more or less accurate", 3: "makes neither clearly more wrong copies nor fewer"}
_BESIDE_ITS_BASELINE = {
    "supported": "less accurate than",
    "contradicted": "more accurate than",
    "inconclusive": "not clearly more or less accurate than",
    "not testable": "as accurate as",  # since neither errs
}
_STEPS = {1: "one of the task's three steps", 2: "two of the task's three steps", 3: "all three of the task's steps"}


@dataclass(frozen=True)
class Statement:
    """A statement is a sentence or two, with the names of the tables that hold its numbers."""

    text: str
    tables: Sequence[str]


def main_finding(tables: Tables) -> Statement:
    """Say in one sentence, with no term of this project's, what the study found."""
    accuracies = _at_most_shots(tables["behaviour"]).set_index("model").accuracy
    verdicts = applicable(tables["verdicts"])
    compared = _tested_pairs(verdicts).model.unique()
    of_pairs = verdicts[verdicts.model.isin(compared)]
    if len(compared):
        accuracies = accuracies[[model for pair in compared for model in models_of_pair(pair)]]
    if len(compared) == 1:
        outcome = _one_pair(of_pairs, accuracies)
    elif len(compared):
        outcome = _several_pairs(of_pairs[of_pairs.claim == 1])
    else:
        outcome = _models_alone(verdicts[verdicts.claim == 6], accuracies)

    are_alike = [_ALIKE in model for model in accuracies.index]
    task = "Asked to infer a rule from a few examples"
    if any(are_alike):
        task += " that were made confusing on purpose" + ("" if all(are_alike) else " for some models")
    return Statement(f"{task}, {outcome}.", ["behaviour", "verdicts"])


def _one_pair(verdicts: pd.DataFrame, accuracies: pd.Series) -> str:
    """Compare a DAT with its baseline. `accuracies` has the DAT's first."""
    comparison = _BESIDE_ITS_BASELINE[verdicts.verdict[verdicts.claim == 1].item()]
    shares = " against ".join(map(_percent, accuracies))
    clause = f"a Dual Attention Transformer (DAT) was {comparison} an ordinary Transformer ({shares} right)"
    stages = verdicts.verdict[verdicts.claim == 2].value_counts()
    differences = []
    if "supported" in stages:
        differences.append(f"concentrated {_STEPS[stages['supported']]} in fewer attention heads")
    if "contradicted" in stages:
        differences.append(f"spread {_STEPS[stages['contradicted']]} over more attention heads")
    return f"{clause}, and it {_listed(differences)}" if differences else clause


def _several_pairs(on_accuracy: pd.DataFrame) -> str:
    comparisons = [_BESIDE_ITS_BASELINE[verdict] for verdict in VERDICTS if verdict in set(on_accuracy.verdict)]
    if len(comparisons) == 1:
        return f"each Dual Attention Transformer (DAT) was {comparisons[0]} the ordinary Transformer paired with it"
    first, *others = comparisons
    rest = _listed([f"{comparison} it in others" for comparison in others])
    return f"a Dual Attention Transformer (DAT) was {first} an ordinary Transformer in some pairs of models, but {rest}"


def _models_alone(on_ablation: pd.DataFrame, accuracies: pd.Series) -> str:
    """Say how accurate the models are, and whether ablation hurts them, for a study that compares no pair."""
    is_one = len(accuracies) == 1
    shares = " to ".join(dict.fromkeys([_percent(accuracies.min()), _percent(accuracies.max())]))
    clause = f"the {'model' if is_one else 'models'} gave the right answer {shares} of the time"
    are_hurt = on_ablation.verdict == "supported"
    if not are_hurt.any():
        return clause
    who = "relied" if are_hurt.all() else "some relied"
    return f"{clause}, and {who} on a few attention heads that look at that answer"


def _percent(share: float) -> str:
    return f"{beside_threshold(100 * share, [0, 100], decimals=0)}%"


def findings(tables: Tables) -> list[Statement]:
    """Say in sentences how accurate the models are, how each pair differs, and where their stages lie."""
    statements = _accuracy(tables)
    for name, rows in _tested_pairs(applicable(tables["verdicts"])).groupby("model", sort=False):
        statements.append(Statement(_pair(str(name), rows), ["verdicts"]))
    if "stages" in tables:
        for model, rows in tables["stages"].groupby("model", sort=False):
            statements.append(Statement(_stages_of(str(model), rows), ["stages"]))
    return statements


def _tested_pairs(verdicts: pd.DataFrame) -> pd.DataFrame:
    return verdicts[verdicts.claim.isin(PAIR_CLAIMS) & (verdicts.verdict != "not testable")]


def models_of_pair(name: str) -> tuple[str, str]:
    """Give the names of the DAT and the baseline, from their pair's name."""
    dat, _, baseline = name.partition(" against ")
    return dat, baseline


def conclusions(result: Result) -> list[str]:
    """Write the findings, and then a line for each claim, wrapped for a terminal."""
    tables = result.tables
    lines = ["What was found", main_finding(tables).text]
    lines += [f"- {statement.text}" for statement in findings(tables)]
    lines += ["", "The claims"]
    for number, claim in CLAIMS.items():
        lines.append(f"{number}. {claim.statement} {outcome_of(tables['verdicts'], number)}")
    return [_wrapped(line) for line in lines]


def outcome_of(verdicts: pd.DataFrame, claim: int) -> str:
    """Say which models have each verdict on a claim."""
    rows = applicable(verdicts[verdicts.claim == claim])
    sentences = [_who_has_verdict(verdict, rows) for verdict in VERDICTS if verdict in set(rows.verdict)]
    return " ".join(sentences) or f"Not tested. {reasons(verdicts, claim)}"


def _wrapped(line: str) -> str:
    """Wrap a line, without parting a model's name from its similarity."""
    line = line.replace(_ALIKE, _ALIKE.replace(" ", _UNBREAKABLE))
    wrapped = textwrap.fill(line, _WIDTH, subsequent_indent="   ", break_on_hyphens=False)
    return wrapped.replace(_UNBREAKABLE, " ")


def applicable(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Leave out the rows in which a claim is not about such a model."""
    return verdicts[verdicts.applies] if "applies" in verdicts else verdicts


def reasons(verdicts: pd.DataFrame, claim: int) -> str:
    """Join the distinct reasons that a claim's rows give."""
    return " ".join(verdicts.reason[verdicts.claim == claim].unique())


def written_evidence(row: Mapping[Any, Any]) -> str:
    """Write the number in a row of `verdicts_evidence`, with its interval, so that its side of its threshold shows."""
    value = row["estimate"]
    if row["statistic"].startswith(CORRECTED_P) and value < 0.001:
        return p_value(value)
    bounds = bounds_in(row["threshold"]) or [0]
    decimals = 0 if row["statistic"] == CONTROL_SETS else 3
    return interval_beside_threshold(value, row["estimate_low"], row["estimate_high"], bounds, decimals)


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


def _at_most_shots(behaviour: pd.DataFrame) -> pd.DataFrame:
    return behaviour[(behaviour.rule == "all") & (behaviour.shots == behaviour.shots.max())]


def _accuracy(tables: Tables) -> list[Statement]:
    """Give the models' accuracies. Those whose items were made alike had a harder task, and so are listed apart."""
    rows = _at_most_shots(tables["behaviour"])
    shots = int(rows.shots.max())
    share = f"the share of right answers after {shots} {'examples' if shots > 1 else 'example'}"
    are_alike = rows.model.str.contains(_ALIKE, regex=False)
    statements = []
    if are_alike.any():
        handicap = "With items that were made alike on purpose, so that a model errs (ρ is how alike)"
        statements.append(Statement(f"{handicap}, {share}: {_accuracies(rows[are_alike])}.", ["behaviour"]))
    as_they_are = {"behaviour": rows[~are_alike]}
    if "similarity" in tables:
        as_they_are["similarity"] = tables["similarity"].query("rule == 'all' and similarity == 0")
    as_they_are = {name: of_table for name, of_table in as_they_are.items() if len(of_table)}
    if as_they_are:
        opening = f"With items as they are, {share}" if are_alike.any() else share.capitalize()
        statements.append(Statement(f"{opening}: {_accuracies(pd.concat(as_they_are))}.", list(as_they_are)))
    return statements


def _accuracies(rows: pd.DataFrame) -> str:
    return _listed(
        f"{row.model} {row.accuracy:.2f}{_interval(row.accuracy_low, row.accuracy_high)} of {row.n:,} prompts"
        for row in rows.itertuples()
    )


def _interval(low: float, high: float) -> str:
    return "" if pd.isna(low) else f" [{low:.2f}, {high:.2f}]"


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
    heads = [f"{in_prose(name)} for {stage}" for stage, name in zip(present, head_names(largest), strict=True)]
    sentence = f"In {model}, the largest significant heads are {_listed(heads)}."
    if missing:
        return f"{sentence} No single head is significant for {_listed(missing, 'or')}."
    steps_in_depth = largest.layer.diff().dropna()
    if (steps_in_depth > 0).all():
        return f"{sentence} Each is deeper than the last."
    return f"{sentence} They are not in order of depth."


def _pair(name: str, rows: pd.DataFrame) -> str:
    """Say how a DAT differs from its baseline, from their verdicts on claims 1 to 3."""
    dat, baseline = models_of_pair(name)
    differences = []
    for row in rows[rows.claim != 2].itertuples():
        meaning = _MEANINGS[row.claim].get(row.verdict, _UNDECIDED[row.claim])
        _, _, subtraction = row.statistic.rpartition(", ")
        gap = interval_beside_threshold(row.estimate, row.estimate_low, row.estimate_high, [0], decimals=2)
        differences.append(f"{meaning} ({subtraction}: {gap})")
    for verdict, word in (("supported", "more"), ("contradicted", "less")):
        stages = rows.part[(rows.claim == 2) & (rows.verdict == verdict)]
        if len(stages):
            differences.append(f"has {word} specialised heads for {_listed(stages)}")
    return f"Beside {baseline}, {dat} {_listed(differences) or 'shows no clear difference'}."


def _listed(words: Iterable[str], joined_by: str = "and") -> str:
    """Join words as a sentence does: "a, b and c"."""
    words = list(words)
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {joined_by} {words[-1]}"
