"""Newton's method with an adaptive shift: (H + λD)s = −∇f. `damping.py` adapts λ and D.

A large λ gives a short gradient step, and λ = 0 gives Newton's.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import all_finite, diagonal, select_tree
from jopt.problems.base import QuadraticModel
from jopt.problems.minimization import Minimization
from jopt.problems.root import Root
from jopt.solvers.base import MINIMIZATION_PROBLEMS, ROOT_PROBLEMS, State
from jopt.solvers.cost_change import bound_cost_error
from jopt.solvers.damping import (
    DampedSolver,
    Damping,
    compute_gain_ratio,
    create_zero_model,
    resolve_at_bounds,
    solve_damped_system,
)
from jopt.solvers.levenberg_marquardt import LevenbergMarquardt
from jopt.solvers.newton_step import (
    estimate_minimum_curvature,
    is_newton_step_reliable,
    round_to_zero,
)


class DampedNewtonState(NamedTuple):
    model: QuadraticModel
    damping: Damping


class DampedNewton(DampedSolver):
    """Newton's method with an adaptive shift, on the exact Hessian.

    For roots it is `LevenbergMarquardt`.

    Args:
        damping: The initial λ.
        factor: If given, D is the identity, and λ is divided by `factor` after each accepted step
            and multiplied by it after each rejected one.
    """

    damping: Any = 0.03

    solves = MINIMIZATION_PROBLEMS + ROOT_PROBLEMS
    max_steps = 5000

    def init(self, problem: Minimization | Root, x0: Array) -> State:
        if isinstance(problem, Root):
            return LevenbergMarquardt(self.damping, self.factor).init(problem, x0)
        model = create_zero_model(problem, x0, problem.build_quadratic_model)
        return State.start(problem, x0, DampedNewtonState(model, Damping.create(self, x0)))

    def step(self, problem: Minimization | Root, state: State) -> State:
        if isinstance(problem, Root):
            return LevenbergMarquardt(self.damping, self.factor).step(problem, state)
        old, damping = state.memory
        trial = problem.move(state.x, state.step)
        new = problem.build_quadratic_model(trial)
        is_finite = all_finite(new.cost, new.gradient, new.hessian)
        taken = state.step if problem.box is None else trial - state.x
        cost_error = bound_cost_error(problem, state)
        gain_ratio, is_sufficient = compute_gain_ratio(old, new, taken, cost_error)
        is_accepted = is_finite & is_sufficient | state.fresh
        x, model = select_tree(is_accepted, (trial, new), (state.x, old))

        curvature = diagonal(model.hessian)
        floor = jnp.where(state.fresh, estimate_minimum_curvature(x, model.gradient), 0)
        scales = jnp.maximum(model.compute_curvature_scales(), floor)
        damping = damping.update(self, problem, state, is_accepted, gain_ratio, scales)
        # No smaller λ could make the matrix positive definite.
        required = jnp.max(-curvature / damping.scale)
        damping = damping._replace(
            value=jnp.maximum(damping.value, 2 * required),
            is_undamped=damping.is_undamped & (required <= 0),
        )
        step, pivot, matrix = solve_damped_system(problem, model, damping)

        optimality = problem.compute_optimality(x, model, step)
        is_reliable = damping.is_undamped & model.has_positive_diagonal
        is_reliable &= is_newton_step_reliable(pivot, optimality, state.optimality)
        step = round_to_zero(x, resolve_at_bounds(problem.box, x, matrix, model.gradient, step))
        return state.next(
            x,
            model.cost,
            step,
            optimality,
            DampedNewtonState(model, damping),
            finite=is_finite,
            certified=is_reliable & (optimality <= problem.tol),
        )


class ProjectedNewton(DampedNewton):
    """Newton's method on the reduced Hessian, for `bounds`. The settings are `DampedNewton`'s."""
