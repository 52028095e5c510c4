"""The data of a linear regression, centered and weighted without a copy of X.

With sample weights s that sum to 1, the loss is ½ Σ sᵢ(yᵢ − xᵢ·w)² on centered X and y. The
correlation XᵀS(y − Xw) is its negative gradient. `ColumnDesignMatrix` computes it from a dense or
sparse X. `GramMatrix` computes it from XᵀSX, which is small for tall data.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jopt.linalg.numerics import dot, get_epsilon
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.products import multiply_in_blocks
from jopt.models.regression.small_data import MAX_SMALL_ENTRIES
from jopt.models.row_reduction import sum_rows

# The entries in a chunk of X. An elementwise sum stays in the L2 cache with 256 KiB. A matrix
# product takes 2 MiB, and enough rows to amortize the addition of its p-by-p result.
_SUM_CHUNK_ENTRIES, _PRODUCT_CHUNK_ENTRIES, MIN_PRODUCT_ROWS = 2**15, 2**18, 1024
# The Gram matrix costs p passes over X. That is no more than a working set's up to the first
# feature count, and up to the second it is repaid on tall X by steps that do not read X.
_MAX_GRAM_FEATURES, _MAX_TALL_GRAM_FEATURES = 64, 512
# XLA computes a Gram matrix of up to this order on one thread, but a batch of them in parallel.
_MAX_SERIAL_FEATURES, _PARALLEL_BLOCK_COUNT = 48, 8


class LossGradient(NamedTuple):
    correlation: Array
    mean_square: Array  # of the residual, so twice the loss
    residual: Any  # None for a `GramMatrix`


class BlockSize(NamedTuple):
    column_count: int
    is_matrix_free: bool = False
    entry_count: int | None = None  # for sparse columns


class Block(NamedTuple):
    """The quadratic model of the loss in the columns of a working set."""

    gram: Any  # the matrix, or if it is matrix-free the function that multiplies by it
    variances: Array
    is_included: Any  # False for a sparse column that did not fit
    columns: Any  # for `update_residual`


class CenteredData(NamedTuple):
    X: Any  # an array or a `CompressedColumns`; not centered: the products subtract `mean`
    y: Array
    weights: Array  # they sum to 1
    mean: Array  # of the columns; zero without an intercept

    def predict(self, w: Array) -> Array:
        return (self.X @ w.T).T - (w @ self.mean)[..., None]

    def compute_correlation(self, residual: Array) -> Array:
        weighted = self.weights * residual
        # XLA would transpose a large X.
        is_small = not isinstance(self.X, CompressedColumns) and self.X.size <= MAX_SMALL_ENTRIES
        product = multiply_in_blocks(self.X.T, weighted) if is_small else weighted @ self.X
        return product - self.mean * jnp.sum(weighted, axis=-1, keepdims=True)

    def multiply_gram(self, v: Array) -> Array:
        return self.compute_correlation(self.predict(v))

    def compute_variances(self, is_centered: bool) -> Array:
        X, _, weights, mean = self
        if isinstance(X, CompressedColumns):
            return X.compute_variances(weights, mean if is_centered else None)
        chunk_size = max(_SUM_CHUNK_ENTRIES // X.shape[1], 8)
        return sum_rows(lambda X, s: s @ (X - mean) ** 2, X, weights, chunk_size)

    def gather_centered_columns(self, indices: Array) -> Array:
        """For a dense X."""
        if indices.size == self.mean.size:
            return self.X - self.mean
        columns = self.X.at[:, indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        columns -= self.mean[indices]
        # A kernel would gather them again for each product.
        return lax.optimization_barrier(columns) if self.X.size <= MAX_SMALL_ENTRIES else columns

    def gather_columns(self, indices: Array, size: BlockSize) -> tuple["CenteredData", Any]:
        """The data of a matrix-free block, and its `is_included`."""
        if indices.size == self.mean.size:
            return self, True
        if size.entry_count is None:
            columns = self.gather_centered_columns(indices)
            return self._replace(X=columns, mean=jnp.zeros_like(columns[0])), True
        X, is_included = self.X.gather_columns(indices, size.entry_count)
        return self._replace(X=X, mean=jnp.where(is_included, self.mean[indices], 0)), is_included


def _transpose_and_weight(X: Array, weights: Array) -> Array:
    """XLA's fastest product needs contiguous columns. The barrier materializes the transpose."""
    return lax.optimization_barrier(X.T * jnp.sqrt(weights))


def compute_weighted_gram(X: Array, weights: Array) -> Array:
    columns = _transpose_and_weight(X, weights)
    return multiply_in_blocks(columns, columns.T)


def _split_rows(array: Array) -> Array:
    """Equal blocks of rows on a new first axis, padded with zeros."""
    padding = [(0, -len(array) % _PARALLEL_BLOCK_COUNT)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding).reshape(_PARALLEL_BLOCK_COUNT, -1, *array.shape[1:])


def compute_joint_gram(X: Array, y: Array, weights: Array) -> Array:
    """The weighted Gram matrix of [X y], without concatenating them."""
    y = y * jnp.sqrt(weights)
    if X.shape[1] <= _MAX_SERIAL_FEATURES and X.size > MAX_SMALL_ENTRIES:
        blocks = lax.optimization_barrier(_split_rows(X * jnp.sqrt(weights)[:, None]))
        gram = jnp.sum(blocks.mT @ blocks, axis=0)
        cross = jnp.sum(blocks * _split_rows(y)[..., None], axis=(0, 1))
    else:
        columns = _transpose_and_weight(X, weights)
        gram, cross = (multiply_in_blocks(columns, other) for other in (columns.T, y))
    return jnp.block([[gram, cross[:, None]], [cross, dot(y, y)]])


class GramMatrix(NamedTuple):
    matrix: Array
    variances: Array
    y_correlation: Array
    y_variance: Array

    @staticmethod
    def from_joint_gram(joint: Array) -> "GramMatrix":
        return GramMatrix(joint[:-1, :-1], jnp.diagonal(joint)[:-1], joint[-1, :-1], joint[-1, -1])

    def compute_gradient(self, w: Array | None) -> LossGradient:
        """`None` stands for w = 0."""
        if w is None:
            return LossGradient(self.y_correlation, self.y_variance, None)
        correlation = self.y_correlation - self.matrix @ w
        mean_square = self.y_variance - dot(w, self.y_correlation + correlation)
        return LossGradient(correlation, mean_square.clip(0), None)

    def gather_block(self, indices: Array, size: BlockSize) -> Block:
        """`indices` must be in order if they are all the columns."""
        if size.is_matrix_free:
            return Block(lambda v: self.matrix @ v, self.variances, True, None)
        if indices.size == self.variances.size:
            return Block(self.matrix, self.variances, True, None)
        return Block(self.matrix[indices][:, indices], self.variances[indices], True, None)

    def update_residual(self, gradient: LossGradient, columns: Any, step: Array) -> LossGradient:
        return gradient

    def recompute_gradient(self, gradient: LossGradient, w: Array) -> LossGradient:
        """The gradient at `w`, given one whose residual has been updated to `w`."""
        return self.compute_gradient(w)


class ColumnDesignMatrix(NamedTuple):
    """It has the interface of `GramMatrix`."""

    data: CenteredData
    variances: Array
    y_variance: Array

    def compute_gradient(self, w: Array | None) -> LossGradient:
        return self._from_residual(self.data.y if w is None else self.data.y - self.data.predict(w))

    def _from_residual(self, residual: Array) -> LossGradient:
        correlation = self.data.compute_correlation(residual)
        return LossGradient(correlation, dot(self.data.weights, residual**2), residual)

    def gather_block(self, indices: Array, size: BlockSize) -> Block:
        if size.is_matrix_free:
            data, is_included = self.data.gather_columns(indices, size)
            return Block(data.multiply_gram, self.variances[indices], is_included, data)
        columns = self.data.gather_centered_columns(indices)
        gram = compute_weighted_gram(columns, self.data.weights)
        return Block(gram, self.variances[indices], True, columns)

    def update_residual(self, gradient: LossGradient, columns: Any, step: Array) -> LossGradient:
        return gradient._replace(residual=gradient.residual - multiply_columns(columns, step))

    def recompute_gradient(self, gradient: LossGradient, w: Array) -> LossGradient:
        return self._from_residual(gradient.residual)


type DesignMatrix = GramMatrix | ColumnDesignMatrix


def multiply_columns(columns: Array | CenteredData, step: Array) -> Array:
    """The change in the predictions, from the `columns` of a `Block`."""
    if isinstance(columns, CenteredData):
        return columns.predict(step)
    return multiply_in_blocks(columns, step)


def find_nonconstant_columns(variances: Array, mean: Array) -> Array:
    """The mask of the columns that vary by more than the rounding error of their mean."""
    return variances > (16 * get_epsilon(mean) * mean) ** 2


def should_use_gram(X: Array | CompressedColumns) -> bool:
    n, p = X.shape
    is_narrow = p <= _MAX_GRAM_FEATURES or 2 * p <= n and p <= _MAX_TALL_GRAM_FEATURES
    return is_narrow and not isinstance(X, CompressedColumns)


def compute_gram_matrix(data: CenteredData) -> GramMatrix:
    X, y, weights, mean = data

    def sum_chunk(rows: tuple[Array, Array], weights: Array) -> Array:
        return compute_joint_gram(rows[0] - mean, rows[1], weights)

    chunk_size = max(_PRODUCT_CHUNK_ENTRIES // X.shape[1], MIN_PRODUCT_ROWS)
    return GramMatrix.from_joint_gram(sum_rows(sum_chunk, (X, y), weights, chunk_size))


def compute_moments(
    data: CenteredData, is_centered: bool, uses_gram: bool
) -> GramMatrix | tuple[Array, Array]:
    """The Gram matrix, or else the variances of the columns and of y."""
    if uses_gram:
        return compute_gram_matrix(data)
    return data.compute_variances(is_centered), dot(data.weights, data.y**2)


def create_design_matrix(data: CenteredData, moments: Any) -> DesignMatrix:
    return moments if isinstance(moments, GramMatrix) else ColumnDesignMatrix(data, *moments)
