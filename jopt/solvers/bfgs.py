"""BFGS: s = −t·B∇f, with B ← (I − ρsyᵀ)B(I − ρysᵀ) + ρssᵀ and ρ = 1/sᵀy.

Nocedal and Wright, algorithm 6.1. B starts as the identity times sᵀy/yᵀy of the first step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import all_finite, dot
from jopt.problems.minimization import Minimization
from jopt.solvers.base import MINIMIZATION_PROBLEMS, Solver, State
from jopt.solvers.line_search import (
    LineSearchState,
    compute_initial_step_size,
    compute_secant_step_size,
)


class BFGSState(NamedTuple):
    search: LineSearchState
    inverse_hessian: Array  # B; zero until the first update


class BFGS(Solver):
    """The quasi-Newton method, with a strong Wolfe line search. Its steps need gradients only."""

    solves = MINIMIZATION_PROBLEMS
    max_steps = 5000

    def init(self, problem: Minimization, x0: Array) -> State:
        memory = BFGSState(
            LineSearchState.create_placeholder(x0), jnp.zeros(x0.shape * 2, x0.dtype)
        )
        return State.start(problem, x0, memory)

    def step(self, problem: Minimization, state: State) -> State:
        search, inverse = state.memory
        trial = problem.move(state.x, state.step)
        value, gradient = problem.value_and_gradient(trial)
        is_finite, s, y = all_finite(value, gradient), trial - state.x, gradient - search.gradient
        is_accepted, search = search.test_wolfe_conditions(problem, state, value, gradient)

        step_size = compute_secant_step_size(s, y, compute_initial_step_size(trial, gradient))
        initial_scale = (inverse[0, 0] == 0) * step_size
        inverse_y = inverse @ y + initial_scale * y
        u = s / dot(s, y)
        v = (dot(s, y) + dot(y, inverse_y)) / 2 * u - inverse_y
        update = jnp.outer(u, v) + jnp.outer(v, u) + initial_scale * jnp.eye(s.size, dtype=s.dtype)
        inverse = jnp.where(is_accepted & (dot(s, y) > 0), inverse + update, inverse)

        direction = -inverse @ gradient
        direction = jnp.where(dot(direction, gradient) < 0, direction, -step_size * gradient)
        x, value, step, optimality, search = search.finish_iteration(
            problem, state, is_accepted, (trial, value, gradient), direction
        )
        return state.next(x, value, step, optimality, BFGSState(search, inverse), finite=is_finite)
