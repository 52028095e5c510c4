"""Tests for an unbounded objective, and for iterates that do not approach the feasible set."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import dot, get_epsilon, max_norm, select_tree
from jopt.solvers.interior_point.evaluation import PrimalDualIterate, ScaledEvaluation

# Restoration starts after this many consecutive steps below this length. The count grows beyond a
# thousand constraints, since the nearest of them limits each step.
_MAX_SHORT_STEPS, _SHORT_STEP_LENGTH = 5, 0.02
# It also starts when the multipliers prove that no feasible point is within this scaled distance.
_CERTIFICATE_RADIUS = 10.0
# It also starts when the Hessian needs a larger shift than this.
MAX_SHIFT = 1e4
# The objective is unbounded after this many steady decreases beyond `_DIVERGENCE_DISTANCE` initial
# scales, or after the second count at a distance where x0 is below the rounding error of x.
_MAX_DIVERGING_STEPS, _MAX_DISTANT_STEPS = 50, 4
_DIVERGENCE_DISTANCE = 1e4
# The smallest relative decrease, and relative gradient, of a diverging iterate.
_MIN_RELATIVE_CHANGE = 1e-3


class DivergenceMonitor(NamedTuple):
    decrease: Array  # of the objective in the last step
    diverging_step_count: Array
    short_step_count: Array
    is_unbounded: Array
    needs_restoration: Array

    @staticmethod
    def create(zero: Array) -> "DivergenceMonitor":
        return DivergenceMonitor(zero, zero, zero, zero > 0, zero > 0)

    @property
    def is_bounded(self) -> Array:
        return (self.diverging_step_count == 0) & ~self.is_unbounded

    def record_step(
        self,
        iterate: PrimalDualIterate,
        evaluation: ScaledEvaluation,
        previous_value: Array,
        length: Array,
        initial_scales: Array,
    ) -> "DivergenceMonitor":
        """After an accepted step of this `length`. A length of zero changes nothing."""
        value, violation = evaluation.model.value, evaluation.compute_residuals(iterate)[0]
        eps, decrease = get_epsilon(value), previous_value - value
        distance = max_norm(iterate.x / initial_scales)
        is_diverging = (
            (distance > max(_DIVERGENCE_DISTANCE, 0.01 / eps**0.5))
            & (decrease > _MIN_RELATIVE_CHANGE * jnp.abs(value))
            & (decrease >= self.decrease / 2)
            & (violation <= eps**0.25)
        )
        count = jnp.where(is_diverging, self.diverging_step_count + 1, 0)
        max_count = jnp.where(distance > 1 / eps**1.5, _MAX_DISTANT_STEPS, _MAX_DIVERGING_STEPS)
        is_near_overflow = value < -(float(jnp.finfo(value.dtype).max) ** 0.45)
        is_unbounded = (count >= max_count) | is_diverging & is_near_overflow

        is_short = (length < _SHORT_STEP_LENGTH) & (violation > eps**0.5)
        short_count = jnp.where(is_short, self.short_step_count + 1, 0)
        needs_restoration = has_infeasibility_certificate(iterate.y, evaluation)
        needs_restoration |= short_count >= _MAX_SHORT_STEPS * max(
            1, math.log10(1 + iterate.y.size) - 2
        )
        monitor = DivergenceMonitor(decrease, count, short_count, is_unbounded, needs_restoration)
        return select_tree(length > 0, monitor, self)


def has_infeasibility_certificate(y: Array, evaluation: ScaledEvaluation) -> Array:
    """Whether yᵀ(c + J dx) > 0 for every dx within `_CERTIFICATE_RADIUS` (Farkas' lemma)."""
    terms = jnp.abs(evaluation.constraints.rmatvec(y)) + jnp.abs(evaluation.model.gradient)
    max_change = _CERTIFICATE_RADIUS * dot(terms, evaluation.variable_scales)
    return dot(y, evaluation.constraints.values) > max_change


class InitialScales(NamedTuple):
    """The scales at x0. Relative tests can pass at a distant x only because x is large."""

    x: Array
    variable_scales: Array
    cost_scale: Array
    value: Array
    row_scales: Array

    @staticmethod
    def create(x: Array, evaluation: ScaledEvaluation) -> "InitialScales":
        model, _, variable_scales, row_scales, cost_scale, _ = evaluation
        return InitialScales(x, variable_scales, cost_scale, model.value, row_scales)

    def is_violation_masked(self, x: Array, evaluation: ScaledEvaluation, tol: Array) -> Array:
        """Whether x has grown without reducing the objective, and a constraint is violated."""
        constraints = evaluation.constraints
        scales = jnp.maximum(self.row_scales, constraints.absolute.matvec(self.variable_scales))
        violations = constraints.compute_violations(constraints.values)
        has_grown = max_norm(x / self.variable_scales) > _DIVERGENCE_DISTANCE**0.5
        is_violated = jnp.any(violations > tol**0.5 * scales)
        return has_grown & (evaluation.model.value >= self.value) & is_violated

    def is_gradient_masked(self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation) -> Array:
        """Whether x has grown along a descent direction, and the gradient is still large."""
        terms = evaluation.constraints.absolute.rmatvec(jnp.abs(iterate.y))
        terms += jnp.abs(evaluation.model.gradient) + self.cost_scale / self.variable_scales
        gradient = evaluation.compute_lagrangian_gradient(iterate.y)
        has_grown = max_norm(iterate.x / self.variable_scales) > _DIVERGENCE_DISTANCE
        is_steep = jnp.any(jnp.abs(gradient) > _MIN_RELATIVE_CHANGE * terms)
        return has_grown & (evaluation.model.value < self.value) & is_steep


def is_unbounded_direction(x: Array, evaluation: ScaledEvaluation, initial_scales: Array) -> Array:
    """Whether a quadratic objective falls without bound along x, and no constraint limits that."""
    model, constraints, eps = evaluation.model, evaluation.constraints, get_epsilon(x)
    distance, curvature = max_norm(x / initial_scales), 2 * (dot(model.gradient, x) - model.value)
    rounding_error = 64 * eps * dot(jnp.abs(x), abs(model.hessian) @ jnp.abs(x))
    is_falling = (model.value < 0) & (curvature <= rounding_error - eps**0.5 * model.value)
    tolerances = eps**0.55 * distance * constraints.absolute.matvec(initial_scales)
    is_feasible = jnp.all(constraints.compute_violations(constraints.matvec(x)) <= tolerances)
    return is_falling & is_feasible & (distance > eps**-0.45)
