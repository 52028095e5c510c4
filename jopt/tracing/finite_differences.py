"""Finite differences and the complex step, on flat vectors."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jopt.linalg.numerics import VectorFunction, get_epsilon, max_norm, replace_nonpositive
from jopt.tracing.cache_key import iterate_equations

# The step is epsilon to this power, which balances truncation error against rounding error.
# The complex step has no cancellation, so any step far below the square root is accurate.
STEP_POWER = {"forward": 1 / 2, "backward": 1 / 2, "central": 1 / 3, "complex_step": 1.0}
_SECOND_STEP_POWER = {"forward": 1 / 3, "backward": 1 / 3, "central": 1 / 4, "complex_step": 1 / 3}
METHODS = ("autodiff", *STEP_POWER)

# Operations that discard or compare the imaginary part, which makes the complex step wrong.
_NOT_ANALYTIC = {"abs", "sign", "conj", "real", "imag", "sort", "lt", "le", "gt", "ge", "clamp"}
_NOT_ANALYTIC |= {"max", "min", "reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin"}

type Domain = tuple[Array, Array] | None


def check_method(name: str, method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"{name} must be one of {', '.join(METHODS)}, got {method!r}")


def compute_step_size(x: Array, method: str, typical: ArrayLike = 1.0, order: int = 1) -> Array:
    power = STEP_POWER[method] if order == 1 else _SECOND_STEP_POWER[method]
    return get_epsilon(x) ** power * jnp.maximum(jnp.abs(x), jnp.asarray(typical, x.dtype))


def compute_jacobian_transpose(
    f: VectorFunction,
    x: Array,
    method: str = "central",
    step: Array | None = None,
    map: Callable[..., Any] = lax.map,
    domain: Domain = None,
) -> Array:
    """One row for each entry of `x`. `f` is evaluated only within the bounds of `domain`."""
    step = lax.stop_gradient(compute_step_size(x, method) if step is None else step)
    if domain is not None and method != "complex_step":
        method = "central"  # clipping makes it one-sided at either bound
    f_center: Any = f(x) if method in ("forward", "backward") else None

    def compute_row(index: Array) -> Array:
        offset = jnp.where(jnp.arange(x.size) == index, step, 0)
        if method == "complex_step":
            return jnp.imag(f(lax.complex(x, offset))) / step[index]
        above = x if method == "backward" else x + offset
        below = x if method == "forward" else x - offset
        if domain is not None:
            above, below = jnp.clip(above, *domain), jnp.clip(below, *domain)
        f_above = f_center if method == "backward" else f(above)
        f_below = f_center if method == "forward" else f(below)
        # Dividing by the actual step removes the rounding error of x + h.
        width = replace_nonpositive(jnp.abs(above[index] - below[index]), 1)
        return jnp.subtract(f_above, f_below) / width

    return map(compute_row, jnp.arange(x.size))


def compute_hessian(
    f: VectorFunction,
    x: Array,
    method: str,
    step: Array | None = None,
    map: Callable[..., Any] = lax.map,
    domain: Domain = None,
) -> Array:
    """Differences of differences. The complex step cannot be nested, so the outer is central."""
    step = compute_step_size(x, method, order=2) if step is None else step
    is_complex = method == "complex_step"
    inner_step, outer_method = (step * get_epsilon(x), "central") if is_complex else (step, method)

    def compute_gradient(x: Array) -> Array:
        return compute_jacobian_transpose(f, x, method, inner_step, map, domain)

    matrix = compute_jacobian_transpose(compute_gradient, x, outer_method, step, map, domain)
    return (matrix + matrix.T) / 2


def linearize(
    f: VectorFunction, x: Array, method: str, domain: Domain = None
) -> tuple[Array, VectorFunction]:
    """`f(x)`, and the product of its Jacobian with a vector."""

    def multiply(vector: Array) -> Array:
        length = replace_nonpositive(max_norm(vector / jnp.maximum(jnp.abs(x), 1)), 1)

        def evaluate_on_line(t: Array) -> Array:
            point = x + t * (vector / length)
            is_clipped = domain is not None and method != "complex_step"
            return f(jnp.clip(point, *domain) if domain and is_clipped else point)

        origin = jnp.zeros_like(x[:1])
        return compute_jacobian_transpose(evaluate_on_line, origin, method)[0] * length

    return f(x), multiply


def find_nonanalytic_primitives(jaxpr: Any) -> list[str]:
    """The operations on complex values in `jaxpr` for which the complex step is wrong."""
    counts = Counter(
        equation.primitive.name
        for equation in iterate_equations(jaxpr)
        if any(
            jnp.issubdtype(v.aval.dtype, jnp.complexfloating)
            for v in (*equation.invars, *equation.outvars)
        )
    )
    # To add a real number, JAX splits a complex one and joins it again.
    if counts["real"] == counts["imag"] == counts["complex"]:
        del counts["real"], counts["imag"]
    return sorted(counts.keys() & _NOT_ANALYTIC)
