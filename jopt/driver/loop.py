"""The loop of every solve, as the transitions of a state machine that a backend runs:

    iteration = start(inputs)
    while True:
        iteration = terminate(inputs, step(inputs, iteration))
        if iteration.phase == Phase.RECOVER:  # rare
            iteration = verify_and_recover(inputs, iteration)
        if iteration.phase == Phase.DONE:
            return finish(inputs, iteration)

`step` skips `terminate` unless a check is due, which keeps the inner loop short.
"""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jopt.driver.candidates import evaluate_candidates
from jopt.driver.outcome import allow_function_noise, assess_point, determine_status
from jopt.driver.progress import ProgressMonitor
from jopt.driver.recovery import find_recovery_step
from jopt.driver.verification import verify_optimality
from jopt.kernel import Phase
from jopt.linalg.numerics import all_finite, select_tree
from jopt.problems.base import Problem
from jopt.problems.status import Status, find_invalid_input, select_status
from jopt.solvers.base import Solver, State
from jopt.tracing.record import Record
from jopt.tracing.sharding import get_varying_axes, mark_varying

type BackendName = Literal["auto", "kernel", "xla"]


class LoopSettings(NamedTuple):
    """The options on which the compiled code depends."""

    history_length: int
    shows_progress: bool
    backend: BackendName
    includes_recovery: bool = True  # if False, a solve ends where it would need verification


class SolveInputs(Record):
    problem: Problem
    solver: Solver
    x0: Array
    max_steps: Array
    settings: LoopSettings = eqx.field(static=True)


class Iterate(NamedTuple):
    x: Array
    value: Array
    optimality: Array


class IterationState(NamedTuple):
    state: State
    phase: Array
    steps: Array  # the number of trial points after x0
    monitor: ProgressMonitor | None  # if the driver verifies the problem
    best: Iterate | None  # if the solver is not monotone
    history: Array | None


class SolveOutputs(NamedTuple):
    x: Array
    value: Array
    optimality: Array
    status: Array
    steps: Array
    needs_verification: Array  # only without `includes_recovery`
    history: Array | None  # a row for each step: x, the cost and the optimality
    warm_start_cache: Any


def _get_iterate(state: State) -> Iterate:
    return Iterate(state.x, state.value, state.optimality)


def start(inputs: SolveInputs) -> IterationState:
    problem, solver, x0 = inputs.problem, inputs.solver, inputs.x0
    state = solver.init(problem, x0)
    cause = find_invalid_input(
        *problem.list_requirements(),
        (all_finite(x0), problem.nonfinite_x0_cause),
        *problem.list_point_requirements(x0),
    )
    is_valid = cause == 0
    history_shape = inputs.settings.history_length, x0.size + 2
    iteration = IterationState(
        state._replace(status=jnp.where(is_valid, state.status, cause)),
        phase=select_status((is_valid, Phase.STEP), otherwise=Phase.DONE),
        steps=jnp.int32(-1),
        monitor=ProgressMonitor.create(problem, x0) if problem.is_verified_by_driver else None,
        best=None if solver.is_monotone or problem.is_monotone else _get_iterate(state),
        history=jnp.full(history_shape, jnp.nan, x0.dtype) if history_shape[0] else None,
    )
    return mark_varying(iteration, get_varying_axes(x0))


def step(inputs: SolveInputs, iteration: IterationState) -> IterationState:
    problem, (state, _, steps, monitor, best, history) = inputs.problem, iteration
    state, steps = inputs.solver.step(problem, state), steps + 1
    cost = problem.compute_cost(state.value)
    is_check_due = steps >= inputs.max_steps
    if monitor is not None:
        monitor = monitor.record_step(steps, cost)
        is_check_due |= monitor.is_check_due(steps, state)
        is_unconfirmed = monitor.is_unconfirmed(
            problem, inputs.solver, inputs.x0, state, iteration.state.step
        )
        state = state._replace(needs_verification=state.needs_verification | is_unconfirmed)
    if best is not None:
        best = select_tree(problem.compute_cost(best.value) <= cost, best, _get_iterate(state))
    if history is not None:
        measures = jnp.stack([problem.get_history_value(state.x, state.value), state.optimality])
        history = history.at[steps].set(jnp.append(state.x, measures))
    phase = select_status(
        (state.needs_verification | state.is_running & is_check_due, Phase.CHECK),
        (state.is_running, Phase.STEP),
        otherwise=Phase.DONE,
    )
    return _keep_varying(inputs, IterationState(state, phase, steps, monitor, best, history))


def terminate(inputs: SolveInputs, iteration: IterationState) -> IterationState:
    """Decide whether the solve continues, ends, or needs verification."""
    state, monitor = iteration.state, iteration.monitor
    if monitor is not None:
        monitor, needs_verification = monitor.check_progress(
            inputs.problem, inputs.solver, state, iteration.steps, inputs.max_steps
        )
        state = state._replace(needs_verification=needs_verification)
    return _schedule(inputs, iteration._replace(state=state, monitor=monitor))


def verify_and_recover(inputs: SolveInputs, iteration: IterationState) -> IterationState:
    """Test x with measured rounding errors, and if it fails search for a better point."""
    state, monitor = iteration.state, iteration.monitor
    if monitor is None:
        state = inputs.solver.verify_and_recover(inputs.problem, state)
    else:
        state, monitor = _verify_and_recover(inputs, state, monitor, iteration.steps)
    state = state._replace(needs_verification=jnp.asarray(False))
    return _schedule(inputs, iteration._replace(state=state, monitor=monitor))


def _verify_and_recover(
    inputs: SolveInputs, state: State, monitor: ProgressMonitor, steps: Array
) -> tuple[State, ProgressMonitor]:
    problem, solver, x, x0 = inputs.problem, inputs.solver, state.x, inputs.x0
    exact_problem, has_steps_left = problem.use_autodiff(), steps < inputs.max_steps
    verification = verify_optimality(exact_problem, solver, x, x0, monitor.max_abs_x, steps)
    candidates = evaluate_candidates(exact_problem, x, x0, monitor, verification)
    assessment = assess_point(problem, solver, x0, state, monitor, verification, candidates)
    target, has_moved, restarts_solver, has_stalled, monitor = find_recovery_step(
        problem, solver, x0, state, monitor, verification, candidates, assessment
    )
    assessment = allow_function_noise(
        problem, verification, assessment, has_stalled & has_steps_left
    )
    status = determine_status(
        x, x0, verification, assessment, has_stalled, has_moved, has_steps_left
    )
    optimality = jnp.where(jnp.isnan(assessment.optimality), jnp.inf, assessment.optimality)
    restarts_solver &= (status == Status.MAX_STEPS) & has_steps_left
    state = select_tree(
        restarts_solver, solver.init(problem, target), state._replace(optimality=optimality)
    )
    return state._replace(status=status, cost_rounding_error=verification.cost_error), monitor


def _schedule(inputs: SolveInputs, iteration: IterationState) -> IterationState:
    state = iteration.state
    phase = select_status(
        (
            state.needs_verification,
            Phase.RECOVER if inputs.settings.includes_recovery else Phase.DONE,
        ),
        (state.is_running & (iteration.steps < inputs.max_steps), Phase.STEP),
        otherwise=Phase.DONE,
    )
    return _keep_varying(inputs, iteration._replace(phase=phase))


def _keep_varying(inputs: SolveInputs, iteration: IterationState) -> IterationState:
    """Inside `shard_map`, a constant must take the type of the loop's state."""
    return mark_varying(iteration, get_varying_axes(inputs.x0))


def finish(inputs: SolveInputs, iteration: IterationState) -> SolveOutputs:
    state, best, compute_cost = iteration.state, iteration.best, inputs.problem.compute_cost
    iterate = _get_iterate(state)
    if best is not None:
        is_stationary = (state.status == Status.CONVERGED) | (state.status == Status.NOT_A_MINIMUM)
        is_worse = ~(compute_cost(state.value) <= compute_cost(best.value))
        iterate = select_tree(is_worse & ~is_stationary, best, iterate)
    return SolveOutputs(
        *iterate,
        find_invalid_input(
            *inputs.problem.list_point_requirements(iterate.x), otherwise=state.status
        ),
        jnp.maximum(iteration.steps, 0),
        state.needs_verification,
        iteration.history,
        inputs.solver.get_warm_start_cache(state),
    )


TRANSITIONS = {Phase.STEP: step, Phase.CHECK: terminate, Phase.RECOVER: verify_and_recover}
