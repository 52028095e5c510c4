"""Projected and proximal gradient steps: x ← prox(x − t∇f, t).

t is the Barzilai-Borwein step size, and a step must only improve on the worst recent cost (Birgin,
Martínez and Raydan, 2000; Wright, Nowak and Figueiredo, 2009).
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import all_finite, dot, max_norm, select_tree
from jopt.problems.composite import Composite
from jopt.problems.minimization import Minimization
from jopt.solvers.base import MINIMIZATION_PROBLEMS, Solver, State
from jopt.solvers.cost_change import ARMIJO_C1, estimate_cost_change
from jopt.solvers.line_search import (
    EXPANSION_FACTOR,
    compute_initial_step_size,
    compute_secant_step_size,
)

# The number of recent costs, and the factor of t after a rejection: M, and a value between σ₁ and
# σ₂, in Birgin, Martínez and Raydan.
_NONMONOTONE_WINDOW, _CONTRACTION_FACTOR = 10, 0.25


class ProjectedGradientState(NamedTuple):
    trial: Array  # stored exactly, since x + step could round to a point outside the set
    penalty_change: Array
    gradient: Array
    step_size: Array  # t
    recent_costs: Array  # minus the current cost


class ProjectedGradient(Solver):
    """The spectral projected gradient method, for a `projection` or `bounds`.

    Args:
        step_size: If given, t is fixed and there is no line search.
    """

    step_size: Any = None

    solves = MINIMIZATION_PROBLEMS
    supported_constraints: ClassVar[tuple[str, ...]] = ("projection", "bounds")
    max_steps = 20_000
    is_monotone = False
    dense = False

    def __check_init__(self) -> None:
        self.check_range("step_size", self.step_size, above=0)

    @property
    def safeguarded(self) -> bool:
        return self.step_size is None

    def init(self, problem: Minimization, x0: Array) -> State:
        zero, costs = jnp.zeros_like(x0[0]), jnp.zeros(_NONMONOTONE_WINDOW, x0.dtype)
        memory = ProjectedGradientState(x0, zero, jnp.zeros_like(x0), zero, costs)
        return State.start(problem, x0, memory)

    def step(self, problem: Minimization, state: State) -> State:
        trial, penalty_change, old_gradient, t, costs = state.memory
        value, gradient = problem.value_and_gradient(trial)
        s, is_finite = trial - state.x, all_finite(value, gradient)
        change = penalty_change + estimate_cost_change(
            state.value, value, dot(old_gradient + gradient, s), state.cost_rounding_error
        )
        if self.step_size is None:
            is_accepted = is_finite & (change <= jnp.max(costs) - ARMIJO_C1 * dot(s / t, s))
            # The entries that the operator fixes carry no information about the curvature.
            y = jnp.where(s == 0, 0, gradient - old_gradient)
            spectral = compute_secant_step_size(s, y, EXPANSION_FACTOR * t)
            projected = problem.project_to_free_variables(trial, gradient, gradient)
            t = jnp.where(is_accepted, spectral, _CONTRACTION_FACTOR * t)
            t = jnp.where(state.fresh, compute_initial_step_size(trial, projected), t)
        else:
            is_accepted = is_finite
            t = jnp.where(is_finite, jnp.asarray(self.step_size, t.dtype), _CONTRACTION_FACTOR * t)
        costs = jnp.where(is_accepted & ~state.fresh, jnp.append(costs[1:] - change, 0), costs)
        x, value, gradient = select_tree(
            is_accepted | state.fresh,
            (trial, value, gradient),
            (state.x, state.value, old_gradient),
        )

        target = x - t * gradient
        if isinstance(problem, Composite):
            trial = problem.apply_prox(target, t)
            penalty_change = problem.bound_penalty_change(x, target, trial, t)
        else:
            trial = problem.project(target)
        optimality = problem.guess((trial - x) / t, max_norm(trial - x), max_norm(x))
        memory = ProjectedGradientState(trial, penalty_change, gradient, t, costs)
        return state.next(x, value, trial - x, optimality, memory, finite=is_finite)


class ProximalGradient(ProjectedGradient):
    """The same method for the `prox` of a convex penalty, whose value need not be known.

    Args:
        step_size: If given, t is fixed and there is no line search.
    """

    supported_constraints = ("prox", "projection", "bounds")
    # The value excludes the penalty, so it cannot identify a better point than the latest.
    is_monotone = True
