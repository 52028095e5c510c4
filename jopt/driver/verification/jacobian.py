"""Verification of roots and of least squares, from the SVD of the Jacobian."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.driver.verification.hessian import Spectrum
from jopt.driver.verification.result import (
    NEW_LOW_RATIO,
    Identifiability,
    NewtonSteps,
    VerificationResult,
    compute_damped_steps,
    compute_null_space_correction,
    compute_probe_lengths,
    find_underflowed_entries,
    lacks_spectral_gap,
    linearize_instrumented,
)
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
)
from jopt.problems.base import Problem, QuadraticModel
from jopt.problems.least_squares import LeastSquares
from jopt.problems.root import Root
from jopt.problems.tail import find_long_entries, is_on_tail
from jopt.problems.termination import compute_error_scales, measure_newton_step
from jopt.tracing.rounding_error import bound_rounding_error, can_saturate, make_probe_vector

# In a graded spectrum, the error of a singular vector accounts for at most this fraction of the
# residuals.
_MAX_SUBSPACE_ERROR = 0.03
# A direction is undetermined if rounding error can hide a step of this size relative to x.
_MAX_HIDDEN_STEP = 0.1
_STEP_FRACTIONS = np.array([1, 0.3, 0.1, 0.03])


class _Decomposition(NamedTuple):
    is_free: Array
    residual_errors: Array
    column_norms: Array
    directions: Array  # the right singular vectors in the units of x, by descending singular value
    singular_values: Array
    exact_step: Array  # the Gauss-Newton step, including the components within rounding error
    newton: NewtonSteps  # without those; its expected decrease is that of ‖r‖²
    rank: Array
    explained_norm: Array  # of the part of r that `exact_step` removes


def _decompose(
    problem: Problem, x: Array, x0: Array, residuals: Array, columns: Array, samples: Array
) -> _Decomposition:
    epsilon, magnitudes = get_epsilon(x), jnp.abs(residuals)
    column_norms = norm(columns)
    scale = replace_nonpositive(column_norms, 1)
    if residuals.size < x.size:  # a common scale gives steps of minimum norm
        scale = jnp.full_like(scale, jnp.max(scale))
    is_free = jnp.ones_like(x, bool)
    if problem.box is not None:
        gradient = columns @ (residuals / replace_nonpositive(jnp.max(magnitudes), 1))
        is_free = ~problem.box.find_active_bounds(x, gradient)
    scaled = jnp.where(all_finite(column_norms), columns * (is_free / scale)[:, None], 0)
    right, singular, left = jnp.linalg.svd(scaled, full_matrices=False)
    directions = right.T * (is_free / scale)
    singular = jnp.maximum(singular, epsilon / 4 * replace_nonpositive(singular[0], 1))

    # Rounding errors in J rotate each left singular vector by about this angle.
    subspace_error = ROUNDING_MARGIN * epsilon * singular[0] / singular
    null_limit = 2 * residuals.size**0.25  # the SVD's own error grows slowly with the row count
    is_null = singular <= null_limit * epsilon * singular[0]
    is_weak = singular < epsilon ** (1 / 3) * singular[0]
    limit = jnp.where(jnp.any(is_weak & ~is_null), _MAX_SUBSPACE_ERROR, jnp.inf)
    # Without a gap, the vector of a null singular value is arbitrary and accounts for nothing.
    is_graded = lacks_spectral_gap(right.T, is_null, is_weak)
    is_graded &= jnp.arange(singular.size) < jnp.sum(is_free & (column_norms > 0))
    limit = jnp.where(is_null, jnp.where(is_graded, 0, jnp.inf), limit)
    errors = bound_rounding_error(samples @ left.T)
    errors += jnp.minimum(subspace_error, limit) * (jnp.abs(left) @ magnitudes)
    exact = left @ residuals
    projection = jnp.where(jnp.abs(exact) <= errors, 0, exact)
    undamped = -jnp.stack([exact, projection]) / singular
    damped = compute_damped_steps(singular**2, singular * projection)
    steps = jnp.concatenate([undamped, damped]) @ directions
    size = jnp.maximum(max_norm(x * column_norms), jnp.max(magnitudes))
    is_determined = ~is_null & (errors <= _MAX_HIDDEN_STEP * size * singular)
    is_kept = is_determined if isinstance(problem, LeastSquares) else ~is_null
    correction = compute_null_space_correction(x, x0, scale, right.T, is_kept, is_free)
    return _Decomposition(
        is_free=is_free,
        residual_errors=bound_rounding_error(samples) + ROUNDING_MARGIN * epsilon * magnitudes,
        column_norms=column_norms,
        directions=directions,
        singular_values=singular,
        exact_step=steps[0],
        explained_norm=norm(exact),
        newton=NewtonSteps(steps[1:], norm(projection), correction, jnp.zeros((), x.dtype)),
        rank=jnp.sum(is_determined),
    )


def verify_root(problem: Root, x: Array, x0: Array, max_abs_x: Array) -> VerificationResult:
    residuals, columns, samples, saturation = linearize_instrumented(
        problem.function, problem.value, x
    )
    is_saturated = find_underflowed_entries(saturation)
    if not problem.function.is_transparent:
        residuals, columns = problem.columns(x)
    # Many loops read these. Without the barrier, each would evaluate the function again.
    residuals, columns, samples = lax.optimization_barrier((residuals, columns, samples))
    svd = _decompose(problem, x, x0, residuals, columns, samples)
    term_sizes = problem.compute_term_sizes(x, columns) + svd.residual_errors / problem.tol
    optimality = problem.compute_optimality(residuals, term_sizes)
    is_plateau = problem.may_have_underflowed(columns) & jnp.any(is_saturated) & (problem.atol == 0)
    optimality = jnp.where(is_plateau, jnp.inf, optimality)
    cost, cost_error, newton = norm(residuals), norm(svd.residual_errors), svd.newton
    is_weak = svd.singular_values <= get_epsilon(x) ** 0.5
    direction = is_weak @ svd.directions
    return VerificationResult(
        optimality=optimality,
        cost=cost,
        cost_error=cost_error,
        entry_errors=safe_relative_error(newton.steps[0], jnp.abs(x)),
        probe_direction=direction,
        probe_lengths=compute_probe_lengths(direction, x, max_abs_x, cost, cost * 0, True),
        needs_probes=jnp.asarray(False),
        newton=newton._replace(
            expected_decrease=newton.expected_decrease
            * safe_relative_error(newton.expected_decrease, cost)
        ),
        is_finite=all_finite(svd.column_norms),
        is_degenerate=jnp.any(is_saturated & (svd.column_norms <= get_underflow_threshold(x))),
        is_rounding_error=(cost <= cost_error) & jnp.all(newton.null_space_correction == 0),
    )


def _differentiate_twice(problem: LeastSquares, x: Array) -> tuple[Any, ...]:
    """r, Jᵀ, samples of the error of r, the Hessian, the curvature of r, and the saturation.

    The curvature is a pseudo-random sum of the residuals' second derivatives in each unknown. It
    is None where it would need a second Hessian.
    """
    function = problem.function
    if not function.is_transparent:
        _, _, samples, saturation = linearize_instrumented(function, problem.evaluate_outputs, x)
        residuals, columns = function.evaluate_with_jacobian(problem.evaluate_outputs, x)
        hessian = function.evaluate_with_hessian(problem.value, x)[2]
        return residuals, columns, samples, hessian, None, saturation

    def evaluate(x: Array) -> Any:
        raw, vjp = jax.vjp(problem.compute_raw_residuals, x)
        residuals, loss_vjp = jax.vjp(problem.apply_loss, raw)
        # The second gradient has a constant entry for each unknown that enters linearly.
        return residuals, jax.vmap(vjp)(jnp.stack([*loss_vjp(residuals), make_probe_vector(raw)]))[
            0
        ]

    (residuals, _), (columns, hessians), (samples, _), saturation = linearize_instrumented(
        function, evaluate, x
    )
    return residuals, columns, samples, hessians[:, 0], diagonal(hessians[:, 1]), saturation


def verify_least_squares(
    problem: LeastSquares, x: Array, x0: Array, max_abs_x: Array
) -> VerificationResult:
    residuals, raw_columns, samples, hessian, curvature, saturation = lax.optimization_barrier(
        _differentiate_twice(problem, x)
    )
    columns = problem.remove_indeterminate_forms(raw_columns)
    svd = _decompose(problem, x, x0, residuals, columns, samples)
    is_free, errors, norms = svd.is_free, svd.residual_errors, svd.column_norms
    is_linear = jnp.zeros_like(is_free) if curvature is None else curvature == 0
    cost = dot(residuals, residuals) / 2
    cost_error = norm(residuals * errors) + dot(errors, errors) / 2

    # The test runs on r/unit, whose square is within the range of float32.
    unit = replace_nonpositive(max_norm(residuals), 1)
    model = QuadraticModel.from_residuals(residuals / unit, columns * (is_free / unit)[:, None])
    # Where the residuals are large, Gauss-Newton steps diverge and only Newton's measure the error.
    scale = replace_nonpositive(jnp.maximum(norms, jnp.sqrt(jnp.abs(diagonal(hessian)))), 1)
    spectrum = Spectrum.from_hessian(hessian, scale, is_free)
    derivatives = spectrum.directions @ model.gradient * unit * unit
    newton_step = -(derivatives / jnp.abs(spectrum.eigenvalues)) @ spectrum.directions
    x_scale, cost_scale = compute_error_scales(problem, x, model, True)
    cost_scale += jnp.sum((errors / unit) ** 2) / (2 * problem.tol)
    scaled_problem = replace(problem, atol=problem.atol / unit / unit)
    steps = jnp.stack([svd.newton.steps[0], newton_step])
    measures = jax.vmap(
        lambda step: measure_newton_step(
            scaled_problem,
            model.gradient,
            step,
            jnp.where(all_finite(x_scale), x_scale, abs(x)),
            cost_scale,
        )
    )(steps)
    uses_newton = spectrum.is_definite & (measures[1] < measures[0])
    optimality, step = (jnp.where(uses_newton, pair[1], pair[0]) for pair in (measures, steps))

    is_zero_column = is_free & (norms <= get_underflow_threshold(x))
    is_unknown = find_underflowed_entries(saturation) | ~jnp.isfinite(jnp.sum(raw_columns, axis=1))
    is_plateau = jnp.any(is_zero_column & is_unknown)
    has_passed = optimality <= problem.tol
    if curvature is None:
        gradient = jnp.where(has_passed, model.gradient * unit * unit, 0)
        is_flat = is_on_tail(problem, x, gradient, scale**2, problem.value_and_gradient)
    else:  # on a tail, a step that passes is still long for the curvature of the residuals
        sizes = jnp.fmax(jnp.abs(x), norms / jnp.abs(curvature))
        is_flat = has_passed & jnp.any(find_long_entries(step, sizes, problem.tol))
    if can_saturate(problem.function):
        is_flat |= spectrum.has_plateau(saturation, problem.tol)
    is_plateau |= is_flat & problem.excludes_plateaus(cost, cost_error)
    # A factor at a bound of zero cancels the columns of the unknowns that it multiplies.
    is_plateau &= ~jnp.any(~is_free & (x == 0))
    optimality = jnp.where(is_plateau | ~all_finite(norms), jnp.inf, optimality)
    is_exact = jnp.all(residuals == 0) & ~(is_plateau & jnp.all(is_zero_column))

    direction, lengths = spectrum.create_probes(x, max_abs_x, cost_error)
    # The error bound is pessimistic, so try the part of the step that it has suppressed.
    is_hidden = svd.explained_norm**2 > (1 - NEW_LOW_RATIO) * 2 * cost
    is_degenerate = ~spectrum.is_definite & ~is_exact
    # With the linear unknowns refitted, these follow a curved valley further than damped steps.
    shortened = _STEP_FRACTIONS.astype(x.dtype)[:, None] * svd.exact_step
    other_steps = jnp.concatenate([shortened, svd.newton.steps[1:]])
    # A redundant linear factor would leave the range of the dtype, so hold it and move the others.
    null_direction = svd.directions[-1]
    linear_part = null_direction * norms * is_linear * (svd.rank < svd.singular_values.size)
    weight = dot(linear_part, linear_part)
    overlap = (other_steps * norms) @ linear_part / weight
    is_mixed = (weight > 0.1) & (weight < 0.9)
    other_steps -= jnp.where(is_mixed, overlap[:, None] * null_direction, 0)
    return VerificationResult(
        optimality=jnp.where(is_exact, 0, optimality),
        cost=cost,
        cost_error=cost_error,
        entry_errors=safe_relative_error(step, jnp.abs(x)),
        probe_direction=direction,
        probe_lengths=lengths,
        needs_probes=is_degenerate | is_hidden | problem.function.program.has_branches,
        newton=svd.newton._replace(
            steps=jnp.concatenate([step[None], other_steps]),
            expected_decrease=jnp.abs(dot(model.gradient, step)) * unit * unit,
        ),
        is_finite=all_finite(norms),
        is_degenerate=is_degenerate,
        identifiability=Identifiability(
            jnp.where(spectrum.is_definite, x.size, svd.rank),
            is_free,
            is_linear,
            jnp.abs(spectrum.basis[0]),
        ),
    )
