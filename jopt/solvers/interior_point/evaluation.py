"""A problem evaluated at an iterate, with the scales that make the method independent of units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jopt.linalg.numerics import dot, get_epsilon, max_norm, replace_nonpositive
from jopt.problems.constrained import LocalModel
from jopt.solvers.interior_point.kkt_system import ConstraintBlock

# τ_min of Wächter and Biegler (2006).
_MIN_FRACTION_TO_BOUNDARY = 0.99
# A cost is low below this fraction of the largest. The second number limits the ratio to that.
_LOW_COST, _MIN_RELATIVE_COST = 0.1, 1e-3


class PrimalDualIterate(NamedTuple):
    """x, the multipliers and the slacks, or a change of them. An equality's slack is zero."""

    x: Array
    y: Array
    s: Array

    def add_step(
        self, direction: "PrimalDualIterate", length: ArrayLike, dual_length: ArrayLike
    ) -> "PrimalDualIterate":
        x, y, s = direction
        return PrimalDualIterate(self.x + length * x, self.y + dual_length * y, self.s + length * s)


class ScaledEvaluation(NamedTuple):
    model: LocalModel
    constraints: ConstraintBlock
    variable_scales: Array  # the typical size of each entry of x
    row_scales: Array  # of each constraint
    cost_scale: Array  # of the objective's changes
    entry_costs: Array  # the same for each entry of x

    @staticmethod
    def create(
        model: LocalModel, constraints: ConstraintBlock, scales: Array, y: Array
    ) -> "ScaledEvaluation":
        row_scales = constraints.absolute.matvec(scales) + jnp.abs(constraints.values)
        objective_terms = jnp.abs(model.gradient) + abs(model.hessian) @ scales
        terms = jnp.maximum(objective_terms, constraints.absolute.rmatvec(jnp.abs(y)))
        row_scales, entry_costs = replace_nonpositive(row_scales, 1), scales * terms
        cost_scale = replace_nonpositive(max_norm(entry_costs), 1)
        return ScaledEvaluation(model, constraints, scales, row_scales, cost_scale, entry_costs)

    @property
    def multiplier_scales(self) -> Array:
        return self.cost_scale / self.row_scales

    def compute_relative_costs(self) -> tuple[Array, ...]:
        """The mean of `entry_costs` in each row, and `entry_costs`, relative to a low cost."""
        costs = self.entry_costs / (_LOW_COST * self.cost_scale)
        row_costs = self.constraints.absolute.matvec(self.variable_scales * costs) / self.row_scales
        return tuple(jnp.clip(part, _MIN_RELATIVE_COST, 1) for part in (row_costs, costs))

    def compute_lagrangian_gradient(self, y: Array) -> Array:
        return self.model.gradient + self.constraints.rmatvec(y)

    def compute_residuals(self, iterate: PrimalDualIterate) -> tuple[Array, Array]:
        """The relative errors of feasibility and of stationarity."""
        primal = max_norm((self.constraints.values + iterate.s) / self.row_scales)
        gradient = self.compute_lagrangian_gradient(iterate.y)
        return primal, max_norm(gradient * self.variable_scales) / self.cost_scale

    def average_over_inequalities(self, values: Array) -> Array:
        mask = (~self.constraints.is_equality).astype(values.dtype)
        return dot(mask, values) / replace_nonpositive(jnp.sum(mask), 1)

    def compute_fraction_to_boundary(self, barrier: Array) -> Array:
        """τ, which tends to 1 as μ = `barrier` falls, but leaves digits in the new s and y."""
        margin = barrier / self.cost_scale
        return 1 - jnp.clip(margin, get_epsilon(barrier) ** 0.25, 1 - _MIN_FRACTION_TO_BOUNDARY)

    def compute_max_step_lengths(
        self, iterate: PrimalDualIterate, direction: PrimalDualIterate, fraction: Array | float
    ) -> tuple[Array, Array]:
        """The primal and dual lengths, up to 1, that reduce no s or y by more than `fraction`."""

        def compute_length(v: Array, dv: Array) -> Array:
            decrease = jnp.where(self.constraints.is_equality, 0, -dv / v)
            return fraction / jnp.max(decrease, initial=0).clip(fraction)

        return compute_length(iterate.s, direction.s), compute_length(iterate.y, direction.y)


def estimate_variable_scales(
    x: Array, model: LocalModel, constraints: ConstraintBlock
) -> tuple[Array, Array]:
    """A low and a high estimate of the size of each unknown.

    Both are multiples of the model's equilibration. The factors come from x, the distances to the
    constraints, and the distance to the unconstrained minimum.
    """
    scales, values = model.equilibrate(), constraints.values
    distances = jnp.abs(values) / replace_nonpositive(constraints.absolute.matvec(scales), jnp.inf)
    required = jnp.max(jnp.where(constraints.is_equality | (values > 0), distances, 0), initial=0)
    required = jnp.maximum(required, max_norm(x / scales))
    curvature = max_norm(scales * (abs(model.hessian) @ scales))
    to_minimum = max_norm(model.gradient * scales) / replace_nonpositive(curvature, jnp.inf)
    nearest = jnp.min(replace_nonpositive(distances, jnp.inf), initial=jnp.inf)
    nearest = jnp.where(jnp.isfinite(nearest), nearest, 1 / max_norm(scales))
    low = replace_nonpositive(required, replace_nonpositive(to_minimum, nearest))
    high = jnp.minimum(replace_nonpositive(to_minimum, jnp.inf), jnp.max(distances, initial=0))
    return low * scales, jnp.maximum(low, high) * scales
