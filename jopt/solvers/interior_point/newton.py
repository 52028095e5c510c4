"""The Newton step on ∇L = 0, c + s = 0 and sy = μ: two solves with one factorization.

The affine-scaling step, for μ = 0, determines the next μ and predicts the active set. The second
solve centers and refines it. During a polish, the active rows are equalities and the others are
left out.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import all_finite, get_epsilon, max_norm, replace_nonpositive
from jopt.solvers.interior_point.evaluation import PrimalDualIterate, ScaledEvaluation
from jopt.solvers.interior_point.kkt_system import CondensedKKTSystem, KKTSolution
from jopt.solvers.interior_point.polish import Polish


class AffineScalingStep(NamedTuple):
    direction: PrimalDualIterate
    length: Array  # the largest that keeps s and y nonnegative
    gap: Array  # the mean of sy before the step
    target_gap: Array  # the next value for it, by Mehrotra's (1992) rule

    @staticmethod
    def create(
        evaluation: ScaledEvaluation, iterate: PrimalDualIterate, direction: PrimalDualIterate
    ) -> "AffineScalingStep":
        lengths = evaluation.compute_max_step_lengths(iterate, direction, 1)
        end = iterate.add_step(direction, *lengths)
        gap, end_gap = (evaluation.average_over_inequalities(p.s * p.y) for p in (iterate, end))
        target_gap = gap * (end_gap / replace_nonpositive(gap, 1)) ** 3
        return AffineScalingStep(direction, jnp.minimum(*lengths), gap, target_gap)


class CentralPath(Protocol):
    """What a Newton step reads from `BarrierPath` and `MehrotraPath`. Values are relative."""

    @property
    def initial_scales(self) -> Array: ...

    @property
    def shift(self) -> Array: ...

    @property
    def dual_regularization(self) -> Array | float: ...

    def update_barrier_parameter(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation, affine: AffineScalingStep
    ) -> tuple[Array, Array]:
        """The next μ, and the target of each product sy."""


class NewtonStep(NamedTuple):
    affine: AffineScalingStep
    affine_solution: KKTSolution
    solution: KKTSolution
    direction: PrimalDualIterate
    barrier: Array  # μ
    system: CondensedKKTSystem
    is_definite: Array
    scaled_norm: Array  # of dx

    @property
    def min_pivot(self) -> Array:
        return self.system.factorization.pivot


def compute_newton_step(
    path: CentralPath,
    polish: Polish,
    is_polishing: Array,
    iterate: PrimalDualIterate,
    evaluation: ScaledEvaluation,
) -> NewtonStep:
    model, constraints, variable_scales, row_scales, cost_scale, _ = evaluation
    eps, has_no_slack = get_epsilon(cost_scale), constraints.is_equality | is_polishing
    ratio = jnp.where(has_no_slack, 0, iterate.s / iterate.y)
    delta = jnp.maximum(path.dual_regularization, is_polishing * polish.dual_regularization)
    # A penalty's rounding errors and the shift must stay below the curvature of low-cost entries.
    row_costs, entry_costs = evaluation.compute_relative_costs()
    delta /= row_costs
    # Bounds cannot be dependent, so their δ only prevents a division by zero.
    delta = jnp.where(constraints.is_bound, eps**2, delta)
    delta = delta * row_scales / evaluation.multiplier_scales
    weights = jnp.where(is_polishing & ~polish.active_mask, 0, 1 / (ratio + delta))
    # The path's minimum shift limits a step along an unbounded direction, so that x keeps digits.
    min_shift = jnp.where(is_polishing, eps, eps**0.75) * entry_costs
    shift = jnp.where(is_polishing, polish.shift, path.shift) + min_shift
    # A scale that shrinks with its entry would make the shift keep that entry from reaching zero.
    scales = jnp.where(
        is_polishing, jnp.maximum(variable_scales, path.initial_scales), variable_scales
    )
    shift = shift * cost_scale / scales / scales
    system = CondensedKKTSystem.factorize(model.hessian, shift, constraints, ratio, weights)

    def compute_direction(solution: KKTSolution, target: Array | float) -> PrimalDualIterate:
        ds = jnp.where(has_no_slack, 0, target - iterate.s - ratio * solution.dy)
        return PrimalDualIterate(solution.dx, solution.dy, ds)

    gradient = evaluation.compute_lagrangian_gradient(iterate.y)
    affine_solution = system.solve(gradient, constraints.values)
    affine = AffineScalingStep.create(evaluation, iterate, compute_direction(affine_solution, 0))
    barrier, target_products = path.update_barrier_parameter(iterate, evaluation, affine)
    target_slacks = jnp.where(has_no_slack, 0, target_products / iterate.y)
    solution = system.refine(gradient, constraints.values + target_slacks, affine_solution)
    return NewtonStep(
        affine,
        affine_solution,
        solution,
        compute_direction(solution, target_slacks),
        barrier,
        system,
        is_definite=(system.factorization.pivot > 0) & all_finite(solution.dx, solution.dy),
        scaled_norm=max_norm(solution.dx / variable_scales),
    )
