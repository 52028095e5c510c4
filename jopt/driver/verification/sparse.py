"""Verification with sparse matrices: the matrix-free test, and Newton steps by factorization."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.driver.verification.matrix_free import verify_without_matrix
from jopt.driver.verification.result import NewtonSteps, VerificationResult, compute_probe_lengths
from jopt.linalg import dense, krylov
from jopt.linalg.numerics import (
    all_finite,
    diagonal,
    dot,
    get_epsilon,
    max_norm,
    replace_nonpositive,
)
from jopt.problems.base import Problem, QuadraticModel
from jopt.problems.minimization import Minimization
from jopt.problems.plateau import factorize_shifted, find_plateau
from jopt.problems.root import Root
from jopt.problems.termination import compute_noise_tolerance
from jopt.solvers.newton_step import is_pivot_safe
from jopt.tracing.rounding_error import bound_rounding_error, can_saturate, evaluate_instrumented

# The damping of each step, as a power of epsilon and relative to the Hessian's diagonal.
_DAMPING_POWERS = np.array([1, 0.5, 0.25, 0, -0.125])
_REFINEMENT_STEPS = 8


def _test_plateau(
    problem: Problem,
    x: Array,
    max_abs_x: Array,
    model: QuadraticModel,
    factors: Any,
    result: VerificationResult,
) -> VerificationResult:
    """On a plateau x fails, and recovery probes along it."""
    assert isinstance(problem, Minimization)
    direction, is_plateau = find_plateau(problem, x, model.hessian, factors)
    is_plateau &= problem.excludes_plateaus(result.cost, result.cost_error)
    lengths = compute_probe_lengths(direction, x, max_abs_x, result.cost * 0, result.cost * 0, True)
    return result._replace(
        optimality=jnp.where(is_plateau, jnp.inf, result.optimality),
        probe_direction=jnp.where(is_plateau, direction, result.probe_direction),
        probe_lengths=jnp.where(is_plateau, lengths, result.probe_lengths),
    )


def _refine_newton_step(model: QuadraticModel, curvature: Array, factors: Any) -> Array:
    """By conjugate gradients. Along negative curvature, the step uses its magnitude."""
    epsilon = get_epsilon(curvature)

    def multiply(vector: Array) -> Array:
        return model.hessian @ vector + epsilon**1.5 * curvature * vector

    step, direction, has_positive_curvature = krylov.solve_conjugate_gradient(
        multiply, -model.gradient, epsilon, _REFINEMENT_STEPS, factors.solve
    )
    concavity = replace_nonpositive(-dot(direction, multiply(direction)), jnp.inf)
    descent = -dot(model.gradient, direction) / concavity * direction
    return jnp.where(has_positive_curvature, step, step + descent)


def _bound_decrease_error(problem: Problem, x: Array, step: Array) -> Array:
    """Along a null direction, the rounding error of the gradient alone predicts a decrease."""
    errors = evaluate_instrumented(problem.function, problem.compute_cost_and_residual, x).errors[1]
    return dot(bound_rounding_error(errors), jnp.abs(step))


def verify_sparse(problem: Problem, x: Array, max_abs_x: Array, steps: Array) -> VerificationResult:
    """On a fine mesh a small residual allows a large error, so the Newton step is tested too."""
    assert problem.sparsity is not None
    result = verify_without_matrix(problem, x, max_abs_x, steps)
    if problem.sparsity.has_jacobian:
        residuals, columns = problem.columns(x)
        model = QuadraticModel.from_residuals(residuals, columns)
        model = model.restrict_to_free_variables(problem.box, x)
    else:
        assert isinstance(problem, Minimization)
        model = problem.build_quadratic_model(x)
    curvature = jnp.abs(diagonal(model.hessian))

    def solve_damped(damping: Array) -> tuple[Array, Array]:
        factors = factorize_shifted(model.hessian, damping)
        return jnp.where(factors.pivot > 0, factors.solve(-model.gradient), jnp.nan), factors.pivot

    dampings = jnp.asarray(get_epsilon(x) ** _DAMPING_POWERS, x.dtype)
    newton_steps, pivots = lax.map(solve_damped, dampings)
    step = jnp.where(is_pivot_safe(pivots[0]), newton_steps[0], jnp.nan)
    if isinstance(problem, Root):
        if problem.box is None and not problem.is_symmetric:  # JᵀJ would lose twice the digits
            step = dense.solve_square(columns.T, -residuals)
            newton_steps = newton_steps.at[0].set(
                jnp.where(all_finite(step), step, newton_steps[0])
            )
        if not problem.is_symmetric:  # the errors are those of equations, not of unknowns
            errors = dense.find_largest_neighbor(columns, result.entry_errors)
            result = result._replace(entry_errors=errors)
        decrease, limit = result.cost, compute_noise_tolerance(problem.tol)
    else:
        # Any damping shortens a step whose curvature is below the rounding error of the diagonal.
        factors = factorize_shifted(model.hessian, dampings[jnp.argmax(is_pivot_safe(pivots))])
        step = _refine_newton_step(model, curvature, factors)
        decrease, limit = -dot(model.gradient, step) / 2, jnp.sqrt(problem.tol)
        if can_saturate(problem.function):
            result = _test_plateau(problem, x, max_abs_x, model, factors, result)
    weights = jnp.sqrt(curvature)
    length = max_norm(weights * step) / replace_nonpositive(max_norm(weights * max_abs_x), jnp.inf)
    is_far = (length > limit) & (problem.atol == 0)
    if not isinstance(problem, Root):
        # Either suffices, since a large constant in the cost must not hide the decrease.
        is_far &= decrease > jnp.fmin(
            problem.tol * jnp.abs(result.cost), _bound_decrease_error(problem, x, step)
        )
    optimality = jnp.maximum(result.optimality, problem.tol * length / limit)
    return result._replace(
        optimality=jnp.where(is_far, optimality, result.optimality),
        newton=NewtonSteps(newton_steps, jnp.fmax(decrease, 0), x * 0, jnp.zeros_like(decrease)),
        is_finite=all_finite(model.gradient, curvature),
        is_degenerate=~(all_finite(step) & is_pivot_safe(pivots[0])),
    )
