"""Limited-memory BFGS: Optax's two-loop recursion, with a strong Wolfe line search.

Within bounds the recursion runs on the free variables, and the search follows the projected path.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array, lax

from jopt.linalg.numerics import all_finite, dot, max_norm, replace_nonpositive
from jopt.problems.minimization import Minimization
from jopt.solvers.base import MINIMIZATION_PROBLEMS, Solver, State
from jopt.solvers.line_search import LineSearchState, compute_initial_step_size


class LBFGSState(NamedTuple):
    search: LineSearchState
    secant_pairs: Any  # Optax's state
    gradient_scale: Array  # keeps the squares of float32 gradients in range


class LBFGS(Solver):
    """The quasi-Newton method for large problems.

    Args:
        memory: The number of secant pairs to store. Each pair is two vectors.
    """

    memory: int = eqx.field(static=True, default=10)

    solves = MINIMIZATION_PROBLEMS
    supported_constraints = ("bounds",)
    max_steps = 20_000
    dense = False

    def __check_init__(self) -> None:
        self.check_range("memory", self.memory, above=0)

    def init(self, problem: Minimization, x0: Array) -> State:
        pairs = optax.scale_by_lbfgs(self.memory).init(x0)
        pairs = pairs._replace(weights_memory=pairs.weights_memory.astype(x0.dtype))
        memory = LBFGSState(LineSearchState.create_placeholder(x0), pairs, jnp.zeros_like(x0[0]))
        return State.start(problem, x0, memory)

    def step(self, problem: Minimization, state: State) -> State:
        search, pairs, scale = state.memory
        trial = problem.move(state.x, state.step)
        value, gradient = problem.value_and_gradient(trial)
        is_finite = all_finite(value, gradient)
        is_accepted, search = search.test_wolfe_conditions(problem, state, value, gradient)
        projected = problem.project_to_free_variables(trial, gradient, gradient)
        scale = jnp.where(state.fresh, replace_nonpositive(max_norm(projected), 1), scale)

        def update_pairs() -> tuple[Array, Any]:
            # Only the free variables contribute to the change of the gradient.
            old_gradient = problem.project_to_free_variables(trial, gradient, pairs.updates)
            ascent, new_pairs = optax.scale_by_lbfgs(self.memory).update(
                projected / scale, pairs._replace(updates=old_gradient), trial
            )
            return ascent, new_pairs._replace(updates=gradient / scale)

        ascent, pairs = lax.cond(is_accepted, update_pairs, lambda: (gradient, pairs))
        is_ascent = ~state.fresh & (dot(ascent, projected / scale) > 0)
        fallback = compute_initial_step_size(trial, projected) * projected
        direction = -jnp.where(is_ascent, ascent, fallback)
        x, value, step, optimality, search = search.finish_iteration(
            problem, state, is_accepted, (trial, value, gradient), direction
        )
        memory = LBFGSState(search, pairs, scale)
        return state.next(x, value, step, optimality, memory, finite=is_finite)
