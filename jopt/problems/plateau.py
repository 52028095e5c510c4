"""Detect a plateau: a region where the objective is constant because functions have saturated.

The objective is flat along a direction if the unknowns are redundant, or if the direction only
changes the arguments of functions that have saturated. Only the first is a minimum.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jopt.linalg import dense
from jopt.linalg.numerics import (
    cond_if_any,
    diagonal,
    dot,
    get_epsilon,
    max_norm,
    norm,
    replace_nonpositive,
)
from jopt.problems.base import Problem
from jopt.tracing.rounding_error import evaluate_instrumented, make_probe_vector

# Curvature below this many rounding errors is flat.
_FLAT_CURVATURE = 64
# The relative error of a flat direction, as a power of epsilon.
_DIRECTION_ERROR_POWER = 0.4
_INVERSE_ITERATIONS = 4


def bound_curvature_near_minima(tol: Array) -> Array:
    """Beside a curved set of minima, the least relative curvature is of the order of `tol`."""
    return jnp.minimum(tol, get_epsilon(tol) ** 0.5)


def is_flat(relative_curvature: Array, tol: Array) -> Array:
    rounding_error = _FLAT_CURVATURE * get_epsilon(relative_curvature)
    return relative_curvature <= rounding_error + bound_curvature_near_minima(tol)


def changes_only_saturated(flat_changes: Array, generic_changes: Array) -> Array:
    """Whether a combination of flat steps does, from the changes of `saturation` by each step.

    The combination cancels the sums of unsaturated arguments except the last, which then shows
    whether all of those arguments have canceled.
    """
    error = get_epsilon(flat_changes) ** _DIRECTION_ERROR_POWER
    changes = flat_changes / replace_nonpositive(max_norm(generic_changes, (0, 2)), 1)[:, None]
    tolerance = error * (max_norm(changes[:, 1]) + error)

    def project(index: Array, changes: Array) -> Array:
        column = changes[:, 2, index]
        column *= lax.rsqrt(dot(column, column) + tolerance**2)
        return changes - column[:, None, None] * jnp.tensordot(column, changes, 1)

    if len(changes) > 1:
        changes = lax.fori_loop(0, changes.shape[2] - 1, project, changes)
    _, saturated, others = max_norm(changes, (0, 2))
    return error * saturated > jnp.maximum(others, error**2)


def is_plateau_direction(problem: Problem, x: Array, steps: Array, is_enabled: Array) -> Array:
    """`steps` are a flat step and a generic one of the same norm."""

    def compute_saturation(x: Array) -> Array:
        return evaluate_instrumented(problem.function, problem.evaluate_outputs, x).saturation

    def test_steps(_: Array) -> Array:
        changes = problem.function.map(jax.linearize(compute_saturation, x)[1], steps)
        return changes_only_saturated(changes[:1], changes)

    return cond_if_any(is_enabled, test_steps, is_enabled)


def factorize_shifted(matrix: Any, relative_shift: Array) -> Any:
    """With the magnitudes of the diagonal: a nearly saturated function can make it negative."""
    curvature = jnp.abs(diagonal(matrix))
    shift = replace_nonpositive(relative_shift * curvature, 1) + (curvature - diagonal(matrix))
    return dense.factorize_cholesky(dense.add_to_diagonal(matrix, shift))


def find_plateau(problem: Problem, x: Array, matrix: Any, factors: Any) -> tuple[Array, Array]:
    """The direction of least curvature of `matrix`, and whether x is on a plateau.

    `factors` are those of `factorize_shifted`, with a small shift that makes `matrix` definite.
    """
    curvature = jnp.abs(diagonal(matrix))

    def normalize(step: Array) -> Array:
        return step / norm(jnp.sqrt(curvature) * step)

    generic = normalize(make_probe_vector(x) * lax.rsqrt(replace_nonpositive(curvature, jnp.inf)))
    step = lax.fori_loop(
        0, _INVERSE_ITERATIONS, lambda _, step: normalize(factors.solve(curvature * step)), generic
    )
    is_enabled = is_flat(dot(dot(matrix, step), step), problem.tol)
    return step, is_plateau_direction(problem, x, jnp.stack([step, generic]), is_enabled)
