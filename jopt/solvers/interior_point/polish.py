"""Newton's method on an estimate of the active set, which ends an interior-point solve.

It makes complementarity exact, so that multipliers and derivatives are accurate. After each step,
rows with a negative multiplier leave the set and violated rows join it (Hintermüller, Ito and
Kunisch, 2002). It has no globalization: it is aborted when the residual stops falling.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jopt.linalg.numerics import get_epsilon, max_norm, select_tree
from jopt.problems.constrained import Constrained
from jopt.solvers.interior_point.evaluation import PrimalDualIterate, ScaledEvaluation
from jopt.solvers.interior_point.kkt_system import ConstraintBlock, KKTSolution

# The next polish starts when the gap has fallen by this factor.
POLISH_GAP_REDUCTION = 0.1
# A step fails unless it multiplies the smallest residual by less than `_MIN_REDUCTION`.
_MAX_FAILURES, _MIN_REDUCTION = 3, 0.8
# Within this many rounding errors, a row is not violated and its multiplier is not negative.
_SIGN_MARGIN = 16
# δ grows, up to its maximum, until the smallest pivot is `_MIN_PIVOT` rounding errors.
_MAX_DUAL_REGULARIZATION, _MIN_PIVOT = 1e-2, 1e3
# δ shrinks by the first factor. A larger increase than the second resets the failure count.
_REGULARIZATION_DECREASE, _RETRY_INCREASE = 0.1, 100
_MAX_SHIFT = 1e-4
# Newton's steps toward a zero of multiplicity k shrink by 1 − 1/k. This range covers k from 2 to 9.
_MIN_RATE, _MAX_RATE, _RATE_TOLERANCE = 0.4, 0.9, 0.05
_OVERSHOOT = 1.2


class Polish(NamedTuple):
    x: Array
    y: Array
    active_mask: Array
    dual_regularization: Array  # the relative δ of the linear system
    residual: Array
    min_residual: Array
    is_dual_dominant: Array  # whether the gradient's part of the residual is the larger
    failure_count: Array
    step_norms: Array  # of the last two steps
    is_extrapolated: Array  # whether the last step was
    is_shifted: Array

    @staticmethod
    def create(x: Array, y: Array, active_mask: Array) -> "Polish":
        zero = jnp.zeros_like(x[0])
        delta, inf, norms = zero + get_epsilon(x) ** 0.5, zero + jnp.inf, jnp.stack([zero] * 2)
        false = zero > 0
        return Polish(x, y, active_mask, delta, inf, inf, false, zero, norms, false, false)

    @staticmethod
    def from_initial_point(problem: Constrained, z0: Array) -> "Polish":
        x, y = problem.split(z0)
        y = jnp.append(y, jnp.zeros(0 if problem.box is None else 2 * x.size, x.dtype))
        return Polish.create(x, y, y > 0)

    @staticmethod
    def from_affine_step(
        iterate: PrimalDualIterate, constraints: ConstraintBlock, affine: KKTSolution
    ) -> "Polish":
        """A row is active if the affine step keeps most of its multiplier (Tapia's indicator)."""
        mask = constraints.is_equality | (affine.dy > -iterate.y / 2)
        return Polish.create(iterate.x, iterate.y, mask)

    @property
    def iterate(self) -> PrimalDualIterate:
        return PrimalDualIterate(self.x, self.y, jnp.zeros_like(self.y))

    def _estimate_initial_set(
        self, problem: Constrained, evaluation: ScaledEvaluation
    ) -> tuple[Array, Array]:
        """The multipliers and the active mask at the initial point."""
        constraints, y = evaluation.constraints, self.y
        if (box := problem.box) is not None:
            gradient = evaluation.compute_lagrangian_gradient(y)
            lower, upper = box.compute_multipliers(self.x, gradient)
            bound_multipliers = lower - box.is_fixed * upper, ~box.is_fixed * upper
            y = jnp.concatenate([constraints.split(y)[0], *bound_multipliers])
        mask = constraints.is_equality | (y > 0)
        is_on_row = constraints.values > -(get_epsilon(y) ** 0.5) * evaluation.row_scales
        return y, mask | is_on_row & ~constraints.is_bound & ~problem.is_warm_start

    def record_residual(
        self, problem: Constrained, evaluation: ScaledEvaluation, is_initial: Array
    ) -> "Polish":
        """Activate the violated rows, and measure the KKT residual."""
        values = evaluation.constraints.values / evaluation.row_scales
        initial = self._estimate_initial_set(problem, evaluation)
        y, mask = select_tree(is_initial, initial, (self.y, self.active_mask))
        mask = mask | (values > _SIGN_MARGIN * get_epsilon(values))
        gradient = evaluation.compute_lagrangian_gradient(y)
        gradient = gradient * evaluation.variable_scales / evaluation.cost_scale
        residual = max_norm(jnp.concatenate([gradient, jnp.where(mask, values, 0)]))
        return self._replace(
            y=y,
            active_mask=mask,
            residual=residual,
            is_dual_dominant=max_norm(gradient) >= residual,
            min_residual=jnp.fmin(residual, self.min_residual),
            failure_count=self.failure_count + ~(residual < _MIN_REDUCTION * self.min_residual),
        )

    @property
    def is_near_solution(self) -> Array:
        return self.residual < get_epsilon(self.x) ** 0.5

    @property
    def should_abort(self) -> Array:
        return self.failure_count >= _MAX_FAILURES

    @property
    def shift(self) -> Array:
        return jnp.where(self.is_shifted, self.residual.clip(max=_MAX_SHIFT), 0)

    def releases_row(self, next_polish: "Polish") -> Array:
        """Whether a row leaves the active set, so that the next step can be much longer."""
        return jnp.any(self.active_mask & ~next_polish.active_mask)

    def enable_shift(self) -> "Polish":
        """The same point again, with the Hessian shifted by the residual.

        That keeps quadratic convergence where minima are not isolated (Li et al., 2004).
        """
        return self._replace(
            is_shifted=jnp.ones_like(self.is_shifted), min_residual=self.min_residual + jnp.inf
        )

    def update_regularization(self, pivot: Array, step_norm: Array) -> "Polish":
        """Adjust δ so that the factorization's rounding errors are below the weakest curvature."""
        eps = get_epsilon(pivot)
        # A pivot can overestimate that curvature, but a long step for a small residual shows it.
        observed_pivot = self.dual_regularization * self.residual / step_norm
        is_observed = self.is_near_solution & self.is_dual_dominant
        pivot = jnp.where(is_observed, jnp.fmin(pivot, observed_pivot), pivot)
        # With nearly dependent rows, a violation decreases only as fast as a small δ allows.
        min_factor = jnp.where(self.is_near_solution & ~is_observed, _REGULARIZATION_DECREASE, 1)
        delta = self.dual_regularization * jnp.fmax(min_factor, _MIN_PIVOT * eps / pivot)
        delta = jnp.clip(delta, eps**0.6, _MAX_DUAL_REGULARIZATION)
        # The steps with the smaller δ could not have reduced the residual.
        is_retried = is_observed & (delta > _RETRY_INCREASE * self.dual_regularization)
        failure_count = jnp.where(is_retried, 0, self.failure_count)
        return self._replace(dual_regularization=delta, failure_count=failure_count)

    def extrapolate_step(self, step: KKTSolution, norm: Array) -> tuple["Polish", KKTSolution]:
        """Where the curvature vanishes, steps form a geometric series: go to its limit.

        The step overshoots the limit, so that an inflection point shows its negative curvature.
        """
        norms = jnp.append(self.step_norms, norm)
        previous_rate, rate = norms[1:] / norms[:-1]
        is_geometric = jnp.abs(rate - previous_rate) < _RATE_TOLERANCE
        is_geometric &= (rate > _MIN_RATE) & (rate < _MAX_RATE)
        polish = self._replace(
            step_norms=jnp.where(is_geometric, 0, norms[1:]),
            min_residual=jnp.where(is_geometric, jnp.inf, self.min_residual),
            is_extrapolated=is_geometric,
        )
        factor = jnp.where(is_geometric, _OVERSHOOT / (1 - rate), 1)
        return polish, KKTSolution(*(factor * part for part in step))

    def apply_step(
        self, problem: Constrained, evaluation: ScaledEvaluation, step: KKTSolution
    ) -> "Polish":
        constraints, x, y = evaluation.constraints, self.x + step.dx, self.y + step.dy
        x_scales, y_scales = evaluation.variable_scales, evaluation.multiplier_scales
        stays_active = y > -_SIGN_MARGIN * get_epsilon(y) * y_scales
        is_violated = constraints.values + step.constraint_change > 0
        mask = constraints.is_equality | jnp.where(self.active_mask, stays_active, is_violated)
        y = jnp.where(constraints.is_equality, y, jnp.where(self.active_mask & mask, y.clip(0), 0))

        # No relative test passes at an entry whose solution is zero until it is exactly zero, so
        # entries within the error of a tiny step are zeroed. If that keeps failing, they are not
        # zero for the rounded data, and verification must allow for them.
        norm = max_norm(jnp.concatenate([step.dx / x_scales, step.dy / y_scales]))
        is_zeroing = (norm < get_epsilon(x) ** 0.4) & (self.failure_count < _MAX_FAILURES - 1)
        threshold = _SIGN_MARGIN * norm * is_zeroing
        x = jnp.where(jnp.abs(x) <= threshold * x_scales, 0, x)
        y = jnp.where(jnp.abs(y) <= threshold * y_scales, 0, y)
        if problem.box is not None:
            at_lower, at_upper = constraints.split(mask)[1]
            x = problem.project(jnp.where(at_lower, -jnp.inf, jnp.where(at_upper, jnp.inf, x)))
        return self._replace(x=x, y=y, active_mask=mask)
