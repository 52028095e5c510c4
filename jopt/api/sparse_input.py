"""Sparse matrices and patterns as users pass them: from SciPy, as BCOO or BCSR, or dense."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jopt.api import input_conversion
from jopt.api.input_conversion import is_sparse
from jopt.driver.loop import BackendName
from jopt.sparse.matrix import SparseMatrix, sum_segments
from jopt.sparse.pattern import Pattern, decode_positions

STATIC_PATTERN = "indices that are not traced, and no batch or dense axes"


def has_static_pattern(matrix: Any) -> bool:
    """For a sparse matrix."""
    return scipy.sparse.issparse(matrix) or not (
        matrix.n_batch or matrix.n_dense or isinstance(matrix.indices, jax.core.Tracer)
    )


@lru_cache(maxsize=16)
def _merge_positions(
    positions: bytes, shape: tuple[int, int], backend: BackendName
) -> tuple[Pattern, np.ndarray]:
    """Equal positions give the same pattern object, and so share their compiled code."""
    rows, columns = np.frombuffer(positions, np.int32).reshape(2, -1)
    return Pattern.merge(rows, columns, shape, backend)


def _list_entries(name: str, matrix: Any) -> tuple[np.ndarray, Any]:
    """The rows and columns as one array, and the values. A stored zero is an entry."""
    if scipy.sparse.issparse(matrix):
        matrix = matrix.tocoo()
        return np.stack(matrix.coords), matrix.data
    if isinstance(matrix, jax.core.Tracer):
        return np.indices(matrix.shape).reshape(2, -1), matrix.reshape(-1)
    if not is_sparse(matrix):
        return np.stack(np.nonzero(array := np.asarray(matrix))), array[array != 0]
    if not has_static_pattern(matrix):
        raise TypeError(f"{name} must have {STATIC_PATTERN}, got {matrix!r}")
    positions, entries = decode_positions(
        matrix.shape, matrix.indices, getattr(matrix, "indptr", None)
    )
    return positions, matrix.data[entries]


def as_sparse_matrix(name: str, matrix: Any, backend: BackendName) -> SparseMatrix:
    """Convert a two-dimensional `matrix`. Entries at the same position are summed."""
    positions, values = _list_entries(name, matrix)
    pattern, entries = _merge_positions(positions.astype(np.int32).tobytes(), matrix.shape, backend)
    values = input_conversion.as_real(name, values)
    if isinstance(values, np.ndarray):
        sums: Any = np.bincount(entries, values, pattern.entry_count).astype(values.dtype)
        return SparseMatrix(sums, pattern)
    return SparseMatrix(sum_segments(values, entries, pattern.entry_count), pattern)


def as_pattern(matrix: Any, shape: tuple[int, int], backend: BackendName) -> Pattern:
    """Convert `jac_sparsity`."""
    matrix = matrix if is_sparse(matrix) else input_conversion.as_array("jac_sparsity", matrix)
    if isinstance(matrix, jax.core.Tracer):
        raise TypeError("jac_sparsity must not be traced: create it with NumPy or SciPy")
    if matrix.shape != shape:
        raise ValueError(
            f"jac_sparsity must have shape {shape}, a row for each output of fn and a column for "
            f"each unknown, got {matrix.shape}"
        )
    positions = _list_entries("jac_sparsity", matrix)[0]
    return _merge_positions(positions.astype(np.int32).tobytes(), shape, backend)[0]
