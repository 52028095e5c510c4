"""The interior-point iteration for a convex quadratic program."""

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import all_finite, get_epsilon, select_tree
from jopt.problems.quadratic_program import QuadraticProgram
from jopt.problems.status import Status, select_status
from jopt.solvers.base import State
from jopt.solvers.interior_point import iteration
from jopt.solvers.interior_point.divergence import MAX_SHIFT, is_unbounded_direction
from jopt.solvers.interior_point.evaluation import PrimalDualIterate, ScaledEvaluation
from jopt.solvers.interior_point.iteration import InteriorPointState
from jopt.solvers.interior_point.kkt_system import ConstraintBlock
from jopt.solvers.interior_point.mehrotra import MehrotraPath
from jopt.solvers.interior_point.newton import compute_newton_step
from jopt.solvers.interior_point.polish import POLISH_GAP_REDUCTION, Polish

_MAX_RESTARTS = 2


def init(problem: QuadraticProgram, z0: Array) -> State:
    polish = Polish.from_initial_point(problem, z0)
    path = MehrotraPath.create(problem, polish.x, polish.y)
    memory = iteration.create_memory(path, polish, problem.is_warm_start, polish.x * 0)
    return State.start(problem, z0, memory)


def _evaluate_trial(
    problem: QuadraticProgram, state: State
) -> tuple[Polish, PrimalDualIterate, ScaledEvaluation]:
    """Evaluate the trial point of the polish, or else that of the path."""
    path, polish, is_polishing, _, polish_scales, *_ = state.memory
    x, y = select_tree(is_polishing, (polish.x, polish.y), (path.trial.x, path.trial.y))
    model = problem.evaluate_model(x, y)
    scales = jnp.maximum(path.compute_variable_scales(x), jnp.where(is_polishing, polish_scales, 0))
    constraints = ConstraintBlock.create(problem, x, model)
    evaluation = iteration.scale_evaluation(state, model, constraints, scales, y)
    polish = polish.record_residual(problem, evaluation, state.fresh)
    iterate = select_tree(is_polishing, polish.iterate, path.initialize_slacks(evaluation))
    return polish, iterate, evaluation


def step(problem: QuadraticProgram, state: State) -> State:
    memory: InteriorPointState[MehrotraPath, Array] = state.memory
    path, is_polishing, eps = memory.path, memory.is_polishing, get_epsilon(state.x)
    polish, iterate, evaluation = _evaluate_trial(problem, state)
    model, constraints = evaluation.model, evaluation.constraints
    is_finite = all_finite(model.value, model.constraints)
    is_accepted = is_finite & ~is_polishing
    newton = compute_newton_step(path, polish, is_polishing, iterate, evaluation)
    gap = newton.affine.gap

    next_path = select_tree(is_accepted, path.advance(iterate, evaluation, newton), path)
    monitor = memory.monitor.record_step(
        iterate, evaluation, state.value, path.length * is_accepted, path.initial_scales
    )._replace(is_unbounded=is_unbounded_direction(iterate.x, evaluation, path.initial_scales))
    is_progressing = is_accepted & monitor.is_bounded
    # Far from the origin any point passes as feasible, so restoration must confirm unboundedness.
    needs_restoration = (
        monitor.needs_restoration
        | monitor.is_unbounded
        | is_progressing & iteration.is_gap_negligible(evaluation, gap)
        | ~is_polishing & ~is_finite
        | (next_path.shift > MAX_SHIFT)
    )

    starts_polish = is_progressing & newton.is_definite & (gap <= memory.polish_gap)
    starts_polish &= path.should_polish(iterate, evaluation, newton.affine)
    new_polish = Polish.from_affine_step(iterate, constraints, newton.affine_solution)
    next_polish, polish_step = select_tree(
        is_polishing,
        (polish.update_regularization(newton.min_pivot, newton.scaled_norm), newton.solution),
        (new_polish, newton.affine_solution),
    )
    next_polish = next_polish.apply_step(problem, evaluation, polish_step)
    has_failed = (newton.scaled_norm > eps**-0.4) | ~newton.is_definite | ~is_finite
    ends_polish = is_polishing & (polish.should_abort | has_failed)

    y = constraints.split(iterate.y)[0]
    optimality = problem.compute_optimality(iterate.x, y, model)
    is_testable = is_polishing | is_accepted & iteration.is_inertia_reliable(problem, path.shift)
    passes = is_testable & monitor.is_bounded & is_finite & (optimality <= problem.tol)
    passes &= ~iteration.is_conflict_predicted(problem, iterate.x, evaluation, newton)
    is_negligible = iteration.is_step_negligible(problem, state, newton)
    # Along weak curvature, a polish can pass the test several times far from the minimum.
    is_moving = iteration.is_step_large(problem, newton) | polish.releases_row(next_polish)
    is_negligible &= ~(is_polishing & is_moving)
    converged = passes & (is_negligible | ends_polish)
    status = select_status(
        (converged, Status.CONVERGED),
        (state.fresh & ~is_finite, Status.NONFINITE),
        otherwise=Status.MAX_STEPS,
    )

    # A convex problem needs no test of the curvature, so the best polished point can be verified.
    is_best = is_polishing & polish.is_near_solution & (polish.residual <= polish.min_residual)
    needs_verification = needs_restoration | ends_polish & (polish.min_residual < eps**0.5)
    x, value = iterate.x, model.value
    if problem.box is not None:  # the path may be outside the bounds
        x = problem.project(x)
        value = problem.value(x)
        optimality = jnp.where(jnp.all(x == iterate.x), optimality, jnp.inf)
    memory = InteriorPointState(
        next_path,
        next_polish,
        (starts_polish | is_polishing & ~ends_polish) & ~needs_restoration,
        evaluation.cost_scale,
        evaluation.variable_scales,
        jnp.where(starts_polish, POLISH_GAP_REDUCTION * gap, memory.polish_gap),
        monitor._replace(needs_restoration=needs_restoration),
        memory.restart_count,
    )
    is_reported, reported = is_accepted | passes | is_best, (jnp.append(x, y), value, optimality)
    return iteration.finish_step(state, is_reported, reported, status, needs_verification, memory)


def verify_and_recover(problem: QuadraticProgram, state: State) -> State:
    """Test a polished point, test feasibility, and restart from a feasible point if required."""
    x, y = problem.split(state.x)
    verification, restart_path = problem.verify_optimality(x, y), state.memory.path.restart
    return iteration.recover(
        problem, state, verification, jnp.zeros_like(x), restart_path, _MAX_RESTARTS
    )
