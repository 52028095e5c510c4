"""The lasso and ridge regression with a bound on the coefficients' norm instead of a penalty."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jopt.api.compiled import convert_nonnegative_scalar, jit_data_function
from jopt.api.entry_point import define_entry_point
from jopt.api.input_conversion import as_array, as_real, check_scalar
from jopt.api.root import bracketed_root
from jopt.linalg.numerics import dot, get_epsilon, norm
from jopt.models.regression.elastic_net import ElasticNet
from jopt.models.regression.lasso_inputs import LassoInputs, LassoOptions, parse_lasso_inputs
from jopt.models.regression.linear import LinearFit, convert_data, map_targets
from jopt.models.regression.prepared_lasso import LassoFit, PreparedLasso
from jopt.models.regression.ridge import RidgeFit, RidgeSVD
from jopt.problems.status import InvalidInput, find_invalid_input, split_status

# The lasso divides alpha by this until the bound is exceeded, which brackets the solution.
_BRACKET_RATIO = 4.0


def _fit_at_bound[F: LinearFit](
    fit_at: Callable[[Array], F],
    compute_norm: Callable[[Array], Array],
    bound: Array,
    bracket: tuple[Array, Array],
    is_slack: Array,
) -> F:
    """The fit whose norm equals `bound`, or if `is_slack` the fit at the bracket's lower alpha."""
    tol = get_epsilon(bound) ** 0.6
    root = bracketed_root(lambda alpha: compute_norm(fit_at(alpha).coef) - bound, *bracket, tol=tol)
    fit = fit_at(jnp.where(is_slack, bracket[0], root.x))
    status = jnp.where(fit.converged & ~is_slack, root.status_detail, fit.status_detail)
    status = find_invalid_input((bound >= 0, InvalidInput.NORM_BOUND), otherwise=status)
    alpha = jnp.where(is_slack, 0, fit.alpha)
    return replace(fit, alpha=alpha, **split_status(status))


@jit_data_function
def _fit_constrained_lasso(inputs: LassoInputs, bound: Array) -> LassoFit:
    return inputs.map_targets(lambda inputs: _fit_lasso_target(inputs, bound))


def _fit_lasso_target(inputs: LassoInputs, bound: Array) -> LassoFit:
    model = PreparedLasso.create(inputs)
    constant = eqx.combine(lax.stop_gradient(eqx.filter(model, eqx.is_array)), model)
    max_alpha = constant.compute_max_alpha()
    bound, min_alpha = bound.astype(max_alpha.dtype), max_alpha * get_epsilon(max_alpha) ** 0.6

    def reduce_alpha(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        alpha = carry[0] / _BRACKET_RATIO
        return alpha, constant.solve(alpha, carry[1])[0].coef

    def is_feasible(w: Array) -> Array:
        return dot(constant.penalty.l1, jnp.abs(w)) <= lax.stop_gradient(bound)

    initial = max_alpha, jnp.zeros_like(constant.data.mean)
    alpha, w = lax.while_loop(
        lambda c: is_feasible(c[1]) & (c[0] > min_alpha), reduce_alpha, initial
    )
    return _fit_at_bound(
        lambda alpha: model.solve(alpha, w)[0],
        lambda coef: dot(model.penalty.l1, jnp.abs(coef)),
        bound,
        (alpha, _BRACKET_RATIO * alpha),
        is_feasible(w),
    )


@define_entry_point(ElasticNet, drops_missing_rows=True)
def lasso_constrained(X: Any, y: Any, bound: Any, **options: Unpack[LassoOptions]) -> LassoFit:
    """Minimize ‖y − Xw − b‖² subject to ‖w‖₁ ≤ `bound`.

    Args:
        X: The n-by-p matrix of features.
        y: The n targets, or a column of them for each independent fit.
        bound: A nonnegative scalar.
        options: See `LassoOptions`. `penalty_weights` weight the norm; `l1_ratio` is not allowed.

    Returns:
        The fit. Its `alpha` gives the same solution in `lasso`, and is zero if the bound is slack.
    """
    if "l1_ratio" in options:
        raise TypeError("lasso_constrained bounds only the 1-norm: omit l1_ratio, or use lasso")
    inputs = parse_lasso_inputs("lasso_constrained", X, y, options)
    fit = _fit_constrained_lasso(inputs, convert_nonnegative_scalar("bound", bound))
    return fit


@jit_data_function
def _fit_constrained_ridge(
    X: Array, y: Array, weights: Array | None, fit_intercept: bool, bound: Array
) -> RidgeFit:
    return map_targets(lambda y: _fit_ridge_target(X, y, weights, fit_intercept, bound), y)


def _fit_ridge_target(
    X: Array, y: Array, weights: Array | None, fit_intercept: bool, bound: Array
) -> RidgeFit:
    model, bound = RidgeSVD.create(X, y, weights, fit_intercept), bound.astype(X.dtype)
    zero = jnp.zeros_like(bound)
    is_slack = jnp.sum(model.solve(zero) ** 2) <= bound
    # ‖w‖ ≤ ‖Xᵀy‖/alpha, so the fit at this alpha is strictly feasible.
    upper = lax.stop_gradient(2 * norm(model.y @ model.X) / jnp.sqrt(bound))
    return _fit_at_bound(model.fit, lambda w: dot(w, w), bound, (zero, upper), is_slack)


@define_entry_point(drops_missing_rows=True)
def ridge_constrained(
    X: Any, y: Any, bound: Any, *, fit_intercept: bool = True, sample_weight: Any = None
) -> RidgeFit:
    """Minimize ‖y − Xw − b‖² subject to ‖w‖₂² ≤ `bound`.

    Args:
        X: The n-by-p matrix of features.
        y: The n targets, or a column of them for each independent fit.
        bound: A positive scalar.
        fit_intercept: With False, b is zero.
        sample_weight: An integer weight equals that many copies of the row.

    Returns:
        The fit. Its `alpha` gives the same solution in `ridge`, and is zero if the bound is slack.
    """
    bound = as_real("bound", check_scalar("bound", bound, 0, strict=True))
    data = convert_data(as_array("X", X), y, sample_weight)  # the SVD needs a dense X
    fit = _fit_constrained_ridge(*data, bool(fit_intercept), bound)
    return fit
