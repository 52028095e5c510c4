"""Small array helpers that are exact under rescaling. `jopt.sparse` extends the generic ones."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

# A quantity within this many rounding errors of zero counts as zero.
ROUNDING_MARGIN = 4.0

type VectorFunction = Callable[[Array], Array]


def get_epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def get_underflow_threshold(x: Array) -> float:
    """The size below which numbers of the dtype of `x` lose digits in products."""
    return float(jnp.finfo(x.dtype).tiny) / get_epsilon(x)


def mask_underflow(optimality: Array, residual: Array) -> Array:
    """NaN if the residual is about to underflow, as exp(−x) does: its zero would be no solution."""
    size = max_norm(residual)
    return jnp.where((size > 0) & (size < get_underflow_threshold(size)), jnp.nan, optimality)


def select_tree[T](condition: ArrayLike, new: T, old: T) -> T:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


@custom_vmap
def _reduce_any_over_batch(flag: Array) -> Array:
    return flag


_reduce_any_over_batch.def_vmap(lambda _, __, flags: (_reduce_any_over_batch(flags.any()), False))


def cond_if_any[T](condition: Array, function: Callable[[T], T], operand: T) -> T:
    """`function(operand)` if `condition`, else `operand`.

    Under `vmap` it calls `function` only if some element needs it. `lax.cond` always would.
    """
    return lax.cond(
        _reduce_any_over_batch(condition),
        lambda: select_tree(condition, function(operand), operand),
        lambda: operand,
    )


def all_finite(*arrays: Any) -> Array:
    """One floating-point sum, which is faster than a reduction over booleans."""
    first, *rest = (jnp.sum(array * 0) for array in jax.tree.leaves(arrays))
    return jnp.isfinite(sum(rest, first))


@singledispatch
def dot(a: Any, b: Array) -> Array:
    """Sum over the last axis. Unlike a matrix product, this fuses with adjacent operations."""
    return jnp.sum(a * b, axis=-1)


def safe_relative_error(error: Array, scale: Array) -> Array:
    """|error| / scale, where 0/0 is 0 and NaN is infinite, so that a NaN passes no test."""
    quotient = jnp.abs(error) / scale
    return jnp.where(error == 0, 0, jnp.where(jnp.isnan(quotient), jnp.inf, quotient))


@singledispatch
def max_norm(x: Any, axis: int | tuple[int, ...] | None = None) -> Array:
    """Zero for an empty `x`, such as the multipliers of a problem without constraints."""
    return jnp.max(jnp.abs(x), axis=axis, initial=None if x.size else 0)


def replace_nonpositive(x: Array, replacement: ArrayLike) -> Array:
    """`x` where it is positive, and `replacement` elsewhere, also for NaN."""
    return jnp.where(x > 0, x, replacement)


@singledispatch
def norm(x: Any, axis: int = -1) -> Array:
    """The 2-norm. In float32 it scales `x` first, because squares overflow or underflow."""
    if x.dtype == jnp.float64:
        return jnp.sqrt(jnp.sum(x * x, axis=axis))
    unit = lax.stop_gradient(replace_nonpositive(max_norm(x, axis), 1))
    return unit * jnp.sqrt(jnp.sum((x / jnp.expand_dims(unit, axis)) ** 2, axis=axis))


@singledispatch
def diagonal(matrix: Any) -> Array:
    """As `jnp.diagonal` of a square matrix, but a strided slice in place of a gather."""
    return lax.slice(matrix.reshape(-1), (0,), (matrix.size,), (len(matrix) + 1,))


def take_entries(vector: Array, indices: ArrayLike) -> Array:
    """`vector[indices]`, for indices that are in bounds."""
    return (
        jnp.asarray(vector).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
