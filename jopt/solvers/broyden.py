"""Broyden's good method: B ← B + (y − Bs)sᵀ/sᵀs, stored as its inverse by Sherman-Morrison.

The line search is that of Li and Fukushima (2000). It lets ‖F‖ increase by a summable amount,
because the direction need not be a descent direction. When the search fails, B restarts.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jopt.linalg import dense
from jopt.linalg.numerics import all_finite, dot, max_norm, norm, replace_nonpositive, select_tree
from jopt.problems.root import Root
from jopt.solvers.base import ROOT_PROBLEMS, Solver, State
from jopt.solvers.cost_change import ARMIJO_C1
from jopt.solvers.line_search import is_overshoot

# Two rejections in a row show that an updated B is no longer close to the Jacobian.
_RESTART_STEP_LENGTH = 0.3
# A search that needs a shorter step suggests a nearly singular B, so recovery takes a damped step.
_MIN_STEP_LENGTH = 1e-3


class DenseInverse(NamedTuple):
    """B⁻¹ as a matrix. It restarts from the Jacobian."""

    matrix: Array

    def multiply(self, vector: Array, transpose: bool = False) -> Array:
        return vector @ self.matrix if transpose else self.matrix @ vector

    def add_outer_product(self, u: Array, v: Array, update_count: Array) -> "DenseInverse":
        return DenseInverse(self.matrix + jnp.outer(u, v))

    def restart(self, problem: Root, x: Array) -> "DenseInverse":
        """NaN if the Jacobian is singular."""
        factorization = dense.factorize_lu(problem.compute_optimality_jacobian(x))
        inverse = jax.vmap(factorization.solve, out_axes=1)(jnp.diag(jnp.ones_like(x)))
        return DenseInverse(jnp.where(factorization.is_nonsingular, inverse, jnp.nan))


class LowRankInverse(NamedTuple):
    """B⁻¹ as a multiple of the identity plus the updates since the last restart."""

    scale: Array
    left: Array
    right: Array

    def multiply(self, vector: Array, transpose: bool = False) -> Array:
        left, right = (self.right, self.left) if transpose else (self.left, self.right)
        return self.scale * vector + (right @ vector) @ left

    def add_outer_product(self, u: Array, v: Array, update_count: Array) -> "LowRankInverse":
        left, right = self.left.at[update_count].set(u), self.right.at[update_count].set(v)
        return LowRankInverse(self.scale, left, right)

    def restart(self, problem: Root, x: Array) -> "LowRankInverse":
        value, jvp = problem.linearize_optimality_residual(x)
        direction = value / replace_nonpositive(norm(value), 1)
        image = jvp(direction)
        scale = jnp.where(dot(direction, image) < 0, -1, 1) / replace_nonpositive(norm(image), 1)
        return LowRankInverse(scale, jnp.zeros_like(self.left), jnp.zeros_like(self.right))


class BroydenState(NamedTuple):
    inverse: DenseInverse | LowRankInverse
    length: Array
    update_count: Array  # since the last restart
    accepted_count: Array


class Broyden(Solver):
    """The quasi-Newton method for square systems: one Jacobian, then function values only.

    Args:
        line_search: If False, take full steps without globalization.
        memory: If given, form no Jacobian: start from a multiple of the identity, and restart
            after this many updates. Use it for large systems.
    """

    line_search: bool = eqx.field(static=True, default=True)
    memory: int | None = eqx.field(static=True, default=None)

    solves = ROOT_PROBLEMS
    requires_square_system = True
    is_second_order = True
    max_steps = 2000
    is_monotone = False

    def __check_init__(self) -> None:
        self.check_range("memory", self.memory, above=0)

    @property
    def dense(self) -> bool:
        return self.memory is None

    @property
    def safeguarded(self) -> bool:
        return self.line_search

    def init(self, problem: Root, x0: Array) -> State:
        zero, rows = jnp.zeros_like(x0[0]), jnp.zeros((self.memory or x0.size, x0.size), x0.dtype)
        inverse = DenseInverse(rows) if self.dense else LowRankInverse(zero, rows, rows)
        return State.start(problem, x0, BroydenState(inverse, zero + 1, jnp.int32(0), zero))

    def step(self, problem: Root, state: State) -> State:
        inverse, length, update_count, accepted_count = state.memory
        trial = problem.move(state.x, state.step)
        trial_value = problem.value(trial)
        is_finite, cost, old_cost = all_finite(trial_value), norm(trial_value), norm(state.value)
        max_ratio = 1 + 1 / (accepted_count + 2) ** 2 - ARMIJO_C1 * length**2
        is_sufficient = (cost <= max_ratio * old_cost) | (not self.line_search)
        is_accepted = state.fresh | is_finite & is_sufficient
        x, value = select_tree(is_accepted, (trial, trial_value), (state.x, state.value))

        scale = replace_nonpositive(max_norm(state.step), 1)
        s, y = (trial - state.x) / scale, (trial_value - state.value) / scale
        row = inverse.multiply(s, transpose=True)
        u, v = s - inverse.multiply(y), row / dot(row, y)
        # A low-rank inverse is inaccurate at first, so rejected trials update it too.
        is_updated = (is_accepted | (not self.dense)) & all_finite(u, v)
        u, v = jnp.where(is_updated, u, 0), jnp.where(is_updated, v, 0)
        inverse = inverse.add_outer_product(u, v, update_count)
        length = jnp.where(is_accepted, 1, length / 2)

        if self.memory is None:
            is_inaccurate = is_accepted & (cost > old_cost) | (length < _RESTART_STEP_LENGTH)
            restarts = (update_count > 0) & is_inaccurate & self.line_search
            length = jnp.where(restarts, 1, length)
        else:
            restarts = update_count + is_updated >= self.memory
        restarts |= state.fresh
        inverse = lax.cond(restarts, lambda: inverse.restart(problem, x), lambda: inverse)
        update_count = jnp.where(restarts, 0, update_count + is_updated)

        direction = -inverse.multiply(value)
        has_failed = (length < _MIN_STEP_LENGTH) & ~is_overshoot(state, cost, old_cost)
        has_failed |= ~all_finite(direction)
        return state.next(
            x,
            value,
            jnp.where(has_failed, 0, length * direction),
            problem.guess(value, max_norm(direction), max_norm(x)),
            BroydenState(inverse, length, update_count, accepted_count + is_accepted),
            finite=is_finite,
            needs_verification=has_failed,
        )
