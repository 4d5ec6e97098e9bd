"""Large pools of real effects, to resample. A pool's own mean is then the truth."""

from dataclasses import dataclass, replace

import numpy as np

import interp
from interp.analyses.pairs import find_pairs, pairs_to_patch, patch_of
from interp.data.dataset import Dataset
from interp.edits import At, Zero
from interp.engine.edges import Circuits, Edges, Graph
from interp.engine.experiment import Experiment
from interp.engine.sweep import full_effects, sweep
from interp.metrics import MARGIN, Metric
from interp.models.heads import all_heads

METRICS = ("margin", "logprob", "probability", "kl", "accuracy")
SEED = 7  # no method was chosen on the prompts of this seed


@dataclass(frozen=True)
class Pool:
    """The arrays are [cluster, row, head] or, where every prompt meets every donor, [prompt, donor, head]."""

    name: str
    values: np.ndarray
    baseline: np.ndarray  # its last axis has size 1, as has that of `full`
    full: np.ndarray | None = None  # what a ratio divides by
    crossed: bool = False


def of_heads(name, edit, clusters, shots=4):
    """A pool for each metric. `edit` is a stage to patch, or `zero`."""
    experiment = _experiment(name)
    heads = all_heads(experiment.model.cfg)
    if edit == "zero":
        dataset, variants = experiment.dataset(shots, clusters), [Zero(At("z", *head, "final")) for head in heads]
    else:
        dataset, where = pairs_to_patch(experiment, edit, shots, 2 * clusters, unfiltered=True)
        variants = [patch_of([head], where) for head in heads]
    swept = sweep(experiment, dataset, variants, list(map(Metric.of, METRICS)))
    full = None if edit == "zero" else full_effects(experiment, swept).reshape(clusters, 2, 1)
    return _by_metric(f"{name}, {edit}", swept, (clusters, 2), full)


def of_table(name, table):
    """A pool for each metric, with each head patched at the final position of a table's prompts."""
    experiment = replace(_experiment(name), table=table)
    dataset = experiment.dataset(0, len(table))
    variants = [patch_of([head], ("final",)) for head in all_heads(experiment.model.cfg)]
    swept = sweep(experiment, dataset, variants, list(map(Metric.of, METRICS)))
    full = full_effects(experiment, swept).reshape(len(table), 1, 1)
    return _by_metric(f"{name}, table", swept, (len(table), 1), full)


def of_shared_donors(name, size, shots=2):
    """Each of `size` prompts is patched from each of as many donors."""
    experiment = _experiment(name)
    drawn = [each for row, each in enumerate(experiment.dataset(shots, 2 * size)) if row % 4 in (0, 3)]
    dataset = Dataset([replace(prompt, donor=donor) for prompt in drawn[:size] for donor in drawn[size:]])
    variants = [patch_of([head], ("final",)) for head in all_heads(experiment.model.cfg)]
    swept = sweep(experiment, dataset, variants, list(map(Metric.of, METRICS)))
    return _by_metric(f"{name}, shared donors", swept, (size, size), crossed=True)


def of_circuits(name, clusters, sizes, shots=2):
    """What circuits of these sizes gain over the empty one. Other pairs choose their edges."""
    experiment = _experiment(name)
    graph = Graph(experiment.model)
    choosing, scoring = (
        find_pairs(experiment, "induction", shots, count, True, split=split).with_counterfactual_donors()
        for count, split in ((8, "discovery"), (2 * clusters, "test"))
    )
    effects = sweep(experiment, choosing, Edges(graph, graph.links), method="integrated").effects.mean(0)
    ranked = [graph.links[index] for index in np.argsort(-np.abs(effects))]
    circuits = Circuits(graph.circuit(ranked[:size]) for size in (0, *sizes))
    values = sweep(experiment, scoring, circuits).of(MARGIN).reshape(clusters, 2, -1)
    whole, empty = values[..., :1], values[..., 1:2]
    return [Pool(f"{name}, circuits, margin", values[..., 2:], empty, whole - empty)]


def _experiment(name):
    return Experiment.alone(interp.load(name, device="cpu"), seed=SEED)


def _by_metric(name, swept, shape, full=None, crossed=False):
    pools = []
    for metric in swept.metrics:
        values = swept.of(metric).reshape(*shape, -1)
        own = full if metric == MARGIN else None
        pools.append(Pool(f"{name}, {metric.name}", values[..., 1:], values[..., :1], own, crossed))
    return pools
