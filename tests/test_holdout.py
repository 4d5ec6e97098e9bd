"""Which rows are held out. Published results depend on that, so it must not change."""

import numpy as np
import pytest
from sklearn.model_selection import GroupKFold

from interp.data.dataset import Dataset
from interp.data.holdout import ClusterOrder, halves
from interp.data.prompts import Prompt


def clusters_of_two(count):
    return Dataset([Prompt((cluster, copy), cluster=cluster) for cluster in range(count) for copy in range(2)])


def tokens_of(dataset):
    return [prompt.tokens for prompt in dataset]


@pytest.mark.parametrize("count", [2, 3, 4, 9])
def test_folds_hold_every_cluster_out_once_and_whole(count):
    folds = np.array(ClusterOrder.shuffled(clusters_of_two(count), seed=0).folds(4))
    assert len(folds) == min(4, count)
    assert (folds.sum(0) == 1).all()
    assert (folds[:, ::2] == folds[:, 1::2]).all()


def test_a_single_cluster_cannot_be_held_out():
    order = ClusterOrder.shuffled(clusters_of_two(1), seed=0)
    assert order.folds(4) == []
    assert not order.first_half().any()


def test_the_first_clusters_are_counted_among_the_given_rows():
    order = ClusterOrder(np.array([3, 0, 1, 2, 1]))
    choosing = ~order.fold(0, of=4)
    assert order.count(choosing) == 3
    assert order.first(2, among=choosing).tolist() == [False, False, True, True, True]


def test_the_probes_folds_are_those_of_scikit_learn():
    dataset = clusters_of_two(13)
    folds = ClusterOrder.last_first(dataset).folds(5)
    expected = GroupKFold(5).split(np.zeros(len(dataset)), groups=dataset.clusters)
    assert [np.flatnonzero(fold).tolist() for fold in folds] == [held_out.tolist() for _, held_out in expected]


def test_halves_do_not_depend_on_the_order_of_the_rows():
    dataset = clusters_of_two(7)
    forward = halves(dataset, seed=0)
    backward = halves(dataset.take(reversed(range(len(dataset)))), seed=0)
    assert len(forward.discovery) == 6
    assert tokens_of(forward.discovery) == tokens_of(backward.discovery)
    assert tokens_of(forward.test) == tokens_of(backward.test)[::-1]
    assert tokens_of(forward.test) == tokens_of(dataset.where(forward.is_test))
