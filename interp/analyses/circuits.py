"""Which edges carry a behaviour, and how much of it do they give alone?"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias, Unpack

import numpy as np
import pandas as pd

from interp import stats
from interp.arguments import Count, Pairs, Shots
from interp.data.options import Shared
from interp.data.prompts import Prompt
from interp.data.sampler import Stage
from interp.engine.circuits import FOLDS, Scores, best_edges, choose_pairs, pairs_for_edges, score_edges, shuffled_sets
from interp.engine.edges import Graph, Link
from interp.engine.experiment import Experiment
from interp.engine.metrics import Measure, Metric, require_slope
from interp.engine.patching import Method
from interp.engine.rewiring import run_circuits
from interp.errors import InterpError
from interp.io.records import Table
from interp.models.heads import Head
from interp.results.declaration import Printed, analysis
from interp.results.effects import shares_of_swing
from interp.results.result import Result
from interp.results.session import Models, as_list, run_analysis
from interp.results.summaries import identify, per_prompt, ranks_by_size, summarise
from interp.results.tables import Tables

Edges: TypeAlias = pd.DataFrame | Iterable[str | tuple[str, str]]
_RESAMPLES = 200


@analysis(
    keys={
        "circuit": "rule sender receiver",
        "circuit_faithfulness": "rule edges",
        "circuit_growth": "rule pairs",
        "circuit_summary": "",
    },
    printed=Printed(
        "model sender receiver effect effect_low effect_high method stability", "rule == 'all' and rank <= 20"
    ),
)
def circuit(
    model: Models,
    *,
    method: Method = "screen",
    metric: Metric = "margin",
    size: Count | None = None,
    greedy: bool = False,
    edges: Edges | None = None,
    curve: bool = True,
    data: Table | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Score every edge of a model, choose a circuit, and measure how faithful it is on held-out pairs.

    An edge's effect is the change in the metric when one receiver reads one sender's output from the donor, and
    everything later is recomputed. Senders are `embed`, a head (`9.6`) and an MLP (`mlp3`). Receivers are `9.6.q`,
    `9.6.k`, `9.6.v`, `mlp3` and `logits`; in a DAT also `relations1.q`, `relations1.k` and `symbols1`.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        method: `exact`; `gradient`; `integrated`, which averages the gradient over five points; or `screen`, which
            makes the largest of those estimates exact (three times the circuit's size), and checks a sample of the
            rest.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`.
        size: How many edges the circuit has. By default a thirtieth of all, from 30 to 1,000.
        greedy: Grow the circuit from the logits, so that every edge leads there. Otherwise take the largest effects.
        edges: Score only these, and skip the curve: pairs such as `("8.6", "9.9.q")`, or text such as
            `8.6->9.9.q,9.9->logits`.
        curve: Measure faithfulness.
        data: Your own pairs: a DataFrame or a file with the columns prompt, donor, correct and wrong, or as circuit
            papers name them. A donor is as long as its prompt. See `interp.sweep`.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.
        shots: How many solved examples come before the query.
        pairs: How many of the task's pairs.
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `circuit`: each edge's `effect`, its `method`, its `rank`, whether it is `in_circuit`, and its `stability`, the
        share of resamples of the pairs in which it is. `circuit_faithfulness`: `faithfulness` by the number of `edges`.
        `circuit_growth`: the same by the number of `pairs` that ranked them. `circuit_summary`: the model's shape and,
        for a screen, how many of the circuit's edges it may have `missed`. The result has `to_networkx` and `to_mib`.

    Example:
        >>> import interp
        >>> result = interp.circuit("dat-tiny", shots=2, pairs=8, method="integrated", size=20)
        >>> result.to_networkx().number_of_edges()
        20
    """
    measure, named = Measure.of(metric), None if edges is None else parse_edges(edges)
    require_slope(measure, method)

    def analyse(experiment: Experiment) -> Tables:
        graph = Graph(experiment.model)
        links = graph.links if named is None else graph.find(named)
        given = pairs_for_edges(experiment, choose_pairs(data, stage, shots, pairs, unfiltered, experiment), measure)
        count = min(len(links), size or (len(links) if named else min(1000, max(30, len(links) // 30))))
        scores = score_edges(experiment, given, graph, links, measure, method, leaders=max(100, 3 * count))
        choose = partial(best_edges, graph, links, greedy=greedy)

        sets, rng = shuffled_sets(given, experiment.options.seed), np.random.default_rng(experiment.options.seed)
        chosen, kept = choose(scores.effects.mean(0), count), np.zeros(len(links))
        for _ in range(_RESAMPLES):
            weights = np.bincount(rng.integers(sets.max() + 1, size=sets.max() + 1), minlength=sets.max() + 1)
            kept[choose(weights[sets] @ scores.effects, count)] += 1 / _RESAMPLES
        names = pd.DataFrame(
            [(graph.senders[sender], graph.receivers[receiver].name) for sender, receiver in links],
            columns=["sender", "receiver"],
        )
        of_edges = {
            "method": scores.methods,
            "rank": ranks_by_size(scores.effects),
            "in_circuit": np.isin(range(len(links)), chosen),
            "stability": kept.round(6) if sets.max() else np.nan * kept,
        }
        table = summarise(identify(given), names, {"effect": scores.effects}, lambda *_: of_edges)
        tables = {"circuit": table.sort_values("rank", kind="stable", ignore_index=True)}
        if curve and named is None:
            tables |= _curves(
                experiment,
                given,
                sets,
                measure,
                lambda part, n: [links[each] for each in choose(scores.from_pairs(part), n)],
                count,
                len(links),
            )
        return tables | {"circuit_summary": _summary(experiment, scores, chosen, measure, len(given))}

    arguments = {
        "method": method,
        "metric": measure.name,
        "size": size,
        "greedy": greedy,
        "edges": _recorded(named),
        "curve": curve,
    }
    arguments |= choose_pairs(data, stage, shots, pairs, unfiltered).arguments()
    return run_analysis("circuit", model, arguments, options, analyse, functions=callable(metric))


@analysis(
    keys={"faithfulness": "rule", "faithfulness_prompts": "trial"},
    printed=Printed("model rule edges n faithfulness faithfulness_low faithfulness_high circuit whole empty"),
)
def faithfulness(
    model: Models,
    *,
    edges: Edges,
    metric: Metric = "margin",
    data: Table | None = None,
    stage: Stage | None = None,
    shots: Shots = 4,
    pairs: Pairs = 32,
    unfiltered: bool = False,
    **options: Unpack[Shared],
) -> Result:
    """Measure how much of a behaviour your own list of edges gives alone.

    Every other edge reads the donor's output. Faithfulness is (circuit − empty) / (whole − empty), in the metric. Use
    pairs that did not choose the edges.

    Args:
        model: A bundled model's name, a hub id, a folder or a .pt file; or several. In Python, also a loaded model,
            or a dictionary of them by label.
        edges: Pairs such as `("8.6", "9.9.q")`; text such as `8.6->9.9.q,9.9->logits`; or a DataFrame with the columns
            sender and receiver. `interp.circuit` explains the names.
        metric: `margin`, `probability`, `logprob`, `accuracy`, `kl` or a function, as for `interp.sweep`.
        data: Your own pairs: a DataFrame or a file with the columns prompt, donor, correct and wrong, or as circuit
            papers name them. A donor is as long as its prompt. See `interp.sweep`.
        stage: Without data, which of the task's pairs. For `induction` (the default) and `abstraction`, the donor has
            the same query under the other rule. For `retrieval`, it has another query.
        shots: How many solved examples come before the query.
        pairs: How many of the task's pairs.
        unfiltered: Also keep the pairs that the model gets wrong.
        **options: The options of every analysis.

    Returns:
        `faithfulness`: for each rule, the metric of the `circuit`, the `whole` model and the `empty` circuit, and the
        `faithfulness`. `faithfulness_prompts`: those three for each pair.

    Example:
        >>> import interp
        >>> interp.faithfulness("dat-tiny", edges=[("embed", "logits")], pairs=8).table.edges.tolist()
        [1, 1, 1]
    """
    measure, named = Measure.of(metric), parse_edges(edges, may_be_empty=True)

    def analyse(experiment: Experiment) -> Tables:
        links = Graph(experiment.model).find(named)
        given = pairs_for_edges(experiment, choose_pairs(data, stage, shots, pairs, unfiltered, experiment), measure)
        values = experiment.rows(
            partial(run_circuits, circuits=[[], links], measure=measure), given, "circuits"
        ).numpy()
        trials, units = identify(given), pd.DataFrame({"edges": [len(links)]})
        by_prompt = per_prompt(trials, units, dict(zip(("whole", "empty", "circuit"), values.T, strict=True)))
        return {"faithfulness": _summarise(experiment, trials, units, values), "faithfulness_prompts": by_prompt}

    arguments = {"metric": measure.name, "edges": _recorded(named)} | choose_pairs(
        data, stage, shots, pairs, unfiltered
    ).arguments()
    return run_analysis("faithfulness", model, arguments, options, analyse, functions=callable(metric))


def parse_edges(edges: Edges, may_be_empty: bool = False) -> list[tuple[str, str]]:
    if isinstance(edges, pd.DataFrame):
        edges = edges.filter(["sender", "receiver"]).to_numpy().tolist()
    given = edges.split(",") if isinstance(edges, str) else as_list(edges)
    parsed = [each.split("->") if isinstance(each, str) else as_list(each) for each in given]
    for each, names in zip(given, parsed, strict=True):
        if len(names) != 2 or not all(isinstance(name, str | Head) for name in names):
            raise InterpError(
                f"{each!r} is not an edge. Write a sender and a receiver, as ('8.6', '9.9.q') or 8.6->9.9.q."
            )
    if not parsed and not may_be_empty:
        raise InterpError("edges is empty. Name some, or leave it out to score them all.")
    return [(str(sender).strip(), str(receiver).strip()) for sender, receiver in parsed]


def _recorded(edges: list[tuple[str, str]] | None) -> pd.DataFrame | None:
    """As a table, which a manifest holds as a checksum, however long it is."""
    return None if edges is None else pd.DataFrame(edges)


def _curves(
    experiment: Experiment,
    pairs: Sequence[Prompt],
    sets: np.ndarray,
    measure: Measure,
    choose: Callable[[np.ndarray, int], list[Link]],
    size: int,
    n_edges: int,
) -> Tables:
    """Each fold of the pairs is scored by circuits that `choose` makes from the other folds."""
    if not sets.max():
        experiment.note("faithfulness needs at least two independent pairs, so that one can be held out.")
        return {}
    steps = (step * 10**power for power in range(7) for step in (1, 2, 4))
    sizes = sorted({size, n_edges, *(each for each in steps if n_edges / 4000 <= each < n_edges)})
    folds = [sets % FOLDS == fold for fold in range(min(FOLDS, sets.max() + 1))]
    others = [np.unique(sets[~held]) for held in folds]
    fewer = [2**power for power in range(20) if 2**power < min(map(len, others))]

    values, used = np.empty((len(pairs), 2 + len(sizes) + len(fewer))), []
    for held, own in zip(folds, others, strict=True):
        ranked, parts = choose(~held, n_edges), [np.isin(sets, own[:count]) for count in fewer]
        circuits = [[], *(ranked[:count] for count in sizes), *(choose(part, size) for part in parts)]
        work = partial(run_circuits, circuits=circuits, measure=measure)
        values[held] = experiment.rows(work, list(itertools.compress(pairs, held)), "circuits").numpy()
        used.append([part.sum() for part in (*parts, ~held)])
    by_size = [0, 1, *range(2, 2 + len(sizes))]
    by_pairs = [0, 1, *range(2 + len(sizes), values.shape[1]), 2 + sizes.index(size)]
    grown = pd.DataFrame({"pairs": np.mean(used, axis=0), "edges": size})
    return {
        "circuit_faithfulness": _summarise(
            experiment, identify(pairs), pd.DataFrame({"edges": sizes}), values[:, by_size]
        ),
        "circuit_growth": _summarise(experiment, identify(pairs), grown, values[:, by_pairs]),
    }


def _summarise(experiment: Experiment, trials: pd.DataFrame, units: pd.DataFrame, values: np.ndarray) -> pd.DataFrame:
    """`values` [pair, 2 + unit] are the metric of the whole model, the empty circuit, and each unit's circuit."""
    whole, empty, circuits = values[:, 0], values[:, 1], values[:, 2:]
    sign = np.sign((whole - empty).mean())  # KL falls as a circuit grows

    def shares(mask: np.ndarray, sets: np.ndarray) -> dict[str, Any]:
        gains = sign * (circuits - empty[:, None])[mask]
        ends = {"whole": whole[mask].mean(), "empty": empty[mask].mean()}
        return shares_of_swing(gains, sign * (whole - empty)[mask], sets, "faithfulness") | ends

    table = summarise(trials, units, {"circuit": circuits}, shares)
    if table.faithfulness.isna().any():
        experiment.note("the prompts and their donors barely differ in the metric, so faithfulness is left empty.")
    return table


def _summary(experiment: Experiment, scores: Scores, chosen: list[int], measure: Measure, n: int) -> pd.DataFrame:
    cfg, sizes = experiment.model.cfg, np.abs(scores.effects.mean(0))
    row: dict[str, Any] = {"layers": cfg.n_layers, "heads": cfg.n_heads, "sensory_heads": cfg.sensory.n_heads}
    row |= {"d_model": cfg.d_model, "parallel": cfg.parallel, "metric": measure.name, "n": n, "edges": len(sizes)}
    row |= {
        "size": len(chosen),
        "weakest": sizes[chosen].min(initial=np.inf),
        "exact": int((scores.methods == "exact").sum()),
    }
    if scores.checked is not None and len(scores.checked):
        # The share of the sample that is as strong as the circuit's weakest edge, applied to the unchecked edges.
        share = stats.proportion(sizes[scores.checked] >= row["weakest"], scores.checked).columns("missed")
        row |= {
            "checked": len(scores.checked),
            **{name: each * (row["edges"] - row["exact"]) for name, each in share.items()},
        }
    return pd.DataFrame([row])
