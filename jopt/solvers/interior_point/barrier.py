"""The central path of a nonlinear program: a line search on the barrier function f − μ Σ log s.

It follows Wächter and Biegler (2006), with a funnel on the violation in place of their filter
(Kiessling, Leyffer and Vanaret, 2025). An indefinite matrix or a failed line search increases a
shift of the Hessian. All constants are relative to the scales of `ScaledEvaluation`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jopt.linalg.numerics import (
    all_finite,
    cond_if_any,
    diagonal,
    dot,
    get_epsilon,
    max_norm,
    replace_nonpositive,
    select_tree,
)
from jopt.problems.constrained import Constrained, LocalModel
from jopt.solvers.cost_change import ARMIJO_C1
from jopt.solvers.interior_point.evaluation import (
    PrimalDualIterate,
    ScaledEvaluation,
    estimate_variable_scales,
)
from jopt.solvers.interior_point.kkt_system import ConstraintBlock
from jopt.solvers.interior_point.newton import AffineScalingStep, NewtonStep

# μ_0 of Wächter and Biegler.
_INITIAL_BARRIER = 0.1
# The distance of the initial point from a bound.
_BOUND_PUSH = 0.1
# κ_ε and κ_μ of Wächter and Biegler: μ falls by this factor once the residual is below κ_ε μ.
_SUBPROBLEM_TOLERANCE, _BARRIER_REDUCTION = 10.0, 0.2
# Lower bounds on the next μ, as fractions of the residual and of the gap.
_RESIDUAL_FRACTION, _GAP_FRACTION = 0.01, 0.1
# The scale of a nonzero entry of x0 is at least this fraction of its estimate. Scales that change
# by a larger factor are outdated.
_MIN_SCALE_RATIO = 1e-3
# The limit on an entry's curvature over its scale, relative to the initial cost scale.
_MAX_COST_GROWTH = 100.0
# The funnel starts with this width, or at this multiple of a larger initial violation.
_INITIAL_FUNNEL_WIDTH, _FUNNEL_MARGIN = 3.0, 1.25
# Above this violation, a step may always reduce the violation instead of the barrier function.
_SWITCHING_VIOLATION = 1e-2
# A shift of 1 makes any Hessian diagonally dominant.
_INITIAL_SHIFT = 0.03
# κ_w⁺ and κ_w⁻ of Wächter and Biegler.
_SHIFT_INCREASE, _SHIFT_DECREASE = 8.0, 1 / 3
# A rejected step is recomputed with a larger shift, instead of halved, outside these limits.
_MAX_STEP_NORM, _MIN_STEP_LENGTH = 30.0, 1e-3
# A second-order correction is tried if this much of it can be taken, and it has a smaller norm.
_MIN_CORRECTION_LENGTH, _MAX_CORRECTION_NORM = 0.5, 0.3
# A polish starts when the affine step and the violation are below this.
_POLISH_THRESHOLD = 0.1


class BarrierPath(NamedTuple):
    initial_scales: Array  # of x; NaN until the initial point is evaluated
    initial_cost_scale: Array
    has_outdated_scales: Array
    is_starting: Array  # whether `base` still needs slacks and multipliers
    start_factor: Array  # of the initial μ and slacks
    base: PrimalDualIterate
    direction: PrimalDualIterate
    correction: PrimalDualIterate  # of the trial point, for the curvature of the constraints
    is_corrected: Array
    length: Array  # zero to evaluate `base` again
    dual_length: Array
    barrier: Array  # μ
    shift: Array
    violation_weights: Array
    violation: Array  # at `base`, as are the next three
    merit: Array
    directional_derivative: Array
    constraint_term: Array  # yᵀ(c + s), with the multipliers of the full step
    switching_length: Array  # a longer step must reduce the merit, not only the violation
    funnel_width: Array

    @staticmethod
    def create(x: Array, y: Array) -> "BarrierPath":
        """Only the shape of `y` is used."""
        zero, zeros = jnp.zeros_like(x[0]), jnp.zeros_like(y)
        return BarrierPath(
            initial_scales=x * jnp.nan,
            initial_cost_scale=zero + jnp.inf,
            has_outdated_scales=zero > 0,
            is_starting=zero == 0,
            start_factor=zero + 1,
            base=PrimalDualIterate(x, zeros, zeros),
            direction=PrimalDualIterate(x * 0, zeros, zeros),
            correction=PrimalDualIterate(x * 0, zeros, zeros),
            is_corrected=zero > 0,
            length=zero,
            dual_length=zero,
            barrier=zero,
            shift=zero,
            violation_weights=zeros,
            violation=zero,
            merit=zero,
            directional_derivative=zero,
            constraint_term=zero,
            switching_length=zero,
            funnel_width=zero + _INITIAL_FUNNEL_WIDTH,
        )

    def restart(self, problem: Constrained, x: Array, is_local: ArrayLike) -> "BarrierPath":
        """From x, moved inside its bounds. With `is_local`, the path stays much closer to x."""
        factor = jnp.where(is_local, get_epsilon(x) ** 0.5, jnp.ones_like(self.start_factor))
        scales = jnp.where(self.has_outdated_scales, jnp.nan, self.initial_scales)
        if (box := problem.box) is not None:
            size = jnp.minimum(jnp.fmax(jnp.abs(x), scales), box.upper - box.lower)
            margin = factor * _BOUND_PUSH * size
            x = jnp.clip(x, box.lower + margin, box.upper - margin)
        path = BarrierPath.create(x, self.base.y)
        return path._replace(initial_scales=scales, start_factor=factor)

    def compute_trial_iterate(self, problem: Constrained) -> PrimalDualIterate:
        iterate = self.base.add_step(self.direction, self.length, self.dual_length)
        corrected = iterate.add_step(self.correction, length=1, dual_length=0)
        iterate = select_tree(self.is_corrected, corrected, iterate)
        return iterate._replace(x=problem.project(iterate.x))

    def update_scaling(
        self, problem: Constrained, x: Array, model: LocalModel, constraints: ConstraintBlock
    ) -> tuple["BarrierPath", Array]:
        """The path, and the current scales of x. The model gives those of zero entries."""
        estimate = estimate_variable_scales(x, model, constraints)[0]
        estimate = jnp.where(all_finite(estimate), estimate, replace_nonpositive(jnp.abs(x), 1))
        # A small entry of a user's x0 indicates its scale. One of a warm start does not.
        is_informative = (x != 0) & ~problem.is_warm_start
        new = jnp.maximum(jnp.abs(x), estimate * jnp.where(is_informative, _MIN_SCALE_RATIO, 1))
        scales = jnp.where(jnp.isnan(self.initial_scales), new, self.initial_scales)
        ratio = max_norm(new) / max_norm(scales)
        # An entry with no curvature at x0 gets a large scale, which later curvature must limit.
        max_scales = jnp.sqrt(
            _MAX_COST_GROWTH * self.initial_cost_scale / jnp.abs(diagonal(model.hessian))
        )
        is_outdated = (ratio < _MIN_SCALE_RATIO) | (ratio > 1 / _MIN_SCALE_RATIO)
        path = self._replace(initial_scales=scales, has_outdated_scales=is_outdated)
        return path, jnp.maximum(jnp.abs(x), jnp.fmin(scales, max_scales))

    def reset_slacks(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation
    ) -> PrimalDualIterate:
        """Set the initial slacks and multipliers, or later increase each slack to −c."""
        constraints = evaluation.constraints
        distances, is_equality = -constraints.values, constraints.is_equality
        initial = distances.clip(self.start_factor * evaluation.row_scales)
        initial = jnp.where(constraints.is_bound & (distances > 0), distances, initial)
        s = jnp.where(self.is_starting, initial, jnp.maximum(iterate.s, distances))
        centered = jnp.where(is_equality, 0, self._compute_initial_barrier(evaluation) / s)
        y = jnp.where(self.is_starting, centered, iterate.y)
        return PrimalDualIterate(iterate.x, y, jnp.where(is_equality, 0, s))

    def _compute_initial_barrier(self, evaluation: ScaledEvaluation) -> Array:
        return self.start_factor * _INITIAL_BARRIER * evaluation.cost_scale

    def _compute_violation_and_merit(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation
    ) -> tuple[Array, Array]:
        logarithms = jnp.log(jnp.where(evaluation.constraints.is_equality, 1, iterate.s))
        violation = dot(self.violation_weights, jnp.abs(evaluation.constraints.values + iterate.s))
        return violation, evaluation.model.value - self.barrier * jnp.sum(logarithms)

    def is_acceptable(self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation) -> Array:
        violation, merit = self._compute_violation_and_merit(iterate, evaluation)
        change = ARMIJO_C1 * self.length * self.directional_derivative.clip(max=0)
        reduces_merit = merit <= self.merit + change + 16 * get_epsilon(merit) * jnp.abs(self.merit)
        # On a curved constraint a good step can raise the merit (the Maratos effect), but it lowers
        # the Lagrangian.
        term = dot(self.base.y + self.direction.y, evaluation.constraints.values + iterate.s)
        reduces_lagrangian = merit + term - self.constraint_term <= self.merit + change
        reduces_merit |= reduces_lagrangian & (self.length > self.switching_length)
        reduces_violation = violation <= (1 - ARMIJO_C1 * self.length) * self.violation
        is_better = reduces_merit | reduces_violation & (self.length <= self.switching_length)
        return is_better & (violation <= self.funnel_width) | (self.length == 0)

    @property
    def dual_regularization(self) -> float:
        return get_epsilon(self.shift) ** 0.55

    def update_barrier_parameter(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation, affine: AffineScalingStep
    ) -> tuple[Array, Array]:
        residual = jnp.maximum(*evaluation.compute_residuals(iterate)) * evaluation.cost_scale
        is_subproblem_solved = residual < _SUBPROBLEM_TOLERANCE * self.barrier
        monotone = jnp.where(is_subproblem_solved, _BARRIER_REDUCTION * self.barrier, jnp.inf)
        barrier = jnp.fmin(affine.target_gap, monotone)
        barrier = jnp.maximum(barrier, _RESIDUAL_FRACTION * residual + _GAP_FRACTION * affine.gap)
        barrier = jnp.minimum(barrier, self.barrier)
        barrier = jnp.where(self.is_starting, self._compute_initial_barrier(evaluation), barrier)
        return barrier, barrier

    def advance(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation, newton: NewtonStep
    ) -> "BarrierPath":
        """Start the line search from an accepted iterate."""
        barrier, is_definite, has_moved = newton.barrier, newton.is_definite, self.length > 0
        weights = jnp.where(self.is_starting, 1 / evaluation.row_scales, self.violation_weights)
        path = self._replace(violation_weights=weights, barrier=barrier)
        violation, merit = path._compute_violation_and_merit(iterate, evaluation)
        zeros = PrimalDualIterate(*map(jnp.zeros_like, iterate))
        direction = select_tree(is_definite, newton.direction, zeros)
        fraction = evaluation.compute_fraction_to_boundary(barrier)
        length, dual_length = evaluation.compute_max_step_lengths(iterate, direction, fraction)
        derivative = dot(evaluation.model.gradient, direction.x)
        derivative -= barrier * jnp.sum(direction.s / replace_nonpositive(iterate.s, 1))
        can_switch = (derivative < 0) & (violation < _SWITCHING_VIOLATION)
        switching_length = evaluation.cost_scale * violation**2 / -derivative

        was_feasibility_step = has_moved & (self.length <= self.switching_length)
        width = self.funnel_width
        width = jnp.where(was_feasibility_step, (width + violation) / 2, width)
        min_width = violation * jnp.where(self.is_starting, _FUNNEL_MARGIN, 1)
        decreased_shift = self.shift * jnp.where(has_moved, _SHIFT_DECREASE, 1)
        has_shift = self.shift > get_epsilon(barrier) ** 0.5
        increased_shift = jnp.where(has_shift, _SHIFT_INCREASE * self.shift, _INITIAL_SHIFT)
        return path._replace(
            initial_cost_scale=jnp.where(
                self.is_starting, evaluation.cost_scale, self.initial_cost_scale
            ),
            is_starting=jnp.zeros_like(is_definite),
            base=iterate,
            direction=direction,
            is_corrected=jnp.zeros_like(is_definite),
            length=length * is_definite,
            dual_length=dual_length,
            shift=jnp.where(is_definite, decreased_shift, increased_shift),
            violation=violation,
            merit=merit,
            directional_derivative=derivative,
            constraint_term=dot(iterate.y + direction.y, evaluation.constraints.values + iterate.s),
            switching_length=jnp.where(can_switch, switching_length, jnp.inf),
            funnel_width=jnp.maximum(width, min_width),
        )

    def retry_step(
        self,
        iterate: PrimalDualIterate,
        evaluation: ScaledEvaluation,
        newton: NewtonStep,
        is_rejected: Array,
    ) -> "BarrierPath":
        """Continue the line search from a rejected iterate: correct it, or else backtrack.

        The second-order correction returns to a curved constraint, with the matrix at `iterate`.
        """
        violation = self._compute_violation_and_merit(iterate, evaluation)[0]
        # The correction leaves the violation that the linear model predicts.
        fraction = 1 - (1 - self.length) * self.violation / violation
        is_tried = is_rejected & ~self.is_corrected & newton.is_definite
        is_tried &= (violation > self.violation) & (fraction > _MIN_CORRECTION_LENGTH)

        def correct(_: Any) -> tuple[PrimalDualIterate, Array]:
            dx, dy, _ = newton.system.solve(
                iterate.x * 0, evaluation.constraints.values + iterate.s
            )
            step = PrimalDualIterate(dx, dy, -newton.system.slack_dual_ratio * dy)
            to_boundary = evaluation.compute_fraction_to_boundary(self.barrier)
            length = jnp.minimum(
                evaluation.compute_max_step_lengths(iterate, step, to_boundary)[0], fraction
            )
            is_short = max_norm(dx / evaluation.variable_scales) < _MAX_CORRECTION_NORM
            is_used = is_tried & is_short & (length > _MIN_CORRECTION_LENGTH)
            return PrimalDualIterate(*(length * part for part in step)), is_used

        correction, is_corrected = cond_if_any(is_tried, correct, (self.correction, is_tried))
        path = select_tree(is_corrected, self, self.backtrack_step())
        return path._replace(correction=correction, is_corrected=is_corrected)

    def backtrack_step(self) -> "BarrierPath":
        norm = max_norm(self.direction.x / jnp.maximum(jnp.abs(self.base.x), self.initial_scales))
        has_failed = (self.length * norm > _MAX_STEP_NORM) | (self.length < _MIN_STEP_LENGTH)
        increased_shift = jnp.maximum(_SHIFT_INCREASE * self.shift, _INITIAL_SHIFT)
        return self._replace(
            length=jnp.where(has_failed, 0, self.length / 2),
            dual_length=jnp.where(has_failed, 0, jnp.minimum(self.dual_length, self.length / 2)),
            shift=jnp.where(has_failed, increased_shift, self.shift),
        )

    def should_polish(
        self, iterate: PrimalDualIterate, evaluation: ScaledEvaluation, affine: AffineScalingStep
    ) -> Array:
        norm = max_norm(affine.direction.x / evaluation.variable_scales)
        return jnp.maximum(norm, evaluation.compute_residuals(iterate)[0]) < _POLISH_THRESHOLD
