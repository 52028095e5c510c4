"""Detect a tail: the objective decreases toward a limit, as 1 + 1/x or 1 + exp(−x) does.

An entry there has so little effect that it passes the termination test as a zero entry would,
although its Newton steps do not shrink.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.linalg.numerics import cond_if_any, replace_nonpositive
from jopt.problems.base import Problem

# Near a minimum, a multiple of a Newton step increases the gradient by about the same factor. The
# steps of coupled entries can cancel the gradient at one multiple, but not at two.
_STEP_MULTIPLES = np.array([1e4, 1e6])


def find_long_entries(step: Array, size: Array, tol: Array) -> Array:
    """The entries of `step` that are too long for `size` to pass the termination test."""
    return jnp.abs(step) > jnp.sqrt(tol) / 4 * size


def is_on_tail(
    problem: Problem,
    x: Array,
    gradient: Array,
    curvature: Array,
    evaluate: Callable[[Array], tuple[Array, Array]],
) -> Array:
    """Whether the gradient of an entry vanishes far beyond that entry's own Newton step.

    `evaluate` returns the cost and the gradient.
    """
    step = -gradient / replace_nonpositive(jnp.abs(curvature), jnp.inf)
    is_long = find_long_entries(step, jnp.abs(x), problem.tol)
    targets = x + _STEP_MULTIPLES.astype(x.dtype)[:, None] * jnp.where(is_long, step, 0)
    # Toward a bound that is near, the gradient of a minimum on it vanishes too.
    is_long &= problem.project(x + 2 * step) == x + 2 * step

    def measure_gradient(target: Array) -> Array:
        point = problem.project(target)
        cost, gradient = evaluate(point)
        # Where exp overflows in a denominator, the cost is constant and its gradient is NaN.
        is_saturated = jnp.isfinite(cost) & jnp.isnan(gradient) & jnp.all(point == target)
        return jnp.where(is_saturated, 0, jnp.abs(gradient))

    def test_targets(_: Array) -> Array:
        near, far = lax.map(measure_gradient, targets)
        limit = jnp.abs(gradient) / 2
        return jnp.any(is_long & (near < limit) & ~(far >= limit))

    return cond_if_any(jnp.any(is_long), test_targets, jnp.any(is_long))
