"""Newton's method for minima: x ← x − t·(H + τD)⁻¹∇f, with a strong Wolfe line search.

τ grows from zero until the Cholesky factorization succeeds (Nocedal and Wright, algorithm 3.3).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jopt.linalg import dense
from jopt.linalg.numerics import (
    all_finite,
    cond_if_any,
    dot,
    replace_nonpositive,
)
from jopt.problems.minimization import Minimization
from jopt.solvers.base import Solver, State
from jopt.solvers.inexact_step import try_inexact_step
from jopt.solvers.newton_step import (
    estimate_minimum_curvature,
    is_newton_step_reliable,
    round_to_zero,
    solve_newton_system,
)

# The first nonzero τ. The factor 2 keeps every τ from exactly canceling a negative diagonal entry.
_INITIAL_SHIFT = 2e-3
# Enough tenfold increases of τ to exceed the scaled eigenvalues of any Hessian.
_MAX_FACTORIZATIONS = 24

# The Newton direction; then, if H was factorized, the optimality and the smallest unshifted pivot.
type NewtonDirection = tuple[Array, tuple[Array, Array] | None]


class Linearization(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    is_finite: Array
    solve: Callable[[Array], NewtonDirection]  # its argument is whether the direction is required


def step(
    solver: Solver, problem: Minimization, state: State, linearization: Linearization
) -> State:
    trial, value, gradient, is_finite, solve = linearization
    if solver.safeguarded:
        is_accepted, search = state.memory.test_wolfe_conditions(problem, state, value, gradient)
        is_accepted &= is_finite | state.fresh
    else:
        is_accepted, search = state.memory.test_finiteness(state, is_finite)
    direction, measures = solve(is_accepted & is_finite)
    if solver.safeguarded:
        direction = round_to_zero(trial, direction)
    x, value, next_step, optimality, search = search.finish_iteration(
        problem, state, is_accepted, (trial, value, gradient), direction
    )
    has_converged = jnp.asarray(False)
    if measures is not None:
        optimality, pivot = jnp.where(is_accepted, measures[0], optimality), measures[1]
        has_converged = is_accepted & is_newton_step_reliable(pivot, optimality, state.optimality)
        has_converged &= optimality <= problem.tol
    return state.next(
        x, value, next_step, optimality, search, finite=is_finite, certified=has_converged
    )


def linearize_with_matrix(problem: Minimization, x: Array) -> Linearization:
    model = problem.build_quadratic_model(x)
    value, gradient, hessian, active_mask = model
    scale = jnp.maximum(model.compute_curvature_scales(), estimate_minimum_curvature(x, gradient))
    scale = replace_nonpositive(scale, 1)
    if active_mask is not None:
        hessian = dense.mask_matrix(hessian, active_mask)

    def solve(is_required: Array) -> NewtonDirection:
        direction, pivot = _solve_shifted(problem, scale, gradient, hessian, is_required)
        return direction, (problem.compute_optimality(x, model, direction), pivot)

    return Linearization(x, value, gradient, all_finite(value, gradient, hessian), solve)


def linearize_with_fallback(problem: Minimization, x: Array) -> Linearization:
    """Conjugate gradients, and a factorization where they are slow or x may pass the test."""
    value, gradient = problem.value_and_gradient(x)

    def solve(is_required: Array) -> NewtonDirection:
        direction, length, needs_matrix = try_inexact_step(problem, x, gradient, is_required)
        result: NewtonDirection = direction, (length, jnp.zeros_like(length))
        return cond_if_any(
            needs_matrix, lambda _: linearize_with_matrix(problem, x).solve(needs_matrix), result
        )

    return Linearization(x, value, gradient, all_finite(value, gradient), solve)


def _solve_shifted(
    problem: Minimization, scale: Array, gradient: Array, hessian: Array, is_required: Array
) -> tuple[Array, Array]:
    """A descent direction, and the smallest pivot of H, or zero if H needed a shift."""

    def factorize(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count = carry[0]
        shift = jnp.where(count == 0, 0, _INITIAL_SHIFT * 10 ** (count - 1)) * scale
        return count + 1, *solve_newton_system(
            problem, dense.add_to_diagonal(hessian, shift), -gradient
        )

    def should_retry(carry: tuple[Array, Array, Array]) -> Array:
        count, direction, _ = carry
        return is_required & ~all_finite(dot(direction, gradient)) & (count < _MAX_FACTORIZATIONS)

    zero, unknown = jnp.zeros_like(gradient[0]), gradient * jnp.nan
    count, direction, pivot = lax.while_loop(should_retry, factorize, (zero, unknown, zero))
    return direction, jnp.where(count == 1, pivot, 0)
