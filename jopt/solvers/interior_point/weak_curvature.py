"""Verification along directions of weak curvature, where a small KKT residual proves little."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jopt.linalg import dense
from jopt.linalg.numerics import (
    ROUNDING_MARGIN,
    diagonal,
    dot,
    get_epsilon,
    max_norm,
    replace_nonpositive,
    safe_relative_error,
)
from jopt.problems.constrained import Constrained, KKTVerification, LocalModel
from jopt.problems.plateau import factorize_shifted

# Relative to the largest curvature. It is small enough that rounding keeps the Hessian's digits.
_PENALTY_WEIGHT = 10
# The relative shift of the diagonal grows by this factor until the matrix is definite.
_SHIFT_INCREASE, _MAX_SHIFT = 5, 1e-2
# This fraction of xᵀ|H|x counts as cost, so that a higher-order minimum of value zero passes.
_CURVATURE_FRACTION = 1e-12
# A relative step above this power of `tol` passes only if the gradient is a rounding error.
_LONG_STEP_POWER = 0.75


def build_penalized_hessian(problem: Constrained, x: Array, y: Array, model: LocalModel) -> Any:
    """The Hessian plus a quadratic penalty on the active constraints, and zero at the bounds."""
    scales = model.equilibrate()
    size = max_norm(model.sum_gradient_terms(y) * scales)
    size /= replace_nonpositive(max_norm(x / scales), jnp.inf)
    size = replace_nonpositive(jnp.maximum(size, max_norm(diagonal(model.hessian) * scales**2)), 1)
    row_sizes = replace_nonpositive(abs(model.jacobian) @ scales, jnp.inf)
    is_on_row = model.constraints >= -(get_epsilon(x) ** 0.5) * row_sizes * max_norm(x / scales)
    weights = (problem.is_equality | (y > 0) | is_on_row) * _PENALTY_WEIGHT * size / row_sizes**2
    matrix = dense.add_gram(model.hessian, model.jacobian, weights)
    if (box := problem.box) is None:
        return matrix
    return dense.mask_matrix(matrix, (x <= box.lower) | (x >= box.upper), 0)


def factorize_with_least_shift(matrix: Any, x: Array) -> Any:
    def factorize(shift: Array) -> tuple[Array, Any]:
        return shift, factorize_shifted(matrix, shift)

    return lax.while_loop(
        lambda carry: ~(carry[1].pivot > 0) & (carry[0] < _MAX_SHIFT),
        lambda carry: factorize(_SHIFT_INCREASE * carry[0]),
        factorize(jnp.full_like(x[0], get_epsilon(x))),
    )[1]


def measure_decrement(
    problem: Constrained,
    x: Array,
    y: Array,
    x0: Array,
    gradient: Array,
    verification: KKTVerification,
    matrix: Any,
    factors: Any,
) -> Array:
    """The decrease that a Newton step on `matrix` predicts. It passes at or below `tol`.

    `gradient` is that of the Lagrangian.
    """
    model, curvature = verification.model, jnp.abs(diagonal(matrix))
    errors = ROUNDING_MARGIN * verification.gradient_errors
    vectors = jnp.concatenate([gradient[None], errors])
    vectors = jnp.where(curvature == 0, 0, vectors)
    steps = lax.map(factors.solve, vectors)
    decrements = dot(vectors, steps)
    # A relative change of the constraints and the bounds changes the objective by these terms.
    terms = jnp.abs(y) @ abs(model.jacobian) + jnp.abs(model.gradient) * (curvature == 0)
    size = jnp.abs(model.value) + dot(terms, jnp.abs(x))
    # The shift reduces the decrease along a valley, but the step remains long.
    weights = jnp.sqrt(curvature)
    length = max_norm(weights * steps[0]) / max_norm(weights * jnp.stack([x, x0]))
    size = jnp.where(length > problem.tol**_LONG_STEP_POWER, 0, size)
    size += _CURVATURE_FRACTION * dot(abs(model.hessian) @ jnp.abs(x), jnp.abs(x))
    ratio = safe_relative_error(decrements[0], size + jnp.sum(decrements[1:]) / problem.tol)
    ratio = jnp.where((factors.pivot > 0) & ~jnp.isnan(ratio), ratio, 0)
    # At any scale, an entry that is coupled to another but has no curvature makes x a saddle.
    is_saddle = jnp.any((curvature == 0) & (abs(matrix) @ jnp.ones_like(x) > 0))
    return jnp.where(problem.atol == 0, jnp.where(is_saddle, jnp.inf, ratio), 0)
