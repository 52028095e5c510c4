"""What verification reports, and the steps that it derives from a decomposition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jopt.linalg.numerics import get_epsilon, max_norm, replace_nonpositive
from jopt.tracing.rounding_error import evaluate_instrumented
from jopt.tracing.traced_function import TracedFunction, create_basis

# A sum of squares this far below all earlier ones counts as lower, whatever its error bound.
NEW_LOW_RATIO = 0.9
_DAMPED_STEP_COUNT = 4
# Probe lengths as fractions of x. Those near 1 find the edge of a plateau that extends from zero.
_PROBE_FRACTIONS = np.array([1e-3, 0.03, 0.3, 0.7, 0.9, 0.99])
# An entry takes part in a null direction if its squared weight there exceeds this.
_MIN_NULL_WEIGHT = 1e-3
# A displacement in the null space is undone if it costs x this fraction of its digits.
_MAX_DIGITS_LOST = 0.25


class NewtonSteps(NamedTuple):
    """Steps from a decomposition of the Hessian or of the Jacobian."""

    steps: Array  # the undamped step, then increasingly damped ones
    expected_decrease: Array  # of the cost, by the undamped step
    null_space_correction: Array
    correction_error: Array  # the increase of the cost that the correction's rounding may cause


class Identifiability(NamedTuple):
    """Which unknowns of a least-squares problem the residuals determine."""

    rank: Array  # the number of determined directions
    is_free: Array  # False at active bounds
    is_linear: Array  # whether the raw residuals are linear in each unknown
    weakness: Array  # the weight of each unknown in the least determined direction


class VerificationResult(NamedTuple):
    optimality: Array
    cost: Array
    cost_error: Array  # a bound on the rounding error of the cost
    entry_errors: Array  # the relative error of each entry of x
    # x is no minimum if one of the steps `probe_lengths[i] * probe_direction` decreases the cost.
    probe_direction: Array
    probe_lengths: Array
    needs_probes: Array
    newton: NewtonSteps | None = None
    is_finite: ArrayLike = True  # whether the derivatives are
    is_degenerate: ArrayLike = False  # whether x may be on a plateau or in a flat valley
    is_rounding_error: ArrayLike = False  # whether the residual of a root is only that
    identifiability: Identifiability | None = None


class Linearization(NamedTuple):
    value: Any
    columns: Any  # the derivative with respect to each entry of x, on a new first axis
    errors: Any  # samples of the rounding error, on a new first axis
    saturation: Array  # the derivative of `InstrumentedValue.saturation`, shaped like `columns`


def linearize_instrumented(
    function: TracedFunction, f: Callable[[Array], Any], x: Array
) -> Linearization:
    """From one call of `f`. The `columns` are valid only if `function.is_transparent`."""

    def evaluate(x: Array) -> Any:
        value, errors, saturation = evaluate_instrumented(function, f, x)
        return (value, saturation), errors

    (value, _), jvp, errors = jax.linearize(evaluate, x, has_aux=True)
    columns, saturation_gradient = function.map(jvp, create_basis(x))
    return Linearization(value, columns, errors, saturation_gradient)


def find_underflowed_entries(saturation: Array) -> Array:
    """The entries of x that enter a function whose derivative has underflowed."""
    return saturation[:, 0, 0] != 0


def compute_damped_steps(curvature: Array, gradient: Array) -> Array:
    """Steps in the eigenbasis, with a damping from below the spectrum to above it."""
    top = replace_nonpositive(jnp.max(curvature), 1)
    bottom = jnp.maximum(jnp.min(curvature), top * get_epsilon(top) ** 1.5) / 10
    exponents = np.linspace(0, 1, _DAMPED_STEP_COUNT, dtype=top.dtype)[:, None]
    return -gradient / (curvature + bottom * (100 * top / bottom) ** exponents)


def compute_probe_lengths(
    direction: Array,
    x: Array,
    max_abs_x: Array,
    curvature: Array,
    cost_error: Array,
    is_wide: ArrayLike,
) -> Array:
    """Multiples of `direction` with both signs: two short ones, and if `is_wide` up to |x|.

    The shortest is that at which the `curvature` along `direction` changes the cost measurably.
    """
    is_near_zero = jnp.abs(x) <= get_epsilon(x) ** 0.5 * max_abs_x
    size = replace_nonpositive(jnp.where(is_near_zero, max_abs_x, jnp.abs(x)), 1)
    longest, shortest = 1 / max_norm(direction / size), 4 * jnp.sqrt(cost_error / abs(curvature))
    # One small entry of x must not hide negative curvature.
    longest = jnp.where((curvature < 0) & (shortest > longest), shortest, longest)
    shortest = jnp.fmin(jnp.fmax(shortest, longest * get_epsilon(x)), longest)
    short = jnp.stack([shortest, jnp.sqrt(shortest * longest)])
    lengths = jnp.append(short, jnp.where(is_wide, longest * _PROBE_FRACTIONS.astype(x.dtype), 0))
    return jnp.append(lengths, -lengths)


def lacks_spectral_gap(basis: Array, is_null: Array, is_weak: Array) -> Array:
    """Whether a weak direction, a row of `basis`, lies in the entries that the null ones involve.

    Only a gap shows that a value below the rounding error is zero. In a graded spectrum, such as
    that of a polynomial basis, the cost still decreases along its direction.
    """
    weights = basis**2
    is_involved = is_null.astype(basis.dtype) @ weights > _MIN_NULL_WEIGHT
    return jnp.any(is_weak & ~is_null & (weights @ is_involved.astype(basis.dtype) > 0.9))


def compute_null_space_correction(
    x: Array,
    x0: Array,
    scale: Array,
    basis: Array,
    is_determined: Array,
    is_free: Array,
    is_required: ArrayLike = False,
) -> Array:
    """The step that undoes a long displacement from x0 in the null space, or zero.

    At such a distance, the rounding of x would hide any residual. The null space is the
    complement of the rows of `basis` for which `is_determined` holds. With `is_required`, any
    displacement counts as long.
    """
    displacement = (x - x0) * scale * is_free
    step = ((basis @ displacement * is_determined) @ basis - displacement) * is_free / scale
    limit = get_epsilon(x) ** _MAX_DIGITS_LOST * max_norm(x * scale)
    is_moved = jnp.abs(step * scale) > limit
    is_far = max_norm(jnp.maximum(jnp.abs(x + step), jnp.abs(x0) * is_moved) * scale) < limit
    return jnp.where(is_far | is_required, step, 0)
