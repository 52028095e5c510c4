"""Rules for matrix factorizations, written in JAX with primitives that have a lowering.

Algorithms are from Golub and Van Loan, Matrix Computations, 4th edition.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jopt.kernel.ir import UnsupportedProgramError
from jopt.kernel.lowering.interpreter import RULES, lower_function, register_rule
from jopt.kernel.tensor import Builder, Tensor

# Jacobi's method converges quadratically, usually within 10 sweeps. LAPACK's GESVJ allows 30.
_MAX_SWEEPS = 30
# Above this order, LAPACK's blocked algorithms are faster.
_MAX_ORDER = 64


def _cholesky(matrix: Array) -> Array:
    """Outer-product Cholesky, from the lower triangle. NaN unless it is positive definite."""
    rows = jnp.arange(len(matrix))

    def eliminate(k: Array, lower: Array) -> Array:
        column = jnp.where(rows >= k, lower[:, k] * lax.rsqrt(lower[k, k]), 0)
        updated = jnp.where(rows > k, lower - column[:, None] * column, lower)
        return jnp.where(rows == k, column[:, None], updated)

    lower = lax.fori_loop(0, len(matrix), eliminate, matrix)
    return jnp.tril(jnp.where(lower[-1, -1] > 0, lower, jnp.nan))


def _triangular_solve(
    matrix: Array,
    rhs: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array:
    """Column-oriented substitution."""
    if transpose_a == left_side:
        matrix, lower = matrix.T, not lower
    rows = jnp.arange(len(matrix))[:, None]

    def substitute(solution: Array, k: Array) -> tuple[Array, None]:
        row = solution[k] if unit_diagonal else solution[k] / matrix[k, k]
        is_pending = rows > k if lower else rows < k
        updated = jnp.where(is_pending, solution - matrix[:, k, None] * row, solution)
        return jnp.where(rows == k, row, updated), None

    solution = lax.scan(substitute, rhs if left_side else rhs.T, rows[:, 0], reverse=not lower)[0]
    return solution if left_side else solution.T


def _swap_rows(array: Array, rows: Array, i: Array, j: Array) -> Array:
    return jnp.where(rows == i, array[j], jnp.where(rows == j, array[i], array))


def _lu(matrix: Array) -> tuple[Array, Array, Array]:
    """Outer-product LU with partial pivoting: the factors, the pivots and the permutation."""
    rows, columns = (jnp.arange(extent, dtype=jnp.int32) for extent in matrix.shape)

    def eliminate(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        table, permutation = carry
        best = lax.argmax(jnp.where(rows >= k, jnp.abs(table[:, k]), -1), 0, jnp.int32)
        table = _swap_rows(table, rows[:, None], k, best)
        permutation = _swap_rows(permutation, rows, k, best)
        factors = (table[:, k] / jnp.where(table[k, k] == 0, 1, table[k, k]))[:, None]
        updated = jnp.where(
            columns > k, table - factors * table[k], jnp.where(columns == k, factors, table)
        )
        return (jnp.where(rows[:, None] > k, updated, table), permutation), best

    (table, permutation), pivots = lax.scan(eliminate, (matrix, rows), rows[: min(matrix.shape)])
    return table, pivots, permutation


@register_rule("lu_pivots_to_permutation")
def _pivots_to_permutation(
    builder: Builder, aval: Any, pivots: Tensor, *, permutation_size: int
) -> Any:
    def permute(pivots: Array) -> Array:
        def swap(rows: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            return _swap_rows(rows, jnp.arange(permutation_size), *pair), None

        rows = jnp.arange(permutation_size, dtype=aval.dtype)
        return lax.scan(swap, rows, (jnp.arange(len(pivots)), pivots))[0]

    return lower_function(builder, aval, jnp.vectorize(permute, signature="(k)->(n)"), pivots)


def _compute_rotations(
    first: Array, second: Array, coupling: Array, is_needed: Array
) -> tuple[Array, Array]:
    """The cosines and sines that diagonalize each [[first, coupling], [coupling, second]]."""
    ratio = (second - first) / (2 * coupling)
    magnitude = jnp.abs(ratio)
    hypotenuse = jnp.where(magnitude < 2**30, jnp.sqrt(1 + ratio**2), magnitude)
    tangent = jnp.where(is_needed, jnp.where(ratio < 0, -1, 1) / (magnitude + hypotenuse), 0)
    cosine = lax.rsqrt(1 + tangent**2)
    return cosine[:, None], (cosine * tangent)[:, None]


def _rotate_rows(matrix: Array, cosine: Array, sine: Array) -> Array:
    """Rotate rows i and n/2 + i, then move the rows to their next round-robin pairing."""
    top, bottom = jnp.split(matrix, 2)
    top, bottom = cosine * top - sine * bottom, sine * top + cosine * bottom
    if len(top) == 1:
        return jnp.concatenate([top, bottom])
    return jnp.concatenate([top[:1], bottom[:1], top[1:-1], bottom[1:], top[-1:]])


def _run_sweeps(rotate: Callable[[Any], tuple[Any, Array]], state: Any, order: int) -> Any:
    """Apply `rotate` in whole sweeps, which restore the row order, until one rotates nothing."""

    def run_round(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        state, round_count, idle_count = carry
        state, is_needed = rotate(state)
        return state, round_count + 1, jnp.where(jnp.any(is_needed), 0, idle_count + 1)

    def is_unfinished(carry: tuple[Any, Array, Array]) -> Array:
        _, round_count, idle_count = carry
        is_converged = (idle_count >= order - 1) & (lax.rem(round_count, jnp.int32(order - 1)) == 0)
        return ~is_converged & (round_count < _MAX_SWEEPS * (order - 1))

    return lax.while_loop(is_unfinished, run_round, (state, jnp.int32(0), jnp.int32(0)))[0]


def _normalize(matrix: Array) -> tuple[Array, Array]:
    """The matrix scaled so that squares stay in range, and the scale. NaN if it is not finite."""
    scale = jnp.max(jnp.abs(matrix))
    return matrix / jnp.where(scale == 0, 1, scale), jnp.where(scale < jnp.inf, scale, jnp.nan)


def _eigh(matrix: Array, *, lower: bool, **_: Any) -> tuple[Array, Array]:
    """The parallel-order Jacobi method: the eigenvectors and the ascending eigenvalues."""
    n, eps = len(matrix), jnp.finfo(matrix.dtype).eps
    order, half = n + n % 2, (n + 1) // 2
    matrix, scale = _normalize(jnp.where(jnp.tri(n, dtype=bool) == lower, matrix, matrix.T))

    def rotate(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        table, vectors = state
        first, second = jnp.split(jnp.diagonal(table), 2)
        coupling = jnp.diagonal(table[:half, half:])
        is_needed = jnp.abs(coupling) > eps / 4 * jnp.maximum(
            jnp.sqrt(jnp.abs(first * second)), eps
        )
        rotation = _compute_rotations(first, second, coupling, is_needed)
        table = _rotate_rows(_rotate_rows(table, *rotation).T, *rotation)
        return (table, _rotate_rows(vectors, *rotation)), is_needed

    state = jnp.pad(matrix, (0, order - n)), jnp.eye(order, n, dtype=matrix.dtype)
    table, vectors = _run_sweeps(rotate, state, order)
    values = jnp.diagonal(table)[:n]
    ranking = jnp.argsort(values)
    return jnp.where(jnp.isnan(scale), jnp.nan, vectors[ranking].T), values[ranking] * scale


def _complete_rows(rows: Array, is_missing: Array) -> Array:
    """Replace the missing rows, which are zero and last, by orthonormal ones."""

    def add_row(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, k = carry
        # The coordinate axis that is least represented in the other rows.
        axis = jnp.arange(rows.shape[1]) == jnp.argmin(jnp.sum(rows**2, axis=0))
        row = axis - (rows @ axis.astype(rows.dtype)) @ rows
        row *= lax.rsqrt(row @ row)
        return jnp.where(jnp.arange(len(rows))[:, None] == k, row, rows), k + 1

    start = rows, jnp.sum(~is_missing, dtype=jnp.int32)
    return lax.while_loop(lambda carry: carry[1] < len(rows), add_row, start)[0]


def _svd(matrix: Array, *, full_matrices: bool, compute_uv: bool, **_: Any) -> tuple[Array, ...]:
    """The one-sided Jacobi method: the descending singular values, then U and Vᵀ."""
    n, m = sorted(matrix.shape)
    if full_matrices and compute_uv and n != m:
        raise UnsupportedProgramError("an SVD with full_matrices=True has no lowering")
    is_tall, order, eps = len(matrix) > n, n + n % 2, jnp.finfo(matrix.dtype).eps
    rows, scale = _normalize(matrix.T if is_tall else matrix)
    # Rotations only reduce the rounding noise of a dependent row. Below this norm it is zero.
    squared_floor = (eps / 16) ** 2

    def rotate(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        rows, vectors = state
        top, bottom = jnp.split(rows, 2)
        first, second, coupling = (jnp.sum(p, axis=1) for p in (top**2, bottom**2, top * bottom))
        is_needed = jnp.abs(coupling) > eps * m**0.25 * jnp.sqrt(first * second)
        is_needed &= jnp.minimum(first, second) > squared_floor
        rotation = _compute_rotations(first, second, coupling, is_needed)
        return (_rotate_rows(rows, *rotation), _rotate_rows(vectors, *rotation)), is_needed

    state = jnp.pad(rows, ((0, order - n), (0, 0))), jnp.eye(order, n, dtype=matrix.dtype)
    rows, vectors = _run_sweeps(rotate, state, order)
    squares = jnp.sum(rows[:n] ** 2, axis=1)
    ranking = jnp.argsort(-squares)
    values, is_missing = jnp.sqrt(squares[ranking]), squares[ranking] <= squared_floor
    if not compute_uv:
        return (values * scale,)
    rows = rows[:n][ranking] * jnp.where(is_missing, 0, 1 / values)[:, None]
    rows, vectors = (
        jnp.where(jnp.isnan(scale), jnp.nan, factor)
        for factor in (_complete_rows(rows, is_missing), vectors[:n][ranking])
    )
    return (values * scale, rows.T, vectors) if is_tall else (values * scale, vectors.T, rows)


def _lower_factorization(
    function: Callable[..., Any], builder: Builder, avals: Any, *operands: Tensor, **params: Any
) -> Any:
    order = min(operands[0].shape[-2:])
    if not 0 < order <= _MAX_ORDER:
        raise UnsupportedProgramError(
            f"a factorization of order {order} is not from 1 to {_MAX_ORDER}"
        )
    if params.get("subset_by_index") not in (None, (0, order)):
        raise UnsupportedProgramError("a factorization with subset_by_index has no lowering")
    function = partial(function, **params)
    for _ in operands[0].shape[:-2]:
        function = jax.vmap(function)
    return lower_function(builder, avals, function, *operands)


RULES.update(
    {
        function.__name__[1:]: partial(_lower_factorization, function)  # type: ignore[attr-defined]
        for function in (_cholesky, _triangular_solve, _lu, _eigh, _svd)
    }
)
