"""Properties of a Newton step that several solvers test."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jopt.linalg import dense
from jopt.linalg.numerics import diagonal, get_epsilon, max_norm
from jopt.problems.base import Problem
from jopt.problems.least_squares import LeastSquares
from jopt.problems.plateau import bound_curvature_near_minima
from jopt.problems.root import Root
from jopt.tracing.rounding_error import can_saturate, make_probe_vectors

# With a smaller pivot, in units of epsilon, a step has under two correct digits.
_MIN_PIVOT = 100
# The same limit for an estimate of the least eigenvalue, as a power of epsilon.
_MIN_EIGENVALUE_POWER = 0.7
# Toward a singular minimum or an inflection point, each step is at least half of the last.
_MAX_CONTRACTION_RATE = 0.4


def solve_newton_system(problem: Problem, matrix: Array, rhs: Array) -> tuple[Array, Array]:
    """`solve_positive_definite`, with a pivot that is not safe on a plateau.

    All pivots of a singular matrix can be large, if its null vector has small last entries. So
    pseudo-random right-hand sides estimate the least eigenvalue too. In float32, a single one
    would be too nearly orthogonal to 1% of the null vectors.
    """
    if isinstance(problem, Root) or not can_saturate(problem.function):
        return dense.solve_positive_definite(matrix, rhs)
    weights = jnp.sqrt(diagonal(matrix))
    rhs = jnp.concatenate([rhs[None], make_probe_vectors(rhs) * weights]).T
    solutions, pivot = dense.solve_positive_definite(matrix, rhs)
    limit: Any = get_epsilon(pivot) ** _MIN_EIGENVALUE_POWER
    if not isinstance(problem, LeastSquares):  # JᵀJ is singular beside a set of minima too
        limit += bound_curvature_near_minima(problem.tol)
    margin = _MIN_PIVOT * get_epsilon(pivot) / limit
    return solutions[:, 0], jnp.fmin(pivot, margin / max_norm(weights * solutions[:, 1:].T))


def is_pivot_safe(pivot: Array) -> Array:
    return pivot > _MIN_PIVOT * get_epsilon(pivot)


def is_newton_step_reliable(pivot: Array, optimality: Array, previous_optimality: Array) -> Array:
    """Whether an undamped step measures the distance to a minimum, without verification."""
    return is_pivot_safe(pivot) & (optimality <= _MAX_CONTRACTION_RATE * previous_optimality)


def round_to_zero(x: Array, step: Array) -> Array:
    """`step`, but exactly −x in the entries that it cancels to half their digits, or to underflow.

    No relative test passes near a solution of zero, which iterates would only reach by underflow.
    """
    limit = jnp.maximum(get_epsilon(x) ** 0.5 * jnp.abs(x), 100 * jnp.finfo(x.dtype).tiny)
    is_canceled = jnp.abs(x + step) <= limit
    # Otherwise the rounding error of the last entry to reach zero would move the others off it.
    is_canceled |= jnp.all(is_canceled | (x == 0)) & jnp.any(x != 0)
    return jnp.where(is_canceled, -x, step)


def estimate_minimum_curvature(x: Array, gradient: Array) -> Array:
    """The curvature at which each entry would move by about its own size."""
    return jnp.abs(gradient) / jnp.maximum(jnp.abs(x), 1)
