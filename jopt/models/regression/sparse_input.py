"""Conversion of `scipy.sparse` and BCOO matrices to `CompressedColumns`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.api.input_conversion import as_real, as_samples, convert_to_scipy
from jopt.linalg.numerics import cond_if_any
from jopt.models.regression.compressed_columns import CompressedColumns

_MAX_INDEX = 2**31 - 1


def as_compressed_columns(
    name: str, X: Any, column_count: int | None = None, dtype: Any = None
) -> CompressedColumns:
    """As `as_matrix`, for a sparse X. It adds duplicate entries, and does not modify X."""
    if X.ndim != 2 or (0 in X.shape if column_count is None else X.shape[1] != column_count):
        expected = f"{column_count} columns" if column_count else "at least one row and one column"
        raise ValueError(f"{name} must be a matrix with {expected}, got shape {X.shape}")
    if max(*X.shape, X.nnz if hasattr(X, "nnz") else X.nse) >= _MAX_INDEX:
        raise ValueError(
            f"{name} must have under 2**31 rows, columns and entries, got {X!r}: fit a subset"
        )
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(X)):
        return _convert_on_host(name, convert_to_scipy(X), dtype)
    X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
    if X.n_batch or X.n_dense:
        X = X.update_layout(n_batch=0, n_dense=0)
    values = as_real(name, X.data)
    values = values.astype(dtype or jnp.promote_types(values.dtype, jnp.float32))
    return _convert_traced(values, X.indices.astype(jnp.int32), X.shape)


def _convert_on_host(name: str, X: Any, dtype: Any) -> CompressedColumns:
    matrix = X.tocsc()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    offsets = matrix.indptr.astype(np.int32, copy=False)
    lengths, count = np.diff(offsets), int(offsets[-1])
    entries = [
        as_samples(name, matrix.data[:count], dtype),
        matrix.indices[:count].astype(np.int32, copy=False),
        np.repeat(np.arange(matrix.shape[1], dtype=np.int32), lengths),
    ]
    if not count:  # a gather needs an entry
        entries = [np.zeros(1, array.dtype) for array in entries]
    arrays: Any = *entries, offsets.view()
    return CompressedColumns(
        *arrays, shape=matrix.shape, excess_entry_counts=_bound_excess(lengths)
    )  # type: ignore[misc]


def _bound_excess(lengths: np.ndarray) -> tuple[int, ...]:
    """`excess_entry_counts`. Powers of two let similar sparsity patterns share a compilation."""
    histogram = np.bincount(lengths)
    limits = 2 ** np.arange(max(len(histogram) - 2, 0).bit_length() + 1)
    counts = [int(histogram @ (np.arange(len(histogram)) - limit).clip(0)) for limit in limits]
    return tuple(count and 1 << count.bit_length() for count in counts)


def _convert_traced(values: Array, indices: Array, shape: tuple[int, int]) -> CompressedColumns:
    (n, p), (rows, columns) = shape, indices.T
    if not values.size:
        values, rows, columns = (jnp.zeros(1, a.dtype) for a in (values, rows, columns))
    rows, columns = (
        jnp.where(rows < 0, rows + n, rows),
        jnp.where(columns < 0, columns + p, columns),
    )
    # BCOO pads with indices that are out of bounds. They sort after the last column.
    is_padding = (rows < 0) | (rows >= n) | (columns < 0) | (columns >= p)
    rows, columns = jnp.where(is_padding, 0, rows), jnp.where(is_padding, p, columns)
    is_unsorted = jnp.any((jnp.diff(columns) < 0) | (jnp.diff(columns) == 0) & (jnp.diff(rows) < 0))
    keys: tuple[Array, ...] = columns, rows, jnp.arange(values.size, dtype=jnp.int32)
    columns, rows, order = cond_if_any(is_unsorted, lambda keys: lax.sort(keys, num_keys=2), keys)
    is_first = jnp.pad((jnp.diff(columns) != 0) | (jnp.diff(rows) != 0), (1, 0))
    first = lax.cummax(jnp.where(is_first, jnp.arange(values.size, dtype=jnp.int32), 0))
    values = jnp.zeros_like(values).at[first].add(jnp.where(columns < p, values[order], 0))
    lengths = jnp.zeros(p, jnp.int32).at[columns].add(1, mode="drop")
    offsets = jnp.pad(jnp.cumsum(lengths, dtype=jnp.int32), (1, 0))
    excess = (values.size,) * values.size.bit_length() + (0,)
    return CompressedColumns(values, rows, jnp.minimum(columns, p - 1), offsets, shape, excess)
