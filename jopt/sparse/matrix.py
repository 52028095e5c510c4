"""A sparse matrix with traced values, and the operations that solvers apply to matrices."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopt.linalg import dense, numerics
from jopt.linalg.numerics import take_entries
from jopt.sparse.pattern import Pattern
from jopt.tracing.record import Record

_UNCHECKED = "promise_in_bounds"


def _scatter(scatter: Any, vector: Array, targets: np.ndarray, terms: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    return scatter(vector, targets[:, None], terms, numbers, mode=_UNCHECKED)


def sum_segments(terms: Array, targets: np.ndarray, count: int) -> Array:
    """For each index below `count`, the sum of the terms that have it as their target."""
    return _scatter(lax.scatter_add, jnp.zeros_like(terms, shape=count), targets, terms)


class SparseMatrix(Record):
    """The operators have their meaning for arrays."""

    values: Array
    pattern: Pattern = eqx.field(static=True)

    __array_ufunc__ = None  # so that NumPy's operators defer to these

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self.values, self.pattern.transposed)

    def __abs__(self) -> "SparseMatrix":
        return replace(self, values=jnp.abs(self.values))

    def __mul__(self, factors: Any) -> "SparseMatrix":
        """The factors are a scalar, a vector that scales the columns, or a column."""
        if jnp.ndim(factors):
            indices = self.pattern.columns if factors.ndim == 1 else self.pattern.rows
            factors = take_entries(factors.reshape(-1), indices)
        return replace(self, values=self.values * factors)

    def __add__(self, other: "SparseMatrix") -> "SparseMatrix":
        return self.combine(self.shape, (other, 0, 0))

    def __matmul__(self, vector: Array) -> Array:
        return (self * vector).sum(axis=1)

    def __rmatmul__(self, vector: Array) -> Array:
        return self.T @ vector

    def __getitem__(self, index: int | slice) -> Any:
        """A range of rows, or one row as an array."""
        if isinstance(index, int):
            return self[index : index + 1].sum(axis=0)
        pattern, entries = self.pattern.derive(Pattern.select_rows, *index.indices(len(self))[:2])
        return SparseMatrix(take_entries(self.values, entries), pattern)

    def sum(self, axis: int) -> Array:
        pattern = self.pattern if axis else self.pattern.transposed
        return sum_segments(self.values, pattern.rows, pattern.shape[0])

    def combine(
        self, shape: tuple[int, int], *blocks: tuple["SparseMatrix", int, int]
    ) -> "SparseMatrix":
        """The sum of this matrix at the origin, and others at a row and a column offset."""
        patterns = ((matrix.pattern, row, column) for matrix, row, column in blocks)
        pattern, entries = self.pattern.derive(Pattern.combine, shape, *patterns)
        terms = jnp.concatenate([self.values, *(matrix.values for matrix, _, _ in blocks)])
        return SparseMatrix(sum_segments(terms, entries, pattern.entry_count), pattern)

    def create_diagonal(self, values: Array) -> "SparseMatrix":
        return SparseMatrix(values, self.pattern.derive(Pattern.create_diagonal, len(values)))


@dense.to_array.register
def _to_array(matrix: SparseMatrix) -> Array:
    zeros = jnp.zeros_like(matrix.values, shape=matrix.shape)
    return zeros.at[matrix.pattern.rows, matrix.pattern.columns].set(matrix.values)


@numerics.diagonal.register
def _get_diagonal(matrix: SparseMatrix) -> Array:
    entries = matrix.pattern.diagonal_entries
    return sum_segments(
        take_entries(matrix.values, entries), matrix.pattern.rows[entries], len(matrix)
    )


@numerics.dot.register
def _dot(matrix: SparseMatrix, vector: Array) -> Array:
    return matrix @ vector


@numerics.max_norm.register
def _compute_max_norm(matrix: SparseMatrix, axis: int | None = None) -> Array:
    if axis is None:
        return numerics.max_norm(matrix.values)
    pattern = matrix.pattern if axis else matrix.pattern.transposed
    zeros = jnp.zeros_like(matrix.values, shape=pattern.shape[0])
    return _scatter(lax.scatter_max, zeros, pattern.rows, jnp.abs(matrix.values))


@numerics.norm.register
def _compute_row_norms(matrix: SparseMatrix) -> Array:
    units = lax.stop_gradient(numerics.replace_nonpositive(numerics.max_norm(matrix, 1), 1))
    scaled = matrix * (1 / units)[:, None]
    return units * jnp.sqrt(replace(scaled, values=scaled.values**2).sum(axis=1))


@dense.find_largest_neighbor.register
def _find_largest_neighbor(matrix: SparseMatrix, sizes: Array) -> Array:
    sizes = jnp.where(matrix.values != 0, take_entries(sizes, matrix.pattern.columns), 0)
    return numerics.max_norm(replace(matrix, values=sizes), 1)


@dense.mask_rows.register
def _mask_rows(matrix: SparseMatrix, mask: Array) -> SparseMatrix:
    return replace(
        matrix, values=jnp.where(take_entries(mask, matrix.pattern.rows), 0, matrix.values)
    )


@dense.mask_matrix.register
def _mask_matrix(matrix: SparseMatrix, mask: Array, diagonal_value: float = 1.0) -> SparseMatrix:
    masked = _mask_rows(_mask_rows(matrix.T, mask).T, mask)
    return _add_to_diagonal(masked, (mask * diagonal_value).astype(matrix.dtype))


@dense.add_to_diagonal.register
def _add_to_diagonal(matrix: SparseMatrix, values: Array) -> SparseMatrix:
    entries = matrix.pattern.diagonal_entries
    if len(entries) < len(matrix):
        return matrix + matrix.create_diagonal(values)
    values = take_entries(values, matrix.pattern.rows[entries])
    return replace(matrix, values=_scatter(lax.scatter_add, matrix.values, entries, values))


@dense.build_saddle_point_matrix.register
def _build_saddle_point_matrix(hessian: SparseMatrix, jacobian: SparseMatrix) -> SparseMatrix:
    n, order = len(hessian), len(hessian) + len(jacobian)
    return hessian.combine((order, order), (jacobian, n, 0), (jacobian.T, 0, n))
