"""Decide from a verification and its candidate points whether x is a solution, and the status."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.driver.candidates import Candidates
from jopt.driver.progress import ProgressMonitor, has_grown, is_near_overflow
from jopt.driver.verification.result import NEW_LOW_RATIO, VerificationResult
from jopt.linalg.numerics import ROUNDING_MARGIN, get_epsilon, get_underflow_threshold, max_norm
from jopt.problems.base import Problem
from jopt.problems.least_squares import LeastSquares
from jopt.problems.root import Root
from jopt.problems.status import Status, select_status
from jopt.problems.termination import compute_noise_tolerance
from jopt.solvers.base import Solver, State


class Assessment(NamedTuple):
    optimality: Array  # infinite where the termination test does not apply
    has_passed: Array
    is_refuted: Array  # whether x passed, but a candidate shows that it is no minimum
    needs_correction: Array  # whether x has a displacement in the null space that can be undone
    decrease: Array  # a lower bound on the decrease of the cost at the best candidate


def assess_point(
    problem: Problem,
    solver: Solver,
    x0: Array,
    state: State,
    monitor: ProgressMonitor,
    verification: VerificationResult,
    candidates: Candidates,
) -> Assessment:
    optimality, cost, error, *_ = verification
    newton, underflow = verification.newton, get_underflow_threshold(cost)
    correction_error = ROUNDING_MARGIN * error + (newton.correction_error if newton else 0)
    needs_correction = candidates.corrected.cost <= cost + correction_error
    is_inapplicable = monitor.has_diverged(
        problem, solver, x0, state, verification.is_rounding_error
    )
    if verification.identifiability is not None:
        # A true redundancy holds at every point, and a displacement along it can be undone.
        # A cost of zero is exempt, unless only the growth of x has made it seem zero.
        is_zero = (cost <= error) & (
            ~has_grown(state.x, x0) | (cost <= problem.tol * monitor.initial_cost)
        )
        is_inapplicable |= (candidates.max_rank > verification.identifiability.rank) & ~is_zero
        is_inapplicable |= candidates.has_correction
    is_inapplicable = is_inapplicable & (optimality < 1) | needs_correction
    optimality = jnp.where(is_inapplicable, jnp.inf, optimality)
    has_passed = (optimality <= problem.tol) & jnp.isfinite(cost)

    best_cost = candidates.best.cost
    decrease = cost - best_cost - error - underflow
    # Near a minimum, a step can gain up to what the quadratic model predicts.
    is_unexpected = decrease > 4 * (newton.expected_decrease if newton else 0)
    if isinstance(problem, LeastSquares):  # whose error bound can exceed the cost itself
        lowest = jnp.minimum(cost, monitor.lowest_candidate_cost)
        is_new_low = (best_cost < NEW_LOW_RATIO * lowest) & (cost > underflow)
        decrease = jnp.where(is_new_low, cost - best_cost, decrease)
        is_unexpected |= is_new_low
    is_refuted = has_passed & is_unexpected & (not isinstance(problem, Root))
    return Assessment(optimality, has_passed, is_refuted, needs_correction, decrease)


def allow_function_noise(
    problem: Problem, verification: VerificationResult, assessment: Assessment, has_stalled: Array
) -> Assessment:
    """Apply a looser test if a function that has noise of its own stalls at an isolated point."""
    if not problem.function.program.is_adaptive or verification.newton is None:
        return assessment
    tol, (optimality, has_passed, *_) = problem.tol, assessment
    limit = jnp.sqrt(tol) if isinstance(problem, Root) else compute_noise_tolerance(tol)
    is_at_limit = has_stalled & ~has_passed & (optimality <= limit)
    is_at_limit &= jnp.logical_not(verification.is_degenerate)
    return assessment._replace(
        optimality=jnp.where(is_at_limit, optimality * (tol / limit), optimality),
        has_passed=has_passed | is_at_limit,
    )


def determine_status(
    x: Array,
    x0: Array,
    verification: VerificationResult,
    assessment: Assessment,
    has_stalled: Array,
    can_restart: Array,
    has_steps_left: Array,
) -> Array:
    """`MAX_STEPS` lets the solve continue if it has steps left."""
    cost = verification.cost
    is_far = (cost < 0) & (max_norm(x) * get_epsilon(x) > 1 + max_norm(x0))
    return select_status(
        (assessment.is_refuted & can_restart & has_steps_left, Status.MAX_STEPS),
        (assessment.is_refuted, Status.NOT_A_MINIMUM),
        (assessment.has_passed, Status.CONVERGED),
        (jnp.logical_not(verification.is_finite) & ~can_restart, Status.NONFINITE),
        (has_stalled & (is_far | is_near_overflow(x, cost)), Status.UNBOUNDED),
        (has_stalled & has_steps_left, Status.STALLED),
        otherwise=Status.MAX_STEPS,
    )
