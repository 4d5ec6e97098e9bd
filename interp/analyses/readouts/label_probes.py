"""Probes of users' own labels: fitting one at each place and layer, and scoring it on rows that it never saw."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from interp import stats
from interp.analyses.readouts.examples import Examples, Rows
from interp.analyses.readouts.labels import Kind, Labels, some
from interp.analyses.readouts.places import find_places, open_reader, require_positions
from interp.analyses.readouts.ridge import FOLDS, LinearMap, fit_ridges, fit_without
from interp.data.dataset import Mask
from interp.edits import At
from interp.engine.experiment import Experiment
from interp.errors import InterpError
from interp.results.directions import DIRECTIONS, directions_table
from interp.results.statements import setup_table
from interp.results.summaries import by_rule, per_prompt
from interp.results.tables import Tables, join_tables, labelled
from interp.stats.folds import cross_validated


@dataclass(frozen=True)
class _Design:
    """What all the probes of one model share: the rows, their folds, and the shuffled labels of the control."""

    training: Examples
    scored: Examples  # the test's rows or, without a test, the training rows again
    folds: np.ndarray  # [training row]
    unseen_folds: Mask  # [scored row, fold]: the folds that a probe must do without, to be scored on this row
    targets: list[stats.Array]  # [training row, target], of the labels and of the shuffled labels
    shuffled_scored: Labels

    @classmethod
    def of(cls, training: Examples, test: Examples | None, seed: int) -> "_Design":
        folds = training.folds(seed)
        shuffled = training.shuffled(folds, seed)
        targets = [training.labels.targets, shuffled.targets]
        if test is None:
            return cls(training, training, folds, np.eye(FOLDS, dtype=bool)[folds], targets, shuffled)
        shuffled_test = test.shuffled(np.zeros(len(test.dataset), dtype=np.int64), seed + 1)
        return cls(training, test, folds, test.folds_of_ties(training, folds), targets, shuffled_test)

    @property
    def is_cross_validated(self) -> bool:
        """Whether some of the scored rows are tied to training rows."""
        return bool(self.unseen_folds.any())


@dataclass(frozen=True)
class _Fitted:
    """One probe, as it was fitted to all the training rows, and what it and its control predict for unseen rows."""

    whole: LinearMap
    predicted: Labels
    predicted_by_control: Labels


def probe_labels(
    experiment: Experiment, ats: Sequence[At], rows: Rows, test_rows: Rows | None, kind: Kind | None
) -> Tables:
    """Make the tables of a probe at each place and layer."""
    places = find_places(experiment, ats, rows.store)
    labels = Labels.of(rows.column, kind)
    model = experiment.model
    training = Examples.of(rows, labels, model, require_positions(model, rows, places))
    labels.require_enough(training.dataset.clusters)
    test = None
    if test_rows is not None:
        test_labels = labels.like(test_rows.column)
        test = Examples.of(test_rows, test_labels, model, require_positions(model, test_rows, places))
    design = _Design.of(training, test, experiment.options.seed)

    read = open_reader(experiment, rows, places)
    read_test = None if test_rows is None else open_reader(experiment, test_rows, places)
    probes = [(place, layer) for place in places for layer in place.layers]
    fits = []
    directions = []
    for place, layer in experiment.progress.track(probes, len(probes), f"{experiment.name}: probes"):
        activations = read(place, layer)
        features = _as_features(activations, place.name)
        scored_features = features if read_test is None else _as_features(read_test(place, layer), place.name)
        fitted = _fit(design, features, scored_features)
        fits.append(fitted)
        of_probe = _directions(labels, features, fitted.whole, activations.shape[1:])
        directions.append(labelled({DIRECTIONS: of_probe}, probed=place.name, layer=layer))

    units = pd.DataFrame([(place.name, layer) for place, layer in probes], columns=["probed", "layer"])
    scores = {"probe": _summary(design, units, fits), "probe_prompts": _by_prompt(design, units, fits)}
    return scores | join_tables(directions) | _setup(design)


def _as_features(activations: Tensor, place: str) -> stats.Array:
    """Put activations [row, position, unit, width] side by side, as [row, feature]."""
    is_finite = activations.flatten(1).isfinite().all(1)
    if not is_finite.all():
        row = int(is_finite.logical_not().nonzero()[0])
        raise InterpError(f"In row {row}, {place} is not finite, as where a key is hidden from its query.")
    return activations.flatten(1).double().numpy()


def _fit(design: _Design, features: stats.Array, scored_features: stats.Array) -> _Fitted:
    """Predict each scored row by a probe that was fitted without the folds that the row is tied to."""
    clusters = design.training.dataset.clusters
    whole_maps = fit_ridges(features, design.targets, clusters)
    outputs = np.zeros((len(design.targets), len(scored_features), design.targets[0].shape[1]))
    for unseen in np.unique(design.unseen_folds, axis=0):
        maps = fit_without(unseen[design.folds], features, design.targets, clusters) if unseen.any() else whole_maps
        rows = (design.unseen_folds == unseen).all(1)
        outputs[:, rows] = [linear_map.predict(scored_features[rows]) for linear_map in maps]
    predicted, predicted_by_control = map(design.scored.labels.predictions, outputs)
    return _Fitted(whole_maps[0], predicted, predicted_by_control)


def _directions(labels: Labels, features: stats.Array, probe: LinearMap, shape: Sequence[int]) -> pd.DataFrame:
    """Give the directions from the first class to each other one, or that in which a number rises by 1.

    The probe's own direction is as long as it takes to move one class's mean onto the other's, as the probe reads it.
    """
    if labels.classes:
        towards = list(labels.classes[1:])
        means = np.stack([features[labels.values == index].mean(0) for index in range(len(labels.classes))])
        differences = means[1:] - means[0]
        weights = (probe.weights[:, 1:] - probe.weights[:, :1]).T
    else:
        towards = [f"higher {labels.name}"]
        centred = labels.values - labels.values.mean()
        differences = (centred @ features / (centred @ centred))[None]
        weights = probe.weights.T
    lengths = np.linalg.norm(weights, axis=1, keepdims=True)
    unit_weights = weights / np.where(lengths > 0, lengths, 1)
    directions = unit_weights * (unit_weights * differences).sum(1, keepdims=True)
    return directions_table(
        towards, direction=directions.reshape(-1, *shape), mean_difference=differences.reshape(-1, *shape)
    )


def _summary(design: _Design, units: pd.DataFrame, fits: Sequence[_Fitted]) -> pd.DataFrame:
    """Make a row for each rule and probe."""
    labels = design.scored.labels
    predicted = np.stack([fitted.predicted.values for fitted in fits], axis=1)
    predicted_by_control = np.stack([fitted.predicted_by_control.values for fitted in fits], axis=1)
    tables = []
    for rule, rows in by_rule(design.scored.dataset.trials.rule):
        score = _score(design, labels, predicted, rows)
        columns: dict[str, Any] = {"n": int(rows.sum()), "clusters": score.clusters.count}
        if labels.classes:
            columns |= score.columns("accuracy")
            columns["majority"] = np.bincount(labels.values[rows]).max() / rows.sum()
        else:
            columns |= score.columns("r2")
        columns |= _score(design, design.shuffled_scored, predicted_by_control, rows).columns("shuffled")
        columns["penalty"] = [fitted.whole.penalty for fitted in fits]
        tables.append(units.assign(rule=rule, **columns)[["rule", *units, *columns]])
    return pd.concat(tables, ignore_index=True)


def _score(design: _Design, labels: Labels, predicted: np.ndarray, rows: Mask) -> stats.Estimate:
    """Estimate the accuracy, or R², of predictions [row, probe] on some of the scored rows."""
    clusters = design.scored.dataset.clusters[rows]
    actual = labels.values[rows]
    score: stats.Estimate
    if labels.classes:
        score = stats.proportion(predicted[rows] == actual[:, None], clusters)
    else:
        variation = np.square(actual - actual.mean())
        explained = variation[:, None] - np.square(predicted[rows] - actual[:, None])
        score = replace(stats.ratio(explained, variation, clusters), bounds=(-np.inf, 1))
    return cross_validated(score, FOLDS) if design.is_cross_validated else score


def _by_prompt(design: _Design, units: pd.DataFrame, fits: Sequence[_Fitted]) -> pd.DataFrame:
    labels = design.scored.labels
    trials = design.scored.dataset.trials.assign(actual=labels.shown)
    values = {"predicted": np.stack([fitted.predicted.shown for fitted in fits], axis=1)}
    if labels.classes:
        values["correct"] = values["predicted"] == labels.shown[:, None]
    return per_prompt(trials, units, values)


def _setup(design: _Design) -> Tables:
    labels = design.training.labels
    if labels.classes:
        read = f"the classes of {labels.name} ({some(labels.classes)})"
        towards = labels.classes[1] if len(labels.classes) == 2 else "each other class"
        directions = f"directions point from {labels.classes[0]} to {towards}"
    else:
        read = f"{labels.name} as a number"
        directions = f"directions point to a higher {labels.name}"
    if design.scored is design.training:
        scoring = f"it is scored in {FOLDS} folds, which never split a cluster"
    else:
        scoring = f"it was trained on {len(design.training.dataset):,} rows, and is scored on the test table"
        n_tied = int(design.unseen_folds.any(1).sum())
        if n_tied:
            scoring += f", where {n_tied:,} rows share a cluster with training rows and so get a probe without those"
    return setup_table("probe", edit=f"a ridge probe reads {read}", donor=scoring, score=directions)
