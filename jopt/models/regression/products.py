"""Matrix products, arranged in blocks of rows for speed."""

import jax.numpy as jnp
from jax import Array

from jopt.kernel import UNROLL_LIMIT
from jopt.models.regression.compressed_columns import CompressedColumns
from jopt.models.regression.small_data import MAX_SMALL_ENTRIES

# A kernel unrolls an axis of this length, and so keeps that many independent sums in registers.
_REGISTER_BLOCK_ROWS = 10


def multiply_in_blocks(matrix: Array, other: Array) -> Array:
    """`matrix @ other`. For a small `matrix`, a kernel computes several rows in one loop."""
    if matrix.size > MAX_SMALL_ENTRIES or len(matrix) <= UNROLL_LIMIT:
        return matrix @ other
    size = min(range(_REGISTER_BLOCK_ROWS, 3, -1), key=lambda size: len(matrix) % size)
    end = len(matrix) - len(matrix) % size
    blocks = matrix[:end].reshape(-1, size, matrix.shape[1]) @ other
    return jnp.concatenate([blocks.reshape(end, *other.shape[1:]), matrix[end:] @ other])


def sum_weighted_rows(matrix: Array | CompressedColumns, weights: Array) -> Array:
    """`weights @ matrix`, in the form that XLA computes at the speed of memory on a CPU."""
    if isinstance(matrix, CompressedColumns):
        return weights @ matrix
    return jnp.sum(matrix * weights[:, None], axis=0)
