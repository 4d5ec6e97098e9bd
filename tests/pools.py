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
    """A pool's arrays are [cluster, row, head] or, where every prompt meets every donor, [prompt, donor, head]."""

    name: str
    values: np.ndarray
    baseline: np.ndarray  # its last axis has size 1, as has that of `full`
    full: np.ndarray | None = None  # what a ratio divides by
    crossed: bool = False


def of_heads(name, edit, clusters, shots=4):
    """Measure a pool for each metric. `edit` is a stage to patch, or `zero`."""
    experiment = _experiment(name)
    heads = all_heads(experiment.model.cfg)
    if edit == "zero":
        dataset = experiment.dataset(shots, clusters)
        variants = [Zero(At("z", *head, "final")) for head in heads]
    else:
        dataset, where = pairs_to_patch(experiment, edit, shots, 2 * clusters, unfiltered=True)
        variants = [patch_of([head], where) for head in heads]
    swept = _sweep_every_metric(experiment, dataset, variants)
    full = None if edit == "zero" else full_effects(experiment, swept).reshape(clusters, 2, 1)
    return _by_metric(f"{name}, {edit}", swept, (clusters, 2), full)


def of_table(name, table):
    """Measure a pool for each metric, with each head patched at the final position of a table's prompts."""
    experiment = replace(_experiment(name), table=table)
    dataset = experiment.dataset(0, len(table))
    variants = [patch_of([head], ("final",)) for head in all_heads(experiment.model.cfg)]
    swept = _sweep_every_metric(experiment, dataset, variants)
    full = full_effects(experiment, swept).reshape(len(table), 1, 1)
    return _by_metric(f"{name}, table", swept, (len(table), 1), full)


def of_shared_donors(name, size, shots=2):
    """Measure a pool for each metric, with each of `size` prompts patched from each of as many donors."""
    experiment = _experiment(name)
    candidates = experiment.dataset(shots, 2 * size)
    drawn = [prompt for row, prompt in enumerate(candidates) if row % 4 in (0, 3)]  # one of each cluster
    prompts = drawn[:size]
    donors = drawn[size:]
    dataset = Dataset([replace(prompt, donor=donor) for prompt in prompts for donor in donors])
    variants = [patch_of([head], ("final",)) for head in all_heads(experiment.model.cfg)]
    swept = _sweep_every_metric(experiment, dataset, variants)
    return _by_metric(f"{name}, shared donors", swept, (size, size), crossed=True)


def of_circuits(name, clusters, sizes, shots=2):
    """Measure what circuits of these sizes gain over the empty one. Other pairs choose their edges."""
    experiment = _experiment(name)
    graph = Graph(experiment.model)

    def pairs(count, split):
        return find_pairs(experiment, "induction", shots, count, True, split=split).with_counterfactual_donors()

    choosing = pairs(8, "discovery")
    scoring = pairs(2 * clusters, "test")
    effects = sweep(experiment, choosing, Edges(graph, graph.links), method="integrated").effects.mean(0)
    ranked = [graph.links[index] for index in np.argsort(-np.abs(effects))]
    circuits = Circuits(graph.circuit(ranked[:size]) for size in (0, *sizes))
    values = sweep(experiment, scoring, circuits).of(MARGIN).reshape(clusters, 2, -1)
    whole = values[..., :1]
    empty = values[..., 1:2]
    return [Pool(f"{name}, circuits, margin", values[..., 2:], empty, whole - empty)]


def _experiment(name):
    return Experiment.alone(interp.load(name, device="cpu"), seed=SEED)


def _sweep_every_metric(experiment, dataset, variants):
    return sweep(experiment, dataset, variants, [Metric.of(name) for name in METRICS])


def _by_metric(name, swept, shape, full=None, crossed=False):
    pools = []
    for metric in swept.metrics:
        values = swept.of(metric).reshape(*shape, -1)
        denominator = full if metric == MARGIN else None
        pools.append(Pool(f"{name}, {metric.name}", values[..., 1:], values[..., :1], denominator, crossed))
    return pools
