"""Steepest descent: x ← x − t∇f."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import all_finite
from jopt.problems.minimization import Minimization
from jopt.solvers.base import MINIMIZATION_PROBLEMS, Solver, State
from jopt.solvers.line_search import (
    WOLFE_C2,
    LineSearchState,
    compute_initial_step_size,
    compute_secant_step_size,
)


class GradientDescent(Solver):
    """Steepest descent, with a line search that starts from the Barzilai-Borwein step size.

    Args:
        step_size: If given, t is fixed and there is no line search.
        curvature: The Wolfe constant c₂: the search ends when the directional derivative has
            decreased to this fraction. Near zero the search is exact.
    """

    step_size: Any = None
    curvature: Any = WOLFE_C2

    solves = MINIMIZATION_PROBLEMS
    max_steps = 20_000
    dense = False

    def __check_init__(self) -> None:
        self.check_range("step_size", self.step_size, above=0)
        self.check_range("curvature", self.curvature, above=0, below=1)

    @property
    def safeguarded(self) -> bool:
        return self.step_size is None

    def init(self, problem: Minimization, x0: Array) -> State:
        return State.start(problem, x0, LineSearchState.create_placeholder(x0))

    def step(self, problem: Minimization, state: State) -> State:
        search: LineSearchState = state.memory
        trial = problem.move(state.x, state.step)
        value, gradient = problem.value_and_gradient(trial)
        is_finite = all_finite(value, gradient)
        if self.step_size is None:
            step_size = compute_initial_step_size(trial, gradient)
            step_size = compute_secant_step_size(state.step, gradient - search.gradient, step_size)
            is_accepted, search = search.test_wolfe_conditions(
                problem, state, value, gradient, self.curvature
            )
        else:
            step_size = jnp.asarray(self.step_size, trial.dtype)
            is_accepted, search = search.test_finiteness(state, is_finite)
        iterate = search.finish_iteration(
            problem, state, is_accepted, (trial, value, gradient), -step_size * gradient
        )
        return state.next(*iterate, finite=is_finite)
