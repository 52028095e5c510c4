"""The partition of the rows into cross-validation folds."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.linalg.numerics import replace_nonpositive
from jopt.models.data import validate_integer
from jopt.models.regression.design_matrix import (
    MIN_PRODUCT_ROWS,
    GramMatrix,
    compute_joint_gram,
    compute_weighted_gram,
)
from jopt.models.regression.linear import select_origin
from jopt.models.row_reduction import sum_rows
from jopt.tracing.mesh import get_row_axes

# A chunk is a gathered copy of rows, limited to 4 MiB in float64 unless that leaves too few rows
# for an efficient matrix product.
_CHUNK_ENTRIES, _MIN_CHUNK_ROWS = 2**19, 64


class Folds(eqx.Module):
    labels: Any  # each row's fold index
    order: Any  # the row indices, sorted by fold
    offsets: Any  # each fold's first index in `order`
    max_size: int = eqx.field(static=True)

    @staticmethod
    def create(folds: Any, n: int) -> "Folds":
        if np.ndim(folds) == 0:
            if validate_integer("folds", folds, 2) > n:
                raise ValueError(f"folds is {folds}, but there are only {n} rows: lower folds")
            folds = np.repeat(np.arange(folds), n // folds + (np.arange(folds) < n % folds))
        if isinstance(folds, jax.core.Tracer):
            raise TypeError("folds must be concrete, got a traced array: close over it")
        _, labels, sizes = np.unique(np.asarray(folds), return_inverse=True, return_counts=True)
        if labels.shape != (n,) or len(sizes) < 2:
            raise ValueError(
                f"folds must be a count, or {n} labels with at least 2 distinct values, "
                f"got shape {labels.shape} with {len(sizes)}"
            )
        # Round up to three significant bits, so that new labels rarely recompile.
        unit = 1 << max(int(sizes.max()).bit_length() - 3, 0)
        max_size = min(-(-int(sizes.max()) // unit) * unit, n)
        return Folds(labels, np.argsort(labels, stable=True), np.cumsum(sizes) - sizes, max_size)

    @property
    def count(self) -> int:
        return len(self.offsets)

    def mask_weights(self, fold: Array, weights: Array, rows: Any = ...) -> Array:
        """The weights of `rows`, with zeros outside `fold`."""
        return jnp.where(self.labels[rows] == fold, weights[rows], 0)

    def sum_fold(self, fn: Callable[..., Any], fold: Array, X: Array, y: Array, w: Array) -> Any:
        """Sum `fn(X, y, w)` over chunks of one fold, reading only that fold's rows."""
        size = min(max(_CHUNK_ENTRIES // X.shape[1], _MIN_CHUNK_ROWS), MIN_PRODUCT_ROWS)
        if get_row_axes(X)[1]:  # a gather would move sharded rows between devices
            return sum_rows(lambda rows, w: fn(*rows, w), (X, y), self.mask_weights(fold, w), size)
        rows = lax.dynamic_slice_in_dim(self.order, self.offsets[fold], self.max_size)
        row_weights = self.mask_weights(fold, w, rows)
        return sum_rows(lambda i, w: fn(X[i], y[i], w), rows, row_weights, size)

    def compute_training_grams(
        self, X: Array, y: Array, weights: Array, fit_intercept: bool
    ) -> Callable[[Array], GramMatrix]:
        """A function from a fold to the Gram matrix of the other folds, from one pass of products.

        Each fold is centered on its own mean, so that pooling has no cancellation (Chan, Golub and
        LeVeque, 1979).
        """
        y = y - fit_intercept * select_origin(y, weights)

        def sum_first_moments(X: Array, y: Array, w: Array) -> Any:
            return jnp.sum(w), jnp.append(w @ X, w @ y)

        def compute_moments(fold: Array) -> tuple[Array, ...]:
            fold_weight, total = self.sum_fold(sum_first_moments, fold, X, y, weights)
            mean = total / replace_nonpositive(fold_weight, 1)

            def sum_scatter(X: Array, y: Array, w: Array) -> Array:
                return compute_joint_gram(X - mean[:-1], y - mean[-1], w)

            return fold_weight, mean, self.sum_fold(sum_scatter, fold, X, y, weights)

        fold_weights, means, scatters = lax.map(compute_moments, jnp.arange(self.count))

        def pool_other_folds(fold: Array) -> GramMatrix:
            is_training = jnp.arange(self.count) != fold
            factors = is_training / jnp.sum(is_training * fold_weights)
            deviations = means - fit_intercept * ((factors * fold_weights) @ means)
            between_folds = compute_weighted_gram(deviations, factors * fold_weights)
            return GramMatrix.from_joint_gram(jnp.tensordot(factors, scatters, 1) + between_folds)

        return pool_other_folds
