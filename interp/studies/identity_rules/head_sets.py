"""Reading the tables of an intervention, to compare the target's set of heads with its control sets."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from interp import stats
from interp.data.prompts import POOLED
from interp.studies.identity_rules.thresholds import beside_threshold
from interp.studies.identity_rules.verdicts import AT_MOST_ALPHA, FEWEST_CONTROLS, Requirement

CONTROL_SETS = "control sets"
RANK = "rank among the sets, as a share of them"
LEAD = "p of the heads' lead, one by one"


def in_prose(heads: str) -> str:
    """Write the heads `0.2,0.20` as `L0H2, L0H20`, since in a sentence they would read as one number twice."""
    return re.sub(r"(\d+)\.(\d+)", r"L\1H\2", heads).replace(",", ", ")


def why_untestable(rows: pd.DataFrame) -> str:
    """Give the reason if these `interventions_prompts` lack a target or controls, and otherwise empty text."""
    if rows.empty:
        return "No head both routes significantly above zero and copies what it attends to."
    if not (rows.condition == "control").any():
        return "There are no control sets."
    return ""


def _too_few_controls(count: int) -> str:
    """Give the reason if so few control sets cannot decide a claim, and otherwise empty text."""
    if count >= FEWEST_CONTROLS:
        return ""
    return (
        f"Too few control sets: {count}, where {FEWEST_CONTROLS} are needed. "
        f"Any set of heads would come first among these one time in {count + 1}."
    )


def is_under(rows: pd.DataFrame, mode: str, scale: float | None = None) -> pd.Series:
    """Mark the rows that have this mode and, if one is given, this scale."""
    has_mode = rows["mode"] == mode
    if scale is None:
        return has_mode
    return has_mode & np.isclose(rows.scale, scale)


def by_prompt(rows: pd.DataFrame, values: pd.Series, mode: str, scale: float | None = None) -> pd.DataFrame:
    """Make a row for each prompt, with its value at `baseline`, under the `target`, and under the mean `control`."""
    is_wanted = (rows.condition == "baseline") | is_under(rows, mode, scale)
    table = rows.assign(value=values.astype(float))[is_wanted]
    table = table.astype({"rule": str, "condition": str})
    return table.pivot_table(values="value", index=["trial", "set", "rule"], columns="condition").reset_index()


def target_and_controls(summary: pd.DataFrame, mode: str, scale: float | None = None) -> pd.DataFrame:
    """Select the pooled rows of one condition: first the target's, and then each control's."""
    return summary[(summary.rule == POOLED) & is_under(summary, mode, scale)]


@dataclass(frozen=True)
class Standing:
    """A standing says how the target's heads compare with other heads."""

    note: str
    facts: dict[str, float]
    requirements: list[Requirement]


def standing_out(heads: pd.Series, scores: pd.Series, peers: pd.DataFrame, peer_scores: pd.Series) -> Standing:
    """Test whether the target's heads stand out among their control sets and their peers.

    Beating the controls' mean is not enough, as half of all sets do. Neither is a rank among them, as they share heads.

    Args:
        heads: The heads of each set, with the target first.
        scores: Each set's score. A higher one is better.
        peers: The single heads of the target's layers and streams.
        peer_scores: Each peer's score when it is edited alone.
    """
    rank = int((scores >= scores.iloc[0]).sum())
    groups = peers.groupby(["layer", "stream"]).ngroup()
    p = min(1.0, 2 * stats.p_among_peers(peer_scores, peers.chosen, groups))
    sets = len(heads)
    low_rank = f"The heads rank {rank} of {sets}, which is not in the top {stats.ALPHA:.0%}."
    written_p = beside_threshold(p, [stats.ALPHA])
    chance_lead = f"One by one, their lead over the other heads of their layers may be chance (p = {written_p})."
    return Standing(
        note=f"Heads {in_prose(heads.iloc[0])} rank {rank} of {sets} sets.",
        facts={CONTROL_SETS: sets - 1, RANK: rank / sets, LEAD: p},
        requirements=[
            Requirement(CONTROL_SETS, f"at least {FEWEST_CONTROLS}", _too_few_controls(sets - 1), is_essential=True),
            Requirement(RANK, AT_MOST_ALPHA, low_rank if rank > stats.ALPHA * sets else ""),
            Requirement(LEAD, AT_MOST_ALPHA, chance_lead if p > stats.ALPHA else ""),
        ],
    )
