"""The damped step (H + λD)s = −∇f, and the rules that adapt λ and D.

λ follows the ratio of the actual to the predicted decrease (Nielsen, 1999). D is the largest
diagonal of H so far (Moré, 1978), which makes the iterates independent of the units of x. Within
bounds, H is the reduced Hessian (Bertsekas, 1982).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jopt.linalg import dense
from jopt.linalg.numerics import (
    diagonal,
    dot,
    get_epsilon,
    get_underflow_threshold,
    replace_nonpositive,
)
from jopt.problems.base import Problem, QuadraticModel
from jopt.problems.box import Box
from jopt.solvers.base import Solver, State
from jopt.solvers.cost_change import ARMIJO_C1, estimate_cost_change
from jopt.solvers.newton_step import solve_newton_system

# Only an undamped step measures the distance to a solution. λ = 0 is tried after an accepted step
# whose squared relative length is below a threshold. A rejection divides the threshold by this.
_THRESHOLD_REDUCTION = 1000.0


class DampedSolver(Solver):
    """The settings of the solvers that take damped steps."""

    damping: Any
    factor: Any = None

    supported_constraints = ("bounds",)
    is_second_order = True
    tests_optimality = True

    def __check_init__(self) -> None:
        self.check_range("damping", self.damping, above=0)
        self.check_range("factor", self.factor, above=1)

    def get_curvature(self, state: State) -> Array:
        return diagonal(state.memory.model.hessian)


class Damping(NamedTuple):
    value: Array  # λ
    scale: Array  # D
    increase_factor: Array
    undamped_step_threshold: Array
    is_undamped: Array  # whether the pending step has λ = 0

    @staticmethod
    def create(solver: DampedSolver, x0: Array) -> "Damping":
        constants = solver.damping, 2, 1
        value, factor, threshold = (jnp.asarray(c, x0.dtype) for c in constants)
        return Damping(value, jnp.zeros_like(x0), factor, threshold, jnp.asarray(False))

    @property
    def shift(self) -> Array:
        return jnp.where(self.is_undamped, 0, self.value) * self.scale

    def update(
        self,
        solver: DampedSolver,
        problem: Problem,
        state: State,
        is_accepted: Array,
        gain_ratio: Array,
        curvature: Array,
    ) -> "Damping":
        """After the trial of `state.step`. `curvature` is |diag H| at the accepted point."""
        value, scale, increase_factor, threshold, was_undamped = self
        is_near_solution = state.optimality <= jnp.sqrt(problem.tol)
        if solver.factor is None:
            squared_length = dot(scale * state.step, state.step) / dot(scale * state.x, state.x)
            # Toward a solution of zero no step is short, but the model becomes exact.
            squared_length = jnp.fmin(squared_length, (1 - gain_ratio) ** 2)
            is_short = was_undamped | (squared_length < threshold) | is_near_solution
            is_undamped = is_accepted & ~state.fresh & is_short
            was_premature = was_undamped & ~is_accepted
            reduced_threshold = jnp.minimum(threshold, squared_length) / _THRESHOLD_REDUCTION
            threshold = jnp.where(was_premature, reduced_threshold, threshold)
            decrease = jnp.maximum(1 / 3, 1 - (2 * gain_ratio - 1) ** 3)
            change = jnp.where(is_accepted, decrease, jnp.where(was_premature, 1, increase_factor))
            increase_factor = jnp.where(is_accepted, 2, 2 * increase_factor)
            scale = replace_nonpositive(
                jnp.maximum(scale, curvature), get_underflow_threshold(scale)
            )
        else:
            is_undamped = is_accepted & is_near_solution
            change = jnp.where(is_accepted, 1 / solver.factor, solver.factor).astype(value.dtype)
            scale = jnp.ones_like(scale)
        value = jnp.maximum(jnp.where(state.fresh, value, value * change), get_epsilon(value) ** 2)
        return Damping(value, scale, increase_factor, threshold, is_undamped)


def create_zero_model(
    problem: Problem, x0: Array, build_model: Callable[[Array], QuadraticModel]
) -> QuadraticModel:
    """A placeholder for the result of `build_model`, until the first step has evaluated x0."""
    cost, gradient = jnp.zeros((), x0.dtype), jnp.zeros(x0.shape, x0.dtype)
    if problem.sparsity is None:
        hessian = jnp.zeros(x0.shape * 2, x0.dtype)
    else:
        types = jax.eval_shape(lambda x: build_model(x).hessian, x0)
        hessian = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), types)
    active_mask = None if problem.box is None else jnp.zeros(x0.shape, bool)
    return QuadraticModel(cost, gradient, hessian, active_mask)


def compute_gain_ratio(
    old: QuadraticModel, new: QuadraticModel, step: Array, cost_error: Array
) -> tuple[Array, Array]:
    """The actual over the predicted decrease, and whether that decrease is sufficient."""
    derivative = dot(old.gradient, step)
    predicted = derivative + dot(dot(old.hessian, step), step) / 2
    derivative_sum = derivative + dot(new.gradient, step)
    ratio = estimate_cost_change(old.cost, new.cost, derivative_sum, cost_error) / predicted
    return ratio, (ratio > ARMIJO_C1) & (predicted < 0)


def solve_damped_system(
    problem: Problem, model: QuadraticModel, damping: Damping
) -> tuple[Array, Array, Array]:
    """The step, the smallest scaled pivot, and the matrix H + λD."""
    shift = damping.shift
    # This term keeps the factorization of a singular matrix defined.
    curvature = replace_nonpositive(jnp.abs(diagonal(model.hessian)), damping.scale)
    shift += get_epsilon(shift) * curvature
    if model.active_mask is not None:
        shift = jnp.where(model.active_mask, 1, shift)
    matrix = dense.add_to_diagonal(model.hessian, shift)
    return *solve_newton_system(problem, matrix, -model.gradient), matrix


def resolve_at_bounds(
    box: Box | None, x: Array, matrix: Array, gradient: Array, step: Array
) -> Array:
    """Stop the entries that would cross a bound at it, and solve for the others again.

    Clipping alone would move x out of a narrow valley.
    """
    if box is None:
        return step
    target = box.clip(x + step)
    is_clipped = target != x + step
    rhs = jnp.where(is_clipped, 0, -gradient - dot(matrix, jnp.where(is_clipped, target - x, 0)))
    free_step = dense.solve_positive_definite(dense.mask_matrix(matrix, is_clipped), rhs)[0]
    # The clipped entries keep their overshoot, so that projection puts them exactly on the bound.
    return jnp.where(is_clipped, step, free_step)
