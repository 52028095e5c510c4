"""The interior-point iteration for a nonlinear program, which need not be convex."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import all_finite, diagonal, get_epsilon, max_norm, select_tree
from jopt.problems.constrained import Constrained
from jopt.problems.plateau import find_plateau
from jopt.problems.status import Status, select_status
from jopt.problems.tail import is_on_tail
from jopt.solvers.base import State
from jopt.solvers.interior_point import iteration, weak_curvature
from jopt.solvers.interior_point.barrier import BarrierPath
from jopt.solvers.interior_point.divergence import MAX_SHIFT, InitialScales
from jopt.solvers.interior_point.evaluation import PrimalDualIterate, ScaledEvaluation
from jopt.solvers.interior_point.iteration import InteriorPointState
from jopt.solvers.interior_point.kkt_system import ConstraintBlock
from jopt.solvers.interior_point.newton import NewtonStep, compute_newton_step
from jopt.solvers.interior_point.polish import POLISH_GAP_REDUCTION, Polish
from jopt.tracing.rounding_error import bound_rounding_error, can_saturate, make_probe_vector

# The largest scaled step of a polish. At a cold start, it only tests whether x0 is a solution.
_MAX_POLISH_STEP, _MAX_COLD_POLISH_STEP = 1.0, 1e-3
# A restart moves x by this many scales, to break the symmetry that leads to a saddle point.
_PERTURBATION = 0.01
_MAX_RESTARTS, _MAX_SADDLE_RESTARTS = 8, 4


class _Trial(NamedTuple):
    path: BarrierPath
    polish: Polish
    iterate: PrimalDualIterate
    evaluation: ScaledEvaluation
    is_finite: Array


class _PolishOutcome(NamedTuple):
    next_polish: Polish
    has_ended: Array
    is_at_minimum: Array  # it has ended, near a point that needs verification
    is_at_saddle: Array


def init(problem: Constrained, z0: Array) -> State:
    polish, zero = Polish.from_initial_point(problem, z0), jnp.zeros_like(z0[0])
    # An initial point with multipliers, or on a boundary, may be a solution already.
    is_polishing = problem.is_warm_start | (not problem.has_only_equalities)
    initial = InitialScales(polish.x, polish.x, zero, zero, polish.y * 0)
    path = BarrierPath.create(polish.x, polish.y)
    return State.start(problem, z0, iteration.create_memory(path, polish, is_polishing, initial))


def _evaluate_trial(problem: Constrained, state: State) -> _Trial:
    """Evaluate the trial point of the polish, or else that of the path."""
    path, polish, is_polishing, *_ = state.memory
    iterate = path.compute_trial_iterate(problem)
    x, y = select_tree(is_polishing, (polish.x, polish.y), (iterate.x, iterate.y))
    model = problem.evaluate_model(x, y[: problem.is_equality.size])
    constraints = ConstraintBlock.create(problem, x, model)
    path, scales = path.update_scaling(problem, x, model, constraints)
    evaluation = iteration.scale_evaluation(state, model, constraints, scales, y)
    polish = polish.record_residual(problem, evaluation, state.fresh)
    iterate = select_tree(is_polishing, polish.iterate, path.reset_slacks(iterate, evaluation))
    return _Trial(path, polish, iterate, evaluation, all_finite(*model))


def _advance_polish(
    problem: Constrained, state: State, trial: _Trial, newton: NewtonStep
) -> _PolishOutcome:
    """The next trial point of the polish, or the first of a new one."""
    (_, polish, iterate, evaluation, is_finite), is_polishing = trial, state.memory.is_polishing
    regularized = polish.update_regularization(newton.min_pivot, newton.scaled_norm)
    new_polish = Polish.from_affine_step(iterate, evaluation.constraints, newton.affine_solution)
    next_polish, step = select_tree(
        is_polishing,
        regularized.extrapolate_step(newton.solution, newton.scaled_norm),
        (new_polish, newton.affine_solution),
    )
    is_cold = state.fresh & ~problem.is_warm_start
    max_step = jnp.where(is_cold, _MAX_COLD_POLISH_STEP, _MAX_POLISH_STEP)
    has_failed = is_polishing & is_finite & ((newton.scaled_norm > max_step) | ~newton.is_definite)
    retries = has_failed & ~(polish.is_shifted | polish.is_extrapolated | is_cold)
    has_ended = is_polishing & (polish.should_abort | has_failed | ~is_finite) & ~retries
    next_polish = next_polish.apply_step(problem, evaluation, step)
    is_stationary = (polish.is_near_solution | polish.is_extrapolated) & is_finite
    return _PolishOutcome(
        select_tree(retries, polish.enable_shift(), next_polish),
        has_ended,
        is_at_minimum=has_ended & polish.is_near_solution & newton.is_definite,
        is_at_saddle=has_ended & is_stationary & ~newton.is_definite,
    )


def _advance_path(
    problem: Constrained,
    state: State,
    trial: _Trial,
    newton: NewtonStep,
    is_accepted: Array,
    outcome: _PolishOutcome,
) -> tuple[BarrierPath, Array, Array]:
    """The next path, whether it has restarted, and whether that counts toward `_MAX_RESTARTS`."""
    path, polish, iterate, evaluation, is_finite = trial
    is_rejected = is_finite & ~is_accepted & ~state.memory.is_polishing
    retried_path = path.retry_step(iterate, evaluation, newton, is_rejected)
    next_path = select_tree(state.memory.is_polishing, path, retried_path)
    next_path = select_tree(is_accepted, path.advance(iterate, evaluation, newton), next_path)
    # Only a restart can replace the initial scales.
    rescales = outcome.has_ended & is_finite & ~path.is_starting & path.has_outdated_scales
    perturbation = _PERTURBATION * evaluation.variable_scales * make_probe_vector(iterate.x)
    perturbation = jnp.where(newton.is_definite | polish.is_extrapolated, 0, perturbation)
    is_counted = outcome.is_at_saddle | rescales
    x = jnp.where(is_counted, iterate.x + perturbation, path.base.x)
    restarts = is_counted | outcome.has_ended & path.is_starting
    restarted_path = path.restart(problem, x, polish.is_extrapolated)
    return select_tree(restarts, restarted_path, next_path), restarts, is_counted


def step(problem: Constrained, state: State, uses_line_search: bool) -> State:
    memory: InteriorPointState[BarrierPath, InitialScales] = state.memory
    trial = path, polish, iterate, evaluation, is_finite = _evaluate_trial(problem, state)
    is_polishing, model = memory.is_polishing, evaluation.model
    is_accepted = is_finite & ~is_polishing
    if uses_line_search:
        is_accepted &= path.is_acceptable(iterate, evaluation)
    newton = compute_newton_step(path, polish, is_polishing, iterate, evaluation)
    outcome = _advance_polish(problem, state, trial, newton)
    next_path, restarts, is_counted = _advance_path(
        problem, state, trial, newton, is_accepted, outcome
    )

    monitor = memory.monitor.record_step(
        iterate, evaluation, state.value, path.length * is_accepted, path.initial_scales
    )
    needs_restoration = monitor.needs_restoration | (next_path.shift > MAX_SHIFT)
    needs_restoration |= ~is_polishing & ~is_finite & path.is_starting
    gap, is_progressing = newton.affine.gap, is_accepted & monitor.is_bounded
    starts_polish = is_progressing & newton.is_definite & (gap <= memory.polish_gap)
    starts_polish &= path.should_polish(iterate, evaluation, newton.affine)
    polish_gap = jnp.where(starts_polish, POLISH_GAP_REDUCTION * gap, memory.polish_gap)

    # Once x no longer changes, the step's multipliers are the more accurate ones at x.
    has_short_step = is_polishing & newton.is_definite & ~iteration.is_step_large(problem, newton)
    # The curvature was tested with the current multipliers, so they must change little too.
    has_short_step &= max_norm(newton.solution.dy / evaluation.multiplier_scales) <= problem.tol
    y = evaluation.constraints.split(jnp.where(has_short_step, outcome.next_polish.y, iterate.y))[0]
    optimality = problem.compute_optimality(iterate.x, y, model)
    initial = select_tree(state.fresh, InitialScales.create(iterate.x, evaluation), memory.scales)
    has_diverged = initial.is_gradient_masked(iterate, evaluation)
    is_masked = initial.is_violation_masked(iterate.x, evaluation, problem.step_tol)
    is_masked &= problem.atol == 0
    # A row that is active only because x0 lies on it can hide negative curvature.
    is_weakly_active = polish.active_mask & ~evaluation.constraints.is_equality & (iterate.y <= 0)
    is_masked |= (
        ~problem.is_warm_start & is_polishing & path.is_starting & jnp.any(is_weakly_active)
    )
    is_testable = is_polishing | is_accepted & iteration.is_inertia_reliable(problem, path.shift)
    passes = is_testable & monitor.is_bounded & is_finite & newton.is_definite & ~is_masked
    passes &= optimality <= problem.tol
    # A second pass confirms the first only at a new point, once the objective stops falling.
    is_retry = jnp.all(iterate.x == problem.split(state.x)[0])
    is_descending = state.value - model.value > problem.tol * jnp.abs(model.value)
    previous = state._replace(
        optimality=jnp.where(is_retry | is_descending, jnp.inf, state.optimality)
    )
    is_final = passes & (
        iteration.is_step_negligible(problem, previous, newton) | outcome.has_ended
    )
    is_suspect = iteration.is_conflict_predicted(problem, iterate.x, evaluation, newton)
    is_suspect |= jnp.any(model.find_flat_entries(y)) | iteration.is_step_large(problem, newton)
    # The shift and δ hide a plateau from the step's factorization.
    is_suspect |= can_saturate(problem.function)
    # If fn is not finite at an x0 on a bound, the restart inside the bounds is evaluated too.
    is_start_nonfinite = (state.fresh | ~all_finite(state.value)) & ~is_finite
    is_stalled = is_progressing & iteration.is_gap_negligible(evaluation, gap)
    status = select_status(
        (has_diverged & is_final, Status.UNBOUNDED),
        (is_final & ~is_suspect, Status.CONVERGED),
        (is_start_nonfinite & jnp.all(next_path.base.x == iterate.x), Status.NONFINITE),
        (monitor.is_unbounded & ~needs_restoration, Status.UNBOUNDED),
        (
            outcome.is_at_saddle & (memory.restart_count >= _MAX_SADDLE_RESTARTS),
            Status.NOT_A_MINIMUM,
        ),
        (is_stalled & ~needs_restoration | (memory.restart_count > _MAX_RESTARTS), Status.STALLED),
        otherwise=Status.MAX_STEPS,
    )

    memory = InteriorPointState(
        next_path,
        outcome.next_polish,
        (starts_polish | is_polishing & ~outcome.has_ended) & ~needs_restoration,
        evaluation.cost_scale,
        initial,
        jnp.where(restarts, jnp.inf, polish_gap),
        monitor._replace(needs_restoration=needs_restoration),
        memory.restart_count + is_counted,
    )
    is_reported = is_accepted | passes | outcome.is_at_saddle | outcome.is_at_minimum
    needs_verification = (is_final | outcome.is_at_minimum & ~is_masked) & ~has_diverged
    needs_verification |= needs_restoration
    reported = jnp.append(iterate.x, y), model.value, optimality
    return iteration.finish_step(state, is_reported, reported, status, needs_verification, memory)


def _probe_flat_entries(
    problem: Constrained, x: Array, y: Array, mask: Array, scales: Array
) -> tuple[Array, Array]:
    """x perturbed in the masked entries, and whether that changes the Lagrangian.

    If so, x may be a saddle point of higher order, which the Hessian does not show.
    """
    step = jnp.where(mask, _PERTURBATION * scales * make_probe_vector(x), 0)
    point = problem.project(jnp.where(problem.project(x + step) == x + step, x + step, x - step))
    values = problem.function.map(
        lambda x: problem.evaluate_lagrangian(x, y), jnp.stack([x, point])
    )
    return point, jnp.any(mask) & (jnp.abs(values[1] - values[0]) > 0)


def verify_and_recover(problem: Constrained, state: State) -> State:
    """Test a polished point, test feasibility, and restart from a better point if required."""
    memory: InteriorPointState[BarrierPath, InitialScales] = state.memory
    x, y = problem.split(state.x)
    verification = problem.verify_optimality(x, y)
    flat_mask = verification.model.find_flat_entries(y)
    is_on_plateau = problem.has_saturated(x, flat_mask)
    matrix = weak_curvature.build_penalized_hessian(problem, x, y, verification.model)
    factors = weak_curvature.factorize_with_least_shift(matrix, x)
    gradient = verification.model.compute_lagrangian_gradient(y)
    excess = weak_curvature.measure_decrement(
        problem, x, y, memory.scales.x, gradient, verification, matrix, factors
    )
    verification = verification._replace(optimality=jnp.maximum(verification.optimality, excess))
    if can_saturate(problem.function):
        is_on_plateau |= find_plateau(problem, x, matrix, factors)[1]
    # At an entry that is zero, a step of the size of a rounding error would count as long.
    noise = get_epsilon(x) ** 0.75 * diagonal(matrix) * memory.path.initial_scales
    noise = jnp.minimum(noise, bound_rounding_error(verification.gradient_errors))
    gradient = jnp.where(jnp.abs(gradient) <= noise, 0, gradient)
    evaluate = partial(problem.differentiate_lagrangian, y=y)
    is_on_plateau |= is_on_tail(problem, x, gradient, diagonal(matrix), evaluate)
    is_on_plateau &= problem.atol == 0
    unmoved_mask = flat_mask & (x == memory.scales.x) & (memory.restart_count == 0)
    probe, has_effect = _probe_flat_entries(problem, x, y, unmoved_mask, memory.path.initial_scales)

    def restart_path(restored_x: Array) -> BarrierPath:
        start = jnp.where(memory.monitor.needs_restoration, restored_x, probe)
        return memory.path.restart(problem, start, False)

    may_be_saddle = has_effect & ~is_on_plateau
    return iteration.recover(
        problem, state, verification, x, restart_path, _MAX_RESTARTS, may_be_saddle, is_on_plateau
    )
