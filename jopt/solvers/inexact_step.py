"""Newton steps from conjugate gradients, which need no matrix."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jopt.linalg import krylov
from jopt.linalg.numerics import VectorFunction, max_norm, norm
from jopt.problems.least_squares import LeastSquares
from jopt.problems.minimization import Minimization

# The relative residual at which conjugate gradients can replace a factorization.
_FORCING = 1e-2


def create_hessian_product(problem: Minimization, x: Array, gradient: Array) -> VectorFunction:
    """v ↦ Hv in the free entries. For least squares H is JᵀJ."""
    multiply: Callable[[Array], Any]
    if isinstance(problem, LeastSquares) and problem.function.uses_autodiff:
        jvp = problem.function.linearize(problem.evaluate_outputs, x)[1]

        def multiply(vector: Array) -> Array:
            return jax.linear_transpose(jvp, vector)(jvp(vector))[0]
    else:
        multiply = problem.linearize_optimality_residual(x)[1]
    return lambda vector: problem.project_to_free_variables(x, gradient, multiply(vector))


def try_inexact_step(
    problem: Minimization,
    x: Array,
    gradient: Array,
    is_required: Array,
    shift: Any = 0,
    scale: Any = 1,
) -> tuple[Array, Array, Array]:
    """A solution of (H + shift)s = −∇f, its relative length, and whether to factorize instead.

    Conjugate gradients solve for s/`scale`. Only a factorization shows that a short s is accurate.
    """
    product = create_hessian_product(problem, x, gradient)
    rhs = -scale * problem.project_to_free_variables(x, gradient, gradient)

    def multiply(vector: Array) -> Array:
        return scale * (product(scale * vector) + shift * scale * vector)

    max_steps = is_required * problem.max_krylov_steps
    step = krylov.solve_conjugate_gradient(multiply, rhs, _FORCING, max_steps)[0]
    is_solved = norm(multiply(step) - rhs) < 2 * _FORCING * norm(rhs)
    step *= scale
    length = max_norm(step) / max_norm(x)
    return step, length, is_required & ~(is_solved & (length > problem.tol))
