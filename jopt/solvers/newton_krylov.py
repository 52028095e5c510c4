"""Inexact Newton: each direction comes from a Krylov solve with Jacobian-vector products.

Roots use GMRES. Minima use conjugate gradients, truncated at negative curvature (Nocedal and
Wright, algorithm 7.1), on the Gauss-Newton Hessian if the problem is least squares.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jopt.linalg import krylov
from jopt.linalg.numerics import VectorFunction, all_finite, cond_if_any, max_norm, norm
from jopt.problems.minimization import Minimization
from jopt.problems.root import Root
from jopt.solvers import newton_minimization, newton_root
from jopt.solvers.inexact_step import create_hessian_product
from jopt.solvers.line_search import compute_initial_step_size
from jopt.solvers.newton import Newton
from jopt.tracing import context
from jopt.tracing.flatten import ravel
from jopt.tracing.rounding_error import make_probe_vector
from jopt.tracing.traced_closure import TracedClosure


class NewtonKrylov(Newton):
    """Matrix-free Newton's method, for large square systems and minimization.

    Args:
        line_search: If False, take full steps without globalization.
        forcing: The relative residual at which a linear solve stops.
        inner_steps: The maximum number of matrix-vector products in one restarted linear solve.
        restart: The size of the GMRES basis, which stores twice that many vectors. Where it
            misses `forcing`, GMRES continues with a basis of up to `fallback_entries` numbers.
        fallback_entries: The size of that basis. With the default, a system of up to 2,048 unknowns
            needs no restart. Zero disables it.
        preconditioner: A linear function `v ↦ Mv`, written in JAX, where M approximates the inverse
            of the Jacobian or Hessian and v has the structure of x. For minima, M must be symmetric
            and positive definite. The solve's derivative uses it too.
    """

    forcing: Any = 1e-2
    inner_steps: int = eqx.field(static=True, default=500)
    restart: int = eqx.field(static=True, default=30)
    fallback_entries: int = eqx.field(static=True, default=2**22, kw_only=True)
    preconditioner: Any = eqx.field(default=None, kw_only=True)

    requires_square_system = True
    dense = False

    def __check_init__(self) -> None:
        self.check_range("forcing", self.forcing, above=0, below=1)
        self.check_range("inner_steps", self.inner_steps, above=0)
        self.check_range("restart", self.restart, above=0)
        self.check_range("fallback_entries", self.fallback_entries, above=-1)
        if not (self.preconditioner is None or callable(self.preconditioner)):
            raise TypeError(
                "preconditioner must be a function of a vector, such as lambda v: M @ v, got "
                f"{type(self.preconditioner).__name__}"
            )

    def prepare(self, problem: Any, x0: list[Any]) -> "NewtonKrylov":
        """Trace the preconditioner, which may close over arrays."""
        if self.preconditioner is None:
            return self
        spec = problem.function.program.x

        def precondition(vector: Array) -> Array:
            image = jax.tree.leaves(self.preconditioner(spec.unravel(vector)))
            arrays = [leaf for leaf in image if eqx.is_inexact_array(leaf)]
            actual, expected = [a.shape for a in arrays], [shape for shape, _ in spec.arrays]
            if actual != expected:
                raise ValueError(f"preconditioner must return shapes {expected}, got {actual}")
            return ravel(arrays, vector.dtype)

        with context.use_full_precision(x0):
            traced = TracedClosure.trace(precondition, ravel(x0, jnp.result_type(*x0)))
        return replace(self, preconditioner=traced)

    def get_preconditioner(self) -> VectorFunction | None:
        return self.preconditioner

    def _solve_gmres(self, multiply: VectorFunction, rhs: Array, is_required: Array) -> Array:
        precondition, forcing = (
            self.preconditioner or (lambda v: v),
            jnp.asarray(self.forcing, rhs.dtype),
        )

        def apply(vector: Array) -> Array:
            return multiply(precondition(vector))

        max_steps = jnp.where(is_required, self.inner_steps, 0)
        solution = krylov.solve_gmres(apply, rhs, forcing, self.restart, max_steps)
        if (size := min(self.fallback_entries // rhs.size, rhs.size)) > self.restart:
            residual = rhs - apply(solution)
            ratio = norm(residual) / (forcing * norm(rhs))
            has_missed = is_required & (ratio > 2)

            def correct(solution: Array) -> Array:
                return solution + krylov.solve_gmres(
                    apply, residual, 1 / ratio, size, size * has_missed
                )

            solution = cond_if_any(has_missed, correct, solution)
        return precondition(solution)

    def _linearize_root(self, problem: Root, x: Array) -> newton_root.Linearization:
        value, multiply = problem.linearize_optimality_residual(x)
        term_size = max_norm(multiply(x * make_probe_vector(x)))
        optimality = problem.guess(value, max_norm(value), term_size)
        solve = partial(self._solve_gmres, multiply, -value)
        return newton_root.Linearization(x, value, optimality, all_finite(value, term_size), solve)

    def _linearize_gradient(
        self, problem: Minimization, x: Array
    ) -> newton_minimization.Linearization:
        value, gradient = problem.value_and_gradient(x)
        multiply = create_hessian_product(problem, x, gradient)
        project = partial(problem.project_to_free_variables, x, gradient)
        precondition = self.preconditioner and (lambda v: project(self.preconditioner(v)))

        def solve(is_required: Array) -> newton_minimization.NewtonDirection:
            max_steps, rhs = jnp.where(is_required, self.inner_steps, 0), -project(gradient)
            direction = krylov.solve_conjugate_gradient(
                multiply,
                rhs,
                jnp.asarray(self.forcing, x.dtype),
                max_steps,
                precondition,
            )[0]
            steepest_descent = compute_initial_step_size(x, rhs) * rhs
            return jnp.where(direction @ gradient < 0, direction, steepest_descent), None

        is_finite = all_finite(value, gradient)
        return newton_minimization.Linearization(x, value, gradient, is_finite, solve)
