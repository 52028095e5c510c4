"""Recovery: choose the candidate from which the solver restarts, if any, and when to look again."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.driver.candidates import Candidates, run_interior_newton
from jopt.driver.outcome import Assessment
from jopt.driver.progress import ProgressMonitor, find_near_zero_entries
from jopt.driver.verification import VerificationResult
from jopt.linalg.numerics import get_epsilon, get_underflow_threshold
from jopt.problems.base import Problem
from jopt.problems.least_squares import LeastSquares
from jopt.problems.root import BracketedRoot, Root
from jopt.solvers.base import Solver, State

# A candidate that decreases the cost by this fraction takes precedence over all others.
_LARGE_DECREASE = 0.01
# Toward a singular solution, a Newton step leaves at most two thirds of the error.
_MAX_PROGRESS_RATIO = 0.7
# After this many failures, the small entries are taken to be nonzero at the solution.
_MAX_ZEROING_FAILURES = 4
# Two measures of optimality within this factor agree.
_AGREEMENT_FACTOR = 100
# The least relative decrease for which recovery is repeated at once.
_MIN_REPEATED_DECREASE = 1e-3


class Recovery(NamedTuple):
    x: Array  # the point from which to continue
    has_moved: Array
    restarts_solver: Array  # which resets its damping or its history
    has_stalled: Array
    monitor: ProgressMonitor


def find_recovery_step(
    problem: Problem,
    solver: Solver,
    x0: Array,
    state: State,
    monitor: ProgressMonitor,
    verification: VerificationResult,
    candidates: Candidates,
    assessment: Assessment,
) -> Recovery:
    x, tol, cost, error = state.x, problem.tol, verification.cost, verification.cost_error
    optimality, has_passed, is_refuted, needs_correction, decrease = assessment
    zeroed, corrected, newton, best, *_ = candidates
    last_cost, last_optimality = monitor.last_verification
    # A first-order solver takes no Newton steps, but it may leave a plateau.
    may_take_steps = ~has_passed & jnp.logical_or(
        solver.is_second_order, verification.is_degenerate
    )
    may_take_steps &= solver.safeguarded and problem.function.uses_autodiff
    is_stuck = ~jnp.any(jnp.abs(state.step) > 2 * get_epsilon(x) * jnp.abs(x))
    has_decreased = cost < last_cost - error
    has_improved = has_decreased | (optimality < _MAX_PROGRESS_RATIO * last_optimality)
    is_finishing = (
        may_take_steps & (optimality < _AGREEMENT_FACTOR * tol) & has_improved & ~is_stuck
    )

    # The best candidate. A solver that still progresses is interrupted only for a faster method.
    large_decrease = _LARGE_DECREASE * jnp.abs(cost)
    is_large = may_take_steps & (decrease > large_decrease)
    is_large &= best.cost < zeroed.cost - large_decrease
    required = jnp.where(monitor.is_periodic, jnp.maximum(monitor.recent_decrease, 0), 0)
    takes_best = is_large | may_take_steps & (decrease > required) | is_refuted & solver.safeguarded

    zeroing_failure_count = monitor.zeroing_failure_count
    zeroing_failure_count += monitor.has_zeroed & (optimality > last_optimality)
    takes_zeroed = ~has_passed & (zeroed.cost <= cost + error) & ~is_large & ~is_finishing
    takes_zeroed &= zeroing_failure_count < _MAX_ZEROING_FAILURES
    takes_zeroed &= not isinstance(problem, BracketedRoot)
    takes_corrected = needs_correction & solver.safeguarded

    # The Newton step, if the solver's own steps fail and the cost cannot show the decrease.
    is_inaccurate = optimality > _AGREEMENT_FACTOR * state.optimality
    takes_newton = may_take_steps & (is_stuck | is_inaccurate | ~has_decreased & ~is_finishing)
    takes_newton &= (newton.cost <= cost + error) & (jnp.abs(cost) > get_underflow_threshold(x))
    takes_newton &= (
        verification.newton is not None and verification.newton.expected_decrease <= error
    )

    has_stalled = jnp.isnan(optimality) | is_stuck & ~has_improved
    # On a plateau, steps at the level of rounding error would continue to the limit.
    has_stalled |= jnp.isinf(optimality) & ~has_decreased & ~takes_best
    has_stalled = has_stalled & ~takes_zeroed & ~takes_corrected | monitor.is_exhausted
    if isinstance(problem, LeastSquares | Root):
        has_stalled &= ~is_large
    choices = [  # in increasing order of precedence
        (takes_newton, newton.x),
        (takes_best, best.x),
        (takes_zeroed, zeroed.x),
        (takes_corrected, corrected.x),
    ]
    if isinstance(problem, Root) and problem.box and problem.is_small and not problem.is_symmetric:
        is_tried = may_take_steps & (has_stalled | monitor.is_periodic) & (state.optimality > tol)
        root, is_root = run_interior_newton(problem, x0, is_tried)
        choices.append((is_root, root))
        has_stalled &= ~is_root
    target, has_moved = x, jnp.asarray(False)
    for is_taken, point in choices:
        target, has_moved = jnp.where(is_taken, point, target), has_moved | is_taken
    restarts_solver = has_moved | is_stuck & solver.safeguarded

    # The solver's estimate was too low by a known factor, so lower its threshold by that factor.
    threshold = state.optimality * jnp.clip(tol / optimality / 2, 1e-3, 0.5)
    threshold = jnp.fmin(jnp.minimum(monitor.verification_threshold, tol), threshold)
    threshold = jnp.where(restarts_solver, tol, threshold)
    if not solver.is_second_order:  # after a restart its estimate is meaningless
        threshold = jnp.where(takes_zeroed, jnp.inf, threshold)
    elif isinstance(problem, LeastSquares):  # repeat recovery while it is the faster method
        required = jnp.maximum(monitor.recent_decrease, _MIN_REPEATED_DECREASE * cost)
        threshold = jnp.where(takes_best & (decrease > required), jnp.inf, threshold)
    is_near_zero = find_near_zero_entries(problem, x, monitor.max_abs_x)
    monitor = monitor._replace(
        max_abs_x=jnp.maximum(monitor.max_abs_x * ~is_near_zero, jnp.abs(target)),
        verification_threshold=threshold,
        last_verification=jnp.stack([cost, optimality]),
        lowest_candidate_cost=jnp.fmin(monitor.lowest_candidate_cost, best.cost),
        has_zeroed=takes_zeroed,
        zeroing_failure_count=zeroing_failure_count,
        is_search_promising=monitor.is_search_promising & (best.cost < cost / 2) | (optimality < 1),
    )
    return Recovery(target, has_moved, restarts_solver, has_stalled, monitor)
