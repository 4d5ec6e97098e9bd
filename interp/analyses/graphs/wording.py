"""What a graph says of itself, in a terminal, under its figure and on its page."""

from typing import Any

import pandas as pd

from interp.plots.maps import visible
from interp.plots.wording import number


def heading(summary: Any) -> str:
    """Say what a graph explains, from the one row of its `graph_summary`."""
    return f"Why {summary.model} gives “{visible(summary.answer)}” a probability of {number(summary.probability)}"


def checks(summary: Any) -> list[str]:
    """Say in a few sentences how much a graph leaves unexplained, and whether its predictions hold."""
    sentences = []
    if pd.notna(summary.error_share):
        sentences.append(
            f"Errors, which the transcoders fail to explain, have {summary.error_share:.0%} of the inputs' influence."
        )
    if summary.untraced_share >= 0.005:
        sentences.append(
            f"{summary.untraced_share:.0%} of the answer's influence stops at features that were not traced."
        )
    if not summary.measured_nodes:
        return [*sentences, "No exact effects were measured, so the predictions are unchecked."]
    correlations = {"all nodes": summary.correlation, "the features": summary.feature_correlation}
    known = [f"{number(r)} over {nodes}" for nodes, r in correlations.items() if pd.notna(r)]
    if known:
        sentences.append(f"Predicted and exact effects correlate at {', and '.join(known)}.")
    return [*sentences, f"The graph misleads at {summary.misleading_nodes:,} of {summary.measured_nodes:,} nodes."]


def comparison_name(table: str, row: Any) -> str:
    """Name the relation or the score of a row of `relation_pairs` or `score_pairs`."""
    what = f"Relation {row.relation}" if table == "relation_pairs" else f"Score of head {row.head}"
    query = f"“{visible(row.query_token)}” at {row.query}"
    key = f"“{visible(row.key_token)}” at {row.key}"
    return f"{what} in layer {row.layer}, from {query} to {key}"


def by_comparison(pairs: pd.DataFrame) -> list[pd.DataFrame]:
    """Divide a table of pairs into the rows of each relation or score."""
    return [rows for _, rows in pairs.groupby((pairs["rank"] == 1).cumsum())]
