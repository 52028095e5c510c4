"""The state, termination tests and recovery that quadratic and nonlinear programs share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jopt.linalg.numerics import get_epsilon, select_tree
from jopt.problems.constrained import Constrained, KKTVerification, LocalModel
from jopt.problems.status import Status, select_status
from jopt.solvers.base import State
from jopt.solvers.interior_point.divergence import DivergenceMonitor
from jopt.solvers.interior_point.evaluation import ScaledEvaluation
from jopt.solvers.interior_point.kkt_system import ConstraintBlock
from jopt.solvers.interior_point.newton import CentralPath, NewtonStep
from jopt.solvers.interior_point.polish import Polish
from jopt.solvers.interior_point.restoration import restore_feasibility

# A point that passes the test is final if the next step is below this many times `tol`.
_FINAL_STEP_FACTOR = 10.0


class InteriorPointState[Path: CentralPath, Scales](NamedTuple):
    path: Path
    polish: Polish
    is_polishing: Array
    cost_scale: Array  # a polish keeps it from the path
    scales: Scales  # the `InitialScales` of a nonlinear program; the last scales of x of a QP
    polish_gap: Array  # the gap below which a polish may start
    monitor: DivergenceMonitor
    restart_count: Array


def create_memory(
    path: CentralPath, polish: Polish, is_polishing: Array, scales: Any
) -> InteriorPointState:
    zero = jnp.zeros_like(polish.x[0])
    monitor = DivergenceMonitor.create(zero)
    return InteriorPointState(
        path, polish, (zero == 0) & is_polishing, zero, scales, zero + jnp.inf, monitor, zero
    )


def scale_evaluation(
    state: State, model: LocalModel, constraints: ConstraintBlock, scales: Array, y: Array
) -> ScaledEvaluation:
    evaluation = ScaledEvaluation.create(model, constraints, scales, y)
    keeps_scale = state.memory.is_polishing & ~state.fresh
    cost_scale = jnp.where(keeps_scale, state.memory.cost_scale, evaluation.cost_scale)
    return evaluation._replace(cost_scale=cost_scale)


def is_inertia_reliable(problem: Constrained, shift: Array) -> Array:
    """Whether the path's factorization has neither a barrier term nor a shift of the Hessian."""
    return (shift <= get_epsilon(shift) ** 0.5) & problem.has_only_equalities


def is_step_large(problem: Constrained, newton: NewtonStep) -> Array:
    return newton.scaled_norm > _FINAL_STEP_FACTOR * problem.tol


def is_step_negligible(problem: Constrained, state: State, newton: NewtonStep) -> Array:
    """With weak curvature, a small residual leaves an error in x that one more step removes."""
    return ~is_step_large(problem, newton) | (state.optimality <= problem.tol)


def is_conflict_predicted(
    problem: Constrained, x: Array, evaluation: ScaledEvaluation, newton: NewtonStep
) -> Array:
    """Whether a violation remains after the Newton step, as it does if constraints conflict."""
    constraints = evaluation.constraints
    values = constraints.split(constraints.values + newton.solution.constraint_change)[0]
    return problem.has_conflict(
        jnp.abs(x) + jnp.abs(newton.solution.dx), constraints.jacobian, values
    )


def is_gap_negligible(evaluation: ScaledEvaluation, gap: Array) -> Array:
    return (gap > 0) & (gap < get_epsilon(gap) ** 2 * evaluation.cost_scale)


def finish_step(
    state: State,
    is_reported: Array,
    iterate: tuple[Array, Array, Array],
    status: Array,
    needs_verification: Array,
    memory: InteriorPointState,
) -> State:
    """The next state, with `iterate` as its z, value and optimality if `is_reported`."""
    z, value, optimality = select_tree(
        state.fresh | is_reported, iterate, (state.x, state.value, state.optimality)
    )
    return state._replace(
        x=z,
        value=value,
        optimality=optimality,
        status=status,
        fresh=jnp.isnan(value),
        needs_verification=needs_verification & (status == Status.MAX_STEPS),
        memory=memory,
    )


def recover(
    problem: Constrained,
    state: State,
    verification: KKTVerification,
    restoration_x0: Array,
    restart_path: Callable[[Array], CentralPath],
    max_restarts: int,
    may_be_saddle: ArrayLike = False,
    is_on_plateau: ArrayLike = False,
) -> State:
    """Test feasibility and set the status. A restart calls `restart_path` with the restored x."""
    memory: InteriorPointState = state.memory
    monitor, zero = memory.monitor, jnp.zeros_like(state.value)
    needs_restoration = monitor.needs_restoration
    may_be_infeasible = needs_restoration | verification.has_conflict
    restoration = restore_feasibility(
        problem, restoration_x0, memory.path.initial_scales, may_be_infeasible
    )
    passes = ~needs_restoration & (verification.optimality <= problem.tol)
    restarts = needs_restoration | passes & may_be_saddle
    is_stalled = restarts & (memory.restart_count >= max_restarts)
    status = select_status(
        (restoration.is_infeasible, Status.INFEASIBLE),
        (monitor.is_unbounded, Status.UNBOUNDED),
        (is_stalled | passes & is_on_plateau, Status.STALLED),
        (passes & ~restarts, Status.CONVERGED),
        otherwise=Status.MAX_STEPS,
    )
    restored_z = jnp.append(restoration.x, jnp.zeros_like(problem.split(state.x)[1]))
    z, value, optimality = select_tree(
        restoration.is_infeasible | needs_restoration & ~monitor.is_unbounded & ~is_stalled,
        (restored_z, restoration.value, zero + jnp.inf),
        (state.x, verification.model.value, verification.optimality),
    )
    restarted = memory._replace(
        path=restart_path(restoration.x),
        is_polishing=jnp.zeros_like(restarts),
        polish_gap=zero + jnp.inf,
        monitor=DivergenceMonitor.create(zero),
        restart_count=memory.restart_count + 1,
    )
    memory = select_tree(restarts, restarted, memory)
    return state._replace(x=z, value=value, optimality=optimality, status=status, memory=memory)
