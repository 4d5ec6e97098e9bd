"""What a graph's features mean: the tokens that each promotes, and the texts in which it is active."""

from functools import cache, partial

import pandas as pd
import torch
from torch import Tensor

from interp.analyses.features.examples import top_examples
from interp.analyses.graphs.tables import token_text
from interp.analyses.harvests.store import Harvest
from interp.data.corpus import CorpusLike
from interp.edits import At
from interp.engine.experiment import Experiment
from interp.engine.frozen import FEATURE, FrozenRun
from interp.models.nn.kernels import linear
from interp.results.tables import Tables

_PROMOTED = 5  # tokens for each feature, and as many that it suppresses
_EXAMPLES = 5
_LOGITS_AT_ONCE = 2**22


def _distinct_features(nodes: pd.DataFrame) -> pd.DataFrame:
    return nodes[nodes.kind == FEATURE].drop_duplicates(["layer", "unit"])


def promoted(run: FrozenRun, nodes: pd.DataFrame) -> pd.DataFrame:
    """List the tokens whose logits each feature raises most directly, at ranks 1 and up, and lowers, at −1 and down.

    A `value` is for an activation of 1 at the last token. `nodes` is indexed by the nodes' numbers.
    """
    model = run.model
    text_of = cache(partial(token_text, model))
    features = _distinct_features(nodes)
    count = min(_PROMOTED, model.n_outputs // 2)
    ranks = [*range(1, count + 1), *range(-1, -count - 1, -1)]
    rows = []
    at_once = max(1, _LOGITS_AT_ONCE // model.n_outputs)
    for start in range(0, len(features), at_once):
        some = features.iloc[start : start + at_once]
        logits = _direct_logits(run, some)
        ids = torch.cat([logits.topk(count).indices, logits.topk(count, largest=False).indices], dim=1)
        values = logits.gather(1, ids) - logits.mean(1, keepdim=True)
        for feature, feature_ids, feature_values in zip(some.itertuples(), ids.tolist(), values.tolist(), strict=True):
            for rank, token_id, value in zip(ranks, feature_ids, feature_values, strict=True):
                rows.append((feature.layer, feature.unit, rank, text_of(token_id), value))
    columns = {"layer": int, "unit": int, "rank": int, "token": str, "value": float}
    return pd.DataFrame(rows, columns=list(columns)).astype(columns)


def _direct_logits(run: FrozenRun, features: pd.DataFrame) -> Tensor:
    """Pass the features' decoders through the frozen final norm and the unembedding, to give [feature, vocab]."""
    decoders = []
    for number, layer in features.layer.items():
        frozen = run.layers[layer]
        index = number - frozen.columns.features.start
        decoders.append(frozen.directions.decoders(slice(index, index + 1)))
    written = torch.cat(decoders)
    norm = run.model.ln_final
    if norm.weight is not None:
        written = norm.centre(written) * norm.weight / norm.scale(run.last_stream[-1])
    return linear(written, run.model.unembed.weight)


def activity(run: FrozenRun, nodes: pd.DataFrame) -> pd.DataFrame:
    """List every position of the prompt at which a shown feature is active, whether or not that node is shown."""
    active = run.nodes.loc[run.nodes.kind == FEATURE, ["layer", "unit", "position", "activation"]]
    of_shown = active.merge(_distinct_features(nodes)[["layer", "unit"]])
    return of_shown.astype({"layer": int, "unit": int, "activation": float})


def examples(experiment: Experiment, nodes: pd.DataFrame, text: CorpusLike | Harvest | None) -> Tables:
    """Scan a corpus for each shown feature's strongest examples, and list their tokens."""
    if text is None:
        return {}
    features = _distinct_features(nodes)
    columns = ["layer", "unit", "rank", "position", "token", "value", "chosen"]
    if features.empty:
        return {"graph_examples": pd.DataFrame(columns=columns)}
    places = [At(site, int(layer), rows.unit.tolist()) for (site, layer), rows in features.groupby(["site", "layer"])]
    scanned = top_examples(experiment, places, text=text, k=_EXAMPLES)  # type: ignore[arg-type]
    tokens = scanned.tables["top_examples_tokens"]
    # A feature that is seldom active has examples whose value is 0, and those show nothing.
    is_a_peak = tokens.chosen & (tokens.value > 0)
    has_a_peak = is_a_peak.groupby([tokens.layer, tokens.unit, tokens["rank"]]).transform("any")
    return {"graph_examples": tokens.loc[has_a_peak, columns].reset_index(drop=True)}
