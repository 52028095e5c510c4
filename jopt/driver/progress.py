"""Detect the solves that need verification: converged by their estimate, stagnant or divergent."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import ROUNDING_MARGIN, get_epsilon, max_norm
from jopt.problems.base import Problem
from jopt.problems.least_squares import LeastSquares
from jopt.problems.minimization import Minimization
from jopt.problems.root import Root
from jopt.problems.status import Status
from jopt.problems.tail import find_long_entries
from jopt.solvers.base import Solver, State

# A check at every step would triple the time of the smallest problems.
CHECK_INTERVAL = 16
# A first-order solver can need this many intervals between decreases of the cost.
_FIRST_ORDER_INTERVALS = 4
# A sum of squares has stalled if it decreases by less than this fraction in a long window.
_MIN_RELATIVE_DECREASE = 1e-5
# The long window is `max_steps` over the first number, and at least the second number of intervals.
_LONG_WINDOW_DIVISOR, _MIN_LONG_WINDOW = 20, 3
# Upper bound on ‖F(x)‖/‖F(x0)‖ at a root with ‖x‖ > 2‖x0‖, if verification attributes the
# residual to rounding error. Otherwise the bound is √tol.
_MAX_RESIDUAL_AFTER_GROWTH = 0.1
# One entry dominates x if the sum of the scaled squares is below this multiple of the largest.
_MAX_SINGLE_ENTRY_SUM = 1.1


class ProgressMonitor(NamedTuple):
    initial_cost: Array
    max_abs_x: Array  # the largest magnitude of each entry since it was last near zero
    verification_threshold: Array  # on the solver's estimate of the optimality
    last_verification: Array  # the cost and the optimality there
    lowest_candidate_cost: Array  # of all recoveries
    checkpoints: Array  # the same at the start of the short window, and of the long window
    recent_decrease: Array  # of the cost, by the solver's own steps in a short window
    has_zeroed: Array  # whether the last recovery set entries to zero
    zeroing_failure_count: Array  # how often that increased the optimality measure
    is_exhausted: Array  # whether the solve ends unless recovery makes progress
    is_search_promising: Array  # False once a recovery far from a solution has not halved the cost
    is_periodic: Array  # whether the pending verification is only due to slow progress

    @staticmethod
    def create(problem: Problem, x0: Array) -> "ProgressMonitor":
        unknown, false = jnp.asarray(jnp.inf, x0.dtype), jnp.asarray(False)
        return ProgressMonitor(
            initial_cost=unknown,
            max_abs_x=jnp.abs(x0),
            verification_threshold=problem.tol,
            last_verification=jnp.full(2, unknown),
            lowest_candidate_cost=unknown,
            checkpoints=jnp.full((2, 2), unknown),
            recent_decrease=unknown,
            has_zeroed=false,
            zeroing_failure_count=jnp.int32(0),
            is_exhausted=false,
            is_search_promising=~false,
            is_periodic=false,
        )

    def record_step(self, steps: Array, cost: Array) -> "ProgressMonitor":
        return self._replace(initial_cost=jnp.where(steps == 0, cost, self.initial_cost))

    def is_check_due(self, steps: Array, state: State) -> Array:
        is_periodic = (steps & (CHECK_INTERVAL - 1) == 0) & (steps > 0)
        return is_periodic | ~(state.optimality > self.verification_threshold)

    def check_progress(
        self,
        problem: Problem,
        solver: Solver,
        state: State,
        steps: Array,
        max_steps: Array,
    ) -> tuple["ProgressMonitor", Array]:
        """The updated monitor, and whether `state.x` needs verification."""
        x, cost = state.x, problem.compute_cost(state.value)
        max_abs_x = jnp.maximum(self.max_abs_x, jnp.abs(x))
        short_window = 1 if solver.is_second_order else _FIRST_ORDER_INTERVALS
        long_window = max_steps // (_LONG_WINDOW_DIVISOR * CHECK_INTERVAL)
        windows = jnp.stack([short_window, jnp.maximum(long_window, _MIN_LONG_WINDOW)])
        has_ended = steps % (CHECK_INTERVAL * windows) == 0
        decrease = self.checkpoints[:, 0] - cost
        is_slow = has_ended & (state.optimality >= self.checkpoints[:, 1] / 2)
        limits = jnp.array([64 * get_epsilon(x), _MIN_RELATIVE_DECREASE], x.dtype) * jnp.abs(cost)
        is_stagnant, has_stalled = is_slow & (decrease <= limits)
        # Only a sum of squares has a size against which a small decrease means something.
        has_stalled &= isinstance(problem, LeastSquares | Root) and solver.is_second_order
        is_exhausted = has_stalled | is_near_overflow(x, cost) | (steps >= max_steps)
        is_due = is_exhausted | is_stagnant | state.needs_verification
        is_due |= ~(state.optimality > self.verification_threshold)
        is_due |= _has_negligible_step(problem, state, max_abs_x)
        # Recovery can take better steps than a solver whose factorization is too inaccurate.
        is_periodic = is_slow[1]
        if isinstance(problem, LeastSquares):  # whose recovery can shorten a long valley
            has_helped = self.lowest_candidate_cost <= self.last_verification[0] / 2
            is_periodic |= is_slow[0] & has_helped
        is_periodic &= ~is_due & solver.is_second_order

        is_solver_window = has_ended[0] & jnp.isfinite(self.verification_threshold)
        monitor = self._replace(
            max_abs_x=max_abs_x,
            checkpoints=jnp.where(
                has_ended[:, None], jnp.stack([cost, state.optimality]), self.checkpoints
            ),
            recent_decrease=jnp.where(is_solver_window, decrease[0], self.recent_decrease),
            is_exhausted=is_exhausted,
            is_periodic=is_periodic,
        )
        return monitor, jnp.where(state.is_running, is_due | is_periodic, state.needs_verification)

    def is_unconfirmed(
        self, problem: Problem, solver: Solver, x0: Array, state: State, last_step: Array
    ) -> Array:
        """Whether the solver reports convergence where its own test is not sufficient."""
        return (state.status == Status.CONVERGED) & (
            self.has_diverged(problem, solver, x0, state)
            | _may_be_at_kink(problem, x0, state.x, self.max_abs_x)
            | self._may_be_on_tail(problem, state, last_step)
            | (solver.needs_derivatives and not problem.function.uses_autodiff)
        )

    def _may_be_on_tail(self, problem: Problem, state: State, last_step: Array) -> Array | bool:
        """Whether the step has passed in an entry only because that entry has almost no effect."""
        if not isinstance(problem, Minimization):
            return False
        x, epsilon = state.x, get_epsilon(state.x)
        # Among many entries, some are always near zero by chance.
        size = jnp.abs(x) if problem.is_small else max_norm(x)
        is_long = find_long_entries(state.step, size, problem.tol)
        is_long &= jnp.abs(x) + jnp.abs(state.step) > epsilon**0.5 * self.max_abs_x
        if isinstance(problem, LeastSquares):  # which passes steps far above the rounding error
            is_long &= jnp.abs(state.step) > jnp.abs(last_step) / 2
        cost_error = epsilon**1.5 * self.initial_cost
        return jnp.any(is_long) & problem.excludes_plateaus(state.value, cost_error)

    def has_diverged(
        self,
        problem: Problem,
        solver: Solver,
        x0: Array,
        state: State,
        is_rounding_error: Any = False,
    ) -> Array:
        """Whether x has grown until its rounding error is a large part of the initial cost."""
        if not isinstance(problem, Root):
            if (curvature := solver.get_curvature(state)) is None:
                return jnp.asarray(False)
            sizes, initial_sizes = (jnp.abs(curvature) * x * x for x in (state.x, x0))
            size, epsilon = jnp.max(sizes), get_epsilon(x0)
            # Large entries that cancel, as for a line in calendar dates, can be a solution.
            is_alone = jnp.sum(sizes) < _MAX_SINGLE_ENTRY_SUM * size
            limit = jnp.abs(self.initial_cost) + jnp.abs(state.value)
            single_limit = epsilon**0.5 * limit
            if isinstance(problem, LeastSquares) and problem.loss == "linear":
                # Its cost grows quadratically, so at a distant x0 it is near `size`.
                single_limit = jnp.minimum(single_limit, epsilon**0.75 * limit + state.value)
            limit = jnp.where(is_alone, single_limit, limit)
            resolution = (ROUNDING_MARGIN * epsilon) ** 2 * size
            return (size > 4 * jnp.max(initial_sizes)) & (resolution > limit)
        is_checked = has_grown(state.x, x0) & (problem.atol == 0)
        fraction = jnp.minimum(jnp.sqrt(problem.tol), _MAX_RESIDUAL_AFTER_GROWTH)
        # The test of a sparse problem includes its Newton step.
        is_rounding_error |= problem.sparsity is not None
        fraction = jnp.where(is_rounding_error, _MAX_RESIDUAL_AFTER_GROWTH, fraction)
        residual = problem.bound_residual(state.x, state.value)
        return is_checked & (residual > fraction * self.initial_cost)


def has_grown(x: Array, x0: Array) -> Array:
    return max_norm(x) > 2 * max_norm(x0)


def find_near_zero_entries(problem: Problem, x: Array, max_abs_x: Array) -> Array:
    """The nonzero entries that seem to converge to zero, where no relative test can pass."""
    return (jnp.abs(x) <= jnp.maximum(problem.tol, get_epsilon(x) ** 0.5) * max_abs_x) & (x != 0)


def is_near_overflow(x: Array, cost: Array) -> Array:
    """Whether a decreasing cost, or x with it, is about to leave the range of the dtype."""
    limit = float(jnp.finfo(x.dtype).max) ** 0.45
    return (cost < -(limit**1.5)) | (cost < 0) & (max_norm(x) > limit)


def _has_negligible_step(problem: Problem, state: State, max_abs_x: Array) -> Array:
    """Whether the next step would change only the entries that converge to zero."""
    x, epsilon = state.x, get_epsilon(state.x)
    is_near_zero = find_near_zero_entries(problem, x, max_abs_x)
    limit = (2 * epsilon + jnp.any(is_near_zero) * problem.tol) * jnp.abs(x)
    return jnp.all(jnp.abs(state.step) <= jnp.where(is_near_zero, epsilon**0.5 * max_abs_x, limit))


def _may_be_at_kink(problem: Problem, x0: Array, x: Array, max_abs_x: Array) -> Array | bool:
    """At a kink the derivative is one-sided. Kinks are likely only at zero and at x0."""
    if not (isinstance(problem, Minimization) and problem.function.program.has_branches):
        return False
    is_suspect = (x == 0) | (x == x0) | find_near_zero_entries(problem, x, max_abs_x)
    if problem.box is not None:
        is_suspect &= (problem.box.lower < x) & (x < problem.box.upper)
    return jnp.any(is_suspect)
