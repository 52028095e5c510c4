"""Verification of a problem that is too large for a matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jopt.driver.verification.result import VerificationResult, compute_probe_lengths
from jopt.linalg import krylov
from jopt.linalg.numerics import (
    ROUNDING_MARGIN,
    cond_if_any,
    get_epsilon,
    mask_underflow,
    max_norm,
    norm,
    safe_relative_error,
)
from jopt.problems import plateau
from jopt.problems.base import Problem
from jopt.problems.minimization import Minimization
from jopt.problems.root import Root
from jopt.problems.tail import is_on_tail
from jopt.tracing import finite_differences
from jopt.tracing.rounding_error import (
    bound_rounding_error,
    can_saturate,
    detect_saturation,
    evaluate_instrumented,
    make_probe_vector,
)
from jopt.tracing.traced_jaxpr import OPAQUE_PRIMITIVES

# Until conjugate gradients meet negative curvature, they cannot reduce the residual's component
# along it, which for a random right-hand side is about 1/√n. So a relative residual of this over √n
# rules negative curvature out, and this is the probability of an error.
_CURVATURE_MISS_PROBABILITY = 1e-3
# That search may take as many products as the solve took steps, or this many.
_MIN_CURVATURE_PRODUCTS = 500
# The first direction that it finds can have too little curvature to decrease the cost measurably.
_REFINEMENT_STEPS = 20


def verify_without_matrix(
    problem: Problem, x: Array, max_abs_x: Array, steps: Array
) -> VerificationResult:
    """Compare the optimality residual with the effect of a relative change of x by `tol`."""
    function, tol, epsilon = problem.function, problem.tol, get_epsilon(x)
    evaluate, probe = problem.compute_cost_and_residual, make_probe_vector(x)
    cost, residual = evaluate(x)
    cost_errors, errors = evaluate_instrumented(
        function, evaluate, x, tol / (ROUNDING_MARGIN * epsilon)
    ).errors
    bound = bound_rounding_error(errors)
    if function.program.primitives & OPAQUE_PRIMITIVES:  # forward mode does not pass through these
        jvp = finite_differences.linearize(lambda x: evaluate(x)[1], x, "central", function.domain)[
            1
        ]
        bound += tol * jnp.abs(jvp(x * probe))
    entry_errors = tol * safe_relative_error(residual, bound)
    entry_errors = problem.apply_absolute_tolerance(entry_errors, residual)
    # Each bound is the largest of three samples, and the least of n such is too low by about ∛n.
    optimality = jnp.maximum(
        norm(entry_errors) / x.size**0.5, max_norm(entry_errors) / x.size ** (1 / 3)
    )
    optimality = mask_underflow(jnp.where(jnp.isnan(optimality), jnp.inf, optimality), residual)

    cost_error = bound_rounding_error(cost_errors) + ROUNDING_MARGIN * epsilon * jnp.abs(cost)
    direction, curvature = probe, jnp.full_like(cost, jnp.inf)
    if isinstance(problem, Minimization):

        def find_negative_curvature(_: Any) -> tuple[Array, Array, Array]:
            multiply, rhs = problem.create_curvature_operator(x)
            solution, direction, has_positive_curvature = krylov.solve_conjugate_gradient(
                multiply,
                rhs,
                _CURVATURE_MISS_PROBABILITY / x.size**0.5,
                jnp.where(optimality <= tol, jnp.maximum(steps, _MIN_CURVATURE_PRODUCTS), 0),
            )
            # If the operator is singular, the iterates diverge along a flat direction.
            direction, curvature = krylov.minimize_rayleigh_quotient(
                multiply,
                jnp.where(has_positive_curvature, solution, direction),
                jnp.where(has_positive_curvature, 0, _REFINEMENT_STEPS),
            )
            # The diagonal is unknown, so test only the entry that dominates the weakest direction.
            axis = jax.nn.one_hot(jnp.argmax(jnp.abs(direction)), x.size, dtype=x.dtype)
            is_plateau = is_on_tail(problem, x, residual * axis, multiply(axis), evaluate)
            if can_saturate(function) and problem.sparsity is None:  # else it has a matrix
                generic = rhs / norm(rhs)
                is_flat = plateau.is_flat(jnp.abs(curvature) / norm(multiply(generic)), tol)
                pair = jnp.stack([direction, generic])
                is_plateau |= plateau.is_plateau_direction(problem, x, pair, is_flat)
            return direction, curvature, is_plateau & problem.excludes_plateaus(cost, cost_error)

        is_plateau = jnp.zeros_like(cost, bool)
        direction, curvature, is_plateau = cond_if_any(
            optimality <= tol, find_negative_curvature, (direction, curvature, is_plateau)
        )
        optimality = jnp.where(is_plateau, jnp.inf, optimality)
    if isinstance(problem, Minimization) or type(problem) is Root:
        optimality = jnp.where(_is_on_plateau(problem, x, residual, bound), jnp.inf, optimality)
    return VerificationResult(
        optimality=optimality,
        cost=cost,
        cost_error=cost_error,
        entry_errors=entry_errors,
        probe_direction=direction,
        probe_lengths=compute_probe_lengths(
            direction, x, max_abs_x, curvature, cost_error, curvature <= 0
        ),
        needs_probes=(curvature <= 0)
        | (isinstance(problem, Minimization) and function.program.has_branches),
    )


def _is_on_plateau(problem: Problem, x: Array, residual: Array, bound: Array) -> Array:
    """Whether an entry has no effect because an elementary function has saturated."""
    has_no_effect = (residual == 0) & (bound == 0) & (problem.atol == 0)
    if not can_saturate(problem.function):
        return jnp.asarray(False)
    tangent = make_probe_vector(x)
    if isinstance(problem, Root):  # whose residuals are those of equations, not of unknowns
        has_no_effect &= problem.linearize_optimality_residual(x)[1](tangent) == 0
    elif problem.box is not None:
        has_no_effect &= (problem.box.lower < x) & (x < problem.box.upper)
    tangent = tangent if isinstance(problem, Root) else has_no_effect * tangent
    return jnp.any(has_no_effect) & detect_saturation(problem.function, problem.value, x, tangent)
