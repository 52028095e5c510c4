"""The central path of a convex quadratic program: Mehrotra's (1992) predictor-corrector method.

Every step is accepted, and x may be outside its bounds until it is polished.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import get_epsilon, max_norm, select_tree
from jopt.problems.quadratic_program import QuadraticProgram
from jopt.solvers.interior_point.evaluation import (
    PrimalDualIterate,
    ScaledEvaluation,
    estimate_variable_scales,
)
from jopt.solvers.interior_point.kkt_system import ConstraintBlock
from jopt.solvers.interior_point.newton import AffineScalingStep, NewtonStep

# The scale of an entry is at least these fractions of the largest entry and of its initial scale.
_MIN_SCALE_RATIO, _MIN_SCALE = 1e-3, 1e-8
# The initial slacks are at least this fraction of their mean.
_MIN_SLACK_OFFSET = 0.1
# A polish starts when the residuals are small, and the affine step is mostly feasible.
_POLISH_THRESHOLD, _POLISH_STEP_LENGTH = 1e-2, 0.6
# δ increases when the dual residual exceeds the other residuals by this ratio.
_DUAL_RESIDUAL_RATIO = 100.0
_REGULARIZATION_INCREASE, _REGULARIZATION_DECREASE = 30.0, 0.1
_MAX_DUAL_REGULARIZATION = 1e-4
_SHIFT_INCREASE, _SHIFT_DECREASE = 100.0, 0.25


class MehrotraPath(NamedTuple):
    initial_scales: Array  # of x
    is_starting: Array  # whether `trial` still needs slacks and multipliers
    trial: PrimalDualIterate
    length: Array  # of the step to `trial`
    shift: Array
    dual_regularization: Array

    @staticmethod
    def create(problem: QuadraticProgram, x: Array, y: Array) -> "MehrotraPath":
        """Only the shape of `y` is used."""
        model, zero = problem.evaluate_model(x, y), jnp.zeros_like(x[0])
        scales = estimate_variable_scales(x, model, ConstraintBlock.create(problem, x, model))[1]
        trial = PrimalDualIterate(x, jnp.zeros_like(y), jnp.zeros_like(y))
        return MehrotraPath(scales, zero == 0, trial, zero, zero, zero + get_epsilon(x) ** 0.6)

    def restart(self, x: Array) -> "MehrotraPath":
        zeros, zero = jnp.zeros_like(self.trial.y), jnp.zeros_like(self.length)
        trial = PrimalDualIterate(x, zeros, zeros)
        return self._replace(is_starting=zero == 0, trial=trial, length=zero)

    def compute_variable_scales(self, x: Array) -> Array:
        factor = jnp.maximum(_MIN_SCALE_RATIO * max_norm(x / self.initial_scales), _MIN_SCALE)
        return jnp.maximum(jnp.abs(x), jnp.where(self.is_starting, 1, factor) * self.initial_scales)

    def initialize_slacks(self, evaluation: ScaledEvaluation) -> PrimalDualIterate:
        """`trial`, at the start with each slack and multiplier equal to its scale."""
        scales = evaluation.multiplier_scales, evaluation.row_scales
        y, s = (jnp.where(evaluation.constraints.is_equality, 0, scale) for scale in scales)
        return select_tree(self.is_starting, PrimalDualIterate(self.trial.x, y, s), self.trial)

    def update_barrier_parameter(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation, affine: AffineScalingStep
    ) -> tuple[Array, Array]:
        corrected = affine.target_gap - affine.direction.s * affine.direction.y
        return affine.target_gap, jnp.where(self.is_starting, 0, corrected)

    def advance(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation, newton: NewtonStep
    ) -> "MehrotraPath":
        fraction = evaluation.compute_fraction_to_boundary(newton.barrier)
        lengths = evaluation.compute_max_step_lengths(iterate, newton.direction, fraction)
        primal, dual = evaluation.compute_residuals(iterate)
        gap, eps = newton.affine.gap / evaluation.cost_scale, get_epsilon(fraction)
        # Unequal lengths add a multiple of P dx to the dual residual. A large one causes cycling.
        change = (lengths[0] - lengths[1]) * (evaluation.model.hessian @ newton.direction.x)
        change = max_norm(change * evaluation.variable_scales) / evaluation.cost_scale
        is_change_small = change <= primal + dual + gap
        used_lengths = jnp.where(is_change_small, jnp.stack(lengths), jnp.minimum(*lengths))
        length, dual_length = jnp.where(self.is_starting, 1, used_lengths)
        trial = iterate.add_step(newton.direction, length, dual_length)
        trial = select_tree(self.is_starting, _shift_to_interior(trial, evaluation), trial)

        # A small δ loses small gradient entries in the factorization's rounding errors, and a large
        # δ leaves the constraints violated. So δ moves in favor of the larger residual.
        factor = jnp.where(primal > dual, _REGULARIZATION_DECREASE, 1)
        is_dual_dominant = dual > _DUAL_RESIDUAL_RATIO * (primal + gap)
        factor = jnp.where(is_dual_dominant, _REGULARIZATION_INCREASE, factor)
        delta, max_delta = self.dual_regularization, max(_MAX_DUAL_REGULARIZATION, eps**0.3)
        increased_shift = jnp.maximum(_SHIFT_INCREASE * self.shift, eps**0.75)
        return self._replace(
            is_starting=self.is_starting & ~newton.is_definite,
            trial=select_tree(newton.is_definite, trial, iterate),
            length=length * newton.is_definite,
            shift=jnp.where(newton.is_definite, _SHIFT_DECREASE * self.shift, increased_shift),
            dual_regularization=jnp.clip(delta * factor, eps**0.6, max_delta),
        )

    def should_polish(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation, affine: AffineScalingStep
    ) -> Array:
        is_near = jnp.maximum(*evaluation.compute_residuals(iterate)) < _POLISH_THRESHOLD
        is_gap_negligible = affine.gap < get_epsilon(affine.gap) * evaluation.cost_scale
        is_ready = is_near & (affine.length > _POLISH_STEP_LENGTH) | is_gap_negligible
        return is_ready & ~self.is_starting


def _shift_to_interior(
    iterate: PrimalDualIterate, evaluation: ScaledEvaluation
) -> PrimalDualIterate:
    """The end of a full affine step, with its slacks and multipliers moved well above zero."""
    average, is_equality = evaluation.average_over_inequalities, evaluation.constraints.is_equality
    s, y = iterate.s / evaluation.row_scales, iterate.y / evaluation.multiplier_scales
    offset = jnp.maximum(average(-s.clip(max=0)), _MIN_SLACK_OFFSET * average(jnp.abs(s)))
    s = (jnp.abs(s) + offset + get_epsilon(s)) * evaluation.row_scales
    y = (jnp.abs(y) + average(jnp.abs(y)) + get_epsilon(y)) * evaluation.multiplier_scales
    return PrimalDualIterate(
        iterate.x, jnp.where(is_equality, iterate.y, y), jnp.where(is_equality, 0, s)
    )
