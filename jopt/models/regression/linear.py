"""The result class and the preprocessing that the lasso and ridge regression share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.api.entry_point import define_entry_point
from jopt.api.input_conversion import as_samples, is_sparse
from jopt.api.result import TabularFit
from jopt.linalg.numerics import all_finite, dot
from jopt.models.data import as_matrix, as_sample_weight, require_valid_weights
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.design_matrix import CenteredData
from jopt.models.regression.families import FAMILIES, Family
from jopt.models.regression.products import sum_weighted_rows
from jopt.models.regression.sparse_input import as_compressed_columns
from jopt.problems.status import InvalidInput, Requirement, find_invalid_input
from jopt.tracing.context import is_eager, use_internal_settings

# NumPy requests huge pages from this size.
_MIN_ALIGNED_BYTES, _ALIGNMENT_BYTES = 2**22, 64


class LinearFit(TabularFit):
    """A model with the linear predictor `X @ coef + intercept`.

    Every array has a first axis for the columns of a 2-D y, and then one for several alphas.
    """

    coef: Array
    intercept: Array
    alpha: Array
    family: str = eqx.field(default="gaussian", static=True, kw_only=True)

    def _compute_predictor(self, X: Any) -> Array:
        X = _convert_matrix(self.select_features(X), self.coef.shape[-1], self.coef.dtype)
        with use_internal_settings():
            if isinstance(X, CompressedColumns):
                return multiply_sparse(X, self.coef) + self.intercept[..., None]
            return self.coef @ X.T + self.intercept[..., None]

    @define_entry_point()
    def predict(self, X: Any) -> Array:
        """Predict the mean of y, which for the binomial family is the probability of label 1.

        Args:
            X: A dense or sparse matrix with the columns of the fit.

        Returns:
            The mean for each row of `X`, on the last axis.
        """
        family, predictor = FAMILIES[self.family], self._compute_predictor(X)
        return predictor if family is None else family.compute_mean(predictor)

    @define_entry_point()
    def predict_linear(self, X: Any) -> Array:
        """Compute `X @ coef + intercept`: the log-odds, or the logarithm of a Poisson mean.

        Args:
            X: A dense or sparse matrix with the columns of the fit.

        Returns:
            The linear predictor for each row of `X`, on the last axis.
        """
        return self._compute_predictor(X)

    @property
    def alphas(self) -> Array:
        """`alpha`, under the name of the argument of `lasso_path`."""
        return self.alpha

    def _get_repr_fields(self) -> dict[str, Any]:
        return {"coef": self.coef, "intercept": self.intercept, "alpha": self.alpha}


@jax.jit
def multiply_sparse(X: CompressedColumns, coefs: Array) -> Array:
    """`coefs @ X.T`, one vector at a time, so that memory does not grow with their number."""
    products = lax.map(lambda w: X @ w, coefs.reshape(-1, coefs.shape[-1]))
    return products.reshape(*coefs.shape[:-1], len(X))


def _convert_matrix(X: Any, column_count: int | None = None, dtype: Any = None) -> Any:
    return (as_compressed_columns if is_sparse(X) else as_matrix)("X", X, column_count, dtype)


def _align_for_device(X: Any) -> Any:
    """A large NumPy array at an address that XLA reads without a copy of its own.

    NumPy allocates huge pages, so this copy has far fewer page faults than XLA's would.
    """
    is_large = isinstance(X, np.ndarray) and X.nbytes >= _MIN_ALIGNED_BYTES
    if not (is_large and X.flags.c_contiguous and X.ctypes.data % _ALIGNMENT_BYTES):
        return X
    if not is_eager() or jax.default_backend() != "cpu":
        return X
    buffer = np.empty(X.nbytes + _ALIGNMENT_BYTES, np.uint8)
    aligned = np.ndarray(X.shape, X.dtype, buffer, -buffer.ctypes.data % _ALIGNMENT_BYTES)
    aligned[...] = X
    return aligned


def convert_data(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """Check the shapes, and convert all three to the dtype of X. One column of y is a vector."""
    X = _convert_matrix(X)
    y = as_samples("y", y, X.dtype, axis=0 if np.ndim(y) else None)
    if y.ndim not in (1, 2) or len(y) != len(X) or not y.size:
        raise ValueError(
            f"y must have one entry for each of the {len(X)} rows of X, or a column of them for "
            f"each target, got shape {y.shape}"
        )
    y = y.reshape(-1) if y.size == len(X) else y
    return _align_for_device(X), y, as_sample_weight(sample_weight, X)


def map_targets[T](fit: Callable[..., T], y: Array, *args: Any) -> T:
    """`fit(y, *args)`, or for a 2-D y the same for each column and the first axis of `args`."""
    return fit(y, *args) if y.ndim == 1 else jax.vmap(fit)(y.T, *args)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _replace_invalid(is_valid: Array, values: Array, fill: float) -> Array:
    """The tangent passes through in both cases, so that a failed solve has a NaN derivative."""
    return jnp.where(is_valid, values, fill)


_replace_invalid.defjvp(lambda fill, args, tangents: (_replace_invalid(*args, fill), tangents[1]))


def require_valid_alpha(alpha: Array) -> Requirement:
    return (alpha >= 0) & (alpha < jnp.inf), InvalidInput.ALPHA


def select_origin(y: Array, weights: Array) -> Array:
    """An entry of y with positive weight. Subtracting it centers a constant y exactly."""
    return lax.stop_gradient(y[jnp.argmax(weights)])


def center_data(
    X: Any, y: Array, weights: Array | None, fit_intercept: bool, family: Family | None = None
) -> tuple[CenteredData, Array, Array]:
    """The centered data, the mean of y, and an `InvalidInput` if y or a weight is invalid.

    The centered y is then NaN. The weights stay finite, so that a failed batch element adds no NaN
    to a shared derivative. With a `family`, y is not centered, and its best constant predictor
    replaces the mean.
    """
    has_valid_weights, _ = requirement = require_valid_weights(weights)
    requirements = [requirement, (all_finite(y), InvalidInput.NONFINITE_Y)]
    if family is not None:
        requirements.append((jnp.all(family.find_valid_responses(y)), family.invalid_response))
    cause = find_invalid_input(*requirements)
    is_valid, weights = cause == 0, jnp.ones(len(X), X.dtype) if weights is None else weights
    # The weights do not depend on y, so that several targets share the moments of X.
    y = _replace_invalid(is_valid, y, 0.0)
    weights = _replace_invalid(jnp.asarray(has_valid_weights), weights, 1.0)
    normalized, nan_if_invalid = weights / jnp.sum(weights), jnp.where(is_valid, 0, jnp.nan)
    y = y if family is None else family.encode_response(y)
    if not fit_intercept:
        mean = jnp.zeros(X.shape[1], X.dtype)
        return CenteredData(X, y + nan_if_invalid, normalized, mean), jnp.zeros_like(y[0]), cause
    # The compiler merges the two products. The selection only affects the derivative.
    is_finite = all_finite(lax.stop_gradient(sum_weighted_rows(X, normalized)))
    mean = sum_weighted_rows(X, jnp.where(is_finite, normalized, lax.stop_gradient(normalized)))
    if family is not None:
        predictor = lax.stop_gradient(family.compute_null_predictor(y, normalized))
        return CenteredData(X, y + nan_if_invalid, normalized, mean), predictor, cause
    y_mean = select_origin(y, weights)
    y_mean += dot(normalized, y - y_mean) + nan_if_invalid
    return CenteredData(X, y - y_mean, normalized, mean), y_mean, cause
