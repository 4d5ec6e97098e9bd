"""The one linear readout: a ridge regression on standardised features, whose penalty is chosen on its training rows.

The penalty is the one with the least squared error when each cluster is left out in turn. `RidgeCV` leaves out single
rows, so a row's near copies would stay in and favour too small a penalty. Leaving clusters out has a closed form too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import StandardScaler

from interp.data.dataset import Mask
from interp.stats import Array

FOLDS = 5
PENALTIES = np.logspace(-1, 5, 7)
_ROUNDING = 1e-5  # as a share of a typical row's largest feature

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class LinearMap:
    """A fitted regression, in the units of the features as they were given."""

    weights: Array  # [feature, target]
    offsets: Array  # [target]
    penalty: float

    def predict(self, features: Array) -> Array:
        return features @ self.weights + self.offsets


@dataclass(frozen=True)
class Components:
    """The principal components of centred features. One decomposition serves every penalty and every target."""

    scores: Array  # [row, component]
    sums_of_squares: Array  # [component]

    @classmethod
    def of(cls, features: Array) -> "Components":
        n_rows, n_features = features.shape
        if n_rows > n_features:
            sums_of_squares, axes = np.linalg.eigh(features.T @ features)
            return cls(features @ axes, sums_of_squares.clip(min=0))
        sums_of_squares, unit_scores = np.linalg.eigh(features @ features.T)
        sums_of_squares = sums_of_squares.clip(min=0)
        return cls(unit_scores * np.sqrt(sums_of_squares), sums_of_squares)

    def basis(self, penalty: float) -> Array:
        """Give a matrix [row, component + 1] whose square is the hat matrix of the regression with an intercept."""
        n_rows = len(self.scores)
        intercept = np.full((n_rows, 1), n_rows**-0.5)
        return np.hstack([self.scores / np.sqrt(self.sums_of_squares + penalty), intercept])


def fit_ridges(features: Array, targets: Sequence[Array], clusters: Indices) -> list[LinearMap]:
    """Fit a regression from `features` [row, feature] to each of the `targets` [row, target], with its own penalty."""
    # Rounding noise in a constant feature would be scaled up into a signal that leaks how prompts were batched.
    is_varying = features.std(0) > _ROUNDING * np.median(np.abs(features).max(1))
    if not is_varying.any():
        no_weights = [np.zeros((features.shape[1], target.shape[1])) for target in targets]
        return [LinearMap(zeros, target.mean(0), np.nan) for zeros, target in zip(no_weights, targets, strict=True)]

    scaler = StandardScaler()
    standardised = scaler.fit_transform(features[:, is_varying])
    components = Components.of(standardised)
    errors = left_out_errors(components, targets, clusters)
    maps = []
    for target, penalty in zip(targets, PENALTIES[errors.argmin(0)], strict=True):
        basis = components.basis(penalty)
        residuals = target - basis @ (basis.T @ target)
        coefficients = standardised.T @ residuals / penalty  # where the gradient of the penalised error is zero
        weights = np.zeros((features.shape[1], target.shape[1]))
        weights[is_varying] = coefficients / scaler.scale_[:, None]
        offsets = target.mean(0) - scaler.mean_ @ weights[is_varying]
        maps.append(LinearMap(weights, offsets, float(penalty)))
    return maps


def cross_validate(features: Array, targets: Sequence[Array], clusters: Indices, folds: Sequence[Mask]) -> list[Array]:
    """Predict each of the `targets` [row, target], in every fold from the rows of the other folds alone."""
    predictions = [np.zeros_like(target) for target in targets]
    for held_out in folds:
        maps = fit_without(held_out, features, targets, clusters)
        for predicted, linear_map in zip(predictions, maps, strict=True):
            predicted[held_out] = linear_map.predict(features[held_out])
    return predictions


def fit_without(held_out: Mask, features: Array, targets: Sequence[Array], clusters: Indices) -> list[LinearMap]:
    kept = ~held_out
    return fit_ridges(features[kept], [target[kept] for target in targets], clusters[kept])


def left_out_errors(components: Components, targets: Sequence[Array], clusters: Indices) -> Array:
    """Sum the squared errors of predicting each cluster from all the others, to [penalty, one of the targets]."""
    clusters_by_size = _clusters_by_size(clusters)
    side_by_side = np.hstack(targets)
    errors = np.zeros((len(PENALTIES), side_by_side.shape[1]))
    for index, penalty in enumerate(PENALTIES):
        basis = components.basis(penalty)
        residuals = side_by_side - basis @ (basis.T @ side_by_side)
        for rows in clusters_by_size:
            errors[index] += np.square(_left_out_residuals(basis[rows], residuals[rows])).sum((0, 1))
    first_columns = np.cumsum([0, *(target.shape[1] for target in targets[:-1])])
    return np.add.reduceat(errors, first_columns, axis=1)


def _clusters_by_size(clusters: Indices) -> list[Indices]:
    """List the rows of the clusters of each size, as [cluster, row], so that they can be solved in one batch."""
    order = np.argsort(clusters, kind="stable")
    _, starts, sizes = np.unique(clusters[order], return_index=True, return_counts=True)
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def _left_out_residuals(basis: Array, residuals: Array) -> Array:
    """Turn each cluster's `residuals` [cluster, row, target] into those of a fit that never saw the cluster.

    They are (I − H)⁻¹ times the residuals, where H is the cluster's block of the hat matrix, the square of its `basis`
    [cluster, row, component].
    """
    _, n_rows, n_components = basis.shape
    transposed = basis.transpose(0, 2, 1)
    if n_rows <= n_components:
        return np.asarray(np.linalg.solve(np.eye(n_rows) - basis @ transposed, residuals))
    # Woodbury's identity gives the same from a smaller system.
    in_components = np.linalg.solve(np.eye(n_components) - transposed @ basis, transposed @ residuals)
    return np.asarray(residuals + basis @ in_components)
