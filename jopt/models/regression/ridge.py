"""Ridge regression and least squares, with one SVD for any number of alphas."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jopt.api.compiled import jit_data_function
from jopt.api.entry_point import define_entry_point
from jopt.api.input_conversion import as_real, check_scalar
from jopt.implicit.jvp_rule import mask_failed_derivative
from jopt.linalg.numerics import (
    all_finite,
    cond_if_any,
    dot,
    get_epsilon,
    norm,
    replace_nonpositive,
)
from jopt.models.data import require_valid_weights
from jopt.models.regression.backward_error import compute_backward_error
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.linear import (
    LinearFit,
    center_data,
    convert_data,
    map_targets,
    require_valid_alpha,
)
from jopt.models.regression.small_data import run_on_data, substitute_primal
from jopt.models.regression.sparse_ridge import SparseRidge
from jopt.models.regression.svd import compute_svd, find_resolved_values, should_factorize_gram
from jopt.models.regression.tall_ridge import TallRidge
from jopt.models.row_reduction import sum_rows
from jopt.problems.status import (
    InvalidInput,
    Status,
    find_invalid_input,
    select_status,
    split_status,
)
from jopt.tracing.rounding_error import make_probe_vector
from jopt.tracing.sharding import get_varying_axes, mark_varying, solve_symmetric

# The leverages are computed in chunks of at least the L2 cache's size. The count is limited because
# a derivative in X makes one pass over all rows for each chunk.
_MIN_CHUNK_ENTRIES, _MAX_CHUNK_COUNT = 2**16, 16
# An iterative solve has converged at a backward error of this power of the machine epsilon.
_ITERATIVE_TOL_EXPONENT = 0.8


class RidgeFit(LinearFit):
    """A `LinearFit`. Its `optimality` is the backward error of the normal equations.

    Attributes:
        df: The effective degrees of freedom, Σ s²/(s² + alpha), excluding the intercept.
        loo: The leave-one-out mean squared error. Both need an SVD, and are None for a sparse X.
    """

    df: Array | None
    loo: Array | None


class ScaledData(NamedTuple):
    """The centered data, with each row scaled by the square root of its weight."""

    X: Array
    y: Array
    mean: Array
    y_mean: Array
    weights: Array  # they sum to 1
    total_weight: Array
    invalid_input: Array


def _scale_data(fit_intercept: bool, X: Array, y: Array, sample_weight: Array | None) -> ScaledData:
    (X, y, weights, mean), y_mean, cause = center_data(X, y, sample_weight, fit_intercept)
    # The validity of y does not affect X, so that several targets share its SVD.
    is_valid = all_finite(weights @ X)
    cause = find_invalid_input((cause == 0, cause), (is_valid, InvalidInput.NONFINITE_X))
    is_valid &= require_valid_weights(sample_weight)[0]
    if fit_intercept:  # a second pass corrects the rounding error of the mean
        mean += lax.stop_gradient(jnp.sum(weights[:, None] * (X - mean), axis=0))
    # With zeros for invalid data, a failed batch element adds no NaN to a shared derivative.
    X, y, mean = (
        jnp.where(is_valid, X, 0),
        jnp.where(cause == 0, y, 0),
        jnp.where(is_valid, mean, 0),
    )
    total = jnp.where(is_valid, _sum_weights(X, sample_weight), 1)
    roots = jnp.where(weights == 0, 0, jnp.sqrt(jnp.where(weights == 0, 1, weights * total)))
    return ScaledData((X - mean) * roots[:, None], y * roots, mean, y_mean, weights, total, cause)


def _sum_weights(X: Array, sample_weight: Array | None) -> Array:
    return jnp.asarray(len(X), X.dtype) if sample_weight is None else jnp.sum(sample_weight)


def _create_fit(
    cause: Array, error: Array, alpha: Array, tol_exponent: float = 0.4, **estimates: Any
) -> RidgeFit:
    status = select_status(
        (cause != 0, cause),
        (error <= get_epsilon(error) ** tol_exponent, Status.CONVERGED),
        otherwise=Status.STALLED,
    )
    estimates = jax.tree.map(lambda a: a + jnp.where(cause == 0, 0, jnp.nan), estimates)
    return RidgeFit(
        optimality=error, **split_status(status), steps=jnp.int32(0), alpha=alpha, **estimates
    )


class RidgeSVD(eqx.Module):
    """The fields of `ScaledData`, and the SVD of its X."""

    X: Array
    y: Array
    mean: Array
    y_mean: Array
    weights: Array
    total_weight: Array
    invalid_input: Array
    U: Array
    s: Array
    Vt: Array
    fit_intercept: bool = eqx.field(static=True)

    @staticmethod
    def create(X: Array, y: Array, sample_weight: Array | None, fit_intercept: bool) -> "RidgeSVD":
        scale_data = partial(_scale_data, fit_intercept)
        data = run_on_data("ridge centering", "auto", scale_data, X, y, sample_weight)
        # A kernel's SVD would lose the columns that are far smaller than the others.
        return RidgeSVD(*data, *compute_svd(data.X), fit_intercept)

    @property
    def rank_mask(self) -> Array:
        norms, offsets = norm(self.X, axis=0), jnp.sqrt(self.total_weight) * self.mean
        return find_resolved_values(self.s, self.Vt, norms, offsets, max(self.X.shape))

    def _invert_eigenvalues(self, alpha: Array) -> Array:
        mask = self.rank_mask
        return jnp.where(mask, 1 / jnp.where(mask, self.s**2 + alpha, 1), 0)

    def solve(self, alpha: Array) -> Array:
        """The coefficients, with one step of iterative refinement.

        Their derivative is that of the normal equations, because the SVD has none at repeated
        singular values.
        """
        X, y, is_tall = self.X, self.y, self.X.shape[1] < len(self.X)
        constant, inverse = lax.stop_gradient((self, self._invert_eigenvalues(alpha)))
        U, s, Vt, constant_alpha = constant.U, constant.s, constant.Vt, lax.stop_gradient(alpha)
        w = (constant.y @ U * s * inverse) @ Vt
        residual = (constant.y - constant.X @ w) @ U
        w += ((residual * s - constant_alpha * (Vt @ w)) * inverse) @ Vt

        basis = Vt if is_tall else U.T
        # In the null space of X the eigenvalue is alpha.
        inverse_alpha = 1 / replace_nonpositive(constant_alpha, jnp.inf)
        inverse = jnp.where(self.rank_mask, inverse, inverse_alpha)

        def matvec(v: Array) -> Array:
            return (X @ v) @ X + alpha * v if is_tall else X @ (v @ X) + alpha * v

        def apply_inverse(_: Any, b: Array) -> Array:
            return (basis @ b * inverse) @ basis

        v = solve_symmetric(matvec, y @ X if is_tall else y, apply_inverse)
        differentiable = v if is_tall else v @ X
        return w + (differentiable - lax.stop_gradient(differentiable))

    def compute_leave_one_out_error(self, alpha: Array) -> Array:
        """From each residual over one minus its leverage, both computed without cancellation."""
        mask, inverse = self.rank_mask.astype(alpha.dtype), self._invert_eigenvalues(alpha)
        projection = self.y @ self.U * mask
        # At full row rank y lies in the range of X, and alpha cancels from the quotient.
        is_full_rank = jnp.sum(self.rank_mask) + self.fit_intercept >= jnp.sum(self.weights > 0)

        def sum_chunk(rows: tuple[Array, Array], weights: Array) -> Array:
            (U, y), is_used = rows, weights > 0
            in_range = U @ (inverse * projection), U**2 @ inverse
            orthogonal = y - U @ projection, 1 - U**2 @ mask - self.fit_intercept * weights
            residual, divisor = (
                jnp.where(is_full_rank, a, alpha * a + b)
                for a, b in zip(in_range, orthogonal, strict=True)
            )
            return jnp.sum(jnp.where(is_used, residual / jnp.where(is_used, divisor, 1), 0) ** 2)

        chunk_size = max(len(self.y) // _MAX_CHUNK_COUNT, _MIN_CHUNK_ENTRIES // mask.size, 1)
        return sum_rows(sum_chunk, (self.U, self.y), self.weights, chunk_size) / self.total_weight

    def fit(self, alpha: Array) -> RidgeFit:
        cause = find_invalid_input(
            (self.invalid_input == 0, self.invalid_input), require_valid_alpha(alpha)
        )
        is_valid = cause == 0
        w = jnp.where(is_valid, self.solve(jnp.where(is_valid, alpha, 0)), 0)
        residual = (self.y - self.X @ w) @ self.X - alpha * w
        return _create_fit(
            cause,
            compute_backward_error(residual, w, alpha, norm(self.X, axis=0), norm(self.y)),
            alpha,
            coef=w,
            intercept=self.y_mean - dot(self.mean, w),
            df=dot(self.s**2, self._invert_eigenvalues(alpha)),
            loo=self.compute_leave_one_out_error(alpha),
        )


def _map_alphas(fit_one: Callable[[Array], RidgeFit], alpha: Array) -> RidgeFit:
    return (jax.vmap(fit_one) if alpha.ndim else fit_one)(alpha)


def _compute_checksum(*arrays: Array | None) -> Any:
    """A generic linear functional, whose tangent is nonzero if that of any input is."""
    inputs = [a.ravel() for a in arrays if a is not None]
    return sum(dot(a, make_probe_vector(lax.stop_gradient(a))) for a in inputs)


def _fit_by_svd(
    fit_intercept: bool, X: Array, y: Array, weights: Array | None, alpha: Array
) -> RidgeFit:
    model = RidgeSVD.create(X, y, weights, fit_intercept)
    checksum = _compute_checksum(X, y, weights)

    def fit_one(alpha: Array) -> RidgeFit:
        fit = run_on_data(
            "ridge", "auto", lambda _, *args: RidgeSVD.fit(*args), model.X, model, alpha
        )
        estimates: Any = [fit.coef, fit.intercept, fit.df, fit.loo]
        coef, intercept, df, loo = mask_failed_derivative(
            estimates, fit.converged, [checksum + alpha]
        )
        return replace(fit, coef=coef, intercept=intercept, df=df, loo=loo)

    return _map_alphas(fit_one, alpha)


def _fit_by_gram(
    fit_intercept: bool, X: Array, y: Array, weights: Array | None, alpha: Array
) -> RidgeFit:
    """It has no derivative, and falls back on `_fit_by_svd` unless its result is accurate."""
    data, y_mean, _ = center_data(X, y, weights, fit_intercept)
    model, total = TallRidge.create(data, fit_intercept), _sum_weights(X, weights)
    norms = jnp.sqrt(model.gram.variances), jnp.sqrt(model.gram.y_variance)

    def fit_one(alpha: Array) -> RidgeFit:
        w, residual, df, loo = model.solve(alpha / total)
        error = compute_backward_error(residual, w, alpha / total, *norms)
        cause, intercept = (
            find_invalid_input(require_valid_alpha(alpha)),
            y_mean - dot(data.mean, w),
        )
        return _create_fit(cause, error, alpha, coef=w, intercept=intercept, df=df, loo=loo)

    fit = mark_varying(_map_alphas(fit_one, alpha), get_varying_axes((X, y, weights, alpha)))
    has_failed = ~model.is_accurate | jnp.any(fit.status == Status.STALLED)
    return cond_if_any(has_failed, lambda _: _fit_by_svd(fit_intercept, X, y, weights, alpha), fit)


def _fit_sparse(
    fit_intercept: bool, X: CompressedColumns, y: Array, weights: Array | None, alpha: Array
) -> RidgeFit:
    data, y_mean, cause = center_data(X, y, weights, fit_intercept)
    model, checksum = (
        SparseRidge.create(data, fit_intercept),
        _compute_checksum(X.values, y, weights),
    )
    cause = find_invalid_input((cause == 0, cause), (model.is_finite, InvalidInput.NONFINITE_X))
    total = jnp.where(cause == 0, _sum_weights(y, weights), 1)

    def fit_one(alpha: Array) -> RidgeFit:
        status = find_invalid_input((cause == 0, cause), require_valid_alpha(alpha))
        w, error = model.solve(jnp.where(status == 0, alpha, 1) / total)
        estimates: Any = {"coef": w, "intercept": y_mean - dot(model.data.mean, w)}
        fit = _create_fit(
            status, error, alpha, _ITERATIVE_TOL_EXPONENT, **estimates, df=None, loo=None
        )
        coef, intercept = mask_failed_derivative(
            [fit.coef, fit.intercept], fit.converged, [checksum + alpha]
        )
        return replace(fit, coef=coef, intercept=intercept)

    return lax.map(fit_one, alpha) if alpha.ndim else fit_one(alpha)


@jit_data_function
def _fit_ridge(
    X: Any, y: Array, weights: Array | None, fit_intercept: bool, alpha: Array
) -> RidgeFit:
    def fit_target(y: Array) -> RidgeFit:
        arrays, fit = (X, y, weights, alpha.astype(X.dtype)), partial(_fit_by_svd, fit_intercept)
        if isinstance(X, CompressedColumns):
            return _fit_sparse(fit_intercept, *arrays)
        if should_factorize_gram(X):
            return substitute_primal(partial(_fit_by_gram, fit_intercept), fit, *arrays)
        return fit(*arrays)

    return map_targets(fit_target, y)


@define_entry_point(drops_missing_rows=True)
def ridge(
    X: Any, y: Any, alpha: Any, *, fit_intercept: bool = True, sample_weight: Any = None
) -> RidgeFit:
    """Minimize ‖y − Xw − b‖² + alpha·‖w‖².

    Args:
        X: The n-by-p matrix of features: dense, `scipy.sparse` or BCOO.
        y: The n targets, or a column of them for each independent fit.
        alpha: A nonnegative scalar or vector. Zero gives the minimum-norm least-squares solution.
        fit_intercept: With False, b is zero.
        sample_weight: An integer weight equals that many copies of the row.

    Returns:
        The fit. Every field has a first axis for the columns of a 2-D y, and then one for a
        vector of alphas.
    """
    if isinstance(alpha, int | float):
        alpha = check_scalar("alpha", alpha, 0)
    alpha = as_real("alpha", alpha)
    if alpha.ndim > 1:
        raise ValueError(f"alpha must be a scalar or a vector, got shape {alpha.shape}")
    return _fit_ridge(*convert_data(X, y, sample_weight), bool(fit_intercept), alpha)
