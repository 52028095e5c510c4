"""Levenberg-Marquardt: (JᵀJ + λD)s = −Jᵀr. `damping.py` adapts λ and D."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import (
    all_finite,
    cond_if_any,
    diagonal,
    get_epsilon,
    max_norm,
    replace_nonpositive,
    select_tree,
)
from jopt.problems.base import QuadraticModel
from jopt.problems.least_squares import LeastSquares
from jopt.problems.root import Root
from jopt.solvers.base import LEAST_SQUARES_PROBLEMS, ROOT_PROBLEMS, State
from jopt.solvers.cost_change import bound_cost_error
from jopt.solvers.damping import (
    DampedSolver,
    Damping,
    compute_gain_ratio,
    create_zero_model,
    resolve_at_bounds,
    solve_damped_system,
)
from jopt.solvers.inexact_step import try_inexact_step
from jopt.solvers.newton_step import is_pivot_safe, round_to_zero
from jopt.tracing.rounding_error import make_probe_vector

# A step is rejected if it shrinks a squared column norm by this factor more than the cost.
_COLUMN_COLLAPSE_FACTOR = 1e-6
# Or if an entry's squared step, in the new column norm, exceeds the old one and the cost by this.
_COLUMN_GROWTH_FACTOR = 1e4


class LevenbergMarquardtState(NamedTuple):
    model: QuadraticModel
    damping: Damping
    has_moved: Array  # whether a step from the initial point has been accepted
    has_left_domain: Array  # whether the cost of a trial point has been NaN


class LevenbergMarquardt(DampedSolver):
    """For least squares, and for systems of any shape. Its steps need first derivatives only.

    They come from the normal equations. Where those are too ill-conditioned, recovery takes steps
    from an SVD of the Jacobian.

    Args:
        damping: The initial λ.
        factor: If given, D is the identity, and λ is divided by `factor` after each accepted step
            and multiplied by it after each rejected one.
    """

    damping: Any = 1e-3

    solves = LEAST_SQUARES_PROBLEMS + ROOT_PROBLEMS

    def init(self, problem: LeastSquares | Root, x0: Array) -> State:
        def build_model(x: Array) -> QuadraticModel:
            model = QuadraticModel.from_residuals(*problem.columns(x))
            return model.restrict_to_free_variables(problem.box, x)

        model, false = create_zero_model(problem, x0, build_model), jnp.asarray(False)
        damping = Damping.create(self, x0)
        return State.start(problem, x0, LevenbergMarquardtState(model, damping, false, false))

    def step(self, problem: LeastSquares | Root, state: State) -> State:
        old, damping, has_moved, has_left_domain = state.memory
        trial = problem.move(state.x, state.step)
        if isinstance(problem, Root):
            residuals, columns = problem.columns(trial)
            new = QuadraticModel.from_residuals(residuals, columns)
        else:
            new = problem.build_gauss_newton_model(trial)
        new = new.restrict_to_free_variables(problem.box, trial)
        is_finite = all_finite(new.cost, diagonal(new.hessian))

        taken = state.step if problem.box is None else trial - state.x
        if isinstance(problem, Root):  # whose cost is ‖r‖
            cost_error = state.cost_rounding_error * jnp.sqrt(2 * old.cost)
        else:
            cost_error = bound_cost_error(problem, state)
        gain_ratio, is_sufficient = compute_gain_ratio(old, new, taken, cost_error)
        is_accepted = is_finite & is_sufficient & _keeps_columns(old, new, trial) | state.fresh
        if self.factor is None:
            # Try again with the column's norm at the trial point as its scale.
            is_overlong = is_accepted & _find_overlong_entries(damping, old, new, taken)
            damping = damping._replace(
                scale=jnp.where(is_overlong, diagonal(new.hessian), damping.scale)
            )
            is_accepted &= ~jnp.any(is_overlong)
        x, model = select_tree(is_accepted, (trial, new), (state.x, old))
        has_moved |= is_accepted & ~state.fresh

        curvature = diagonal(model.hessian)
        damping = damping.update(self, problem, state, is_accepted, gain_ratio, curvature)
        step, pivot, matrix = _compute_step(problem, x, model, damping)

        if isinstance(problem, Root):
            error = problem.compute_optimality(
                residuals, problem.compute_term_sizes(trial, columns)
            )
            error = problem.require_small_step(
                error, trial, taken, state.memory.damping.is_undamped
            )
            value, optimality = select_tree(
                is_accepted, (residuals, error), (state.value, state.optimality)
            )
            is_reliable = is_accepted & ~problem.may_have_underflowed(columns)
        else:
            value, optimality = model.cost, problem.compute_optimality(x, model, step)
            is_reliable = damping.is_undamped & is_pivot_safe(pivot) & model.has_positive_diagonal

        step = round_to_zero(x, resolve_at_bounds(problem.box, x, matrix, model.gradient, step))
        if isinstance(problem, LeastSquares) and self.factor is None:
            step = jnp.where(has_moved, step, _break_symmetry(x, step, model))
        if isinstance(problem, LeastSquares) and problem.has_restricted_domain:
            has_left_domain |= jnp.isnan(new.cost)
            restrict = partial(problem.keep_step_in_domain, x, model, matrix)
            step = cond_if_any(has_left_domain, restrict, step)
        return state.next(
            x,
            value,
            step,
            optimality,
            LevenbergMarquardtState(model, damping, has_moved, has_left_domain),
            finite=jnp.isfinite(new.cost),
            # JᵀJ can overflow where J does not, and recovery does not form it.
            needs_verification=state.fresh & jnp.isfinite(new.cost) & ~is_finite,
            certified=is_reliable & (optimality <= problem.tol),
        )


def _compute_step(
    problem: LeastSquares | Root, x: Array, model: QuadraticModel, damping: Damping
) -> tuple[Array, Array, Any]:
    """As `solve_damped_system`, but with a pivot of zero where conjugate gradients suffice."""
    # Bounds need the matrix for a second solve.
    if isinstance(problem, Root) or problem.box is not None or not problem.max_krylov_steps:
        return solve_damped_system(problem, model, damping)
    is_finite, scale = jnp.isfinite(model.cost), model.compute_weights()[1]
    step, _, needs_matrix = try_inexact_step(
        problem, x, model.gradient, is_finite, damping.shift, scale
    )
    inexact = step, jnp.zeros_like(model.cost)
    return *cond_if_any(
        needs_matrix, lambda _: solve_damped_system(problem, model, damping)[:2], inexact
    ), None


def _keeps_columns(old: QuadraticModel, new: QuadraticModel, trial: Array) -> Array:
    """False if the step ends on a plateau, from which no gradient leads back."""
    squared_norms = diagonal(new.hessian)
    limit = _COLUMN_COLLAPSE_FACTOR * new.cost / old.cost
    is_kept = squared_norms >= limit * diagonal(old.hessian)
    if new.active_mask is not None:
        # A factor at a bound of zero cancels the columns of the unknowns that it multiplies.
        has_zero_factor = jnp.any(new.active_mask & (trial == 0))
        is_kept |= new.active_mask | has_zero_factor & (squared_norms == 0)
    return jnp.all(is_kept)


def _find_overlong_entries(
    damping: Damping, old: QuadraticModel, new: QuadraticModel, step: Array
) -> Array:
    """The entries whose step was long only because they had almost no effect before it.

    An angle of a shape that is still circular would otherwise move by 1/ε, and lose all its digits.
    """
    squares = step * step
    limit = _COLUMN_GROWTH_FACTOR * (damping.scale * squares + old.cost)
    return diagonal(new.hessian) * squares > limit


def _break_symmetry(x: Array, step: Array, model: QuadraticModel) -> Array:
    """The step with a small pseudo-random change.

    JᵀJ cannot reveal a saddle. Iterates converge to one only within an invariant subspace, such as
    that of a symmetric x0, so the first step leaves every such subspace.
    """
    weights, inverse_weights = model.compute_weights()
    size = max_norm(weights * step) * inverse_weights
    size = jnp.minimum(size, replace_nonpositive(jnp.abs(x) + jnp.abs(step), jnp.inf))
    return step + get_epsilon(x) ** 0.25 * size * make_probe_vector(x)
