"""Verification of a minimum, from the eigendecomposition of the Hessian."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jopt.driver.verification.result import (
    NewtonSteps,
    VerificationResult,
    compute_damped_steps,
    compute_null_space_correction,
    compute_probe_lengths,
    find_underflowed_entries,
    lacks_spectral_gap,
    linearize_instrumented,
)
from jopt.linalg.dense import mask_matrix
from jopt.linalg.numerics import (
    ROUNDING_MARGIN,
    all_finite,
    diagonal,
    dot,
    get_epsilon,
    get_underflow_threshold,
    max_norm,
    norm,
    replace_nonpositive,
    safe_relative_error,
    select_tree,
)
from jopt.problems import plateau
from jopt.problems.base import QuadraticModel
from jopt.problems.minimization import Minimization
from jopt.problems.tail import is_on_tail
from jopt.problems.termination import compute_error_scales, measure_newton_step
from jopt.tracing.rounding_error import bound_rounding_error, can_saturate, make_probe_vector

# The error of the null-space correction, in rounding errors of x.
_CORRECTION_ERROR = 64
_EIGENVALUE_ERROR_MARGIN = 30
# Entries cancel if their determined part is below this power of epsilon times their size.
_CANCELLATION_POWER = 0.125


class Spectrum(NamedTuple):
    """The eigendecomposition of a Hessian that is scaled to a unit diagonal."""

    eigenvalues: Array  # in ascending order
    basis: Array  # a row for each
    directions: Array  # the same rows in the units of x
    is_definite: Array

    @staticmethod
    def from_hessian(hessian: Array, scale: Array, is_free: Array) -> "Spectrum":
        scaled = mask_matrix(hessian / scale / scale[:, None], ~is_free)
        eigenvalues, basis = jnp.linalg.eigh(jnp.where(all_finite(scaled), scaled, 0))
        is_definite = eigenvalues[0] > get_epsilon(eigenvalues) ** 0.5
        return Spectrum(eigenvalues, basis.T, basis.T * (is_free / scale), is_definite)

    def has_plateau(self, saturation: Array, tol: Array) -> Array:
        # At a minimum, a negative eigenvalue shows the size of the error of the others.
        curvature = self.eigenvalues + _EIGENVALUE_ERROR_MARGIN * self.eigenvalues[0].clip(max=0)
        flat_mask = plateau.is_flat(curvature / self.eigenvalues[-1], tol)
        changes = jnp.tensordot(self.directions, saturation, 1)
        return plateau.changes_only_saturated(changes * flat_mask[:, None, None], changes)

    def create_probes(self, x: Array, max_abs_x: Array, cost_error: Array) -> tuple[Array, Array]:
        """A direction and its multiples: of negative curvature; else flat; else generic."""
        threshold, lowest = get_epsilon(x) ** 0.5, self.eigenvalues[0]
        is_used = (self.eigenvalues <= threshold) | self.is_definite
        combination = (is_used * make_probe_vector(x)) @ self.directions
        direction, curvature = select_tree(
            lowest < -threshold, (self.directions[0], lowest), (combination, jnp.abs(lowest))
        )
        return direction, compute_probe_lengths(
            direction, x, max_abs_x, curvature, cost_error, ~self.is_definite
        )


def _has_grown_and_canceled(x: Array, x0: Array, determined_rows: Array) -> Array:
    """Whether the largest entries of the scaled x have grown, and mostly in the null space."""
    size = max_norm(x)
    initial_size = max_norm(x0 * (jnp.abs(x) > size / 2))
    limit = get_epsilon(x) ** _CANCELLATION_POWER * size
    return jnp.maximum(max_norm(determined_rows @ x), initial_size) < limit


def verify_minimum(
    problem: Minimization, x: Array, x0: Array, max_abs_x: Array
) -> VerificationResult:
    function, epsilon = problem.function, get_epsilon(x)
    (cost, gradient), (_, hessian), (cost_errors, gradient_errors), saturation = (
        linearize_instrumented(function, problem.value_and_gradient, x)
    )
    if not function.is_transparent:
        cost, gradient, hessian = function.evaluate_with_hessian(problem.value, x)
    model = QuadraticModel(cost, gradient, hessian).restrict_to_free_variables(problem.box, x)
    _, gradient, hessian, active_mask = model
    is_free = jnp.ones_like(x, bool) if active_mask is None else ~active_mask
    cost_error = bound_rounding_error(cost_errors) + ROUNDING_MARGIN * epsilon * jnp.abs(cost)

    # Without curvature, an entry's scale is that at which its gradient would move it by its size.
    own_curvature = jnp.abs(diagonal(hessian))
    fallback = replace_nonpositive(jnp.abs(gradient) / replace_nonpositive(jnp.abs(x), 1), 1)
    scale = jnp.sqrt(replace_nonpositive(model.compute_curvature_scales(), fallback))
    eigenvalues, basis, directions, _ = spectrum = Spectrum.from_hessian(hessian, scale, is_free)
    top = replace_nonpositive(max_norm(eigenvalues), 1)
    curvature = jnp.maximum(jnp.abs(eigenvalues), epsilon * top)
    # Where the gradient is zero, the rounding of x still changes the cost.
    cost_resolution = top * (epsilon * norm(x * scale * is_free)) ** 2

    derivatives = directions @ gradient
    errors = bound_rounding_error(gradient_errors @ directions.T)
    errors += ROUNDING_MARGIN * epsilon * dot(jnp.abs(directions), jnp.abs(gradient))
    derivatives = jnp.where(jnp.abs(derivatives) <= errors, 0, derivatives)
    step = -(derivatives / curvature) @ directions
    x_scale, cost_scale = compute_error_scales(problem, x, model, False)
    cost_scale += cost_resolution / problem.tol
    # If H is indefinite, `step` depends on the scales, and Newton's own can be orthogonal to g.
    signed_step = -(derivatives / jnp.where(eigenvalues < 0, -curvature, curvature)) @ directions
    measure = partial(
        measure_newton_step, problem, gradient, x_scale=x_scale, cost_scale=cost_scale
    )
    optimality = jnp.max(jax.vmap(measure)(jnp.stack([step, signed_step])))

    direction, lengths = spectrum.create_probes(x, max_abs_x, cost_error)

    # A null direction in a graded spectrum is undecided, unless its entry has no curvature at all,
    # or terms of higher order enclose x.
    is_null = curvature <= ROUNDING_MARGIN * epsilon * top
    null_count = jnp.sum(is_null) - jnp.sum(is_free & (own_curvature == 0))
    far_step = lengths[-1] * direction
    increase = problem.value(problem.move(x, far_step)) - cost
    is_flat = increase <= epsilon**0.5 * top * norm(far_step * scale) ** 2 + cost_error
    is_undecided = (null_count > 0) & is_flat & (max_norm(gradient) > problem.atol)
    is_undecided &= lacks_spectral_gap(basis, is_null, curvature < epsilon**0.5 * top)
    has_no_effect = jnp.maximum(own_curvature, jnp.abs(gradient)) <= get_underflow_threshold(x)
    is_plateau = jnp.any(is_free & find_underflowed_entries(saturation) & has_no_effect)
    if can_saturate(function):
        is_plateau |= spectrum.has_plateau(saturation, problem.tol)
    tested_gradient = jnp.where(optimality <= problem.tol, gradient, 0)
    is_plateau |= is_on_tail(problem, x, tested_gradient, own_curvature, problem.value_and_gradient)
    is_plateau &= problem.excludes_plateaus(cost, cost_error)
    # Beside a pole, rounding error exceeds the gradient and every decrease that a probe could show.
    concavity = -diagonal(hessian) * (epsilon * x) ** 2
    is_pole = jnp.any(concavity > epsilon**0.5 * (jnp.abs(cost) + cost_error))
    is_rejected = is_undecided | is_plateau | is_pole | ~all_finite(gradient, hessian)
    # In a curved valley, cancellation hides the slope. Only a redundancy lets recovery undo it.
    has_canceled = _has_grown_and_canceled(
        x * scale * is_free, x0 * scale, basis * ~is_null[:, None]
    )
    # A minimum of higher order has an accurate cost, or one that is zero.
    has_canceled &= cost_error > problem.tol * jnp.abs(cost)
    has_canceled &= problem.tol * jnp.abs(cost) > cost_resolution
    is_rejected |= has_canceled

    # An inflection point shows a lower cost some way beyond the Newton step.
    multiples = jnp.asarray([1, 8, epsilon**-0.25], x.dtype)[:, None]
    steps = jnp.concatenate(
        [multiples * step, compute_damped_steps(curvature, derivatives) @ directions]
    )
    correction = compute_null_space_correction(x, x0, scale, basis, ~is_null, is_free, has_canceled)
    return VerificationResult(
        optimality=jnp.where(is_rejected, jnp.inf, optimality),
        cost=cost,
        cost_error=cost_error + cost_resolution,
        entry_errors=safe_relative_error(step, jnp.abs(x)),
        probe_direction=direction,
        probe_lengths=lengths,
        needs_probes=~spectrum.is_definite | function.program.has_branches | jnp.any(step != 0),
        newton=NewtonSteps(
            steps, -dot(gradient, step), correction, _CORRECTION_ERROR**2 * cost_resolution
        ),
        is_degenerate=is_plateau,
    )
