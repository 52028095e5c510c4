"""Conversion of arguments to arrays."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.sparse
from jax import Array
from jax import numpy as jnp
from jax.experimental.sparse import BCOO

from jopt.api import input_validation, precision
from jopt.sparse.pattern import decode_positions
from jopt.tracing.integer_overflow import is_integer


def is_number_list(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    if all(isinstance(v, int | float | complex) or getattr(v, "ndim", None) == 0 for v in value):
        return True
    return all(map(is_number_list, value)) and len({len(v) for v in value}) == 1


def is_array_like(value: Any) -> bool:
    """Whether `value` is converted whole, although it is a pytree."""
    return isinstance(value, eqx.Module) or is_number_list(value)


def is_sparse(value: Any) -> bool:
    """Whether `value` is a `scipy.sparse`, BCOO or BCSR matrix."""
    return hasattr(value, "tocsc") or hasattr(value, "n_dense")


def convert_to_scipy(matrix: Any) -> Any:
    """A concrete sparse matrix as a `scipy.sparse` one, which may have duplicate entries."""
    if hasattr(matrix, "tocsc"):
        return matrix
    with jax.ensure_compile_time_eval():
        matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    positions, entries = decode_positions(matrix.shape, matrix.indices)
    values = np.asarray(matrix.data)[entries]
    if jnp.issubdtype(values.dtype, jnp.floating) and values.itemsize < 4:
        values = values.astype(np.float32)
    return scipy.sparse.coo_array((values, positions), shape=matrix.shape)


def _fill_missing(array: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    if is_missing.all():
        return np.zeros(array.shape)
    return np.where(is_missing, array[~is_missing][0], array)


def _convert_pandas(value: Any) -> tuple[np.ndarray, np.ndarray]:
    is_missing, array = np.asarray(value.isna()), np.asarray(value)
    if array.dtype == object:  # a nullable dtype, or a mix of dtypes
        array = np.array(_fill_missing(array, is_missing).tolist())
    return array, is_missing


def split_missing(name: str, value: Any) -> tuple[Any, np.ndarray | None]:
    """An array, and the mask of its missing entries if it has any. Those hold another entry.

    An entry is missing if a masked array masks it, or if pandas regards it as missing. NumPy arrays
    stay on the host until the solve runs. Each is a new object, because JAX caches the conversion
    of an object whatever the 64-bit mode was.
    """
    if isinstance(value, Array):
        return value, None
    if type(value) is np.ndarray and value.dtype.kind in "fib" and value.dtype.isnative:
        return value.view(), None
    if hasattr(value, "todense"):
        raise TypeError(
            f"{name} must be dense, got a sparse {type(value).__name__}: pass {name}.todense()"
        )
    if isinstance(value, list | tuple):
        leaves = jax.tree.leaves(value)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jnp.asarray(value), None
        if any(map(np.ma.isMaskedArray, leaves)):
            value = np.ma.stack(value)
    try:
        array, is_missing = np.asarray(value), np.ma.getmask(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if hasattr(value, "isna"):
        array, is_missing = _convert_pandas(value)
    if is_missing is not np.ma.nomask and is_missing.any():
        array = _fill_missing(array, is_missing)
    else:
        is_missing = None
    input_validation.check_numeric(name, array)
    return array.astype(array.dtype.newbyteorder("="), copy=False).view(), is_missing


def as_array(name: str, value: Any) -> Any:
    """Convert an array-like that has no missing entry."""
    array, is_missing = split_missing(name, value)
    if is_missing is not None:
        raise ValueError(
            f"{name} must have no masked or missing entries, got {is_missing.sum()} of "
            f"{is_missing.size}: delete or fill them"
        )
    return array


def as_real(name: str, value: Any) -> Any:
    """A floating-point array, in JAX's canonical dtype."""
    array = as_array(name, value)
    if is_integer(array) or array.dtype == bool:
        array = array.astype(float)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must contain real numbers, got {array.dtype}")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return precision.promote_float32(array if array.dtype == dtype else array.astype(dtype))


def as_samples(name: str, value: Any, dtype: Any = None, axis: int | None = None) -> Any:
    """Like `as_real`, but in `dtype` if given. It must resolve the differences along `axis`."""
    array = as_array(name, value)
    input_validation.check_resolution(name, array, dtype, axis)
    array = as_real(name, array)
    return array if dtype is None or array.dtype == dtype else array.astype(dtype)


def as_data(name: str, tree: Any, checks_resolution: bool = True) -> Any:
    """Convert the array-likes in a pytree. Integers stay integers if JAX can represent them."""

    def convert(leaf: Any) -> Any:
        if scipy.sparse.issparse(leaf):  # JAX cannot multiply by it
            with jax.ensure_compile_time_eval():
                return BCOO.from_scipy_sparse(leaf.astype(as_real(name, leaf.tocoo().data).dtype))
        if not (hasattr(leaf, "__array__") or isinstance(leaf, list)):
            return leaf
        array = input_validation.promote_overflowing_integers(as_array(name, leaf))
        if checks_resolution and not is_integer(array):
            input_validation.check_resolution(name, array)
        return precision.promote_float32(array)

    return jax.tree.map(convert, tree, is_leaf=is_array_like)


def as_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple):
        raise TypeError(
            f"args must be a tuple, got {type(args).__name__}: for one argument write args=(value,)"
        )
    return tuple(as_data(f"args[{i}]", arg) for i, arg in enumerate(args))


def check_broadcastable(name: str, array: Any, shape: tuple[int, ...], like: str) -> Any:
    """Require `array` to broadcast to `shape` without enlarging it. `like` names that shape."""
    trailing = shape[len(shape) - array.ndim :] if array.ndim <= len(shape) else None
    if trailing is None or any(a not in (1, b) for a, b in zip(array.shape, trailing, strict=True)):
        raise ValueError(f"{name} must have the shape of {like}, {shape}, got {array.shape}")
    return array


def check_scalar(name: str, value: Any, minimum: float, strict: bool = False) -> Any:
    """Check the range of a Python number. An array may be traced, so the solve checks its range."""
    if isinstance(value, int | float):
        if not (value > minimum if strict else value >= minimum):
            bound = "above" if strict else "at least"
            raise ValueError(f"{name} must be {bound} {minimum}, got {value}")
        return float(value)
    if np.ndim(value) != 0 or not hasattr(value, "dtype"):
        raise TypeError(f"{name} must be a scalar, got {value!r}")
    return value
