"""The tables of a graph's nodes and edges, and of how far it can be trusted."""

import numpy as np
import pandas as pd
import torch

from interp.engine.attribution_graph import Answers, Pruned, Trace
from interp.engine.frozen import ERROR, FEATURE, LOGIT, TOKEN, FrozenRun
from interp.models.model import HookedModel
from interp.stats.correlations import correlation

# A node misleads if its prediction and its effect differ by more than both of these.
MISLEADING_GAP = 0.1  # in logits, which changes the odds by a tenth
MISLEADING_SHARE = 0.5  # of the larger of the two

_NODE_COLUMNS = (
    "node kind layer position token influence predicted effect misleads unit activation probability bias pruned site"
)


def token_text(model: HookedModel, token_id: int) -> str:
    return model.answer_label(token_id) if model.has_tokenizer else f"#{token_id}"


def node_table(run: FrozenRun, answers: Answers, trace: Trace, pruned: Pruned) -> pd.DataFrame:
    """Describe the shown nodes. The table's index is their numbers, and their effects are still to be measured."""
    model = run.model
    answer_ids = answers.ids.tolist()
    numbers = pruned.nodes[: -len(answer_ids)]
    senders = run.nodes.loc[numbers.numpy()]
    prompt_tokens = np.array([token_text(model, token_id) for token_id in run.ids], dtype=object)
    all_paths = run.into_output(answers.leading_direction[None], through_features=True)[0].cpu()
    senders = senders.assign(token=prompt_tokens[senders.position], predicted=-all_paths[numbers].numpy())

    logits = pd.DataFrame(
        {
            "kind": LOGIT,
            "position": len(run.ids) - 1,
            "unit": pd.array(answer_ids, dtype="Int64"),
            "activation": trace.logit_values.cpu().numpy(),
            "token": [token_text(model, token_id) for token_id in answer_ids],
            "probability": answers.probabilities.cpu().numpy(),
            "site": "",
        },
        index=pruned.nodes[-len(answer_ids) :].numpy(),
    )
    nodes = pd.concat([senders, logits])
    nodes = nodes.assign(
        node=[_name(node.kind, node.layer, node.unit, node.position) for node in nodes.itertuples()],
        influence=trace.influence[pruned.nodes].numpy(),
        effect=np.nan,
        misleads=False,
        bias=pruned.biases.numpy(),
        pruned=pruned.left_out.numpy(),
    )
    nodes = nodes[_NODE_COLUMNS.split()]
    return nodes.astype(dict.fromkeys(nodes.select_dtypes("floating"), float))


def _name(kind: str, layer: int, unit: int, position: int) -> str:
    """Name a node much as a place is written in text: its kind, then its layer and unit, and then its position."""
    if kind == LOGIT:
        return f"{kind}:{unit}"
    if kind == TOKEN:
        return f"{kind}@{position}"
    if kind == FEATURE:
        return f"{kind}:{layer}:{unit}@{position}"
    return f"{kind}:{layer}@{position}"


def edge_table(nodes: pd.DataFrame, pruned: Pruned) -> pd.DataFrame:
    """List the shown edges, the most influential first. `nodes` is indexed by the nodes' numbers."""
    order = pruned.influences.argsort(descending=True, stable=True)
    names = nodes.node.to_numpy(dtype=object)
    columns = {
        "sender": names[torch.searchsorted(pruned.nodes, pruned.senders[order]).numpy()],
        "receiver": names[torch.searchsorted(pruned.nodes, pruned.receivers[order]).numpy()],
        "weight": pruned.weights[order].double().numpy(),
        "influence": pruned.influences[order].double().numpy(),
    }
    return pd.DataFrame(columns)


def summary_table(run: FrozenRun, answers: Answers, trace: Trace, pruned: Pruned) -> pd.DataFrame:
    """Say where the paths from the logits end, and how much of the graph is shown."""
    kinds = run.nodes.kind.to_numpy()
    influence = trace.influence[: run.n_nodes].numpy()
    is_untraced = trace.is_untraced[: run.n_nodes].numpy()
    shown = pruned.nodes[: -len(answers.ids)].numpy()
    answer_id = int(answers.ids[0])
    summary = {
        "answer": token_text(run.model, answer_id),
        "answer_id": answer_id,
        "probability": float(answers.probabilities[0]),
        "tokens": len(run.ids),
        "active_features": int((kinds == FEATURE).sum()),
        "traced_features": int(((kinds == FEATURE) & ~is_untraced).sum()),
        "error_share": _share(influence[kinds == ERROR], influence[kinds != FEATURE]),
        "untraced_share": float(influence[is_untraced].sum()),
        "shown_share": _share(influence[shown], influence),
        "largest_mismatch": trace.largest_mismatch,
    }
    return pd.DataFrame([summary])


def _share(part: np.ndarray, whole: np.ndarray) -> float:
    return float(part.sum() / whole.sum()) if whole.any() else np.nan


def misleads(predicted: pd.Series, effects: pd.Series) -> pd.Series:
    """Mark the predictions that have the wrong sign or are off by more than a factor of two, unless that is tiny."""
    gaps = (predicted - effects).abs()
    larger = np.maximum(predicted.abs(), effects.abs())
    return (gaps > MISLEADING_GAP) & (gaps > MISLEADING_SHARE * larger)


def agreement(nodes: pd.DataFrame) -> dict[str, float]:
    """Say how well the predictions agree with the exact effects. Nodes are not independent, so r has no interval."""
    features = nodes[nodes.kind == FEATURE]
    return {
        "measured_nodes": int(nodes.effect.notna().sum()),
        "misleading_nodes": int(nodes.misleads.sum()),
        "correlation": correlation(nodes.predicted, nodes.effect)["r"],
        "feature_correlation": correlation(features.predicted, features.effect)["r"],
    }
