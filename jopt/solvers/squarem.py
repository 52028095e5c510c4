"""SQUAREM (Varadhan and Roland, 2008): x ← g(x + 2αr + α²v), with α = ‖r‖/‖v‖.

r = g(x) − x and v = g(g(x)) − 2g(x) + x. A cycle evaluates the map at x, at g(x), and at the
extrapolated point. If the result of the cycle is worse than g(x), g(g(x)) replaces it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import get_epsilon, norm, select_tree
from jopt.problems.fixed_point import FixedPoint
from jopt.solvers.base import State
from jopt.solvers.fixed_point_iteration import MapEvaluation, MapSolver

# The pending trial: x, g(x), the extrapolated point, or an image of that point.
_FIRST, _SECOND, _EXTRAPOLATED, _STABILIZED = range(4)
# The limit on α is multiplied by this when α reaches it, and divided by it after a rejection. The
# value is the default `mstep` of the authors' R package.
_MAX_ALPHA_FACTOR = 4.0
# With an objective, the map is applied this many more times before a rejection. On Hasselblad's
# Poisson mixture this saves a quarter of the steps.
_EXTRA_STABILIZATION_STEPS = 2
# Without an objective, a cycle may multiply ‖r‖ by this. With 1, that mixture is 5 times slower.
_MAX_RESIDUAL_GROWTH = 4.0
# The fractions of α − 1 to try if the extrapolated point is outside the problem's domain.
_BACKTRACKING_FRACTIONS = (1, 0.5, 0.2, 0.05)


class SQUAREMState(NamedTuple):
    trial: Array
    accepted: MapEvaluation
    phase: Array
    max_alpha: Array
    alpha: Array  # of the last extrapolation


class SQUAREM(MapSolver):
    """Squared extrapolation, designed for EM-like maps. It never increases the objective."""

    def init(self, problem: FixedPoint, x0: Array) -> State:
        one, placeholder = jnp.ones_like(x0[0]), MapEvaluation.create_placeholder(x0)
        return State.start(problem, x0, SQUAREMState(x0, placeholder, jnp.int32(_FIRST), one, one))

    def step(self, problem: FixedPoint, state: State) -> State:
        trial, old, phase, max_alpha, last_alpha = state.memory
        new = MapEvaluation(trial, *problem.evaluate(trial))
        is_accelerated, is_stabilized = phase >= _EXTRAPOLATED, phase >= _STABILIZED
        has_improved = new.improves_on(old, problem, _MAX_RESIDUAL_GROWTH * norm(old.residual))
        is_valid = jnp.where(is_stabilized, has_improved, new.is_finite)
        accepted = select_tree(is_valid & (phase != _EXTRAPOLATED) | state.fresh, new, old)
        last_phase = _STABILIZED + _EXTRA_STABILIZATION_STEPS * problem.has_objective
        continues = is_valid | new.is_finite & (phase < last_phase)

        r, v = old.residual, new.residual - old.residual
        # Near a slow fixed point, v is lost to rounding long before r. The last α is then reused.
        v = jnp.where(norm(v) > 16 * get_epsilon(v) * norm(old.x), v, -r / last_alpha)
        ratio = jnp.nan_to_num(norm(r) / norm(v), nan=1)
        # α < 1 is shorter than two unaccelerated steps, which only helps an oscillating map.
        alpha = jnp.clip(ratio, int(problem.has_objective), max_alpha)
        if problem.has_restricted_domain:
            alphas = 1 + (alpha - 1) * jnp.asarray(_BACKTRACKING_FRACTIONS, alpha.dtype)
            points = old.x + alphas[:, None] * (2 * r + alphas[:, None] * v)
            is_in_domain = jax.vmap(problem.is_in_domain, (0, None, None))(points, new.x, new.image)
            alpha = jnp.max(jnp.where(is_in_domain, alphas, 1))
        extrapolates = is_valid & (phase == _SECOND)
        increased = max_alpha * _MAX_ALPHA_FACTOR
        decreased = jnp.maximum(max_alpha / _MAX_ALPHA_FACTOR, 1)
        max_alpha = jnp.where(extrapolates & (ratio >= max_alpha), increased, max_alpha)
        max_alpha = jnp.where(is_accelerated & ~continues, decreased, max_alpha)

        fallback = jnp.where(is_accelerated, old.image, (old.x + trial) / 2)
        target = jnp.where(extrapolates, old.x + alpha * (2 * r + alpha * v), new.image)
        next_phase = jnp.where(is_stabilized & is_valid, _SECOND, phase + 1)
        memory = SQUAREMState(
            jnp.where(continues, target, fallback),
            accepted,
            jnp.where(continues, next_phase, _FIRST).astype(jnp.int32),
            max_alpha,
            jnp.where(extrapolates, alpha, last_alpha),
        )
        return self.advance_state(problem, state, new, memory)
