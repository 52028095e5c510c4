"""Dense solves. A LAPACK call costs more than a tiny system does, so those use elimination.

The generic functions are the solvers' interface to matrices, which `jopt.sparse` implements too.
"""

from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, lu_factor, lu_solve, solve_triangular
from jax.typing import ArrayLike

from jopt.linalg.numerics import (
    cond_if_any,
    diagonal,
    dot,
    get_epsilon,
    max_norm,
    replace_nonpositive,
)

# Up to this order, elimination across a batch is faster than one LAPACK call for each matrix.
_MAX_ELIMINATION_ORDER = 10
# Up to this order the elimination is unrolled. Above it, XLA would duplicate work.
_MAX_UNROLLED_ORDER = 2
# A pivot below this many rounding errors would give a long step along a null direction.
_MIN_STEP_PIVOT = 32
# An information matrix within this many rounding errors of singular gives no covariance.
SINGULARITY_MARGIN = 16
# Powers of epsilon: the pivot below which the inverse of a Gram matrix has under 40% of the digits,
# and a shift that exceeds the rounding error of its sums.
_MIN_GRAM_PIVOT_POWER, _GRAM_SHIFT_POWER = 0.6, 0.75


def _create_diagonal_mask(n: int) -> Array:
    return lax.eq(*(lax.broadcasted_iota(jnp.int32, (n, n), axis) for axis in (0, 1)))


def create_identity(vector: Array) -> Array:
    """Built from `vector`, so that it has the same type inside `shard_map`."""
    return jnp.zeros_like(vector) + _create_diagonal_mask(vector.size).astype(vector.dtype)


def _take(array: Array, index: Array | int, axis: int = 0) -> Array:
    """Indexing without the equations that wrap a negative index."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def _swap_pivot_row(augmented: Array, k: Array | int) -> tuple[Array, Array]:
    """The pivot row for column k, and the matrix with row k moved to its index."""
    rows = jnp.arange(len(augmented))
    pivot_index = lax.argmax(
        jnp.where(rows >= k, jnp.abs(_take(augmented, k, 1)), -1), 0, jnp.int32
    )
    is_pivot_row = (rows == pivot_index)[:, None]
    return _take(augmented, pivot_index), jnp.where(is_pivot_row, _take(augmented, k), augmented)


def _eliminate(matrix: Array, rhs: Array, uses_pivoting: bool) -> tuple[Array, Array]:
    """Gauss-Jordan elimination by whole-matrix updates: the solution and the smallest pivot.

    Without pivoting, the matrix must be symmetric.
    """
    n = len(matrix)

    def eliminate_column(k: Array | int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        augmented, min_pivot = carry
        indices, is_last = jnp.arange(n), isinstance(k, int) and k == n - 1
        row, augmented = (
            _swap_pivot_row(augmented, k)
            if uses_pivoting and not is_last
            else (_take(augmented, k), augmented)
        )
        pivot, column = _take(row, k), _take(augmented, k, 1)
        if not uses_pivoting:  # by symmetry, so that the lower triangle is never needed
            column = jnp.where(indices > k, row[:n], column)
        row = row * (1 / pivot)
        augmented = jnp.where((indices == k)[:, None], row, augmented - column[:, None] * row)
        return augmented, jnp.minimum(min_pivot, jnp.abs(pivot) if uses_pivoting else pivot)

    augmented = jnp.concatenate([matrix, rhs.reshape(n, -1)], axis=1)
    carry = augmented, jnp.full_like(augmented[0, 0], jnp.inf)
    if n <= _MAX_UNROLLED_ORDER:
        for k in range(n):
            carry = eliminate_column(k, carry)
    else:
        carry = lax.fori_loop(0, n, eliminate_column, carry)
    return carry[0][:, n:].reshape(rhs.shape), carry[1]


@singledispatch
def solve_positive_definite(matrix: Any, rhs: Array) -> tuple[Array, Array]:
    """Solve a symmetric system. The solution is NaN unless the matrix is positive definite.

    Also returns the smallest pivot after scaling to a unit diagonal, a measure of conditioning.
    """
    scale = lax.rsqrt(diagonal(matrix))
    matrix = matrix * scale * scale[:, None]
    scale = scale.reshape((-1,) + (1,) * (rhs.ndim - 1))
    solution, pivot = solve_scaled(matrix, rhs * scale)
    return solution * scale, pivot


def compute_upper_cholesky(matrix: Array) -> Array:
    """The upper factor. A transpose is in LAPACK's order already."""
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False).T


@jax.custom_jvp
def invert_lower(lower: Array) -> Array:
    return solve_triangular(lower, create_identity(lower[0]), lower=True)


invert_lower.defjvps(lambda tangent, inverse, _: -inverse @ jnp.tril(tangent) @ inverse)


def _factorize_with_lapack(matrix: Array) -> tuple[Array, Array]:
    """The Cholesky factor and the smallest pivot."""
    upper = compute_upper_cholesky(matrix)
    return upper, jnp.min(jnp.diagonal(upper)) ** 2


def solve_scaled(matrix: Array, rhs: Array) -> tuple[Array, Array]:
    """`solve_positive_definite` for a matrix with a unit diagonal."""
    if len(matrix) <= _MAX_ELIMINATION_ORDER:
        solution, pivot = _eliminate(matrix, rhs, uses_pivoting=False)
    else:
        upper, pivot = _factorize_with_lapack(matrix)
        solution = cho_solve((upper.T, True), rhs)
    return jnp.where(pivot > 0, solution, jnp.nan), pivot


class CholeskyFactorization(NamedTuple):
    """A symmetric matrix, factorized for several solves. It is definite if `pivot` is positive."""

    scale: Array
    factor: Array  # Lᵀ; or for a small order L⁻¹, which loses half the digits that (LLᵀ)⁻¹ would
    pivot: Array  # as `solve_positive_definite` gives it

    def solve(self, rhs: Array) -> Array:
        if len(rhs) > _MAX_ELIMINATION_ORDER:
            return self.scale * cho_solve((self.factor.T, True), self.scale * rhs)
        return self.scale * ((self.factor @ (self.scale * rhs)) @ self.factor)

    @property
    def whitening(self) -> Array:
        """The triangular W for which WᵀW is the matrix's inverse."""
        is_inverted = len(self.factor) <= _MAX_ELIMINATION_ORDER
        return (self.factor if is_inverted else invert_lower(self.factor.T)) * self.scale


@singledispatch
def factorize_cholesky(matrix: Any) -> Any:
    n, scale = len(matrix), lax.rsqrt(diagonal(matrix))
    matrix = matrix * scale * scale[:, None]
    if n > _MAX_ELIMINATION_ORDER:
        return CholeskyFactorization(scale, *_factorize_with_lapack(matrix))

    def eliminate_column(k: Array, augmented: Array) -> Array:
        rows, row = jnp.arange(n)[:, None], _take(augmented, k)
        row *= lax.rsqrt(_take(row, k))
        return jnp.where(rows == k, row, augmented - jnp.where(rows > k, row[:n, None], 0) * row)

    augmented = jnp.concatenate([matrix, jnp.eye(n, dtype=matrix.dtype)], axis=1)
    augmented = lax.fori_loop(0, n, eliminate_column, augmented)
    return CholeskyFactorization(scale, augmented[:, n:], jnp.min(diagonal(augmented[:, :n])) ** 2)


def is_pivot_nonzero(pivot: Array, order: int) -> Array:
    """The last pivot of a singular matrix sums the rounding errors of all the others."""
    epsilon = get_epsilon(pivot)
    return pivot > min(4 * order**0.5 * epsilon, epsilon**0.5)


@singledispatch
def solve_square(matrix: Any, rhs: Array) -> Array:
    """Solve a general system in any units. The solution is NaN if a pivot is negligible."""
    if len(matrix) == 1:
        return rhs / matrix[0]
    rows = 1 / replace_nonpositive(max_norm(matrix, axis=1), 1)
    matrix, rhs = matrix * rows[:, None], rhs * rows
    columns = 1 / replace_nonpositive(max_norm(matrix, axis=0), 1)
    if len(matrix) <= _MAX_ELIMINATION_ORDER:
        solution, pivot = _eliminate(matrix * columns, rhs, uses_pivoting=True)
    else:
        factors = lu_factor(matrix * columns)
        solution, pivot = lu_solve(factors, rhs), jnp.min(jnp.abs(jnp.diagonal(factors[0])))
    return jnp.where(pivot > _MIN_STEP_PIVOT * get_epsilon(matrix), solution * columns, jnp.nan)


class LUFactorization(NamedTuple):
    """A square matrix, equilibrated and factorized once for solves with it or its transpose."""

    row_scale: Array
    column_scale: Array
    factors: tuple[Array, ...]
    pivot: Array  # the smallest

    @property
    def is_nonsingular(self) -> Array:
        return is_pivot_nonzero(self.pivot, self.row_scale.shape[-1])

    def solve(self, rhs: Array, transpose: bool = False) -> Array:
        before, after = (self.row_scale, self.column_scale)[:: -1 if transpose else 1]
        if len(rhs) <= _MAX_ELIMINATION_ORDER:
            (inverse,) = self.factors
            return dot(inverse.T if transpose else inverse, rhs * before) * after
        return lu_solve(self.factors, rhs * before, trans=int(transpose)) * after  # type: ignore[arg-type]


def equilibrate(matrix: Any) -> tuple[Any, Array, Array]:
    """The scaled matrix, and the scales of its rows and columns."""
    rows = columns = jnp.ones((), matrix.dtype)
    # Ruiz's scaling: each pass halves the spread of the exponents.
    for _ in range(3):
        by_row, by_column = (lax.rsqrt(replace_nonpositive(max_norm(matrix, a), 1)) for a in (1, 0))
        matrix = matrix * by_row[:, None] * by_column
        rows, columns = rows * by_row, columns * by_column
    return matrix, rows, columns


@singledispatch
def factorize_lu(matrix: Any) -> Any:
    n, (matrix, rows, columns) = len(matrix), equilibrate(matrix)
    factors: tuple[Array, ...]
    if n <= _MAX_ELIMINATION_ORDER:
        inverse, pivot = _eliminate(matrix, jnp.eye(n, dtype=matrix.dtype), uses_pivoting=True)
        factors = (inverse,)
    else:
        factors = lu_factor(matrix)
        pivot = jnp.min(jnp.abs(jnp.diagonal(factors[0])))
    return LUFactorization(rows, columns, factors, pivot)


@jax.custom_jvp
def invert_gram(columns: Array, ignored: Array) -> Array:
    """(CCᵀ)⁻¹ for rows of similar sizes, or NaN if they are dependent to within rounding.

    Where forming CCᵀ loses too much, its shifted factor first makes the rows nearly orthogonal
    (shifted Cholesky QR). The `ignored` rows, which must be zero, get those of the identity.
    """
    gram, identity = mask_matrix(compute_gram(columns), ignored), create_identity(columns[:, 0])
    inverse, pivot = solve_positive_definite(gram, identity)
    epsilon = get_epsilon(gram)

    def invert_accurately(_: Array) -> Array:
        shifted = add_to_diagonal(gram, epsilon**_GRAM_SHIFT_POWER * diagonal(gram))
        whitening = factorize_cholesky(shifted).whitening
        whitened_gram = mask_matrix(compute_gram(whitening @ columns), ignored)
        inverse = whitening.T @ solve_positive_definite(whitened_gram, whitening)[0]
        variance_inflation = jnp.max(diagonal(inverse) * diagonal(gram))
        return jnp.where(
            variance_inflation * (SINGULARITY_MARGIN * epsilon) ** 2 < 1, inverse, jnp.nan
        )

    return cond_if_any(~(pivot > epsilon**_MIN_GRAM_PIVOT_POWER), invert_accurately, inverse)


@invert_gram.defjvp
def _invert_gram_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """From the result alone, so that an attempt that failed propagates no NaN in reverse mode."""
    inverse = invert_gram(*primals)
    half = (inverse @ tangents[0]) @ (inverse @ primals[0]).T
    return inverse, -(half + half.T)


@singledispatch
def compute_gram(columns: Any) -> Any:
    """The inner products of the rows of `columns` with each other."""
    return columns @ columns.T


@singledispatch
def compute_normal_equations(columns: Any, residuals: Array) -> tuple[Array, Array, Any]:
    """rᵀr, Jᵀr and JᵀJ, from one matrix product."""
    products = compute_gram(jnp.concatenate([columns, residuals[None]]))
    return products[-1, -1], products[-1, :-1], products[:-1, :-1]


@singledispatch
def add_gram(matrix: Any, rows: Any, weights: Array) -> Any:
    """`matrix` + Jᵀ diag(weights) J."""
    return matrix + (rows.T * weights) @ rows


@singledispatch
def build_saddle_point_matrix(hessian: Any, jacobian: Any) -> Any:
    zeros = jnp.zeros_like(jacobian, shape=(len(jacobian), len(jacobian)))
    return jnp.block([[hessian, jacobian.T], [jacobian, zeros]])


@singledispatch
def find_largest_neighbor(matrix: Any, sizes: Array) -> Array:
    """For each row, the largest of the nonnegative `sizes` at its nonzero entries."""
    return jnp.max(jnp.where(matrix != 0, sizes, 0), axis=1)


@singledispatch
def to_array(matrix: Any) -> Array:
    return matrix


@singledispatch
def mask_rows(matrix: Any, mask: Array) -> Any:
    """The matrix with zeros in the masked rows."""
    return jnp.where(mask[:, None], 0, matrix)


@singledispatch
def mask_matrix(matrix: Any, mask: ArrayLike, diagonal_value: float = 1.0) -> Any:
    """The matrix with zeros in the masked rows and columns, except on the diagonal."""
    identity = diagonal_value * _create_diagonal_mask(len(matrix)).astype(matrix.dtype)
    return jnp.where(mask | jnp.expand_dims(mask, 1), identity, matrix)


@singledispatch
def add_to_diagonal(matrix: Any, values: Array) -> Any:
    return jnp.where(_create_diagonal_mask(len(matrix)), matrix + values, matrix)
